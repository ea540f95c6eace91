"""Which values are in memory, which have yet to be written there, and where."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cutlass_fuse.dtypes import DType
from cutlass_fuse.gemm.tiling import round_up
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.index import Index, address_of
from cutlass_fuse.ir.nodes import CastOp, Shape, Val, ViewOp, is_exact
from cutlass_fuse.launch import Buffer
from cutlass_fuse.planner.notes import name_of
from cutlass_fuse.planner.views import Place
from cutlass_fuse.specs import MAX_ALIGNMENT, TensorSpec, contiguous_strides


@dataclass(frozen=True, slots=True)
class Home:
    """A strided tensor that fills a buffer from its start."""

    buffer: Buffer
    strides: tuple[int, ...]

    def address(self, place: Place) -> Index:
        return address_of(place, self.strides)


def workspace(name: str, dtype: DType, count: int) -> Buffer:
    return Buffer(name, dtype, "workspace", 0, MAX_ALIGNMENT, count * dtype.itemsize)


def _name(value: Val) -> str:
    """The user's name for the value, or else that of the op that computes it."""
    while not value.label and isinstance(value.definition, ViewOp | CastOp):
        value = value.operands[0]
    return value.label or (name_of(value.definition) if value.definition else "input")


def temporary_dtype(value: Val) -> DType:
    """A value that passes between kernels is not rounded on the way."""
    return value.dtype if is_exact(value) else value.dtype.compute


def temporary(value: Val, transposed: bool = False) -> Home:
    """Workspace for `value`, its lines padded so that each starts on a 16-byte boundary.

    Lines run along the last axis, or if `transposed` along the one before it.
    """
    dtype = temporary_dtype(value)
    order = list(range(value.ndim))
    if transposed:
        order[-2:] = order[-1], order[-2]
    padded = [value.shape[axis] for axis in order]
    if padded:
        padded[-1] = round_up(padded[-1], MAX_ALIGNMENT // dtype.itemsize)
    strides = contiguous_strides(padded)
    buffer = workspace(_name(value), dtype, math.prod(padded))
    return Home(buffer, tuple(strides[axis] for axis in order))


class Memory:
    """The state of a plan in the making, as far as values go.

    `builder` adds to the fusion being planned. `replaced` maps a value to another way of computing
    it, such as a reduction to the reduction of its partial results.
    """

    def __init__(
        self,
        builder: IrBuilder,
        inputs: Sequence[TensorSpec | None],
        outputs: Sequence[TensorSpec],
        first_slots: tuple[int, int],
    ) -> None:
        self.builder = builder
        self.stored: dict[Val, Home] = {}
        self.pending: dict[Val, list[Home]] = {}
        self.numbers: dict[Val, int] = {}
        self.replaced: dict[Val, Val] = {}
        fusion = builder.fusion
        given = zip(fusion.inputs, inputs, strict=True)
        for slot, (value, spec) in enumerate(given, first_slots[0]):
            if spec is None:
                self.numbers[value] = slot
            else:
                buffer = Buffer(
                    _name(value), spec.dtype, "input", slot, spec.alignment, spec.nbytes
                )
                self.stored[value] = Home(buffer, spec.strides)
        wanted = zip(fusion.outputs, outputs, strict=True)
        for slot, (value, spec) in enumerate(wanted, first_slots[1]):
            if value.numel:
                name = value.label or f"output{slot - first_slots[1] if len(outputs) > 1 else ''}"
                buffer = Buffer(name, spec.dtype, "output", slot, spec.alignment, spec.nbytes)
                self.demand(value, Home(buffer, spec.strides))

    def __contains__(self, value: object) -> bool:
        """Whether `value` is to be had without computing it from its operands."""
        return value in self.stored or value in self.replaced

    def demand(self, value: Val, home: Home) -> None:
        self.pending.setdefault(value, []).append(home)

    def keep(self, value: Val) -> None:
        """Sees to it that `value` will be in memory somewhere."""
        if value not in self.stored and value not in self.pending:
            self.demand(value, temporary(value))

    def homes(self, value: Val) -> list[Home]:
        """Where `value` is, or will be."""
        stored = [self.stored[value]] if value in self.stored else []
        return stored + self.pending.get(value, [])

    def mark_written(self, value: Val) -> None:
        self.stored.setdefault(value, self.pending.pop(value)[0])

    def new_tensor(self, name: str, dtype: DType, shape: Shape) -> Val:
        """A value that a kernel writes by some means of its own."""
        value = self.builder.input(dtype, shape, name)
        self.stored[value] = temporary(value)
        return value
