"""torch.compile, and the operators that fused functions become in its graphs."""

import copy
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import cutlass_fuse as cf
from cutlass_fuse.nn import library
from support.gradients import BF16_SLACK, one_config, randn, results_and_gradients, same_gradients
from support.reference import matches


@pytest.fixture
def backend():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def swiglu(x, w, r, scale=0.5):
    gate, up = F.linear(x, w).chunk(2, -1)
    y = F.silu(gate) * up * scale + r
    return y, y.square().sum(-1), y.argmax(-1)


def arguments(batch, length, dtype=torch.float64):
    shapes = (batch, length, 16), (48, 16), (batch, length, 24)
    return [randn(*shape, dtype=dtype, scale=0.5) for shape in shapes]


@pytest.mark.parametrize("function", [swiglu, lambda x, w, r: F.dropout(x @ w.T, 0.5)])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_opcheck(function, requires_grad):
    fused = cf.fuse(function)
    args = [x.requires_grad_(requires_grad) for x in arguments(3, 5, torch.float32)]
    with mock.patch.object(library, "forward", wraps=library.forward) as forward:
        results = library.call_in_graph(fused.handle, tuple(args), {})
    torch.library.opcheck(library.forward, forward.call_args.args)
    if requires_grad:
        with mock.patch.object(library, "backward", wraps=library.backward) as backward:
            results[0].sum().backward()
        key, saved, *rest = backward.call_args.args
        torch.library.opcheck(library.backward, (key, [x.detach() for x in saved], *rest))


def test_dynamic_shapes_compile_once(backend):
    fused = cf.fuse(swiglu)
    compiled = torch.compile(lambda *a: fused(*a), backend=backend, fullgraph=True, dynamic=True)
    for batch, length in [(3, 5), (2, 9), (7, 7)]:
        assert same_gradients(compiled, swiglu, *arguments(batch, length))
    assert backend.frame_count == 1


def test_a_fused_function_can_be_compiled_itself(backend):
    compiled = torch.compile(cf.fuse(swiglu), backend=backend, fullgraph=True)
    for scale in (0.5, 2.0, 3.0):
        assert same_gradients(compiled, swiglu, *arguments(3, 5), scale)


@pytest.mark.parametrize(
    ("function", "graphs"),
    [
        (lambda x: x[:, 1:].flatten(0, 1).sin(), 1),
        (lambda x: torch.cat([x.flatten(), x[0, :, 0]]).sin(), 3),
        (lambda x: torch.cat([x[:, 0, 0], x[0, :, 0]]).sin(), 1),
        (lambda x: x[:, :8].sin(), 3),
        (lambda x: x[:, ::2].sin(), 3),
    ],
)
def test_shapes_are_symbolic_or_else_specialised(backend, function, graphs):
    fused = cf.fuse(function)
    compiled = torch.compile(lambda x: fused(x) * 2, backend=backend, fullgraph=True, dynamic=True)
    for shape in [(3, 6, 4), (5, 11, 4), (2, 7, 4)]:
        assert same_gradients(compiled, lambda x: function(x) * 2, randn(*shape))
    assert backend.frame_count == graphs


def test_an_integer_is_specialised_only_if_tracing_needs_it(backend):
    fused = cf.fuse(lambda x, width, offset: x[:, :width] + offset)
    compiled = torch.compile(lambda *a: fused(*a), backend=backend, fullgraph=True, dynamic=True)
    x = randn(5, 9)
    for width, offset in [(3, 10), (3, 11), (3, 12), (4, 12)]:
        assert matches(compiled(x, width, offset), x[:, :width] + offset)
    assert backend.frame_count == 2


def test_results_keep_their_nesting(backend):
    def named(x):
        return {"best": x.max(0), "parts": [x.sin(), None], "rank": x.ndim}

    sine, fused = cf.fuse(torch.sin), cf.fuse(named)

    def both(sine, named, x):
        found = named(x)
        assert found["rank"] == 2 and found["parts"][1] is None
        return found["best"].values, found["parts"][0], *sine([x, x[1:]])

    compiled = torch.compile(lambda x: both(sine, fused, x), backend=backend, fullgraph=True)
    assert same_gradients(
        compiled, lambda x: both(lambda xs: map(torch.sin, xs), named, x), randn(4, 3)
    )


