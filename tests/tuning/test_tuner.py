import os
import threading
from contextlib import ExitStack
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import cutlass_fuse as cf
from cutlass_fuse.emulator import EmulatorError
from cutlass_fuse.errors import CompileError
from cutlass_fuse.planner import GemmKernel
from cutlass_fuse.runtime import Executable, driver
from cutlass_fuse.runtime.device import DeviceFault
from cutlass_fuse.tuning import samples
from cutlass_fuse.tuning.data import random_patterns
from cutlass_fuse.tuning.tuner import Tuner
from support.configs import COOPERATIVE, PINGPONG
from support.fake_cuda import fake_torch
from support.planting import planted
from support.racing import racing_gpu

pytestmark = pytest.mark.emulated

X, W, R = (cf.TensorSpec(shape, "bf16") for shape in ((264, 64), (136, 64), (264, 136)))


@cf.fuse
def residual(x, w, r):
    return x @ w.T + r


@pytest.fixture
def gpu(tmp_path):
    with racing_gpu(tmp_path) as racing:
        yield racing


def statuses(tuning):
    return {trial.config: trial.status for trial in tuning.trials}


def test_the_winner_serves_later_calls_and_tuning_writes_to_no_tensor_of_the_user(gpu):
    with fake_torch(gpu.gpus) as tensor:
        x, w, r = (tensor(np.ones(spec.shape, ml_dtypes.bfloat16)) for spec in (X, W, R))
        residual(x, w, r)
        untuned = gpu.cuda.launches[-1].record
        tuning = residual.tune(x, w, r, out=r)
        residual(x, w, r, out=r)
        assert (r == 65).all() and (x == 1).all() and (w == 1).all()
    assert tuning.configs == [COOPERATIVE]
    assert untuned.cluster != gpu.cuda.launches[-1].record.cluster == (*COOPERATIVE.cluster, 1)
    for trial in tuning.trials:
        assert trial.timing.median == pytest.approx(gpu.microseconds[trial.config], rel=0.01)
        assert trial.timing.low < trial.timing.median < trial.timing.high

    def config_at(m, function=residual):
        x, r = (cf.TensorSpec((m, spec.shape[1]), "bf16") for spec in (X, R))
        return function.plan(x, W, r).gemms[0].config

    assert config_at(500) == COOPERATIVE
    assert COOPERATIVE not in (config_at(256), config_at(264, cf.fuse(lambda x, w, r: x @ w.T * r)))


def test_rounds_interleave_and_buffers_rotate_past_l2(gpu):
    residual.tune(X, W, R)
    order = [graph[0].record.cluster for graph in gpu.replayed[2:]]
    rounds = {tuple(order[at + 1 : at + 3]) for at in range(0, len(order), 3)}
    assert len(rounds) == 2 and all(len(set(each)) == 2 for each in rounds)
    buffer_sets = {tuple(run.parameters) for run in gpu.replayed[0]}
    nbytes = X.nbytes + W.nbytes + 2 * R.nbytes
    assert len(buffer_sets) * nbytes > 2 * cf.runtime.current_device().target.l2_bytes


def test_a_tie_goes_to_the_first_and_then_to_the_stored_winner(gpu):
    for cooperative, expected in ((99.5, PINGPONG), (90, COOPERATIVE), (100.5, COOPERATIVE)):
        gpu.microseconds[COOPERATIVE] = cooperative
        assert residual.tune(X, W, R).configs == [expected]


def test_a_candidate_that_leaves_output_unwritten_is_rejected(gpu, monkeypatch):
    def run_or_not(executable, values, stream, run=Executable.run):
        if executable.plan.gemms[0].config != COOPERATIVE:
            return run(executable, values, stream)
        corner = gpu.cuda._device_bytes(values[3] + R.nbytes - 2, 2)()
        before = corner.copy()
        run(executable, values, stream)
        corner[:] = before

    monkeypatch.setattr(Executable, "run", run_or_not)
    tuning = residual.tune(X, W, R)
    assert statuses(tuning) == {PINGPONG: "ok", COOPERATIVE: "wrong"}
    assert "output 0: 1 elements are unwritten" in tuning.trials[1].detail
    assert tuning.configs == [PINGPONG]


