"""Ops and arguments for which OpInfo has no samples."""

import math

import pytest
import torch
import torch.nn.functional as F

import cutlass_fuse as cf
from support.configs import PINGPONG
from support.gradients import BF16_SLACK, same_gradients
from support.oracle import is_torchs
from support.tracing import agrees_with_torch, assert_same, randn

X = randn(4, 6, dtype=torch.float32)
BYTES = torch.tensor([[0, 3, 100, 200, 255, 7]] * 4, dtype=torch.uint8)


def changed(x, change):
    y = x.clone()
    change(y)
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: (x.dim(), x.ndimension(), x.numel(), x.nelement(), x.size(), x.size(-1)),
        lambda x, k: (
            x.element_size(),
            k.element_size(),
            x.is_floating_point(),
            k.is_floating_point(),
        ),
        lambda x, k: (
            x.detach() * x,
            k.type_as(x),
            x.type(torch.float64),
            x.type(dtype=torch.int8),
        ),
        lambda x, k: (x.clone().copy_(k[0]), k.clone().fill_(value=2.7), x.clone().fill_(x[0, 0])),
        lambda x, k: changed(x, lambda y: y.__setitem__((0, slice(2)), k[1, 2:4])),
        lambda x, k: torch._int_mm(k.char().T.contiguous(), k.char()),
        # A copy is asked for by position, and these ops always copy.
        lambda x, k: changed(x, lambda y: y.to(y.dtype, False, True).zero_()),
        lambda x, k: changed(x, lambda y: (y.flip(()).zero_(), y.roll(0).zero_())),
        lambda x, k: (
            x[None].squeeze(dim=()),
            x.repeat(repeats=(2, 1)),
            x.swapaxes(axis0=0, axis1=1),
        ),
        lambda x, k: (x[[0, 2], [-1, 1]], x[:, [[0, 1], [2, 3]]], x[[]], x[None][[0], :, [2, 3]]),
        lambda x, k: (
            torch.norm(x, 2, -1, False, None, None),
            x.sigmoid().logit(torch.tensor(0.1)),
        ),
        lambda x, k: (x[0, 0].T, torch.addmm(x[0, 0], x, x.T, beta=x[1, 1].detach())),
        # Promotion comes before the first step, so that no byte wraps.
        lambda x, k: (x.add(k, alpha=2), x.sub(k, alpha=3), x.addcmul(k, k), k.clamp(-1, 2.5)),
        lambda x, k: (k.logit(), torch.xlogy(k, 2), F.cosine_similarity(k, x), F.l1_loss(k, x)),
        # On integers, torch truncates these floats.
        lambda x, k: (
            F.hardtanh(k, 2.5, 100.5),
            F.threshold(k, 3.5, 9.9),
            k.addcmul(k, k, value=2.5),
        ),
        lambda x, k: torch.baddbmm(
            k[:, :4].int(), k[None].int(), k.T[None].int(), beta=1.5, alpha=2.5
        ),
        lambda x, k: [torch.arange(-0.9, 7.5, 2.5, dtype=d) for d in (torch.int32, torch.int64)],
        lambda x, k: (torch.var_mean(x, False), torch.std_mean(x, True)),
        lambda x, k: (
            torch.einsum("ii", x[:, :4]),
            torch.einsum("iij,j->i", x.view(2, 2, 6), x[0]),
        ),
    ],
)
def test_is_torchs(function):
    assert is_torchs(function, X.clone().requires_grad_(), BYTES)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, k: k.add(k, alpha=0.5), "cannot be scaled by a float"),
        (lambda x, k: F.binary_cross_entropy_with_logits(x[:, :1], x[:, 0]), "target's shape"),
        (lambda x, k: x.index_select(0, k.long() % 4), "`index` of shape"),
        (lambda x, k: F.embedding(k.long(), x, padding_idx=4), "`padding_idx`"),
        (lambda x, k: F.pad(x, (6, 0), "reflect"), "cannot pad 6 elements"),
        (lambda x, k: F.pad(x, (1, 0), "replicate", 2.0), "takes no `value`"),
        (lambda x, k: x.repeat_interleave(2, output_size=3), "`output_size` must be 48"),
        (lambda x, k: torch.addmm(x[0], x, x.T, beta=0), "do not broadcast"),
        (lambda x, k: x[[0, 4], [0, 0]], "out of range"),
    ],
)
def test_what_torch_rejects_is_refused(function, message):
    with pytest.raises((RuntimeError, ValueError, IndexError, AssertionError)):
        function(X, BYTES)
    with pytest.raises(cf.FusionError, match=message):
        cf.fuse(function)(X, BYTES)


