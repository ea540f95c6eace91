"""The tensor cores (`mma.sync` and `wgmma`), and the loads and stores of their fragments.

Products are summed in f32, or exactly for integers. `tensor_cores` has the hardware's rounding.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Sequence

import numpy as np

from cutlass_fuse.emulator import syntax, tensor_cores
from cutlass_fuse.emulator.asynchronous import Accumulator
from cutlass_fuse.emulator.errors import EmulatorError, UnsupportedError
from cutlass_fuse.emulator.formats import FORMATS
from cutlass_fuse.emulator.instructions import addressing
from cutlass_fuse.emulator.instructions.decoding import Instruction, Opcode, instruction, nothing
from cutlass_fuse.emulator.instructions.integer import clamp
from cutlass_fuse.emulator.memory import UNITS
from cutlass_fuse.emulator.shared_memory import swizzle
from cutlass_fuse.emulator.team import Step, Team
from cutlass_fuse.emulator.values import TYPES, WARP, Array, extremes, poison

# A fragment is made of matrices of 8 rows, each row of 16 bytes, each matrix in one register.
_ROW_BYTES = 16
_SWIZZLE_WIDTHS = (0, 128, 64, 32)


def _aligned(decoding: Instruction, body: Callable[[Team], None]) -> Step:
    """Every lane of a warp must execute the instruction together."""
    address = decoding.address

    def step(team: Team) -> int | None:
        if (held := team.gather_warps(address)) is not None:
            return held
        if team.active.count != WARP * len(team.active.warps):
            raise EmulatorError("an .aligned instruction needs all 32 lanes of the warp")
        body(team)
        return None

    return step


def _registers(decoding: Instruction, text: str, type_name: str) -> Callable[[Team], list[Array]]:
    values = [decoding.value(element, type_name) for element in syntax.elements(text)]
    return lambda team: list(map(team.registers.__getitem__, values))


def _stack(registers: Sequence[Array], type_name: str) -> Array:
    return np.frombuffer(b"".join(registers), TYPES[type_name])  # type: ignore[arg-type]


@instruction("ldmatrix", "stmatrix", controls=True)
def move_matrices(decoding: Instruction, opcode: Opcode) -> Step:
    """Lane 8j + r addresses row r of matrix j; lane l holds two columns of row l / 4."""
    opcode.ignore("sync", "aligned")
    opcode.require("m8n8")
    count, transposes = int(opcode.require("x1", "x2", "x4")[1]), opcode.flag("trans")
    space, loads = addressing.state_space(opcode), opcode.name == "ldmatrix"
    fragment, address = decoding.operands if loads else decoding.operands[::-1]
    pointer, writers = decoding.pointer(address), decoding.writers(fragment, "b32")
    read = _registers(decoding, fragment, "b32")

    def body(team: Team) -> None:
        active = team.active
        lanes = active.indices.reshape(-1, WARP)[:, : 8 * count].reshape(-1)
        warps, addresses = slice(None) if active.full else active.warps, pointer(team)[lanes]
        if loads:
            rows = addressing.load(team, space, addresses, lanes, _ROW_BYTES)
            matrices = rows.view(np.uint16).reshape(-1, count, 8, 8).swapaxes(0, 1)
            held = np.empty((count, team.width // WARP, 8, 8), np.uint16)
            held[:, warps] = matrices.swapaxes(2, 3) if transposes else matrices
            for write, register in zip(writers, held.reshape(count, -1).view("u4"), strict=True):
                write(team, register)
        else:
            matrices = _stack(read(team), "b16").reshape(count, -1, 8, 8)[:, warps].swapaxes(0, 1)
            rows = (matrices.swapaxes(2, 3) if transposes else matrices).copy().reshape(-1)
            addressing.store(team, space, addresses, lanes, rows.view(UNITS[_ROW_BYTES]))

    return _aligned(decoding, body)


@instruction("movmatrix", controls=True)
def transpose_matrix(decoding: Instruction, opcode: Opcode) -> Step:
    opcode.ignore("sync", "aligned", "m8n8", "trans")
    write = decoding.writer(decoding.operands[0], "b32")
    read = decoding.reader(decoding.operands[1], "b32")

    def body(team: Team) -> None:
        matrices = read(team).view(np.uint16).reshape(-1, 8, 8)
        write(team, matrices.swapaxes(1, 2).reshape(-1).view(np.uint32))

    return _aligned(decoding, body)


def _numbers(held: Array, type_name: str) -> Array:
    """As f32, in which one instruction's sum of 8-bit integer products is still exact."""
    held = held.view(TYPES[type_name])
    return FORMATS[type_name].decode(held) if type_name in FORMATS else held.astype(np.float32)


