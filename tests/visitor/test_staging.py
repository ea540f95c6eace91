"""The protocol by which the producer warp, the consumers and TMA share memory."""

import re

import pytest

from cutlass_fuse.emitters.gemm_headers import self_contained
from cutlass_fuse.emulator import EmulatorError
from support.configs import COOPERATIVE, PINGPONG
from support.devices import open_device
from support.epilogues import Bench

MODES = ("late", "early", "shuffled")


def five_waves(config):
    """Five ragged tiles for each of two CTAs, using every ring, barrier and scratch area."""
    bench = Bench(2 * config.m - 30, 5 * config.n - 40)
    value = bench.acc * bench.load(bench.rows()) + bench.load(bench.rows()) * bench.load(bench.row)
    value = value + bench.load(bench.column) + bench.load(bench.column).sin()
    bench.store(bench.rows(), value)
    bench.reduce("sum", value, 64, 1)
    return bench


def only_stores(config):
    """Nothing else holds its warps back, and no later fence covers for a missing one."""
    bench = Bench(2 * config.m, 3 * config.n)
    bench.store(bench.rows(), bench.acc, dtype="f32")
    return bench


def only_loads(config):
    """Its boxes go round their ring with no store, whose fence would cover for theirs."""
    bench = Bench(2 * config.m, 3 * config.n)
    bench.reduce("sum", bench.acc * bench.load(bench.rows()), 1, config.n)
    return bench


def only_reductions(config):
    bench = Bench(2 * config.m, 3 * config.n)
    bench.reduce("sum", bench.acc + bench.load(bench.column).sin(), 64, 1)
    return bench


def only_vectors(config):
    """No boxes hold the producer back, and with an odd N there is no barrier for stores."""
    bench = Bench(2 * config.m, 3 * config.n - 1)
    bench.store(bench.rows(), bench.acc * bench.load(bench.row) + bench.load(bench.column).sin())
    return bench


def skipping_sections(config):
    """Only the first and last of five columns of tiles load boxes."""
    bench = Bench(2 * config.m, 5 * config.n)
    for start, extent in ((0, 1), (1, 3), (4, 1)):
        bench.section(start * config.n, extent * config.n)
        bench.store(
            bench.rows(), bench.acc + bench.load(bench.column if start == 1 else bench.rows())
        )
    return bench


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("config", [COOPERATIVE, PINGPONG], ids=str)
@pytest.mark.parametrize("make", [five_waves, skipping_sections])
def test_rings_wrap_over_many_tiles(make, config, mode):
    with open_device(sm_count=2, mode=mode, seed=1) as device:
        source = make(config).check(device, config)
    assert source.count("read_box<") == 2 and "write_box<" in source


# Each pattern matches one statement of the visitor or of its headers; `\K` marks where it starts.
# The two `__syncwarp`s are not here: they only bring a warp's lanes together, and guard no data.
SYNCHRONISATIONS = {
    "producer waits for the vectors' slot": (only_vectors, r"vectors.wait_until_empty\(\);"),
    "producer publishes vectors": (only_vectors, r"vectors.publish\(\);"),
    "consumers wait for vectors": (only_vectors, r"vectors.wait_until_full\(\);"),
    "consumers release vectors": (only_vectors, r"vectors.release\(\);"),
    "producer waits for a box's slot": (five_waves, r"tiles.wait_until_empty\(\);"),
    "producer expects bytes": (five_waves, r"tiles.expect\(\d+\);"),
    "consumers wait for boxes": (five_waves, r"tiles.wait_until_full\(\);"),
    "consumers release boxes": (five_waves, r"tiles.release\(\);"),
    "consumers fence their reads": (only_loads, r"fence_for_tma\(\);(?=\s+tiles.release)"),
    "idle producer waits": (skipping_sections, r"tiles.wait_until_empty\(\);(?=\s+tiles.publish)"),
    "idle consumers wait": (skipping_sections, r"tiles.wait_until_full\(\);(?=\s+tiles.release)"),
    "open waits": (only_stores, r"if \(leads\) wait_for_stores<0>\(\);"),
    "open syncs": (only_stores, r"wait_for_stores<0>\(\);\s+\Ksync_group\(group\);"),
    "seal fences": (only_stores, r"fence_for_tma\(\);(?=\s+if \(step)"),
    "seal waits": (only_stores, r"wait_for_stores<Stages - 2>\(\);"),
    "seal syncs": (only_stores, r"Stages - 2>\(\);\s+\Ksync_group\(group\);"),
    "stores are committed": (only_stores, r'asm volatile\("cp.async.bulk.commit_group.*;'),
    "tail waits": (only_stores, r"cutfuse;\s+\Kwait_for_stores<0>\(\);"),
    "columns wait for their readers": (
        only_vectors,
        r"sync_group\(group\);(?=\s+const unsigned filled)",
    ),
    "columns are filled": (only_reductions, r"sync_group\(group\);(?=\s+constexpr int block)"),
    "warps have kept their reducers": (
        only_reductions,
        r"sync_group\(group\);(?=\s+if \(thread_in)",
    ),
}


def with_headers(source):
    """The GEMM brings sockets.cuh itself."""
    return self_contained(source.replace('#include "sockets.cuh"', ""))


def deleting(pattern):
    def edit(source):
        before, _, statement = pattern.rpartition(r"\K")
        edited, count = re.subn(f"({before}){statement}", r"\1;", with_headers(source))
        if count != 1:
            pytest.fail(f"{pattern} matches {count} statements")
        return edited

    return edit


def fails(make, config, mode, edit):
    with open_device(sm_count=2, mode=mode, seed=1) as device:
        try:
            make(config).check(device, config, edit)
        except (EmulatorError, AssertionError):
            return True
    return False


@pytest.mark.emulated
@pytest.mark.parametrize("name", SYNCHRONISATIONS)
def test_no_synchronisation_can_be_deleted(name):
    make, pattern = SYNCHRONISATIONS[name]
    assert any(fails(make, COOPERATIVE, mode, deleting(pattern)) for mode in MODES)


@pytest.mark.emulated
@pytest.mark.parametrize("make", [only_stores, only_loads, only_reductions, only_vectors])
def test_the_same_kernels_pass_with_nothing_deleted(make):
    assert not any(fails(make, COOPERATIVE, mode, with_headers) for mode in MODES)
