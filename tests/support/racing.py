"""A stand-in GPU on which races are quick, and configs take the time that a test says."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

from cutlass_fuse.planner import GemmKernel
from cutlass_fuse.tuning import race
from support.configs import COOPERATIVE, PINGPONG
from support.fake_cuda import fake_gpus


def run_graphs_on_the_clock(cuda):
    """From now on, the kernels of graphs only move the clock, and copies move it too. Gives the
    list to which each replay adds its launches."""
    replayed = []

    def replay(graph, stream, real=cuda.cuGraphLaunch):
        first = len(cuda.launches)
        with mock.patch.object(cuda.devices[0], "launch"):
            real(graph, stream)
        replayed.append(cuda.launches[first:])

    def copy(*arguments, real=cuda.cuMemcpyDtoDAsync):
        cuda.seconds += arguments[2] / 1e12
        real(*arguments)

    cuda.cuGraphLaunch, cuda.cuMemcpyDtoDAsync = replay, copy
    return replayed


@contextmanager
def racing_gpu(folder, candidates=(PINGPONG, COOPERATIVE), **options):
    """Kernels run in the emulator, except in graphs, where they only move the clock.

    `microseconds` has each config's time, to which 1% of noise and some outliers are added.
    `replayed` lists the launches of graphs. Winners go to `folder`, and `options` to the device.
    """
    generator = np.random.default_rng(0)
    with (
        fake_gpus(**options) as gpus,
        mock.patch.dict("os.environ", CUTFUSE_PROFILE_DIR=str(folder)),
        mock.patch.object(GemmKernel, "candidates", lambda kernel: list(candidates)),
        mock.patch.object(race, "_MOST_CALLS", 2),
        mock.patch.object(race, "MOST_ROUNDS", 16),
        mock.patch.object(race, "time", SimpleNamespace(monotonic=lambda: gpus.cuda.seconds)),
    ):
        cuda, times = gpus.cuda, {PINGPONG: 100.0, COOPERATIVE: 80.0}
        replayed = run_graphs_on_the_clock(cuda)
        gpu = SimpleNamespace(gpus=gpus, cuda=cuda, microseconds=times, replayed=replayed)

        def duration(run):
            config = COOPERATIVE if run.record.cluster != (1, 1, 1) else PINGPONG
            outlier = 2 if generator.random() < 0.002 else 1
            return times[config] * 1e-6 * generator.normal(1, 0.01) * outlier

        cuda.duration = duration
        yield gpu
        if not (cuda.sticky or cuda.hangs):
            assert not cuda.refusals
            assert not cuda.allocations, "device memory leaked"
