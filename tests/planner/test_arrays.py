"""Lists of tensors share their launches, whatever the items' sizes."""

import pytest

import cutlass_fuse as cf
from cutlass_fuse.compiler import build_kernel
from cutlass_fuse.emulator import RaceError
from cutlass_fuse.runtime import upload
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


@pytest.mark.emulated
def test_uploaded_tensor_maps_must_be_released(device, monkeypatch):
    def unfenced(capacity, arch):
        source = upload._SOURCE.format(capacity=capacity)
        return build_kernel(source.replace("fence.proxy.tensormap::generic.release.gpu;", ""), arch)

    monkeypatch.setattr(upload, "upload_binary", unfenced)
    items = [(*operands(m, 72), *arrays((72,), (m, 72))) for m in (5, 70)]
    with pytest.raises(RaceError, match="has not released"):
        device.run(cf.fuse(layer), *map(list, zip(*items, strict=True)))
