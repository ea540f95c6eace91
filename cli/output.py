"""A run for the terminal and for spreadsheets. An estimate always says that it is one."""

import csv
import io
from collections.abc import Sequence
from statistics import geometric_mean

from cutlass_fuse.cli.records import Candidate, Result, Run
from cutlass_fuse.cli.text import printable, spreadsheet_cell, table
from cutlass_fuse.tuning.statistics import Timing


def duration(timing: Timing | None, estimated_us: float = 0.0) -> str:
    if timing is not None:
        return f"{timing.median:.1f} us ±{timing.high / timing.median - 1:.1%}"
    return f"{estimated_us:.1f} us estimated" if estimated_us else "-"


def rates(run: Run, result: Result) -> list[str]:
    """Time, TFLOP/s, GB/s and share of the roofline."""
    word = "" if result.timing else " estimated"
    return [
        duration(result.timing, result.estimated_us),
        f"{result.teraflops:.1f} TFLOP/s{word}",
        f"{result.gigabytes_per_second:.0f} GB/s{word}",
        f"{result.roofline_share(run.bandwidth):.0%} of the roofline{word}",
    ]


def ratio(speedup: float | None) -> str:
    if speedup is None:
        return "-"
    return f"{speedup:.2f}x" + (" (a loss)" if round(speedup, 2) < 1 else "")


def ranked(result: Result) -> list[Candidate]:
    def order(candidate: Candidate) -> tuple[int, bool, float]:
        time = candidate.timing.median if candidate.timing else candidate.estimated_us
        return candidate.gemm, candidate.status != "ok", time

    return sorted(result.candidates, key=order)


def is_chosen(result: Result, candidate: Candidate) -> bool:
    return result.configs[candidate.gemm : candidate.gemm + 1] == [candidate.config]


def status(candidate: Candidate) -> str:
    return candidate.status + (f": {candidate.detail:.200}" if candidate.detail else "")


def rival_names(run: Run) -> list[str]:
    """Those that were timed at least once."""
    timed = (rival.name for result in run.results for rival in result.rivals if rival.timing)
    return list(dict.fromkeys(timed))


def speedups(result: Result, names: Sequence[str]) -> list[float | None]:
    found = {rival.name: result.speedup_over(rival) for rival in result.rivals}
    return [found.get(name) for name in names]


def details(run: Run, result: Result) -> str:
    """One workload, with its candidates and rivals."""
    repeats = result.operands in result.name
    lines = [printable(result.name if repeats else f"{result.name}: {result.operands}")]
    several = any(candidate.gemm for candidate in result.candidates)
    rows = [["", "config", "time", "registers", "spills", "instructions", "status"]]
    for candidate in ranked(result):
        used = candidate.figures
        counts = (used.registers, used.spill_bytes, used.instructions) if used else "---"
        rows.append(
            [
                "*" * is_chosen(result, candidate),
                f"GEMM {candidate.gemm + 1}: " * several + candidate.config,
                duration(candidate.timing, candidate.estimated_us),
                *map(str, counts),
                status(candidate),
            ]
        )
    body = table(rows, right=(2, 3, 4, 5)) if result.candidates else []
    if result.error is not None:
        body.append(printable(f"FAILED: {result.error:.2000}"))
    else:
        body += [
            result.check,
            f"chosen: {', '.join(result.configs)}",
            ", ".join(rates(run, result)),
        ]
    rows = [
        [
            f"against {rival.name}",
            ratio(result.speedup_over(rival)),
            rival.detail or duration(rival.timing),
        ]
        for rival in result.rivals
    ]
    return "\n".join([*lines, *("  " + line for line in (*body, *table(rows))), ""])


def summary(run: Run) -> str:
    """One line to a workload."""
    names = rival_names(run)
    word = "" if run.gpu else "estimated "
    figures = [word + name for name in ("us", "TFLOP/s", "GB/s", "roofline")]
    rows = [["workload", "config", *figures, *(f"vs {name}" for name in names)]]
    for result in run.results:
        if result.error is not None:
            rows.append([result.name, "FAILED", *"-" * (len(rows[0]) - 2)])
            continue
        rows.append(
            [
                result.name,
                " ".join(result.configs),
                f"{result.microseconds:.1f}",
                f"{result.teraflops:.1f}",
                f"{result.gigabytes_per_second:.0f}",
                f"{result.roofline_share(run.bandwidth):.0%}",
                *map(ratio, speedups(result, names)),
            ]
        )
    if names:
        columns = zip(*(speedups(result, names) for result in run.results), strict=True)
        means = (ratio(geometric_mean(filter(None, column))) for column in columns)
        rows.append(["geometric mean", *[""] * 5, *means])
    return "\n".join(table(rows, right=range(2, len(rows[0]))))


def exact_summary(run: Run) -> str:
    """What `compare` gates on without a GPU. A workload's kernels are joined by a plus."""
    fields = ("registers", "spill_bytes", "shared_bytes", "instructions")
    rows = [["workload", "config", "bytes moved", *(name.replace("_", " ") for name in fields)]]
    for result in run.results:
        figures = ("+".join(str(getattr(k, name)) for k in result.kernels) for name in fields)
        configs = "FAILED" if result.error else " ".join(result.configs)
        rows.append([result.name, configs, str(result.bytes_moved), *figures])
    return "\n".join(table(rows, right=range(2, 7)))


def _csv_row(run: Run, result: Result, names: Sequence[str]) -> dict[str, object]:
    row: dict[str, object] = {
        "name": result.name,
        "epilogue": result.epilogue,
        "operands": result.operands,
        "arch": run.arch,
        "gpu": run.gpu,
        "config": " ".join(result.configs),
    }
    columns = ("us", "tflops", "gb_per_s", "roofline_share")
    figures: Sequence[float | None] = [None] * len(columns)
    if result.error is None:
        share = result.roofline_share(run.bandwidth)
        figures = (result.microseconds, result.teraflops, result.gigabytes_per_second, share)
    row |= {f"{run.basis}_{name}": each for name, each in zip(columns, figures, strict=True)}
    if run.gpu:
        timing = result.timing
        row |= {"low_us": timing and timing.low, "high_us": timing and timing.high}
    row |= dict(zip((f"speedup_vs_{n}" for n in names), speedups(result, names), strict=True))
    chosen = [c.figures for c in result.candidates if c.figures and is_chosen(result, c)]
    return row | {
        "kernels": len(result.kernels),
        "bytes_moved": result.bytes_moved,
        "unfused_bytes": result.unfused_bytes,
        "registers": max((used.registers for used in chosen), default=None),
        "spill_bytes": sum(used.spill_bytes for used in chosen),
        "instructions": sum(used.instructions for used in chosen),
        "status": result.error or ("a candidate is wrong" if result.failed else "ok"),
    }


def to_csv(run: Run) -> str:
    def cell(value: object) -> object:
        if isinstance(value, float):
            return round(value, 4)
        return spreadsheet_cell(value) if isinstance(value, str) else value

    names = rival_names(run)
    rows = [_csv_row(run, result, names) for result in run.results]
    text = io.StringIO()
    csv.writer(text).writerows([*rows[:1], *(map(cell, row.values()) for row in rows)])
    return text.getvalue()
