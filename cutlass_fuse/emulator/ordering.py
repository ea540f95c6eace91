"""Which accesses happen before which, kept as vector clocks.

An agent is anything that accesses shared memory in an order of its own: a warp, the engine that
serves a warp's bulk stores, or the bulk loads that complete on one mbarrier. Each counts its own
time, and each warp knows, for every agent, the latest time that it is ordered after.

Bulk loads go through the async proxy, so a barrier alone does not order one after a warp's reads.
Each warp's time is therefore known twice: as it is, and as far as a proxy fence has followed it.
"""

import numpy as np

from cutlass_fuse.emulator.values import Array

# Its time is 1 for a warp that is ordered after a `griddepcontrol.wait`.
PREVIOUS_GRID = 0
MBARRIERS_PER_BLOCK = 256


class Clocks:
    """What each warp of one block knows of all the agents in its cluster."""

    def __init__(self, warps: int, rank: int, cluster_size: int) -> None:
        self.warps = warps
        self._per_block = 3 * warps + MBARRIERS_PER_BLOCK
        self.first_warp = 1 + rank * self._per_block
        self.first_engine = self.first_warp + warps
        self.first_fenced = self.first_engine + warps
        self.first_mbarrier = self.first_fenced + warps
        self.known = np.zeros((warps, 1 + cluster_size * self._per_block), np.int32)
        # A view of the diagonal: each warp's own time.
        self.now = self.known.reshape(-1)[self.first_warp :: self.known.shape[1] + 1]
        self.now[:] = 1

    def blank(self) -> Array:
        return np.zeros(self.known.shape[1], np.int32)

    def release(self, warps: list[int], clock: Array) -> None:
        """Adds all that the warps have done to `clock`."""
        for warp in warps:
            np.maximum(clock, self.known[warp], out=clock)
            self.now[warp] += 1

    def acquire(self, warps: list[int], clock: Array) -> None:
        """Orders what the warps do next after everything in `clock`."""
        for warp in warps:
            row = self.known[warp]
            np.maximum(row, clock, out=row)

    def fence(self, warps: list[int]) -> None:
        """Orders later bulk loads after every read in this block that the warps know of."""
        for warp in warps:
            row = self.known[warp]
            row[self.first_fenced : self.first_mbarrier] = row[self.first_warp : self.first_engine]
            self.now[warp] += 1

    def describe(self, agent: int) -> str:
        index = (agent - 1) % self._per_block
        if index < self.warps:
            return f"warp {index}"
        if index < 2 * self.warps:
            return f"a bulk store of warp {index - self.warps}"
        return "a bulk load"
