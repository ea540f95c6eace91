"""CuPy and JAX: stand-in arrays through the stand-in driver, and the real JAX on the CPU."""

import gc
import sys
import weakref

import numpy as np
import pytest

import cutlass_fuse as cf
from cutlass_fuse.dtypes import as_dtype
from cutlass_fuse.runtime import dlpack, driver
from cutlass_fuse.runtime.dlpack_adapters import _JaxSite
from support.configs import PINGPONG, SERIAL_SPLIT
from support.fake_cuda import DLPackArray, fake_cupy, fake_gpus, fake_jax
from support.reference import exact, matches, random_array

X, W, R = (random_array((128, 128), seed=seed) for seed in range(3))
EXPECTED = exact(X) @ exact(W).T + exact(R)
VECTOR = random_array((5, 24), "f32")

formula = cf.fuse(lambda x, w, r: x @ w.T + r)
residual = formula.with_config(PINGPONG)
scaled = cf.fuse(lambda x, scale: x * scale)


@pytest.fixture
def gpus():
    with fake_gpus(["sm_90a", "sm_90a"]) as gpus:
        yield gpus
        assert gpus.cuda.refusals == []


@pytest.fixture
def cupy_array(gpus):
    with fake_cupy(gpus) as array:
        yield array


def test_a_capsule_gives_the_layout_and_holds_the_memory():
    host = np.zeros((6, 8), np.float32)
    spec, address, capsule = dlpack.export(DLPackArray(host[1:, 1::2]), 0)
    assert spec == cf.TensorSpec((5, 4), "f32", (8, 2), alignment=4)
    assert address == host.ctypes.data + 36
    alive = weakref.ref(host)
    del host
    assert alive() is not None
    del capsule
    assert alive() is None


def test_cupy_on_its_device_and_stream(gpus, cupy_array):
    arrays = [cupy_array(each, 1) for each in (X, W, R)]
    with driver.gpu(1).stream() as stream, gpus.on_stream(stream, 1):
        result = residual(*arrays)
    assert type(result) is type(arrays[0]) and matches(result.host, EXPECTED)
    assert matches(residual(*arrays, out=arrays[2]).host, EXPECTED)
    assert [(run.device, run.stream) for run in gpus.cuda.launches] == [(1, stream), (1, 0)]
    assert gpus.ordinal == 0


def test_cupy_with_negative_strides_and_a_host_scalar(cupy_array):
    x, out = cupy_array(VECTOR), cupy_array(VECTOR)
    scaled(x[::-1], np.array(2, np.float32), out=out[:, ::-1])
    assert matches(out.host, exact(VECTOR)[::-1, ::-1] * 2)


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2"])
def test_cupy_with_fp8_which_it_neither_exports_nor_computes(cupy_array, monkeypatch, dtype):
    host, scale = random_array((5, 24), dtype), np.array(0.5, as_dtype(dtype).numpy)
    x, out = cupy_array(host), cupy_array(host)
    cupy, kind = sys.modules["cupy"], type(x)
    copy, full = kind.__setitem__, cupy.full

    def copy_bytes(self, index, value):
        assert self.dtype == value.dtype == np.uint8
        copy(self, index, value)

    def full_of_bytes(shape, value, dtype):
        assert dtype == np.uint8
        return full(shape, value, dtype)

    monkeypatch.setattr(kind, "__dlpack__", lambda *_, **__: pytest.fail("CuPy would refuse"))
    monkeypatch.setattr(kind, "__setitem__", copy_bytes)
    monkeypatch.setattr(kind, "view", lambda self, to: kind(self.host.view(to)), raising=False)
    monkeypatch.setattr(cupy, "full", full_of_bytes)
    halved = cf.fuse(lambda x, scale: (x.float() * scale.float()).to(x.dtype))
    expected = exact((exact(host) / 2).astype(host.dtype))
    assert np.array_equal(exact(halved(x, scale).host), expected)
    halved(x[::-1], scale, out=out[:, ::-1])
    assert np.array_equal(exact(out.host), expected[::-1, ::-1])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_the_real_cupy_with_dtypes_that_numpy_lacks(dtype):
    cupy, host = pytest.importorskip("cupy"), random_array((5, 24), dtype)
    bits = f"u{host.itemsize}"
    x = cupy.asarray(host.view(bits)).view(host.dtype)
    negated = cf.fuse(lambda x: (-x.float()).to(x.dtype))(x[::-1])
    assert np.array_equal(exact(negated.view(bits).get().view(host.dtype)), -exact(host)[::-1])


