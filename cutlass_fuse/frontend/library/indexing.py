"""Subscripts, and lookups by a tensor of integers."""

import math
from collections.abc import Sequence
from typing import Any

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.library import views
from cutlass_fuse.frontend.library.arguments import axes_of, axis_of, check_kind, integer, one_form
from cutlass_fuse.frontend.library.pointwise import masked_fill, where
from cutlass_fuse.frontend.library.writes import copy_into
from cutlass_fuse.frontend.numbers import is_number
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.parameters import Int, Ints, Number, Operand
from cutlass_fuse.frontend.promotion import held, is_weak
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.trees import leaves
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir import nodes


def positions(extent: int) -> Traced:
    return Traced(current().builder.iota(extent))


@operation()
def gather(input: Traced, dim: Int, index: Traced) -> Traced:
    check_kind("the index of `gather`", index, "int")
    axis = axis_of(dim, input.ndim)
    if index.value.numel == 0:
        return Traced(current().builder.full(index.extents, 0, input.element))
    if max(input.ndim, index.ndim) <= 1 and input.ndim * index.ndim == 0:
        return Traced(gather(input.flatten(), 0, index.flatten()).reshape(index.extents).value)
    others = [other for other in range(input.ndim) if other != axis]
    if index.ndim != input.ndim or any(index.extents[i] > input.extents[i] for i in others):
        raise FusionError(
            f"cannot gather {index.extents} from {input.extents} along axis {axis}",
            hint="the index needs as many axes as the input, as in `target[:, None]`",
        )
    for other in others:
        input = views.narrow(input, other, 0, index.extents[other])
    return Traced(current().builder.gather(input.value, axis, index.value))


@operation()
def take_along_dim(input: Traced, indices: Traced, dim: Int | None = None) -> Traced:
    if dim is None:
        return gather(input.flatten(), 0, indices.flatten())
    axis = axis_of(dim, input.ndim)
    if not 0 < input.ndim == indices.ndim:
        raise FusionError(f"`indices` {indices.extents} needs as many axes as {input.extents}")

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
def index_select(input: Traced, dim: Int, index: Traced) -> Traced:
    axis = axis_of(dim, input.ndim)
    if index.ndim > 1 or (input.ndim == 0 and index.value.numel != 1):
        raise FusionError(f"an `index` of shape {index.extents} cannot select from {input.extents}")
    if input.ndim == 0:
        return gather(input, 0, index.reshape(()))
    return look_up(input, axis, index.flatten())


@operation(method=False)
def embedding(
    input: Traced,
    weight: Traced,
    padding_idx: Int | None = None,
    max_norm: Number | None = None,
    norm_type: Number = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Traced:
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise FusionError(
            "`embedding` does not support `max_norm`, `scale_grad_by_freq` or `sparse`",
            hint="apply it outside the fused function",
        )
    if weight.ndim != 2:
        raise FusionError(f"the `weight` of `embedding` must be a matrix, not {weight.extents}")
    rows = look_up(weight, 0, input)
    if padding_idx is None:
        return rows
    if not -weight.shape[0] <= padding_idx < weight.shape[0]:
        raise FusionError(f"`padding_idx` is out of range for {weight.shape[0]} rows")
    return where((input == padding_idx % weight.shape[0])[..., None], rows.detach(), rows)


@operation(method=False)
def one_hot(input: Traced, num_classes: Int = -1) -> Traced:
    check_kind("the input of `one_hot`", input, "int")
    if num_classes < 0:
        raise FusionError("the shape of `one_hot` would depend on the data", "give `num_classes`")
    return Traced(held(input[..., None].eq(positions(integer(num_classes))), DType.i64))


@operation()
def flip(input: Traced, *axes: Ints, dims: Ints | None = None) -> Traced:
    if not axes and dims is None:  # NumPy would reverse every axis, and torch has no such form.
        raise FusionError("`flip` needs its `dims=`")
    for axis in axes_of(one_form("dims", axes, dims), input.ndim):
        if input.extents[axis] <= 2:  # Swapping pairs needs no lookup.
            input = views.roll(input, 1, axis)
        else:
            input = look_up(input, axis, input.shape[axis] - 1 - positions(input.extents[axis]))
    return input.clone()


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
    if isinstance(key, list) and not all(map(is_number, key)):
        raise FusionError("a nested list is ambiguous as a subscript", "write it as a tuple")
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
        return any(isinstance(item, bool) for item in leaves(entry))
    return isinstance(entry, Traced) and entry.element in (DType.bool, DType.u8)


def _from_the_start(index: Traced, extent: int) -> Traced:
    return where(index < 0, index.long() + extent, index)


def _index_tensor(index: Any, extent: int) -> Traced:
    """A tensor of indices, from that or from nested lists of ints."""
    if isinstance(index, Traced):
        return index
    if isinstance(index, list | tuple | range):
        return views.stack([_index_tensor(i, extent) for i in index]) if index else positions(0)
    if not -extent <= integer(index) < extent:
        raise FusionError(f"index {index} is out of range for an axis of {extent}")
    return Traced(held(integer(index), DType.i64))


def _index_by_tensors(input: Traced, indices: dict[int, Any]) -> Traced:
    first, last = min(indices), max(indices)
    listed = indices[first]
    if first == last and isinstance(listed, Sequence) and listed and all(map(is_number, listed)):
        return views.stack([views.select(input, first, i) for i in listed], first)
    if last - first >= len(indices):  # The axes of indices that lie apart go to the front.
        moved = views.movedim(input, [*indices], range(len(indices)))
        return _index_by_tensors(moved, dict(enumerate(indices.values())))
    indices = {axis: _index_tensor(index, input.extents[axis]) for axis, index in indices.items()}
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
def set_item(input: Traced, key: Any, value: Operand) -> None:
    if isinstance(key, Traced) and _is_mask(key) and (is_weak(value) or value.ndim == 0):
        copy_into(input, masked_fill(input, key[(..., *[None] * (input.ndim - key.ndim))], value))
    elif any(isinstance(entry, Traced | Sequence) for entry in _entries(input, key)):
        raise FusionError("cannot assign through a tensor or list of indices", "use `cf.where`")
    else:
        copy_into(get_item(input, key), value)
