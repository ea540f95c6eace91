"""`cf.fuse`: its arguments, settings and caches. Nothing here compiles."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cutlass_fuse as cf
from cutlass_fuse import binding, frontend
from support.configs import PINGPONG
from support.reference import exact, matches, random_array

X, W, B = random_array((24, 16)), random_array((32, 16), seed=1), random_array(32, seed=2)
PRODUCT = exact(X) @ exact(W).T
GAIN = 2.0


@cf.fuse
def layer(x, w, b=None, *, scale=1.0):
    """Docstrings stay."""
    y = x @ w.T * scale
    return y if b is None else y + b


def plain(x, w):
    return x @ w.T


def helper(y):
    return y * GAIN


class Block:
    def __init__(self, weight):
        self.weight = weight

    @cf.fuse
    def forward(self, x):
        return x @ self.weight.T

    def unfused(self, x):
        return x @ self.weight.T


@pytest.fixture
def traces(monkeypatch):
    """Grows by one for each trace."""
    calls = []
    trace = frontend.trace
    monkeypatch.setattr(frontend, "trace", lambda *a, **k: calls.append(1) or trace(*a, **k))
    return calls


def test_keywords_and_defaults():
    assert matches(layer(X, W), PRODUCT)
    assert matches(layer(X, w=W, scale=0.5, b=B), PRODUCT / 2 + exact(B))
    assert matches(layer(X, W, B, scale=3), PRODUCT * 3 + exact(B))
    assert (layer.__name__, layer.__doc__) == ("layer", "Docstrings stay.")


def test_arguments_may_have_the_names_that_the_methods_use():
    function = cf.fuse(lambda self, out, function: self + out * function)
    assert matches(function(self=X, out=X, function=2.0), exact(X) * 3)


def test_numbers_are_run_time_values(traces):
    function = cf.fuse(lambda x, scale, shift: x * scale + shift)
    for scale, shift in ((0.5, 1), (2.0, -7), (np.inf, 0)):
        assert matches(function(X, scale, shift), exact(X) * scale + shift)
    assert len(traces) == 1


def test_flags_strings_and_needed_ints_are_compile_time(traces):
    @cf.fuse
    def function(x, dim, kind, negate):
        total = x.float().sum(dim) if kind == "sum" else x.float().amax(dim)
        return -total if negate else total

    for _ in range(2):
        assert matches(function(X, 0, "sum", False), exact(X).sum(0))
        assert matches(function(X, 1, "sum", False), exact(X).sum(1))
        assert matches(function(X, 1, "".join("max"), True), -exact(X).max(1))
    assert len(traces) == 3


def test_arguments_that_are_equal_but_not_identical_share_a_trace(traces):
    function = cf.fuse(lambda x, rows, kept, project: project(x[rows]) * len(kept))
    block, kept = Block(W), {1}
    for _ in range(2):
        assert matches(function(X, slice(2, 5), kept, block.unfused), PRODUCT[2:5])
    assert len(traces) == 1
    kept.add(2)
    assert matches(function(X, slice(2, 5), kept, block.unfused), PRODUCT[2:5] * 2)


def test_tensors_inside_tuples_and_dicts():
    function = cf.fuse(lambda x, pair, more: {"y": x @ pair[0].T * pair[1] + more["b"]})
    assert matches(function(X, (W, 2.0), {"b": B})["y"], PRODUCT * 2 + exact(B))


def test_a_changed_global_or_helper_is_followed(monkeypatch):
    function = cf.fuse(lambda x, w: helper(x @ w.T))
    assert matches(function(X, W), PRODUCT * 2)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert matches(function(X, W), PRODUCT * 3)
    monkeypatch.setitem(globals(), "helper", lambda y: -y)
    assert matches(function(X, W), -PRODUCT)


def test_a_fused_function_inside_another_is_inlined():
    bias = B.copy()
    doubled = cf.fuse(lambda b: b * 2)
    doubled(bias)  # A warm call on real arrays must not become a constant of the outer trace.
    outer = cf.fuse(lambda x, w: layer(x, w) + doubled(bias))
    assert matches(outer(X, W), PRODUCT + 2 * exact(B))
    bias[:] = 1
    assert matches(outer(X, W), PRODUCT + 2)


def test_methods():
    first, second = Block(W), Block(-W)
    assert matches(first.forward(X), PRODUCT)
    assert matches(second.forward(X), -PRODUCT)
    first.weight = W[:8]
    assert matches(Block.forward(first, X), PRODUCT[:, :8])
    assert second.forward.with_config(PINGPONG).plan(X).gemms[0].config == PINGPONG
    assert second.forward == second.forward


def test_the_cache_keeps_no_argument_alive():
    block, x = Block(W.copy()), X.copy()
    block.forward(x)
    references = [weakref.ref(each) for each in (block, block.weight, x)]
    del block, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_caches_are_bounded(monkeypatch, traces):
    monkeypatch.setattr(binding, "MAX_SIGNATURES", 4)
    function = cf.fuse(plain)
    for rows in (1, 2, 3, 4, 5, 5, 2, 1):
        assert matches(function(X[:rows], W), PRODUCT[:rows])
    assert len(traces) == 6


def test_threads_share_a_function():
    function = cf.fuse(plain)
    sizes = [1 + each % 24 for each in range(96)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda rows: function(X[:rows], W), sizes))
    assert matches(results, [PRODUCT[:rows] for rows in sizes])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_pickling_and_copying(duplicate):
    assert duplicate(layer) is layer
    pinned = duplicate(layer.with_config(PINGPONG))
    assert pinned.plan(X, W).gemms[0].config == PINGPONG
    assert duplicate(cf.fuse(plain, split_k=2)).options.split_k == 2

    block = Block(W.copy())
    block.fused, block.method = cf.fuse(block.unfused), block.forward
    other = duplicate(block)
    block.weight[:] = 0
    assert matches([other.fused(X), other.method(X)], [PRODUCT, PRODUCT])


def test_settings_reach_the_plan_and_survive_rewrapping():
    specs = cf.TensorSpec((256, 4096), "bf16"), cf.TensorSpec((256, 4096), "bf16")
    function = cf.fuse(mode=cf.GemmUniversalMode.GemmSplitKParallel)(plain)
    (gemm,) = cf.fuse(function, split_k=4).plan(*specs).gemms
    assert (gemm.mode.name, gemm.config.split_k) == ("GemmSplitKParallel", 4)

    specs = cf.TensorSpec((256, 64), "f32"), cf.TensorSpec((256, 64), "f32")
    assert cf.fuse(plain, allow_tf32=True).plan(*specs).gemms[0].problem.k == 64
    assert cf.fuse(plain).plan(*specs).gemms[0].problem.k > 64


def test_plans_for_an_architecture():
    specs = cf.TensorSpec((512, 64), "bf16"), cf.TensorSpec((512, 64), "bf16")
    assert layer.plan(*specs, arch="sm_80").target.arch == "sm_80"
    with cf.emulate("sm_89", sm_count=3):
        assert (layer.plan(*specs).target.arch, layer.plan(*specs).target.sm_count) == ("sm_89", 3)
        assert layer.plan(*specs, arch="sm_90a").target.sm_count == 132
    configs = layer.candidates(*specs, arch="sm_90a")
    assert len(set(configs)) == len(configs) > 1
    assert configs[0] == layer.plan(*specs, arch="sm_90a").gemms[0].config
    assert (
        layer.with_config(str(configs[-1])).plan(*specs, arch="sm_90a").gemms[0].config
        == configs[-1]
    )
    assert len(layer.fusion(*specs).outputs) == 1


def test_lists_give_lists():
    function = cf.fuse(lambda x, w, b, scale: (x @ w.T * scale + b, x.float().sum(1)))
    products, sums = function([X, X[:5]], [W, -W], B, scale=[1.0, 2.0])
    assert type(products) is type(sums) is list
    assert matches(products, [PRODUCT + exact(B), -2 * PRODUCT[:5] + exact(B)])
    assert matches(sums, [exact(X).sum(1), exact(X[:5]).sum(1)])
    assert cf.fuse(plain)([], []) == []


def test_dropout_draws_a_new_mask_unless_seeded():
    ones = np.ones((16, 64), np.float32)
    drawn = cf.fuse(lambda x: cf.dropout(x, 0.5))
    seeded = cf.fuse(lambda x, seed: cf.dropout(x, 0.5, seed=seed))
    assert not np.array_equal(drawn(ones), drawn(ones))
    assert not np.array_equal(*drawn([ones, ones]))
    assert np.array_equal(seeded(ones, 7), seeded(ones, 7))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cf.fuse(plain, mode=cf.GemmUniversalMode.Invalid), "cannot run in mode"),
        (lambda: cf.fuse(plain, mode="Gemm"), "cannot run in mode"),
        (lambda: cf.fuse(plain, split_k=0), "positive integer"),
        (lambda: cf.fuse(3), "no function"),
        (lambda: layer.with_config((128, 128)), "expected a TileConfig"),
        (lambda: layer.plan(X, W, arch="sm_70"), "too old"),
        (lambda: layer(cf.TensorSpec(X.shape, "bf16"), W), "no data"),
        (lambda: layer([X, X], [W]), "different lengths"),
        (lambda: layer(X.astype(np.complex64), W), "unsupported dtype"),
        (lambda: layer(np.ma.masked_array(exact(X)), exact(W)), "masked"),
        (lambda: layer.plan(exact(X), exact(W)), "float64"),
        (lambda: layer(X, W.T), "cannot multiply"),
    ],
)
def test_refusals_show_the_users_line(call, message):
    with pytest.raises(cf.FusionError, match=message) as caught:
        call()
    assert caught.value.location.filename == __file__


def test_tuning_needs_a_gpu():
    with cf.emulate(), pytest.raises(cf.FusionError, match="takes a GPU"):
        layer.tune(X, W)


def test_running_on_numpy_loads_neither_torch_nor_the_driver():
    script = (
        "import sys, numpy as np, cutlass_fuse as cf\n"
        "x = np.ones((4, 4), np.float32)\n"
        "assert cf.fuse(lambda x: cf.dropout(x @ x, 0.5))(x).max() in (0, 8)\n"
        "assert all(getattr(cf, name) is not None for name in cf.__all__)\n"
        "print(list({'torch', 'cuda.bindings', 'cutlass_fuse.emulator'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")
