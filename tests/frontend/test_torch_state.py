"""torch's own state, questions about its tensors, and stock models."""

import contextlib
import inspect
import types

import einops
import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import cutlass_fuse as cf
from support.probes import probe
from support.tracing import assert_same, randn

with_and_without_source = pytest.mark.parametrize("has_source", [True, False], ids=["file", "repl"])

W = "w = torch.ones(3)\n"
TRAINING = """
w = nn.Parameter(torch.ones(3))
optimizer = torch.optim.SGD([w], lr=1.0)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
"""
STEP = "optimizer.step(); scheduler.step()"
FLOAT32 = "def undo(): torch.set_default_dtype(torch.float32)"
BFLOAT16 = "torch.set_default_dtype(torch.bfloat16)"
LAYERS = "torch.manual_seed(0)\nm = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))\n"
DEEP = """
torch.manual_seed(0)
layers = [nn.Linear(3, 3) for _ in range(20)]
m = nn.Sequential(*layers[:18])
"""
SHADOWED = """
class Doubled(nn.Module):
    def __getattr__(self, name): return super().__getattr__(name) * 2
class Masked(nn.Module):
    w = property(lambda self: self._buffers["w"] * 3)
a, b = Doubled(), Masked()
a._buffers["w"] = b._buffers["w"] = torch.ones(3)
"""
BY_MODE = """
class Config:
    s = property(lambda self: 2 if torch.is_grad_enabled() else 3)
c, undo = Config(), lambda: torch.set_grad_enabled(True)
"""

# Each is a setup, a body and a change.
FOLLOWED = [
    (TRAINING, "scheduler.get_last_lr()[0]", STEP),
    (TRAINING, "optimizer.param_groups[0]['lr'] + scheduler.last_epoch", STEP),
    (TRAINING, "optimizer.state[w].get('s', 2)", "optimizer.state[w]['s'] = 3"),
    (W, "getattr(w, 'scale', 1.0)", "w.scale = 3.0"),
    (W + "w.weak = w.norm = 2", "w.weak + w.norm", "w.weak = 3.0"),
    ("", "1 + hasattr(x, 'scale')", "x.scale = 3.0"),
    (W, "1 + isinstance(w, nn.Parameter)", "w = nn.Parameter(w)"),
    ("", "1 + (type(x) is nn.Parameter) + (x.__class__ is nn.Parameter)", "x = nn.Parameter(x)"),
    (W, "match w:\n case nn.Parameter(): return -x\nreturn x", "w = nn.Parameter(w)"),
    ("w = x", "1 + (x is w)", "w = x.clone()"),
    ("w = x.clone()", "1 + (x is w) + (id(x) == id(w))", "w = x"),
    ("w = x.clone()", "len({x, w})", "w = torch.ones(2, 3); x = x * 2"),
    (W + "masks = {w: 2}", "masks.get(w, 3)", "w = w.clone()"),
    ("", "1 + x.requires_grad", "x.requires_grad_()"),
    (
        W,
        "1 + (x * w).requires_grad + 2 * (x * w.detach() + (w > 0)).requires_grad",
        "w.requires_grad_()",
    ),
    (
        TRAINING + "undo = lambda: torch.set_grad_enabled(True)",
        "1 + (w * 2).requires_grad",
        "torch.set_grad_enabled(False)",
    ),
    (TRAINING, "1 if w.grad is None else w.grad", "w.grad = torch.full((3,), 2.0)"),
    (W, "1 + (w.device.type == 'meta') + w.is_cuda", "w = w.to('meta')"),
    (FLOAT32, "torch.linspace(0, 0.1, 3)", BFLOAT16),
    (FLOAT32, "torch.tensor([0.1, 0.2, 0.3])", BFLOAT16),
    (FLOAT32, "torch.finfo().eps * 100 + torch.get_default_dtype().itemsize", BFLOAT16),
    (FLOAT32, "torch.finfo().eps * 100", BFLOAT16),
    (
        "flags = torch.backends.cudnn\ndef undo(): flags.benchmark = False",
        "1 + torch.backends.cudnn.benchmark",
        "flags.benchmark = True",
    ),
    (
        "undo = lambda: torch.use_deterministic_algorithms(False)",
        "1 + torch.are_deterministic_algorithms_enabled()",
        "torch.use_deterministic_algorithms(True)",
    ),
    (
        "undo = lambda: torch.set_autocast_enabled('cpu', False)",
        "1 + torch.is_autocast_enabled('cpu')",
        "torch.set_autocast_enabled('cpu', True)",
    ),
    ("silu = F.silu\ndef undo(): F.silu = silu", "return nn.SiLU()(x)", "F.silu = F.relu"),
    (LAYERS, "return m[1:](x) + m[-1](x) * len(m)", "m.append(nn.ReLU())"),
    (DEEP, "return m[1:](x)", "m = nn.Sequential(*layers[2:])"),
    (DEEP, "return m[:](x)", "m.append(layers[-1])"),
    (DEEP, "return m[:-1](x)", "m[16].bias = nn.Parameter(torch.ones(3))"),
    (SHADOWED, "a.w + b.w", "a._buffers['w'] = torch.zeros(3)"),
    (BY_MODE, "s = c.s\nwith torch.no_grad(): return x * s + c.s", "torch.set_grad_enabled(False)"),
    (
        "m = nn.Linear(3, 3, bias=False)\nm.weight.data = torch.diag(torch.tensor([1, 0.99, 0.9]))"
        "\ntorch.manual_seed(0)\nnn.utils.parametrizations.spectral_norm(m)",
        "return m(m(x))",
        "",
    ),
    (LAYERS, "return m(x)", "m[1].forward = torch.relu"),
    (LAYERS, "return m(x).to(next(m.parameters()).dtype)", "m[2].weight = m[0].weight"),
    (LAYERS, "sum(p.sum() for p in m.parameters())", "m[2].weight = m[0].weight"),
    (LAYERS, "return nn.Sequential(m[0], nn.Softmax(dim=-1))(x)", "del m[0], m[0]"),
    (
        "m = nn.ModuleDict({'a': nn.ReLU()})",
        "return sum(g(x) for g in m.values()) + ('b' in m)",
        "m['b'] = nn.Tanh()",
    ),
    (
        "m = nn.ParameterList([torch.ones(3)])",
        "torch.stack([*m]).sum(0) + m[0]",
        "m.append(torch.ones(3))",
    ),
]

