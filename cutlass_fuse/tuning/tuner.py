"""Races the candidates of each GEMM in a function, and stores the winners."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, cast

from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.planner import GemmKernel, Plan
from cutlass_fuse.runtime.device import Device, DeviceFault
from cutlass_fuse.runtime.executable import Executable
from cutlass_fuse.runtime.problem import Problem
from cutlass_fuse.runtime.runner import forget_plans
from cutlass_fuse.tuning import store
from cutlass_fuse.tuning.checker import Checker
from cutlass_fuse.tuning.race import Contestant, calls_per_sample, race, winner
from cutlass_fuse.tuning.scratch import Scratch
from cutlass_fuse.tuning.statistics import LEAST_SAMPLES, summarise
from cutlass_fuse.tuning.trials import (
    Progress,
    Search,
    Sibling,
    Trial,
    blaming,
    compile_trials,
    quietly,
)

if TYPE_CHECKING:
    from cutlass_fuse.runtime.driver import CudaDevice

BUDGET = 2.0  # seconds of racing, for the whole function; compiling and checking come on top


@dataclass
class Tuning:
    """`plan` has the winners."""

    plan: Plan
    trials: list[Trial] = field(default_factory=list)

    @property
    def configs(self) -> list[TileConfig]:
        return [kernel.config for kernel in self.plan.gemms]


def shortlist(
    kernel: GemmKernel,
    top: int | None,
    pinned: Sequence[TileConfig],
    excluded: Container[TileConfig],
    stored: TileConfig | None = None,
) -> list[TileConfig]:
    """The configs to try. Ties go to the earliest, so a stored winner stays until it is beaten."""

    def allowed(configs: Iterable[TileConfig | None]) -> list[TileConfig]:
        return [each for each in dict.fromkeys(configs) if each and each not in excluded]

    if found := allowed(pinned or [stored, *allowed(kernel.candidates())[:top]]):
        return found
    raise FusionError("every config is excluded")


def first_pins(search: Search, excluded: Container[TileConfig]) -> dict[store.Key, TileConfig]:
    """While one GEMM is tuned, later ones run their untuned configs, unless those are excluded."""
    return {
        key: shortlist(kernel, 1, (), excluded)[0]
        for key, (_, kernel) in search.gemms().items()
        if kernel.config in excluded
    }


class Tuner:
    """Holds a stream and scratch memory until `stack` closes."""

    def __init__(
        self,
        stack: ExitStack,
        problem: Problem,
        device: "CudaDevice",
        addresses: Sequence[int | None] = (),
        progress: Progress = quietly,
    ) -> None:
        self.device, self._stack, self._progress = device, stack, progress
        self.search = Search(problem, device.target, device.name)
        plan = self.search.plan()
        self.tuning = Tuning(plan)
        self.stream = stack.enter_context(device.stream())
        scratch = partial(Scratch, stack, device=device, stream=self.stream, addresses=addresses)
        self.scratch = scratch(problem, plan.outputs, rotate=True)
        self.checker = Checker(self.scratch)
        self._terms = Sibling.with_terms(self.search, scratch)
        self.calls = calls_per_sample(plan.estimated_seconds, self.scratch.sets)

    @property
    def check(self) -> str:
        """What each candidate is held to."""
        count = (self._terms[0].checker if self._terms else self.checker).sampled
        terms = ", with the terms of totals," if self._terms else ""
        words = [f"{count} elements{terms} checked against NumPy at full size"] if count else []
        if numbers := ", ".join(map(str, self.checker.unsampled)):
            words.append(f"output {numbers} only against other candidates")
        return "; ".join(words)

    def graph(self, enqueue: Callable[[int], object]) -> Contestant:
        """A graph that calls `enqueue(turn)` back to back, so no Python is timed."""
        device, stream = self.device, self.stream
        graph = device.capture(stream, lambda: [enqueue(turn) for turn in range(self.calls)])
        return Contestant(
            partial(device.replay, self._stack.enter_context(graph), stream), self.calls
        )

    def contestant(self, executable: Executable) -> Contestant:
        return self.graph(lambda turn: executable.run(self.scratch.values(turn), self.stream))

    def run(
        self,
        budget: float,
        top: int | None = None,
        configs: Sequence[TileConfig] = (),
        excluded: Container[TileConfig] = (),
        siblings: Sequence[Sibling] = (),
    ) -> Tuning:
        """Tunes one GEMM after another, timing the whole function each time.

        `top` limits each to its most promising candidates. `configs` replaces the candidates, and
        then nothing is stored. Each must be right on `siblings` before it runs at full size.
        """
        pins = first_pins(self.search, excluded)
        gemms = self.search.gemms()
        for key, (number, kernel) in gemms.items():
            chosen = shortlist(kernel, top, configs, excluded, store.load(key))
            trials = [self.search.trial(number, key, config, pins) for config in chosen]
            self.tuning.trials += trials
            compile_trials(trials, self._progress)
            for sibling in (*siblings, *self._terms):
                sibling.vet(trials, self._progress)
            entered = self._enter(trials)
            if not entered:
                continue
            try:
                self._progress("timing", 0, 1)
                with blaming(", ".join(str(trial.config) for trial in entered.values())):
                    race(self.device, self.stream, list(entered), budget / len(gemms), True)
                self._progress("timing", 1, 1)
            except DeviceFault:
                entered.clear()  # Any of them may be the culprit, so none is stored.
                raise
            finally:  # After Ctrl-C, the rounds that were finished still count.
                if entered and all(len(each.samples) >= LEAST_SAMPLES for each in entered):
                    for contestant, trial in entered.items():
                        trial.timing = summarise(contestant.samples)
                    best = entered[winner(list(entered))]
                    assert best.plan is not None and best.timing is not None
                    pins[key], self.tuning.plan = best.config, best.plan
                    if not configs:
                        store.save(key, best.config, best.timing.median)
                        forget_plans()
        return self.tuning

    def _enter(self, trials: Sequence[Trial]) -> dict[Contestant, Trial]:
        """Those trials that are right, as graphs."""
        entered = {}
        usable = [trial for trial in trials if trial.status == "ok"]
        for done, trial in enumerate(usable):
            self._progress("checking", done, len(usable))
            if (executable := trial.check(self.checker)) is not None:
                with trial.attempt():
                    contestant = self.contestant(executable)
                    # Here it first runs back to back. In the race, a fault would be anyone's.
                    contestant.replay()
                    self.device.synchronize(self.stream)
                    entered[contestant] = trial
        self._progress("checking", len(usable), len(usable))
        return entered


def no_winner(trials: Sequence[Trial]) -> str | None:
    """Why some GEMM has no usable candidate, if one has none."""
    usable = {trial.gemm for trial in trials if trial.status == "ok"}
    for trial in trials:
        if trial.gemm not in usable:
            return f"no candidate works; {trial.config} {trial.status}: {trial.detail}"
    return None


def tune(
    problem: Problem,
    device: Device | None,
    addresses: Sequence[int | None] = (),
    stream: int = 0,
    budget: float = BUDGET,
) -> Tuning:
    """`addresses` are those of the user's tensors, which are ready once `stream` is."""
    if device is None or device.emulated:
        raise FusionError(
            "tuning times kernels, which takes a GPU",
            hint="without one, `f.candidates(*args)` ranks configs by an estimate",
        )
    if problem.options.config is not None:
        raise FusionError("a function that is pinned to a config has nothing to tune")
    if not budget > 0:
        raise FusionError(f"the budget must be a positive number of seconds, not {budget}")
    gpu = cast("CudaDevice", device)
    if gpu.is_capturing(stream):
        raise FusionError("cannot tune while a graph is being captured", hint="tune before that")
    gpu.synchronize(stream, patience=math.inf)
    with ExitStack() as stack:
        tuning = Tuner(stack, problem, gpu, addresses).run(budget)
    if reason := no_winner(tuning.trials):
        raise FusionError(reason)
    return tuning
