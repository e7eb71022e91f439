"""The first pass over a table, which records what each column's cells look like, in bounded memory."""

from __future__ import annotations

import decimal
import numbers
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from graftwork import Record, UserError
from graftwork_tabular.dates import Date, from_number, read_date
from graftwork_tabular.numerals import Numeral, read_numeral

MISSING = frozenset({"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "?", "-", "–", "."})
"""These mean "missing" in a column of numbers or dates. Elsewhere only an empty cell does: NA may be Namibia."""
MAX_DISTINCT = 10_000


@dataclass(frozen=True)
class Cell:
    text: str
    typed: float | None = None
    """The value, if JSON or Parquet stored it as a number. Its decimal mark is then not in doubt."""

    @classmethod
    def of(cls, row: Record, name: str) -> Cell:
        text, value = row.text(name), row.get(name)
        if not isinstance(value, str | bool) and isinstance(value, numbers.Real | decimal.Decimal) and text:
            return cls(text, float(value) if len(text) < 300 else float(text))  # float() refuses a huge integer
        return cls(text if text.isascii() else unicodedata.normalize("NFC", text).replace("\xa0", " "))

    @property
    def missing(self) -> bool:
        return self.text.lower() in MISSING

    @property
    def infinite(self) -> bool:
        return self.text.lower().lstrip("+-") in ("inf", "infinity", "∞", "1.#inf")

    @property
    def numeral(self) -> Numeral | None:
        if self.typed is None:
            return read_numeral(self.text)
        return Numeral({"point": self.typed, "comma": self.typed})

    @property
    def date(self) -> Date | None:
        return read_date(self.text)

    @property
    def label(self) -> str:
        """The text as typed, except that changes made by saving are undone: TRUE becomes true, and 3.0 becomes 3."""
        if self.text.lower() in ("true", "false"):
            return self.text.lower()
        zeros = r"[.,]00?" if self.typed is None else r"\.0+"  # as text, 3.000 may be three thousand
        return whole[1] if (whole := re.fullmatch(rf"(-?\d+){zeros}", self.text)) else self.text


def shortest(value: float) -> float:
    """Give the same value whether a number such as 0.1 was stored in 64 bits or in 32."""
    narrow = np.float32(value)
    if float(narrow) == value and not value.is_integer():
        return float(str(narrow))
    return value + 0.0  # no -0.0


@dataclass
class Column:
    filled: int = 0
    """How many cells are not empty. `present` also leaves out the markers of a missing value."""
    present: int = 0
    words: int = 0
    phrases: int = 0
    dates: int = 0
    fractions: int = 0
    datelike_numbers: int = 0
    leading_zeros: bool = False
    units: Counter[str] = field(default_factory=Counter)
    """How many numbers have each unit. Bare numbers count under ""."""
    labels: Counter[str] = field(default_factory=Counter)
    values: set[object] = field(default_factory=set)
    """The distinct values, however they were written."""
    shows: dict[str, set[str]] = field(default_factory=lambda: {"decimal": set(), "dates": set()})
    """The decimal marks and date orders that some cell proves, because it can be read in no other way."""

    def add(self, cell: Cell) -> None:
        if not cell.text:
            return
        self.filled += 1
        label = cell.label
        if len(self.labels) < MAX_DISTINCT or label[:200] in self.labels:
            self.labels[label[:200]] += 1
        if cell.missing:
            return
        self.present += 1
        readings: Mapping[str, object]
        if numeral := cell.numeral:
            self._add_number(cell, numeral)
            readings = numeral.readings
        elif date := cell.date:
            self.dates += 1
            readings = date.readings
            if len(readings) == 1:
                self.shows["dates"].update(readings)
        else:
            words = len(cell.text.split())
            if not cell.text.isascii():  # Chinese and Japanese have no spaces, and about two characters per word
                words = max(words, sum(unicodedata.east_asian_width(sign) == "W" for sign in cell.text) // 2)
            self.words += words
            if words > 1:
                self.phrases += 1
            readings = {"": hash(label)}
        if len(self.values) < MAX_DISTINCT:
            self.values.add(next(iter(readings.values()), label))

    def _add_number(self, cell: Cell, numeral: Numeral) -> None:
        self.units[numeral.unit] += 1
        if len(numeral.readings) == 1:
            self.shows["decimal"].update(numeral.readings)
        value = next(iter(numeral.readings.values()))
        if not value.is_integer() and not cell.infinite:
            self.fractions += 1
        if from_number(value) is not None:
            self.datelike_numbers += 1
        if cell.text[0] == "0" and len(cell.text) > 1 and cell.text.isdecimal():
            self.leading_zeros = True

    @property
    def unit(self) -> str:
        return self.units.most_common(1)[0][0] if self.units else ""

    @property
    def dated(self) -> bool:
        return self.present > 0 and self.dates >= self.present / 2

    @property
    def wordy(self) -> bool:
        return self.words > 4 * self.present

    @property
    def numeric(self) -> bool:
        """Whether most cells are numbers, despite stray words. A unit must be near-universal, to rule out 1st, 2nd."""
        return bool(self.units) and self.units[self.unit] >= (0.9 if self.unit else 0.5) * self.present


@dataclass
class Survey:
    rows: int = 0
    columns: dict[str, Column] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Iterable[Record]) -> Survey:
        survey = cls()
        for row in rows:
            survey.rows += 1
            for name in row:
                if name not in survey.columns:
                    survey.columns[name] = Column()
                try:
                    survey.columns[name].add(Cell.of(row, name))
                except UserError:  # a list or an object; its row is rejected if the column is used
                    survey.columns[name].add(Cell(str(row[name])))
        return survey
