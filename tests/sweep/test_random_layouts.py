"""Seeded views of every order, offset and step, through a pointwise pass and through folds."""

import numpy as np
import pytest

from support.programs import check
from support.reference import random_array

EXTENTS = [1, 2, 3, 4, 8, 12, 16, 33, 64, 100, 256, 520]


def random_view(rng, shape, dtype):
    """A slice of a larger array whose axes lie in any order; now and then one is a broadcast."""
    shape = [1 if rng.random() < 0.1 else extent for extent in shape]
    starts, steps = rng.choice([0, 0, 0, 1, 4, 8], len(shape)), rng.choice([1, 1, 1, 2], len(shape))
    stops = starts + steps * shape
    order = rng.permutation(len(shape)) if rng.random() < 0.5 else np.arange(len(shape))
    whole = random_array(stops[order], dtype, seed=rng.integers(1000)).transpose(np.argsort(order))
    return whole[tuple(map(slice, starts, stops, steps))]


@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(s, marks=pytest.mark.exhaustive) for s in range(30, 400))]
)
def test_random_layout(device, seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice(EXTENTS, rng.integers(1, 4))
    while shape.prod() > 80_000:
        shape[shape.argmax()] //= 4
    x, y = (random_view(rng, shape, rng.choice(["bf16", "f16", "f32"])) for _ in range(2))
    dim = int(rng.integers(len(shape)))
    functions = [
        lambda x, y: (x * y, x.reshape(-1) + 1),
        lambda x, y: ((x + y).sum(dim), x.argmax(dim), y.amin()),
        lambda x, y: (x * y).log_softmax(dim),
    ]
    check(device, functions[seed % 3], x, y)
