"""Mode × dtype × layout × architecture × epilogue, from `cf.fuse` to results, against float64.

By default every pair of the everyday values meets once. `-m exhaustive` runs the rest of the whole
product, and then every candidate of some typical problems. MMAs round as the GPU's do.
"""

import itertools
from collections import namedtuple

import numpy as np
import pytest

import cutlass_fuse as cf
from support.devices import open_device
from support.reference import FP8_SLACK, exact, matches, random_array

Case = namedtuple("Case", "mode dtype layout arch epilogue")
Mode = cf.GemmUniversalMode

EVERYDAY = Case(
    mode=("gemm", "parallel", "batched", "serial", "array", "grouped"),
    dtype=("bf16", "e4m3", "i8", "f32"),
    layout=("kk", "kn", "mk", "mn"),  # the contiguous axis of x, and of w
    arch=("sm_90a", "sm_89"),
    epilogue=("pointwise", "reductions", "gated"),
)
EVERYTHING = EVERYDAY._replace(
    dtype=(*EVERYDAY.dtype, "f16"), arch=(*EVERYDAY.arch, "sm_80", "sm_120")
)
MODES = {
    "gemm": Mode.Gemm,
    "serial": Mode.Gemm,
    "parallel": Mode.GemmSplitKParallel,
    "batched": Mode.Batched,
    "array": Mode.Array,
    "grouped": Mode.Array,
}


def cases(values):
    every = itertools.starmap(Case, itertools.product(*values))
    return [case for case in every if case.mode != "serial" or case.arch == "sm_90a"]


def pairs(case):
    return set(itertools.combinations(case, 2))


def instantiation(case):
    """Roughly what CUTLASS is compiled for. Other operands than 16-bit ones are made K-major."""
    mode = "gemm" if case.mode in ("parallel", "batched") else case.mode
    layout = case.layout if case.dtype == "bf16" else "kk"
    return mode, case.dtype, layout, case.arch, case.epilogue == "gated"


def pairwise(possible):
    """Few cases that cover every pair, preferring those that need little compiling."""
    missing, chosen, compiled = set().union(*map(pairs, possible)), [], set()

    def worth(case):
        seconds = 0 if instantiation(case) in compiled else 7 if case.arch == "sm_90a" else 19
        return len(pairs(case) & missing) / (seconds + 10)

    while missing:
        chosen.append(max(possible, key=worth))
        missing -= pairs(chosen[-1])
        compiled.add(instantiation(chosen[-1]))
    return chosen


def parameters():
    usual = pairwise(cases(EVERYDAY))
    for case in cases(EVERYTHING):
        marks = [] if case in usual else [pytest.mark.exhaustive]
        yield pytest.param(case, marks=marks, id="-".join(case))


def pointwise(acc, b, r):
    return (cf.relu(acc + b) + r,)


def reductions(acc, b, r):
    y = acc + b
    return y.amax(-1), (y * r).sum(-2)


def gated(acc, b, r):
    gate, up = (acc + b).chunk(2, dim=-1)
    return (cf.silu(gate) * up,)


def reference(epilogue, acc, b, r):
    y = acc + b
    if epilogue == "pointwise":
        return (np.maximum(y, 0) + r,)
    if epilogue == "reductions":
        return y.max(-1), (y * r).sum(-2)
    gate, up = np.split(y, 2, axis=-1)
    return (gate / (1 + np.exp(-gate)) * up,)


def matrix(shape, dtype, k_major, seed):
    values = random_array(shape, dtype, seed)
    return values if k_major else np.ascontiguousarray(values.mT).mT


def problem(case, m, n, k):
    """x, w, the bias, the residual, and the exact product."""
    x_batch = (2,) if case.mode == "batched" else ()
    w_batch = {"batched": (2,), "grouped": (3,)}.get(case.mode, ())
    x = matrix((*x_batch, m, k), case.dtype, case.layout[0] == "k", 0)
    w = matrix((*w_batch, n, k), case.dtype, case.layout[1] == "k", 1)
    acc = exact(x) @ exact(w).mT
    if case.mode == "grouped":
        acc = np.concatenate([acc[0, :5], acc[2, 5:]])
    return x, w, random_array((n,), "f32", 2), random_array(acc.shape, "bf16", 3), acc


def offsets_of(case, m):
    return [np.array([5, 5, m], np.int32)] if case.mode == "grouped" else []


def fused(case):
    """The function, and the factor that brings its product near 1."""
    epilogue, scale = globals()[case.epilogue], 2.0**-16 if case.dtype == "i8" else 2.0**-4

    def function(x, w, b, r, offsets=None):
        acc = cf.grouped_mm(x, w.mT, offs=offsets) if case.mode == "grouped" else x @ w.mT
        return epilogue(acc * scale, b, r)

    settings = {"serial": {"split_k": 2}, "parallel": {"mode": MODES["parallel"], "split_k": 2}}
    return cf.fuse(function, **settings.get(case.mode, {})), scale


def check(case, m, n, k, config=None):
    function, scale = fused(case)
    sizes = [(m, n, k), (264, 288, 48)] if case.mode == "array" else [(m, n, k)]
    items = [problem(case, *size) for size in sizes]
    *arguments, _ = map(list, zip(*items, strict=True)) if len(items) > 1 else items[0]
    arguments += offsets_of(case, m)
    sm_count = 16 if case.mode == "serial" else 4  # Serial slices must fit one wave.
    with open_device(case.arch, sm_count, mode="shuffled", tensor_core_rounding=True) as device:
        function = function.with_config(config) if config else function
        results = device.run(function, *arguments)
        (gemm,) = device.plan(function, *arguments).gemms
    assert gemm.mode is MODES[case.mode] or config
    assert gemm.resources.spill_bytes == 0 or config
    assert gemm.template.paired == (case.epilogue == "gated")
    factors = 2 if case.epilogue == "gated" else 1
    slack = factors * FP8_SLACK if case.dtype == "e4m3" else 0
    for index, (_, _, b, r, acc) in enumerate(items):
        got = [each[index] for each in results] if len(items) > 1 else results
        assert matches(got, reference(case.epilogue, acc * scale, exact(b), exact(r)), slack)


@pytest.mark.parametrize("case", list(parameters()))
def test_matrix(case):
    check(case, 136, 160, 272)


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize(
    ("mode", "dtype", "epilogue", "m"),
    [
        ("gemm", "bf16", "pointwise", 72),
        ("gemm", "bf16", "gated", 72),
        ("gemm", "bf16", "reductions", 24),
        ("gemm", "bf16", "gated", 8),
        ("gemm", "e4m3", "pointwise", 72),
        ("gemm", "i8", "reductions", 72),
        ("grouped", "bf16", "pointwise", 72),
    ],
)
def test_every_candidate_is_right(arch, mode, dtype, epilogue, m):
    case = Case(mode, dtype, "kk", arch, epilogue)
    *arguments, _ = problem(case, m, 160, 2064)
    for config in fused(case)[0].candidates(*arguments, *offsets_of(case, m), arch=arch):
        check(case, m, 160, 2064, config)
