"""What NumPy gives for a sample of a result, and how far from that a right kernel may be.

Most results agree within two roundings. Where they do not, the function may be magnifying errors
that kernels are allowed, as `sin(30 * y)` does. The sample is then evaluated again with such errors
put in, and each element may be off by twice as much as it moves.
"""

from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import nodes
from cutlass_fuse.ir.evaluator import Array
from cutlass_fuse.ir.sampling import Sample, Source

# Two steps of each type. f32 is held to half a step of f16.
_RELATIVE = {DType.e5m2: 2**-1, DType.e4m3: 2**-2, DType.bf16: 2**-6, DType.f16: 2**-9}
_FINEST = 2**-11
ELEMENTS_TO_A_FLIP = 200  # Rounding rightly flips the odd comparison or argmin.
_SHORTEST_LINE = 8
# The errors are all up, all down, and then twice at random and in the opposite directions.
_DRAWS = [(seed, sign) for seed in (None, 1, 2) for sign in (1, -1)]


def relative_tolerance(dtype: DType) -> float:
    return _RELATIVE.get(dtype, _FINEST) if dtype.kind == "float" else 0


def finite_sizes(values: Array) -> Array:
    """Absolute values in f32, with 0 for NaN and the infinities."""
    return np.asarray(np.nan_to_num(np.abs(values.astype(np.float32)), posinf=0))


def _product_error(expr: nodes.MatmulOp) -> float:
    """Relative to the product's typical size. See "Accuracy of products" in docs/numerics.md."""
    left, right = expr.inputs[:2]
    if left.dtype.itemsize == 1:
        return 2**-5 if expr.fast_accumulation else 2**-10
    if left.dtype is DType.f32:
        return 2**-9 if expr.allow_tf32 else 2**-18
    if not (nodes.is_exact(left) and nodes.is_exact(right)):
        return 2**-7  # The planner may round a computed operand at another step.
    return 2**-15 * max(1, left.shape[-1] / 4096)


def _allowed_error(expr: nodes.Expr, operands: list[Array], result: Array) -> Array | None:
    sizes = finite_sizes(result)
    match expr:
        case nodes.MatmulOp():
            return np.asarray(_product_error(expr) * (sizes + sizes.mean()))
        case nodes.ReductionOp("sum", axes):
            return np.asarray(2**-20 * np.abs(operands[0].astype(np.float32)).sum(axes))
        case nodes.ReductionOp("logsumexp" | "sumexp" | "deviation"):
            return np.asarray(2**-17 * (sizes + 1))
        case nodes.Pointwise(op) if op.bound != "0":
            return np.asarray(2**-17 * (sizes + 1))
    return None


def _disturb(
    generator: np.random.Generator | None,
    sign: int,
    expr: nodes.Expr,
    operands: list[Array],
    result: Array,
) -> Array:
    if expr.output.dtype.kind != "float" or not result.size:
        return result
    if (error := _allowed_error(expr, operands, result)) is None:
        return result
    signs = (
        sign
        if generator is None
        else generator.choice(np.array([sign, -sign], np.int8), result.shape)
    )
    return np.asarray(result + signs * np.nan_to_num(error, posinf=0), result.dtype)


def _are_flips(wrong: NDArray[np.bool_]) -> bool:
    """Few and scattered. Four neighbours are a wrong tile, and half a line is a wrong line."""
    count = np.count_nonzero(wrong)
    if not 0 < count <= wrong.size // ELEMENTS_TO_A_FLIP:
        return not count
    wrong = wrong.squeeze()
    if wrong.ndim < 2:
        return not (np.convolve(wrong, np.ones(4, np.int8)) == 4).any()
    rows = wrong.reshape(-1, wrong.shape[-1])
    pairs = rows[1:] & rows[:-1]
    lines = (rows.mean(axis) for axis in (0, 1) if rows.shape[axis] >= _SHORTEST_LINE)
    return not (pairs[:, 1:] & pairs[:, :-1]).any() and all(line.max() < 0.5 for line in lines)


def _distance(actual: Array, expected: Array) -> Array:
    """0 where both are NaN or the same infinity, and infinite where only one is."""
    with np.errstate(all="ignore"):
        got, wanted = actual.astype(np.float64), expected.astype(np.float64)
        same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        return np.where(same, 0, np.nan_to_num(np.abs(got - wanted), nan=np.inf, posinf=np.inf))


class Expectation:
    def __init__(self, sample: Sample, source: Source) -> None:
        self._evaluate = partial(sample.evaluate, source)
        self.values = self._evaluate()
        self.most_spread = 0.0  # the largest finite one, once it has been needed

        sizes = finite_sizes(self.values)
        # Near zero, a result is as uncertain as its neighbours. Large ones, such as a mask's -1e9,
        # must not count among those.
        small = np.quantile(sizes[sizes > 0], 0.25) if sizes.any() else 0
        self._rounding = relative_tolerance(sample.fusion.outputs[0].dtype) * (sizes + small)

    @cached_property
    def _spread(self) -> Array:
        spread = np.zeros(self.values.shape)
        for seed, sign in _DRAWS:
            generator = None if seed is None else np.random.default_rng(seed)
            moved = self._evaluate(partial(_disturb, generator, sign))
            spread = np.maximum(spread, _distance(moved, self.values))
        self.most_spread = float(np.max(spread, where=np.isfinite(spread), initial=0))
        return spread

    def disagreement(self, actual: Array) -> str | None:
        """How a kernel's sample differs by more than a right one's may, if it does."""
        bits = f"u{actual.itemsize}"
        differs = np.asarray(actual.view(bits) != self.values.view(bits))
        distance = _distance(actual[differs], self.values[differs])
        wrong = np.zeros(differs.shape, np.bool_)
        wrong[differs] = distance > np.asarray(self._rounding)[differs]
        if not _are_flips(wrong):
            wrong[differs] = distance > np.asarray(self._rounding + 2 * self._spread)[differs]
        if _are_flips(wrong):
            return None
        return f"{np.count_nonzero(wrong)} of {wrong.size} elements are wrong"
