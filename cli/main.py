"""The commands and their options. Each imports what it needs, so that `--help` is instant."""

import atexit
import functools
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import cutlass_fuse as cf
from cutlass_fuse.cli import progress
from cutlass_fuse.cli.text import printable
from cutlass_fuse.errors import CompileError, FusionError

if TYPE_CHECKING:
    from cutlass_fuse.cli.selection import Selection

Command = Callable[..., int]

_FILE = click.Path(dir_okay=False, path_type=Path)
_RIVALS = ("eager", "compile", "cublas", "quack")
_TOP_WITHOUT_GPU = 4
_SIZES = "A number, a list such as 16,64, or start:end:step."

_arch = click.option("--arch", help="sm_90a, sm_80, ...  [default: the GPU's, or sm_90a]")
_outputs = click.option(
    "--output", "-o", "outputs", type=_FILE, multiple=True, help="Save as .json or .csv."
)
_report = click.option("--report", type=_FILE, help="Write one self-contained HTML page.")


class _Range(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return self.fail("nan is not a number", param, ctx) if math.isnan(number) else number


def _selects_workloads(command: Command) -> Command:
    """Adds the options that name workloads, and passes them on as one `Selection`."""

    @click.argument("target", required=False)
    @click.argument("operands", nargs=-1)
    @click.option("--m", metavar="SIZES", help=_SIZES)
    @click.option("--n", metavar="SIZES", help="Likewise.")
    @click.option("--k", metavar="SIZES", help="Likewise.")
    @click.option("--batch_count", "--batch-count", metavar="SIZES", help="Products in a batch.")
    @click.option("--split_k_slices", "--split-k-slices", metavar="SIZES", help="Force K slices.")
    @click.option("--dtype", help="Of operands that name none.  [default: bf16]")
    @click.option("--shapes", type=_FILE, help="A CSV file with the columns m, n, k[, batch].")
    @click.option(
        "--suite", "suites", multiple=True, help="plain, decode, thin, encoder, llm, all, or a CSV."
    )
    @functools.wraps(command)
    def select(**options: Any) -> int:
        from cutlass_fuse.cli.selection import Selection

        selection = Selection(**{name: options.pop(name) for name in Selection.__annotations__})
        return command(selection, **options)

    return select


def _rival_list(context: click.Context, option: click.Parameter, text: str) -> list[str]:
    words = [] if text.lower() == "none" else dict.fromkeys(text.lower().split(","))
    return [click.Choice(_RIVALS).convert(word.strip(), option, context) for word in words]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="cutlass-fuse")
def cutfuse() -> None:
    """Profile, tune and guard fused GEMMs.

    Exit status: 0 fine, 1 a regression or a wrong result, 2 bad input.
    """


@cutfuse.command()
@_selects_workloads
@_arch
@click.option(
    "--config", "configs", multiple=True, help="Try only this tile config; store nothing."
)
@click.option("--exclude", "exclusions", multiple=True, help="Never run this tile config.")
@click.option(
    "--top",
    type=click.IntRange(1),
    help=f"Candidates for each GEMM.  [default: all; {_TOP_WITHOUT_GPU} without a GPU]",
)
@click.option(
    "--budget",
    type=_Range(0, 3600, min_open=True),
    default=4.0,
    show_default=True,
    help="Seconds of timing for each workload.",
)
@click.option(
    "--rivals", default=",".join(_RIVALS), show_default=True, callback=_rival_list, help="Or none."
)
@click.option("--no-gpu", is_flag=True, help="Estimate, even if there is a GPU.")
@click.option("--exact", is_flag=True, help="Only compile the untuned plans, for `compare`.")
@_outputs
@_report
def profile(
    selection: "Selection",
    arch: str | None,
    configs: Sequence[str],
    exclusions: Sequence[str],
    top: int | None,
    budget: float,
    rivals: Sequence[str],
    no_gpu: bool,
    exact: bool,
    outputs: Sequence[Path],
    report: Path | None,
) -> int:
    """Find the best tile config.

    Times are measured on a GPU, and estimated without one.

    TARGET is a built-in (see `cutfuse list`), an expression, or file.py:function.

    \b
    cutfuse profile bias_gelu --m 16384 --n 3072 --k 768
    cutfuse profile "gelu(x @ w.T + b)" x=bf16:4096x768 w=bf16:3072x768 b=bf16:3072
    cutfuse profile layers.py:mlp_in x=Mx4096 w=28672x4096 b=bf16:28672 --m 16,4096
    cutfuse profile --suite llm --output run.json --report run.html
    """
    from cutlass_fuse.cli import files, ranks, session
    from cutlass_fuse.cli.profiler import Profiler
    from cutlass_fuse.gemm.config import TileConfig

    workloads = selection.workloads()
    save = files.RunWriter(outputs, report, selection.files)
    pinned = [TileConfig.parse(config) for config in dict.fromkeys(configs)]
    excluded = [TileConfig.parse(config) for config in exclusions]
    with ranks.this_rank() as rank:
        device, target, reason = session.find_gpu(arch, rank.gpu, not (no_gpu or exact))
        if exact:
            top, heading = 1, f"Exact figures of the untuned plans, for {target.arch}."
        elif device is None:
            top = top or _TOP_WITHOUT_GPU
            heading = f"No GPU is used ({reason}): all times are estimated, for {target.arch}."
        else:
            heading = f"Timing on {device.name} ({target.arch})."
        profiler = Profiler(
            target, device, progress.show, top, pinned, not exact, budget, rivals, excluded
        )
        return session.profile_all(profiler, workloads, rank, save, heading, exact)


