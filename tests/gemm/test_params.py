"""What Python packs, against what CUTLASS's host code gives for the same launch."""

import ctypes
import struct
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from cutlass_fuse.compiler import build_gemm
from cutlass_fuse.dtypes import DType
from cutlass_fuse.emulator import tensor_map
from cutlass_fuse.gemm.packing import fast_divmod, fast_divmod_u64
from cutlass_fuse.gemm.params import gemm_launch, scratch_bytes
from cutlass_fuse.gemm.scheduler import serial_slices
from cutlass_fuse.gemm.target import target_for
from cutlass_fuse.gemm.template import template_for
from cutlass_fuse.gemm.tiling import raster
from cutlass_fuse.launch import Block, Buffer, TensorMap
from support import configs, plain_visitor
from support.host_cutlass import host_library
from support.products import described

H100 = target_for("sm_90a")
SCRATCH = Buffer("scratch", DType.u8, "workspace", 256, 256, 2**60)


class Answer(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_longlong * 3),
        ("workspace_bytes", ctypes.c_longlong),
        ("params", ctypes.c_ubyte * 512),
        ("offsets", ctypes.c_int * 32),
    )


@pytest.fixture(scope="module")
def host():
    """The library, and for each scheduler the device's layout and its fields' offsets."""
    schedulers, lines = {}, []
    for name, config in (("PERSISTENT", configs.PINGPONG), ("STREAM_K", configs.STREAM_K)):
        template = template_for(described(8, 8, 8), config, H100)
        layout = build_gemm(template, plain_visitor.source(template)).layout
        prefix = "Scheduler_"
        fields = {key[len(prefix) :]: at for key, at in layout.items() if key.startswith(prefix)}
        lines.append(f"#define {name}_FIELDS " + " ".join(f"FIELD({each})" for each in fields))
        schedulers[config.reduces_in_kernel] = layout, fields
    source = "\n".join([*lines, Path(__file__).with_name("host_params.cpp").read_text()])
    return SimpleNamespace(library=host_library(source), schedulers=schedulers)


def field_bytes(name):
    """Without the padding at a field's end."""
    if name.startswith("divmod_cluster_shape"):
        return 12
    if name.startswith(("divmod_k_tiles", "divmod_tiles", "divmod_splits")):
        return 12
    if name.startswith("divmod"):
        return 24
    return 8 if name.endswith(("per_problem_", "workspace_")) else 4


def random_launch(generator, split):
    m, n, k = (int(2 ** generator.uniform(0, top)) for top in (15, 15, 14))
    product = described(m, n, k, batch=int(generator.choice([1, 1, 3])))
    config = replace(
        configs.COOPERATIVE,
        cluster=[(1, 1), (2, 1), (1, 2), (2, 2)][generator.integers(4)],
        swizzle=int(generator.choice([1, 2, 4, 8])),
        raster=str(generator.choice(["auto", "m", "n"])),
        split=split or "serial",
        split_k=int(generator.integers(2, 9)) if split == "serial" else 1,
    )
    return product, config, replace(H100, sm_count=int(generator.choice([4, 114, 132])))


@pytest.mark.parametrize("split", [None, "serial", "stream"])
def test_scheduler_params_and_grid(host, split):
    layout, fields = host.schedulers[split is not None]
    generator = np.random.default_rng(0)
    really_split = 0
    for _ in range(400):
        product, config, target = random_launch(generator, split)
        template = template_for(product, config, target)
        launch = gemm_launch(template, layout, product, config, target, Block(b""), SCRATCH)
        query = [
            *product.size,
            product.batch,
            *(config.m, config.n, 64, *config.cluster),
            *(target.sm_count, target.resident_clusters(config.cluster[0] * config.cluster[1])),
            1 << raster(product, config)[1],
            ("auto", "m", "n").index(config.raster),
            serial_slices(product, config, target),
            {None: 0, "serial": 2, "stream": 3}[split],
        ]
        answer = Answer()
        host.library.schedule((ctypes.c_int * len(query))(*query), ctypes.byref(answer))

        assert launch.grid == tuple(answer.grid), (product.size, config)
        packed = launch.parameters[0].data[layout["Arguments_scheduler"] :]
        for (name, offset), host_offset in zip(fields.items(), answer.offsets, strict=False):
            wanted = bytes(answer.params)[host_offset:][: field_bytes(name)]
            assert packed[offset:][: len(wanted)] == wanted, (name, product.size, config)
        assert scratch_bytes(product, config, target) == answer.workspace_bytes
        for counters in launch.zeroed:
            assert counters.slot + counters.nbytes == SCRATCH.slot + answer.workspace_bytes
            really_split += 1
    assert really_split > 50 or split is None


@pytest.mark.parametrize("k_major", [True, False])
def test_tensor_maps(host, k_major):
    product = described(304, 520, 208, batch=3)
    if not k_major:
        a, b = (
            replace(matrix, stride=1, k_stride=rows)
            for matrix, rows in ((product.a, 304), (product.b[0], 520))
        )
        product = replace(product, a=a, b=(b,))
    config, (layout, _) = configs.COOPERATIVE, host.schedulers[False]
    launch = gemm_launch(
        template_for(product, config, H100), layout, product, config, H100, Block(b"")
    )
    ours = [patch for _, patch in launch.parameters[0].patches if isinstance(patch, TensorMap)]

    maps = ctypes.create_string_buffer(256)
    sizes = (
        (ctypes.c_longlong * 5)(rows, 208, 3, 208 if k_major else rows, rows * 208)
        for rows in (304, 520)
    )
    host.library.tensor_maps(k_major, *sizes, maps)
    for mine, start in zip(ours, (0, 128), strict=True):
        stock = tensor_map.decode(maps.raw[start : start + 128])
        assert (mine.extents, mine.box) == (stock.extents, stock.box)
        assert mine.swizzle == 16 << stock.swizzle
        assert mine.strides == stock.strides[-2:]


def test_reciprocals_divide_every_tile_index_exactly():
    """FastDivmod as CUTLASS uses it, and FastDivmodU64 as `NarrowScheduler::quotient` does."""
    generator = np.random.default_rng(0)
    for divisor in {int(2**power) for power in generator.uniform(1.6, 30, 2000)}:
        _, multiplier, shift = struct.unpack("<iII", fast_divmod(divisor))
        _, wide, wide_shift, _ = struct.unpack("<QQII", fast_divmod_u64(divisor))
        last = (2**31 - 1) // divisor * divisor
        for index in (0, divisor - 1, divisor, last - 1, last, 2**31 - 1):
            assert index * multiplier >> 32 + shift == index // divisor
            scaled = index * ((wide >> 32) + 1) >> 32 if wide else index
            assert scaled >> wide_shift == index // divisor
