"""A language model's head and its cross-entropy, which never holds all the logits."""

from typing import Any

import torch
from torch import Tensor

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import functional as cf
from cutlass_fuse.frontend.library.classes import softmax_statistics
from cutlass_fuse.function import fuse
from cutlass_fuse.gemm.tiling import ceil_div
from cutlass_fuse.nn.autograd import refuse_second_derivative, resume_emulation
from cutlass_fuse.nn.layers import Device, Projection
from cutlass_fuse.runtime import current_emulation

CHUNKS = 8  # The backward pass holds this fraction of the logits' gradient at a time.
HOST_LOGITS = 2**23  # how many the forward pass holds at a time on a CPU
_CHUNK_MULTIPLE = 256  # classes: whole tiles, and aligned slices of the weight and the bias
_REDUCTIONS = ("mean", "sum", "none")


def _widened(x: Any) -> Any:
    return x if x.dtype == torch.float64 else x.float()


def _reduced(losses: Any, count: Any, reduction: str) -> Any:
    if reduction == "none":
        return losses
    return losses.sum() / count if reduction == "mean" else losses.sum()


@fuse
def loss_and_statistics(
    x: Any, weight: Any, bias: Any, target: Any, ignore_index: int, reduction: str
) -> Any:
    """The loss, how many rows count, and each row's loss and softmax statistics."""
    logits = _widened(cf.linear(x, weight, bias))
    losses = cf.cross_entropy(logits, target, ignore_index=ignore_index, reduction="none")
    count = (target != ignore_index).sum()
    return _reduced(losses, count, reduction), count, losses, *softmax_statistics(logits)


def _by_blocks_of_rows(
    x: Tensor, weight: Tensor, bias: Any, target: Tensor, ignore_index: int, reduction: str
) -> Any:
    """`loss_and_statistics` for NumPy, which stores the logits that a kernel keeps in registers."""
    rows = max(1, HOST_LOGITS // max(1, len(weight)))
    blocks = zip(torch.split(x, rows), torch.split(target, rows), strict=True)
    parts = [loss_and_statistics(a, weight, bias, b, ignore_index, "none") for a, b in blocks]
    _, counts, *by_row = zip(*parts, strict=True)
    count, (losses, peaks, denominators) = sum(counts), map(torch.cat, by_row)
    return _reduced(losses.clone(), count, reduction), count, losses, peaks, denominators


@fuse
def row_factors(
    gradient: Any, count: Any, target: Any, losses: Any, denominator: Any, ignore_index: int
) -> Any:
    """For each row, what scales `exp(logits - peak)` to their gradient; and the target's gradient.

    That one is the small difference of its probability from 1. It comes from the row's loss, since
    a recomputed logit may differ in its last bits.
    """
    scale = cf.where(target != ignore_index, gradient if count is None else gradient / count, 0)
    factor = cf.where(losses.isnan(), losses, scale / denominator)  # as for a target out of range
    return factor, scale * cf.expm1(-losses)


@fuse
def chunk_gradient(x: Any, weight: Any, bias: Any, by_row: tuple[Any, ...], first: int) -> Any:
    """The gradient of the logits of the classes from `first` on, and with a bias, that of it."""
    target, peak, factor, at_target = (each.unsqueeze(-1) for each in by_row)
    logits = _widened(cf.linear(x, weight, bias))
    is_target = cf.arange(logits.shape[-1]) + first == target
    gradient = cf.where(is_target, at_target, cf.exp(logits - peak) * factor)
    return (gradient.to(x.dtype),) + (() if bias is None else (gradient.sum(0).to(bias.dtype),))


@fuse
def weight_gradient(gradient: Any, x: Any) -> Any:
    return gradient.T @ x


@fuse
def input_gradient(gradient: Any, weight: Any, total: Any, is_last: bool) -> Any:
    """Adds one chunk's share to `total`, which is rounded only once all are in."""
    share = _widened(gradient @ weight)
    total = share if total is None else total + share
    return total.to(weight.dtype) if is_last else total


def chunk_width(classes: int) -> int:
    return max(1, ceil_div(classes, CHUNKS * _CHUNK_MULTIPLE)) * _CHUNK_MULTIPLE


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Any,
        target: Tensor,
        ignore_index: int,
        reduction: str,
    ) -> Any:
        is_eager = not torch.compiler.is_compiling()
        ctx.emulation = current_emulation() if is_eager else None
        uses_numpy = is_eager and x.device.type == "cpu" and ctx.emulation is None
        run = _by_blocks_of_rows if uses_numpy else loss_and_statistics
        with _without_autocast(x):
            loss, *statistics = run(x, weight, bias, target, ignore_index, reduction)
        ctx.save_for_backward(x, weight, bias, target, *statistics)
        ctx.ignore_index, ctx.reduction = ignore_index, reduction
        return loss

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        x, weight, bias, target, count, losses, peak, denominator = ctx.saved_tensors
        count = count if ctx.reduction == "mean" else None
        with resume_emulation(ctx.emulation), _without_autocast(x):
            factors = row_factors(gradient, count, target, losses, denominator, ctx.ignore_index)
            found = _gradients(x, weight, bias, (target, peak, *factors), ctx.needs_input_grad[:3])
        return *found, None, None, None