@cutfuse.command()
@click.argument("baseline", type=_FILE)
@click.argument("run", type=_FILE)
@click.option(
    "--threshold",
    type=_Range(0, 1000),
    help="The percentage that is let pass.  [default: 2.5 of time, 2 of instructions]",
)
@click.option("--exact", is_flag=True, help="Ignore timings, and gate on the exact figures.")
@click.option("--strict", is_flag=True, help="Fail on what is inconclusive, too.")
@click.option(
    "--format",
    "style",
    type=click.Choice(["terminal", "markdown", "junit"]),
    default="terminal",
    help="Of what is printed.",
)
@click.option("--markdown", type=_FILE, help="Also write Markdown here.")
@click.option("--junit", type=_FILE, help="Also write JUnit XML here.")
def compare(
    baseline: Path,
    run: Path,
    threshold: float | None,
    exact: bool,
    strict: bool,
    style: str,
    **paths: Path | None,
) -> int:
    """Compare two JSON runs; exit 1 on a regression."""
    from cutlass_fuse.cli import files
    from cutlass_fuse.cli.compare import compare_runs
    from cutlass_fuse.cli.records import load_run
    from cutlass_fuse.cli.verdicts import FORMATS

    fraction = None if threshold is None else threshold / 100
    before, after = (load_run(path, complete=True) for path in (baseline, run))
    comparison = compare_runs(before, after, fraction, exact, strict)
    for name, path in paths.items():
        if path is not None:
            files.check_writable(path, [baseline, run])
            files.write(path, FORMATS[name](comparison))
    click.echo(FORMATS[style](comparison), nl=False)
    return int(comparison.failed)


@cutfuse.command()
@click.argument("runs", type=_FILE, nargs=-1, required=True)
@_outputs
@_report
def merge(runs: Sequence[Path], outputs: Sequence[Path], report: Path | None) -> int:
    """Join JSON runs, or turn one into CSV or a report."""
    from cutlass_fuse.cli import files, output
    from cutlass_fuse.cli.records import load_run, merge_runs

    save = files.RunWriter(outputs, report, runs)
    run = merge_runs([load_run(path, complete=True) for path in runs])
    save(run)
    click.echo(output.summary(run))
    return 0


