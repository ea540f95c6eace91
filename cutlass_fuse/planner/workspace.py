"""Lays temporaries out in one allocation, reusing the room of those no longer needed."""

from collections.abc import Sequence

from cutlass_fuse.gemm.tiling import round_up
from cutlass_fuse.launch import Buffer
from cutlass_fuse.planner.kernels import Kernel

ALIGNMENT = 256  # bytes


def lay_out(kernels: Sequence[Kernel]) -> int:
    """Gives each workspace buffer its slot, at the lowest offset that is free. Returns the size."""
    touched = [
        [
            buffer
            for buffers in (
                kernel.scratch,
                *(b for a in kernel.accesses for b in (a.read, a.written)),
            )
            for buffer in buffers
            if buffer.space == "workspace"
        ]
        for kernel in kernels
    ]
    last_use = {buffer: number for number, buffers in enumerate(touched) for buffer in buffers}
    live: dict[Buffer, int] = {}  # where each ends
    size = 0
    for number, buffers in enumerate(touched):
        live = {buffer: end for buffer, end in live.items() if last_use[buffer] >= number}
        gaps, top = [], 0
        for buffer, end in sorted(live.items(), key=lambda item: item[1]):
            gaps.append([top, buffer.slot])
            top = end
        for buffer in dict.fromkeys(buffers):
            if buffer not in live:
                room = round_up(buffer.nbytes, ALIGNMENT)
                gap = next((gap for gap in gaps if gap[1] - gap[0] >= room), None)
                if gap is None:
                    buffer.slot, top = top, top + room
                else:
                    buffer.slot, gap[0] = gap[0], gap[0] + room
                live[buffer] = buffer.slot + room
        size = max(size, top)
    return size
