"""Everyday layers, as a torch user writes them: each is one GEMM with no M×N temporary."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cutlass_fuse as cf
from support.configs import COOPERATIVE, PINGPONG
from support.programs import arrays, assert_one_gemm, check, operands
from support.reference import matches


def swiglu(x, w, b):
    gate, up = (x @ w.T + b).chunk(2, dim=-1)
    return F.silu(gate) * up


def interleaved_geglu(x, w, b):
    h = x @ w.T + b
    return F.gelu(h[..., 0::2]) * h[..., 1::2]


def unbound_reglu(x, w, b):
    gate, up = F.linear(x, w, b).unflatten(-1, (-1, 2)).unbind(-1)
    return F.relu(gate) * up


@pytest.mark.parametrize("function", [swiglu, interleaved_geglu, unbound_reglu])
def test_gating(device, function):
    plan = check(device, function, *operands((2, 65), 272), *arrays((272,)), config=PINGPONG)
    assert_one_gemm(plan)


def test_gating_from_two_weights(device):
    def gated(x, gate, up):
        return F.silu(x @ gate.T) * (x @ up.T)

    x, gate = operands(130, 136)
    (up,) = arrays((136, 64), scale=0.125)
    assert_one_gemm(check(device, gated, x, gate, up, config=PINGPONG))


def test_gating_that_also_returns_the_preactivation(device):
    def gated(x, w):
        h = x @ w.T
        gate, up = h.chunk(2, -1)
        return F.silu(gate) * up, h

    assert_one_gemm(check(device, gated, *operands(130, 272), config=PINGPONG))


def rotate_half(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


@pytest.mark.parametrize(("sequence", "head"), [(64, 64), (37, 32)])
def test_qkv_with_rotate_half_rope(device, sequence, head):
    def qkv_rope(x, w, cos, sin):
        batch, length, _ = x.shape
        q, k, v = (x @ w.T).split([4 * head, 2 * head, 2 * head], dim=-1)
        q, k, v = (t.view(batch, length, -1, head).transpose(1, 2) for t in (q, k, v))
        return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin, v

    angles = arrays((sequence, head), (sequence, head), dtype="f32")
    plan = check(device, qkv_rope, *operands((2, sequence), 8 * head), *angles, config=PINGPONG)
    assert_one_gemm(plan)


def test_interleaved_rope(device):
    def rope(x, w, cos, sin):
        q = (x @ w.T).view(2, 64, 3, 64)
        even, odd = q[..., 0::2], q[..., 1::2]
        turned = torch.stack((even * cos - odd * sin, odd * cos + even * sin), dim=-1)
        return turned.flatten(-2)

    angles = arrays((64, 1, 32), (64, 1, 32))
    assert_one_gemm(check(device, rope, *operands((2, 64), 192), *angles, config=PINGPONG))


def test_residual_and_row_sum_of_squares(device):
    def block(x, w, residual):
        h = x @ w.T + residual
        return h, h.float().pow(2).sum(-1)

    def reference(x, w, residual):
        h = x @ w.T + residual
        return h, h.pow(2).sum(-1)

    args = *operands(130, 328), *arrays((130, 328))
    assert_one_gemm(check(device, block, *args, reference=reference, config=COOPERATIVE), passes=1)


def test_dgelu_and_bias_gradient(device):
    def backward(dy, w, z):
        slope = 0.5 * (1 + torch.erf(z * 0.5**0.5)) + z * torch.exp(-0.5 * z * z) * 0.3989422804
        dz = (dy @ w.T) * slope
        return dz, dz.sum(0)

    args = *operands(200, 136), *arrays((200, 136))
    assert_one_gemm(check(device, backward, *args, config=PINGPONG), passes=1)


def test_amax_beside_the_output(device):
    def layer(x, w):
        y = x @ w.T
        return y, y.float().abs().amax()

    assert_one_gemm(check(device, layer, *operands(130, 136), config=PINGPONG), passes=1)


def test_softcapped_logsumexp(device):
    def normalizer(x, w):
        return torch.logsumexp(3 * torch.tanh(x @ w.T / 3), dim=-1)

    assert_one_gemm(check(device, normalizer, *operands(130, 301), config=PINGPONG), passes=1)


def cross_entropy(x, w, target):
    return F.cross_entropy(x @ w.T, target, ignore_index=-100)


def nll_of_log_softmax(x, w, target):
    return F.nll_loss(F.log_softmax(x @ w.T, dim=-1), target)


@pytest.mark.parametrize("loss", [cross_entropy, nll_of_log_softmax])
def test_cross_entropy(device, loss):
    target = np.random.default_rng(0).integers(0, 301, 130)
    target[::7] = -100
    assert_one_gemm(check(device, loss, *operands(130, 301), target, config=PINGPONG), passes=1)


def test_cross_entropy_of_shifted_logits(device):
    def loss(x, w, tokens):
        logits = (x @ w.T)[:, :-1]
        return F.cross_entropy(logits.reshape(-1, w.shape[0]), tokens[:, 1:].reshape(-1))

    tokens = np.random.default_rng(0).integers(0, 301, (2, 70))
    assert_one_gemm(check(device, loss, *operands((2, 70), 301), tokens, config=PINGPONG), passes=1)


def test_nearest_centroid(device):
    def nearest(x, c):
        distance = (x * x).sum(-1, keepdim=True) - 2 * x @ c.T + (c * c).sum(-1)
        return distance.argmin(-1)

    assert_one_gemm(check(device, nearest, *operands(130, 300), config=PINGPONG), passes=2)


def test_rbf_of_one_set_against_itself(device):
    def rbf(x, gamma):
        norms = (x * x).sum(-1)
        return torch.exp(-gamma * (norms[:, None] + norms[None, :] - 2 * (x @ x.T)))

    plan = check(device, rbf, *arrays((136, 64)), 0.01, config=PINGPONG)
    assert_one_gemm(plan, passes=1)


def test_dropout_keeps_its_mask_under_another_config(device):
    @cf.fuse
    def layer(x, w):
        return cf.dropout(x @ w.T, 0.25, seed=7)

    x, w = operands(130, 136)
    first, second = (device.run(layer.with_config(c), x, w) for c in (PINGPONG, COOPERATIVE))
    is_kept = first != 0
    assert np.array_equal(is_kept, second != 0)
    assert 0.72 < is_kept.mean() < 0.78
    assert matches(first, is_kept * (x.astype(float) @ w.astype(float).T) / 0.75)
    assert_one_gemm(device.plan(layer, x, w))


def test_causal_mask(device):
    def scores(q, k):
        positions = torch.arange(q.shape[-2])
        future = positions[None, :] > positions[:, None]
        return (q @ k.transpose(-1, -2) / 8).masked_fill(future, float("-inf"))

    assert_one_gemm(check(device, scores, *arrays((3, 72, 64), (3, 72, 64)), config=PINGPONG))


@pytest.mark.parametrize("sequence", [64, 50])
def test_store_by_heads(device, sequence):
    def heads(x, w):
        return (x @ w.T).view(2, sequence, 3, 64).transpose(1, 2).contiguous()

    assert_one_gemm(check(device, heads, *operands((2, sequence), 192), config=PINGPONG))


REDUCTIONS = {
    "several": lambda y: (y.sum(-1), y.amax(-1), y.amin(-2), y.mean()),
    "positions": lambda y: (y.argmax(-1), y.flatten(0, 1).argmin(0)),
    "variances": lambda y: (y.var(dim=-1), y.var(dim=(0, 1)), cf.var(y)),
    "batch_and_rows": lambda y: y.logsumexp((0, 1)),
    "each_head": lambda y: y.view(3, 50, 3, 64).abs().amax(-1),
    "each_sequence": lambda y: y.relu().mean(1),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_alone_store_no_product(device, name):
    reduce = REDUCTIONS[name]
    plan = check(device, lambda x, w: reduce(x @ w.T), *operands((3, 50), 192), config=PINGPONG)
    assert_one_gemm(plan, passes=1)


def test_half_a_llama_layer(device):
    def half_layer(attention, residual, wo, gamma, gate, up, down):
        h = residual + attention @ wo.T
        normed = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * gamma
        return h + (F.silu(normed @ gate.T) * (normed @ up.T)) @ down.T

    args = arrays((2, 40, 128), (2, 40, 192))
    wo, gate, up, down = arrays((192, 128), (200, 192), (200, 192), (192, 200), scale=0.08)
    args += [wo, *arrays((192,)), gate, up, down]
    fused = cf.fuse(half_layer).with_config(PINGPONG)
    result = device.run(fused, *args)
    expected = half_layer(*(torch.from_numpy(a.astype(float)) for a in args)).numpy()
    # Two operands are rounded to bf16 on the way, which float64 does not do.
    assert np.abs(result.astype(float) - expected).max() < 2**-7 * np.abs(expected).max()
    plan = device.plan(fused, *args)
    assert (len(plan.gemms), len(plan.kernels)) == (3, 4), plan
    assert "row scale" in str(plan)
