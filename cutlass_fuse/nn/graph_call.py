"""What a torch graph cannot hold of a call. Its operators carry a key to this instead."""

import hashlib
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import TreeSpec

from cutlass_fuse.binding import Bound
from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.numbers import is_number
from cutlass_fuse.function import FUNCTIONS, FusedFunction
from cutlass_fuse.nn.autograd import Differentiated
from cutlass_fuse.runtime import Runner
from cutlass_fuse.specs import GraphSpec, TensorSpec


class TensorType(NamedTuple):
    dtype: DType
    rank: int


class Layout(NamedTuple):
    """What the graph assumes of a traced call, apart from extents.

    The forward operator takes the tensor arguments and then `seeds` random seeds. `saved` counts
    through those and then `outputs`; `results` and `differentiable` through `outputs` alone.
    """

    outputs: tuple[TensorType, ...]
    results: tuple[int, ...]
    differentiable: tuple[int, ...]
    saved: tuple[int, ...]
    seeds: int


@dataclass(frozen=True)
class Signature:
    """`leaves` has a TensorType, `int` or `float` for each value that the operators are given, and
    other arguments as they are. `wanted` counts through the tensors."""

    handle: str
    structure: TreeSpec
    leaves: tuple[Any, ...]
    wanted: tuple[int, ...]
    identities: tuple[int, ...]  # for each tensor, the first that is the same object
    is_recording: bool
    autocast: DType | None
    device: str

    @property
    def tensors(self) -> list[TensorType]:
        return [leaf for leaf in self.leaves if isinstance(leaf, TensorType)]

    def trace(
        self, sizes: Sequence[int], integers: Sequence[int], floats: Sequence[float]
    ) -> "Traced":
        shapes = split_shapes(sizes, self.tensors)
        specs = [
            GraphSpec(shape, x.dtype, self.device, self._requires_grad(slot), self.identities[slot])
            for slot, (shape, x) in enumerate(zip(shapes, self.tensors, strict=True))
        ]
        queues = {TensorType: iter(specs), int: iter(integers), float: iter(floats)}
        kinds = (
            x if x is int or x is float else type(x) if type(x) is TensorType else None
            for x in self.leaves
        )
        values = [
            next(queues[kind]) if kind else x for kind, x in zip(kinds, self.leaves, strict=True)
        ]
        args, kwargs = self.structure.unflatten(values)
        # Operators run with autocast and gradients off, so this restores the state of the call.
        with torch._C._DisableAutocast(), torch.set_grad_enabled(self.is_recording):
            bound = self._function().bind(args, kwargs)
        captured = (x for x in bound.operands if isinstance(x, torch.Tensor))
        if self.is_recording and any(x.requires_grad for x in captured):
            raise FusionError(
                "the function captures a tensor that requires a gradient, which a graph cannot see",
                hint="under torch.compile and dispatch modes, pass it as an argument",
            )
        return Traced(bound, specs, self.wanted)

    def _requires_grad(self, slot: int) -> bool | None:
        return slot in self.wanted if self.is_recording else None

    def _function(self) -> FusedFunction:
        function = FUNCTIONS[self.handle]
        if self.autocast is None:
            return function
        variants = _AUTOCAST_VARIANTS.setdefault(function, {})
        if self.autocast not in variants:
            options = replace(function.trace_options, autocast=self.autocast)
            variants[self.autocast] = FusedFunction(function.function, function.options, options)
        return variants[self.autocast]


_AUTOCAST_VARIANTS: weakref.WeakKeyDictionary[FusedFunction, dict[DType, FusedFunction]]
_AUTOCAST_VARIANTS = weakref.WeakKeyDictionary()


def split_shapes(extents: Iterable[Any], types: Iterable[TensorType]) -> list[tuple[Any, ...]]:
    remaining = iter(extents)
    return [tuple(islice(remaining, each.rank)) for each in types]


class Traced:
    """A call at concrete sizes. `slots` maps an operand's position to the operator's tensor for it;
    the other operands, numbers and captured tensors, are in `bound`."""

    def __init__(self, bound: Bound, specs: Sequence[TensorSpec], wanted: Sequence[int]) -> None:
        self.bound = bound
        known = {id(spec): slot for slot, spec in enumerate(specs)}
        seeds = count(len(specs))
        self.slots = {
            position: known[id(operand)] if id(operand) in known else next(seeds)
            for position, operand in enumerate(bound.operands)
            if isinstance(operand, TensorSpec)
        }
        tensor_count = next(seeds)
        positions = tuple(position for position, slot in self.slots.items() if slot in wanted)
        self.passes = passes = Differentiated.of(bound.runner, positions)
        self.runner: Runner = passes.forward
        outputs = [value for fusion in self.runner.fusions for value in fusion.outputs]
        self.extents = [extent for value in outputs for extent in value.shape]
        first_output = len(bound.operands)
        self.layout = Layout(
            tuple(TensorType(value.dtype, value.ndim) for value in outputs),
            tuple(passes.results),
            tuple(passes.results[position] for position in passes.differentiable),
            tuple(
                self.slots.get(position, tensor_count + position - first_output)
                for position in passes.saved
                if self.is_passed(position)
            ),
            tensor_count - len(specs),
        )

    def is_passed(self, position: int) -> bool:
        """Whether the operators see this operand or output."""
        return position in self.slots or position >= len(self.bound.operands)

    def captured_versions(self) -> list[int]:
        """torch's counts of the changes in place to the captured tensors that are saved."""
        tensors = (x for x in self._captured() if isinstance(x, torch.Tensor))
        return [x._version for x in tensors if not x.is_inference()]

    def stamp(self) -> int:
        """Differs between two calls whose backward passes read different things from outside."""
        values = (
            x.data_ptr() if isinstance(x, torch.Tensor) else repr(x) if is_number(x) else id(x)
            for x in self._captured()
        )
        return hash((id(self.passes), *values, *self.captured_versions()))

    def _captured(self) -> list[Any]:
        """The saved operands that the operators do not see."""
        return [self.bound.operands[at] for at in self.passes.saved if not self.is_passed(at)]


_KEYS: dict[tuple[Signature, Layout], str] = {}
_CALLS: dict[str, tuple[Signature, Layout]] = {}
_SERIAL_NUMBERS = count()


def key_for(signature: Signature, traced: Traced) -> str:
    """The key lasts as long as the function.

    Serial numbers repeat in another process. With a digest of the program, a graph that was saved
    and is loaded there can find no other function.
    """
    call = signature, traced.layout
    if call not in _KEYS:
        programs = [str(fusion) for fusion in traced.runner.fusions]
        digest = hashlib.sha256(repr((programs, traced.slots)).encode()).hexdigest()[:16]
        key = _KEYS[call] = f"{signature.handle}/{next(_SERIAL_NUMBERS)}/{digest}"
        _CALLS[key] = call
        weakref.finalize(FUNCTIONS[signature.handle], lambda: _KEYS.pop(_CALLS.pop(key), None))
    return _KEYS[call]


def look_up(key: str) -> tuple[Signature, Layout]:
    if key not in _CALLS:
        raise FusionError(
            f"this graph calls the fused function {key}, which is not in this process",
            hint="graphs that hold fused functions cannot be saved; compile the model again",
        )
    return _CALLS[key]
