"""All that a function reads from outside itself. Each read leaves a guard, or becomes an input.

An object is known by its origin: the code that finds it again on each call, starting from the
arguments, the function or a module. Guards check its type and what was read from it, but not which
object it is. So a trace keeps no object alive, and serves any other that reads the same.
"""

import enum
import keyword
import marshal
import sys
from collections.abc import Callable
from types import (
    BuiltinMethodType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import trees
from cutlass_fuse.frontend.binding import Argument, Captured, Path, Source
from cutlass_fuse.frontend.constants import (
    holds_its_instance,
    is_constant,
    is_keyed_by_value,
    is_python_class,
    is_torch_module,
    is_unique,
    is_value,
)
from cutlass_fuse.frontend.numbers import HostNumber, concrete, example_of, is_number
from cutlass_fuse.frontend.tracer import Operand, Tracer, is_under_no_grad, tracing
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.specs import TensorSpec

_MANY_ITEMS = 16
_SCALARS = frozenset({bool, int, float, str})


class Origin(NamedTuple):
    code: str
    real: Any
    seen: Any  # what the function is given: the real object, or a stand-in


class LazyDict:
    """Stands for a dict, such as `sys.modules`, that is guarded one read at a time."""

    __slots__ = ()


def unbound(function: Any) -> Any:
    """The C method that `function` binds: `dict.get` for `table.get`. Otherwise None."""
    if isinstance(function, BuiltinMethodType | MethodWrapperType):
        owner = function.__self__
        for base in type(owner).__mro__:
            method = vars(base).get(function.__name__)
            is_method = isinstance(method, MethodDescriptorType | WrapperDescriptorType)
            if is_method and method.__get__(owner, type(owner)) == function:  # type: ignore[union-attr]
                return method
    return None


def _is_computed(owner: Any, name: str) -> bool:
    """Whether reading the attribute runs a property, or a `__getattr__` other than a layer's."""
    kind = type(owner)
    member = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    if member is not None:
        return isinstance(member, property) or _is_python(member, "__get__")
    if kind.__dictoffset__ and name in vars(owner):
        return False
    is_layers = is_torch_module(owner) and kind.__getattr__.__module__ == "torch.nn.modules.module"
    return _is_python(owner, "__getattr__") and not is_layers


def _is_python(value: object, method: str) -> bool:
    return isinstance(getattr(type(value), method, None), FunctionType)


def _without_gradients(read: Callable[[], Any]) -> Any:
    with sys.modules["torch"].no_grad():
        return read()


class Outside:
    """Hands the function its arguments, and whatever it reaches from those and from its globals."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._binder = tracer.binder
        self._watched: dict[str, Any] = {}  # by the code that reads it
        self._origins: dict[int, Origin] = {}  # by the id of the object, and of its stand-in
        self._lifted: dict[int, Traced] = {}
        self._arrays: list[tuple[Any, bytes]] = []
        self._logs: dict[int, list[Any]] = {}

    def origin(self, value: Any) -> Origin | None:
        """None for a constant, and for what the function has made."""
        return self._origins.get(id(value))

    def real(self, value: Any) -> Any:
        origin = self._origins.get(id(value))
        return value if origin is None else origin.real

    def is_opaque(self, value: Any) -> bool:
        """Whether reads of it need guards. A container's items are watched as soon as it is."""
        if isinstance(value, ModuleType | type | enum.Enum):
            return self._tracer.changes.age(value) is None
        is_watched = trees.is_container(value) or isinstance(value, Traced)
        return id(value) in self._origins and not is_watched

    def keep(self, function: Any) -> Any:
        """The function that is traced, which is the same on each call."""
        if isinstance(function, MethodType):
            return MethodType(self.keep(function.__func__), self.keep(function.__self__))
        code = self._binder.refer(function)
        if type(function) is FunctionType:  # Nothing can change its type.
            return function if is_unique(function) else self._adopt(function, code)
        return self.watch(function, code, "self")

    def pin(self, function: Any) -> None:
        """Requires this very function, since nothing guards what it reads from its closure."""
        origin = self.origin(function)
        if origin is not None and not self._binder.is_constant(origin.code):
            self._binder.require(f"{origin.code} is {self._binder.refer(origin.real)}")

    def _adopt(self, value: Any, code: str, seen: Any = None) -> Any:
        seen = value if seen is None else seen
        origin = Origin(code, value, seen)
        self._origins[id(seen)] = origin
        if not isinstance(seen, Traced):  # Each read of a tensor is an input of its own.
            self._origins[id(value)] = origin
        return seen

    def argument(self, value: Any, code: str, path: Path, name: str) -> Any:
        """The caller has keyed its cache on the structure, types and shapes of the arguments."""
        if spec := self._tracer.describe(value):
            return self._tensor(spec, Argument(path), code, value, name)
        if is_keyed_by_value(value):
            return value
        if is_number(value) and not isinstance(value, enum.Enum):
            plain = f"{code}.item()" if isinstance(value, np.generic) else code
            number = HostNumber(example_of(value), plain, {path: value}, type(value))
            number.label = name
            return number
        entries = trees.children(value)
        if entries is None:
            return self.watch(value, code, name)
        items = [
            self.argument(item, self._item(code, key), (*path, key), f"{name}_{key}")
            for key, item in entries
        ]
        copy = trees.rebuild(value, items)
        if not is_constant(copy):
            self._origins[id(copy)] = Origin(code, value, copy)
        return copy

    def _item(self, code: str, key: object) -> str:
        return f"{code}[{key if type(key) is int else self._binder.refer(key)}]"

    def _tensor(self, spec: TensorSpec, source: Source, code: str, value: Any, name: str) -> Traced:
        found = self._tracer.tensor_input(spec, name, Operand(source, code, value))
        tensor: Traced = self._adopt(value, code, Traced(found, owner=name))
        return tensor

    def _captured(self, spec: TensorSpec, code: str, value: Any, name: str) -> Traced:
        found, refer = self._binder.let(code), self._binder.refer
        with tracing(None):
            shape, dtype = refer(value.shape), refer(value.dtype)
        self._binder.require(f"{found}.shape == {shape} and {found}.dtype == {dtype}")
        return self._tensor(spec, Captured(name), found, value, name)

    def lift(self, value: Any, is_new: bool = False) -> Any:
        """A real tensor that was made while tracing, as an input that the trace keeps."""
        if id(value) not in self._lifted:
            spec = self._tracer.describe(value)
            if spec is None:
                return value
            if isinstance(value, np.ndarray):
                self._arrays.append((value, value.tobytes()))
            elif not is_new and type(value).__module__.startswith("torch"):
                raise FusionError(
                    "a tensor has come from outside by a way that later calls cannot check",
                    hint="pass it as an argument",
                )
            code = self._binder.refer(value)
            self._lifted[id(value)] = self._tensor(
                spec, Captured("captured"), code, value, "captured"
            )
        return self._lifted[id(value)]

    def log(self, value: list[Any], code: str, name: str) -> Any:
        """A list that is only appended to. Like a `print`, that happens only while tracing."""
        if id(value) in self._origins:
            return self.watch(value, code, name)
        return self._logs.setdefault(id(value), value)

    def watch(self, value: Any, code: str, name: str) -> Any:
        """What the function sees of `value`, which `code` reads again on each call."""
        if code not in self._watched:
            self._watched[code] = self._watch(value, code, name)
        return self._watched[code]

    def _watch(self, value: Any, code: str, name: str) -> Any:
        binder = self._binder
        if isinstance(value, Traced | HostNumber):  # It has escaped, and says so when it is used.
            return value
        if spec := self._tracer.describe(value):
            return self._captured(spec, code, value, name)
        if is_unique(value):  # Each read of a C class method makes a new one.
            test = "==" if isinstance(value, BuiltinMethodType) else "is"
            binder.require(f"{code} {test} {binder.refer(value)}", name)
            return value
        if is_value(value):
            binder.require_same(code, value, name)
            if getattr(value, "__dict__", None) and isinstance(value, int | float | str):
                self._adopt(value, binder.let(code))
            return value
        if id(value) in self._logs:
            raise FusionError(
                f"a fused function cannot both append to `{name}` and read it",
                hint="its Python runs only while it is traced; return the value, and store it then",
            )
        if origin := self._origins.get(id(value)):
            binder.require(f"{code} is {origin.code}", name)
            return origin.seen
        if holds_its_instance(type(value)):
            binder.refer_weakly(type(value))
        found = binder.require_type(code, type(value), name)
        if isinstance(value, MethodType):
            function = self.watch(value.__func__, f"{found}.__func__", name)
        elif function := unbound(value):
            binder.require(f"{found} == {binder.refer(function)}.__get__({found}.__self__)", name)
        elif trees.is_container(value):
            return self._contents(value, found, name)
        else:
            return self._adopt(value, found)
        owner = self.watch(value.__self__, f"{found}.__self__", name)
        return self._adopt(value, found, MethodType(function, owner))

    def _contents(self, value: Any, code: str, name: str) -> Any:
        binder, entries = self._binder, trees.children(value) or []
        is_large = len(entries) > _MANY_ITEMS
        parts = [part for entry in entries for part in entry]
        if (
            is_large
            and type(value) in (tuple, list, dict)
            and _SCALARS.issuperset(map(type, parts))
        ):
            # One quick test. Unlike `==`, it tells 0.0 from -0.0, and 1 from 1.0.
            dumps, known = binder.refer(marshal.dumps), binder.refer(marshal.dumps(value, 2))
            binder.require(f"{dumps}({code}, 2) == {known}", name)
            return self._adopt(value, code)
        if not isinstance(value, dict):
            binder.require(f"len({code}) == {len(entries)}", name)
        elif name == "__dict__" or is_large or not all(map(is_constant, value)):
            return self._adopt(value, code, LazyDict())
        else:
            binder.require(f"[*{code}] == {binder.refer(list(value))}", name)
        self._adopt(value, code)  # It may contain itself.
        items = [self.watch(item, self._item(code, key), f"{name}_{key}") for key, item in entries]
        if all(new is old for new, (_, old) in zip(items, entries, strict=True)):
            return value
        return self._adopt(value, code, trees.rebuild(value, items))

    def code_of(self, value: Any) -> str:
        """Code that gives `value` on each call."""
        if origin := self._origins.get(id(value)):
            return origin.code
        value = concrete(value)
        if is_constant(value):
            return self._binder.refer(value)
        if type(value) is MethodType:
            parts = self.code_of(value.__func__), self.code_of(value.__self__)
            return "{}({}, {})".format(self._binder.refer(MethodType), *parts)
        if type(value) in (tuple, list, set, dict):
            items = value.items() if type(value) is dict else value
            codes = "".join(f"{self.code_of(item)}, " for item in items)
            return f"{type(value).__name__}(({codes}))"
        kind = "tensor" if isinstance(value, Traced) else f"`{type(value).__name__}`"
        raise FusionError(
            f"this reads outside state by way of a {kind} that the function has made",
            hint="no later call could check that; do it outside the fused function",
        )

    def attribute(self, owner: Any, name: str) -> Any:
        """A property runs on the real object, now and on each call."""
        real = self.real(owner)
        if isinstance(real, type) and not is_python_class(real):
            return getattr(real, name)
        code = self._attribute_code(real, self.code_of(owner), name)
        if _is_computed(real, name):
            if is_under_no_grad():
                code = f"{self._binder.refer(_without_gradients)}(lambda: {code})"
            # Each read may make a new tensor, with other noise or after another power iteration.
            while any(isinstance(x, Traced) for x in trees.leaves(self._watched.get(code))):
                code += " "  # The binder evaluates each spelling once.
        if code in self._watched:
            return self._watched[code]
        try:
            return self._read(lambda: getattr(real, name), code, name, AttributeError)
        except AttributeError:  # `hasattr` is quicker than an exception.
            self._binder.require(
                f"not hasattr({self.code_of(owner)}, {self._binder.refer(name)})", name
            )
            raise

    def _attribute_code(self, owner: Any, code: str, name: str) -> str:
        refer = self._binder.refer
        if is_torch_module(owner):  # Its `__getattr__` takes a microsecond, and slows other reads.
            for table in ("_parameters", "_buffers", "_modules"):
                if name in vars(owner).get(table, ()) and not _is_computed(owner, name):
                    return f"{self.fields(owner)}[{table!r}][{refer(name)}]"
            if name in vars(owner) and not hasattr(type(owner), name):
                return f"{self.fields(owner)}[{refer(name)}]"
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return f"{code}.{name}"
        return f"getattr({code}, {refer(name)})"

    def fields(self, owner: Any) -> str:
        """Code for the `__dict__` of an outside object."""
        return self._binder.let(f"{self.code_of(owner)}.__dict__")

    def repeat(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function that only reads, such as a lookup, now and on each call."""
        arguments = [*map(self.code_of, args), *([f"**{self.code_of(kwargs)}"] if kwargs else [])]
        code = f"{self.code_of(function)}({', '.join(arguments)})"
        read, real_args, real_kwargs = map(self._real_tree, (function, args, kwargs))
        keys = [each for each in args if isinstance(each, str)]
        name = keys[0] if keys else getattr(read, "__name__", "captured")
        return self._read(lambda: read(*real_args, **real_kwargs), code, name)

    def _read(self, read: Callable[[], Any], code: str, name: str, *unguarded: type) -> Any:
        with tracing(None), self._tracer.eager_grad_mode():
            try:
                value = read()
            except Exception as error:  # The function may catch it, and go on.
                if not isinstance(error, unguarded):
                    self._binder.require_raises(code, type(error), name)
                raise
            is_stable = not is_number(value) or repr(read()) == repr(value)
        if not is_stable:
            raise FusionError(
                f"`{name}` changes each time that it is read",
                hint="read it outside the fused function, and pass it as an argument",
            )
        return self.watch(value, code, name)

    def _real_tree(self, value: Any) -> Any:
        if origin := self._origins.get(id(value)):
            return origin.real
        if type(value) in (tuple, list, set, dict):
            items = value.items() if type(value) is dict else value
            return type(value)(map(self._real_tree, items))
        return concrete(value)

    def check_arrays(self) -> None:
        if any(array.tobytes() != before for array, before in self._arrays):
            raise FusionError(
                "a NumPy array was changed in place after a traced operation had read it",
                hint="write it out of place, as in `a = a * 2`",
            )