def test_composites_of_numbers_that_differ_between_elements_stay_numbers():
    def function(x):
        n = 3 if x > 0 else 2
        return x * n**2.0, x * cf.lerp(n, 5, 0.5), x * cf.gelu(0.0)

    x = X.bfloat16()
    expected = [x * torch.where(x > 0, a, b).to(x) for a, b in [(9, 4), (4, 3.5), (0, 0)]]
    assert_same(cf.fuse(function)(x), expected)


def fp8_operands():
    a, b = (randn(16, 32, seed=seed).to(torch.float8_e4m3fn) for seed in (0, 1))
    return a, b.T


@pytest.mark.parametrize(("left", "right"), [((), ()), ((1,), (1, 1)), ((16, 1), (1, 16))])
def test_scaled_mm_takes_torchs_arguments_by_position(left, right):
    if left == (16, 1) and torch.__version__ < "2.13":
        pytest.skip("this torch has no scales for rows on a CPU")

    def function(a, b, scale_a, scale_b, bias):
        return torch._scaled_mm(a, b, scale_a, scale_b, bias, None, torch.bfloat16)

    scales = (randn(*shape).float() * 30 for shape in (left, right))
    assert agrees_with_torch(function, *fp8_operands(), *scales, randn(16).bfloat16())


@pytest.mark.parametrize(
    ("left", "right", "name"),
    [((16,), (1, 16), "scale_a"), ((1, 16), (1, 16), "scale_a"), ((16, 1), (16, 1), "scale_b")],
)
def test_scaled_mm_refuses_scales_of_other_shapes(left, right, name):
    args = (*fp8_operands(), torch.ones(left), torch.ones(right))
    with pytest.raises((RuntimeError, ValueError)):
        torch._scaled_mm(*args)
    with pytest.raises(cf.FusionError, match=name):
        cf.fuse(torch._scaled_mm)(*args)


def test_scaled_mm_refuses_a_scale_for_its_result():
    one = torch.ones(())
    with pytest.raises(cf.FusionError, match="scale_result"):
        cf.fuse(torch._scaled_mm)(*fp8_operands(), one, one, None, one)


@pytest.mark.parametrize("bias_dtype", [torch.bfloat16, torch.float32])
def test_out_dtype_skips_a_rounding(bias_dtype):
    def function(b, x, w):
        return (
            torch.addmm(b, x, w.T, out_dtype=torch.float32, beta=2),
            torch.baddbmm(b, x[None], w.T[None], torch.float32, beta=2)[0],
        )

    b, x, w = randn(5).to(bias_dtype), X.bfloat16(), randn(5, 6, seed=1).bfloat16()
    expected = 2 * b.float() + x.float() @ w.float().T
    assert_same(cf.fuse(function)(b, x, w), (expected, expected))


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped_mm on a CPU")
def test_both_names_of_grouped_mm():
    x, w = randn(16, 16).bfloat16(), randn(2, 16, 16).bfloat16()
    offsets = torch.tensor([8, 16], dtype=torch.int32)
    assert agrees_with_torch(lambda x, w, o: F.grouped_mm(x, w, offs=o), x, w, offsets)
    assert agrees_with_torch(lambda x, w, o: torch._grouped_mm(x, mat2=w, offs=o), x, w, offsets)
    for run in (cf.grouped_mm, cf.fuse(cf.grouped_mm)):
        with pytest.raises(cf.FusionError, match="`bias`"):
            run(x, w, offsets, x[0])


