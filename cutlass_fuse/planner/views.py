"""Where an element of a view lies in its source, and the other way round."""

from cutlass_fuse.ir import nodes
from cutlass_fuse.ir.axes import with_axis, without_axes
from cutlass_fuse.ir.index import ZERO, Index
from cutlass_fuse.ir.nodes import Expr, IterDomain, Split, Val
from cutlass_fuse.ir.val_graph import axes_of

Place = tuple[Index, ...]  # a position along each axis of a value
Element = tuple[Val, Place]

RESHAPES = (nodes.ReshapeOp, nodes.BroadcastOp, nodes.SqueezeOp)

# Each reshape that does not divide the axes repeats a whole sum in two digits, so the length of an
# index doubles with its depth.
_MOST_DEPTH = 2


def is_too_deep(place: Place) -> bool:
    return any(index.depth > _MOST_DEPTH for index in place)


def broadcast_place(operand: Val, place: Place) -> Place:
    """The element of `operand` that is stretched to `place`."""
    if 1 not in operand.shape:
        return place if operand.shape else ()
    return tuple(ZERO if n == 1 else i for n, i in zip(operand.shape, place, strict=True))


def source_place(view: Expr, place: Place) -> Place:
    """Where the input of `view` holds the output's element at `place`."""
    match view:
        case nodes.BroadcastOp(axes):
            return without_axes(place, axes)
        case nodes.SqueezeOp(axes):
            return _adding(place, axes)
        case nodes.PermuteOp(order):
            return tuple(place[order.index(axis)] for axis in range(len(order)))
        case nodes.SliceOp(axis, start, step):
            return with_axis(place, axis, place[axis] * step + start)
        case nodes.ReshapeOp():
            return _replay(view, place, forward=False)
    return broadcast_place(view.inputs[0], place)


def result_place(view: Expr, place: Place) -> Place:
    """Where the input's element at `place` lands, for a view that neither drops nor repeats."""
    match view:
        case nodes.BroadcastOp(axes):
            return _adding(place, axes)
        case nodes.SqueezeOp(axes):
            return without_axes(place, axes)
        case nodes.PermuteOp(order):
            return tuple(place[axis] for axis in order)
    assert isinstance(view, nodes.ReshapeOp)
    return _replay(view, place, forward=True)


def _adding(place: Place, axes: tuple[int, ...]) -> Place:
    result = list(place)
    for axis in axes:
        result.insert(axis, ZERO)
    return tuple(result)


def _replay(reshape: nodes.ReshapeOp, place: Place, forward: bool) -> Place:
    """Carries positions through the splits and merges, from the root or back to it."""
    start, end = reshape.root, reshape.output.domain
    if not forward:
        start, end = end, start
    known: dict[IterDomain, Index] = dict(zip(start, place, strict=True))
    for transform in reshape.transforms[:: 1 if forward else -1]:
        whole, outer, inner = axes_of(transform)
        if isinstance(transform, Split) == forward:
            known[outer], known[inner] = divmod(known[whole], inner.extent)
        else:
            known[whole] = known[outer] * inner.extent + known[inner]
    return tuple(known[axis] for axis in end)


def under_reshapes(value: Val) -> Val:
    """`value` before any reshapes that only regroup its leading axes."""
    while isinstance(value.definition, RESHAPES):
        source = value.operands[0]
        if source.shape[-1:] != value.shape[-1:]:
            break
        value = source
    return value
