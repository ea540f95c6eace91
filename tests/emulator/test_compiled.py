"""What NVRTC makes of CUDA's own libraries: slow paths, tables, local memory and calls.

Architectures from sm_100 on go through a newer compiler, which writes different PTX.
"""

import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cutlass_fuse.compiler import toolchain
from cutlass_fuse.emulator import Device

CASES = {
    "sinf(x)": np.sin,
    "tanf(x)": np.tan,
    "expf(y)": lambda x, y: np.exp(y),
    "logf(x)": np.log,
    "powf(x, y)": np.power,
    "fmodf(x, y)": np.fmod,
    "atan2f(x, y)": np.arctan2,
    "cbrtf(x)": np.cbrt,
    "x / y": np.divide,
    "roundf(x)": lambda x, y: np.trunc(x + np.copysign(0.5, x)),
    "cos(double(x))": np.cos,
    "pow(double(x), double(y))": np.power,
    "log1p(double(x))": np.log1p,
    "rsqrt(double(x))": lambda x, y: 1 / np.sqrt(x),
    "(long long)(y * 1024) % 7": lambda x, y: np.fmod(np.trunc(y * 1024), 7),
    "float(__hmax(__half(y), __half(0)) * __half(2))": lambda x, y: 2 * y.astype("f2").clip(0),
}


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_cuda_math(arch):
    stores = "".join(f"out[{row} * 512 + i] = {case};" for row, case in enumerate(CASES))
    source = f"""
        #include <cuda_fp16.h>
        extern "C" __global__ void k(float* out, const float* xs, const float* ys) {{
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          float x = xs[i], y = ys[i];
          {stores}
        }}"""
    random = np.random.default_rng(0)
    x = (random.normal(size=512) * 10.0 ** random.uniform(-3, 12, 512)).astype("f4")
    x[:5] = 0, np.inf, np.nan, 1e38, -1
    y, out = random.uniform(-2.5, 2.5, 512).astype("f4"), np.zeros((len(CASES), 512), "f4")
    device = Device(arch)
    module = device.load(toolchain.compile_to_ptx(source, arch))
    with device.mapped(out, x, y):
        parameters = [struct.pack("Q", array.ctypes.data) for array in (out, x, y)]
        device.launch(module, "k", (4, 1, 1), 128, parameters=parameters)
    for result, (case, reference) in zip(out, CASES.items(), strict=True):
        with np.errstate(all="ignore"):
            operands = [x.astype(float), y.astype(float)][: getattr(reference, "nin", 2)]
            expected = reference(*operands).astype("f4")
        assert_allclose(result, expected, rtol=5e-7, atol=1e-44, err_msg=case)
