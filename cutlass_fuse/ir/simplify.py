"""The builder that folds as it goes. Every rewrite is exact, signed zeros and NaN included."""

import enum
import math
from collections.abc import Callable

import numpy as np

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import ops
from cutlass_fuse.ir.builder import IrBuilder, broadcast_shape
from cutlass_fuse.ir.evaluator import round_to
from cutlass_fuse.ir.nodes import CastOp, Constant, Fusion, Number, Pointwise, Val
from cutlass_fuse.ir.ops import Op

Operand = Val | Number


class Swizzle(enum.Enum):
    """How `swizzle_2d` moves column y within row x, among `size` columns."""

    XOR = "y ^ x % size, where size is a power of two"
    CYCLIC_SHIFT = "(y + x) % size"
    Z_SHAPE = "odd rows run backwards"


class SimplifyingIrBuilder(IrBuilder):
    """Folds constants and identities. A constant that `varies` is never taken for its value.

    The named methods take values or Python numbers. A number takes the type of the value beside
    it; integers on their own are `index_dtype`. Division and remainder are Python's.
    """

    def __init__(self, fusion: Fusion | None = None, index_dtype: DType = DType.i64) -> None:
        super().__init__(fusion)
        self.index_dtype = index_dtype

    def pointwise(self, op: Op, *inputs: Val, dtype: DType | None = None) -> Val:
        op = ops.WHERE if op is ops.BRANCH else op  # They differ only when differentiated.
        if op is ops.DETACH_AT:  # This too matters only to the gradient.
            return self.expand(inputs[0], broadcast_shape(inputs))
        if len(inputs) == op.arity:
            dtype = dtype or op.result or inputs[-1].dtype
            if (folded := _fold(self, op, inputs, dtype)) is not None:
                return folded
            for rewrite in _REWRITES.get(op, ()):
                result = rewrite(self, op, inputs)
                if result is not None and result.dtype is dtype:
                    return self.expand(result, broadcast_shape(inputs))
        return super().pointwise(op, *inputs, dtype=dtype)

    def cast(self, x: Val, dtype: DType) -> Val:
        match x.definition:
            case Constant(_, varies):
                with np.errstate(all="ignore"):
                    return self.constant(round_to(_array(x), dtype).item(), dtype, varies)
            case CastOp() if x.dtype is dtype:
                return x  # Rounding twice is rounding once.
            case CastOp(inputs=(source,)) if _keeps_every_value(source.dtype, x.dtype):
                return self.cast(source, dtype)
        return super().cast(x, dtype)

    def apply(self, op: Op, *operands: Operand) -> Val:
        """`pointwise`, once all operands have the widest of their types."""
        return self.pointwise(op, *self._unify(*operands))

    def _unify(self, *operands: Operand) -> list[Val]:
        dtypes = [x.dtype for x in operands if isinstance(x, Val)]
        kinds = {dtype.kind for dtype in dtypes}
        if "float" not in kinds and any(isinstance(x, float) for x in operands):
            dtypes.append(DType.f32)
        elif kinds <= {"bool"} and any(type(x) is int for x in operands):
            dtypes.append(self.index_dtype)
        dtype = max(dtypes, key=_WIDTHS.__getitem__, default=DType.bool)
        values = [x if isinstance(x, Val) else self.constant(x, dtype) for x in operands]
        return [x if x.dtype.compute is dtype.compute else self.cast(x, dtype) for x in values]

    def add(self, a: Operand, b: Operand) -> Val:
        return self.apply(ops.ADD, a, b)

    def sub(self, a: Operand, b: Operand) -> Val:
        return self.apply(ops.SUB, a, b)

    def mul(self, a: Operand, b: Operand) -> Val:
        return self.apply(ops.MUL, a, b)

    def neg(self, x: Operand) -> Val:
        return self.apply(ops.NEG, x)

    def div(self, a: Operand, b: Operand) -> Val:
        """`a // b` for integers, and `a / b` for floats."""
        a, b = self._unify(a, b)
        return self.pointwise(ops.DIV if a.dtype.kind == "float" else ops.FLOOR_DIVIDE, a, b)

    def ceil_div(self, a: Operand, b: Operand) -> Val:
        """Rounds up, with no overflow and for either sign."""
        return self.neg(self.apply(ops.FLOOR_DIVIDE, self.neg(self._unify(a, b)[0]), b))

    def mod(self, a: Operand, b: Operand) -> Val:
        return self.apply(ops.REMAINDER, a, b)

    def min(self, a: Operand, b: Operand) -> Val:
        return self.apply(ops.MINIMUM, a, b)

    def max(self, a: Operand, b: Operand) -> Val:
        return self.apply(ops.MAXIMUM, a, b)

    def logical_and(self, a: Operand, b: Operand) -> Val:
        return self.apply(ops.LOGICAL_AND, a, b)

    def logical_or(self, a: Operand, b: Operand) -> Val:
        return self.apply(ops.LOGICAL_OR, a, b)

    def logical_not(self, x: Operand) -> Val:
        return self.apply(ops.LOGICAL_NOT, x)

    def eq(self, a: Operand, b: Operand) -> Val:
        return self.apply(ops.EQ, a, b)

    def ne(self, a: Operand, b: Operand) -> Val:
        return self.apply(ops.NE, a, b)

    def lt(self, a: Operand, b: Operand) -> Val:
        return self.apply(ops.LT, a, b)

    def le(self, a: Operand, b: Operand) -> Val:
        return self.apply(ops.LE, a, b)

    def gt(self, a: Operand, b: Operand) -> Val:
        return self.apply(ops.GT, a, b)

    def ge(self, a: Operand, b: Operand) -> Val:
        return self.apply(ops.GE, a, b)

    def where(self, condition: Operand, a: Operand, b: Operand) -> Val:
        return self.pointwise(ops.WHERE, *self._unify(condition), *self._unify(a, b))

    def swizzle_2d(
        self, kind: Swizzle, x: Operand, y: Operand, size: Operand, inverse: bool = False
    ) -> tuple[Val, Val]:
        """Where (x, y) goes, or with `inverse`, where it came from. Each row is permuted."""
        x, y, size = self._unify(x, y, size)
        match kind:
            case Swizzle.XOR:
                return x, self.apply(ops.BITWISE_XOR, y, self.mod(x, size))
            case Swizzle.CYCLIC_SHIFT:
                return x, self.mod(self.sub(y, x) if inverse else self.add(y, x), size)
            case Swizzle.Z_SHAPE:
                return x, self.where(self.eq(self.mod(x, 2), 0), y, self.sub(self.sub(size, 1), y))


