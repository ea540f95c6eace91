"""Branches, calls and exits."""

import numpy as np

from cutlass_fuse.emulator import syntax
from cutlass_fuse.emulator.errors import EmulatorError, UnsupportedError
from cutlass_fuse.emulator.instructions.decoding import Instruction, Opcode, instruction, nothing
from cutlass_fuse.emulator.kernel import Routine
from cutlass_fuse.emulator.team import Step, Team


@instruction("bra", controls=True)
def branch(decoding: Instruction, opcode: Opcode) -> Step:
    opcode.flag("uni")
    target = decoding.label(decoding.operands[0])
    return lambda team: target


@instruction("brx.idx", controls=True)
def branch_by_index(decoding: Instruction, opcode: Opcode) -> Step:
    opcode.flag("uni")
    index, name = decoding.reader(decoding.operands[0], "u32"), decoding.operands[1]
    table = next(
        s.branch_tables[name] for s in decoding.scope.outwards() if name in s.branch_tables
    )
    targets = [decoding.label(label) for label in table]

    def step(team: Team) -> int:
        chosen = team.uniform(decoding.address, index(team))
        if chosen >= len(targets):
            raise EmulatorError(f"index {chosen} is past a table of {len(targets)} branches")
        return targets[chosen]

    return step


@instruction("call", controls=True)
def call(decoding: Instruction, opcode: Opcode) -> Step:
    opcode.flag("uni")
    _, name, arguments = _call_operands(decoding)
    if name not in decoding.kernel.routines:
        if name == "__assertfail":
            return _failure("a device-side assertion failed")
        raise UnsupportedError(f"`{name}` has no body in this module")
    callee = decoding.kernel.routines[name]
    moves = [
        (callee.frame[parameter.name], _frame_slot(decoding, argument))
        for parameter, argument in zip(callee.function.parameters, arguments, strict=True)
    ]

    def step(team: Team) -> int:
        _copy_slots(team, moves)
        team.write(callee.return_address, np.full(team.width, decoding.address + 1, np.uint32))
        return callee.start

    return step


@instruction("returned")
def take_results(decoding: Instruction, opcode: Opcode) -> Step:
    """The statement that `Kernel` puts after each call."""
    opcode.flag("uni")
    results, name, _ = _call_operands(decoding)
    callee = decoding.kernel.routines[name]
    moves = [
        (_frame_slot(decoding, result), callee.frame[variable.name])
        for variable, result in zip(callee.function.results, results, strict=True)
    ]
    return lambda team: _copy_slots(team, moves)


@instruction("ret", "exit", controls=True)
def leave(decoding: Instruction, opcode: Opcode) -> Step:
    opcode.flag("uni")
    routine: Routine = decoding.scope.routine
    if opcode.name == "exit" or routine.function.is_entry:
        return Team.exit
    return lambda team: team.uniform(decoding.address, team.registers[routine.return_address])


@instruction("trap", "brkpt")
def trap(decoding: Instruction, opcode: Opcode) -> Step:
    return _failure("the kernel trapped")


@instruction("nanosleep")
def sleep(decoding: Instruction, opcode: Opcode) -> Step:
    return nothing


@instruction("setmaxnreg")
def set_register_count(decoding: Instruction, opcode: Opcode) -> Step:
    opcode.require("inc", "dec")
    opcode.ignore("sync", "aligned")
    return nothing


def _failure(message: str) -> Step:
    def step(team: Team) -> None:
        raise EmulatorError(message)

    return step


def _call_operands(decoding: Instruction) -> tuple[list[str], str, list[str]]:
    operands = list(decoding.operands)
    results = syntax.elements(operands.pop(0)) if operands[0][0] == "(" else []
    return results, operands[0], syntax.elements(operands[1]) if operands[1:] else []


def _frame_slot(decoding: Instruction, name: str) -> tuple[int, int]:
    for scope in decoding.scope.outwards():
        if name in scope.frame:
            return scope.frame[name]
    raise UnsupportedError(f"a call passes `{name}`, which is not a .param variable")


def _copy_slots(team: Team, moves: list[tuple[tuple[int, int], tuple[int, int]]]) -> None:
    lanes = team.active.indices
    for (target, size), (source, _) in moves:
        memory = team.local_memory
        memory[lanes, target : target + size] = memory[lanes, source : source + size]
