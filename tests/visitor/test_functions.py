"""The visitor as `cf.fuse` reaches it: hazards, the text's independence of sizes, and its size."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import cutlass_fuse as cf
from cutlass_fuse.gemm.target import target_for
from support.configs import AMPERE, COOPERATIVE, PINGPONG, SWAPPED
from support.devices import open_device
from support.epilogues import Bench
from support.reference import exact, matches, random_array


def product(x, w):
    return exact(x) @ exact(w).T


def arch_of(config):
    return "sm_80" if config is AMPERE else "sm_90a"


def test_corners_of_larger_matrices(device):
    x, w, r = (random_array((200, 200), seed=seed)[:128, :128] for seed in range(3))
    whole = np.zeros((200, 200), x.dtype)
    fused = cf.fuse(lambda x, w, r: x @ w.T + r).with_config(COOPERATIVE)
    device.run(fused, x, w, r, out=whole[:128, :128])
    assert matches(whole[:128, :128], product(x, w) + exact(r))
    assert not whole[128:].any() and not whole[:, 128:].any()


def test_an_operand_at_an_odd_address(device):
    x, w = random_array((128, 64)), random_array((128, 64), seed=1)
    r = random_array(16385, seed=2)[1:].reshape(128, 128)
    fused = cf.fuse(lambda x, w, r: x @ w.T + r).with_config(PINGPONG)
    assert matches(device.run(fused, x, w, r), product(x, w) + exact(r))
    assert len(device.launches) == 1


@pytest.mark.emulated
@pytest.mark.parametrize("stride", [2**31, 2**31 + 1], ids=["by TMA", "directly"])
def test_rows_that_are_2_to_the_31_apart(device, stride):
    x, w = random_array((2, 64)), random_array((64, 64), seed=1)
    memory = np.zeros(stride + 64, x.dtype)  # Only the pages that are touched exist.
    far = as_strided(memory, (2, 64), (2 * stride, 2))
    far[:] = before = random_array((2, 64), seed=2)
    device.run(cf.fuse(lambda x, w, r: x @ w.T + r).with_config(PINGPONG), x, w, far, out=far)
    assert matches(far, product(x, w) + exact(before))


@pytest.mark.parametrize("config", [COOPERATIVE, AMPERE], ids=str)
def test_ragged_reductions_on_every_call(config):
    @cf.fuse
    def reduce(x, w):
        acc = (x @ w.T).float()
        return acc.amax(1), cf.exp(0 * acc).sum(1)

    ones = np.ones((136, 64), random_array(1).dtype)
    with open_device(arch_of(config)) as device:
        for _ in range(3):
            largest, count = device.run(reduce.with_config(config), ones[:130], -ones)
            assert (largest == -64).all() and (count == 136).all()


@pytest.mark.parametrize("config", [COOPERATIVE, SWAPPED], ids=str)
def test_loops_do_not_run_on_padding(device, config):
    def doubled(y):
        while y < 1:
            y = y * 2
        return y

    @cf.fuse
    def scale(x, w, rows, columns):
        return doubled(x @ w.T) + doubled(rows)[:, None] + doubled(columns)

    random = np.random.default_rng(0)
    shapes = ((13 if config.swap else 130, 64), (136, 64), 13 if config.swap else 130, 136)
    arguments = [
        (random.integers(1, 4, shape) / 64).astype(random_array(1).dtype) for shape in shapes
    ]
    x, w, rows, columns = arguments
    expected = sum(
        2 * np.frexp(y)[0] for y in (product(x, w), exact(rows)[:, None], exact(columns))
    )
    assert matches(device.run(scale.with_config(config), *arguments), expected)
    assert "while (" in device.launches[0].source


def test_loop_variables_change_all_at_once(device):
    @cf.fuse
    def fibonacci(x, w, count):
        a = (x @ w.T).float()
        b = a * 0 + 1
        for _ in cf.range(count):
            b, a = a + b, b
        return a

    x, w = random_array((20, 16)), random_array((24, 16), seed=1)
    result = device.run(fibonacci.with_config(PINGPONG), x, w, np.array(6, np.int32))
    assert matches(result, 5 * product(x, w) + 8)


def test_only_exact_products_are_fused_into_a_difference(device):
    @cf.fuse
    def differences(x, w, b):
        y = (x @ w.T).float()
        return b - 2 * y, y * 0.25 - b, y * 3 - b

    x, w, b = (random_array(shape, seed=1) for shape in ((20, 16), (24, 16), 24))
    y, c = product(x, w), exact(b)
    results = device.run(differences.with_config(PINGPONG), x, w, b)
    assert matches(results, (c - 2 * y, y / 4 - c, 3 * y - c))
    source = device.launches[0].visitor.source
    assert (source.count("fmaf("), source.count("__fsub_rn(")) == (2, 1)


def test_names_mean_nothing(device):
    @cf.fuse
    def named(tile, acc, float, größe, p):
        row = tile @ acc.T + float
        M_PI = row * größe[:, None]
        __syncthreads = M_PI + p
        return __syncthreads

    x, w, b, s = (random_array(shape) for shape in ((20, 16), (24, 16), 24, 20))
    result = device.run(named.with_config(PINGPONG), x, w, b, s, 0.5)
    assert matches(result, (product(x, w) + exact(b)) * exact(s)[:, None] + 0.5)


@pytest.mark.parametrize("config", [COOPERATIVE, SWAPPED, AMPERE], ids=str)
def test_the_text_is_the_same_at_every_size(config):
    @cf.fuse
    def layer(x, w, b, r):
        y = cf.gelu(x @ w.T + b) + r
        return y, y.amax(1), y.mean(0)

    def visitor(m, n):
        specs = [cf.TensorSpec(shape, "bf16") for shape in ((m, 64), (n, 64), (n,), (m, n))]
        return layer.with_config(config).plan(*specs, arch=arch_of(config)).gemms[0].visitor

    visitors = [visitor(*size) for size in ((65, 512), (512, 512), (4099, 512), (1000, 4096))]
    assert len({each.source for each in visitors}) == 1
    assert len({each.operands.data for each in visitors}) == 4


def test_a_long_program_is_a_real_loop(device):
    def chain(x, w, steps=1000):
        y = x @ w.T
        for _ in range(steps):
            y = abs(1 - y)
        return y

    x, w = (np.sign(random_array((16, 16), seed=seed)) for seed in range(2))
    with pytest.warns(UserWarning, match="unroll"):
        result = device.run(cf.fuse(chain).with_config(PINGPONG), x, w)
    assert matches(result, chain(exact(x), exact(w)))
    assert device.launches[0].resources.instructions < 8 * 2000


def test_thousands_of_ops_are_emitted_without_recursion():
    bench = Bench(64, 64)
    value, vector = bench.acc, bench.load(bench.column)
    for _ in range(2500):
        vector = vector * 0.75
        value = value + vector
    bench.store(bench.rows(), value)
    assert bench.visitor(PINGPONG, target_for("sm_90a")).source.count("const float") >= 5000


def swiglu(x, w, b):
    gate, up = (x @ w.T).chunk(2, dim=-1)
    return cf.silu(gate) * up


@pytest.mark.parametrize(
    ("function", "most"),
    [
        (lambda x, w, b: cf.gelu(x @ w.T + b, approximate="tanh"), 2260),
        (lambda x, w, b: cf.gelu(x @ w.T + b), 3670),
        (swiglu, 1560),
    ],
    ids=["tanh GELU", "erf GELU", "SwiGLU"],
)
def test_instruction_counts(function, most):
    specs = [cf.TensorSpec(shape, "bf16") for shape in ((16384, 768), (3072, 768), (3072,))]
    (gemm,) = cf.fuse(function).with_config(COOPERATIVE).plan(*specs, arch="sm_90a").kernels
    resources = gemm.resources
    assert resources.instructions <= most
    assert (resources.spill_bytes, resources.stack_bytes, resources.warnings) == (0, 0, ())
