"""The results of `cutfuse profile`, and their JSON form. A new field needs a default."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import msgspec

from cutlass_fuse.cli.tables import read_text
from cutlass_fuse.errors import FusionError
from cutlass_fuse.tuning.statistics import Timing

FORMAT = "cutlass-fuse run"
VERSION = 1
MAX_RUN_BYTES = 2**29
CUBLAS = "cuBLAS"  # the rival that computes the bare products

_MAY_BE_ZERO = ("gemm", "shared_bytes", "spill_bytes", "workspace_bytes")


@dataclass
class KernelFigures:
    """What is exactly known of a compiled kernel. Only GEMMs have a config."""

    config: str | None
    registers: int
    spill_bytes: int
    shared_bytes: int
    instructions: int


@dataclass
class Candidate:
    """One config for the plan's GEMM number `gemm`. Times are for the whole function."""

    gemm: int
    config: str
    status: str  # as a `Trial`'s
    estimated_us: float
    detail: str = ""
    figures: KernelFigures | None = None
    timing: Timing | None = None


@dataclass
class Rival:
    """Another way to get the result. Without a timing, `detail` says why."""

    name: str
    timing: Timing | None = None
    detail: str = ""


@dataclass
class Result:
    """`kernels` and the byte counts are the untuned plan's, so they repeat from run to run.
    `configs` are the chosen ones, one to a GEMM, and the times are theirs."""

    name: str
    epilogue: str = ""
    operands: str = ""
    flops: int = 0
    peak_flops: float = 0.0
    bytes_moved: int = 0
    unfused_bytes: int = 0
    workspace_bytes: int = 0
    kernels: list[KernelFigures] = field(default_factory=list)
    configs: list[str] = field(default_factory=list)
    estimated_us: float = 0.0
    timing: Timing | None = None
    candidates: list[Candidate] = field(default_factory=list)
    rivals: list[Rival] = field(default_factory=list)
    check: str = ""
    error: str | None = None
    lost_gpu: bool = False  # to a fault or a hang, which `error` describes

    @property
    def microseconds(self) -> float:
        return self.timing.median if self.timing else self.estimated_us

    @property
    def teraflops(self) -> float:
        return self.flops / self.microseconds / 1e6

    @property
    def gigabytes_per_second(self) -> float:
        return self.bytes_moved / self.microseconds / 1e3

    @property
    def failed(self) -> bool:
        return self.error is not None or any(c.status == "wrong" for c in self.candidates)

    def roofline_share(self, bandwidth: float) -> float:
        floor = max(self.flops / self.peak_flops, self.bytes_moved / bandwidth)
        return floor * 1e6 / self.microseconds

    def speedup_over(self, rival: Rival) -> float | None:
        """Below 1 is a loss."""
        return rival.timing.median / self.microseconds if rival.timing else None


@dataclass
class Run:
    """`gpu` is None when nothing was measured. Bandwidths are in bytes a second."""

    format: str
    version: int
    arch: str
    gpu: str | None
    bandwidth: float
    toolchain: dict[str, str]
    results: list[Result]
    rival_versions: dict[str, str] = field(default_factory=dict)
    copy_bandwidth: float | None = None
    interrupted: bool = False

    @property
    def basis(self) -> str:
        return "estimated" if self.gpu is None else "measured"

    @property
    def machine(self) -> str:
        return f"{self.arch}, no GPU" if self.gpu is None else f"{self.gpu} ({self.arch})"


@dataclass
class _Stamp:
    format: str
    version: int


@dataclass
class _Workspace:
    workspace_bytes: int


@dataclass
class _Workspaces:
    """A workspace may be 0, so only its absence tells that the figure is missing."""

    results: list[_Workspace]


def to_json(run: Run) -> str:
    return msgspec.json.format(msgspec.json.encode(run), indent=1).decode() + "\n"


def load_run(path: Path, *, complete: bool = False) -> Run:
    """With `complete`, a figure that is missing is an error, and does not pass for 0."""
    text = read_text(path, MAX_RUN_BYTES)
    try:
        stamp = msgspec.json.decode(text, type=_Stamp)
        if stamp.format != FORMAT:
            raise FusionError(f"{path} holds a {stamp.format!r:.60}, not a run")
        if stamp.version > VERSION:
            raise FusionError(
                f"{path} has format version {stamp.version}; this release reads up to {VERSION}",
                "upgrade cutlass-fuse",
            )
        run = msgspec.json.decode(text, type=Run)
        if complete:
            msgspec.json.decode(text, type=_Workspaces)
    except (msgspec.DecodeError, RecursionError) as error:
        raise FusionError(f"{path} is not a JSON run from `cutfuse profile`: {error}") from None
    check_distinct([result.name for result in run.results], f"{path}: ")
    for result in run.results:
        timed: list[Result | Rival | Candidate] = [result, *result.rivals, *result.candidates]
        for timing in filter(None, (each.timing for each in timed)):
            figures = (timing.median, timing.low, timing.high, *timing.samples)
            if not timing.samples or not all(map(_is_plausible, figures)):
                raise FusionError(f"{path}: {result.name!r} has an empty or non-positive timing")
    if complete:
        _check_complete(run, path)
    return run


def _is_plausible(figure: float) -> bool:
    return 1e-9 < figure < 1e30


def _check_complete(run: Run, path: Path) -> None:
    # Without its timing, a measured run would show the estimate as a measurement.
    required = {"kernels", "configs"} | (set() if run.gpu is None else {"timing"})

    def check(subject: str, name: str, value: object) -> None:
        if isinstance(value, int | float) and not isinstance(value, bool):
            is_usable = _is_plausible(value) or (value == 0 and name in _MAY_BE_ZERO)
        else:
            is_usable = bool(value) or name not in required
        if not is_usable:
            raise FusionError(
                f"{path}: {subject} has no usable `{name}`: {value!s:.40}",
                "record it again with `cutfuse profile`",
            )

    check("the run", "bandwidth", run.bandwidth)
    for result in (result for result in run.results if result.error is None):
        usable = [candidate for candidate in result.candidates if candidate.status == "ok"]
        records: list[Result | KernelFigures | Candidate] = [result, *result.kernels, *usable]
        for record in records:
            for each in fields(record):
                if record is result or each.name != "timing":  # Not every candidate is timed.
                    check(f"{result.name!r:.200}", each.name, getattr(record, each.name))


def check_distinct(names: Sequence[str], prefix: str = "") -> None:
    """Runs are compared by workload name."""
    for name, count in Counter(names).items():
        if count > 1:
            raise FusionError(f"{prefix}the workload {name!r} appears {count} times")


def merge_runs(runs: Sequence[Run]) -> Run:
    first = runs[0]
    for run in runs:
        if run.machine != first.machine:
            raise FusionError(f"cannot merge a run on {first.machine} with one on {run.machine}")
        if run.toolchain != first.toolchain:
            raise FusionError("cannot merge runs that were built with different toolchains")
    results = [result for run in runs for result in run.results]
    check_distinct([result.name for result in results])
    return replace(first, results=results, interrupted=any(run.interrupted for run in runs))
