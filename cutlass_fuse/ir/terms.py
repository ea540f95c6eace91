"""IR values with Python's operators, in which derivatives are written."""

from __future__ import annotations

from collections.abc import Callable

from cutlass_fuse.ir import ops
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.nodes import Number, Val
from cutlass_fuse.ir.op import Op


def _operator(op: Op, reflected: bool = False) -> Callable[[Term, Operand], Term]:
    if reflected:
        return lambda self, other: self.apply(op, other, self)
    return lambda self, other: self.apply(op, self, other)


class Term:
    """A value and its builder. Each op is a method. Nothing is promoted: numbers take its dtype."""

    def __init__(self, builder: IrBuilder, value: Val) -> None:
        self.builder = builder
        self.value = value

    def apply(self, op: Op, *operands: Operand) -> Term:
        inputs = [self._value_of(operand) for operand in operands]
        result = self.builder.pointwise(op, *inputs, dtype=op.result or self.value.dtype)
        return Term(self.builder, result)

    def _value_of(self, operand: Operand) -> Val:
        if isinstance(operand, Term):
            return operand.value
        if isinstance(operand, Val):
            return operand
        return self.builder.constant(operand, self.value.dtype)

    def where(self, condition: Operand, other: Operand) -> Term:
        return self.apply(ops.WHERE, condition, self, other)

    def __getattr__(self, name: str) -> Callable[..., Term]:
        if name not in ops.OPS:
            raise AttributeError(name)
        return lambda *others: self.apply(ops.OPS[name], self, *others)

    def __neg__(self) -> Term:
        return self.apply(ops.NEG, self)

    def __invert__(self) -> Term:
        return self.apply(ops.LOGICAL_NOT, self)

    __add__, __radd__ = _operator(ops.ADD), _operator(ops.ADD, reflected=True)
    __sub__, __rsub__ = _operator(ops.SUB), _operator(ops.SUB, reflected=True)
    __mul__, __rmul__ = _operator(ops.MUL), _operator(ops.MUL, reflected=True)
    __truediv__, __rtruediv__ = _operator(ops.DIV), _operator(ops.DIV, reflected=True)
    __and__, __or__ = _operator(ops.LOGICAL_AND), _operator(ops.LOGICAL_OR)
    __lt__, __le__ = _operator(ops.LT), _operator(ops.LE)
    __gt__, __ge__ = _operator(ops.GT), _operator(ops.GE)

    def __eq__(self, other: Operand) -> Term:  # type: ignore[override]
        return self.apply(ops.EQ, self, other)

    def __ne__(self, other: Operand) -> Term:  # type: ignore[override]
        return self.apply(ops.NE, self, other)


Operand = Term | Val | Number
