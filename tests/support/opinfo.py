"""The entries of torch's OpInfo database for the ops of the language, and their samples."""

import operator
import random
import re
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cutlass_fuse.frontend import library as library
from cutlass_fuse.frontend.registry import FUNCTIONS, METHODS

# Importing it would freeze `torch.backends`' flags for every other test of the process.
with mock.patch("torch.backends.disable_global_flags"):
    from torch.testing._internal.common_methods_invocations import op_db

DTYPES = [
    torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64,
    torch.float16, torch.bfloat16, torch.float32, torch.float64,
]  # fmt: skip
FLOATS = DTYPES[-4:]

# What torch takes and a fused function refuses: docs/language.md lists each.
REFUSALS = {
    "a shape that depends on data": (
        r"depends? on the data|`(narrow|repeat_interleave|tensor_split)` expected an int.* a tensor"
    ),
    "a change of shape in place": r"cannot be (taken in place|stored in place in \()",
    "a change of an argument": r"cannot update `running_mean`|does not support `max_norm`",
    "singular values": r"matrix norm of order (-?2|nuc)|`p='nuc'`",
    "complex numbers": r"complex",
    "a batch norm without channels": r"each channel of \(0,\)",
}

_REFLECTED = ("add", "and", "div", "matmul", "mod", "mul", "or", "pow", "sub", "xor")
_SPECIAL = {"T", "mT", *(f"__r{name}__" for name in _REFLECTED)}


def names_of(info):
    return {each.name.rpartition(".")[2] for each in (info, *info.aliases)}


INFOS = [
    info
    for info in op_db
    if names_of(info) & {*FUNCTIONS, *METHODS, *_SPECIAL}
    and not info.name.startswith(("masked.", "sparse."))  # Other ops of the same names.
    and info.variant_test_name not in ("complex", "triton_optimized", "without_cudnn")
]


def each_op(condition=lambda info: True):
    chosen = [info for info in INFOS if condition(info)]
    return pytest.mark.parametrize("info", chosen, ids=lambda info: info.full_name)


def spellings_of(info, with_operators=False):
    """The ways to call an op, each as a function of its arguments. The first is the usual one."""
    if info.name == "__getitem__":
        return [operator.getitem]
    if info.name.startswith("__r"):
        function = getattr(operator, info.name.replace("__r", "__").replace("div", "truediv"))
        return [lambda x, other: function(other, x)]
    if info.name == "zero_":
        return [_on_a_copy(_method("zero_"))]
    found = [_UNWRAPPED.get(info.name, info.op)]
    for each in (info, *info.aliases):
        name = each.name.rpartition(".")[2]
        if each is not info and name in FUNCTIONS:
            found.append(each.op)
        if name in METHODS and each.method_variant:
            found.append(_method(name))
        if name in METHODS and each.inplace_variant:
            is_method = hasattr(torch.Tensor, name + "_")
            found.append(_on_a_copy(_method(name + "_") if is_method else each.inplace_variant))
    if with_operators and info.operator_variant:
        found.append(info.operator_variant)
    if with_operators and info.inplace_operator_variant:
        found.append(_on_a_copy(info.inplace_operator_variant))
    return found


def _scaled_mm(a, b, scale_a, scale_b):
    """Also in float64, which settles the sums that torch's own f32 arithmetic gets wrong."""
    if a.dtype is torch.float64:
        return a @ b * scale_a * scale_b
    return torch._scaled_mm(a, b, scale_a, scale_b)


# In place of OpInfo's own wrappers, which tracing cannot see into.
_UNWRAPPED = {
    "torch._scaled_mm": _scaled_mm,
    "where": lambda x, mask, other: torch.where(mask, x, other),
    "nn.functional.dropout": torch.nn.functional.dropout,
    "nn.functional.embedding": lambda weight, index, **kwargs: torch.nn.functional.embedding(
        index, weight, **kwargs
    ),
}


def _method(name):
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)


def _on_a_copy(change):
    def changed(x, *args, **kwargs):
        copy = x.clone()
        change(copy, *args, **kwargs)
        return copy

    return changed


def arguments_of(sample):
    return (sample.input, *sample.args), sample.kwargs


def samples_of(info, dtype, requires_grad=False, reference=False):
    """The (args, kwargs) of each sample. There are none for a dtype that torch does not take."""
    supported = info.supported_backward_dtypes if requires_grad else info.supported_dtypes
    if dtype not in supported("cpu") or (requires_grad and not info.supports_autograd):
        return []
    torch.manual_seed(0)
    random.seed(0)
    # Asked for gradients, these generators fail.
    reference &= not (requires_grad and info.name in ("addcmul", "clamp", "where"))
    make = info.reference_inputs if reference else info.sample_inputs
    samples = [arguments_of(x) for x in make("cpu", dtype, requires_grad, set_seed=False)]
    # Some are views that were taken under `no_grad`, by which autograd cannot differentiate.
    return map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad), samples)


def some(samples, count, seed):
    return random.Random(seed).sample(samples, min(count, len(samples)))


def refusal_kind(error):
    kinds = [kind for kind, pattern in REFUSALS.items() if re.search(pattern, error.message)]
    if not kinds:
        raise error
    return kinds[0]


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def map_tensors(function, tree):
    return tree_map_only(torch.Tensor, function, tree)


def skip_mixed_addmv(info):
    if info.name == "addmv" and torch.__version__ < "2.13":
        pytest.skip("this torch gives the vector's dtype for mixed ones, which later ones refuse")
