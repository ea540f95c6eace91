"""Scalar programs as C++ statements. The GEMM's visitor and the other kernels share this."""

import math
from collections.abc import Callable, Container, Iterable, Mapping

import numpy as np

from cutlass_fuse.dtypes import DType
from cutlass_fuse.emitters.code import Code, held_type, stored_type
from cutlass_fuse.emitters.indices import address_text, position_text
from cutlass_fuse.emitters.operands import Operands
from cutlass_fuse.ir import ops, simplify
from cutlass_fuse.ir.index import Index, Lookup, Variable
from cutlass_fuse.ir.nodes import CastOp, Constant, LoopOp, Number, Pointwise, Val, exprs_for
from cutlass_fuse.ir.program import Accumulator, Argument, Fold, Load, Position, TileFold

Variables = frozenset[Variable]


def index_variables(index: Index) -> Variables:
    """The loop variables that the index itself names."""
    return frozenset(source for source in index.sources() if isinstance(source, Variable))


def looked_up(index: Index) -> list[Val]:
    """The values that must be computed before the index."""
    return [source.value for source in index.sources() if isinstance(source, Lookup)]


def dependencies(
    values: Iterable[Val],
    accumulator: Variables = frozenset(),
    variables_of: Callable[[Index], Variables] = index_variables,
) -> dict[Val, Variables]:
    """The loop variables on which each of `values`, and all that leads to them, depends.

    The result is in running order. `accumulator` is what the product depends on.
    """
    found: dict[Val, Variables] = {}
    for expr in exprs_for(values):
        variables: Variables = frozenset().union(*(found[value] for value in expr.inputs))
        match expr:
            case Accumulator() | TileFold():
                variables = accumulator
            case Load(address=index) | Position(index=index):
                variables |= variables_of(index)
            case Fold():
                variables -= {expr.variable}
        found.update(dict.fromkeys(expr.outputs, variables))
    return found


def instructions(values: Iterable[Val], known: Container[Val] = ()) -> float:
    """Roughly what the arithmetic that leads to `values` costs; infinite with a loop."""
    total = 0.0
    for expr in exprs_for(values, known):
        if isinstance(expr, LoopOp):
            return math.inf
        total += expr.op.instructions if isinstance(expr, Pointwise) else isinstance(expr, CastOp)
    return total


def literal(value: Number, dtype: DType) -> str:
    """A C++ constant of the type in which `dtype` is held."""
    if dtype.kind == "bool":
        return "true" if value else "false"
    if dtype.kind == "int":
        number = np.array(value).astype(dtype.numpy).item()
        suffix = "LL" if dtype is DType.i64 else ""
        # The least integer has no literal: its magnitude is out of range.
        least = number < 0 and number == np.iinfo(dtype.numpy).min
        text = f"{number + 1}{suffix} - 1" if least else f"{number}{suffix}"
        if dtype.itemsize < 4:
            return f"static_cast<{held_type(dtype)}>({text})"
    else:
        with np.errstate(over="ignore"):
            single = np.float32(value)
        if not np.isfinite(single):
            return f"__uint_as_float({single.view(np.uint32):#x}u)"
        text = f"{single!s}f"
    return f"({text})" if text.startswith("-") else text


def cast_text(text: str, source: DType, target: DType) -> str:
    """Rounds a held value to `target`, as torch's `.to` does."""
    if target.kind == "bool":
        return f"{text} != 0"
    if target.compute is not target:
        return f"cutfuse::round_to<{stored_type(target)}>({text})"
    if source.kind == "float" and target.kind == "int":
        # Unlike a C++ cast, these are defined for NaN and out of range.
        text = f"__float2{'ll' if target is DType.i64 else 'int'}_rz({text})"
    return text if source.compute is target else f"static_cast<{held_type(target)}>({text})"


def _exact_factors(value: Val) -> tuple[float, Val] | None:
    """(c, x) if the value is the product of x and a power of two, c."""
    match value.definition:
        case Pointwise(ops.MUL, inputs=(a, b)):
            for factor, other in ((simplify.literal(a), b), (simplify.literal(b), a)):
                if factor is not None and abs(math.frexp(factor)[0]) == 0.5:
                    return factor, other
    return None


