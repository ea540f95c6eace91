"""Each op takes torch's parameters. An argument is honoured or refused by name."""

import dis
import inspect
import itertools
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cutlass_fuse as cf
from cutlass_fuse.frontend.parameters import Operand
from cutlass_fuse.frontend.registry import FUNCTIONS, METHODS
from cutlass_fuse.frontend.torch_calls import torch_replacement, torch_spellings
from cutlass_fuse.frontend.trees import leaves
from support.opinfo import each_op, samples_of, some, spellings_of
from support.oracle import fused
from support.tracing import randn

Parameter = inspect.Parameter

# Forms in which an argument has another place than in the op's first form. The op tells them apart
# by the argument's type, and OpInfo has samples of each.
OTHER_FORMS = {
    "arange", "dropout", "einsum", "max.other", "min.other", "std", "std_mean", "var", "var_mean",
    "repeat_interleave.Tensor", "to.device", "to.dtype", "to.other", "to.dtype_layout",
    "view.dtype", "tensor_split.indices", "tensor_split.sections",
    "tensor_split.tensor_indices_or_sections",
}  # fmt: skip
# Refused unless they ask for nothing. Where an op lacks one, no later place is taken.
IDLE = {"out": None, "layout": torch.strided} | dict.fromkeys(
    ("implicit", "pin_memory", "requires_grad", "sparse_grad"), False
)
# These cannot change a value: a fused function has one device, and chooses its own layouts.
WITHOUT_EFFECT = {"cudnn_enable", "device", "memory_format", "non_blocking"}
# These matter only beside an argument that is refused.
WITHOUT_EFFECT |= {"momentum", "norm_type"}


def from_schema(schema):
    def parameter(argument):
        default = argument.default_value if argument.has_default_value() else Parameter.empty
        # Only a schema takes `alpha` by position, and not torch's Python function.
        by_name = argument.kwarg_only or (argument.name, schema.overload_name) == (
            "alpha",
            "Scalar",
        )
        kind = Parameter.KEYWORD_ONLY if by_name else Parameter.POSITIONAL_OR_KEYWORD
        return Parameter(argument.name, kind, default=default)

    return [parameter(argument) for argument in schema.arguments]


def forms_of(function):
    """The name and the parameters of each form of a function or method of torch."""
    name = function.__name__
    if inspect.isfunction(function):
        yield name, list(inspect.signature(function).parameters.values())
        return
    for schema in getattr(getattr(torch.ops.aten, name, None), "_schemas", {}).values():
        label = f"{name}.{schema.overload_name}".strip(".")
        is_torchscripts = not torch._C._dispatch_has_kernel(f"aten::{label}")
        # Older versions of torch have named tensors.
        has_names = any(each.name in ("names", "out_dim") for each in schema.arguments)
        has_out = any(each.is_out for each in schema.arguments)
        if not (is_torchscripts or has_names or has_out):
            yield label, from_schema(schema)


def forms():
    spellings = [spelling for name in FUNCTIONS for spelling in torch_spellings(name)]
    for spelling in dict.fromkeys([*spellings, torch.linalg.norm]):
        for label, parameters in forms_of(spelling):
            yield label, parameters, torch_replacement(spelling)
    for name, method in METHODS.items():
        if hasattr(torch.Tensor, name) and not name.startswith("__"):
            for label, parameters in forms_of(getattr(torch.Tensor, name)):
                # A method's tensor comes first, wherever the schema has it.
                yield label, sorted(parameters, key=lambda p: p.name != "self"), method


OPS = list(dict.fromkeys([*FUNCTIONS.values(), *METHODS.values()]))
FORMS = [pytest.param(*form[1:], id=form[0]) for form in forms() if form[0] not in OTHER_FORMS]


def test_the_other_forms_exist():
    assert {label for label, *_ in forms()} >= OTHER_FORMS


