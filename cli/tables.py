"""Reads shape lists and suites from CSV, as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path

from cutlass_fuse.cli.operands import check_extent
from cutlass_fuse.errors import FusionError

MAX_TABLE_BYTES = 2**22
_DELIMITERS = ",;\t| "
_HEADER_SEARCH_ROWS = 50
_ALIASES = {
    "batch_count": "batch",
    "batch_size": "batch",
    "split_k_slices": "split_k",
    "expression": "epilogue",
    "workload": "name",
}
_COLUMNS = ("name", "epilogue", "operands", "m", "n", "k", "batch", "dtype", "split_k")


@dataclass(frozen=True)
class Row:
    """The filled cells of one line, by column."""

    place: str
    cells: dict[str, str]
    delimiter: str

    def size(self, column: str) -> int | None:
        """A whole number, however a spreadsheet formats it: 4096, 4096.0, 4,096, 4.096E+03."""
        if column not in self.cells:
            return None
        cell = self.cells[column]
        text = unicodedata.normalize("NFKC", cell).removeprefix("'")
        grouped = re.fullmatch(
            r"([1-9]\d{0,2}(?:([,.'’_ ])\d{3})(?:\2\d{3})*)(?:(?!\2)[.,]0+)?", text
        )
        if grouped:
            # Where commas part the columns, a comma is not the decimal mark.
            if re.fullmatch(r"\d+[.,]000", text) and not grouped[2] == self.delimiter == ",":
                readings = f"{text[:-4]} or {text[:-4]}000"
                raise FusionError(f"{column} = {cell} could be {readings}", "write plain digits")
            text = grouped[1].replace(grouped[2], "")
        if re.fullmatch(r"[-+]?\d{1,30}([.,]\d{0,30})?([eE]\+?\d{1,2})?", text):
            number = Decimal(text.replace(",", "."))
            if number == int(number):
                return check_extent(column, int(number))
        raise FusionError(f"{column} must be a whole number, not {cell!r:.40}")


def read_text(path: Path, limit: int) -> str:
    """The text of a file of at most `limit` bytes."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise FusionError(f"{path} is larger than the limit of {limit >> 20} MiB")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise FusionError(f"{path} is not UTF-8 text", "save it as UTF-8") from None


def read_table(path: Path, required: Collection[str]) -> list[Row]:
    """The rows below the first line that names the `required` columns."""
    text = read_text(path, MAX_TABLE_BYTES)
    try:
        delimiter, start, header = _find_header(path, text, required)
        reader = csv.reader(_lines(text)[start:], delimiter=delimiter, skipinitialspace=True)
        rows = []
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if not any(cells) or _is_comment(cells) or _columns(cells) == header:
                continue
            place = f"{path}:{start + reader.line_num}"
            if any(cells[len(header) :]):
                raise FusionError(
                    f"{place}: {len(cells)} cells under {len(header)} columns",
                    f"put quotes around a cell that holds {delimiter!r}",
                )
            filled = {name: cell for name, cell in zip(header, cells, strict=False) if cell}
            for column in required:
                if column not in filled:
                    raise FusionError(f"{place}: no value for {column}")
            rows.append(Row(place, filled, delimiter))
    except csv.Error as error:
        raise FusionError(f"{path} is not CSV: {error}") from None
    if not rows:
        raise FusionError(f"{path} has no rows below its header")
    return rows


def _is_comment(cells: list[str]) -> bool:
    """A row that starts with a spreadsheet's error, such as #N/A, is not one."""
    return cells[0].startswith("#") and (cells[0][1:2] in ("", " ") or not any(cells[1:]))


def _lines(text: str) -> list[str]:
    return list(io.StringIO(text, newline=""))


def _columns(cells: list[str]) -> list[str]:
    names = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
    return [_ALIASES.get(name, name) for name in names]


def _find_header(path: Path, text: str, required: Collection[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the number of the header's line, and its columns."""
    for number, line in enumerate(_lines(text)[:_HEADER_SEARCH_ROWS], start=1):
        for delimiter in _DELIMITERS:
            # `numpy.savetxt` writes its header as a comment.
            cells = csv.reader(
                [line.removeprefix("# ")], delimiter=delimiter, skipinitialspace=True
            )
            header = _columns(next(cells))
            # Any title falls into words at its spaces, so there every word must be a column.
            is_title = delimiter == " " and not set(header) <= {*_COLUMNS, ""}
            if set(required) <= set(header) and not is_title:
                _check_header(f"{path}:{number}", header)
                return delimiter, number, header
    raise FusionError(f"{path} has no header line with the columns {', '.join(required)}")


def _check_header(place: str, header: list[str]) -> None:
    """Other columns are the user's notes, unless one looks like a misspelling of ours."""
    for name in header:
        if name in _COLUMNS:
            if header.count(name) > 1:
                raise FusionError(f"{place}: the column {name} appears twice")
        elif close := get_close_matches(name, set(_COLUMNS) - set(header), n=1, cutoff=0.8):
            raise FusionError(f"{place}: unknown column {name!r}", f"did you mean {close[0]}?")
