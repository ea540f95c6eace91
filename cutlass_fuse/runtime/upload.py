"""Puts a table on the device by passing it to a kernel by value.

The driver copies a kernel's parameters when it is launched or captured. A copy from host memory
would instead be read again on each replay of a graph, and may make the host wait for the stream.
"""

import struct
from collections.abc import Iterator
from functools import cache

from cutlass_fuse.compiler import Binary, build_kernel
from cutlass_fuse.gemm.tiling import ceil_div
from cutlass_fuse.launch import Block, Buffer, Launch, Pointer, TensorMap

# Bytes in one launch. Large parameters are slower to launch, and end at 32764 bytes.
SMALL, LARGE = 3840, 32512
# Tensor maps are aligned to half their size, so they alone can straddle a cut.
_TENSOR_MAP_BYTES = 128
_THREADS = 256

_SOURCE = """\
struct alignas(16) Table {{ unsigned char bytes[{capacity}]; }};

extern "C" __global__ void upload(const __grid_constant__ Table table, unsigned char* destination,
                                  int size) {{
  const int word = blockIdx.x * blockDim.x + threadIdx.x, start = 16 * word;
  if (start + 16 <= size) {{
    reinterpret_cast<uint4*>(destination)[word] = reinterpret_cast<const uint4*>(table.bytes)[word];
  }} else {{
    for (int byte = start; byte < size; ++byte) destination[byte] = table.bytes[byte];
  }}
#if __CUDA_ARCH__ >= 900
  // TMA reads tensor maps through a proxy of their own. The GEMM runs the matching acquire.
  asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory");
#endif
}}
"""


@cache
def upload_binary(capacity: int, arch: str) -> Binary:
    return build_kernel(_SOURCE.format(capacity=capacity), arch)


def upload_launches(buffer: Buffer, table: Block, arch: str) -> Iterator[tuple[Binary, Launch]]:
    """The launches that leave `table` in `buffer`."""
    maps = {offset for offset, field in table.patches if isinstance(field, TensorMap)}
    start = 0
    while start < len(table.data):
        capacity = SMALL if len(table.data) - start <= SMALL else LARGE
        end = start + capacity
        if end - _TENSOR_MAP_BYTES // 2 in maps:
            end -= _TENSOR_MAP_BYTES // 2
        data = table.data[start:end]
        patches = tuple((at - start, field) for at, field in table.patches if start <= at < end)
        parameters = (
            Block(data.ljust(capacity, b"\0"), patches),
            Block(bytes(8), ((0, Pointer(buffer, start)),)),
            Block(struct.pack("<i", len(data))),
        )
        grid = (ceil_div(len(data), 16 * _THREADS), 1, 1)
        yield upload_binary(capacity, arch), Launch(grid, _THREADS, (1, 1, 1), 0, parameters)
        start = end