@pytest.mark.parametrize(
    ("rows", "mode"),
    [(25, "use_mm_for_euclid_dist_if_necessary"), (40, "donot_use_mm_for_euclid_dist")],
)
def test_distances_are_exact_where_torch_uses_no_product(rows, mode):
    x = 1000 + randn(rows, 8, dtype=torch.float32)
    result = cf.fuse(torch.cdist)(x, x, compute_mode=mode)
    assert_same(result, torch.cdist(x.double(), x.double(), compute_mode=mode).float())
    assert not result.diagonal().any()


def trained_batch_norm(**options):
    torch.manual_seed(0)
    layer = torch.nn.BatchNorm1d(48, **options)
    torch.nn.init.normal_(layer.weight), torch.nn.init.normal_(layer.bias)
    layer(randn(40, 48, dtype=torch.float32) * 3 + 1)
    return layer


@pytest.mark.parametrize("shape", [(5, 48), (5, 48, 3)])
def test_a_batch_norm_layer(shape):
    x = randn(*shape, dtype=torch.float32)
    assert agrees_with_torch(trained_batch_norm().eval(), x)
    assert agrees_with_torch(trained_batch_norm(track_running_stats=False), x)


def test_a_batch_norm_that_would_update_its_statistics_is_refused():
    layer, x = trained_batch_norm().eval(), randn(5, 48, dtype=torch.float32)
    function, before = cf.fuse(layer), layer.running_mean.clone()
    function(x)
    layer.train()
    with pytest.raises(cf.FusionError, match="cannot change"):
        function(x)
    with pytest.raises(cf.FusionError, match="cannot update `running_mean`"):
        cf.fuse(F.batch_norm)(x, layer.running_mean, layer.running_var, training=True)
    assert torch.equal(layer.running_mean, before)


def test_a_batch_norm_is_an_epilogue(device):
    def function(x, w, scale, shift):
        return F.batch_norm(x @ w.T, shift.detach(), scale.detach().exp(), scale, shift).tanh()

    shapes = [(40, 64), (48, 64), (48,), (48,)]
    args = [device.tensor((randn(*s, seed=i) / 3).bfloat16()) for i, s in enumerate(shapes)]
    fused = cf.fuse(function).with_config(PINGPONG)
    assert len(fused.plan(*args).kernels) == 1
    assert same_gradients(fused, function, *args, slack=BF16_SLACK)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: (k * 0.5, k / k, k.exp(), k**0.5, k.logsumexp(0), k.clamp(0, 0.5)),
        lambda x, k: (torch.zeros(2), torch.full((2,), 0.5), torch.eye(2), torch.arange(0.5, 3)),
        lambda x, k: (torch.where(x > 0, 1.0, 0.5), torch.tensor(0.5)),
    ],
)
def test_a_change_of_the_default_dtype_is_seen(function):
    fused = cf.fuse(function)
    try:
        for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.float32):
            torch.set_default_dtype(dtype)
            assert_same(fused(X, BYTES[:, :2]), function(X, BYTES[:, :2]))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_function_of_floats_does_not_depend_on_the_default_dtype():
    @cf.fuse
    def function(x, k, scale):
        y = F.dropout(F.layer_norm(F.gelu(x * scale), (6,)), 0.1) * (0.5 if x > 0 else 2.0)
        y = torch.where(k > 3, y, -math.inf).softmax(-1) + torch.zeros(6, dtype=x.dtype)
        return F.cross_entropy(y, k[:, 0].long()), y.std(0) ** 2, torch.arange(3), k.sum()

    before = function.fusion(X, BYTES, 0.3)
    torch.set_default_dtype(torch.float64)
    try:
        assert function.fusion(X, BYTES, 0.3) is before
    finally:
        torch.set_default_dtype(torch.float32)
