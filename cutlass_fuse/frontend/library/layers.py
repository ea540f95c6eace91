"""Normalisations, and elementwise losses. None of them rounds on the way."""

from typing import Any

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.library.arguments import check_choice, check_kind, integers
from cutlass_fuse.frontend.library.pointwise import clamp_min, square
from cutlass_fuse.frontend.library.reductions import (
    mean,
    total,
    var,
    vector_norm,
)
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.promotion import apply, relabelled
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir import ops


def _normalised_axes(input: Traced, normalized_shape: Any, *parameters: Any) -> tuple[int, ...]:
    check_kind("the input of a normalisation", input, "float")
    shape = integers(normalized_shape)
    if not shape or input.extents[-len(shape) :] != shape:
        raise FusionError(
            f"`normalized_shape` is {shape}, but the input's shape is {input.extents}",
            hint="give the sizes of the last axes, as in `x.shape[-1:]`",
        )
    for parameter in parameters:
        if parameter is not None and parameter.extents != shape:
            raise FusionError(f"a weight or bias of shape {parameter.extents} must be {shape}")
    return tuple(range(-len(shape), 0))


def _affine(x: Traced, weight: Traced | None, bias: Traced | None) -> Traced:
    result = x if weight is None else x * weight
    return relabelled(result if bias is None else result + bias, x.element)


@operation(method=False)
def layer_norm(
    input: Traced,
    normalized_shape: Any,
    weight: Traced | None = None,
    bias: Traced | None = None,
    eps: Any = 1e-5,
    cudnn_enable: bool = True,
) -> Traced:
    axes = _normalised_axes(input, normalized_shape, weight, bias)
    scale = apply(ops.RSQRT, var(input, axes, False, True) + eps)
    return _affine((input - mean(input, axes, True)) * scale, weight, bias)


@operation(method=False)
def rms_norm(
    input: Traced, normalized_shape: Any, weight: Traced | None = None, eps: Any = None
) -> Traced:
    axes = _normalised_axes(input, normalized_shape, weight)
    if eps is None:
        eps = 2.0**-52 if input.element is DType.f64 else 2.0**-23
    return _affine(input * apply(ops.RSQRT, mean(input * input, axes, True) + eps), weight, None)


@operation(method=False)
def normalize(input: Traced, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12) -> Traced:
    return input * clamp_min(vector_norm(input, p, dim, True), eps).reciprocal()


@operation(method=False)
def cosine_similarity(x1: Traced, x2: Traced, dim: Any = 1, eps: Any = 1e-8) -> Traced:
    a, b = x1.expand_as(x1 * x2), x2.expand_as(x1 * x2)
    lengths = clamp_min(vector_norm(a, 2, dim), eps) * clamp_min(vector_norm(b, 2, dim), eps)
    return total(a * b, dim) / lengths


def check_reduction(reduction: str, size_average: Any, reduce: Any) -> None:
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if size_average is not None or reduce is not None:
        raise FusionError("`size_average` and `reduce` are not supported", "use `reduction=`")


def reduced(losses: Traced, reduction: str) -> Traced:
    return losses if reduction == "none" else (mean if reduction == "mean" else total)(losses)


def _register_distance(name: str, distance: Any) -> None:
    def loss(
        input: Traced,
        target: Traced,
        size_average: Any = None,
        reduce: Any = None,
        reduction: str = "mean",
        weight: Traced | None = None,
    ) -> Traced:
        check_reduction(reduction, size_average, reduce)
        losses: Traced = distance(input - target)
        if weight is None:
            return reduced(losses, reduction)
        if reduction == "mean":
            return total(losses * weight) / total(weight.expand_as(losses))
        return reduced(losses * weight, reduction)

    operation(name, method=False)(loss)


_register_distance("mse_loss", square)
_register_distance("l1_loss", abs)


@operation(method=False)
def binary_cross_entropy_with_logits(
    input: Traced,
    target: Traced,
    weight: Traced | None = None,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    pos_weight: Traced | None = None,
) -> Traced:
    check_reduction(reduction, size_average, reduce)
    positive = apply(ops.LOGSIGMOID, input)
    if pos_weight is not None:
        positive = positive * ((pos_weight - 1) * target + 1)
    losses = (1 - target) * input - positive
    return reduced(losses if weight is None else losses * weight, reduction)
