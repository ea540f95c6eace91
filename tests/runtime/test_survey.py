"""Planning leaves CUDA unstarted, so that forks can use it, and still plans for the GPU."""

import pytest
from cuda.bindings import driver as cuda

import cutlass_fuse as cf
from cutlass_fuse.runtime import driver, survey
from cutlass_fuse.tuning import store
from support.configs import PINGPONG
from support.fake_cuda import fake_gpus

SPECS = [cf.TensorSpec(shape, "bf16") for shape in ((128, 128), (128, 128), (128, 128))]
formula = cf.fuse(lambda x, w, r: x @ w.T + r)

# The stand-in lives in one process, so each new one brings its own.
STARTUP = """
import os
from support.stand_in import StandIn
archs = ["sm_90a", "sm_80"][int(os.environ["CUDA_VISIBLE_DEVICES"]) :]
stand_in = StandIn(archs, sm_count=6).__enter__()
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Every process sees a Hopper GPU of 6 SMs, and then an Ampere one."""
    (tmp_path / "sitecustomize.py").write_text(STARTUP)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    survey._ask.cache_clear()
    with fake_gpus(["sm_90a", "sm_80"], sm_count=6) as gpus:
        yield gpus.cuda
    survey._ask.cache_clear()


def test_plans_are_the_gpus_own_before_cuda_starts(machine):
    before = formula.plan(*SPECS)
    assert formula.plan(*SPECS, arch="sm_80").target.sm_count == 108
    assert formula.candidates(*SPECS) and formula.with_config(PINGPONG).precompile(*SPECS) == 1
    assert set(machine.names()) == {"cuCtxGetCurrent"}
    assert survey._ask.cache_info().misses == 1

    assert before.target == driver.gpu(0).target and before.target.sm_count == 6
    assert formula.plan(*SPECS).kernels[0].source == before.kernels[0].source


def test_its_tuned_configs_count_too(machine, monkeypatch):
    asked = []
    monkeypatch.setattr(store, "load", lambda key: asked.append(key.gpu) or PINGPONG)
    assert formula.plan(*SPECS).gemms[0].config == PINGPONG
    assert set(asked) == {"Stand-in sm_90a"} and "cuInit" not in machine.names()


def test_no_context_is_made_where_only_the_driver_has_started(machine):
    cuda.cuInit(0)  # as `torch.cuda.is_available()` does
    assert formula.plan(*SPECS).target.sm_count == 6
    assert "cuDevicePrimaryCtxRetain" not in machine.names()


def test_the_visible_devices_may_change_until_cuda_starts(machine, monkeypatch):
    for visible, expected in (("1", ("sm_80", 6)), ("2", ("sm_90a", 132))):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        target = formula.plan(*SPECS).target
        assert (target.arch, target.sm_count) == expected


def test_a_gpu_that_is_in_use_is_asked_itself(machine):
    cuda.cuInit(0)
    cuda.cuCtxSetCurrent(cuda.cuDevicePrimaryCtxRetain(1)[1])  # as `torch.cuda.set_device(1)` does
    assert formula.plan(*SPECS).target is driver.gpu(1).target
    assert survey._ask.cache_info().misses == 0


def test_a_gpu_that_is_too_old_stops_only_plans_for_it(machine, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STARTUP + "stand_in.devices[0].capability = (7, 5)")
    with pytest.raises(cf.FusionError, match="sm_75 is too old"):
        formula.plan(*SPECS)
    assert formula.plan(*SPECS, arch="sm_90a").target.sm_count == 132


def test_a_failure_to_measure_is_no_plan_for_another_gpu(machine, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STARTUP + "stand_in.find_ptx = lambda cubin: None")
    with pytest.raises(cf.DriverError, match="CUDA_ERROR_INVALID_IMAGE"):
        formula.plan(*SPECS)
