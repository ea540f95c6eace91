"""Plans the kernels without a product: whatever has to be written and no epilogue writes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.legality import MAX_EXTENT
from cutlass_fuse.ir import nodes, program
from cutlass_fuse.ir.index import Index, Role, Variable, unflatten
from cutlass_fuse.ir.nodes import Val, exprs_for
from cutlass_fuse.ir.simplify import SimplifyingIrBuilder
from cutlass_fuse.launch import Buffer
from cutlass_fuse.planner.lowering import Lowering, Visit
from cutlass_fuse.planner.memory import Home, Memory, workspace
from cutlass_fuse.planner.reductions import SMALL_WORK, chunk_length, in_chunks
from cutlass_fuse.planner.views import Place

_FEW_ROWS = 64  # Fewer rows than this, if they are long, leave most SMs idle.
_MOST_CHAINED_REDUCTIONS = 4
_SHORT_ROW = 8  # elements; a shorter row does not fill one vector access


@dataclass(frozen=True)
class _Write:
    """A value on its way to memory, with its axes dealt to a pass's rows and columns."""

    value: Val
    home: Home
    row_axes: list[int]
    column_axes: list[int]

    @property
    def size(self) -> tuple[int, int]:
        rows = _count(self.value, self.row_axes)
        return rows, self.value.numel // rows

    def place(self, row: Variable, column: Variable) -> Place:
        place: dict[int, Index] = {}
        for variable, axes in ((row, self.row_axes), (column, self.column_axes)):
            extents = [self.value.shape[axis] for axis in axes]
            place.update(zip(axes, unflatten(Index.of(variable), extents), strict=True))
        return tuple(place[axis] for axis in range(self.value.ndim))


def _count(value: Val, axes: Iterable[int]) -> int:
    return math.prod(value.shape[axis] for axis in axes)


class _Survey(Lowering):
    """Finds the reductions that a value needs, cutting up those too long for one pass."""

    def __init__(self, memory: Memory, first_stages: set[Val]) -> None:
        super().__init__(memory, SimplifyingIrBuilder())
        self.first_stages = first_stages

    def reduction(self, expr: nodes.ReductionOp, place: Place) -> Visit:
        chunk = None if expr.output in self.first_stages else chunk_length(expr)
        if chunk is None:
            return (yield from self.uncut(expr, place))
        self.memory.builder.location = expr.location
        stage, result = in_chunks(self.memory.builder, expr, chunk)
        self.first_stages.update(v for v in stage if isinstance(v.definition, nodes.ReductionOp))
        self.memory.replaced[expr.output] = result
        return (yield result, place)

    def uncut(self, expr: nodes.ReductionOp, place: Place) -> Visit:
        return super().reduction(expr, place)


class _PassLowering(_Survey):
    """Folds a reduction in place when each row needs one element of it, and no two the same."""

    def __init__(self, memory: Memory, first_stages: set[Val], writes: list[_Write]) -> None:
        super().__init__(memory, first_stages)
        rows, columns = max(write.size for write in writes)
        self.written = {write.value for write in writes}
        self.columns = {columns: _variable(Role.COLUMN, columns)}
        self.result = program.Pass(_variable(Role.ROW, rows), self.columns[columns])
        self._may_fold = _suits_folds(rows, columns)
        for write in writes:
            store = self.store(
                write.value, write.place(self.result.row, self.result.column), write.home
            )
            (self.result.stores if write.column_axes else self.result.row_stores).append(store)

    def uncut(self, expr: nodes.ReductionOp, place: Place) -> Visit:
        value, (source,), row = expr.output, expr.inputs, self.result.row
        if (
            not self._may_fold
            or value.numel < row.extent
            or any(found is not row for index in place for found in index.sources())
            or (value in self.first_stages and value not in self.written)
        ):
            return self.lacking(value, place)
        length = source.numel // value.numel
        variable = self.columns.setdefault(length, _variable(Role.COLUMN, length))
        reduced = unflatten(Index.of(variable), [source.shape[axis] for axis in expr.axes])
        whole = list(place)
        for axis, index in zip(expr.axes, reduced, strict=True):
            whole.insert(axis, index)
        scalar = yield source, tuple(whole)
        return self.builder.define(program.Fold(expr.kind, variable, inputs=(scalar,)), value.dtype)


def _suits_folds(rows: int, columns: int) -> bool:
    return rows >= _FEW_ROWS or columns <= SMALL_WORK // 4


def _variable(role: Role, extent: int) -> Variable:
    if extent > MAX_EXTENT:
        raise FusionError(
            f"a kernel cannot loop over {extent} elements along one axis; the most is {MAX_EXTENT}",
            hint="give the tensor another axis",
        )
    return Variable(role, extent)


