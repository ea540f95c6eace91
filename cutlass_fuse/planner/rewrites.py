"""Turns the user's program into an equal one that fuses better, and that the hardware can run."""

from dataclasses import replace

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.legality import multiplies
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.gemm.template import FP8
from cutlass_fuse.ir import nodes, ops
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.cloner import IrCloner
from cutlass_fuse.ir.nodes import Expr, Fusion, Val, is_exact
from cutlass_fuse.planner.gather import gather_by_sum
from cutlass_fuse.planner.graph import Graph
from cutlass_fuse.planner.norm_fold import split_row_scale
from cutlass_fuse.planner.notes import Notes
from cutlass_fuse.planner.slice_hoist import hoist_slices


def prepare(fusion: Fusion, target: Target, notes: Notes) -> IrBuilder:
    """A builder that holds the rewritten program, in which every rounding is a `CastOp`."""
    for value in fusion.vals:
        if value.dtype is DType.f64:
            raise FusionError(
                "kernels do not compute in float64",
                hint="pass float32 or narrower tensors",
                location=value.definition.location if value.definition else None,
            )
    fusion = hoist_slices(fusion)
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
                return gather_by_sum(builder, inputs[0], axis, inputs[1])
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
