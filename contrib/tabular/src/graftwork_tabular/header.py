"""Whether a table's first row is its header, and its columns where it has none."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from graftwork import Records, Source, UserError
from graftwork_tabular.layout import TARGET_NAMES, column_name, listed
from graftwork_tabular.survey import Cell, Column

SKIP = "-"
_SAMPLE_ROWS = 200
_MOST_COLUMNS_OF_GLOB = 2000
_SPOILT_NUMBER = re.compile(r"#.*[!?]|[-+]?inf(inity)?|(.* |[<>~])\d+[.,]\d+", re.IGNORECASE)
"""#DIV/0!, inf, about 0.3: neither a number nor a name."""


@dataclass(frozen=True)
class Start:
    """The first rows of a delimited file, by position."""

    place: str
    first: list[str]
    below: list[list[str]]

    @classmethod
    def of(cls, source: Source, known: Collection[str]) -> Start | None:
        """None for JSON, Parquet and Arrow, in which no row can be mistaken for a header."""
        separators = [len(re.findall(r"[,;\t|]", line)) for line in source.head()]
        positions = [f"column {number}" for number in range(2 + max(separators, default=_MOST_COLUMNS_OF_GLOB))]
        problems = len(source.problems)
        records = source.records(known=known, columns=positions)
        rows = list(itertools.islice(records, _SAMPLE_ROWS)) if records.format.endswith("-separated") else []
        del source.problems[problems:]  # broken rows are named when the table is read
        if not rows:
            return None
        cells = [[row.text(position) for position in positions] for row in rows]
        width = max((index + 1 for row in cells for index, cell in enumerate(row) if cell), default=0)
        return cls(rows[0].place, cells[0][:width], [row[:width] for row in cells[1:]])

    def has_names(self, names: Collection[str]) -> bool:
        return len(set(names).intersection(map(column_name, self.first))) >= min(2, len(names))

    def is_data(self, known: Collection[str]) -> bool:
        """Some cell of the first row is like those below it, and none is plainly a name."""
        if _count_up(self.first):
            return False
        fitting = typical = new_labels = 0
        for index, text in enumerate(self.first):
            cell, column = Cell(text), self._column(index)
            if _fits(cell, column):
                fitting += 1
                if _is_in_range(cell, column):
                    typical += 1
            elif _is_name(cell, column) or column_name(text) in TARGET_NAMES:
                return False
            elif not cell.missing and 0 < 2 * len(column.labels) <= column.present:  # its values mostly repeat
                if column_name(text) in known:
                    return False
                new_labels += 1
        # A label that never returns is a name, or a rare value. The other cells tell which.
        return typical > new_labels if new_labels else fitting > 0

    def is_header(self) -> bool:
        """No cell of the first row is like those below it, though there are enough of them to tell."""
        if len(self.below) < 10:
            return False
        return not any(_fits(Cell(text), self._column(index)) for index, text in enumerate(self.first))

    def unnamed(self) -> list[int]:
        """The columns, counted from 1, that have values under an empty cell of the header."""
        empty = [index for index, text in enumerate(self.first) if re.fullmatch(r"|Unnamed: \d+", text)]
        return [index + 1 for index in empty if any(row[index] for row in self.below)]

    def _column(self, index: int) -> Column:
        column = Column()
        for row in self.below:
            column.add(Cell(row[index]))
        return column


@dataclass(frozen=True)
class Opened:
    records: Records
    stated: list[str]
    """The columns that were stated for it, with "" for those to skip; none if it has names of its own."""
    unnamed: list[int]


def open_table(source: Source, header: Sequence[str] | None, known: Collection[str], is_learned: bool) -> Opened:
    """`known` are the names to expect: those that a run has learned, or else those that the settings mention."""
    setting = "task.header" if source.options is None else "header"
    stated = ["" if name == SKIP else column_name(name) for name in header or ()]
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

    is_vouched_for = bool(stated) or (is_learned and start.has_names(known))
    if not is_vouched_for and start.is_data(known):
        raise UserError(
            f"{start.place}: the table seems to have no header, since its first row ({listed(start.first, 6)}) is like "
            f"those below. Add one, or name the {len(start.first)} columns with {setting}=NAME,NAME,… "
            "If that row is the header, give its own names there."
        )
    return Opened(source.records(known=[*known, *named]), [], start.unnamed())


def _fits(cell: Cell, column: Column) -> bool:
    if cell.missing:
        return False
    if column.numeric:
        return cell.numeral is not None and cell.numeral.unit in column.units
    if column.dated:
        return cell.date is not None
    return cell.label[:200] in column.labels or (column.wordy and len(cell.text.split()) > 4)


def _is_name(cell: Cell, column: Column) -> bool:
    """Of a cell that does not fit."""
    if cell.missing or not column.present or _SPOILT_NUMBER.fullmatch(cell.text):
        return False
    if column.numeric or column.dated:
        return sum(column.units.values()) + column.dates == column.present
    return column.wordy and cell.text.isascii() and cell.text.isidentifier()


def _is_in_range(cell: Cell, column: Column) -> bool:
    """Of a cell that fits. A wavelength above a column of intensities is a number too, but lies far from them."""
    numbers = [value for value in column.values if isinstance(value, float)]
    if not (column.numeric and cell.numeral and numbers):
        return True
    span = max(numbers) - min(numbers)
    return any(min(numbers) - span <= value <= max(numbers) + span for value in cell.numeral.readings.values())


def _count_up(cells: Sequence[str]) -> bool:
    """As years do, and pandas' own names: 0, 1, 2."""
    numerals = [cell for cell in cells if Cell(cell).numeral]
    if len(numerals) < 2 or not all(cell.isdecimal() for cell in numerals):
        return False
    numbers = [int(cell) for cell in numerals]
    steps = {later - earlier for earlier, later in itertools.pairwise(numbers)}
    if all(1800 <= number <= 2200 for number in numbers):
        return len(steps) == 1 and steps != {0}
    return numbers == list(range(len(cells)))
