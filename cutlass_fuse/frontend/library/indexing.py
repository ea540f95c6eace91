"""Subscripts, and lookups by a tensor of integers."""

import math
from collections.abc import Sequence
from typing import Any

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.library import views
from cutlass_fuse.frontend.library.arguments import axes_of, axis_of, check_kind, integer
from cutlass_fuse.frontend.library.pointwise import copy_into, masked_fill, where
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.promotion import held, is_weak
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir import nodes


def positions(extent: int) -> Traced:
    return Traced(current().builder.iota(extent))


@operation()
def gather(input: Traced, dim: Any, index: Traced) -> Traced:
    check_kind("the index of `gather`", index, "int")
    axis = axis_of(dim, input.ndim)
    others = [other for other in range(input.ndim) if other != axis]
    if not 0 < index.ndim == input.ndim or any(index.extents[i] > input.extents[i] for i in others):
        raise FusionError(
            f"cannot gather {index.extents} from {input.extents} along axis {axis}",
            hint="the index needs as many axes as the input, as in `target[:, None]`",
        )
    for other in others:
        input = views.narrow(input, other, 0, index.extents[other])
    return Traced(current().builder.gather(input.value, axis, index.value))


@operation()
def take_along_dim(input: Traced, indices: Traced, dim: Any = None) -> Traced:
    if dim is None:
        return gather(input.flatten(), 0, indices.flatten())
    axis = axis_of(dim, input.ndim)

    def widened(x: Traced, other: Traced) -> Traced:
        pairs = enumerate(zip(x.extents, other.extents, strict=True))
        return views.expand(x, [b if a == 1 and i != axis else a for i, (a, b) in pairs])

    wrapped = _from_the_start(indices, input.shape[axis])
    return gather(widened(input, indices), axis, widened(wrapped, input))


def look_up(input: Traced, axis: int, index: Traced) -> Traced:
    """Replaces one axis of `input` by all axes of `index`."""
    check_kind("an index", index, "int")
    before, after = input.extents[:axis], input.extents[axis + 1 :]
    count = math.prod(index.extents)
    column = views.reshape(index, (count, *(1 for _ in after)))
    found = gather(input, axis, views.expand(column, (*before, count, *after)))
    return Traced(views.reshape(found, (*before, *index.extents, *after)).value)


@operation()
def index_select(input: Traced, dim: Any, index: Traced) -> Traced:
    return look_up(input, axis_of(dim, input.ndim), index.flatten())


@operation(method=False)
def embedding(
    input: Traced,
    weight: Traced,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Traced:
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise FusionError(
            "`embedding` does not support `max_norm`, `scale_grad_by_freq` or `sparse`",
            hint="apply it outside the fused function",
        )
    rows = look_up(weight, 0, input)
    if padding_idx is None:
        return rows
    return where((input == padding_idx % weight.shape[0])[..., None], rows.detach(), rows)


@operation(method=False)
def one_hot(input: Traced, num_classes: Any = -1) -> Traced:
    check_kind("the input of `one_hot`", input, "int")
    if num_classes < 0:
        raise FusionError("the shape of `one_hot` would depend on the data", "give `num_classes`")
    return Traced(held(input[..., None].eq(positions(integer(num_classes))), DType.i64))


@operation()
def flip(input: Traced, *axes: Any, dims: Any = None) -> Traced:
    for axis in axes_of(axes if dims is None else dims, input.ndim):
        if input.extents[axis] <= 2:  # Swapping pairs needs no lookup.
            input = views.roll(input, 1, axis)
        else:
            input = look_up(input, axis, input.shape[axis] - 1 - positions(input.extents[axis]))
    return input


@operation("__getitem__", function=False)
def get_item(input: Traced, key: Any) -> Traced:
    result, axis = input.viewed_as(input.value), 0
    indices: dict[int, Any] = {}
    for entry in _entries(input, key):
        if entry is None:
            result = views.unsqueeze(result, axis)
        elif isinstance(entry, slice):
            start, stop, step = entry.indices(result.extents[axis])
            if step < 0:
                raise FusionError("a slice's step must be positive", hint="reverse with `flip`")
            result = views.sliced(result, axis, start, stop, step)
        elif isinstance(entry, Traced | Sequence):
            indices[axis] = entry
        else:
            result = views.select(result, axis, entry)
            continue
        axis += 1
    return _index_by_tensors(result, indices) if indices else result


def _entries(input: Traced, key: Any) -> list[Any]:
    """The parts of a subscript, with `...` written out."""
    entries = list(key) if isinstance(key, tuple) else [key]
    if any(isinstance(entry, bool) or _is_mask(entry) for entry in entries):
        raise FusionError(
            "indexing by a mask would give a shape that depends on the data",
            hint="use `cf.where` or `masked_fill`",
        )
    dots = [i for i, entry in enumerate(entries) if entry is ...]
    missing = input.ndim - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0 or len(dots) > 1:
        raise FusionError(f"too many indices for a tensor of shape {input.extents}")
    for position in dots:
        entries[position : position + 1] = [slice(None)] * missing
    return entries


def _is_mask(entry: Any) -> bool:
    if isinstance(entry, Sequence):
        return any(isinstance(item, bool) for item in entry)
    return isinstance(entry, Traced) and entry.element in (DType.bool, DType.u8)


def _from_the_start(index: Traced, extent: int) -> Traced:
    return where(index < 0, index.long() + extent, index)


def _index_by_tensors(input: Traced, indices: dict[int, Any]) -> Traced:
    first, last = min(indices), max(indices)
    if first == last and isinstance(indices[first], Sequence):
        return views.stack([views.select(input, first, i) for i in indices[first]], first)
    if last - first >= len(indices):
        raise FusionError("tensor indices must be next to each other", "`permute` the tensor first")
    for index in indices.values():
        check_kind("an index", index, "int")
    wrapped = [_from_the_start(index, input.shape[axis]) for axis, index in indices.items()]
    rows = indices[first].value
    one_a_row = input.ndim == len(indices) == 2 and rows.shape == wrapped[1].extents
    if one_a_row and isinstance(rows.definition, nodes.IotaOp) and rows.numel == len(input):
        return gather(input, 1, wrapped[1][:, None])[:, 0].clone()
    flat = wrapped[0]
    for extent, index in zip(input.shape[first + 1 :], wrapped[1:], strict=False):
        flat = where((index >= 0) & (index < extent), flat * extent + index, -1)
    return look_up(views.flatten(input, first, last), first, flat)


@operation("__setitem__", function=False)
def set_item(input: Traced, key: Any, value: Any) -> None:
    if isinstance(key, Traced) and _is_mask(key) and (is_weak(value) or value.ndim == 0):
        copy_into(input, masked_fill(input, key[(..., *[None] * (input.ndim - key.ndim))], value))
    elif any(isinstance(entry, Traced | Sequence) for entry in _entries(input, key)):
        raise FusionError("cannot assign through a tensor or list of indices", "use `cf.where`")
    else:
        copy_into(get_item(input, key), value)
