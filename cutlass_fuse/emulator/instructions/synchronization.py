"""Named barriers, cluster barriers, mbarriers and fences."""

from collections import Counter

import numpy as np

from cutlass_fuse.emulator.barriers import MBARRIER_LIMIT, Meeting
from cutlass_fuse.emulator.errors import EmulatorError
from cutlass_fuse.emulator.instructions import addressing
from cutlass_fuse.emulator.instructions.access import SCOPES, SEMANTICS
from cutlass_fuse.emulator.instructions.decoding import (
    Instruction,
    Opcode,
    Reader,
    instruction,
    nothing,
)
from cutlass_fuse.emulator.memory import SHARED_WINDOW
from cutlass_fuse.emulator.ordering import PREVIOUS_GRID
from cutlass_fuse.emulator.shared_memory import OFFSET_MASK
from cutlass_fuse.emulator.team import Step, Team
from cutlass_fuse.emulator.values import WARP


@instruction("bar", "barrier", controls=True)
def named_barrier(decoding: Instruction, opcode: Opcode) -> Step:
    opcode.ignore("cta", "aligned")
    kind, address = opcode.require("sync", "arrive", "red"), decoding.address
    operands, reduction = list(decoding.operands), opcode.choice("popc", "and", "or")
    if kind == "red":
        write = decoding.writer(operands.pop(0), opcode.type)
        predicate = decoding.reader(operands.pop(), "pred")
    name, *count = (decoding.reader(text, "u32") for text in operands)

    def step(team: Team) -> int | None:
        if (held := team.gather_warps(address)) is not None:
            return held
        number = team.uniform(address, name(team))
        threads = team.uniform(address, count[0](team)) if count else None
        block, warps, lanes = team.block, team.active_warps(), team.active
        meeting = block.meeting(number, threads)
        block.clocks.release(warps, meeting.clock)
        meeting.arrived += len(warps)
        if meeting.expected is not None and meeting.arrived > meeting.expected:
            raise EmulatorError(f"more than {threads} threads come to barrier {number} at once")
        meeting.settle(block.live_warps)
        if kind == "arrive":
            return None
        if kind == "red":
            meeting.voters += lanes.count
            meeting.votes += int(np.count_nonzero(lanes.pick(predicate(team))))

        def passed() -> bool:
            if meeting.over:
                block.clocks.acquire(warps, meeting.clock)
                if kind == "red":
                    team.active, team.partial = lanes, True
                    write(team, np.full(team.width, _tally(meeting, reduction)))
            return meeting.over

        return team.suspend(address + 1, passed)

    return step


def _tally(meeting: Meeting, reduction: str) -> np.generic:
    if reduction == "popc":
        return np.uint32(meeting.votes)
    return np.bool_(meeting.votes == meeting.voters if reduction == "and" else meeting.votes)


@instruction("barrier.cluster", controls=True)
def cluster_barrier(decoding: Instruction, opcode: Opcode) -> Step:
    arrives, address = opcode.require("arrive", "wait") == "arrive", decoding.address
    opcode.ignore("aligned", *SEMANTICS)

    def step(team: Team) -> int | None:
        if (held := team.gather_warps(address)) is not None:
            return held
        block, warps = team.block, team.active_warps()
        if any((warp in block.cluster_arrivals) == arrives for warp in warps):
            raise EmulatorError("a warp must arrive at and wait on the cluster barrier in turn")
        if arrives:
            meeting = block.cluster.meeting()
            block.clocks.release(warps, meeting.clock)
            block.cluster_arrivals.update(dict.fromkeys(warps, meeting))
            meeting.arrived += len(warps)
            block.cluster.settle()
            return None
        meeting, *_ = [block.cluster_arrivals.pop(warp) for warp in warps]

        def passed() -> bool:
            if meeting.over:
                block.clocks.acquire(warps, meeting.clock)
            return meeting.over

        return team.suspend(address + 1, passed)

    return step


def _mbarrier_pointer(decoding: Instruction, opcode: Opcode, text: str) -> Reader:
    opcode.choice(*SEMANTICS)
    opcode.choice(*SCOPES)
    pointer = decoding.pointer(text)
    return pointer if addressing.state_space(opcode) else lambda team: pointer(team) - SHARED_WINDOW


def _by_warp(team: Team, *readers: Reader) -> Counter[tuple[int, ...]]:
    """How many running lanes there are for each warp and set of operands."""
    active = team.active
    warps = active.indices // WARP + team.first_warp
    columns = [active.pick(read(team)).tolist() for read in readers]
    return Counter(zip(warps.tolist(), *columns, strict=True))


