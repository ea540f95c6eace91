"""Every op of the language against eager torch, on the samples of torch's OpInfo database."""

import contextlib
import itertools
import re

import pytest
import torch

import cutlass_fuse as cf
from cutlass_fuse.frontend.registry import FUNCTIONS, METHODS
from cutlass_fuse.frontend.trees import leaves
from support.gradients import one_config
from support.opinfo import (
    DTYPES,
    FLOATS,
    INFOS,
    REFUSALS,
    arguments_of,
    each_op,
    map_tensors,
    names_of,
    refusal_kind,
    samples_of,
    skip_mixed_addmv,
    some,
    spellings_of,
    tensors_in,
)
from support.oracle import agree, fused, results_and_gradients

pytestmark = pytest.mark.filterwarnings("ignore")  # torch warns of many of its own samples.

WITHOUT_SAMPLES = {
    "the tracer's own": ["__select__", "__truth__", "__update__"],
    "NumPy's names, which test_library.py calls": [
        "astype", "fabs", "invert", "left_shift", "mod", "power", "right_shift", "rint",
    ],
    "forms in place of sampled ops": ["addbmm_", "addmm_", "addmv_", "baddbmm_"],
    "not in OpInfo, and in test_beyond_opinfo.py": [
        "__setitem__", "_grouped_mm", "_int_mm", "copy_", "detach", "dim", "element_size", "fill_",
        "grouped_mm", "is_floating_point", "ndimension", "nelement", "numel", "size", "type",
        "type_as",
    ],
}  # fmt: skip

PRODUCTS = {
    "__rmatmul__", "addbmm", "addmm", "addmv", "baddbmm", "bmm", "dot", "einsum", "inner", "linear",
    "matmul", "mm", "mv", "tensordot",
}  # fmt: skip
SUMS = {*PRODUCTS, "binary_cross_entropy_with_logits", "cdist"}


def test_every_name_has_samples_or_a_reason():
    sampled = {name for info in INFOS for name in names_of(info)}
    listed = itertools.chain(*WITHOUT_SAMPLES.values())
    assert sorted({*FUNCTIONS, *METHODS} - sampled) == sorted(listed)


def has_no_one_answer(info, kwargs):
    is_dropout = info.name.endswith("dropout") and kwargs.get("training", True)
    return "empty" in info.name or (is_dropout and 0 < kwargs.get("p", 0.5) < 1)


@contextlib.contextmanager
def describing(args, kwargs):
    try:
        yield
    except Exception as error:
        sketch = map_tensors(lambda x: f"{x.dtype}{list(x.shape)}", (args, kwargs))
        error.add_note(f"sample: {sketch}")
        raise


def verdict(info, spelling, args, kwargs, as_constants=False, place=lambda x: x):
    """Gives "right", a kind of refusal, or how torch rejects the sample. A wrong result raises."""
    function = fused(spelling, as_constants)
    with describing(args, kwargs):
        try:
            expected = results_and_gradients(spelling, args, kwargs)
        except (RuntimeError, TypeError, ValueError) as error:
            return rejection(error, function, args, kwargs)
        try:
            found = results_and_gradients(function, *map_tensors(place, (args, kwargs)))
        except cf.FusionError as error:
            return refusal_kind(error)
        if has_no_one_answer(info, kwargs):
            found, expected = (([torch.zeros_like(x[0][0])], []) for x in (found, expected))
        elif names_of(info) & PRODUCTS and (found[0][0].itemsize, expected[0][0].itemsize) == (
            4,
            1,
        ):
            # Products of bytes are exact in i32, where torch's wrap.
            wide = map_tensors(torch.Tensor.int, (args, kwargs))
            expected = results_and_gradients(spelling, *wide)
        elif info.name == "torch._scaled_mm":  # fp8 saturates, where torch's may overflow.
            dtype = expected[0][0].dtype
            wide = torch._scaled_mm(*args, **kwargs | {"out_dtype": torch.float32})
            expected = [wide.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)], []
        agree(found, expected, spelling, args, kwargs, is_sum=bool(names_of(info) & SUMS))
    return "right"


def rejection(error, function, args, kwargs):
    """Most are of a result that does not fit its tensor in place."""
    if re.search("not implemented|modified by an inplace", str(error)):
        return "beyond torch"  # It lacks the kernel or the derivative.
    with pytest.raises(cf.FusionError):
        function(*args, **kwargs)
    return "rejected"


