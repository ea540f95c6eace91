"""Reductions."""

import math
from typing import Any, NamedTuple

from cutlass_fuse.dtypes import DType, as_dtype
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.library.arguments import axes_of, check_choice, check_kind, integer
from cutlass_fuse.frontend.library.pointwise import cast, power
from cutlass_fuse.frontend.numbers import Size, concrete
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.promotion import apply, held, truth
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
    if not isinstance(keepdim, bool):
        raise FusionError("`keepdim` must be True or False", "give several dims as a tuple")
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
def total(input: Traced, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
    x = converted(input, dtype)
    if x.element.kind == "float":
        return _reduce("sum", x, dim, keepdim)
    return converted(_reduce("sum", cast(x, DType.i64), dim, keepdim), dtype)


@operation()
def mean(input: Traced, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
    x = converted(input, dtype)
    check_kind("the input of `mean`", x, "float")
    return _reduce("sum", x, dim, keepdim) / _count(x, dim)


@operation()
def var(
    input: Traced,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Traced:
    check_kind("the input of `var` or `std`", input, "float")
    if isinstance(dim, bool):  # torch's `var(input, unbiased)`
        dim, unbiased = None, dim
    freedom = _count(input, dim) - (int(unbiased) if correction is None else correction)
    return _reduce("deviation", input, dim, keepdim) / (freedom if freedom > 0 else 0.0)


@operation()
def std(input: Traced, *args: Any, **kwargs: Any) -> Traced:
    return apply(ops.SQRT, var(input, *args, **kwargs))


@operation(method=False)
def var_mean(
    input: Traced, dim: Any = None, unbiased: bool = True, keepdim: bool = False, **kwargs: Any
) -> tuple[Traced, Traced]:
    return var(input, dim, unbiased, keepdim, **kwargs), mean(input, dim, keepdim)


@operation(method=False)
def std_mean(input: Traced, *args: Any, **kwargs: Any) -> tuple[Traced, Traced]:
    variance, centre = var_mean(input, *args, **kwargs)
    return apply(ops.SQRT, variance), centre


@operation()
def amax(input: Traced, dim: Any = (), keepdim: bool = False) -> Traced:
    return _reduce("amax", input, dim, keepdim)


@operation()
def amin(input: Traced, dim: Any = (), keepdim: bool = False) -> Traced:
    return _reduce("amin", input, dim, keepdim)


@operation()
def argmax(input: Traced, dim: Any = None, keepdim: bool = False) -> Traced:
    return _reduce("argmax", input, None if dim is None else integer(dim), keepdim)


@operation()
def argmin(input: Traced, dim: Any = None, keepdim: bool = False) -> Traced:
    return _reduce("argmin", input, None if dim is None else integer(dim), keepdim)


def _register_extreme(name: str, pairwise: ops.Op, kind: nodes.Reduction, position: Any) -> None:
    def extreme(input: Traced, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if isinstance(dim, Traced) or other is not None:
            return apply(pairwise, input, dim if other is None else other)
        if dim is None:
            return _reduce(kind, input, (), keepdim)
        values = _reduce(kind, input, dim, keepdim, first_wins=True)
        return Extremes(values, position(input, dim, keepdim))

    operation(name)(extreme)


_register_extreme("max", ops.MAXIMUM, "amax", argmax)
_register_extreme("min", ops.MINIMUM, "amin", argmin)


@operation()
def logsumexp(input: Traced, dim: Any, keepdim: bool = False) -> Traced:
    x = input if input.element.kind == "float" else cast(input, DType.f32)
    return _reduce("logsumexp", x, dim, keepdim)


@operation()
def count_nonzero(input: Traced, dim: Any = None) -> Traced:
    return total(Traced(truth(input)), dim)


def _register_quantifier(name: str, kind: nodes.Reduction, of_nothing: bool) -> None:
    def quantifier(input: Traced, dim: Any = None, keepdim: bool = False) -> Traced:
        flags = Traced(truth(input))
        if _count(input, dim) == 0:
            return Traced(truth(total(flags, dim, keepdim) + of_nothing))
        result = flags if dim in ((), []) else _reduce(kind, flags, dim, keepdim)
        return cast(result, DType.u8) if input.element is DType.u8 else result

    operation(name)(quantifier)


_register_quantifier("any", "amax", of_nothing=False)
_register_quantifier("all", "amin", of_nothing=True)


@operation(method=False)
def vector_norm(
    input: Traced, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Traced:
    x, order = converted(input, dtype), concrete(ord)
    check_kind("the input of a norm", x, "float")
    if math.isinf(order):
        return (amax if order > 0 else amin)(x.abs(), dim, keepdim)
    if order in (0, 1):
        return total(x.abs() if order else x.abs().sign(), dim, keepdim)
    powers = total(power(x if order == 2 else x.abs(), order), dim, keepdim)
    # The same value as the root alone, with torch's gradient of zero at the origin.
    return apply(ops.WHERE, powers == 0, 0, power(powers, 1 / order))


@operation()
def norm(
    input: Traced, p: Any = "fro", dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Traced:
    if isinstance(p, str | None):
        check_choice("p", p, ("fro", None))
        p = 2
    return vector_norm(input, p, dim, keepdim, dtype=dtype)


def matrix_or_vector_norm(
    input: Any, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Traced:
    """`linalg.norm`, which over two axes means a matrix norm."""
    if ord not in (None, "fro") and len(_axes(input, dim)) != 1:
        raise FusionError(f"the matrix norm of order {ord} is not supported", "use `vector_norm`")
    return norm(input, ord, dim, keepdim, dtype=dtype)
