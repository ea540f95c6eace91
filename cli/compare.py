"""Judges a run against a baseline: by GPU timings, or by the figures that are exact."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from cutlass_fuse.cli.records import CUBLAS, KernelFigures, Result, Run
from cutlass_fuse.errors import FusionError
from cutlass_fuse.tuning.statistics import change_between, paired_ratios

TIME_THRESHOLD = 0.025
INSTRUCTION_THRESHOLD = 0.02
_FALSE_ALARM_RISK = 0.01  # for a whole run, shared among its workloads

Verdict = Literal["regression", "inconclusive", "improved", "new", "ok"]
VERDICTS: tuple[Verdict, ...] = ("regression", "inconclusive", "improved", "new", "ok")
_Finding = tuple[Verdict, str]


@dataclass(frozen=True)
class Judgement:
    workload: str
    verdict: Verdict
    reasons: str


@dataclass(frozen=True)
class Comparison:
    title: str
    notes: list[str]
    judgements: list[Judgement]
    strict: bool

    def fails(self, judgement: Judgement) -> bool:
        return judgement.verdict in VERDICTS[: 2 if self.strict else 1]

    @property
    def failed(self) -> bool:
        return any(map(self.fails, self.judgements))


def _version_changes(before: dict[str, str], after: dict[str, str]) -> str:
    names = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    return ", ".join(f"{n} {before.get(n, 'none')} -> {after.get(n, 'none')}" for n in names)


def _figure(
    what: str, before: int, after: int, tolerance: float = 0.0, worse: Verdict = "regression"
) -> Iterator[_Finding]:
    if before != after:
        text = f"{what} {before} -> {after}" + (f" ({after / before - 1:+.1%})" if before else "")
        if abs(after - before) <= tolerance * before:
            yield "ok", text
        else:
            yield worse if after > before else "improved", text


def _by_role(result: Result) -> dict[str, KernelFigures]:
    """Counting GEMMs and passes apart keeps a GEMM matched when a pass comes or goes."""
    gemms = [kernel for kernel in result.kernels if kernel.config is not None]
    passes = [kernel for kernel in result.kernels if kernel.config is None]
    return {
        f"{role} {number}": kernel
        for role, kernels in (("GEMM", gemms), ("pass", passes))
        for number, kernel in enumerate(kernels, start=1)
    }


def _exact_findings(
    before: Result, after: Result, tolerance: float, same_toolchain: bool
) -> Iterator[_Finding]:
    yield from _figure("kernels", len(before.kernels), len(after.kernels))
    yield from _figure("bytes moved", before.bytes_moved, after.bytes_moved)
    yield from _figure("workspace bytes", before.workspace_bytes, after.workspace_bytes)
    # A spill slows users down whichever compiler made it, so it fails under any toolchain.
    old_spills, new_spills = (sum(k.spill_bytes for k in r.kernels) for r in (before, after))
    yield from _figure("spilled bytes", old_spills, new_spills)
    compiled: Verdict = "regression" if same_toolchain else "inconclusive"
    old_kernels = _by_role(before)
    for role, new in _by_role(after).items():
        if (old := old_kernels.get(role)) is None:
            continue
        if old.config != new.config:
            yield "ok", f"{role} config {old.config} -> {new.config}"
        yield from _figure(f"{role} shared bytes", old.shared_bytes, new.shared_bytes)
        yield from _figure(f"{role} registers", old.registers, new.registers, worse=compiled)
        yield from _figure(
            f"{role} instructions", old.instructions, new.instructions, tolerance, compiled
        )


def _against_cublas(result: Result) -> list[float]:
    for rival in result.rivals:
        if rival.name == CUBLAS and rival.timing and result.timing:
            return paired_ratios(result.timing.samples, rival.timing.samples)
    return []


def _timed_finding(
    before: Result, after: Result, threshold: float, risk: float, same_cublas: bool
) -> _Finding:
    if after.timing is None:
        return "regression", "the new run has no timing"
    if before.timing is None:
        return "inconclusive", "the baseline has no timing"
    raw = change = change_between(before.timing.samples, after.timing.samples, risk)
    text = f"{before.timing.median:.1f} -> {after.timing.median:.1f} us ({raw.slowdown:+.1%}"
    # One run cannot see how far the GPU's clocks have moved since the other. cuBLAS, timed in the
    # same rounds, can.
    old_ratios, new_ratios = _against_cublas(before), _against_cublas(after)
    if same_cublas and old_ratios and new_ratios:
        change = change_between(old_ratios, new_ratios, risk)
        text += f"; {change.slowdown:+.1%} against cuBLAS"
    text += f", noise {change.noise:.1%})"
    bar = max(threshold, change.noise)
    if change.slowdown > bar and raw.slowdown > threshold / 2:
        return "regression", text
    if change.slowdown < -bar and raw.slowdown < -threshold / 2:
        return "improved", text
    too_noisy = change.noise > threshold and change.slowdown + change.noise > threshold
    unsure = too_noisy or max(change.slowdown, raw.slowdown) > threshold
    return "inconclusive" if unsure else "ok", text


def _check_alike(baseline: Run, run: Run, exact: bool) -> None:
    if baseline.arch != run.arch or (baseline.gpu != run.gpu and not exact):
        hint = "record a baseline on the same kind of GPU"
        if baseline.arch == run.arch:
            hint += ", or pass --exact to compare only the figures that need none"
        raise FusionError(f"cannot compare a run on {run.machine} with {baseline.machine}", hint)
    if not baseline.results:
        raise FusionError("the baseline has no workloads")


def compare_runs(
    baseline: Run,
    run: Run,
    threshold: float | None = None,
    exact: bool = False,
    strict: bool = False,
) -> Comparison:
    """`threshold` is a fraction: of the time, or in the exact tier of the instruction count."""
    _check_alike(baseline, run, exact)
    timed = run.gpu is not None and not exact
    if threshold is None:
        threshold = TIME_THRESHOLD if timed else INSTRUCTION_THRESHOLD
    notes = []
    if toolchain := _version_changes(baseline.toolchain, run.toolchain):
        notes.append(f"The toolchain changed: {toolchain}.")
        if not timed:
            notes.append(
                "So more registers or instructions are inconclusive; the rest still gates."
            )
    notes += [
        f"The {name} was interrupted."
        for name, each in (("baseline", baseline), ("new run", run))
        if each.interrupted
    ]
    same_cublas = baseline.rival_versions.get("torch") == run.rival_versions.get("torch")

    def findings(before: Result, after: Result | None) -> list[_Finding]:
        if after is None:
            return [("regression", "missing from the new run")]
        if after.failed:
            return [("regression", after.error or "a candidate gave a wrong result")]
        if before.error is not None:
            return [("improved", "it failed in the baseline")]
        if (before.epilogue, before.operands) != (after.epilogue, after.operands):
            return [("regression", f"another problem: it was {before.epilogue} {before.operands}")]
        if not timed:
            return list(_exact_findings(before, after, threshold, not toolchain))
        risk = _FALSE_ALARM_RISK / len(baseline.results)
        found = [_timed_finding(before, after, threshold, risk, same_cublas)]
        if before.configs != after.configs:
            found.append(("ok", f"config {' '.join(before.configs)} -> {' '.join(after.configs)}"))
        return found

    unmatched = {result.name: result for result in run.results}
    judgements = []
    for before in baseline.results:
        found = findings(before, unmatched.pop(before.name, None)) or [("ok", "unchanged")]
        found.sort(key=lambda finding: VERDICTS.index(finding[0]))
        judgements.append(Judgement(before.name, found[0][0], "; ".join(f[1] for f in found)))
    for name, result in unmatched.items():
        verdict: Verdict = "regression" if result.failed else "new"
        judgements.append(Judgement(name, verdict, result.error or "not in the baseline"))
    title = f"Timings on {run.machine}" if timed else f"Exact figures for {run.arch}"
    return Comparison(f"{title}, threshold {threshold:.1%}", notes, judgements, strict)
