"""Results and gradients, against torch's autograd in float64."""

import copy
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from support.configs import PINGPONG
from support.reference import matches

# A backward pass rounds to bf16 what it saves, and each gradient that it multiplies.
BF16_SLACK = 2**-5


def randn(*shape, dtype=torch.float64, seed=0, scale=1.0):
    generator = torch.Generator().manual_seed(seed + sum(shape) * 31 + len(shape))
    return (torch.randn(shape, generator=generator, dtype=torch.float64) * scale).to(dtype)


def widened(tensor):
    return tensor.detach().cpu().double() if tensor.is_floating_point() else tensor.cpu()


def results_and_gradients(function, args, parameters=()):
    """Under seeded gradients that bf16 holds exactly, for every float argument."""
    args = tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), args
    )
    sources = [x for x in [*tree_leaves(args), *parameters] if getattr(x, "requires_grad", False)]
    results = tree_leaves(function(*args))
    ends = [y for y in results if y.requires_grad]
    seeds = [randn(*y.shape, dtype=torch.bfloat16, seed=i).to(y) for i, y in enumerate(ends)]
    return [*results, *torch.autograd.grad(ends, sources, seeds, materialize_grads=True)]


def same_gradients(fused, plain, *args, slack=0.0):
    """`plain` gets float64 arguments. If it is a module, `fused` has its parameters, in order."""
    found = results_and_gradients(fused, args, parameters_of(fused))
    if isinstance(plain, torch.nn.Module):
        plain = copy.deepcopy(plain).cpu().double()
    wide = tree_map_only(torch.Tensor, widened, args)
    return matches(found, results_and_gradients(plain, wide, parameters_of(plain)), slack)


def parameters_of(function):
    return list(function.parameters()) if isinstance(function, torch.nn.Module) else []


def one_config():
    """Makes one config the stored winner of every product, so that few GEMMs are compiled."""
    return mock.patch("cutlass_fuse.tuning.store.lookup", lambda *_: lambda *_: PINGPONG)
