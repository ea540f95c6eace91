"""A kernel's parameter struct: its C++ text, which holds no size, and its bytes, which do."""

import struct
from collections.abc import Hashable
from typing import NamedTuple

from cutlass_fuse.dtypes import DType
from cutlass_fuse.emitters.code import held_type, stem, stored_type
from cutlass_fuse.gemm.tiling import ceil_div
from cutlass_fuse.ir.nodes import Number
from cutlass_fuse.launch import Block, Buffer, Pointer, Scalar, TensorMap

Patch = Pointer | TensorMap | Scalar

_TENSOR_MAP_BYTES = 128
_TENSOR_MAP_ALIGNMENT = 64


class _Field(NamedTuple):
    type: str
    name: str
    alignment: int
    data: bytes
    patch: Patch | None


class Operands:
    """Collects fields. Each method returns the C++ that reads its field from the parameter `p`.

    Fields are shared only when their `key`s are equal, never because their values are: two sizes
    that happen to agree must not change the text. A key of None is equal to nothing.
    """

    def __init__(self) -> None:
        self._fields: list[_Field] = []
        self._by_key: dict[Hashable, str] = {}
        self._uses: dict[str, int] = {}

    def pointer(
        self, buffer: Buffer, offset: int = 0, *, writes: bool = False, key: Hashable = None
    ) -> str:
        """The address of element `offset`."""
        type_ = f"{stored_type(buffer.dtype)}{'' if writes else ' const'}*"
        target = Pointer(buffer, offset * buffer.dtype.itemsize)
        return self._add(key, type_, f"{stem(buffer.name)}_data", 8, bytes(8), target)

    def tensor_map(self, tensor_map: TensorMap) -> str:
        name = f"{stem(tensor_map.base.buffer.name)}_map"
        data = bytes(_TENSOR_MAP_BYTES)
        return self._add(None, "cutfuse::TensorMap", name, _TENSOR_MAP_ALIGNMENT, data, tensor_map)

    def number(
        self, name: str, value: Number, dtype: DType = DType.i32, key: Hashable = None
    ) -> str:
        """An extent, a stride or the like. `name` must be an identifier, and not a keyword."""
        data = dtype.compute.numpy.type(value).tobytes()
        return self._add(key, held_type(dtype), name, len(data), data, None)

    def divisor(self, name: str, value: int, key: Hashable = None) -> str:
        """A `Divisor`, with `.quotient(n)` and `.remainder(n)`, for 2 <= value < 2**31."""
        bits = (value - 1).bit_length()
        multiplier = ceil_div(1 << 31 + bits, value)
        data = struct.pack("<iII", value, multiplier, bits - 1)
        return self._add(key, "cutfuse::Divisor", name, 4, data, None)

    def argument(self, slot: int, dtype: DType, label: str | None = None) -> str:
        """The Python number given for the fusion's input `slot`, as f32 or i64."""
        packed = DType.f32 if dtype.kind == "float" else DType.i64
        patch, size = Scalar(slot, packed), packed.itemsize
        name = f"{stem(label, 'number')}_argument"
        return self._add(patch, held_type(packed), name, size, bytes(size), patch)

    def _add(
        self, key: Hashable, type_: str, name: str, alignment: int, data: bytes, patch: Patch | None
    ) -> str:
        if key is not None and key in self._by_key:
            return self._by_key[key]
        uses = self._uses[name] = self._uses.get(name, 0) + 1
        name += f"_{uses}" if uses > 1 else ""
        self._fields.append(_Field(type_, name, alignment, data, patch))
        self._by_key[key] = f"p.{name}"
        return f"p.{name}"

    def finish(self, name: str = "Operands") -> tuple[str, Block]:
        """The struct's definition, which needs elements.cuh, and all `sizeof` of its bytes."""
        # By falling alignment there is no padding between fields, whichever compiler lays them out.
        fields = sorted(self._fields, key=lambda field: -field.alignment)
        fields = fields or [_Field("int", "unused", 4, bytes(4), None)]
        data = bytearray()
        patches = []
        for field in fields:
            if field.patch is not None:
                patches.append((len(data), field.patch))
            data += field.data
        last = len(data) - len(fields[-1].data)
        data += bytes(-len(data) % fields[0].alignment)
        lines = [
            f"struct {name} {{",
            *(f"  {field.type} {field.name};" for field in fields),
            "};",
            f"static_assert(sizeof({name}) == {len(data)}"
            f" && CUTFUSE_OFFSET({name}, {fields[-1].name}) == {last});",
        ]
        return "\n".join(lines) + "\n", Block(bytes(data), tuple(patches))
