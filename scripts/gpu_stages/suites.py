"""Times workloads with `cutfuse profile`, and starts it again after one has lost it the GPU."""

import csv
import itertools
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpu_stages import ROOT
from gpu_stages.pack import SITE
from gpu_stages.stage import Stage

if TYPE_CHECKING:
    from cutlass_fuse.cli.records import Result, Run

Row = dict[str, str]

SUITES = sorted(path.stem for path in (ROOT / "profiles/suites").glob("*.csv"))
_SILENCE_SECONDS = 150  # The first compiles, or max-autotune for one workload, may take a while.
_LOSSES_TO_AN_EXCLUSION = 2  # After so many, a config is left out of all workloads.
_STAND_IN_SIZES = {"m": 264, "n": 768, "k": 64}


def rows_of(suites: Sequence[str]) -> list[Row]:
    texts = ((ROOT / f"profiles/suites/{suite}.csv").read_text("utf-8") for suite in suites)
    return [row for text in texts for row in csv.DictReader(text.splitlines())]


def _profile(stage: Stage, step: str, rows: Sequence[Row], options: Sequence[str]) -> None:
    if stage.settings.stand_in:
        rows = [
            row | {axis: str(min(int(row[axis]), most)) for axis, most in _STAND_IN_SIZES.items()}
            for row in rows
        ]
        options = ["--top=3", *options]
    suite, output = stage.folder / f"{step}.csv", stage.folder / f"{step}.json"
    with suite.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, {column: None for row in rows for column in row})
        writer.writeheader()
        writer.writerows(rows)
    command = [*stage.cutfuse(), "profile", f"--suite={suite}", f"--output={output}", *options]
    # With one candidate there is no race, so its "winners" must not displace real ones.
    winners = stage.folder / ("unraced" if "--top=1" in options else "profiles/tuned")
    stage.run(step, command, {"CUTFUSE_PROFILE_DIR": str(winners)}, silence=_SILENCE_SECONDS)


def _load(path: Path) -> "Run | None":
    from cutlass_fuse.cli.records import load_run

    run = load_run(path) if path.exists() else None
    return run if run and run.gpu else None  # If the GPU has gone, its times are estimates.


def _report(stage: Stage, result: "Result") -> None:
    bad = [each for each in result.candidates if each.status in ("wrong", "failed")]
    for candidate in bad:
        what = "is wrong" if candidate.status == "wrong" else "failed"
        stage.problem(f"{result.name}: {candidate.config} {what}: {candidate.detail[:300]}")
    if result.error is not None and (result.lost_gpu or not bad):
        stage.problem(f"{result.name}: {result.error[:300]}")


def _profile_all(stage: Stage, rows: Sequence[Row], options: Sequence[str]) -> None:
    pending, steps = list(rows), (f"profile-{number:03}" for number in itertools.count(1))
    culprits: dict[str, list[str]] = defaultdict(list)  # of each workload
    while pending and stage.seconds_left > 0:
        losses = Counter(config for configs in culprits.values() for config in configs)
        everywhere = {each for each, count in losses.items() if count >= _LOSSES_TO_AN_EXCLUSION}
        own = set(culprits[pending[0]["name"]])
        step, batch = next(steps), pending[:1] if own - everywhere else pending[:]
        excluded = [f"--exclude={config}" for config in sorted(own | everywhere)]
        _profile(stage, step, batch, [*options, *excluded])
        run = _load(stage.folder / f"{step}.json")
        found = run.results if run else []
        for result in found:
            _report(stage, result)
            faulty = [each.config for each in result.candidates if each.status == "faults"]
            culprits[result.name] += faulty
            if not faulty:  # Otherwise it runs again, without that config.
                pending.pop(0)
        has_died = len(found) < len(batch) and not (found and found[-1].lost_gpu)
        if has_died and stage.seconds_left > 0:
            culprit = pending.pop(0)["name"]
            stage.problem(f"{culprit}: the process died or hung:\n{stage.log(step)[-600:]}")
    if pending:
        stage.problem(f"the time ran out before {', '.join(row['name'] for row in pending)}")


def _merge(stage: Stage, count: int, name: str) -> None:
    """Joins the last result of each of `count` workloads."""
    from cutlass_fuse.cli.files import RunWriter
    from cutlass_fuse.cli.output import summary

    runs = list(filter(None, map(_load, sorted(stage.folder.glob("profile-*.json")))))
    if not runs:
        return
    results = {result.name: result for run in runs for result in run.results}
    merged = replace(runs[0], results=list(results.values()), interrupted=len(results) < count)
    folder = stage.folder / "profiles/measured"
    folder.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"[^a-z0-9]+", "-", str(merged.gpu).lower()) + name
    RunWriter([folder / f"{stem}.json"], folder / f"{stem}.html", [])(merged)
    stage.say(summary(merged))
    stage.say(f"A plain copy moves {(merged.copy_bandwidth or 0) / 1e9:.0f} GB/s.")


def time_workloads(stage: Stage, rows: Sequence[Row], options: Sequence[str], name: str) -> None:
    """Saves the run as `profiles/measured/<GPU><name>.json` and `.html`, and shows its table."""
    sys.path[:0] = str(ROOT), str(SITE)
    try:
        _profile_all(stage, rows, options)
    finally:
        _merge(stage, len(rows), name)
