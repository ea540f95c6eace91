"""Questions about a tensor, answered for the real one and not for its stand-in.

An input is asked itself, now and on each call. A computed tensor is a plain one of its library.
"""

import sys
from typing import Any

import numpy as np

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.binding import Captured, Computed
from cutlass_fuse.frontend.numbers import Size
from cutlass_fuse.frontend.registry import METHODS, is_method, unsupported
from cutlass_fuse.frontend.tracer import current, tracing
from cutlass_fuse.frontend.values import Sizes, Traced
from cutlass_fuse.ir import nodes
from cutlass_fuse.ir.pullback import active_values
from cutlass_fuse.specs import GraphSpec, TensorSpec

_PROPERTIES = ("shape", "ndim", "dtype", "T", "mT", "data")


def _is_real(tensor: Traced) -> bool:
    origin = current().outside.origin(tensor)
    return origin is not None and not isinstance(origin.real, TensorSpec)


def check_known(question: str, *examples: object) -> None:
    """A graph hides a tensor's class and attributes. A user's own spec is a plain tensor."""
    if any(isinstance(x, GraphSpec) for x in examples):
        raise FusionError(
            f"{question} of an argument is not known under `torch.compile` or a dispatch mode",
            hint="ask outside the fused function, and pass the answer as an argument",
        )


def _plain_type(value: Traced | Sizes) -> Any:
    if isinstance(value, Sizes):
        return sys.modules["torch"].Size if current().speaks_torch else tuple
    return sys.modules["torch"].Tensor if value.is_torchs else np.ndarray


def type_of(value: Traced | Sizes) -> type:
    outside = current().outside
    check_known("the type", outside.real(value))
    is_real = isinstance(value, Traced) and _is_real(value)
    kind: type = outside.repeat(type, value) if is_real else _plain_type(value)
    return kind


def is_instance(tensor: Traced, kinds: Any) -> bool:
    plain, outside = _plain_type(tensor), current().outside
    is_plain = issubclass(plain, kinds)
    # The guard on a torch tensor's dtype shows that it is one.
    if _is_real(tensor) and not (is_plain and tensor.is_torchs):
        return bool(outside.repeat(isinstance, tensor, kinds))
    if not is_plain and _has_subclass(plain, kinds):
        check_known("the type", outside.real(tensor))
    return is_plain


def _has_subclass(plain: type, kinds: Any) -> bool:
    parts = kinds if isinstance(kinds, tuple) else getattr(kinds, "__args__", None)
    if parts is None:
        return issubclass(kinds, plain)
    return any(_has_subclass(plain, part) for part in parts)


def has_attribute(tensor: Traced, name: str) -> bool:
    if _is_real(tensor):
        return bool(current().outside.repeat(hasattr, tensor, name))
    if not hasattr(_plain_type(tensor), name):
        check_known(f"`{name}`", current().outside.real(tensor))
    return hasattr(_plain_type(tensor), name)


def attribute(tensor: Traced, name: str) -> Any:
    outside = current().outside
    if name == "device":
        return _device(tensor)
    if name == "is_cuda":
        return "cuda" in str(_device(tensor)).lower()
    if name == "size" and not tensor.is_torchs:
        return _NumpySize(tensor)
    if _is_real(tensor) and name in getattr(outside.real(tensor), "__dict__", ()):
        return outside.attribute(tensor, name)
    if (
        name in _PROPERTIES
        or is_method(name)
        or (name[:2] == "__" and callable(vars(Traced).get(name)))
    ):
        return getattr(tensor, name)
    if name == "requires_grad" and tensor.is_torchs:
        return _requires_grad(tensor)
    if not has_attribute(tensor, name):  # Eager code could catch this too.
        raise AttributeError(name) from unsupported(f"Tensor.{name}", METHODS)
    if _is_real(tensor) and not callable(getattr(type(outside.real(tensor)), name, None)):
        return outside.attribute(tensor, name)
    raise unsupported(f"Tensor.{name}", METHODS)


def _device(tensor: Traced) -> Any:
    """The signature fixes the devices of the arguments. Those of other tensors need guards."""
    tracer = current()
    operand = tracer.operands[tensor.value] if _is_real(tensor) else tracer.leader
    if operand is None or isinstance(operand.example, TensorSpec):
        return tensor.device
    with tracing(None):
        device = getattr(operand.example, "device", "cpu")
    if isinstance(operand.source, Captured):
        tracer.binder.require(f"{operand.code}.device == {tracer.binder.refer(device)}")
    return device


def _requires_grad(tensor: Traced) -> bool:
    """For a computed tensor, whether a gradient would reach an input that wants one."""
    tracer = current()
    if _is_real(tensor):
        return bool(tracer.outside.attribute(tensor, "requires_grad"))
    exprs = nodes.exprs_for([tensor.value])
    inputs = [
        operand
        for value, operand in tracer.operands.items()
        if not isinstance(operand.source, Computed)
        and tensor.value in active_values(exprs, [value])
    ]
    examples = [operand.example for operand in inputs]
    hidden = (x for x in examples if isinstance(x, GraphSpec) and x.requires_grad is None)
    check_known("`requires_grad`", *hidden)
    if not inputs or (tensor.base is None and not tracer.caller_enables_grad()):  # unlike a view
        return False
    flags = [f"getattr({operand.code}, 'requires_grad', False)" for operand in inputs]
    with tracing(None):
        answer = any(getattr(x, "requires_grad", False) for x in examples)
    tracer.binder.require(f"({' or '.join(flags)}) is {answer}")
    return answer


class _NumpySize(Size):
    """`.size` is a number in NumPy and a method in torch, so this is both."""

    def __new__(cls, tensor: Traced) -> "_NumpySize":
        size = super().__new__(cls, tensor.value.numel)
        vars(size)["method"] = tensor.size
        return size

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["method"](*args, **kwargs)
