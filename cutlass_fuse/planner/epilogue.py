"""Lowers a region to the scalar program of its epilogue."""

import hashlib
import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.gemm.problem import EpilogueCost
from cutlass_fuse.ir import nodes, ops, program
from cutlass_fuse.ir.index import Index, Role, Variable
from cutlass_fuse.ir.nodes import Expr, Val, exprs_for, under_views
from cutlass_fuse.ir.simplify import SimplifyingIrBuilder
from cutlass_fuse.planner.cells import CELL, Share
from cutlass_fuse.planner.lowering import Held, Lowering
from cutlass_fuse.planner.memory import Memory
from cutlass_fuse.planner.notes import name_of
from cutlass_fuse.planner.reductions import combine, field_dtypes, maximum_from_sumexp
from cutlass_fuse.planner.region import Region

# Instructions that folding one more element costs.
_FOLD_INSTRUCTIONS = {"argmax": 4, "argmin": 4, "logsumexp": 5, "sumexp": 5, "deviation": 4}
# Stored fingerprints know these ops by other words, or by none.
_RECORDED_AS = {"sumexp": "logsumexp", "overflow": ""}


class Draft:
    """An epilogue as far as it does not depend on the tile: all but the cells of its reductions."""

    def __init__(self, region: Region, memory: Memory, written: list[Val]) -> None:
        self._region = region
        self._memory = memory
        self._written = written
        builder = SimplifyingIrBuilder()
        held: list[Held] = [{} for _ in region.starts]
        for element, (section, folded) in region.folds.items():
            held[section][element] = folded
        for value, pieces in region.pieces.items():
            for (section, place), origin in pieces.items():
                held[section][value, place] = origin
        self._lowerings = [Lowering(memory, builder, each) for each in held]
        self._sections = _sections(region)
        computed = (value for value in region.pieces if value is under_views(value))
        used = {under_views(operand) for value in computed for operand in value.operands}
        for value in written:
            for home in memory.pending[value]:
                for section, place in region.pieces[value]:
                    store = self._lowerings[section].store(value, place, home, value in used)
                    _add_store(self._sections[section], store)
        self._maxima = _maxima_of_sumexps(region.reductions)
        self._reductions = {
            value: groups
            for value, groups in region.reductions.items()
            if value not in self._maxima.values()
        }
        self._folded = [
            (_reduction(value).kind, share.section, self._scalar(value, share))
            for value, groups in self._reductions.items()
            for group in groups
            for share in group
        ]
        self.missing = [value for lowering in self._lowerings for value in lowering.missing]

    def _scalar(self, reduction: Val, share: Share) -> Val:
        return self._lowerings[share.section].scalar(reduction.operands[0], share.place)

    def _exprs(self, section: int) -> list[Expr]:
        stored = [value for store in self._sections[section].stores for value in store.values]
        return exprs_for(stored + [value for _, s, value in self._folded if s == section])

    def summarize(self) -> tuple[EpilogueCost, str]:
        """The cost, and a fingerprint free of sizes. Users' tuned configs are stored under it."""
        region = self._region
        instructions = loaded = stored = across = 0.0
        tile_loads = 0
        words = [str(matrix.base.buffer.dtype) for matrix in (region.product.a, *region.product.b)]
        words += [str(matrix.k_stride == 1) for matrix in (region.product.a, *region.product.b)]
        for number, section in enumerate(self._sections):
            weight = section.column.extent / region.product.size.n
            in_tile = list(_per_element(self._exprs(number), region.row, section.column))
            loads = [expr for expr in in_tile if isinstance(expr, program.Load)]
            kinds = [kind for kind, s, _ in self._folded if s == number]
            tile_loads = max(tile_loads, len(loads))
            loaded += weight * sum(load.buffer.dtype.itemsize for load in loads)
            instructions += weight * sum(map(_instructions, in_tile))
            instructions += weight * sum(_FOLD_INSTRUCTIONS.get(kind, 2) for kind in kinds)
            for store in section.stores:
                size = weight * len(store.values) * store.buffer.dtype.itemsize
                stored += size
                across += size * (store.address.stride(region.row) == 1 < section.column.extent)
            words += [name_of(expr) for expr in in_tile if not isinstance(expr, program.Load)]
            words += [f"load {load.buffer.dtype}" for load in loads]
            words += [*kinds, *(str(store.buffer.dtype) for store in section.stores)]
        cost = EpilogueCost(instructions, tile_loads, loaded, stored, 2 * across > stored)
        recorded = filter(None, (_RECORDED_AS.get(word, word) for word in words))
        return cost, hashlib.sha256(" ".join(recorded).encode()).hexdigest()[:16]

    def finish(self, config: TileConfig) -> program.Epilogue:
        """Adds the partial results, and records in memory what the kernel will have written."""
        needs = self._region.needs
        roles = (Role.COLUMN, Role.ROW) if config.swap else (Role.ROW, Role.COLUMN)
        widths = dict(zip(roles, (CELL, needs.width(config)), strict=True))
        for value, groups in self._reductions.items():
            self._add_partials(value, groups, dict(widths))
        for value in self._written:
            self._memory.mark_written(value)
        sections = [section for section in self._sections if section.stores or section.partials]
        return program.Epilogue(
            self._region.batch, self._region.row, sections, needs.adjacent_pairs
        )

    def _add_partials(self, value: Val, groups: list[list[Share]], spans: dict[Role, int]) -> None:
        memory, expr = self._memory, _reduction(value)
        for share in (share for group in groups for share in group):
            for variable, run in share.runs.items():
                start = self._sections[share.section].start if variable.role is Role.COLUMN else 0
                period = 0 if run == variable.extent else run
                spans[variable.role] = math.gcd(spans[variable.role], start, period)
        shape = (sum(share.slot(spans)[1] for share in groups[0]), *value.shape)
        fields = [
            memory.new_tensor(f"partial_{name_of(expr)}", dtype, shape)
            for dtype in field_dtypes(expr.kind, expr.inputs[0].dtype)
        ]
        homes = [memory.stored[field] for field in fields]
        # All fields are written at one address, so all take the padding of the narrowest.
        widest = max(homes, key=lambda home: home.strides)
        for field, home in zip(fields, homes, strict=True):
            home.buffer.nbytes = widest.strides[0] * shape[0] * home.buffer.dtype.itemsize
            memory.stored[field] = replace(home, strides=widest.strides)
        for group in groups:
            first = 0
            for share in group:
                slot, count = share.slot(spans)
                cell = {variable.role: spans[variable.role] for variable in share.runs}
                partial = program.Partial(
                    expr.kind,
                    self._scalar(value, share),
                    cell.get(Role.ROW, 1),
                    cell.get(Role.COLUMN, 1),
                    widest.address((slot + first, *share.kept)),
                    tuple(home.buffer for home in homes),
                )
                self._sections[share.section].partials.append(partial)
                first += count
        memory.builder.location = expr.location
        memory.replaced[value] = combine(memory.builder, expr.kind, fields, axis=0)
        if value in self._maxima:
            memory.replaced[self._maxima[value]] = maximum_from_sumexp(memory.builder, fields, 0)


