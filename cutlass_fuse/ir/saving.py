"""Chooses which forward values a backward program is given. It recomputes the rest from them.

The choice follows the program's structure and not its sizes, so a new batch size changes nothing.
"""

from collections import Counter
from collections.abc import Container, Sequence

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import nodes, ops
from cutlass_fuse.ir.nodes import Expr, Val, exprs_for
from cutlass_fuse.ir.simplify import literal

_NEVER_REPEATED = (nodes.MatmulOp, nodes.LoopOp)
_COMPARISONS = {ops.LT, ops.LE, ops.GT, ops.GE, ops.EQ, ops.NE}
_STEPS = {ops.SIGN, ops.FLOOR, ops.CEIL, ops.TRUNC, ops.ROUND, ops.FLOOR_DIVIDE, ops.TRUNC_DIVIDE}


def choose_saved(
    gradients: Sequence[Val], results: Sequence[Val], seeds: Sequence[Val]
) -> dict[Val, DType]:
    """The values to save, inputs included, each with the dtype to store it in.

    Saved are a product's output, or the last value through which all use of it passes (the
    pre-activation); products' operands and `results`, which the forward pass writes anyway; and
    reductions, in their compute type.

    Rounding must not change a mask, so one that it might change is saved, or
    if the value behind it is needed as well, that value is saved unrounded.
    """
    forward = exprs_for(results)
    made = {value for expr in forward for value in expr.outputs}
    fixed = {value for value in results if value is _base(value)}
    for expr in forward:
        if isinstance(expr, (*_NEVER_REPEATED, nodes.ReductionOp)):
            fixed.update(expr.outputs)
        if isinstance(expr, nodes.MatmulOp):
            fixed.update(base for base in map(_base, expr.inputs[:2]) if base.ndim)

    for expr in exprs_for(gradients, known=made):  # The derivative of `max(dim)` adds an argmax.
        if isinstance(expr, nodes.ReductionOp) and expr.kind in ("argmax", "argmin"):
            fixed.add(expr.output)

    saved = _cut(gradients, made, fixed, seeds)
    decisions, suspects = _unstable_decisions(gradients, saved, seeds)
    if decisions:
        with_masks = _cut(gradients, made, fixed | decisions, seeds)
        if suspects.isdisjoint(with_masks):
            saved = with_masks
        else:
            saved.update((value, value.dtype.compute) for value in suspects)

    # exp(x - logsumexp(x)) sums to 1 only if both come from the same x, rounded or not.
    for value in list(saved):
        match value.definition:
            case nodes.ReductionOp("logsumexp", inputs=(x,)) if x in saved and _rounds(x, saved):
                del saved[value]
    return saved


def _base(value: Val) -> Val:
    while isinstance(value.definition, nodes.ViewOp):
        value = value.operands[0]
    return value


def _cut(
    gradients: Sequence[Val], made: Container[Val], fixed: set[Val], seeds: Sequence[Val]
) -> dict[Val, DType]:
    """Starts from `fixed` values and inputs, and moves forward wherever that saves no more."""
    exprs = exprs_for(gradients, known=fixed)
    uses = Counter(value for expr in exprs for value in set(expr.inputs)) + Counter(gradients)
    cut = {value for value in uses if value in fixed or value.definition is None} - set(seeds)
    for expr in exprs:
        output = expr.output
        if output not in made:
            continue
        freed = [x for x in set(expr.inputs) if x in cut and uses[x] == 1 and _covers(x, output)]
        if len(freed) > 1 or any(x.definition is not None for x in freed):
            cut.add(output)
    read = {value for expr in exprs_for(gradients, known=cut) for value in expr.inputs}
    chosen = sorted(cut & (read | set(gradients)), key=lambda value: value.number)
    return {x: x.dtype.compute if _is_reduction(x) else x.dtype for x in chosen}


def _is_reduction(value: Val) -> bool:
    return isinstance(value.definition, nodes.ReductionOp)


def _covers(value: Val, consumer: Val) -> bool:
    """Whether saving `consumer` in place of `value` costs neither memory nor accuracy."""
    is_widened = value.dtype.itemsize < consumer.dtype.itemsize
    return value.numel >= consumer.numel and not is_widened and not _is_reduction(value)


def _rounds(value: Val, saved: dict[Val, DType]) -> bool:
    expr = _base(value).definition
    is_exact = expr is None or isinstance(expr, nodes.CastOp)
    return saved[value] is not value.dtype.compute and not is_exact


def _unstable_decisions(
    gradients: Sequence[Val], saved: dict[Val, DType], seeds: Sequence[Val]
) -> tuple[set[Val], set[Val]]:
    """The masks and steps that would be recomputed from rounded values; and those values."""
    rounded = {value: {value} for value in saved if _rounds(value, saved)}
    seeded = set(seeds)
    decisions: set[Val] = set()
    suspects: set[Val] = set()
    for expr in exprs_for(gradients, known=saved):
        behind = {source for value in expr.inputs for source in rounded.get(value, ())}
        if not seeded.isdisjoint(expr.inputs):
            seeded.add(expr.output)
        elif not behind or _reads_only_sign(expr, saved):
            continue
        elif expr.output.dtype.kind != "float" or getattr(expr, "op", None) in _STEPS:
            decisions.add(expr.output)
            suspects |= behind
        else:
            rounded[expr.output] = behind
    return decisions, suspects


def _reads_only_sign(expr: Expr, saved: Container[Val]) -> bool:
    """Rounding keeps the sign of a saved value, and its being zero, unless it underflows."""
    if not isinstance(expr, nodes.Pointwise) or not (
        expr.op is ops.SIGN or expr.op in _COMPARISONS
    ):
        return False
    others = [value for value in expr.inputs if literal(value) != 0]
    if len(others) != 1:
        return False
    value = others[0]
    while value not in saved and isinstance(value.definition, nodes.ViewOp):
        value = value.operands[0]
    return value in saved
