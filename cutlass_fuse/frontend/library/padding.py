"""`torch.nn.functional.pad`."""

from typing import Any

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.library import views
from cutlass_fuse.frontend.library.arguments import check_choice, integers
from cutlass_fuse.frontend.library.creation import new_full
from cutlass_fuse.frontend.library.indexing import look_up, positions
from cutlass_fuse.frontend.library.narrow import check_range
from cutlass_fuse.frontend.library.pointwise import is_literal
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.parameters import Ints, Scalar
from cutlass_fuse.frontend.values import Traced


@operation(method=False)
def pad(input: Traced, pad: Ints, mode: str = "constant", value: Scalar | None = None) -> Traced:
    check_choice("mode", mode, ("constant", "circular", "reflect", "replicate"))
    widths, value = integers(pad), 0 if value is None else value
    if len(widths) % 2 or len(widths) > 2 * input.ndim:
        raise FusionError(f"cannot pad {input.extents} by {widths}", "give two widths for an axis")
    if mode != "constant" and not is_literal(value, 0):
        raise FusionError(f"`mode={mode!r}` takes no `value`")
    check_range(value, input.element)
    for axis, before, after in zip(
        reversed(range(input.ndim)), widths[::2], widths[1::2], strict=False
    ):
        if mode == "constant":
            input = _filled(input, axis, before, after, value)
        else:
            input = _extended(input, axis, before, after, mode)
    return input.clone()


def _cropped(input: Traced, axis: int, before: int, after: int) -> Traced:
    length = input.extents[axis] + min(before, 0) + min(after, 0)
    return views.narrow(input, axis, max(-before, 0), length)


def _filled(input: Traced, axis: int, before: int, after: int, value: Any) -> Traced:
    shape = input.extents
    first, last = (
        new_full(input, (*shape[:axis], max(width, 0), *shape[axis + 1 :]), value)
        for width in (before, after)
    )
    return views.cat([first, _cropped(input, axis, before, after), last], axis)


def _extended(input: Traced, axis: int, before: int, after: int, mode: str) -> Traced:
    """Pads with the tensor's own elements."""
    if mode == "circular":  # The other modes may repeat elements that a negative width cuts off.
        input, before, after = _cropped(input, axis, before, after), max(before, 0), max(after, 0)
    extent = input.shape[axis]
    widest = {"circular": extent, "reflect": extent - 1}.get(mode, max(before, after))
    if max(before, after) > widest or min(extent, before + extent + after) < 1:
        raise FusionError(f"`mode={mode!r}` cannot pad {extent} elements by {(before, after)}")
    index, last = positions(int(before + extent + after)) - before, extent - 1
    if mode == "reflect":
        return look_up(input, axis, last - (last - index.abs()).abs())
    return look_up(input, axis, index % extent if mode == "circular" else index.clamp(0, last))