def verdicts(info, dtypes, every_spelling=True, **options):
    found = []
    for number, dtype in enumerate(dtypes):
        for turn, (args, kwargs) in enumerate(samples_of(info, dtype, **options), number):
            spellings = spellings_of(info, with_operators=not kwargs)
            chosen = spellings if every_spelling else [spellings[turn % len(spellings)]]
            if isinstance(args[0], int | float | complex):  # A number has no methods.
                chosen = [] if info.name.startswith("__") else spellings[:1]
            for place, spelling in enumerate(chosen, turn // len(spellings)):
                found.append(verdict(info, spelling, args, kwargs, as_constants=place % 2 == 1))
    return found


def dtypes_of(info):
    return [torch.float8_e4m3fn] if info.name == "torch._scaled_mm" else DTYPES


@each_op()
def test_forward(info):
    assert "right" in verdicts(info, dtypes_of(info)) or info.full_name == "norm.nuc"


def has_gradients(info):
    makes_a_tensor = info.name.endswith(("_like", "eye", "one_hot")) or info.name.startswith("new_")
    return info.supports_autograd and info.full_name != "norm.nuc" and not makes_a_tensor


@each_op(has_gradients)
def test_backward(info):
    assert "right" in verdicts(info, FLOATS, every_spelling=False, requires_grad=True)


@pytest.mark.exhaustive
@each_op()
def test_reference_inputs(info):
    found = verdicts(info, [*dtypes_of(info), torch.int16], every_spelling=False, reference=True)
    if has_gradients(info):
        found += verdicts(info, FLOATS, requires_grad=True)
        found += verdicts(info, FLOATS, every_spelling=False, requires_grad=True, reference=True)
    assert "right" in found or info.full_name == "norm.nuc"


def is_documented_to_work(info, error):
    """Pointwise ops take a number for any operand, and a kernel cannot raise for an index."""
    operands = (error.sample_input.input, *error.sample_input.args)
    is_pointwise = isinstance(info, torch.testing._internal.opinfo.core.BinaryUfuncInfo)
    has_number = any(type(operand) is int for operand in operands)
    return (is_pointwise and has_number) or "is out of bounds for dimension" in error.error_regex


@each_op(lambda info: info.error_inputs_func)
def test_what_torch_rejects_is_refused(info):
    function = fused(spellings_of(info)[0])
    for error in info.error_inputs("cpu"):
        args, kwargs = arguments_of(error.sample_input)
        if is_documented_to_work(info, error):
            continue
        if any(x.ndim > 64 for x in tensors_in(args)):  # NumPy rejects these too.
            with pytest.raises((RuntimeError, BufferError)):
                function(*args, **kwargs)
            continue
        with describing(args, kwargs), pytest.raises(cf.FusionError) as caught:
            function(*args, **kwargs)
        assert not re.match(r"\w+Error", caught.value.message), "an accident, not a check"


@pytest.mark.parametrize("count", [4, pytest.param(60, marks=pytest.mark.exhaustive)])
@each_op()
def test_tensors_of_different_dtypes(info, count):
    """OpInfo gives all tensors of a sample one dtype. Here one of them has another."""
    skip_mixed_addmv(info)
    spelling = spellings_of(info)[0]
    for dtype, other in [(torch.float32, torch.uint8), (torch.bfloat16, torch.float32)]:
        for args, kwargs in some(samples_of(info, dtype), count, info.name):
            tensors = [x for x in tensors_in((args, kwargs)) if x.dtype is dtype and x.numel()]
            for chosen in tensors if len(tensors) > 1 else ():
                odd = (chosen.abs() * 20).to(other)
                mixed = map_tensors(lambda x, a=chosen, b=odd: b if x is a else x, (args, kwargs))
                try:
                    spelling(*mixed[0], **mixed[1])
                except RuntimeError:
                    continue  # Where torch wants one dtype, a fused function may promote.
                assert verdict(info, spelling, *mixed) in ("right", *REFUSALS)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@each_op()
def test_the_default_dtype(info):
    spelling = spellings_of(info)[0]
    for dtype, default in [
        (torch.int32, torch.bfloat16),
        (torch.uint8, torch.float64),
        (torch.float32, torch.float16),
    ]:
        for args, kwargs in some(samples_of(info, dtype), 4, info.name):
            if not tensors_in(args):  # Let it choose the dtype of the tensor that it makes.
                kwargs = {key: value for key, value in kwargs.items() if key != "dtype"}
            with default_dtype(default):
                assert verdict(info, spelling, args, kwargs) in ("right", "beyond torch", *REFUSALS)


def kernel_samples(info, count):
    """Kernels take no f64, and have one compiled product for tests to share, which is of bf16."""
    has_product = names_of(info) & {*PRODUCTS, "cdist"}
    dtypes = [torch.bfloat16] if has_product else DTYPES[:-1]
    samples = [
        (args, kwargs)
        for dtype in dtypes
        for args, kwargs in samples_of(info, dtype, has_gradients(info) and dtype in FLOATS)
        if not any(getattr(x, "dtype", x) is torch.float64 for x in leaves((args, kwargs)))
    ]
    return some(samples, count, info.full_name)


KERNEL_OPS = [info for info in INFOS if info.name != "double"]
IN_CI = some(KERNEL_OPS, 60, seed=0)


@pytest.mark.parametrize(
    ("info", "count"),
    [
        *((info, 1) for info in IN_CI),
        *(pytest.param(info, 4, marks=pytest.mark.exhaustive) for info in KERNEL_OPS),
    ],
    ids=lambda value: getattr(value, "full_name", None),
)
def test_compiled(device, info, count):
    with one_config():
        for args, kwargs in kernel_samples(info, count):
            found = verdict(info, spellings_of(info)[0], args, kwargs, place=device.tensor)
            assert found in ("right", *REFUSALS)
