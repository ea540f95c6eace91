"""torch's functions on traced values. torch is never imported here, only used if it is loaded."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from cutlass_fuse.dtypes import as_dtype
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import trees
from cutlass_fuse.frontend.library.creation import full
from cutlass_fuse.frontend.library.pointwise import to
from cutlass_fuse.frontend.library.reductions import matrix_or_vector_norm
from cutlass_fuse.frontend.numbers import concrete, is_number
from cutlass_fuse.frontend.promotion import as_traced, lifted
from cutlass_fuse.frontend.purity import Role, role_of
from cutlass_fuse.frontend.registry import FUNCTIONS, find_method, unsupported
from cutlass_fuse.frontend.tracer import active, current, tracing
from cutlass_fuse.frontend.values import Traced

# torch has internal functions of these names, with other arguments.
_ONLY_FUNCTIONAL = ("batch_norm", "binary_cross_entropy_with_logits", "embedding", "kl_div")


def torch_spellings(name: str) -> list[Any]:
    """torch's functions that mean `cf.<name>`, the one with the same arguments first."""
    torch = sys.modules["torch"]
    spaces = [torch.nn.functional, torch, torch.special, torch.linalg]
    if name in _ONLY_FUNCTIONAL:
        spaces = spaces[:1]
    elif name in ("norm", "softmax", "log_softmax"):
        spaces = [torch] if name == "norm" else [torch, spaces[0], spaces[2]]
    return [getattr(space, name) for space in spaces if callable(getattr(space, name, None))]


@functools.cache
def _replacements() -> dict[int, Callable[..., Any]]:
    torch = sys.modules["torch"]
    table: dict[int, Callable[..., Any]] = {}
    for name, function in FUNCTIONS.items():
        table |= {id(spelling): function for spelling in torch_spellings(name)}
        for spelling in torch_spellings(name + "_"):
            table[id(spelling)] = functools.partial(_call_method, name + "_")
    table[id(torch.nn.functional.softmax)] = functools.partial(_softmax, "softmax")
    table[id(torch.nn.functional.log_softmax)] = functools.partial(_softmax, "log_softmax")
    table[id(torch.norm)] = _norm
    table[id(torch.linalg.norm)] = matrix_or_vector_norm
    table[id(torch.is_tensor)] = lambda value: isinstance(value, Traced) and value.is_torchs
    table[id(torch.overrides.is_tensor_like)] = table[id(torch.is_tensor)]
    for form in ("", "_unary", "_variadic"):  # A tensor that overrides ops is refused.
        table[id(getattr(torch.overrides, f"has_torch_function{form}"))] = lambda *_: False
    table[id(torch.is_grad_enabled)] = _is_grad_enabled
    for switch in (torch.enable_grad, torch.set_grad_enabled):
        table[id(switch)] = functools.partial(_grad_switch, switch)
    table[id(torch.autocast)] = _autocast
    for limits in (torch.finfo, torch.iinfo):  # `x.dtype` is NumPy's if `x` is.
        table[id(limits)] = functools.partial(_limits, limits)
    for maker in (torch.tensor, torch.as_tensor, torch.scalar_tensor):
        table[id(maker)] = functools.partial(_tensor, maker)
    return table


def torch_replacement(function: Any) -> Callable[..., Any] | None:
    return _replacements().get(id(function)) if "torch" in sys.modules else None


