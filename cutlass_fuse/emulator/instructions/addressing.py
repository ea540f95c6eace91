"""Finds the memory behind each lane's address, and checks that the access is allowed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cutlass_fuse.emulator import tensor_map
from cutlass_fuse.emulator.errors import MemoryAccessError, RaceError
from cutlass_fuse.emulator.instructions.decoding import Opcode
from cutlass_fuse.emulator.memory import (
    LOCAL_WINDOW,
    SHARED_WINDOW,
    UNITS,
    WINDOW_BYTES,
    Region,
    check_alignment,
    find_region,
)
from cutlass_fuse.emulator.ordering import PREVIOUS_GRID
from cutlass_fuse.emulator.shared_memory import OFFSET_MASK, RANK_SHIFT
from cutlass_fuse.emulator.team import Team
from cutlass_fuse.emulator.values import Array, extremes

_SHARED_SPACES = ("shared", "shared::cta", "shared::cluster")
_OTHER_SPACES = ("global", "local", "const", "param", "param::entry", "param::func")


class Part(NamedTuple):
    """Some of an access's lanes: `units[indices]` is the memory of those that `chosen` picks."""

    chosen: Array | slice
    units: Array
    indices: Array


def state_space(opcode: Opcode) -> str:
    """One of shared, global, local, const and param; or an empty string for generic addresses."""
    return opcode.choice(*_SHARED_SPACES, *_OTHER_SPACES).partition("::")[0]


def locate(
    team: Team, space: str, addresses: Array, lanes: Array, size: int, writing: bool, ordered: bool
) -> list[Part]:
    """The memory at the `addresses` of `lanes`. Only `ordered` accesses can race."""
    check_alignment(addresses, size)
    if space == "shared":
        addresses = addresses + SHARED_WINDOW
    low, high = extremes(addresses)
    if SHARED_WINDOW <= low < SHARED_WINDOW + WINDOW_BYTES and space in ("shared", ""):
        end = (low | OFFSET_MASK) + 1
        if high < end:
            block = team.block.cluster.block(low - SHARED_WINDOW >> RANK_SHIFT)
            offsets, memory = addresses & OFFSET_MASK, block.shared
            memory.touch(low & OFFSET_MASK, (high & OFFSET_MASK) + size)
            if ordered and block is team.block:
                note = memory.note_write if writing else memory.note_read
                note(offsets, size, team.threads[lanes])
            return [Part(slice(None), memory.bytes.view(UNITS[size]), offsets // size)]
    elif low >= LOCAL_WINDOW and space in ("local", "param", ""):
        if high + size > LOCAL_WINDOW + team.grid.kernel.local_bytes:
            raise MemoryAccessError(f"local byte {high - LOCAL_WINDOW} is out of bounds")
        frames = team.local_memory
        offsets = addresses - LOCAL_WINDOW + lanes * frames.shape[1]
        return [Part(slice(None), frames.reshape(-1).view(UNITS[size]), offsets // size)]
    elif space in ("shared", "local"):
        raise MemoryAccessError(f"a {space} address is out of bounds")
    else:
        region = global_region(team, low, size, writing)
        end = region.end - size + 1
        if high < end:
            units = region.data.view(UNITS[size])
            return [Part(slice(None), units, (addresses - region.origin) // size)]
    # The lanes reach into more than one memory.
    space = "" if space == "shared" else space
    parts = []
    for side in (np.flatnonzero(addresses < end), np.flatnonzero(addresses >= end)):
        for part in locate(team, space, addresses[side], lanes[side], size, writing, ordered):
            parts.append(part._replace(chosen=side[part.chosen]))
    return parts


def load(
    team: Team, space: str, addresses: Array, lanes: Array, size: int, ordered: bool = True
) -> Array:
    """One unit of `size` bytes for each address."""
    parts = locate(team, space, addresses, lanes, size, False, ordered)
    if len(parts) == 1:
        return parts[0].units.take(parts[0].indices)
    data = np.empty(len(addresses), UNITS[size])
    for chosen, units, indices in parts:
        data[chosen] = units[indices]
    return data


def store(
    team: Team, space: str, addresses: Array, lanes: Array, data: Array, ordered: bool = True
) -> None:
    for chosen, units, indices in locate(
        team, space, addresses, lanes, data.itemsize, True, ordered
    ):
        units[indices] = data[chosen]
    if space in ("global", ""):
        for index, offset in tensor_map.find_magic(data):
            if (address := addresses.item(index) + offset) < SHARED_WINDOW:
                region = global_region(team, address, 1, True)
                region.unreleased_maps.add(address)
                team.queues.tensor_maps[lanes.item(index)].append((region, address))


def global_region(team: Team, address: int, nbytes: int, writing: bool) -> Region:
    region = find_region(team.grid.regions, address, nbytes, writing)
    if team.grid.dependent and region.owner is None:
        known = team.block.clocks.known
        if not all(known.item(warp, PREVIOUS_GRID) for warp in team.active_warps()):
            raise RaceError(
                "global memory is accessed in a dependent launch, and nothing orders that after "
                "griddepcontrol.wait"
            )
    return region
