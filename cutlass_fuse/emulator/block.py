"""A thread block and its cluster: what their warps share."""

from __future__ import annotations

from cutlass_fuse.emulator.barriers import Mbarrier, Meeting
from cutlass_fuse.emulator.errors import EmulatorError, MemoryAccessError, RaceError
from cutlass_fuse.emulator.memory import require_aligned
from cutlass_fuse.emulator.ordering import MBARRIERS_PER_BLOCK, Clocks
from cutlass_fuse.emulator.shared_memory import FIRST_OFFSET, OFFSET_MASK, RANK_SHIFT, SharedMemory
from cutlass_fuse.emulator.values import WARP

NAMED_BARRIERS = 16


class Cluster:
    def __init__(self, size: int, warps: int, shared_end: int) -> None:
        self.blocks = [Block(self, rank, size, warps, shared_end) for rank in range(size)]
        self._meeting: Meeting | None = None

    @property
    def live_warps(self) -> int:
        return sum(block.live_warps for block in self.blocks)

    def block(self, rank: int) -> Block:
        if not 0 <= rank < len(self.blocks):
            raise MemoryAccessError(f"no block of rank {rank} in a cluster of {len(self.blocks)}")
        if not self.blocks[rank].live_warps:
            raise MemoryAccessError(f"block {rank} of the cluster is accessed after it has exited")
        return self.blocks[rank]

    def meeting(self) -> Meeting:
        if self._meeting is None or self._meeting.over:
            self._meeting = Meeting(self.blocks[0].clocks.blank(), None)
        return self._meeting

    def settle(self) -> None:
        if self._meeting:
            self._meeting.settle(self.live_warps)


class Block:
    def __init__(self, cluster: Cluster, rank: int, size: int, warps: int, shared_end: int) -> None:
        self.cluster = cluster
        self.rank: int = rank
        self.live_warps = warps
        self.clocks = Clocks(warps, rank, size)
        self.shared = SharedMemory(shared_end, self.clocks)
        self.mbarriers: dict[int, Mbarrier] = {}
        # The cluster barrier at which each warp has arrived and not yet waited.
        self.cluster_arrivals: dict[int, Meeting] = {}
        # The addresses of the tensor maps in global memory that the block has fenced.
        self.acquired_tensor_maps: set[int] = set()
        self.bulk_stores_issued = 0
        self.bulk_stores_unread = 0
        self._meetings: dict[int, Meeting] = {}
        self._mbarriers_made = 0

    def meeting(self, name: int, threads: int | None) -> Meeting:
        """The current use of a named barrier."""
        if name >= NAMED_BARRIERS or (threads is not None and (threads % WARP or not threads)):
            raise EmulatorError(f"there is no barrier {name} for {threads or 'all'} threads")
        expected = None if threads is None else threads // WARP
        meeting = self._meetings.get(name)
        if meeting is None or meeting.over:
            meeting = self._meetings[name] = Meeting(self.clocks.blank(), expected)
        if (meeting.expected or self.clocks.warps) != (expected or self.clocks.warps):
            raise RaceError(f"barrier {name} is in use with two different thread counts at once")
        return meeting

    def retire(self, warps: int) -> None:
        """Warps that have exited no longer hold up a barrier."""
        self.live_warps -= warps
        for meeting in self._meetings.values():
            meeting.settle(self.live_warps)
        self.cluster.settle()
        if self.live_warps:
            return
        if self.bulk_stores_unread:
            raise RaceError("the block exits without waiting for its bulk stores to read")
        if any(barrier.in_flight for barrier in self.mbarriers.values()):
            raise RaceError("the block exits without waiting for its bulk loads")

    def initialize_mbarrier(self, address: int, count: int, warp: int) -> None:
        offset = address & OFFSET_MASK
        require_aligned(offset, 8, "the mbarrier")
        self.shared.check_bounds(offset, offset + 8)
        if self._mbarriers_made == MBARRIERS_PER_BLOCK:
            raise EmulatorError(f"a block may initialise at most {MBARRIERS_PER_BLOCK} mbarriers")
        clocks = self.clocks
        agent = clocks.first_mbarrier + self._mbarriers_made
        self._mbarriers_made += 1
        initialized = (clocks.first_warp + warp, int(clocks.now[warp]))
        self.mbarriers[offset] = Mbarrier(
            count, agent, initialized, clocks.blank(), clocks.blank(), pending=count
        )

    def mbarrier(self, address: int, warps: list[int]) -> Mbarrier:
        """The mbarrier at an address anywhere in the cluster, for use by this block's `warps`."""
        offset = address & OFFSET_MASK
        barrier = self.cluster.block(address >> RANK_SHIFT).mbarriers.get(offset)
        if barrier is not None:
            agent, time = barrier.initialized
            if all(self.clocks.known.item(warp, agent) >= time for warp in warps):
                return barrier
        raise RaceError(
            f"the mbarrier at shared byte {offset - FIRST_OFFSET} is used, and nothing orders that "
            "after its initialisation"
        )