def test_each_dropout_draws_a_mask_of_its_own(backend):
    drop = cf.fuse(lambda x: F.dropout(x, 0.5))
    compiled = torch.compile(lambda x: (drop(x), drop(x)), backend=backend, fullgraph=True)
    x = torch.ones(200, requires_grad=True)
    first, second = compiled(x)
    first.sum().backward()
    assert torch.equal(x.grad, first)
    assert not torch.equal(first, second) and not torch.equal(first, compiled(x)[0])


def test_autocast_and_out(backend):
    fused = cf.fuse(lambda x, w: F.relu(x @ w.T))

    @torch.compile(backend=backend, fullgraph=True)
    def step(x, w, out):
        with torch.autocast("cpu", torch.bfloat16):
            fused(x, w, out=out)

    x, w = randn(5, 16, dtype=torch.bfloat16), randn(8, 16, dtype=torch.bfloat16)
    out = torch.zeros(5, 8, dtype=torch.bfloat16)
    step(x, w.float(), out)
    assert matches(out, F.relu(x.double() @ w.double().T))


def test_captured_tensors_are_read_afresh_but_cannot_be_trained(backend):
    scale = torch.ones(4)
    fused = cf.fuse(lambda x: x * scale)
    compiled = torch.compile(lambda x: fused(x), backend=backend, fullgraph=True)
    compiled(torch.ones(4))
    scale = torch.full((4,), 3.0)
    assert compiled(torch.ones(4)).tolist() == [3] * 4
    scale.requires_grad_()
    with pytest.raises(Exception, match="pass it as an argument"):
        compiled(torch.ones(4))


def test_a_fused_method_runs_outside_the_graph(backend):
    class Scaled(torch.nn.Linear):
        @cf.fuse
        def forward(self, x):
            return F.linear(x, self.weight, self.bias).tanh()

    model = Scaled(8, 4).double()
    assert same_gradients(torch.compile(model, backend=backend), model, randn(3, 8))


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("forward", lambda self, x: (x @ self.weight.T).tanh()),
        ("forward", lambda layer, x: (x @ layer.weight.T).tanh()),
        ("project", lambda self, x: (x @ self.weight.T).tanh()),
        pytest.param(
            "project",
            lambda layer, x: (x @ layer.weight.T).tanh(),
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo needs `self`"),
        ),
    ],
)
def test_a_fused_function_that_is_given_to_a_class_later_is_a_method(backend, name, method):
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return self.project(x)

    setattr(Layer, name, cf.fuse(method))
    model, x = torch.nn.Sequential(Layer(8, 4, bias=False)).double(), randn(3, 8)
    assert matches(torch.compile(model, backend=backend)(x), method(model[0], x))


def test_a_fused_function_that_a_module_holds_stays_in_the_graph(backend):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fused = cf.fuse(swiglu)

        def forward(self, *args):
            return self.fused(*args)

    compiled = torch.compile(Block(), backend=backend, fullgraph=True)
    assert same_gradients(compiled, swiglu, *arguments(3, 5))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = cf.nn.QKVRope(32, 2)
        self.gated, self.mlp = cf.nn.GatedMLP(32, 48), cf.nn.MLP(32, 48)
        self.linear = cf.nn.Linear(32, 32, activation=torch.sin)
        stock = torch.nn.Sequential(
            torch.nn.Linear(32, 32), torch.nn.GELU(), torch.nn.LayerNorm(32)
        )
        self.swapped = cf.nn.fuse_model(stock, report=None)
        self.loss = cf.nn.LinearCrossEntropy(32, 600, bias=True)

    def forward(self, x, target):
        angles = torch.arange(x.shape[1], dtype=x.dtype)[:, None].expand(-1, 8)
        x = F.scaled_dot_product_attention(*self.qkv(x, angles.cos(), angles.sin()))
        x = x.transpose(1, 2).flatten(2)
        return self.loss(self.swapped(self.linear(self.mlp(self.gated(x)))), target)