def _without_autocast(x: Tensor) -> torch.autocast:
    """Both passes multiply the operands as they are, whatever is set around either."""
    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)


def _gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    by_row: tuple[Tensor, ...],
    needed: tuple[bool, ...],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Recomputes the logits, a chunk of classes at a time."""
    classes = weight.shape[0]
    width = chunk_width(classes)
    dx, dweight, dbiases = None, weight.new_empty(weight.shape) if needed[1] else None, []
    for first in range(0, classes, width):
        chunk = slice(first, first + width)
        rows, offsets = weight[chunk], None if bias is None else bias[chunk]
        dlogits, *dbias = chunk_gradient(x, rows, offsets, by_row, first)
        dbiases += dbias
        if dweight is not None:
            weight_gradient(dlogits, x, out=dweight[chunk])
        if needed[0]:
            is_last = bool(first + width >= classes)
            dx = input_gradient(dlogits, rows, dx, is_last, out=None if is_last else dx)
        del dlogits  # Otherwise it would still be held while the next one is made.
    return dx, dweight, torch.cat(dbiases) if needed[2] else None


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias), target)` in f32, for x of (..., in_features).

    `target` has a class for each row of x. One that is out of range makes the loss NaN.
    """
    if reduction not in _REDUCTIONS:
        raise FusionError(
            f"unknown reduction {reduction!r}", f"use one of {', '.join(_REDUCTIONS)}"
        )
    if target.shape != x.shape[:-1] or target.is_floating_point():
        raise FusionError(
            f"`target` must be class numbers of shape {tuple(x.shape[:-1])}, "
            f"not {target.dtype} of shape {tuple(target.shape)}"
        )
    if (
        x.device.type != "meta"
        and torch.is_autocast_enabled(x.device.type)
        and x.dtype != torch.float64
    ):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    rows, labels = x.reshape(-1, x.shape[-1]), target.reshape(-1).long()
    loss: Tensor = _LinearCrossEntropy.apply(rows, weight, bias, labels, ignore_index, reduction)  # type: ignore[no-untyped-call]
    return loss.view(target.shape) if reduction == "none" else loss


class LinearCrossEntropy(Projection):
    """`linear_cross_entropy` with a weight of its own, to which an embedding's may be assigned."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        ignore_index: int = -100,
        reduction: str = "mean",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.ignore_index, self.reduction = ignore_index, reduction

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return linear_cross_entropy(
            x, self.weight, target, self.bias, self.ignore_index, self.reduction
        )
