"""What a step reads and writes, loop by loop."""

import math
from dataclasses import dataclass, field

from cutlass_fuse.ir import program
from cutlass_fuse.ir.index import Index
from cutlass_fuse.ir.nodes import Expr, Val, exprs_for
from cutlass_fuse.launch import Buffer
from cutlass_fuse.planner.schedule import GemmStep, Step


@dataclass
class Loop:
    """One section of an epilogue, or one pass."""

    stores: list[program.Store]
    partials: list[program.Partial] = field(default_factory=list)
    row_stores: list[program.Store] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.all_stores = self.stores + self.row_stores
        results: list[Val] = [value for store in self.all_stores for value in store.values]
        self.exprs: list[Expr] = exprs_for(results + [each.value for each in self.partials])
        self.loads = [expr for expr in self.exprs if isinstance(expr, program.Load)]

    def reads_only_where_it_writes(self, source: Buffer, target: Buffer) -> bool:
        """Whether an element of `source` is read only by the thread that writes it in `target`."""
        stores = [store for store in self.stores or self.row_stores if store.buffer is target]
        folds = [expr.output for expr in self.exprs if isinstance(expr, program.Fold)]
        return (
            len(stores) == 1
            and len(stores[0].values) == 1
            and all(
                load.address == stores[0].address for load in self.loads if load.buffer is source
            )
            and not any(
                isinstance(e, program.Load) and e.buffer is source for e in exprs_for(folds)
            )
        )


class Accesses:
    """The bytes that a step reads and writes in each buffer, each byte counted once."""

    def __init__(self, step: Step) -> None:
        self.operands: dict[Buffer, int] = {}  # read by the mainloop
        if isinstance(step, GemmStep):
            self.loops = [Loop(each.stores, each.partials) for each in step.epilogue.sections]
            product = step.product
            m, n, k = product.size
            for matrix, lines in ((product.a, m), *((b, n // len(product.b)) for b in product.b)):
                copies = product.batch if matrix.batch_stride else 1
                _count(self.operands, matrix.base.buffer, lines * k * copies)
            if product.offsets is not None:
                _count(self.operands, product.offsets.buffer, product.batch)
        else:
            self.loops = [
                Loop(each.stores, [], each.row_stores) for each in step.passes + step.tail
            ]
        self.read = dict(self.operands)
        self.written: dict[Buffer, int] = {}
        for loop in self.loops:
            for load in loop.loads:
                _count(self.read, load.buffer, _elements(load.address))
            for store in loop.all_stores:
                _count(self.written, store.buffer, _elements(store.address) * len(store.values))
            for partial in loop.partials:
                for buffer in partial.fields:
                    _count(self.written, buffer, _elements(partial.address))


def _elements(address: Index) -> int:
    return math.prod(digit.extent for digit, _ in address.terms)


def _count(totals: dict[Buffer, int], buffer: Buffer, elements: int) -> None:
    totals[buffer] = min(buffer.nbytes, totals.get(buffer, 0) + elements * buffer.dtype.itemsize)
