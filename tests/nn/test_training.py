"""Gradients of models that have learned: confident, with large offsets, and with masked rows."""

import math

import pytest
import torch
import torch.nn.functional as F

import cutlass_fuse as cf
from cutlass_fuse.ir import Derivative, evaluate
from cutlass_fuse.runtime.torch_adapter import to_numpy
from support.configs import PINGPONG
from support.gradients import one_config, randn, same_gradients
from support.reference import matches
from support.training import (
    TrainedProgram,
    as_accurate_as_eager,
    errors,
    gradients,
    is_within_bound,
)


@pytest.fixture(params=["numpy", "kernels"])
def place(request):
    """Moves tensors to where fused functions run with NumPy, or as compiled kernels."""
    with one_config():
        yield (
            request.getfixturevalue("device").tensor if request.param == "kernels" else torch.clone
        )


def confident(margin, dtype=torch.float32):
    w, t = randn(64, 256) / 16, torch.arange(128) * 7 % 64
    return (margin * w[t] + randn(128, 256)).to(dtype), w.to(dtype), t


def classifier(h, w, t):
    return F.cross_entropy(h @ w.T, t)


@pytest.mark.parametrize("margin", [10, 20])
def test_a_confident_classifier_under_autocast(place, margin):
    args = [*map(place, confident(margin))]
    assert as_accurate_as_eager(cf.fuse(classifier), classifier, args, autocast=True)


def test_close_pairs_of_unit_vectors(place):
    def contrastive(a, b):
        return F.cross_entropy((a @ b.T).float() * 20, torch.arange(64, device=a.device))

    a = F.normalize(randn(64, 128))
    args = [place(x.bfloat16()) for x in (a, F.normalize(a + randn(64, 128, seed=1) / 50))]

    def exact(a, b):
        return F.cross_entropy(a @ b.T * 20, torch.arange(64))

    assert as_accurate_as_eager(cf.fuse(contrastive), contrastive, args, exact=exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_slope_of_one_large_logit_is_one(place, dtype):
    x, w = torch.zeros(2, 8, 64, dtype=torch.bfloat16)
    x[0, :2], w[0, 0], w[0, 1] = 1, 20, 0.0625  # The sum lies between two bf16 numbers.
    fused = cf.fuse(lambda x, w: (x @ w.T).to(dtype).logsumexp(-1)[0])
    assert gradients(fused, [place(x), place(w)])[2][0, 0] == 1


@pytest.mark.parametrize("seeds", [range(100), range(100, 200), range(200, 300)], ids=str)
def test_random_programs(seeds):
    for program in map(TrainedProgram, seeds):
        plain, exact = program.function(), program.function(exact=True)
        found = errors(cf.fuse(plain), plain, program.args, program.autocast, exact)
        assert all(is_within_bound(*pair) for pair in found), f"{found}\n{program}"


@pytest.mark.exhaustive
def test_thousands_of_random_programs():
    """Two rounding errors are two draws. Where one row or one number decides, either may win."""
    misses = 0
    for program in map(TrainedProgram, range(6000)):
        plain, exact = program.function(), program.function(exact=True)
        found = errors(cf.fuse(plain), plain, program.args, program.autocast, exact)
        misses += not all(is_within_bound(*pair) for pair in found)
    assert misses <= 30


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(6, 150))]
)
def test_random_programs_as_kernels(device, seed):
    program = TrainedProgram(seed)
    plain, args = program.function(), [*map(device.tensor, program.args)]
    with one_config():
        assert as_accurate_as_eager(
            cf.fuse(plain), plain, args, program.autocast, program.function(exact=True)
        ), str(program)


@pytest.mark.parametrize("seed", range(60))
def test_the_forward_pass_uses_what_it_saves(seed):
    """Cut off at its saved values, the forward pass gives the same loss again. Only f32's
    last bits may differ: a saved operand has another layout, so BLAS may sum in another order."""
    program = TrainedProgram(seed)
    with torch.autocast("cpu", torch.bfloat16, enabled=program.autocast):
        bound = cf.fuse(program.function()).bind(tuple(program.args), {})
    fusion, operands = bound.trace.fusion, [*map(to_numpy, bound.operands)]
    wanted = [i for i, value in enumerate(fusion.inputs) if value.dtype.kind == "float"]
    forward = Derivative(fusion, wanted).forward
    loss, *saved = evaluate(forward, operands)

    cloner = cf.ir.IrCloner()
    cloner.clone_all(forward.inputs)
    for value in forward.outputs[1:]:
        cloner.copies[value] = cloner.builder.input(value.dtype, value.shape)
    cloner.builder.fusion.outputs = cloner.clone_all(forward.outputs[:1])
    (again,) = evaluate(cloner.builder.fusion, operands + saved)
    assert float(again) == pytest.approx(float(loss), rel=2**-21, abs=0), str(program)


