"""Normalisations, and elementwise losses. None of them rounds on the way."""

from typing import Any

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.library.arguments import check_choice, check_kind, integers
from cutlass_fuse.frontend.library.pointwise import square, xlogy
from cutlass_fuse.frontend.library.reductions import (
    mean,
    total,
    var,
    vector_norm,
)
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.parameters import Ints, Number, Scalar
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
    normalized_shape: Ints,
    weight: Traced | None = None,
    bias: Traced | None = None,
    eps: Scalar = 1e-5,
    cudnn_enable: bool = True,
) -> Traced:
    axes = _normalised_axes(input, normalized_shape, weight, bias)
    scale = apply(ops.RSQRT, var(input, axes, False, True) + eps)
    return _affine((input - mean(input, axes, True)) * scale, weight, bias)


@operation(method=False)
def rms_norm(
    input: Traced, normalized_shape: Ints, weight: Traced | None = None, eps: Scalar | None = None
) -> Traced:
    axes = _normalised_axes(input, normalized_shape, weight)
    if eps is None:
        eps = 2.0**-52 if input.element is DType.f64 else 2.0**-23
    return _affine(input * apply(ops.RSQRT, mean(input * input, axes, True) + eps), weight, None)


@operation(method=False)
def batch_norm(
    input: Traced,
    running_mean: Traced | None,
    running_var: Traced | None,
    weight: Traced | None = None,
    bias: Traced | None = None,
    training: bool = False,
    momentum: Scalar = 0.1,
    eps: Scalar = 1e-5,
) -> Traced:
    check_kind("the input of a normalisation", input, "float")
    vectors = [running_mean, running_var, weight, bias]
    if input.ndim < 2 or any(x is not None and x.extents != input.extents[1:2] for x in vectors):
        raise FusionError(f"`batch_norm` needs one value for each channel of {input.extents}")
    if (running_mean is None, running_var is None) != (training, training):
        raise FusionError(
            "`batch_norm` cannot update `running_mean` and `running_var`, so it takes them just "
            "when `training` is false",
            hint="call `.eval()` on the layer, or apply it outside the fused function",
        )
    shape = (-1,) + (1,) * (input.ndim - 2)
    centre, variance, weight, bias = (x if x is None else x.reshape(shape) for x in vectors)
    if centre is None or variance is None:
        if input.value.numel == input.extents[1]:
            raise FusionError("`batch_norm` cannot train on one value for each channel")
        axes = (0, *range(2, input.ndim))
        centre, variance = mean(input, axes, True), var(input, axes, False, True)
    else:
        centre, variance = centre.detach(), variance.detach()
    scaled = (input - centre) * apply(ops.RSQRT, variance + eps)
    return relabelled(_affine(scaled, weight, bias), input.element)


def length(x: Traced, p: Any, dim: Any, eps: Any, keepdim: bool = False) -> Traced:
    """A norm that is at least `eps`. `clamp` would round that, and in f16 to 0."""
    return apply(ops.CLAMP_MIN, vector_norm(x, p, dim, keepdim), eps)


@operation(method=False)
def normalize(input: Traced, p: Number = 2.0, dim: Ints | None = 1, eps: Scalar = 1e-12) -> Traced:
    return input * length(input, p, dim, eps, keepdim=True).reciprocal()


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
        size_average: bool | None = None,
        reduce: bool | None = None,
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
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Traced | None = None,
) -> Traced:
    check_reduction(reduction, size_average, reduce)
    if target.extents != input.extents:
        raise FusionError(f"the target's shape is {target.extents}, and must be {input.extents}")
    positive = apply(ops.LOGSIGMOID, input)
    if pos_weight is not None:
        positive = positive * ((pos_weight - 1) * target + 1)
    losses = (1 - target) * input - positive
    result = reduced(losses if weight is None else losses * weight, reduction)
    # torch gives the target's dtype, even beside a wider input.
    return relabelled(result, target.element) if target.element.kind == "float" else result


@operation(method=False)
def kl_div(
    input: Traced,
    target: Traced,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Traced:
    check_reduction("sum" if reduction == "batchmean" else reduction, size_average, reduce)
    check_kind("the input of a loss", input, "float")
    check_kind("the target of `kl_div`", target, "float")
    if log_target:
        losses = target.exp() * (target - input)
    else:
        losses = xlogy(target, target) - target * input
    if reduction == "batchmean":
        return total(losses) / (input.shape[0] if input.ndim else 1)
    return reduced(losses, reduction)
