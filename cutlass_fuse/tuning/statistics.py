"""What a series of timings says, given that clocks drift and some samples are outliers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median, variance

_BLOCKS = 8
_OUTLIER_DEVIATIONS = 4.5  # median absolute deviations: three sigma of a normal distribution
LEAST_SAMPLES = 3


@dataclass(frozen=True)
class Timing:
    """Microseconds for one call: the median, its 95% interval, and the samples in time order."""

    median: float
    low: float
    high: float
    samples: tuple[float, ...]


@dataclass(frozen=True)
class Change:
    """How much slower something became, and how much of that could be noise. 0.05 is 5%."""

    slowdown: float
    noise: float


def _uncertainty(samples: Sequence[float]) -> tuple[float, int]:
    """The variance of the median's logarithm, and its degrees of freedom.

    Neighbouring samples share their clock rate and temperature, so they are not independent. The
    medians of consecutive blocks are nearer to that: they shed outliers, and they keep the drift.
    """
    count = min(_BLOCKS, len(samples))
    if count < LEAST_SAMPLES:
        return math.inf, 1
    logs = [math.log(sample) for sample in samples]
    middle = median(logs)
    # A burst of outliers can take over a block, though it hardly moves the median of them all.
    reach = _OUTLIER_DEVIATIONS * median(abs(each - middle) for each in logs)
    logs = [min(max(each, middle - reach), middle + reach) for each in logs]
    edges = [len(logs) * block // count for block in range(count + 1)]
    blocks = [median(logs[edges[i] : edges[i + 1]]) for i in range(count)]
    return variance(blocks) / count, count - 1


def _noise(spread: float, freedom: float, risk: float) -> float:
    """The relative error that is exceeded, in one direction, with probability `risk`."""
    from scipy.special import stdtrit

    return math.expm1(min(10.0, float(stdtrit(freedom, 1 - risk)) * math.sqrt(spread)))


def summarise(samples: Sequence[float]) -> Timing:
    middle = median(samples)
    factor = 1 + _noise(*_uncertainty(samples), risk=0.025)
    return Timing(middle, middle / factor, middle * factor, tuple(samples))


def change_between(before: Sequence[float], after: Sequence[float], risk: float) -> Change:
    """From one series to another that was taken at a different time (Welch's test)."""
    (first, first_freedom), (second, second_freedom) = _uncertainty(before), _uncertainty(after)
    spread, freedom = first + second, 1.0
    if 0 < spread < math.inf:
        freedom = spread**2 / (first**2 / first_freedom + second**2 / second_freedom)
    return Change(median(after) / median(before) - 1, _noise(spread, freedom, risk))


def paired_ratios(samples: Sequence[float], control: Sequence[float]) -> list[float]:
    """Round by round, which cancels whatever slowed both."""
    return [sample / other for sample, other in zip(samples, control, strict=False)]


def change_in_race(first: Sequence[float], second: Sequence[float], risk: float) -> Change:
    """From one series to another that was interleaved with it."""
    ratios = paired_ratios(second, first)
    return Change(median(ratios) - 1, _noise(*_uncertainty(ratios), risk))
