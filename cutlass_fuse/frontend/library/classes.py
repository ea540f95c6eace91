"""Softmax, and the losses over classes. None of them rounds on the way."""

import operator
from typing import Any

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.library.arguments import check_kind
from cutlass_fuse.frontend.library.indexing import gather, look_up
from cutlass_fuse.frontend.library.layers import check_reduction, reduced
from cutlass_fuse.frontend.library.pointwise import where, with_gradient_of
from cutlass_fuse.frontend.library.reductions import amax, converted, total
from cutlass_fuse.frontend.numbers import derive
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.parameters import Dtype, Int, Number
from cutlass_fuse.frontend.promotion import apply, relabelled
from cutlass_fuse.frontend.tracer import current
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
def softmax(input: Traced, dim: Int | None = None, dtype: Dtype | None = None) -> Traced:
    weights = apply(ops.EXP, _shifted("softmax", input, dim, dtype))
    return weights * total(weights, dim, True).reciprocal()


@operation()
def log_softmax(input: Traced, dim: Int | None = None, dtype: Dtype | None = None) -> Traced:
    shifted = _shifted("log_softmax", input, dim, dtype)
    return shifted - total(shifted.exp(), dim, True).log()


def softmax_statistics(logits: Traced) -> tuple[Traced, Traced]:
    """Each row's maximum, and its sum of `exp(logits - maximum)`, from one pass over the logits.

    A logsumexp joins the two, and so loses the small losses of large logits.
    """
    builder, axes = current().builder, [logits.ndim - 1]
    denominator = Traced(builder.reduce("sumexp", logits.value, axes))
    if logits.extents[-1] == 0:
        return denominator.detach(), denominator
    return Traced(builder.reduce("amax", logits.value, axes)).detach(), denominator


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
        return reduced(losses, reduction)
    one = relabelled(1.0, losses.element.compute)
    shares = where(counts, _weighted(one, target, weight), 0)
    return relabelled(total(losses) / total(shares), losses.element)


@operation(method=False)
def nll_loss(
    input: Traced,
    target: Traced,
    weight: Traced | None = None,
    size_average: bool | None = None,
    ignore_index: Int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Traced:
    check_reduction(reduction, size_average, reduce)
    losses = _weighted(-_picked(_classes_last(input, weight), target), target, weight)
    return _class_loss(losses, target, weight, ignore_index, reduction)


@operation(method=False)
def cross_entropy(
    input: Traced,
    target: Traced,
    weight: Traced | None = None,
    size_average: bool | None = None,
    ignore_index: Int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: Number = 0.0,
) -> Traced:
    check_reduction(reduction, size_average, reduce)
    if not 0 <= label_smoothing <= 1:
        raise FusionError(f"`label_smoothing` is {label_smoothing}", "give a value from 0 to 1")
    logits = _classes_last(input, weight)
    classes = logits.shape[-1]
    peak, denominator = softmax_statistics(logits)
    smoothing = derive(operator.truediv, label_smoothing, classes or 1)

    if target.extents == input.extents and target.element.kind == "float":
        shares = _classes_last(target, weight)
        if label_smoothing:
            shares = shares * (1 - label_smoothing) + smoothing
        surprisal = peak[..., None] - logits + denominator.log()[..., None]
        return reduced(
            total(surprisal * (shares if weight is None else shares * weight), -1), reduction
        )
    losses = _weighted(peak - _picked(logits, target) + denominator.log(), target, weight)
    if label_smoothing:
        # The sum of `-log_softmax` over the classes, with no second pass over the logits.
        mass = classes if weight is None else total(weight, -1)
        gap = peak * mass - total(logits if weight is None else logits * weight, -1)
        # Equal logits have no gap. Of a masked row's, rounding would otherwise leave a large one.
        gap = with_gradient_of(gap, where(denominator == classes, 0, gap))
        losses = losses * (1 - label_smoothing) + (gap + denominator.log() * mass) * smoothing
    return _class_loss(losses, target, weight, ignore_index, reduction)
