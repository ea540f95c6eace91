"""Warps that execute together, one NumPy operation for each instruction.

A team is a warpgroup, a block, or several blocks that share nothing. Its lanes divide into
strands when they branch apart or wait, and strands join again when they reach the same address.
The lowest address runs first, which is what brings them together.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from cutlass_fuse.emulator.asynchronous import Queues
from cutlass_fuse.emulator.errors import DeadlockError, EmulatorError
from cutlass_fuse.emulator.memory import WIDEST_ACCESS
from cutlass_fuse.emulator.values import WARP, Array, Value, poison, round_up

if TYPE_CHECKING:
    from cutlass_fuse.emulator.block import Block
    from cutlass_fuse.emulator.grid import Grid

# One decoded instruction. It returns None to go on, an address to jump to, or RESCHEDULE once it
# has itself moved, split or stopped the running strand.
Step = Callable[["Team"], int | None]
RESCHEDULE = -1
# What one turn of a spin-wait counts towards the instruction limit, so that it ends in seconds.
SPIN_COST = 200


class Lanes:
    """A set of a team's lanes. It never changes, so what follows from it is worked out once."""

    def __init__(self, mask: Array) -> None:
        self.mask = mask
        self.count = int(np.count_nonzero(mask))
        self.full = self.count == len(mask)

    @functools.cached_property
    def indices(self) -> Array:
        return self.mask.nonzero()[0]

    @functools.cached_property
    def warps(self) -> list[int]:
        """The warps that have a lane here, numbered within the team."""
        return [warp for warp, bits in enumerate(self.bits.tolist()) if bits]

    @functools.cached_property
    def bits(self) -> Array:
        """The lanes of each warp as a 32-bit mask."""
        return ballot(self.mask)

    def pick(self, values: Array) -> Array:
        return values if self.full else values[self.indices]


def ballot(mask: Array) -> Array:
    return np.packbits(mask, bitorder="little").view(np.uint32)


def _spinning() -> bool:
    """The wait of lanes that poll memory. It lasts until the team's next turn."""
    return False


def _converging() -> bool:
    """The wait of lanes held at a collective. Only their siblings' coming, or exit, ends it."""
    return False


@dataclass(eq=False, slots=True)
class Strand:
    """Lanes at one address. While `wait` is set they stand still, until it returns True."""

    address: int
    lanes: Lanes
    wait: Callable[[], bool] | None = None
    # The mbarrier test that failed last. The same one failing again is a spin-wait.
    failed_test: tuple[int, int] | None = None


class Registers(dict[Value, Array]):
    """One contiguous array for each register. Arrays are shared, so never changed in place."""

    team: Team

    def __missing__(self, value: Value) -> Array:
        array = self[value] = value.initial(self.team)
        return array


