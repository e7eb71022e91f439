"""Writes CSV lines that a spreadsheet cannot mistake for formulas."""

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
    # With its default line ending, \r\n, the writer quotes cells that contain either character.
    csv.writer(line).writerow(map(_escaped, cells))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _escaped(cell: str | float) -> str | float:
    """Put an apostrophe before text that could start a formula. A negative number, like the label -1, needs none."""
    if isinstance(cell, str) and not _NUMBER.fullmatch(cell):
        return _FORMULA_START.sub("'", cell)
    return cell