def test_when_every_candidate_is_wrong_nothing_is_stored(gpu, monkeypatch, tmp_path):
    def read_the_wrong_residual(executable, values, stream, run=Executable.run):
        run(executable, [*values[:2], values[0], *values[3:]], stream)

    monkeypatch.setattr(Executable, "run", read_the_wrong_residual)
    with pytest.raises(cf.FusionError, match=r"no candidate works.*are wrong"):
        residual.tune(X, W, R)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("status", ["failed", "spills"])
def test_one_bad_build_does_not_end_the_run(gpu, monkeypatch, status):
    def build(kernel, real=GemmKernel._build):
        binary = real(kernel)
        if kernel.config != COOPERATIVE:
            return binary
        if status == "failed":
            raise CompileError("ptxas stopped")
        return replace(binary, resources=replace(binary.resources, spill_bytes=16))

    monkeypatch.setattr(GemmKernel, "_build", build)
    tuning = residual.tune(X, W, R)
    assert statuses(tuning) == {PINGPONG: "ok", COOPERATIVE: status}
    assert tuning.configs == [PINGPONG]


def test_candidates_compile_side_by_side(gpu, monkeypatch):
    both_started = threading.Barrier(2, timeout=30)

    def build(kernel, real=GemmKernel._build):
        both_started.wait()
        return real(kernel)

    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1})
    monkeypatch.setattr(GemmKernel, "_build", build)
    assert set(statuses(residual.tune(X, W, R)).values()) == {"ok"}


def test_ctrl_c_keeps_the_rounds_that_were_finished(gpu, monkeypatch):
    device = cf.runtime.current_device()

    def replay(graph, stream, real=device.replay):
        if len(gpu.replayed) == 2 + 3 * (16 + 5):
            raise KeyboardInterrupt
        real(graph, stream)

    monkeypatch.setattr(device, "replay", replay)
    with pytest.raises(KeyboardInterrupt):
        residual.tune(X, W, R, budget=1000)
    assert residual.plan(X, W, R).gemms[0].config == COOPERATIVE


def test_a_spent_budget_ends_the_race(gpu):
    tuning = residual.tune(X, W, R, budget=1e-6)
    assert [len(trial.timing.samples) for trial in tuning.trials] == [3, 3]


def test_each_gemm_of_a_function_gets_its_own_winner(gpu, tmp_path):
    mlp = cf.fuse(lambda x, up, down: cf.relu(x @ up.T) @ down.T)
    down = cf.TensorSpec((72, 136), "bf16")
    assert mlp.tune(X, W, down).configs == [COOPERATIVE, COOPERATIVE]
    assert [kernel.config for kernel in mlp.plan(X, W, down).gemms] == [COOPERATIVE, COOPERATIVE]
    assert len(list(tmp_path.glob("*/*.json"))) == 2


def test_tuning_needs_a_gpu():
    with cf.emulate(), pytest.raises(cf.FusionError, match="takes a GPU"):
        residual.tune(X, W, R)


def test_random_indices_and_offsets_are_valid():
    def routed(x, w, offsets, target):
        return cf.cross_entropy(cf.grouped_mm(x, w, offs=offsets), target)

    shapes = {"bf16": (3, 64, 24), "i32": (3,), "i64": (264,)}
    specs = [cf.TensorSpec(shape, dtype) for dtype, shape in shapes.items()]
    patterns = random_patterns(cf.fuse(routed).problem(X, *specs))
    assert patterns[2].tolist() == [88, 176, 264]
    assert set(patterns[3]) == set(range(24))


TALL = [cf.TensorSpec((1100, 64), "bf16"), W]


@pytest.fixture
def slow_numpy(monkeypatch):
    """As if small problems were too large for the evaluator."""
    monkeypatch.setattr(samples, "_ELEMENTS", 2**15)


