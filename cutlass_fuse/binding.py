"""From a call's arguments to a runner and its operands, tracing only when it must."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from cutlass_fuse import frontend
from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError, Location
from cutlass_fuse.frontend import Argument, Seed, Trace, TraceOptions
from cutlass_fuse.frontend.locations import caller
from cutlass_fuse.frontend.trees import leaves
from cutlass_fuse.planner import Options
from cutlass_fuse.runtime import DeviceInfo, Runner
from cutlass_fuse.runtime.bounded import store
from cutlass_fuse.runtime.library import Array, describe, library_of
from cutlass_fuse.runtime.placement import find_placement
from cutlass_fuse.signature import key_by_type, key_of
from cutlass_fuse.specs import TensorSpec

MAX_SIGNATURES = 8192  # of one function; a server may see every M up to a few thousand
MAX_VARIANTS = 32  # of one signature: values of specialised ints, or of globals
MANY_TRACES = 8  # of one signature, for changes of outside values, before a warning
MAX_ARRAYS = 64  # of one function: sequences of item signatures

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Bound(NamedTuple):
    """A call, ready to run. `like` is an array that says where, if no operand does."""

    runner: Runner
    operands: list[Any]
    trace: Trace  # in `Array` mode, the first item's
    like: Array = None

    def rebuild(self, outputs: Sequence[Any]) -> Any:
        """The function's result from the runner's outputs; in `Array` mode, a list for each."""
        if self.runner.is_array:
            count = len(self.trace.fusion.outputs)
            outputs = [list(outputs[position::count]) for position in range(count)]
        return self.trace.result(outputs)

    def flatten(self, out: Any) -> list[Array]:
        """`out=`, in the order of the runner's outputs."""
        if not self.runner.is_array:
            return list(out) if isinstance(out, (tuple, list)) else [out]
        count = len(self.runner.fusions)
        lists = out if isinstance(out, tuple) else (out,)
        if not all(isinstance(each, list) and len(each) == count for each in lists):
            raise FusionError(f"`out` must have a list of {count} tensors for each result")
        return [array for item in zip(*lists, strict=True) for array in item]

    def run(self, out: Any = None) -> Any:
        flat = None if out is None else self.flatten(out)
        return self.rebuild(self.runner(self.operands, flat, self.like))


@dataclass(eq=False, slots=True)
class _Entry:
    trace: Trace
    runner: Runner
    seeds: list[int]  # positions among the operands
    needs_like: bool  # it reads no tensor argument, so its operands do not say where it runs


@dataclass(slots=True)
class _Variants:
    """The traces of one signature, the latest first."""

    entries: list[_Entry]
    changes: int = 0  # how often an outside value has called for another

    def add(self, entry: _Entry) -> None:
        # A new list, since another thread may be reading the old one.
        self.entries = [entry, *self.entries[: MAX_VARIANTS - 1]]


