"""Each layer against the same formula in plain torch."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cutlass_fuse as cf
from cutlass_fuse.nn import loss
from cutlass_fuse.nn.functions import ACTIVATIONS
from support.gradients import BF16_SLACK, one_config, randn, same_gradients
from support.reference import matches


class Plain(nn.Module):
    """A layer's parameters, with a formula in place of its `forward`."""

    def __init__(self, layer, formula):
        super().__init__()
        self.layer, self.formula = layer, formula

    def forward(self, *args):
        return self.formula(self.layer, *args)


def rotated(layer, x, cos, sin):
    counts = [layer.num_heads, layer.num_kv_heads, layer.num_kv_heads]
    heads = F.linear(x, layer.weight, layer.bias).unflatten(-1, (-1, layer.head_dim))
    query, key, value = heads.transpose(1, 2).split(counts, 1)
    if cos.shape[-1] < layer.head_dim:
        cos, sin = (
            t.repeat_interleave(2, -1) if layer.interleaved else t.tile(2) for t in (cos, sin)
        )

    def turn(y):
        if layer.interleaved:
            partner = torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(-2)
        else:
            partner = torch.cat([-y.chunk(2, -1)[1], y.chunk(2, -1)[0]], -1)
        return y * cos.unsqueeze(-3) + partner * sin.unsqueeze(-3)

    return turn(query), turn(key), value


def cross_entropy(layer, x, target):
    logits = F.linear(x, layer.weight, layer.bias).movedim(-1, 1)
    return F.cross_entropy(
        logits, target, ignore_index=layer.ignore_index, reduction=layer.reduction
    )


def tables(*shape):
    return randn(*shape).cos(), randn(*shape).sin()


TARGET = (torch.arange(40) * 37 % 300).view(2, 20)
TARGET[:, ::6] = -100

# Each layer, its formula, and its arguments after an x of (2, 20, 64).
CASES = {
    "linear": (
        lambda: cf.nn.Linear(64, 48, activation="gelu"),
        lambda m, x: F.gelu(F.linear(x, m.weight, m.bias)),
    ),
    "mlp": (lambda: cf.nn.MLP(64, 96), lambda m, x: m.fc2(F.gelu(m.fc1(x)))),
    "gated": (
        lambda: cf.nn.GatedMLP(64, 96),
        lambda m, x: m.down_proj(F.silu(m.gate_proj(x)) * m.up_proj(x)),
    ),
    "rope": (lambda: cf.nn.QKVRope(64, 2, 1), rotated, *tables(20, 16)),
    "loss": (lambda: cf.nn.LinearCrossEntropy(64, 304, bias=True), cross_entropy, TARGET),
    "bare_linear": (lambda: cf.nn.Linear(64, 48, bias=False), lambda m, x: F.linear(x, m.weight)),
    "own_activation": (
        lambda: cf.nn.Linear(64, 48, activation=torch.sin),
        lambda m, x: F.linear(x, m.weight, m.bias).sin(),
    ),
    "learned_activation": (
        lambda: cf.nn.MLP(64, 96, 8, activation=nn.LayerNorm(96)),
        lambda m, x: m.fc2(m.activation(m.fc1(x))),
    ),
    "geglu": (
        lambda: cf.nn.GatedMLP(64, 96, 32, bias=True, activation=nn.GELU("tanh")),
        lambda m, x: m.down_proj(F.gelu(m.gate_proj(x), approximate="tanh") * m.up_proj(x)),
    ),
    "rope_full_tables": (lambda: cf.nn.QKVRope(64, 2, bias=True), rotated, *tables(2, 20, 32)),
    "rope_interleaved": (
        lambda: cf.nn.QKVRope(64, 4, 2, interleaved=True),
        rotated,
        *tables(20, 8),
    ),
    "summed_loss": (
        lambda: cf.nn.LinearCrossEntropy(64, 301, reduction="sum"),
        cross_entropy,
        TARGET,
    ),
    "row_losses": (
        lambda: cf.nn.LinearCrossEntropy(64, 700, ignore_index=37, reduction="none"),
        cross_entropy,
        TARGET.abs(),
    ),
}
MAIN = list(CASES)[:5]


def case(name, dtype, place=lambda tensor: tensor):
    make, formula, *rest = CASES[name]
    torch.manual_seed(0)
    args = [place(x.to(dtype) if x.is_floating_point() else x) for x in (randn(2, 20, 64), *rest)]
    layer = make().to(args[0].device, dtype)
    return layer, Plain(layer, formula), args


@pytest.mark.parametrize("name", CASES)
def test_each_layer(name):
    layer, plain, args = case(name, torch.float64)
    assert same_gradients(layer, plain, *args)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in MAIN else pytest.mark.exhaustive) for n in CASES]
)
def test_each_layer_compiled(device, name):
    layer, plain, args = case(name, torch.bfloat16, device.tensor)
    with one_config():
        assert same_gradients(layer, plain, *args, slack=BF16_SLACK)
    assert not device.raw.emulated or len(device.launches) >= 3


