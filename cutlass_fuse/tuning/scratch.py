"""Device memory of the tuner's own, so that it never writes to the user's tensors."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np

from cutlass_fuse.ir.evaluator import evaluate
from cutlass_fuse.planner import Plan
from cutlass_fuse.runtime.device import ALLOCATION_ALIGNMENT, Device
from cutlass_fuse.runtime.executable import Executable
from cutlass_fuse.runtime.problem import Problem
from cutlass_fuse.specs import MAX_ALIGNMENT, TensorSpec
from cutlass_fuse.tuning.data import (
    Array,
    as_array,
    disagreement,
    has_loop,
    random_patterns,
    span,
)

_L2_MULTIPLE = 3  # L2 does not evict in strict order of use, so once its size is not enough
_MOST_SETS = 256
_POISONS = (0xFF, 0x7E)  # NaN and something huge in every float type; no int is both


def _nbytes(spec: TensorSpec) -> int:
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
        self._expected: list[Array] | None = None
        self._offsets, self._set_bytes = [], 0
        for spec in (*problem.inputs, *outputs):
            # As misaligned as the real tensor, which the plan was made for.
            shift = 0 if spec is None else spec.alignment % MAX_ALIGNMENT
            self._offsets.append(self._set_bytes + shift)
            blocks = 1 + (shift + (0 if spec is None else _nbytes(spec))) // ALLOCATION_ALIGNMENT
            self._set_bytes += blocks * ALLOCATION_ALIGNMENT
        wanted = math.ceil(_L2_MULTIPLE * device.target.l2_bytes / self._set_bytes)
        self.sets = max(1, min(wanted, _MOST_SETS)) if rotate else 1
        self._base = self.allocate(self.sets * self._set_bytes)

        copies_all = has_loop(problem)
        for slot, pattern in random_patterns(problem).items():
            spec, source = problem.inputs[slot], addresses[slot] if addresses else None
            assert spec is not None
            destination = self._base + self._offsets[slot]
            if not pattern.size:
                continue
            if source is not None and (copies_all or spec.dtype.kind != "float"):
                device.copy(destination, source, _nbytes(spec), stream)
            else:
                device.write(destination, pattern, stream)
                self._repeat(destination, pattern.nbytes, _nbytes(spec))
        self._repeat(self._base, self._set_bytes, self.sets * self._set_bytes)
        device.synchronize(stream)

    def allocate(self, nbytes: int) -> int:
        address = self.device.allocate(nbytes)
        self._stack.callback(self.device.free, address)
        self._stack.callback(self.device.synchronize, self.stream)
        return address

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

    def _read(self, slot: int, spec: TensorSpec) -> Array:
        nbytes, address = _nbytes(spec), self._base + self._offsets[slot]
        data = self.device.read(address, nbytes, self.stream) if nbytes else np.empty(0, np.uint8)
        return as_array(data, spec)

    def expect_evaluator(self) -> None:
        """Holds plans to the NumPy evaluator. Otherwise the first that passes sets the standard."""
        inputs = (
            self.problem.numbers[slot] if spec is None else self._read(slot, spec)
            for slot, spec in enumerate(self.problem.inputs)
        )
        self._expected = [
            result
            for fusion in self.problem.fusions
            for result in evaluate(fusion, list(islice(inputs, len(fusion.inputs))))
        ]

    def run_poisoned(self, executable: Executable, poison: int = _POISONS[0]) -> list[Array]:
        """The results, after filling the outputs and the workspace with that byte."""
        slots = list(enumerate(self.outputs, start=len(self.problem.inputs)))
        regions = [(self._base + self._offsets[slot], _nbytes(spec)) for slot, spec in slots]
        for address, nbytes in (*regions, (self._workspace, self._workspace_bytes)):
            if nbytes:
                self.device.fill(address, poison, nbytes, self.stream)
        executable.run(self.values(), self.stream)
        return [self._read(slot, spec) for slot, spec in slots]

    def fault(self, executable: Executable) -> str | None:
        """What is wrong with a plan's results. A NaN may be right, so it runs over two poisons:
        whatever then differs was not written, or does not repeat."""
        first, second = (self.run_poisoned(executable, poison) for poison in _POISONS)
        for number, (one, other) in enumerate(zip(first, second, strict=True)):
            bits = f"u{one.itemsize}"
            if count := np.count_nonzero(one.view(bits) != other.view(bits)):
                return f"{count} elements of output {number} are unwritten or do not repeat"
        if self._expected is None:
            self._expected = first
            return None
        return disagreement(first, self._expected, self.outputs)
