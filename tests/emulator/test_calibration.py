"""Stock CUTLASS kernels, with Params from CUTLASS's own host code, must run right."""

import ctypes
import functools
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from cutlass_fuse.compiler import cache, toolchain
from cutlass_fuse.compiler.nvrtc_program import compile_program
from cutlass_fuse.emulator import Device, EmulatorError
from support.host_cutlass import host_library

MODES = ["late", "early", "shuffled"]
ELEMENTS = {
    "cutlass::bfloat16_t": ml_dtypes.bfloat16,
    "cutlass::half_t": np.float16,
    "cutlass::float_e4m3_t": ml_dtypes.float8_e4m3fn,
    "cutlass::float_e5m2_t": ml_dtypes.float8_e5m2,
    "int8_t": np.int8,
    "float": np.float32,
}


@dataclass(frozen=True)
class Stock:
    element: str = "cutlass::bfloat16_t"
    accumulator: str = "float"
    layout_a: str = "RowMajor"
    layout_b: str = "ColumnMajor"
    tile: str = "_128, _64, _64"
    cluster: str = "_2, _1, _1"
    mainloop: str = "KernelTmaWarpSpecializedCooperative"
    epilogue: str = "TmaWarpSpecializedCooperative"
    scheduler: str = "PersistentScheduler"
    stages: str = "StageCount<3>"

    @property
    def source(self):
        defines = "".join(f"#define {name.upper()} {text}\n" for name, text in vars(self).items())
        return defines + Path(__file__).with_name("stock_gemm.cuh").read_text()


# One kernel that covers the most: multicast, both majors, and sums passed between blocks.
STREAM_K = Stock(layout_b="RowMajor", scheduler="StreamKScheduler")
PINGPONG = {"mainloop": "KernelTmaWarpSpecializedPingpong", "epilogue": "TmaWarpSpecialized"}
OTHERS = {
    "pingpong": Stock("cutlass::half_t", layout_a="ColumnMajor", cluster="_1, _2, _1", **PINGPONG),
    "e4m3": Stock("cutlass::float_e4m3_t", tile="_128, _64, _128", cluster="_2, _2, _1"),
    "e5m2": Stock("cutlass::float_e5m2_t", tile="_64, _64, _64", **PINGPONG),
    "int8": Stock("int8_t", "int32_t", tile="_128, _32, _32"),
    "tf32": Stock("float", tile="_256, _64, _32"),
    "tf32 from registers": Stock(
        "float",
        layout_a="ColumnMajor",
        tile="_128, _64, _32",
        stages="StageCountAutoCarveout<100000>",
    ),
}


@functools.cache
def ptx_of(stock):
    def make():
        includes = [f"-I{directory}" for directory in toolchain.include_directories()]
        options = ["-arch=compute_90a", *toolchain.NVRTC_FLAGS, *includes]
        compiled, text = compile_program(toolchain.nvrtc_library(), stock.source, options, {})
        assert compiled, text[:4000]
        return text.encode()

    return cache.cached("stock", repr([toolchain.versions(), stock.source]), make).decode()


def run(stock, ptx, mode, m, n, k, batch):
    """D, its reference and the workspace. Small integers make every sum exact."""
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-2, 3, (batch, *shape)) for shape in ((m, k), (k, n), (m, n)))
    stored = [
        (x if layout == "RowMajor" else x.mT).astype(ELEMENTS[stock.element], order="C")
        for x, layout in ((a, stock.layout_a), (b, stock.layout_b))
    ]
    d, workspace = np.full(c.shape, np.nan, np.float16), np.zeros(1 << 20, np.uint8)
    tensors = [*stored, c.astype(np.float16), d, workspace]
    device = Device(mode=mode)
    params, launch = ctypes.create_string_buffer(4096), (ctypes.c_int64 * 7)()
    host_library(stock.source).build_params(
        (ctypes.c_int * 5)(m, n, k, batch, device.sm_count),
        (ctypes.c_void_p * 5)(*[tensor.ctypes.data for tensor in tensors]),
        ctypes.c_float(0.5),
        ctypes.c_float(2),
        params,
        launch,
    )
    *grid, threads, shared_bytes, params_bytes, workspace_bytes = launch
    cluster = tuple(int(extent.strip(" _")) for extent in stock.cluster.split(","))
    with device.mapped(*tensors[:4], workspace[:workspace_bytes]):
        parameters = [params.raw[:params_bytes]]
        device.launch(
            device.load(ptx), "stock", tuple(grid), threads, cluster, shared_bytes, parameters
        )
    return d, 0.5 * (a.astype(float) @ b.astype(float)) + 2 * c, workspace


@pytest.mark.parametrize("mode", MODES)
def test_stream_k(mode):
    d, expected, workspace = run(STREAM_K, ptx_of(STREAM_K), mode, 200, 136, 2056, 1)
    np.testing.assert_array_equal(d, expected)
    assert workspace.any(), "no tile was split between blocks"


@pytest.mark.parametrize("mode", MODES)
def test_many_ragged_tiles_in_a_batch(mode):
    d, expected, _ = run(STREAM_K, ptx_of(STREAM_K), mode, 328, 136, 264, 2)
    np.testing.assert_array_equal(d, expected)


@pytest.mark.parametrize(
    "opcode",
    [
        "bar.sync",
        "barrier.cluster",
        "cp.async.bulk.wait_group",
        "fence.proxy.async",
        "wgmma.wait_group",
    ],
)
def test_a_kernel_without_its_synchronisation_fails(opcode):
    broken = ptx_of(STREAM_K).replace(opcode, f"// {opcode}")
    with pytest.raises((EmulatorError, AssertionError)):
        np.testing.assert_array_equal(*run(STREAM_K, broken, "late", 328, 136, 264, 2)[:2])


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", OTHERS)
def test_other_kernels(name, mode):
    d, expected, _ = run(OTHERS[name], ptx_of(OTHERS[name]), mode, 328, 136, 528, 2)
    np.testing.assert_array_equal(d, expected)
