"""`cf.fuse`, and the function that it gives."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter
from types import MethodType, ModuleType
from typing import Any, overload

from cutlass_fuse import frontend
from cutlass_fuse.binding import Binder, Bound
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.locations import caller
from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.gemm.problem import GemmUniversalMode
from cutlass_fuse.ir.nodes import Fusion
from cutlass_fuse.planner import Options, Plan
from cutlass_fuse.runtime import DeviceInfo, Problem
from cutlass_fuse.runtime.call import lent
from cutlass_fuse.runtime.placement import device_for, planned_device
from cutlass_fuse.signature import NotPlainError

# A compiled torch graph can hold a string, but not a function.
FUNCTIONS: weakref.WeakValueDictionary[str, FusedFunction] = weakref.WeakValueDictionary()
_SERIAL_NUMBERS = itertools.count()


class _HidesGet(type):
    """Up to torch 2.11, Dynamo takes any attribute whose type has a `__get__` written in Python
    for a class's descriptor, and so breaks the graph at `self.act = cf.fuse(f)`.

    This shows it the same function in a built-in wrapper, except for `_FusedInClass`.
    """

    @property
    def __get__(cls) -> Any:
        get = vars(FusedFunction)["__get__"]
        return get if cls is _FusedInClass else get.__call__


class FusedFunction(metaclass=_HidesGet):
    """A function that runs as fused kernels. `cf.fuse` makes one."""

    def __init__(
        self, function: Callable[..., Any], options: Options, trace_options: frontend.TraceOptions
    ) -> None:
        if isinstance(function, FusedFunction):
            function = function.function
        functools.update_wrapper(self, function, updated=())
        self.function: Callable[..., Any] = function
        self.options = options
        self.trace_options = trace_options
        self._name: str = getattr(function, "__qualname__", type(function).__name__)
        self.handle = f"{self._name}#{next(_SERIAL_NUMBERS)}"
        FUNCTIONS[self.handle] = self
        self._binder = Binder(function, trace_options, options, _with_winners)
        self._owns_out = _has_parameter(function, "out")
        if _has_parameter(function, "self"):  # `Layer.forward = cf.fuse(f)` calls no __set_name__.
            self._mark_as_method()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs where the data is. `out=` takes a tensor to write, or a tuple of them."""
        out = kwargs.pop("out", None) if kwargs and not self._owns_out else None
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_compiling():
            return self._through_torch(args, kwargs, out)
        try:
            if frontend.is_tracing():
                if out is not None:
                    raise FusionError("`out=` cannot be used inside a fused function")
                return frontend.inline(self.function, args, kwargs, self.trace_options)
            if args and type(args[0]) is list and not args[0]:
                return []
            if torch is None:
                return self._binder.bind(args, kwargs).run(out)
            adapter = _torch_adapter()
            if adapter.is_intercepting():
                return self._through_torch(args, kwargs, out)
            bound = self._binder.bind(args, kwargs, adapter.autocast_state())
            if out is not None and adapter.is_recording([*bound.operands, *bound.flatten(out)]):
                raise FusionError(
                    "`out=` cannot be used while autograd is recording",
                    hint="use the result instead, or call it under `torch.no_grad()`",
                )
            if adapter.is_recording(bound.operands):
                from cutlass_fuse.nn import autograd

                return bound.rebuild(autograd.call(bound.runner, bound.operands))
            return bound.run(out)
        except NotPlainError:
            return self._through_torch(args, kwargs, out)
        except FusionError as error:
            error.location = error.location or caller()
            raise

    def _through_torch(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        from cutlass_fuse.nn import dispatch

        return dispatch.call(self, args, kwargs, out)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        """The runner and operands of a call. A `TensorSpec` is taken for a plain tensor."""
        autocast = _torch_adapter().autocast_state() if sys.modules.get("torch") else None
        try:
            return self._binder.bind(args, kwargs, autocast)
        except NotPlainError:
            raise FusionError("an argument holds no data", hint="pass a TensorSpec") from None

    def _bind_with_out(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Bound, list[Any] | None]:
        out = None if self._owns_out else kwargs.pop("out", None)
        bound = self.bind(args, kwargs)
        return bound, None if out is None else bound.flatten(out)

    def fusion(self, /, *args: Any, **kwargs: Any) -> Fusion:
        """The traced program; of lists, the first item's."""
        with _located():
            return self._bind_with_out(args, kwargs)[0].trace.fusion

    def plan(self, /, *args: Any, arch: str | None = None, **kwargs: Any) -> Plan:
        """The kernels of this call, for `arch`: by default the GPU's, or "sm_90a" without one."""
        with _located():
            bound, out = self._bind_with_out(args, kwargs)
            return bound.runner.plan(bound.operands, arch, out)

    def problem(self, /, *args: Any, arch: str | None = None, **kwargs: Any) -> Problem:
        """What `plan` plans, to be planned under other options."""
        with _located():
            bound, out = self._bind_with_out(args, kwargs)
            return bound.runner.problem(bound.operands, planned_device(bound.operands, arch), out)

    def candidates(self, /, *args: Any, arch: str | None = None, **kwargs: Any) -> list[TileConfig]:
        """The configs that all its products allow, most promising for the largest first."""
        from cutlass_fuse.gemm.legality import refusal

        plan = self.plan(*args, arch=arch, **kwargs)
        if not plan.gemms:
            return []
        steps = [step for gemm in plan.gemms for step in gemm.steps]
        return [
            config
            for config in max(plan.gemms, key=attrgetter("flops")).candidates()
            if not any(refusal(config, step.product, plan.target) for step in steps)
        ]

    def with_config(self, config: TileConfig | str) -> FusedFunction:
        """The same function, with every product pinned to one config."""
        with _located():
            if isinstance(config, str):
                config = TileConfig.parse(config)
            if not isinstance(config, TileConfig):
                raise FusionError(f"expected a TileConfig, not {type(config).__name__}")
        return FusedFunction(
            self.function, replace(self.options, config=config), self.trace_options
        )

    def tune(self, /, *args: Any, budget: float | None = None, **kwargs: Any) -> Any:
        """Times candidates on the GPU for about `budget` seconds, on scratch buffers, and stores
        the winner for later calls and processes."""
        from cutlass_fuse.tuning import tuner

        with _located():
            bound, out = self._bind_with_out(args, kwargs)
            device = device_for(bound.operands)
            problem = bound.runner.problem(bound.operands, device, out)
            with lent(bound.operands) as (addresses, stream):
                seconds = tuner.BUDGET if budget is None else budget
                return tuner.tune(problem, device, addresses, stream, seconds)

    def precompile(
        self, /, *args: Any, m: Iterable[int] | None = None, arch: str | None = None, **kwargs: Any
    ) -> int:
        """Builds the kernels of this call for each number of rows in `m`, and counts them.

        No GPU is needed. Without `m`, it builds those of the call as it is given.
        """
        from cutlass_fuse.precompile import precompile

        with _located():
            given, out = self._bind_with_out(args, kwargs)
            return precompile(
                given, out, lambda resize: self.bind(resize(args), resize(kwargs)), m, arch
            )

    def _mark_as_method(self) -> None:
        if type(self) is FusedFunction:
            self.__class__ = _FusedInClass

    def __set_name__(self, owner: type, name: str) -> None:
        self._mark_as_method()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        self._mark_as_method()
        return self if instance is None else FusedMethod(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A decorated function is known by its name, under which pickle finds no other function.
        named: Any = sys.modules.get(self.__module__)
        for part in self._name.split("."):
            named = getattr(named, part, None)
        if named is self:
            return str(self._name)
        is_variant = isinstance(named, FusedFunction) and named.function is self.function
        return FusedFunction, (
            named if is_variant else self.function,
            self.options,
            self.trace_options,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> FusedFunction:
        function = copy.deepcopy(self.function, memo)  # A bound method follows its copied object.
        if function is self.function:
            return self
        return FusedFunction(function, self.options, self.trace_options)

    def __repr__(self) -> str:
        return f"<fused function {self._name}>"


class _FusedInClass(FusedFunction):
    """A `FusedFunction` that is known to be an attribute of a class."""


class FusedMethod:
    """A `FusedFunction` that was reached through an instance, which becomes its first argument."""

    def __init__(self, fused: FusedFunction, instance: object) -> None:
        self.__func__ = fused
        self.__self__ = instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("fusion", "plan", "problem", "candidates", "tune", "precompile"):
            return functools.partial(getattr(self.__func__, name), self.__self__)
        if name in ("__name__", "__qualname__"):
            return getattr(self.__func__, name)
        raise AttributeError(f"a fused method has no attribute {name!r}")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return MethodType(self.__func__.function, self.__self__)

    def with_config(self, config: TileConfig | str) -> FusedMethod:
        return FusedMethod(self.__func__.with_config(config), self.__self__)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, FusedMethod)
            and other.__func__ is self.__func__
            and other.__self__ is self.__self__
        )

    def __hash__(self) -> int:
        # Dynamo hashes one on which it has not yet run `__init__`.
        return hash((vars(self).get("__func__"), id(vars(self).get("__self__"))))


@overload
def fuse(
    function: Callable[..., Any],
    /,
    *,
    mode: GemmUniversalMode | None = None,
    split_k: int | None = None,
    allow_tf32: bool | None = None,
    fast_accumulation: bool | None = None,
) -> FusedFunction: ...


@overload
def fuse(
    *,
    mode: GemmUniversalMode | None = None,
    split_k: int | None = None,
    allow_tf32: bool | None = None,
    fast_accumulation: bool | None = None,
) -> Callable[[Callable[..., Any]], FusedFunction]: ...


def fuse(
    function: Callable[..., Any] | None = None,
    /,
    *,
    mode: GemmUniversalMode | None = None,
    split_k: int | None = None,
    allow_tf32: bool | None = None,
    fast_accumulation: bool | None = None,
) -> FusedFunction | Callable[[Callable[..., Any]], FusedFunction]:
    """Makes a function of tensors run as fused kernels. Use it as a decorator, or call it.

    `mode` and `split_k` force what is otherwise chosen. `allow_tf32` lets f32 operands be rounded
    to TF32, and `fast_accumulation` lets fp8 products be summed in the tensor cores alone; both
    trade accuracy for speed. Given a fused function, it keeps the settings that are left out.
    """

    def decorate(function: Callable[..., Any]) -> FusedFunction:
        with _located():
            if not callable(function):
                raise FusionError(f"cannot fuse a {type(function).__name__}, which is no function")
            options, trace_options = Options(), frontend.TraceOptions()
            if isinstance(function, FusedFunction):
                options, trace_options = function.options, function.trace_options
            return FusedFunction(
                function,
                replace(options, **_given(mode=mode, split_k=split_k)),
                replace(
                    trace_options,
                    **_given(allow_tf32=allow_tf32, fast_accumulation=fast_accumulation),
                ),
            )

    return decorate if function is None else decorate(function)


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _with_winners(options: Options, device: DeviceInfo) -> Options:
    from cutlass_fuse.tuning.store import lookup

    return replace(options, tuned=lookup(device.name, device.target, options.mode, options.split_k))


@functools.cache
def _torch_adapter() -> ModuleType:
    from cutlass_fuse.runtime import torch_adapter

    return torch_adapter


def _has_parameter(function: Callable[..., Any], name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except ValueError:  # torch's builtins have no signature.
        return False


@contextmanager
def _located() -> Iterator[None]:
    try:
        yield
    except FusionError as error:
        error.location = error.location or caller()
        raise