ACCEPTED = [
    "with torch.no_grad(), torch.profiler.record_function('a'): return x.exp()",
    "with torch.inference_mode(), torch.autocast('cpu', enabled=False): return x.exp()",
    "with torch.cuda.amp.autocast(enabled=False), torch.enable_grad(): return x.exp()",
    "with torch.autocast('cpu', None, False): return exp_in_f32(x)",
    "return torch.distributions.Normal(x, 2.0, validate_args=False).log_prob(x * 2)",
    "1 + torch.overrides.has_torch_function((x,)) + torch.is_storage(x)",
    "return torch.utils.checkpoint.checkpoint(elu, x, use_reentrant=False)",
    "return torch.utils._pytree.tree_map(torch.tanh, [x])[0]",
    "return x.__rsub__(1) + torch.Tensor.__rmul__(x, 2) + x.__len__()",
    "torch._assert(x.ndim == 2, 'a')\ntorch._check(len(x) > 0)\nreturn x",
    "torch.jit.is_scripting() + torch.compiler.is_compiling() + torch.is_tensor(x) + torch.pi",
    "torch.cuda.is_available() + torch.distributed.is_initialized()",
    "isinstance(x.shape, torch.Size)",
    "return x.reshape(torch.Size([3, 2])).to(torch.promote_types(x.dtype, torch.int8))",
    "return x.expand(torch.broadcast_shapes(x.shape, (2, 1, 1))).to(torch.device('cpu'))",
    "torch.from_numpy(np.ones(3, 'f')) + torch.Tensor([1, 2, 3]) + torch.hann_window(3)",
    "return torch.Tensor.add(x, 1) + sum(map(F.relu, [x])) + torch.einsum('ij->j', x)",
    "return x.var(-1) + x.max(-1).values + x.repeat(2, 1).transpose(0, 1).sum()",
    "class M(nn.Module):\n def __init__(self):\n  super().__init__()\n  self.a = nn.GELU()\n"
    " def forward(self, y): return self.a(y)\nreturn M()(x)",
]

