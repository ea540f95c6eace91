"""Turns statements into steps: closures over NumPy arrays of lanes.

Each is decoded when it first runs. An unknown opcode or modifier is an error.
"""

from __future__ import annotations

import functools
import re

from cutlass_fuse.emulator.errors import UnsupportedError
from cutlass_fuse.emulator.formats import is_float
from cutlass_fuse.emulator.instructions import (  # noqa: F401 (each fills in its part of TABLE)
    access,
    approximate,
    bits,
    compare,
    contraction,
    control,
    convert,
    copies,
    floating,
    integer,
    matrix,
    synchronization,
    tma,
    warp,
)
from cutlass_fuse.emulator.instructions.decoding import TABLE, Entry, Instruction, Reader
from cutlass_fuse.emulator.kernel import Kernel
from cutlass_fuse.emulator.team import RESCHEDULE, Lanes, Step, Team

_STATEMENT = re.compile(r"(?:@(!?\s*[\w%$]+)\s+)?([\w.:]*)(.*)", re.S)


class Code(dict[int, Step]):
    """A kernel's steps, by address."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def __missing__(self, address: int) -> Step:
        step = self[address] = _decode(self._kernel, address)
        return step


def _decode(kernel: Kernel, address: int) -> Step:
    guard, opcode, operands = _STATEMENT.findall(kernel.statements[address])[0]
    name, entry = _look_up(opcode)
    decoding = Instruction(kernel, address, opcode, name, operands)
    step = entry.decode(decoding)
    if name == "bra":
        if not guard:
            return step
        taken, target = decoding.reader(guard, "pred"), decoding.label(decoding.operands[0])
        return lambda team: team.split(taken(team), target, address + 1)
    if entry.controls:
        return _controlling(step, address, decoding.reader(guard, "pred") if guard else None)
    return _guarded(step, decoding.reader(guard, "pred")) if guard else step


@functools.cache
def _look_up(opcode: str) -> tuple[str, Entry]:
    parts = opcode.split(".")
    for length in range(len(parts), 0, -1):
        name = ".".join(parts[:length])
        if entry := TABLE.get((name, is_float(parts[-1]))) or TABLE.get((name, None)):
            return name, entry
    raise UnsupportedError(f"{opcode} is not emulated")


def _guarded(step: Step, guard: Reader) -> Step:
    def run(team: Team) -> None:
        active, partial = team.active, team.partial
        chosen = Lanes(guard(team) if active.full else guard(team) & active.mask)
        if chosen.count == active.count:
            step(team)
        elif chosen.count:
            team.active, team.partial = chosen, True
            step(team)
            team.active, team.partial = active, partial

    return run


def _controlling(step: Step, address: int, guard: Reader | None) -> Step:
    """Here a guard acts as a branch, and lanes that the step left behind get their turn next."""

    def run(team: Team) -> int | None:
        if guard and (target := team.split(guard(team), address, address + 1)) != address:
            return target
        strands = len(team.strands)
        result = step(team)
        if result == RESCHEDULE or len(team.strands) == strands:
            return result
        team.strand.address = address + 1 if result is None else result
        return RESCHEDULE

    return run
