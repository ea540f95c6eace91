"""Tensors made from nothing: constants, positions, masks and random numbers.

They take no memory and belong to no device, so `device=` has nothing to choose.
"""

import math
from collections.abc import Sequence
from typing import Any

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.binding import Seed
from cutlass_fuse.frontend.library import views
from cutlass_fuse.frontend.library.activations import stored
from cutlass_fuse.frontend.library.arguments import check_choice, check_kind, integer, integers
from cutlass_fuse.frontend.library.indexing import positions
from cutlass_fuse.frontend.library.pointwise import cast, is_literal, masked_fill, scaled, where
from cutlass_fuse.frontend.numbers import derive
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.promotion import apply, dtype_named, held, kind_of, result_type
from cutlass_fuse.frontend.tracer import Operand, current
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir import ops


@operation(method=False)
def full(size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Traced:
    shape = integers(size)
    if min(shape, default=0) < 0:
        raise FusionError(f"shape {shape} has a negative size")
    value = cast(fill_value, dtype_named(dtype, result_type([fill_value]))).value
    return Traced(current().builder.expand(value, shape))


@operation(method=False)
def full_like(input: Traced, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Traced:
    return full(input.extents, fill_value, dtype=dtype_named(dtype, input.element))


@operation(function=False)
def new_full(
    input: Traced, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None
) -> Traced:
    return full(size, fill_value, dtype=dtype_named(dtype, input.element))


def _register_filled(name: str, number: float) -> None:
    def make(*sizes: Any, size: Any = None, dtype: Any = None, device: Any = None) -> Traced:
        return full(sizes if size is None else size, number, dtype=dtype)

    def like(input: Traced, *, dtype: Any = None, device: Any = None) -> Traced:
        return full_like(input, number, dtype=dtype)

    def new(input: Traced, *sizes: Any, dtype: Any = None, device: Any = None) -> Traced:
        return new_full(input, sizes, number, dtype=dtype)

    operation(name, method=False)(make)
    operation(f"{name}_like", method=False)(like)
    operation(f"new_{name}", function=False)(new)


_register_filled("zeros", 0.0)
_register_filled("ones", 1.0)
_register_filled("empty", 0.0)


@operation(method=False)
def arange(
    start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None
) -> Traced:
    if end is None:
        start, end = 0, start
    if step == 0 or (end - start) * step < 0:
        raise FusionError("`arange` never reaches its end", hint="check the sign of the step")
    exact = all(kind_of(number) == "int" for number in (start, end, step))
    # Only the count is specialised, so a new offset needs no new trace.
    count = integer(-((start - end) // step) if exact else math.ceil((end - start) / step))
    dtype = dtype_named(dtype, DType.i64 if exact else DType.f32)
    result = positions(count)
    if not exact:
        result = cast(result, DType.f64 if dtype is DType.f64 else DType.f32)
    result = scaled(result, step)
    return Traced(cast(result if is_literal(start, 0) else result + start, dtype).value)


@operation(method=False)
def eye(n: Any, m: Any = None, *, dtype: Any = None, device: Any = None) -> Traced:
    diagonal = positions(integer(n))[:, None].eq(positions(integer(n if m is None else m)))
    return cast(diagonal, dtype_named(dtype, DType.f32))


@operation(method=False)
def pad(input: Traced, pad: Any, mode: str = "constant", value: Any = None) -> Traced:
    check_choice("mode", mode, ("constant",))
    widths = integers(pad)
    if len(widths) % 2 or len(widths) > 2 * input.ndim:
        raise FusionError(f"cannot pad {input.extents} by {widths}", "give two widths for an axis")
    for axis, before, after in zip(
        reversed(range(input.ndim)), widths[::2], widths[1::2], strict=False
    ):
        shape = input.extents
        borders = [
            new_full(
                input,
                (*shape[:axis], max(width, 0), *shape[axis + 1 :]),
                0 if value is None else value,
            )
            for width in (before, after)
        ]
        kept = views.narrow(
            input, axis, max(-before, 0), shape[axis] + min(before, 0) + min(after, 0)
        )
        input = views.cat([borders[0], kept, borders[1]], axis)
    return input.clone()


def _register_triangle(name: str, outside: ops.Op) -> None:
    def triangle(input: Traced, diagonal: Any = 0) -> Traced:
        if input.ndim < 2:
            raise FusionError(f"`{name}` needs a matrix, but the shape is {input.extents}")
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
    p: Any = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    train: bool = True,
    seed: Any = None,
    offset: Any = 0,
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
