"""TMA descriptors. The driver's 128 bytes are opaque, so the layout here is the emulator's own."""

from __future__ import annotations

import dataclasses
import functools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cutlass_fuse.emulator.errors import EmulatorError, InvalidArgumentError, UnsupportedError
from cutlass_fuse.emulator.values import Array

SIZE = 128
MAX_RANK = 5
_MAGIC = b"TMAP"
MAGIC_OFFSET = 8
_LAYOUT = struct.Struct("<Q4s4B5Q4Q5H30x")

# By `CUtensorMapDataType`: u8, u16, u32, s32, u64, s64, f16, f32, f64, bf16, f32 (flushing),
# tf32, tf32 (flushing).
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)
_FIRST_FLOAT = 6
_TF32 = (11, 12)
# By `CUtensorMapSwizzle`.
_SWIZZLE_BYTES = (0, 32, 64, 128)


@dataclass(frozen=True)
class TensorMap:
    """Dimension 0 is the contiguous one. `strides` are in bytes, from dimension 1 on."""

    data_type: int
    address: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    fills_with_nan: bool

    @property
    def element_bytes(self) -> int:
        return _ELEMENT_BYTES[self.data_type]

    @property
    def swizzle_bytes(self) -> int:
        return _SWIZZLE_BYTES[self.swizzle]

    @property
    def box_bytes(self) -> int:
        return math.prod(self.box) * self.element_bytes

    @property
    def rounds_to_tf32(self) -> bool:
        return self.data_type in _TF32

    def to_bytes(self) -> bytes:
        self._check()
        rank = len(self.extents)
        padding = (0,) * (MAX_RANK - rank)
        return _LAYOUT.pack(
            self.address, _MAGIC, self.data_type, rank, self.swizzle, self.fills_with_nan,
            *self.extents, *padding, *self.strides, *padding, *self.box, *padding,
        )  # fmt: skip

    def _check(self) -> None:
        """The rules in the documentation of `cuTensorMapEncodeTiled`."""
        rank = len(self.extents)
        _require(0 <= self.data_type < len(_ELEMENT_BYTES), f"data type {self.data_type}")
        _require(0 <= self.swizzle < len(_SWIZZLE_BYTES), f"swizzle mode {self.swizzle}")
        _require(1 <= rank <= MAX_RANK, f"rank {rank}: it must be 1 to {MAX_RANK}")
        _require(
            (len(self.strides), len(self.box)) == (rank - 1, rank),
            f"rank {rank} with {len(self.strides)} strides and a box of rank {len(self.box)}",
        )
        _require(self.address % 16 == 0, f"address {self.address:#x}: it must be a multiple of 16")
        _require(
            all(1 <= extent <= 1 << 32 for extent in self.extents),
            f"extents {self.extents}: each must be 1 to 2^32",
        )
        _require(
            all(0 <= stride < 1 << 40 and stride % 16 == 0 for stride in self.strides),
            f"strides {self.strides}: each must be a multiple of 16 below 2^40",
        )
        _require(all(1 <= n <= 256 for n in self.box), f"box {self.box}: each must be 1 to 256")
        row = self.box[0] * self.element_bytes
        _require(row % 16 == 0, f"a box row of {row} bytes: it must be a multiple of 16")
        _require(
            row <= (self.swizzle_bytes or row),
            f"a box row of {row} bytes under a swizzle of {self.swizzle_bytes}",
        )
        _require(self.data_type >= _FIRST_FLOAT or not self.fills_with_nan, "NaN fill for integers")


def encode(
    data_type: int,
    address: int,
    extents: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    element_strides: Sequence[int] | None = None,
    interleave: int = 0,
    swizzle: int = 0,
    l2_promotion: int = 0,
    oob_fill: int = 0,
) -> bytes:
    """`cuTensorMapEncodeTiled`. Enumerations are given as the driver's numbers."""
    _require(0 <= l2_promotion <= 3, f"L2 promotion {l2_promotion}")
    _require(oob_fill in (0, 1), f"fill mode {oob_fill}")
    steps = tuple(element_strides or ())
    _require(all(1 <= step <= 8 for step in steps), f"element strides {steps}: each must be 1 to 8")
    if interleave or any(step != 1 for step in steps):
        raise UnsupportedError("interleaved tensor maps and element strides are not emulated")
    return TensorMap(
        data_type, address, tuple(extents), tuple(strides), tuple(box), swizzle, bool(oob_fill)
    ).to_bytes()


@functools.lru_cache(maxsize=256)
def decode(data: bytes) -> TensorMap:
    address, magic, data_type, rank, swizzle, fill, *numbers = _LAYOUT.unpack(data)
    if magic != _MAGIC:
        raise EmulatorError("these 128 bytes are not an encoded tensor map")
    extents, strides, box = numbers[:rank], numbers[5 : 4 + rank], numbers[9 : 9 + rank]
    return TensorMap(
        data_type, address, tuple(extents), tuple(strides), tuple(box), swizzle, bool(fill)
    )


def find_magic(data: Array) -> list[tuple[int, int]]:
    """Each element of `data` that holds a tensor map's magic number, and the byte at which."""
    raw = data.tobytes()
    if data.itemsize < len(_MAGIC) or _MAGIC not in raw:
        return []
    words = np.flatnonzero(np.frombuffer(raw, f"S{len(_MAGIC)}") == _MAGIC)
    return [divmod(word * len(_MAGIC), data.itemsize) for word in words.tolist()]


def replace_address(data: bytes, address: int) -> bytes:
    """`cuTensorMapReplaceAddress`."""
    return dataclasses.replace(decode(bytes(data)), address=address).to_bytes()


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidArgumentError(f"a tensor map cannot have {problem}")