def test_a_classifier_converges_as_far_as_in_eager():
    h, _, t = confident(4)
    losses = []
    for function in (classifier, cf.fuse(classifier)):
        w = torch.zeros(64, 256, requires_grad=True)
        optimizer = torch.optim.Adam([w], 0.01, betas=(0.9, 0.95))
        for _ in range(300):
            with torch.autocast("cpu", torch.bfloat16):
                loss = function(h, w, t)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        losses.append(classifier(h.double(), w.double(), t).item())
    eager, fused = losses
    assert fused < 1.2 * eager < 1e-5


LOSSES = {
    "cross_entropy": F.cross_entropy,
    "smoothed": lambda y, t: F.cross_entropy(y, t, label_smoothing=0.1),
    "soft_targets": lambda y, t: F.cross_entropy(y, F.one_hot(t, 200).to(y.dtype) * 0.5 + 0.0025),
    "gather": lambda y, t: -y.log_softmax(-1).gather(-1, t[:, None]).mean(),
    "nll_loss": lambda y, t: F.nll_loss(y.log_softmax(-1), t),
}


@pytest.mark.parametrize("name", LOSSES)
def test_rows_that_are_masked_throughout(place, name):
    def function(x, w, t):
        return LOSSES[name]((x @ w.T).float().masked_fill(t[:, None] >= 0, -1e9), t)

    args = randn(72, 64).bfloat16(), randn(200, 64).bfloat16(), torch.arange(72)
    assert cf.fuse(function)(*map(place, args)).item() == pytest.approx(math.log(200), rel=1e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_a_large_common_offset_costs_no_digits(place, name):
    t = torch.arange(72)
    y = (randn(72, 200) + 14 * F.one_hot(t, 200) + 3000).float()
    loss = cf.fuse(LOSSES[name])
    _, found = gradients(loss, [place(y), place(t)])
    _, expected = gradients(LOSSES[name], [y.double(), t])
    assert (found - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("classes", [72, 70_000])
def test_the_maximum_beside_a_loss_keeps_infinities_and_nan(device, classes):
    """Both come from the same partial results: of tiles, or of chunks of a long row."""

    def function(x, w, mask, t):
        y = (x @ w.T).float() + mask if classes < 1000 else mask
        return y.amax(-1), F.cross_entropy(y, t, reduction="none")[3:]

    mask = randn(8, classes).float()
    mask[0], mask[1, 3], mask[2, 5], mask[3, 8:] = -math.inf, math.inf, math.nan, -math.inf
    args = randn(8, 64).bfloat16(), randn(72, 64).bfloat16(), mask, torch.arange(8)
    found = cf.fuse(function).with_config(PINGPONG)(*map(device.tensor, args))
    assert matches(found, function(args[0].double(), args[1].double(), *args[2:]))


def head_loss(h, w, t):
    return cf.nn.linear_cross_entropy(h, w, t)


def without_autocast(h, w, t):
    with torch.autocast("cpu", enabled=False):
        return head_loss(h, w, t)


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_the_head_loss_keeps_its_precision_inside_autocast(backend):
    h, w, t = confident(10)
    _, *expected = gradients(classifier, [h.double(), w.double(), t])
    function = torch.compile(without_autocast, backend=backend) if backend else without_autocast
    with torch.autocast("cpu", torch.bfloat16):
        loss = function(h.requires_grad_(), w.requires_grad_(), t)
        found = torch.autograd.grad(loss, (h, w))
    assert all((a - b).norm() < 3e-3 * b.norm() for a, b in zip(found, expected, strict=True))


def test_the_head_loss_of_a_confident_model(place):
    h, w, t = confident(16, torch.bfloat16)
    b = torch.full((64,), -100).bfloat16()
    _, *found = gradients(
        lambda h, w, t: cf.nn.linear_cross_entropy(h, w, t, place(b)), [*map(place, (h, w, t))]
    )
    _, *expected = gradients(classifier, [h.double(), w.double(), t])
    assert all((a - b).norm() < 0.01 * b.norm() for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize(
    "function",
    [
        cf.fuse(classifier),
        cf.fuse(lambda h, w, t: F.nll_loss((h @ w.T).log_softmax(-1), t)),
        cf.fuse(lambda h, w, t: (F.embedding(t.clamp(min=0), w) * h).sum()),
        head_loss,
    ],
    ids=["cross_entropy", "nll_loss", "embedding", "linear_cross_entropy"],
)
def test_a_label_out_of_range_shows_in_the_gradients(place, function):
    h, w, t = confident(3, torch.bfloat16)
    t[3] = -100  # which is ignored
    assert all(x.isfinite().all() for x in gradients(function, [*map(place, (h, w, t))]))
    t[5] = 64
    assert all(x.isnan().any() for x in gradients(function, [*map(place, (h, w, t))]))


@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_a_group_that_is_not_finite_spoils_no_other(place, poison):
    x, w = randn(50, 32, dtype=torch.bfloat16), randn(4, 16, 32, dtype=torch.bfloat16)
    x[20, 3], ends = poison, [13, 14, 28, 50]
    fused = cf.fuse(lambda x, w, offs: cf.grouped_mm(x, w.mT, offs=offs).sum())
    found = gradients(fused, [*map(place, (x, w, torch.tensor(ends).int()))])[2]
    parts = x.double().tensor_split(ends[:-1])
    expected = torch.stack([part.sum(0).expand(16, 32) for part in parts])
    assert torch.equal(found.isfinite(), expected.isfinite())
    assert matches(found.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0), slack=2**-6)


RESULTS = {
    "quotient": lambda y, s: y / s,
    "product": lambda y, s: y * s,
    "fmax": lambda y, s: torch.fmax(y, s),
    "root": lambda y, s: (y * y + 1) ** 0.5,
    "inverse": lambda y, s: 1 / (y * y + 1),
    "clone": lambda y, s: y.relu().clone(),
    "transposed": lambda y, s: y.sigmoid().T * 1,
    "layer_norm": lambda y, s: F.layer_norm(y, (16,)),
    "normalize": lambda y, s: F.normalize(y),
    "elu": lambda y, s: F.elu(y),
    "leaky_relu": lambda y, s: F.leaky_relu(y),
    "best": lambda y, s: y.max(-1).values,
    "sum": lambda y, s: (y.sum(-1), (y.sum(-1) + 1).sin()),
    "reused": lambda y, s: (y, (y + 1).sin()),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", RESULTS)
def test_a_result_may_change_in_place_where_eager_allows_it(name, compiled):
    def plain(x, w, s):
        results = RESULTS[name](x @ w.T, s)
        return results if isinstance(results, tuple) else (results,)

    def scaling(function):
        return lambda *args: [result.mul_(4) for result in function(*args)]

    fused = cf.fuse(plain)
    if compiled:
        torch.compiler.reset()
        fused = torch.compile(fused, backend="aot_eager")
    args = randn(8, 32), randn(16, 32) / 4, torch.tensor(0.7, dtype=torch.float64)
    assert same_gradients(scaling(fused), scaling(plain), *args)


def test_a_metric_beside_the_loss_sees_the_same_logits(place):
    def function(h, w, t):
        y = h @ w.T
        picked = y.gather(-1, t[:, None])
        return (y.logsumexp(-1, True) - picked).mean(), (y <= picked).all(-1).sum()

    h, w, t = map(place, confident(10, torch.bfloat16))
    assert cf.fuse(function)(h, w.requires_grad_(), t)[1] == function(h, w, t)[1] == len(t)


def log_ratio(x, w, reference):
    return (x @ w.T).log_softmax(-1)[:, 3] - (x @ reference.T).log_softmax(-1)[:, 3]


def distilled(x, w, reference):
    return F.gelu(x @ w.T) @ reference - (F.gelu(x @ reference.T) @ reference).detach()


def adapted(x, w, reference):
    base = x @ reference.T
    return (base + x @ (w - reference).T).log_softmax(-1) - base.log_softmax(-1)


@pytest.mark.parametrize("difference", [log_ratio, distilled, adapted])
def test_a_model_equals_its_frozen_copy(place, difference):
    x, reference = place(randn(128, 64).bfloat16()), place(randn(72, 64, seed=1).bfloat16())
    w = reference.clone().requires_grad_()
    loss = cf.fuse(lambda *args: difference(*args).square().mean())(x, w, reference)
    loss.backward()
    assert loss < 1e-9
    assert w.grad.abs().max() < 1e-4


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, frozen: (x @ w.T).softmax(-1) @ frozen,
        lambda x, w, frozen: F.cross_entropy(x @ w.T, x[:, 0].long()),
        lambda x, w, frozen: F.gelu(x @ frozen.T + x @ w.T),
    ],
)
def test_without_a_frozen_copy_products_are_saved_narrow(function):
    specs = [cf.TensorSpec(shape, "bf16") for shape in [(128, 64), (72, 64), (72, 64)]]
    saved = Derivative(cf.fuse(function).fusion(*specs), [1]).forward.outputs[1:]
    assert {x.dtype for x in saved if x.shape == (128, 72)} == {cf.DType.bf16}


def test_softplus_saves_nothing_that_f16_cannot_hold():
    def function(x, w):
        return F.softplus(x @ w.T, beta=100)

    x = torch.full((1, 8), 10, dtype=torch.float16)
    assert same_gradients(cf.fuse(function), function, x, x.clone())
    assert cf.fuse(function)(x, x.clone().requires_grad_()) == 800


def test_soft_targets_of_confident_and_masked_rows():
    logits = randn(8, 72) + 100 + 15 * torch.eye(8, 72)
    logits[0] = -1e9
    shares = (14 * torch.eye(8, 72)).softmax(-1)

    def function(logits, shares):
        return F.cross_entropy(logits, shares, reduction="none")

    exact = function(logits.double(), shares.double())
    assert torch.allclose(cf.fuse(function)(logits, shares).double(), exact, rtol=1e-3, atol=0)
    assert same_gradients(cf.fuse(function), function, logits, shares)
