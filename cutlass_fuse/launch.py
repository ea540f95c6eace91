"""A kernel launch with everything settled but the addresses. The runtime fills those in."""

from dataclasses import dataclass
from typing import Literal

from cutlass_fuse.dtypes import DType


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory that kernels read or write.

    `slot` is the position in the fusion's inputs or outputs, or a byte offset into the plan's one
    workspace, which the planner settles last. `alignment` is that of the first element, in bytes.
    """

    name: str
    dtype: DType
    space: Literal["input", "output", "workspace"]
    slot: int
    alignment: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class Pointer:
    """Eight bytes: the address of `buffer`, plus `offset` bytes."""

    buffer: Buffer
    offset: int = 0


@dataclass(frozen=True, slots=True)
class TensorMap:
    """128 bytes from `cuTensorMapEncodeTiled`. Dimension 0 is the contiguous one."""

    base: Pointer
    dtype: DType
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # bytes, from dimension 1 on
    box: tuple[int, ...]
    swizzle: int  # bytes: 0, 32, 64 or 128
    round_to_tf32: bool = False


@dataclass(frozen=True, slots=True)
class Scalar:
    """The Python number given for the fusion's input `slot`, packed as f32 or i64."""

    slot: int
    dtype: DType


@dataclass(frozen=True, slots=True)
class Block:
    """Bytes for the device, and the fields to write into them on each call, by byte offset."""

    data: bytes
    patches: tuple[tuple[int, Pointer | TensorMap | Scalar], ...] = ()


@dataclass(frozen=True, slots=True)
class Launch:
    """One `cuLaunchKernelEx`, with one block for each kernel parameter."""

    grid: tuple[int, int, int]
    threads: int
    cluster: tuple[int, int, int]
    shared_bytes: int
    parameters: tuple[Block, ...]
    # The kernel waits (griddepcontrol.wait) before it touches global memory, so it may start early.
    dependent: bool = False
    # Workspace buffers to fill on the stream before the launch: with zeros, or with a table.
    zeroed: tuple[Buffer, ...] = ()
    uploads: tuple[tuple[Buffer, Block], ...] = ()
