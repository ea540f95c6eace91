"""How wide an address lets a visitor's full-tile loads and stores be, and whether TMA can do them.

Rows and columns are the tensor cores': with swapped operands, rows run along the product's N.
"""

import functools
import itertools
from dataclasses import dataclass

from cutlass_fuse.emitters.indices import Formula
from cutlass_fuse.ir.index import Index, Term, Variable
from cutlass_fuse.ir.simplify import Swizzle
from cutlass_fuse.launch import Buffer, Pointer, TensorMap

BLOCK_ROWS = 64  # of a tile, in the registers of one group of 128 threads; also a box's height
_WIDEST_ACCESS = 16  # bytes; also what TMA wants addresses and strides to be multiples of
_BOX_ROW_BYTES = (32, 64, 128)  # the widths that TMA can swizzle
_MOST_DIMENSIONS = 5
_STRIDE_LIMIT = 2**40


@dataclass(eq=False)
class Access:
    """A load or a store of each element of a tile, or of two adjacent `values` for each."""

    buffer: Buffer
    address: Index
    row: Variable
    column: Variable
    values: int = 1
    writes: bool = False
    # Where its box lies within a step's boxes, if TMA moves it.
    box_offset: int | None = None

    @property
    def column_bytes(self) -> int:
        return self.values * self.buffer.dtype.itemsize

    def box_bytes(self, columns: int) -> int:
        return BLOCK_ROWS * columns * self.column_bytes

    def width(self, start: int) -> int:
        """How many columns one thread may move at once, if column 0 is the tile's `start`."""
        # Wider pairs than 4 bytes fill whole sectors as they are, with no trading among lanes.
        for width in (8, 4, 2) if self.column_bytes <= 2 else (2,):
            whole = self.column.extent % width == 0 or self.writes
            if whole and start % width == 0 and self._is_contiguous(width):
                return width
        return 1

    def fits_box(self, columns: int) -> bool:
        """Whether a tensor map, with a dimension for each digit, describes boxes this wide."""
        terms = self.address.terms
        return (
            columns * self.column_bytes in _BOX_ROW_BYTES
            and 2 * self.column_bytes <= _WIDEST_ACCESS
            and len(terms) <= _MOST_DIMENSIONS
            and all(isinstance(digit.source, Variable) for digit, _ in terms)
            and all(scale * self.buffer.dtype.itemsize < _STRIDE_LIMIT for _, scale in terms)
            and self._is_contiguous(columns)
            and self._tiles(self.row, BLOCK_ROWS)
            and self._tiles(self.column, columns)
            # Nothing documents how a store is clipped within 16 bytes.
            and not (self.writes and self.column.extent * self.column_bytes % _WIDEST_ACCESS)
        )

    def dimensions(self) -> list[Term]:
        """The digits in the tensor map's order: the box's columns, its rows, then the rest."""
        first = [self.digits(self.column)[0], self.digits(self.row)[0]]
        return first + [term for term in self.address.terms if term not in first]

    def tensor_map(self, columns: int) -> TensorMap:
        (inner, _), *outer = self.dimensions()
        size = self.buffer.dtype.itemsize
        return TensorMap(
            base=Pointer(self.buffer, self.address.constant * size),
            dtype=self.buffer.dtype,
            extents=(inner.extent * self.values, *(digit.extent for digit, _ in outer)),
            strides=tuple(scale * size for _, scale in outer),
            box=(columns * self.values, BLOCK_ROWS, *[1] * (len(outer) - 1)),
            swizzle=columns * self.column_bytes,
        )

    def digits(self, variable: Variable) -> list[Term]:
        """The terms of one variable, from the lowest digit up."""
        return [term for term in self.address.terms if term[0].source is variable]

    def _is_contiguous(self, run: int) -> bool:
        """Whether every `run` columns are adjacent, and aligned to their size or to 16 bytes."""
        size = self.buffer.dtype.itemsize
        alignment = min(run * self.column_bytes, _WIDEST_ACCESS)
        own = self.digits(self.column)
        if not own or self.buffer.alignment % alignment or self.address.constant * size % alignment:
            return False
        lowest, scale = own[0]
        if lowest.divisor != 1 or scale != self.values or (lowest.wraps and lowest.extent % run):
            return False
        for term in self.address.terms:
            digit, scale = term
            if digit.source is self.column:
                varies = digit.divisor % run != 0
            else:
                varies = isinstance(digit.source, Index) and self.column in digit.source.sources()
            if term is not own[0] and (varies or scale * size % alignment):
                return False
        return True

    def _tiles(self, variable: Variable, run: int) -> bool:
        """Whether a run moves the lowest digit alone, and the digits' bounds are the variable's."""
        digits = [digit for digit, _ in self.digits(variable)]
        if not digits or digits[0].divisor != 1 or (digits[0].wraps and digits[0].extent % run):
            return False
        nested = all(
            low.wraps and high.divisor % (low.divisor * low.extent) == 0
            for low, high in itertools.pairwise(digits)
        )
        return nested and (digits[-1].wraps or variable.extent % digits[-1].divisor == 0)


@functools.cache
def place_in_box(columns: int, column_bytes: int) -> str:
    """C++ for the byte of a swizzled box at which a thread starts, from its `warp` and `lane`."""
    formula = Formula()
    warp, lane = formula.symbol("warp"), formula.symbol("lane")
    if column_bytes == 2:  # For ldmatrix and stmatrix, a lane points at 16 bytes of one row.
        row, byte = formula.mod(lane, 16), formula.mul(formula.div(lane, 16), 16)
    else:
        row, byte = formula.div(lane, 4), formula.mul(formula.mod(lane, 4), 2 * column_bytes)
    # TMA permutes the 16-byte pieces of a row by the number of the 128-byte line that it is in.
    row_bytes = columns * column_bytes
    line, piece = formula.div(row, 128 // row_bytes), formula.div(byte, 16)
    _, piece = formula.swizzle_2d(Swizzle.XOR, line, piece, row_bytes // 16)
    start = formula.mul(formula.add(formula.mul(warp, 16), row), row_bytes)
    inside = 0 if column_bytes in (2, 8) else formula.mod(byte, 16)
    return formula.text(formula.add(formula.add(start, formula.mul(piece, 16)), inside))
