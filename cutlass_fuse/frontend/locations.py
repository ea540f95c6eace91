"""Tells the user's code from libraries, and finds the user's line."""

import functools
import os
import sys
from types import CodeType, FrameType

from cutlass_fuse.errors import Location

_LIBRARIES = {"cupy", "cutlass_fuse", "jax", "jaxlib", "ml_dtypes", "numpy", "scipy", "torch"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
# Layers and decorators are traced like the user's own code.
_LAYERS = (
    "torch.nn.modules.",
    "torch.utils._contextlib",
    "cutlass_fuse.nn",
    "cutlass_fuse.cli",
    "cutlass_fuse.tuning",
)
_OUTERMOST = "cutlass_fuse.frontend.program"  # Frames beyond it are the caller's.


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether the module's code is a library's, as opposed to the user's model."""
    package = (module or "").partition(".")[0]
    if package in sys.stdlib_module_names:  # unless the user's own file has that name
        origin = getattr(sys.modules.get(package), "__file__", None)
        return package in sys.modules and (origin is None or origin.startswith(_STANDARD_LIBRARY))
    return package in _LIBRARIES and not (module or "").startswith(_LAYERS)


def caller() -> Location | None:
    """The line that called a fused function."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("cutlass_fuse", "contextlib", "torch"):
            return Location(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def traced_frame() -> FrameType:
    """The innermost frame of code that has hooks."""
    frame = sys._getframe(1)
    while "__cf__" not in frame.f_globals and frame.f_back is not None:
        frame = frame.f_back
    return frame


def calling_location() -> Location | None:
    """Where the user's code is now."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != _OUTERMOST:
        if _is_users(frame):
            return _location(frame.f_code, frame.f_lasti)
        frame = frame.f_back
    return None


def failing_location(error: BaseException) -> Location | None:
    """The innermost place in the user's code that `error` passed through."""
    found = None
    entry = error.__traceback__
    while entry is not None:
        if _is_users(entry.tb_frame):
            found = _location(entry.tb_frame.f_code, entry.tb_lasti)
        entry = entry.tb_next
    return found


def _is_users(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__") or ""
    return not is_library(module) and not module.startswith("torch.")


def _location(code: CodeType, offset: int) -> Location:
    line, last_line, start, end = _positions(code)[offset // 2]
    end = end if last_line == line else None
    return Location(code.co_filename, line or code.co_firstlineno, start, end)


_Position = tuple[int | None, int | None, int | None, int | None]
_POSITIONS: dict[int, tuple[CodeType, list[_Position]]] = {}


def _positions(code: CodeType) -> list[_Position]:
    # By identity: hashing a code object takes time in proportion to its length.
    entry = _POSITIONS.get(id(code))
    if entry is None:
        if len(_POSITIONS) > 1024:
            _POSITIONS.clear()
        entry = _POSITIONS[id(code)] = code, list(code.co_positions())
    return entry[1]
