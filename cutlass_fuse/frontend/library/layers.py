"""Softmax, normalisations and losses. None of them rounds on the way."""

import operator
from typing import Any

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.library.arguments import check_choice, check_kind, integers
from cutlass_fuse.frontend.library.indexing import gather, look_up
from cutlass_fuse.frontend.library.pointwise import clamp_min, square, sub, where
from cutlass_fuse.frontend.library.reductions import (
    amax,
    converted,
    logsumexp,
    mean,
    total,
    var,
    vector_norm,
)
from cutlass_fuse.frontend.numbers import derive
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.promotion import apply, relabelled
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir import ops


def _shifted(name: str, input: Traced, dim: Any, dtype: Any) -> Traced:
    """The input less its maximum. Subtracting a logsumexp would lose the digits of large inputs."""
    if dim is None:
        raise FusionError(f"`{name}` needs a `dim`", hint="`dim=-1` is the usual one")
    x = converted(input, dtype)
    check_kind(f"the input of `{name}`", x, "float")
    return x - amax(x.detach(), dim, True) if x.value.numel else x


@operation()
def softmax(input: Traced, dim: Any = None, dtype: Any = None) -> Traced:
    weights = apply(ops.EXP, _shifted("softmax", input, dim, dtype))
    return weights * total(weights, dim, True).reciprocal()


@operation()
def log_softmax(input: Traced, dim: Any = None, dtype: Any = None) -> Traced:
    shifted = _shifted("log_softmax", input, dim, dtype)
    return shifted - total(shifted.exp(), dim, True).log()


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


def _check_reduction(reduction: str, size_average: Any, reduce: Any) -> None:
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if size_average is not None or reduce is not None:
        raise FusionError("`size_average` and `reduce` are not supported", "use `reduction=`")


def _reduced(losses: Traced, reduction: str) -> Traced:
    return losses if reduction == "none" else (mean if reduction == "mean" else total)(losses)


def _classes_last(input: Traced, weight: Traced | None) -> Traced:
    check_kind("the input of a loss", input, "float")
    scores: Traced = input.movedim(1, -1) if input.ndim > 2 else input
    if scores.ndim == 0 or (weight is not None and weight.extents != scores.extents[-1:]):
        raise FusionError(
            f"the input {input.extents} needs an axis of classes, one for each weight"
        )
    return scores


def _picked(scores: Traced, target: Traced) -> Traced:
    check_kind("the target", target, "int")
    if target.extents != scores.extents[:-1]:
        raise FusionError(
            f"the target's shape is {target.extents}, and must be {scores.extents[:-1]}",
            hint="classes lie along axis 1; flatten (batch, tokens, classes) with `.flatten(0, 1)`",
        )
    return gather(scores, -1, target[..., None])[..., 0]


def _weighted(loss: Traced, target: Traced, weight: Traced | None) -> Traced:
    return loss if weight is None else loss * look_up(weight, 0, target)


def _class_loss(
    losses: Traced, target: Traced, weight: Traced | None, ignore_index: Any, reduction: str
) -> Traced:
    """Reduces the losses of the targets that count. Those of the others may be NaN."""
    counts = target.ne(ignore_index)
    losses = where(counts, losses, 0)
    if reduction != "mean":
        return _reduced(losses, reduction)
    one = relabelled(1.0, losses.element.compute)
    shares = where(counts, _weighted(one, target, weight), 0)
    return relabelled(total(losses) / total(shares), losses.element)


@operation(method=False)
def nll_loss(
    input: Traced,
    target: Traced,
    weight: Traced | None = None,
    size_average: Any = None,
    ignore_index: Any = -100,
    reduce: Any = None,
    reduction: str = "mean",
) -> Traced:
    _check_reduction(reduction, size_average, reduce)
    losses = _weighted(-_picked(_classes_last(input, weight), target), target, weight)
    return _class_loss(losses, target, weight, ignore_index, reduction)


@operation(method=False)
def cross_entropy(
    input: Traced,
    target: Traced,
    weight: Traced | None = None,
    size_average: Any = None,
    ignore_index: Any = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: Any = 0.0,
) -> Traced:
    _check_reduction(reduction, size_average, reduce)
    if not 0 <= label_smoothing <= 1:
        raise FusionError(f"`label_smoothing` is {label_smoothing}", "give a value from 0 to 1")
    logits = _classes_last(input, weight)
    normaliser, smoothing = (
        logsumexp(logits, -1),
        derive(operator.truediv, label_smoothing, logits.shape[-1] or 1),
    )

    def expected(shares: Traced | None) -> Traced:
        """The sum over classes of `shares * -log_softmax`, with no second pass over the logits."""
        if shares is None:
            return sub(normaliser * logits.shape[-1], total(logits, -1))
        return normaliser * total(shares, -1) - total(logits * shares, -1)

    if target.extents == input.extents and target.element.kind == "float":
        shares = _classes_last(target, weight)
        if label_smoothing:
            shares = shares * (1 - label_smoothing) + smoothing
        return _reduced(expected(shares if weight is None else shares * weight), reduction)
    losses = _weighted(normaliser - _picked(logits, target), target, weight)
    if label_smoothing:
        losses = losses * (1 - label_smoothing) + expected(weight) * smoothing
    return _class_loss(losses, target, weight, ignore_index, reduction)


def _register_distance(name: str, distance: Any) -> None:
    def loss(
        input: Traced,
        target: Traced,
        size_average: Any = None,
        reduce: Any = None,
        reduction: str = "mean",
        weight: Traced | None = None,
    ) -> Traced:
        _check_reduction(reduction, size_average, reduce)
        losses: Traced = distance(input - target)
        if weight is None:
            return _reduced(losses, reduction)
        if reduction == "mean":
            return total(losses * weight) / total(weight.expand_as(losses))
        return _reduced(losses * weight, reduction)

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
    _check_reduction(reduction, size_average, reduce)
    positive = apply(ops.LOGSIGMOID, input)
    if pos_weight is not None:
        positive = positive * ((pos_weight - 1) * target + 1)
    losses = (1 - target) * input - positive
    return _reduced(losses if weight is None else losses * weight, reduction)
