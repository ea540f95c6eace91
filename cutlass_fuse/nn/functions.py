"""The fused functions behind the layers. Layers share them, and so their traces and plans."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F

from cutlass_fuse.frontend import functional as cf
from cutlass_fuse.function import fuse

Tensor = Any  # a traced value
Activation = str | Callable[[Tensor], Tensor] | None

# torch's own, since a layer whose children are hooked runs them unfused.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "elu": F.elu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "hardswish": F.hardswish,
    "leaky_relu": F.leaky_relu,
    "mish": F.mish,
    "quick_gelu": lambda x: x * F.sigmoid(1.702 * x),
    "relu": F.relu,
    "relu6": F.relu6,
    "relu_squared": lambda x: F.relu(x).square(),
    "sigmoid": F.sigmoid,
    "silu": F.silu,
    "softplus": F.softplus,
    "tanh": F.tanh,
}


def activate(activation: Activation, x: Tensor) -> Tensor:
    if isinstance(activation, str):
        return ACTIVATIONS[activation](x)
    return x if activation is None else activation(x)


@fuse
def linear(x: Tensor, weight: Tensor, bias: Tensor, activation: Activation) -> Tensor:
    return activate(activation, cf.linear(x, weight, bias))


@fuse
def feed_forward(x: Tensor, *layers: Any) -> Tensor:
    """Linear layers in a row, each given as a weight, a bias and an activation."""
    for start in range(0, len(layers), 3):
        x = linear(x, *layers[start : start + 3])
    return x


@fuse
def mlp(
    x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, activation: Activation
) -> Tensor:
    return cf.linear(linear(x, w1, b1, activation), w2, b2)


@fuse
def residual_mlp(x: Tensor, *parameters: Tensor, activation: Activation) -> Tensor:
    return mlp(x, *parameters, activation) + x


@fuse
def transposed_mlp(
    x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, activation: Activation
) -> Tensor:
    """For weights of shape (in, out), as GPT-2 keeps them."""
    return mlp(x, w1.T, b1, w2.T, b2, activation)


@fuse
def gated_mlp(x: Tensor, *parameters: Tensor, activation: Activation) -> Tensor:
    """The parameters are the weight and bias of the gate, up and down projections."""
    hidden = linear(x, *parameters[:2], activation) * cf.linear(x, *parameters[2:4])
    return cf.linear(hidden, *parameters[4:])


def rope(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int, interleaved: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Cuts (..., S, features) into (..., heads, S, D) three times, and rotates the first two."""
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    counts = [heads, kv_heads, kv_heads]
    query, key, value = qkv.unflatten(-1, (sum(counts), -1)).split(counts, dim=-2)

    def halves(x: Tensor) -> Any:
        if x.shape[-1] != query.shape[-1]:  # One angle for each pair.
            return x, x
        return (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)

    def rotate(x: Tensor) -> Tensor:
        (x1, x2), (cos1, cos2), (sin1, sin2) = halves(x), halves(cos), halves(sin)
        parts = [x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2]
        joined = cf.stack(parts, dim=-1).flatten(-2) if interleaved else cf.cat(parts, dim=-1)
        return joined.to(x.dtype)

    return rotate(query).transpose(-2, -3), rotate(key).transpose(-2, -3), value.transpose(-2, -3)


@fuse
def qkv_rope(x: Tensor, weight: Tensor, bias: Tensor, *settings: Any) -> Any:
    """The settings are `rope`'s."""
    return rope(cf.linear(x, weight, bias), *settings)
