"""PTX's types, and the operands that have a value in every lane."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:
    from cutlass_fuse.emulator.team import Team

Array = npt.NDArray[Any]
Triple = tuple[int, int, int]

WARP = 32
# All ones is a NaN in every float format, so it fills whatever has not been written.
POISON = 0xFF

UNSIGNED: dict[int, np.dtype[Any]] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
# How each PTX type is held. Floats that NumPy lacks, and packed ones, are held as their bits.
TYPES: dict[str, np.dtype[Any]] = {
    **{f"{kind}{8 * size}": dtype for size, dtype in UNSIGNED.items() for kind in "bu"},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in UNSIGNED},
    **dict.fromkeys(("e4m3", "e5m2"), UNSIGNED[1]),
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), UNSIGNED[2]),
    **dict.fromkeys(("f16x2", "bf16x2", "tf32"), UNSIGNED[4]),
    "f32": np.dtype(np.float32),
    "f32x2": UNSIGNED[8],
    "f64": np.dtype(np.float64),
    "pred": np.dtype(np.bool_),
}


class Value:
    """A register, constant or address of `size` bytes; `initial` gives it before any write."""

    __slots__ = ("initial", "size")

    def __init__(self, size: int, initial: Callable[[Team], Array]) -> None:
        self.size = size
        self.initial = initial


def register(type_name: str) -> Value:
    """A new register, which holds NaN until it is written."""
    return Value(TYPES[type_name].itemsize, _unwritten(type_name))


@functools.cache
def _unwritten(type_name: str) -> Callable[[Team], Array]:
    dtype = TYPES[type_name]
    if type_name == "pred":
        return lambda team: np.ones(team.width, dtype)
    return lambda team: poison(team.width * dtype.itemsize).view(dtype)


def per_team(size: int, number: Callable[[Team], int | Array]) -> Value:
    """A read-only value that depends on where the thread runs."""
    return Value(size, lambda team: np.full(team.width, number(team), UNSIGNED[size]))


@functools.lru_cache(maxsize=1 << 14)
def constant(text: str, type_name: str) -> Value:
    dtype = TYPES[type_name]
    data = literal_bytes(text, type_name)
    return Value(dtype.itemsize, lambda team: np.frombuffer(data * team.width, dtype))


def literal_bytes(text: str, type_name: str) -> bytes:
    """The bytes of a PTX literal, as an operand or initialiser of the given type."""
    dtype = TYPES[type_name]
    if text[:2] in ("0f", "0F", "0d", "0D"):
        data = bytes.fromhex(text[2:])[::-1]
        if len(data) == dtype.itemsize:
            return data
        return np.array(struct.unpack("<f" if len(data) == 4 else "<d", data), dtype).tobytes()
    if dtype.kind == "f":
        return np.array(float(text), dtype).tobytes()
    number = int(text.rstrip("U"), 0)
    if type_name == "pred":
        return bytes([number != 0])
    return (number % (1 << 8 * dtype.itemsize)).to_bytes(dtype.itemsize, "little")


def poison(nbytes: int) -> Array:
    return np.full(nbytes, POISON, np.uint8)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def extremes(values: Array) -> tuple[int, int]:
    """The least and the greatest value. On short arrays this is quicker than `min` and `max`."""
    return values.item(values.argmin()), values.item(values.argmax())
