"""The consumers' code for one section: the loops over blocks, steps, chunks and elements."""

from collections.abc import Iterator
from contextlib import contextmanager

from cutlass_fuse.emitters.code import held_type, stem, stored_type
from cutlass_fuse.emitters.expressions import Scope
from cutlass_fuse.emitters.indices import address_text
from cutlass_fuse.emitters.visitor_access import BLOCK_ROWS, Access, place_in_box
from cutlass_fuse.emitters.visitor_cells import CellWriter
from cutlass_fuse.emitters.visitor_chunk import Chunk, Folds, Known
from cutlass_fuse.emitters.visitor_section import SectionText, plus


class StoreWriter:
    """Writes into `visitor_store`, where `group`, `vectors` and `outbox` are defined if in use."""

    def __init__(self, section: SectionText) -> None:
        self.section = section
        self.code = section.code
        self.plan = section.plan
        self.own = section.own
        self.cells = [CellWriter(section, cells) for cells in self.own.cells]
        self.known: Known = {}
        self.places: dict[str, str] = {}  # the names of this thread's offsets in boxes, by formula
        self.has_scratch = any(cells.rows > 1 for cells in self.own.cells)

    def write(self) -> None:
        self.section.write_origin("row", "column")
        self._open()
        scalars = self.own.scalars
        self.known.update(zip(scalars, self.section.scope().compute(scalars), strict=True))
        with self._loop("block", self.plan.blocks):
            self._write_block()

    @contextmanager
    def _loop(self, counter: str, stop: int, step: int = 1) -> Iterator[None]:
        """A loop that moves through the accumulators. One of a single round is left out."""
        if stop == step:
            self.code.line(f"constexpr int {counter} = 0;")
            yield
        else:
            with self.code.loop(counter, stop, step, unrolls=self.own.unrolls):
                yield

    def _open(self) -> None:
        """Waits until the group's shared memory is free of the last tile, and fills its vectors."""
        code, plan, own = self.code, self.plan, self.own
        if own.boxed_stores:
            code.line("outbox.open();")
        elif own.filled_columns or self.has_scratch:
            code.line("sync_group(group);")
        if own.filled_columns:
            area = plan.filled
            code.line(
                f"const unsigned filled = {plus('shared', area.offset)} + group * {area.bytes};"
            )
            code.line("const int own = thread_in_group();")
            code.line("#pragma unroll 1")
            with code.block(
                f"for (int base = 0; own + base < {plan.template.tile_columns}; base += 128)"
            ):
                self.section.write_vector_entries("column", own.filled_columns, "filled")
            code.line("sync_group(group);")
        if self.section.maps:
            code.line("const unsigned warp = warp_in_group(), lane = lane_index();")
        for access in self.section.maps:
            text = self._place_text(access)
            if text not in self.places:
                self.places[text] = code.name("place")
                code.line(f"const unsigned {self.places[text]} = {text};")

    def _place_text(self, access: Access) -> str:
        return place_in_box(self.plan.step, access.column_bytes, access.is_transposed)

    def _write_block(self) -> None:
        code, plan, own = self.code, self.plan, self.own
        block = "block" if plan.template.groups == 1 else "(2 * block + group)"
        code.line(f"const int block_offset = {BLOCK_ROWS} * {block};")
        code.line("const int block_row = first_row + block_offset;")
        first = "first_column + own_column(0)"
        if plan.blocks > 1 and (own.columns or own.masks_columns):
            first = f"renewed({first})"
        code.line(f"const int own_first_column = {first};")
        if own.rows or own.fetched_rows:
            self._write_rows()
        addresses = {
            each: self._write_address(each)
            for each in own.accesses
            if each not in self.section.maps
        }
        for cells in self.cells:
            cells.begin_block()
        folds = Folds(self.section, self.known)
        with self._loop("step", plan.steps):
            self._write_step(addresses, folds)
        for cells in self.cells:
            cells.end_block()

    def _write_rows(self) -> None:
        code, own = self.code, self.own
        arrays = {
            value: self.section.declare(value, "[2]") for value in [*own.fetched_rows, *own.rows]
        }
        with code.unrolled("h", 2):
            for value, offset in own.fetched_rows.items():
                place = f"{plus('vectors.data', offset)}, block_offset + own_row(h)"
                code.line(f"{arrays[value]}[h] = in_shared<{held_type(value.dtype)}>({place});")
                self.known[value] = f"{arrays[value]}[h]"
            if own.rows:
                code.line("const int row = block_row + own_row(h);")
                texts = self.section.scope(self.section.inside("row"), self.known).compute(own.rows)
                for value, text in zip(own.rows, texts, strict=True):
                    code.line(f"{arrays[value]}[h] = {text};")
                    self.known[value] = f"{arrays[value]}[h]"

    def _write_address(self, access: Access) -> str:
        """Defines the function that gives a direct access its addresses."""
        name = self.code.name(f"{stem(access.buffer.name)} at")
        known = self.section.scope(known=self.known).known
        operands, buffer = self.section.operands, access.buffer
        text = address_text(operands, buffer, access.address, known, writes=access.writes)
        is_dense = access.address.stride(access.column) == access.values
        parameters = f"int h, int {'column' if is_dense else 'origin'}, int ahead"
        with self.code.block(f"const auto {name} = [&]({parameters})", end="};"):
            self.code.line("const int row = block_row + own_row(h);")
            if is_dense:
                text += " + 2 * ahead" if access.values == 2 else " + ahead"
            else:
                self.code.line("const int column = origin + ahead;")
            self.code.line(f"return {text};")
        return name

    def _write_step(self, addresses: dict[Access, str], folds: Folds) -> None:
        code, plan, own = self.code, self.plan, self.own
        code.line(f"const int step_column = first_column + {plan.step} * step;")
        if own.boxed_loads or own.boxed_stores or self.has_scratch:
            code.line(f"const int turn = {plan.steps} * block + step;")
        if own.boxed_stores:
            stage = f"({plan.store_stages} * group + turn % {plan.store_stages})"
            code.line(f"const unsigned outputs = shared + {stage} * {plan.outbox.bytes};")
        if self.has_scratch:
            area = plan.scratch
            place = f"{plus('shared', area.offset)} + (2 * group + turn % 2) * {area.bytes}"
            code.line(f"const unsigned scratch = {place};")
        if own.boxed_loads:
            share = plan.tiles.bytes // plan.template.groups
            code.line(f"const TileSlot tiles(shared, {plan.turns} * tile.number + turn);")
            code.line(f"const unsigned inputs = tiles.data + group * {share};")
            code.line("tiles.wait_until_full();")
        with self._loop("chunk", plan.step, own.chunk):
            folds.write(f"{plan.step} * step + chunk")
            self._write_chunk(addresses)
        for cells in self.cells:
            cells.end_step()
        if own.boxed_stores:
            code.line(f"outbox.seal(turn, {plan.turns});")
            self._write_box_stores()
        else:  # As in `seal`, the fence comes before the barrier.
            if own.boxed_loads:
                code.line("fence_for_tma();")
            if self.has_scratch:
                code.line("sync_group(group);")
        if own.boxed_loads:
            code.line("tiles.release();")
        for cells in self.cells:
            cells.after_barrier()

    def _write_box_stores(self) -> None:
        code, section = self.code, self.section
        with code.block("outbox.send([&]", end="});"):
            code.line("const int row = block_row, column = step_column;")
            guard = f"if ({section.axis} >= 0) " if section.start else ""
            for access in self.own.boxed_stores:
                box = plus("outputs", access.box_offset or 0)
                coordinates = section.coordinates(access)
                code.line(f"{guard}store_box({section.maps[access]}, {box}, {coordinates});")

    def _write_chunk(self, addresses: dict[Access, str]) -> None:
        code, own, section = self.code, self.own, self.section
        count = own.chunk // 4
        code.line(f"const int offset = {self.plan.step} * step + chunk;")
        if addresses:
            rows = ", ".join(section.inside("row", f"block_row + own_row({h})") for h in range(2))
            starts_before = str(own.column_start != 0).lower()
            fields = f"first_column, offset, {section.columns}, {starts_before}, {{{rows}}}"
            code.line(f"const Window window{{{fields}}};")
        for value, access in own.loads.items():
            name = section.declare(value, f"[2][{count}]")
            self._write_transfer(access, name, addresses)
            self.known[value] = f"{name}[h][k]"
        chunk = Chunk(section, self.known, own.results)
        outputs = []
        for _, access in own.stores:
            outputs.append(code.name(access.buffer.name))
            extents = f"[2][{count * access.values}]"
            code.line(f"{held_type(access.buffer.dtype)} {outputs[-1]}{extents};")
        for cells in self.cells:
            cells.begin_chunk()
        with chunk.elements() as scope:
            self._write_element(scope, outputs)
        for (_, access), name in zip(own.stores, outputs, strict=True):
            self._write_transfer(access, name, addresses)
        for cells in self.cells:
            cells.end_chunk()

    def _write_transfer(self, access: Access, array: str, addresses: dict[Access, str]) -> None:
        """Moves a fragment between `array` and a box, or global memory."""
        element = stored_type(access.buffer.dtype)
        if access.box_offset is not None:
            function, area = ("write_box", "outputs") if access.writes else ("read_box", "inputs")
            columns = "transposed" if access.is_transposed else self.plan.step
            shape = f"{element}, {columns}" + ", 2" * (access.values == 2)
            box, place = plus(area, access.box_offset), self.places[self._place_text(access)]
            self.code.line(f"{function}<{shape}>({array}, {box}, {place}, chunk);")
            return
        width = min(access.width(self.own.column_start), self.own.chunk // 4)
        function = f"load_fragment<{width}>"
        if access.writes:
            ragged = str(access.column.extent % width != 0).lower()
            function = f"store_fragment<{element}, {width}, {access.values}, {ragged}>"
        self.code.line(f"{function}({array}, {addresses[access]}, window);")

    def _write_element(self, scope: Scope, outputs: list[str]) -> None:
        code, own, section = self.code, self.own, self.section
        scope.compute(own.results)
        for (store, _), name in zip(own.stores, outputs, strict=True):
            places = ["k"] if len(store.values) == 1 else ["2 * k", "2 * k + 1"]
            for place, value in zip(places, store.values, strict=True):
                code.line(f"{name}[h][{place}] = {scope.known[value]};")
        for store in own.scatters:
            address = address_text(
                section.operands, store.buffer, store.address, scope.known, writes=True
            )
            for number, value in enumerate(store.values):
                arguments = f"{plus(address, number)}, {scope.known[value]}, {scope.in_bounds}"
                code.line(f"store_element({arguments});")
        for cells in self.cells:
            cells.take(scope.known[cells.cells.partial.value])
