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
    """Text that could start a formula gets an apostrophe before it; the label -1 needs none."""
    safe = [_FORMULA_START.sub("'", c) if isinstance(c, str) and not _NUMBER.fullmatch(c) else c for c in cells]
    line = io.StringIO()
    csv.writer(line).writerow(safe)  # with its own line end, \r\n, it quotes cells that hold either sign
    return line.getvalue().removesuffix("\r\n") + "\n"
