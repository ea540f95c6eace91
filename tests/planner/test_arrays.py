"""Lists of tensors share their launches, whatever the items' sizes."""

import cutlass_fuse as cf
from support.programs import arrays, operands
from support.reference import exact, matches


def layer(x, w, b, residual):
    y = cf.relu(x @ w.T + b) + residual
    return y, y.amax(-1)


def test_items_of_any_size_run_in_one_gemm_launch(device):
    sizes = [(1, 72), (5, 136), (130, 8), (0, 16), (70, 264), (1, 200)]
    items = [(*operands(m, n), *arrays((n,), (m, n))) for m, n in sizes]
    results = device.run(cf.fuse(layer), *map(list, zip(*items, strict=True)))
    for item, y, largest in zip(items, *results, strict=True):
        x, w, b, residual = map(exact, item)
        expected = (x @ w.T + b).clip(0) + residual
        assert matches(y, expected)
        assert matches(largest, expected.max(-1))
    assert [kernel.name for kernel in device.launches].count("gemm") == 1
