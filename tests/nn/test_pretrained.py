"""Real checkpoints, from the Hugging Face hub, before and after `fuse_model`."""

import copy
from functools import cache

import pytest
import torch
import torch.nn.functional as F
import transformers

import cutlass_fuse as cf
from support.gradients import one_config, widened
from support.reference import matches
from support.training import errors

pytestmark = pytest.mark.downloads

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCKS = {GPT2: "transformer.h.5", BERT: "encoder.layer.5", LLAMA: "model.layers.5"}
TEXT = "The quickest way to multiply two large matrices on a modern computer is to"


@cache
def pretrained(name):
    kind = transformers.AutoModel if name == BERT else transformers.AutoModelForCausalLM
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    return kind.from_pretrained(name, dtype=torch.float32).eval(), tokens


def fused(model):
    """A fused twin, which shares the model's parameters."""
    shared = {id(parameter): parameter for parameter in model.parameters()}
    return cf.nn.fuse_model(copy.deepcopy(model, shared), report=None)


@pytest.mark.parametrize("name", BLOCKS)
@torch.no_grad()
def test_outputs_are_the_originals(name):
    model, tokens = pretrained(name)
    twin = fused(model)
    assert (
        sum(m._get_name().startswith("Fused") for m in twin.modules())
        == model.config.num_hidden_layers
    )
    assert matches(twin(**tokens)[0], model(**tokens)[0])


def test_gpt2_writes_the_same_text():
    model, tokens = pretrained(GPT2)
    texts = [
        m.generate(**tokens, max_new_tokens=16, do_sample=False) for m in (model, fused(model))
    ]
    assert torch.equal(*texts)


@pytest.mark.parametrize("name", BLOCKS)
@torch.no_grad()
def test_a_real_block_through_compiled_kernels(device, name):
    model, tokens = pretrained(name)
    block = model.get_submodule(BLOCKS[name])
    entry = block.intermediate if name == BERT else block.mlp
    inputs = []
    with entry.register_forward_pre_hook(lambda module, args: inputs.append(args[0])):
        model(**tokens)

    def feed_forward(block, x):
        return block.feed_forward_chunk(x) if name == BERT else block.mlp(x)

    x = device.tensor(inputs[0].bfloat16())
    narrow = copy.deepcopy(block).bfloat16()
    expected = feed_forward(copy.deepcopy(narrow).double(), widened(x))
    with one_config():
        result = feed_forward(fused(narrow).to(x.device), x)
    assert matches(result, expected, slack=2**-6)
    assert not device.raw.emulated or len(device.launches) == 2


def test_fine_tuning_tracks_the_unfused_loss():
    model, tokens = pretrained(GPT2)
    curves = []
    for prepare in (lambda m: m, fused):
        trained = prepare(copy.deepcopy(model)).train().requires_grad_(False)
        parameters = list(trained.transformer.h[-3:].requires_grad_().parameters())
        optimizer = torch.optim.SGD(parameters, 2e-2)
        torch.manual_seed(0)
        curves.append([])
        for _ in range(6):
            loss = trained(**tokens, labels=tokens.input_ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curves[-1].append(loss.item())
    assert curves[1] == pytest.approx(curves[0], rel=1e-3)
    assert curves[1][-1] < 0.9 * curves[1][0]


@cache
@torch.no_grad()
def own_text(name, length=64):
    """The last hidden states on text that the model wrote, its head, and the tokens that follow."""
    model, prompt = pretrained(name)
    settings = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False}
    text = model.generate(**prompt, **settings)
    hidden = model.base_model(text).last_hidden_state[0, -length - 1 : -1]
    return hidden, model.get_output_embeddings().weight.detach(), text[0, -length:]


LOSSES = {
    "autocast": lambda h, w, t: F.cross_entropy(h @ w.T / 0.7, t),
    "widened": lambda h, w, t: F.cross_entropy((h @ w.T).to(torch.float32) / 0.7, t),
    "narrow": lambda h, w, t: F.cross_entropy(h @ w.T / 0.7, t),
}


@pytest.mark.parametrize("classes", [1024, pytest.param(None, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("form", LOSSES)
@pytest.mark.parametrize("name", [GPT2, LLAMA])
def test_a_loss_with_a_temperature_on_the_models_own_text(device, name, form, classes):
    """A smaller vocabulary keeps the tokens that are likeliest anywhere in the text."""
    hidden, head, tokens = own_text(name)
    if classes:
        likelihood = (hidden @ head.T).log_softmax(-1).amax(0).index_fill(0, tokens, 1)
        kept = likelihood.topk(classes).indices.sort().values
        head, tokens = head[kept], torch.searchsorted(kept, tokens)
    dtype = torch.float32 if form == "autocast" else torch.bfloat16
    args = [*map(device.tensor, (hidden.to(dtype), head.to(dtype), tokens))]
    plain = LOSSES[form]
    with one_config():
        found = errors(cf.fuse(plain), plain, args, form == "autocast", LOSSES["narrow"])
    print(f"errors of the gradients, fused and eager: {found}")
    assert all(ours <= eager for ours, eager in found), found
    assert not device.raw.emulated or sum(hasattr(k, "config") for k in device.launches) == 3
