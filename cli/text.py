"""Users' text in other formats, where it must stay text."""

import re
from collections.abc import Collection, Sequence


def printable(text: str) -> str:
    """On one line, with no control characters for a terminal to obey or XML to reject."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))


def markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$@#]|:(?=//)", lambda found: "\\" + found[0], printable(text))


def spreadsheet_cell(text: str) -> str:
    """A spreadsheet takes these first characters as the start of a formula, unless quoted so."""
    text = printable(text)
    return "'" + text if text.startswith(("=", "+", "-", "@")) else text


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Lines with aligned columns; those numbered in `right` are flush right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if number in right else cell.ljust(width)
            for number, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]
