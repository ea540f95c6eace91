"""What a trace reads from outside is read again on each call."""

import collections
import dataclasses
import functools
import importlib.util
import math
import types

import numpy as np
import pytest
import torch
from torch import nn

import cutlass_fuse as cf
from cutlass_fuse.frontend import Argument, Captured, Computed, Seed, trace
from cutlass_fuse.ir.nodes import Constant
from support.tracing import assert_same, randn

X = randn(4, 6)

PROGRAM = """
import collections, types

g, sizes, table = 2.0, [1, 2], {"scale": 3.0, "bias": tensor(6)}
cfg = types.SimpleNamespace(inner=types.SimpleNamespace(scale=0.5, weight=tensor(6, 6)))
W, layers = tensor(6, 6), [tensor(6), tensor(6)]

class Scaler:
    factor = 1.5
    def __init__(self):
        self.offset = g
    @property
    def twice(self):
        return self.factor * 2
    def __call__(self, x):
        return x * self.twice + self.offset

    def __iter__(self):
        yield self.count

scaler, h, counted = Scaler(), 1.0, Scaler()
counted.count = 1
extras, queue = collections.defaultdict(float, a=1.0), collections.deque([1.0])

def inner(x, k=1):
    return x * g * k

def mapped(x):
    return x + h

def helper(x):
    return inner(x) + 1

def close():
    c = 1.0
    def change(value):
        nonlocal c
        c = value
    return (lambda x: x * c), change

closure, change = close()

def f(x):
    c = cfg.inner
    x = helper(x) @ (W * 2).T * c.scale + table["bias"] * table.get("scale") * sum(sizes)
    for layer in layers:
        x = x + layer * 2
    x = sum(map(mapped, [x])) + getattr(cfg, "extra", 0)
    x = x + sum(extras.values()) + sum(queue) + sum(counted) + vars(cfg.inner)["scale"]
    return scaler(closure(x)) @ (c.weight + 1) + Scaler()(x)
"""

CHANGES = [
    "g = 3.0", "g = -0.0", "h = 2.0", "sizes.append(5)", "sizes[0] = 4", "table['scale'] = 1",
    "table['bias'] = tensor(6)", "table['bias'] = tensor(4, 1)", "cfg.inner.scale = 4",
    "cfg.inner = types.SimpleNamespace(scale=0.5, weight=tensor(6, 6))", "cfg.inner.weight *= 2",
    "cfg.extra = 1", "W = tensor(6, 6)", "W += 1", "layers[1] *= 3", "layers.pop()", "change(5.0)",
    "def inner(x): return x - 1", "inner.__defaults__ = (2,)", "Scaler.factor = 4",
    "inner.__code__ = (lambda x, k: x * 7).__code__", "scaler.offset = 0", "counted.count = 2",
    "extras['b'] = 1", "queue[0] = 2",
]  # fmt: skip


@pytest.mark.parametrize("library", ["torch", "numpy"])
@pytest.mark.parametrize("has_source", [True, False], ids=["file", "repl"])
def test_results_follow_every_change(tmp_path, library, has_source):
    generator = np.random.default_rng(0)

    def tensor(*shape):
        array = generator.standard_normal(shape)
        return torch.from_numpy(array) if library == "torch" else array

    path = tmp_path / "program.py"
    path.write_text(PROGRAM)
    code = compile(PROGRAM, str(path) if has_source else "<stdin>", "exec")
    for change in CHANGES:
        namespace = {"tensor": tensor, "__name__": "program"}
        exec(code, namespace)
        fused, x = cf.fuse(namespace["f"]), tensor(4, 6)
        before = fused(x)
        assert fused.fusion(x) is fused.fusion(x), "nothing changed, yet it was traced again"
        exec(change, namespace)
        np.testing.assert_allclose(fused(x), namespace["f"](x), err_msg=change, atol=1e-9)
        assert not np.allclose(before, fused(x)), change


def test_a_source_file_edited_since_import_is_not_believed(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def f(x):\n    return x + 2\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    path.write_text("def f(x):\n    return x * 2\n")
    assert_same(cf.fuse(module.f)(X), X + 2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, 6, False))
        self.norms = nn.ModuleList([nn.LayerNorm(6), nn.RMSNorm(6)])
        self.register_buffer("shift", torch.ones(6))
        self.__scale = 2.0

    def forward(self, x):
        x = self.layers(x) + self.shift
        for norm in self.norms[:2]:
            x = norm(x)
        return x * 3 if self.training else x * self.__scale


class Residual(Block):
    def forward(self, x):
        return x + (super().forward(x) if x.ndim == 2 else 0)


@torch.no_grad()
def test_layers_are_inlined_and_followed():
    model = Residual().double()
    fused = cf.fuse(model)
    changes = [
        model.eval,
        lambda: model.layers[0].weight.mul_(2),
        lambda: setattr(model.layers[2], "bias", nn.Parameter(randn(6))),
        lambda: model.layers.append(nn.Tanh()),
        lambda: model.norms.__setitem__(0, nn.Identity()),
        lambda: setattr(model.norms[1], "eps", 0.5),
        lambda: setattr(model, "shift", randn(6)),
        lambda: nn.utils.parametrizations.weight_norm(model.layers[0]),
    ]
    for change in changes:
        assert fused.fusion(X) is fused.fusion(X)
        change()
        assert_same(fused(X), model(X))
    model.layers.register_forward_hook(lambda *_: None)
    with pytest.raises(cf.FusionError, match="has hooks"):
        fused(X)


