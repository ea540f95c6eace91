"""Slices the operands instead of the product, when the rest of it is of no use to anything."""

from dataclasses import replace

from cutlass_fuse.ir import nodes
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.cloner import IrCloner
from cutlass_fuse.ir.nodes import Expr, Fusion, Val
from cutlass_fuse.planner.graph import Graph
from cutlass_fuse.planner.views import under_reshapes


def hoist_slices(fusion: Fusion) -> Fusion:
    if not any(isinstance(expr, nodes.SliceOp) for expr in fusion.exprs):
        return fusion
    return _SliceHoister(fusion).cloner.clone_fusion(fusion)


class _SliceHoister:
    def __init__(self, fusion: Fusion) -> None:
        self._graph = Graph(fusion)
        self.cloner = IrCloner(rewrite=self._rewrite)

    def _rewrite(self, builder: IrBuilder, expr: Expr, inputs: tuple[Val, ...]) -> Val | None:
        if not isinstance(expr, nodes.SliceOp) or not expr.output.numel:
            return None
        chain = self._private_chain(expr)
        if chain is None:
            return None
        axis, copies = expr.axis, self.cloner.copies
        stop = expr.start + (expr.output.shape[axis] - 1) * expr.step + 1

        def cut(value: Val, axis: int = axis) -> Val:
            is_stretched = not value.shape or value.shape[axis] == 1
            return (
                value if is_stretched else builder.slice(value, axis, expr.start, stop, expr.step)
            )

        head, *rest = chain
        matmul = copies[under_reshapes(head)].definition
        assert matmul is not None
        a, b = matmul.inputs
        if axis == head.ndim - 1:
            b = cut(b, 1)
        else:
            a = cut(builder.reshape(a, (*head.shape[:-1], a.shape[1])))
            a = builder.reshape(a, (a.numel // a.shape[-1], a.shape[-1]))
        product = builder.define(
            replace(matmul, inputs=(a, b)), head.dtype, (a.shape[0], b.shape[1])
        )
        cuts = {head: builder.reshape(product, expr.output.shape)}
        for value in rest:
            assert value.definition is not None
            operands = tuple(cuts.get(x) or cut(copies[x]) for x in value.operands)
            builder.location = value.definition.location
            copy = replace(value.definition, inputs=operands)
            cuts[value] = builder.define(copy, value.dtype, expr.output.shape)
        return cuts[expr.inputs[0]]

    def _private_chain(self, expr: nodes.SliceOp) -> list[Val] | None:
        """A product, then the pointwise values from it to the slice, if nothing else uses them."""
        graph, (source,) = self._graph, expr.inputs
        if not graph.products_behind(source):
            return None
        latest = graph.products[graph.products_behind(source).bit_length() - 1]
        bit = graph.bit[latest.output]
        chain: set[Val] = set()
        pending = [source]
        while pending:
            value = pending.pop()
            if value not in chain and graph.products_behind(value) & bit:
                chain.add(value)
                if value is not latest.output:
                    pending.extend(value.operands)
        if any(operand.ndim != 2 for operand in latest.inputs):
            return None
        for value in chain:
            if value in graph.outputs or any(
                use is not expr and use.output not in chain for use in graph.uses(value)
            ):
                return None
        ordered = sorted(chain, key=lambda value: value.number)
        views = [value for value in ordered if under_reshapes(value) is latest.output]
        rest = ordered[len(views) :]
        elementwise = (nodes.Pointwise, nodes.CastOp)
        if any(not isinstance(v.definition, elementwise) for v in rest) or any(
            len(graph.uses(view)) > 1 for view in views[:-1]
        ):
            return None
        chain_shapes = {value.shape for value in (views[-1], *rest)}
        return [views[-1], *rest] if len(chain_shapes) == 1 else None
