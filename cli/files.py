"""The files that commands write. Each is checked before the work starts."""

import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from cutlass_fuse.cli.output import to_csv
from cutlass_fuse.cli.records import Run, to_json
from cutlass_fuse.errors import FusionError
from cutlass_fuse.tuning.store import write_atomically

_FORMATS = {".json": to_json, ".csv": to_csv}
_ALWAYS_SAVED = 50  # workloads


def check_writable(path: Path, inputs: Iterable[Path | str | None] = ()) -> None:
    if not path.parent.is_dir():
        raise FusionError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise FusionError(f"cannot write {path}: permission denied")
    if any(each and Path(each).resolve() == path.resolve() for each in inputs):
        raise FusionError(f"{path} is in use by this command, and would be overwritten")


def _is_stream(path: Path) -> bool:
    """A pipe or a terminal, which cannot be replaced."""
    return path.exists() and not path.is_file()


def write(path: Path, text: str) -> None:
    if _is_stream(path):
        path.write_text(text, encoding="utf-8")
    else:
        write_atomically(path.resolve(), text)


class RunWriter:
    """Saves a run as JSON or CSV, by each output's extension, and as a report."""

    def __init__(
        self, outputs: Sequence[Path], report: Path | None, inputs: Sequence[Path | str | None]
    ) -> None:
        for path in outputs:
            if path.suffix.lower() not in _FORMATS:
                hint = "end its name in .json or .csv"
                raise FusionError(f"cannot tell the format of {path}", hint)
            check_writable(path, inputs)
        self._formats = {path: _FORMATS[path.suffix.lower()] for path in outputs}
        if report is not None:
            from cutlass_fuse.cli.report import to_html

            check_writable(report, [*inputs, *outputs])
            self._formats[report] = to_html
        self._next_checkpoint = 0.0

    def __call__(self, run: Run) -> None:
        for path, to_text in self._formats.items():
            write(path, to_text(run))

    def checkpoint(self, run: Run) -> None:
        """Saves what there is so far, in case the process is killed. Later in a long sweep, it
        skips so many that saving takes a tenth of the time at most."""
        start = time.monotonic()
        if len(run.results) <= _ALWAYS_SAVED or start >= self._next_checkpoint:
            for path, to_text in self._formats.items():
                if not _is_stream(path):
                    write(path, to_text(replace(run, interrupted=True)))
            self._next_checkpoint = start + 10 * (time.monotonic() - start)
