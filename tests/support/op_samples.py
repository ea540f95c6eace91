"""Inputs for the ops of the table, and their exact results."""

import itertools

import numpy as np

from cutlass_fuse.ir import ops

_SINGLE = np.finfo(np.float32)
_MAGNITUDES = [0, 1e-45, 1e-39, _SINGLE.tiny, 1e-30, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 6, 89, 1e4, 2**24]
_MAGNITUDES += [1e30, 2.0**127, _SINGLE.max, np.inf]
SPECIAL_FLOATS = np.array([*_MAGNITUDES, *np.negative(_MAGNITUDES), np.nan], np.float32)


def float_pairs(count, seed=0):
    """Every pair of special values, then `count` pairs from each of several ranges."""
    rng = np.random.default_rng(seed)

    def any_bits():
        return widened(rng.integers(2**32, size=count, dtype=np.uint32).view(np.float32)).astype(
            np.float32
        )

    def between(low, high):
        return rng.uniform(low, high, count).astype(np.float32)

    def magnitudes(low, high):
        return np.exp2(between(low, high)) * rng.choice(np.float32([-1, 1]), count)

    special = np.array(list(itertools.product(SPECIAL_FLOATS, repeat=2))).T
    ranges = [
        special,
        (any_bits(), any_bits()),
        (magnitudes(-30, 30), magnitudes(-4, 4)),
        (between(-1.5, 1.5), between(-100, 100)),
        (between(-7, 7), between(-7, 7)),
        (between(-110, 110), np.rint(between(-20, 20))),
        (1 + magnitudes(-24, -1), magnitudes(0, 28)),
        # Beside the zeros of the sine and the cosine.
        (np.float32(np.rint(magnitudes(0, 21)).astype(np.float64) * np.pi / 2), magnitudes(-9, 9)),
    ]
    return [np.concatenate(column) for column in zip(*ranges, strict=True)]


def integer_pairs(dtype, count=200, seed=0):
    if dtype.kind == "bool":
        return [np.array([False, False, True, True]), np.array([False, True, False, True])]
    limits = np.iinfo(dtype.numpy)
    edges = [0, 1, 2, 3, 7, limits.bits - 1, limits.bits, limits.max, limits.min, -1, -2, -7]
    special = np.array(list(itertools.product(edges, repeat=2))).astype(dtype.numpy).T
    rng = np.random.default_rng(seed)
    drawn = rng.integers(limits.min, limits.max, (2, count), dtype.numpy, endpoint=True)
    return list(np.concatenate([special, drawn], axis=1))


def takes_condition(op):
    return op in (ops.WHERE, ops.BRANCH)


def arguments(op, a, b, condition):
    return (condition, a, b) if takes_condition(op) else (a, b)[: op.arity]


def reference(op, *inputs):
    with np.errstate(all="ignore"):
        return np.asarray(op.reference(*inputs))


def widened(array):
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64) if array.dtype.kind == "f" else array


def outside_bound(op, result, x, y):
    """Where an f32 `result` is further from the exact `y` than the op's bound allows."""
    x = np.where(np.isfinite(x), x, 0)  # A bound must not grow without limit.
    names = {"x": x, "y": y, "abs": np.abs, "max": np.maximum, "min": np.minimum}
    result = widened(result)
    with np.errstate(all="ignore"):
        # An op with any error at all may give 0 for a subnormal.
        allowed = eval(op.bound, names) + (op.bound != "0") * float(_SINGLE.tiny)
        allowed = np.where(np.isfinite(y), allowed, 0)
        overflows = (result == np.copysign(np.inf, y)) & (np.abs(y) + allowed >= _SINGLE.max)
        same = (result == y.astype(np.float32)) | (np.isnan(result) & np.isnan(y))
        return ~(same | overflows | (np.abs(result - y) <= allowed))
