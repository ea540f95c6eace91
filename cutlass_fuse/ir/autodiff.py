"""Turns a fusion into a forward and a backward fusion, which are planned like any other."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from cutlass_fuse.errors import FusionError
from cutlass_fuse.ir import ops
from cutlass_fuse.ir.cloner import IrCloner
from cutlass_fuse.ir.nodes import Fusion, Val, is_exact
from cutlass_fuse.ir.pullback import active_values, pull_back
from cutlass_fuse.ir.saving import choose_saved


class Backward(NamedTuple):
    """`fusion` takes the saved values, then the gradients of the seeded outputs. It gives the
    gradients of the forward inputs at `targets`; the others do not affect those outputs."""

    fusion: Fusion
    targets: tuple[int, ...]


class Derivative:
    """The derivative of `fusion` by the inputs at the positions `wanted`.

    `forward` takes the same inputs and gives the same outputs, and then more. `saved` are the
    positions, counting through its inputs and then its outputs, of what `backward` needs.
    `differentiable` are the positions of the outputs that depend on a wanted input.
    """

    def __init__(self, fusion: Fusion, wanted: Sequence[int]) -> None:
        cloner = IrCloner()
        joint = cloner.clone_fusion(fusion)
        inputs, exprs = list(joint.inputs), list(joint.exprs)
        self._builder, self._lock = cloner.builder, threading.Lock()
        self._sources = {inputs[position]: position for position in wanted}
        active = active_values(exprs, list(self._sources))
        # The builder folds work on empty tensors to constants, which hides what depends on what.
        # An empty batch must still give each weight a gradient, or DDP would wait for it.
        self._is_empty = bool(wanted) and any(value.numel == 0 for value in inputs)
        if self._is_empty:
            active.update(value for value in joint.outputs if value.dtype.kind == "float")
        self._seeds = {
            position: (value, self._builder.input(value.dtype, value.shape, "gradient"))
            for position, value in enumerate(joint.outputs)
            if value in active
        }
        self.differentiable = tuple(self._seeds)
        self._gradients: dict[tuple[int, ...], dict[Val, Val]] = {}

        # As in torch, what has no derivative is an error only once a gradient reaches it.
        possible = self.differentiable
        if not self._can_pull_back(possible):
            possible = tuple(position for position in possible if self._can_pull_back((position,)))
        seeds = [seed for _, seed in self._seeds.values()]
        gradients = list(self._pull_back(possible).values())
        frozen = [joint.outputs[position] for position in fusion.frozen_outputs]
        self._stored = choose_saved(gradients, joint.outputs, frozen, seeds, active)
        self.forward, self.saved = self._build_forward(inputs, joint.outputs, fusion.frozen_outputs)

    def _build_forward(
        self, inputs: Sequence[Val], results: Sequence[Val], frozen: Sequence[int]
    ) -> tuple[Fusion, tuple[int, ...]]:
        """The forward fusion, and the positions of the saved values.

        A value that saving rounds is rounded here before it is used. So the backward pass, which
        recomputes from the saved values, sees the very numbers that the forward pass did.
        """
        cloner = IrCloner()
        builder, forward = cloner.builder, cloner.builder.fusion
        cloner.clone_all(inputs)
        saved = []
        for value, dtype in self._stored.items():
            copy = cloner.clone(value)
            if dtype is not value.dtype:
                copy = builder.cast(copy, dtype)
            elif not is_exact(copy):
                copy = cloner.copies[value] = builder.cast(copy, dtype)
                copy.label = value.label
            saved.append(copy)
        forward.outputs = cloner.clone_all(results)

        # The caller may change any other result in place, so that one is saved as a copy.
        positions = {forward.outputs[position]: len(inputs) + position for position in frozen}
        positions.update((value, position) for position, value in enumerate(forward.inputs))
        for copy in saved:
            if copy not in positions:
                positions[copy] = len(inputs) + len(forward.outputs)
                forward.outputs.append(copy)
        return forward, tuple(positions[copy] for copy in saved)

    def backward(self, seeded: Sequence[int] | None = None) -> Backward:
        """For gradients of the outputs at `seeded`: by default, all that are differentiable."""
        seeded = self.differentiable if seeded is None else tuple(seeded)
        with self._lock:  # Autograd has a thread for each GPU, and they share the builder.
            gradients = self._pull_back(seeded)
        cloner = IrCloner()
        builder = cloner.builder
        for value, dtype in self._stored.items():
            copy = builder.input(dtype, value.shape, value.label)
            if dtype is not value.dtype:
                copy = builder.pointwise(ops.DETACH, copy, dtype=value.dtype)
            cloner.copies[value] = copy
        cloner.clone_all(self._seeds[position][1] for position in seeded)
        builder.fusion.outputs = cloner.clone_all(gradients.values())
        assert len(builder.fusion.inputs) == len(self.saved) + len(seeded), "a value was not saved"
        return Backward(builder.fusion, tuple(self._sources[source] for source in gradients))

    def _pull_back(self, seeded: tuple[int, ...]) -> dict[Val, Val]:
        if seeded not in self._gradients:
            seeds = [self._seeds[position] for position in seeded]
            found = pull_back(self._builder, seeds, list(self._sources))
            for source in self._sources if self._is_empty else ():
                found.setdefault(source, self._builder.full(source.shape, 0, source.dtype))
            self._gradients[seeded] = found
        return self._gradients[seeded]

    def _can_pull_back(self, seeded: tuple[int, ...]) -> bool:
        try:
            self._pull_back(seeded)
        except FusionError:
            return False
        return True