class Scope:
    """Writes the statements that compute values at one point of a kernel, each value once.

    `known` gives the C++ of the loop variables (ints) and of values that are already at hand, such
    as accumulators and folds: each a name, an element of an array, or in parentheses. `leaf` may
    supply other values when they are first needed, or return None. Where `in_bounds` is false,
    loads give 0 and loops do not run.
    """

    def __init__(
        self,
        code: Code,
        operands: Operands,
        known: Mapping[Variable | Val, str],
        in_bounds: str = "true",
        leaf: Callable[[Val], str | None] | None = None,
    ) -> None:
        self.code = code
        self.operands = operands
        self.known = dict(known)
        self.in_bounds = in_bounds
        self._leaf = leaf

    def compute(self, values: Iterable[Val]) -> list[str]:
        """Writes whatever statements `values` still need, and returns their C++."""
        values = list(values)
        for expr in exprs_for(values, self):
            if isinstance(expr, LoopOp):
                self._write_loop(expr)
            else:
                self.known[expr.output] = self._define(expr.output)
        return [self.known[value] for value in values]

    def __contains__(self, value: object) -> bool:
        """Whether the value needs no statement."""
        if value not in self.known and self._leaf and isinstance(value, Val):
            text = self._leaf(value)
            if text is not None:
                self.known[value] = text
        return value in self.known

    def _define(self, value: Val) -> str:
        expr, dtype, label = value.definition, value.dtype, value.label
        inputs = [self.known[operand] for operand in value.operands]
        match expr:
            case Constant(varies=False):
                return literal(expr.value, dtype)
            case Constant():
                return self.operands.number("size", expr.value, dtype, key=value)
            case Pointwise(ops.SUB) if dtype.kind == "float":
                text = self._difference(*expr.inputs)
            case Pointwise():
                text = expr.op.emit(expr.inputs[-1].dtype.compute, *inputs)
            case CastOp():
                text = cast_text(inputs[0], expr.inputs[0].dtype, dtype)
            case Argument():
                text = self.operands.argument(expr.slot, dtype, label)
            case Position():
                text = position_text(self.operands, expr.index, self.known)
            case Load():
                address = address_text(self.operands, expr.buffer, expr.address, self.known)
                text = f"cutfuse::load_element({address}, {self.in_bounds})"
                label = label or expr.buffer.name
            case _:
                raise ValueError(f"{type(expr).__name__} must be supplied by the kernel's emitter")
        name = self.code.name(label)
        self.code.line(f"const {held_type(dtype)} {name} = {text};")
        return name

    def _difference(self, left: Val, right: Val) -> str:
        """Joins a subtraction with the product that feeds it, where that is harmless.

        In general it is not: `z - z.amax()` must be exactly 0 at the maximum. But a product by a
        power of two has no rounding to skip, and a constant is no rounded copy of the product.
        """
        a, b = self.known[left], self.known[right]
        for product, sign, addend in ((right, -1, a), (left, 1, f"-{b}")):
            factors = _exact_factors(product)
            if factors and factors[1] in self.known:
                factor = literal(sign * factors[0], DType.f32)
                return f"fmaf({factor}, {self.known[factors[1]]}, {addend})"
        if isinstance(left.definition, Constant) or isinstance(right.definition, Constant):
            return f"{a} - {b}"
        return ops.SUB.emit(DType.f32, a, b)

    def _write_loop(self, loop: LoopOp) -> None:
        code, body = self.code, loop.body
        texts = [self.known[value] for value in loop.inputs]
        carried = []
        for place, output in enumerate(loop.outputs):
            label = output.label or body.inputs[place].label if place else "running"
            carried.append(code.name(label))
            guard = f" && {self.in_bounds}" if place == 0 and self.in_bounds != "true" else ""
            code.line(f"{held_type(output.dtype)} {carried[-1]} = {texts[place]}{guard};")
        known: dict[Variable | Val, str] = dict(
            zip(body.inputs, carried + texts[len(carried) :], strict=True)
        )
        code.line(f"#pragma unroll {loop.unroll}")
        with code.block(f"while ({carried[0]})"):
            results = Scope(code, self.operands, known).compute(body.outputs)
            # All variables change at once, so one that becomes another's old value needs a copy.
            for place, result in enumerate(results):
                if result in carried[:place]:
                    results[place] = code.name("previous")
                    code.line(f"const auto {results[place]} = {result};")
            for name, result in zip(carried, results, strict=True):
                if name != result:
                    code.line(f"{name} = {result};")
        self.known.update(zip(loop.outputs, carried, strict=True))
