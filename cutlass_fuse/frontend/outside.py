"""All that a function reads from outside itself. Each read leaves a guard, or becomes an input."""

import functools
import keyword
import sys
from collections import deque
from collections.abc import Mapping
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import trees
from cutlass_fuse.frontend.binding import Argument, Captured, Path, Source
from cutlass_fuse.frontend.bytecode import names_in
from cutlass_fuse.frontend.locations import is_library
from cutlass_fuse.frontend.numbers import HostNumber, example_of, is_number
from cutlass_fuse.frontend.tracer import Operand, Tracer, tracing
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.specs import TensorSpec

_MAX_DEPTH = 32  # attributes in a chain; a property may make new objects without end
_COLLECTIONS = (list, dict, deque, MappingProxyType)
# Python calls these by itself, where rewritten code has no hook.
_IMPLICIT_METHODS = (
    "__iter__", "__len__", "__contains__", "__bool__", "__int__", "__float__", "__index__",
    "__add__", "__sub__", "__mul__", "__truediv__", "__matmul__", "__pow__", "__neg__",
    "__radd__", "__rsub__", "__rmul__", "__rtruediv__", "__rmatmul__", "__rpow__",
)  # fmt: skip
_PLAIN = (int, float, str, bytes, np.generic, range, slice, set, frozenset)


def is_torch_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def is_users_instance(value: object) -> bool:
    return is_torch_module(value) or not is_library(type(value).__module__)


def _is_method(value: object) -> bool:
    return isinstance(value, MethodType) or "__func__" in getattr(value, "__dict__", ())


