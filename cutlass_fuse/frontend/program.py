"""Runs a Python function on stand-ins, and keeps the program that it made."""

import inspect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError, Location
from cutlass_fuse.frontend import trees
from cutlass_fuse.frontend.binding import Bind, Guards, Path, Source
from cutlass_fuse.frontend.calls import call
from cutlass_fuse.frontend.changes import Changes
from cutlass_fuse.frontend.constants import is_constant
from cutlass_fuse.frontend.functions import Functions
from cutlass_fuse.frontend.identity import Keys
from cutlass_fuse.frontend.locations import failing_location
from cutlass_fuse.frontend.numbers import concrete, example_of, is_number
from cutlass_fuse.frontend.outside import Outside
from cutlass_fuse.frontend.promotion import describe_type, lifted
from cutlass_fuse.frontend.torch_calls import intercepting
from cutlass_fuse.frontend.tracer import (
    Describe,
    Operand,
    TraceOptions,
    Tracer,
    tracing,
)
from cutlass_fuse.frontend.values import Sizes, Traced
from cutlass_fuse.ir.cloner import IrCloner
from cutlass_fuse.ir.nodes import Fusion, exprs_for
from cutlass_fuse.specs import TensorSpec

Rebuild = Callable[[Sequence[Any]], Any]


@dataclass(frozen=True, eq=False)
class Trace:
    """A function's program, for arguments of one structure and of given shapes and dtypes.

    `bind(args, kwargs)` gives an operand for each input of the fusion, or None if anything that
    tracing relied on has changed. `result(outputs)` gives what the function returns.
    """

    fusion: Fusion
    sources: tuple[Source, ...]  # one for each input
    specialised: Mapping[Path, object]  # the number arguments whose values tracing needed
    guards: Guards
    bind: Bind
    result: Rebuild
    _operands: list[Any] = field(repr=False)

    def take_operands(self) -> list[Any]:
        """The operands of the call that was traced. Once it gives them, it keeps none alive."""
        operands = self._operands.copy()
        self._operands.clear()
        return operands


def describe_array(value: Any) -> TensorSpec | None:
    """Knows a tensor of any library by its `shape` and `dtype`."""
    return TensorSpec(tuple(value.shape), value.dtype) if hasattr(value, "dtype") else None


def trace(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    options: TraceOptions = TraceOptions(),  # noqa: B008
    describe: Describe = describe_array,
    python_float: DType = DType.f32,
    is_rehearsal: bool = False,
) -> Trace:
    """Traces `function(*args, **kwargs)`. A tensor is a `TensorSpec`, or what `describe` knows.

    A Python float that differs between elements, such as `0.1 if x > 0 else 0.2`, is held in
    `python_float`. If the results turn out to need f64 anywhere, it is traced again with that.
    A rehearsal assigns no `global` or `nonlocal` variable.
    """
    tracer = Tracer(options, describe, python_float)
    tracer.outside, tracer.changes = Outside(tracer), Changes(tracer)
    tracer.functions, tracer.keys = Functions(tracer), Keys()
    try:
        with tracing(tracer), intercepting():
            finished = _run(tracer, function, args, kwargs or {}, is_rehearsal)
    except Exception as error:
        cause = tracer.refusal or error
        if isinstance(cause, TypeError) and failing_location(cause) is None:
            raise  # The call does not fit the function's signature.
        refusal = _explained(cause, tracer)
        refusal.location = refusal.location or failing_location(cause) or _definition(function)
        raise refusal from (refusal.__cause__ if refusal is cause else cause)
    finally:  # They are in cycles, which would keep the caller's tensors alive for a while.
        tracer.functions.clear()
        vars(tracer).clear()
    return finished or trace(function, args, kwargs, options, describe, DType.f64, is_rehearsal)


