"""Bulk copies between global and shared memory: boxes of a tensor map, and plain runs of bytes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cutlass_fuse.emulator import syntax, tensor_map
from cutlass_fuse.emulator.asynchronous import BulkStore
from cutlass_fuse.emulator.block import Block
from cutlass_fuse.emulator.errors import (
    EmulatorError,
    MemoryAccessError,
    RaceError,
    UnsupportedError,
)
from cutlass_fuse.emulator.formats import FORMATS
from cutlass_fuse.emulator.instructions.addressing import global_region
from cutlass_fuse.emulator.instructions.decoding import Instruction, Opcode, instruction
from cutlass_fuse.emulator.memory import UNITS, require_aligned
from cutlass_fuse.emulator.shared_memory import OFFSET_MASK, RANK_SHIFT, swizzle
from cutlass_fuse.emulator.team import Step, Team
from cutlass_fuse.emulator.tensor_map import TensorMap
from cutlass_fuse.emulator.values import UNSIGNED, WARP, Array

# Swizzles move whole chunks of this many bytes, and repeat every `_SWIZZLE_PERIOD` bytes.
_CHUNK = 16
_SWIZZLE_PERIOD = 1024


@dataclass(frozen=True, slots=True)
class _Box:
    """The global side of a copy. `inside` is the part of the box, `window`, that is in bounds."""

    shape: tuple[int, ...]
    window: tuple[slice, ...]
    inside: Array
    swizzle: int = 0
    alignment: int = _CHUNK
    fills_with_nan: bool = False
    rounds_to_tf32: bool = False

    @property
    def nbytes(self) -> int:
        return functools.reduce(int.__mul__, self.shape, self.inside.itemsize)

    def read(self) -> Array:
        dense = np.zeros(self.shape, self.inside.dtype)
        if self.fills_with_nan:
            dense = ~dense
        dense[self.window] = self.inside
        if self.rounds_to_tf32:
            dense = FORMATS["tf32"].encode(dense.view(np.float32))
        return dense.reshape(-1).view(UNITS[_CHUNK])

    def write(self, chunks: Array) -> None:
        self.inside[...] = chunks.view(self.inside.dtype).reshape(self.shape)[self.window]

    def chunks(self, offset: int) -> Array:
        """Where in shared memory, counted in chunks, each chunk of the dense box lies."""
        require_aligned(offset, self.alignment, "the shared address")
        phase = offset % _SWIZZLE_PERIOD
        return _swizzled_chunks(phase, self.nbytes, self.swizzle) + (offset - phase) // _CHUNK


@functools.lru_cache(maxsize=256)
def _swizzled_chunks(start: int, nbytes: int, width: int) -> Array:
    return swizzle(np.arange(start, start + nbytes, _CHUNK), width) // _CHUNK


_BoxFinder = Callable[[Team, int], _Box]


@instruction("cp.async.bulk")
def bulk_copy(decoding: Instruction, opcode: Opcode) -> Step:
    tensor, operands = opcode.flag("tensor"), list(decoding.operands)
    loads = opcode.choice("bulk_group", "mbarrier::complete_tx::bytes") != "bulk_group"
    multicast = opcode.flag("multicast::cluster")
    opcode.require("global")
    opcode.require("shared::cta", "shared::cluster")
    opcode.ignore("L2::", "tile")
    shared = decoding.pointer(operands.pop(0 if loads else 1))
    if tensor:
        opcode.require("1d", "2d", "3d", "4d", "5d")
        find_box = _tensor_box(decoding, operands.pop(0), writing=not loads)
    else:
        find_box = _plain_box(decoding, operands.pop(0), operands.pop(0), writing=not loads)
    barrier = decoding.pointer(operands[0]) if loads else None
    ranks = decoding.reader(operands[1], "b16") if multicast else None

    def step(team: Team) -> None:
        for lane in team.active.indices.tolist():
            box, address = find_box(team, lane), shared(team).item(lane)
            if barrier is None:
                _store(team, lane, box, address & OFFSET_MASK)
                continue
            mask = ranks(team).item(lane) if ranks else 1 << (address >> RANK_SHIFT)
            for rank in range(mask.bit_length()):
                if mask >> rank & 1:
                    block = team.block.cluster.block(rank)
                    _load(team, lane, box, block, address & OFFSET_MASK, barrier(team).item(lane))

    return step


def _plain_box(decoding: Instruction, address: str, size: str, writing: bool) -> _BoxFinder:
    pointer, sizes = decoding.pointer(address), decoding.reader(size, "u32")

    def find(team: Team, lane: int) -> _Box:
        start, nbytes = pointer(team).item(lane), sizes(team).item(lane)
        require_aligned(start, _CHUNK)
        require_aligned(nbytes, _CHUNK, "the size")
        inside = global_region(team, start, nbytes, writing).span(start, nbytes)
        return _Box((nbytes,), (slice(None),), inside)

    return find


def _tensor_box(decoding: Instruction, operand: str, writing: bool) -> _BoxFinder:
    map_text, coordinates_text = syntax.elements(operand)
    pointer, coordinates = decoding.pointer(map_text), decoding.readers(coordinates_text, "s32")

    def find(team: Team, lane: int) -> _Box:
        address, size = pointer(team).item(lane), tensor_map.SIZE
        require_aligned(address, 64, "the tensor map")
        region = global_region(team, address, size, False)
        if region.owner is None and address not in team.block.acquired_tensor_maps:
            raise RaceError(
                "a tensor map in global memory is used before the block acquires it with "
                "fence.proxy.tensormap"
            )
        if address + tensor_map.MAGIC_OFFSET in region.unreleased_maps:
            raise RaceError(
                "a tensor map is used, and the thread that wrote it has not released it with "
                "fence.proxy.tensormap"
            )
        data = region.span(address, size).tobytes()
        corner = [read(team).item(lane) for read in coordinates]
        return _clip(team, tensor_map.decode(data), corner, writing)

    return find


def _clip(team: Team, tensor: TensorMap, corner: list[int], writing: bool) -> _Box:
    element = tensor.element_bytes
    if len(corner) != len(tensor.extents):
        raise EmulatorError(f"{len(corner)} coordinates for a tensor of rank {len(tensor.extents)}")
    if corner[0] * element % _CHUNK or (writing and min(corner) < 0):
        raise MemoryAccessError(
            f"a box cannot start at {corner}: its rows must start on 16 bytes, and a store's "
            "coordinates must not be negative"
        )
    if tensor.swizzle_bytes not in (0, tensor.box[0] * element):
        raise UnsupportedError("a box row narrower than its swizzle is not emulated")
    strides = (element, *tensor.strides)
    start, span, counts, window = tensor.address, element, [], []
    for first, size, extent, stride in zip(
        corner, tensor.box, tensor.extents, strides, strict=True
    ):
        low = max(first, 0)
        count = max(min(first + size, extent) - low, 0)
        start, span = start + low * stride, span + (count - 1) * stride
        counts.append(count)
        window.append(slice(low - first, low - first + count))
    if all(counts):
        memory = global_region(team, start, span, writing).span(start, span)
        inside: Array = np.ndarray(counts[::-1], UNSIGNED[element], memory, 0, strides[::-1])
    else:
        inside = np.empty(counts[::-1], UNSIGNED[element])
    return _Box(
        tensor.box[::-1], tuple(window[::-1]), inside, tensor.swizzle_bytes, 128,
        tensor.fills_with_nan, tensor.rounds_to_tf32,
    )  # fmt: skip


def _load(
    team: Team, lane: int, box: _Box, block: Block, offset: int, barrier_address: int
) -> None:
    warp, chunks, nbytes = team.first_warp + lane // WARP, box.chunks(offset), box.nbytes
    barrier = team.block.mbarrier(block.rank << RANK_SHIFT | barrier_address & OFFSET_MASK, [warp])
    known = team.block.clocks.known[warp]
    block.shared.note_bulk_load(offset, offset + nbytes, known, barrier.agent, barrier.phase + 1)

    def land() -> None:
        block.shared.bytes.view(UNITS[_CHUNK])[chunks] = box.read()
        barrier.update(transactions=-nbytes)

    if team.grid.is_early():
        land()
    else:
        barrier.in_flight.append(land)


def _store(team: Team, lane: int, box: _Box, offset: int) -> None:
    block, chunks = team.block, box.chunks(offset)
    block.bulk_stores_issued += 1
    block.bulk_stores_unread += 1
    time = block.bulk_stores_issued
    block.shared.note_bulk_store(offset, offset + box.nbytes, team.first_warp + lane // WARP, time)
    store = BulkStore(time, lambda: block.shared.bytes.view(UNITS[_CHUNK]).take(chunks), box.write)
    team.queues.bulk_stores[lane].open.append(store)
    if team.grid.is_early():
        store.advance(to_the_end=True)


@instruction("cp.async.bulk.commit_group")
def commit(decoding: Instruction, opcode: Opcode) -> Step:
    def step(team: Team) -> None:
        # An empty group matters only to a lane that has stores before it.
        for lane, groups in team.queues.bulk_stores.items():
            if team.active.mask[lane]:
                groups.commit()

    return step


@instruction("cp.async.bulk.wait_group")
def wait(decoding: Instruction, opcode: Opcode) -> Step:
    only_reads, keep = opcode.flag("read"), int(decoding.operands[0], 0)

    def step(team: Team) -> None:
        block, queues = team.block, team.queues
        for lane, groups in queues.bulk_stores.items():
            if not team.active.mask[lane]:
                continue
            warp = team.first_warp + lane // WARP
            known, engine = block.clocks.known[warp], block.clocks.first_engine + warp
            for store in groups.retire(keep):
                store.advance(to_the_end=False)
                known[engine] = max(known[engine], store.time)
                block.bulk_stores_unread -= 1
                queues.unwritten[lane].append(store)
            if not only_reads:
                for store in queues.unwritten.pop(lane, ()):
                    store.advance(to_the_end=True)

    return step
