"""Makes the copy of a Python function that is traced in its place."""

import contextlib
import functools
from types import CellType, CodeType, FunctionType
from typing import Any

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import hooks, trees
from cutlass_fuse.frontend.bytecode import names_in
from cutlass_fuse.frontend.locations import is_library
from cutlass_fuse.frontend.merging import UNSET
from cutlass_fuse.frontend.numbers import concrete
from cutlass_fuse.frontend.sources import rewritten
from cutlass_fuse.frontend.tracer import Tracer
from cutlass_fuse.frontend.values import Traced

_MODULE_NAMES = ("__builtins__", "__name__", "__package__", "__spec__")


class Functions:
    """Each copy has the rewritten code, and globals and cells that hold what `Outside` hands it."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._copies: dict[FunctionType, FunctionType] = {}
        # By the original's id: it, its stand-in, and what the stand-in held at first.
        self._namespaces: dict[int, tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = {}
        self._cells: dict[int, tuple[CellType, CellType, Any]] = {}

    def prepared(self, function: FunctionType) -> FunctionType:
        if "__cf__" in function.__globals__:  # It was defined within a copy.
            return function
        if function not in self._copies:
            self._copies[function] = self._copy(function)
        return self._copies[function]

    def _copy(self, function: FunctionType) -> FunctionType:
        outside, original = self._tracer.outside, function.__code__
        name = self._tracer.binder.refer(function)
        outside.watch(original, f"{name}.__code__", "code")
        code = rewritten(original, function.__globals__)
        if code is None:
            outside.blind_names(names_in(original).attributes | {"forward"})  # It may call a layer.
        cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
        copy = FunctionType(
            code or original,
            self._globals(function, code),
            function.__name__,
            function.__defaults__
            and outside.watch(function.__defaults__, f"{name}.__defaults__", "default"),
            tuple(
                self._cell(cells[name], name, function, blind=code is None)
                for name in (code or original).co_freevars
            ),
        )
        if function.__kwdefaults__:
            defaults = function.__kwdefaults__
            copy.__kwdefaults__ = outside.watch(defaults, f"{name}.__kwdefaults__", "default")
        return copy

    def _seen(self, value: Any, code: str, name: str, function: FunctionType, blind: bool) -> Any:
        if name in names_in(function.__code__).appended:
            return value
        seen = self._tracer.outside.watch(value, code, name)
        if blind:
            for leaf in trees.leaves(seen):
                if callable(leaf):
                    self._tracer.outside.blind(leaf)
            if isinstance(seen, FunctionType) and not is_library(seen.__globals__.get("__name__")):
                return functools.partial(hooks.call, seen)  # Its source may be there.
        return seen

    def _globals(self, function: FunctionType, rewrite: CodeType | None) -> dict[str, Any]:
        # The rewrite may reach statements that Python dropped from the original as unreachable.
        real, names = function.__globals__, names_in(rewrite or function.__code__)
        blind = rewrite is None
        if id(real) not in self._namespaces:
            first = {name: real[name] for name in _MODULE_NAMES if name in real} | {"__cf__": hooks}
            self._namespaces[id(real)] = real, dict(first), first
        _, stand_in, first = self._namespaces[id(real)]
        for name in sorted((names.read | names.appended) & real.keys()):
            if stand_in.get(name, UNSET) is first.get(name, UNSET) and name not in _MODULE_NAMES:
                code = self._tracer.outside.global_code(function, name)
                stand_in[name] = first[name] = self._seen(real[name], code, name, function, blind)
        return stand_in

    def _cell(self, cell: CellType, name: str, function: FunctionType, blind: bool) -> CellType:
        if id(cell) not in self._cells:
            self._cells[id(cell)] = cell, CellType(), UNSET
        _, stand_in, first = self._cells[id(cell)]
        if _contents(stand_in) is first and _contents(cell) is not UNSET:
            code = f"{self._tracer.binder.refer(cell)}.cell_contents"
            stand_in.cell_contents = self._seen(cell.cell_contents, code, name, function, blind)
            self._cells[id(cell)] = cell, stand_in, stand_in.cell_contents
        return stand_in

    def write_back(self) -> None:
        """Carries assignments to `global` and `nonlocal` variables over to the real ones."""
        for real, stand_in, first in self._namespaces.values():
            for name, value in stand_in.items():
                if value is not first.get(name, UNSET):
                    real[name] = _storable(value)
        for cell, cell_stand_in, value in self._cells.values():
            if _contents(cell_stand_in) is not value:
                cell.cell_contents = _storable(_contents(cell_stand_in))


def _contents(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return UNSET


def _storable(value: Any) -> Any:
    if any(isinstance(leaf, Traced) for leaf in trees.leaves(value)):
        raise FusionError(
            "a fused function cannot store a tensor in a `global` or `nonlocal` variable",
            hint="return it instead",
        )
    return trees.map_leaves(concrete, value)
