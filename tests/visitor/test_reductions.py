"""Each reducer, over each shape of cell."""

import numpy as np
import pytest

from support.configs import AMPERE, COOPERATIVE, PINGPONG, SWAPPED, SWAPPED_PAIRS
from support.devices import open_device
from support.epilogues import REDUCTIONS, Bench


def with_special_values(bench):
    """The product, with NaNs, infinities, and whole rows and columns of each infinity."""
    values = np.zeros(bench.shape[1:])
    values[5, :], values[7, :] = -np.inf, np.inf
    values[:, 11], values[:, 14] = -np.inf, np.inf
    values[5, 14], values[7, 11] = -np.inf, np.inf
    values[2, [20, 25, 130]] = values[[9, 30], 40] = np.nan
    values[8:, 14] = values[8:, 11] = 0
    values[64:, 50], values[64:, 51] = -np.inf, np.inf
    return bench.acc + bench.load(bench.rows(), "f32", values)


@pytest.mark.parametrize("kind", REDUCTIONS)
def test_along_rows_columns_and_both(device, kind):
    bench = Bench(130, 136)
    value = with_special_values(bench)
    bench.reduce(kind, value, 1, 128)
    bench.reduce(kind, value, 64, 1)
    if not kind.startswith("arg"):
        bench.reduce(kind, value, 64, 128)
    if kind == "deviation":  # Beside a NaN or an infinity, the mean is whatever is not finite.
        for partial in bench.sections[-1].partials:
            mean = bench.expected[partial.fields[1]]
            bench.ignored[partial.fields[1]] = ~np.isfinite(mean)
    bench.check(device, PINGPONG)


@pytest.mark.parametrize("config", [COOPERATIVE, AMPERE, SWAPPED, SWAPPED_PAIRS], ids=str)
def test_padding_never_counts(config):
    """All values are negative, so padding would be the maximum, and it would add to the count."""
    bench = Bench(21 if config.swap else 130, 136, batch=2, paired=config is SWAPPED_PAIRS)
    value = bench.acc - 100
    rows, columns = (16, 64) if config.swap else (64, config.n)
    bench.store(bench.rows(), value)
    bench.reduce("argmax", value, 1, columns)
    bench.reduce("argmax", value, rows, 1)
    bench.reduce("sum", value * 0 + 1, rows, columns)
    with open_device("sm_80" if config is AMPERE else "sm_90a") as device:
        bench.check(device, config)


@pytest.mark.parametrize("cell", [(1, 1), (1, 8), (1, 32), (64, 16), (64, 64)])
def test_cells_narrower_than_the_tile(device, cell):
    bench = Bench(70, 200)
    bench.store(bench.rows(), bench.acc + bench.load(bench.rows()))
    bench.reduce("sum", bench.acc, *cell)
    bench.reduce("argmin" if cell.count(1) == 1 else "amin", bench.acc, *cell)
    bench.check(device, PINGPONG)


def test_sections_reduce_their_own_columns(device):
    bench = Bench(200, 400)
    for span in ((0, 64), (64, 192), (256, 130)):
        bench.section(*span)
        bench.reduce("argmax", bench.acc, 1, 64)
        bench.reduce("sum", bench.acc, 64, 1)
    bench.check(device, PINGPONG)


@pytest.mark.parametrize("dtype", ["i32", "i64"])
def test_integers_are_reduced_exactly(device, dtype):
    bench = Bench(70, 136)
    value = bench.acc.to(dtype) * (100003 if dtype == "i32" else 2**35 + 1) - 7
    bench.reduce("sum", value, 64, 1)
    bench.reduce("amin", value, 64, 128)
    bench.reduce("argmax", value, 1, 128)
    bench.check(device, PINGPONG)


def test_large_values_lose_nothing(device):
    """Both would be ruined by the textbook formulas in f32."""
    bench = Bench(70, 128)
    bench.reduce("deviation", bench.acc + 10000, 1, 128)
    bench.reduce("logsumexp", bench.acc * 1e30, 1, 128)
    bench.reduce("logsumexp", bench.acc - 3000, 1, 128)
    bench.check(device, PINGPONG)


def test_a_cell_that_would_straddle_tiles_is_refused(device):
    bench = Bench(70, 200)
    bench.section(8, 192)
    bench.reduce("sum", bench.acc, 1, 64)
    with pytest.raises(ValueError, match="does not fit"):
        bench.visitor(PINGPONG, device.target)


@pytest.mark.parametrize("config", [COOPERATIVE, AMPERE], ids=str)
def test_folds_are_used_inside_the_tile(config):
    bench = Bench(70, 200)
    value = bench.acc * bench.load(bench.row) + bench.load(bench.column) - 100
    centred = value - value.fold("amax", 128)
    spread = (centred * centred).fold("sum", 32) * 0.125 + bench.load(bench.row)
    bench.store(bench.rows(), centred * spread + bench.load(bench.rows()), dtype="f32")
    bench.reduce("amax", spread, 1, 32)
    with open_device("sm_80" if config is AMPERE else "sm_90a") as device:
        bench.check(device, config)


def test_folds_of_pairs_in_a_section_with_a_real_loop(device):
    bench = Bench(70, 150, paired=True, adjacent=True)
    bench.section(64, 86)
    value = bench.acc * 0.25 + bench.other
    for _ in range(50):
        value = value * 0.5 + bench.other
    bench.store(bench.rows(), value - value.fold("logsumexp", 64) + value.fold("deviation", 8))
    assert "pick_accumulators" in bench.check(device, PINGPONG)
