"""`cutfuse profile`, from its options to its exit status."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from cutlass_fuse.cli import output, progress
from cutlass_fuse.cli.files import RunWriter
from cutlass_fuse.cli.profiler import Profiler
from cutlass_fuse.cli.ranks import Rank
from cutlass_fuse.cli.text import printable
from cutlass_fuse.cli.workloads import Workload
from cutlass_fuse.gemm.target import Target, target_for
from cutlass_fuse.runtime.device import DeviceFault
from cutlass_fuse.runtime.placement import DEFAULT_ARCH
from cutlass_fuse.tuning import store

if TYPE_CHECKING:
    from cutlass_fuse.runtime.driver import CudaDevice

INTERRUPTED = 130  # as shells report SIGINT


def find_gpu(
    arch: str | None, ordinal: int, wanted: bool
) -> tuple["CudaDevice | None", Target, str]:
    """The GPU if there is one of `arch`, what to plan for, and if there is none, why."""
    target = target_for(arch or DEFAULT_ARCH)
    if not wanted:
        return None, target, "as asked"
    from cutlass_fuse.runtime import driver

    if reason := driver.unavailable_reason():
        return None, target, reason
    device = driver.gpu(ordinal)
    if arch is not None and device.target.arch != target.arch:
        return None, target, f"{device.name} is {device.target.arch}"
    return device, device.target, ""


def profile_all(
    profiler: Profiler,
    workloads: Sequence[Workload],
    rank: Rank,
    save: RunWriter,
    heading: str,
    exact: bool,
) -> int:
    """Prints and saves each result as it comes. A fault or a hang of the GPU ends the run."""
    share = rank.share(workloads)
    profiler.prepare(share)
    run = profiler.start()
    progress.clear()
    if rank.number == 0:
        click.echo(heading + "\n")
    try:
        for workload in share:
            result = profiler.profile(workload)
            run.results.append(result)
            progress.clear()
            if result.failed or not exact:
                click.echo(output.details(run, result))
            if result.lost_gpu:
                break
            if rank.number == 0:
                save.checkpoint(run)
    except KeyboardInterrupt:
        run.interrupted = True
    run.interrupted |= len(run.results) < len(share)
    progress.clear()
    # An interrupted rank waits for the others: torchrun passes Ctrl-C on to them all.
    merged = rank.gather(run, [workload.name for workload in workloads])
    if merged is None:
        return 0  # torchrun would stop rank 0, which still has the results to write.
    if merged.results:
        save(merged)
    if exact:
        click.echo(output.exact_summary(merged))
    elif len(merged.results) > 1:
        click.echo(output.summary(merged))
    if merged.copy_bandwidth:
        click.echo(f"A plain copy moves {merged.copy_bandwidth / 1e9:.0f} GB/s.")
    if merged.gpu and not profiler.configs:
        click.echo(f"Later calls use these winners, from {store.directory()}.")
    finished = f"{sum(not each.lost_gpu for each in merged.results)} of {len(workloads)} finished"
    for result in merged.results:
        if result.lost_gpu:
            raise DeviceFault(f"in {printable(result.name)}, {result.error}; {finished}")
    if merged.interrupted:
        click.echo(f"Interrupted: {finished}.", err=True)
        return INTERRUPTED
    return int(any(result.failed for result in merged.results))
