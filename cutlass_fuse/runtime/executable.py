"""A plan, loaded on a device. Running it patches addresses into parameter bytes and launches."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cutlass_fuse.compiler import Binary
from cutlass_fuse.dtypes import DType
from cutlass_fuse.gemm.tiling import round_up
from cutlass_fuse.launch import Block, Buffer, Launch, Pointer, Scalar, TensorMap
from cutlass_fuse.planner import Kernel, Plan
from cutlass_fuse.runtime.device import Device, address_of, aligned_bytes
from cutlass_fuse.runtime.upload import upload_launches

_BLOCK_ALIGNMENT = 64  # bytes; the driver encodes tensor maps only at such addresses
_WORKSPACE = -1  # its place among the values of a run


@dataclass(slots=True)
class _MapField:
    destination: int
    tensor_map: TensorMap
    source: int
    offset: int
    address: int | None = None  # what it was last encoded with


class Executable:
    """Holds no device memory, stream or tensor, so any thread may run it on any stream."""

    def __init__(self, plan: Plan, device: Device) -> None:
        plan.compile()
        self.plan = plan
        self.device = device
        self._lock = threading.Lock()  # guards the parameter bytes from patching to launch
        self._outputs_start = _WORKSPACE - len(plan.outputs)
        self._pointers: list[tuple[int, int, int]] = []
        self._scalars: list[tuple[memoryview[Any], int, int]] = []
        self._maps: list[_MapField] = []

        launches = [step for kernel in plan.kernels for step in _launches(kernel, plan.target.arch)]
        blocks = [block for _, launch in launches for block in launch.parameters]
        self._arena = aligned_bytes(sum(_padded(block) for block in blocks))
        self._words = self._arena.data.cast("Q") if blocks else memoryview(b"")
        self._used = 0
        self._steps: list[tuple[list[tuple[int, int]], Callable[[int], None]]] = []
        for binary, launch in launches:
            parameters = [self._place(block) for block in launch.parameters]
            zeroed = [(buffer.slot, buffer.nbytes) for buffer in launch.zeroed if buffer.nbytes]
            self._steps.append((zeroed, device.launcher(binary, launch, parameters)))

    def run(self, values: Sequence[Any], stream: int) -> None:
        """Enqueue the plan. `values` has each input's address or number, then each output's
        address, and last the workspace's."""
        device = self.device
        words = self._words
        switched = device.enter()
        try:
            with self._lock:
                for index, source, offset in self._pointers:
                    words[index] = values[source] + offset
                for view, index, source in self._scalars:
                    view[index] = values[source]
                for field in self._maps:
                    address = values[field.source] + field.offset
                    if field.address is None:
                        device.encode(field.destination, field.tensor_map, address)
                    elif address != field.address:
                        device.readdress(field.destination, address)
                    field.address = address
                for zeroed, launch in self._steps:
                    for offset, nbytes in zeroed:
                        device.fill(values[_WORKSPACE] + offset, 0, nbytes, stream)
                    launch(stream)
        finally:
            if switched:
                device.leave()

    def _place(self, block: Block) -> int:
        """Copy a block into the arena, note its fields, and give its host address."""
        start, base = self._used, address_of(self._arena)
        self._used += _padded(block)
        self._arena[start : start + len(block.data)] = np.frombuffer(block.data, np.uint8)
        for offset, field in block.patches:
            at = start + offset
            match field:
                case Pointer(buffer, shift):
                    self._pointers.append((_index(at, 8), *self._locate(buffer, shift)))
                case TensorMap(Pointer(buffer, shift)):
                    self._maps.append(_MapField(base + at, field, *self._locate(buffer, shift)))
                case Scalar(slot, dtype):
                    data = self._arena.data
                    view = data.cast("f") if dtype is DType.f32 else data.cast("q")
                    self._scalars.append((view, _index(at, view.itemsize), slot))
        return base + start

    def _locate(self, buffer: Buffer, offset: int) -> tuple[int, int]:
        """Which of a run's values a pointer derives from, and how many bytes it adds."""
        if buffer.space == "workspace":
            return _WORKSPACE, buffer.slot + offset
        return buffer.slot + (self._outputs_start if buffer.space == "output" else 0), offset


def _launches(kernel: Kernel, arch: str) -> list[tuple[Binary, Launch]]:
    """The kernel's launch, after those that upload its tables."""
    launch = kernel.launch
    uploads = [step for upload in launch.uploads for step in upload_launches(*upload, arch)]
    if launch.zeroed or uploads:
        # Only a kernel can let its successor start early, and the pointer-array GEMM never waits.
        launch = replace(launch, dependent=False)
    return [*uploads, (kernel.binary, launch)]


def _padded(block: Block) -> int:
    return round_up(len(block.data), _BLOCK_ALIGNMENT)


def _index(offset: int, size: int) -> int:
    assert offset % size == 0, f"a field of {size} bytes at offset {offset}"
    return offset // size
