"""Splits of K whose CTAs wait for each other must end, however few of them run at once."""

from dataclasses import replace

import pytest

import cutlass_fuse as cf
from support import configs
from support.devices import open_device
from support.programs import operands
from support.reference import exact, matches

CLUSTERED = replace(configs.SERIAL_SPLIT, cluster=(2, 1))


def linear(x, w):
    return x @ w.T


def forcing(config):
    return cf.fuse(linear).with_config(config)


def rare(function, name):
    return pytest.param(function, id=name, marks=pytest.mark.exhaustive)


@pytest.mark.emulated
@pytest.mark.parametrize(("m", "n"), [(100, 250), (130, 250), (130, 380), (300, 380)])
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(forcing(configs.SERIAL_SPLIT), id="config"),
        pytest.param(forcing(configs.STREAM_K), id="stream"),
        pytest.param(cf.fuse(linear, split_k=3), id="split_k"),
        rare(cf.fuse(linear, split_k=3, mode=cf.GemmUniversalMode.Gemm), "mode"),
        rare(forcing(replace(CLUSTERED, raster="m")), "clusters along m"),
        rare(forcing(replace(CLUSTERED, raster="n")), "clusters along n"),
        rare(forcing(replace(CLUSTERED, split_k=1, split="stream")), "streaming clusters"),
    ],
)
def test_a_split_ends_when_other_work_holds_most_sms(function, m, n):
    x, w = operands(m, n, k=1100)
    with open_device(sm_count=8) as device:
        device.raw.machine.sm_count = 3  # The plan is still made for 8.
        assert matches(device.run(function, x, w), exact(x) @ exact(w).T)


@pytest.mark.parametrize(("n", "slices"), [(4096, 3), (8192, 2), (16384, 1)])
def test_the_plan_says_when_fewer_slices_run_than_the_config_names(n, slices):
    specs = cf.TensorSpec((128, 4096), "bf16"), cf.TensorSpec((n, 4096), "bf16")
    plan = forcing(configs.SERIAL_SPLIT).plan(*specs, arch="sm_90a")
    assert len(plan.notes) == (slices < 3)
    assert all(f"{slices} of the 3 slices" in note for note in plan.notes)


@pytest.mark.parametrize(("n", "split"), [(4096, "serial"), (16384, "parallel")])
def test_split_k_keeps_its_count(n, split):
    specs = cf.TensorSpec((128, 4096), "bf16"), cf.TensorSpec((n, 4096), "bf16")
    plan = cf.fuse(linear, split_k=3).plan(*specs, arch="sm_90a")
    assert (plan.gemms[0].config.split, plan.gemms[0].config.split_k) == (split, 3)
    assert not plan.notes