@instruction("mbarrier.init")
def initialize(decoding: Instruction, opcode: Opcode) -> Step:
    pointer = _mbarrier_pointer(decoding, opcode, decoding.operands[0])
    counts = decoding.reader(decoding.operands[1], "u32")

    def step(team: Team) -> None:
        for warp, address, count in _by_warp(team, pointer, counts):
            if not 1 <= count <= MBARRIER_LIMIT:
                raise EmulatorError(f"an mbarrier cannot count {count} arrivals")
            team.block.initialize_mbarrier(address, count, warp)

    return step


@instruction("mbarrier.inval")
def invalidate(decoding: Instruction, opcode: Opcode) -> Step:
    pointer = _mbarrier_pointer(decoding, opcode, decoding.operands[0])

    def step(team: Team) -> None:
        for _, address in _by_warp(team, pointer):
            team.block.mbarriers.pop(address & OFFSET_MASK, None)

    return step


@instruction("mbarrier.arrive", "mbarrier.expect_tx", "mbarrier.complete_tx")
def arrive(decoding: Instruction, opcode: Opcode) -> Step:
    operands, arrives = list(decoding.operands), opcode.name == "mbarrier.arrive"
    write_state = decoding.writer(operands.pop(0) if arrives else "_", "b64")
    expects = opcode.flag("expect_tx") or opcode.name == "mbarrier.expect_tx"
    pointer = _mbarrier_pointer(decoding, opcode, operands[0])
    amounts = decoding.reader(operands[1] if operands[1:] else "1", "u32")

    def step(team: Team) -> None:
        phase = 0
        for (warp, address, amount), lanes in _by_warp(team, pointer, amounts).items():
            barrier = team.block.mbarrier(address, [warp])
            phase = barrier.phase
            if not arrives:
                barrier.update(transactions=lanes * (amount if expects else -amount))
                continue
            team.block.clocks.release([warp], barrier.gathering)
            if expects:
                barrier.update(lanes, lanes * amount)
            else:
                barrier.update(lanes * amount)
        write_state(team, np.full(team.width, phase, np.uint64))

    return step


@instruction("mbarrier.try_wait", "mbarrier.test_wait", controls=True)
def test_phase(decoding: Instruction, opcode: Opcode) -> Step:
    """It fails once, as a peek may. A thread that at once asks again is made to wait."""
    opcode.flag("parity")
    write, address = decoding.writer(decoding.operands[0], "pred"), decoding.address
    pointer = _mbarrier_pointer(decoding, opcode, decoding.operands[1])
    phases = decoding.reader(decoding.operands[2], "u32")

    def step(team: Team) -> int | None:
        test = (team.uniform(address, pointer(team)), team.uniform(address, phases(team)) % 2)
        strand, warps = team.strand, team.active_warps()
        barrier = team.block.mbarrier(test[0], warps)
        completed = barrier.has_completed(test[1])
        if completed:
            team.block.clocks.acquire(warps, barrier.released)
        elif strand.failed_test == test:
            return team.suspend(address, lambda: barrier.has_completed(test[1]))
        elif strand.failed_test:
            team.polled = True
        strand.failed_test = None if completed else test
        write(team, np.full(team.width, completed))
        return None

    return step


@instruction("fence.proxy.async")
def proxy_fence(decoding: Instruction, opcode: Opcode) -> Step:
    if addressing.state_space(opcode) == "global":
        return nothing

    def step(team: Team) -> None:
        team.block.shared.fence(team.active.pick(team.threads))
        team.block.clocks.fence(team.active_warps())

    return step


@instruction("fence.proxy.tensormap::generic.release")
def release_tensor_maps(decoding: Instruction, opcode: Opcode) -> Step:
    opcode.require(*SCOPES)

    def step(team: Team) -> None:
        written = team.queues.tensor_maps
        for lane in [lane for lane in written if team.active.mask[lane]]:
            for region, address in written.pop(lane):
                region.unreleased_maps.discard(address)

    return step


@instruction("fence.proxy.tensormap::generic.acquire")
def acquire_tensor_map(decoding: Instruction, opcode: Opcode) -> Step:
    opcode.require(*SCOPES)
    pointer = decoding.pointer(decoding.operands[0])
    return lambda team: team.block.acquired_tensor_maps.update(
        team.active.pick(pointer(team)).tolist()
    )


@instruction("fence", "membar")
def fence(decoding: Instruction, opcode: Opcode) -> Step:
    """Memory is sequentially consistent here, so these have nothing to do."""
    opcode.ignore(*SCOPES, *SEMANTICS, "sc", "gl", "mbarrier_init", "proxy", "alias")
    return nothing


@instruction("griddepcontrol")
def grid_dependency(decoding: Instruction, opcode: Opcode) -> Step:
    def wait(team: Team) -> None:
        team.block.clocks.known[team.active_warps(), PREVIOUS_GRID] = 1

    return wait if opcode.require("wait", "launch_dependents") == "wait" else nothing
