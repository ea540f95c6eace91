"""Runs a fusion on arrays, wherever they are, and keeps what it has prepared for their layouts."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from cutlass_fuse.gemm.target import target_for
from cutlass_fuse.ir.evaluator import evaluate
from cutlass_fuse.ir.nodes import Fusion
from cutlass_fuse.planner import Options, Plan
from cutlass_fuse.runtime import checks
from cutlass_fuse.runtime.bounded import store
from cutlass_fuse.runtime.call import Call, borrow
from cutlass_fuse.runtime.device import DeviceInfo
from cutlass_fuse.runtime.emulation import current_emulation
from cutlass_fuse.runtime.library import Array, GpuLibrary, Library, Site, describe, library_of
from cutlass_fuse.runtime.numpy_adapter import EmulatedSite
from cutlass_fuse.runtime.placement import DEFAULT_ARCH, Placement, find_placement, planned_device
from cutlass_fuse.runtime.problem import Problem

if TYPE_CHECKING:
    from cutlass_fuse.runtime.torch_adapter import Torch

MAX_LAYOUTS = 64  # of one fusion's operands: strides, alignments and devices

_RUNNERS: "weakref.WeakSet[Runner]" = weakref.WeakSet()


def forget_plans() -> None:
    """Have every runner plan anew, as it must once a tuned config is stored."""
    for runner in list(_RUNNERS):
        runner._calls = {}
        runner._warm = {}


class Runner:
    """Runs a fusion, or a list of them as one `Array`. It knows nothing of autograd.

    Operands are arrays and Python numbers, in the order of the fusions' inputs. `tuned` completes
    the options once the device is known. `derived` is for callers to cache what follows from it.
    """

    def __init__(
        self,
        fusions: Fusion | Sequence[Fusion],
        options: Options | None = None,
        tuned: Callable[[Options, DeviceInfo], Options] | None = None,
    ) -> None:
        self.is_array = not isinstance(fusions, Fusion)
        self.fusions = (fusions,) if isinstance(fusions, Fusion) else tuple(fusions)
        self.options = options or Options()
        self.tuned = tuned
        self.derived: dict[Hashable, Any] = {}
        self._inputs = [value for fusion in self.fusions for value in fusion.inputs]
        self._outputs = [value for fusion in self.fusions for value in fusion.outputs]
        self._calls: dict[object, Call] = {}
        # The same calls, by what is quickest to read from torch's CUDA tensors.
        self._warm: dict[Hashable, tuple[Call, Site]] = {}
        self._torch: Torch | None = None
        _RUNNERS.add(self)

    def __call__(
        self, operands: Sequence[Any], out: Sequence[Array] | None = None, like: Array = None
    ) -> list[Array]:
        """Gives fresh arrays, or `out`. Where no operand is an array, runs where `like` is."""
        torch = self._torch
        if torch is not None:
            try:
                key, values = torch.read(operands, out)
                call, site = self._warm[key]
            except (KeyError, AttributeError, RuntimeError):
                pass
            else:
                results = call.run(site, values, out)
                return self._finish(results, operands, out, torch) if out else results or []
        return self._run(operands, out, like)

    def problem(
        self, operands: Sequence[Any], device: DeviceInfo | None, out: Sequence[Any] | None = None
    ) -> Problem:
        """Operands and `out` may be `TensorSpec`s."""
        inputs = [describe(operand) for operand in operands]
        numbers = {slot: operands[slot] for slot, spec in enumerate(inputs) if spec is None}
        outputs = None if out is None else checks.out_specs(out, self._outputs)
        return Problem(self.fusions, self.is_array, inputs, numbers, self._options(device), outputs)

    def plan(
        self, operands: Sequence[Any], arch: str | None = None, out: Sequence[Any] | None = None
    ) -> Plan:
        device = planned_device(operands, arch)
        target = target_for(arch or DEFAULT_ARCH) if device is None else device.target
        return self.problem(operands, device, out).plan(target)

    def _options(self, device: DeviceInfo | None) -> Options:
        if self.tuned is None or device is None:
            return self.options
        return self.tuned(self.options, device)

    def _run(
        self, operands: Sequence[Any], out: Sequence[Array] | None, like: Array
    ) -> list[Array]:
        names = [*map(checks.name_of, self._inputs), *["`out`"] * len(out or ())]
        placement = find_placement([*operands, *(out or ()), like], names)
        checks.check_operands(operands, self._inputs)
        if out is not None:
            checks.check_out(out, self._outputs, placement.place)
        if placement.place == "meta":
            return list(out or map(cast("Torch", placement.library).meta, self._outputs))
        if placement.ordinal is None:
            return self._run_on_host(operands, out, placement.library)

        library = cast(GpuLibrary, placement.library)
        moved = [_to_gpu(operand, placement) for operand in operands]
        with closing(library.site(placement.ordinal)) as site:
            results, call = self._launch(site, moved, out)
        if call is not None and library.name == "torch":
            torch = cast("Torch", library)
            if torch.can_read([*operands, *(out or ())]):
                store(self._warm, torch.read(operands, out)[0], (call, site), MAX_LAYOUTS)
                self._torch = torch
        return self._finish(results, operands, out, library) if out else results or []

    def _finish(
        self,
        written: list[Array] | None,
        operands: Sequence[Any],
        out: Sequence[Array],
        library: Library,
    ) -> list[Array]:
        """If `out` was not written directly, go through temporaries."""
        if written is None:
            for array, result in zip(out, self(operands, like=out[0]), strict=True):
                library.assign(array, result)
        else:
            library.mark_written(out)
        return list(out)

    def _run_on_host(
        self, operands: Sequence[Any], out: Sequence[Array] | None, library: Library
    ) -> list[Array]:
        inputs = [_to_numpy(operand) for operand in operands]
        if out is None:
            return [library.from_numpy(result) for result in self._compute(inputs)]
        targets = [_to_numpy(array) for array in out]
        checks.check_host_out(targets)
        if self._emulate(inputs, targets) is None:
            for target, result in zip(targets, self._compute(inputs), strict=True):
                np.copyto(target, result)
        for array in out:
            cast(Library, library_of(array)).mark_written([array])
        return list(out)

    def _compute(self, inputs: Sequence[Any]) -> list[NDArray[Any]]:
        results = self._emulate(inputs, None)
        if results is not None:
            return results
        remaining = iter(inputs)
        return [
            result
            for fusion in self.fusions
            for result in evaluate(fusion, list(islice(remaining, len(fusion.inputs))))
        ]

    def _emulate(self, inputs: Sequence[Any], out: Sequence[Array] | None) -> list[Array] | None:
        device = current_emulation()
        if device is None:
            return None
        with closing(EmulatedSite(device)) as site:
            results, call = self._launch(site, inputs, out)
        if call is not None and results is not None:
            device.launches += call.kernels
        return results

    def _launch(
        self, site: Site, operands: Sequence[Any], out: Sequence[Array] | None
    ) -> tuple[list[Array] | None, Call | None]:
        """The results, or None if `out` cannot be written directly; and the call, if one fits."""
        borrowed = borrow(site, operands, out)
        if borrowed is None:
            return None, None
        inputs, outputs, values, _copies = borrowed
        key = (site.device, inputs, outputs)
        call = self._calls.get(key)
        if call is None:
            options = self._options(site.device)
            problem = Problem(self.fusions, self.is_array, inputs, {}, options, outputs)
            call = store(self._calls, key, Call(problem, site.device), MAX_LAYOUTS)
        results = call.run(site, values, out)
        return (site.deliver(results) if results and out is None else results), call


def _to_numpy(operand: Any) -> Any:
    library = library_of(operand)
    return operand if library is None else library.to_numpy(operand)


def _to_gpu(operand: Any, placement: Placement) -> Any:
    """Only rank-0 arrays can still be on the CPU."""
    library = library_of(operand)
    if library is None or library.place(operand) != "cpu":
        return operand
    return cast(GpuLibrary, placement.library).full(library.to_numpy(operand), placement.example)
