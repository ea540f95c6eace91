"""`fuse_model` on Sequentials and on small models of each known family."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import cutlass_fuse as cf
from cutlass_fuse.nn import known
from support.gradients import randn, same_gradients
from support.reference import matches


def fused_copy(model):
    lines = []
    return cf.nn.fuse_model(copy.deepcopy(model), report=lines.append), "\n".join(lines)


def fused_nodes(result):
    """How many fused functions `result` went through."""
    seen, pending = set(), [result.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return sum(node.name() == "FusedBackward" for node in seen)


def sequential():
    first = [nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 16), nn.ReLU(True), nn.Linear(16, 8, False)]
    inner = nn.Sequential(nn.Linear(8, 8), nn.SiLU())
    last = [nn.LayerNorm(8), inner, nn.Linear(8, 8), nn.LeakyReLU(0.3), nn.Linear(8, 4), nn.Tanh()]
    return nn.Sequential(*first, *last).double()


def test_sequential():
    plain = sequential()
    model, report = fused_copy(plain)
    assert same_gradients(model, plain, randn(3, 5, 8))
    assert fused_nodes(model(randn(5, 8))) == 3
    assert matches(model[1:4](randn(5, 16)), plain[1:4](randn(5, 16)))
    assert "fused 1 x Sequential at the model" in report and "FusedSequential" in repr(model)


def test_the_model_its_parameters_and_its_keys_stay(capsys):
    model = sequential()
    before = dict(model.named_parameters())
    assert cf.nn.fuse_model(model) is model and "fused 1 x" in capsys.readouterr().out
    assert list(model.state_dict()) == list(before)
    assert all(parameter is before[name] for name, parameter in model.named_parameters())
    assert "nothing to fuse" in fused_copy(model)[1]


@pytest.mark.parametrize("name", known._ACTIVATIONS)
def test_each_known_activation(name):
    module, _, kind = name.rpartition(".")
    activation = getattr(__import__(module, fromlist=[kind]), kind)()
    plain = nn.Sequential(nn.Linear(8, 8), activation).double()
    model, _ = fused_copy(plain)
    assert fused_nodes(model(randn(5, 8))) == 1
    assert same_gradients(model, plain, randn(5, 8) * 5, slack=1e-12)


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


CHANGES = {
    "hook": lambda m: m[0].register_forward_hook(lambda module, inputs, output: output * 2),
    "pre_hook": lambda m: m[1].register_forward_pre_hook(lambda module, inputs: inputs[0] + 1),
    "subclass": lambda m: setattr(m[0], "__class__", Doubled),
    "parametrized": lambda m: nn.utils.parametrizations.weight_norm(m[0]),
    "patched": lambda m: setattr(m[1], "forward", torch.sin),
    "setting": lambda m: setattr(m[1], "negative_slope", 0.5),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_what_is_not_stock_runs_as_it_is(change, when):
    plain = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU()).double()
    model = fused_copy(plain)[0]
    CHANGES[change](plain)
    model = fused_copy(plain)[0] if when == "before" else (CHANGES[change](model), model)[1]
    assert fused_nodes(model(randn(5, 8))) == 0
    assert same_gradients(model, plain, randn(5, 8))


SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
FAMILIES = {
    "GPT2MLP": lambda: transformers.GPT2Model(transformers.GPT2Config(**SIZES)),
    "BertLayer": lambda: transformers.BertModel(
        transformers.BertConfig(**SIZES, intermediate_size=48)
    ),
    "LlamaMLP": lambda: transformers.LlamaModel(
        transformers.LlamaConfig(**SIZES, intermediate_size=48)
    ),
}
TOKENS = torch.arange(14).view(2, 7)


class Hidden(nn.Module):
    """Gives a model's last hidden state, under the same dropout masks each time."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        torch.manual_seed(0)
        return self.model(tokens).last_hidden_state


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family, training):
    plain = Hidden(FAMILIES[family]().double().train(training))
    model, report = fused_copy(plain)
    assert f"fused 2 x {family}" in report and list(model.state_dict()) == list(plain.state_dict())
    model = pickle.loads(pickle.dumps(model))
    assert fused_nodes(model(TOKENS)) == 2
    for each in (model, plain):
        (each(TOKENS) * randn(2, 7, 32)).sum().backward()
    torch.testing.assert_close(model(TOKENS), plain(TOKENS))
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hooked_block_is_left_and_reported(family):
    plain = Hidden(FAMILIES[family]().double().eval())
    late, _ = fused_copy(plain)
    for each in (plain, late):
        for name, module in each.named_modules():
            if name.endswith(("0.mlp.c_fc", "0.intermediate.dense", "0.mlp.up_proj")):
                module.register_forward_hook(lambda module, inputs, output: output * 50)
    early, report = fused_copy(plain)
    assert f"left 1 x {family}" in report and f"fused 1 x {family}" in report
    for model in (early, late):
        torch.testing.assert_close(model(TOKENS), plain(TOKENS))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_compiles_whole(family):
    torch.compiler.reset()
    plain = FAMILIES[family]().eval()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(fused_copy(plain)[0], backend=backend, fullgraph=True)
    torch.testing.assert_close(compiled(TOKENS)[0], plain(TOKENS)[0])
    assert graphs[0].code.count("call_in_graph(") == 2
