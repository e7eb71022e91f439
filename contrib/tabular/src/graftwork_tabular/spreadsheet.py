"""CSV lines that a spreadsheet shows, and never runs."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable

# Also after a semicolon or a tab, at which spreadsheets in many countries split a line.
_FORMULA_START = re.compile(r"""(?:^|(?<=[;\t]))(?=[\s"]*[=+\-@＝＋－＠])|^(?=[\t\r])""")
_NUMBER = re.compile(r"-\d+(\.\d+)?", re.ASCII)


def csv_line(cells: Iterable[str | float]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(
        map(_harmless, cells)
    )  # with its own line end, \r\n, it quotes cells that hold either sign
    return line.getvalue().removesuffix("\r\n") + "\n"


def _harmless(cell: str | float) -> str | float:
    """Text that could start a formula gets an apostrophe before it; the label -1 needs none."""
    if isinstance(cell, str) and not _NUMBER.fullmatch(cell):
        return _FORMULA_START.sub("'", cell)
    return cell
