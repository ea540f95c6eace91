"""Copies part of one fusion into another."""

import dataclasses
from collections.abc import Callable, Iterable

from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.nodes import Expr, Fusion, Val, exprs_for

# Given an expression and copies of its inputs, builds a value to stand for it, or declines.
Rewrite = Callable[[IrBuilder, Expr, tuple[Val, ...]], Val | None]


class IrCloner:
    """Clones values, with all they depend on, through `builder`.

    `copies` maps originals to their clones. Put an entry in it to cut the graph there. An input
    that has none becomes an input of the new fusion.
    """

    def __init__(self, builder: IrBuilder | None = None, rewrite: Rewrite | None = None) -> None:
        self.builder = builder or IrBuilder()
        self.copies: dict[Val, Val] = {}
        self._rewrite = rewrite

    def clone_fusion(self, fusion: Fusion) -> Fusion:
        """Copies every input, and what the outputs need: dead code stays behind."""
        self.clone_all(fusion.inputs)
        self.builder.fusion.outputs = self.clone_all(fusion.outputs)
        return self.builder.fusion

    def clone(self, value: Val) -> Val:
        return self.clone_all([value])[0]

    def clone_all(self, values: Iterable[Val]) -> list[Val]:
        values = list(values)
        for expr in exprs_for(values, known=self.copies):
            self._clone_expr(expr)
        return [self._copy_of(value) for value in values]

    def _copy_of(self, value: Val) -> Val:
        if value not in self.copies:
            self.copies[value] = self.builder.input(value.dtype, value.shape, value.label)
        return self.copies[value]

    def _clone_expr(self, expr: Expr) -> None:
        inputs = tuple(self._copy_of(value) for value in expr.inputs)
        self.builder.location = expr.location
        replacement = self._rewrite(self.builder, expr, inputs) if self._rewrite else None
        if replacement is None:
            dtypes = tuple(value.dtype for value in expr.outputs)
            copy = dataclasses.replace(expr, inputs=inputs)
            outputs = self.builder.insert(copy, dtypes, expr.output.shape).outputs
        else:
            outputs = (replacement,)
        for original, output in zip(expr.outputs, outputs, strict=True):
            output.label = output.label or original.label
            self.copies.setdefault(original, output)
