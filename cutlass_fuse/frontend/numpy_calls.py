"""NumPy's functions on traced values."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.library.pointwise import ALIASES
from cutlass_fuse.frontend.library.reductions import matrix_or_vector_norm
from cutlass_fuse.frontend.numbers import is_number
from cutlass_fuse.frontend.promotion import as_traced
from cutlass_fuse.frontend.registry import FUNCTIONS, unsupported

# These take their first arguments as torch's do; `axis` and `keepdims` are understood everywhere.
_ALIKE = (
    "all", "amax", "amin", "any", "argmax", "argmin", "broadcast_to", "concatenate", "einsum",
    "flip", "full_like", "mean", "moveaxis", "ones_like", "outer", "ravel", "reshape", "roll",
    "round", "squeeze", "stack", "sum", "swapaxes", "tile", "where", "zeros_like", "empty_like",
)  # fmt: skip
_NUMPY_KEYWORDS = {"axis", "ddof", "keepdims"}


def _spread(name: str) -> Callable[..., Any]:
    def spread(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
        return FUNCTIONS[name](a, axis, correction=ddof, keepdim=keepdims)

    return spread


def _split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    if not isinstance(indices_or_sections, Sequence) and ary.shape[axis] % indices_or_sections:
        raise FusionError(f"axis {axis} of {ary.extents} has no {indices_or_sections} equal parts")
    return list(ary.tensor_split(indices_or_sections, axis))


def _dot(a: Any, b: Any) -> Any:
    if as_traced(b).ndim > 2:
        raise FusionError("`np.dot` is supported up to a matrix on the right", hint="use `@`")
    return as_traced(a) @ b


RENAMED: dict[str, Callable[..., Any]] = {
    "max": lambda a, axis=None, *, keepdims=False: a.amax(axis, keepdims),
    "min": lambda a, axis=None, *, keepdims=False: a.amin(axis, keepdims),
    "var": _spread("var"),
    "std": _spread("std"),
    "norm": lambda x, ord=None, axis=None, keepdims=False: matrix_or_vector_norm(
        x, ord, axis, keepdims
    ),
    "clip": lambda a, a_min=None, a_max=None: FUNCTIONS["clamp"](a, a_min, a_max),
    "dot": _dot,
    "transpose": lambda a, axes=None: a.T if axes is None else a.permute(axes),
    "expand_dims": lambda a, axis: a.unsqueeze(axis),
    "split": _split,
    "repeat": lambda a, repeats, axis=None: a.repeat_interleave(repeats, axis),
    "take_along_axis": lambda arr, indices, axis=-1: as_traced(arr).take_along_dim(indices, axis),
    "tril": lambda m, k=0: m.tril(k),
    "triu": lambda m, k=0: m.triu(k),
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
}


def array_method(
    name: str, array: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Callable[..., Any] | None:
    """NumPy's method, if the call is spelled NumPy's way. An ambiguous call is refused."""
    if name in ("max", "min", "var", "std", "repeat") and kwargs.keys() & _NUMPY_KEYWORDS:
        return RENAMED[name]
    if name == "transpose" and len(args) != 2 and not kwargs:
        return lambda a, *axes: RENAMED[name](a, axes[0] if len(axes) == 1 else axes or None)
    if kwargs.keys() - _NUMPY_KEYWORDS - {"dtype"} or any(isinstance(x, bool) for x in args):
        return None  # Only torch takes these.
    match name, args:
        case "max" | "min", [axis] if axis is None or is_number(axis):
            ways = f"`.{name}(axis=...)` for NumPy's values, or `.{name}(dim=...)` for torch's pair"
        case "var" | "std", _:
            ways = (
                f"`np.{name}` or `ddof=0` for NumPy's, or `cf.{name}` or `correction=1` for torch's"
            )
        case "repeat", [_] | [_, _]:
            ways = "`np.repeat` or `axis=` for NumPy's, or `cf.tile` for torch's"
        case "transpose", [first, second] if array.ndim == 2 and (first % 2, second % 2) == (0, 1):
            ways = "`.T` or `.swapaxes`"
        case "sum" | "mean", [_, _, *_]:
            ways = "`dtype=` or `keepdims=`"
        case _:
            return None
    raise FusionError(
        f"this `.{name}` means one thing in NumPy and another in torch", f"use {ways}"
    )


def call_ufunc(ufunc: Any, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
    name = ALIASES.get(ufunc.__name__, ufunc.__name__)
    if method != "__call__" or name not in FUNCTIONS:
        spelling = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        raise unsupported(f"np.{spelling}", FUNCTIONS)
    return FUNCTIONS[name](*args, **kwargs)


def call_numpy(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = function.__name__
    if name in _ALIKE:
        return FUNCTIONS[name](*args, **kwargs)
    if name not in RENAMED:
        raise unsupported(f"np.{name}", [*_ALIKE, *RENAMED])
    try:
        inspect.signature(RENAMED[name]).bind(*args, **kwargs)
    except TypeError as error:
        raise FusionError(f"`np.{name}` in a fused function: {error}") from None
    return RENAMED[name](*args, **kwargs)
