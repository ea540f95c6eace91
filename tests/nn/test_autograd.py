"""What is saved, what is launched, and living with the rest of torch."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import cutlass_fuse as cf
from cutlass_fuse.ir import Derivative, MatmulOp
from cutlass_fuse.runtime import Runner
from support.configs import PINGPONG
from support.gradients import BF16_SLACK, randn, results_and_gradients, same_gradients
from support.reference import matches


def gelu_layer(x, w, b):
    return F.gelu(F.linear(x, w, b))


def arguments(dtype=torch.float64):
    values = randn(40, 64, dtype=dtype), randn(48, 64, dtype=dtype) / 8, randn(48, dtype=dtype)
    return [value.requires_grad_() for value in values]


def saved_bytes(function, args):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*args)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("frozen", [None, 0, 1])
@pytest.mark.parametrize(
    "after",
    [
        lambda y, w: y * 2,
        lambda y, w: F.relu(y),
        lambda y, w: F.leaky_relu(y),
        lambda y, w: F.relu6(y),
        lambda y, w: y.sigmoid(),
        lambda y, w: F.gelu(y) @ w,
        lambda y, w: F.relu(y) @ w,
        lambda y, w: F.silu(y[:, :24]) * y[:, 24:],
        lambda y, w: F.dropout(F.gelu(y), 0.1),
        lambda y, w: y.softmax(-1),
        lambda y, w: y.softmax(-1) @ w,
        lambda y, w: y.amax(-1),
        lambda y, w: y.max(-1).values,
        lambda y, w: F.cross_entropy(y, torch.arange(40)),
    ],
)
def test_no_more_is_saved_than_by_torch(after, frozen):
    def function(x, w, b):
        return after(F.linear(x, w, b), w)

    args = [x.requires_grad_(i != frozen) for i, x in enumerate(arguments(torch.bfloat16))]
    seed_bytes = 8
    assert saved_bytes(cf.fuse(function), args) <= saved_bytes(function, args) + seed_bytes


def backward_of(function, shapes, wanted):
    fusion = cf.fuse(function).fusion(*(cf.TensorSpec(shape, "bf16") for shape in shapes))
    derivative = Derivative(fusion, wanted)
    return derivative.forward, derivative.backward().fusion


def plan_of(fusion):
    return Runner(fusion).plan([cf.TensorSpec(x.shape, x.dtype) for x in fusion.inputs])


@pytest.mark.parametrize(("wanted", "products"), [([0, 1, 2], 2), ([0], 1), ([1], 1), ([2], 0)])
def test_only_the_products_of_wanted_gradients_run(wanted, products):
    _, backward = backward_of(gelu_layer, [(40, 64), (48, 64), (48,)], wanted)
    assert sum(isinstance(expr, MatmulOp) for expr in backward.live_exprs()) == products


def test_activation_and_bias_gradients_land_in_an_epilogue():
    def mlp(x, w1, b1, w2):
        return F.linear(gelu_layer(x, w1, b1), w2)

    shapes = [(8, 512, 768), (3072, 768), (3072,), (768, 3072)]
    forward, backward = map(plan_of, backward_of(mlp, shapes, range(4)))
    assert len(forward.kernels) == len(forward.gemms) == 2
    assert len(backward.gemms) == 4 and len(backward.kernels) == 5  # One sums the bias's partials.
    assert backward.workspace_bytes < 1.1 * 4096 * 3072 * 2


def test_the_gate_gradient_lands_in_an_epilogue():
    def gated(x, w, down):
        gate, up = F.linear(x, w).chunk(2, -1)
        return F.linear(F.silu(gate) * up, down)

    shapes = [(4096, 1024), (8192, 1024), (1024, 4096)]
    forward, backward = map(plan_of, backward_of(gated, shapes, range(3)))
    assert len(forward.kernels) == 2 and len(backward.kernels) == 4


def test_an_unused_result_costs_and_gives_nothing():
    x, w, b = arguments()
    first, _, index = cf.fuse(lambda x, w, b: (x @ w.T, b.log(), b.argmax()))(x, w, b)
    first.sum().backward()
    assert b.grad is None and not index.requires_grad
    assert matches(x.grad, w.sum(0).expand(40, 64))


@pytest.mark.parametrize("function", [gelu_layer, lambda x, w, b: (x @ w.T * b).sum(0)])
def test_an_empty_batch_gives_every_weight_a_zero_gradient(function):
    _, w, b = arguments()
    cf.fuse(function)(randn(0, 64), w, b).sum().backward()
    assert not w.grad.any() and not b.grad.any()


def test_captured_parameters_get_gradients():
    model = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.Tanh()).double()
    args, parameters = (randn(5, 64),), list(model.parameters())
    found = results_and_gradients(cf.fuse(lambda x: model(x)), args, parameters)
    assert matches(found, results_and_gradients(model, args, parameters))


def test_results_may_be_changed_in_place_but_saved_values_may_not():
    fused = cf.fuse(gelu_layer)
    assert same_gradients(lambda *a: fused(*a).mul_(2), lambda *a: gelu_layer(*a) * 2, *arguments())
    x, w, b = arguments()
    y = fused(x, w, b)
    with torch.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_without_gradients(mode):
    fused, args = cf.fuse(gelu_layer), arguments()
    with mode():
        assert not fused(*args).requires_grad
    assert same_gradients(fused, gelu_layer, *args)


def test_autocast_multiplies_in_bf16_and_keeps_f32_gradients():
    fused = cf.fuse(gelu_layer)
    args = [x.detach().float() for x in arguments(torch.bfloat16)]
    found = results_and_gradients(torch.autocast("cpu", torch.bfloat16)(fused), args)
    assert [x.dtype for x in found] == [torch.bfloat16] + [torch.float32] * 3
    assert matches(found, results_and_gradients(gelu_layer, [x.double() for x in args]), BF16_SLACK)
    assert fused(*args).dtype is torch.float32


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_mask(reentrant):
    fused = cf.fuse(lambda *args: F.dropout(gelu_layer(*args), 0.5))
    gradients = []
    for run in (fused, lambda *args: checkpoint(fused, *args, use_reentrant=reentrant)):
        torch.manual_seed(0)
        args = arguments()
        run(*args).square().sum().backward()
        gradients.append([x.grad for x in args])
    assert all(map(torch.equal, *gradients))


@pytest.mark.parametrize("place", ["meta", "fake"])
def test_tensors_without_data(place):
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode() if place == "fake" else contextlib.nullcontext():
        device = "meta" if place == "meta" else "cpu"
        args = [torch.empty(shape, device=device) for shape in [(2, 5, 64), (48, 64), (48,)]]
        args = [x.requires_grad_() for x in args]
        y = cf.fuse(gelu_layer)(*args)
        y.sum().backward()
    assert y.shape == (2, 5, 48) and type(y) is type(args[0]) and y.device == args[0].device
    assert all(x.grad.shape == x.shape for x in args)


@pytest.mark.emulated
def test_backward_on_another_thread_stays_in_the_emulator(device):
    x, w, b = arguments(torch.bfloat16)
    y = cf.fuse(gelu_layer).with_config(PINGPONG)(x, w, b)
    before = len(device.launches)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(y.backward, torch.ones_like(y)).result()
    assert len(device.launches) >= before + 2
    wide = [value.detach().double().requires_grad_() for value in (x, w, b)]
    assert matches(w.grad, torch.autograd.grad(gelu_layer(*wide).sum(), wide[1])[0], BF16_SLACK)


def test_function_transforms_are_refused():
    fused = cf.fuse(torch.sin)
    with pytest.raises(cf.FusionError, match=r"torch\.func"):
        torch.vmap(fused)(randn(3, 4))
    with (
        pytest.raises(cf.FusionError, match="forward-mode"),
        torch.autograd.forward_ad.dual_level(),
    ):
        fused(torch.autograd.forward_ad.make_dual(randn(3), randn(3)))