_WIDTHS = {dtype: position for position, dtype in enumerate(DType)}

# On floats these are correctly rounded, so the host's answer is the only right one.
_IEEE_OPS = {ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.RECIPROCAL, ops.SQRT}


def literal(value: Val) -> Number | None:
    """What `value` is, if it is a constant that does not vary."""
    expr = value.definition
    return expr.value if isinstance(expr, Constant) and not expr.varies else None


def _array(value: Val) -> np.ndarray:
    assert isinstance(value.definition, Constant)
    return np.asarray(value.definition.value).astype(value.dtype.compute.numpy)


def _keeps_every_value(source: DType, target: DType) -> bool:
    is_whole = source.kind != "float" and target.kind != "float"
    return target.compute is target and (
        source.compute is target or (is_whole and bool(np.can_cast(source.numpy, target.numpy)))
    )


def _fold(builder: IrBuilder, op: Op, inputs: tuple[Val, ...], dtype: DType) -> Val | None:
    """1 + 2 -> 3. The result varies if an input does."""
    varies = False
    for value in inputs:
        if not isinstance(value.definition, Constant):
            return None
        varies |= value.definition.varies
    if inputs[-1].dtype.kind == "float" and op.bound != "0" and op not in _IEEE_OPS:
        return None
    with np.errstate(all="ignore"):
        result = np.asarray(op.reference(*map(_array, inputs)), dtype.compute.numpy)
    return builder.constant(result.item(), dtype, varies)


Inputs = tuple[Val, ...]
Rewrite = Callable[[SimplifyingIrBuilder, Op, Inputs], Val | None]
_REWRITES: dict[Op, list[Rewrite]] = {}


def _rewrites(*targets: Op) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        for op in targets:
            _REWRITES.setdefault(op, []).append(rewrite)
        return rewrite

    return register


_COMMUTATIVE = {
    *(ops.ADD, ops.MUL, ops.MINIMUM, ops.MAXIMUM, ops.LOGICAL_AND, ops.LOGICAL_OR),
    *(ops.BITWISE_AND, ops.BITWISE_OR, ops.BITWISE_XOR),
}
_NEUTRAL: dict[Op, int] = {
    **dict.fromkeys((ops.MUL, ops.DIV, ops.FLOOR_DIVIDE, ops.TRUNC_DIVIDE, ops.LOGICAL_AND), 1),
    **dict.fromkeys((ops.ADD, ops.SUB, ops.LOGICAL_OR, ops.BITWISE_OR, ops.BITWISE_XOR), 0),
    **dict.fromkeys((ops.BITWISE_LEFT_SHIFT, ops.BITWISE_RIGHT_SHIFT), 0),
}
_ABSORBING = {ops.MUL: 0, ops.BITWISE_AND: 0, ops.LOGICAL_AND: 0, ops.LOGICAL_OR: 1}


def _beside_literal(op: Op, inputs: Inputs) -> tuple[Val, Number | None]:
    """(x, c) for `x op c`, or for `c op x` where the order does not matter."""
    a, b = inputs
    if op in _COMMUTATIVE and (number := literal(a)) is not None:
        return b, number
    return a, literal(b)


