"""torch tensors on the CPU, and the private parts of torch that the adapter leans on."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cutlass_fuse as cf
from cutlass_fuse.dtypes import DType
from cutlass_fuse.runtime import torch_adapter
from support.reference import exact, matches

GENERATOR = torch.Generator().manual_seed(0)
X, W = torch.randn(6, 16, generator=GENERATOR), torch.randn(8, 16, generator=GENERATOR)
PRODUCT = exact(X) @ exact(W).T

product = cf.fuse(lambda x, w: x @ w.T)


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_every_dtype_crosses_without_a_copy(dtype):
    tensor = (torch.arange(12.0).view(3, 4) % 2).to(torch_adapter.TORCH_DTYPES[dtype])
    array = torch_adapter.to_numpy(tensor.T[1:])
    assert array.dtype == dtype.numpy and array.ctypes.data == tensor.T[1:].data_ptr()
    for given in (tensor.T[1:], tensor[0, 1], tensor[:0]):
        result = cf.fuse(lambda x: x)(given)
        assert result.dtype == tensor.dtype and torch.equal(result.double(), given.double())


def test_results_are_torchs_when_numpy_arrays_take_part():
    result = product(X.numpy(), W)
    assert type(result) is torch.Tensor and matches(result, PRODUCT)
    assert type(cf.fuse(lambda x: cf.arange(x.shape[0]))(X)) is torch.Tensor


def test_a_negated_view_is_read_as_torch_reads_it():
    assert matches(product(torch._neg_view(X), W), -PRODUCT)


def test_meta_tensors_give_meta_results():
    result = product(X.to("meta"), W.to("meta"))
    assert (result.device.type, result.shape, result.dtype) == ("meta", (6, 8), torch.float32)
    assert product.plan(X.to("meta"), W.to("meta")).gemms[0].problem.mn == (6, 8)


def test_writing_out_bumps_the_version_counter():
    out, weight = torch.ones(6, 8), torch.ones(8, requires_grad=True)
    loss = (out * weight).sum()
    assert product(X, W, out=out) is out
    assert matches(out, PRODUCT)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_is_refused_only_while_autograd_records():
    parameter = torch.nn.Parameter(torch.zeros(6, 8))
    for x, out in ((X.clone().requires_grad_(), torch.empty(6, 8)), (X, parameter)):
        with pytest.raises(cf.FusionError, match="autograd"):
            product(x, W, out=out)
        with torch.no_grad():
            assert matches(product(x, W, out=out), PRODUCT)


def test_inference_mode_and_in_place_use_of_results():
    with torch.inference_mode():
        out = torch.empty(6, 8)
        assert matches(product(X.clone(), W, out=out), PRODUCT)
    x = X.clone().requires_grad_()
    product(x, W).mul_(2).sum().backward()
    assert matches(x.grad, np.broadcast_to(2 * exact(W).sum(0), X.shape))


def test_autocast_is_part_of_the_cache_key():
    assert product(X, W).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert product(X, W).dtype == torch.bfloat16
        assert product(X.numpy(), W.numpy()).dtype == np.float32
    assert product(X, W).dtype == torch.float32


def test_dropout_follows_torchs_generator():
    function = cf.fuse(lambda x: cf.dropout(x, 0.5))
    torch.manual_seed(3)
    first, second = function(X), function(X)
    torch.manual_seed(3)
    assert torch.equal(function(X), first) and not torch.equal(first, second)


def freed():
    tensor = X.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (X.to_sparse, "sparse_coo"),
        (X.to_sparse_csr, "sparse_csr"),
        (lambda: torch.nested.nested_tensor([X, X[:2]]), "nested"),
        (lambda: X.to(torch.complex64), "complex64"),
        (lambda: X.to("meta"), "`x` is on meta but `w` is on cpu"),
        (freed, "freed"),
    ],
)
def test_unsupported_tensors(make, message):
    product(X, W)  # They must not pass for the dense tensor that was traced.
    with pytest.raises(cf.FusionError, match=message) as caught:
        product(make(), W)
    assert caught.value.location.filename == __file__


def test_what_intercepts_operators_is_noticed():
    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    seen = []

    def look(x):
        seen.append(torch_adapter.is_intercepting())
        return x + 1

    look(X)
    with Mode():
        look(X)
    torch.vmap(look)(X)
    with torch.autograd.forward_ad.dual_level():
        look(X)
    assert seen == [False, True, True, True]


def test_the_raw_stream_call_is_as_torch_declares_it():
    """A CPU build lacks the function itself, but its stubs describe the CUDA build."""
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    assert re.search(r"def _cuda_getCurrentRawStream\(device: _int\) -> _int", stubs)
