"""Matrix products in all their spellings."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cutlass_fuse.dtypes import DType, as_dtype
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.autocast import lowered
from cutlass_fuse.frontend.library.arguments import check_kind
from cutlass_fuse.frontend.library.pointwise import add, cast, scaled, truncated, where
from cutlass_fuse.frontend.library.writes import update
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.parameters import Dtype, Scalar
from cutlass_fuse.frontend.promotion import common_shape, relabelled
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir.nodes import Val


def _product(a: Val, b: Val, offsets: Val | None = None) -> Traced:
    both_fp8 = {a.dtype, b.dtype} <= {DType.e4m3, DType.e5m2}
    if (a.dtype is not b.dtype and not both_fp8) or a.dtype is DType.bool:
        raise FusionError(
            f"cannot multiply a matrix of {a.dtype} by one of {b.dtype}",
            hint="give both the same dtype with `.to`",
        )
    tracer = current()
    value = tracer.builder.matmul(
        a,
        b,
        offsets,
        allow_tf32=tracer.options.allow_tf32,
        fast_accumulation=tracer.options.fast_accumulation,
    )
    return Traced(value)


def mismatch(a: Traced, b: Traced, hint: str | None = None) -> FusionError:
    if hint is None and a.ndim and b.ndim == 2 and a.extents[-1] == b.extents[1]:
        left, right = a.value.label or "x", b.value.label or "w"
        hint = f"{right} looks like a Linear weight; did you mean `{left} @ {right}.T`?"
    hint = hint or "the last axis of the first must match the last but one of the second"
    return FusionError(f"cannot multiply {a.extents} by {b.extents}", hint)


@operation()
def matmul(input: Traced, other: Traced) -> Traced:
    a, b = lowered(input), lowered(other)
    if a.ndim == 0 or b.ndim == 0 or a.extents[-1] != b.extents[-min(b.ndim, 2)]:
        raise mismatch(a, b)
    try:
        batch = np.broadcast_shapes(a.extents[:-2], b.extents[:-2])
    except ValueError:
        raise mismatch(a, b, "the leading axes must broadcast") from None
    rows, columns = a.extents[-2:-1], b.extents[-1:] if b.ndim > 1 else ()
    m, n, k = math.prod(rows), math.prod(columns), a.extents[-1]
    builder = current().builder
    if math.prod(b.extents[:-2]) == 1:
        left = builder.reshape(a.value, (math.prod(a.extents[:-1]), k))
        right = builder.reshape(b.value, (k, n))
    else:
        left, right = _batched(a, batch, (m, k)), _batched(b, batch, (k, n))
    return Traced(builder.reshape(_product(left, right).value, (*batch, *rows, *columns)))


def _batched(x: Traced, batch: Sequence[int], matrix: tuple[int, int]) -> Val:
    builder = current().builder
    if math.prod(x.extents[:-2]) == 1:
        return builder.reshape(x.value, (1, *matrix))
    return builder.reshape(builder.expand(x.value, (*batch, *matrix)), (math.prod(batch), *matrix))


def _ranked(name: str, a: Traced, b: Traced, ranks: tuple[int, int], out_dtype: Any) -> Traced:
    if (a.ndim, b.ndim) != ranks or a.extents[:-2] != b.extents[:-2]:
        raise mismatch(a, b, f"`{name}` takes {ranks[0]} and {ranks[1]} axes; `@` broadcasts")
    return _typed(matmul(a, b), out_dtype)


def _typed(result: Traced, out_dtype: Any) -> Traced:
    return result if out_dtype is None else relabelled(result, as_dtype(out_dtype))


@operation("mm", "_int_mm")
def mm(input: Traced, mat2: Traced, out_dtype: Dtype | None = None) -> Traced:
    return _ranked("mm", input, mat2, (2, 2), out_dtype)


@operation()
def bmm(input: Traced, mat2: Traced, out_dtype: Dtype | None = None) -> Traced:
    return _ranked("bmm", input, mat2, (3, 3), out_dtype)


@operation()
def mv(input: Traced, vec: Traced) -> Traced:
    return _ranked("mv", input, vec, (2, 1), None)


@operation()
def dot(input: Traced, tensor: Traced) -> Traced:
    return _ranked("dot", input, tensor, (1, 1), None)


@operation()
def outer(input: Traced, vec2: Traced) -> Traced:
    if (input.ndim, vec2.ndim) != (1, 1):
        raise mismatch(input, vec2, "`outer` takes two vectors")
    return input[:, None] * vec2


def _added(product: Traced, addend: Traced | None, beta: Any = 1, alpha: Any = 1) -> Traced:
    if product.element.kind != "float":
        beta, alpha = truncated(beta), truncated(alpha)
    result: Traced = scaled(product, alpha)
    if addend is None:
        return result
    addend = lowered(addend)
    if common_shape([result.value, addend.value]) != product.extents:
        raise FusionError(f"cannot add {addend.extents} to a product of shape {product.extents}")
    # As in BLAS, NaN in an addend that is left out does not show.
    if isinstance(beta, Traced):
        return add(result, where(beta == 0, 0, addend), alpha=beta)
    return result if beta == 0 else add(result, addend, alpha=beta)


@operation()
def addmm(
    input: Traced,
    mat1: Traced,
    mat2: Traced,
    out_dtype: Dtype | None = None,
    *,
    beta: Scalar = 1,
    alpha: Scalar = 1,
) -> Traced:
    return _typed(_added(mm(mat1, mat2), input, beta, alpha), out_dtype)


@operation()
def baddbmm(
    input: Traced,
    batch1: Traced,
    batch2: Traced,
    out_dtype: Dtype | None = None,
    *,
    beta: Scalar = 1,
    alpha: Scalar = 1,
) -> Traced:
    return _typed(_added(bmm(batch1, batch2), input, beta, alpha), out_dtype)


@operation()
def addmv(
    input: Traced, mat: Traced, vec: Traced, *, beta: Scalar = 1, alpha: Scalar = 1
) -> Traced:
    return _added(mv(mat, vec), input, beta, alpha)


@operation()
def addbmm(
    input: Traced, batch1: Traced, batch2: Traced, *, beta: Scalar = 1, alpha: Scalar = 1
) -> Traced:
    """The sum over the batch is one product, in which the batch is a part of K."""
    if (batch1.ndim, batch2.ndim) != (3, 3) or batch1.extents[::2] != batch2.extents[:2]:
        raise mismatch(batch1, batch2, "`addbmm` takes (batch, M, K) and (batch, K, N)")
    return addmm(
        input, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), beta=beta, alpha=alpha
    )


def _register_in_place(product: Callable[..., Traced]) -> None:
    """As an op of its own, since autocast lowers a product but not its form in place."""

    @functools.wraps(product)
    def in_place(input: Traced, *args: Any, **kwargs: Any) -> Traced:
        return update(input, product(input, *args, **kwargs))

    operation(f"{product.__name__}_", function=False)(in_place)


for _each in (addmm, baddbmm, addmv, addbmm):
    _register_in_place(_each)


@operation(method=False)
def linear(input: Traced, weight: Traced, bias: Traced | None = None) -> Traced:
    if weight.ndim not in (1, 2) or input.extents[-1:] != weight.extents[-1:]:
        raise FusionError(
            f"cannot apply a weight of shape {weight.extents} to {input.extents}",
            hint="a Linear weight is (out_features, in_features)",
        )
    return _added(matmul(input, weight.T), bias)


def check_no_bias(bias: Any) -> None:
    if bias is not None:
        raise FusionError("`grouped_mm` takes no `bias`, as in torch", "add it to the result")


@operation(method=False)
def grouped_mm(
    mat_a: Traced,
    mat_b: Traced,
    offs: Traced | None = None,
    bias: Traced | None = None,
    out_dtype: Dtype | None = None,
) -> Traced:
    """Rows `offs[g - 1]:offs[g]` of `mat_a` times `mat_b[g]`. Rows past the last offset are 0."""
    check_no_bias(bias)
    if offs is None:
        return bmm(mat_a, mat_b, out_dtype)
    if (mat_a.ndim, mat_b.ndim) != (2, 3) or mat_a.extents[1] != mat_b.extents[1]:
        hint = "`grouped_mm` takes (rows, K) and (groups, K, N); for Linear weights, pass `w.mT`"
        raise mismatch(mat_a, mat_b, hint)
    check_kind("`offs`", offs, "int")
    if offs.extents != mat_b.extents[:1]:
        raise FusionError(
            f"offsets of shape {offs.extents} do not fit {mat_b.extents[0]} groups",
            hint="give the end of each group, as `counts.cumsum(0)` does",
        )
    return _typed(
        _product(lowered(mat_a).value, lowered(mat_b).value, cast(offs, DType.i32).value), out_dtype
    )


@operation(method=False)
def _grouped_mm(
    input: Traced,
    mat2: Traced,
    offs: Traced | None = None,
    bias: Traced | None = None,
    out_dtype: Dtype | None = None,
) -> Traced:
    return grouped_mm(input, mat2, offs, bias, out_dtype)


@operation("_scaled_mm", method=False)
def scaled_mm(
    input: Traced,
    mat2: Traced,
    scale_a: Traced,
    scale_b: Traced,
    bias: Traced | None = None,
    scale_result: Traced | None = None,
    out_dtype: Dtype | None = None,
    use_fast_accum: bool = False,
) -> Traced:
    """`torch._scaled_mm`, with one scale for each tensor, or for each row and column."""
    if scale_result is not None:
        raise FusionError("`scale_result` is not supported", "scale the result before you cast it")
    tracer, options = current(), current().options
    tracer.options = replace(options, fast_accumulation=options.fast_accumulation or use_fast_accum)
    try:
        product = mm(input, mat2)
    finally:
        tracer.options = options
    rows, columns = product.extents
    product = (
        product * _scale("scale_a", scale_a, (rows, 1)) * _scale("scale_b", scale_b, (1, columns))
    )
    if bias is not None and bias.value.numel != columns:
        raise FusionError(f"a `bias` of shape {bias.extents} does not fit {columns} columns")
    result = _added(product, bias if bias is None else bias.flatten())
    return _typed(result, input.element if out_dtype is None else out_dtype)


def _scale(name: str, scale: Traced, shape: tuple[int, int]) -> Traced:
    if scale.value.numel == 1:
        return scale.reshape(())
    if scale.extents != shape:
        raise FusionError(f"`{name}` has shape {scale.extents}, and must be one number or {shape}")
    return scale
