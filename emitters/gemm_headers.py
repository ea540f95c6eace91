"""The `.cuh` files of this folder, as sources include them."""

import functools
import re
from pathlib import Path

FOLDER = Path(__file__).parent

_INCLUDE = re.compile(r'^#include "([\w.]+\.cuh)".*\n?', re.MULTILINE)


@functools.cache
def _header(name: str) -> str:
    return (FOLDER / name).read_text(encoding="utf-8").replace("#pragma once\n", "")


def self_contained(source: str) -> str:
    """`source` with each of this folder's headers written out where it is first included."""
    seen: set[str] = set()

    def expand(found: re.Match[str]) -> str:
        if found[1] in seen:
            return ""
        seen.add(found[1])
        return _INCLUDE.sub(expand, _header(found[1]))

    return _INCLUDE.sub(expand, source)
