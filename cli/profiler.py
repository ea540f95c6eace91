"""Profiles workloads: by measuring on a GPU, or by estimating without one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from cutlass_fuse.cli import rivals
from cutlass_fuse.cli.operands import describe
from cutlass_fuse.cli.records import FORMAT, VERSION, Candidate, KernelFigures, Result, Rival, Run
from cutlass_fuse.cli.shrinking import shrink
from cutlass_fuse.cli.workloads import Workload
from cutlass_fuse.compiler import toolchain
from cutlass_fuse.errors import CompileError, FusionError
from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.gemm.legality import check
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.gemm.template import GemmTemplate, template_for
from cutlass_fuse.planner import GemmKernel, Kernel, Plan
from cutlass_fuse.runtime.device import Device, DeviceFault, DriverError
from cutlass_fuse.runtime.emulation import EmulatedDevice
from cutlass_fuse.runtime.problem import Problem
from cutlass_fuse.tuning import store
from cutlass_fuse.tuning.data import products
from cutlass_fuse.tuning.race import Contestant, race
from cutlass_fuse.tuning.scratch import Scratch
from cutlass_fuse.tuning.statistics import summarise
from cutlass_fuse.tuning.trials import (
    Progress,
    Search,
    Sibling,
    Trial,
    blaming,
    compile_trials,
    in_parallel,
)
from cutlass_fuse.tuning.tuner import Tuner, Tuning, first_pins, no_winner, shortlist

if TYPE_CHECKING:
    from cutlass_fuse.runtime.driver import CudaDevice

_FEW_SMS = 4  # so few that a small problem takes several waves
_ESTIMATE_MARGIN = 0.02  # what an estimate must promise, to displace the untuned choice
_COPY_BYTES_PER_L2_BYTE = 8
_COPY_SECONDS = 0.2


def _figures(kernel: Kernel) -> KernelFigures:
    used = kernel.resources
    config = str(kernel.config) if isinstance(kernel, GemmKernel) else None
    return KernelFigures(
        config, used.registers, used.spill_bytes, used.shared_bytes, used.instructions
    )


def _estimate(trial: Trial) -> float:
    return trial.plan.estimated_seconds * 1e6 if trial.plan else 0.0


def _candidate(trial: Trial) -> Candidate:
    figures = None if trial.status in ("failed", "not tried") else _figures(trial.kernel)
    return Candidate(
        trial.gemm,
        str(trial.config),
        trial.status,
        _estimate(trial),
        trial.detail,
        figures,
        trial.timing,
    )


def _work(problem: Problem, target: Target) -> tuple[int, float]:
    """The FLOP of the user's products, and the peak FLOP/s for their mix of types."""
    flops, seconds = 0, 0.0
    for product in products(problem):
        count = 2 * product.output.numel * product.inputs[0].shape[-1]
        flops += count
        seconds += count / (target.flops * 2 / product.inputs[0].dtype.itemsize)
    return flops, flops / seconds


