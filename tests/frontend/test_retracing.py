"""A trace keeps no object alive, serves others that are like it, and says when it cannot."""

import dataclasses
import enum
import functools
import gc
import types
import warnings
import weakref

import pytest
import torch
from torch import nn

import cutlass_fuse as cf
from cutlass_fuse import binding
from support.tracing import assert_same, randn

X = randn(4, 6)


@dataclasses.dataclass(slots=True)
class Slots:
    w: object

    def get(self):
        return self.w


class Dotted(dict):
    __getattr__ = dict.__getitem__


def layer_of(w):
    layer = nn.Module()
    layer.register_buffer("w", w)
    return nn.Sequential(layer)


HOLDERS = {
    "namespace": (lambda w: types.SimpleNamespace(w=w), lambda h: h.w),
    "slots": (Slots, lambda h: h.w),
    "dotted": (lambda w: Dotted(w=w), lambda h: h.w),
    "nested": (lambda w: Slots({"a": [Slots(w)]}), lambda h: h.w["a"][0].w),
    "layer": (layer_of, lambda h: h[0].w),
    "method": (lambda w: Slots(w).get, lambda h: h()),
    "dict's method": (lambda w: {"w": w}.get, lambda h: h("w")),
    "tensor's method": (lambda w: w.mul, lambda h: h(1)),
    "closure": (lambda w: lambda: w, lambda h: h()),
    "default": (lambda w: lambda w=w: w, lambda h: h()),
    "partial": (lambda w: functools.partial(torch.mul, w), lambda h: h(1)),
    "decorated": (lambda w: torch.no_grad()(lambda: w), lambda h: h()),
    "fused": (lambda w: cf.fuse(lambda: w), lambda h: h()),
}


@pytest.mark.parametrize("as_argument", [True, False], ids=["argument", "variable"])
@pytest.mark.parametrize("kind", HOLDERS)
def test_a_new_holder_on_each_call_needs_one_trace_and_leaves_nothing_alive(kind, as_argument):
    make, read = HOLDERS[kind]
    model, references, programs = None, [], set()
    fused = cf.fuse(lambda x, holder=None: x * read(model if holder is None else holder))
    for seed in range(5):
        w = randn(6, seed=seed)
        model = make(w)
        args = (X, model) if as_argument else (X,)
        assert_same(fused(*args), X * w)
        programs.add(fused.fusion(*args))
        references.append(weakref.ref(w))
    w = model = args = None
    gc.collect(1)
    assert [reference() for reference in references] == [None] * 5
    assert len(programs) == 1


def test_each_of_many_long_lived_objects_keeps_its_trace():
    fused = cf.fuse(lambda x, settings: x * settings.w)
    objects = [Slots(n) for n in range(binding.MAX_VARIANTS + 8)]
    with warnings.catch_warnings(action="error"):
        programs = [fused.fusion(X, each) for each in objects]
    assert all(fused.fusion(X, each) is one for each, one in zip(objects, programs, strict=True))
    assert_same(fused(X, objects[3]), X * 3)


def test_an_int_enum_argument_is_itself():
    level = enum.IntEnum("Level", "LOW HIGH")
    fused = cf.fuse(lambda x, chosen: x * chosen if chosen is level.HIGH else -x)
    assert_same([fused(X, level.HIGH), fused(X, level.LOW)], [X * 2, -X])


def test_autocast_reaches_tensors_inside_an_object():
    fused, holder = cf.fuse(lambda h: h.w @ h.w.T), Slots(X.float())
    with torch.autocast("cpu", torch.bfloat16):
        assert fused(holder).dtype is torch.bfloat16


def test_a_value_that_keeps_changing_is_named_once():
    settings = types.SimpleNamespace(temperature=1.0, other=2.0)
    fused = cf.fuse(lambda x: x * settings.other / settings.temperature)
    with pytest.warns(UserWarning, match="keeps compiling, because `temperature`") as caught:
        for settings.temperature in range(1, 40):
            assert_same(fused(X), X * 2 / settings.temperature)
    assert [warning.filename for warning in caught] == [__file__]


def test_new_shapes_and_settings_that_alternate_give_no_warning():
    state = types.SimpleNamespace()
    fused = cf.fuse(lambda x, rows: x[:rows].sum() + state.cache.sum() * state.sign)
    with warnings.catch_warnings(action="error"):
        for step in range(1, 30):
            state.cache, state.sign = randn(step), 1
            assert_same(fused(X, 2), X[:2].sum() + state.cache.sum())
        for step in range(1, 30):
            fused(X, step), fused(randn(step), 2)
        for step in range(30):
            state.sign = (-1) ** step
            assert_same(fused(X, 2), X[:2].sum() + state.cache.sum() * state.sign)


def test_a_parametrized_layer_is_not_kept_alive_by_its_class():
    fused = cf.fuse(lambda layer, x: layer(x))
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(6, 6).double())
    assert_same([fused(layer, X)], [layer(X)])
    assert fused.fusion(layer, X) is fused.fusion(layer, X)
    bias = weakref.ref(layer.bias)
    del layer
    gc.collect()
    assert bias() is None
