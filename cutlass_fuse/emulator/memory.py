"""Global memory, which is the host's own address space, limited to the ranges mapped into it."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from cutlass_fuse.emulator.errors import InvalidArgumentError, MemoryAccessError
from cutlass_fuse.emulator.values import Array, round_up

# Where shared and local memory appear among generic addresses: far above any host address.
SHARED_WINDOW = 1 << 60
LOCAL_WINDOW = 2 << 60
WINDOW_BYTES = 1 << 32

WIDEST_ACCESS = 32
# One opaque item for each access width, so that a vector moves as a single element.
UNITS: dict[int, np.dtype[Any]] = {
    size: np.dtype(f"u{size}" if size <= 8 else f"V{size}") for size in (1, 2, 4, 8, 16, 32)
}


class Region:
    """The host bytes from `start` to `end`, which are never copied."""

    def __init__(self, start: int, nbytes: int, writable: bool, owner: Array | None = None) -> None:
        self.start = start
        self.end = start + nbytes
        self.writable = writable
        # Set for parameters and module variables, whose memory is the emulator's own.
        self.owner = owner
        # The tensor maps that a kernel wrote and did not release, by their magic's address.
        self.unreleased_maps: set[int] = set()
        # Widening to whole units stays within the pages of the range.
        self.origin = start - start % WIDEST_ACCESS

    @functools.cached_property
    def data(self) -> Array:
        span = round_up(self.end, WIDEST_ACCESS) - self.origin
        return np.frombuffer(memoryview((ctypes.c_char * span).from_address(self.origin)), np.uint8)

    @classmethod
    def holding(cls, content: bytes, writable: bool) -> Region:
        alignment = 256
        owner = np.zeros(len(content) + 2 * alignment, np.uint8)
        region = cls(round_up(owner.ctypes.data, alignment), len(content), writable, owner)
        region.data[: len(content)] = np.frombuffer(content, np.uint8)
        return region

    def span(self, address: int, nbytes: int) -> Array:
        return self.data[address - self.origin : address - self.origin + nbytes]


class AddressSpace:
    """The mapped ranges. They may overlap, and one mapped twice must be unmapped twice."""

    def __init__(self) -> None:
        # Other threads and finalisers change this too, so each change is one list operation.
        self._ranges: list[tuple[int, int, bool]] = []
        self._unreleased_maps: set[int] = set()

    @property
    def regions(self) -> list[Region]:
        regions = [Region(*mapped) for mapped in set(self._ranges)]
        for region in regions:  # A region lasts for one launch, and this must outlast it.
            region.unreleased_maps = self._unreleased_maps
        return regions

    def map(self, address: int, nbytes: int, writable: bool) -> None:
        if nbytes < 0 or (nbytes and address < WIDEST_ACCESS):
            raise InvalidArgumentError(f"cannot map {nbytes} bytes at {address:#x}")
        if nbytes:
            self._ranges.append((address, nbytes, writable))

    def unmap(self, address: int, nbytes: int, writable: bool) -> None:
        try:
            if nbytes:
                self._ranges.remove((address, nbytes, writable))
        except ValueError:
            raise InvalidArgumentError(f"{nbytes} bytes at {address:#x} are not mapped") from None


def find_region(regions: list[Region], address: int, nbytes: int, writing: bool) -> Region:
    """A region that holds the whole access and allows it."""
    for region in regions:
        if region.start <= address <= region.end - nbytes and (region.writable or not writing):
            return region
    access = f"a {'write' if writing else 'read'} of {nbytes} bytes at {address:#x}"
    if any(region.start <= address <= region.end - nbytes for region in regions):
        raise MemoryAccessError(f"{access} is to read-only memory")
    message = f"{access} is out of bounds"
    if regions:
        near = min(regions, key=lambda r: max(r.start - address, address - r.end))
        message += f": offset {address - near.start} from a range of {near.end - near.start} bytes"
    raise MemoryAccessError(message)


def check_alignment(addresses: Array, size: int) -> None:
    if size > 1 and np.count_nonzero(addresses & size - 1):
        require_aligned(addresses.item((addresses & size - 1).argmax()), size)


def require_aligned(address: int, alignment: int, what: str = "the address") -> None:
    if address % alignment:
        raise MemoryAccessError(f"{what} {address:#x} is misaligned: it needs {alignment} bytes")