def _run(
    tracer: Tracer,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_rehearsal: bool,
) -> Trace | None:
    """None if Python's floats need a wider type."""
    outside, names = tracer.outside, parameter_names(function, len(args))
    positional = [outside.argument(x, f"args[{i}]", (i,), names[i]) for i, x in enumerate(args)]
    keywords = {
        key: outside.argument(x, f"kwargs[{key!r}]", (key,), key) for key, x in kwargs.items()
    }
    try:
        returned = call(outside.keep(function), *positional, **keywords)
    finally:
        tracer.changes.close_generators()
    if tracer.refusal is not None:
        raise tracer.refusal
    if tracer.scopes:
        raise FusionError("an exception was caught that only some elements would raise")
    outputs: list[Traced] = []
    result = _rebuilder(returned, outputs)
    fusion, operands = _live_part(tracer, outputs)
    if (
        tracer.holds_python_floats
        and tracer.python_float is not DType.f64
        and any(value.dtype is DType.f64 for value in fusion.vals)
    ):
        return None
    outside.check_arrays()
    tracer.changes.check_context()
    tracer.keys.require_distinct()
    if not is_rehearsal:
        tracer.functions.write_back()
    guards = tracer.binder.finish([operand.code for operand in operands])
    sources = tuple(operand.source for operand in operands)
    examples = [operand.example for operand in operands]
    return Trace(
        fusion,
        sources,
        tracer.specialised,
        guards,
        guards.bind,
        result,
        examples,
    )


def parameter_names(function: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):  # torch's functions in C++ have no signature.
        names = []
    return [*names, *(f"argument{i}" for i in range(len(names), count))]


def _definition(function: Any) -> Location | None:
    function = inspect.unwrap(function) if isinstance(function, FunctionType) else function
    if not isinstance(function, FunctionType | MethodType):
        return None
    return Location(function.__code__.co_filename, function.__code__.co_firstlineno)


def _explained(error: BaseException, tracer: Tracer) -> FusionError:
    if isinstance(error, FusionError):
        return error
    if isinstance(error.__cause__, FusionError):  # an attribute that the real tensor lacks too
        return FusionError(error.__cause__.message, error.__cause__.hint)
    message, hint = f"{type(error).__name__}: {error}".removesuffix(": "), None
    name = re.search(r"'(\w+)'", str(error)) if isinstance(error, NameError) else None
    if name and name[1] in tracer.unset:
        message, hint = tracer.unset[name[1]].message, tracer.unset[name[1]].hint
    elif tracer.scopes:
        hint = "every side of a traced condition is traced, and a kernel cannot raise"
    return FusionError(message, hint)


def _rebuilder(tree: Any, outputs: list[Traced]) -> Rebuild:
    """Adds the tensors in `tree` to `outputs`, and says how to put real ones in their places."""
    tree = lifted(tuple(tree) if isinstance(tree, Sizes) else tree)
    if isinstance(tree, Traced):
        outputs.append(tree)
        return operator.itemgetter(len(outputs) - 1)
    entries = trees.children(tree)
    if entries is not None:
        parts = [_rebuilder(item, outputs) for _, item in entries]
        outline = trees.rebuild(tree, [None] * len(parts))
        if type(tree) is tuple:
            return lambda values: tuple([part(values) for part in parts])
        return lambda values: trees.rebuild(outline, [part(values) for part in parts])
    if not is_number(tree) and not is_constant(tree):
        raise FusionError(
            f"a fused function cannot return {describe_type(tree)}",
            hint="return tensors and plain values, alone or in tuples, lists, dicts or namedtuples",
        )
    constant = example_of(concrete(tree))
    return lambda values: constant


def _live_part(tracer: Tracer, results: list[Traced]) -> tuple[Fusion, list[Operand]]:
    outputs = [result.value for result in results]
    used = {*outputs, *(value for expr in exprs_for(outputs) for value in expr.inputs)}
    if any(value.numel == 0 for value in tracer.operands):
        used.update(tracer.operands)  # Ops on nothing fold away, but gradients of zero are due.
    inputs = [value for value in tracer.builder.fusion.inputs if value in used]
    if any(value not in tracer.operands for value in inputs):
        raise FusionError(
            "a value from inside a run-time loop is used after it",
            hint="assign it to a variable that has a value before the loop",
        )
    cloner = IrCloner()
    cloner.clone_all(inputs)
    fusion = cloner.builder.fusion
    fusion.outputs = cloner.clone_all(outputs)
    fusion.frozen_outputs = tuple(i for i, x in enumerate(results) if x.frozen is x.value)
    return fusion, [tracer.operands[value] for value in inputs]
