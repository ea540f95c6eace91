"""Which modules may be skipped, because a fused function is known to do exactly what they do."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

CONV1D = "transformers.pytorch_utils.Conv1D"
LINEAR = "torch.nn.modules.linear.Linear"

_TORCH = "torch.nn.modules.activation"
_HUGGING_FACE = "transformers.activations"
# By class: each name in `functions.ACTIVATIONS` that it may be, with the settings that make it so.
_ACTIVATIONS: dict[str, dict[str, dict[str, Any]]] = {
    f"{_TORCH}.ELU": {"elu": {"alpha": 1}},
    f"{_TORCH}.GELU": {"gelu": {"approximate": "none"}, "gelu_tanh": {"approximate": "tanh"}},
    f"{_TORCH}.Hardswish": {"hardswish": {}},
    f"{_TORCH}.LeakyReLU": {"leaky_relu": {"negative_slope": 0.01}},
    f"{_TORCH}.Mish": {"mish": {}},
    f"{_TORCH}.ReLU": {"relu": {}},
    f"{_TORCH}.ReLU6": {"relu6": {"min_val": 0, "max_val": 6}},
    f"{_TORCH}.SiLU": {"silu": {}},
    f"{_TORCH}.Sigmoid": {"sigmoid": {}},
    f"{_TORCH}.Softplus": {"softplus": {"beta": 1, "threshold": 20}},
    f"{_TORCH}.Tanh": {"tanh": {}},
    f"{_HUGGING_FACE}.GELUActivation": {"gelu": {}},
    f"{_HUGGING_FACE}.GELUTanh": {"gelu_tanh": {}},
    f"{_HUGGING_FACE}.NewGELUActivation": {"gelu_tanh": {}},
    f"{_HUGGING_FACE}.QuickGELUActivation": {"quick_gelu": {}},
    f"{_HUGGING_FACE}.ReLUSquaredActivation": {"relu_squared": {}},
    f"{_HUGGING_FACE}.SiLUActivation": {"silu": {}},
}


def class_name(module: object) -> str:
    """Classes go by name, so that `transformers` need not be imported."""
    return f"{type(module).__module__}.{type(module).__qualname__}"


def is_unwatched(module: nn.Module) -> bool:
    """Whether calling it would do nothing but run its class's `forward`."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def parameters_of(*layers: Any, kind: str = LINEAR) -> list[Any] | None:
    """The weight and bias of each layer, if all are plain: not wrapped, hooked or quantised."""
    found = []
    for layer in layers:
        if class_name(layer) != kind or not is_unwatched(layer):
            return None
        weight = layer.weight
        if type(weight) not in (nn.Parameter, Tensor) or not weight.is_floating_point():
            return None
        found += [weight, layer.bias]
    return found


def activation_name(module: Any) -> str | None:
    for name, settings in _ACTIVATIONS.get(class_name(module), {}).items():
        if is_unwatched(module) and all(getattr(module, key) == settings[key] for key in settings):
            return name
    return None
