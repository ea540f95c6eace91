"""What only a real GPU can show, and the test helper that takes the other tests there."""

import math

import numpy as np
import pytest
import torch

import cutlass_fuse as cf
from cutlass_fuse.runtime import driver
from support.configs import PINGPONG
from support.reference import exact, matches, random_array
from support.rehearsal import StandInGpu, rehearsing

X, W = random_array((16, 4096)), random_array((256, 4096), seed=1)
PRODUCT = exact(X) @ exact(W).T

product = cf.fuse(lambda x, w: x @ w.T)


def test_the_helper_keeps_strides_alignment_and_overlaps():
    function = cf.fuse(lambda x, y: x + y)
    whole = random_array((12, 40), "f32")
    expected = exact(whole)
    expected[1:9, 1:9] += expected[:8, 20:28].T.copy()
    with rehearsing() as cuda, StandInGpu(driver.gpu(0)).opened(sm_count=2) as gpu:
        assert matches(gpu.run(function, whole[::-1], whole), whole[::-1] + exact(whole))
        corner = whole[1:9, 1:9]
        gpu.run(function, corner, whole[:8, 20:28].T, out=corner)
        assert len(gpu.launches) == len(cuda.launches) == 2
    assert matches(whole, expected)


def test_on_a_gpu_too_a_block_runs_several_tiles():
    x, w = random_array((520, 64)), random_array((136, 64), seed=1)
    with rehearsing() as cuda:
        with StandInGpu(driver.gpu(0)).opened(sm_count=2) as gpu:
            assert matches(gpu.run(product.with_config(PINGPONG), x, w), exact(x) @ exact(w).T)
        assert math.prod(cuda.launches[-1].record.grid) == 2
        assert driver.gpu(0).target.sm_count == 132


needs_torchs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA in torch")


@pytest.mark.gpu
@needs_torchs_cuda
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
@needs_torchs_cuda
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
