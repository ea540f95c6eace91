"""Times several contestants against each other on one stream."""

import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import median
from typing import TYPE_CHECKING

from cutlass_fuse.tuning.statistics import LEAST_SAMPLES, change_in_race

if TYPE_CHECKING:
    from cutlass_fuse.runtime.driver import CudaDevice

MOST_ROUNDS = 96
_WARM_UP_SHARE = 0.1  # of the budget; the first rounds run at an idle GPU's clocks
_ROUNDS_BEFORE_DROPPING = 8
_HOPELESS = 0.10  # so much slower than the leader, beyond noise, ends a contestant's race
_TIE = 0.015  # closer to the leader than this is a tie, however steady the timings are
_RISK = 0.01
_SAMPLE_SECONDS = 2e-3  # long enough to hide the events and the launch of the graph
_MOST_CALLS = 256


@dataclass(eq=False)
class Contestant:
    """`replay` enqueues `calls` calls. Samples are microseconds for one."""

    replay: Callable[[], object]
    calls: int
    samples: list[float] = field(default_factory=list)
    dropped: bool = False


def calls_per_sample(seconds: float, buffer_sets: int) -> int:
    """Whole turns through the buffers, for a call that should take about `seconds`."""
    wanted = min(_MOST_CALLS, math.ceil(_SAMPLE_SECONDS / max(seconds, 1e-6)))
    return math.ceil(wanted / buffer_sets) * buffer_sets


def race(
    device: "CudaDevice",
    stream: int,
    contestants: Sequence[Contestant],
    budget: float,
    drop_losers: bool = False,
) -> None:
    """Adds samples for about `budget` seconds. Each round runs everyone, in a new order, so that
    drift and whatever one leaves behind for the next fall on all alike."""
    shuffler = random.Random(0)
    with ExitStack() as stack:
        events = [stack.enter_context(device.event()) for _ in range(len(contestants) + 1)]

        def run_round(running: list[Contestant]) -> list[float]:
            shuffler.shuffle(running)
            running[-1].replay()  # Keeps the GPU busy while the timed work is enqueued.
            device.record(events[0], stream)
            for contestant, end in zip(running, events[1:], strict=False):
                contestant.replay()
                device.record(end, stream)
            return [
                max(device.elapsed(events[i], events[i + 1]), 1e-9) * 1e6 / contestant.calls
                for i, contestant in enumerate(running)
            ]

        start = time.monotonic()
        for _ in range(MOST_ROUNDS):
            run_round(list(contestants))
            if time.monotonic() - start >= _WARM_UP_SHARE * budget:
                break
        for rounds in range(1, MOST_ROUNDS + 1):
            running = [contestant for contestant in contestants if not contestant.dropped]
            samples = run_round(running)
            for contestant, sample in zip(running, samples, strict=True):
                contestant.samples.append(sample)
            if drop_losers and rounds % _ROUNDS_BEFORE_DROPPING == 0:
                _drop_losers(running)
            alone = drop_losers and sum(not each.dropped for each in running) == 1
            if rounds >= LEAST_SAMPLES and (alone or time.monotonic() - start >= budget):
                break


def _leader(contestants: Sequence[Contestant]) -> Contestant:
    return min(contestants, key=lambda contestant: median(contestant.samples))


def _drop_losers(running: Sequence[Contestant]) -> None:
    leader = _leader(running)
    for contestant in running:
        change = change_in_race(leader.samples, contestant.samples, _RISK)
        contestant.dropped = change.slowdown - change.noise > _HOPELESS


def winner(contestants: Sequence[Contestant]) -> Contestant:
    """The first one that is not clearly slower than the leader. Taking the first, rather than the
    fastest, keeps noise from changing the choice, and with it the bits of the result."""
    running = [contestant for contestant in contestants if not contestant.dropped]
    leader = _leader(running)

    def ties(contestant: Contestant) -> bool:
        change = change_in_race(leader.samples, contestant.samples, _RISK)
        return change.slowdown <= min(max(_TIE, change.noise), _HOPELESS)

    return next(filter(ties, running))
