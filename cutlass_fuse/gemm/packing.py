"""Fills a C++ struct from Python, at the offsets that the compiler stated."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

from cutlass_fuse.gemm.tiling import ceil_div
from cutlass_fuse.launch import Block, Pointer, Scalar, TensorMap

Patch = Pointer | TensorMap | Scalar
# A field is an `int` (32 bits), its bytes, or something that the runtime writes.
Value = int | bytes | Patch


def long(value: int) -> bytes:
    return struct.pack("<q", value)


def fast_divmod(divisor: int) -> bytes:
    """`cutlass::FastDivmod`: a quotient as the high word of a product, shifted."""
    if divisor == 1:
        return struct.pack("<iII", 1, 0, 0)
    power = 31 + (divisor - 1).bit_length()
    return struct.pack("<iII", divisor, ceil_div(1 << power, divisor), power - 32)


def fast_divmod_u64(divisor: int) -> bytes:
    """`cutlass::FastDivmodU64`. Where the multiplier errs low, the dividend is raised by one."""
    shift = divisor.bit_length() - 1
    if divisor == 1 << shift:
        return struct.pack("<QQII", divisor, 0, shift, 0)
    low, high = (1 << 64 + shift) // divisor, ((1 << 64) + 1 << shift) // divisor
    return struct.pack("<QQII", divisor, high, shift, low == high)


def fast_divmod_power_of_two(divisor: int) -> bytes:
    """`cutlass::FastDivmodU64Pow2`."""
    return struct.pack("<QI", divisor, divisor.bit_length() - 1)


@dataclass(slots=True)
class Packer:
    """One block being filled. `layout["Tiles_band"]` is the offset of `band` in `Tiles`."""

    layout: Mapping[str, int]
    data: bytearray
    patches: list[tuple[int, Patch]] = field(default_factory=list)

    def put(self, offset: int, value: Value) -> None:
        if isinstance(value, int):
            struct.pack_into("<i", self.data, offset, value)
        elif isinstance(value, bytes):
            self.data[offset : offset + len(value)] = value
        else:
            self.patches.append((offset, value))

    def fields(self, name: str, start: int, /, **values: Value) -> None:
        """Set fields of the struct `name` that lies at `start`."""
        for member, value in values.items():
            self.put(start + self.layout[f"{name}_{member}"], value)

    def embed(self, start: int, block: Block) -> None:
        self.put(start, block.data)
        self.patches += [(start + offset, patch) for offset, patch in block.patches]

    def block(self) -> Block:
        return Block(bytes(self.data), tuple(self.patches))
