"""Hand-built epilogues, run as compiled GEMMs beside a NumPy model of what they mean.

They reach each path of the visitor on purpose, whatever the planner would choose.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from cutlass_fuse.compiler import build_gemm
from cutlass_fuse.dtypes import DType, as_dtype
from cutlass_fuse.emitters.visitor import emit_visitor
from cutlass_fuse.gemm.params import gemm_launch
from cutlass_fuse.gemm.problem import GemmCoord, Matrix, Product
from cutlass_fuse.gemm.template import template_for
from cutlass_fuse.ir import ops, program
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.index import Index, Lookup, Role, Variable
from cutlass_fuse.ir.nodes import Val
from cutlass_fuse.launch import Buffer, Pointer
from cutlass_fuse.runtime import Executable
from support.reference import exact, matches

K = 16
UNTOUCHED = 3  # what outputs hold before the kernel runs; every dtype but bool has it


def finite_maximum(x):
    largest = np.finfo(np.float32).max
    return np.clip(np.fmax.reduce(x, axis=None, initial=-np.inf), -largest, largest)


REDUCTIONS = {
    "sum": lambda x: [x.sum()],
    "amax": lambda x: [x.max()],
    "amin": lambda x: [x.min()],
    "argmax": lambda x: [x.max(), x.argmax()],
    "argmin": lambda x: [x.min(), x.argmin()],
    "logsumexp": lambda x: [np.logaddexp.reduce(x, axis=None)],
    "sumexp": lambda x: [peak := finite_maximum(x), np.exp(x - peak).sum()],
    "deviation": lambda x: [x.size, x.mean(), x.var() * x.size],
}


def run_kernel(device, binary, launch, memory):
    """`memory` gives each input slot's buffer its contents. Returns them after the launch."""
    raw = device.raw
    kernel = SimpleNamespace(binary=binary, launch=launch)
    plan = SimpleNamespace(kernels=[kernel], outputs=(), target=device.target, compile=lambda: None)
    starts = {buffer: raw.allocate(buffer.nbytes + buffer.alignment % 16) for buffer in memory}
    addresses = {buffer: start + buffer.alignment % 16 for buffer, start in starts.items()}
    try:
        for buffer, values in memory.items():
            raw.write(addresses[buffer], values.view(np.uint8))
        Executable(plan, raw).run([*addresses.values(), 0], 0)
        return {
            buffer: raw.read(address, buffer.nbytes).view(buffer.dtype.numpy)
            for buffer, address in addresses.items()
        }
    finally:
        for start in starts.values():
            raw.free(start)


@dataclass
class Element:
    """A scalar of the program, and its value at each (batch, row, column)."""

    bench: "Bench"
    scalar: Val
    values: np.ndarray

    def apply(self, op, reference, *others):
        dtype = self.scalar.dtype.compute
        others = [x if isinstance(x, Element) else self.bench.constant(x, dtype) for x in others]
        scalar = self.bench.builder.pointwise(op, self.scalar, *(x.scalar for x in others))
        with np.errstate(all="ignore"):
            return Element(self.bench, scalar, reference(self.values, *(x.values for x in others)))

    def __add__(self, other):
        return self.apply(ops.ADD, np.add, other)

    def __sub__(self, other):
        return self.apply(ops.SUB, np.subtract, other)

    def __mul__(self, other):
        return self.apply(ops.MUL, np.multiply, other)

    def __gt__(self, other):
        return self.apply(ops.GT, np.greater, other)

    def sin(self):
        return self.apply(ops.SIN, np.sin)

    def fold(self, kind, columns):
        """Reduced over each run of `columns`, and repeated along it."""
        values = np.broadcast_to(self.values, self.bench.shape)
        results = np.empty(values.shape)
        for batch, row in np.ndindex(values.shape[:2]):
            for start in range(0, values.shape[2], columns):
                run = (batch, row, slice(start, start + columns))
                results[run] = REDUCTIONS[kind](values[run])[-1]
        expr = program.TileFold(kind, columns, inputs=(self.scalar,))
        return Element(self.bench, self.bench.builder.define(expr, self.scalar.dtype), results)

    def to(self, dtype):
        dtype = as_dtype(dtype)
        values = self.values.astype(dtype.numpy)
        values = exact(values) if dtype.kind == "float" else values
        return Element(self.bench, self.bench.builder.cast(self.scalar, dtype), values)


