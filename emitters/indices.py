"""`Index` forms as C++. Their scales, divisors and constants become kernel parameters."""

from collections.abc import Hashable, Mapping

from cutlass_fuse.dtypes import DType
from cutlass_fuse.emitters.code import stem
from cutlass_fuse.emitters.operands import Operands
from cutlass_fuse.ir.index import Digit, Index, Lookup, Variable
from cutlass_fuse.ir.nodes import Val
from cutlass_fuse.launch import Buffer

# The C++ of each loop variable (an int) and of each looked-up value: a name, or in parentheses.
Sources = Mapping[Variable | Val, str]

_INT_LIMIT = 2**31


def address_text(
    operands: Operands, buffer: Buffer, address: Index, sources: Sources, *, writes: bool = False
) -> str:
    """A pointer to the element, computed in 64 bits."""
    base = operands.pointer(buffer, address.constant, writes=writes, key=(buffer, address, writes))
    terms = _terms(
        operands, stem(buffer.name), (buffer, address.terms), address, sources, DType.i64
    )
    return " + ".join([base, *terms])


def position_text(operands: Operands, index: Index, sources: Sources) -> tuple[str, DType]:
    """The index as a number, and its type: i32 where that holds it."""
    dtype = DType.i32 if index.extent < _INT_LIMIT else DType.i64
    start = operands.number("position_start", index.constant, dtype, key=("start", index))
    terms = _terms(operands, "position", index, index, sources, dtype)
    return " + ".join([start, *terms]), dtype


def digit_text(operands: Operands, digit: Digit, sources: Sources) -> str:
    source, divisor, extent = digit
    if isinstance(source, Variable):
        name, text = repr(source), sources[source]
    elif isinstance(source, Lookup):
        name, text = "lookup", sources[source.value]
    else:
        name, text = "position", f"({position_text(operands, source, sources)[0]})"
    steps = [("quotient", "/", divisor, 1)] * (divisor > 1)
    steps += [("remainder", "%", extent, divisor)] * digit.wraps
    for method, operator, value, below in steps:
        key = (source, value, below)
        if source.extent < _INT_LIMIT:
            text = f"{operands.divisor(f'{name}_divisor', value, key)}.{method}({text})"
        else:
            text = (
                f"({text} {operator} {operands.number(f'{name}_divisor', value, DType.i64, key)})"
            )
    return text


def _terms(
    operands: Operands, name: str, owner: Hashable, index: Index, sources: Sources, dtype: DType
) -> list[str]:
    texts = []
    for place, (digit, scale) in enumerate(index.terms):
        text = digit_text(operands, digit, sources)
        if scale != 1:
            axis = f"_{digit.source}" if isinstance(digit.source, Variable) else ""
            text += f" * {operands.number(f'{name}{axis}_stride', scale, dtype, (owner, place))}"
        texts.append(text)
    return texts