def test_a_graph_captured_under_cupy_keeps_its_workspace(gpus, cupy_array):
    x, w = random_array((128, 768)), random_array((128, 768), seed=1)
    arrays, device, results = [cupy_array(each) for each in (x, w, R)], driver.gpu(0), []
    function = formula.with_config(SERIAL_SPLIT)
    with (
        device.stream() as stream,
        gpus.on_stream(stream),
        device.capture(stream, lambda: results.append(function(*arrays))) as graph,
    ):
        gc.collect()
        device.replay(graph, stream)
    assert matches(results[0].host, exact(x) @ exact(w).T + exact(R))


def test_a_graph_captured_under_cupy_needs_its_dropout_seeded(gpus, cupy_array):
    x, seed = cupy_array(np.ones(256, np.float32)), cupy_array(np.array([1]))
    drop = cf.fuse(lambda x, seed: cf.dropout(x, seed=seed))
    assert not np.array_equal(drop(x, None).host, drop(x, None).host)
    device, results, masks = driver.gpu(0), [], []

    def captured():
        with pytest.raises(cf.FusionError, match="seed="):
            drop(x, None)
        results.append(drop(x, seed))

    with (
        device.stream() as stream,
        gpus.on_stream(stream),
        device.capture(stream, captured) as graph,
    ):
        for seed.host[0] in (2, 3):
            device.replay(graph, stream)
            masks.append(results[0].host.copy())
    assert not np.array_equal(*masks)


def test_jax_is_ordered_with_the_kernels_both_ways(gpus):
    function = cf.fuse(lambda x: (x * 2, x.argmax(-1)))
    with driver.gpu(0).stream() as own, fake_jax(gpus, own) as jax_array:
        x = jax_array(VECTOR)
        doubled, best = function(x)
        _JaxSite._keeper.submit(gc.collect).result()
        with pytest.raises(cf.FusionError, match="immutable"):
            scaled(x, 2.0, out=doubled)
    assert matches((doubled.host, best.host), (exact(VECTOR) * 2, VECTOR.argmax(-1)))
    assert (x.exports, doubled.exports) == ([1], [1, own])
    assert {run.stream for run in gpus.cuda.launches} == {1}
    names = gpus.cuda.names()
    order = ["cuLaunchKernelEx", "cuEventRecord", "cuStreamWaitEvent", "cuEventDestroy"]
    assert sorted(order, key=names.index) == order
    assert gpus.cuda.calls[names.index("cuStreamWaitEvent")].arguments[0] == own


def test_two_gpu_libraries_or_an_unknown_one(gpus, cupy_array):
    with fake_jax(gpus, 1) as jax_array, pytest.raises(cf.FusionError, match="from_dlpack"):
        scaled(cupy_array(VECTOR), jax_array(VECTOR))
    with pytest.raises(cf.FusionError, match="DLPackArray are not supported"):
        scaled(DLPackArray(VECTOR), 2.0)


@pytest.mark.emulated
def test_the_real_jax_on_the_cpu(device):
    jax = pytest.importorskip("jax")
    arrays = [jax.device_put(each, jax.devices("cpu")[0]) for each in (X, W, R)]
    result = residual(*arrays)
    assert isinstance(result, jax.Array) and result.dtype == jax.numpy.bfloat16
    assert matches(result, EXPECTED) and len(device.launches) == 1
    with pytest.raises(cf.FusionError, match=r"jax\.jit"):
        jax.jit(residual)(*arrays)
