"""Launches the kernels of `emitters/checking.cuh`."""

import struct
from collections.abc import Sequence

import numpy as np

from cutlass_fuse.compiler import Binary, build_kernel
from cutlass_fuse.dtypes import DType
from cutlass_fuse.emitters.code import stored_type
from cutlass_fuse.gemm.tiling import ceil_div
from cutlass_fuse.launch import Block, Launch
from cutlass_fuse.runtime.device import Device, address_of, current

_THREADS = 256
_BLOCKS_PER_SM = 8
_BITS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "Count"}

_HEAD = '#include "checking.cuh"\nusing namespace cutfuse;\nusing Bits = {bits};\n'
_GATHER = """\
extern "C" __global__ void gather_sample(Bits* from, Count* offsets, Bits* to, Count size) {{
  gather(from, offsets, to, size);
}}
"""
_COMPARE = """\
extern "C" __global__ void compare_results(Bits* result, Bits* again, Bits* standard, Count* counts,
                                           Count size, float relative, float absolute) {{
  compare<{element}, Bits, {is_float}>(result, again, standard, counts, size, relative, absolute);
}}
"""


def _binary(kernel: str, dtype: DType, arch: str) -> Binary:
    words = {"element": stored_type(dtype), "is_float": int(dtype.kind == "float")}
    return build_kernel((_HEAD + kernel).format(bits=_BITS[dtype.itemsize], **words), arch)


def _launch(
    device: Device,
    stream: int,
    kernel: str,
    dtype: DType,
    addresses: Sequence[int],
    size: int,
    *numbers: float,
) -> None:
    arguments = [struct.pack("Q", word) for word in (*addresses, size)]
    arguments += [struct.pack("f", number) for number in numbers]
    blocks = min(ceil_div(size, _THREADS), _BLOCKS_PER_SM * device.target.sm_count)
    launch = Launch((blocks, 1, 1), _THREADS, (1, 1, 1), 0, tuple(map(Block, arguments)))
    held = [np.frombuffer(argument, np.uint8) for argument in arguments]
    binary = _binary(kernel, dtype, device.target.arch)
    enqueue = device.launcher(binary, launch, list(map(address_of, held)))
    with current(device):
        enqueue(stream)


def gather(
    device: Device, stream: int, dtype: DType, source: int, offsets: int, sample: int, size: int
) -> None:
    """`sample[i] = source[offsets[i]]`, for i below `size`."""
    _launch(device, stream, _GATHER, dtype, (source, offsets, sample), size)


def compare(
    device: Device,
    stream: int,
    dtype: DType,
    results: tuple[int, int, int],
    counts: int,
    size: int,
    tolerance: tuple[float, float],
) -> tuple[int, int]:
    """How many elements of the first result differ from the second's in any bit, and how many
    from the third's by more than a relative and an absolute `tolerance`. `counts` is 16 bytes."""
    device.fill(counts, 0, 16, stream)
    _launch(device, stream, _COMPARE, dtype, (*results, counts), size, *tolerance)
    repeated, close = device.read(counts, 16, stream).view(np.int64).tolist()
    return size - repeated, size - close
