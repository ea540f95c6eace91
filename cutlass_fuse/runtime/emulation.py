"""`cf.emulate`: the emulator as a device, on which CPU arrays run the compiled PTX."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from cutlass_fuse.compiler import Binary
from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.target import target_for
from cutlass_fuse.launch import Launch, TensorMap
from cutlass_fuse.planner import Kernel
from cutlass_fuse.runtime.device import address_of, aligned_bytes, map_encoding

if TYPE_CHECKING:
    from cutlass_fuse.emulator.module import Module

Mode = Literal["early", "late", "shuffled"]
_TENSOR_MAP_BYTES = 128


class EmulatedDevice:
    """Runs each launch at once, on the host's memory. See `Device`.

    `launches` lists the kernels of plans that ran, in order.
    """

    emulated = True

    def __init__(
        self,
        arch: str,
        mode: Mode,
        seed: int,
        sm_count: int | None,
        perturb_approx: bool,
        tensor_core_rounding: bool = False,
    ) -> None:
        from cutlass_fuse import emulator

        self.target = target = target_for(arch)
        if sm_count is not None:
            self.target = target.with_sms(sm_count)
        try:
            self.machine = emulator.Device(
                target.arch,
                self.target.sm_count,
                mode,
                seed,
                perturb_approx,
                tensor_core_rounding=tensor_core_rounding,
            )
        except emulator.EmulatorError as error:
            raise FusionError(str(error)) from None
        self.name = f"emulated {target.arch}"
        self.launches: list[Kernel] = []
        self._allocations: dict[int, NDArray[np.uint8]] = {}

    def enter(self) -> bool:
        return False

    def leave(self) -> None:
        pass

    def launcher(
        self, binary: Binary, launch: Launch, parameters: Sequence[int]
    ) -> Callable[[int], None]:
        module = _module(binary.ptx, self.target.arch)
        sizes = [len(block.data) for block in launch.parameters]
        return lambda stream: self.machine.launch(
            module,
            binary.entry,
            launch.grid,
            launch.threads,
            launch.cluster,
            launch.shared_bytes,
            list(map(ctypes.string_at, parameters, sizes)),
            launch.dependent,
        )

    def encode(self, destination: int, tensor_map: TensorMap, address: int) -> None:
        data_type, swizzle = map_encoding(tensor_map)
        encoded = self.machine.encode_tensor_map(
            data_type,
            address,
            tensor_map.extents,
            tensor_map.strides,
            tensor_map.box,
            swizzle=swizzle,
        )
        ctypes.memmove(destination, encoded, _TENSOR_MAP_BYTES)

    def readdress(self, destination: int, address: int) -> None:
        encoded = ctypes.string_at(destination, _TENSOR_MAP_BYTES)
        ctypes.memmove(destination, self.machine.replace_address(encoded, address), len(encoded))

    def allocate(self, nbytes: int) -> int:
        memory = poisoned_bytes(max(nbytes, 1))
        address = address_of(memory)
        self._allocations[address] = memory
        self.machine.map(address, memory.nbytes)
        return address

    def free(self, address: int) -> None:
        self.machine.unmap(address, self._allocations.pop(address).nbytes)

    def fill(self, address: int, byte: int, nbytes: int, stream: int = 0) -> None:
        ctypes.memset(address, byte, nbytes)

    def copy(self, destination: int, source: int, nbytes: int, stream: int = 0) -> None:
        ctypes.memmove(destination, source, nbytes)

    def write(self, address: int, data: NDArray[Any], stream: int = 0) -> None:
        data = np.ascontiguousarray(data)
        self.copy(address, address_of(data), data.nbytes)

    def read(self, address: int, nbytes: int, stream: int = 0) -> NDArray[np.uint8]:
        data = np.empty(nbytes, np.uint8)
        self.copy(address_of(data), address, nbytes)
        return data

    def synchronize(self, stream: int = 0) -> None:
        pass


def poisoned_bytes(nbytes: int) -> NDArray[np.uint8]:
    """Fresh device memory. All ones is NaN in every float type, so what is left unwritten shows."""
    memory = aligned_bytes(nbytes)
    memory.fill(0xFF)
    return memory


@lru_cache(maxsize=32)
def _module(ptx: str, arch: str) -> Module:
    """Decoding a GEMM takes longer than running it on a small problem, so devices share modules."""
    from cutlass_fuse import emulator

    return emulator.Device(arch).load(ptx)


_EMULATION: ContextVar[EmulatedDevice | None] = ContextVar("emulation", default=None)


def current_emulation() -> EmulatedDevice | None:
    return _EMULATION.get()


@contextmanager
def using_emulation(device: EmulatedDevice | None) -> Iterator[None]:
    """Carry what `current_emulation` gave into another thread, or past its `with` block."""
    token = _EMULATION.set(device)
    try:
        yield
    finally:
        _EMULATION.reset(token)


@contextmanager
def emulate(
    arch: str = "sm_90a",
    *,
    mode: Mode = "late",
    seed: int = 0,
    sm_count: int | None = None,
    perturb_approx: bool = False,
    tensor_core_rounding: bool = False,
) -> Iterator[EmulatedDevice]:
    """In this block, and this thread, CPU arrays run the compiled PTX in an emulator.

    Asynchronous operations take effect as "late" or as "early" as the ISA allows, or "shuffled" by
    `seed`. `sm_count` is by default that of the usual GPU of `arch`, so plans are that GPU's; fewer
    make small problems take several waves. `perturb_approx` adds the error that the ISA allows
    approximate instructions. `tensor_core_rounding` makes MMAs round as that GPU's do, bit for bit,
    which is slower.
    """
    device = EmulatedDevice(arch, mode, seed, sm_count, perturb_approx, tensor_core_rounding)
    with using_emulation(device):
        yield device
