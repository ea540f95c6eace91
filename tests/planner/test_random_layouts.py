"""Seeded programs made of what the planner treats specially, under each kind of tile."""

import math
import random

import pytest
import torch

from support import configs
from support.programs import arrays, check, operands


class Dice:
    """Replays draws made beforehand, since a fused function may not call `random`."""

    def __init__(self, draws):
        self.draws = list(draws)

    def random(self):
        return self.draws.pop()

    def randrange(self, count):
        return int(self.random() * count)

    def choice(self, options):
        return options[self.randrange(len(options))]


def heads(y, rng):
    sizes = [size for size in (2, 16, 32, 48, 64, 128) if y.shape[-1] % size == 0]
    return y.unflatten(-1, (-1, rng.choice(sizes))) if sizes else y


def halves(y, rng):
    if y.shape[-1] % 2:
        return y
    interleaved = rng.random() < 0.4
    a, b = (y[..., ::2], y[..., 1::2]) if interleaved else y.chunk(2, -1)
    if rng.random() < 0.5:
        return a.tanh() * b
    turned = [a - b * 0.5, b + a * 0.25]
    return torch.stack(turned, -1).flatten(-2) if rng.random() < 0.5 else torch.cat(turned, -1)


def part(y, rng):
    axis = rng.choice([-1, -1, -2, 0]) if y.ndim > 1 else 0
    extent = y.shape[axis]
    start = rng.choice([0, extent // 2, extent // 3, extent // 4])
    return y.narrow(axis, start, rng.choice([extent - start, max(1, extent // 4)]))


def rearranged(y, rng):
    if y.ndim < 2:
        return y
    axis = rng.randrange(y.ndim - 1)
    return y.swapaxes(axis, axis + 1) if rng.random() < 0.6 else y.flatten(axis, axis + 1)


def with_operand(y, rng, pool):
    shape = [extent if rng.random() < 0.6 else 1 for extent in y.shape]
    other = pool[: math.prod(shape)].view(shape) if math.prod(shape) <= len(pool) else pool[3]
    return y * other if rng.random() < 0.5 else y + other


def centred(y, rng):
    axis = rng.choice([-1, -1, 0])
    return y - 0.75 * getattr(y, rng.choice(["mean", "amax", "logsumexp"]))(axis, keepdim=True)


def result_of(y, rng):
    if rng.random() < 0.45:
        return y
    axes = tuple({rng.randrange(y.ndim) for _ in range(rng.choice([1, 1, 2, 3]))})
    kinds = ["mean", "amax", "logsumexp"] + ["var"] * all(y.shape[axis] > 1 for axis in axes)
    return getattr(y, rng.choice(kinds))(dim=axes)


def program(draws):
    def function(x, w, pool):
        rng = Dice(draws)
        values = [x @ w.T]
        for _ in range(1 + rng.randrange(5)):
            y = values[-1] if rng.random() < 0.7 else rng.choice(values)
            step = rng.choice([heads, heads, halves, halves, part, rearranged, centred, None, None])
            values.append(step(y, rng) if step else with_operand(y, rng, pool))
        others = [rng.choice(values) for _ in range(rng.randrange(3))]
        return [result_of(y, rng) for y in (values[-1], *others)]

    return function


SEEDS = [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed >= 16)) for seed in range(400)]


@pytest.mark.parametrize("seed", SEEDS)
def test_matches_float64(device, seed):
    rng = random.Random(seed)
    rows = rng.choice([(1,), (9,), (70,), (2, 64), (3, 50), (2, 5)])
    config = rng.choice(
        [configs.PINGPONG] * 3
        + [configs.COOPERATIVE, configs.SWAPPED_PAIRS, configs.PARALLEL_SPLIT]
    )
    args = *operands(rows, rng.choice([96, 128, 200, 256, 384]), k=136), *arrays((60_000,))
    check(device, program(tuple(rng.random() for _ in range(100))), *args, config=config)
