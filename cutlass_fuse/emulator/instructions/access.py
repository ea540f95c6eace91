"""Loads, stores, atomics and address conversions."""

from collections.abc import Callable

import numpy as np

from cutlass_fuse.emulator.formats import is_float
from cutlass_fuse.emulator.instructions import addressing
from cutlass_fuse.emulator.instructions.bits import interleave
from cutlass_fuse.emulator.instructions.decoding import (
    Instruction,
    Opcode,
    Operation,
    instruction,
    nothing,
    operation,
)
from cutlass_fuse.emulator.instructions.floating import operand_decoder, result_encoder
from cutlass_fuse.emulator.memory import LOCAL_WINDOW, SHARED_WINDOW, UNITS, WINDOW_BYTES
from cutlass_fuse.emulator.shared_memory import OFFSET_MASK, RANK_SHIFT
from cutlass_fuse.emulator.team import Step, Team
from cutlass_fuse.emulator.values import TYPES, Array, poison

SCOPES = ("cta", "cluster", "gpu", "sys")
SEMANTICS = ("relaxed", "acquire", "release", "acq_rel")
_CACHE_OPERATORS = ("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "weak", "L1::", "L2::")

_ATOMICS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.select([old == expected], [new], old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def _modifiers(opcode: Opcode) -> tuple[str, bool]:
    """The state space, and whether the access is one that threads may synchronise through."""
    opcode.ignore(*_CACHE_OPERATORS)
    opcode.choice(*SCOPES)
    opcode.choice("v2", "v4", "v8")
    return addressing.state_space(opcode), bool(opcode.choice("volatile", *SEMANTICS))


@instruction("ld", "ldu")
def load(decoding: Instruction, opcode: Opcode) -> Step:
    (space, polls), dtype = _modifiers(opcode), TYPES[opcode.type]
    writers = decoding.writers(decoding.operands[0], opcode.type)
    pointer, count = decoding.pointer(decoding.operands[1]), len(writers)
    size = count * dtype.itemsize

    def step(team: Team) -> None:
        active = team.active
        addresses = active.pick(pointer(team))
        data = addressing.load(team, space, addresses, active.indices, size, not polls)
        if not active.full:
            loaded, data = data, poison(team.width * size).view(data.dtype)
            data[active.indices] = loaded
        if count == 1:
            writers[0](team, data.view(dtype))
        else:
            for write, row in zip(
                writers, data.view(dtype).reshape(-1, count).T.copy(), strict=True
            ):
                write(team, row)
        team.polled |= polls

    return step


@instruction("st")
def store(decoding: Instruction, opcode: Opcode) -> Step:
    space, signals = _modifiers(opcode)
    pointer = decoding.pointer(decoding.operands[0])
    readers = decoding.readers(decoding.operands[1], opcode.type)
    unit = UNITS[len(readers) * TYPES[opcode.type].itemsize]

    def step(team: Team) -> None:
        active = team.active
        data = active.pick(interleave([read(team) for read in readers]).view(unit))
        addressing.store(team, space, active.pick(pointer(team)), active.indices, data, not signals)

    return step


@instruction("atom", "red")
def atomic(decoding: Instruction, opcode: Opcode) -> Step:
    name, type_name = opcode.require(*_ATOMICS), opcode.type
    space, dtype, combine = _modifiers(opcode)[0], TYPES[type_name], _ATOMICS[name]
    opcode.flag("noftz")
    if is_float(type_name):
        combine = _on_floats(combine, type_name, flushes=type_name == "f32" and space != "shared")
    operands = list(decoding.operands)
    returns = opcode.name == "atom"
    writers = decoding.writers(operands.pop(0), type_name) if returns else []
    pointer = decoding.pointer(operands[0])
    sources = [
        decoding.readers(text, type_name) for text in operands[1 : 3 if name == "cas" else 2]
    ]

    def step(team: Team) -> None:
        active = team.active
        for element, readers in enumerate(zip(*sources, strict=True)):
            addresses = active.pick(pointer(team)) + element * dtype.itemsize
            values = [read(team) for read in readers]
            before = np.zeros(team.width, dtype)
            for chosen, units, indices in addressing.locate(
                team, space, addresses, active.indices, dtype.itemsize, True, False
            ):
                _update(units.view(dtype), indices, active.indices[chosen], combine, values, before)
            if returns:
                writers[element](team, before)
        team.polled |= returns

    return step


def _on_floats(
    combine: Callable[..., Array], type_name: str, flushes: bool
) -> Callable[..., Array]:
    decode, encode = operand_decoder(type_name, flushes), result_encoder(type_name, "rn", flushes)
    return lambda a, b: encode(combine(decode(a), decode(b)))


def _update(
    memory: Array,
    indices: Array,
    lanes: Array,
    combine: Callable[..., Array],
    values: list[Array],
    before: Array,
) -> None:
    """Lanes that share an address take turns, in order."""
    while len(lanes):
        cells, first = np.unique(indices, return_index=True)
        now = lanes[first]
        before[now] = old = memory[cells]
        memory[cells] = combine(old, *[value[now] for value in values])
        indices, lanes = np.delete(indices, first), np.delete(lanes, first)


@instruction("cvta")
def convert_address(decoding: Instruction, opcode: Opcode) -> Step:
    """Only shared addresses differ from their generic form."""
    to_space, space = opcode.flag("to"), addressing.state_space(opcode)
    shift = 0 if space != "shared" else -SHARED_WINDOW if to_space else SHARED_WINDOW
    result, pointer = decoding.value(decoding.operands[0]), decoding.pointer(decoding.operands[1])
    if result.size != 8:
        raise opcode.unsupported()
    return lambda team: team.write(result, pointer(team) + shift)


@operation("isspacep")
def is_in_space(opcode: Opcode) -> Operation:
    windows = {"shared": SHARED_WINDOW, "local": LOCAL_WINDOW}
    space = addressing.state_space(opcode)
    if space == "global":
        return Operation(lambda address: address < SHARED_WINDOW, "pred", ("u64",))
    if space not in windows:
        raise opcode.unsupported()
    return Operation(lambda address: address - windows[space] < WINDOW_BYTES, "pred", ("u64",))


@operation("mapa")
def map_to_rank(opcode: Opcode) -> Operation:
    opcode.flag("shared::cluster")
    rank_bits = TYPES[opcode.type].type(WINDOW_BYTES - 1 - OFFSET_MASK)
    return Operation(
        lambda address, rank: address & ~rank_bits | rank << RANK_SHIFT,
        opcode.type,
        (opcode.type, "u32"),
    )


@instruction("prefetch", "prefetchu", "cp.async.bulk.prefetch")
def prefetch(decoding: Instruction, opcode: Opcode) -> Step:
    opcode.modifiers.clear()
    return nothing
