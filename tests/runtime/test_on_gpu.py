"""What only a real GPU can show, and the test helper that takes the other tests there."""

import numpy as np
import pytest
import torch

import cutlass_fuse as cf
from cutlass_fuse.runtime import driver, torch_adapter
from support import devices
from support.fake_cuda import fake_gpus, fake_torch
from support.reference import exact, matches, random_array

X, W = random_array((16, 4096)), random_array((256, 4096), seed=1)
PRODUCT = exact(X) @ exact(W).T

product = cf.fuse(lambda x, w: x @ w.T)


def test_the_helper_keeps_strides_alignment_and_overlaps():
    function = cf.fuse(lambda x, y: x + y)
    whole = random_array((12, 40), "f32")
    expected = exact(whole)
    expected[1:9, 1:9] += expected[:8, 20:28].T.copy()
    with fake_gpus() as gpus, fake_torch(gpus) as tensor:

        class Gpu(devices.Gpu):
            def tensor(self, array):
                if isinstance(array, torch.Tensor) and array.dtype == torch.uint8:
                    array = torch_adapter.to_numpy(array)
                return tensor(array)

        gpu = Gpu(driver.gpu(0))
        assert matches(gpu.run(function, whole[::-1], whole), whole[::-1] + exact(whole))
        corner = whole[1:9, 1:9]
        gpu.run(function, corner, whole[:8, 20:28].T, out=corner)
        assert len(gpu.launches) == len(gpus.cuda.launches) == 2
    assert matches(whole, expected)


@pytest.mark.gpu
def test_torchs_graphs_replay_with_new_data_and_new_masks(device):
    function = cf.fuse(lambda x, w: (x @ w.T, cf.dropout(x @ w.T, 0.5)), split_k=4)
    x, w = device.tensor(X), device.tensor(W)
    function(x, w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plain, dropped = function(x, w)
    masks = []
    for sign in (-1, 1):
        x.neg_()
        function(x.repeat(40, 1), w)
        graph.replay()
        assert matches(plain, sign * PRODUCT)
        masks.append(dropped == 0)
    assert not torch.equal(*masks)


@pytest.mark.gpu
def test_side_streams_are_ordered_and_not_waited_for(device):
    x, w, stream = device.tensor(X), device.tensor(W), torch.cuda.Stream()
    product(x.neg().neg(), w)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        result = product(x.neg_(), w)
        assert not stream.query()
    stream.synchronize()
    assert matches(result, -PRODUCT)


@pytest.mark.gpu
def test_the_real_cupy():
    cupy = pytest.importorskip("cupy")
    x, w = X.astype(np.float16), W.astype(np.float16)
    with cupy.cuda.Stream(non_blocking=True):
        result = product(cupy.asarray(x) * 2, cupy.asarray(w)).get()
    assert matches(result, 2 * exact(x) @ exact(w).T)


@pytest.mark.gpu
def test_the_real_jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    result = product(jax.numpy.asarray(X) * 2, jax.numpy.asarray(W)) / 2
    assert matches(result, PRODUCT)
