"""Lets an `Array` item of one row run the code of its larger siblings, and so share their launch.

With one row, the row drops out of every address, and a tile looks like a vector. Its terms can be
put back with any stride, since the row is always 0.
"""

from dataclasses import replace

from cutlass_fuse.ir import program
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.cloner import IrCloner
from cutlass_fuse.ir.index import Index
from cutlass_fuse.ir.nodes import Expr, Val
from cutlass_fuse.planner.accesses import Loop


def with_rows_like(single: program.Epilogue, model: program.Epilogue) -> program.Epilogue:
    """`single`, with the row terms of each access that `model` has in the same position."""
    if _outline(single) != _outline(model):
        return single

    def like(address: Index, other: Index) -> Index:
        terms = [
            (d._replace(source=single.row), s) for d, s in other.terms if d.source is model.row
        ]
        return Index((*terms, *address.terms), address.constant)

    addresses: dict[Expr, Index] = {}

    def rewrite(builder: IrBuilder, expr: Expr, inputs: tuple[Val, ...]) -> Val | None:
        if not isinstance(expr, program.Load) or expr not in addresses:
            return None
        return builder.define(
            replace(expr, address=addresses[expr], inputs=inputs), expr.output.dtype
        )

    cloner = IrCloner(rewrite=rewrite)
    sections = []
    for own, other in zip(single.sections, model.sections, strict=True):
        loads = [Loop(each.stores, each.partials).loads for each in (own, other)]
        addresses.update((a, like(a.address, b.address)) for a, b in zip(*loads, strict=False))
        stores = [
            replace(a, address=like(a.address, b.address), values=tuple(cloner.clone_all(a.values)))
            for a, b in zip(own.stores, other.stores, strict=True)
        ]
        partials = [
            replace(a, address=like(a.address, b.address), value=cloner.clone(a.value))
            for a, b in zip(own.partials, other.partials, strict=True)
        ]
        sections.append(replace(own, stores=stores, partials=partials))
    return replace(single, sections=sections)


def _outline(epilogue: program.Epilogue) -> list[tuple[int, int]]:
    return [(len(section.stores), len(section.partials)) for section in epilogue.sections]
