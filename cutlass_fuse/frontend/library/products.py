"""Matrix products in all their spellings."""

import math
import string
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cutlass_fuse.dtypes import DType, as_dtype
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.library import views
from cutlass_fuse.frontend.library.arguments import check_choice, check_kind
from cutlass_fuse.frontend.library.pointwise import add, cast, scaled, where
from cutlass_fuse.frontend.library.reductions import total
from cutlass_fuse.frontend.numbers import concrete
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.promotion import as_traced, relabelled
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir.nodes import Val


def _autocast(operand: Any) -> Traced:
    x, dtype = as_traced(operand), current().options.autocast
    eligible = x.element in (DType.f16, DType.bf16, DType.f32) and x.element is not dtype
    return cast(x, dtype) if dtype is not None and eligible else x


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


def _mismatch(a: Traced, b: Traced, hint: str | None = None) -> FusionError:
    if hint is None and a.ndim and b.ndim == 2 and a.extents[-1] == b.extents[1]:
        left, right = a.value.label or "x", b.value.label or "w"
        hint = f"{right} looks like a Linear weight; did you mean `{left} @ {right}.T`?"
    hint = hint or "the last axis of the first must match the last but one of the second"
    return FusionError(f"cannot multiply {a.extents} by {b.extents}", hint)


@operation()
def matmul(input: Traced, other: Traced) -> Traced:
    a, b = _autocast(input), _autocast(other)
    if a.ndim == 0 or b.ndim == 0 or a.extents[-1] != b.extents[-min(b.ndim, 2)]:
        raise _mismatch(a, b)
    try:
        batch = np.broadcast_shapes(a.extents[:-2], b.extents[:-2])
    except ValueError:
        raise _mismatch(a, b, "the leading axes must broadcast") from None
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
        raise _mismatch(a, b, f"`{name}` takes {ranks[0]} and {ranks[1]} axes; `@` broadcasts")
    return _typed(matmul(a, b), out_dtype)


def _typed(result: Traced, out_dtype: Any) -> Traced:
    return result if out_dtype is None else relabelled(result, as_dtype(out_dtype))


@operation("mm", "_int_mm")
def mm(input: Traced, mat2: Traced, out_dtype: Any = None) -> Traced:
    return _ranked("mm", input, mat2, (2, 2), out_dtype)


@operation()
def bmm(input: Traced, mat2: Traced, out_dtype: Any = None) -> Traced:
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
        raise _mismatch(input, vec2, "`outer` takes two vectors")
    return input[:, None] * vec2


def _added(product: Traced, addend: Any, beta: Any = 1, alpha: Any = 1) -> Traced:
    result: Traced = scaled(product, alpha)
    if addend is None or beta == 0:  # As in BLAS, NaN in an addend that is left out does not show.
        return result
    result = add(result, _autocast(addend), alpha=beta)
    if result.extents != product.extents:
        raise FusionError(f"cannot add {addend.extents} to a product of shape {product.extents}")
    return result


@operation()
def addmm(input: Traced, mat1: Traced, mat2: Traced, *, beta: Any = 1, alpha: Any = 1) -> Traced:
    return _added(mm(mat1, mat2), input, beta, alpha)


@operation()
def baddbmm(
    input: Traced, batch1: Traced, batch2: Traced, *, beta: Any = 1, alpha: Any = 1
) -> Traced:
    return _added(bmm(batch1, batch2), input, beta, alpha)


@operation(method=False)
def linear(input: Traced, weight: Traced, bias: Traced | None = None) -> Traced:
    if weight.ndim not in (1, 2) or input.extents[-1:] != weight.extents[-1:]:
        raise FusionError(
            f"cannot apply a weight of shape {weight.extents} to {input.extents}",
            hint="a Linear weight is (out_features, in_features)",
        )
    return _added(matmul(input, weight.T), bias)


@operation("grouped_mm", "_grouped_mm", method=False)
def grouped_mm(
    mat_a: Traced,
    mat_b: Traced,
    offs: Traced | None = None,
    bias: Traced | None = None,
    out_dtype: Any = None,
) -> Traced:
    """Rows `offs[g - 1]:offs[g]` of `mat_a` times `mat_b[g]`. Rows past the last offset are 0."""
    if bias is not None:
        raise FusionError("`grouped_mm` takes no bias, as in torch", "add it to the result")
    if offs is None:
        return bmm(mat_a, mat_b, out_dtype)
    a, b = _autocast(mat_a), _autocast(mat_b)
    if (a.ndim, b.ndim) != (2, 3) or a.extents[1] != b.extents[1]:
        hint = "`grouped_mm` takes (rows, K) and (groups, K, N); for Linear weights, pass `w.mT`"
        raise _mismatch(a, b, hint)
    check_kind("`offs`", offs, "int")
    if offs.extents != b.extents[:1]:
        raise FusionError(
            f"offsets of shape {offs.extents} do not fit {b.extents[0]} groups",
            hint="give the end of each group, as `counts.cumsum(0)` does",
        )
    return _typed(_product(a.value, b.value, cast(offs, DType.i32).value), out_dtype)


