"""Cuts the traced body of a run-time loop out of the program, as a function of scalars."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.promotion import common_shape
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.ir import nodes
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.nodes import Expr, Val, exprs_for


@dataclass(frozen=True)
class _Before:
    """The values that are older than `first`."""

    first: Val

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Val) and value.number < self.first.number


def build_loop(
    placeholders: Sequence[Val], initial: Sequence[Val], following: Sequence[Val], unroll: int
) -> list[Val]:
    """The last value of each placeholder. What depends on none of them is worked out beforehand."""
    tracer, body = current(), IrBuilder()
    scalars = {value: body.input(value.dtype, (), value.label) for value in placeholders}
    changing = set(placeholders)
    refused: dict[Val, Expr] = {}
    inputs = list(initial)

    def scalar(value: Val) -> Val:
        if value in refused:
            raise FusionError(
                "a run-time loop works element by element, and this mixes elements that it changes",
                hint="move it out of the loop, or unroll the loop with `range`",
                location=refused[value].location,
            )
        if value not in scalars:
            match value.definition:
                case nodes.Constant(number, varies=False):
                    scalars[value] = body.constant(number, value.dtype)
                case _:
                    scalars[value] = body.input(value.dtype, (), value.label)
                    inputs.append(value)
        return scalars[value]

    for expr in exprs_for(following, known=_Before(placeholders[0])):
        if changing.isdisjoint(expr.inputs):
            continue
        changing.update(expr.outputs)
        if expr.output in tracer.uniform:
            scalars[expr.output] = scalar(tracer.uniform[expr.output])
        elif _only_broadcasts(expr):
            scalars[expr.output] = scalar(expr.inputs[0])
        elif isinstance(expr, nodes.Pointwise | nodes.CastOp | nodes.LoopOp):
            body.location = expr.location
            copy = dataclasses.replace(expr, inputs=tuple(map(scalar, expr.inputs)))
            outputs = body.insert(copy, tuple(value.dtype for value in expr.outputs)).outputs
            for original, output in zip(expr.outputs, outputs, strict=True):
                scalars[original], output.label = output, original.label
        else:
            refused[expr.output] = expr
    body.fusion.outputs = [scalar(value) for value in following]

    builder = tracer.builder
    shape = common_shape([*placeholders, *inputs])
    if shape != common_shape(inputs):
        inputs[0] = builder.expand(inputs[0], shape)
    results = builder.loop(body.fusion, inputs, unroll)
    return [_shrunk(*pair) for pair in zip(results, placeholders, strict=True)]


def _only_broadcasts(expr: Expr) -> bool:
    if isinstance(expr, nodes.BroadcastOp):
        return expr.axes == tuple(range(len(expr.axes)))
    return isinstance(expr, nodes.ExpandOp)


def _shrunk(result: Val, like: Val) -> Val:
    """A loop's results all have its shape. This drops the axes along which one does not change."""
    tracer, extra = current(), result.ndim - like.ndim
    if result.numel == 0:
        return tracer.builder.full(like.shape, 0, like.dtype)
    value = result
    for axis, extent in enumerate((1,) * extra + like.shape):
        value = tracer.builder.slice(value, axis, 0, extent)
    value = tracer.builder.squeeze(value, range(extra))
    if value is not result:
        tracer.uniform[value] = result
    return value
