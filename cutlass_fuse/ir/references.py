"""NumPy forms of the ops that NumPy lacks, or defines otherwise than torch. Each keeps its type."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

# tanh-form GELU is x * sigmoid(x * (LINEAR + CUBIC * x * x)).
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def special(name: str) -> Callable[[Any], Any]:
    """A function of `scipy.special`, which is slow to import and so is left until it is called."""

    def call(x: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(x)

    return call


sigmoid = special("expit")
normal_cdf = special("ndtr")


def identity(x: Any) -> Any:
    return x


def rounding(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Leaves integers as they are."""
    return lambda x: function(x) if x.dtype.kind == "f" else x


def sign(x: Any) -> Any:
    return x if x.dtype.kind == "b" else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def power(base: Any, exponent: Any) -> Any:
    if base.dtype.kind == "f":
        # NumPy takes a square root for a lone exponent of 0.5, which is wrong at -inf.
        return np.where((exponent == 0.5) & np.isinf(base), np.abs(base), np.power(base, exponent))
    # Only 1 and -1 have a whole reciprocal, and then only the exponent's parity counts.
    inverse = exponent < 0
    result = np.power(base, np.where(inverse, exponent & 1, exponent))
    return result * (~inverse | (np.abs(base) == 1))


def trunc_divide(a: Any, b: Any) -> Any:
    return np.trunc(a / b) if a.dtype.kind == "f" else np.floor_divide(a - np.fmod(a, b), b)


def softplus(x: Any) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def gelu(x: Any) -> Any:
    x = np.maximum(x, -40)  # It is 0 from here down, and -inf times 0 would be NaN.
    return x * normal_cdf(x)


def gelu_tanh(x: Any) -> Any:
    return x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))


def _logistic_slope(argument: Any, x: Any, stretch: Any) -> Any:
    """The slope of `x * sigmoid(argument)`, where `stretch` is the argument's slope."""
    return sigmoid(argument) * (1 + sigmoid(-argument) * x * stretch)


def silu_slope(x: Any) -> Any:
    return _logistic_slope(x, x, 1)


def gelu_tanh_slope(x: Any) -> Any:
    # Beyond 30 the slope is 0 or 1, and the cube might overflow.
    bend = GELU_CUBIC * np.minimum(x * x, 900)
    return _logistic_slope(x * (GELU_LINEAR + bend), x, GELU_LINEAR + 3 * bend)


def gelu_slope(x: Any) -> Any:
    return normal_cdf(x) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def overflow(x: Any) -> Any:
    return np.where(np.abs(x) < 65520, x, x * math.inf)


def round_tf32(x: Any) -> Any:
    single = np.asarray(x, np.float32)
    bits = single.view(np.uint32)
    nearest = ((bits + 0x1000) & 0xFFFFE000).view(np.float32)
    finite = np.where(np.isinf(nearest), (bits & 0xFFFFE000).view(np.float32), nearest)
    return np.where(np.isfinite(single), finite, single).astype(x.dtype)


def _split_mix(state: Any) -> Any:
    """The finaliser of SplitMix64, a bijection in which each bit depends on every other."""
    rounds = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
    state = functools.reduce(lambda z, step: (z ^ (z >> step[0])) * step[1], rounds, state)
    return state ^ (state >> 31)


def random_key(seed: Any, row: Any) -> Any:
    gamma = 0x9E3779B97F4A7C15
    stream = _split_mix(seed.astype(np.uint64) + gamma)
    return _split_mix(stream + row.astype(np.uint64) * gamma).astype(np.int64)


def _fold_product(word: Any, factor: int) -> Any:
    product = word.astype(np.uint64) * factor
    return (product ^ (product >> 32)).astype(np.uint32)


def random_uniform(key: Any, column: Any) -> Any:
    counter = key.astype(np.uint32) + column.astype(np.uint32) * 0x9E3779B9
    mixed = _fold_product(counter, 0xD2511F53) ^ (key >> 32).astype(np.uint32)
    return (_fold_product(mixed, 0xCD9E8D57) >> 9).astype(np.float32) * 2.0**-23
