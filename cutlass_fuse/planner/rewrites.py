"""Turns the user's program into an equal one that fuses better, and that the hardware can run."""

import math
from dataclasses import replace

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.legality import multiplies
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.gemm.template import FP8
from cutlass_fuse.ir import nodes, ops
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.cloner import IrCloner
from cutlass_fuse.ir.nodes import Expr, Fusion, Val
from cutlass_fuse.planner.graph import Graph
from cutlass_fuse.planner.norm_fold import split_row_scale
from cutlass_fuse.planner.notes import Notes
from cutlass_fuse.planner.views import is_exact, under_reshapes


def prepare(fusion: Fusion, target: Target, notes: Notes) -> IrBuilder:
    """A builder that holds the rewritten program, in which every rounding is a `CastOp`."""
    for value in fusion.vals:
        if value.dtype is DType.f64:
            raise FusionError(
                "kernels do not compute in float64",
                hint="pass float32 or narrower tensors",
                location=value.definition.location if value.definition else None,
            )
    if any(isinstance(expr, nodes.SliceOp) for expr in fusion.exprs):
        fusion = _SliceHoister(fusion).cloner.clone_fusion(fusion)
    cloner = _Rewriter(fusion, target, notes).cloner
    copy = cloner.clone_fusion(fusion)
    pairs = zip(copy.outputs, fusion.outputs, strict=True)
    copy.outputs = [rounded(cloner.builder, new, old.dtype) for new, old in pairs]
    return cloner.builder


def rounded(builder: IrBuilder, value: Val, dtype: DType) -> Val:
    """`value` in `dtype`. The cast goes under views, so that all views share one rounded copy."""
    if value.dtype is dtype and is_exact(value):
        return value
    views: list[Val] = []
    while isinstance(value.definition, nodes.ViewOp) and not isinstance(
        value.definition, nodes.SliceOp
    ):
        views.append(value)
        value = value.operands[0]
    result = builder.cast(value, dtype)
    result.label = result.label or value.label
    for view in reversed(views):
        assert view.definition is not None
        result = builder.define(replace(view.definition, inputs=(result,)), dtype, view.shape)
        result.label = result.label or view.label
    return result


