"""`for` and `while`. Python's loops unroll; a traced condition or `cf.range` makes a `LoopOp`.

The body of a run-time loop is traced with a placeholder for each value that it carries. Which
those are, and their types and shapes, shows only by tracing: so it is traced until nothing changes.
"""

import operator
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import proxies, trees
from cutlass_fuse.frontend.branches import both, choose, close_scope
from cutlass_fuse.frontend.locations import calling_location
from cutlass_fuse.frontend.loop_body import build_loop
from cutlass_fuse.frontend.merging import (
    RESULT,
    UNSET,
    is_numeric,
    is_same,
    leave_unset,
    mask_of,
    read_variables,
)
from cutlass_fuse.frontend.promotion import (
    as_traced,
    common_shape,
    held,
    kind_of,
    lifted,
    relabelled,
    result_type,
    weak_dtype,
)
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir.nodes import Shape, Val

LONG_UNROLL = 64  # steps
_COUNTER = "__cf_counter"
_NO_ITEMS: Any = object()


@dataclass(frozen=True)
class Range:
    """What `cf.range` gives while tracing."""

    start: Any
    stop: Any
    step: Any
    unroll: int

    def __post_init__(self) -> None:
        if any(kind_of(bound) != "int" for bound in (self.start, self.stop, self.step)):
            raise FusionError("the bounds of `cf.range` must be integers", "convert with `.long()`")
        if not isinstance(self.step, Traced) and self.step == 0:
            raise FusionError("the step of `cf.range` is zero")

    def includes(self, counter: Traced) -> Any:
        down = lambda: both(self.step < 0, lambda: counter > self.stop)  # noqa: E731
        return choose(self.step > 0, lambda: counter < self.stop, down)

    def __iter__(self) -> Iterator[int]:
        """Outside a rewritten `for` statement, it can only unroll."""
        return iter(range(*map(operator.index, (self.start, self.stop, self.step))))


class Loop:
    """One `while` statement, or with `items` one `for`, which may assign the variables `names`."""

    def __init__(self, names: Sequence[str], items: Any = _NO_ITEMS) -> None:
        self._names = names
        self._items = items
        is_unrolled = items is not _NO_ITEMS and not isinstance(items, Range)
        self._iterator = iter(proxies.proxied(items)) if is_unrolled else None
        self._passes: _Passes | None = None
        self._steps = 0
        self._size = len(current().builder.fusion.exprs)
        self.item: Any = None
        self.running = True
        self.traced = False

    def advance(self, condition: Any) -> None:
        """Called before each step, and after the last."""
        if self._iterator is not None:
            if isinstance(condition, Traced) and self._iterator is self._items:
                current().changes.spend(self._iterator)
            self._next_item(self._iterator, isinstance(condition, Traced) or condition)
            return
        variables = read_variables(self._names)
        if isinstance(self._items, Range):
            bounds = self._items
            counter = self.item + bounds.step if self.traced else as_traced(bounds.start)
            variables[_COUNTER] = counter = Traced(held(counter, DType.i64), weak=True)
            condition = both(condition, lambda: bounds.includes(counter))
        if self._passes is not None:
            self.running = self._passes.repeat(condition, variables)
        elif isinstance(condition, Traced):
            unroll = self._items.unroll if isinstance(self._items, Range) else 1
            self._passes, self.traced = _Passes(condition, variables, unroll), True
        else:
            self.running = proxies.truth(condition)
        if self._passes is not None:
            self.item = self._passes.variables.get(_COUNTER)

    def _next_item(self, iterator: Iterator[Any], going: bool) -> None:
        self.item = next(iterator, _NO_ITEMS) if going else _NO_ITEMS
        self.running = self.item is not _NO_ITEMS
        self._steps += self.running
        if self.running and self._steps == LONG_UNROLL and isinstance(self._items, range):
            location = calling_location()
            if location and len(current().builder.fusion.exprs) - self._size >= LONG_UNROLL - 1:
                message = f"unrolling {len(self._items)} steps; `cf.range` would keep it a loop"
                warnings.warn_explicit(message, UserWarning, location.filename, location.line)

    def values(self) -> list[Any]:
        """The variables for the next pass over the body, or after the loop."""
        assert self._passes is not None
        return [self._passes.variables[name] for name in self._names]


@dataclass
class _Carried:
    initial: Any
    dtype: DType
    weak: bool
    shape: Shape
    tensor: Traced | None = None  # the one that changes in place, if it is not a variable
    placeholder: Val = UNSET

    def widen(self, following: Traced, mask: Val) -> bool:
        """Makes room for the next value. Says whether anything changed."""
        before = self.dtype, self.weak, self.shape
        if self.tensor is None:
            self.dtype = result_type([Traced(self.placeholder, weak=self.weak), following])
            self.weak &= following.weak
            self.dtype = weak_dtype(self.dtype.kind) if self.weak else self.dtype
        self.shape = common_shape([self.placeholder, following.value, mask])
        return before != (self.dtype, self.weak, self.shape)