class Passes:
    """Collects passes until a product is about to run, then packs them into few kernels."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._first_stages: set[Val] = set()
        # Passes of one level read only what lower levels wrote.
        self._levels: list[list[tuple[program.Pass, int]]] = []
        self._level_of: dict[Buffer, int] = {}

    def write(self, values: Iterable[Val]) -> None:
        """Plans writing `values` wherever they are wanted, after what they need in memory."""
        values = list(values)
        stack = [values, *([value] for value in reversed(self._checkpoints(values)))]
        while stack:
            for value in stack[-1]:
                self._memory.keep(value)
            wanted = [value for value in dict.fromkeys(stack[-1]) if value in self._memory.pending]
            missing = self._try_to_write(wanted)
            if missing:
                stack.append(missing)
            else:
                stack.pop()

    def take_sweeps(self) -> list[program.Sweep]:
        sweeps: list[program.Sweep] = []
        for level in self._levels:
            passes = [each for each, _ in level]
            if sweeps and sum(work for _, work in level) <= SMALL_WORK:
                sweeps[-1].tail += passes
                sweeps[-1].counter = workspace("finished_blocks", DType.i32, 1)
            else:
                sweeps.append(program.Sweep(passes))
        self._levels, self._level_of = [], {}
        return sweeps

    def _checkpoints(self, values: list[Val]) -> list[Val]:
        """Values to store along a chain of reductions, each of which recomputes all before it."""
        depths: dict[Val, int] = {}
        found = []
        for expr in exprs_for(values, known=self._memory):
            depth = max((depths.get(value, 0) for value in expr.inputs), default=0)
            if isinstance(expr, nodes.ReductionOp):
                if depth >= _MOST_CHAINED_REDUCTIONS:
                    found.append(expr.inputs[0])
                    depth = depths[expr.inputs[0]] = 0
                depth += 1
            depths.update(dict.fromkeys(expr.outputs, depth))
        return found

    def _try_to_write(self, values: list[Val]) -> list[Val]:
        """Plans all the writes, or none and says what is missing."""
        memory = self._memory
        writes = [
            self._deal_axes(value, home) for value in values for home in memory.pending[value]
        ]
        groups: dict[tuple[int, int], list[_Write]] = {}
        for write in sorted(writes, key=lambda each: not each.column_axes):
            size = write.size
            if not write.column_axes:  # It can join any pass over as many rows.
                size = next((s for s in groups if s[0] == size[0] and _suits_folds(*s)), size)
            groups.setdefault(size, []).append(write)
        lowered = [_PassLowering(memory, self._first_stages, group) for group in groups.values()]
        missing = [value for lowering in lowered for value in lowering.missing]
        if missing:
            # Of a chain of missing values, the earlier ones may be what the later ones stumble on.
            return (
                missing if set(missing) != set(values) else [min(missing, key=lambda v: v.number)]
            )
        for lowering in lowered:
            self._add(lowering.result)
        for value in values:
            memory.mark_written(value)
        return []

    def _add(self, new: program.Pass) -> None:
        stores = new.stores + new.row_stores
        exprs = exprs_for(value for store in stores for value in store.values)
        read = {expr.buffer for expr in exprs if isinstance(expr, program.Load)}
        folded = {expr.variable for expr in exprs if isinstance(expr, program.Fold)}
        work = new.row.extent * sum(variable.extent for variable in folded | {new.column})
        level = max((self._level_of.get(buffer, -1) for buffer in read), default=-1) + 1
        self._level_of.update((store.buffer, level) for store in stores)
        if level == len(self._levels):
            self._levels.append([])
        self._levels[level].append((new, work))

    def _deal_axes(self, value: Val, home: Home) -> _Write:
        """Rows are the axes that the largest reduction keeps, or else all but the innermost."""
        axes = sorted(range(value.ndim), key=lambda a: (value.shape[a] > 1, -home.strides[a]))
        variables = [Variable(Role.ROW, extent) for extent in value.shape]
        survey = _Survey(self._memory, self._first_stages)
        survey.scalar(value, tuple(map(Index.of, variables)))
        for needed, place in sorted(survey.missing.items(), key=lambda item: -item[0].numel):
            used = {source for index in place for source in index.sources()}
            row_axes = [a for a in axes if variables[a] in used or value.shape[a] == 1]
            write = _Write(value, home, row_axes, [a for a in axes if a not in row_axes])
            is_reduction = isinstance(needed.definition, nodes.ReductionOp)
            if is_reduction and needed.numel >= write.size[0] and _suits_folds(*write.size):
                return write
        cut = max(len(axes) - 1, 0)
        while cut and (
            _count(value, axes[cut:]) < _SHORT_ROW or _count(value, axes[:cut]) > MAX_EXTENT
        ):
            cut -= 1
        if _count(value, axes[cut:]) > MAX_EXTENT:
            cut += 1
        return _Write(value, home, axes[:cut], axes[cut:])
