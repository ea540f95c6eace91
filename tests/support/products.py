"""Runs a GEMM under the plain visitor, with no frontend or planner: NumPy views in, sums out.

An operand is (batch, rows, k), or with runs (batch, runs, run, k). Its strides are kept.
"""

import ctypes
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from cutlass_fuse.compiler import build_gemm
from cutlass_fuse.dtypes import DType, as_dtype
from cutlass_fuse.gemm.array import array_launch, table_bytes
from cutlass_fuse.gemm.candidates import accepts, can_pair, check
from cutlass_fuse.gemm.params import gemm_launch, scratch_bytes
from cutlass_fuse.gemm.problem import GemmCoord, Matrix, Product
from cutlass_fuse.gemm.sources import extents
from cutlass_fuse.gemm.template import template_for
from cutlass_fuse.gemm.tiling import round_up, slices
from cutlass_fuse.launch import Buffer, Pointer
from cutlass_fuse.runtime import Executable
from support import plain_visitor


def described(m, n, k, dtype="bf16", batch=1, paired=False, **fields):
    """A product of K-major operands that have no data."""
    dtype = as_dtype(dtype)
    stride = round_up(k, 16)
    base = Pointer(Buffer("operand", dtype, "input", 0, 256, 0))
    a, b = (Matrix(base, stride, 1, rows * stride) for rows in (m, n))
    return Product(GemmCoord(m, n, k), batch, a, (b,) * (1 + paired), **fields)


def operand(rows, k, dtype="bf16", batch=1, k_major=True, seed=0):
    """Small integers, whose sums are exact in any order, in a corner of a matrix of rubbish."""
    dtype = as_dtype(dtype)
    shape = (rows, k) if k_major else (k, rows)
    whole = np.full((batch, shape[0] + 1, round_up(shape[1], 16) + 16), 0x7F, np.uint8)
    whole = whole.repeat(dtype.itemsize, axis=-1).view(dtype.numpy)
    corner = whole[:, : shape[0], : shape[1]]
    low = 0 if dtype is DType.u8 else -4
    corner[...] = np.random.default_rng(seed).integers(low, 5, corner.shape)
    return corner if k_major else corner.mT


def expected(a, weights):
    """(batch, half, m, n) in float64."""
    a = a.astype(np.float64)
    flat = (w.astype(np.float64).reshape(w.shape[0], -1, w.shape[-1]) for w in weights)
    return np.stack([a @ w.mT for w in flat], axis=1)


class Bench:
    """The device memory of one launch."""

    def __init__(self, device):
        self.device, self.target, self.addresses = device.raw, device.target, []

    def pointer(self, array):
        low, high = byte_bounds(array)
        self.addresses.append(self.device.allocate(high - low))
        self.device.write(
            self.addresses[-1], np.frombuffer(ctypes.string_at(low, high - low), np.uint8)
        )
        slot = len(self.addresses) - 1
        return Pointer(Buffer("operand", as_dtype(array.dtype), "input", slot, 256, high - low))

    def matrix(self, array):
        batch, *outer, stride, k_stride = (step // array.itemsize for step in array.strides)
        runs = (array.shape[2], *outer) if outer else ()
        matrix = Matrix(self.pointer(array), stride, k_stride, batch * (len(array) > 1), *runs)
        assert not accepts(matrix, array[0, ..., 0].size, array.shape[-1], len(array), self.target)
        return matrix

    def product(self, a, weights, config, offsets=None, **fields):
        n = sum(w[0, ..., 0].size for w in weights)
        product = Product(
            GemmCoord(a.shape[1], n, a.shape[2]),
            max(len(each) for each in (a, *weights)) if offsets is None else len(offsets),
            self.matrix(a),
            tuple(map(self.matrix, weights)),
            None if offsets is None else self.pointer(np.array(offsets, np.int32)),
            **fields,
        )
        assert len(weights) == 1 or not can_pair(product, self.target)
        check(config, product, self.target)
        return product

    def output(self, template, product, config):
        """The visitor's operands, and a function that reads what it stored."""
        batch = 1 if template.grouped else product.batch
        count = slices(product, config)
        shape = (batch, count, len(product.b), *extents(template, product))
        poison = np.full(shape, -1, np.int32).view(template.accumulator_dtype.numpy)
        out = self.pointer(poison)

        def read():
            data = self.device.read(self.addresses[out.buffer.slot], poison.nbytes)
            sums = data.view(poison.dtype).reshape(shape)
            return sums.mT if template.swap else sums

        return plain_visitor.operands(out, *shape[-2:]), read

    def run(self, binary, launch, workspace_bytes):
        """Gives the workspace's bytes afterwards."""
        kernels = [SimpleNamespace(binary=binary, launch=launch)]
        plan = SimpleNamespace(kernels=kernels, outputs=[], target=self.target, compile=list)
        workspace = self.pointer(np.full(workspace_bytes + 1, 0xFF, np.uint8))
        Executable(plan, self.device).run(self.addresses, 0)
        return self.device.read(self.addresses[workspace.buffer.slot], workspace_bytes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for address in self.addresses:
            self.device.free(address)


def _workspace(nbytes):
    return Buffer("scratch", DType.u8, "workspace", 0, 256, nbytes)


def run_product(device, config, a, weights, offsets=None, **fields):
    """`.slices` is (batch, slice, half, m, n), `.sums` their total, and `.counters` CUTLASS's."""
    with Bench(device) as bench:
        product = bench.product(a, weights, config, offsets, **fields)
        template = template_for(product, config, device.target)
        binary = build_gemm(template, plain_visitor.source(template))
        operands, read = bench.output(template, product, config)
        scratch = _workspace(scratch_bytes(product, config, device.target))
        launch = gemm_launch(
            template, binary.layout, product, config, device.target, operands, scratch
        )
        workspace = bench.run(binary, launch, scratch.nbytes)
        counters = workspace[launch.zeroed[0].slot :].view(np.int32) if launch.zeroed else None
        return SimpleNamespace(slices=read(), sums=read().sum(axis=1), counters=counters)


def run_array(device, config, items):
    """The sums of each (a, weights), from one launch."""
    with Bench(device) as bench:
        products = [bench.product(*item, config, in_array=True) for item in items]
        template = template_for(products[0], config, device.target)
        binary = build_gemm(template, plain_visitor.source(template))
        blocks, reads = zip(
            *(bench.output(template, each, config) for each in products), strict=True
        )
        table = _workspace(table_bytes(len(items), len(blocks[0].data)))
        launch = array_launch(
            template, binary.layout, products, config, device.target, blocks, table
        )
        bench.run(binary, launch, table.nbytes)
        return [read().sum(axis=1) for read in reads]
