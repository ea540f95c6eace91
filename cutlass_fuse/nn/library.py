"""The two operators through which fused functions enter torch's graphs. Eager calls bypass them."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._functorch import config as functorch_config
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves

from cutlass_fuse.dtypes import as_dtype
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.program import parameter_names
from cutlass_fuse.function import FUNCTIONS
from cutlass_fuse.nn.autograd import refuse_second_derivative
from cutlass_fuse.nn.extents import example_of, symbolic_extents
from cutlass_fuse.nn.graph_call import Signature, TensorType, Traced, key_for, look_up, split_shapes
from cutlass_fuse.nn.nesting import remember_nesting
from cutlass_fuse.runtime.torch_adapter import (
    TORCH,
    TORCH_DTYPES,
    autocast_state,
    is_recording,
    is_wrapper,
)

_MAX_SEED = 2**63 - 1

# What the function reads from outside may change before the backward pass, which must not see that.
_FORWARD_CALLS: WeakKeyDictionary[torch.UntypedStorage, tuple[Traced, list[int]]]
_FORWARD_CALLS = WeakKeyDictionary()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_in_graph(handle: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a fused function through `forward`, for flat results. Sizes may be symbolic."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        raise FusionError(
            "fused functions do not support torch.func transforms or forward-mode derivatives",
            hint="use batch dimensions in place of `vmap`, and `.backward()` for gradients",
        )
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise FusionError("fused functions do not support `torch.jit.trace`", "use `torch.compile`")
    leaves, structure = tree_flatten(_thawed((args, kwargs)))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    kinds = tuple(map(_kind_of, leaves))
    integers = [leaf for leaf, kind in zip(leaves, kinds, strict=True) if kind is int]
    floats = [float(leaf) for leaf, kind in zip(leaves, kinds, strict=True) if kind is float]
    device = _device_of(tensors)
    wanted = tuple(slot for slot, tensor in enumerate(tensors) if is_recording([tensor]))
    autocast = dict(autocast_state() or ()).get(device.type)
    recording = torch.is_grad_enabled()
    first: dict[int, int] = {}
    identities = tuple(first.setdefault(id(x), slot) for slot, x in enumerate(tensors))
    signature = Signature(
        handle, structure, kinds, wanted, identities, recording, autocast, str(device)
    )

    traced, extents = _trace_symbolically(signature, _sizes_of(tensors), integers, floats)
    # Not `torch.compiler.is_compiling()`, which in torch 2.11 holds only in code that Dynamo reads.
    is_compiling = TracingContext.try_get() is not None
    if traced.layout.seeds and wanted and is_compiling and _memory_budget() < 1:
        raise FusionError(
            "with an activation memory budget below 1, torch.compile may draw the seed of this "
            "`dropout` again for the backward pass, which would then use another mask",
            hint="draw a seed outside the compiled code, and pass that tensor to `seed=`",
        )
    # Drawn in the graph, so that the operator is pure, and may be merged, moved or repeated.
    seeds = [torch.randint(_MAX_SEED, (), device=device) for _ in range(traced.layout.seeds)]
    try:
        outputs = forward(key_for(signature, traced), tensors + seeds, integers, floats, extents)
    except (RuntimeError, AssertionError, TypeError):
        _refuse_subclasses(FUNCTIONS[handle], args, kwargs)
        raise
    results = [outputs[position] for position in traced.layout.results]
    remember_nesting(traced.bound.rebuild, len(results))
    return tuple(results)


def _refuse_subclasses(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Some that wrap other tensors pass any operator on. Others, like DTensor, fail on this one."""
    names = parameter_names(function.function, len(args))
    for name, argument in (*zip(names, args, strict=False), *kwargs.items()):
        for leaf in tree_leaves(argument):
            if is_wrapper(type(leaf)) and not isinstance(leaf, FakeTensor | FunctionalTensor):
                TORCH.check_data(leaf, f"`{name}`")


def _memory_budget() -> float:
    """That of `region_activation_memory_budget`, or else the global one."""
    annotations = torch.fx.traceback.get_current_meta().get("custom", {})
    usual = functorch_config.activation_memory_budget
    return float(annotations.get("_region_activation_memory_budget", usual))


