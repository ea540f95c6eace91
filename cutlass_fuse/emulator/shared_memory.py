"""One block's shared memory, with a record of who last touched each word, to find races.

Lanes of one warp count as one agent, so a race within a warp goes unseen.
"""

import numpy as np

from cutlass_fuse.emulator.errors import MemoryAccessError, RaceError
from cutlass_fuse.emulator.memory import WIDEST_ACCESS
from cutlass_fuse.emulator.ordering import Clocks
from cutlass_fuse.emulator.values import WARP, Array, poison, round_up

# The system keeps the first kilobyte.
FIRST_OFFSET = 1024
# A shared address is the block's rank in its cluster, then an offset.
RANK_SHIFT = 24
OFFSET_MASK = (1 << RANK_SHIFT) - 1


def swizzle(offsets: Array, width: int) -> Array:
    """Where each byte offset lands under the swizzle of `width` bytes (0 for none)."""
    return offsets ^ (offsets >> 7 & width // 16 - 1) << 4 if width else offsets


class SharedMemory:
    def __init__(self, end: int, clocks: Clocks) -> None:
        self.end = end
        self.bytes = poison(round_up(end, WIDEST_ACCESS))
        self._clocks = clocks
        # The records are per cell; cells shrink when an access is narrower than they are.
        self._cell = 4
        cells = len(self.bytes) // self._cell
        self._writer = np.zeros(cells, np.intp)
        self._written_at = np.zeros(cells, np.int32)
        # When each warp, and each warp's bulk stores, last read the cell.
        self._read_at = np.zeros((cells, 2 * clocks.warps), np.int32)
        self._readers = slice(clocks.first_warp, clocks.first_fenced)
        # A write is marked with its thread's ticket, and a proxy fence gives the thread a new one.
        self._threads = clocks.warps * WARP
        self._tickets = np.arange(self._threads, 2 * self._threads)
        self._ticket = np.zeros(cells, np.intp)
        # The bytes that threads have touched. Outside them bulk copies need no checks.
        self._low, self._high = end, 0

    def check_bounds(self, low: int, high: int) -> None:
        if low < FIRST_OFFSET or high > self.end:
            raise MemoryAccessError(
                f"shared bytes {low - FIRST_OFFSET} to {high - FIRST_OFFSET} are out of bounds: "
                f"the block has {self.end - FIRST_OFFSET}"
            )

    def touch(self, low: int, high: int) -> None:
        self.check_bounds(low, high)
        self._low, self._high = min(self._low, low), max(self._high, high)

    def note_read(self, offsets: Array, size: int, threads: Array) -> None:
        cells, warps = self._cells(offsets, size), (threads // WARP)[:, None]
        self._check_writes(cells, warps, "reads")
        self._read_at[cells, warps] = self._clocks.now[warps]

    def note_write(self, offsets: Array, size: int, threads: Array) -> None:
        cells, warps = self._cells(offsets, size), (threads // WARP)[:, None]
        self._check_writes(cells, warps, "overwrites")
        self._check_reads(cells, warps, "overwrites")
        self._record_write(cells, warps)
        self._ticket[cells] = self._tickets[threads][:, None]

    def stamp(self, offsets: Array, size: int, threads: Array) -> None:
        """Moves a write that has been noted to the present, as when an asynchronous one ends."""
        self._record_write(self._cells(offsets, size), (threads // WARP)[:, None])

    def note_bulk_load(self, low: int, high: int, known: Array, agent: int, time: int) -> None:
        """A copy into these bytes, issued by a warp, of any block, that knows `known`."""
        self.check_bounds(low, high)
        cells = slice(low // self._cell, high // self._cell)
        if low < self._high and self._low < high:
            self._check_bulk_writes(cells, known, "a bulk load overwrites")
            late = self._read_at[cells] > known[self._readers]
            if np.count_nonzero(late):
                cell, reader = np.argwhere(late)[0]
                reader += self._readers.start
                raise self._race("a bulk load overwrites", cells.start + cell, reader, "read")
            self._check_reads_fenced(cells, known)
            self.check_fenced(low, high, "overwrites")
            self._ticket[cells] = 0
        self._writer[cells] = agent
        self._written_at[cells] = time

    def note_bulk_store(self, low: int, high: int, warp: int, time: int) -> None:
        """A copy out of these bytes."""
        self.touch(low, high)
        cells = slice(low // self._cell, high // self._cell)
        self._check_bulk_writes(cells, self._clocks.known[warp], "a bulk store reads")
        self.check_fenced(low, high)
        self._read_at[cells, self._clocks.warps + warp] = time

    def fence(self, threads: Array) -> None:
        self._tickets[threads] += self._threads

    def check_fenced(self, low: int, high: int, verb: str = "reads") -> None:
        """TMA and wgmma come after a thread's writes only after its `fence.proxy.async`."""
        if low < self._high and self._low < high:
            tickets = self._ticket[low // self._cell : high // self._cell]
            unfenced = self._tickets[tickets % self._threads] == tickets
            if np.count_nonzero(unfenced):
                cell = int(unfenced.argmax())
                raise RaceError(
                    f"an asynchronous operation {verb} shared byte "
                    f"{low + cell * self._cell - FIRST_OFFSET}, which thread "
                    f"{tickets[cell] % self._threads} wrote with no fence.proxy.async since"
                )

    def _cells(self, offsets: Array, size: int) -> Array:
        if size < self._cell:
            parts, self._cell = self._cell // size, size
            self._writer = self._writer.repeat(parts)
            self._written_at = self._written_at.repeat(parts)
            self._read_at = self._read_at.repeat(parts, axis=0)
            self._ticket = self._ticket.repeat(parts)
        first = (offsets // self._cell)[:, None]
        return first if size == self._cell else first + np.arange(size // self._cell)

    def _record_write(self, cells: Array, warps: Array) -> None:
        self._writer[cells] = warps + self._clocks.first_warp
        self._written_at[cells] = self._clocks.now[warps]

    def _check_writes(self, cells: Array, warps: Array, verb: str) -> None:
        known = self._clocks.known
        writers = self._writer.take(cells)
        late = self._written_at.take(cells) > known.take(writers + warps * known.shape[1])
        if np.count_nonzero(late):
            lane, part = np.argwhere(late)[0]
            access = f"warp {warps[lane, 0]} {verb}"
            raise self._race(access, cells[lane, part], writers[lane, part], "write")

    def _check_reads(self, cells: Array, warps: Array, verb: str) -> None:
        late = self._read_at.take(cells, axis=0) > self._clocks.known[warps, self._readers]
        if np.count_nonzero(late):
            lane, part, reader = np.argwhere(late)[0]
            access = f"warp {warps[lane, 0]} {verb}"
            raise self._race(access, cells[lane, part], self._readers.start + reader, "read")

    def _check_reads_fenced(self, cells: slice, known: Array) -> None:
        clocks = self._clocks
        fenced = known[clocks.first_fenced : clocks.first_mbarrier]
        late = self._read_at[cells, : clocks.warps] > fenced
        if np.count_nonzero(late):
            cell, warp = np.argwhere(late)[0]
            raise RaceError(
                f"a bulk load overwrites shared byte "
                f"{(cells.start + cell) * self._cell - FIRST_OFFSET}, and no fence.proxy.async "
                f"comes between that and the read by warp {warp}"
            )

    def _check_bulk_writes(self, cells: slice, known: Array, access: str) -> None:
        late = self._written_at[cells] > known.take(self._writer[cells])
        if np.count_nonzero(late):
            cell = cells.start + int(late.argmax())
            raise self._race(access, cell, self._writer[cell], "write")

    def _race(self, access: str, cell: int, agent: int, kind: str) -> RaceError:
        return RaceError(
            f"race: {access} shared byte {cell * self._cell - FIRST_OFFSET}, and nothing orders "
            f"that after the {kind} by {self._clocks.describe(agent)}"
        )
