"""Whether `out=` tensors overlap themselves, each other or the inputs. The answers are exact."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutlass_fuse.errors import FusionError
from cutlass_fuse.specs import TensorSpec

_ORIGIN = 1 << 60  # any address will do for arrays that are never read


def span(spec: TensorSpec) -> int:
    """Bytes from the first element to the end of the last."""
    if 0 in spec.shape:
        return 0
    last = sum(
        (extent - 1) * stride for extent, stride in zip(spec.shape, spec.strides, strict=True)
    )
    return (last + 1) * spec.dtype.itemsize


def outline(spec: TensorSpec, offset: int = 0) -> NDArray[Any]:
    """An array with that layout and no memory behind it, for `np.shares_memory`."""
    size = spec.dtype.itemsize
    interface = {
        "version": 3,
        "shape": spec.shape,
        "typestr": f"<u{size}",
        "strides": tuple(stride * size for stride in spec.strides),
        "data": (_ORIGIN + offset, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def check_distinct_elements(array: NDArray[Any]) -> None:
    # Two indices differ first on some axis; shifting both puts one of them at 0 up to there.
    rest = array
    while rest.ndim and rest.size:
        if np.shares_memory(rest[:1], rest[1:]):
            raise FusionError(
                "`out` overlaps itself: several of its elements are the same memory",
                hint="an expanded or broadcast tensor cannot be written; pass a copy of it",
            )
        rest = rest[0, ...]


def shared_outputs() -> FusionError:
    return FusionError("two of the tensors in `out` overlap")


class Overlaps:
    """Decides, from each call's addresses, whether a plan may write straight into `out`."""

    def __init__(
        self,
        inputs: Sequence[TensorSpec | None],
        outputs: Sequence[TensorSpec],
        may_alias: Callable[[int, int], bool],
    ) -> None:
        self._specs = {slot: spec for slot, spec in enumerate([*inputs, *outputs]) if spec}
        self._spans = {slot: span(spec) for slot, spec in self._specs.items() if spec.nbytes}
        self._first_output = len(inputs)
        self._outputs = [slot for slot in self._spans if slot >= len(inputs)]
        self._longest = max((self._spans[slot] for slot in self._outputs), default=0)
        self._may_alias = may_alias
        # Verdicts by slots and distance; `out=residual` asks the same question on every call.
        self._is_harmless = lru_cache(maxsize=4096)(self._judge)

    def allow_writing(self, addresses: Sequence[Any]) -> bool:
        """`addresses` has the inputs' and then the outputs'. Refuses outputs that overlap."""
        outputs = sorted(self._outputs, key=addresses.__getitem__)
        starts = [addresses[slot] for slot in outputs]
        allowed = True
        for slot, length in self._spans.items():
            start = addresses[slot]
            first = bisect_right(starts, start - self._longest)
            for output in outputs[first : bisect_left(starts, start + length)]:
                if output > slot and not self._is_harmless(slot, output, addresses[output] - start):
                    allowed = False
        return allowed

    def _judge(self, slot: int, output: int, distance: int) -> bool:
        spec, written = self._specs[slot], self._specs[output]
        if not np.shares_memory(outline(spec), outline(written, distance)):
            return True
        if slot >= self._first_output:
            raise shared_outputs()
        is_identical = distance == 0 and spec == written
        return is_identical and self._may_alias(slot, output - self._first_output)