class Bench:
    """A product of small integers, so that sums are exact and ties are common.

    `n` counts pairs if `paired`; they come from one weight if also `adjacent`.
    Loads, stores and reductions go to the latest section, which at
    first is all the columns. Each buffer has exactly the size that its address reaches.
    """

    def __init__(
        self, m, n, batch=1, paired=False, adjacent=False, offsets=None, dtype="bf16", seed=0
    ):
        self.random = np.random.default_rng(seed)
        self.builder = IrBuilder()
        self.memory = {}  # the contents before the run, by buffer
        self.expected = {}
        self.ignored = {}  # masks of the expected values that may be anything
        self.lookups = {}
        self.variables = [Variable(Role.BATCH, batch), Variable(Role.ROW, m), None]
        self.batch, self.row = map(Index.of, self.variables[:2])
        self.sections = []

        groups = batch if offsets is None else len(offsets)
        x = self.random.integers(-2, 3, (batch, m, K))
        weights = [self.random.integers(-2, 3, (groups, n, K)) for _ in range(1 + paired)]
        self.halves = [x @ w.swapaxes(1, 2) for w in weights]
        self.adjacent = adjacent
        if adjacent:
            weights = [np.stack(weights, 2).reshape(groups, 2 * n, K)]
        a, *b = (
            Matrix(Pointer(self.buffer(each, dtype)), K, 1, each[0].size) for each in (x, *weights)
        )
        table = None
        if offsets is not None:
            group = np.searchsorted(offsets, np.arange(m), side="right")
            self.halves = [half[group, np.arange(m)][None] for half in self.halves]
            table = Pointer(self.buffer(np.array(offsets), "i32"))
        self.product = Product(GemmCoord(m, n * (1 + paired), K), groups, a, tuple(b), table)
        self.section(0, n)

    def buffer(self, values, dtype, alignment=16):
        dtype = as_dtype(dtype)
        values = np.ascontiguousarray(values).astype(dtype.numpy).ravel()
        buffer = Buffer("data", dtype, "input", len(self.memory), alignment, values.nbytes)
        self.memory[buffer] = values
        return buffer

    def section(self, start, extent):
        self.variables[2] = Variable(Role.COLUMN, extent)
        self.column = Index.of(self.variables[2])
        self.sections.append(program.Section(start, self.variables[2]))
        self.shape = tuple(variable.extent for variable in self.variables)
        held = DType.i32 if self.product.a.base.buffer.dtype.kind == "int" else DType.f32
        self.acc, *others = (
            Element(
                self,
                self.builder.define(program.Accumulator(number), held),
                half[..., start : start + extent].astype(float if held is DType.f32 else int),
            )
            for number, half in enumerate(self.halves)
        )
        self.other = others[0] if others else None

    def rows(self, stride=None):
        """The address in a row-major (batch, row, column) tensor."""
        stride = stride or self.shape[2]
        return (self.batch * self.shape[1] + self.row) * stride + self.column

    def evaluate(self, index):
        total = np.full(self.shape, index.constant)
        for (source, divisor, extent), scale in index.terms:
            if isinstance(source, Variable):
                values = np.indices(self.shape, sparse=True)[source.role]
            else:
                values = (
                    self.evaluate(source) if isinstance(source, Index) else self.lookups[source]
                )
            total = total + values // divisor % extent * scale
        return total

    def _looked_up(self, index):
        return tuple(each.value for each in index.sources() if isinstance(each, Lookup))

    def constant(self, value, dtype):
        return Element(self, self.builder.constant(value, dtype), np.array(value))

    def position(self, index):
        expr = program.Position(index, inputs=self._looked_up(index))
        return Element(self, self.builder.define(expr, DType.i64), self.evaluate(index))

    def lookup(self, element, extent):
        source = Lookup(element.scalar, extent)
        self.lookups[source] = element.values
        return Index.of(source)

    def load(self, address, dtype="bf16", values=None, alignment=16):
        places, dtype = self.evaluate(address), as_dtype(dtype)
        if values is None:
            low = 0 if dtype in (DType.u8, DType.bool) else -4
            values = self.random.integers(low, 5, places.max() + 1)
        buffer = self.buffer(values, dtype, alignment)
        expr = program.Load(buffer, address, inputs=self._looked_up(address))
        held = self.memory[buffer][places]
        held = exact(held) if dtype.kind == "float" else held
        return Element(self, self.builder.define(expr, dtype), held)

    def output(self, size, dtype, alignment=16):
        buffer = self.buffer(np.full(size, UNTOUCHED), dtype, alignment)
        self.expected[buffer] = exact(self.memory[buffer])
        return buffer

    def store(self, address, *elements, dtype="bf16", alignment=16, into=None):
        """`into` is an output, or a loaded element whose memory is overwritten."""
        places = self.evaluate(address)
        buffer = into.scalar.definition.buffer if isinstance(into, Element) else into
        # A little more than is written, so that a store past the end shows.
        buffer = buffer or self.output(places.max() + 20, dtype, alignment)
        expected = self.expected.setdefault(buffer, exact(self.memory[buffer]))
        for offset, element in enumerate(elements):
            expected[places + offset] = np.broadcast_to(element.values, self.shape)
        scalars = tuple(element.scalar for element in elements)
        self.sections[-1].stores.append(program.Store(buffer, address, scalars))

    def reduce(self, kind, element, rows, columns):
        """Over cells of `rows` by `columns`, whose results are stored in row-major order."""
        counts = (self.shape[0], -(-self.shape[1] // rows), -(-self.shape[2] // columns))
        held = element.scalar.dtype.compute
        dtypes = {"argmax": [held, "i32"], "argmin": [held, "i32"]}
        dtypes |= {"sumexp": [held] * 2, "deviation": [held] * 3}
        fields = [self.output(np.prod(counts) + 4, each) for each in dtypes.get(kind, [held])]
        values = np.broadcast_to(element.values, self.shape)
        for number, (batch, i, j) in enumerate(np.ndindex(counts)):
            cell = values[batch, i * rows : (i + 1) * rows, j * columns : (j + 1) * columns]
            with np.errstate(all="ignore"):
                results = REDUCTIONS[kind](cell)
            if kind.startswith("arg"):
                results[1] += i * rows if rows > 1 else j * columns
            for field, result in zip(fields, results, strict=True):
                self.expected[field][number] = result
        address = (self.batch * counts[1] + divmod(self.row, rows)[0]) * counts[2]
        address += divmod(self.column, columns)[0]
        partial = program.Partial(kind, element.scalar, rows, columns, address, tuple(fields))
        self.sections[-1].partials.append(partial)

    def visitor(self, config, target):
        sections = [section for section in self.sections if section.stores or section.partials]
        epilogue = program.Epilogue(*self.variables[:2], sections, self.adjacent)
        return emit_visitor(epilogue, template_for(self.product, config, target))

    def check(self, device, config, edit=None):
        """Runs the kernel, compares every output in whole, and returns the visitor's text."""
        target = device.target
        template = template_for(self.product, config, target)
        source, operands = self.visitor(config, target)
        binary = build_gemm(template, edit(source) if edit else source)
        launch = gemm_launch(template, binary.layout, self.product, config, target, operands)
        results = run_kernel(device, binary, launch, self.memory)
        for buffer, expected in self.expected.items():
            kept = ~self.ignored.get(buffer, np.zeros(expected.size, bool))
            assert matches(results[buffer][kept], expected[kept])
        return source
