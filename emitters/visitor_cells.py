"""The code of one reduction inside a visitor: in registers, then among lanes, then among warps."""

from cutlass_fuse.emitters.code import held_type
from cutlass_fuse.emitters.indices import address_text, conjunction
from cutlass_fuse.emitters.visitor_section import SectionText, plus
from cutlass_fuse.emitters.visitor_values import Cells
from cutlass_fuse.ir.nodes import Reduction, Val


def fold_type(value: Val) -> str:
    """The C++ type in which a value is reduced."""
    return held_type(value.dtype) if value.dtype.compute.itemsize >= 4 else "int"


def reducer_type(kind: Reduction, value: Val) -> str:
    return f"{kind.capitalize()}<{fold_type(value)}>"


class CellWriter:
    """Each method writes its part at one point of the loops in `visitor_store`.

    A cell of several columns keeps a running reducer in each thread, for each of its rows or for
    both. A cell of several rows passes through the step's scratch memory.
    """

    def __init__(self, section: SectionText, cells: Cells) -> None:
        self.section = section
        self.code = section.code
        self.cells = cells
        self.kind = cells.partial.kind
        self.type = fold_type(cells.partial.value)
        self.reducer = reducer_type(self.kind, cells.partial.value)
        self.name = self.code.name(self.kind)
        self.items = self.code.name("items")
        self.scratch = plus("scratch", cells.scratch_offset)

    def begin_block(self) -> None:
        if self.cells.columns > 1:
            self.code.line(f"{self.reducer} {self.name}{'[2]' * (self.cells.rows == 1)};")

    def begin_chunk(self) -> None:
        count = self.section.own.chunk // 4
        if self.cells.columns > 1:
            self.code.line(f"Item<{self.type}> {self.items}[2][{count}];")
        elif self.cells.rows > 1:
            self.code.line(f"Item<{self.type}> {self.items}[{count}][2];")

    def take(self, value: str) -> None:
        """For the element [h][k]."""
        cells, section = self.cells, self.section
        # Only cells that an edge cuts need a mask. Whether M cuts one must not show in the text.
        is_cut = section.own.section.column.extent % cells.partial.columns != 0
        masks_rows = cells.rows > 1 and (is_cut or section.axis != "row")
        masks_columns = cells.columns > 1 and (is_cut or section.axis != "column")
        valid = conjunction(
            section.inside("row") if masks_rows else True,
            section.before_last_column() if masks_columns else True,
        )
        if cells.columns > 1:
            self.code.line(f"{self.items}[h][k] = {{{value}, offset + column_offset(k), {valid}}};")
        elif cells.rows > 1:
            self.code.line(f"{self.items}[k][h] = {{{value}, row, {valid}}};")
        else:
            self.code.line(f"{self.reducer} {self.name};")
            self.code.line(f"{self.name}.fold<1>({{{{{value}, 0, true}}}});")
            self._write_fields(self.name)

    def end_chunk(self) -> None:
        cells, code, plan = self.cells, self.code, self.section.plan
        if cells.columns > 1:
            # Its fixed cost pays off from eight items on.
            is_long = self.section.own.chunk >= 32 and self.type == "float"
            fold = "fold_nearby" if self.kind.startswith("arg") and is_long else "fold"
            for h in range(2):
                code.line(f"{self.name}{f'[{h}]' * (cells.rows == 1)}.{fold}({self.items}[{h}]);")
        elif cells.rows > 1:
            arguments = f"{self.items}, {self.scratch}, chunk"
            code.line(f"keep_columns<{self.reducer}, {plan.step}>({arguments});")
        if cells.rows == 1 and 1 < cells.columns < plan.template.tile_columns:
            end = f"offset + {self.section.own.chunk}"
            with code.block(f"if (({end}) % {cells.columns} == 0)"):
                self._finish_rows(f"first_column + {end} - {cells.columns}")
                code.line(f"{self.name}[0] = {self.name}[1] = {{}};")

    def end_step(self) -> None:
        """Before the step's barrier."""
        if self.cells.rows > 1 and self.cells.columns > 1:
            with self.code.block(f"if ({self._step_ends_cell()})"):
                self.code.line(f"keep_warp({self.name}, {self.scratch});")
                self.code.line(f"{self.name} = {{}};")

    def after_barrier(self) -> None:
        cells, code, step = self.cells, self.code, self.section.plan.step
        if cells.rows == 1:
            return
        if cells.columns == 1:
            condition, width, offset = f"thread_in_group() < {step}", step, "thread_in_group()"
            column = f"step_column + {offset}"
        else:
            condition, width, offset = f"{self._step_ends_cell()} && thread_in_group() == 0", 1, "0"
            column = f"step_column + {step} - {cells.columns}"
        with code.block(f"if ({condition})"):
            code.line(f"const int row = block_row, column = {column};")
            code.line(
                f"const auto cell = merge_warps<{self.reducer}, {width}>({self.scratch}, {offset});"
            )
            self._write_fields("cell")

    def end_block(self) -> None:
        if self.cells.rows == 1 and self.cells.columns == self.section.plan.template.tile_columns:
            self._finish_rows("first_column")

    def _step_ends_cell(self) -> str:
        return f"(step + 1) % {self.cells.columns // self.section.plan.step} == 0"

    def _finish_rows(self, column: str) -> None:
        with self.code.unrolled("h", 2):
            self.code.line(f"const int row = block_row + own_row(h), column = {column};")
            if self.kind.startswith("arg"):
                self.code.line(f"{self.name}[h].shift(first_column + own_column(0));")
            self.code.line(f"merge_lanes<4>({self.name}[h]);")
            self._write_fields(f"{self.name}[h]", "lane_index() % 4 == 0")

    def _write_fields(self, reducer: str, writer: str | bool = True) -> None:
        """Stores the cell that starts at `row` and `column`."""
        section, partial = self.section, self.cells.partial
        fields = ["result()"]
        if self.kind == "deviation":
            fields = ["count", "mean", "deviation"]
        elif self.kind == "sumexp":
            fields = ["peak", "sum"]
        elif self.kind.startswith("arg"):
            fields.append(f"position({'row' if self.cells.rows > 1 else 'column'})")
        valid = conjunction(section.inside("row"), section.inside("column"), writer)
        known = section.scope().known
        for buffer, field in zip(partial.fields, fields, strict=True):
            address = address_text(section.operands, buffer, partial.address, known, writes=True)
            self.code.line(f"store_element({address}, {reducer}.{field}, {valid});")
