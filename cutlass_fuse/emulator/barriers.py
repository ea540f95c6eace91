"""The state of named barriers, cluster barriers and mbarriers."""

from collections.abc import Callable
from dataclasses import dataclass, field

from cutlass_fuse.emulator.errors import EmulatorError
from cutlass_fuse.emulator.values import Array

MBARRIER_LIMIT = (1 << 20) - 1


@dataclass(eq=False, slots=True)
class Meeting:
    """One use of a named or cluster barrier. With no `expected` count, every live warp comes."""

    clock: Array
    expected: int | None
    arrived: int = 0
    over: bool = False
    # For `bar.red`: the threads that came, and those among them whose predicate was true.
    voters: int = 0
    votes: int = 0

    def settle(self, live_warps: int) -> None:
        self.over |= self.arrived >= (live_warps if self.expected is None else self.expected)


@dataclass(eq=False, slots=True)
class Mbarrier:
    count: int
    # The agent that stands for the bulk loads which complete here; its time is the phase.
    agent: int
    # The warp that initialised it, as an agent, and that warp's time.
    initialized: tuple[int, int]
    # All that was released by arrivals so far, and by those up to the last completed phase.
    gathering: Array
    released: Array
    pending: int
    transactions: int = 0
    phase: int = 0
    # Copies that have been issued but are put off until someone waits.
    in_flight: list[Callable[[], None]] = field(default_factory=list)

    def update(self, arrivals: int = 0, transactions: int = 0) -> None:
        self.pending -= arrivals
        self.transactions += transactions
        if self.pending < 0:
            raise EmulatorError(f"an mbarrier got more than its {self.count} arrivals in one phase")
        if abs(self.transactions) > MBARRIER_LIMIT:
            raise EmulatorError("an mbarrier's transaction count is out of range")
        if not self.pending and not self.transactions:
            self.phase += 1
            self.pending = self.count
            self.gathering[self.agent] = self.phase
            self.released = self.gathering.copy()

    def has_completed(self, parity: int) -> bool:
        while self.in_flight and self.phase % 2 == parity:
            self.in_flight.pop(0)()
        return self.phase % 2 != parity
