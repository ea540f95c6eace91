"""Chooses which forward values a backward program is given. It recomputes the rest from them.

The choice follows the program's structure and not its sizes, so a new batch size changes nothing.
It settles memory and accuracy alone: `autodiff` has the forward pass use whatever is saved.
"""

from collections import Counter
from collections.abc import Container, Sequence

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import nodes, ops
from cutlass_fuse.ir.nodes import Expr, Val, exprs_for, is_exact, under_views
from cutlass_fuse.ir.simplify import literal

_NEVER_REPEATED = (nodes.MatmulOp, nodes.LoopOp)
_COMPARISONS = {ops.LT, ops.LE, ops.GT, ops.GE, ops.EQ, ops.NE}
_STEPS = {ops.SIGN, ops.FLOOR, ops.CEIL, ops.TRUNC, ops.ROUND, ops.FLOOR_DIVIDE, ops.TRUNC_DIVIDE}


def choose_saved(
    gradients: Sequence[Val],
    results: Sequence[Val],
    frozen: Sequence[Val],
    seeds: Sequence[Val],
    active: Container[Val],
) -> dict[Val, DType]:
    """The values to save, inputs included, in running order, each with the dtype to store it in.

    Saved are a product's output, or the last value through which all use of it passes (the
    pre-activation); products' operands and `frozen` results, which the forward pass writes anyway;
    and reductions. Each keeps its own dtype, as in torch, with these exceptions:

    - reductions, and what the program widens to f32, are saved unrounded;
    - a mask that rounding might change is saved itself, or if the value behind it is needed as
      well, that value is saved unrounded;
    - so is a branch that meets one which is not `active`, that is, which gets no gradient.
    """
    forward = exprs_for(results)
    made = {value for expr in forward for value in expr.outputs}
    fixed = {value for value in frozen if value is under_views(value)}
    for expr in forward:
        if isinstance(expr, (*_NEVER_REPEATED, nodes.ReductionOp)):
            fixed.update(expr.outputs)
        if isinstance(expr, nodes.MatmulOp):
            fixed.update(base for base in map(under_views, expr.inputs[:2]) if base.ndim)
    for expr in exprs_for(gradients, known=made):
        match expr:
            case nodes.ReductionOp("argmax" | "argmin"):  # from the derivative of `max(dim)`
                fixed.add(expr.output)
            # In another kernel `a * b + c` may round otherwise, and no longer equal its maximum.
            case nodes.Pointwise(ops.EQ) if expr.inputs[0].dtype.kind == "float":
                fixed.update(x for x in map(under_views, expr.inputs) if x.ndim and x in made)

    saved = _cut(gradients, made, fixed, seeds)
    recomputed = _rounded_behind(exprs_for(gradients, known=set(saved)), saved, seeds)
    if decisions := set(filter(_is_decision, recomputed)):
        with_masks = _cut(gradients, made, fixed | decisions, seeds)
        if not any(source in with_masks for value in decisions for source in recomputed[value]):
            saved = with_masks
            recomputed = _rounded_behind(exprs_for(gradients, known=set(saved)), saved, seeds)
    unrounded = {
        source
        for value, sources in _rounded_behind(exprs_for(gradients), saved, seeds).items()
        if _is_decision(value)
        or (value in made and value in recomputed and value.dtype is value.dtype.compute)
        for source in sources
    } | _behind_references(forward, saved, active)
    return {x: x.dtype.compute if x in unrounded or _is_reduction(x) else x.dtype for x in saved}


def _cut(
    gradients: Sequence[Val], made: Container[Val], fixed: set[Val], seeds: Sequence[Val]
) -> list[Val]:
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
    return sorted(cut & (read | set(gradients)), key=lambda value: value.number)


def _is_reduction(value: Val) -> bool:
    return isinstance(value.definition, nodes.ReductionOp)


def _covers(value: Val, consumer: Val) -> bool:
    """Whether saving `consumer` in place of `value` costs neither memory nor accuracy."""
    # If its consumer is f32, a value that its own dtype would round is saved in f32 anyway.
    dtype = value.dtype if is_exact(value) else value.dtype.compute
    is_widened = dtype.itemsize < consumer.dtype.itemsize
    return value.numel >= consumer.numel and not is_widened and not _is_reduction(value)


def _rounded_behind(
    exprs: Sequence[Expr], saved: Sequence[Val], seeds: Sequence[Val]
) -> dict[Val, set[Val]]:
    """For each value that `exprs` compute without the seeds, the saved values behind it that their
    own dtype would round. It looks no further back than a product, which rounds anyway."""
    known, seeded = set(saved), set(seeds)
    sources = {x: {x} for x in saved if not is_exact(x) and not _is_reduction(x)}
    found: dict[Val, set[Val]] = {}
    for expr in exprs:
        behind = {source for value in expr.inputs for source in sources.get(value, ())}
        if not seeded.isdisjoint(expr.inputs):
            seeded.add(expr.output)
        elif behind and not isinstance(expr, nodes.MatmulOp) and not _reads_only_sign(expr, known):
            found[expr.output] = behind
            if not _is_decision(expr.output):
                sources[expr.output] = behind | sources.get(expr.output, set())
    return found


def _behind_references(
    forward: Sequence[Expr], saved: Sequence[Val], active: Container[Val]
) -> set[Val]:
    """The saved values behind each place where a trained branch meets an untrained one.

    A policy and its reference model are nearly equal. If only one of them were rounded, that
    rounding would be most of their difference.
    """
    rounded = {x for x in saved if not is_exact(x) and not _is_reduction(x)}
    behind: dict[Val, set[Val]] = {}  # rounded values, but not those that a product rounds anyway
    nearest: dict[Val, set[Val]] = {}  # the last rounded value or product on each path
    found: set[Val] = set()
    for expr in forward:
        sources = {source for x in expr.inputs for source in behind.get(x, ())}
        trained, untrained = (
            {last for x in expr.inputs if (x in active) is side for last in nearest.get(x, ())}
            for side in (True, False)
        )
        is_product = isinstance(expr, nodes.MatmulOp)
        if is_product:
            sources -= set(map(under_views, expr.inputs))
        elif trained and untrained - trained:  # A softmax's maximum is no other branch.
            found |= sources
        for value in expr.outputs:
            behind[value] = sources | (rounded & {value})
            if value.dtype.kind == "float":
                nearest[value] = {value} if is_product or value in rounded else trained | untrained
    return found


def _is_decision(value: Val) -> bool:
    """Whether it is a mask or a step, which the least change of an input may flip."""
    return value.dtype.kind != "float" or getattr(value.definition, "op", None) in _STEPS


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
