"""The table of pointwise ops. `Op` explains the fields, and `cf::` functions are in math.cuh."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import references as ref
from cutlass_fuse.ir.op import ANY, BITS, INT, NUMBER
from cutlass_fuse.ir.op import Op as Op

_ROUNDED = "2**-24 * abs(y)"
_CLOSE = "2**-22 * abs(y)"
_RELATIVE = "2**-20 * abs(y)"
_MIXED = "2**-20 * min(2 * abs(y), max(1, abs(y)))"
_GROWING = "2**-21 * max(2, abs(x)) * abs(y)"
_CIRCULAR = "2**-21 * (abs(y) + (abs(x) >= 2**20))"
_SCALED = "2**-21 * abs(x)"

_ERF_SLOPE = 2 / math.sqrt(math.pi)


def _flat(y: Any, *inputs: Any) -> tuple[None, ...]:
    return (None,) * len(inputs)


def _share(a: Any, b: Any) -> Any:
    """1 where a is above b, 0 where it is below, and at a tie a half, as in torch."""
    return 0.5 * (a - b).sign() + 0.5


def _angle_partials(y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Those of `atan2`. At the origin they are 0, as in torch."""
    square = a * a + b * b
    return (b / square).where(square != 0, 0), (-a / square).where(square != 0, 0)


def _predicate(name: str, reference: np.ufunc, cuda: str, *aliases: str, doc: str = "") -> Op:
    doc = doc or f"`{cuda.format('a', 'b')}`"
    return Op(
        name, reference.nin, reference, doc,
        cuda=cuda, kinds=ANY, result=DType.bool, aliases=aliases,
    )  # fmt: skip


def _rounding(name: str, reference: Callable[[Any], Any], doc: str, *aliases: str) -> Op:
    return Op(
        name, 1, ref.rounding(reference), doc,
        cuda={"int": "{0}"}, kinds=NUMBER, partials=_flat, aliases=aliases,
    )  # fmt: skip


# The formatter would give each field a line, and the table would no longer read as one.
# fmt: off

# Arithmetic. Integers wrap, and dividing one by zero gives 0.
ADD = Op("add", 2, np.add, "`a + b`", cuda={"float": "{0} + {1}"}, kinds=ANY, bound=_ROUNDED,
         partials=lambda y, a, b: (1, 1))
# Never part of an FMA: in `z - z.amax()`, an unrounded product z could be far above its maximum.
SUB = Op("sub", 2, np.subtract, "`a - b`", cuda={"float": "__fsub_rn({0}, {1})"}, kinds=NUMBER,
         bound=_ROUNDED, aliases=("subtract",), partials=lambda y, a, b: (1, -1))
MUL = Op("mul", 2, np.multiply, "`a * b`", cuda={"float": "{0} * {1}"}, kinds=ANY,
         bound=_ROUNDED, aliases=("multiply",), partials=lambda y, a, b: (b, a))
DIV = Op("div", 2, np.divide, "`a / b`, exact where the quotient is representable",
         instructions=9, bound=_CLOSE, aliases=("divide", "true_divide"),
         partials=lambda y, a, b: (b.reciprocal(), -y / b))
NEG = Op("neg", 1, np.negative, "`-x`", cuda={"float": "-{0}"}, kinds=NUMBER, instructions=0,
         aliases=("negative",), partials=lambda y, x: (-1,))
RECIPROCAL = Op("reciprocal", 1, np.reciprocal, "`1 / x`", instructions=11, bound=_CLOSE,
                partials=lambda y, x: (-y * y,))
FLOOR_DIVIDE = Op("floor_divide", 2, np.floor_divide, "`a // b`", kinds=NUMBER, instructions=42,
                  bound=_CLOSE, partials=_flat)
TRUNC_DIVIDE = Op("trunc_divide", 2, ref.trunc_divide, "`a / b`, rounded toward zero",
                  kinds=NUMBER, instructions=13, bound="1 + 2**-22 * abs(y)", public=False,
                  partials=_flat)
REMAINDER = Op("remainder", 2, np.remainder, "`a % b`, with the sign of b", kinds=NUMBER,
               instructions=21, bound=_ROUNDED, aliases=("mod",),
               partials=lambda y, a, b: (1, -a.floor_divide(b)))
FMOD = Op("fmod", 2, np.fmod, "The remainder with the sign of a", kinds=NUMBER, instructions=16,
          partials=lambda y, a, b: (1, -a.trunc_divide(b)))
POW = Op("pow", 2, ref.power, "`a ** b`", kinds=NUMBER, instructions=35, aliases=("power",),
         bound=_RELATIVE,
         partials=lambda y, a, b: ((b * a.pow(b - 1)).where(b != 0, 0),
                                   (y * a.log()).where((a != 0) | (b < 0), 0)))