def raw_slices(region: Region, memory: Memory, slices: int) -> program.Epilogue:
    """The epilogue of a parallel split: it stores each slice's sums, and passes add them up."""
    scalars, builder = SimplifyingIrBuilder(), memory.builder
    batch = Variable(Role.BATCH, region.batch.extent * slices)
    entry, number = divmod(Index.of(batch), slices)
    sections = _sections(region)
    for root in region.roots:
        dtype = root.dtype.compute
        sums = memory.new_tensor("slice_sums", dtype, (slices, *root.shape))
        home = memory.stored[sums]
        for section, half, (holder, place) in region.accumulators(entry):
            if holder is root:
                value = scalars.define(program.Accumulator(half), dtype)
                store = program.Store(home.buffer, home.address((number, *place)), (value,))
                _add_store(sections[section], store)
        total = builder.slice(sums, 0, 0, 1)
        for index in range(1, slices):
            total = builder.pointwise(ops.ADD, total, builder.slice(sums, 0, index, index + 1))
        memory.replaced[root] = builder.reshape(total, root.shape)
    return program.Epilogue(batch, region.row, sections, region.needs.adjacent_pairs)


def _sections(region: Region) -> list[program.Section]:
    return [program.Section(*each) for each in zip(region.starts, region.columns, strict=True)]


def _reduction(value: Val) -> nodes.ReductionOp:
    assert isinstance(value.definition, nodes.ReductionOp)
    return value.definition


def _maxima_of_sumexps(reductions: Collection[Val]) -> dict[Val, Val]:
    """For a `sumexp`, the `amax` of the same elements, which needs no partials of its own."""
    by_expr = {_reduction(value): value for value in reductions}
    return {
        value: by_expr[maximum]
        for expr, value in by_expr.items()
        if expr.kind == "sumexp" and (maximum := replace(expr, kind="amax")) in by_expr
    }


def _add_store(section: program.Section, new: program.Store) -> None:
    """Two stores that fill alternate elements become one that writes pairs."""
    steps = [s for d, s in new.address.terms if d.source is section.column and d.divisor == 1]
    for position, old in enumerate(section.stores):
        if steps == [2] and old.buffer is new.buffer and len(old.values) == 1:
            first, second = sorted((old, new), key=lambda store: store.address.constant)
            if first.address + 1 == second.address:
                section.stores[position] = replace(first, values=first.values + second.values)
                return
    section.stores.append(new)


def _per_element(exprs: list[Expr], row: Variable, column: Variable) -> Iterator[Expr]:
    """The expressions that change along both the row and the column."""
    varies: dict[Val, set[object]] = {}
    for expr in exprs:
        along = set().union(*(varies.get(value, ()) for value in expr.inputs))
        match expr:
            case program.Accumulator():
                along = {row, column}
            case program.Load(_, index) | program.Position(index):
                along.update(index.sources())
        varies.update(dict.fromkeys(expr.outputs, along))
        if row in along and column in along:
            yield expr


def _instructions(expr: Expr) -> float:
    match expr:
        case nodes.Pointwise(op):
            return op.instructions
        case nodes.LoopOp(body):  # The trip count is unknown; a few are usual.
            return 4 * sum(map(_instructions, body.exprs))
        case program.Accumulator() | nodes.Constant():
            return 0
    return 1
