"""The errors that users see."""

import linecache
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Location:
    """A span of one line of the user's code. Columns count UTF-8 bytes, as Python's do."""

    filename: str
    line: int
    start_column: int | None = None
    end_column: int | None = None

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}"

    def excerpt(self) -> list[str]:
        """The line with carets under the span, or nothing if there is no source to read."""
        text = linecache.getline(self.filename, self.line).rstrip()
        if not text:
            return []
        lines = ["    " + text.lstrip()]
        if self.start_column is not None:
            encoded = text.encode()
            before = encoded[: self.start_column].decode(errors="ignore").lstrip()
            span = encoded[self.start_column : self.end_column].decode(errors="ignore")
            lines.append("    " + " " * len(before) + "^" * len(span))
        return lines


class FusionError(Exception):
    """The program or its arguments cannot be run. Shows the user's line and a way out."""

    def __init__(
        self, message: str, hint: str | None = None, location: Location | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.location = location

    def __str__(self) -> str:
        lines = [self.message]
        if self.location is not None:
            lines = [f"{self.location}: {self.message}", *self.location.excerpt()]
        if self.hint is not None:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines)


class CompileError(Exception):
    """NVRTC, the splicer or ptxas refused a kernel. Carries the tool's own message."""