def test_a_replaced_tensor_needs_no_new_trace():
    holder = types.SimpleNamespace(weight=randn(6))
    traced = trace(lambda x: x * holder.weight, (X,))
    holder.weight = randn(6, seed=1)
    assert traced.bind((X,), {})[1] is holder.weight


def test_sources_say_where_inputs_come_from():
    weight = randn(6)

    def f(unused, pair, *, scale):
        return cf.dropout(pair[1] * weight * scale)

    traced = trace(f, (X, (X, X)), {"scale": 2.0})
    assert set(traced.sources) == {Argument((1, 1)), Captured("weight"), Computed(), Seed()}


def test_numbers_are_specialised_only_where_needed():
    def f(x, scale, heads, offset):
        y = x.reshape(4, heads, -1) / math.sqrt(scale) + torch.arange(offset, offset + 1)
        return y * 2 if scale > 1 else y

    traced = trace(f, (X, 4.0, 2, 10))
    assert traced.specialised[(2,)] == 2 and (1,) not in traced.specialised
    assert traced.bind((X, 9.0, 2, 77), {})[1:] == [3.0, 77]
    assert traced.bind((X, 9.0, 3, 10), {}) is None
    assert traced.bind((X, 0.5, 2, 10), {}) is None


def test_numbers_pass_through_builtins_unspecialised():
    def f(x, scales):
        return sum(x * abs(scale) * max(scale, 0.0) for _, scale in enumerate(reversed(scales)))

    assert trace(f, (X, (1.0, 2.0))).bind((X, (-3.0, 4.0)), {})[1:] == [4.0, 4.0, 3.0, 0.0]


def test_fused_methods_and_decorated_helpers_are_inlined():
    class Layer:
        @cf.fuse
        def inner(self, x):
            return x * self.scale

        @torch.no_grad()
        def rectified(self, x):
            return x if x > 0 else 0

    layer, fused = Layer(), cf.fuse(lambda layer, x: layer.inner(layer.rectified(x)))
    for layer.scale in (2.0, 3.0):
        assert_same(fused(layer, X), X.relu() * layer.scale)
        assert fused.fusion(layer, X) is fused.fusion(layer, X)


def test_sizes_become_parameters():
    def f(x):
        m, share = len(x), 1.0
        share /= m
        x = x * share * (1.0 / x.shape[:1].numel())
        return x.mean(0) + x.var(0) * (m - 1) ** -0.5 / math.sqrt(x.numel()) + max(m, 2) + float(m)

    def literals(m):
        exprs = trace(f, (cf.TensorSpec((m, 6), "f32"),)).fusion.exprs
        return [e.value for e in exprs if isinstance(e, Constant) and not e.varies]

    assert literals(16) == literals(17) == []


def test_assignments_outside_happen_as_in_python():
    count = 0

    def f(x):
        nonlocal count
        count += 1
        return x * count

    fused = cf.fuse(f)
    assert_same([fused(X), fused(X), fused(X)], [X, X * 2, X * 3])


def test_an_assignment_is_not_skipped_when_its_variable_is_reset():
    state = None

    def f(x):
        nonlocal state
        state = "called"
        return x

    fused = cf.fuse(f)
    for _ in range(3):
        state = None
        fused(X)
        assert state == "called"


def test_a_cached_helper_keeps_real_tensors():
    @functools.cache
    def table(n):
        return torch.arange(n).cumsum(0)

    fused = cf.fuse(lambda x: x + table(x.shape[1]))
    assert_same([fused(X), fused(X[:2])], [X + table(6), X[:2] + table(6)])


def test_results_keep_their_structure():
    Pair = collections.namedtuple("Pair", "first second")

    def f(x):
        return {"pair": Pair(x, [x * 2, None]), "plain": ("text", x.shape, x.ndim)}

    result = cf.fuse(f)(X)
    assert_same([result["pair"].first, result["pair"].second[0]], [X, X * 2])
    assert (result["pair"].second[1], result["plain"]) == (None, ("text", (4, 6), 2))


def test_objects_among_the_arguments_are_watched():
    @dataclasses.dataclass(eq=False)
    class Settings:
        scale: float

    settings, fused = Settings(2.0), cf.fuse(lambda x, s, act: act(x) * s.scale)
    act = functools.partial(cf.add, other=randn(6))
    assert_same(fused(X, settings, act), act(X) * 2)
    settings.scale = 3.0
    act.keywords["other"] += 1
    assert_same(fused(X, settings, act), act(X) * 3)


def test_names_mean_nothing_but_label_values():
    def f(C, D, acc, float, größe, args, locals):
        if C > 0:
            float = float * größe
        hidden = C + D * acc + float + args + locals
        return hidden

    assert_same(cf.fuse(f)(*[X] * 7), 3 * X + X * X + torch.where(X > 0, X * X, X))
    fusion = cf.fuse(f).fusion(*[X] * 7)
    assert [value.label for value in fusion.inputs[3:5] + fusion.outputs] == [
        "float",
        "größe",
        "hidden",
    ]


@pytest.mark.parametrize("number", [2, 2.0, np.float32(2), np.int64(2)], ids=repr)
@pytest.mark.parametrize("name", ["item", "shape", "__index__", "label", "is_integer"])
def test_a_number_has_the_attributes_of_its_own_type(number, name):
    def function(x, n):
        return x * hasattr(n, name) + (getattr(n, name, None) is None)

    x = np.full(1, 2.0)
    assert cf.fuse(function)(x, number) == function(x, number)
