"""The files that commands write. Each is checked before the work starts."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from cutlass_fuse.cli.output import to_csv
from cutlass_fuse.cli.records import Run, to_json
from cutlass_fuse.errors import FusionError
from cutlass_fuse.tuning.store import write_atomically

_FORMATS = {".json": to_json, ".csv": to_csv}


def check_writable(path: Path, inputs: Iterable[Path | str | None] = ()) -> None:
    if not path.parent.is_dir():
        raise FusionError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise FusionError(f"cannot write {path}: permission denied")
    if any(each and Path(each).resolve() == path.resolve() for each in inputs):
        raise FusionError(f"{path} is in use by this command, and would be overwritten")


def write(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():  # A pipe or a terminal cannot be replaced.
        path.write_text(text, encoding="utf-8")
    else:
        write_atomically(path.resolve(), text)


def run_writer(
    outputs: Sequence[Path], report: Path | None, inputs: Sequence[Path | str | None]
) -> Callable[[Run], None]:
    """What saves a run as JSON or CSV, by each output's extension, and as a report."""
    for path in outputs:
        if path.suffix.lower() not in _FORMATS:
            raise FusionError(f"cannot tell the format of {path}", "end its name in .json or .csv")
        check_writable(path, inputs)
    if report is not None:
        check_writable(report, [*inputs, *outputs])

    def save(run: Run) -> None:
        for path in outputs:
            write(path, _FORMATS[path.suffix.lower()](run))
        if report is not None:
            from cutlass_fuse.cli.report import to_html

            write(report, to_html(run))

    return save
