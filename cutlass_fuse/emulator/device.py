"""An emulated GPU: its limits, its memory, and launches checked as the driver checks them."""

from __future__ import annotations

import contextlib
import math
import re
import typing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.array_utils import byte_bounds

from cutlass_fuse.emulator import tensor_map
from cutlass_fuse.emulator.errors import InvalidArgumentError
from cutlass_fuse.emulator.grid import Grid, Mode
from cutlass_fuse.emulator.kernel import Kernel
from cutlass_fuse.emulator.memory import AddressSpace, Region
from cutlass_fuse.emulator.module import Module
from cutlass_fuse.emulator.shared_memory import FIRST_OFFSET
from cutlass_fuse.emulator.values import WARP, Array, Triple, round_up

MAX_THREADS = 1024
MAX_GRID = ((1 << 31) - 1, 65535, 65535)
MAX_CLUSTER = 8
MAX_PARAMETER_BYTES = 32764

# By compute capability: the kilobytes of shared memory, threads and blocks that one SM holds.
_SM_LIMITS = {
    80: (164, 2048, 32),
    86: (100, 1536, 16),
    87: (164, 1536, 16),
    89: (100, 1536, 24),
    90: (228, 2048, 32),
    100: (228, 2048, 32),
    103: (228, 2048, 32),
    120: (100, 1536, 24),
    121: (100, 1536, 24),
}


@dataclass(frozen=True, slots=True)
class LaunchRecord:
    entry: str
    grid: Triple
    threads: int
    cluster: Triple
    shared_bytes: int


