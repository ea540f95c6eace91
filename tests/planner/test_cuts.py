"""Programs that do not fit one epilogue: they still run, and the plan says how."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cutlass_fuse as cf
from support.configs import PARALLEL_SPLIT, PINGPONG
from support.programs import arrays, assert_one_gemm, check, operands
from support.reference import random_array

USES_OF_A_REDUCTION = {
    "softmax": lambda y: y.softmax(-1),
    "log_softmax_of_columns": lambda y: y.log_softmax(0),
    "layer_norm": lambda y: F.layer_norm(y, y.shape[-1:]),
    "rms_norm": lambda y: F.rms_norm(y, y.shape[-1:], eps=1e-6),
    "scaled_by_the_whole": lambda y: y / y.abs().amax(),
}


@pytest.mark.parametrize("name", USES_OF_A_REDUCTION)
def test_a_use_of_a_reduction_takes_one_pass(device, name):
    after = USES_OF_A_REDUCTION[name]
    plan = check(device, lambda x, w: after(x @ w.T), *operands(130, 136), config=PINGPONG)
    assert len(plan.kernels) == 2, plan
    assert "not fused" in str(plan)


def test_self_mapping_is_not_fused(device):
    def symmetric(x, w):
        acc = x @ w.T
        return acc + acc.T

    plan = check(device, symmetric, *operands(128, 128), config=PINGPONG)
    assert "self-maps" in str(plan)


def test_shared_values(device):
    def shared(x, w):
        acc = x @ w.T
        z = acc.relu()
        return acc, z, z + z, (z + 2) * z

    assert_one_gemm(check(device, shared, *operands(130, 136), config=PINGPONG))


@pytest.mark.parametrize("shape", [(64,), (64, 1), (3, 1, 64), (1, 64, 64), ()], ids=str)
def test_broadcasts_follow_numpy_although_m_equals_n(device, shape):
    args = *operands((3, 64), 64, k=32), *arrays(shape)
    assert_one_gemm(check(device, lambda x, w, b: x @ w.T + b, *args, config=PINGPONG))


AWKWARD = {
    "shifted_columns": lambda y: y[:, 1:] - y[:, :-1],
    "rows_beside_the_whole": lambda y: (y[3:40:2], y),
    "joined_to_a_constant": lambda y: torch.cat([y, torch.ones(70, 3, dtype=y.dtype)], 1),
    "repeated": lambda y: y[:, :5, None] * y[:, None, 5:9],
    "rows_mixed_with_columns": lambda y: y.reshape(35, 9, 16).amax(1),
    "ragged_sections": lambda y: [part.exp() for part in y.split([5, 50, 17], -1)],
    "position_in_the_whole": lambda y: y.argmax(),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_views(device, name):
    after = AWKWARD[name]
    check(device, lambda x, w: after(x @ w.T), *operands(70, 72), config=PINGPONG)


def test_a_slice_of_the_product_shrinks_it(device):
    def last_token(x, w, b):
        return (x @ w.T + b).relu()[:, -1, 8:40]

    plan = check(device, last_token, *operands((5, 20), 72), *arrays((72,)), config=PINGPONG)
    assert [gemm.problem.m for gemm in plan.kernels] == [5]


def test_a_sum_of_two_products(device):
    def cell(x, w, h, u):
        return torch.tanh(x @ w.T + h @ u.T)

    plan = check(device, cell, *operands(70, 72), *operands(70, 72, k=32), config=PINGPONG)
    assert len(plan.kernels) == len(plan.gemms) == 2


def test_an_epilogue_writes_the_next_operand_padded(device):
    def mlp(x, w, v):
        return (x @ w.T).relu() @ v.T

    def reference(x, w, v):
        return (x @ w.T).relu().bfloat16().double() @ v.T

    v = random_array((40, 40), "bf16")[:, :33]
    plan = check(device, mlp, *operands(70, 33), v, reference=reference, config=PINGPONG)
    assert len(plan.kernels) == len(plan.gemms) == 2


def test_an_operand_is_copied_only_if_it_must_be(device):
    def product(x, w):
        return x @ w.T

    plan = check(device, product, *operands(7, 33, k=17), config=PINGPONG)
    assert len(plan.kernels) == 2
    assert "is copied first: a stride of 34 bytes" in str(plan)
    x, w = operands((2, 80), 72)
    assert_one_gemm(check(device, product, x[:, 1:], w, config=PINGPONG))


def test_an_explicit_cast_forbids_moving_the_norm():
    def block(x, w, v):
        h = x @ w.T
        return F.rms_norm(h, h.shape[-1:], eps=1e-6).to(torch.bfloat16) @ v.T

    specs = [cf.TensorSpec(shape, "bf16") for shape in ((512, 64), (256, 64), (64, 256))]
    assert "row scale" not in str(cf.fuse(block).plan(*specs))


def test_a_scale_that_is_no_norm_stays_before_the_product(device):
    def weighted_mean(x, w, v):
        weights = (x @ w.T * 0 + 86).exp()
        return (weights / weights.amax(-1, keepdim=True)) @ v.T

    v = np.abs(random_array((72, 264), "bf16"))  # Unscaled, these sums would overflow.
    check(device, weighted_mean, *operands(70, 264), v, config=PINGPONG)


def test_parallel_split_runs_the_epilogue_once(device):
    def gated(x, w):
        gate, up = (x @ w.T + 1).chunk(2, -1)
        y = gate.relu() * up
        return y, y.sum(-1)

    plan = check(device, gated, *operands(9, 144, k=520), config=PARALLEL_SPLIT)
    assert plan.gemms[0].mode is cf.GemmUniversalMode.GemmSplitKParallel
    assert len(plan.kernels) == 2


@pytest.mark.parametrize("kind", ["sum", "var", "argmax", "logsumexp"])
@pytest.mark.parametrize(("shape", "axis"), [((2, 40_001), 1), ((2_100, 33), 0)], ids=str)
def test_a_long_reduction_is_cut_in_two_within_one_kernel(device, kind, shape, axis):
    plan = check(device, lambda x: getattr(cf, kind)(x, axis), *arrays(shape, dtype="f32"))
    (kernel,) = plan.kernels
    assert kernel.sweeps[0].tail


def test_a_gather_out_of_range_gives_nan(device):
    @cf.fuse
    def picked(x, w, index):
        return (x @ w.T).gather(1, index), w.gather(1, index[:8])

    index = np.array([[0], [71], [-1], [2**32 + 3], [5], [6], [7], [8]])
    of_product, of_operand = device.run(picked.with_config(PINGPONG), *operands(8, 72), index)
    assert np.isnan(of_product.astype(float)).ravel().tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
    assert np.isnan(of_operand.astype(float)).ravel().tolist() == [0, 1, 1, 1, 0, 0, 0, 0]


def test_reads_that_double_at_every_step_do_not_explode():
    def folded(x):
        for _ in range(40):
            x = x.reshape(16, 64).T.reshape(32, 32) + x.T
        return x

    assert len(cf.fuse(folded).plan(cf.TensorSpec((32, 32), "f32")).kernels) < 40


def test_temporaries_share_the_workspace():
    def deep(x, w):
        for _ in range(10):
            x = (x @ w.T).relu()
        return x

    x, w = cf.TensorSpec((4096, 512), "bf16"), cf.TensorSpec((512, 512), "bf16")
    assert cf.fuse(deep).plan(x, w).workspace_bytes == 2 * x.nbytes


@pytest.mark.parametrize("kind", ["sum", "var"])
def test_more_reductions_than_an_epilogue_has_room_for(device, kind):
    def moments(x, w):
        y = x @ w.T
        return [getattr(cf, kind)((y + shift).abs(), 0) for shift in range(18)]

    plan = check(device, moments, *operands(70, 72), config=PINGPONG)
    assert "no room for more reductions" in str(plan)


def shuffled(y, steps):
    """Each reshape cuts across the axes of the last, so no index simplifies."""
    for step in range(steps):
        y = y.reshape([(35, 66), (77, 30), (55, 42)][step % 3]).T
    return y


SHUFFLES = {
    "input": lambda x, w, n: shuffled(x[:, :33], n) + 1,
    "product": lambda x, w, n: shuffled(x @ w.T, n) + 1,
    "reduced": lambda x, w, n: shuffled(x @ w.T, n).softmax(-1),
    "operand": lambda x, w, n: shuffled(x[:, :33], n).reshape(70, 33) @ w,
    "added": lambda x, w, n: x @ w.T + shuffled(x[:, :33], n).reshape(70, 33),
    "after_a_fold": lambda x, w, n: x @ w.T + shuffled((x @ w.T).softmax(-1), n).reshape(70, 33),
}


@pytest.mark.parametrize("name", SHUFFLES)
def test_source_grows_linearly_with_reshapes_that_do_not_divide(device, name):
    args = operands(70, 33)
    check(device, SHUFFLES[name], *args, 16, config=PINGPONG)
    plans = [cf.fuse(SHUFFLES[name]).plan(*args, steps) for steps in (18, 36, 54)]
    short, middle, long = (sum(len(kernel.source) for kernel in plan.kernels) for plan in plans)
    assert long - middle < min(1.5 * (middle - short), 50_000)
