"""Packs `Sources`: where a GEMM's operands are, as `emitters/*_sources.cuh` read them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from cutlass_fuse.dtypes import DType
from cutlass_fuse.gemm.packing import Packer, long
from cutlass_fuse.gemm.problem import Matrix, Nesting, Product
from cutlass_fuse.gemm.template import GemmTemplate, simplified
from cutlass_fuse.gemm.tiling import round_up
from cutlass_fuse.launch import TensorMap

_ONE_RUN = 2**31 - 1
_MAP_BYTES = 128
_ROW_BYTES = 128  # of a Hopper K tile


@dataclass(frozen=True, slots=True)
class _Side:
    """One of the matrices that the tensor cores read."""

    matrix: Matrix
    extent: int
    batch: int  # 1 when it is broadcast
    k_major: bool
    paired: bool
    tile: int  # its rows in one tile
    sharers: int  # CTAs of a cluster that need the same tile
    nesting: Nesting | None  # every side has one if any has

    @property
    def box_rows(self) -> int:
        """The rows of one TMA box: it holds whole runs, or lies within one."""
        if not self.k_major:
            return math.gcd(self.tile, 64)  # the swizzle atom
        if not self.paired:
            return self.tile // self.sharers
        run = self.matrix.run
        return self.tile if run == 0 or self.tile % run == 0 else math.gcd(run, self.tile)


def extents(template: GemmTemplate, product: Product) -> tuple[int, int]:
    """The rows and columns that the tensor cores see, with a pair counted once."""
    m, n = product.size.m, product.size.n // len(product.b)
    return (n, m) if template.swap else (m, n)


def _sides(template: GemmTemplate, product: Product) -> Iterator[_Side]:
    operands = (product.b, (product.a,)) if template.swap else ((product.a,), product.b)
    for matrices, extent, k_major, tile, sharers in zip(
        operands,
        extents(template, product),
        (template.a_k_major, template.b_k_major),
        (template.tile_rows, template.tile_columns),
        reversed(template.cluster),
        strict=True,
    ):
        shared_by_groups = template.grouped and matrices is not product.b
        for matrix in matrices:
            batch = product.batch if matrix.batch_stride and not shared_by_groups else 1
            paired = len(matrices) == 2
            nesting = matrix.nesting or (Nesting(1, batch, 0) if template.nested_batch else None)
            plain = simplified(matrix, extent)
            yield _Side(plain, extent, batch, k_major, paired, tile, sharers, nesting)


def _tensor_map(side: _Side, k: int) -> TensorMap:
    matrix, dtype = side.matrix, side.matrix.base.buffer.dtype
    depth = _ROW_BYTES // dtype.itemsize
    if not side.k_major and not side.paired:
        depth //= side.sharers
    run = matrix.run or side.extent
    box_run = min(matrix.run or side.box_rows, side.box_rows)
    # (extent, stride in elements, box) of each dimension
    dimensions = [(k, matrix.k_stride, depth), (run, matrix.stride, box_run)]
    if not side.k_major:
        dimensions.reverse()
    if side.paired:
        dimensions.append((side.extent // run, matrix.run_stride, side.box_rows // box_run))
    if side.nesting is None:
        dimensions.append((side.batch, matrix.batch_stride, 1))
    else:
        repeat, batch_run, stride = side.nesting
        runs = side.batch // (repeat * batch_run) if stride else 1
        dimensions += [(batch_run, matrix.batch_stride, 1), (runs, stride, 1)]

    strides, span = [], dimensions[0][0] * dtype.itemsize
    for extent, stride, _ in dimensions[1:]:
        # The stride of an extent of 1 is never used, but the driver still checks it.
        strides.append(stride * dtype.itemsize if extent > 1 else min(round_up(span, 16), 2**39))
        span = max(span, strides[-1] * extent)
    width = dimensions[0][2] * dtype.itemsize
    return TensorMap(
        matrix.base,
        dtype,
        extents=tuple(extent for extent, _, _ in dimensions),
        strides=tuple(strides),
        box=tuple(box for _, _, box in dimensions),
        swizzle=width if width > 16 else 0,
        round_to_tf32=dtype is DType.f32,
    )


def pack_sources(packer: Packer, start: int, template: GemmTemplate, product: Product) -> None:
    layout, k = packer.layout, product.size.k
    for index, side in enumerate(_sides(template, product)):
        matrix = side.matrix
        if side.paired:
            packer.fields("Sources", start, run=matrix.run or _ONE_RUN)
        if template.has_tma:
            packer.put(start + layout["Sources_maps"] + index * _MAP_BYTES, _tensor_map(side, k))
            packer.put(start + layout["Sources_batch_steps"] + index * 4, int(side.batch > 1))
            if side.paired:
                packer.fields("Sources", start, box_rows=side.box_rows)
            if side.nesting is not None:
                repeat, batch_run, run_stride = side.nesting
                for word, value in enumerate((repeat, batch_run, int(run_stride > 0)), 3 * index):
                    packer.put(start + layout["Sources_nestings"] + word * 4, value)
        else:
            size = matrix.base.buffer.dtype.itemsize
            stride, extent = (matrix.stride, side.extent) if side.k_major else (matrix.k_stride, k)
            nesting = side.nesting or Nesting(1, 1, 0)
            packer.fields(
                "Matrix",
                start + layout["Sources_matrices"] + index * layout["Matrix"],
                base=matrix.base,
                stride=long(stride * size if extent > 1 else 0),
                run_stride=long(matrix.run_stride * size if matrix.run else 0),
                batch_stride=long(matrix.batch_stride * size if side.batch > 1 else 0),
                batch_run_stride=long(nesting.run_stride * size),
                repeat=nesting.repeat,
                batch_run=nesting.run,
            )
    if not template.has_tma:
        rows, columns = extents(template, product)
        packer.fields("Sources", start, rows=rows, columns=columns, k=k)