@cutfuse.command()
@_selects_workloads
@_arch
@click.option("--config", help="The tile config.  [default: the one that a call would use]")
@click.option("--name", default="fused_gemm", show_default=True, help="Of the C function.")
@click.option("--output", "-o", type=_FILE, help="[default: standard output]")
def emit(
    selection: "Selection", arch: str | None, config: str | None, name: str, output: Path | None
) -> int:
    """Write one workload as stand-alone CUDA C++, with a launcher."""
    from cutlass_fuse.cli import emit, files, session
    from cutlass_fuse.gemm.config import TileConfig

    workload, *others = selection.workloads()
    if others:
        raise FusionError(f"emit writes one workload, not {1 + len(others)}")
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise FusionError(f"--name {name!r} is not a C identifier")
    if output is not None:
        files.check_writable(output, selection.files)
    device, target, _ = session.find_gpu(arch, 0, wanted=True)
    problem = workload.problem(device=device)
    plan = problem.plan(target, **({"config": TileConfig.parse(config)} if config else {}))
    if output is None and len(plan.gemms) > 1:
        raise FusionError(f"its {len(plan.gemms)} GEMMs need a file each", "give --output")
    plan.compile()
    for number, source in enumerate(emit.emit(name, workload.name, problem, plan), start=1):
        if output is None:
            click.echo(source, nl=False)
        else:
            path = output.with_stem(f"{output.stem}.{number}") if number > 1 else output
            files.write(path, source)
            click.echo(f"Wrote {path}.")
    return 0


@cutfuse.command()
@_selects_workloads
@_arch
@click.option("--candidates", is_flag=True, help="Also build all that tuning would try.")
def precompile(selection: "Selection", arch: str | None, candidates: bool) -> int:
    """Fill the cache with the kernels of these workloads. Needs no GPU."""
    from cutlass_fuse.cli import session
    from cutlass_fuse.cli.profiler import Profiler
    from cutlass_fuse.compiler import cache

    workloads = selection.workloads()
    device, target, _ = session.find_gpu(arch, 0, wanted=True)
    errors = Profiler(target, device, progress.show, None if candidates else 1).prepare(workloads)
    if errors:
        raise CompileError(errors[0])
    progress.clear()
    click.echo(f"Compiled {len(workloads)} workloads for {target.arch} into {cache.directory()}.")
    return 0


@cutfuse.command(name="list")
def list_builtins() -> int:
    """Show the built-in epilogues and suites."""
    from cutlass_fuse.cli.epilogues import BUILTINS
    from cutlass_fuse.cli.text import table
    from cutlass_fuse.cli.workloads import SUITES, load_suite

    rows = [[name, str(each.function.__doc__)] for name, each in BUILTINS.items()]
    rows += [[f"--suite {s}", ", ".join(each.name for each in load_suite(s))] for s in SUITES]
    click.echo("\n".join(table(rows)))
    return 0


@cutfuse.command()
def doctor() -> int:
    """Check the toolchain, the GPU and the cache."""
    from cutlass_fuse.cli.doctor import examine

    healthy = True
    for subject, finding, fine in examine():
        click.echo(f"{subject:10} {finding}")
        healthy &= fine
    return int(not healthy)


@cutfuse.group()
def cache() -> None:
    """Look at or empty the compile cache.

    CUTFUSE_CACHE_DIR moves it.
    """


@cache.command()
def info() -> int:
    """Show where it is and what it holds."""
    from cutlass_fuse.cli.doctor import cache_lines

    for subject, text in cache_lines():
        click.echo(f"{subject:10} {text}")
    return 0


@cache.command()
def clear() -> int:
    """Delete compiled code. Tuned configs stay."""
    from cutlass_fuse.compiler import cache

    gone = cache.clear()
    click.echo(f"Deleted {gone.gemms} GEMMs and {gone.kernels} kernels from {gone.directory}.")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and gives its exit status. Bad input gets one line."""
    try:
        return int(cutfuse.main(arguments, "cutfuse", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.Abort:
        message, status = "interrupted", 130
    except click.ClickException as error:
        message, status = printable(error.format_message()), 2
    except FusionError as error:
        # An expression has no line of the user's, so its errors point into the parser.
        is_users = error.location and not error.location.filename.startswith(cf.__path__[0])
        place = f"{error.location}: " if is_users else ""
        hint = f"; {error.hint}" if error.hint else ""
        message, status = printable(place + error.message + hint), 2
    except OSError as error:
        message, status = printable(f"{error.filename or 'error'}: {error.strerror or error}"), 2
    except (CompileError, cf.DriverError) as error:
        from cutlass_fuse.runtime.device import DeviceFault

        message, status = str(error), 1
        if arguments is None and isinstance(error, DeviceFault):
            # CUDA's and torch's own clean-up would wait for a kernel that hangs.
            atexit.register(os._exit, status)
    progress.clear()
    click.echo(f"cutfuse: {message}", err=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
