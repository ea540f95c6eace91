"""CUTLASS's own host code, built with g++, as the reference for what a kernel's Params hold."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from cutlass_fuse.compiler import cache, toolchain
from support.driver_types import ENCODE_TILED, encode_tiled

_PRELUDE = """
#include <cstdint>
#include <cstdlib>
// NVRTC aligns tensor maps to 64 bytes, and the host must lay Params out as it does.
#define alignas(bytes) alignas(64)
#include <cuda.h>
#undef alignas
// Device code is parsed here, though never run, and names these built-ins.
#include <device_launch_parameters.h>
void __syncthreads();
void __syncwarp(unsigned = ~0u);
template <class T> T __shfl_sync(unsigned, T, int, int = 32);
namespace cutlass::arch { int SmId(); }
// CuTe encodes tensor maps only if it takes the compiler for nvcc; wmma.h must not.
#include "cutlass/arch/wmma.h"
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0

#include <cstring>
#include <cuda_runtime_api.h>
// Workspaces are host memory here.
extern "C" cudaError_t cudaMemsetAsync(void* address, int byte, size_t count, cudaStream_t) {
  memset(address, byte, count);
  return cudaSuccess;
}
extern "C" cudaError_t cudaGetLastError() { return cudaSuccess; }
// The SM count must be given, as there is no device to ask.
extern "C" cudaError_t cudaGetDevice(int*) { abort(); }
extern "C" cudaError_t cudaDeviceGetAttribute(int*, cudaDeviceAttr, int) { abort(); }

extern "C" { decltype(&cuTensorMapEncodeTiled) encode_tiled; }
extern "C" __attribute__((visibility("hidden"))) CUresult cuTensorMapEncodeTiled(
    CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
    const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
    const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
    CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  return encode_tiled(map, type, rank, address, extents, strides, box, steps, interleave, swizzle,
                      promotion, fill);
}
"""
# -fpermissive lets device-only templates name CUDA's built-ins.
_FLAGS = ["-std=c++17", "-w", "-fpermissive", "-shared", "-fPIC", "-DNDEBUG"]
_FLAGS += ["-DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL"]


@ENCODE_TILED
def _encode(*arguments):
    encode_tiled(*arguments)
    return 0


@functools.cache
def host_library(source):
    """`source` as a loaded library. The tensor maps that it encodes are the emulator's."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "host.so")

        def build():
            includes = [f"-I{directory}" for directory in toolchain.include_directories()]
            command = ["g++", *_FLAGS, *includes, "-xc++", "-", "-o", path]
            child = subprocess.run(command, input=_PRELUDE + source, text=True, capture_output=True)
            assert not child.returncode, child.stderr[:4000]
            return path.read_bytes()

        key = repr([toolchain.versions(), _FLAGS, _PRELUDE, source])
        path.write_bytes(cache.cached("host", key, build))
        library = ctypes.CDLL(str(path), ctypes.RTLD_LOCAL)
    pointer = ctypes.c_void_p.in_dll(library, "encode_tiled")
    pointer.value = ctypes.cast(_encode, ctypes.c_void_p).value
    return library
