"""The passes of many items, in one launch."""

import numpy as np

import cutlass_fuse as cf
from support.programs import arrays
from support.reference import exact, matches


def test_items_of_different_sizes_share_a_launch(device):
    items = [arrays((rows, columns))[0] for rows, columns in [(3, 64), (90, 512), (40, 8)]]
    results = device.run(cf.fuse(lambda x: x - x.mean(-1, keepdim=True)), items)
    assert len(device.launches) == 1
    assert matches(results, [exact(x) - exact(x).mean(-1, keepdims=True) for x in items])


def test_each_item_has_its_own_last_block(device):
    items = [arrays((length,), dtype="f32")[0] for length in (70_001, 100_003)]
    results = device.run(cf.fuse(lambda x: x.amax()), items)
    assert len(device.launches) == 1
    np.testing.assert_array_equal(results, [x.max() for x in items])
