"""Makes the copy of a Python function that is traced in its place."""

import builtins
import contextlib
import functools
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import hooks, proxies, trees
from cutlass_fuse.frontend.bytecode import names_in
from cutlass_fuse.frontend.constants import is_library_code, is_unique, is_value
from cutlass_fuse.frontend.merging import UNSET
from cutlass_fuse.frontend.numbers import concrete
from cutlass_fuse.frontend.sources import traceable
from cutlass_fuse.frontend.tracer import Tracer, tracing
from cutlass_fuse.frontend.values import Traced

_MODULE_NAMES = ("__name__", "__package__", "__spec__")


class _Globals(dict[str, Any]):
    """The builtins of a copy. Its own globals start empty, so Python asks here for each name."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        self._read = read

    def __missing__(self, name: str) -> Any:
        value = self._read(name)
        if value is UNSET:
            raise KeyError(name)
        return value


class Functions:
    """Each copy has code with hooks, and globals and cells that hold what `Outside` hands it."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._copies: dict[FunctionType, FunctionType] = {}
        self._namespaces: dict[int, dict[str, Any]] = {}  # by the id of the real one
        self._cells: dict[int, tuple[str, CellType]] = {}  # the same, with the code that finds it
        self._logs: set[str] = set()
        # For each `global` or `nonlocal` variable: its name, first value, getter and real setter.
        self._assigned: dict[object, tuple[str, Any, Callable[[], Any], Callable[[Any], None]]] = {}

    def prepared(self, function: FunctionType) -> FunctionType:
        if self._tracer.scopes:
            self._tracer.changes.enter(function.__code__)
        if "__cf__" in function.__globals__:  # It was defined within a copy.
            return function
        if function not in self._copies:
            self._copies[function] = self._copy(function)
        return self._copies[function]

    def _copy(self, function: FunctionType) -> FunctionType:
        binder, outside, original = self._tracer.binder, self._tracer.outside, function.__code__
        origin, is_fixed = outside.origin(function), is_unique(function)
        code = origin.code if origin else binder.refer(function)
        if not is_fixed:
            same_code = f"{code}.__code__ is {binder.refer(original)}"
            if not binder.is_constant(code):
                same_code += f" and {code}.__globals__ is {binder.refer(function.__globals__)}"
            binder.require(same_code, function.__name__)

        def defaults(field: str) -> Any:
            value = getattr(function, field)
            if not value or (is_fixed and is_value(tuple(trees.leaves(value)))):
                return value
            return outside.watch(value, f"{code}.{field}", "default")

        cells = {
            name: self._cell(function, name, cell, f"{code}.__closure__[{position}]")
            for position, (name, cell) in enumerate(
                zip(original.co_freevars, function.__closure__ or (), strict=True)
            )
        }
        hooked = traceable(original, function.__globals__)
        closure = tuple(cells[name] for name in hooked.co_freevars)
        namespace = self._globals(function)
        copy = FunctionType(hooked, namespace, function.__name__, defaults("__defaults__"), closure)
        copy.__kwdefaults__ = proxies.as_dict(defaults("__kwdefaults__"))
        return copy

    def _globals(self, function: FunctionType) -> dict[str, Any]:
        real, names = function.__globals__, names_in(function.__code__)
        if id(real) not in self._namespaces:
            is_library = is_library_code(function)
            reader = _Globals(lambda name: self._global(real, name, is_library))
            own = {"__builtins__": reader, "__cf__": hooks}
            self._namespaces[id(real)] = {
                key: real[key] for key in _MODULE_NAMES if key in real
            } | own
        namespace = self._namespaces[id(real)]
        self._logs = (self._logs | names.appended) - names.read
        for name in sorted(names.assigned - set(function.__code__.co_freevars)):
            if (id(real), name) not in self._assigned:
                first = self._global(real, name, False)
                if name in real:
                    namespace[name] = first
                getter = functools.partial(namespace.get, name, UNSET)
                setter = functools.partial(real.__setitem__, name)
                self._assigned[id(real), name] = name, getter(), getter, setter
        return namespace

    def _global(self, real: dict[str, Any], name: str, is_library: bool) -> Any:
        binder, shared = self._tracer.binder, vars(builtins)
        value = real.get(name, shared.get(name, UNSET))
        if type(value).__name__ == "lazy_import":  # Python 3.15 imports it at its first use.
            with tracing(None):
                value = real[name] = value.resolve()
        if name in ("__build_class__", "__import__") or (is_library and _is_definition(value)):
            return value
        code = f"{binder.refer(real)}[{name!r}]"
        if name not in real:  # A global may come to hide the builtin.
            builtin = f"{binder.refer(shared)}.get({name!r}, {binder.refer(UNSET)})"
            code = f"({code} if {name!r} in {binder.refer(real)} else {builtin})"
        if value is UNSET:
            binder.require(f"{code} is {binder.refer(UNSET)}", name)
            return value
        return self._variable(value, code, name, name in self._logs)

    def _variable(self, value: Any, code: str, name: str, is_log: bool) -> Any:
        outside = self._tracer.outside
        return (outside.log if is_log and type(value) is list else outside.watch)(value, code, name)

    def _cell(self, function: FunctionType, name: str, cell: CellType, code: str) -> CellType:
        binder, names = self._tracer.binder, names_in(function.__code__)
        if binder.is_constant(code.partition(".")[0]):
            code = binder.refer(cell)
        if id(cell) not in self._cells:
            stand_in = CellType()
            self._cells[id(cell)] = code, stand_in
            if _contents(cell) is not UNSET:
                contents, is_log = f"{code}.cell_contents", name in names.appended
                stand_in.cell_contents = self._variable(cell.cell_contents, contents, name, is_log)
        first_code, stand_in = self._cells[id(cell)]
        if code != first_code:
            binder.require(f"{code} is {first_code}", name)
        if name in names.assigned and id(cell) not in self._assigned:
            getter = functools.partial(_contents, stand_in)
            setter = functools.partial(setattr, cell, "cell_contents")
            self._assigned[id(cell)] = name, getter(), getter, setter
        return stand_in

    @property
    def has_assigned(self) -> bool:
        """Whether a variable now differs from the real one, which code without hooks would see."""
        return any(getter() is not first for _, first, getter, _ in self._assigned.values())

    def write_back(self) -> None:
        """Carries assignments to `global` and `nonlocal` variables over to the real ones."""
        for name, first, getter, setter in self._assigned.values():
            value = getter()
            if value is first:
                continue
            if value is UNSET or any(isinstance(leaf, Traced) for leaf in trees.leaves(value)):
                raise FusionError(
                    f"a fused function cannot store a tensor in `{name}`, or delete it",
                    hint="it is a `global` or `nonlocal` variable; return the value instead",
                )
            value = trees.map_leaves(concrete, value)
            if not (is_value(value) and repr(value) == repr(first)):
                setter(value)
                self._tracer.binder.require("False", name)  # Only tracing assigns it.

    def clear(self) -> None:
        vars(self).clear()


def _is_definition(value: object) -> bool:
    """A library's functions, classes and imports stay, unlike its flags."""
    return is_unique(value) and (callable(value) or isinstance(value, ModuleType))


def _contents(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return UNSET
