"""How much long sums lose to the tensor cores' truncation. Positive data is the worst case."""

import numpy as np
import pytest

import cutlass_fuse as cf
from cutlass_fuse.dtypes import as_dtype
from support import configs
from support.devices import open_device
from support.reference import exact

F32_ACCURACY = 2e-6
Mode = cf.GemmUniversalMode


def rare(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def positive(shape, dtype="f32", seed=0):
    return np.random.default_rng(seed).random(shape).astype(as_dtype(dtype).numpy)


def error(result, reference):
    return np.abs(exact(result) / reference - 1).max()


def linear(x, w):
    return (x @ w.mT).float()


def error_of(function, arch, x, w):
    with open_device(arch, tensor_core_rounding=True) as device:
        return error(device.run(function, x, w), exact(x) @ exact(w).mT)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_89", rare("sm_80"), rare("sm_100"), rare("sm_120")])
def test_f32_products_have_f32_accuracy(arch):
    x, w = positive((65, 4096)), positive((64, 4096), seed=1)
    assert error_of(cf.fuse(linear, split_k=1), arch, x, w) < F32_ACCURACY


@pytest.mark.parametrize(
    ("config", "arch"),
    [
        (str(configs.PINGPONG), "sm_90a"),
        ("128x48-cooperative-swap", "sm_90a"),
        rare("128x24-cooperative-swap", "sm_90a"),
        rare("128x80-pingpong", "sm_90a"),
        rare("128x208-cooperative", "sm_90a"),
        rare(str(configs.COOPERATIVE), "sm_90a"),
        rare("192x128-pingpong-c1x2", "sm_90a"),
        rare("128x208-pingpong", "sm_90a"),
        rare("128x256-cooperative-stream", "sm_90a"),
        rare(str(configs.AMPERE), "sm_80"),
    ],
)
def test_so_do_tiles_that_are_promoted_in_parts(config, arch):
    x, w = positive((136, 520)), positive((520, 520), seed=1)
    assert error_of(cf.fuse(linear).with_config(config), arch, x, w) < F32_ACCURACY / 2


def gated(x, w):
    gate, up = (x @ w.mT).chunk(2, dim=-1)
    return gate + up


def grouped(x, w):
    return cf.grouped_mm(x, w.mT, offs=(5 + cf.arange(2) * (x.shape[0] - 5)).to(cf.int32))


# The function, and the shapes of its operands without K.
ROUTES = {
    "swapped": (cf.fuse(linear, split_k=1), (8,), (64,)),
    "split": (cf.fuse(linear, split_k=2), (72,), (64,)),
    "parallel": (cf.fuse(linear, mode=Mode.GemmSplitKParallel, split_k=2), (72,), (64,)),
    "batched": (cf.fuse(linear), (2, 72), (2, 64)),
    "paired": (cf.fuse(gated), (72,), (64,)),
    "grouped": (cf.fuse(grouped), (72,), (2, 64)),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("route", [*ROUTES, "array"])
def test_every_route_has_f32_accuracy_with_no_spill(route, arch):
    function, rows, columns = ROUTES.get(route, (cf.fuse(linear), (72,), (64,)))
    x, w = positive((*rows, 4096)), positive((*columns, 4096), seed=1)
    arguments = ([x, x[:70]], [w, w]) if route == "array" else (x, w)
    with open_device(arch, tensor_core_rounding=True) as device:
        result = device.run(function, *arguments)
        (gemm,) = device.plan(function, *arguments).gemms
    reference = function(exact(x), exact(w))
    assert error(result[0] if route == "array" else result, reference) < F32_ACCURACY
    assert gemm.resources.spill_bytes == 0


def test_gradients_have_f32_accuracy():
    torch = pytest.importorskip("torch")
    x, w, upstream = positive((1024, 72)), positive((8, 72), seed=1), positive((1024, 8), seed=2)
    with open_device(tensor_core_rounding=True) as device:
        weight = device.tensor(w).requires_grad_()
        y = cf.fuse(linear)(device.tensor(x), weight)
        (gradient,) = torch.autograd.grad(y, weight, device.tensor(upstream))
    assert error(gradient, exact(upstream).T @ exact(x)) < F32_ACCURACY / 2


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_only_allow_tf32_gives_up_the_promotion_of_f32(arch):
    def promotes(**options):
        specs = [cf.TensorSpec((512, 512), "f32")] * 2
        return cf.fuse(linear, **options).plan(*specs, arch=arch).gemms[0].template.promotes

    assert promotes()
    assert promotes(fast_accumulation=True)
    assert not promotes(allow_tf32=True)


# The table of docs/numerics.md.
ARCHS = ("sm_80", "sm_89", "sm_90a", "sm_100", "sm_120")
ERRORS = {
    ("bf16", ""): (3.0e-5, 3.0e-5, 1.3e-5, 1.3e-5, 1.3e-5),
    ("f16", ""): (4.9e-5, 4.9e-5, 2.5e-5, 2.5e-5, 2.5e-5),
    ("f32", ""): (8.5e-7, 8.5e-7, 7.4e-7, 7.4e-7, 7.4e-7),
    ("f32", "allow_tf32"): (6.9e-5, 6.9e-5, 4.6e-5, 4.6e-5, 4.6e-5),
    ("e4m3", ""): (1.1e-6, 7.5e-5, 5.9e-4, 3.9e-7, 3.9e-7),
    ("e4m3", "fast_accumulation"): (1.1e-6, 7.0e-2, 7.0e-2, 3.9e-7, 9.4e-7),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("dtype", "option"), ERRORS)
def test_the_documented_errors(dtype, option, arch):
    x, w = positive((128, 4096), dtype), positive((64, 4096), dtype, seed=1)
    function = cf.fuse(linear, split_k=1, **({option: True} if option else {}))
    with open_device(arch, tensor_core_rounding=True) as device:
        if device.target.arch != arch:
            pytest.skip(f"needs {arch}")
        found = error(device.run(function, x, w), exact(x) @ exact(w).T)
    assert found == pytest.approx(ERRORS[dtype, option][ARCHS.index(arch)], rel=0.05)