def _operand(registers: list[Array], type_name: str, rows: int) -> Array:
    """Each warp's (rows, K) operand. Successive registers go down the rows first, then along K."""
    warps, down = len(registers[0]) // WARP, rows // 8
    blocks = _numbers(_stack(registers, type_name), type_name)
    blocks = blocks.reshape(len(registers) // down, down, warps, 8, -1)
    return blocks.transpose(2, 1, 3, 0, 4).reshape(warps, rows, -1)


def _accumulator(registers: Sequence[Array], type_name: str, rows: int) -> Array:
    """Each warp's (rows, N) matrix.

    Register i of lane l is row l / 4 + 8 (i / 2 % 2), column 8 (i / 4) + 2 (l % 4) + i % 2.
    """
    warps = len(registers[0]) // WARP
    held = _stack(registers, type_name).reshape(-1, rows // 8, 2, warps, 8, 4)
    return held.transpose(3, 1, 4, 0, 5, 2).reshape(warps, rows, -1)


def _as_registers(matrices: Array) -> Array:
    warps, rows, _ = matrices.shape
    held = matrices.reshape(warps, rows // 8, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    return np.ascontiguousarray(held).reshape(-1, warps * WARP)


def _accumulate(product: Array, addend: Array | None, type_name: str, saturates: bool) -> Array:
    if type_name == "s32":
        total = product.astype(np.int64) + (0 if addend is None else addend)
        return clamp(total, "s32") if saturates else total.astype(np.int32)
    # Adding zero turns -0 into +0, as the hardware's sum does.
    product += 0 if addend is None else addend
    return product


def _shape(opcode: Opcode) -> tuple[int, int]:
    shapes = [m for m in opcode.modifiers if re.fullmatch(r"m\d+n\d+k\d+", m)]
    opcode.ignore("sync", "aligned")
    if opcode.types[0] not in ("f32", "s32") or len(opcode.types) < 3:
        raise opcode.unsupported()
    m, n, _ = map(int, re.findall(r"\d+", opcode.require(*shapes)))
    return m, n


@instruction("mma", controls=True)
def warp_product(decoding: Instruction, opcode: Opcode) -> Step:
    (m, n), (result, a_type, b_type, *_) = _shape(opcode), opcode.types
    opcode.ignore("kind::f8f6f4")
    saturates = opcode.flag("satfinite")
    if opcode.modifiers != ["row", "col"] or (m == 8 and result != "s32"):
        raise opcode.unsupported()
    opcode.modifiers.clear()
    writers = decoding.writers(decoding.operands[0], result)
    a, b = (_registers(decoding, text, "b32") for text in decoding.operands[1:3])
    c = _registers(decoding, decoding.operands[3], result)

    def body(team: Team) -> None:
        left, right = _operand(a(team), a_type, m), _operand(b(team), b_type, n)
        addend, grid = _accumulator(c(team), result, m), team.grid
        if grid.tensor_core_rounding and result == "f32":
            total = tensor_cores.mma_sync(left, right, addend, (a_type, b_type), grid.capability[0])
        else:
            total = _accumulate(left @ right.swapaxes(1, 2), addend, result, saturates)
        for write, register in zip(writers, _as_registers(total), strict=True):
            write(team, register)

    return _aligned(decoding, body)


@functools.lru_cache(maxsize=1024)
def _descriptor_rows(descriptor: int, extent: int, mn_major: bool) -> tuple[Array, int, int]:
    """The 16-byte rows of an operand in shared memory, and the bytes between which they lie.

    They are arranged as (MN, K) if the operand is K-major, and otherwise as (K, MN).
    """
    start, leading, stride = ((descriptor >> bit & 0x3FFF) * 16 for bit in (0, 16, 32))
    width = _SWIZZLE_WIDTHS[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise UnsupportedError("a matrix descriptor with a base offset is not emulated")
    if mn_major:
        k, byte = np.arange(16)[:, None], np.arange(0, 2 * extent, _ROW_BYTES)
        if width:
            offsets = byte % width + byte // width * leading + k % 8 * width + k // 8 * stride
        else:
            offsets = byte // _ROW_BYTES * stride + k % 8 * _ROW_BYTES + k // 8 * leading
    else:
        mn, half = np.arange(extent)[:, None], np.arange(2)
        offsets = mn % 8 * (width or _ROW_BYTES) + mn // 8 * stride
        offsets = offsets + half * (_ROW_BYTES if width else leading)
    offsets = swizzle(start + offsets, width)
    low, high = extremes(offsets)
    return offsets // _ROW_BYTES, low, high + _ROW_BYTES


def _shared_operand(
    decoding: Instruction, text: str, type_name: str, extent: int, mn_major: bool
) -> Callable[[Team], Callable[[], Array]]:
    """Checks the operand when the instruction is issued, and gives a function that reads it."""
    descriptors = decoding.reader(text, "u64")

    def issue(team: Team) -> Callable[[], Array]:
        values, shared = descriptors(team), team.block.shared
        if np.count_nonzero(values != values[0]):
            raise EmulatorError("the threads of a warpgroup give different matrix descriptors")
        rows, low, high = _descriptor_rows(values.item(0), extent, mn_major)
        shared.check_bounds(low, high)
        shared.check_fenced(low, high)

        def read() -> Array:
            numbers = _numbers(shared.bytes.view(UNITS[_ROW_BYTES]).take(rows), type_name)
            return numbers.T if mn_major else numbers

        if team.grid.is_early():
            numbers = read()
            return lambda: numbers
        return read

    return issue


def _register_operand(
    decoding: Instruction, text: str, type_name: str
) -> Callable[[Team], Callable[[], Array]]:
    registers = _registers(decoding, text, "b32")

    def issue(team: Team) -> Callable[[], Array]:
        # The four warps meet here: CUTLASS then lets one thread free the stage that they all read.
        clocks, warps = team.block.clocks, team.active_warps()
        clocks.release(warps, meeting := clocks.blank())
        clocks.acquire(warps, meeting)
        clocks.fence(warps)  # It needs no proxy fence for that: the loads behind A have ended.
        numbers = _operand(registers(team), type_name, 16).reshape(64, -1)
        return lambda: numbers

    return issue


def _whole_warpgroup(decoding: Instruction, body: Callable[[Team], None]) -> Step:
    def step(team: Team) -> int | None:
        if len(team.strands) > 1:
            return team.hold(decoding.address)
        if team.active.count != 4 * WARP:
            raise EmulatorError("wgmma needs all 128 threads of a warpgroup")
        body(team)
        return None

    return step


@instruction("wgmma.mma_async", controls=True)
def warpgroup_product(decoding: Instruction, opcode: Opcode) -> Step:
    (m, n), (result, a_type, b_type) = _shape(opcode), opcode.types
    saturates = opcode.flag("satfinite")
    d_text, a_text, b_text, keep_text, *rest = decoding.operands
    immediates = [int(text, 0) for text in rest]
    sign = immediates[0] * immediates[1] if immediates else 1
    *_, a_transposed, b_transposed = [False, False, *map(bool, immediates[2:])]
    if a_text[0] == "{":
        issue_a = _register_operand(decoding, a_text, a_type)
    else:
        issue_a = _shared_operand(decoding, a_text, a_type, m, a_transposed)
    issue_b = _shared_operand(decoding, b_text, b_type, n, b_transposed)
    keeps, current = decoding.reader(keep_text, "pred"), _registers(decoding, d_text, result)
    targets = [decoding.value(text) for text in syntax.elements(d_text)]

    def body(team: Team) -> None:
        a, b, keep = issue_a(team), issue_b(team), keeps(team).item(0)
        chain = _chain(team, current(team))
        team.registers.update(zip(targets, chain.rows, strict=True))
        chain.unfinished += 1

        def finish() -> None:
            if keep and chain.matrix is None:
                chain.matrix = _accumulator(chain.initial, result, 16).reshape(m, n)
            left, addend = a() if sign > 0 else -a(), chain.matrix if keep else None
            if team.grid.tensor_core_rounding and result == "f32":
                addend = np.zeros((m, n), np.float32) if addend is None else addend
                chain.matrix = tensor_cores.wgmma(left, b(), addend, (a_type, b_type))
            else:
                chain.matrix = _accumulate(left @ b().T, addend, result, saturates)
            chain.unfinished -= 1
            if not chain.unfinished:
                chain.storage.view(TYPES[result])[:] = _as_registers(chain.matrix.reshape(4, 16, n))
                team.queues.accumulators.remove(chain)

        team.queues.products.open.append(finish)

    return _whole_warpgroup(decoding, body)


def _chain(team: Team, registers: list[Array]) -> Accumulator:
    """The chain in flight whose result these registers are, or a new one that starts from them."""
    for chain in team.queues.accumulators:
        if len(chain.rows) == len(registers) and all(map(operator.is_, chain.rows, registers)):
            return chain
    storage = poison(4 * len(registers) * team.width).view(np.float32).reshape(-1, team.width)
    team.queues.accumulators.append(Accumulator(storage, list(storage), tuple(registers)))
    return team.queues.accumulators[-1]


@instruction("wgmma.fence.sync.aligned")
def fence(decoding: Instruction, opcode: Opcode) -> Step:
    return nothing


@instruction("wgmma.commit_group.sync.aligned", controls=True)
def commit(decoding: Instruction, opcode: Opcode) -> Step:
    return _whole_warpgroup(decoding, lambda team: team.queues.products.commit())


@instruction("wgmma.wait_group.sync.aligned", controls=True)
def wait(decoding: Instruction, opcode: Opcode) -> Step:
    keep = int(decoding.operands[0], 0)

    def body(team: Team) -> None:
        for finish in team.queues.products.retire(keep):
            finish()

    return _whole_warpgroup(decoding, body)