@_rewrites(*_NEUTRAL)
def drop_neutral(builder: SimplifyingIrBuilder, op: Op, inputs: Inputs) -> Val | None:
    """x * 1, 0 + x -> x. Of floats, x + 0.0 stays, since it turns -0.0 into 0.0, and so does
    x // 1, which rounds."""
    x, number = _beside_literal(op, inputs)
    if number != _NEUTRAL[op]:
        return None
    if x.dtype.kind == "float" and op not in (ops.MUL, ops.DIV):
        exact = ops.ADD if math.copysign(1, number) < 0 else ops.SUB
        return x if op is exact else None
    return x


@_rewrites(*_ABSORBING)
def absorb(builder: SimplifyingIrBuilder, op: Op, inputs: Inputs) -> Val | None:
    """x * 0 -> 0; x and False -> False. Not for floats, which may be NaN or negative."""
    x, number = _beside_literal(op, inputs)
    if number != _ABSORBING[op] or x.dtype.kind == "float":
        return None
    return builder.constant(number, x.dtype)


@_rewrites(ops.MINIMUM, ops.MAXIMUM, ops.LOGICAL_AND, ops.LOGICAL_OR)
@_rewrites(ops.BITWISE_AND, ops.BITWISE_OR)
def drop_repeat(builder: SimplifyingIrBuilder, op: Op, inputs: Inputs) -> Val | None:
    """max(x, x) -> x. These ops return one of their inputs."""
    return inputs[0] if inputs[0] is inputs[1] else None


@_rewrites(ops.SUB, ops.BITWISE_XOR, ops.EQ, ops.NE, ops.LT, ops.LE, ops.GT, ops.GE)
def compare_with_itself(builder: SimplifyingIrBuilder, op: Op, inputs: Inputs) -> Val | None:
    """x - x -> 0; x <= x -> True. Not for floats, which may be NaN."""
    x, other = inputs
    if x is not other or x.dtype.kind == "float":
        return None
    return builder.constant(op in (ops.EQ, ops.LE, ops.GE), op.result or x.dtype)


@_rewrites(ops.ADD, ops.MUL, ops.MINIMUM, ops.MAXIMUM)
def gather_literals(builder: SimplifyingIrBuilder, op: Op, inputs: Inputs) -> Val | None:
    """(x + 1) + 2 -> x + 3. Integers wrap, so these ops associate."""
    inner, outer_number = _beside_literal(op, inputs)
    expr = inner.definition
    if outer_number is None or inner.dtype.kind != "int":
        return None
    if not (isinstance(expr, Pointwise) and expr.op is op):
        return None
    x, inner_number = _beside_literal(op, expr.inputs)
    if inner_number is None:
        return None
    return builder.apply(
        op, x, builder.apply(op, builder.constant(inner_number, x.dtype), outer_number)
    )


@_rewrites(ops.FLOOR_DIVIDE, ops.REMAINDER, ops.DIV)
def divide_by_power_of_two(builder: SimplifyingIrBuilder, op: Op, inputs: Inputs) -> Val | None:
    """x // 8 -> x >> 3 and x % 8 -> x & 7, as both round down. x / 8.0 -> x * 0.125, where the
    reciprocal is a normal f32."""
    x, number = _beside_literal(op, inputs)
    if number is None:
        return None
    fraction, exponent = math.frexp(number)
    if op is ops.DIV:
        return builder.mul(x, 1 / number) if abs(fraction) == 0.5 and abs(exponent) < 126 else None
    if x.dtype.kind != "int" or number <= 0 or number != 2 ** (exponent - 1):
        return None
    if op is ops.REMAINDER:
        return builder.apply(ops.BITWISE_AND, x, number - 1)
    return builder.apply(ops.BITWISE_RIGHT_SHIFT, x, exponent - 1)


@_rewrites(ops.NEG, ops.LOGICAL_NOT, ops.BITWISE_NOT)
def cancel_double_negation(builder: SimplifyingIrBuilder, op: Op, inputs: Inputs) -> Val | None:
    """-(-x) -> x. Exact, signed zeros included; `not not x` only for a boolean, by its dtype."""
    expr = inputs[0].definition
    return expr.inputs[0] if isinstance(expr, Pointwise) and expr.op is op else None


@_rewrites(ops.WHERE)
def choose_now(builder: SimplifyingIrBuilder, op: Op, inputs: Inputs) -> Val | None:
    """where(True, a, b) -> a; where(c, a, a) -> a; where(c, True, False) -> c."""
    condition, a, b = inputs
    if (known := literal(condition)) is not None:
        return a if known else b
    if literal(a) is True and literal(b) is False:
        return condition
    return a if a is b else None


@_rewrites(ops.DETACH, ops.OVERWRITE)
def drop_detach(builder: SimplifyingIrBuilder, op: Op, inputs: Inputs) -> Val | None:
    """detach(x), overwrite(old, x) -> x. Simplified programs are not differentiated."""
    return inputs[-1]
