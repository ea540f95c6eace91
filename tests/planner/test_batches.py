"""Batch entries that are not evenly spaced are read in place."""

import pytest
import torch.nn.functional as F

from support.configs import AMPERE, COOPERATIVE, PINGPONG, SWAPPED
from support.devices import open_device
from support.programs import arrays, assert_one_gemm, check


def by_heads(q, k):
    return q.transpose(1, 2) @ k.permute(0, 2, 3, 1)


def grouped_query(q, k):
    return q.transpose(1, 2) @ k.repeat_interleave(2, dim=2).permute(0, 2, 3, 1)


def gated(x, w):
    gate, up = (x @ w.mT).chunk(2, -1)
    return F.silu(gate) * up


CASES = {
    "heads": (by_heads, (2, 70, 3, 32), (2, 40, 3, 32)),
    "grouped_query": (grouped_query, (2, 70, 4, 32), (2, 40, 2, 32)),
    "inner_broadcast": (lambda x, w: x @ w.mT, (2, 3, 70, 32), (2, 1, 40, 32)),
    "outer_broadcast": (lambda x, w: x @ w.mT, (2, 3, 70, 32), (3, 40, 32)),
    "both_broadcast": (lambda x, w: x @ w.mT, (2, 1, 70, 32), (3, 40, 32)),
}


@pytest.mark.parametrize("name", CASES)
def test_no_operand_is_copied(device, name):
    function, *shapes = CASES[name]
    assert_one_gemm(check(device, function, *arrays(*shapes), config=PINGPONG))


@pytest.mark.parametrize(
    ("arch", "config"),
    [
        ("sm_80", AMPERE),
        pytest.param("sm_90a", COOPERATIVE, marks=pytest.mark.exhaustive),
        pytest.param("sm_90a", SWAPPED, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_under_other_tiles(arch, config):
    function, *shapes = CASES["grouped_query"]
    with open_device(arch) as device:
        assert_one_gemm(check(device, function, *arrays(*shapes), config=config))


@pytest.mark.exhaustive
def test_with_pairs(device):
    assert_one_gemm(check(device, gated, *arrays((2, 3, 70, 32), (3, 80, 32)), config=PINGPONG))