def _carry(initial: Any, tensor: Traced | None = None) -> _Carried:
    start = as_traced(initial)
    frozen = Traced(start.value, weak=start.weak) if isinstance(initial, Traced) else initial
    return _Carried(frozen, start.element, start.weak, start.extents, tensor, start.value)


class _Passes:
    """Traces the body of a run-time loop."""

    def __init__(self, condition: Traced, variables: dict[str, Any], unroll: int) -> None:
        mask = mask_of(condition)
        for scope in current().scopes:  # On the data of other elements, the loop might never end.
            mask = mask & scope.mask
        self._start = {name: trees.map_leaves(lifted, value) for name, value in variables.items()}
        self._unroll = unroll
        # By a variable's name and the position of a leaf in it, or by a tensor's id.
        self._carried: dict[object, _Carried] = {"condition": _carry(mask)}
        self._begin()

    def _begin(self) -> None:
        tracer = current()
        for carried in self._carried.values():
            carried.placeholder = tracer.builder.input(carried.dtype, carried.shape)
        mask = Traced(self._carried["condition"].placeholder, weak=True)
        tracer.open_scope(mask, self._start, is_loop=True)
        for carried in self._carried.values():
            if carried.tensor is not None:
                carried.tensor.assign(carried.placeholder)
        self._set_variables({key: carried.placeholder for key, carried in self._carried.items()})

    def _set_variables(self, values: dict[object, Val]) -> None:
        def substitute(name: str, tree: Any) -> Any:
            keys = iter((name, position) for position, _ in enumerate(trees.leaves(tree)))

            def leaf(old: Any) -> Any:
                key = next(keys)
                return Traced(values[key], weak=self._carried[key].weak) if key in values else old

            return trees.map_leaves(leaf, tree)

        self.variables = {name: substitute(name, tree) for name, tree in self._start.items()}

    def repeat(self, condition: Any, variables: dict[str, Any]) -> bool:
        """Ends a pass. Either begins another, or builds the loop and says False."""
        count = len(self._carried)
        following: dict[object, Traced] = {"condition": mask_of(condition)}
        for name, tree in variables.items():
            following |= self._changed_leaves(name, trees.map_leaves(lifted, tree))
        changes = close_scope()
        following |= {key: Traced(value) for key, (_, value) in changes.items()}
        for key in following:  # Tensors have their values from before the loop again.
            if isinstance(key, int) and key not in self._carried:
                self._carried[key] = _carry(changes[key][0], changes[key][0])
            elif isinstance(key, tuple) and key not in self._carried:
                self._carried[key] = _carry([*trees.leaves(self._start[key[0]])][key[1]])
        current().builder.location = calling_location()
        mask = self._carried["condition"].placeholder
        widened = [carried.widen(following[key], mask) for key, carried in self._carried.items()]
        if any(widened) or len(self._carried) > count:
            self._begin()
            return True
        self._finish(following)
        for name in variables:
            if self._start[name] is UNSET:
                reason = "is first set inside the run-time loop"
                leave_unset(name, reason, "give it a value before the loop")
        return False

    def _changed_leaves(self, name: str, tree: Any) -> dict[object, Traced]:
        if self._start[name] is UNSET:
            if name != RESULT or tree is UNSET:
                return {}
            # Only elements that have returned will read it.
            zeros = trees.map_leaves(lambda x: False if is_numeric(x) else x, tree)
            self._start[name] = self.variables[name] = zeros
        if _outline(tree) != _outline(self._start[name]):
            raise _not_carried(name)
        found: dict[object, Traced] = {}
        versions = map(trees.leaves, (self._start[name], self.variables[name], tree))
        for position, (start, given, new) in enumerate(zip(*versions, strict=True)):
            key = name, position
            if key in self._carried or not is_same(given, new):
                if not (is_numeric(start) and is_numeric(new)):
                    raise _not_carried(name)
                new = as_traced(new)
                found[key] = Traced(new.value, weak=new.weak)
        return found

    def _finish(self, following: dict[object, Traced]) -> None:
        carried = self._carried
        results = build_loop(
            [slot.placeholder for slot in carried.values()],
            [held(slot.initial, slot.dtype) for slot in carried.values()],
            [relabelled(following[key], slot.dtype).value for key, slot in carried.items()],
            self._unroll,
        )
        for (key, slot), result in zip(carried.items(), results, strict=True):
            if slot.tensor is not None and following[key].value is slot.placeholder:
                slot.tensor.spoiled = (
                    True  # Only the first step changes it, under a name it then loses.
                )
            elif slot.tensor is not None:
                slot.tensor.assign(result)
        self._set_variables(dict(zip(carried, results, strict=True)))


def _outline(tree: Any) -> Any:
    entries = trees.children(tree)
    return entries and [(key, _outline(item)) for key, item in entries]


def _not_carried(name: str) -> FusionError:
    return FusionError(
        f"a run-time loop cannot carry {'the result' if name == RESULT else f'`{name}`'}",
        hint="what it assigns must stay a tensor, a number, or a container of as many of those",
    )
