"""Edits of a tuple that has one entry for each axis: a shape, a domain or a position."""

from collections.abc import Container, Sequence
from typing import TypeVar

Entry = TypeVar("Entry")


def without_axes(entries: Sequence[Entry], axes: Container[int]) -> tuple[Entry, ...]:
    return tuple(entry for axis, entry in enumerate(entries) if axis not in axes)


def with_axis(entries: Sequence[Entry], axis: int, entry: Entry) -> tuple[Entry, ...]:
    """With `entry` in place of that of `axis`."""
    return (*entries[:axis], entry, *entries[axis + 1 :])
