"""Operations that a team has issued and not yet waited for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from cutlass_fuse.emulator.memory import Region
from cutlass_fuse.emulator.values import Array

Operation = TypeVar("Operation")


class Groups(Generic[Operation]):
    """Operations in the groups that `commit_group` closes and `wait_group` retires."""

    def __init__(self) -> None:
        self.open: list[Operation] = []
        self.committed: list[list[Operation]] = []

    def commit(self) -> None:
        self.committed.append(self.open)
        self.open = []

    def retire(self, keep: int) -> list[Operation]:
        """Takes out all but the newest `keep` groups."""
        count = max(len(self.committed) - keep, 0)
        retired, self.committed = self.committed[:count], self.committed[count:]
        return [operation for group in retired for operation in group]


@dataclass(eq=False, slots=True)
class BulkStore:
    """It reads shared memory, then writes global memory; a thread can wait for either."""

    time: int
    read: Callable[[], Array]
    write: Callable[[Array], None]
    data: Array | None = None
    written: bool = False

    def advance(self, to_the_end: bool) -> None:
        if self.data is None:
            self.data = self.read()
        if to_the_end and not self.written:
            self.write(self.data)
            self.written = True


@dataclass(eq=False, slots=True)
class LaneCopies:
    """One `cp.async` instruction. Each lane's copy is in a group of that lane's own."""

    lanes: Array
    groups: Array
    offsets: Array
    data: Array
    landed: bool


@dataclass(eq=False, slots=True)
class Accumulator:
    """The result of a chain of `wgmma`s.

    Its registers are the rows of `storage`, which hold NaN until the whole chain has been waited
    for. The compiler moves registers that are in flight, and the copies are the same rows.
    """

    storage: Array
    rows: list[Array]
    initial: tuple[Array, ...]
    matrix: Array | None = None
    unfinished: int = 0


@dataclass(eq=False, slots=True)
class Queues:
    # By lane: the stores that are not known to have read, and those not known to have written.
    bulk_stores: defaultdict[int, Groups[BulkStore]] = field(
        default_factory=lambda: defaultdict(Groups)
    )
    unwritten: defaultdict[int, list[BulkStore]] = field(default_factory=lambda: defaultdict(list))
    copies: list[LaneCopies] = field(default_factory=list)
    # How many `cp.async` groups each lane has committed.
    copy_groups: Array = field(default_factory=lambda: np.zeros(1, np.intp))
    products: Groups[Callable[[], None]] = field(default_factory=Groups)
    accumulators: list[Accumulator] = field(default_factory=list)
    # By lane: the tensor maps that it has written to global memory and not yet released.
    tensor_maps: defaultdict[int, list[tuple[Region, int]]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def finish(self) -> None:
        """Stores that have read their data still reach global memory after their threads exit."""
        for stores in self.unwritten.values():
            for store in stores:
                store.advance(to_the_end=True)