REFUSED = [
    ("", "torch.randperm(3)", "", "randperm"),
    ("", "torch.initial_seed() % 2", "", "initial_seed"),
    ("", "return nn.Linear(3, 3)(x)", "", "refused"),
    ("", "torch.set_default_dtype(torch.float32)\nreturn x", "", "called once"),
    (
        "m = nn.ReLU()",
        "return m(x)",
        "undo = nn.modules.module.register_module_forward_hook(lambda m, i, y: -y).remove",
        "has hooks",
    ),
    (
        "n = 0\nundo = lambda: torch.set_grad_enabled(True)",
        "with torch.enable_grad(): return x * (1 + torch.is_grad_enabled() + n)",
        "torch.set_grad_enabled(False); n = 1",
        "cannot be turned on",
    ),
    ("", "1 + (x.contiguous() is x)", "", "depends on strides"),
]


@with_and_without_source
@pytest.mark.parametrize(("setup", "body", "change"), FOLLOWED, ids=[x[1] for x in FOLLOWED])
def test_changes_are_followed(setup, body, change, has_source):
    assert probe(setup, body, change, has_source=has_source, torch=True) == "followed"


@with_and_without_source
@pytest.mark.parametrize("body", ACCEPTED)
def test_ordinary_torch_is_accepted(body, has_source):
    setup = "elu = torch.compiler.disable(F.elu)\n"
    setup += "exp_in_f32 = torch.autocast('cpu', enabled=False)(lambda x: x.exp())"
    assert probe(setup, body, has_source=has_source, torch=True) == "followed"


@with_and_without_source
@pytest.mark.parametrize(("setup", "body", "change", "message"), REFUSED)
def test_what_cannot_be_followed_is_refused(setup, body, change, message, has_source):
    assert message in probe(setup, body, change, has_source=has_source, torch=True)


def test_a_factory_follows_the_default_device():
    fused = cf.fuse(lambda x: x + torch.linspace(0, 1, 3))
    spec = cf.TensorSpec((3,), "f32")
    assert not fused.bind((spec,), {}).operands[1].is_meta
    with torch.device("meta"):
        assert fused.bind((spec,), {}).operands[1].is_meta


@pytest.mark.parametrize(
    "question",
    [
        lambda x: x.requires_grad,
        lambda x: isinstance(x, nn.Parameter),
        lambda x: getattr(x, "scale", 1),
    ],
)
def test_a_graph_cannot_answer_for_a_tensor(question):
    fused = cf.fuse(lambda x: x * question(x))
    assert fused.fusion(cf.TensorSpec((3,), "f32")).outputs[0].shape == (3,)
    with FakeTensorMode(), torch.no_grad(), pytest.raises(cf.FusionError, match="is not known"):
        fused(torch.ones(3))


@pytest.mark.parametrize("is_compiled", [True, False], ids=["compile", "mode"])
def test_a_graph_knows_one_tensor_under_two_names(is_compiled):
    fused = cf.fuse(lambda x, y: x * (2 if x is y else 3))
    torch.compiler.reset()
    call = torch.compile(lambda *xs: fused(*xs), backend="aot_eager") if is_compiled else fused
    x, y = torch.ones(1), torch.ones(1)
    with contextlib.nullcontext() if is_compiled else FlopCounterMode(display=False):
        assert [call(x, y), call(x, x), call(x, y)] == [3, 2, 3]