def _thawed(tree: Any) -> Any:
    """A graph's node passes lists and dicts as subclasses, but only a `list` means `Array` mode."""
    if isinstance(tree, dict):
        return {key: _thawed(item) for key, item in tree.items()}
    if isinstance(tree, list):
        return list(map(_thawed, tree))
    return tuple(map(_thawed, tree)) if type(tree) is tuple else tree


def _kind_of(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return TensorType(as_dtype(leaf.dtype), leaf.ndim)
    if isinstance(leaf, bool | torch.SymBool):
        return bool(leaf)
    if isinstance(leaf, int | torch.SymInt):
        return int
    return float if isinstance(leaf, float | torch.SymFloat) else leaf


def _device_of(tensors: Sequence[Tensor]) -> torch.device:
    """Rank-0 CPU tensors may go with tensors elsewhere."""
    if not tensors:
        raise FusionError("a fused function needs a tensor argument to enter a torch graph")
    return next((x.device for x in tensors if x.device.type != "cpu"), tensors[0].device)


def _sizes_of(tensors: Sequence[Tensor]) -> list[Any]:
    return [size for tensor in tensors for size in tensor.shape]


def _trace_symbolically(
    signature: Signature, sizes: list[Any], integers: list[Any], floats: list[float]
) -> tuple[Traced, list[Any]]:
    example_sizes, examples = list(map(example_of, sizes)), list(map(example_of, integers))

    def trace(sizes: list[int], integers: list[int]) -> Traced:
        with _disable_current_modes():
            return signature.trace(sizes, integers, floats)

    def attempt(sizes: list[int], integers: list[int]) -> Traced | None:
        try:
            return trace(sizes, integers)
        except Exception:  # The user's code may object to these made-up values in any way.
            return None

    def measure(sizes: list[int]) -> list[int] | None:
        other = attempt(sizes, examples)
        if other is None:
            return None
        return other.extents if other.layout == traced.layout else []  # Fits no formula.

    traced = trace(example_sizes, examples)
    for position, integer in enumerate(integers):
        if isinstance(integer, torch.SymInt):
            other = attempt(example_sizes, [n + (i == position) for i, n in enumerate(examples)])
            if other is None or other.bound.runner is not traced.bound.runner:
                integers[position] = int(integer)
    if not any(isinstance(size, torch.SymInt) for size in sizes):
        return traced, traced.extents
    return traced, symbolic_extents(sizes, measure)


def _retrace(key: str, sizes: list[int], integers: list[int], floats: list[float]) -> Traced:
    signature, layout = look_up(key)
    traced = signature.trace(sizes, integers, floats)
    if traced.layout != layout:
        raise _mismatch(key)
    return traced


def _mismatch(key: str) -> FusionError:
    return FusionError(
        f"the results of {key.partition('#')[0]} are not shaped as they were when it was compiled",
        hint="compile with `dynamic=False`, or again if a global that it reads has changed",
    )


@torch.library.custom_op("cutlass_fuse::forward", mutates_args=())
def forward(
    key: str, tensors: list[Tensor], integers: list[int], floats: list[float], extents: list[int]
) -> list[Tensor]:
    """The function's results, and what its backward pass needs. `extents` are their shapes.

    When training, the last is a ticket, by whose storage the backward pass finds this call.
    """
    signature, layout = look_up(key)
    arguments = tensors[: len(tensors) - layout.seeds]
    traced = _retrace(key, _sizes_of(arguments), integers, floats)
    if traced.extents != extents:
        raise _mismatch(key)
    operands = list(traced.bound.operands)
    for position, slot in traced.slots.items():
        operands[position] = tensors[slot]
    outputs = traced.runner(operands, like=None if traced.slots else tensors[0])
    if signature.wanted:
        outputs.append(_ticket(tensors, traced.stamp()))
        _FORWARD_CALLS[outputs[-1].untyped_storage()] = traced, traced.captured_versions()
    return outputs


def _ticket(tensors: Sequence[Tensor], stamp: int = 0) -> Tensor:
    return torch.full((1,), stamp, dtype=torch.int64, device=_device_of(tensors))


@forward.register_fake
def _forward_shapes(
    key: str, tensors: list[Tensor], integers: list[int], floats: list[float], extents: list[int]
) -> list[Tensor]:
    signature, layout = look_up(key)
    outputs = _empty(layout.outputs, extents, _device_of(tensors))
    return [*outputs, _ticket(tensors)] if signature.wanted else outputs


def _empty(types: Sequence[TensorType], extents: list[int], device: torch.device) -> list[Tensor]:
    return [
        torch.empty(shape, dtype=TORCH_DTYPES[each.dtype], device=device)
        for each, shape in zip(types, split_shapes(extents, types), strict=True)
    ]


@torch.library.custom_op("cutlass_fuse::backward", mutates_args=())
def backward(
    key: str,
    saved: list[Tensor],
    gradients: list[Tensor | None],
    sizes: list[int],
    integers: list[int],
    floats: list[float],
) -> list[Tensor]:
    """A gradient for each wanted argument, from one for each result. `sizes` are the arguments'."""
    signature, _ = look_up(key)
    ticket = saved[-1]
    traced, versions = _FORWARD_CALLS.get(ticket.untyped_storage(), (None, None))
    if traced is not None:
        is_stale = traced.captured_versions() != versions
    else:  # Hooks have moved the saved tensors. Reading the stamp waits, which a capture cannot.
        traced = _retrace(key, sizes, integers, floats)
        is_captured = ticket.is_cuda and torch.cuda.is_current_stream_capturing()
        is_stale = not is_captured and int(ticket) != traced.stamp()
    if is_stale:
        raise FusionError(
            f"a value that {key.partition('#')[0]} captures, and needs for its gradient, "
            "has been replaced or changed in place since the forward pass",
            hint="change it after `backward()`, or pass it as an argument",
        )
    remaining = iter(saved)
    values = [
        next(remaining) if traced.is_passed(position) else traced.bound.operands[position]
        for position in traced.passes.saved
    ]
    found: dict[int, Tensor] = {}
    for position, gradient in traced.passes.backward(values, gradients).items():
        slot = traced.slots[position]  # The items of a list may share an argument.
        found[slot] = found[slot] + gradient if slot in found else gradient
    if len(found) < len(signature.wanted):
        empty = _backward_shapes(key, saved, gradients, sizes, integers, floats)
        found = {
            slot: x.zero_()
            for slot, x in zip(signature.wanted, empty, strict=True)
            if slot not in found
        } | found
    return [found[slot] for slot in signature.wanted]


def _backward_shapes(
    key: str,
    saved: list[Tensor],
    gradients: list[Tensor | None],
    sizes: list[int],
    integers: list[int],
    floats: list[float],
) -> list[Tensor]:
    signature, _ = look_up(key)
    types = [signature.tensors[slot] for slot in signature.wanted]
    shapes = split_shapes(sizes, signature.tensors)
    extents = [extent for slot in signature.wanted for extent in shapes[slot]]
    return _empty(types, extents, _device_of([x for x in gradients if x is not None]))


backward.register_fake(_backward_shapes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    key, tensors, integers, floats, extents = inputs
    signature, layout = look_up(key)
    ctx.function = FUNCTIONS[signature.handle]  # It must outlive the call.
    values = [*tensors, *output]
    ctx.save_for_backward(*[values[position] for position in layout.saved], output[-1])
    ctx.mark_non_differentiable(
        *[x for i, x in enumerate(output) if i not in layout.differentiable]
    )
    ctx.set_materialize_grads(False)
    ctx.state = key, _sizes_of(tensors), len(tensors), (integers, floats, extents)


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    refuse_second_derivative()
    key, sizes, count, numbers = ctx.state
    signature, layout = look_up(key)
    seeded = [gradients[i] if i in layout.differentiable else None for i in layout.results]
    found = {}
    if any(gradient is not None for gradient in seeded):
        results = backward(key, list(ctx.saved_tensors), seeded, sizes, *numbers[:2])
        found = dict(zip(signature.wanted, results, strict=True))
    # torch takes an empty list for a list of tensors, and wants one back.
    return None, list(map(found.get, range(count))), *(None if each else [] for each in numbers)


forward.register_autograd(_differentiate, setup_context=_save)