class Binder:
    """One function's traces."""

    def __init__(
        self,
        function: Callable[..., Any],
        trace_options: TraceOptions,
        options: Options,
        tuned: Callable[[Options, DeviceInfo], Options],
    ) -> None:
        self._function = function
        self._trace_options = trace_options
        self._options = options
        self._tuned = tuned
        self._signatures: dict[Hashable, _Variants] = {}
        # The same traces by the classes of the arguments, for objects that are new on each call.
        self._by_type: dict[Hashable, _Variants] = {}
        self._has_warned = False
        self._arrays: dict[tuple[_Entry, ...], Runner] = {}

    def bind(self, args: Arguments, kwargs: Keywords, autocast: Hashable = None) -> Bound:
        """`autocast` is None, or what `torch_adapter.autocast_state` gives."""
        if list in map(type, args) or (kwargs and list in map(type, kwargs.values())):
            items = split_items(args, kwargs)
            if items is not None:
                return self._bind_items(items, autocast)
        entry, operands = self._find(args, kwargs, autocast)
        like = _example(args, kwargs) if entry.needs_like else None
        if entry.seeds:
            _draw_seeds(operands, entry.seeds, like)
        # A namedtuple's own constructor is a Python function, and this runs on every call.
        return tuple.__new__(Bound, (entry.runner, operands, entry.trace, like))

    def _bind_items(self, items: list[tuple[Arguments, Keywords]], autocast: Hashable) -> Bound:
        entries, seeds = [], []
        operands: list[Any] = []
        for args, kwargs in items:
            entry, own = self._find(args, kwargs, autocast)
            if entry.seeds:
                seeds += [len(operands) + position for position in entry.seeds]
            entries.append(entry)
            operands += own
        runner = self._arrays.get(tuple(entries))
        if runner is None:
            fusions = [entry.trace.fusion for entry in entries]
            if len({len(fusion.outputs) for fusion in fusions}) > 1:
                raise FusionError("the items of the lists give different numbers of results")
            runner = Runner(fusions, self._options, self._tuned)
            store(self._arrays, tuple(entries), runner, MAX_ARRAYS)
        like = _example(*items[0]) if entries[0].needs_like else None
        if seeds:
            _draw_seeds(operands, seeds, like)
        return Bound(runner, operands, entries[0].trace, like)

    def _find(
        self, args: Arguments, kwargs: Keywords, autocast: Hashable
    ) -> tuple[_Entry, list[Any]]:
        try:
            key: Hashable = key_of(args)
            if kwargs or autocast:
                key = (key, tuple(kwargs), key_of(kwargs.values()), autocast)
        except RuntimeError:  # torch's, from a tensor with no shape; `describe` words it better.
            for value in leaves((args, kwargs)):
                describe(value)
            raise
        variants = self._signatures.get(key)
        if variants is not None:
            for entry in variants.entries:
                operands = entry.trace.bind(args, kwargs)
                if operands is not None:
                    return entry, operands
        return self._add(key, variants or _Variants([]), args, kwargs, autocast)

    def _add(
        self, key: Hashable, own: _Variants, args: Arguments, kwargs: Keywords, autocast: Hashable
    ) -> tuple[_Entry, list[Any]]:
        """Gives a signature a trace that was made for other objects, or else a new one."""
        by_type = (key_by_type(args), tuple(kwargs), key_by_type(kwargs.values()), autocast)
        alike = self._by_type.get(by_type) or _Variants([])
        for entry in alike.entries:
            operands = None if entry in own.entries else entry.trace.bind(args, kwargs)
            if operands is not None:
                break
        else:
            self._count_change(own, args, kwargs)
            entry, operands = self._trace(args, kwargs, autocast)
            alike.add(entry)
            store(self._by_type, by_type, alike, MAX_SIGNATURES)
        own.add(entry)
        store(self._signatures, key, own, MAX_SIGNATURES)
        return entry, operands

    def _count_change(self, variants: _Variants, args: Arguments, kwargs: Keywords) -> None:
        if self._has_warned or not variants.entries:
            return
        cause = variants.entries[0].trace.guards.changed(args, kwargs)
        variants.changes += cause is not None
        if variants.changes >= MANY_TRACES:
            self._has_warned = True
            name = getattr(self._function, "__qualname__", type(self._function).__name__)
            message = (
                f"`{name}` keeps compiling, because `{cause}` keeps changing; "
                "pass a number that changes as an argument, or keep it in a tensor"
            )
            where = caller() or Location("<unknown>", 0)
            warnings.warn_explicit(message, UserWarning, where.filename, where.line)

    def _trace(self, args: Arguments, kwargs: Keywords, autocast: Any) -> tuple[_Entry, list[Any]]:
        run = partial(frontend.trace, self._function, args, kwargs, describe=describe)
        options = self._options_for(list(leaves((args, kwargs))), autocast)
        if autocast and options.autocast is None:  # Its tensors may be inside objects.
            options = self._options_for(run(options, is_rehearsal=True).take_operands(), autocast)
        trace = run(options)
        operands = trace.take_operands()
        needs_like = not any(isinstance(source, Argument) for source in trace.sources)
        seeds = [slot for slot, source in enumerate(trace.sources) if isinstance(source, Seed)]
        runner = Runner(trace.fusion, self._options, self._tuned)
        return _Entry(trace, runner, seeds, needs_like), operands

    def _options_for(self, values: list[Any], autocast: Any) -> TraceOptions:
        placement = find_placement(values) if autocast else None
        if placement is None or placement.library.name != "torch":
            return self._trace_options
        dtype = dict(autocast).get(placement.example.device.type)
        return replace(self._trace_options, autocast=dtype)


def split_items(args: Arguments, kwargs: Keywords) -> list[tuple[Arguments, Keywords]] | None:
    """If an argument is a list of tensors, the calls that this one stands for.

    Every list then has an entry for each of them, and they share all other arguments.
    """
    values = (*args, *kwargs.values())
    lists = [value for value in values if type(value) is list]
    if not any(each and _is_tensor(each[0]) for each in lists):
        return None
    lengths = sorted({len(each) for each in lists})
    if len(lengths) > 1:
        raise FusionError(
            f"the lists have different lengths: {', '.join(map(str, lengths))}",
            hint="each list gives one entry to each item; pass a tuple to give all items the whole",
        )
    columns = [value if type(value) is list else [value] * lengths[0] for value in values]
    rows = zip(*columns, strict=True)
    if not kwargs:
        return [(row, kwargs) for row in rows]
    return [(row[: len(args)], dict(zip(kwargs, row[len(args) :], strict=True))) for row in rows]


def _is_tensor(value: object) -> bool:
    return isinstance(value, TensorSpec) or library_of(value) is not None


def _example(args: Arguments, kwargs: Keywords) -> Array:
    values = list(leaves((args, kwargs)))
    specs = (value for value in values if isinstance(value, TensorSpec))
    example = find_placement(values).example
    return next(specs, None) if example is None else example


def _draw_seeds(operands: list[Any], positions: list[int], like: Array) -> None:
    candidates = [*operands, like]
    seeds: Sequence[Any]
    if any(isinstance(value, TensorSpec) for value in candidates):
        seeds = [TensorSpec((), DType.i64)] * len(positions)
    else:
        placement = find_placement(candidates)
        seeds = placement.library.draw_seeds(len(positions), placement.example)
    for position, seed in zip(positions, seeds, strict=True):
        operands[position] = seed
