"""Recognises softmax and log_softmax, which are traced as their formulas."""

from cutlass_fuse.ir import nodes, ops
from cutlass_fuse.ir.nodes import Val

Match = tuple[Val, tuple[int, ...]]  # x, and the axes of the sum


def operands_of(value: Val, op: ops.Op) -> tuple[Val, ...]:
    """The operands, if `op` gives the value."""
    expr = value.definition
    return expr.inputs if isinstance(expr, nodes.Pointwise) and expr.op is op else ()


def as_softmax(value: Val) -> Match | None:
    """Matches `exp(x) * reciprocal(sum(exp(x)))`."""
    match operands_of(value, ops.MUL):
        case (weights, scale) if found := _of_denominator(scale, ops.RECIPROCAL):
            return found if operands_of(weights, ops.EXP) == found[:1] else None
    return None


def as_log_softmax(value: Val) -> Match | None:
    """Matches `x - log(sum(exp(x)))`."""
    match operands_of(value, ops.SUB):
        case (x, logarithm) if found := _of_denominator(logarithm, ops.LOG):
            return found if found[0] is x else None
    return None


def _of_denominator(value: Val, op: ops.Op) -> Match | None:
    """Matches `op(exp(x).sum(axes, keepdim=True))`."""
    match [total.definition for total in operands_of(value, op)]:
        case [nodes.BroadcastOp(axes, inputs=(Val(definition=nodes.ReductionOp("sum") as total),))]:
            exponents = operands_of(total.inputs[0], ops.EXP)
            return (exponents[0], axes) if exponents and total.axes == axes else None
    return None
