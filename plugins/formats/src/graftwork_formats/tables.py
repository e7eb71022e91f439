"""Delimited text: finding the header, under a title or not, then reading rows with the `csv` module.

The separator is the one that gives the best header. Sniffers look at the rows alone, and prose, titles and decimal
commas mislead them.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from graftwork import Format, Hints, InputFile, Record, UserError

MAX_RECORD, normalise = InputFile.max_record, Record.normalise
SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
_SAMPLE_LINES = 200
_TITLE_ROWS = 20
_BROKEN_QUOTE = (
    f"a quote is left open or stray, or a cell is longer than {MAX_RECORD:,} characters. "
    'Put the cell in quotes, and write "" for one inside it.'
)

Row = tuple[int, list[str] | str]
"""A row's first line, with its cells or the reason why it cannot be read."""


@dataclass(frozen=True)
class Layout:
    separator: str
    quoted: bool
    first_line: int
    """The header's line, or that of the first data where there is none."""
    cells: list[str]
    """The cells of that line."""


class Table(Format):
    """Takes every text file that no other format has recognised."""

    is_plain_text = True

    @classmethod
    def recognises(cls, file: InputFile) -> bool:
        return True

    def __init__(self, file: InputFile, hints: Hints) -> None:
        super().__init__(file, hints)
        known, headerless = frozenset(map(normalise, hints.known)), hints.headerless
        columns = list(map(normalise, hints.columns))
        self._layout = layout = find_layout(file, known, stated=columns)
        self.name = f"{SEPARATORS.get(layout.separator, 'line')}-separated"
        header, place = [normalise(cell) for cell in layout.cells], f"{file.path}:{layout.first_line}"
        if columns:
            self.names = columns
            self.has_header = header == self.names
            if not self.has_header and layout.first_line > 1:
                file.note(f"{file.path}: what stands above line {layout.first_line} is taken for a title")
        elif headerless and not known.intersection(header) and looks_like_data(layout.cells):
            # A single word among sentences may be an id, and taking it for a text would shift every column.
            words = [name for name, cell in zip(headerless, layout.cells, strict=False) if cell and " " not in cell]
            if len(header) > len(headerless) or words != (["id"] if "id" in headerless else []):
                raise UserError(
                    f"{place}: the table has no header. Add one, with names such as {', '.join(headerless)}."
                )
            file.warn(f"{place}: no header, so the columns are taken as {', '.join(headerless[: len(header)])}")
            self.names, self.has_header = list(headerless), False
        else:
            self.names = ["" if re.fullmatch(r"unnamed:_\d+", name) else name for name in header]  # pandas' index
        for name in self.names:
            if name and self.names.count(name) > 1:
                raise UserError(f'{place}: two columns are named "{name}". Rename or remove one.')
        self.columns = [name for name in self.names if name]

    def rows(self) -> Iterator[tuple[int, dict[str, Any] | str]]:
        layout, width, doubtful = self._layout, len(self.names), []
        needed = max((index for index, name in enumerate(self.names, start=1) if name), default=0)
        for line, cells in split_rows(self.file.lines(), layout.separator, layout.quoted):
            if line < layout.first_line + self.has_header:
                continue
            if isinstance(cells, str):
                yield line, cells
            elif any(cells[width:]):
                yield line, f"the row has {len(cells)} cells, the header {width}. Quote cells that hold the separator."
            elif len(cells) == 1 < needed:
                yield line, f"the row has 1 cell, the header {width}. Complete or remove it."
            elif not self._repeats_header(cells):
                if layout.separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    doubtful.append(line)
                # Some writers leave out empty cells at a row's end.
                pairs = itertools.zip_longest(self.names, cells, fillvalue="")
                yield line, {name: cell for name, cell in pairs if name}
        if doubtful:
            self.file.warn(
                f"{self.file.path}:{doubtful[0]}: a quoted cell holds tabs and line breaks, and is read as one "
                f"({len(doubtful):,} in all). If its quotes are stray and it is several rows, put those cells in "
                'quotes and write "".'
            )

    def _repeats_header(self, cells: list[str]) -> bool:
        """Concatenated files have their header again in the middle."""
        header = self._layout.cells
        if not self.has_header or len(self.names) == 1 or cells[0].casefold() != header[0].casefold():
            return False
        return list(map(normalise, cells)) == list(map(normalise, header))


def split_rows(lines: Iterator[str], separator: str, quoted: bool) -> Iterator[Row]:
    """The rows that are not empty, their cells trimmed."""
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True)
    while True:
        line = reader.line_num + 1
        previous_limit = csv.field_size_limit(MAX_RECORD)  # the limit is global, so it is restored below
        try:
            cells: list[str] | str = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error:
            cells = _BROKEN_QUOTE
        finally:
            csv.field_size_limit(previous_limit)
        if any(cells):
            yield line, cells


