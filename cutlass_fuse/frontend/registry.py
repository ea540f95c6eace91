"""The names of the language: what `cf.<name>`, torch's functions and tensor methods resolve to."""

import difflib
import functools
from collections.abc import Callable, Iterable
from typing import Any

from cutlass_fuse.errors import FusionError

FUNCTIONS: dict[str, Callable[..., Any]] = {}
METHODS: dict[str, Callable[..., Any]] = {}


class UnsupportedError(FusionError, AttributeError):
    """An unknown op. It is an AttributeError too, for the sake of `hasattr`."""


def unsupported(spelling: str, known: Iterable[str] = ()) -> FusionError:
    close = difflib.get_close_matches(spelling.rpartition(".")[2], known, n=1, cutoff=0.8)
    hint = "apply it outside the fused function, or build it from supported ops"
    return UnsupportedError(
        f"`{spelling}` is not supported in a fused function",
        hint=f"did you mean `{close[0]}`? If not, {hint}" if close else hint,
    )


def is_method(name: str) -> bool:
    return name in METHODS or (name.endswith("_") and name[:-1] in METHODS)


def find_method(name: str) -> Callable[..., Any]:
    """`Tensor.<name>`. Each method has a form with a trailing underscore that works in place."""
    if name in METHODS:
        return METHODS[name]
    if is_method(name):
        return functools.partial(_in_place, METHODS[name[:-1]])
    raise unsupported(f"Tensor.{name}", METHODS)


def _in_place(method: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    return METHODS["__update__"](tensor, method(tensor, *args, **kwargs))
