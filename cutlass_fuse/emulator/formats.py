"""Floating-point formats, and rounding to them in each of PTX's directions."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from cutlass_fuse.emulator.values import TYPES, Array

_TO_INTEGER = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}


@dataclass(frozen=True)
class Format:
    name: str
    number: type[Any]
    mantissa_bits: int
    least_exponent: int
    largest: float

    @functools.cached_property
    def _table(self) -> Array:
        bits = TYPES[self.name]
        every = np.arange(1 << 8 * bits.itemsize).astype(bits)
        return np.asarray(every.view(self.number), np.float32)

    def decode(self, held: Array) -> Array:
        """The values, as f32 or f64, of what registers or memory hold."""
        if self.name == "tf32":
            return (held.view(np.uint32) & 0xFFFFE000).view(np.float32)
        return held if held.dtype.kind == "f" else self._table.take(held)

    def encode(self, values: Array, rounding: str = "rn", finite: bool = False) -> Array:
        """Rounds once, to what a register holds. `finite` clamps at the largest finite value."""
        if finite:
            values = np.minimum(np.maximum(values, -self.largest), self.largest)
        native = self.name in ("f32", "f64")
        # Casts round to nearest, but those of ml_dtypes round an f64 twice.
        if rounding != "rn" or self.name == "tf32" or not (native or values.dtype == np.float32):
            values = self._round(values.astype(np.float64), rounding)
        held = values.astype(self.number).view(TYPES[self.name])
        if not native and np.count_nonzero(invalid := np.isnan(values)):
            held[invalid] = 0x7FFFE000 if self.name == "tf32" else (1 << 8 * held.itemsize - 1) - 1
        return held

    def flush(self, values: Array) -> Array:
        """Subnormal numbers become zeros of the same sign."""
        tiny = np.abs(values) < 2.0**self.least_exponent
        return np.where(tiny, values * 0, values) if np.count_nonzero(tiny) else values

    def spacing(self, values: Array) -> Array:
        """One unit in the last place."""
        exponent = np.maximum(np.frexp(values)[1] - 1, self.least_exponent)
        spacing: Array = np.ldexp(1.0, exponent - self.mantissa_bits)
        return spacing

    def _round(self, values: Array, rounding: str) -> Array:
        spacing = self.spacing(values)
        rounded = round_to_integer(values / spacing, rounding) * spacing
        high = self.largest if rounding in ("rz", "rm") else np.inf
        low = -self.largest if rounding in ("rz", "rp") else -np.inf
        rounded = np.where(rounded > self.largest, high, rounded)
        rounded = np.where(rounded < -self.largest, low, rounded)
        return np.where(np.isinf(values), values, rounded)


FORMATS = {
    format.name: format
    for format in (
        Format("f64", np.float64, 52, -1022, float(np.finfo(np.float64).max)),
        Format("f32", np.float32, 23, -126, (2 - 2.0**-23) * 2.0**127),
        Format("tf32", np.float32, 10, -126, (2 - 2.0**-10) * 2.0**127),
        Format("bf16", ml_dtypes.bfloat16, 7, -126, (2 - 2.0**-7) * 2.0**127),
        Format("f16", np.float16, 10, -14, 65504.0),
        Format("e4m3", ml_dtypes.float8_e4m3fn, 3, -6, 448.0),
        Format("e5m2", ml_dtypes.float8_e5m2, 2, -14, 57344.0),
    )
}


def format_of(type_name: str) -> Format:
    """The format of a type or, if it is packed, of its two halves."""
    return FORMATS[type_name.removesuffix("x2")]


def is_float(type_name: str) -> bool:
    return type_name.removesuffix("x2") in FORMATS


def round_to_integer(values: Array, rounding: str) -> Array:
    if rounding == "rna":
        return np.asarray(np.copysign(np.floor(np.abs(values) + 0.5), values))
    return np.asarray(_TO_INTEGER[rounding](values))


def sum_to_odd(a: Array, b: Array) -> Array:
    """a + b in f64, rounded to odd, so that rounding it again to a narrower format is exact."""
    total: Array = a + b
    part = total - a
    error = (a - (total - part)) + (b - part)
    if not np.count_nonzero(error):
        return total
    moves = (np.abs(error) > 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(moves, np.nextafter(total, error * np.inf), total)


def saturate(values: Array) -> Array:
    """Clamps to [0, 1]. NaN gives 0."""
    return np.where(values > 0, np.minimum(values, 1), 0)
