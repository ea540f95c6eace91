"""The statistics of dropout's random numbers. Kernels give the same bits: see test_compiled_ops."""

import numpy as np
import pytest
from scipy import stats

from cutlass_fuse.ir import ops
from support.op_samples import reference

ROWS, COLUMNS = 128, 8192
SEEDS = [0, 1, 2**32, -1]


def uniforms(seed, rows=ROWS, columns=COLUMNS):
    key = reference(ops.RANDOM_KEY, np.int64(seed), np.arange(rows)[:, None])
    return reference(ops.RANDOM_UNIFORM, key, np.arange(columns)).astype(np.float64)


def assert_independent(*samples, bins=8):
    """A chi-squared test that the samples fill a cube evenly: neither too little nor too well."""
    cells = np.ravel_multi_index([(u * bins).astype(int) for u in samples], [bins] * len(samples))
    counts = np.bincount(cells.ravel(), minlength=bins ** len(samples))
    assert 1e-5 < stats.chisquare(counts).pvalue < 1 - 1e-5


@pytest.mark.parametrize("seed", SEEDS)
def test_numbers_are_uniform(seed):
    u = uniforms(seed)
    assert u.min() >= 0 and u.max() < 1
    assert_independent(u, bins=4096)


@pytest.mark.parametrize("lag", [1, 2, 3, 5, 8, 13, 21, 64, 89, 256, 987, 1024])
def test_columns_are_independent(lag):
    u = uniforms(7)[:, : COLUMNS // (4 * lag) * 4 * lag].reshape(ROWS, -1, 4, lag)
    assert_independent(*np.moveaxis(u, 2, 0))


def test_rows_and_seeds_are_independent():
    u, other_seed = uniforms(0), uniforms(1)
    assert_independent(u[::2], u[1::2], other_seed[::2], other_seed[1::2])


@pytest.mark.parametrize("probability", [0.001, 0.1, 0.5])
@pytest.mark.parametrize("axis", [0, 1])
def test_counts_of_dropped_elements_are_binomial(probability, axis):
    size = 1500
    counts = (uniforms(3, size, size) < probability).sum(axis)
    scores = (counts - size * probability) / np.sqrt(size * probability * (1 - probability))
    assert abs(scores.mean()) < 4 / np.sqrt(size)
    assert abs(scores.var() - 1) < 0.17
