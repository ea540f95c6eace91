"""Integer arithmetic as C++: addresses, positions and predicates.

The scales, divisors and constants of an `Index` become kernel parameters.
"""

import functools
from collections.abc import Hashable, Mapping

from cutlass_fuse.dtypes import DType
from cutlass_fuse.emitters.code import stem
from cutlass_fuse.emitters.operands import Operands
from cutlass_fuse.ir import ops
from cutlass_fuse.ir.index import Digit, Index, Lookup, Variable
from cutlass_fuse.ir.nodes import Constant, Pointwise, Val
from cutlass_fuse.ir.simplify import SimplifyingIrBuilder
from cutlass_fuse.launch import Buffer

# The C++ of each loop variable (an int) and of each looked-up value: a name, or in parentheses.
Sources = Mapping[Variable | Val, str]

_INT_LIMIT = 2**31

_OPERATORS = {
    ops.ADD: "+",
    ops.MUL: "*",
    ops.FLOOR_DIVIDE: "/",
    ops.REMAINDER: "%",
    ops.BITWISE_AND: "&",
    ops.BITWISE_XOR: "^",
    ops.BITWISE_RIGHT_SHIFT: ">>",
    ops.LOGICAL_AND: "&&",
}


class Formula(SimplifyingIrBuilder):
    """Builds one C++ expression over numbers that are never negative, less what folds away."""

    def __init__(self, dtype: DType = DType.i32) -> None:
        super().__init__(index_dtype=dtype)

    def symbol(self, text: str, dtype: DType | None = None) -> Val:
        """Stands for C++ that needs no parentheses."""
        return self.input(dtype or self.index_dtype, label=text)

    def text(self, value: Val) -> str:
        match value.definition:
            case Constant(number):
                return str(number).lower()
            case Pointwise(op, inputs=(left, right)):
                # Parentheses go only from around a chain of one operator, and a product in a sum.
                in_sum = (ops.MUL,) if op is ops.ADD else ()
                sides = (self._side(left, (op, *in_sum)), self._side(right, in_sum))
                return f" {_OPERATORS[op]} ".join(sides)
        return str(value.label)

    def _side(self, value: Val, bare: tuple[ops.Op, ...]) -> str:
        expr = value.definition
        enclose = isinstance(expr, Pointwise) and expr.op not in bare
        return f"({self.text(value)})" if enclose else self.text(value)


@functools.lru_cache(maxsize=256)
def conjunction(*conditions: str | bool) -> str:
    """C++ that is true where all the conditions are, some of which are known already."""
    formula = Formula()
    result = formula.constant(True, DType.bool)
    for each in conditions:
        term = formula.symbol(each, DType.bool) if isinstance(each, str) else each
        result = formula.logical_and(result, term)
    return formula.text(result)


def address_text(
    operands: Operands, buffer: Buffer, address: Index, sources: Sources, *, writes: bool = False
) -> str:
    """A pointer to the element, computed in 64 bits."""
    base = operands.pointer(buffer, address.constant, writes=writes, key=(buffer, address, writes))
    owner = (buffer, address.terms)
    return _sum(operands, base, stem(buffer.name), owner, address, sources, DType.i64)


def position_text(operands: Operands, index: Index, sources: Sources) -> str:
    """The index as a number: an int where that holds it."""
    dtype = DType.i32 if index.extent < _INT_LIMIT else DType.i64
    start = operands.number("position_start", index.constant, dtype, key=("start", index))
    return _sum(operands, start, "position", index, index, sources, dtype)


def digit_text(operands: Operands, digit: Digit, sources: Sources) -> str:
    source, divisor, extent = digit
    if isinstance(source, Variable):
        name, text = f"{source}_divisor", sources[source]
    elif isinstance(source, Lookup):
        name, text = "lookup_divisor", sources[source.value]
    else:
        name, text = "position_divisor", f"({position_text(operands, source, sources)})"
    steps = [("quotient", "/", divisor, 1)] * (divisor > 1)
    steps += [("remainder", "%", extent, divisor)] * digit.wraps
    for method, operator, value, below in steps:
        key = (source, value, below)
        if source.extent < _INT_LIMIT:
            text = f"{operands.divisor(name, value, key)}.{method}({text})"
        else:
            text = f"({text} {operator} {operands.number(name, value, DType.i64, key)})"
    return text


def _sum(
    operands: Operands,
    start: str,
    name: str,
    owner: Hashable,
    index: Index,
    sources: Sources,
    dtype: DType,
) -> str:
    formula = Formula(dtype)
    total = formula.symbol(start)
    for place, (digit, scale) in enumerate(index.terms):
        term = formula.symbol(digit_text(operands, digit, sources))
        if scale != 1:
            axis = f"_{digit.source}" if isinstance(digit.source, Variable) else ""
            stride = operands.number(f"{name}{axis}_stride", scale, dtype, (owner, place))
            term = formula.mul(term, formula.symbol(stride))
        total = formula.add(total, term)
    return formula.text(total)
