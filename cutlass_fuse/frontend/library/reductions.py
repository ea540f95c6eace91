"""Reductions."""

import math
from typing import Any, NamedTuple

from cutlass_fuse.dtypes import DType, as_dtype
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.library.arguments import axes_of, check_choice, check_kind
from cutlass_fuse.frontend.library.pointwise import cast, power
from cutlass_fuse.frontend.numbers import Size, concrete
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.parameters import Dtype, Int, Ints, Number
from cutlass_fuse.frontend.promotion import apply, as_float, held, truth
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir import nodes, ops


class Extremes(NamedTuple):
    """What `max` and `min` give along a dim."""

    values: Any
    indices: Any


def _axes(input: Traced, dim: Any) -> tuple[int, ...]:
    """As in torch, no dims mean all."""
    return (() if dim is None else axes_of(dim, input.ndim)) or tuple(range(input.ndim))


def _count(input: Traced, dim: Any) -> int:
    return Size(math.prod(input.extents[axis] for axis in _axes(input, dim)))


def _reduce(
    kind: nodes.Reduction, input: Traced, dim: Any, keepdim: bool, first_wins: bool = False
) -> Traced:
    builder, axes = current().builder, _axes(input, dim)
    if _count(input, dim) == 0 and kind.startswith("a"):
        raise FusionError(f"`{kind}` of no elements: axes {axes} of {input.extents} are empty")
    is_bool = input.element is DType.bool
    value = held(input, DType.i32) if is_bool else input.value
    if input.ndim == 0:
        result = Traced(builder.reduce(kind, builder.broadcast(value, [0]), [0]))
    else:
        value = builder.reduce(kind, value, axes, first_wins=first_wins)
        result = Traced(builder.broadcast(value, axes) if keepdim else value)
    return Traced(truth(result)) if is_bool and kind in ("amax", "amin") else result


def converted(input: Traced, dtype: Any) -> Traced:
    return input if dtype is None else cast(input, as_dtype(dtype))


@operation("sum")
def total(
    input: Traced, dim: Ints | None = None, keepdim: bool = False, *, dtype: Dtype | None = None
) -> Traced:
    x = converted(input, dtype)
    if x.element.kind == "float":
        return _reduce("sum", x, dim, keepdim)
    return converted(_reduce("sum", cast(x, DType.i64), dim, keepdim), dtype)


@operation()
def mean(
    input: Traced, dim: Ints | None = None, keepdim: bool = False, *, dtype: Dtype | None = None
) -> Traced:
    x = converted(input, dtype)
    check_kind("the input of `mean`", x, "float")
    return _reduce("sum", x, dim, keepdim) / _count(x, dim)


def _register_spread(name: str, is_root: bool, with_mean: bool) -> Any:
    def spread(
        input: Traced,
        dim: Ints | bool | None = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: Number | None = None,
    ) -> Any:
        check_kind(f"the input of `{name}`", input, "float")
        # torch also has `var(input, unbiased)`.
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        if correction is not None and not unbiased:
            raise FusionError(f"`{name}` takes `unbiased` or `correction`, but not both")
        freedom = _count(input, dim) - (int(unbiased) if correction is None else correction)
        result = _reduce("deviation", input, dim, keepdim) / (freedom if freedom > 0 else 0.0)
        if is_root:  # The slope at 0 is infinite, and torch takes it for 0.
            result = apply(ops.SQRT, apply(ops.DETACH_AT, result, 0))
        return (result, mean(input, dim, keepdim)) if with_mean else result

    return operation(name, method=not with_mean)(spread)


var = _register_spread("var", is_root=False, with_mean=False)
_register_spread("std", is_root=True, with_mean=False)
_register_spread("var_mean", is_root=False, with_mean=True)
_register_spread("std_mean", is_root=True, with_mean=True)


@operation()
def amax(input: Traced, dim: Ints | None = (), keepdim: bool = False) -> Traced:
    return _reduce("amax", input, dim, keepdim)


@operation()
def amin(input: Traced, dim: Ints | None = (), keepdim: bool = False) -> Traced:
    return _reduce("amin", input, dim, keepdim)


@operation()
def argmax(input: Traced, dim: Int | None = None, keepdim: bool = False) -> Traced:
    return _reduce("argmax", input, dim, keepdim)


@operation()
def argmin(input: Traced, dim: Int | None = None, keepdim: bool = False) -> Traced:
    return _reduce("argmin", input, dim, keepdim)


