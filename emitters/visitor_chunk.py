"""One visit to a chunk: its accumulators and column vectors, and the loops over its elements."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from cutlass_fuse.emitters.code import held_type
from cutlass_fuse.emitters.expressions import Scope
from cutlass_fuse.emitters.indices import conjunction
from cutlass_fuse.emitters.visitor_cells import fold_type, reducer_type
from cutlass_fuse.emitters.visitor_section import SectionText, plus
from cutlass_fuse.ir.index import Variable
from cutlass_fuse.ir.nodes import Val, exprs_for
from cutlass_fuse.ir.program import TileFold

Known = dict[Variable | Val, str]  # in terms of the element's `h` and `k`


class Chunk:
    """Reads what `values` need of the chunk that starts at the tile's column `offset`."""

    def __init__(self, section: SectionText, known: Known, values: list[Val]) -> None:
        self.section = section
        self.code = section.code
        self.count = section.own.chunk // 4  # a thread's columns
        self.known = dict(known)
        exprs = exprs_for(values, section.scope(known=known))
        self.needed = {output for expr in exprs for output in expr.outputs}
        self._read_columns()
        self._read_accumulators()

    def _read_columns(self) -> None:
        section, own = self.section, self.section.own
        areas = (("vectors.data", own.fetched_columns), ("filled", own.filled_columns))
        for area, offsets in areas:
            for value, offset in offsets.items():
                if value in self.needed:
                    name = section.declare(value, f"[{self.count}]")
                    vector = plus(area, offset)
                    self.code.line(f"read_columns<{section.run}>({name}, {vector}, offset);")
                    self.known[value] = f"{name}[k]"

    def _read_accumulators(self) -> None:
        template = self.section.plan.template
        block = f"{template.tile_n // 2} * block"
        # A pair's second member is half a tile further on: in columns, or with `swap` in blocks.
        distance = template.accumulator_count // 2 if template.swap else template.tile_n // 4
        both = None
        for value, half in self.section.own.accumulators.items():
            if value not in self.needed:
                continue
            if self.section.adjacent_pairs:
                both = both or self._pick("pairs", f"{block} + offset", 4 * self.count)
                name = self.section.declare(value, f"[{2 * self.count}]")
                self.code.line(f"take_alternate_columns({name}, {both} + {half});")
            else:
                first = plus(f"{block} + offset / 2", half * distance)
                name = self._pick(value.label or "product", first, 2 * self.count)
            self.known[value] = f"{name}[accumulator_index(h, k)]"

    def _pick(self, label: str, first: str, count: int) -> str:
        """Names `count` accumulators, from number `first` on."""
        name, template = self.code.name(label), self.section.plan.template
        if self.section.own.unrolls:
            self.code.line(f"auto const* {name} = acc + {first};")
        else:
            self.code.line(f"{held_type(template.accumulator_dtype)} {name}[{count}];")
            total = template.accumulator_count
            self.code.line(f"pick_accumulators<0, {total}>({name}, acc, {first});")
        return name

    @contextmanager
    def elements(self) -> Iterator[Scope]:
        """The scope of the element [h][k], at `row` and `column`."""
        code, section, own = self.code, self.section, self.section.own
        with code.unrolled("k", self.count):
            code.line("const int column = own_first_column + offset + column_offset(k);")
            columns = [value for value in own.columns if value in self.needed]
            # A scalar that was fetched with the rows has no `h` here.
            known = {key: text for key, text in self.known.items() if key not in own.fetched_rows}
            texts = section.column_scope(known).compute(columns)
            self.known.update(zip(columns, texts, strict=True))
            with code.unrolled("h", 2):
                code.line("const int row = block_row + own_row(h);")
                inside = conjunction(section.inside("row"), section.inside("column"))
                yield section.scope(inside, self.known)


class Folds:
    """A section's `TileFold`s. Before the first chunk of a run, each makes a visit of its own to
    the run's chunks, and leaves its result, and what follows from that alone, in registers."""

    def __init__(self, section: SectionText, known: Known) -> None:
        """Declares those registers, and adds them to `known`."""
        self.section = section
        self.code = section.code
        self.before = dict(known)
        runs = section.own.runs
        self.span = math.lcm(*runs.values())  # columns that hold whole runs of every length
        self.texts: Known = {}
        for value, columns in runs.items():
            count = self.span // columns
            name = section.declare(value, f"[{count}]" * (count > 1) + "[2]")
            self.texts[value] = name + f"[offset / {columns} % {count}]" * (count > 1) + "[h]"
        known.update(self.texts)

    def write(self, chunk_offset: str) -> None:
        if not self.texts:
            return
        known = dict(self.before)
        with self.code.block(f"if (({chunk_offset}) % {self.span} == 0)"):
            for value in self.section.own.runs:
                if isinstance(fold := value.definition, TileFold):
                    self._write_fold(fold, known, chunk_offset)

    def _write_fold(self, fold: TileFold, known: Known, start: str) -> None:
        code, section, own = self.code, self.section, self.section.own
        reducer, items = code.name(fold.kind), code.name("items")
        code.line(f"{reducer_type(fold.kind, fold.inputs[0])} {reducer}[2];")
        with code.loop("ahead", self.span, own.chunk, unrolls=own.unrolls):
            code.line(f"const int offset = {start} + ahead;")
            chunk = Chunk(section, known, [*fold.inputs])
            code.line(f"Item<{fold_type(fold.inputs[0])}> {items}[2][{chunk.count}];")
            with chunk.elements() as scope:
                is_cut = own.column.extent % fold.columns != 0
                valid = section.before_last_column() if is_cut else "true"
                code.line(f"{items}[h][k] = {{{scope.compute(fold.inputs)[0]}, 0, {valid}}};")
            with code.unrolled("h", 2):
                code.line(f"{reducer}[h].fold({items}[h]);")
                with code.block(f"if ((ahead + {own.chunk}) % {fold.columns} == 0)"):
                    code.line(f"merge_lanes<4>({reducer}[h]);")
                    code.line(f"{self.texts[fold.output]} = {reducer}[h].result();")
                    code.line(f"{reducer}[h] = {{}};")
                    known[fold.output] = self.texts[fold.output]
                    self._write_consequences(known)

    def _write_consequences(self, known: Known) -> None:
        """Computes the values of the run that wait for no later fold."""
        runs, scope = self.section.own.runs, self.section.scope(known=known)
        for value in runs:
            ready = all(operand in known for operand in value.operands if operand in runs)
            if ready and value not in known and not isinstance(value.definition, TileFold):
                self.code.line(f"{self.texts[value]} = {scope.compute([value])[0]};")
                known[value] = self.texts[value]
