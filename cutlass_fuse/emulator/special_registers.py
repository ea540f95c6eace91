"""The read-only registers that tell a thread where it runs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from cutlass_fuse.emulator.values import WARP, Array, Triple, Value, per_team

if TYPE_CHECKING:
    from cutlass_fuse.emulator.team import Team


def _coordinates(team: Team) -> list[Array]:
    return list(team.block_coordinates.T)


def _in_clusters(operation: np.ufunc, numbers: Triple | list[Array], team: Team) -> list[Array]:
    return [operation(*pair) for pair in zip(numbers, team.grid.cluster_shape, strict=True)]


_VECTORS: dict[str, Callable[[Team], Triple | list[Array]]] = {
    "tid": lambda team: [team.threads, team.threads * 0, team.threads * 0],
    "ntid": lambda team: (team.grid.threads, 1, 1),
    "ctaid": _coordinates,
    "nctaid": lambda team: team.grid.shape,
    "cluster_ctaid": lambda team: _in_clusters(np.remainder, _coordinates(team), team),
    "cluster_nctaid": lambda team: team.grid.cluster_shape,
    "clusterid": lambda team: _in_clusters(np.floor_divide, _coordinates(team), team),
    "nclusterid": lambda team: _in_clusters(np.floor_divide, team.grid.shape, team),
}

_SCALARS: dict[str, Callable[[Team], int | Array]] = {
    "laneid": lambda team: team.threads % WARP,
    "warpid": lambda team: team.threads // WARP,
    "cluster_ctarank": lambda team: team.block.rank,
    "cluster_nctarank": lambda team: math.prod(team.grid.cluster_shape),
    "dynamic_smem_size": lambda team: team.grid.shared_bytes,
    "lanemask_eq": lambda team: 1 << team.threads % WARP,
    "lanemask_lt": lambda team: (1 << team.threads % WARP) - 1,
    "lanemask_le": lambda team: (2 << team.threads % WARP) - 1,
    "lanemask_ge": lambda team: (1 << WARP) - (1 << team.threads % WARP),
    "lanemask_gt": lambda team: (1 << WARP) - (2 << team.threads % WARP),
}


def _component(name: str, axis: int) -> Value:
    return per_team(4, lambda team: _VECTORS[name](team)[axis])


SPECIAL_REGISTERS: dict[str, Value] = {
    **{f"%{name}.{x}": _component(name, axis) for name in _VECTORS for axis, x in enumerate("xyz")},
    **{f"%{name}": per_team(4, number) for name, number in _SCALARS.items()},
    "WARP_SZ": per_team(4, lambda team: WARP),
}