def _register_extreme(name: str, pairwise: ops.Op, kind: nodes.Reduction, position: Any) -> None:
    def extreme(
        input: Traced,
        dim: Int | Traced | None = None,
        keepdim: bool = False,
        *,
        other: Traced | None = None,
    ) -> Any:
        if isinstance(dim, Traced) and other is None:  # torch's `max(input, other)`
            dim, other = None, dim
        if other is not None:
            if dim is not None or keepdim:
                raise FusionError(f"`{name}` of two tensors takes no `dim=` or `keepdim=`")
            return getattr(input, pairwise.name)(other)
        if dim is None:
            return _reduce(kind, input, (), keepdim)
        values = _reduce(kind, input, dim, keepdim, first_wins=True)
        return Extremes(values, position(input, dim, keepdim))

    operation(name)(extreme)


_register_extreme("max", ops.MAXIMUM, "amax", argmax)
_register_extreme("min", ops.MINIMUM, "amin", argmin)


@operation()
def logsumexp(input: Traced, dim: Ints, keepdim: bool = False) -> Traced:
    return _reduce("logsumexp", as_float(input), dim, keepdim)


@operation()
def count_nonzero(input: Traced, dim: Ints | None = None) -> Traced:
    return total(Traced(truth(input)), dim)


def _register_quantifier(name: str, kind: nodes.Reduction, of_nothing: bool) -> None:
    def quantifier(input: Traced, dim: Ints | None = None, keepdim: bool = False) -> Traced:
        flags = Traced(truth(input))
        if dim in ((), []):
            result = flags
        elif _count(input, dim) == 0:
            result = Traced(truth(total(flags, dim, keepdim) + of_nothing))
        else:
            result = _reduce(kind, flags, dim, keepdim)
        return cast(result, DType.u8) if input.element is DType.u8 else result

    operation(name)(quantifier)


_register_quantifier("any", "amax", of_nothing=False)
_register_quantifier("all", "amin", of_nothing=True)


@operation(method=False)
def vector_norm(
    input: Traced,
    ord: Number = 2,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: Dtype | None = None,
) -> Traced:
    x, order = converted(input, dtype), concrete(ord)
    check_kind("the input of a norm", x, "float")
    if math.isinf(order):
        return (amax if order > 0 else amin)(x.abs(), dim, keepdim)
    if order in (0, 1):
        return total(x.abs() if order else x.abs().sign(), dim, keepdim)
    if order < 1:  # The slope at 0 is infinite, and torch takes it for 0.
        x = apply(ops.DETACH_AT, x, 0)
    powers = total(power(x if order == 2 else x.abs(), order), dim, keepdim)
    if order < 0:
        return power(powers, 1 / order)
    # The same value as the root alone, with torch's gradient of zero at the origin.
    return apply(ops.WHERE, powers == 0, 0, power(powers, 1 / order))


@operation("norm", function=False)
def norm_method(
    input: Traced,
    p: Number | str | None = "fro",
    dim: Ints | None = None,
    keepdim: bool = False,
    dtype: Dtype | None = None,
) -> Traced:
    if isinstance(p, str | None):
        check_choice("p", p, ("fro", None))
        p = 2
    return vector_norm(input, p, dim, keepdim, dtype=dtype)


@operation(method=False)
def norm(
    input: Traced,
    p: Number | str | None = "fro",
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: Dtype | None = None,
) -> Traced:
    return norm_method(input, p, dim, keepdim, dtype)


@operation("linalg.norm", function=False, method=False)
def matrix_or_vector_norm(
    input: Traced,
    ord: Number | str | None = None,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: Dtype | None = None,
) -> Traced:
    """`linalg.norm`, which over two axes means a matrix norm."""
    order, axes = concrete(ord), _axes(input, dim)
    if order is None or (len(axes) == 1 and order != "fro") or (len(axes), order) == (2, "fro"):
        return norm(input, order, dim, keepdim, dtype=dtype)
    if len(axes) != 2 or order not in (1, -1, math.inf, -math.inf):
        raise FusionError(
            f"the matrix norm of order {order} over axes {axes} is not supported",
            hint="use `vector_norm`",
        )
    summed, compared = axes if abs(order) == 1 else axes[::-1]
    sums = vector_norm(input, 1, summed, True, dtype=dtype)
    if order > 0 and input.extents[compared] == 0:
        return total(sums, axes, keepdim)
    return (amax if order > 0 else amin)(sums, axes, keepdim)
