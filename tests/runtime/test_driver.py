"""The launcher's real driver calls, on torch's CUDA tensors, through the stand-in driver."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from cuda.bindings import driver as cuda

import cutlass_fuse as cf
from cutlass_fuse.runtime import Runner, current_device, driver
from support.configs import AMPERE, COOPERATIVE, PINGPONG, SERIAL_SPLIT
from support.fake_cuda import fake_gpus, fake_torch
from support.reference import exact, matches, random_array

X, W, R = (random_array((128, 128), seed=seed) for seed in range(3))
PRODUCT = exact(X) @ exact(W).T

formula = cf.fuse(lambda x, w, r: x @ w.T + r)
residual = formula.with_config(PINGPONG)
scaled = cf.fuse(lambda x, scale: x * scale)
VECTOR = random_array((5, 24), "f32")


@pytest.fixture
def gpus():
    with fake_gpus(["sm_90a", "sm_90a", "sm_80"]) as gpus, fake_torch(gpus) as gpus.tensor:
        yield gpus
        assert gpus.cuda.refusals == []


def calls_during(gpus, action):
    start = len(gpus.cuda.calls)
    action()
    return gpus.cuda.names()[start:]


def test_a_gemm_with_clusters_and_all_the_shared_memory(gpus):
    x = random_array((1024, 128))
    result = formula.with_config(COOPERATIVE)(*map(gpus.tensor, (x, W, R[0])))
    assert result.device == torch.device("cuda", 0)
    assert matches(result, exact(x) @ exact(W).T + exact(R[0]))
    (run,) = gpus.cuda.launches
    assert run.dependent and np.prod(run.record.cluster) == 2
    assert np.prod(run.record.grid) == 4  # As many as are resident: it is persistent.
    assert driver.gpu(0).target.max_clusters == ((2, 2), (4, 1))


def test_a_warm_call_only_patches_and_launches(gpus, monkeypatch):
    x, w, r, out = map(gpus.tensor, (X, W, R, R))
    residual(x, w, r, out=out)
    monkeypatch.setattr(Runner, "_run", lambda *_: pytest.fail("it took the general way"))
    cuda.cuCtxSetCurrent(driver.gpu(0)._context)
    same = calls_during(gpus, lambda: residual(x, w, r, out=out))
    assert same == ["cuCtxGetCurrent", "cuLaunchKernelEx"]

    version, other = out._version, gpus.tensor(-X)
    moved = calls_during(gpus, lambda: residual(other, w, r, out=out))
    assert moved == ["cuCtxGetCurrent", "cuTensorMapReplaceAddress", "cuLaunchKernelEx"]
    assert matches(out, exact(R) - PRODUCT) and out._version > version


def test_what_a_plan_depends_on_is_in_the_warm_key(gpus):
    whole = random_array((1024,), "f32")
    base = gpus.tensor(whole)
    for view in 2 * (
        lambda flat: flat[:256].reshape(16, 16),
        lambda flat: flat[1:257].reshape(16, 16),
        lambda flat: flat[:256].reshape(16, 16).T,
        lambda flat: flat.reshape(16, 64)[:, :16],
    ):
        assert matches(scaled(gpus.tensor(view(base)), 2.0), exact(view(whole)) * 2)
    square = base[:256].view(16, 16)
    negated = gpus.tensor(torch._neg_view(square))
    for _ in range(2):
        assert matches(scaled(negated, 2.0), exact(square) * -2)

    gone = gpus.tensor(torch.ones(16, 16))
    gone.untyped_storage().resize_(0)
    with pytest.raises(cf.FusionError, match="freed"):
        scaled(gone, 2.0)


def test_a_warm_call_follows_captured_tensors_and_constants(gpus):
    state = {"weight": gpus.tensor(VECTOR), "gain": 2.0}
    function = cf.fuse(lambda x: x * state["weight"] * state["gain"])
    x = gpus.tensor(VECTOR)
    assert matches(function(x), exact(VECTOR) ** 2 * 2)
    state["weight"] = gpus.tensor(-VECTOR)
    assert matches(function(x), exact(VECTOR) ** 2 * -2)
    state["gain"] = 3.0
    assert matches(function(x), exact(VECTOR) ** 2 * -3)


def test_overlap_is_judged_anew_on_each_warm_call(gpus):
    x, w, r, out = map(gpus.tensor, (X, W, R, R))
    for target in (out, r, x):
        expected = exact(x) @ exact(w).T + exact(r)
        assert matches(residual(x, w, r, out=target), expected)
        assert matches(target, expected)


def test_a_function_that_reads_no_tensor_runs_where_its_arguments_are(gpus):
    function = cf.fuse(lambda x: cf.arange(x.shape[1]))
    for ordinal in (0, 1, 0):
        result = function(gpus.tensor(VECTOR, ordinal))
        assert result.device.index == ordinal and matches(result, np.arange(24))


def test_rank_0_cpu_tensors_go_to_the_gpu(gpus):
    for scale in (2.0, 3.0):
        assert matches(scaled(gpus.tensor(VECTOR), torch.tensor(scale)), exact(VECTOR) * scale)


def test_each_call_takes_the_current_stream_and_never_waits(gpus):
    x = gpus.tensor(VECTOR)
    with driver.gpu(0).stream() as first, driver.gpu(0).stream() as second:
        for stream in (first, second, 0, first):
            with gpus.on_stream(stream):
                assert matches(scaled(x, 2.0), exact(VECTOR) * 2)
    assert [run.stream for run in gpus.cuda.launches] == [first, second, 0, first]
    assert not [name for name in gpus.cuda.names() if "Synchronize" in name or "cuMem" in name]


def test_threads_with_no_context_and_streams_of_their_own(gpus):
    def work(scale):
        x = gpus.tensor(VECTOR)
        with driver.gpu(0).stream() as stream, gpus.on_stream(stream):
            results = [scaled(x, scale) for _ in range(10)]
        return results, stream, int(cuda.cuCtxGetCurrent()[1])

    scaled(gpus.tensor(VECTOR), 1.0)
    scales = [1.0, 2.0, 3.0, 4.0]
    with ThreadPoolExecutor(4) as pool:
        for scale, (results, stream, context) in zip(scales, pool.map(work, scales), strict=True):
            assert matches(results, [exact(VECTOR) * scale] * 10)
            assert sum(run.stream == stream for run in gpus.cuda.launches) == 10
            assert context == 0


def test_several_gpus_and_the_callers_context(gpus):
    context = driver.gpu(0)._context
    cuda.cuCtxSetCurrent(context)
    for ordinal in (1, 0, 1):
        result = residual(*(gpus.tensor(each, ordinal) for each in (X, W, R)))
        assert result.device.index == ordinal and matches(result, PRODUCT + exact(R))
        assert int(cuda.cuCtxGetCurrent()[1]) == context
    assert [run.device for run in gpus.cuda.launches] == [1, 0, 1]

    on_ampere = [gpus.tensor(each, 2) for each in (X, W, R)]
    assert formula.plan(*on_ampere).target.arch == "sm_80"
    assert matches(formula.with_config(AMPERE)(*on_ampere), PRODUCT + exact(R))
    assert not gpus.cuda.launches[-1].dependent


@pytest.mark.parametrize(
    ("move", "message"),
    [
        (lambda gpus: gpus.tensor(VECTOR, 1), "cuda:0 but .* cuda:1"),
        (lambda gpus: torch.from_numpy(VECTOR), "cuda:0 but .* cpu"),
        (lambda gpus: VECTOR, "cuda:0 but .* cpu"),
        (lambda gpus: gpus.tensor(exact(VECTOR)), "float64"),
    ],
)
def test_refusals_come_before_any_launch(gpus, move, message):
    x = gpus.tensor(VECTOR)
    scaled(x, x)
    with pytest.raises(cf.FusionError, match=message) as caught:
        scaled(x, move(gpus))
    assert caught.value.location.filename == __file__
    assert len(gpus.cuda.launches) == 1


def test_a_graph_resets_its_counters_and_owns_its_workspace(gpus):
    function = formula.with_config(SERIAL_SPLIT)
    x_host, w_host = random_array((128, 768)), random_array((128, 768), seed=1)
    x, w, r = map(gpus.tensor, (x_host, w_host, R))
    assert function.plan(x, w, r).workspace_bytes
    device, results = driver.gpu(0), []
    with (
        device.stream() as stream,
        gpus.on_stream(stream),
        device.capture(stream, lambda: results.append(function(x, w, r))) as graph,
    ):
        assert gpus.cuda.launches == []
        for _ in range(2):
            x.neg_()
            larger = gpus.tensor(np.vstack([x_host, x_host]))
            function(larger, w, gpus.tensor(np.vstack([R, R])))
            function(gpus.tensor(x_host), w, r)  # The same plan, on other addresses.
            device.replay(graph, stream)
            assert matches(results[0], exact(x) @ exact(w).T + exact(R))


@pytest.mark.parametrize("count", [3, 70])
def test_a_graph_holds_its_own_table_of_list_items(gpus, count):
    rows = [1 + item % 7 for item in range(count)]
    xs, rs = ([gpus.tensor(each[:n]) for n in rows] for each in (X, R))
    w, device, results = gpus.tensor(W), driver.gpu(0), []
    with (
        device.stream() as stream,
        gpus.on_stream(stream),
        device.capture(stream, lambda: results.extend(formula(xs, w, rs))) as graph,
    ):
        if count == 3:
            formula([gpus.tensor(-X[:n]) for n in rows], w, rs)
        device.replay(graph, stream)
    assert matches(results, [PRODUCT[:n] + exact(R[:n]) for n in rows])
    assert not gpus.cuda.launches[-1].dependent


def test_a_dependent_launch_reads_what_the_previous_kernel_wrote(gpus):
    """The stand-in fails a dependent kernel that touches memory before it has waited."""
    largest = cf.fuse(lambda r: r.float().abs().amax())
    function = cf.fuse(lambda x, w, scale: x @ w.T / scale).with_config(PINGPONG)
    x, w, r = map(gpus.tensor, (X, W, R))
    assert matches(function(x, w, largest(r)), PRODUCT / np.abs(exact(R)).max())
    assert gpus.cuda.launches[-1].dependent


def test_a_dropout_seed_is_a_tensor_on_the_device(gpus):
    function = cf.fuse(lambda x: cf.dropout(x, 0.5))
    torch.manual_seed(0)
    on_gpu = function(gpus.tensor(VECTOR))
    torch.manual_seed(0)
    assert matches(on_gpu, function(VECTOR))
    assert function.bind((gpus.tensor(VECTOR),), {}).operands[-1].device.type == "cuda"


def test_memory_events_and_errors():
    with fake_gpus() as gpus:
        device = current_device()
        address = device.allocate(16)
        device.write(address, np.arange(4, dtype=np.uint8))
        device.fill(address + 4, 9, 4)
        device.copy(address + 8, address, 8)
        assert device.read(address + 8, 8).tolist() == [0, 1, 2, 3, 9, 9, 9, 9]
        with device.event() as start, device.event() as end:
            device.record(start, 0)
            gpus.cuda.seconds += 0.25
            device.record(end, 0)
            assert device.elapsed(start, end) == 0.25
        device.free(address)
        with pytest.raises(cf.DriverError, match="cuMemFree failed with CUDA_ERROR_INVALID_VALUE"):
            device.free(address)


@pytest.mark.parametrize(
    ("archs", "version", "message"), [([], 13000, "NO_DEVICE"), (["sm_90a"], 12080, "CUDA 12.8")]
)
def test_without_a_usable_gpu(archs, version, message):
    with fake_gpus(archs, version=version):
        assert current_device() is None
        assert formula.plan(X, W, R).target.arch == "sm_90a"
        with pytest.raises(cf.FusionError, match=message):
            driver.gpu(0)