ABS = Op("abs", 1, np.abs, "The magnitude", kinds=NUMBER, instructions=0,
         aliases=("absolute", "fabs"), partials=lambda y, x: (x.sign(),))
SIGN = Op("sign", 1, ref.sign, "-1, 0 or 1; 0 for NaN", kinds=ANY, instructions=3,
          aliases=("sgn",), partials=_flat)
COPYSIGN = Op("copysign", 2, np.copysign, "The magnitude of a with the sign of b",
              partials=lambda y, a, b: (a.sign() * y.sign(), None))
FLOOR = _rounding("floor", np.floor, "Rounds down")
CEIL = _rounding("ceil", np.ceil, "Rounds up")
TRUNC = _rounding("trunc", np.trunc, "Rounds toward zero", "fix")
ROUND = _rounding("round", np.rint, "Rounds to nearest, and ties to even", "rint")

# Selection. The condition comes first.
WHERE = Op("where", 3, np.where, "`a if condition else b`", cuda="{0} ? {1} : {2}", kinds=ANY,
           partials=lambda y, condition, a, b: (None, condition, ~condition))
BRANCH = replace(WHERE, name="branch", doc="`where`, as traced from an `if`", public=False)
MAXIMUM = Op("maximum", 2, np.maximum, "The larger; NaN if either is", kinds=ANY,
             partials=lambda y, a, b: (_share(a, b), _share(b, a)))
MINIMUM = Op("minimum", 2, np.minimum, "The smaller; NaN if either is", kinds=ANY,
             partials=lambda y, a, b: (_share(b, a), _share(a, b)))
CLAMP_MIN = Op("clamp_min", 2, np.maximum, "`maximum`, but a tie's gradient goes to a",
               cuda="cf::maximum({0}, {1})", kinds=ANY, partials=lambda y, a, b: (a >= b, a < b))
CLAMP_MAX = Op("clamp_max", 2, np.minimum, "`minimum`, but a tie's gradient goes to a",
               cuda="cf::minimum({0}, {1})", kinds=ANY, partials=lambda y, a, b: (a <= b, a > b))
FMAX = Op("fmax", 2, np.fmax, "The larger, passing over NaN", kinds=ANY,
          partials=lambda y, a, b: (y == a, y != a))
FMIN = Op("fmin", 2, np.fmin, "The smaller, passing over NaN", kinds=ANY,
          partials=lambda y, a, b: (y == a, y != a))

# Comparisons and logic.
EQ = _predicate("eq", np.equal, "{0} == {1}", "equal")
NE = _predicate("ne", np.not_equal, "{0} != {1}", "not_equal")
LT = _predicate("lt", np.less, "{0} < {1}", "less")
LE = _predicate("le", np.less_equal, "{0} <= {1}", "less_equal")
GT = _predicate("gt", np.greater, "{0} > {1}", "greater")
GE = _predicate("ge", np.greater_equal, "{0} >= {1}", "greater_equal")
LOGICAL_AND = _predicate("logical_and", np.logical_and, "{0} && {1}", doc="Both are nonzero")
LOGICAL_OR = _predicate("logical_or", np.logical_or, "{0} || {1}", doc="Either is nonzero")
LOGICAL_XOR = _predicate("logical_xor", np.logical_xor, "!{0} != !{1}", doc="Just one is nonzero")
LOGICAL_NOT = _predicate("logical_not", np.logical_not, "!{0}", doc="Whether x is zero")
ISNAN = Op("isnan", 1, np.isnan, "Whether x is NaN", kinds=ANY, result=DType.bool)
ISINF = Op("isinf", 1, np.isinf, "Whether x is infinite", kinds=ANY, result=DType.bool)
ISFINITE = Op("isfinite", 1, np.isfinite, "Whether x is finite", kinds=ANY, result=DType.bool)
OVERFLOW = Op("overflow", 1, ref.overflow, "x, or the infinity that it is in f16",
              instructions=2, public=False, partials=lambda y, x: (1,))

# Bits. A shift by less than 0, or by the type's width or more, shifts everything out.
BITWISE_AND = Op("bitwise_and", 2, np.bitwise_and, "`a & b`", kinds=BITS)
BITWISE_OR = Op("bitwise_or", 2, np.bitwise_or, "`a | b`", kinds=BITS)
BITWISE_XOR = Op("bitwise_xor", 2, np.bitwise_xor, "`a ^ b`", kinds=BITS)
BITWISE_NOT = Op("bitwise_not", 1, np.invert, "`~x`", kinds=BITS, aliases=("invert",))
BITWISE_LEFT_SHIFT = Op("bitwise_left_shift", 2, np.left_shift, "`a << b`", kinds=INT,
                        aliases=("left_shift",))
