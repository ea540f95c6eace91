"""What to ask of a GPU first: does a GEMM launch, and is it right over many tiles?"""

import numpy as np
import pytest

import cutlass_fuse as cf
from support.configs import AMPERE, COOPERATIVE, PINGPONG, SERIAL_SPLIT, SWAPPED
from support.devices import open_device
from support.reference import exact

CONFIGS = [PINGPONG, COOPERATIVE, SWAPPED, SERIAL_SPLIT, AMPERE]


@cf.fuse
def layer(x, w, b, r):
    return cf.relu(x @ w.T + b) + r


def check(config, m, n, k, sm_count):
    """Small integers make every sum exact, so the result must be float64's, rounded once."""
    generator = np.random.default_rng(0)
    shapes = (m, k), (n, k), (n,), (m, n)
    x, w, b, r = (generator.integers(-3, 4, shape).astype(cf.DType.bf16.numpy) for shape in shapes)
    with open_device("sm_80" if config is AMPERE else "sm_90a", sm_count) as device:
        result = device.run(layer.with_config(config), x, w, b, r)
    expected = np.maximum(exact(x) @ exact(w).T + exact(b), 0) + exact(r)
    wrong = np.argwhere(result != expected.astype(result.dtype))
    tile = (config.n, config.m) if config.swap else (config.m, config.n)
    tiles = [tuple(each) for each in np.unique(wrong // tile, axis=0).tolist()]
    assert not tiles, f"{config} is wrong in {len(wrong)} elements, of the tiles {tiles[:12]}"


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_one_tile_launches(config):
    check(config, m=16, n=64, k=192, sm_count=4)


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_many_tiles_on_few_sms(config):
    check(config, m=40 if config.swap else 520, n=776, k=200, sm_count=4)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_many_tiles_on_every_sm(config):
    check(config, *((40, 40008) if config.swap else (4100, 4104)), k=520, sm_count=None)
