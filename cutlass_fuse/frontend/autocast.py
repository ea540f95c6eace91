"""The dtypes in which torch's autocast runs each op. Its lists differ between CUDA and the CPU."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from cutlass_fuse.dtypes import DType
from cutlass_fuse.frontend.numbers import is_number
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.trees import leaves
from cutlass_fuse.frontend.values import Traced


class _Policy(NamedTuple):
    lowered: set[str]  # multiply in autocast's dtype
    widened: set[str]  # run in f32
    promoted: set[str]  # run in f32 if one of their tensors is f32


# torch lists no `grouped_mm`, which leaves it unable to take f32 weights under autocast.
_LOWERED = {
    "_grouped_mm", "addbmm", "addmm", "baddbmm", "bmm", "einsum", "grouped_mm", "linear", "matmul",
    "mm", "prelu",
}  # fmt: skip
_WIDENED = {
    "binary_cross_entropy_with_logits", "cdist", "cross_entropy", "kl_div", "l1_loss", "mse_loss",
    "nll_loss",
}  # fmt: skip
_ON_CPU = _Policy(
    _LOWERED | {"inner", "tensordot"},
    _WIDENED
    | {"reflect_pad1", "reflect_pad2", "replicate_pad1", "replicate_pad2", "replicate_pad3"},
    set(),
)
_ON_CUDA = _Policy(
    _LOWERED | {"addmv", "mv"},
    _WIDENED | {
        "acos", "asin", "cosh", "cosine_similarity", "exp", "expm1", "layer_norm", "linalg.norm",
        "log", "log10", "log1p", "log2", "log_softmax", "logsumexp", "norm", "normalize", "pow",
        "reciprocal", "rms_norm", "rsqrt", "sinh", "softmax", "softplus", "square", "sum", "tan",
        "vector_norm",
    },
    {"addcdiv", "addcmul", "atan2", "dot", "inner", "tensordot"},
)  # fmt: skip
# Their operands must have one dtype. Other ops promote, so that one f32 operand is enough.
_PRODUCTS = {"cdist", "dot", "inner", "tensordot"}


def lowered(value: Traced) -> Traced:
    """`value` in autocast's dtype, within an op that autocast lowers.

    Such an op calls this itself, once it has taken its views: the cast operand is laid out as the
    view is, and tuned configs are stored by layout.
    """
    dtype = current().options.autocast
    return value if dtype is None else _cast(value, dtype)


def _widened(value: Any) -> Any:
    return _cast(value, DType.f32) if isinstance(value, Traced) else value


def _cast(x: Traced, dtype: DType) -> Traced:
    if x.weak or x.element is dtype or x.element not in (DType.f16, DType.bf16, DType.f32):
        return x
    return Traced(current().builder.cast(x.value, dtype))


@contextlib.contextmanager
def lowering_only_if(condition: bool) -> Iterator[None]:
    tracer, options = current(), current().options
    tracer.options = options if condition else replace(options, autocast=None)
    try:
        yield
    finally:
        tracer.options = options


def _listed_as(name: str, arguments: dict[str, Any]) -> str:
    """The op that torch turns a call into, where that depends on the arguments."""
    if name == "div" and is_number(arguments["input"]) and not arguments.get("rounding_mode"):
        return "reciprocal"
    if name == "inner" and not all(x.ndim for x in arguments.values()):
        return "mul"
    if name == "rms_norm" and (torch := sys.modules.get("torch")):  # torch 2.11 does not list it.
        is_listed = torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")
        return name if is_listed else ""
    if name == "pad" and arguments.get("mode") in ("reflect", "replicate"):
        return f"{arguments['mode']}_pad{len(arguments['pad']) // 2}"
    return name


def call(name: str, body: Callable[..., Any], bound: inspect.BoundArguments) -> Any:
    """Calls the op `name` under autocast. One that is given its result's dtype is left alone."""
    arguments = bound.arguments
    tensors = [x for x in leaves(arguments) if isinstance(x, Traced) and not x.weak]
    policy = _ON_CUDA if tensors and tensors[0].is_cuda else _ON_CPU
    has_dtype = any(arguments.get(key) is not None for key in ("dtype", "out_dtype"))
    name = "" if has_dtype else _listed_as(name, arguments)
    is_promoted = name in policy.promoted and any(x.element is DType.f32 for x in tensors)
    is_widened = name in policy.widened or is_promoted
    if is_widened:
        for key in [*arguments][: None if name in _PRODUCTS else 1]:
            arguments[key] = _widened(arguments[key])
    with lowering_only_if(name in policy.lowered):
        result = body(*bound.args, **bound.kwargs)
    return _widened(result) if is_widened else result
