"""What planning needs to know of a tensor, without its data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cutlass_fuse.dtypes import DType, as_dtype
from cutlass_fuse.errors import FusionError

MAX_ALIGNMENT = 16  # bytes; no load, store or tensor map asks for more


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Row-major strides, in elements."""
    return tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, init=False)
class TensorSpec:
    """Stands in for a tensor: `TensorSpec((4096, 768), "bf16")`.

    Strides count elements and default to row-major. `alignment` is the largest power of two, up to
    16, that divides the address of the first element.
    """

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]
    alignment: int

    def __init__(
        self,
        shape: Sequence[int],
        dtype: object,
        strides: Sequence[int] | None = None,
        alignment: int = MAX_ALIGNMENT,
    ) -> None:
        if any(extent < 0 for extent in shape):
            raise FusionError(f"shape {tuple(shape)} has a negative extent")
        if strides is None:
            strides = contiguous_strides(shape)
        if len(strides) != len(shape):
            raise FusionError(f"strides {tuple(strides)} do not match shape {tuple(shape)}")
        object.__setattr__(self, "shape", tuple(shape))
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "strides", tuple(strides))
        object.__setattr__(self, "alignment", math.gcd(alignment, MAX_ALIGNMENT))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, init=False)
class GraphSpec(TensorSpec):
    """A tensor of a torch graph. `requires_grad` is None while autograd does not record.

    Arguments that are one tensor have one `identity`.
    """

    device: str
    requires_grad: bool | None
    identity: int

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DType,
        device: str,
        requires_grad: bool | None,
        identity: int,
    ) -> None:
        super().__init__(shape, dtype)
        object.__setattr__(self, "device", device)
        object.__setattr__(self, "requires_grad", requires_grad)
        object.__setattr__(self, "identity", identity)