@pytest.mark.parametrize("name", MAIN)
def test_autocast(name):
    layer, plain, args = case(name, torch.bfloat16)
    layer.float()
    args = [x.float() if x.is_floating_point() else x for x in args]
    layer.forward = torch.autocast("cpu", torch.bfloat16)(layer.forward)
    assert same_gradients(layer, plain, *args, slack=BF16_SLACK)
    result = layer(*args)
    assert (result[0] if name == "rope" else result).dtype is (
        torch.float32 if name == "loss" else torch.bfloat16
    )


@pytest.mark.parametrize("name", [*MAIN, "own_activation", "learned_activation"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_equal_and_separate(name, duplicate):
    layer, plain, args = case(name, torch.float64)
    layer(*args)
    twin, plain = duplicate(layer), copy.deepcopy(plain)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    assert same_gradients(twin, plain, *args)


@pytest.mark.parametrize("name", MAIN)
def test_a_layer_made_without_data_takes_a_state_dict(name):
    layer, plain, args = case(name, torch.float64)
    with torch.device("meta"):
        blank = CASES[name][0]().double()
    assert blank(*[x.to("meta") for x in args]) is not None
    blank.load_state_dict(layer.state_dict(), assign=True)
    assert same_gradients(blank, plain, *args)


def test_linear_starts_as_torchs_does():
    states = []
    for kind in (nn.Linear, cf.nn.Linear):
        torch.manual_seed(0)
        states.append(kind(8, 4).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["mlp", "gated"])
def test_a_hook_on_a_child_is_honoured(name):
    layer, plain, args = case(name, torch.float64)
    next(layer.children()).register_forward_hook(lambda module, inputs, output: output * 3)
    assert same_gradients(layer, plain, *args)


def test_activation_names():
    x = randn(5, 4) * 4
    special = {
        "gelu_tanh": F.gelu(x, approximate="tanh"),
        "quick_gelu": x * torch.sigmoid(1.702 * x),
        "relu_squared": x.relu() ** 2,
    }
    for name in ACTIVATIONS:
        layer = cf.nn.Linear(4, 4, bias=False, activation=name.upper(), dtype=torch.float64)
        nn.init.eye_(layer.weight)
        assert matches(layer(x), special[name] if name in special else getattr(F, name)(x))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: cf.nn.Linear(4, 4, activation="gleu"), "unknown activation 'gleu'"),
        (lambda: cf.nn.QKVRope(10, 4), "do not divide"),
        (lambda: cf.nn.QKVRope(12, 4), "even"),
        (lambda: cf.nn.QKVRope(16, 2)(torch.ones(1, 3, 16), *tables(3, 3)), "`cos` and `sin`"),
        (lambda: cf.nn.LinearCrossEntropy(4, 9)(torch.ones(3, 4), TARGET), "`target` must be"),
        (
            lambda: cf.nn.LinearCrossEntropy(4, 9, reduction="max")(torch.ones(4), TARGET),
            "reduction",
        ),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(cf.FusionError, match=message):
        misuse()


@pytest.mark.parametrize("name", ["loss", "summed_loss", "row_losses"])
def test_the_loss_takes_a_few_rows_at_a_time_on_a_cpu(monkeypatch, name):
    monkeypatch.setattr(loss, "HOST_LOGITS", 5000)
    layer, plain, args = case(name, torch.float64)
    assert same_gradients(layer, plain, *args)


def test_a_batch_with_nothing_to_learn_gives_zero_gradients():
    layer = cf.nn.LinearCrossEntropy(8, 20)
    result = layer(torch.ones(3, 8), torch.full((3,), -100))
    result.backward()
    assert result.isnan() and not layer.weight.grad.any()
    assert layer(torch.ones(1, 8), torch.tensor([20])).isnan()


def test_the_loss_needs_a_small_share_of_the_logits_memory():
    rows, classes, width = 8192, 151936, 896
    logits = rows * classes * 2
    x, target = cf.TensorSpec((rows, width), "bf16"), cf.TensorSpec((rows,), "i64")

    def footprint(plan):
        return plan.workspace_bytes + sum(output.nbytes for output in plan.outputs)

    weight = cf.TensorSpec((classes, width), "bf16")
    forward = loss.loss_and_statistics.plan(x, weight, None, target, -100, "mean")
    assert len(forward.gemms) == 1 and footprint(forward) <= logits / 20

    chunk = cf.TensorSpec((loss.chunk_width(classes), width), "bf16")
    per_row, total = cf.TensorSpec((rows,), "f32"), cf.TensorSpec((rows, width), "f32")
    first = loss.chunk_gradient.plan(x, chunk, None, (target, per_row, per_row, per_row), 0)
    (gradient,) = first.outputs
    others = (
        loss.weight_gradient.plan(gradient, x),
        loss.input_gradient.plan(gradient, chunk, total, False),
    )
    assert [len(plan.kernels) for plan in (first, *others)] == [1, 1, 1]
    held = footprint(first) + total.nbytes + max(plan.workspace_bytes for plan in others)
    assert held <= logits / 4
