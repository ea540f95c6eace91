"""Reductions in two stages: partial results, then what combines them."""

import math
from collections.abc import Sequence

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import ops
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.nodes import Reduction, ReductionOp, Val
from cutlass_fuse.ir.terms import Term

POSITIONS = ("argmax", "argmin")

# One block reduces about this many elements in the time that another launch would take.
SMALL_WORK = 2**16


def field_dtypes(kind: Reduction, dtype: DType) -> tuple[DType, ...]:
    """The fields of a partial result, as `program.Partial` lists them."""
    if kind in POSITIONS:
        return dtype.compute, DType.i32
    return (dtype.compute,) * {"deviation": 3, "sumexp": 2}.get(kind, 1)


def combine(builder: IrBuilder, kind: Reduction, fields: Sequence[Val], axis: int) -> Val:
    """The whole result, from partial results that lie in order along `axis`."""

    def total(value: Val) -> Val:
        return builder.broadcast(builder.reduce("sum", value, [axis]), [axis])

    if kind in POSITIONS:
        best, positions = fields
        winner = builder.broadcast(builder.reduce(kind, best, [axis]), [axis])
        return builder.cast(
            builder.squeeze(builder.gather(positions, axis, winner), [axis]), DType.i64
        )
    if kind == "deviation":  # Chan, Golub and LeVeque's update: no difference of large squares.
        counts, means, deviations = fields
        weighted = total(builder.pointwise(ops.MUL, counts, means))
        shifts = builder.pointwise(
            ops.SUB, means, builder.pointwise(ops.DIV, weighted, total(counts))
        )
        between = builder.pointwise(ops.MUL, counts, builder.pointwise(ops.MUL, shifts, shifts))
        return builder.reduce("sum", builder.pointwise(ops.ADD, deviations, between), [axis])
    if kind == "sumexp":
        peaks, sums = (Term(builder, field) for field in fields)
        highest = builder.broadcast(builder.reduce("amax", peaks.value, [axis]), [axis])
        return builder.reduce("sum", (sums * (peaks - highest).exp()).value, [axis])
    return builder.reduce(kind, fields[0], [axis])


def maximum_from_sumexp(builder: IrBuilder, fields: Sequence[Val], axis: int) -> Val:
    """`amax`, from the partial results of a `sumexp` of the same elements.

    Their peaks are kept finite. A sum is 0, infinite or NaN just where the true maximum is -inf,
    inf or NaN.
    """
    peaks, sums = (Term(builder, field) for field in fields)
    maxima = peaks.where((sums > 0) & sums.isfinite(), (sums - 0.5) * math.inf)
    return builder.reduce("amax", maxima.value, [axis])


def chunk_length(expr: ReductionOp) -> int | None:
    """How to cut a reduction whose few results would leave most of the GPU idle."""
    source, results = expr.inputs[0], expr.output.numel
    length = source.numel // results
    is_contiguous = all(n == 1 for n in source.shape[max(expr.axes, default=0) + 1 :])
    enough = 128 if is_contiguous else 2**12
    if source.numel <= SMALL_WORK or (results >= enough and length < 2**31):
        return None
    wanted = max(4096 if is_contiguous else 64, min(2 * source.numel // SMALL_WORK, 2**24))
    chunk = 1 << (wanted - 1).bit_length()
    return chunk if length >= 2 * chunk else None


def in_chunks(builder: IrBuilder, expr: ReductionOp, chunk: int) -> tuple[list[Val], Val]:
    """The reductions of the first stage, and the result in terms of them."""
    (source,) = expr.inputs
    # The reduced axes are merged where the last of them is, which keeps the order in memory.
    last = expr.axes[-1]
    before = [axis for axis in range(last) if axis not in expr.axes]
    source = builder.permute(source, [*before, *expr.axes, *range(last + 1, source.ndim)])
    axis, kept = len(before), expr.output.shape
    length = source.numel // math.prod(kept)
    source = builder.reshape(source, (*kept[:axis], length, *kept[axis:]))
    whole = length - length % chunk
    stage: list[Val] = []

    def reduced(kind: Reduction, chunks: Val) -> Val:
        stage.append(builder.reduce(kind, chunks, [axis + 1]))
        return stage[-1]

    def fields_of(start: int, stop: int, size: int) -> list[Val]:
        count = (stop - start) // size
        part = builder.slice(source, axis, start, stop)
        chunks = builder.reshape(part, (*kept[:axis], count, size, *kept[axis:]))
        result = reduced(expr.kind, chunks)
        if expr.kind in POSITIONS:
            firsts = builder.reshape(builder.iota(count), (count,) + (1,) * (len(kept) - axis))
            for op, number in ((ops.MUL, size), (ops.ADD, start)):
                firsts = builder.pointwise(op, firsts, builder.constant(number, DType.i64, True))
            best = reduced("amax" if expr.kind == "argmax" else "amin", chunks)
            return [best, builder.pointwise(ops.ADD, result, firsts)]
        if expr.kind == "deviation":
            counts = builder.expand(builder.constant(size, result.dtype, True), result.shape)
            return [counts, builder.pointwise(ops.DIV, reduced("sum", chunks), counts), result]
        return [reduced("amax", chunks), result] if expr.kind == "sumexp" else [result]

    parts = [fields_of(0, whole, chunk)]
    if whole < length:
        parts.append(fields_of(whole, length, length - whole))
    fields = [builder.cat(field, axis) for field in zip(*parts, strict=True)]
    return stage, combine(builder, expr.kind, fields, axis)