@pytest.mark.parametrize(("theirs", "op"), FORMS)
def test_order_names_and_defaults(theirs, op):
    if [p.name for p in theirs] == ["condition"]:
        with pytest.raises(cf.FusionError, match="missing a required argument"):
            cf.fuse(op)(randn(3) > 0)  # Its result's shape would depend on the data.
        return
    ours = inspect.signature(op).parameters
    places = [p for p in ours.values() if p.kind <= Parameter.VAR_POSITIONAL]
    for place, parameter in enumerate(theirs):
        name = "input" if parameter.name == "self" else parameter.name
        if name in IDLE and name not in ours:
            assert len(places) <= place or places[-1].kind is Parameter.VAR_POSITIONAL
            continue
        assert name in ours
        if parameter.kind is Parameter.POSITIONAL_OR_KEYWORD and place < len(places):
            is_spread = places[place].kind is Parameter.VAR_POSITIONAL  # as in `x.view(2, 3)`
            assert places[place].name == name or (is_spread and place == len(places) - 1)
        elif parameter.kind is Parameter.POSITIONAL_OR_KEYWORD:
            assert any(earlier.name in IDLE for earlier in theirs[:place])
        if parameter.default is not Parameter.empty and name not in WITHOUT_EFFECT:
            assert ours[name].default == (() if parameter.default == [] else parameter.default)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.__name__)
def test_no_argument_is_dropped(op):
    code = inspect.unwrap(op).__code__
    loads = (each for each in dis.get_instructions(code) if "LOAD_FAST" in each.opname)
    read = {*leaves([each.argval for each in loads]), *code.co_cellvars}
    assert set(inspect.signature(op).parameters) - read <= WITHOUT_EFFECT


@pytest.mark.parametrize("keyword", IDLE)
def test_a_keyword_that_asks_for_something_is_refused(keyword):
    def function(x, value):
        return cf.zeros_like(x, **{keyword: value})

    assert not cf.fuse(function)(randn(3), IDLE[keyword]).any()
    with pytest.raises(cf.FusionError, match=f"takes no `{keyword}=`"):
        cf.fuse(function)(randn(3), torch.sparse_coo if keyword == "layout" else True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: cf.layer_norm(x, (6,), 4096, 4096), "a tensor or None for `weight`.* a `int`"),
        (lambda x: F.linear(x, None), "a tensor for `weight`, but got None"),
        (lambda x: F.leaky_relu(x, x), r"for `negative_slope`, but got a tensor of shape \(4, 6\)"),
        (lambda x: torch.cat([x, 0.0]), "for `tensors`"),
        (lambda x: x.sum(dim=0, axis=1), "'axis'"),
        (lambda x: x.reshape(24, shape=(6, 4)), "`shape` is given twice"),
        (lambda x: np.flip(x), "`dims=`"),
        (lambda x: x.type(), "'dtype'"),
        (lambda x: x.var(0, False, correction=1), "not both"),
        (lambda x: F.elu_(x.clone(), 1.0, 2.0), "for `inplace`"),
        (lambda x: torch.batch_norm(x, x[0], x[1], x[2], x[3], False, 0.1, 0.1, False), "support"),
        (lambda x: torch.kl_div(x, x, 0), "not supported"),
    ],
)
def test_a_misplaced_argument_is_named(function, message):
    with pytest.raises(cf.FusionError, match=message):
        cf.fuse(function)(randn(4, 6))


def with_one_replaced(args, kwargs, wrong):
    for place in range(len(args)):
        yield args[place], (*args[:place], wrong, *args[place + 1 :]), kwargs
    for key in kwargs:
        yield kwargs[key], args, kwargs | {key: wrong}


def raises_type_error(function, args, kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return isinstance(error, TypeError)
    return False


# Here None stands for an argument that is left out, where torch has another overload.
TAKE_NONE = ("arange", "eye", "max", "min")


@pytest.mark.filterwarnings("ignore")
@each_op(lambda info: info.name.rpartition(".")[2] in FUNCTIONS)
def test_an_argument_of_the_wrong_kind_is_named(info):
    """Wherever torch raises a TypeError, but for a number as an operand of a pointwise op."""
    function, op = spellings_of(info)[0], FUNCTIONS[info.name.rpartition(".")[2]]
    is_pointwise = Operand in inspect.get_annotations(inspect.unwrap(op)).values()
    samples = samples_of(info, torch.float32) or samples_of(info, torch.int64)
    wrongs = ["text", torch.ones(2, 2), 2.5, *([] if info.name in TAKE_NONE else [None])]
    for sample, wrong in itertools.product(some(samples, 3, info.name), wrongs):
        for right, args, kwargs in with_one_replaced(*sample, wrong):
            is_operand = is_pointwise and type(wrong) is float and torch.is_tensor(right)
            if raises_type_error(function, args, kwargs) and not is_operand:
                with pytest.raises(cf.FusionError) as caught:
                    fused(function)(*args, **kwargs)
                assert re.search(r"(for|a) `\w+`|`\w+=|dtype", caught.value.message)
