"""A matrix product as the planner hands it over, before a tile config is chosen."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from cutlass_fuse.launch import Pointer


class GemmUniversalMode(enum.Enum):
    """How a launch divides its work, after `cutlass::gemm::GemmUniversalMode`."""

    Gemm = 0
    GemmSplitKParallel = 1
    Batched = 2
    Array = 3
    Invalid = 4


class GemmCoord(NamedTuple):
    """The size of a product: (m, k) times (k, n)."""

    m: int
    n: int
    k: int

    @property
    def mk(self) -> tuple[int, int]:
        return self.m, self.k

    @property
    def kn(self) -> tuple[int, int]:
        return self.k, self.n

    @property
    def mn(self) -> tuple[int, int]:
        return self.m, self.n


class Nesting(NamedTuple):
    """Batch entries that are not evenly spaced, as the heads of a [B, S, H, D] tensor are not.

    With `e = batch // repeat`, an entry starts at `e % run * batch_stride + e // run * run_stride`.
    """

    repeat: int
    run: int
    run_stride: int


@dataclass(frozen=True, slots=True)
class Matrix:
    """An operand in memory. Strides count elements; its dtype is its buffer's.

    Element (batch, i, k), with i along M or N, is at
    `batch * batch_stride + i * stride + k * k_stride`. A batch stride of 0 broadcasts.

    The halves of a pair may come in runs, as the halves of attention heads do: when `run` is not 0,
    `i * stride` becomes `i % run * stride + i // run * run_stride`.
    """

    base: Pointer
    stride: int
    k_stride: int
    batch_stride: int = 0
    run: int = 0
    run_stride: int = 0
    nesting: Nesting | None = None


@dataclass(frozen=True, slots=True)
class Product:
    """What one GEMM launch multiplies.

    With two matrices in `b` the product is *paired*: each fills half of every tile, so that one
    thread holds column j of both. `size.n` then counts the columns of both together.

    With `offsets` (i32 on the device, `batch` of them) it is *grouped*: the rows of `a` from one
    offset to the next meet one batch entry of `b`, and rows past the last offset give zeros.
    """

    size: GemmCoord
    batch: int
    a: Matrix
    b: tuple[Matrix, ...]
    offsets: Pointer | None = None
    fast_accumulation: bool = False  # fp8 and f32 are summed in the tensor cores alone
    in_array: bool = False  # one item of an `Array` launch

    @property
    def is_nested(self) -> bool:
        return any(matrix.nesting for matrix in (self.a, *self.b))


@dataclass(frozen=True, slots=True)
class EpilogueCost:
    """What the choice of a tile needs to know of the epilogue, for each element of the product."""

    instructions: float = 0.0
    tile_loads: int = 0  # how many full-tile inputs
    bytes_loaded: float = 0.0
    bytes_stored: float = 0.0
    transposed: bool = False  # the stores are contiguous along M, which swapping operands suits