BITWISE_RIGHT_SHIFT = Op("bitwise_right_shift", 2, np.right_shift, "`a >> b`", kinds=INT,
                         aliases=("right_shift",))

# Powers and logarithms.
SQRT = Op("sqrt", 1, np.sqrt, "The square root, exact where it is representable", instructions=11,
          bound=_CLOSE, partials=lambda y, x: (0.5 * y.reciprocal(),))
RSQRT = Op("rsqrt", 1, lambda x: 1 / np.sqrt(x), "`1 / sqrt(x)`", instructions=4, bound=_CLOSE,
           partials=lambda y, x: (-0.5 * y * y * y,))
HYPOT = Op("hypot", 2, np.hypot, "`sqrt(a * a + b * b)`, with no overflow", instructions=22,
           bound=_RELATIVE, partials=lambda y, a, b: (a / y, b / y))
EXP = Op("exp", 1, np.exp, "`e ** x`", instructions=2, bound="2**-21 * max(1, abs(x)) * y",
         partials=lambda y, x: (y,))
EXP2 = Op("exp2", 1, np.exp2, "`2 ** x`", bound=_CLOSE, partials=lambda y, x: (y * math.log(2),))
EXPM1 = Op("expm1", 1, np.expm1, "`exp(x) - 1`", instructions=11,
           bound="2**-20 * max(1, x) * abs(y)", partials=lambda y, x: (y + 1,))
LOG = Op("log", 1, np.log, "The natural logarithm", instructions=16, bound=_MIXED,
         partials=lambda y, x: (x.reciprocal(),))
LOG2 = Op("log2", 1, np.log2, "The logarithm to base 2", instructions=17, bound=_MIXED,
          partials=lambda y, x: (x.reciprocal() * (1 / math.log(2)),))
LOG10 = Op("log10", 1, np.log10, "The logarithm to base 10", instructions=18, bound=_MIXED,
           partials=lambda y, x: (x.reciprocal() * (1 / math.log(10)),))
LOG1P = Op("log1p", 1, np.log1p, "`log(1 + x)`", instructions=16, bound=_MIXED,
           partials=lambda y, x: ((1 + x).reciprocal(),))
ERF = Op("erf", 1, ref.special("erf"), "The error function", instructions=13, bound=_MIXED,
         partials=lambda y, x: (_ERF_SLOPE * (-x * x).exp(),))
ERFC = Op("erfc", 1, ref.special("erfc"), "`1 - erf(x)`", instructions=16,
          bound="2**-20 * max(1, x)**2 * y",
          partials=lambda y, x: (-_ERF_SLOPE * (-x * x).exp(),))

# Circular and hyperbolic functions.
SIN = Op("sin", 1, np.sin, "The sine", instructions=19, bound=_CIRCULAR,
         partials=lambda y, x: (x.cos(),))
COS = Op("cos", 1, np.cos, "The cosine", instructions=21, bound=_CIRCULAR,
         partials=lambda y, x: (-x.sin(),))
TAN = Op("tan", 1, np.tan, "The tangent", instructions=40,
         bound="2**-20 * (abs(y) + (abs(x) >= 2**20) * (1 + y * y))",
         partials=lambda y, x: (1 + y * y,))
ASIN = Op("asin", 1, np.arcsin, "The inverse sine", instructions=22, bound=_RELATIVE,
          aliases=("arcsin",), partials=lambda y, x: ((1 - x * x).rsqrt(),))
ACOS = Op("acos", 1, np.arccos, "The inverse cosine", instructions=23, bound=_RELATIVE,
          aliases=("arccos",), partials=lambda y, x: (-(1 - x * x).rsqrt(),))
ATAN = Op("atan", 1, np.arctan, "The inverse tangent", instructions=18, bound=_RELATIVE,
          aliases=("arctan",), partials=lambda y, x: ((1 + x * x).reciprocal(),))
ATAN2 = Op("atan2", 2, np.arctan2, "The angle of the point (b, a)", instructions=40,
           bound=_RELATIVE, aliases=("arctan2",), partials=_angle_partials)
SINH = Op("sinh", 1, np.sinh, "The hyperbolic sine", instructions=11, bound=_GROWING,
          partials=lambda y, x: (x.cosh(),))
COSH = Op("cosh", 1, np.cosh, "The hyperbolic cosine", instructions=4, bound=_GROWING,
          partials=lambda y, x: (x.sinh(),))
