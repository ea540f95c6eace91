"""One launch: starts its clusters, and gives their teams turns until all have exited."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from cutlass_fuse.emulator.block import Cluster
from cutlass_fuse.emulator.errors import DeadlockError
from cutlass_fuse.emulator.kernel import Kernel
from cutlass_fuse.emulator.memory import Region
from cutlass_fuse.emulator.team import Step, Team
from cutlass_fuse.emulator.values import WARP, Triple, round_up

if TYPE_CHECKING:
    from cutlass_fuse.emulator.module import Module

Mode = Literal["late", "early", "shuffled"]

WARPGROUP = 128
# Blocks that share nothing run this many lanes at once: wide enough to hide NumPy's overhead,
# and narrow enough for the registers to stay in the CPU's cache.
WIDE_TEAM = 4096


@dataclass(eq=False)
class Grid:
    module: Module
    kernel: Kernel
    code: dict[int, Step]
    shape: Triple
    threads: int
    cluster_shape: Triple
    shared_bytes: int
    parameters: Region
    regions: list[Region]
    dependent: bool
    resident_clusters: int
    mode: Mode
    seed: int
    perturb_approx: bool
    tensor_core_rounding: bool
    capability: tuple[int, int]
    instruction_limit: int
    _random: random.Random = field(init=False)

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed)
        self.regions = [self.parameters, *self.regions]
        self._list_variables()

    def variable_address(self, name: str) -> int:
        address = self.module.variable(name).start
        self._list_variables()
        return address

    def is_early(self) -> bool:
        """Whether an asynchronous operation takes effect when issued, or only when waited for."""
        return self.mode == "early" or (self.mode == "shuffled" and self._random.random() < 0.5)

    def run(self) -> None:
        waiting = self._clusters() if self.kernel.cooperates else self._wide_teams()
        resident: list[list[Team]] = []
        stalled = True
        while True:
            # One cluster runs at a time unless it waits for another; shuffling runs all that fit.
            room = self.resident_clusters - len(resident)
            wanted = room if self.mode == "shuffled" else min(room, stalled or not resident)
            started = list(itertools.islice(waiting, wanted))
            resident += started
            teams = [team for cluster in resident for team in cluster if team.strands]
            if not teams:
                return
            if self.mode == "shuffled":
                self._random.shuffle(teams)
            elif self.mode == "early":
                teams.reverse()
            ran = sum(team.run() for team in teams)
            if not ran and stalled and not started:
                raise DeadlockError(self._describe_deadlock(teams))
            stalled = not ran or any(team.spinning for team in teams)
            for cluster in [c for c in resident if not any(team.strands for team in c)]:
                resident.remove(cluster)
                # Breaks a cycle, so that megabytes of shared memory records are freed at once.
                cluster[0].block.cluster.blocks.clear()

    def _list_variables(self) -> None:
        self.regions += [r for r in self.module.variables.values() if r not in self.regions]

    def _clusters(self) -> Iterator[list[Team]]:
        lanes = round_up(self.threads, WARP)
        width = WARPGROUP if self.kernel.uses_warpgroups or self.mode == "shuffled" else lanes
        shared_end = self.kernel.dynamic_shared_offset + self.shared_bytes
        members = [np.array(zyx[::-1]) for zyx in np.ndindex(self.cluster_shape[::-1])]
        counts = np.array(self.shape) // self.cluster_shape
        for zyx in itertools.product(*map(range, counts[::-1])):
            cluster = Cluster(len(members), lanes // WARP, shared_end)
            corner = np.array(zyx[::-1]) * self.cluster_shape
            teams = []
            for block, member in zip(cluster.blocks, members, strict=True):
                for first in range(0, lanes, width):
                    threads = np.arange(first, min(first + width, lanes))
                    coordinates = np.broadcast_to(corner + member, (len(threads), 3))
                    teams.append(Team(self, block, first // WARP, threads, coordinates))
            yield teams

    def _wide_teams(self) -> Iterator[list[Team]]:
        lanes, blocks = round_up(self.threads, WARP), math.prod(self.shape)
        for first in range(0, blocks, WIDE_TEAM // lanes):
            numbers = np.arange(first, min(first + WIDE_TEAM // lanes, blocks))
            coordinates = np.stack(np.unravel_index(numbers, self.shape, order="F"), axis=1)
            threads = np.tile(np.arange(lanes), len(numbers))
            (block,) = Cluster(1, len(threads) // WARP, 0).blocks
            yield [Team(self, block, 0, threads, coordinates.repeat(lanes, axis=0))]

    def _describe_deadlock(self, teams: list[Team]) -> str:
        places = [team.describe(s.lanes, s.address) for team in teams for s in team.strands]
        return "\n  ".join(
            [f"deadlock in {self.kernel.entry.name}: all threads wait", *places[:24]]
        )
