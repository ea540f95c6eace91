"""`cp.async`: each lane's own asynchronous copies from global to shared memory."""

import numpy as np

from cutlass_fuse.emulator.asynchronous import LaneCopies
from cutlass_fuse.emulator.errors import EmulatorError
from cutlass_fuse.emulator.instructions import addressing
from cutlass_fuse.emulator.instructions.decoding import Instruction, Opcode, Reader, instruction
from cutlass_fuse.emulator.memory import UNITS, check_alignment
from cutlass_fuse.emulator.shared_memory import OFFSET_MASK
from cutlass_fuse.emulator.team import Step, Team
from cutlass_fuse.emulator.values import Array


@instruction("cp.async.ca", "cp.async.cg")
def copy(decoding: Instruction, opcode: Opcode) -> Step:
    hinted = opcode.flag("L2::cache_hint")
    opcode.ignore("shared", "global", "L2::")
    target_text, source_text, size_text, *rest = decoding.operands[: -1 if hinted else None]
    targets, sources = decoding.pointer(target_text), decoding.pointer(source_text)
    size = int(size_text, 0)
    lengths = _source_lengths(decoding, rest[0] if rest else size_text, size)

    def step(team: Team) -> None:
        active, queues = team.active, team.queues
        lanes, offsets = active.indices, active.pick(targets(team))
        data = _fetch(team, active.pick(sources(team)), active.pick(lengths(team)), size)
        early = team.grid.is_early()
        for _, units, indices in addressing.locate(
            team, "shared", offsets, lanes, size, True, True
        ):
            if early:
                units[indices] = data
        groups = np.broadcast_to(queues.copy_groups, team.width)[lanes]
        queues.copies.append(LaneCopies(lanes, groups, offsets & OFFSET_MASK, data, early))

    return step


def _source_lengths(decoding: Instruction, text: str, size: int) -> Reader:
    """The operand is a byte count, or a predicate that says to ignore the source."""
    if decoding.value(text.lstrip("!"), "u32").size > 1:
        return decoding.reader(text, "u32")
    ignored = decoding.reader(text, "pred")
    return lambda team: np.where(ignored(team), 0, size)


def _fetch(team: Team, addresses: Array, lengths: Array, size: int) -> Array:
    """Bytes past each length are zero, and are not read."""
    lanes, whole = team.active.indices, lengths == size
    if np.count_nonzero(whole) == len(whole):
        return addressing.load(team, "global", addresses, lanes, size)
    if lengths.max() > size:
        raise EmulatorError(f"the source size {lengths.max()} is above the copy's {size}")
    data = np.zeros(len(lanes), UNITS[size])
    if np.count_nonzero(whole):
        data[whole] = addressing.load(team, "global", addresses[whole], lanes[whole], size)
    rows, columns = np.nonzero(np.arange(size) < np.where(whole, 0, lengths)[:, None])
    if len(rows):
        check_alignment(addresses[rows], size)
        loaded = addressing.load(team, "global", addresses[rows] + columns, lanes[rows], 1)
        data.view(np.uint8)[rows * size + columns] = loaded
    return data


@instruction("cp.async.commit_group")
def commit(decoding: Instruction, opcode: Opcode) -> Step:
    return _commit


def _commit(team: Team) -> None:
    team.queues.copy_groups = team.queues.copy_groups + team.active.mask


@instruction("cp.async.wait_group", "cp.async.wait_all")
def wait(decoding: Instruction, opcode: Opcode) -> Step:
    keep = int(decoding.operands[0], 0) if decoding.operands else 0

    def step(team: Team) -> None:
        if not decoding.operands:
            _commit(team)
        queues, shared = team.queues, team.block.shared
        horizon = np.where(team.active.mask, queues.copy_groups - keep, 0)
        for copies in queues.copies:
            due = copies.groups < horizon[copies.lanes]
            if not np.count_nonzero(due):
                continue
            offsets, size = copies.offsets[due], copies.data.itemsize
            if not copies.landed:
                shared.bytes.view(UNITS[size])[offsets // size] = copies.data[due]
            # Other warps need a barrier that comes after this wait.
            shared.stamp(offsets, size, team.threads[copies.lanes[due]])
            copies.lanes, copies.groups = copies.lanes[~due], copies.groups[~due]
            copies.offsets, copies.data = copies.offsets[~due], copies.data[~due]
        queues.copies = [copies for copies in queues.copies if len(copies.lanes)]

    return step
