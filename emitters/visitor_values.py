"""Classes a section's values by what they vary along: nothing, rows, columns, or the whole tile.

Rows and columns are the tensor cores': with swapped operands, rows run along the product's N.
"""

from dataclasses import dataclass

from cutlass_fuse.emitters.expressions import (
    Variables,
    dependencies,
    index_variables,
    instructions,
    looked_up,
)
from cutlass_fuse.emitters.visitor_access import BLOCK_ROWS, Access
from cutlass_fuse.gemm.template import GemmTemplate
from cutlass_fuse.ir import program
from cutlass_fuse.ir.index import Index
from cutlass_fuse.ir.nodes import CastOp, Pointwise, Val

LEAST_COLUMNS = 8  # that the four lanes of a row hold together
_FOLD_INSTRUCTIONS = 3  # for each element, in a typical reducer
_REDUCER_FIELDS = {"argmax": 2, "argmin": 2, "logsumexp": 2, "sumexp": 2, "deviation": 3}


@dataclass(eq=False)
class Cells:
    """A `Partial`, with its cell in the tensor cores' terms."""

    partial: program.Partial
    rows: int
    columns: int
    scratch_offset: int = 0

    def scratch_bytes(self, step: int) -> int:
        """What the four warps of a group leave for each other in a step of so many columns."""
        field = max(4, self.partial.value.dtype.compute.itemsize)
        reducer = _REDUCER_FIELDS.get(self.partial.kind, 1) * field
        return 0 if self.rows == 1 else 4 * reducer * (step if self.columns == 1 else 1)


class SectionPlan:
    """A section's values by class, and what `plan_visitor` then decides for them.

    `scalars`, `rows` and `columns` hold the values that do not vary over the whole tile, but feed
    one that does. Threads compute those that are left there; the others come through shared memory.
    """

    def __init__(
        self, epilogue: program.Epilogue, section: program.Section, template: GemmTemplate
    ) -> None:
        self.section = section
        self._template = template
        order = -1 if template.swap else 1
        self.row, self.column = (epilogue.row, section.column)[::order]
        self.row_start, self.column_start = (0, section.start)[::order]
        self.cells = [Cells(each, *(each.rows, each.columns)[::order]) for each in section.partials]
        self.results = [value for store in section.stores for value in store.values]
        self.results += [partial.value for partial in section.partials]
        self.results += [value for store in section.stores for value in looked_up(store.address)]

        self.columns_need_row = False
        both = frozenset((self.row, self.column))
        self.variables = dependencies(self.results, both, self._variables_of)
        per_element = [value for value, along in self.variables.items() if along >= both]
        used = [*(operand for value in per_element for operand in value.operands), *self.results]
        classes = {value: self.variables[value] & both for value in used}
        self.scalars = [value for value, along in classes.items() if not along]
        self.rows = [value for value, along in classes.items() if along == {self.row}]
        self.columns = [value for value, along in classes.items() if along == {self.column}]

        self.accumulators: dict[Val, int] = {}  # with their halves
        self.runs: dict[Val, int] = {}  # folds and what follows from them alone, with their lengths
        self.loads: dict[Val, Access] = {}
        for value in per_element:
            self._sort(value)
        self.stores: list[tuple[program.Store, Access]] = []
        self.scatters: list[program.Store] = []
        for store in section.stores:
            if self._is_regular(store.address):
                count = len(store.values)
                access = Access(store.buffer, store.address, self.row, self.column, count, True)
                self.stores.append((store, access))
            else:
                self.scatters.append(store)
        self.cost = self._instructions()
        self._check_reductions()

        # Byte offsets: in the producer's slot of vectors, and in the area that a group fills.
        self.fetched_rows: dict[Val, int] = {}
        self.fetched_columns: dict[Val, int] = {}
        self.filled_columns: dict[Val, int] = {}
        self.chunk = LEAST_COLUMNS
        self.unrolls = True

    @property
    def accesses(self) -> list[Access]:
        return [*self.loads.values(), *(access for _, access in self.stores)]

    @property
    def masks_columns(self) -> bool:
        """Whether N ends inside a cell along the tile's columns."""
        return not self._template.swap and any(self.column.extent % c.columns for c in self.cells)

    @property
    def boxed_loads(self) -> list[Access]:
        return [access for access in self.loads.values() if access.box_offset is not None]

    @property
    def boxed_stores(self) -> list[Access]:
        return [access for _, access in self.stores if access.box_offset is not None]

    def _variables_of(self, index: Index) -> Variables:
        """A vector for each sequence, as in `gate[:, None] * acc`, is one vector within a tile."""
        variables, template = index_variables(index), self._template
        if variables >= {self.row, self.column} and not (template.grouped or self.row_start):
            fine = [
                (digit, scale)
                for digit, scale in index.terms
                if digit.source is not self.row or digit.divisor % template.tile_rows
            ]
            if self.row not in index_variables(Index(tuple(fine))):
                self.columns_need_row = True
                return variables - {self.row}
        return variables

    def _sort(self, value: Val) -> None:
        """Notes a value that varies over the tile, if it is more than a statement."""
        match value.definition:
            case program.Accumulator(half):
                self.accumulators[value] = half
            case program.Load(buffer, address) if self._is_regular(address):
                self.loads[value] = Access(buffer, address, self.row, self.column)
            case program.TileFold(columns=columns):
                self.runs[value] = columns
            case Pointwise() | CastOp() if self.runs:
                lengths = {self.runs.get(each) for each in value.operands if self._varies(each)}
                if len(lengths) == 1 and (length := lengths.pop()):
                    self.runs[value] = length

    def _varies(self, value: Val) -> bool:
        """Whether it changes along a row."""
        return self.column in self.variables[value]

    def _is_regular(self, address: Index) -> bool:
        """Whether it can be accessed a fragment at a time, rather than as elements are computed."""
        return not any(map(self._varies, looked_up(address)))

    def _instructions(self) -> float:
        """For each element."""
        given = {*self.scalars, *self.rows, *self.columns, *self.runs}
        folds = [value for value in self.runs if isinstance(value.definition, program.TileFold)]
        visits = [self.results, *(fold.operands for fold in folds)]
        moves = len(self.loads) + len(self.results)
        folding = _FOLD_INSTRUCTIONS * (len(folds) + len(self.cells))
        return sum(instructions(each, given) for each in visits) + moves + folding

    def _check_reductions(self) -> None:
        """A cell or a run that straddled tiles would be reduced wrongly, so refuses those."""
        template, start = self._template, self.section.start
        for cells in self.cells:
            partial, sizes = cells.partial, (cells.rows, cells.columns)
            fits = cells.rows == 1 or (cells.rows == BLOCK_ROWS and not template.grouped)
            fits &= cells.columns == 1 or cells.columns % LEAST_COLUMNS == 0
            fits &= template.tile_columns % cells.columns == 0 and start % partial.columns == 0
            if not fits or (partial.kind.startswith("arg") and sizes.count(1) != 1):
                raise ValueError(f"{partial.kind} over cells of {sizes} does not fit this tile")
        for columns in self.runs.values():
            if template.swap or start % columns or template.tile_columns % columns:
                raise ValueError(f"a run of {columns} columns does not fit this tile")
