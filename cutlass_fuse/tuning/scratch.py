"""Device memory of the tuner's own, so that it never writes to the user's tensors."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from cutlass_fuse.ir.sampling import Grid
from cutlass_fuse.planner import Plan
from cutlass_fuse.runtime.device import ALLOCATION_ALIGNMENT, Device, DeviceFault
from cutlass_fuse.runtime.executable import Executable
from cutlass_fuse.runtime.problem import Problem
from cutlass_fuse.specs import MAX_ALIGNMENT, TensorSpec
from cutlass_fuse.tuning.data import elements_of, has_loop, random_patterns, span

_L2_MULTIPLE = 3  # L2 does not evict in strict order of use, so once its size is not enough
_MOST_SETS = 256


def span_bytes(spec: TensorSpec) -> int:
    return span(spec) * spec.dtype.itemsize


class Scratch:
    """Copies of a problem's tensors, in as many `sets` as it takes to push each out of L2.

    Floats are random, since the power that a GPU draws, and so its clock, depends on the data.
    Where `addresses` gives the user's tensors, integers are copied, as they may be indices; so is
    everything if a loop depends on it. The memory lives until `stack` closes.
    """

    def __init__(
        self,
        stack: ExitStack,
        problem: Problem,
        outputs: Sequence[TensorSpec],
        device: Device,
        stream: int = 0,
        addresses: Sequence[int | None] = (),
        rotate: bool = False,
    ) -> None:
        self.problem, self.outputs, self.device, self.stream = problem, outputs, device, stream
        self._stack = stack
        self._workspace, self._workspace_bytes = 0, 0
        self._offsets, self._set_bytes = [], 0
        for spec in (*problem.inputs, *outputs):
            # As misaligned as the real tensor, which the plan was made for.
            shift = 0 if spec is None else spec.alignment % MAX_ALIGNMENT
            self._offsets.append(self._set_bytes + shift)
            blocks = 1 + (shift + (0 if spec is None else span_bytes(spec))) // ALLOCATION_ALIGNMENT
            self._set_bytes += blocks * ALLOCATION_ALIGNMENT
        wanted = math.ceil(_L2_MULTIPLE * device.target.l2_bytes / self._set_bytes)
        self.sets = max(1, min(wanted, _MOST_SETS)) if rotate else 1
        self._base = self.allocate(self.sets * self._set_bytes)

        copies_all = has_loop(problem)
        self._patterns = random_patterns(problem)
        for slot, pattern in self._patterns.items():
            spec, source = problem.inputs[slot], addresses[slot] if addresses else None
            assert spec is not None
            destination = self._base + self._offsets[slot]
            if not pattern.size:
                continue
            if source is not None and (copies_all or spec.dtype.kind != "float"):
                device.copy(destination, source, span_bytes(spec), stream)
                copied = device.read(destination, span_bytes(spec), stream)
                self._patterns[slot] = copied.view(pattern.dtype)
            else:
                device.write(destination, pattern, stream)
                self._repeat(destination, pattern.nbytes, span_bytes(spec))
        self._repeat(self._base, self._set_bytes, self.sets * self._set_bytes)
        device.synchronize(stream)

    def allocate(self, nbytes: int) -> int:
        address = self.device.allocate(nbytes)
        self._stack.callback(self._free, address)
        return address

    def _free(self, address: int) -> None:
        with suppress(DeviceFault):  # Its cause has been raised, and freeing would wait for ever.
            self.device.synchronize(self.stream)
            self.device.free(address)

    def _repeat(self, address: int, filled: int, nbytes: int) -> None:
        while filled < nbytes:
            self.device.copy(address + filled, address, min(filled, nbytes - filled), self.stream)
            filled *= 2

    def values(self, turn: int = 0) -> list[Any]:
        """What `Executable.run` takes, from the set whose turn it is."""
        base = self._base + turn % self.sets * self._set_bytes
        numbers = self.problem.numbers
        places = [numbers.get(slot, base + offset) for slot, offset in enumerate(self._offsets)]
        return [*places, self._workspace]

    def load(self, plan: Plan) -> Executable:
        """Readies a plan. Those loaded earlier keep running, in the same workspace."""
        if plan.workspace_bytes > self._workspace_bytes:
            self._workspace = self.allocate(plan.workspace_bytes)
            self._workspace_bytes = plan.workspace_bytes
        return Executable(plan, self.device)

    def input(self, slot: int, grid: Grid) -> Any:
        """The input's elements on `grid`, or its number. This reads nothing from the device."""
        spec = self.problem.inputs[slot]
        if spec is None:
            return self.problem.numbers[slot]
        return elements_of(self._patterns[slot], spec, grid)

    def output_address(self, number: int) -> int:
        return self._base + self._offsets[len(self.problem.inputs) + number]

    def run_poisoned(self, executable: Executable, poison: int) -> None:
        """Runs on the first set, after filling its outputs and the workspace with that byte."""
        regions = [
            (self.output_address(n), span_bytes(spec)) for n, spec in enumerate(self.outputs)
        ]
        for address, nbytes in (*regions, (self._workspace, self._workspace_bytes)):
            if nbytes:
                self.device.fill(address, poison, nbytes, self.stream)
        executable.run(self.values(), self.stream)
        self.device.synchronize(self.stream)  # If it hangs, loading the next kernel would too.