@dataclass(frozen=True)
class Profiler:
    """`top` limits each GEMM's candidates, `configs` replaces them, and the `excluded` never run.
    `budget` is the seconds of timing for one workload: half for the candidates, and half for the
    winner and the rivals."""

    target: Target
    device: "CudaDevice | None"
    progress: Progress
    top: int | None = None
    configs: Sequence[TileConfig] = ()
    checks: bool = True
    budget: float = 4.0
    rivals: Sequence[str] = ()
    excluded: Sequence[TileConfig] = ()

    def start(self) -> Run:
        """A run with no results yet."""
        gpu, target = self.device, self.target
        name = gpu.name if gpu else None
        run = Run(FORMAT, VERSION, target.arch, name, target.bandwidth, toolchain.versions(), [])
        if gpu is not None:
            run.rival_versions = rivals.versions(self.rivals)
            run.copy_bandwidth = _copy_bandwidth(gpu)
        return run

    def _search(self, workload: Workload) -> Search:
        return Search(workload.problem(), self.target, self.device.name if self.device else "")

    def _configs(self, search: Search, kernel: GemmKernel) -> Sequence[TileConfig]:
        return shortlist(kernel, self.top, self._pinned(search), self.excluded)

    def _pinned(self, search: Search) -> Sequence[TileConfig]:
        pinned = search.problem.options.config
        return self.configs or ([pinned] if pinned else [])

    def prepare(self, workloads: Sequence[Workload]) -> list[str]:
        """Refuses any bad workload, then compiles for all at once. Gives the compilers' errors."""
        errors: list[str] = []
        templates: set[GemmTemplate] = set()
        slow: list[Callable[[], None]] = []
        quick: list[Callable[[], None]] = []

        def compile_plan(plan: Callable[[], Plan]) -> None:
            try:
                plan().compile()
            except (CompileError, FusionError) as error:
                errors.append(str(error))

        for done, workload in enumerate(workloads):
            self.progress("planning", done, len(workloads))
            search = self._search(workload)
            if not (gemms := search.gemms()):
                raise FusionError(f"{workload.name} has no matrix product")
            for key, (_, kernel) in gemms.items():
                for config in self._pinned(search):
                    check(config, kernel.product, self.target)
                configs = [kernel.config, store.load(key), *self._configs(search, kernel)]
                for config in dict.fromkeys(filter(None, configs)):
                    template = template_for(kernel.product, config, self.target)
                    # New instantiations go first, or threads would queue behind the same one.
                    jobs = quick if template in templates else slow
                    jobs.append(partial(compile_plan, partial(search.plan, {key: config})))
                    templates.add(template)
        in_parallel([*slow, *quick], self.progress)
        return errors

    def profile(self, workload: Workload) -> Result:
        result = Result(workload.name, workload.epilogue, workload.signature)
        try:
            with ExitStack() as stack:
                self._fill_in(result, workload, stack)
        except (CompileError, DriverError, FusionError) as error:
            result.error, result.lost_gpu = str(error), isinstance(error, DeviceFault)
        return result

    def _fill_in(self, result: Result, workload: Workload, stack: ExitStack) -> None:
        search = self._search(workload)
        untuned = search.plan()
        result.flops, result.peak_flops = _work(search.problem, self.target)
        result.bytes_moved, result.unfused_bytes = untuned.bytes_moved, untuned.unfused_bytes
        result.workspace_bytes = untuned.workspace_bytes
        result.kernels = [_figures(kernel) for kernel in untuned.kernels]

        small = self._small_check(result, workload, len(untuned.gemms), stack)
        if self.device is None:
            tuner, tuning = None, self._rank(search, small)
            result.candidates = [_candidate(trial) for trial in tuning.trials]
        else:
            tuner = Tuner(stack, search.problem, self.device, progress=self.progress)
            tuning = self._tune(result, tuner, small)
        result.error = no_winner(tuning.trials)
        if result.error is None:
            result.configs = [str(config) for config in tuning.configs]
            result.estimated_us = tuning.plan.estimated_seconds * 1e6
            if tuner is not None:
                self._final(result, workload, tuner, stack)

    def _tune(self, result: Result, tuner: Tuner, small: Sequence[Sibling]) -> Tuning:
        """Records the candidates even after a fault, since they say which one it was."""
        result.check = f"{tuner.check}; {result.check}"
        pinned, trials = self._pinned(tuner.search), tuner.tuning.trials
        try:
            return tuner.run(self.budget / 2, self.top, pinned, self.excluded, small)
        except DeviceFault:
            for trial in trials:
                if trial.status == "ok" and trial.timing is None:
                    trial.status = "not tried"
            raise
        finally:
            result.candidates = [_candidate(trial) for trial in trials]

    def _small_check(
        self, result: Result, workload: Workload, gemms: int, stack: ExitStack
    ) -> list[Sibling]:
        """The workload at a small size and on few SMs, of the GPU or the emulator."""
        small = shrink(workload, self.target, gemms) if self.checks else None
        if small is None:
            result.check = "not checked against NumPy"
            result.check += " at a small size, since none traces" if self.checks else ""
            return []
        problem, arguments = small
        device: Device = self.device or EmulatedDevice(self.target.arch, "late", 0, _FEW_SMS, False)
        where = "in the emulator" if device.emulated else "on the GPU"
        result.check = f"checked against NumPy {where} at {' '.join(map(describe, arguments))}"
        search = Search(problem, self.target.with_sms(_FEW_SMS))
        scratch = partial(Scratch, stack, device=device)
        return [Sibling(search, scratch), *Sibling.with_terms(search, scratch)]

    def _rank(self, search: Search, small: Sequence[Sibling]) -> Tuning:
        """Chooses by the cost model. An estimate is never stored as a winner."""
        tuning = Tuning(search.plan())
        pins = first_pins(search, self.excluded)
        for key, (number, kernel) in search.gemms().items():
            configs = self._configs(search, kernel)
            trials = [search.trial(number, key, config, pins) for config in configs]
            compile_trials(trials)
            for sibling in small:
                sibling.vet(trials, self.progress)
            tuning.trials += trials
            if usable := [trial for trial in trials if trial.status == "ok"]:
                bar = min(map(_estimate, usable)) * (1 + _ESTIMATE_MARGIN)
                pins[key] = next(trial.config for trial in usable if _estimate(trial) <= bar)
        tuning.plan = search.plan(pins)
        return tuning

    def _final(self, result: Result, workload: Workload, tuner: Tuner, stack: ExitStack) -> None:
        """Times the winner beside the rivals. Its samples from the first race would flatter it."""
        ours = tuner.contestant(tuner.scratch.load(tuner.tuning.plan))
        entered = list(self._rivals(result, workload, tuner, stack))
        self.progress("timing", 0, 1)
        with blaming(", ".join([*result.configs, *(rival.name for rival, _ in entered)])):
            race(tuner.device, tuner.stream, [ours, *(c for _, c in entered)], self.budget / 2)
        result.timing = summarise(ours.samples)
        for rival, contestant in entered:
            rival.timing = summarise(contestant.samples)

    def _rivals(
        self, result: Result, workload: Workload, tuner: Tuner, stack: ExitStack
    ) -> Iterator[tuple[Rival, Contestant]]:
        for done, option in enumerate(self.rivals):
            self.progress("preparing rivals", done, len(self.rivals))
            rival = Rival(rivals.NAMES[option])
            result.rivals.append(rival)
            try:
                with blaming(rival.name):
                    yield rival, rivals.contestant(option, workload, tuner, stack)
            except rivals.Unavailable as reason:
                rival.detail = str(reason)


def _copy_bandwidth(device: "CudaDevice") -> float:
    """Bytes a second, read and written, of a copy that is too large for L2."""
    nbytes = _COPY_BYTES_PER_L2_BYTE * device.target.l2_bytes
    with ExitStack() as stack:
        stream = stack.enter_context(device.stream())
        address = device.allocate(2 * nbytes)
        stack.callback(device.free, address)
        stack.callback(device.synchronize, stream)
        copy = Contestant(partial(device.copy, address + nbytes, address, nbytes, stream), 1)
        race(device, stream, [copy], _COPY_SECONDS)
    return 2 * nbytes / summarise(copy.samples).median * 1e6
