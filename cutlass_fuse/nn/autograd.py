"""Eager autograd: runs a fusion's derivative as one node of torch's graph."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from cutlass_fuse.errors import FusionError
from cutlass_fuse.ir.autodiff import Derivative
from cutlass_fuse.planner import Options
from cutlass_fuse.runtime import DeviceInfo, Runner, current_emulation, using_emulation


class _Item:
    """One fusion's derivative, with a runner for each set of outputs that has had gradients."""

    def __init__(self, runner: Runner, derivative: Derivative) -> None:
        self.derivative = derivative
        self._config, self._tuned = runner.options.config, runner.tuned
        self._runners: dict[tuple[int, ...], tuple[Runner, tuple[int, ...]]] = {}

    def backward(self, seeded: tuple[int, ...]) -> tuple[Runner, tuple[int, ...]]:
        """The runner, and the positions of the inputs whose gradients it gives."""
        if seeded not in self._runners:
            fusion, targets = self.derivative.backward(seeded)
            self._runners[seeded] = Runner(fusion, Options(), self._choose_configs), targets
        return self._runners[seeded]

    def _choose_configs(self, options: Options, device: DeviceInfo) -> Options:
        """A forced mode or split suits only the forward pass. A pinned config holds if legal."""
        if self._config is not None:
            return replace(options, tuned=lambda fingerprint, product: self._config)
        return options if self._tuned is None else self._tuned(options, device)


class Differentiated:
    """A runner's forward and backward passes, for gradients of its operands at `wanted`.

    `forward` gives the runner's outputs, at the positions `results`, and more. `saved` counts
    through its operands and then its outputs. `differentiable` counts through `results`.
    """

    def __init__(self, runner: Runner, wanted: tuple[int, ...]) -> None:
        self.results: list[int] = []
        self.saved: list[int] = []
        self.differentiable: list[int] = []
        self._items: list[tuple[_Item, int, int]] = []  # with its first operand and first result
        operand_count = sum(len(fusion.inputs) for fusion in runner.fusions)
        shared: dict[tuple[Any, ...], _Item] = {}
        first_operand = first_output = 0
        for fusion in runner.fusions:
            count = len(fusion.inputs)
            own = tuple(slot for slot in range(count) if first_operand + slot in wanted)
            if (fusion, own) not in shared:
                shared[fusion, own] = _Item(runner, Derivative(fusion, own))
            item = shared[fusion, own]
            derivative, first_result = item.derivative, len(self.results)
            self._items.append((item, first_operand, first_result))
            self.results += range(first_output, first_output + len(fusion.outputs))
            self.differentiable += [first_result + slot for slot in derivative.differentiable]
            self.saved += [
                slot + (first_operand if slot < count else operand_count + first_output - count)
                for slot in derivative.saved
            ]
            first_operand += count
            first_output += len(derivative.forward.outputs)
        fusions = [item.derivative.forward for item, _, _ in self._items]
        self.forward = Runner(
            fusions if runner.is_array else fusions[0], runner.options, runner.tuned
        )

    @staticmethod
    def of(runner: Runner, wanted: tuple[int, ...]) -> "Differentiated":
        found: Differentiated | None = runner.derived.get(wanted)
        if found is None:
            found = runner.derived[wanted] = Differentiated(runner, wanted)
        return found

    def backward(
        self, saved: Sequence[Any], gradients: Sequence[Tensor | None]
    ) -> dict[int, Tensor]:
        """From a gradient or None for each result, those of the operands that they depend on."""
        found: dict[int, Tensor] = {}
        remaining = iter(saved)
        for item, first_operand, first_result in self._items:
            operands = list(islice(remaining, len(item.derivative.saved)))
            slots = item.derivative.differentiable
            seeded = tuple([slot for slot in slots if gradients[first_result + slot] is not None])
            if seeded:
                runner, targets = item.backward(seeded)
                operands += [gradients[first_result + slot] for slot in seeded]
                for slot, gradient in zip(targets, runner(operands), strict=True):
                    found[first_operand + slot] = gradient
        return found


def refuse_second_derivative() -> None:
    """Call at the start of a backward pass. Its results would pass for constants otherwise."""
    if torch.is_grad_enabled():
        raise FusionError(
            "a fused function has no second derivative, so `create_graph=True` is not supported",
            hint="use plain torch operations where you need one",
        )


def resume_emulation(emulation: Any) -> AbstractContextManager[Any]:
    """`cf.emulate` is per thread, so a backward pass on another must enter its forward pass's."""
    if emulation is None or current_emulation() is not None:
        return nullcontext()
    return using_emulation(emulation)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Differentiated, *operands: Any) -> tuple[Tensor, ...]:
        outputs = passes.forward(operands)
        values = (*operands, *outputs)
        saved = [values[position] for position in passes.saved]
        # Only tensors may go through `save_for_backward`, which checkpointing hooks into.
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in saved])
        others = [None if isinstance(x, Tensor) else x for x in saved]
        ctx.state = passes, others, len(operands), current_emulation()
        ctx.set_materialize_grads(False)
        results = tuple([outputs[position] for position in passes.results])
        if len(passes.differentiable) < len(results):
            constant = set(range(len(results))).difference(passes.differentiable)
            ctx.mark_non_differentiable(*[results[position] for position in constant])
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        passes, others, count, emulation = ctx.state
        saved = [y if x is None else x for x, y in zip(ctx.saved_tensors, others, strict=True)]
        with resume_emulation(emulation):
            found = passes.backward(saved, gradients)
        return None, *map(found.get, range(count))


def call(runner: Runner, operands: Sequence[Any]) -> tuple[Tensor, ...]:
    """The runner's outputs, recorded for autograd."""
    wanted = tuple([i for i, x in enumerate(operands) if getattr(x, "requires_grad", False)])
    results: tuple[Tensor, ...] = Fused.apply(Differentiated.of(runner, wanted), *operands)  # type: ignore[no-untyped-call]
    return results
