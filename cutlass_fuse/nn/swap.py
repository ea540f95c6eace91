"""`fuse_model`: gives the modules that it knows a subclass whose forward pass is fused.

Children, parameters and state dict stay as they are. Each call looks at the children again, and
runs the original code if one has since been hooked, wrapped or replaced.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from cutlass_fuse.errors import FusionError
from cutlass_fuse.nn import functions
from cutlass_fuse.nn.known import CONV1D, activation_name, class_name, is_unwatched, parameters_of

Model = TypeVar("Model", bound=nn.Module)
_BERT = "transformers.models.bert.modeling_bert"


class _Fused(nn.Module):
    """Goes before the original class. `match` gives what to fuse, or something false."""

    original: Any

    def match(self: Any) -> Any:
        raise NotImplementedError

    def _get_name(self) -> str:
        return f"Fused{self.original.__name__}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.original,), self.__getstate__()  # type: ignore[no-untyped-call]


class _Sequential(_Fused):
    def match(self: Any) -> dict[int, tuple[int, list[Any]]]:
        """By where each run of Linears and activations starts: its end, and its operands."""
        modules = [*self, None]
        runs, start = {}, 0
        while start < len(self):
            stop, operands = start, []
            while parameters := parameters_of(modules[stop]):
                activation = activation_name(modules[stop + 1])
                operands += [*parameters, activation]
                stop += 1 if activation is None else 2
                if activation is None:
                    break
            if stop - start > 1:
                runs[start] = stop, operands
            start = max(stop, start + 1)
        return runs

    def forward(self: Any, input: Any) -> Any:  # The argument has torch's name.
        runs, stop = self.match(), 0
        for position, module in enumerate(self):
            if position in runs:
                stop, operands = runs[position]
                input = functions.feed_forward(input, *operands)
            elif position >= stop:
                input = module(input)
        return input


def _both(parameters: list[Any] | None, activation: Any) -> tuple[list[Any], str] | None:
    name = activation_name(activation)
    return None if parameters is None or name is None else (parameters, name)


# Dropout stays with torch, so that a model draws the same masks as it did before.
class _GPT2MLP(_Fused):
    def match(self: Any) -> Any:
        return _both(parameters_of(self.c_fc, self.c_proj, kind=CONV1D), self.act)

    def forward(self: Any, hidden_states: Tensor) -> Any:
        if found := self.match():
            return self.dropout(functions.transposed_mlp(hidden_states, *found[0], found[1]))
        return self.original.forward(self, hidden_states)


class _LlamaMLP(_Fused):
    def match(self: Any) -> Any:
        return _both(parameters_of(self.gate_proj, self.up_proj, self.down_proj), self.act_fn)

    def forward(self: Any, x: Tensor) -> Any:
        if found := self.match():
            return functions.gated_mlp(x, *found[0], activation=found[1])
        return self.original.forward(self, x)


class _BertLayer(_Fused):
    def match(self: Any) -> Any:
        first, second = self.intermediate, self.output
        for module, name in ((first, "BertIntermediate"), (second, "BertOutput")):
            if class_name(module) != f"{_BERT}.{name}" or not is_unwatched(module):
                return None
        return _both(parameters_of(first.dense, second.dense), first.intermediate_act_fn)

    def feed_forward_chunk(self: Any, attention_output: Tensor) -> Any:
        found, x, dropout = self.match(), attention_output, self.output.dropout
        if not found:
            return self.original.feed_forward_chunk(self, x)
        if (
            type(dropout) is nn.Dropout
            and is_unwatched(dropout)
            and not (dropout.training and dropout.p)
        ):
            return self.output.LayerNorm(functions.residual_mlp(x, *found[0], activation=found[1]))
        return self.output.LayerNorm(dropout(functions.mlp(x, *found[0], found[1])) + x)


_PATTERNS: dict[str, type[_Fused]] = {
    "torch.nn.modules.container.Sequential": _Sequential,
    "transformers.models.gpt2.modeling_gpt2.GPT2MLP": _GPT2MLP,
    "transformers.models.llama.modeling_llama.LlamaMLP": _LlamaMLP,
    f"{_BERT}.BertLayer": _BertLayer,
}


@cache
def _fused_class(original: type) -> Any:
    """It keeps the original's name, by which sharding and device maps pick their units."""
    pattern = _PATTERNS[f"{original.__module__}.{original.__qualname__}"]
    return type(original.__name__, (pattern, original), {"original": original})


def _blank(original: type) -> object:
    return object.__new__(_fused_class(original))


def fuse_model(model: Model, report: Callable[[str], object] | None = print) -> Model:
    """Fuses, in place, the MLPs of GPT-2, BERT and Llama, and Linears with their activations in a
    `Sequential`. `report` is given a summary of what was swapped, and of what had to be left."""
    if not isinstance(model, nn.Module):
        raise FusionError(f"fuse_model takes a torch.nn.Module, not a {type(model).__name__}")
    counts: Counter[tuple[str, str]] = Counter()
    for name, module in model.named_modules():
        pattern = _PATTERNS.get(class_name(module))
        if pattern is None:
            continue
        place = ".".join("*" if part.isdigit() else part for part in name.split(".")) or "the model"
        kind = f"{type(module).__name__} at {place}"
        if is_unwatched(module) and pattern.match(module):
            module.__class__ = _fused_class(cast(type, type(module)))
            counts["fused", kind] += 1
        elif pattern is not _Sequential or pattern.match(module):
            counts["left", f"{kind}: it has hooks, or a part that is not the stock one"] += 1
    if report is not None:
        lines = [f"{verb} {count} x {kind}" for (verb, kind), count in counts.items()]
        report("\n".join(f"fuse_model: {line}" for line in lines or ["found nothing to fuse"]))
    return model
