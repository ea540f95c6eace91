"""Calls that torch must see as operators: under `torch.compile`, a dispatch mode or fake tensors.

Dynamo traces this module, and stops at `call_in_graph`.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves

from cutlass_fuse import frontend
from cutlass_fuse.errors import FusionError
from cutlass_fuse.nn.library import call_in_graph
from cutlass_fuse.nn.nesting import latest_nesting, nest

if TYPE_CHECKING:
    from cutlass_fuse.function import FusedFunction

_GRAPH_VALUES = (torch.Tensor, int, float, str, torch.dtype, torch.device, type(None))


def call(function: "FusedFunction", args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        if not all(isinstance(leaf, _GRAPH_VALUES) for leaf in tree_leaves((args, kwargs))):
            return _call_eagerly(function, args, kwargs, out)
    elif frontend.is_tracing():
        return frontend.inline(function.function, args, kwargs, function.trace_options)
    values = call_in_graph(function.handle, args, kwargs)
    if out is None:
        return nest(latest_nesting(), values)
    targets = tree_leaves(out)
    if [(x.shape, x.dtype) for x in targets] != [(x.shape, x.dtype) for x in values]:
        raise FusionError("`out` does not have the shapes and dtypes of the results")
    if torch.is_grad_enabled() and any(x.requires_grad for x in [*targets, *values]):
        raise FusionError("`out=` cannot be used while autograd is recording")
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)
    return out


@torch.compiler.disable(  # type: ignore[untyped-decorator, no-untyped-call]
    reason="a fused function's arguments must be tensors, numbers and strings to enter a graph"
)
def _call_eagerly(
    function: "FusedFunction", args: tuple[Any, ...], kwargs: dict[str, Any], out: Any
) -> Any:
    return function(*args, **kwargs) if out is None else function(*args, **kwargs, out=out)