@pytest.mark.parametrize(
    "name", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_a_model_of_every_layer_has_no_graph_break(name):
    torch.compiler.reset()
    model = Model().double()
    compiled = torch.compile(copy.deepcopy(model), backend=name, fullgraph=True, dynamic=True)
    for shape, stance in [((3, 5), "default"), ((2, 9), "fail_on_recompile")]:
        target = torch.arange(shape[0] * shape[1]).view(shape) * 31
        with torch.compiler.set_stance(stance):
            assert same_gradients(compiled, model, randn(*shape, 32), target, slack=1e-10)


def test_a_compiled_graph_runs_the_kernels(backend, device):
    def function(x, w, b):
        return F.gelu(x @ w.T + b)

    fused = cf.fuse(function)
    compiled = torch.compile(lambda *args: fused(*args), backend=backend, fullgraph=True)
    args = [
        device.tensor(randn(*s, dtype=torch.bfloat16, scale=0.3))
        for s in [(40, 64), (48, 64), (48,)]
    ]
    with one_config():
        found = results_and_gradients(compiled, args)
    assert matches(
        found, results_and_gradients(function, [x.cpu().double() for x in args]), BF16_SLACK
    )
    assert not device.raw.emulated or len(device.launches) >= 3


@pytest.mark.parametrize("budget", [0.0, 0.5])
@pytest.mark.parametrize("by_region", [False, True])
def test_a_memory_budget_cannot_draw_a_second_mask(budget, by_region):
    if by_region and not hasattr(torch.autograd.graph, "region_activation_memory_budget"):
        pytest.skip("this torch has no budgets for regions")
    drop = cf.fuse(lambda x, seed: cf.dropout(x, seed=seed))

    @torch.compile(backend="aot_eager_decomp_partition", fullgraph=True)
    def step(x, seed):
        if by_region:
            with torch.autograd.graph.region_activation_memory_budget(budget):
                return drop(x * 2, seed).sin()
        return drop(x * 2, seed).sin()

    torch.compiler.reset()
    x = torch.ones(200, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=1.0 if by_region else budget):
        with pytest.raises(Exception, match="another mask"):
            step(x, None)
        y = step(x, torch.tensor(7))
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0] == 0, y == 0) and (y == 0).any()


@pytest.mark.parametrize("name", ["aot_eager", "inductor"])
def test_backward_sees_the_outside_as_its_own_forward_did(name):
    factor, table = 2.0, torch.ones(4)
    fused = cf.fuse(lambda x: (x * factor).sin() * table)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: fused(x), backend=name, fullgraph=True)
    x = torch.zeros(4, requires_grad=True)
    first = compiled(x)
    factor, table = 3.0, torch.full((4,), 5.0)
    second, third = compiled(x), compiled(x)
    slopes = [torch.autograd.grad(y.sum(), x)[0][0] for y in (first, second)]
    assert slopes == [2, 15]
    table += 1
    with pytest.raises(cf.FusionError, match="changed in place"):
        third.sum().backward()


def test_backward_of_offloaded_tensors_refuses_a_changed_outside():
    factor = 2.0
    fused = cf.fuse(lambda x: (x * factor).sin())
    torch.compiler.reset()
    compiled = torch.compile(lambda x: fused(x), backend="aot_eager", fullgraph=True)
    x = torch.zeros(4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        first = compiled(x)
        factor = 3.0
        second = compiled(x)
    assert torch.autograd.grad(second.sum(), x)[0][0] == 3
    with pytest.raises(cf.FusionError, match="replaced or changed"):
        first.sum().backward()


EXPORTING = """
import sys, torch, cutlass_fuse as cf

fused = cf.fuse(lambda x: x * FACTOR)
class Model(torch.nn.Module):
    def forward(self, x):
        return fused(x)

path, FACTOR = sys.argv[1], float(sys.argv[2])
program = torch.export.export(Model(), (torch.ones(2),))
if FACTOR == 2:
    torch.export.save(program, path)
print(torch.export.load(path).module()(torch.ones(2)).tolist())
"""


def test_a_saved_graph_never_loads_as_another_function(tmp_path):
    def run(factor):
        command = [sys.executable, "-c", EXPORTING, tmp_path / "model.pt2", factor]
        return subprocess.run(command, capture_output=True, text=True)

    assert run("2").stdout == "[2.0, 2.0]\n"
    assert "is not in this process" in run("3").stderr


def test_a_subclass_that_passes_operators_on_runs():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    x = randn(5)
    assert matches(cf.fuse(torch.sin)(AsyncCollectiveTensor(x)), x.sin())


def test_questions_about_the_call_get_eagers_answers(backend):
    def function(x, y):
        answers = torch.is_grad_enabled(), x.requires_grad, y.requires_grad, x.device.type == "cpu"
        return (x + y) * sum(answer << bit for bit, answer in enumerate(answers))

    fused = cf.fuse(function)
    compiled = torch.compile(lambda x, y: fused(x, y), backend=backend, fullgraph=True)
    x, y = torch.ones(2, requires_grad=True), torch.ones(2)
    assert torch.equal(compiled(x, y), function(x, y))
