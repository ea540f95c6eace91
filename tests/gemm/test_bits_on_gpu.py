"""Whether the emulator, rounding as tensor cores do, gives the very bits of the GPU at hand."""

import numpy as np
import pytest

import cutlass_fuse as cf
from support.devices import open_device
from support.programs import as_tuple
from support.reference import random_array

pytestmark = pytest.mark.gpu

SMS = 4


def raw_sums(x, w):
    return (x @ w.T).float()


def with_an_epilogue(x, w):
    """No approximate instruction, and no product that ptxas could fuse with a sum."""
    y = cf.relu(x @ w.T - 1)
    return y, y.amax(-1), y.float().sum(-1), y.float().sum(0)


PRODUCTS = {
    **{dtype: (dtype, {}) for dtype in ("bf16", "f16", "e4m3", "e5m2", "f32", "i8")},
    "tf32": ("f32", {"allow_tf32": True}),
    "e4m3-fast": ("e4m3", {"fast_accumulation": True}),
}
DATA = {
    "normal": lambda array: array,
    "positive": abs,  # Truncation then adds up.
    "scattered": lambda array: (
        array * 2.0 ** np.random.default_rng(0).integers(-12, 5, array.shape)
    ),
}


def check(record_property, function, dtype, data, m):
    x, w = (
        data(random_array((rows, 528), "f32", seed)).astype(cf.DType[dtype].numpy)
        for seed, rows in enumerate((m, 136))
    )
    with open_device(cf.runtime.current_device().target.arch, SMS) as gpu:
        found = gpu.run(function, x, w)
        (config,) = (kernel.config for kernel in gpu.launches if hasattr(kernel, "config"))
    with cf.emulate(gpu.target.arch, sm_count=SMS, tensor_core_rounding=True):
        emulated = function.with_config(config)(x, w)
    for number, (got, wanted) in enumerate(zip(*map(as_tuple, (found, emulated)), strict=True)):
        bits = f"u{got.itemsize}"
        differing = np.argwhere(got.view(bits) != wanted.view(bits))
        # The inputs are seeded, so these are enough to mend the emulator later.
        record_property(
            f"output {number}", [[*at, float(got[*at])] for at in differing[:200].tolist()]
        )
        assert not len(differing), f"{config}: {len(differing)} of {got.size} elements differ"


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("product", PRODUCTS)
def test_sums_of_products(record_property, product, data):
    dtype, options = PRODUCTS[product]
    check(record_property, cf.fuse(raw_sums, **options), dtype, DATA[data], m=136)


@pytest.mark.parametrize(("m", "split_k"), [(264, None), (16, None), (136, 2)])
def test_epilogues_reductions_and_splits(record_property, m, split_k):
    check(record_property, cf.fuse(with_an_epilogue, split_k=split_k), "bf16", DATA["normal"], m)
