"""Operands as the command line spells them: `x=bf16:4096x768`, `w=NxK`, `scale=0.5`."""

import ast
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from cutlass_fuse.dtypes import DType, as_dtype
from cutlass_fuse.errors import FusionError
from cutlass_fuse.specs import TensorSpec

MAX_EXTENT = 2**31 - 1
MAX_TENSOR_BYTES = 2**40  # several times the memory of any GPU
MAX_RANK = 8

Argument = TensorSpec | bool | int | float | None
_EXTENT = re.compile(r"[0-9]{1,18}|[bmnk]")


@dataclass(frozen=True)
class Operand:
    """A tensor whose dtype may be left to `--dtype`, and whose extents may be b, m, n or k."""

    dtype: DType | None
    extents: tuple[int | str, ...]

    def spec(self, name: str, sizes: Mapping[str, int], dtype: DType) -> TensorSpec:
        missing = [e for e in self.extents if isinstance(e, str) and e not in (*sizes, "b")]
        if missing:
            raise FusionError(f"{name} needs the size {missing[0]}", f"give --{missing[0]}")
        # Without a batch there is no batch axis.
        extents = [e for e in self.extents if e != "b" or sizes.get("b", 1) > 1]
        shape = [sizes[extent] if isinstance(extent, str) else extent for extent in extents]
        for extent in shape:
            check_extent(f"each extent of {name}", extent)
        return check_bytes(name, TensorSpec(shape, self.dtype or dtype))


Operands = Mapping[str, Operand | bool | int | float | None]


def check_extent(what: str, extent: int) -> int:
    if not 1 <= extent <= MAX_EXTENT:
        raise FusionError(f"{what} must be from 1 to {MAX_EXTENT}, not {extent}")
    return extent


def check_bytes(name: str, spec: TensorSpec) -> TensorSpec:
    if spec.nbytes > MAX_TENSOR_BYTES:
        raise FusionError(
            f"{name} ({describe(spec)}) takes {spec.nbytes / 2**40:.3g} TiB; the limit is 1 TiB"
        )
    return spec


def describe(argument: Argument) -> str:
    """The inverse of parsing."""
    if isinstance(argument, TensorSpec):
        return f"{argument.dtype}:{'x'.join(map(str, argument.shape))}"
    return repr(argument)


def parse_operands(words: Iterable[str]) -> Operands:
    operands: dict[str, Operand | bool | int | float | None] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not (equals and name.isidentifier()):
            raise FusionError(f"{word!r:.60} is not an operand", "write it like x=bf16:4096x768")
        if name in operands:
            raise FusionError(f"the operand {name} is given twice")
        operands[name] = _parse_value(name, text)
    return operands


def _parse_value(name: str, text: str) -> Operand | bool | int | float | None:
    if re.fullmatch(r"True|False|None|-?(0|[1-9][0-9]{0,17})", text):
        constant: bool | int | None = ast.literal_eval(text)
        return constant
    if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text[:100]):
        if math.isfinite(number := float(text) if len(text) <= 100 else math.inf):
            return number
        raise FusionError(f"{name}={text:.40} is out of range")
    dtype, colon, shape = text.lower().rpartition(":")
    extents = re.split("[x×]", shape) if shape or not colon else []
    if len(extents) > MAX_RANK or not all(map(_EXTENT.fullmatch, extents)):
        raise FusionError(
            f"cannot read {name}={text:.60}",
            f"write a tensor of up to {MAX_RANK} axes like bf16:4096x768 or MxK, or a number",
        )
    return Operand(
        as_dtype(dtype) if colon else None, tuple(int(e) if e.isdigit() else e for e in extents)
    )
