"""A sample of a value is what the whole evaluation has at those positions."""

import numpy as np
import pytest

import cutlass_fuse as cf
from cutlass_fuse.ir.evaluator import evaluate
from cutlass_fuse.ir.sampling import positions_of, sample
from support.random_programs import Program
from support.reference import exact, random_array


def on(array, grid):
    return np.asarray(array)[np.ix_(*positions_of(grid, np.shape(array)))]


def check_samples(function, arguments, seed):
    bound = cf.fuse(function).bind(tuple(arguments), {})
    fusion, generator = bound.trace.fusion, np.random.default_rng(seed)
    arrays = dict(zip(fusion.inputs, bound.operands, strict=True))
    for value, whole in zip(fusion.outputs, evaluate(fusion, bound.operands), strict=True):
        for _ in range(3):
            grid = tuple(
                np.unique(generator.integers(n, size=3)) if generator.random() < 0.8 else None
                for n in value.shape
            )
            found = sample(value, grid).evaluate(lambda given, part: on(arrays[given], part))
            wanted = on(whole, grid)
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(exact(found), exact(wanted), rtol=2**-7, atol=1e-4)


@pytest.mark.parametrize("seed", range(100))
def test_random_programs(seed):
    program = Program(seed)
    check_samples(program.function(), program.arguments.values(), seed)


def halved_until_small(x, w):
    y, steps = abs(x @ w.T), 0
    while y > 1:
        y, steps = y / 2, steps + 1
    return y[3:], steps[:, :5]


X, W = random_array((40, 16), "f32"), random_array((24, 16), "f32", seed=1)
FORMS = {
    "grouped": (
        lambda x, w, ends: cf.grouped_mm(x, w, offs=ends),
        [X, random_array((4, 16, 8), "f32"), np.array([7, 7, 30, 36], np.int32)],
    ),
    "batched": (lambda x, w: x.view(4, 10, 16) @ w.T[None], [X, W]),
    "gather": (
        lambda x, w, t: cf.cross_entropy(x @ w.T, t, reduction="none"),
        [X, W, np.arange(40) % 24],
    ),
    "loop": (halved_until_small, [X, W]),
    "dropout": (lambda x, w: cf.dropout(x @ w.T, 0.5), [X, W]),
    "transposed": (lambda x: x @ x.T + (x @ x.T).T.sum(0), [X]),
}


@pytest.mark.parametrize("form", FORMS)
def test_what_random_programs_lack(form):
    check_samples(*FORMS[form], seed=0)


def test_a_sample_computes_only_what_it_needs():
    specs = cf.TensorSpec((10**6, 64), "bf16"), cf.TensorSpec((500, 64), "bf16")
    (total,) = cf.fuse(lambda x, w: (x @ w.T).sum(-1)).fusion(*specs).outputs
    small = sample(total, (np.array([3, 70]),)).fusion
    assert [value.shape for value in small.inputs] == [(500, 64), (2, 64)]
