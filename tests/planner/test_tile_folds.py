"""Reductions that are used again within the tile, and other layouts that the planner finds."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_fuse as cf
from support.configs import AMPERE, COOPERATIVE, PARALLEL_SPLIT, PINGPONG, SWAPPED
from support.programs import arrays, assert_one_gemm, check, operands


def norm_by_head(x, w, gamma):
    return F.rms_norm((x @ w.T).unflatten(-1, (-1, gamma.shape[0])), gamma.shape, gamma, 1e-6)


@pytest.mark.parametrize(("config", "head"), [(PINGPONG, 64), (COOPERATIVE, 128)], ids=str)
def test_a_norm_by_head(device, config, head):
    args = *operands(130, 3 * head), *arrays((head,))
    assert_one_gemm(check(device, norm_by_head, *args, config=config))


@pytest.mark.device(arch="sm_80")
def test_a_norm_by_head_before_hopper(device):
    assert_one_gemm(check(device, norm_by_head, *operands(70, 192), *arrays((64,)), config=AMPERE))


@pytest.mark.parametrize("config", [SWAPPED, PARALLEL_SPLIT], ids=str)
def test_a_tile_that_cannot_fold_leaves_it_to_a_pass(device, config):
    plan = check(device, norm_by_head, *operands(9, 192, k=200), *arrays((64,)), config=config)
    assert len(plan.kernels) == 2


def test_a_norm_by_head_and_then_rope(device):
    def query(x, w, gamma, cos, sin):
        first, second = norm_by_head(x, w, gamma).chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    args = *operands(70, 384), *arrays((128,), (70, 1, 64), (70, 1, 64))
    assert_one_gemm(check(device, query, *args, config=PINGPONG))


ROW_FUNCTIONS = {
    "softmax": lambda y: y.softmax(-1),
    "layer_norm": lambda y: F.layer_norm(y, y.shape[-1:]),
    "less_logsumexp": lambda y: y - y.logsumexp(-1, keepdim=True),
}


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_rows_that_fit_in_a_tile(device, name):
    def layer(x, w, b):
        return ROW_FUNCTIONS[name](x @ w.T + b)

    assert_one_gemm(check(device, layer, *operands(130, 100), *arrays((100,)), config=PINGPONG))


def test_scales_by_block_are_returned_too(device):
    def scaled(x, w):
        blocks = (x @ w.T).unflatten(-1, (-1, 64))
        scale = blocks.abs().amax(-1, keepdim=True)
        return (blocks / scale).flatten(-2), scale

    assert_one_gemm(check(device, scaled, *operands(130, 192), config=PINGPONG), passes=1)


def test_a_norm_after_a_residual_takes_a_pass(device):
    def block(x, w, residual):
        return F.layer_norm(x @ w.T + residual, (72,))

    plan = check(device, block, *operands(70, 72), *arrays((70, 72)), config=PINGPONG)
    assert len(plan.kernels) == 2


def test_interleaved_gating_from_a_weight_stored_k_by_n(device):
    def expert(x, w, b):
        h = x @ w + b
        return F.silu(h[..., ::2]) * h[..., 1::2]

    args = *arrays((130, 64), (64, 272), scale=0.4), *arrays((272,))
    assert_one_gemm(check(device, expert, *args, config=PINGPONG))


def test_runs_of_columns_become_batch_entries(device):
    def late_interaction(queries, documents):
        return torch.einsum("qld,pmd->qplm", queries, documents).amax(-1).sum(-1)

    plan = check(device, late_interaction, *arrays((3, 24, 64), (4, 50, 64)), config=PINGPONG)
    assert_one_gemm(plan, passes=1)
    assert plan.gemms[0].mode is cf.GemmUniversalMode.Batched
