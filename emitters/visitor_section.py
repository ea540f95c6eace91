"""What the producer's and the consumers' code for one section have in common."""

from collections.abc import Mapping

from cutlass_fuse.emitters.code import Code, held_type
from cutlass_fuse.emitters.expressions import Scope
from cutlass_fuse.emitters.indices import Sources, conjunction, digit_text
from cutlass_fuse.emitters.operands import Operands
from cutlass_fuse.emitters.visitor_access import Access
from cutlass_fuse.emitters.visitor_plan import VisitorPlan
from cutlass_fuse.emitters.visitor_values import SectionPlan
from cutlass_fuse.ir.nodes import Val
from cutlass_fuse.ir.program import Epilogue, Load

_NOTHING: Sources = {}


def plus(text: str, offset: int) -> str:
    return f"{text} + {offset}" if offset else text


class SectionText:
    """A section's parameters, and the C++ of its bounds and of its places in shared memory.

    In the generated code `row` and `column` count from the section's start, and `first_row` and
    `first_column` are the tile's origin. Either is negative in a tile that the section starts in.
    """

    def __init__(
        self,
        code: Code,
        operands: Operands,
        epilogue: Epilogue,
        plan: VisitorPlan,
        own: SectionPlan,
    ) -> None:
        self.code = code
        self.operands = operands
        self.plan = plan
        self.own = own
        self.batch = epilogue.batch
        self.adjacent_pairs = epilogue.adjacent_pairs
        template, section = plan.template, own.section
        self.axis = "row" if template.swap else "column"  # the one that sections divide
        self.extent = operands.number(f"{self.axis}s", section.column.extent)
        self.is_everywhere = section.start == 0 and len(plan.sections) == 1
        self.start = operands.number("section_start", section.start) if section.start else None
        if template.grouped:
            other = "tile.row_end"
        else:
            name = "columns" if template.swap else "rows"
            other = operands.number(name, epilogue.row.extent, key=epilogue.row)
        self.rows, self.columns = (self.extent, other) if template.swap else (other, self.extent)
        self.maps = {
            access: operands.tensor_map(access.tensor_map(plan.step))
            for access in own.boxed_loads + own.boxed_stores
        }
        # How many columns of a vector a thread reads at once.
        self.run = min(4, own.chunk // 4)

    def touches_tile(self) -> str:
        template = self.plan.template
        length = template.tile_rows if template.swap else template.tile_columns
        return f"overlaps({self._origin(self.axis)}, {length}, {self.extent})"

    def _origin(self, axis: str) -> str:
        if axis != self.axis:
            return f"tile.{axis}"
        return f"tile.{axis}" + " / 2" * self.adjacent_pairs + f" - {self.start}" * bool(self.start)

    def write_origin(self, *axes: str) -> None:
        origins = ", ".join(f"first_{axis} = {self._origin(axis)}" for axis in axes)
        self.code.line(f"const int {origins};")

    def inside(self, axis: str, position: str | None = None) -> str:
        return f"within({position or axis}, {self.rows if axis == 'row' else self.columns})"

    def before_last_column(self) -> str:
        """Whether the element [h][k] exists, in a run that starts inside: one compare, no add."""
        return f"offset + column_offset(k) < opaque({self.columns} - own_first_column)"

    def scope(self, in_bounds: str = "true", known: Sources = _NOTHING) -> Scope:
        variables: Sources = {
            self.batch: "tile.batch",
            self.own.row: "row",
            self.own.column: "column",
        }
        return Scope(self.code, self.operands, {**variables, **known}, in_bounds)

    def column_scope(self, known: Sources = _NOTHING) -> Scope:
        """For values that are the same in all rows of the tile."""
        if not self.own.columns_need_row:
            return self.scope(self.inside("column"), known)
        in_bounds = conjunction(self.inside("row", "tile.row"), self.inside("column"))
        return self.scope(in_bounds, {**known, self.own.row: "tile.row"})

    def declare(self, value: Val, extents: str) -> str:
        """Declares an array of registers, named after the value or after its buffer."""
        expr = value.definition
        name = self.code.name(value.label or (expr.buffer.name if isinstance(expr, Load) else None))
        self.code.line(f"{held_type(value.dtype)} {name}{extents};")
        return name

    def coordinates(self, access: Access) -> str:
        """Those of the box at `row` and `column`."""
        known = self.scope().known
        texts = [digit_text(self.operands, digit, known) for digit, _ in access.dimensions()]
        return ", ".join([texts[0] + " * 2" * (access.values == 2), *texts[1:]])

    def write_vector_entries(self, axis: str, offsets: Mapping[Val, int], area: str) -> None:
        """Puts the values of the tile's row or column `own + base` in shared memory."""
        # Added in 64 bits, `base` becomes the constant offset of an address.
        self.code.line(f"const long long {axis} = 1LL * (first_{axis} + own) + base;")
        slot = "own + base" if axis == "row" else f"column_slot<{self.run}>(own) + base"
        scope = self.scope(self.inside("row")) if axis == "row" else self.column_scope()
        texts = scope.compute(offsets)
        for (value, offset), text in zip(offsets.items(), texts, strict=True):
            entry = f"in_shared<{held_type(value.dtype)}>({plus(area, offset)}, {slot})"
            self.code.line(f"{entry} = {text};")
