"""Keeps a tensor and its views in step when either changes in place."""

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.ir import nodes
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.cloner import IrCloner
from cutlass_fuse.ir.nodes import Val

_OUT_OF_PLACE = "write it out of place (`y = y * 2`), or take a `.clone()` first"


def ambiguous() -> FusionError:
    return FusionError(
        "this tensor may share memory with one that was changed in place: that depends on strides",
        hint=_OUT_OF_PLACE,
    )


def replay(view: Val, old_base: Val, new_base: Val) -> Val:
    """The same view of `new_base` as `view` is of `old_base`."""
    if new_base.shape != old_base.shape:
        raise ambiguous()
    cloner = IrCloner(current().builder)
    cloner.copies[old_base] = new_base
    location = cloner.builder.location
    copy = cloner.clone(view)
    cloner.builder.location = location
    return copy


def write_back(view: Val, base: Val, new: Val) -> Val:
    """`base`, with the elements that `view` shows replaced by `new`."""
    builder = current().builder
    if view.numel == 0:
        return base
    while view is not base:
        (source,) = view.operands
        match view.definition:
            case nodes.PermuteOp(order):
                new = builder.permute(new, [order.index(axis) for axis in range(len(order))])
            case nodes.SliceOp(axis, start, 1):
                new = _splice(builder, source, axis, start, new)
            case nodes.SliceOp(axis, start, step):
                new = _interleave(builder, source, axis, start, step, new)
            case nodes.ExpandOp():
                raise FusionError("an expanded tensor cannot change in place", _OUT_OF_PLACE)
            case _:
                new = builder.reshape(new, source.shape)
        view = source
    return new


def _splice(builder: IrBuilder, whole: Val, axis: int, start: int, new: Val) -> Val:
    before = _pieces(builder, whole, axis, 0, start)
    after = _pieces(builder, whole, axis, start + new.shape[axis], whole.shape[axis])
    return builder.cat([*before, new, *after], axis)


def _pieces(builder: IrBuilder, whole: Val, axis: int, start: int, stop: int) -> list[Val]:
    """A slice, in parts. It looks through an earlier write, so what is overwritten is not kept."""
    joined = isinstance(whole.definition, nodes.CatOp) and whole.definition.axis == axis
    parts = whole.operands if joined else (whole,)
    if any(part.dtype is not whole.dtype for part in parts):
        parts = (whole,)
    pieces = []
    for part in parts:
        first, last = max(start, 0), min(stop, part.shape[axis])
        if first < last:
            pieces.append(builder.slice(part, axis, first, last))
        start, stop = start - part.shape[axis], stop - part.shape[axis]
    return pieces


def _interleave(builder: IrBuilder, whole: Val, axis: int, start: int, step: int, new: Val) -> Val:
    """Writes every `step`th element, by seeing the axis as rows of `step` and writing a column."""
    count, extent = new.shape[axis], whole.shape[axis]
    first = start - start % step
    if first + count * step > extent:  # The last row is short.
        head = builder.slice(new, axis, 0, count - 1)
        whole = _interleave(builder, whole, axis, start, step, head) if count > 1 else whole
        last = builder.slice(new, axis, count - 1, count)
        return _splice(builder, whole, axis, start + (count - 1) * step, last)
    region = builder.slice(whole, axis, first, first + count * step)
    shape = (*whole.shape[:axis], count, step, *whole.shape[axis + 1 :])
    if isinstance(region.definition, nodes.ReshapeOp) and region.operands[0].shape == shape:
        rows = region.operands[0]
    else:
        rows = builder.reshape(region, shape)
    rows = _splice(builder, rows, axis + 1, start - first, builder.broadcast(new, [axis + 1]))
    return _splice(builder, whole, axis, first, builder.reshape(rows, region.shape))
