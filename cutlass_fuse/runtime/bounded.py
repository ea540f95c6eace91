"""A cache that cannot grow without end, and is as quick to read as a dict."""

import threading
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

_STORING = threading.RLock()


def store(cache: dict[Key, Value], key: Key, value: Value, limit: int) -> Value:
    """Past `limit` entries the oldest goes, so that a hit needs no bookkeeping."""
    with _STORING:
        if len(cache) >= limit:
            cache.pop(next(iter(cache)), None)
        cache[key] = value
    return value
