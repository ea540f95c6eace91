"""Reverse-mode differentiation: builds gradients beside the forward program, in ordinary ops.

A gradient is held in its value's compute type, and rounded only as a matrix operand or a result.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.ir import nodes, ops
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.nodes import Expr, Val, exprs_for
from cutlass_fuse.ir.softmax import as_log_softmax, as_softmax
from cutlass_fuse.ir.terms import Term
from cutlass_fuse.ir.transposes import (
    join_slices,
    product_gradient,
    scatter,
    sum_to,
    view_gradient,
)


class Cotangent(NamedTuple):
    """`guards` are the `where`s and branches that may have zeroed all that flows into `value`.

    Behind one, zero times anything is zero: the side that was not taken may hold NaN.
    """

    value: Val
    guards: frozenset[Expr] = frozenset()


def active_values(exprs: Sequence[Expr], sources: Sequence[Val]) -> set[Val]:
    """The values that torch would say require a gradient, if `sources` did."""
    active = set(sources)
    for expr in exprs:
        is_detach = isinstance(expr, nodes.Pointwise) and expr.op is ops.DETACH
        if not is_detach and not active.isdisjoint(expr.inputs):
            active.update(value for value in expr.outputs if value.dtype.kind == "float")
    return active


def pull_back(
    builder: IrBuilder, seeds: Sequence[tuple[Val, Val]], sources: Sequence[Val]
) -> dict[Val, Val]:
    """Given (output, its gradient) pairs, the gradient of each source that they depend on."""
    exprs = exprs_for(output for output, _ in seeds)
    active = active_values(exprs, sources)
    flows = _Flows(builder)
    for output, seed in seeds:
        flows.whole[output].append(Cotangent(seed))
    reached = {output for output, _ in seeds if output in active}
    for expr in reversed(exprs):
        if reached.isdisjoint(expr.outputs):
            continue
        reached.update(value for value in expr.inputs if value in active)
        builder.location = expr.location
        cotangent = next(filter(None, map(flows.total, expr.outputs)), None)
        if cotangent is None:
            continue
        if isinstance(expr, nodes.SliceOp):
            flows.slices[expr.inputs[0]].append((expr, cotangent))
            continue
        if whole := _through_softmax(builder, expr.output, cotangent):
            flows.whole[whole[0]].append(cotangent._replace(value=whole[1]))
            continue
        wanted = [position for position, value in enumerate(expr.inputs) if value in active]
        for position, flow in _input_cotangents(builder, expr, cotangent, wanted):
            flows.whole[expr.inputs[position]].append(flow)

    gradients = {}
    for source in sources:
        if source in reached:
            total = flows.total(source)
            value = total.value if total else builder.full(source.shape, 0, source.dtype)
            gradients[source] = (
                value if value.dtype is source.dtype else builder.cast(value, source.dtype)
            )
    return gradients


class _Flows:
    """What has flowed back to each value. Slices wait, so that neighbours join in one `cat`."""

    def __init__(self, builder: IrBuilder) -> None:
        self._builder = builder
        self.whole: Mapping[Val, list[Cotangent]] = defaultdict(list)
        self.slices: Mapping[Val, list[tuple[nodes.SliceOp, Cotangent]]] = defaultdict(list)

    def total(self, value: Val) -> Cotangent | None:
        whole, slices = self.whole[value], self.slices[value]
        terms = [flow.value for flow in whole]
        terms += join_slices(self._builder, value, [(expr, flow.value) for expr, flow in slices])
        if not terms:
            return None
        result = terms[0]
        for term in terms[1:]:
            result = self._builder.pointwise(ops.ADD, result, term)
        guards = [flow.guards for flow in whole] + [flow.guards for _, flow in slices]
        return Cotangent(result, frozenset().union(*guards) if all(guards) else frozenset())


def _input_cotangents(
    builder: IrBuilder, expr: Expr, cotangent: Cotangent, wanted: Sequence[int]
) -> Iterator[tuple[int, Cotangent]]:
    gradient, guards = cotangent
    source = expr.inputs[0]
    match expr:
        case nodes.Pointwise():
            yield from _through_pointwise(builder, expr, cotangent, wanted)
        case nodes.CastOp():
            if gradient.dtype.compute is not source.dtype.compute:
                gradient = builder.cast(gradient, source.dtype.compute)
            yield 0, Cotangent(gradient, guards)
        case nodes.ViewOp():
            yield 0, Cotangent(view_gradient(builder, expr, gradient), guards)
        case nodes.CatOp(axis):
            for position in wanted:
                start = sum(part.shape[axis] for part in expr.inputs[:position])
                stop = start + expr.inputs[position].shape[axis]
                yield position, Cotangent(builder.slice(gradient, axis, start, stop), guards)
        case nodes.GatherOp():
            yield 0, Cotangent(scatter(builder, expr, gradient), guards)
        case nodes.ReductionOp():
            yield 0, Cotangent(_through_reduction(builder, expr, cotangent), guards)
        case nodes.MatmulOp():
            # Guarding a product costs passes of its own, so only an `if` around it does that.
            guards = frozenset(guard for guard in guards if _may_enclose(guard, expr))
            for position in wanted:
                flow = product_gradient(builder, expr, gradient, position, bool(guards))
                yield position, Cotangent(flow, guards)
        case _:
            raise FusionError(
                "a run-time loop cannot be differentiated",
                hint="loop over `range` or `cf.range_constexpr` with a Python int, "
                "or `.detach()` what goes into the loop",
                location=expr.location,
            )


def _through_softmax(
    builder: IrBuilder, result: Val, cotangent: Cotangent
) -> tuple[Val, Val] | None:
    """If `result` is a softmax or its logarithm, its input and that input's gradient.

    As in torch, this reads the result alone. Step by step, a second tensor would have to be saved.
    """
    y, gradient = Term(builder, result), Term(builder, cotangent.value)

    def total(value: Val, axes: tuple[int, ...]) -> Val:
        return builder.broadcast(builder.reduce("sum", value, axes), axes)

    if found := as_softmax(result):
        centred = gradient - total(_times(builder, cotangent, y), found[1])
        return found[0], _times(builder, cotangent._replace(value=centred.value), y)
    if found := as_log_softmax(result):
        summed = cotangent._replace(value=total(gradient.value, found[1]))
        return found[0], (gradient - _times(builder, summed, y.exp())).value
    return None


def _may_enclose(guard: Expr, product: Expr) -> bool:
    """Whether `guard` is an `if` whose condition is settled without the product."""
    is_branch = isinstance(guard, nodes.Pointwise) and guard.op is ops.BRANCH
    return is_branch and not any(expr is product for expr in exprs_for(guard.inputs[:1]))


def _through_pointwise(
    builder: IrBuilder, expr: nodes.Pointwise, cotangent: Cotangent, wanted: Sequence[int]
) -> Iterator[tuple[int, Cotangent]]:
    if expr.op.partials is None:
        raise FusionError(
            f"`{expr.op.name}` has no derivative",
            hint="`.detach()` its input, or call the function under `torch.no_grad()`",
            location=expr.location,
        )
    partials = expr.op.partials(*(Term(builder, value) for value in (expr.output, *expr.inputs)))
    guards = cotangent.guards | ({expr} if expr.op in (ops.WHERE, ops.BRANCH) else set())
    for position in wanted:
        if partials[position] is not None:
            flow = _times(builder, cotangent, partials[position])
            yield position, Cotangent(sum_to(builder, flow, expr.inputs[position].shape), guards)


def _times(builder: IrBuilder, cotangent: Cotangent, partial: Term | float) -> Val:
    gradient = Term(builder, cotangent.value)
    if not isinstance(partial, Term):
        return (
            gradient if partial == 1 else -gradient if partial == -1 else gradient * partial
        ).value
    if partial.value.dtype is DType.bool:
        return gradient.where(partial, 0).value
    product = gradient * partial
    return (product.where(gradient != 0, 0) if cotangent.guards else product).value


def _through_reduction(builder: IrBuilder, expr: nodes.ReductionOp, cotangent: Cotangent) -> Val:
    def restored(value: Val) -> Term:
        return Term(builder, builder.broadcast(value, expr.axes))

    def total(term: Term) -> Term:
        return restored(builder.reduce("sum", term.value, expr.axes))

    x, y, gradient = Term(builder, expr.inputs[0]), restored(expr.output), restored(cotangent.value)
    match expr.kind:
        case "sum":
            return builder.expand(gradient.value, x.value.shape)
        case "amax" | "amin" if expr.first_wins:
            best = builder.reduce("argmax" if expr.kind == "amax" else "argmin", x.value, expr.axes)
            shape = [n if axis in expr.axes else 1 for axis, n in enumerate(x.value.shape)]
            positions = builder.reshape(builder.iota(math.prod(shape)), shape)
            return gradient.where(restored(best) == positions, 0).value
        case "amax" | "amin":  # Ties share the gradient, as in torch.
            is_best = x == y
            ties = total(Term(builder, builder.cast(is_best.value, x.value.dtype.compute)))
            return (gradient * ties.reciprocal()).where(is_best, 0).value
        case "logsumexp":
            partial = (x - y).exp()
        case "sumexp":
            partial = (x - restored(builder.reduce("amax", x.value, expr.axes))).exp()
        case _:
            count = math.prod(x.value.shape[axis] for axis in expr.axes)
            share = builder.constant(1 / count, x.value.dtype, varies=True)
            partial = (x - total(x) * share) * 2
    return _times(builder, cotangent._replace(value=gradient.value), partial)
