"""What the lanes of a warp do together: shuffles, votes and reductions."""

import functools
from collections.abc import Callable

import numpy as np

from cutlass_fuse.emulator.errors import EmulatorError
from cutlass_fuse.emulator.instructions.decoding import Instruction, Opcode, instruction
from cutlass_fuse.emulator.team import Step, Team, ballot
from cutlass_fuse.emulator.values import WARP, Array

_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_WHOLE_WARP = ("-1", "0xffffffff", "0xFFFFFFFF")


def _collective(decoding: Instruction, body: Callable[[Team, Array], None]) -> Step:
    """Runs `body` once the lanes named by the last operand have come; it is given their masks."""
    text, address = decoding.operands[-1], decoding.address
    read = decoding.reader(text, "b32")

    def step(team: Team) -> int | None:
        members = read(team)
        if text not in _WHOLE_WARP and np.count_nonzero(~members):
            absent = (members >> team.threads % WARP & 1 == 0) & team.active.mask
            if np.count_nonzero(absent):
                raise EmulatorError("a lane is missing from its own member mask")
        if (held := team.gather_warps(address, members)) is not None:
            return held
        body(team, members)
        return None

    return step


@instruction("shfl.sync", controls=True)
def shuffle(decoding: Instruction, opcode: Opcode) -> Step:
    mode = opcode.require("up", "down", "bfly", "idx")
    target, _, flag = decoding.operands[0].partition("|")
    write, write_flag = decoding.writer(target, "b32"), decoding.writer(flag or "_", "pred")
    data, operand, bounds = (decoding.reader(text, "s32") for text in decoding.operands[1:4])

    def body(team: Team, members: Array) -> None:
        source, in_range = _route(mode, operand(team).tobytes(), bounds(team).tobytes())
        values = data(team).take(source)
        if not team.active.full:
            # What is read from a lane that takes no part is undefined.
            values = np.where(team.active.mask.take(source), values, np.int32(-1))
        write(team, values)
        write_flag(team, in_range)

    return _collective(decoding, body)


@functools.lru_cache(maxsize=64)
def _route(mode: str, operands: bytes, bounds: bytes) -> tuple[Array, Array]:
    """The lane of the team that each lane reads, and whether the one it named was in range."""
    b, c = np.frombuffer(operands, np.int32), np.frombuffer(bounds, np.int32)
    position = np.arange(len(b))
    lane, b, segment = position % WARP, b & 31, c >> 8 & 31
    bound = lane & segment | c & 31 & ~segment
    sources = {"up": lane - b, "down": lane + b, "bfly": lane ^ b}
    source = sources.get(mode, lane & segment | b & ~segment)
    in_range = source >= bound if mode == "up" else source <= bound
    return np.where(in_range, position - lane + source, position), in_range


@instruction("vote.sync", controls=True)
def vote(decoding: Instruction, opcode: Opcode) -> Step:
    mode = opcode.require("all", "any", "uni", "ballot")
    write = decoding.writer(decoding.operands[0], opcode.type)
    predicate = decoding.reader(decoding.operands[1], "pred")

    def body(team: Team, members: Array) -> None:
        voters = members & team.active.bits.repeat(WARP)
        ayes = voters & ballot(predicate(team)).repeat(WARP)
        everyone, anyone = ayes == voters, ayes != 0
        write(
            team, {"all": everyone, "any": anyone, "uni": everyone | ~anyone, "ballot": ayes}[mode]
        )

    return _collective(decoding, body)


@instruction("elect.sync", controls=True)
def elect(decoding: Instruction, opcode: Opcode) -> Step:
    target, flag = decoding.operands[0].split("|")
    write, write_flag = decoding.writer(target, "u32"), decoding.writer(flag, "pred")

    def body(team: Team, members: Array) -> None:
        present = members & team.active.bits.repeat(WARP)
        leader = np.bitwise_count(~present & present - 1).astype(np.uint32)
        write(team, leader)
        write_flag(team, team.threads % WARP == leader)

    return _collective(decoding, body)


@instruction("redux.sync", floats=False, controls=True)
def reduce(decoding: Instruction, opcode: Opcode) -> Step:
    name = opcode.require(*_REDUCTIONS)
    write = decoding.writer(decoding.operands[0], opcode.type)
    read = decoding.reader(decoding.operands[1], opcode.type)

    def body(team: Team, members: Array) -> None:
        values = read(team)
        limits = np.iinfo(values.dtype)
        neutral = {"min": limits.max, "max": limits.min, "and": limits.max}
        table = np.where(_peers(team, members), _by_peer(values), neutral.get(name, 0))
        write(team, _REDUCTIONS[name].reduce(table, axis=1, dtype=values.dtype))

    return _collective(decoding, body)


@instruction("match.any.sync", controls=True)
def match_any(decoding: Instruction, opcode: Opcode) -> Step:
    write = decoding.writer(decoding.operands[0], "b32")
    read = decoding.reader(decoding.operands[1], opcode.type)

    def body(team: Team, members: Array) -> None:
        values = read(team)
        write(team, ballot(_peers(team, members) & (_by_peer(values) == values[:, None])))

    return _collective(decoding, body)


def _peers(team: Team, members: Array) -> Array:
    """For each lane, which of its warp's 32 lanes take part with it."""
    present = members & team.active.bits.repeat(WARP)
    return np.asarray(present[:, None] >> np.arange(WARP) & 1 == 1)


def _by_peer(values: Array) -> Array:
    return values.reshape(-1, WARP).repeat(WARP, axis=0)


@instruction("bar.warp.sync", controls=True)
def synchronize(decoding: Instruction, opcode: Opcode) -> Step:
    return _collective(decoding, lambda team, members: None)


@instruction("activemask")
def active_mask(decoding: Instruction, opcode: Opcode) -> Step:
    write = decoding.writer(decoding.operands[0], "b32")
    return lambda team: write(team, team.active.bits.repeat(WARP))
