"""Element types."""

import builtins
import enum
from typing import Any, Literal

import ml_dtypes
import numpy as np

from cutlass_fuse.errors import FusionError

Kind = Literal["bool", "int", "float"]


class DType(enum.Enum):
    """An element type. `long_name` is what torch, NumPy and JAX call it."""

    bool = ("bool", "bool", np.bool_)
    u8 = ("uint8", "int", np.uint8)
    i8 = ("int8", "int", np.int8)
    i16 = ("int16", "int", np.int16)
    i32 = ("int32", "int", np.int32)
    i64 = ("int64", "int", np.int64)
    e4m3 = ("float8_e4m3fn", "float", ml_dtypes.float8_e4m3fn)
    e5m2 = ("float8_e5m2", "float", ml_dtypes.float8_e5m2)
    f16 = ("float16", "float", np.float16)
    bf16 = ("bfloat16", "float", ml_dtypes.bfloat16)
    f32 = ("float32", "float", np.float32)
    f64 = ("float64", "float", np.float64)

    def __init__(self, long_name: str, kind: Kind, scalar_type: Any) -> None:
        self.long_name = long_name
        self.kind = kind
        self.numpy: np.dtype[Any] = np.dtype(scalar_type)
        self.itemsize: int = self.numpy.itemsize

    def __eq__(self, other: object) -> builtins.bool:
        """torch's and NumPy's dtypes are equal too, since a traced `x.dtype` is one of those."""
        return self is other or str(other).removeprefix("torch.") == self.long_name

    __hash__ = object.__hash__  # Enum's own runs in Python, and dtypes are in every cache key.

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__

    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy looks for this, and so takes a DType wherever it takes its own."""
        return self.numpy

    @property
    def compute(self) -> "DType":
        """The type in which a value is held between roundings: narrow floats stay f32."""
        return DType.f32 if self.kind == "float" and self is not DType.f64 else self


_BY_NAME = {name: dtype for dtype in DType for name in (dtype.name, dtype.long_name)}


def as_dtype(dtype: object) -> DType:
    """The DType for a name (`"bf16"`, `"bfloat16"`), or for a torch or NumPy dtype."""
    if isinstance(dtype, DType):
        return dtype
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype)
    found = _BY_NAME.get(name.lower().removeprefix("torch."))
    if found is None:
        known = ", ".join(member.name for member in DType)
        raise FusionError(f"unsupported dtype {name}", hint=f"use one of {known}")
    return found