TANH = Op("tanh", 1, np.tanh, "The hyperbolic tangent", instructions=12, bound=_MIXED,
          partials=lambda y, x: (1 - y * y,))
ASINH = Op("asinh", 1, np.arcsinh, "The inverse hyperbolic sine", instructions=27,
           bound=_MIXED, aliases=("arcsinh",), partials=lambda y, x: ((1 + x * x).rsqrt(),))
ACOSH = Op("acosh", 1, np.arccosh, "The inverse hyperbolic cosine", instructions=24,
           bound=_MIXED, aliases=("arccosh",), partials=lambda y, x: ((x * x - 1).rsqrt(),))
ATANH = Op("atanh", 1, np.arctanh, "The inverse hyperbolic tangent", instructions=23,
           bound=_MIXED, aliases=("arctanh",),
           partials=lambda y, x: ((1 - x * x).reciprocal(),))

# Activations.
RELU = Op("relu", 1, lambda x: np.maximum(x, 0), "`maximum(x, 0)`", kinds=NUMBER,
          partials=lambda y, x: (~(y <= 0),))
SIGMOID = Op("sigmoid", 1, ref.sigmoid, "`1 / (1 + exp(-x))`", instructions=4, aliases=("expit",),
             bound="2**-21 * max(1, -x) * y", partials=lambda y, x: (y * (1 - y),))
SILU = Op("silu", 1, lambda x: x * ref.sigmoid(x), "`x * sigmoid(x)`", instructions=5,
          bound=_SCALED, partials=lambda y, x: (x.silu_slope(),))
GELU = Op("gelu", 1, ref.gelu, "x times the normal distribution function",
          instructions=10, bound=_SCALED, partials=lambda y, x: (x.gelu_slope(),))
GELU_TANH = Op("gelu_tanh", 1, ref.gelu_tanh, '`gelu(x, approximate="tanh")`', instructions=7,
               bound=_SCALED, public=False, partials=lambda y, x: (x.gelu_tanh_slope(),))
SOFTPLUS = Op("softplus", 1, ref.softplus, "`log(1 + exp(x))`", instructions=11,
              bound="2**-20 * max(1, -x) * y", partials=lambda y, x: (x.sigmoid(),))
LOGSIGMOID = Op("logsigmoid", 1, lambda x: -ref.softplus(-x), "`log(sigmoid(x))`",
                cuda="-cf::softplus(-{0})", instructions=11, bound="2**-20 * max(1, x) * -y",
                partials=lambda y, x: ((-x).sigmoid(),))
MISH = Op("mish", 1, lambda x: x * np.tanh(ref.softplus(x)), "`x * tanh(softplus(x))`",
          instructions=9, bound=_SCALED,
          partials=lambda y, x: ((t := x.softplus().tanh()) + x * x.sigmoid() * (1 - t * t),))

# For backward programs, where one op is shorter than its parts.
SILU_SLOPE = Op("silu_slope", 1, ref.silu_slope, "The derivative of `silu`", instructions=7,
                bound="2**-20", public=False)
GELU_SLOPE = Op("gelu_slope", 1, ref.gelu_slope, "The derivative of `gelu`", instructions=12,
                bound="2**-20", public=False)
GELU_TANH_SLOPE = Op("gelu_tanh_slope", 1, ref.gelu_tanh_slope, "The derivative of `gelu_tanh`",
                     instructions=12, bound="2**-20", public=False)
DETACH = Op("detach", 1, ref.identity, "x, with no gradient", cuda="{0}", kinds=ANY,
            instructions=0, partials=_flat)
DETACH_AT = Op("detach_at", 2, lambda a, b: a, "a, with no gradient where it equals b", cuda="{0}",
               instructions=0, public=False, partials=lambda y, a, b: (a != b, None))
OVERWRITE = Op("overwrite", 2, lambda a, b: b, "b, whose gradient goes to a", cuda="{1}",
               instructions=0, public=False, partials=lambda y, a, b: (1, None))

# For the planner and for dropout.
ROUND_TF32 = Op("round_tf32", 1, ref.round_tf32, "The nearest TF32 number; finite if x is",
                instructions=6, public=False)
RANDOM_KEY = Op("random_key", 2, ref.random_key, "64 random bits for a seed and a row", kinds=INT,
                result=DType.i64, instructions=44, public=False)
RANDOM_UNIFORM = Op("random_uniform", 2, ref.random_uniform, "In [0, 1), for a key and a column",
                    kinds=INT, result=DType.f32, instructions=8, public=False)

# fmt: on

OPS: dict[str, Op] = {op.name: op for op in list(globals().values()) if isinstance(op, Op)}
