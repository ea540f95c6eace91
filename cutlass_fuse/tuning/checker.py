"""Whether a plan's results are right. They stay on the device, but for a sample of each."""

import numpy as np
from numpy.typing import NDArray

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir.nodes import MatmulOp, Val, exprs_for
from cutlass_fuse.runtime.executable import Executable
from cutlass_fuse.tuning import comparing, samples
from cutlass_fuse.tuning.data import Array, offsets_of, span
from cutlass_fuse.tuning.scratch import Scratch, span_bytes

_POISONS = (0xFF, 0x7E)  # NaN and something huge in every float type; no int is both
# Two steps of each type. Finer types get one step of bf16, which may have been an intermediate.
_TOLERANCES = {DType.e5m2: 2**-1, DType.e4m3: 2**-2, DType.bf16: 2**-6}
_FAST_ACCUMULATION = 8  # times that; its sums drift by 2% at K = 65536
_TYPICAL_ELEMENTS = 2**16
# Rounding rightly flips the odd comparison or argmin: one in 2000, with fp8 or TF32 against NumPy.
_ELEMENTS_TO_A_FLIP = 200
_MOST_FLIPS = 256  # between candidates, which differ only in the order of their sums
_SHORTEST_LINE = 8


def _tolerance(values: Array, dtype: DType, scale: float) -> tuple[float, float]:
    """The relative and the absolute difference that rounding explains, among such values."""
    if dtype.kind != "float":
        return 0, 0
    relative = max(_TOLERANCES.get(dtype, 0), scale * 2**-7)
    sizes = np.nan_to_num(np.abs(values.astype(np.float32)), posinf=0)
    return relative, relative * float(sizes.mean(dtype=np.float64))


def _is_scattered(wrong: NDArray[np.bool_]) -> bool:
    """As flips are. Four neighbours are a wrong tile, and half a line is a wrong row or column."""
    wrong = wrong.squeeze()
    if wrong.ndim < 2:
        return not (np.convolve(wrong.reshape(-1), np.ones(4, np.int8)) == 4).any()
    rows = wrong.reshape(-1, wrong.shape[-1])
    pairs = rows[1:] & rows[:-1]
    lines = (rows.mean(axis) for axis in (0, 1) if rows.shape[axis] >= _SHORTEST_LINE)
    return not (pairs[:, 1:] & pairs[:, :-1]).any() and all(line.max() < 0.5 for line in lines)


def disagreement(actual: Array, expected: Array, dtype: DType, scale: float = 1) -> str | None:
    """How a sample differs from NumPy's by more than rounding, if it does."""
    bits = f"u{dtype.itemsize}"
    wrong = np.asarray(actual.view(bits) != expected.view(bits))
    if dtype.kind == "float" and wrong.any():
        got, wanted = (array[wrong].astype(np.float64) for array in (actual, expected))
        with np.errstate(all="ignore"):
            close = np.isclose(got, wanted, *_tolerance(expected, dtype, scale), equal_nan=True)
        wrong[wrong.copy()] = ~close
    count = int(np.count_nonzero(wrong))
    if count > wrong.size // _ELEMENTS_TO_A_FLIP or (count and not _is_scattered(wrong)):
        return f"{count} of {wrong.size} elements are wrong"
    return None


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
        products = [expr for expr in exprs_for([value]) if isinstance(expr, MatmulOp)]
        self._scale = _FAST_ACCUMULATION if any(p.fast_accumulation for p in products) else 1
        self.expected: Array | None = None
        if choice := samples.choose(value, seconds):
            self.expected = choice.sample.evaluate(
                lambda given, grid: scratch.input(
                    first_slot + value.fusion.inputs.index(given), grid
                )
            )
            offsets = offsets_of(self._spec, choice.grid)
            self._offsets = scratch.allocate(offsets.nbytes)
            self._sample = scratch.allocate(self.expected.nbytes)
            self._device.write(self._offsets, offsets, self._stream)

    def _read(self, address: int, size: int) -> Array:
        dtype = self._spec.dtype
        return self._device.read(address, size * dtype.itemsize, self._stream).view(dtype.numpy)

    def keep_first_run(self) -> None:
        self._device.copy(self._first_run, self._address, span_bytes(self._spec), self._stream)

    def become_standard(self) -> None:
        if self._tolerance is None:
            self._device.copy(self._standard, self._address, span_bytes(self._spec), self._stream)
            usual = self.expected
            if usual is None:
                usual = self._read(self._first_run, min(span(self._spec), _TYPICAL_ELEMENTS))
            self._tolerance = _tolerance(usual, self._spec.dtype, self._scale)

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
            comparing.gather(device, stream, dtype, *addresses, expected.size)
            actual = self._read(self._sample, expected.size).reshape(expected.shape)
            if fault := disagreement(actual, expected, dtype, self._scale):
                return f"against NumPy, {fault}"
        if apart > min(self.size // _ELEMENTS_TO_A_FLIP, _MOST_FLIPS):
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
        return sum(each.expected.size for each in self._outputs if each.expected is not None)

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