def test_einops():
    def heads(x, w):
        y = einops.einsum(x, w, "b k, n k -> b n")
        return einops.rearrange(y, "b (h d) -> h b d", h=2), einops.reduce(w, "n k -> n", "mean")

    fused, x, w = cf.fuse(heads), randn(3, 5), nn.Parameter(randn(4, 5))
    torch.compiler.reset()
    compiled = torch.compile(lambda x, w: fused(x, w), backend="aot_eager", fullgraph=True)
    assert_same([*fused(x, w), *compiled(x, w)], [*heads(x, w)] * 2)


def test_a_property_under_no_grad_gives_no_gradient():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3).double())

    def function(x):
        with torch.no_grad():
            teacher = layer.weight
        return (x @ layer.weight.T + 10 * x @ teacher.T).square().sum()

    fused, x = cf.fuse(function), randn(2, 3)
    weights = [*layer.parametrizations.parameters()]
    expected = torch.autograd.grad(function(x), weights)
    for _ in range(2):
        assert_same(torch.autograd.grad(fused(x), weights), expected)


def test_a_trace_from_inference_mode_trains():
    fused, x = cf.fuse(lambda x: x * torch.tensor([1.0, 2.0])), torch.ones(2, requires_grad=True)
    with torch.inference_mode():
        fused(x)
    assert torch.autograd.grad(fused(x).sum(), x)[0].tolist() == [1, 2]


@pytest.mark.parametrize("method", ["__torch_function__", "float", "__mul__", "describe"])
def test_a_subclass_that_overrides_ops_is_refused(method):
    member = inspect.getattr_static(torch.Tensor, method, "it changes no op")
    w, fused = torch.ones(2), cf.fuse(lambda x: x * w)
    assert fused(w).sum() == 2
    w = w.as_subclass(type("Quantized", (torch.Tensor,), {method: member}))
    if method == "describe":
        assert fused(torch.ones(2)).sum() == 2
        return
    with pytest.raises(cf.FusionError, match=f"Quantized, whose own `{method}`"):
        fused(torch.ones(2))


def test_a_variable_is_assigned_once_a_call_under_autocast():
    count, holder = 0, types.SimpleNamespace(w=torch.ones(1))

    @cf.fuse
    def step(holder):
        nonlocal count
        count += 1
        return holder.w * count

    with torch.autocast("cpu"):
        assert [step(holder) for _ in range(3)] == [1, 2, 3]


def test_each_tensor_is_of_its_own_library_in_any_order():
    def f(a, t):
        assert isinstance(a * 2, np.ndarray) and isinstance(t + a, torch.Tensor)
        assert (a.dtype, t.dtype) == (np.float64, torch.float64)
        return t.var(-1) + a.var(axis=-1)

    a, t = randn(2, 3).numpy(), randn(2, 3, seed=1)
    expected = t.var(-1) + torch.from_numpy(a.var(axis=-1))
    assert_same([cf.fuse(f)(a=a, t=t), cf.fuse(f)(t=t, a=a)], [expected, expected])


SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("family", "name", "config"),
    [
        ("llama", "LlamaMLP", lambda: transformers.LlamaConfig(**SIZES)),
        ("qwen3", "Qwen3MLP", lambda: transformers.Qwen3Config(**SIZES)),
        ("gemma", "GemmaMLP", lambda: transformers.GemmaConfig(**SIZES)),
        ("bert", "BertPredictionHeadTransform", lambda: transformers.BertConfig(**SIZES)),
        ("t5", "T5LayerFF", lambda: transformers.T5Config(d_model=8, d_ff=16)),
        ("llama", "LlamaRMSNorm", lambda: 8),
        ("gemma", "GemmaRMSNorm", lambda: 8),
    ],
)
@torch.no_grad()
def test_stock_layers_of_one_class_share_a_trace(family, name, config):
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    first, second = (getattr(module, name)(config()).eval() for _ in range(2))
    fused, x = cf.fuse(lambda layer, x: layer(x)), randn(3, 8, dtype=torch.float32)
    assert_same([fused(first, x), fused(second, x)], [first(x), second(x)])
    assert fused.fusion(first, x) is fused.fusion(second, x)
