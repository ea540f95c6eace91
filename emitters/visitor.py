"""An `Epilogue` as the four functions that a GEMM's sockets call. sockets.cuh has the contract."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from cutlass_fuse.emitters.code import Code, held_type
from cutlass_fuse.emitters.operands import Operands
from cutlass_fuse.emitters.visitor_access import BLOCK_ROWS
from cutlass_fuse.emitters.visitor_plan import plan_visitor
from cutlass_fuse.emitters.visitor_section import SectionText, plus
from cutlass_fuse.emitters.visitor_store import StoreWriter
from cutlass_fuse.gemm.template import GemmTemplate
from cutlass_fuse.ir.program import Epilogue
from cutlass_fuse.launch import Block

_PARAMETERS = "Operands const& p, Tile tile, unsigned shared"


class Visitor(NamedTuple):
    """The text, which depends on no size, and the bytes of its `Operands`."""

    source: str
    operands: Block


def emit_visitor(epilogue: Epilogue, template: GemmTemplate) -> Visitor:
    if epilogue.adjacent_pairs:
        template = replace(template, paired=True)  # A tile then has half as many columns.
    return _Writer(epilogue, template).write()


class _Writer:
    def __init__(self, epilogue: Epilogue, template: GemmTemplate) -> None:
        self.template = template
        self.plan = plan_visitor(epilogue, template)
        self.code = Code()
        self.operands = Operands()
        self.sections = [
            SectionText(self.code, self.operands, epilogue, self.plan, own)
            for own in self.plan.sections
        ]
        self.with_tiles = [section for section in self.sections if section.own.boxed_loads]

    def write(self) -> Visitor:
        plan = self.plan
        with self._function("start", "Operands const& p, unsigned shared"):
            self._write_start()
        with self._function("load", _PARAMETERS):
            self._write_load()
        accumulators = f"{held_type(self.template.accumulator_dtype)} const (&acc)"
        accumulators += f"[{self.template.accumulator_count}]"
        with self._function("store", f"{_PARAMETERS}, int thread, {accumulators}"):
            self._write_store()
        with self._function("tail", "Operands const& p, unsigned shared, int thread"):
            if plan.outbox.bytes:
                self.code.line("wait_for_stores<0>();")
        headers = ["sockets", "math", "fragments"]
        headers += ["staging"] * self.template.has_tma
        headers += ["boxes"] * any(section.maps for section in self.sections)
        headers += ["cells"] * any(section.cells or section.runs for section in plan.sections)
        includes = "".join(f'#include "{header}.cuh"\n' for header in headers)
        struct, block = self.operands.finish()
        functions = str(self.code).replace("cutfuse::", "")  # Each one uses that namespace.
        return Visitor(f"{includes}\n{struct}{self._preamble()}{functions}", block)

    @contextmanager
    def _function(self, socket: str, parameters: str) -> Iterator[None]:
        self.code.line()
        with self.code.block(f"CUTFUSE_INLINE void visitor_{socket}({parameters})"):
            self.code.line("using namespace cutfuse;")
            yield

    def _preamble(self) -> str:
        lines = []
        slots = 0
        for name, area in (("Vector", self.plan.vectors), ("Tile", self.plan.tiles)):
            if area.bytes:
                shape = f"{area.offset}, {slots}, {area.copies}, {area.bytes}"
                lines.append(f"using {name}Slot = cutfuse::Slot<{shape}>;")
                slots += area.copies
        if self.template.swap:
            lines.append("// The operands are swapped: `row` runs along N, and `column` along M.")
        return "".join(f"\n{line}" for line in lines) + "\n" * bool(lines)

    def _write_start(self) -> None:
        consumers = 128 * self.template.groups
        if self.plan.vectors.bytes:
            self.code.line(f"VectorSlot::initialize(shared, 32, {consumers});")
        if self.plan.tiles.bytes:
            self.code.line(f"TileSlot::initialize(shared, 1, {consumers});")
        for section in self.sections:
            for tensor_map in section.maps.values():
                self.code.line(f"prefetch_tensor_map({tensor_map});")

    def _for_each(
        self, sections: Sequence[SectionText], write: Callable[[SectionText], None]
    ) -> None:
        for section in sections:
            header = f"if ({section.touches_tile()})"
            with nullcontext() if section.is_everywhere else self.code.block(header):
                write(section)

    def _otherwise_idle(self, *calls: str) -> None:
        """A tile that no section loads boxes for still takes its turns, which keeps the phases."""
        if self.with_tiles[0].is_everywhere:
            return
        touched = " || ".join(section.touches_tile() for section in self.with_tiles)
        with self.code.block(f"if (!({touched}))"), self._turns():
            for call in calls:
                self.code.line(f"tiles.{call}();")

    @contextmanager
    def _turns(self) -> Iterator[None]:
        turns = self.plan.turns
        with self.code.loop("turn", turns, unrolls=False):
            self.code.line(f"const TileSlot tiles(shared, {turns} * tile.number + turn);")
            yield

    def _write_load(self) -> None:
        code = self.code
        if self.plan.vectors.bytes:
            code.line("const VectorSlot vectors(shared, tile.number);")
            code.line("vectors.wait_until_empty();")
            fetching = [s for s in self.sections if s.own.fetched_rows or s.own.fetched_columns]
            self._for_each(fetching, self._write_fetch)
            code.line("vectors.publish();")
        if self.with_tiles:
            with code.block("if (elect_lane())"):
                self._for_each(self.with_tiles, self._write_box_loads)
                self._otherwise_idle("wait_until_empty", "publish")
            code.line("__syncwarp();")

    def _write_fetch(self, section: SectionText) -> None:
        for axis, offsets, length in (
            ("row", section.own.fetched_rows, self.template.tile_rows),
            ("column", section.own.fetched_columns, self.template.tile_columns),
        ):
            if offsets:
                with self.code.block():
                    section.write_origin(axis)
                    self.code.line("const int own = opaque(lane_index());")
                    with self.code.unrolled("base", length, 32):
                        section.write_vector_entries(axis, offsets, "vectors.data")

    def _write_box_loads(self, section: SectionText) -> None:
        code, plan = self.code, self.plan
        groups, loads = self.template.groups, section.own.boxed_loads
        section.write_origin("row", "column")
        if plan.turns > plan.tiles.copies:
            code.line("// What the ring has no room for yet can wait in L2.")
            with (
                code.loop("turn", plan.turns, start=plan.tiles.copies, unrolls=False),
                self._boxes(),
            ):
                for access in loads:
                    code.line(
                        f"prefetch_box({section.maps[access]}, {section.coordinates(access)});"
                    )
        with self._turns():
            code.line("tiles.wait_until_empty();")
            code.line(f"tiles.expect({groups * sum(each.box_bytes(plan.step) for each in loads)});")
            with self._boxes():
                code.line(
                    f"const unsigned inputs = tiles.data + group * {plan.tiles.bytes // groups};"
                )
                for access in loads:
                    box = f"{plus('inputs', access.box_offset or 0)}, tiles.full"
                    code.line(
                        f"load_box({section.maps[access]}, {box}, {section.coordinates(access)});"
                    )

    @contextmanager
    def _boxes(self) -> Iterator[None]:
        """Loops over the groups, with the `row` and `column` at which each is in this turn."""
        plan, groups = self.plan, self.template.groups
        with self.code.unrolled("group", groups):
            block = f"(turn / {plan.steps} * {groups} + group)"
            self.code.line(f"const int row = first_row + {BLOCK_ROWS} * {block};")
            self.code.line(
                f"const int column = first_column + {plan.step} * (turn % {plan.steps});"
            )
            yield

    def _write_store(self) -> None:
        code, plan = self.code, self.plan
        if self.template.groups == 1:
            code.line("constexpr int group = 0;")
        else:
            code.line("const int group = uniform(thread / 128);")
        if plan.outbox.bytes:
            code.line(f"const Outbox<{plan.store_stages}> outbox(group);")
        if plan.vectors.bytes:
            code.line("const VectorSlot vectors(shared, tile.number);")
            code.line("vectors.wait_until_full();")
        if self.with_tiles:
            self._otherwise_idle("wait_until_full", "release")
        self._for_each(self.sections, lambda section: StoreWriter(section).write())
        if plan.vectors.bytes:
            code.line("vectors.release();")
