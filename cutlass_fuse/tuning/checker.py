"""Whether a plan's results are right. They stay on the device, but for a sample of each."""

import numpy as np

from cutlass_fuse.ir.nodes import Val
from cutlass_fuse.runtime.executable import Executable
from cutlass_fuse.tuning import comparing, samples
from cutlass_fuse.tuning.data import Array, offsets_of, span
from cutlass_fuse.tuning.expectation import (
    ELEMENTS_TO_A_FLIP,
    Expectation,
    finite_sizes,
    relative_tolerance,
)
from cutlass_fuse.tuning.scratch import Scratch, span_bytes

_POISONS = (0xFF, 0x7E)  # NaN and something huge in every float type; no int is both
_TYPICAL_ELEMENTS = 2**16
# Candidates differ in the order of their sums. That rightly flips the odd comparison or argmin, and
# the rounding of a bf16 value on the way.
_MOST_FLIPS = 256
_LEAST_TOLERANCE = 2**-7


class _Output:
    """One output's share of the checks, and the device memory that they need."""

    def __init__(
        self, scratch: Scratch, number: int, value: Val, first_slot: int, seconds: float
    ) -> None:
        self._scratch, self._device, self._stream = scratch, scratch.device, scratch.stream
        self.number, self._spec = number, scratch.outputs[number]
        self._address = scratch.output_address(number)
        self._first_run = scratch.allocate(span_bytes(self._spec))
        self._standard = scratch.allocate(span_bytes(self._spec))
        self._counts = scratch.allocate(16)
        self._tolerance: tuple[float, float] | None = None  # once there is a standard
        self.size = value.numel
        self.expected: Expectation | None = None
        if choice := samples.choose(value, seconds):
            inputs = value.fusion.inputs
            self.expected = Expectation(
                choice.sample,
                lambda given, grid: scratch.input(first_slot + inputs.index(given), grid),
            )
            offsets = offsets_of(self._spec, choice.grid)
            self._offsets = scratch.allocate(offsets.nbytes)
            self._sample = scratch.allocate(self.expected.values.nbytes)
            self._device.write(self._offsets, offsets, self._stream)

    def _read(self, address: int, size: int) -> Array:
        dtype = self._spec.dtype
        return self._device.read(address, size * dtype.itemsize, self._stream).view(dtype.numpy)

    def keep_first_run(self) -> None:
        self._device.copy(self._first_run, self._address, span_bytes(self._spec), self._stream)

    def become_standard(self) -> None:
        if self._tolerance is not None:
            return
        self._device.copy(self._standard, self._address, span_bytes(self._spec), self._stream)
        if self.expected is None:
            usual = self._read(self._first_run, min(span(self._spec), _TYPICAL_ELEMENTS))
            spread = 0.0
        else:
            usual, spread = self.expected.values, self.expected.most_spread
        relative = max(relative_tolerance(self._spec.dtype), _LEAST_TOLERANCE)
        typical = float(finite_sizes(usual).mean(dtype=np.float64))
        self._tolerance = relative, relative * typical + 2 * spread

    def fault(self) -> str | None:
        device, stream, dtype, size = self._device, self._stream, self._spec.dtype, span(self._spec)
        standard = self._address if self._tolerance is None else self._standard
        results = self._address, self._first_run, standard
        changed, apart = comparing.compare(
            device, stream, dtype, results, self._counts, size, self._tolerance or (0, 0)
        )
        gaps = size - self.size  # of a strided output; they hold the poisons
        if changed > gaps:
            return f"{changed - gaps} elements are unwritten or do not repeat"
        if changed < gaps:
            return f"{gaps - changed} elements between its own were overwritten"
        if (expected := self.expected) is not None:
            addresses = self._address, self._offsets, self._sample
            comparing.gather(device, stream, dtype, *addresses, expected.values.size)
            actual = self._read(self._sample, expected.values.size).reshape(expected.values.shape)
            if fault := expected.disagreement(actual):
                return f"against NumPy, {fault}"
        if apart > min(self.size // ELEMENTS_TO_A_FLIP, _MOST_FLIPS):
            return f"{apart} of {self.size} elements differ from the first right candidate's"
        return None


class Checker:
    """Holds plans to NumPy on a sample of each output, and to each other on the whole."""

    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        values, first_slot = [], 0
        for fusion in scratch.problem.fusions:
            values += [(value, first_slot) for value in fusion.outputs]
            first_slot += len(fusion.inputs)
        self._outputs = [
            _Output(scratch, number, value, slot, seconds=1 / len(values))
            for number, (value, slot) in enumerate(values)
            if value.numel
        ]

    @property
    def sampled(self) -> int:
        """How many elements are held to NumPy."""
        return sum(each.expected.values.size for each in self._outputs if each.expected is not None)

    @property
    def unsampled(self) -> list[int]:
        """The outputs of which even one element would take NumPy too long."""
        return [each.number for each in self._outputs if each.expected is None]

    def fault(self, executable: Executable) -> str | None:
        """What is wrong with a plan's results. A NaN may be right, so it runs over two poisons:
        whatever then differs was not written, or does not repeat."""
        self.scratch.run_poisoned(executable, _POISONS[0])
        for output in self._outputs:
            output.keep_first_run()
        self.scratch.run_poisoned(executable, _POISONS[1])
        for output in self._outputs:
            if fault := output.fault():
                return f"output {output.number}: {fault}"
        for output in self._outputs:
            output.become_standard()
        return None
