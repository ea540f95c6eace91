"""How wide an address lets a visitor's full-tile loads and stores be, and whether TMA can do them.

Rows and columns are the tensor cores': with swapped operands, rows run along the product's N.
"""

import functools
import itertools
from dataclasses import dataclass

from cutlass_fuse.emitters.indices import Formula
from cutlass_fuse.ir.index import Index, Term, Variable
from cutlass_fuse.ir.nodes import Val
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

    @functools.cached_property
    def is_transposed(self) -> bool:
        """Whether rows are the adjacent ones, in elements that ldmatrix and stmatrix transpose."""
        scales = [scale for _, scale in self.digits(self.row)]
        return scales[:1] == [1] and self.values == 1 and self.column_bytes == 2

    def _box(self, columns: int) -> list[tuple[Variable, int]]:
        """A box's axes and their lengths, the contiguous one first."""
        axes = [(self.column, columns), (self.row, BLOCK_ROWS)]
        return axes[::-1] if self.is_transposed else axes

    def box_bytes(self, columns: int) -> int:
        return BLOCK_ROWS * columns * self.column_bytes

    def width(self, start: int) -> int:
        """How many columns one thread may move at once, if column 0 is the tile's `start`."""
        # Wider pairs than 4 bytes fill whole sectors as they are, with no trading among lanes.
        for width in (8, 4, 2) if self.column_bytes <= 2 else (2,):
            whole = self.column.extent % width == 0 or self.writes
            if whole and start % width == 0 and self._is_contiguous(self.column, width):
                return width
        return 1

    def fits_box(self, columns: int, row_multiple: int) -> bool:
        """Whether a tensor map, with a dimension for each digit, describes boxes this wide.

        A box starts at a multiple of `columns`, and at a row that is a multiple of `row_multiple`.
        """
        terms = self.address.terms
        (inner, length), outer = self._box(columns)
        inner_multiple = row_multiple if self.is_transposed else columns
        may_straddle = row_multiple % BLOCK_ROWS and any(d.wraps for d, _ in self.digits(self.row))
        return (
            length * self.column_bytes in _BOX_ROW_BYTES
            # A box whose first byte is not a multiple of 16 is an illegal instruction.
            and inner_multiple * self.column_bytes % _WIDEST_ACCESS == 0
            and not may_straddle
            and 2 * self.column_bytes <= _WIDEST_ACCESS
            and len(terms) <= _MOST_DIMENSIONS
            and all(isinstance(digit.source, Variable) for digit, _ in terms)
            and all(scale * self.buffer.dtype.itemsize < _STRIDE_LIMIT for _, scale in terms)
            and self._is_contiguous(inner, length)
            and self._tiles(inner, length)
            and self._tiles(*outer)
            # Nothing documents how a store is clipped within 16 bytes.
            and not (self.writes and inner.extent * self.column_bytes % _WIDEST_ACCESS)
        )

    def dimensions(self) -> list[Term]:
        """The digits in the tensor map's order: the two that a box spans, then the rest."""
        first = [self.digits(variable)[0] for variable, _ in self._box(0)]
        return first + [term for term in self.address.terms if term not in first]

    def tensor_map(self, columns: int) -> TensorMap:
        (inner, _), *outer = self.dimensions()
        (_, length), (_, lines) = self._box(columns)
        size = self.buffer.dtype.itemsize
        return TensorMap(
            base=Pointer(self.buffer, self.address.constant * size),
            dtype=self.buffer.dtype,
            extents=(inner.extent * self.values, *(digit.extent for digit, _ in outer)),
            strides=tuple(scale * size for _, scale in outer),
            box=(length * self.values, lines, *[1] * (len(outer) - 1)),
            swizzle=length * self.column_bytes,
        )

    def digits(self, variable: Variable) -> list[Term]:
        """The terms of one variable, from the lowest digit up."""
        return [term for term in self.address.terms if term[0].source is variable]

    def _is_contiguous(self, variable: Variable, run: int) -> bool:
        """Whether the variable's runs are adjacent, and aligned to their size or to 16 bytes."""
        size = self.buffer.dtype.itemsize
        alignment = min(run * self.column_bytes, _WIDEST_ACCESS)
        own = self.digits(variable)
        if not own or self.buffer.alignment % alignment or self.address.constant * size % alignment:
            return False
        lowest, scale = own[0]
        if lowest.divisor != 1 or scale != self.values or (lowest.wraps and lowest.extent % run):
            return False
        for term in self.address.terms:
            digit, scale = term
            if digit.source is variable:
                varies = digit.divisor % run != 0
            else:
                varies = isinstance(digit.source, Index) and variable in digit.source.sources()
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
def place_in_box(columns: int, column_bytes: int, is_transposed: bool) -> str:
    """C++ for the byte of a swizzled box at which a thread starts, from its `warp` and `lane`."""
    formula = Formula()
    warp, lane = formula.symbol("warp"), formula.symbol("lane")
    add, mul, div, mod = formula.add, formula.mul, formula.div, formula.mod
    # For ldmatrix and stmatrix, a lane points at a 16-byte piece of one of the box's rows.
    inside: Val | int = 0
    if is_transposed:
        row_bytes, first_row = BLOCK_ROWS * column_bytes, mul(div(lane, 16), 8)
        row, piece = mod(lane, 8), add(mul(warp, 2), mod(div(lane, 8), 2))
    else:
        row_bytes, first_row = columns * column_bytes, mul(warp, 16)
        row, piece = mod(lane, 16), div(lane, 16)
    if column_bytes != 2:  # A lane moves its own pair of columns.
        pairs = _WIDEST_ACCESS // (2 * column_bytes)  # in a piece
        row, piece = div(lane, 4), div(mod(lane, 4), pairs)
        inside = mul(mod(lane, min(4, pairs)), 2 * column_bytes)
    # TMA permutes the pieces of a row by the number of the 128-byte line that it is in.
    line = div(row, 128 // row_bytes)
    _, piece = formula.swizzle_2d(Swizzle.XOR, line, piece, row_bytes // 16)
    return formula.text(add(add(mul(add(first_row, row), row_bytes), mul(piece, 16)), inside))
