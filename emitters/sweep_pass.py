"""The body of one pass: its loops over a row, the merging of their folds, and its stores."""

from collections.abc import Iterator
from contextlib import contextmanager

from cutlass_fuse.dtypes import DType
from cutlass_fuse.emitters.code import Code, held_type, stored_type
from cutlass_fuse.emitters.expressions import Scope, cast_text
from cutlass_fuse.emitters.indices import address_text
from cutlass_fuse.emitters.operands import Operands
from cutlass_fuse.emitters.sweep_layout import Access, Loop, plan_loops, plan_teams, store_inputs
from cutlass_fuse.ir.index import Role, Variable
from cutlass_fuse.ir.nodes import Val
from cutlass_fuse.ir.program import Fold, Load, Pass, Store


def write_pass(code: Code, operands: Operands, work: Pass, threads: int, sm_count: int) -> int:
    """Writes statements that do the share of the unsigned `block`. Returns how many there are."""
    loops = plan_loops(work)
    if not loops:  # Single elements are quicker as one long row.
        work = Pass(Variable(Role.ROW, 1), work.row, work.row_stores)
        loops = plan_loops(work)
    teams = plan_teams(work.row, loops, threads, sm_count)
    settings = {
        "rows": work.row.extent,
        "team_bits": teams.size.bit_length() - 1,
        "spacing_bits": teams.spacing.bit_length() - 1,
    }
    arguments = [operands.number(name, value) for name, value in settings.items()]
    has_folds = any(loop.folds for loop in loops)
    arguments.append("1" if has_folds else operands.number("teams_per_row", teams.per_row))
    code.line(f"const cutfuse::Team<{threads}> team(block, {', '.join(arguments)});")
    row = Scope(code, operands, {work.row: "team.row"}, "team.has_row")
    for loop in loops:
        _LoopWriter(row, loop).write()
    if work.row_stores:
        with code.block("if (team.leads())"):
            leader = Scope(code, operands, row.known)
            for store, text in _stored_values(leader, work.row_stores).items():
                _store_element(leader, store, text)
    return teams.blocks


def _stored_values(scope: Scope, stores: list[Store]) -> dict[Store, str]:
    """Computes all that the stores need, before any of them can overwrite an input."""
    scope.compute(store_inputs(stores))
    texts = {}
    for store in stores:
        (value,) = store.values  # Only epilogues store pairs.
        text, held = scope.known[value], store.buffer.dtype.compute
        texts[store] = text if value.dtype.compute is held else cast_text(text, value.dtype, held)
    return texts


def _store_element(scope: Scope, store: Store, text: str) -> None:
    address = address_text(scope.operands, store.buffer, store.address, scope.known, writes=True)
    scope.code.line(f"cutfuse::store_element({address}, {text});")


def _folded_type(fold: Fold) -> str:
    """Reducers take float, int and long long."""
    held = fold.inputs[0].dtype.compute
    return held_type(held if held.itemsize >= 4 else DType.i32)


