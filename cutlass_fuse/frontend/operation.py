"""The decorator that makes a function on traced values a part of the language."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from cutlass_fuse.frontend import autocast, parameters
from cutlass_fuse.frontend.locations import calling_location
from cutlass_fuse.frontend.numbers import HostNumber
from cutlass_fuse.frontend.promotion import lifted
from cutlass_fuse.frontend.registry import FUNCTIONS, METHODS
from cutlass_fuse.frontend.tracer import Tracer, active, is_under_no_grad
from cutlass_fuse.frontend.trees import map_leaves
from cutlass_fuse.frontend.values import Traced

Result = TypeVar("Result")

# torch's autograd saves the results of these, so eager code cannot change them in place either.
_SAVE_THEIR_RESULT = {
    "exp", "exp2", "expm1", "log_softmax", "reciprocal", "relu", "rsqrt", "sigmoid", "softmax",
    "sqrt", "tan", "tanh",
}  # fmt: skip


def operation(
    *names: str, function: bool = True, method: bool = True
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Registers an op under `names` (by default its own), as `cf.<name>` and as a method.

    The op sees each tensor as a `Traced`, and only arguments that fit its annotations: see
    `parameters`. Outside a trace, it runs eagerly.
    """

    def register(body: Callable[..., Result]) -> Callable[..., Result]:
        spellings = names or (body.__name__,)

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
    args, kwargs = map_leaves(lifted, (args, kwargs))
    bound = parameters.bind(name, body, args, kwargs)
    tracer.calls += 1
    if tracer.options.autocast is None:
        result = body(*bound.args, **bound.kwargs)
    else:
        result = autocast.call(name, body, bound)
    tracer.check_size()
    if is_under_no_grad() and name != "__select__":  # Choosing a variable copies no tensor.
        return map_leaves(functools.partial(_detached, args), result)
    if name in _SAVE_THEIR_RESULT:
        result.frozen = result.value
    return result


def _detached(args: Any, result: Any) -> Any:
    if not isinstance(result, Traced) or any(result is argument for argument in args):
        return result
    return result.detach()


# torch looks for this on arguments that are not plain numbers.
setattr(HostNumber, "__torch_function__", Traced.__torch_function__)  # noqa: B010
