"""The built-in epilogues: plain functions, as a torch user writes them, and their operands."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass_fuse as cf

Tensor = Any  # traced, torch or NumPy

HEAD_SIZE = 128


@dataclass(frozen=True)
class Builtin:
    """`operands` are spelled as on the command line. N must be a multiple of `n_multiple`."""

    function: Callable[..., Any]
    operands: str
    n_multiple: int = 1


BUILTINS: dict[str, Builtin] = {}


def builtin(
    extra: str = "", product: str = "x=BxMxK w=BxNxK", n_multiple: int = 1
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        BUILTINS[function.__name__] = Builtin(function, f"{product} {extra}".strip(), n_multiple)
        return function

    return register


@builtin()
def matmul(x: Tensor, w: Tensor) -> Tensor:
    """No epilogue."""
    return x @ w.mT


@builtin("b=N")
def bias(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    """Bias."""
    # `linear` lets the torch rivals use cuBLASLt's own bias epilogue; it takes no batch of weights.
    return cf.linear(x, w, b) if w.ndim == 2 else x @ w.mT + b


@builtin("b=N")
def bias_relu(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    """Bias and ReLU."""
    return cf.relu(bias(x, w, b))


@builtin("b=N")
def bias_gelu(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    """Bias and erf GELU."""
    return cf.gelu(bias(x, w, b))


@builtin("b=N")
def bias_gelu_tanh(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    """Bias and tanh GELU."""
    return cf.gelu(bias(x, w, b), approximate="tanh")


@builtin("b=N")
def bias_silu(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    """Bias and SiLU."""
    return cf.silu(bias(x, w, b))


@builtin(n_multiple=2)
def swiglu(x: Tensor, w: Tensor) -> Tensor:
    """SwiGLU from a [gate; up] weight; the output has N / 2 columns."""
    gate, up = (x @ w.mT).chunk(2, dim=-1)
    return cf.silu(gate) * up


@builtin(n_multiple=2)
def geglu(x: Tensor, w: Tensor) -> Tensor:
    """GeGLU (tanh form) from a [gate; up] weight."""
    gate, up = (x @ w.mT).chunk(2, dim=-1)
    return cf.gelu(gate, approximate="tanh") * up


@builtin("r=BxMxN")
def residual(x: Tensor, w: Tensor, r: Tensor) -> Tensor:
    """Residual add."""
    return x @ w.mT + r


@builtin("b=N gamma=N r=BxMxN")
def layer_scale_residual(x: Tensor, w: Tensor, b: Tensor, gamma: Tensor, r: Tensor) -> Tensor:
    """Bias, layer scale and residual add, as in ViT."""
    return r + gamma * bias(x, w, b)


@builtin("r=BxMxN")
def residual_sum_squares(x: Tensor, w: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
    """Residual add, and each row's sum of squares for the next RMSNorm."""
    hidden = x @ w.mT + r
    return hidden, cf.sum(hidden * hidden, -1, dtype=cf.float32)


@builtin("b=N x0=BxMxN r=BxMxN")
def cross_layer(x: Tensor, w: Tensor, b: Tensor, x0: Tensor, r: Tensor) -> Tensor:
    """The cross layer of DCNv2."""
    return x0 * bias(x, w, b) + r


@builtin(f"cos=Mx1x{HEAD_SIZE // 2} sin=Mx1x{HEAD_SIZE // 2}", n_multiple=6 * HEAD_SIZE)
def qkv_rope(x: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """QKV with rotate-half RoPE; heads of 128, four query heads to each key head."""

    def rotate(heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, dim=-1)
        return cf.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    key_heads = w.shape[-2] // (6 * HEAD_SIZE)
    heads = (x @ w.mT).view(*x.shape[:-1], 6 * key_heads, HEAD_SIZE)
    query, key, value = heads.split([4 * key_heads, key_heads, key_heads], dim=-2)
    return rotate(query), rotate(key), value


@builtin("target=i64:BxM")
def cross_entropy(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
    """LM head and mean cross-entropy, forward."""
    return cf.cross_entropy((x @ w.mT).flatten(0, -2), target.flatten())


@builtin("x_scale=f32:BxMx1 w_scale=f32:N r=BxMxN", product="x=e4m3:BxMxK w=e4m3:BxNxK")
def fp8_residual(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, r: Tensor) -> Tensor:
    """fp8 product with row and column scales, and a residual add."""
    return ((x @ w.mT) * x_scale * w_scale + r).to(r.dtype)


@builtin()
def nearest_centroid(x: Tensor, w: Tensor) -> Tensor:
    """For each row of x, the nearest row of w."""
    # The squared norm of x is the same for every centroid, so it cannot change the argmin.
    return ((w * w).sum(-1).unsqueeze(-2) - 2 * (x @ w.mT)).argmin(-1)


@builtin("gamma=0.05")
def rbf(x: Tensor, w: Tensor, gamma: float) -> Tensor:
    """The RBF kernel matrix between the rows of x and of w."""
    norms = (x * x).sum(-1).unsqueeze(-1) + (w * w).sum(-1).unsqueeze(-2)
    return cf.exp(-gamma * (norms - 2 * (x @ w.mT)))


@builtin("z=BxMxN", product="x=BxMxK w=BxKxN")
def dgelu_bias_gradient(x: Tensor, w: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient through an erf GELU at z, and of the bias before it."""
    density = cf.exp(-0.5 * z * z) * (1 / math.sqrt(2 * math.pi))
    gradient = (x @ w) * (0.5 + 0.5 * cf.erf(z * math.sqrt(0.5)) + z * density)
    return gradient, gradient.sum(-2)
