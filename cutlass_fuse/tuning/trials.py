"""The candidates of a problem: planned, compiled in parallel, and checked."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from cutlass_fuse.errors import CompileError, FusionError
from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.gemm.problem import Product
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.planner import GemmKernel, Plan
from cutlass_fuse.runtime.device import DeviceFault, DriverError
from cutlass_fuse.runtime.executable import Executable
from cutlass_fuse.runtime.problem import Problem
from cutlass_fuse.specs import TensorSpec
from cutlass_fuse.tuning import samples, store
from cutlass_fuse.tuning.checker import Checker
from cutlass_fuse.tuning.scratch import Scratch
from cutlass_fuse.tuning.statistics import Timing

Status = Literal["ok", "spills", "failed", "wrong", "faults", "not tried"]
Pins = Mapping[store.Key, TileConfig]
# Told what is being done, how many steps of it are finished, and how many there are.
Progress = Callable[[str, int, int], None]
MakeScratch = Callable[[Problem, Sequence[TensorSpec]], Scratch]


def quietly(doing: str, done: int, total: int) -> None:
    pass


@contextmanager
def blaming(suspects: object) -> Iterator[None]:
    """Names what was running, if the GPU is lost."""
    try:
        yield
    except DeviceFault as fault:
        raise DeviceFault(f"the GPU was lost while running {suspects}: {fault}") from fault


@dataclass(eq=False)
class Trial:
    """The plan in which GEMM number `gemm`, and any just like it, has `config`."""

    gemm: int
    config: TileConfig
    plan: Plan | None = None
    status: Status = "not tried"
    detail: str = ""
    timing: Timing | None = None

    @property
    def kernel(self) -> GemmKernel:
        assert self.plan is not None
        return self.plan.gemms[self.gemm]

    @property
    def configs(self) -> list[TileConfig]:
        """Those of all the plan's GEMMs."""
        return [kernel.config for kernel in self.plan.gemms] if self.plan else [self.config]

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """One candidate's failure is noted, and ends nothing else, unless the GPU is lost."""
        from cutlass_fuse.emulator import EmulatorError

        try:
            with blaming(", ".join(map(str, dict.fromkeys(self.configs)))):
                yield
        except DeviceFault as fault:
            self.status, self.detail = "faults", str(fault.__cause__)
            raise
        except (CompileError, DriverError, FusionError) as error:
            self.status, self.detail = "failed", str(error)
        except EmulatorError as error:
            self.status, self.detail = "wrong", str(error)

    def check(self, checker: Checker, plan: Callable[[], Plan] | None = None) -> Executable | None:
        """Runs the trial's plan, or one of a like problem; gives it loaded if it is right."""
        with self.attempt():
            planned = plan() if plan else self.plan
            assert planned is not None
            executable = checker.scratch.load(planned)
            if (fault := checker.fault(executable)) is None:
                return executable
            self.status, self.detail = "wrong", fault
        return None


@dataclass(frozen=True)
class Search:
    """A problem on a GPU of that name. GEMMs that share a key in the store share a config."""

    problem: Problem
    target: Target
    gpu: str = ""

    def key(self, fingerprint: str, product: Product) -> store.Key:
        options = self.problem.options
        return store.key_for(self.gpu, fingerprint, product, options.mode, options.split_k)

    def plan(self, pins: Pins | None = None) -> Plan:
        """GEMMs without a pin get the untuned choice."""
        return self.problem.plan(
            self.target,
            config=None if pins else self.problem.options.config,
            tuned=lambda fingerprint, product: (pins or {}).get(self.key(fingerprint, product)),
        )

    def gemms(self) -> dict[store.Key, tuple[int, GemmKernel]]:
        """The first GEMM with each key, and its number."""
        found: dict[store.Key, tuple[int, GemmKernel]] = {}
        for number, kernel in enumerate(self.plan().gemms):
            found.setdefault(self.key(kernel.fingerprint, kernel.product), (number, kernel))
        return found

    def trial(self, number: int, key: store.Key, config: TileConfig, pins: Pins) -> Trial:
        trial = Trial(number, config)
        with trial.attempt():
            plan = self.plan({**pins, key: config})
            if [kernel.config for kernel in plan.gemms[number : number + 1]] != [config]:
                raise FusionError("the planner does not take this config here")
            trial.plan = plan
        return trial


class Sibling:
    """A problem with the same GEMMs as the tuned one, on which a trial's config is checked too."""

    def __init__(self, search: Search, make_scratch: MakeScratch) -> None:
        self._search, self._untuned = search, search.plan()
        self.checker = Checker(make_scratch(search.problem, self._untuned.outputs))

    @classmethod
    def with_terms(cls, search: Search, make_scratch: MakeScratch) -> list["Sibling"]:
        """The one that also returns the terms of the problem's totals, if there is such a one."""
        if (problem := samples.with_terms(search.problem)) is None:
            return []
        opened = replace(search, problem=problem)
        is_alike = len(opened.plan().gemms) == len(search.plan().gemms)
        return [cls(opened, make_scratch)] if is_alike else []

    def vet(self, trials: Sequence[Trial], progress: Progress = quietly) -> None:
        kernels = self._untuned.gemms
        keys = [self._search.key(kernel.fingerprint, kernel.product) for kernel in kernels]

        def plan(trial: Trial) -> Plan:
            pins = dict(zip(keys, trial.configs, strict=False))
            return self._search.plan({**pins, keys[trial.gemm]: trial.config})

        usable = [trial for trial in trials if trial.status == "ok"]
        for done, trial in enumerate(usable):
            progress("checking", done, len(usable))
            trial.check(self.checker, partial(plan, trial))


def in_parallel(jobs: Sequence[Callable[[], object]], progress: Progress = quietly) -> None:
    """Compiles, one job to a core. The work is in other processes, so threads are enough."""
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        progress("compiling", 0, len(jobs))
        for done, future in enumerate(as_completed(map(pool.submit, jobs)), start=1):
            future.result()
            progress("compiling", done, len(jobs))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def compile_trials(trials: Sequence[Trial], progress: Progress = quietly) -> None:
    """Marks each of one GEMM's trials as ok, failed or spilling."""

    def job(trial: Trial, plan: Plan) -> Callable[[], None]:
        def compile_plan() -> None:
            with trial.attempt():
                plan.compile()
                trial.status = "ok"

        return compile_plan

    def harm(trial: Trial) -> tuple[int, list[str]]:
        resources = trial.kernel.resources
        return resources.spill_bytes, [w for w in resources.warnings if "Performance Loss" in w]

    in_parallel([job(trial, trial.plan) for trial in trials if trial.plan is not None], progress)
    compiled = [trial for trial in trials if trial.status == "ok"]
    harmed = [trial for trial in compiled if any(harm(trial))]
    # An epilogue that spills under every config still has a fastest one.
    for trial in harmed if len(harmed) < len(compiled) else ():
        spilled, warnings = harm(trial)
        trial.status, trial.detail = "spills", warnings[0] if warnings else f"{spilled} bytes"