class _SliceHoister:
    """Slices the operands instead of the product, when the rest of it is of no use to anything."""

    def __init__(self, fusion: Fusion) -> None:
        self._graph = Graph(fusion)
        self.cloner = IrCloner(rewrite=self._rewrite)

    def _rewrite(self, builder: IrBuilder, expr: Expr, inputs: tuple[Val, ...]) -> Val | None:
        if not isinstance(expr, nodes.SliceOp) or not expr.output.numel:
            return None
        chain = self._private_chain(expr)
        if chain is None:
            return None
        axis, copies = expr.axis, self.cloner.copies
        stop = expr.start + (expr.output.shape[axis] - 1) * expr.step + 1

        def cut(value: Val, axis: int = axis) -> Val:
            is_stretched = not value.shape or value.shape[axis] == 1
            return (
                value if is_stretched else builder.slice(value, axis, expr.start, stop, expr.step)
            )

        head, *rest = chain
        matmul = copies[under_reshapes(head)].definition
        assert matmul is not None
        a, b = matmul.inputs
        if axis == head.ndim - 1:
            b = cut(b, 1)
        else:
            a = cut(builder.reshape(a, (*head.shape[:-1], a.shape[1])))
            a = builder.reshape(a, (a.numel // a.shape[-1], a.shape[-1]))
        product = builder.define(
            replace(matmul, inputs=(a, b)), head.dtype, (a.shape[0], b.shape[1])
        )
        cuts = {head: builder.reshape(product, expr.output.shape)}
        for value in rest:
            assert value.definition is not None
            operands = tuple(cuts.get(x) or cut(copies[x]) for x in value.operands)
            builder.location = value.definition.location
            copy = replace(value.definition, inputs=operands)
            cuts[value] = builder.define(copy, value.dtype, expr.output.shape)
        return cuts[expr.inputs[0]]

    def _private_chain(self, expr: nodes.SliceOp) -> list[Val] | None:
        """A product, then the pointwise values from it to the slice, if nothing else uses them."""
        graph, (source,) = self._graph, expr.inputs
        if not graph.products_behind(source):
            return None
        latest = graph.products[graph.products_behind(source).bit_length() - 1]
        bit = graph.bit[latest.output]
        chain: set[Val] = set()
        pending = [source]
        while pending:
            value = pending.pop()
            if value not in chain and graph.products_behind(value) & bit:
                chain.add(value)
                if value is not latest.output:
                    pending.extend(value.operands)
        if any(operand.ndim != 2 for operand in latest.inputs):
            return None
        for value in chain:
            if value in graph.outputs or any(
                use is not expr and use.output not in chain for use in graph.uses(value)
            ):
                return None
        ordered = sorted(chain, key=lambda value: value.number)
        views = [value for value in ordered if under_reshapes(value) is latest.output]
        rest = ordered[len(views) :]
        elementwise = (nodes.Pointwise, nodes.CastOp)
        if any(not isinstance(v.definition, elementwise) for v in rest) or any(
            len(graph.uses(view)) > 1 for view in views[:-1]
        ):
            return None
        chain_shapes = {value.shape for value in (views[-1], *rest)}
        return [views[-1], *rest] if len(chain_shapes) == 1 else None


class _Rewriter:
    def __init__(self, fusion: Fusion, target: Target, notes: Notes) -> None:
        self._graph = Graph(fusion)
        self._target = target
        self._notes = notes
        self.cloner = IrCloner(rewrite=self._rewrite)

    def _rewrite(self, builder: IrBuilder, expr: Expr, inputs: tuple[Val, ...]) -> Val | None:
        match expr:
            case nodes.MatmulOp():
                return self._matmul(builder, expr, inputs)
            case nodes.GatherOp(axis) if (
                expr.output.shape[axis] == 1
                and expr.output.dtype.kind == "float"
                and self._graph.products_behind(expr.inputs[0])
            ):
                return _gather_by_sum(builder, inputs[0], axis, inputs[1])
        return None

    def _matmul(self, builder: IrBuilder, expr: nodes.MatmulOp, inputs: tuple[Val, ...]) -> Val:
        a, b, *offsets = inputs
        dtypes = [operand.dtype for operand in expr.inputs[:2]]
        folded = split_row_scale(expr, self._graph, self.cloner)
        if folded is not None:
            a, op, scale = folded
            self._notes.add(
                expr,
                "the norm's row scale is applied after this product, so its operand is rounded "
                "before scaling and not after; an explicit cast keeps the order as written",
            )
        builder.location = expr.location
        a, b = rounded(builder, a, dtypes[0]), rounded(builder, b, dtypes[1])
        if dtypes[0] in FP8 and not multiplies(dtypes[0], dtypes[1], self._target):
            self._notes.add(expr, f"{self._target.arch} has no fp8 MMA: the operands are widened")
            a, b = rounded(builder, a, DType.bf16), rounded(builder, b, DType.bf16)
        elif dtypes[0] is DType.f32 and not expr.allow_tf32:
            self._notes.add(expr, "for f32 accuracy, the operands are split into TF32 parts")
            a_low, a_finite, a_high = _tf32_parts(builder, a)
            b_low, b_finite, b_high = _tf32_parts(builder, b)
            a = builder.cat([a_low, a_finite, a_high], a.ndim - 1)
            b = builder.cat([b_finite, b_low, b_high], b.ndim - 2)
        result = expr.output
        product = builder.define(replace(expr, inputs=(a, b, *offsets)), result.dtype, result.shape)
        return (
            product if folded is None else builder.pointwise(op, product, scale, dtype=result.dtype)
        )


def _tf32_parts(builder: IrBuilder, value: Val) -> tuple[Val, Val, Val]:
    """The low part, the high part where it is finite, and the high part.

    An infinity takes part in the product of the high parts only: times a low part of 0 it is NaN.
    """
    high = builder.pointwise(ops.ROUND_TF32, value)
    low = builder.pointwise(ops.ROUND_TF32, builder.pointwise(ops.SUB, value, high))
    is_finite, zero = builder.pointwise(ops.ISFINITE, value), builder.constant(0, DType.f32)
    low, finite = (builder.pointwise(ops.WHERE, is_finite, part, zero) for part in (low, high))
    return low, finite, high


def _gather_by_sum(builder: IrBuilder, source: Val, axis: int, index: Val) -> Val:
    """One element of each line, as the sum of the line with all others zeroed: tiles can do that.

    Ops whose other inputs are constant along the line, as in log_softmax, move after the gather.
    """
    after: list[tuple[Val, Val]] = []
    while isinstance(source.definition, nodes.Pointwise):
        along = {x for x in source.operands if x.shape and x.shape[axis] > 1}
        if len(along) != 1:
            break
        (inner,) = along
        if inner.shape != source.shape or inner.dtype.kind != "float":
            break
        after.append((source, inner))
        source = inner
    extent = source.shape[axis]
    index = builder.cast(index, DType.i64)
    is_inside = builder.pointwise(
        ops.LOGICAL_AND,
        builder.pointwise(ops.GE, index, builder.constant(0, DType.i64)),
        builder.pointwise(ops.LT, index, builder.constant(extent, DType.i64, varies=True)),
    )
    others = [other for other in range(source.ndim) if other != axis]
    positions = builder.broadcast(builder.iota(extent, DType.i32), others)
    is_wanted = builder.pointwise(ops.EQ, positions, builder.cast(index, DType.i32))
    masked = builder.pointwise(ops.WHERE, is_wanted, source, builder.constant(0, source.dtype))
    result = builder.broadcast(builder.reduce("sum", masked, [axis]), [axis])
    for value, inner in reversed(after):
        assert isinstance(value.definition, nodes.Pointwise)
        operands = (result if operand is inner else operand for operand in value.operands)
        result = builder.pointwise(value.definition.op, *operands, dtype=value.dtype)
    return builder.pointwise(ops.WHERE, is_inside, result, builder.constant(math.nan, result.dtype))