def test_at_full_size_the_first_candidate_is_not_the_truth(tmp_path, slow_numpy):
    with racing_gpu(tmp_path, sm_count=4) as gpu, planted({"wrong-tile": PINGPONG}):
        tuning = cf.fuse(lambda x, w: x @ w.T).tune(*TALL)
        read = sum(c.arguments[2] for c in gpu.cuda.calls if c.name == "cuMemcpyDtoHAsync")
    assert statuses(tuning) == {PINGPONG: "wrong", COOPERATIVE: "ok"}
    assert "against NumPy" in tuning.trials[0].detail
    assert read < 1100 * 136 * 2 / 4


def test_a_fault_that_shows_only_in_a_graph_names_its_config(gpu, monkeypatch):
    def replay(graph, stream, real=gpu.cuda.cuGraphLaunch):
        real(graph, stream)
        if gpu.replayed[-1][0].record.cluster == (1, 1, 1):
            gpu.cuda.sticky = "ILLEGAL_ADDRESS"

    monkeypatch.setattr(gpu.cuda, "cuGraphLaunch", replay)
    with pytest.raises(DeviceFault, match=f"running {PINGPONG}:"):
        residual.tune(X, W, R)


def test_an_excluded_config_serves_no_gemm_of_the_function(tmp_path):
    mlp = cf.fuse(lambda x, up, down: cf.relu(x @ up.T) @ down.T)
    problem = mlp.problem(X, W, cf.TensorSpec((200, 136), "bf16"))
    with racing_gpu(tmp_path), ExitStack() as stack:
        tuner = Tuner(stack, problem, driver.gpu(0))
        untuned = tuner.tuning.configs[1]
        with planted({"fault": untuned}):
            tuning = tuner.run(1, excluded=[untuned])
    assert len(tuning.configs) == 2 and untuned not in tuning.configs


def test_a_total_is_checked_by_its_terms(tmp_path, slow_numpy):
    with racing_gpu(tmp_path, sm_count=4), planted({"wrong-tile": PINGPONG}):
        tuning = cf.fuse(lambda x, w: ((x @ w.T).float().tanh() + 1).sum()).tune(*TALL)
    assert statuses(tuning) == {PINGPONG: "wrong", COOPERATIVE: "ok"}
    assert "output 1: against NumPy" in tuning.trials[0].detail


def test_an_element_that_the_sample_misses_is_seen_between_candidates(gpu, monkeypatch):
    def spoil(executable, values, stream, run=Executable.run):
        run(executable, values, stream)
        if executable.plan.gemms[0].config == COOPERATIVE:
            gpu.cuda._device_bytes(values[3] + 136 * 2 * 100, 136 * 2 * 2)()[:] = 0x44

    monkeypatch.setattr(samples, "_DENSITIES", [(2**31, 1)])
    monkeypatch.setattr(Executable, "run", spoil)
    assert "differ from the first right" in residual.tune(X, W, R).trials[1].detail


def test_the_gaps_of_a_strided_output_are_no_fault(gpu):
    out = cf.TensorSpec(R.shape, "bf16", strides=(144, 1))
    assert set(statuses(residual.tune(X, W, R, out=out)).values()) == {"ok"}


@pytest.mark.parametrize(("plant", "words"), [("fault", "ILLEGAL_ADDRESS"), ("hang", "finished")])
def test_a_fault_or_a_hang_stops_tuning_and_names_the_config(tmp_path, monkeypatch, plant, words):
    monkeypatch.setattr(driver, "HANG_SECONDS", 0.05)
    with racing_gpu(tmp_path) as gpu, planted({plant: PINGPONG}):
        with pytest.raises(DeviceFault, match=f"running {PINGPONG}: .*{words}"):
            residual.tune(X, W, R)
        assert isinstance(gpu.cuda.faults.pop(), EmulatorError) and not gpu.cuda.faults
    assert not list(tmp_path.iterdir())
