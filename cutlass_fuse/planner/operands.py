"""Finds the operands of a product in memory, and asks for a copy only where nothing else works."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from cutlass_fuse.dtypes import DType
from cutlass_fuse.gemm.legality import accepts, can_pair
from cutlass_fuse.gemm.problem import GemmCoord, Matrix, Nesting, Product
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.ir import nodes
from cutlass_fuse.ir.index import Index, Role, Variable
from cutlass_fuse.ir.nodes import MatmulOp, Val
from cutlass_fuse.launch import Pointer
from cutlass_fuse.planner.memory import Home, Memory, temporary
from cutlass_fuse.planner.notes import Notes
from cutlass_fuse.planner.views import Element, Place, is_too_deep, source_place

_LEAST_BATCH_ROWS = 64  # Shorter batch entries would leave their tiles mostly empty.


@dataclass(frozen=True)
class Operands:
    """A product, and the values that must have been written before it runs."""

    product: Product
    sources: tuple[Val, ...]


def _through_views(value: Val, place: Place) -> Iterator[Element]:
    yield value, place
    while isinstance(view := value.definition, nodes.ViewOp) and not is_too_deep(place):
        value, place = view.inputs[0], source_place(view, place)
        yield value, place


def _nested(address: Index, batch: Variable) -> tuple[int | None, Nesting | None]:
    """The batch stride and the nesting, if one digit of the batch or two neighbours give them."""
    match [term for term in address.terms if batch in Index((term,)).sources()]:
        case [(inner, stride)] if inner.source is batch:
            return stride, Nesting(inner.divisor, inner.extent, 0)
        case [(inner, stride), (outer, run_stride)] if (
            inner.source is outer.source is batch
            and outer.divisor == inner.divisor * inner.extent
            and outer.divisor * outer.extent == batch.extent
        ):
            return stride, Nesting(inner.divisor, inner.extent, run_stride)
    return None, None


class _Operand:
    """One side of a product, seen as batch entries of `lines` by `k` elements."""

    def __init__(
        self, value: Val, is_right: bool, lines: int | None = None, is_grouped: bool = False
    ) -> None:
        self.value = value
        self.is_right = is_right
        self.in_groups = is_grouped and not is_right
        self.may_nest = value.ndim == 3 and not is_grouped
        all_lines, depth = value.shape[-2:][:: -1 if is_right else 1]
        batches = all_lines // lines if lines else value.numel // (all_lines * depth)
        self.variables = (
            Variable(Role.ROW, lines or all_lines),
            Variable(Role.COLUMN, depth),
            Variable(Role.BATCH, batches),
        )
        line, k, batch = map(Index.of, self.variables)
        if lines:
            line += batch * lines
        self.place = (batch, *((k, line) if is_right else (line, k)))[-value.ndim :]

    def read(self, home: Home, place: Place, target: Target) -> Matrix | str:
        """The matrix, or why the kernel cannot read it from there."""
        address = home.address(place)
        strides = [address.stride(variable) for variable in self.variables]
        nesting = None
        if strides[2] is None and self.may_nest:
            strides[2], nesting = _nested(address, self.variables[2])
        if None in strides:
            return "its rows or batch entries are not evenly spaced"
        stride, k_stride, batch_stride = (each or 0 for each in strides)
        base = Pointer(home.buffer, address.constant * home.buffer.dtype.itemsize)
        matrix = Matrix(base, stride, k_stride, batch_stride, nesting=nesting)
        lines, k, batches = (variable.extent for variable in self.variables)
        return accepts(matrix, lines, k, batches, target, in_groups=self.in_groups) or matrix

    def find(self, memory: Memory, target: Target) -> tuple[Matrix, Val] | str:
        """Looks under the views for a place where the operand is, will be, or could be written."""
        reason = ""
        for value, place in _through_views(self.value, self.place):
            for home in memory.homes(value):
                found = self.read(home, place, target)
                if isinstance(found, Matrix):
                    return found, value
                reason = found
        if not memory.homes(value) and value.ndim and value.numel <= self.value.numel:
            home = temporary(value)
            found = self.read(home, place, target)
            if isinstance(found, Matrix):
                memory.demand(value, home)
                return found, value
        return reason

    def copy(self, memory: Memory, target: Target) -> tuple[Matrix, Val]:
        """A padded copy, along the axis that is already contiguous if the kernel reads that too."""
        *_, (source, place) = _through_views(self.value, self.place)
        along_lines = any(
            home.address(place).stride(self.variables[0]) == 1 for home in memory.homes(source)
        )
        for transposed in (self.is_right != along_lines, self.is_right):
            home = temporary(self.value, transposed)
            found = self.read(home, self.place, target)
            if isinstance(found, Matrix):
                break
        assert isinstance(found, Matrix)
        home.buffer.name = f"{source.label or 'operand'}_copy"
        memory.demand(self.value, home)
        return found, self.value

    def uneven_rows(self, memory: Memory) -> int | None:
        """The length of the runs of evenly spaced rows, as in `x[:, :-1]`."""
        *_, (source, place) = _through_views(self.value, self.place)
        row = self.variables[0]
        for home in memory.homes(source):
            for digit, _ in home.address(place).terms:
                if digit.source is row and digit.divisor >= _LEAST_BATCH_ROWS:
                    return None if row.extent % digit.divisor else digit.divisor
        return None


def locate(
    expr: MatmulOp, memory: Memory, target: Target, notes: Notes, in_array: bool
) -> Operands:
    """Settles where each operand of `expr` is read from."""
    a, b, *offsets = expr.inputs
    size = GemmCoord(a.shape[-2], b.shape[-1], a.shape[-1])
    batch = b.shape[0] if offsets else expr.output.numel // (size.m * size.n)
    is_plain = a.ndim == b.ndim == 2
    matrices, sources = [], []
    for value, is_right in ((a, False), (b, True)):
        operand = _Operand(value, is_right, is_grouped=bool(offsets))
        found = operand.find(memory, target)
        if isinstance(found, str) and is_plain and not operand.is_right and not in_array:
            rows = operand.uneven_rows(memory)
            again = _Operand(a, is_right=False, lines=rows).find(memory, target) if rows else ""
            if rows and not isinstance(again, str):
                found, batch, size = again, size.m // rows, size._replace(m=rows)
        if isinstance(found, str):
            if found:
                side = "right" if operand.is_right else "left"
                notes.add(expr, f"the {side} operand is copied first: {found}")
            found = operand.copy(memory, target)
        matrices.append(found[0])
        sources.append(found[1])
    pointer = None
    for value in offsets:
        homes = [home for home in memory.homes(value) if home.strides == (1,)]
        if not homes:
            homes.append(temporary(value))
            memory.demand(value, homes[0])
        pointer = Pointer(homes[0].buffer)
        sources.append(value)
    in_array = in_array and batch == 1 and not offsets
    left, right = matrices
    is_fast = expr.allow_tf32 if a.dtype is DType.f32 else expr.fast_accumulation
    product = Product(size, batch, left, (right,), pointer, is_fast, in_array)
    return Operands(product, tuple(sources))


def batch_rows(product: Product, rows: int, target: Target) -> Product | str:
    """The same product with each run of `rows` rows as a batch entry, or why that cannot be."""
    m, n, k = product.size
    a = replace(product.a, batch_stride=product.a.stride * rows)
    batched = replace(product, size=GemmCoord(rows, n, k), batch=m // rows, a=a)
    return accepts(a, rows, k, batched.batch, target) or batched


def batch_columns(product: Product, columns: int, target: Target) -> Product | str:
    """Likewise for runs of columns."""
    m, n, k = product.size
    b = replace(product.b[0], batch_stride=product.b[0].stride * columns)
    batched = replace(product, size=GemmCoord(m, columns, k), batch=n // columns, b=(b,))
    return accepts(b, columns, k, batched.batch, target) or batched


def pair_columns(product: Product, distance: int, target: Target) -> Product | str:
    """The product with columns `distance` apart in one thread, or why that cannot be."""
    (b,) = product.b
    offset = b.base.offset + distance * b.stride * b.base.buffer.dtype.itemsize
    if 2 * distance < product.size.n:
        b = replace(b, run=distance, run_stride=2 * distance * b.stride)
    second = replace(b, base=Pointer(b.base.buffer, offset))
    return _checked_pair(replace(product, b=(b, second)), target)


def pair_products(first: Product, second: Product, target: Target) -> Product | str:
    """Two products of one left operand as one, or why that cannot be."""
    if replace(first, b=second.b) != second:
        return "the two products differ in more than their weights"
    size = first.size._replace(n=2 * first.size.n)
    return _checked_pair(replace(first, size=size, b=first.b + second.b), target)


def _checked_pair(product: Product, target: Target) -> Product | str:
    _, n, k = product.size
    refusals = (accepts(half, n // 2, k, product.batch, target) for half in product.b)
    return next(filter(None, refusals), None) or can_pair(product, target) or product
