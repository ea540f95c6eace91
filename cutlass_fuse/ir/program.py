"""What one kernel computes, for one element. The planner writes these and the emitters read them.

All values here are scalars, defined by the leaves below and by `Constant`, `Pointwise`, `CastOp`
and `LoopOp`. Addresses count elements from the start of a buffer, and may need 64 bits. Where a
loop variable is past its extent nothing may be read, written, reduced or looped over.
"""

from dataclasses import dataclass, field

from cutlass_fuse.ir.index import Index, Variable
from cutlass_fuse.ir.nodes import Expr, Reduction, Val
from cutlass_fuse.launch import Buffer


@dataclass(unsafe_hash=True)
class Accumulator(Expr):
    """The product at (batch, row, column). A paired product has two halves there, 0 and 1."""

    half: int


@dataclass(unsafe_hash=True)
class Load(Expr):
    """An element of a buffer. The inputs are the values that the address looks up, if any."""

    buffer: Buffer
    address: Index


@dataclass(unsafe_hash=True)
class Position(Expr):
    """An index as a number. The inputs are the values that it looks up, if any."""

    index: Index


@dataclass(unsafe_hash=True)
class Argument(Expr):
    """The Python number given for the fusion's input `slot`."""

    slot: int


@dataclass(unsafe_hash=True)
class Fold(Expr):
    """In a pass: its input, reduced over `variable` within one row.

    The input may use folds over any variable. argmax and argmin give the value of `variable`.
    """

    kind: Reduction
    variable: Variable


@dataclass(unsafe_hash=True)
class TileFold(Expr):
    """In an epilogue: its input, reduced over the run of `columns` columns that the element is in.

    Runs start at multiples of their length, a multiple of 8 that divides the tile, and end early
    where the section does. The operands are not swapped, and the section starts where a run does.
    The input may use other folds, but no full-tile load. The kind is not a position.
    """

    kind: Reduction
    columns: int


@dataclass(frozen=True)
class Store:
    """Rounds values to the buffer's dtype, and writes `values[i]` at `address + i`.

    There is one value, or two for interleaved pairs. No two elements share an address.
    """

    buffer: Buffer
    address: Index
    values: tuple[Val, ...]


@dataclass(frozen=True)
class Partial:
    """Reduces `value` within cells of `rows` by `columns` elements, and writes each cell's result.

    Cells start at multiples of their size, and those wholly out of bounds are not written.
    `address` is the same for all elements of a cell. Along the axis that the MMA's rows run on, a
    cell has 1 or 64 elements; along the other, 1 or a multiple of 8 that divides the tile.

    Each field goes to a buffer of its own, at the same address:

    - sum, amax, amin, logsumexp: the result;
    - argmax, argmin (`rows` or `columns` is 1): the best value, and the i32 value of the loop
      variable where it first occurs;
    - sumexp: the maximum, kept finite, and the sum of `exp(value - maximum)`;
    - deviation: the count (f32), the mean, and the deviation about that mean.
    """

    kind: Reduction
    value: Val
    rows: int
    columns: int
    address: Index
    fields: tuple[Buffer, ...]


@dataclass
class Section:
    """The epilogue of the product's columns from `start` on, which `column` counts from 0.

    In a paired product both count pairs. Sections need not start where tiles do.
    """

    start: int
    column: Variable
    stores: list[Store] = field(default_factory=list)
    partials: list[Partial] = field(default_factory=list)


@dataclass
class Epilogue:
    """What follows a product. Rows run along the user's M, even when the operands are swapped.

    An input may be the very memory of an output, if each element is read at the index it is
    written at. Scalars of all sections belong to one fusion.

    With `adjacent_pairs`, the GEMM is neither paired nor swapped, and the epilogue reads as that of
    a paired one all the same: the halves at column j are the product's columns 2j and 2j + 1.
    """

    batch: Variable
    row: Variable
    sections: list[Section]
    adjacent_pairs: bool = False


@dataclass
class Pass:
    """A loop without a product: for each row, `row_stores`, and `stores` for each column.

    Values may use folds, each of which is a loop of its own over the row. Without folds, all
    elements are independent. Inputs may alias outputs as in an `Epilogue`, but not those of folds.
    """

    row: Variable
    column: Variable
    stores: list[Store] = field(default_factory=list)
    row_stores: list[Store] = field(default_factory=list)


@dataclass
class Sweep:
    """A kernel without a product.

    Its `passes` are independent of each other. The small passes of `tail` read what those wrote:
    the last block to finish runs them, in order. It finds out that it is last by counting in
    `counter` (one i32), which must be zero at launch.
    """

    passes: list[Pass]
    tail: list[Pass] = field(default_factory=list)
    counter: Buffer | None = None