def _call_method(name: str, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    return find_method(name)(as_traced(tensor), *args, **kwargs)


def _softmax(
    name: str, input: Any, dim: Any = None, _stacklevel: int = 3, dtype: Any = None
) -> Any:
    return FUNCTIONS[name](input, dim, dtype)


def _norm(
    input: Any,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    out: Any = None,
    dtype: Any = None,
) -> Any:
    return FUNCTIONS["norm"](input, p, dim, keepdim, out=out, dtype=dtype)


def _is_grad_enabled() -> bool:
    return current().caller_enables_grad() and sys.modules["torch"].is_grad_enabled()


def _grad_switch(switch: type, *args: Any, **kwargs: Any) -> Any:
    if all((*args, *kwargs.values())) and not current().caller_enables_grad():
        raise FusionError(
            "gradients cannot be turned on inside a fused function", "turn them on around the call"
        )
    return switch(*args, **kwargs)


def read_torch_state(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A function such as `torch.get_default_dtype`, which is repeated on each call."""
    tracer = current()
    if any(isinstance(x, Traced) for x in trees.leaves((args, kwargs))):
        raise unsupported(f"torch.{function.__name__}", FUNCTIONS)
    is_hidden = tracer.options.autocast and not sys.modules["torch"]._C._is_any_autocast_enabled()
    if is_hidden and "autocast" in function.__name__:
        raise FusionError(
            "the state of autocast is not known under `torch.compile`",
            hint="ask outside the fused function, and pass the answer as an argument",
        )
    return tracer.outside.repeat(function, *args, **kwargs)


def _limits(limits: Any, dtype: Any = None) -> Any:
    if dtype is None:
        dtype = current().outside.repeat(sys.modules["torch"].get_default_dtype)
    return limits(getattr(sys.modules["torch"], as_dtype(dtype).long_name))


def _autocast(device_type: Any, dtype: Any = None, enabled: Any = True, **_: Any) -> Any:
    check_autocast(enabled)
    return contextlib.nullcontext()


def check_autocast(enabled: Any) -> None:
    if enabled or current().options.autocast is not None:
        raise FusionError(
            "autocast cannot change inside a fused function", "set it around the call"
        )


def _tensor(maker: Any, data: Any, **kwargs: Any) -> Any:
    if is_number(data):
        return full((), data, **kwargs)
    if isinstance(data, Traced):
        return (
            to(data, **kwargs)
            if maker.__name__ == "as_tensor"
            else to(data.detach(), **kwargs).clone()
        )
    return call_factory(maker, (data,), kwargs)


def call_torch(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    current()
    if replacement := torch_replacement(function):
        return replacement(*args, **kwargs)
    name = getattr(function, "__name__", repr(function))
    if name == "__get__":
        return getattr(lifted(args[0]), function.__self__.__name__)
    if getattr(function, "__qualname__", "").startswith(("Tensor.", "TensorBase.")):
        return getattr(lifted(args[0]), name)(*args[1:], **kwargs)
    raise unsupported(f"torch.{name}", FUNCTIONS)


def call_factory(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a function that reads no tensor, such as `torch.linspace`. Its result is an input."""
    torch, outside = sys.modules["torch"], current().outside
    if any(isinstance(x, Traced) for x in trees.leaves((args, kwargs))):
        raise unsupported(f"torch.{function.__name__}", FUNCTIONS)
    if kwargs.get("dtype") is None:
        outside.repeat(torch.get_default_dtype)
    if kwargs.get("device") is None:
        outside.repeat(_default_device)
    args, kwargs = trees.map_leaves(concrete, (args, kwargs))
    with tracing(None), torch.inference_mode(False):  # The trace may be used for training later.
        result = function(*args, **kwargs)
    return trees.map_leaves(_owned, result)


def _default_device() -> str:
    """As `torch.get_default_device`, which takes microseconds. Only a mode can change it."""
    torch = sys.modules["torch"]
    return str(torch.empty(0).device) if torch._C._len_torch_function_stack() else "cpu"


def _owned(value: Any) -> Any:
    tensor = current().outside.lift(value, is_new=True)
    return Traced(tensor.value) if isinstance(tensor, Traced) else tensor


@functools.cache
def _mode_class() -> Any:
    def intercept(self: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if active() is None or role_of(function) in (Role.PURE, Role.HOLDS):
            return function(*args, **(kwargs or {}))
        return call_torch(function, args, kwargs or {})

    base = sys.modules["torch"].overrides.TorchFunctionMode
    return type("TracingMode", (base,), {"__torch_function__": intercept})


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    """Traces torch's ops on real tensors too. Run now, they would go stale when those change."""
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    current().grad_enabled = torch.is_grad_enabled()
    with torch.enable_grad(), _mode_class()():
        yield
        if not torch.is_grad_enabled():
            raise FusionError(
                "a fused function cannot leave gradients turned off", "use `with torch.no_grad():`"
            )
