"""The containers that a function returns. A node of a torch graph can give only a flat tuple, so
Dynamo fetches them while it traces, as nested tuples, which it can keep as a constant."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from cutlass_fuse.frontend.trees import children

# ("result", position), ("constant", value), or (a container's name, (key, nesting) for each item).
Nesting = tuple[str, Any]

# Their types, by those names: a constant cannot hold one, but Dynamo can read an attribute.
_CONTAINERS = SimpleNamespace()
_LATEST = threading.local()


@dataclass
class _Result:
    position: int


def remember_nesting(rebuild: Callable[[Sequence[Any]], Any], count: int) -> None:
    _LATEST.nesting = _describe(rebuild([_Result(position) for position in range(count)]))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def latest_nesting() -> Nesting:
    nesting: Nesting = _LATEST.nesting
    return nesting


def _describe(tree: Any) -> Nesting:
    items = children(tree)
    if items is not None:
        name = f"type{id(type(tree))}"
        setattr(_CONTAINERS, name, type(tree))
        return name, tuple((key, _describe(item)) for key, item in items)
    return ("result", tree.position) if isinstance(tree, _Result) else ("constant", tree)


def nest(nesting: Nesting, results: Sequence[Any]) -> Any:
    name, content = nesting
    if name in ("result", "constant"):
        return results[content] if name == "result" else content
    kind = getattr(_CONTAINERS, name)
    items = {key: nest(item, results) for key, item in content}
    if issubclass(kind, dict):
        return kind(items)
    return kind(*items.values()) if hasattr(kind, "_make") else kind(list(items.values()))
