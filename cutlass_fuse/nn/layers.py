"""Layers whose activations, gates and rotations run inside their products' kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cutlass_fuse.errors import FusionError
from cutlass_fuse.function import FusedFunction, fuse
from cutlass_fuse.nn import functions
from cutlass_fuse.nn.functions import ACTIVATIONS, Activation
from cutlass_fuse.nn.known import activation_name, parameters_of

Device = torch.device | str | None


class Projection(nn.Module):
    """A weight and a bias, shaped, named and initialised as `torch.nn.Linear`'s are.

    It is no subclass of that, since tools that replace one would drop what follows the product.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        plain = nn.Linear(in_features, out_features, bias, device, dtype)
        self.weight, self.bias = plain.weight, plain.bias

    def reset_parameters(self) -> None:
        nn.Linear.reset_parameters(self)  # type: ignore[arg-type]

    def extra_repr(self) -> str:
        return nn.Linear.extra_repr(self)  # type: ignore[arg-type]


class _Activated(nn.Module):
    activation: Activation

    def _set_activation(self, activation: Activation, function: FusedFunction) -> None:
        if isinstance(activation, str):
            activation = activation.lower()
        if not (activation is None or callable(activation) or activation in ACTIVATIONS):
            hint = f"pass a function, or one of {', '.join(ACTIVATIONS)}"
            raise FusionError(f"unknown activation {activation!r}", hint)
        self.activation = activation_name(activation) or activation
        # A name can be an argument in a torch graph. A function has to be part of what is fused.
        self._own: Callable[..., Tensor] | None = None
        if callable(self.activation):
            self._own = fuse(partial(function, activation=self.activation))

    def _run(self, function: FusedFunction, *operands: Any) -> Tensor:
        if self._own is not None:
            return self._own(*operands)
        result: Tensor = function(*operands, activation=self.activation)
        return result

    def extra_repr(self) -> str:
        return f"activation={getattr(self.activation, '__name__', self.activation)}"


class Linear(Projection, _Activated):
    """`activation(x @ weight.T + bias)`. The activation is a name, or any traceable function."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        activation: Activation = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._set_activation(activation, functions.linear)

    def forward(self, x: Tensor) -> Tensor:
        return self._run(functions.linear, x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{Projection.extra_repr(self)}, {_Activated.extra_repr(self)}"


class MLP(_Activated):
    """`fc2(activation(fc1(x)))`. If `fc1` or `fc2` is hooked or replaced, it runs just so."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        activation: Activation = "gelu",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.fc1 = nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.fc2 = nn.Linear(hidden_features, out_features or in_features, bias, device, dtype)
        self._set_activation(activation, functions.mlp)

    def forward(self, x: Tensor) -> Any:
        parameters = parameters_of(self.fc1, self.fc2)
        if parameters is None:
            return self.fc2(functions.activate(self.activation, self.fc1(x)))
        return self._run(functions.mlp, x, *parameters)


class GatedMLP(_Activated):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`: SwiGLU by default, named as in Llama."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = False,
        activation: Activation = "silu",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.up_proj = nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.down_proj = nn.Linear(
            hidden_features, out_features or in_features, bias, device, dtype
        )
        self._set_activation(activation, functions.gated_mlp)

    def forward(self, x: Tensor) -> Any:
        parameters = parameters_of(self.gate_proj, self.up_proj, self.down_proj)
        if parameters is None:
            gate = functions.activate(self.activation, self.gate_proj(x))
            return self.down_proj(gate * self.up_proj(x))
        return self._run(functions.gated_mlp, x, *parameters)


class QKVRope(Projection):
    """The query, key and value projections, in that order in one weight, with rotary positions.

    `interleaved` rotates neighbouring features, as GPT-J does. Otherwise each feature of a head's
    first half is paired with one of its second, as in Hugging Face's Llama.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        bias: bool = False,
        interleaved: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if head_dim is None and hidden_size % num_heads:
            message = f"{hidden_size} features do not divide into {num_heads} heads"
            raise FusionError(message, hint="pass `head_dim`")
        head_dim, num_kv_heads = head_dim or hidden_size // num_heads, num_kv_heads or num_heads
        if head_dim % 2:
            raise FusionError(f"rotation needs an even `head_dim`, not {head_dim}")
        super().__init__(
            hidden_size, (num_heads + 2 * num_kv_heads) * head_dim, bias, device, dtype
        )
        self.num_heads, self.num_kv_heads, self.head_dim = num_heads, num_kv_heads, head_dim
        self.interleaved = interleaved

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From x of (batch, length, hidden), gives each as (batch, heads, length, head_dim).

        `cos` and `sin` are (length, n) or (batch, length, n), with n `head_dim` or half of it.
        """
        for table in (cos, sin):
            if table.ndim < 2 or table.shape[-1] not in (self.head_dim, self.head_dim // 2):
                raise FusionError(
                    f"`cos` and `sin` must be (..., length, {self.head_dim // 2}) or "
                    f"(..., length, {self.head_dim}), not {tuple(table.shape)}"
                )
        settings = self.num_heads, self.num_kv_heads, self.interleaved
        query, key, value = functions.qkv_rope(x, self.weight, self.bias, cos, sin, *settings)
        return query, key, value
