"""Decides whether a table's first row is its header, and names the columns of a table that has none."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from graftwork import Record, Records, Source, UserError
from graftwork_tabular.layout import TARGET_NAMES, listed
from graftwork_tabular.survey import Cell, Column

SKIP = "-"
_SAMPLE_ROWS = 200
_MAX_COLUMNS_OF_GLOB = 2000
_BROKEN_NUMBER = re.compile(r"#.*[!?]|[-+]?inf(inity)?|(.* |[<>~])\d+[.,]\d+", re.IGNORECASE)
"""Cells such as `#DIV/0!`, `inf` or `about 0.3`, which are neither a number nor a column's name."""


@dataclass(frozen=True)
class Start:
    """The first row of a delimited file, and a survey of the rows just below it."""

    place: str
    first: list[str]
    columns: list[Column]
    rows_below: int

    @classmethod
    def of(cls, source: Source, known: Collection[str]) -> Start | None:
        """Returns None for JSON, Parquet and Arrow, where no row can be mistaken for a header."""
        separators = [len(re.findall(r"[,;\t|]", line)) for line in source.head()]
        positions = [f"column {number}" for number in range(2 + max(separators, default=_MAX_COLUMNS_OF_GLOB))]
        problems = len(source.problems)
        records = source.records(known=known, columns=positions)
        rows = list(itertools.islice(records, _SAMPLE_ROWS)) if records.format.endswith("-separated") else []
        del source.problems[problems:]  # broken rows are named when the table is read
        if not rows:
            return None
        cells = [[row.text(position) for position in positions] for row in rows]
        width = max((index + 1 for row in cells for index, cell in enumerate(row) if cell), default=0)
        columns = [Column() for _ in range(width)]
        for row in cells[1:]:
            for column, text in zip(columns, row, strict=False):
                column.add(Cell(text))
        return cls(rows[0].place, cells[0][:width], columns, len(rows) - 1)

    def has_names(self, names: Collection[str]) -> bool:
        return len(set(names).intersection(map(Record.normalise, self.first))) >= min(2, len(names))

    def is_data(self, known: Collection[str]) -> bool:
        """Whether some cell of the first row looks like those below it, and none is clearly a column's name."""
        if _count_up(self.first):
            return False
        fitting = typical = new_labels = 0
        for text, column in zip(self.first, self.columns, strict=True):
            cell = Cell(text)
            if _fits(cell, column):
                fitting += 1
                if _is_in_range(cell, column):
                    typical += 1
            elif _is_name(cell, column) or Record.normalise(text) in TARGET_NAMES:
                return False
            elif not cell.missing and 0 < 2 * len(column.labels) <= column.present:  # its values mostly repeat
                if Record.normalise(text) in known:
                    return False
                new_labels += 1
        # A label that never occurs again may be a name or just a rare value. The other cells decide.
        return typical > new_labels if new_labels else fitting > 0

    def is_header(self) -> bool:
        """Whether no cell of the first row looks like those below it, and there are enough rows to be sure."""
        return self.rows_below >= 10 and not any(map(_fits, map(Cell, self.first), self.columns))

    def unnamed(self) -> list[int]:
        """The columns, counted from 1, that have values under an empty cell of the header."""
        empty = [index for index, text in enumerate(self.first) if re.fullmatch(r"|Unnamed: \d+", text)]
        return [index + 1 for index in empty if self.columns[index].filled]


@dataclass(frozen=True)
class Opened:
    records: Records
    stated: list[str]
    """The names from the `header` setting, with "" for columns to skip. Empty if the file has its own header."""
    unnamed: list[int]


def open_table(source: Source, header: Sequence[str] | None, known: Collection[str], is_learned: bool) -> Opened:
    """`known` are the column names to expect: those a run was trained with, or else those in the settings."""
    setting = "task.header" if source.options is None else "header"
    stated = ["" if name == SKIP else Record.normalise(name) for name in header or ()]
    named = [name for name in stated if name]
    start = Start.of(source, [*known, *named])
    if start is None:
        return Opened(source.records(known=known, columns=stated), [], [])  # JSON rows may be arrays

    if stated and not start.has_names(named):
        if len(start.first) > len(stated):
            raise UserError(
                f"{start.place}: the table has {len(start.first)} columns, and the header that is set names "
                f"{len(stated)}. Name them all with {setting}=NAME,NAME,…, and write {SKIP} for one to leave out."
            )
        if start.is_header():
            source.warn(f"{start.place}: this looks like a header, but is read as data. If it is one, remove it.")
        return Opened(source.records(known=named, columns=stated), stated, [])

    is_confirmed = bool(stated) or (is_learned and start.has_names(known))
    if not is_confirmed and start.is_data(known):
        raise UserError(
            f"{start.place}: the table seems to have no header, since its first row ({listed(start.first, 6)}) is like "
            f"those below. Add one, or name the {len(start.first)} columns with {setting}=NAME,NAME,… "
            "If that row is the header, give its own names there."
        )
    return Opened(source.records(known=[*known, *named]), [], start.unnamed())


def _fits(cell: Cell, column: Column) -> bool:
    """Whether the cell looks like the column's other cells."""
    if cell.missing:
        return False
    if column.numeric:
        return cell.numeral is not None and cell.numeral.unit in column.units
    if column.dated:
        return cell.date is not None
    return cell.label[:200] in column.labels or (column.wordy and len(cell.text.split()) > 4)


def _is_name(cell: Cell, column: Column) -> bool:
    """Whether a cell that does not fit its column is clearly the column's name."""
    if cell.missing or not column.present or _BROKEN_NUMBER.fullmatch(cell.text):
        return False
    if column.numeric or column.dated:
        return sum(column.units.values()) + column.dates == column.present
    return column.wordy and cell.text.isascii() and cell.text.isidentifier()


def _is_in_range(cell: Cell, column: Column) -> bool:
    """Whether a cell that fits is near the column's values. A wavelength that heads a column of intensities is not."""
    numbers = [value for value in column.values if isinstance(value, float)]
    if not (column.numeric and cell.numeral and numbers):
        return True
    span = max(numbers) - min(numbers)
    return any(min(numbers) - span <= value <= max(numbers) + span for value in cell.numeral.readings.values())


def _count_up(cells: Sequence[str]) -> bool:
    """Whether the cells count up, as years do, or as pandas' default column names do: 0, 1, 2."""
    numerals = [cell for cell in cells if Cell(cell).numeral]
    if len(numerals) < 2 or not all(cell.isdecimal() for cell in numerals):
        return False
    numbers = [int(cell) for cell in numerals]
    steps = {later - earlier for earlier, later in itertools.pairwise(numbers)}
    if all(1800 <= number <= 2200 for number in numbers):
        return len(steps) == 1 and steps != {0}
    return numbers == list(range(len(cells)))
