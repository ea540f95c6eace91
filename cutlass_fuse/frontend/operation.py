"""The decorator that makes a function on traced values a part of the language."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.locations import calling_location
from cutlass_fuse.frontend.numbers import HostNumber
from cutlass_fuse.frontend.promotion import as_traced, lifted
from cutlass_fuse.frontend.registry import FUNCTIONS, METHODS
from cutlass_fuse.frontend.tracer import Tracer, active
from cutlass_fuse.frontend.trees import map_leaves
from cutlass_fuse.frontend.values import Traced

Result = TypeVar("Result")

# torch takes NumPy's keywords too.
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
# The ops that torch's autocast runs in f32.
_AUTOCAST_LOSSES = {
    "binary_cross_entropy_with_logits", "cross_entropy", "l1_loss", "mse_loss", "nll_loss",
}  # fmt: skip
_AUTOCAST_ON_CUDA = {
    "acos", "asin", "cosh", "cosine_similarity", "exp", "expm1", "layer_norm", "log", "log10",
    "log1p", "log2", "log_softmax", "logsumexp", "norm", "normalize", "pow", "reciprocal", "rsqrt",
    "sinh", "softmax", "softplus", "sum", "tan",
}  # fmt: skip
# torch's autograd saves the results of these, so eager code cannot change them in place either.
_SAVE_THEIR_RESULT = {
    "exp", "exp2", "expm1", "log_softmax", "reciprocal", "relu", "rsqrt", "sigmoid", "softmax",
    "sqrt", "tan", "tanh",
}  # fmt: skip


def operation(
    *names: str, function: bool = True, method: bool = True
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Registers an op under `names` (by default its own), as `cf.<name>` and as a method.

    The op sees each tensor as a `Traced`. Outside a trace, it runs eagerly.
    """

    def register(body: Callable[..., Result]) -> Callable[..., Result]:
        spellings = names or (body.__name__,)
        wants_tensor = body.__annotations__.get("input") is Traced

        @functools.wraps(body)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            torch = sys.modules.get("torch")  # Its compiler cannot read a ContextVar.
            tracer = None if torch and torch.compiler.is_dynamo_compiling() else active()
            if tracer is None:
                from cutlass_fuse.frontend.eager import run_eagerly

                return run_eagerly(spellings[0], wrapper, args, kwargs)
            if tracer.in_op:
                return body(*args, **kwargs)
            tracer.builder.location = calling_location()
            tracer.in_op = True
            try:
                if wants_tensor and args:
                    args = (as_traced(args[0]), *args[1:])
                return _call(tracer, spellings[0], body, args, kwargs)
            finally:
                tracer.in_op = False

        wrapper.__name__ = wrapper.__qualname__ = spellings[0]
        for table, wanted in ((FUNCTIONS, function), (METHODS, method)):
            if wanted:
                table.update(dict.fromkeys(spellings, wrapper))
        return wrapper

    return register


def _call(
    tracer: Tracer, name: str, body: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    args = map_leaves(lifted, args)
    if kwargs:
        if kwargs.pop("out", None) is not None:
            raise FusionError(
                f"`{name}` takes no `out=` inside a fused function",
                hint="return the value, and give `out=` to the fused function itself",
            )
        kwargs = {_KEYWORDS.get(key, key): map_leaves(lifted, x) for key, x in kwargs.items()}
    if tracer.options.autocast is not None and name in _AUTOCAST_LOSSES | _AUTOCAST_ON_CUDA:
        args = _widened(name, args)
    tracer.calls += 1
    try:
        result = body(*args, **kwargs)
    except TypeError:
        _check_signature(name, body, args, kwargs)
        raise
    tracer.check_size()
    if is_under_no_grad() and name != "__select__":  # Choosing a variable copies no tensor.
        return map_leaves(functools.partial(_detached, args), result)
    if name in _SAVE_THEIR_RESULT:
        result.frozen = result.value
    return result


def is_under_no_grad() -> bool:
    """Whether the traced code is within `torch.no_grad()`. Tracing starts with gradients on."""
    torch = sys.modules.get("torch")
    return torch is not None and not torch.is_grad_enabled()


def _widened(name: str, args: Any) -> Any:
    first = args[0] if args else None
    narrow = isinstance(first, Traced) and first.element.compute is not first.element
    if first is not None and narrow and (name in _AUTOCAST_LOSSES or first.is_cuda):
        return (first.float(), *args[1:])
    return args


def _detached(args: Any, result: Any) -> Any:
    if not isinstance(result, Traced) or any(result is argument for argument in args):
        return result
    return result.detach()


def _check_signature(name: str, body: Callable[..., Any], args: Any, kwargs: Any) -> None:
    signature = inspect.signature(body)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        raise FusionError(
            f"`{name}`: {error}", f"it is `{name}{inspect.Signature(bare)}`"
        ) from None


# torch looks for this on arguments that are not plain numbers.
setattr(HostNumber, "__torch_function__", Traced.__torch_function__)  # noqa: B010
