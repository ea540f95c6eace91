"""Shapes, views and joins."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.library.arguments import (
    axes_of,
    axis_and_extent,
    axis_of,
    integer,
    integers,
    one_form,
)
from cutlass_fuse.frontend.numbers import is_number
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.parameters import Dtype, Int, Ints, MemoryFormat
from cutlass_fuse.frontend.promotion import common_shape, held, result_type
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Traced


@operation(function=False)
def size(input: Traced, dim: Int | None = None) -> Any:
    return input.shape if dim is None else input.shape[axis_and_extent(input, dim)[0]]


@operation("dim", "ndimension", function=False)
def dim(input: Traced) -> int:
    return input.ndim


@operation("numel", "nelement")
def numel(input: Traced) -> int:
    return input.shape.numel()


@operation()
def is_floating_point(input: Traced) -> bool:
    return input.element.kind == "float"


@operation(function=False)
def element_size(input: Traced) -> int:
    return input.element.itemsize


@operation(function=False)
def contiguous(input: Traced, *, memory_format: MemoryFormat | None = None) -> Traced:
    return input.viewed_as(input.value, exact=False)


def _reshaped(input: Traced, sizes: Sequence[int], exact: bool) -> Traced:
    total, known = input.value.numel, math.prod(size for size in sizes if size != -1)
    shape = tuple(total // known if size == -1 and known else size for size in sizes)
    if sizes.count(-1) > 1 or min(shape, default=0) < 0 or math.prod(shape) != total:
        raise FusionError(
            f"cannot reshape {input.extents} to {tuple(sizes)}",
            hint=f"the sizes must multiply to {total}, and one at most may be -1",
        )
    return input.viewed_as(current().builder.reshape(input.value, shape), exact)


@operation()
def reshape(input: Traced, *sizes: Ints, shape: Ints | None = None) -> Traced:
    return _reshaped(input, one_form("shape", sizes, shape), exact=False)


@operation(function=False)
def view(input: Traced, *sizes: Ints | Dtype, size: Ints | None = None) -> Traced:
    if sizes and not (is_number(sizes[0]) or isinstance(sizes[0], tuple | list)):
        raise FusionError("`view` cannot reinterpret bits as another dtype", "convert with `.to`")
    return _reshaped(input, one_form("size", sizes, size), exact=True)


@operation(function=False)
def reshape_as(input: Traced, other: Traced) -> Traced:
    return reshape(input, other.extents)


@operation(function=False)
def view_as(input: Traced, other: Traced) -> Traced:
    return view(input, other.extents)


@operation("flatten", "ravel")
def flatten(input: Traced, start_dim: Int = 0, end_dim: Int = -1) -> Traced:
    first, last = axis_of(start_dim, input.ndim), axis_of(end_dim, input.ndim)
    if first > last:
        raise FusionError(f"`flatten` cannot start at axis {first} and end at axis {last}")
    shape = input.extents
    return reshape(input, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


@operation()
def unflatten(input: Traced, dim: Int, sizes: Ints) -> Traced:
    axis, shape, parts = axis_of(dim, input.ndim), input.extents, integers(sizes)
    if known := -math.prod(parts) * (parts.count(-1) == 1):  # Other axes may be empty.
        parts = tuple(shape[axis] // known if part == -1 else part for part in parts)
    return view(input, (*shape[:axis], *parts, *shape[axis + 1 :]))


@operation()
def squeeze(input: Traced, *dims: Ints, dim: Ints | None = None) -> Traced:
    is_all = not dims and dim is None
    axes = range(input.ndim) if is_all else axes_of(one_form("dim", dims, dim), input.ndim)
    units = [axis for axis in axes if input.extents[axis] == 1]
    return input.viewed_as(current().builder.squeeze(input.value, units))


@operation()
def unsqueeze(input: Traced, dim: Int) -> Traced:
    return input.viewed_as(current().builder.broadcast(input.value, [axis_of(dim, input.ndim + 1)]))


@operation()
def permute(input: Traced, *order: Ints, dims: Ints | None = None) -> Traced:
    axes = axes_of(one_form("dims", order, dims), input.ndim)
    if len(axes) != input.ndim:
        raise FusionError(f"{axes} does not permute the axes of {input.extents}", "name each once")
    return input.viewed_as(current().builder.permute(input.value, axes))


@operation("transpose", "swapdims")
def transpose(input: Traced, dim0: Int, dim1: Int) -> Traced:
    a, b = axis_of(dim0, input.ndim), axis_of(dim1, input.ndim)
    return permute(input, [{a: b, b: a}.get(axis, axis) for axis in range(input.ndim)])


@operation()
def swapaxes(input: Traced, axis0: Int, axis1: Int) -> Traced:
    return transpose(input, axis0, axis1)


@operation()
def t(input: Traced) -> Traced:
    if input.ndim > 2:
        raise FusionError(f"`t` takes at most two axes, not {input.extents}", "use `.mT`")
    return transpose(input, 0, -1)


@operation("movedim", "moveaxis")
def movedim(input: Traced, source: Ints, destination: Ints) -> Traced:
    sources, destinations = axes_of(source, input.ndim), axes_of(destination, input.ndim)
    if len(sources) != len(destinations):
        raise FusionError(f"cannot move axes {sources} to {destinations}", "give as many of each")
    order = [axis for axis in range(input.ndim) if axis not in sources]
    for position, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(position, axis)
    return permute(input, order)


@operation(function=False)
def expand(input: Traced, *sizes: Ints, size: Ints | None = None) -> Traced:
    wanted = one_form("size", sizes, size)
    old = (-1,) * (len(wanted) - input.ndim) + input.extents
    shape = tuple(have if want == -1 else want for have, want in zip(old, wanted, strict=False))
    fits = all(new >= 0 and have in (-1, 1, new) for have, new in zip(old, shape, strict=False))
    if len(wanted) < input.ndim or not fits:
        raise FusionError(
            f"cannot expand {input.extents} to {wanted}", hint="only axes of size 1 can grow"
        )
    return input.viewed_as(current().builder.expand(input.value, shape))


@operation()
def broadcast_to(input: Traced, *sizes: Ints, size: Ints | None = None) -> Traced:
    return expand(input, *sizes, size=size)


@operation(function=False)
def expand_as(input: Traced, other: Traced) -> Traced:
    return expand(input, other.extents)


@operation(method=False)
def broadcast_tensors(*tensors: Traced) -> tuple[Traced, ...]:
    shape = common_shape([tensor.value for tensor in tensors])
    return tuple(expand(tensor, shape) for tensor in tensors)


def sliced(input: Traced, axis: int, start: int, stop: int, step: int = 1) -> Traced:
    return input.viewed_as(
        current().builder.slice(input.value, axis, start, max(start, stop), step)
    )


@operation()
def narrow(input: Traced, dim: Int, start: Int, length: Int) -> Traced:
    (axis, extent), first, count = axis_and_extent(input, dim), integer(start), integer(length)
    first += extent * (first < 0)
    if not 0 <= first <= first + count <= extent:
        raise FusionError(f"axis {axis} of {input.extents} has no {count} elements from {start} on")
    return sliced(input, axis, first, first + count)


@operation()
def select(input: Traced, dim: Int, index: Int) -> Traced:
    (axis, extent), position = axis_and_extent(input, dim), integer(index)
    if not -extent <= position < extent:
        raise FusionError(f"index {position} is out of range for axis {axis} of {input.extents}")
    return squeeze(narrow(input, axis, position, 1), axis)


@operation(method=False)
def split(tensor: Traced, split_size_or_sections: Ints, dim: Int = 0) -> tuple[Traced, ...]:
    return split_with_sizes(tensor, split_size_or_sections, dim)


@operation("split", function=False)
def split_method(input: Traced, split_size: Ints, dim: Int = 0) -> tuple[Traced, ...]:
    return split_with_sizes(input, split_size, dim)


@operation()
def split_with_sizes(input: Traced, split_sizes: Ints, dim: Int = 0) -> tuple[Traced, ...]:
    (axis, extent), sizes = axis_and_extent(input, dim), integers(split_sizes)
    if not isinstance(split_sizes, Sequence) and sizes[0] > 0:
        _count(-(-extent // sizes[0]) or 1)
        sizes = tuple(min(sizes[0], extent - start) for start in range(0, extent or 1, sizes[0]))
    if sum(sizes) != extent or min(sizes, default=0) < 0:
        raise FusionError(
            f"cannot split axis {axis} of {input.extents} into {sizes}",
            hint=f"the sizes must add up to {extent}",
        )
    return _cut(input, axis, [0, *itertools.accumulate(sizes)])


def _cut(input: Traced, axis: int, bounds: Sequence[int]) -> tuple[Traced, ...]:
    current().check_size(adding=len(bounds))
    return tuple(sliced(input, axis, start, stop) for start, stop in itertools.pairwise(bounds))


def _count(parts: Any) -> int:
    if integer(parts) < 1:
        raise FusionError(f"cannot cut a tensor into {parts} parts")
    current().check_size(adding=integer(parts))
    return integer(parts)


@operation()
def chunk(input: Traced, chunks: Int, dim: Int = 0) -> tuple[Traced, ...]:
    (_, extent), count = axis_and_extent(input, dim), _count(chunks)
    return split(input, -(-extent // count) or [0] * count, dim)


@operation()
def tensor_split(input: Traced, indices_or_sections: Ints, dim: Int = 0) -> tuple[Traced, ...]:
    axis, extent = axis_and_extent(input, dim)
    if isinstance(indices_or_sections, Sequence):
        inner = [slice(index).indices(extent)[1] for index in integers(indices_or_sections)]
    else:
        count = _count(indices_or_sections)
        inner = [i * (extent // count) + min(i, extent % count) for i in range(1, count)]
    return _cut(input, axis, [0, *inner, extent])


@operation()
def unbind(input: Traced, dim: Int = 0) -> tuple[Traced, ...]:
    axis, extent = axis_and_extent(input, dim)
    return tuple(squeeze(part, axis) for part in _cut(input, axis, range(extent + 1)))


def _check_any(tensors: Sequence[Traced]) -> None:
    if not tensors:
        raise FusionError("there are no tensors to join", hint="give a list or tuple of tensors")


@operation("cat", "concat", "concatenate", method=False)
def cat(tensors: Sequence[Traced], dim: Int = 0) -> Traced:
    _check_any(tensors)
    # As in torch, an empty vector fits beside any shape.
    parts = [tensor for tensor in tensors if tensor.extents != (0,)] or tensors
    axis = axis_of(dim, parts[0].ndim)
    rest = {(part.ndim, part.extents[:axis], part.extents[axis + 1 :]) for part in parts}
    if len(rest) > 1 or parts[0].ndim == 0:
        raise FusionError(
            f"cannot join {', '.join(str(part.extents) for part in parts)} along axis {axis}",
            hint="the other axes must agree",
        )
    dtype: DType = result_type(tensors)
    return Traced(current().builder.cat([held(part, dtype) for part in parts], axis, dtype))


@operation(method=False)
def stack(tensors: Sequence[Traced], dim: Int = 0) -> Traced:
    _check_any(tensors)
    if len({tensor.extents for tensor in tensors}) > 1:
        shapes = ", ".join(str(tensor.extents) for tensor in tensors)
        raise FusionError(f"cannot stack {shapes}", hint="the shapes must be equal")
    return cat([unsqueeze(tensor, dim) for tensor in tensors], dim)


def _repeated(input: Traced, axis: int, count: int, inner: bool) -> Traced:
    if count < 0:
        raise FusionError(f"cannot repeat a tensor {count} times")
    widened = unsqueeze(input, axis + inner)
    shape = [*widened.extents]
    shape[axis + inner] = count
    return Traced(flatten(expand(widened, shape), axis, axis + 1).value)


@operation()
def repeat_interleave(
    input: Traced, repeats: Int, dim: Int | None = None, *, output_size: Int | None = None
) -> Traced:
    if dim is None:
        input, dim = flatten(input), 0
    axis, extent = axis_and_extent(input, dim)
    if output_size is not None and output_size != extent * repeats:
        raise FusionError(f"`output_size` must be {extent * repeats}")
    return _repeated(input, axis, integer(repeats), inner=True)


@operation(function=False)
def repeat(input: Traced, *counts: Ints, repeats: Ints | None = None) -> Traced:
    repeats = one_form("repeats", counts, repeats)
    if len(repeats) < input.ndim:
        raise FusionError(
            f"`repeat` needs a count for each axis of {input.extents}",
            hint="NumPy's `repeat` is `repeat_interleave` here",
        )
    return tile(input, repeats)


@operation()
def tile(input: Traced, *repeats: Ints, dims: Ints | None = None) -> Traced:
    counts = one_form("dims", repeats, dims)
    result = Traced(current().builder.broadcast(input.value, range(len(counts) - input.ndim)))
    for axis, count in enumerate(counts, result.ndim - len(counts)):
        if count != 1:
            result = _repeated(result, axis, count, inner=False)
    return result


@operation()
def roll(input: Traced, shifts: Ints, dims: Ints | None = ()) -> Traced:
    steps, axes = integers(shifts), () if dims is None else integers(dims)
    if len(steps) != max(len(axes), 1):
        raise FusionError(f"cannot roll dims {axes} by {steps}", "give one shift for each dim")
    if not axes:
        return Traced(reshape_as(roll(flatten(input), steps, 0), input).value)
    for step, dim in zip(steps, axes, strict=True):
        cut = -step % (axis_and_extent(input, dim)[1] or 1)
        input = cat(tensor_split(input, [cut], dim)[::-1], dim)
    return input