class _LoopWriter:
    """Writes one loop into the scope of its row, and leaves the results of its folds there."""

    def __init__(self, row: Scope, loop: Loop) -> None:
        self.row, self.loop = row, loop
        self.code, self.operands = row.code, row.operands
        self.reducers = {fold: self.code.name(fold.kind) for fold in loop.folds}

    def write(self) -> None:
        code, loop = self.code, self.loop
        self.row.compute(loop.invariants)
        for fold, reducer in self.reducers.items():
            code.line(f"cutfuse::{fold.kind.capitalize()}<{_folded_type(fold)}> {reducer};")
        extent = self.operands.number("columns", loop.variable.extent, key=loop.variable)
        self._walk(f"vectors<{loop.width}, {loop.steps}>({extent})", loop.width, loop.steps)
        if loop.width > 1:  # Written even where it is empty, so that other sizes share the kernel.
            self._walk(f"leftovers<{loop.width}>({extent})", 1, 1)
        for fold, reducer in self.reducers.items():
            value = fold.output
            method = "position" if fold.kind in ("argmax", "argmin") else "result"
            name = self.row.known[value] = code.name(value.label or f"row_{fold.kind}")
            code.line(f"const {held_type(value.dtype)} {name} = team.merge({reducer}).{method}();")

    def _walk(self, call: str, width: int, steps: int) -> None:
        code = self.code
        walk = code.name("walk")
        code.line(f"const cutfuse::Walk {walk} = team.{call};")
        code.line("#pragma unroll 1")
        header = f"unsigned first = {walk}.start; first < {walk}.stop; first += {walk}.advance"
        with code.block(f"for ({header})"):
            # A store might overwrite an input, so the compiler cannot issue loads early itself.
            loaded = self._load(walk, width, steps)
            with self._each_step(walk, steps), code.block("if (inside)"):
                self._compute(loaded, width)

    @contextmanager
    def _each_step(self, walk: str, steps: int) -> Iterator[None]:
        with self.code.unrolled("step", steps):
            self.code.line(f"const int column = first + step * {walk}.step;")
            self.code.line(f"const bool inside = unsigned(column) < {walk}.stop;")
            yield

    def _sources(self, column: str) -> dict[Variable | Val, str]:
        return {**self.row.known, self.loop.variable: column}

    def _load(self, walk: str, width: int, steps: int) -> dict[Variable | Val, str]:
        """Issues the loads of all steps. Returns the C++ of each at `step` and element `i`."""
        code, variable = self.code, self.loop.variable
        texts: dict[Variable | Val, str] = {}
        together: list[str] = []
        singly: list[str] = []

        def statement(load: Load, target: str, count: int, column: str) -> str:
            address = address_text(self.operands, load.buffer, load.address, self._sources(column))
            return f"{target} = cutfuse::load_packed<{count}>({address}, inside);"

        for load in self.loop.loads:
            access = Access(load.buffer, load.address)
            name = code.name(load.output.label or load.buffer.name)
            is_vector = access.is_vector(variable, width)
            count = width if is_vector else 1
            declaration = (
                f"cutfuse::Packed<{stored_type(load.buffer.dtype)}, {count}> {name}[{steps}]"
            )
            if is_vector or width == 1 or access.run_step(variable, width) == 0:
                together.append(statement(load, f"{name}[step]", count, "column"))
                texts[load.output] = f"{name}[step][{'i' if is_vector else 0}]"
            else:
                declaration += f"[{width}]"
                singly.append(statement(load, f"{name}[step][i]", 1, "(column + i)"))
                texts[load.output] = f"{name}[step][i][0]"
            code.line(f"{declaration};")
        if texts:
            with self._each_step(walk, steps):
                for line in together:
                    code.line(line)
                if singly:
                    with code.unrolled("i", width):
                        for line in singly:
                            code.line(line)
        return texts

    def _compute(self, loaded: dict[Variable | Val, str], width: int) -> None:
        """The elements of one step."""
        code, loop = self.code, self.loop
        items = {fold: code.name("items") for fold in loop.folds}
        for fold, name in items.items():
            code.line(f"cutfuse::Item<{_folded_type(fold)}> {name}[{width}];")
        vectors = {
            store: code.name(store.buffer.name)
            for store in loop.stores
            if (access := Access(store.buffer, store.address)) in loop.accesses
            and width > 1
            and access.is_vector(loop.variable, width)
        }
        for store, name in vectors.items():
            code.line(f"{held_type(store.buffer.dtype)} {name}[{width}];")

        with code.unrolled("i", width):
            element = Scope(code, self.operands, self._sources("(column + i)") | loaded)
            for fold, name in items.items():
                (text,) = element.compute(fold.inputs)
                code.line(f"{name}[i] = {{{text}, column + i, true}};")
            for store, text in _stored_values(element, loop.stores).items():
                if store in vectors:
                    code.line(f"{vectors[store]}[i] = {text};")
                else:
                    _store_element(element, store, text)

        for fold, name in items.items():
            code.line(f"{self.reducers[fold]}.fold({name});")
        for store, name in vectors.items():
            sources = self._sources("column")
            address = address_text(self.operands, store.buffer, store.address, sources, writes=True)
            packed = f"Packed<{stored_type(store.buffer.dtype)}, {width}>"
            code.line(f"cutfuse::store_packed({address}, cutfuse::{packed}::of({name}));")