class Outside:
    """Hands the function its arguments, globals and attributes.

    Rewritten code reports each attribute that it reads. Other code cannot, so it is `blind`:
    whatever it might reach by the names in its bytecode is pinned when tracing ends.
    """

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._binder = tracer.binder
        self._watched: dict[str, Any] = {}  # by the code that reads it
        self._objects: dict[int, Any] = {}  # what outlives the call, by id
        self._made: dict[int, Any] = {}  # instances made during the call, by id
        self._lifted: dict[int, Traced] = {}
        self._arrays: list[tuple[Any, bytes]] = []
        self._blind_names: set[str] = set()
        self._pinned: set[object] = set()

    def argument(self, value: Any, code: str, path: Path, name: str) -> Any:
        """The caller has keyed its cache on the structure, types and shapes of the arguments."""
        if spec := self._tracer.describe(value):
            return self._tensor(spec, Argument(path), code, value, name)
        if is_number(value) and not isinstance(value, bool | np.bool_):
            plain = f"{code}.item()" if isinstance(value, np.generic) else code
            number = HostNumber(example_of(value), plain, {path: value})
            number.label = name
            return number
        entries = trees.children(value)
        if entries is None:  # A cached trace must not keep a model, and its weights, alive.
            self._binder.hold_weakly(getattr(value, "__self__", value))
            return self.adopt(value)
        items = [
            self.argument(item, self._item(code, key), (*path, key), f"{name}_{key}")
            for key, item in entries
        ]
        return self.adopt(trees.rebuild(value, items))

    def _item(self, code: str, key: object) -> str:
        return f"{code}[{key if type(key) is int else self._binder.refer(key)}]"

    def _tensor(self, spec: TensorSpec, source: Source, code: str, value: Any, name: str) -> Traced:
        tracer = self._tracer
        if tracer.example is None or (spec.shape and not tracer.example_has_axes):
            tracer.example_has_axes = bool(spec.shape)
            tracer.example = value
        operand = Operand(source, code, value)
        return Traced(tracer.input(spec.dtype, spec.shape, name, operand), owner=name)

    def _captured(self, spec: TensorSpec, code: str, value: Any, name: str) -> Traced:
        found, refer = self._binder.let(code), self._binder.refer
        with tracing(None):
            shape, dtype = refer(value.shape), refer(value.dtype)
        self._binder.require(f"{found}.shape == {shape} and {found}.dtype == {dtype}")
        return self._tensor(spec, Captured(name), found, value, name)

    def lift(self, value: Any) -> Any:
        """A tensor of unknown origin as an input, which refers to that very tensor."""
        if id(value) not in self._lifted:
            spec = self._tracer.describe(value)
            if spec is None:
                return value
            if isinstance(value, np.ndarray):
                self._arrays.append((value, value.tobytes()))
            code = self._binder.refer(value)
            self._lifted[id(value)] = self._captured(spec, code, value, "captured")
        return self._lifted[id(value)]

    def adopt(self, value: Any) -> Any:
        """Notes that `value` outlives the call, so that reads of its attributes need guards."""
        if id(value) not in self._objects and not isinstance(value, (*_PLAIN, type(None))):
            self._objects[id(value)] = value
            if _is_method(value):
                self.adopt(value.__self__)
            elif isinstance(value, functools.partial):
                self.adopt(value.func)
            elif is_torch_module(value) and hasattr(value, "__getitem__"):
                # Sequential and its kin are read by iteration.
                owner = self._binder.refer(value)
                self._pin(self._read(value, "_parameters"), f"{owner}._parameters")
                for _, layer, code in self._guard(
                    self._read(value, "_modules"), f"{owner}._modules"
                ):
                    self._guard(layer, code)
            elif isinstance(value, _COLLECTIONS) and not trees.is_container(value):
                items = ".items()" if isinstance(value, Mapping) else ""
                contents = list(value.items() if isinstance(value, Mapping) else value)
                self._pin(contents, f"list({self._binder.refer(value)}{items})")
            elif is_users_instance(value):
                for name in _IMPLICIT_METHODS:
                    if isinstance(method := getattr(type(value), name, None), FunctionType):
                        self.blind(method)
        return value

    def _read(self, owner: Any, name: str) -> Any:
        with tracing(None):  # A property runs on real tensors, now and on each call.
            value = getattr(owner, name)
        if self._binder.holds_weakly(owner):
            for leaf in trees.leaves(value):
                self._binder.hold_weakly(leaf)
        return value

    def note_made(self, value: Any) -> None:
        self._made[id(value)] = value

    def owns(self, value: Any) -> bool:
        """Whether `value` may change between calls."""
        if isinstance(value, ModuleType):
            return not is_library(value.__name__)
        if isinstance(value, type):
            return not is_library(value.__module__)
        if id(value) in self._objects:
            return True
        local = id(value) in self._made or isinstance(value, tuple)
        return not local and is_users_instance(value)

    def watch(self, value: Any, code: str, name: str) -> Any:
        """What the function sees of `value`, which `code` reads again on each call."""
        if code not in self._watched:
            self._watched[code] = self._watch(value, code, name)
        return self._watched[code]

    def _watch(self, value: Any, code: str, name: str) -> Any:
        if isinstance(value, Traced | HostNumber):
            return value
        if spec := self._tracer.describe(value):
            return self._captured(spec, code, value, name)
        entries = self._guard(value, code)
        if not entries:
            return value
        items = [self.watch(item, inner, f"{name}_{key}") for key, item, inner in entries]
        if all(new is old for new, (_, old, _) in zip(items, entries, strict=True)):
            return value
        return self.adopt(trees.rebuild(value, items))

    def _guard(self, value: Any, code: str) -> list[tuple[Any, Any, str]]:
        """Guards all but the items of a container, and gives each one's key, value and code."""
        binder = self._binder
        self.adopt(value)
        entries = trees.children(value)
        if isinstance(value, set):
            binder.require(f"{code} == {binder.refer(set(value))}")
        elif isinstance(value, _PLAIN):
            binder.require_same(code, value)
        elif _is_method(value):
            found = binder.let(code)
            for part in ("__func__", "__self__"):
                binder.require(f"{found}.{part} is {binder.refer(getattr(value, part))}")
        elif entries is None:
            # Each read of a builtin method, or of a device, makes a new one.
            fresh = hasattr(type(value), "__self__") or type(value).__name__ == "device"
            binder.require(f"{code} {'==' if fresh else 'is'} {binder.refer(value)}")
        else:
            found = binder.let(code)
            if isinstance(value, dict):
                binder.require(f"list({found}) == {binder.refer(list(value))}")
            binder.require(f"type({found}) is {binder.refer(type(value))}")
            binder.require(f"len({found}) == {len(entries)}")
            if len(entries) > 16 and all(isinstance(item, _PLAIN) for _, item in entries):
                copy = trees.rebuild(value, [item for _, item in entries])
                binder.require(f"{found} == {binder.refer(copy)}")
                return []
            return [(key, item, self._item(found, key)) for key, item in entries]
        return []

    def attribute(self, owner: Any, name: str) -> Any:
        if not self.owns(owner) or trees.is_container(owner):  # A container's items are watched.
            return getattr(owner, name)
        try:
            value = self._read(owner, name)
        except AttributeError:
            refer = self._binder.refer
            self._binder.require(f"not hasattr({refer(owner)}, {refer(name)})")
            raise
        return self.watch(value, self._attribute(owner, name), name)

    def _attribute(self, owner: Any, name: str) -> str:
        refer = self._binder.refer
        if is_torch_module(owner):  # Its `__getattr__` takes a microsecond.
            for table in ("_parameters", "_buffers", "_modules"):
                if name in vars(owner).get(table, ()):
                    return f"{refer(owner)}.{table}[{refer(name)}]"
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return f"{refer(owner)}.{name}"
        return f"getattr({refer(owner)}, {refer(name)})"

    def repeat(self, function: Any, *args: Any) -> Any:
        """Calls a function that only reads, such as a lookup, now and on each call."""
        with tracing(None):
            value = function(*args)
        refer = self._binder.refer
        name = str(args[-1]) if args else "captured"
        return self.watch(value, f"{refer(function)}({', '.join(map(refer, args))})", name)

    def blind(self, value: Any) -> None:
        """Notes a function or class that will run without being rewritten."""
        self._pin(value, self._binder.refer(value))

    def blind_names(self, names: frozenset[str]) -> None:
        self._blind_names |= {name for name in names if not name.startswith("__")}

    def _pin(self, value: Any, code: str) -> None:
        """Guards `value` itself, since blind code has not been given a stand-in for it."""
        if code in self._pinned or isinstance(value, Traced | HostNumber):
            return
        self._pinned.add(code)
        refer = self._binder.refer
        if hasattr(type(value), "shape") and not isinstance(value, np.generic | type):
            self._binder.require(f"{code} is {refer(value)}")
            if isinstance(value, np.ndarray):  # Its arithmetic goes unseen, unlike torch's.
                self._binder.require(f"{refer(value)}.tobytes() == {refer(value.tobytes())}")
            return
        for _, item, inner in self._guard(value, code):
            self._pin(item, inner)
        if id(value) not in self._pinned:
            self._pinned.add(id(value))
            self._pin_code(value)

    def _pin_code(self, value: Any) -> None:
        refer = self._binder.refer
        if isinstance(value, FunctionType) and not is_library(value.__globals__.get("__name__")):
            if value.__globals__.get("__name__", "").startswith("torch."):  # a layer's method
                if value.__name__ == "forward":
                    self.blind_names(names_in(value.__code__).attributes)
            elif "__cf__" not in value.__globals__:
                for name in sorted(names_in(value.__code__).read & value.__globals__.keys()):
                    self._pin(value.__globals__[name], self.global_code(value, name))
                for cell in value.__closure__ or ():
                    self._pin(cell.cell_contents, f"{refer(cell)}.cell_contents")
                for name in ("__code__", "__defaults__", "__kwdefaults__"):
                    self._pin(getattr(value, name), f"{refer(value)}.{name}")
                self.blind_names(names_in(value.__code__).attributes)
        elif isinstance(value, type) and not is_library(value.__module__):
            bases = [base for base in value.__mro__ if not base.__module__.startswith("torch.")]
            for name, member in (member for base in bases for member in vars(base).items()):
                if isinstance(member, property):
                    self.blind(member.fget)
                elif name.startswith("__") and isinstance(member, FunctionType):
                    self.blind(member)
        elif isinstance(value, MethodType | functools.partial):
            inner = "func" if isinstance(value, functools.partial) else "__func__"
            self.blind(getattr(value, inner))
        elif is_torch_module(value):
            self._blind_names.add("forward")
        elif hasattr(value, "__wrapped__"):
            self.blind(value.__wrapped__)
        elif callable(value) and is_users_instance(value):
            self._blind_names.add("__call__")

    def global_code(self, function: FunctionType, name: str) -> str:
        return f"{self._binder.refer(function.__globals__)}[{name!r}]"

    def settle(self) -> None:
        """Ends the trace: pins what blind code may have read."""
        if any(array.tobytes() != before for array, before in self._arrays):
            raise FusionError(
                "a NumPy array was changed in place after a traced operation had read it",
                hint="write it out of place, as in `a = a * 2`",
            )
        done: set[tuple[int, str]] = set()
        for _ in range(_MAX_DEPTH if self._blind_names else 0):
            names = sorted(self._blind_names)
            owners = [x for x in self._objects.values() if self.owns(x) and _holds_settings(x)]
            pending = [(x, name) for x in owners for name in names if (id(x), name) not in done]
            for owner, name in pending:
                done.add((id(owner), name))
                try:
                    value = self._read(owner, name)
                except Exception:  # Blind code may never have asked for it.
                    continue
                self._pin(value, self._attribute(owner, name))
        for owner in filter(_holds_settings, self._objects.values() if done else ()):
            if self.owns(owner) and hasattr(owner, "__dict__"):  # It may gain an attribute.
                refer = self._binder.refer
                missing = self._blind_names - vars(owner).keys()
                self._binder.require(f"{refer(owner)}.__dict__.keys().isdisjoint({refer(missing)})")


def _holds_settings(value: Any) -> bool:
    plain = isinstance(value, ModuleType | type) or type(value).__name__.endswith("Namespace")
    return plain or is_users_instance(value)
