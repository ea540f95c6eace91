"""Tensors made from nothing: constants, positions, masks and random numbers.

They take no memory and belong to no device, so `device=` and `memory_format=` have nothing to
choose.
"""

import math
from collections.abc import Sequence
from typing import Any

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.binding import Seed
from cutlass_fuse.frontend.library import views
from cutlass_fuse.frontend.library.arguments import check_kind, integer, integers, one_form
from cutlass_fuse.frontend.library.indexing import positions
from cutlass_fuse.frontend.library.narrow import check_range
from cutlass_fuse.frontend.library.pointwise import (
    cast,
    is_literal,
    masked_fill,
    scaled,
    truncated,
    where,
)
from cutlass_fuse.frontend.library.writes import stored
from cutlass_fuse.frontend.numbers import derive
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.parameters import Device, Dtype, Int, Ints, MemoryFormat, Number, Scalar
from cutlass_fuse.frontend.promotion import apply, dtype_named, held, kind_of, tensor_type
from cutlass_fuse.frontend.tracer import Operand, current
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir import ops


def _shape(size: Ints) -> tuple[int, ...]:
    shape = integers(size)
    if min(shape, default=0) < 0:
        raise FusionError(f"shape {shape} has a negative size")
    return shape


@operation(method=False)
def full(
    size: Ints, fill_value: Scalar, *, dtype: Dtype | None = None, device: Device | None = None
) -> Traced:
    shape = _shape(size)
    dtype = tensor_type([fill_value]) if dtype is None else dtype_named(dtype)
    if shape:  # `torch.tensor(1e9, dtype=torch.half)` is an infinity.
        check_range(fill_value, dtype)
    return Traced(current().builder.expand(cast(fill_value, dtype).value, shape))


@operation(method=False)
def full_like(
    input: Traced,
    fill_value: Scalar,
    *,
    dtype: Dtype | None = None,
    device: Device | None = None,
    memory_format: MemoryFormat | None = None,
) -> Traced:
    return full(input.extents, fill_value, dtype=dtype_named(dtype, input.element))


@operation(function=False)
def new_full(
    input: Traced,
    size: Ints,
    fill_value: Scalar,
    *,
    dtype: Dtype | None = None,
    device: Device | None = None,
) -> Traced:
    return full(size, fill_value, dtype=dtype_named(dtype, input.element))


def _register_filled(name: str, number: float) -> None:
    def make(
        *sizes: Ints,
        size: Ints | None = None,
        dtype: Dtype | None = None,
        device: Device | None = None,
        memory_format: MemoryFormat | None = None,
    ) -> Traced:
        return full(one_form("size", sizes, size), number, dtype=dtype)

    def like(
        input: Traced,
        *,
        dtype: Dtype | None = None,
        device: Device | None = None,
        memory_format: MemoryFormat | None = None,
    ) -> Traced:
        return full_like(input, number, dtype=dtype)

    def new(
        input: Traced,
        *sizes: Ints,
        size: Ints | None = None,
        dtype: Dtype | None = None,
        device: Device | None = None,
    ) -> Traced:
        return new_full(input, one_form("size", sizes, size), number, dtype=dtype)

    operation(name, method=False)(make)
    operation(f"{name}_like", method=False)(like)
    operation(f"new_{name}", function=False)(new)


_register_filled("zeros", 0.0)
_register_filled("ones", 1.0)
_register_filled("empty", 0.0)


@operation(method=False)
def arange(
    start: Number = 0,
    end: Number | None = None,
    step: Number = 1,
    *,
    dtype: Dtype | None = None,
    device: Device | None = None,
) -> Traced:
    if end is None:
        start, end = 0, start
    exact = all(kind_of(number) != "float" for number in (start, end, step))
    dtype = dtype_named(dtype, DType.i64 if exact else None)
    # For a result of integers torch truncates floats: for i64 before it counts, otherwise after.
    if dtype is DType.i64 and not exact:
        start, end, step, exact = truncated(start), truncated(end), truncated(step), True
    if step == 0 or not 0 <= (end - start) / step < math.inf:
        raise FusionError("`arange` never reaches its end", hint="check the sign of the step")
    # Only the count is specialised, so a new offset needs no new trace.
    count = integer(-((start - end) // step) if exact else math.ceil((end - start) / step))
    result = positions(count)
    if not exact and dtype.kind == "float":
        result = cast(result, dtype.compute)
    elif not exact:
        start, step = truncated(start), truncated(step)
    result = scaled(result, step)
    return Traced(cast(result if is_literal(start, 0) else result + start, dtype).value)


@operation(method=False)
def eye(
    n: Int, m: Int | None = None, *, dtype: Dtype | None = None, device: Device | None = None
) -> Traced:
    rows, columns = _shape((n, n if m is None else m))
    return cast(positions(rows)[:, None].eq(positions(columns)), dtype_named(dtype))


def _register_triangle(name: str, outside: ops.Op) -> None:
    def triangle(input: Traced, diagonal: Scalar = 0) -> Traced:
        if input.ndim < 2:
            raise FusionError(f"`{name}` needs a matrix, but the shape is {input.extents}")
        if kind_of(diagonal) != "int":
            raise FusionError(f"`{name}` expected an int for `diagonal`")
        rows, columns = map(positions, input.extents[-2:])
        edge = rows if is_literal(diagonal, 0) else rows + diagonal
        return masked_fill(input, apply(outside, columns, edge[:, None]), 0)

    operation(name)(triangle)


_register_triangle("tril", ops.GT)
_register_triangle("triu", ops.LT)


def _as_i64(seed: int) -> int:
    return (seed + 2**63) % 2**64 - 2**63


def _uniform(shape: Sequence[int], seed: Any, offset: Any) -> Traced:
    """Numbers in [0, 1) that depend on the seed, the offset and their position alone."""
    tracer = current()
    if any(scope.is_loop for scope in tracer.scopes):
        raise FusionError("a run-time loop cannot draw random numbers", "draw them before the loop")
    if seed is None:
        tracer.seed = tracer.seed or tracer.input(
            DType.i64, (), "seed", Operand(Seed(), "None", None)
        )
        seed, offset = Traced(tracer.seed), tracer.draws
        tracer.draws += 1
    if kind_of(seed) != "int" or (isinstance(seed, Traced) and seed.value.numel != 1):
        raise FusionError("`seed` must be an int, or a tensor of one integer")
    key = seed.reshape(()) if isinstance(seed, Traced) else derive(_as_i64, seed)
    key = Traced(held(key, DType.i64))
    if not is_literal(offset, 0):
        key = apply(ops.RANDOM_KEY, key, offset)
    leading = shape[:-1]
    rows = views.reshape(positions(math.prod(leading)), (*leading, 1))
    columns = positions(math.prod(shape[-1:]))
    numbers = apply(ops.RANDOM_UNIFORM, apply(ops.RANDOM_KEY, key, rows), columns)
    return Traced(views.reshape(numbers, shape).value)


@operation(method=False)
def dropout(
    input: Traced,
    p: Number = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    train: bool = True,
    seed: Traced | Int | None = None,
    offset: Traced | Int = 0,
) -> Traced:
    """torch's, with a mask that follows from `seed` and `offset` if a seed is given."""
    if not 0 <= p <= 1:
        raise FusionError(f"the probability of dropout is {p}", hint="give one from 0 to 1")
    if not (training and train) or is_literal(p, 0):
        return input
    check_kind("the input of `dropout`", input, "float")
    keep = _uniform(input.extents, seed, offset) >= p
    return stored(input, where(keep, input * derive(_dropout_scale, p), 0), inplace)


def _dropout_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0
