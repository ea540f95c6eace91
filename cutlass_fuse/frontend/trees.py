"""Nested tuples, lists and dicts."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any


def is_container(tree: Any) -> bool:
    return isinstance(tree, tuple) or type(tree) in (list, dict, OrderedDict)


def children(tree: Any) -> list[tuple[Any, Any]] | None:
    """The keys and items of a container, or None for a leaf."""
    if not is_container(tree):
        return None
    return list(tree.items() if isinstance(tree, dict) else enumerate(tree))


def rebuild(tree: Any, items: Sequence[Any]) -> Any:
    """A container like `tree` that holds `items`."""
    if isinstance(tree, dict):
        return type(tree)(zip(tree, items, strict=True))
    return getattr(type(tree), "_make", type(tree))(items)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to each leaf. A container in which nothing changes is not copied."""
    entries = children(tree)
    if entries is None:
        return function(tree)
    items = [map_leaves(function, item) for _, item in entries]
    unchanged = all(new is old for new, (_, old) in zip(items, entries, strict=True))
    return tree if unchanged else rebuild(tree, items)


def leaves(tree: Any) -> Iterator[Any]:
    entries = children(tree)
    if entries is None:
        yield tree
    else:
        for _, item in entries:
            yield from leaves(item)
