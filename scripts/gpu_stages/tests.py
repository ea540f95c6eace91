"""Runs pytest on the GPU, and says which tests failed and why."""

import json
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from gpu_stages.stage import Stage

Record = dict[str, Any]  # as `Results` in tests/conftest.py writes them

_TEST_SECONDS = 120  # A test may wait for several compiles.
_MOST_WORKERS = 16  # Each holds a CUDA context.
_MOST_SHOWN = 12
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # JAX would take three quarters of the GPU's memory.
}


def run_tests(
    stage: Stage,
    step: str,
    selection: Sequence[str],
    environment: Mapping[str, str] = {},
    wrapper: Sequence[str] = (),
    share: float = 1,
) -> list[Record]:
    """One record for each test that ended. A process that loses the GPU or hangs is replaced."""
    settings, results = stage.settings, stage.folder / f"{step}.jsonl"
    options = [
        *("-p", "xdist.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider"),
        *("--gpu", "--quiet", "--tb=short", "--continue-on-collection-errors"),
        *("-m", "not exhaustive and not downloads", f"--results={results}"),
        # xdist's `auto` would count physical cores, and those that this process may not use.
        f"--numprocesses={min(len(os.sched_getaffinity(0)), _MOST_WORKERS)}",
        *("--dist=worksteal", "--max-worker-restart=1000"),
        # The default, a signal, would not end a wait in the driver.
        *(f"--timeout={_TEST_SECONDS * settings.patience}", "--timeout-method=thread"),
    ]
    if settings.stand_in:
        options += ["--stand-in", *(f"--plant={plant}" for plant in settings.plants)]
    command = [*wrapper, sys.executable, "-m", "pytest", *options, *selection]
    status = stage.run(step, command, {**_ENVIRONMENT, **environment}, share)

    records: dict[str, Record] = {}
    lines = results.read_text(encoding="utf-8").split("\n")[:-1] if results.exists() else []
    for record in map(json.loads, lines):
        # A test that loses the GPU fails, and then again as its process ends. The first says why.
        if records.get(record["test"], {}).get("outcome") != "failed":
            records[record["test"]] = record
    if status is None:
        stage.problem(f"{step} was stopped at its time limit, after {len(records)} tests")
    elif status and not any(record["outcome"] == "failed" for record in records.values()):
        stage.problem(f"{step} ended with status {status}:\n{stage.log(step)[-1500:]}")
    return list(records.values())


def report(stage: Stage, subject: str, records: Sequence[Record]) -> None:
    """Counts the outcomes, and names the failures, those with one reason together."""
    counts = Counter(record["outcome"] for record in records)
    stage.say(f"{subject} {', '.join(f'{count} {name}' for name, count in counts.most_common())}")
    if not counts["passed"] and not counts["failed"]:
        stage.problem("no test ran")
    failures = defaultdict(list)
    for record in records:
        reason = record["reason"].strip().partition("\n")[0][:300]
        if record["outcome"] == "failed" or "lost the GPU" in reason:
            failures[reason].append(record["test"])
    ranked = sorted(failures.items(), key=lambda item: -len(item[1]))
    for reason, (first, *others) in ranked[:_MOST_SHOWN]:
        stage.problem(f"{first}{f' and {len(others)} more' if others else ''}: {reason}")
    if rest := sum(len(tests) for _, tests in ranked[_MOST_SHOWN:]):
        stage.problem(f"{rest} more tests failed; the archive has each")