def find_layout(file: InputFile, known: frozenset[str], stated: Sequence[str] = ()) -> Layout:
    """Try each separator on the file's start. A header with known names wins; then the most regular table."""
    sample, size = [], 0
    for line in itertools.islice(file.lines(), _SAMPLE_LINES):
        sample.append(line)
        if (size := size + len(line)) > MAX_RECORD:
            break
    separators = list(SEPARATORS)
    if sample and (hint := re.fullmatch(r'"?sep=(.)"?\s*', sample[0])) and hint[1] not in ' "':  # Excel's own hint
        separators, sample[0] = [hint[1]], "\n"

    best: tuple[tuple[float, ...], Layout] | None = None
    for separator, quoted in itertools.product(separators, (True, False)):
        all_rows = list(split_rows(iter(sample), separator, quoted))
        rows = [(line, cells) for line, cells in all_rows if isinstance(cells, list)]
        if not rows or (not quoted and separator in ",;"):
            continue
        top, hits = _header(rows, known)
        if stated and list(map(normalise, rows[top][1])) != stated:  # no header
            top = next((i for i, (_, cells) in enumerate(rows[:top]) if not _may_be_title(cells)), top)
        first_line, header = rows[top]
        below = [cells for line, cells in all_rows if line >= first_line]
        regular = sum(isinstance(cells, list) and len(cells) == len(header) for cells in below) / len(all_rows)
        wide = len(header) > 1
        tabbed = separator == "\t" and all(len(cells) > 1 for _, cells in rows)  # no text has a tab in every row
        score = (hits, tabbed, wide and regular > 0.5, regular * wide, quoted, len(header))
        if best is None or score > best[0]:
            best = score, Layout(separator, quoted, first_line, header)
    if best is None:
        raise UserError(f"{file.path}:1: the file holds no rows. Check that it is the right file, and whole.")
    layout = best[1]
    if len(layout.cells) == 1:
        # One column: a comma in its text is not a separator.
        rows_quoted = all(isinstance(cells, list) for _, cells in split_rows(iter(sample), "\x1f", True))
        return Layout("\x1f", rows_quoted, layout.first_line, layout.cells)
    if layout.separator in "\t|":
        return Layout(layout.separator, _uses_quoting(file, layout.separator), layout.first_line, layout.cells)
    return layout


def _may_be_title(cells: list[str]) -> bool:
    """A title has only its first cell filled. But a number followed by empty cells is a row's id."""
    return not any(cells[1:]) and not (len(cells) > 1 and re.fullmatch(r"[-+]?[\d.,]+", cells[0]))


def _header(rows: list[tuple[int, list[str]]], known: frozenset[str]) -> tuple[int, int]:
    """Which row is the header, and how many known names it has."""
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    filled = [sum(map(bool, cells)) for _, cells in rows]
    usual = Counter(filled).most_common(1)[0][0]
    # A title is narrower than the table, or padded with empty cells by a spreadsheet.
    widest = max(filled[:_TITLE_ROWS])
    by_shape = next(
        (i for i, (_, cells) in enumerate(rows[:_TITLE_ROWS]) if len(cells) >= width and 2 * filled[i] > usual), 0
    )
    if filled[by_shape] == 1 and widest > 1 and usual == 1:
        by_shape = filled.index(widest)
    hits = [len(known.intersection(map(normalise, cells))) for _, cells in rows[:_TITLE_ROWS]]
    by_names = hits.index(max(hits))
    # One known word further down is more likely a value than a header.
    top = by_names if hits[by_names] > 1 or (hits[by_names] == 1 and (by_names <= by_shape or width == 1)) else by_shape
    if not hits[top] and filled[0] > 1 and looks_like_data(rows[0][1]) and " " in rows[0][1][1]:
        return 0, 0  # short rows of a table without a header, not a title
    return top, hits[top]


def _uses_quoting(file: InputFile, separator: str) -> bool:
    """Spreadsheets quote tab-separated cells; scripts do not, and their quotes are text.

    If some quote breaks the CSV rules, the file is taken to be a script's. But if another cell clearly follows the
    rules, it is a spreadsheet's with one broken row.
    """
    doubled, has_quotes = re.compile(rf'(^|{re.escape(separator)})"[^"{re.escape(separator)}]*""'), False
    for line in (line for line in file.lines() if '"' in line):
        if doubled.search(line):
            return True
        has_quotes = True
    if not has_quotes:
        return True  # either reading gives the same
    quoted = [isinstance(cells, list) for _, cells in split_rows(file.lines(), separator, True)]
    widths = Counter(len(cells) for _, cells in split_rows(file.lines(), separator, False))
    if all(quoted):
        # Two stray quotes can pair up over several lines, and swallow the whole rows between them.
        return len(widths) > 1 or widths.total() == len(quoted)
    return len(widths.keys() - {1}) > 1


def looks_like_data(cells: Sequence[str]) -> bool:
    """Whether a first row holds sentences, as no header does."""
    return any(len(cell.split()) >= 5 or (" " in cell and cell[-1] in ".?!") for cell in cells)
