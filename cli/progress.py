"""One progress bar, on standard error, for whatever is being done."""

import sys

_WIDTH = 30


def show(doing: str, done: int, total: int) -> None:
    """A log gets no bar. The cursor stays at the line's start, so other output overwrites it."""
    if sys.stderr.isatty():
        filled = _WIDTH * done // max(total, 1)
        sys.stderr.write(f"\x1b[K{doing} [{'#' * filled:-<{_WIDTH}}] {done}/{total}\r")
        sys.stderr.flush()


def clear() -> None:
    if sys.stderr.isatty():
        sys.stderr.write("\x1b[K")
        sys.stderr.flush()