class Device:
    """Runs kernels on the host's memory, one at a time and to their end.

    `mode` says when asynchronous operations take effect: as "late" or as "early" as the ISA
    allows, or "shuffled", which draws that, and the order of warpgroups, from `seed`.
    `perturb_approx` moves the results of `.approx` instructions by the error that the ISA allows,
    and fuses the multiplications and additions that ptxas may fuse.
    `tensor_core_rounding` makes MMAs truncate as those of `arch` do, not round to nearest.
    A warp that executes more than `instruction_limit` instructions is taken to loop endlessly.
    """

    encode_tensor_map = staticmethod(tensor_map.encode)
    replace_address = staticmethod(tensor_map.replace_address)

    def __init__(
        self,
        arch: str = "sm_90a",
        sm_count: int = 4,
        mode: Mode = "late",
        seed: int = 0,
        perturb_approx: bool = False,
        instruction_limit: int = 10_000_000,
        tensor_core_rounding: bool = False,
    ) -> None:
        self._version = _version(arch)
        if self._version not in _SM_LIMITS:
            known = ", ".join(f"sm_{version}" for version in _SM_LIMITS)
            raise InvalidArgumentError(f"cannot emulate {arch!r}; the choices are {known}")
        if mode not in typing.get_args(Mode):
            raise InvalidArgumentError(f"mode {mode!r} is none of {typing.get_args(Mode)}")
        if sm_count < 1:
            raise InvalidArgumentError(f"a device needs at least one SM, not {sm_count}")
        self.arch = arch
        self.sm_count = sm_count
        self.mode = mode
        self.seed = seed
        self.perturb_approx = perturb_approx
        self.tensor_core_rounding = tensor_core_rounding
        self.instruction_limit = instruction_limit
        self.capability = divmod(self._version, 10)
        self.max_shared_bytes = _SM_LIMITS[self._version][0] * 1024 - FIRST_OFFSET
        self.launches: list[LaunchRecord] = []
        self.memory = AddressSpace()

    def map(self, address: int, nbytes: int, writable: bool = True) -> None:
        """Lets kernels access these host bytes, which must stay allocated until unmapped."""
        self.memory.map(address, nbytes, writable)

    def unmap(self, address: int, nbytes: int, writable: bool = True) -> None:
        self.memory.unmap(address, nbytes, writable)

    @contextlib.contextmanager
    def mapped(self, *arrays: Array) -> Iterator[None]:
        """Maps the bytes that each array spans, for the length of a `with` block."""
        with contextlib.ExitStack() as stack:
            for array in arrays:
                low, high = byte_bounds(array)
                extent = (low, high - low if array.size else 0, array.flags.writeable)
                self.map(*extent)
                stack.callback(self.unmap, *extent)
            yield

    def load(self, ptx: str) -> Module:
        module = Module(ptx)
        version = _version(module.target)
        if version > self._version or (module.target.endswith("a") and version != self._version):
            raise InvalidArgumentError(f"PTX for {module.target} does not run on {self.arch}")
        return module

    def blocks_per_sm(self, threads: int, shared_bytes: int) -> int:
        """Registers are not counted: only ptxas knows how many a kernel needs."""
        kilobytes, most_threads, most_blocks = _SM_LIMITS[self._version]
        by_memory = kilobytes * 1024 // (shared_bytes + FIRST_OFFSET)
        return min(by_memory, most_threads // round_up(threads, WARP), most_blocks)

    def max_active_clusters(self, threads: int, shared_bytes: int, cluster_size: int = 1) -> int:
        return self.sm_count * self.blocks_per_sm(threads, shared_bytes) // cluster_size

    def launch(
        self,
        module: Module,
        entry: str,
        grid: Triple,
        threads: int,
        cluster: Triple = (1, 1, 1),
        shared_bytes: int = 0,
        parameters: Sequence[bytes] = (),
        dependent: bool = False,
    ) -> None:
        """Runs a kernel. A `dependent` one must wait for the previous grid before using memory."""
        kernel, code = module.decoded(entry)
        record = LaunchRecord(entry, grid, threads, cluster, shared_bytes)
        self.check_launch(kernel, record)
        total_shared = kernel.static_shared_bytes + shared_bytes
        execution = Grid(
            module=module,
            kernel=kernel,
            code=code,
            shape=grid,
            threads=threads,
            cluster_shape=cluster,
            shared_bytes=shared_bytes,
            parameters=_pack(kernel, parameters),
            regions=self.memory.regions,
            dependent=dependent,
            resident_clusters=self.max_active_clusters(threads, total_shared, math.prod(cluster)),
            mode=self.mode,
            seed=self.seed,
            perturb_approx=self.perturb_approx,
            tensor_core_rounding=self.tensor_core_rounding,
            capability=self.capability,
            instruction_limit=self.instruction_limit,
        )
        self.launches.append(record)
        # Lanes that are switched off compute on garbage, and no GPU operation traps on a value.
        with np.errstate(all="ignore"):
            execution.run()

    def check_launch(self, kernel: Kernel, launch: LaunchRecord) -> None:
        def require(condition: bool, problem: str) -> None:
            if not condition:
                raise InvalidArgumentError(f"cannot launch {launch.entry}: {problem}")

        grid, threads, cluster = launch.grid, launch.threads, tuple(launch.cluster)
        size = math.prod(cluster)
        require(
            all(1 <= extent <= most for extent, most in zip(grid, MAX_GRID, strict=True)),
            f"the grid {grid} is not within (1, 1, 1) to {MAX_GRID}",
        )
        most_threads = min(
            math.prod(kernel.entry.directive("maxntid") or [MAX_THREADS]), MAX_THREADS
        )
        require(1 <= threads <= most_threads, f"{threads} threads are not 1 to {most_threads}")
        exact = kernel.entry.directive("reqntid")
        require(exact in (None, (threads, 1, 1)), f"it requires {exact} threads, not {threads}")
        require(min(cluster) >= 1 and size <= MAX_CLUSTER, f"no cluster can be {cluster}")
        require(size == 1 or self._version >= 90, f"{self.arch} has no clusters")
        require(
            not any(extent % part for extent, part in zip(grid, cluster, strict=True)),
            f"the cluster {cluster} does not divide the grid {grid}",
        )
        exact = kernel.entry.directive("reqnctapercluster")
        require(exact in (None, cluster), f"it requires the cluster {exact}, not {cluster}")
        shared = kernel.static_shared_bytes + launch.shared_bytes
        require(
            launch.shared_bytes >= 0 and shared <= self.max_shared_bytes,
            f"it asks for {shared} bytes of shared memory, of {self.max_shared_bytes}",
        )
        require(
            self.max_active_clusters(threads, shared, size) > 0,
            f"a cluster of {size} does not fit on {self.sm_count} SMs",
        )
        require(
            kernel.parameter_bytes <= MAX_PARAMETER_BYTES,
            f"its parameters take {kernel.parameter_bytes} bytes, of {MAX_PARAMETER_BYTES}",
        )


def _version(arch: str) -> int:
    match = re.fullmatch(r"sm_(\d+)[af]?", arch)
    return int(match[1]) if match else 0


def _pack(kernel: Kernel, parameters: Sequence[bytes]) -> Region:
    sizes = [variable.size for variable in kernel.entry.parameters]
    given = [len(parameter) for parameter in parameters]
    if given != sizes:
        raise InvalidArgumentError(
            f"{kernel.entry.name} takes parameters of {sizes} bytes, but got {given}"
        )
    data = bytearray(kernel.parameter_bytes)
    for offset, parameter in zip(kernel.parameter_offsets, parameters, strict=True):
        data[offset : offset + len(parameter)] = parameter
    return Region.holding(bytes(data), writable=False)
