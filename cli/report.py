"""A run as one self-contained HTML page."""

import math
from dataclasses import dataclass
from pathlib import Path

import jinja2

from cutlass_fuse.cli import output
from cutlass_fuse.cli.records import Result, Run

_MARKER_SPACING = 21  # pixels between the centres of numbered markers


@dataclass(frozen=True)
class Axis:
    """Logarithmic, from 10**low at pixel `start` to 10**high at `end`."""

    low: int
    high: int
    start: float
    end: float

    @classmethod
    def around(cls, values: list[float], start: float, end: float) -> "Axis":
        powers = [math.log10(value) for value in values]
        return cls(math.floor(min(powers) - 0.05), math.ceil(max(powers) + 0.05), start, end)

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[float]:
        return [10.0**power for power in range(self.low, self.high + 1)]


@dataclass(frozen=True)
class Point:
    """A workload's place on the plot, and its number's, moved aside where numbers would overlap."""

    number: int
    result: Result
    x: float
    y: float
    label_x: float
    label_y: float


def _points(run: Run, x: Axis, y: Axis) -> list[Point]:
    shown = [(n, result) for n, result in enumerate(run.results, 1) if result.error is None]
    places = [(x(r.flops / r.bytes_moved), y(r.teraflops)) for _, r in shown]
    taken = list(places)
    points = []
    for (number, result), place in zip(shown, places, strict=True):
        # A spiral outwards, starting below the point, where the roof leaves room.
        spiral = (
            (place[0] + radius * math.sin(step), place[1] + radius * math.cos(step))
            for step in range(80 if len(shown) <= 50 else 0)
            for radius in [_MARKER_SPACING + step]
        )
        free = (at for at in spiral if all(math.dist(at, t) >= _MARKER_SPACING for t in taken))
        label = next((at for at in free if y.end < at[1] < y.start - 10), place)
        taken.append(label)
        points.append(Point(number, result, *place, round(label[0], 1), round(label[1], 1)))
    return points


def _roofline(run: Run) -> dict[str, object] | None:
    results = [result for result in run.results if result.error is None]
    if not results:
        return None
    slope = run.bandwidth / 1e12  # TFLOP/s for each FLOP per byte
    peaks = sorted({round(result.peak_flops / 1e12, 1) for result in results})
    intensities = [result.flops / result.bytes_moved for result in results]
    x = Axis.around([*intensities, *(peak / slope for peak in peaks)], 70, 1000)
    y = Axis.around([*(result.teraflops for result in results), *peaks], 480, 20)
    start = max(x.ticks[0], y.ticks[0] / slope)
    roofs = [
        (peak, [(start, start * slope), (peak / slope, peak), (x.ticks[-1], peak)])
        for peak in peaks
    ]
    return {"x": x, "y": y, "roofs": roofs, "points": _points(run, x, y)}


def to_html(run: Run) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return environment.from_string(source).render(run=run, plot=_roofline(run), output=output)