class Team:
    def __init__(
        self, grid: Grid, block: Block, first_warp: int, threads: Array, block_coordinates: Array
    ) -> None:
        self.grid: Grid = grid
        self.block: Block = block
        self.first_warp = first_warp
        self.threads: Array = threads
        self.block_coordinates = block_coordinates
        self.width = len(threads)
        self.registers = Registers()
        self.registers.team = self
        # By register: the array that a product left there, its unrounded value, and its lanes.
        self.exact_products: dict[Value, tuple[Array, Array, Lanes]] = {}
        self.queues = Queues()
        self.live = Lanes(threads < grid.threads)
        self.strand = Strand(grid.kernel.start, self.live)
        self.strands = [self.strand]
        # The lanes that execute this instruction, and whether others have registers to keep.
        self.active = self.live
        self.partial = False
        # Set by a load that another block may be about to change.
        self.polled = False
        self._executed = 0

    @functools.cached_property
    def local_memory(self) -> Array:
        frame = round_up(self.grid.kernel.local_bytes, WIDEST_ACCESS)
        return poison(self.width * frame).reshape(self.width, frame)

    def active_warps(self) -> list[int]:
        """Numbered within the block."""
        return [self.first_warp + warp for warp in self.active.warps]

    def write(self, register: Value, values: Array) -> None:
        if self.partial and (old := self.registers.get(register)) is not None:
            values = np.where(self.active.mask, values, old.view(values.dtype))
        self.registers[register] = values

    def run(self) -> bool:
        """Runs until every strand waits or has exited. Returns whether any could run."""
        for strand in self.strands:
            if strand.wait is _spinning:
                strand.wait = None
        ran = False
        while ready := self._ready_strands():
            stop = ready[1].address if len(ready) > 1 else len(self.grid.kernel.statements)
            self._run_strand(ready[0], stop)
            ran = True
        return ran

    @property
    def spinning(self) -> bool:
        return any(strand.wait is _spinning for strand in self.strands)

    def split(self, mask: Array, address: int, rest: int) -> int:
        """Sends the running lanes in `mask` to `address`, and the others to `rest`."""
        strand = self.strand
        chosen = Lanes(mask if strand.lanes.full else mask & strand.lanes.mask)
        if chosen.count == strand.lanes.count:
            return address
        if not chosen.count:
            return rest
        self.strands.append(Strand(rest, Lanes(strand.lanes.mask ^ chosen.mask)))
        strand.address, strand.lanes = address, chosen
        return RESCHEDULE

    def suspend(self, address: int, wait: Callable[[], bool]) -> int:
        self.strand.address, self.strand.wait = address, wait
        return RESCHEDULE

    def hold(self, address: int) -> int:
        """Keeps the running lanes at a collective until more lanes join them."""
        return self.suspend(address, _converging)

    def gather_warps(self, address: int, members: Array | None = None) -> int | None:
        """None if no running lane lacks a live member of its warp; else holds those that do."""
        if len(self.strands) == 1:
            return None
        absent = self.live.bits & ~self.active.bits
        if not any(absent.item(warp) for warp in self.active.warps):
            return None
        lacking = absent.repeat(WARP) if members is None else absent.repeat(WARP) & members
        held = Lanes((lacking != 0) & self.active.mask)
        if not held.count:
            return None
        if held.count == self.active.count:
            return self.hold(address)
        # Joining would undo this split, so the other lanes go ahead within this same step.
        self.strands.append(Strand(address, held, _converging))
        self.active = self.strand.lanes = Lanes(self.active.mask ^ held.mask)
        return None

    def narrow(self, address: int, mask: Array) -> None:
        """Goes on with the running lanes in `mask`, of which there are some, leaving the rest."""
        if self.split(mask, address + 1, address) == RESCHEDULE:
            self.active, self.partial = self.strand.lanes, True

    def uniform(self, address: int, values: Array) -> int:
        """The first running lane's value. Lanes with another take the instruction later."""
        first: int = values.item(self.active.indices[0])
        if self.active.count > 1:
            self.narrow(address, values == first)
        return first

    def exit(self) -> int:
        self.strands.remove(self.strand)
        before = len(self.live.warps)
        self.live = Lanes(self.live.mask & ~self.strand.lanes.mask)
        for strand in self.strands:
            if strand.wait is _converging:
                strand.wait = None
        if not self.strands:
            self.queues.finish()
            self.registers.clear()
            del self.registers.team
        self.block.retire(before - len(self.live.warps))
        return RESCHEDULE

    def describe(self, lanes: Lanes, address: int) -> str:
        lane = lanes.indices[0]
        block = tuple(self.block_coordinates[lane].tolist())
        text = " ".join(self.grid.kernel.statements[address].split())
        text = text if len(text) <= 200 else f"{text[:120]} ... {text[-70:]}"
        others = f" and {lanes.count - 1} more" if lanes.count > 1 else ""
        return f"block {block}, thread {self.threads[lane]}{others}, at `{text}`"

    def _ready_strands(self) -> list[Strand]:
        """The strands that can run, joined where they meet, in order of address."""
        for strand in self.strands:
            if strand.wait and strand.wait():
                strand.wait = None
        if len(self.strands) > 1:
            meeting: dict[int, Strand] = {}
            for strand in [s for s in self.strands if s.wait is None or s.wait is _converging]:
                first = meeting.setdefault(strand.address, strand)
                if first is not strand:
                    self.strands.remove(strand)
                    alone = len(self.strands) == 1
                    first.lanes = (
                        self.live if alone else Lanes(first.lanes.mask | strand.lanes.mask)
                    )
                    first.wait = None
            self.strands.sort(key=lambda strand: strand.address)
        return [strand for strand in self.strands if strand.wait is None]

    def _run_strand(self, strand: Strand, stop: int) -> None:
        self.strand, self.active, self.partial = strand, strand.lanes, len(self.strands) > 1
        code = self.grid.code
        address = start = strand.address
        try:
            while address < stop:
                target = code[address](self)
                if target is None:
                    address += 1
                    continue
                self._executed += address - start + 1
                if self._executed > self.grid.instruction_limit:
                    raise DeadlockError(
                        f"no end after {self.grid.instruction_limit} instructions: "
                        "this looks like an endless loop"
                    )
                if target == RESCHEDULE:
                    if strand.address <= address and strand.wait is None:
                        self._pause_if_polling(strand)
                    return
                looping, address, start = target <= address, target, target
                if looping and self._pause_if_polling(strand):
                    break
            strand.address = address
        except EmulatorError as error:
            place = f"{self.grid.kernel.entry.name}, {self.describe(self.active, address)}"
            raise type(error)(f"{error}\n  in {place}") from None

    def _pause_if_polling(self, strand: Strand) -> bool:
        """A loop that polls memory gives way, so that whoever it waits for can run."""
        if not self.polled:
            return False
        self.polled, strand.wait = False, _spinning
        self._executed += SPIN_COST
        return True