@operation("_scaled_mm", method=False)
def scaled_mm(
    input: Traced,
    mat2: Traced,
    scale_a: Traced,
    scale_b: Traced,
    bias: Traced | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Traced:
    """`torch._scaled_mm`, with one scale for each tensor, or for each row and column."""
    tracer, options = current(), current().options
    tracer.options = replace(options, fast_accumulation=options.fast_accumulation or use_fast_accum)
    try:
        product = mm(input, mat2)
    finally:
        tracer.options = options
    return _typed(_added(product * scale_a * scale_b, bias), out_dtype or input.element)


@operation(method=False)
def cdist(
    x1: Traced, x2: Traced, p: Any = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary"
) -> Traced:
    """Euclidean distances, always by way of a product, as torch's are from 26 rows on."""
    check_choice("p", concrete(p), (2,))
    modes = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist")
    check_choice("compute_mode", compute_mode, modes)
    squares = total(x1 * x1, -1, True) - 2 * matmul(x1, x2.mT) + total(x2 * x2, -1)[..., None, :]
    return where(squares <= 0, 0, squares.sqrt())


@operation(method=False)
def einsum(equation: str, *operands: Any) -> Traced:
    tensors = list(operands[0] if isinstance(operands[0], Sequence) else operands)
    terms, output = _parse(equation, tensors)
    if len(tensors) == 1:
        x, labels = _summed(tensors[0], terms[0], output)
        return _arranged(x, labels, output)
    a, left = _summed(tensors[0], terms[0], terms[1] + output)
    b, right = _summed(tensors[1], terms[1], left + output)
    batch = [label for label in output if label in left and label in right]
    rows = [label for label in output if label not in right]
    columns = [label for label in output if label not in left]
    inner = [label for label in left if label not in output]
    if not inner:
        return _arranged(a, left, output) * _arranged(b, right, output)
    a, b = _arranged(a, left, batch + rows + inner), _arranged(b, right, batch + inner + columns)
    split = len(batch)
    m, k = a.extents[split : -len(inner)], a.extents[-len(inner) :]
    n = b.extents[split + len(inner) :]
    if k != b.extents[split : split + len(inner)]:
        raise _mismatch(tensors[0], tensors[1], f"the summed axes of {equation!r} must be equal")
    product = matmul(
        views.reshape(a, (*a.extents[:split], math.prod(m), math.prod(k))),
        views.reshape(b, (*b.extents[:split], math.prod(k), math.prod(n))),
    )
    result = views.reshape(product, (*product.extents[:split], *m, *n))
    return Traced(_arranged(result, batch + rows + columns, output).value)


def _parse(equation: str, tensors: Sequence[Traced]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. Those under `...` are "-1", "-2", ...."""
    inputs, arrow, output = equation.replace(" ", "").replace("...", "*").partition("->")
    texts = inputs.split(",")
    if not len(texts) == len(tensors) <= 2:
        raise FusionError(
            f"{equation!r} has {len(texts)} terms, for {len(tensors)} tensors",
            hint="`einsum` takes one or two tensors, with a term for each",
        )

    def labels(text: str, hidden: int) -> list[str]:
        before, dots, after = text.partition("*")
        found = [*before, *(map(str, range(-hidden, 0)) if dots else ()), *after]
        if len(set(found)) != len(found) or (before + after).strip(string.ascii_letters):
            raise FusionError(f"cannot read {equation!r}", "use each letter once in a term")
        return found

    hidden = [x.ndim - len(text.replace("*", "")) for text, x in zip(texts, tensors, strict=True)]
    terms = [labels(text, count) for text, count in zip(texts, hidden, strict=True)]
    if not arrow:
        output = "*" + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    result = labels(output, max(hidden))
    fits = all(len(term) == x.ndim for term, x in zip(terms, tensors, strict=True))
    if not fits or not set(result) <= {label for term in terms for label in term}:
        shapes = " and ".join(str(x.extents) for x in tensors)
        raise FusionError(f"{equation!r} does not fit {shapes}", "give each axis one letter")
    return terms, result


def _summed(x: Traced, labels: list[str], needed: list[str]) -> tuple[Traced, list[str]]:
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return total(x, axes) if axes else x, [label for label in labels if label in needed]


def _arranged(x: Traced, labels: list[str], order: list[str]) -> Traced:
    """`x` with its axes in `order`, and an axis of size 1 for each label that it lacks."""
    x = views.permute(x, [labels.index(label) for label in order if label in labels])
    return x[tuple(slice(None) if label in labels else None for label in order)]
