"""The object that stands for a tensor while a function is traced."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import aliasing
from cutlass_fuse.frontend.numbers import Size, is_number
from cutlass_fuse.frontend.registry import METHODS, find_method
from cutlass_fuse.frontend.tracer import active, current, escaped, tracing
from cutlass_fuse.ir.nodes import Val


class Sizes(tuple[int, ...]):
    """A shape, as `torch.Size` is."""

    __slots__ = ()

    def numel(self) -> int:
        return Size(math.prod(self))

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Sizes(found) if isinstance(key, slice) else found


class Traced:
    """A tensor of the program. Its methods and operators are the functions of `library`.

    Like a tensor, and unlike the IR's values, it can change in place. A view has a `base`, and
    follows its changes. A `weak` one is a Python number that differs between elements, such as
    `1.0 if x > 0 else 0.5`: it is promoted as Python's numbers are.
    """

    __slots__ = (
        "_base_value", "_value", "base", "exact", "frozen", "owner", "serial", "spoiled", "weak",
    )  # fmt: skip

    def __init__(self, value: Val, *, weak: bool = False, owner: str | None = None) -> None:
        self._value = value
        self.weak = weak
        self.owner = owner  # the name of the caller's tensor that this is, if any
        self.serial = current().serial
        self.base: Traced | None = None
        self._base_value = value  # what the base held when `_value` was worked out
        self.exact = True  # False where torch gives a view or a copy, depending on strides
        self.spoiled = False  # True once changed through something that may or may not be a view
        self.frozen: Val | None = None  # its value, if torch's autograd would save this tensor

    @property
    def root(self) -> Traced:
        """The tensor whose memory this is."""
        return self if self.base is None else self.base

    def viewed_as(self, value: Val, exact: bool = True) -> Traced:
        """A view of this tensor, which `value` is made from by view ops alone."""
        view = Traced(value, weak=self.weak)
        view.base = self.root
        view._base_value = view.base.value
        view.exact = exact and self.exact
        return view

    @property
    def value(self) -> Val:
        tracer = active()
        if tracer is None or self._value.fusion is not tracer.builder.fusion:
            raise escaped()
        if self.spoiled:
            raise aliasing.ambiguous()
        if self.base is not None and self.base.value is not self._base_value:
            if not self.exact:
                raise aliasing.ambiguous()
            self._value = aliasing.replay(self._value, self._base_value, self.base.value)
            self._base_value = self.base.value
        return self._value

    def assign(self, value: Val) -> None:
        """Changes the tensor in place, and with it all that share its memory."""
        base = self.root
        if base.owner is not None:
            raise FusionError(
                f"a fused function cannot change `{base.owner}` in place",
                hint="return the new value, and call the function with `out=` to store it there",
            )
        scopes = current().scopes
        if base is self:
            if scopes and self.serial < scopes[-1].serial:
                scopes[-1].changed.setdefault(id(self), (self, self._value))
            self._value = value
        elif self.exact:
            base.assign(aliasing.write_back(self.value, base.value, value))
        else:
            base.spoiled = True
            self.base = None
            self.assign(value)

    def restore(self, value: Val) -> Val:
        """Swaps the value without a change being noted, for control flow to trace another path."""
        self._value, replaced = value, self._value
        return replaced

    def label_as(self, label: str) -> None:
        self._value.label = self._value.label or label

    @property
    def element(self) -> DType:
        return self._value.dtype

    @property
    def extents(self) -> tuple[int, ...]:
        return self._value.shape

    @property
    def shape(self) -> Sizes:
        return Sizes(map(Size, self.extents))

    @property
    def ndim(self) -> int:
        return self._value.ndim

    @property
    def is_torchs(self) -> bool:
        return current().is_torchs(self._value)

    @property
    def dtype(self) -> Any:
        """As its library spells it."""
        if self.is_torchs:
            return getattr(sys.modules["torch"], self.element.long_name)
        return self.element.numpy

    @property
    def device(self) -> Any:
        tracer = current()
        with tracing(None):
            device = getattr(tracer.example, "device", "cpu")
            is_name = isinstance(device, str) and tracer.speaks_torch
            return sys.modules["torch"].device(device) if is_name else device

    @property
    def is_cuda(self) -> bool:
        return "cuda" in str(self.device).lower()

    @property
    def T(self) -> Traced:
        return self.permute(*reversed(range(self.ndim)))

    @property
    def mT(self) -> Traced:
        return self.swapaxes(-2, -1)

    @property
    def data(self) -> Traced:
        return self.detach()

    def __getattr__(self, name: str) -> Callable[..., Traced]:
        return functools.partial(_call_method, name, find_method(name), self)

    def __len__(self) -> int:
        return Size(self.extents[0])

    def __iter__(self) -> Iterator[Traced]:
        yield from METHODS["unbind"](self)

    def __bool__(self) -> NoReturn:
        raise FusionError(
            "a traced tensor has no single truth value",
            hint="`if`, `while`, `and`, `or` and `not` work per element only in a function whose "
            "source file can be read and is unchanged; here, use `cf.where`, `&`, `|` and `~`",
        )

    def _refuse_value(self, *_: object, **__: object) -> NoReturn:
        raise FusionError(
            "the value of a tensor is not known while its function is traced",
            hint="use `cf.*` or torch functions on it, or pass a Python number in its place",
        )

    __float__ = __int__ = __index__ = __array__ = __contains__ = _refuse_value
    item = tolist = numpy = _refuse_value

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Traced({self.element}{list(self.extents)})"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        from cutlass_fuse.frontend.torch_calls import call_torch

        return call_torch(function, args, kwargs or {})

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        from cutlass_fuse.frontend.numpy_calls import call_ufunc

        return call_ufunc(ufunc, method, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        from cutlass_fuse.frontend.numpy_calls import call_numpy

        return call_numpy(function, args, kwargs)

    if TYPE_CHECKING:

        def _operator(self, other: Any) -> Traced: ...
        def __eq__(self, other: Any) -> Traced: ...  # type: ignore[override]
        def __neg__(self) -> Traced: ...
        def __invert__(self) -> Traced: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = _operator
        __truediv__ = __rtruediv__ = __pow__ = __and__ = __or__ = __getitem__ = _operator
        __lt__ = __le__ = __gt__ = __ge__ = _operator


def _call_method(name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not current().in_op and not args[0].is_torchs:
        from cutlass_fuse.frontend.numpy_calls import array_method

        method = array_method(name, args[0], args[1:], kwargs) or method
    return method(*args, **kwargs)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Traced, *others: Any) -> Any:
        return METHODS[name](*others, self) if reflected else METHODS[name](self, *others)

    return method


def _in_place_operator(name: str) -> Callable[..., Any]:
    # `n += 1` makes a new Python number, and changes none.
    return lambda self, other: find_method(name if self.weak else name + "_")(self, other)


def _equality(name: str) -> Callable[..., Any]:
    def method(self: Traced, other: Any) -> Any:
        comparable = is_number(other) or hasattr(other, "shape")
        return METHODS[name](self, other) if comparable else NotImplemented

    return method


def _install_operators() -> None:
    arithmetic = {
        "add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floor_divide",
        "mod": "remainder", "pow": "pow", "matmul": "matmul",
        "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
        "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
    }  # fmt: skip
    others = {name: name for name in ("lt", "le", "gt", "ge", "neg", "abs", "round")}
    others |= {"invert": "bitwise_not", "pos": "positive"}
    others |= {"getitem": "__getitem__", "setitem": "__setitem__"}
    for special, name in (arithmetic | others).items():
        setattr(Traced, f"__{special}__", _operator(name))
    for special, name in arithmetic.items():
        setattr(Traced, f"__r{special}__", _operator(name, reflected=True))
        if special != "matmul":  # As in torch, `x @= w` makes a new tensor.
            setattr(Traced, f"__i{special}__", _in_place_operator(name))
    for name in ("eq", "ne"):
        setattr(Traced, f"__{name}__", _equality(name))


_install_operators()
