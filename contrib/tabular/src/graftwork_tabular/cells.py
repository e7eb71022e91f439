"""The second pass over a table, which parses each cell as its column's kind. It never guesses at an ambiguous cell."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any

from graftwork import Record, Source, UserError
from graftwork_tabular.dates import from_number
from graftwork_tabular.layout import Layout, listed
from graftwork_tabular.numerals import is_currency
from graftwork_tabular.settings import ReadingOptions
from graftwork_tabular.survey import Cell, Survey, shortest

MAX_MAGNITUDE = 1e38


class Cells(dict[str, Any]):
    """A parsed row. Numbers are floats, dates are seconds, missing ones are None, and everything else is text."""


class CellReader:
    """Parses rows. `settings` are the task's, and `source.options` are those given to `evaluate` or `predict`."""

    def __init__(self, layout: Layout, names: Iterable[str], source: Source, settings: ReadingOptions) -> None:
        self._layout, self._names, self._source = layout, list(names), source
        self._settings, self._options = settings, source.options
        self._prefix = "" if self._options else "task."
        self._warned: set[tuple[str, str]] = set()

    def study(self, survey: Survey, place: str, comma_separated: bool = False) -> None:
        """Learn from their survey which decimal mark and date order the next rows use."""
        if absent := [name for name in self._names if name not in survey.columns]:
            raise UserError(
                f"{place}: the training data had columns that are not here: {listed(absent)}. "
                f"Columns found: {listed(survey.columns)}.\nAdd or rename them; their cells may be empty."
            )
        self._columns, self._comma_separated = survey.columns, comma_separated
        kinds = self._layout.kinds
        self._shown = {
            key: {way for name in self._names if kinds[name] == kind for way in survey.columns[name].shows[key]}
            for key, kind in (("decimal", "number"), ("dates", "date"))
        }

    def read(self, row: Record) -> Cells:
        """Raises `ValueError` with the causes, if any cell cannot be read."""
        values = Cells()
        causes = []
        for name in self._names:
            try:
                values[name] = self._value(name, Cell.of(row, name), row.place)
            except ValueError as error:
                causes.append(f'"{row.text(name)[:60]}" in {name} {error}')
            except UserError:
                fix = self._advice("Give each a column", f"task.kinds.{name}=ignore")
                causes.append(f"{name} holds a list or an object, where one value belongs. {fix}")
        if causes:
            raise ValueError(" ".join(causes[:3]))
        return values

    def _value(self, name: str, cell: Cell, place: str) -> Any:
        kind = self._layout.kinds[name]
        if kind in ("category", "text"):
            return cell.label
        if cell.missing:
            return None
        return self._number(name, cell, place) if kind == "number" else self._date(name, cell, place)

    def _number(self, name: str, cell: Cell, place: str) -> float:
        numeral = cell.numeral
        if numeral is None:
            raise ValueError(f"is not a number. {self._fix(name)}")
        unit, here, learned = numeral.unit, self._columns[name].unit, self._layout.units.get(name, "")
        if unit != here and any(numeral.readings.values()):
            raise ValueError(f"has another unit than the column's other numbers ({here or 'none'}). {self._fix(name)}")
        if not _is_compatible_unit(here, learned):
            raise ValueError(f"has another unit than in training ({learned or 'none'}). Write it as it was there.")
        usual = "point" if self._comma_separated and "." in cell.text else None
        value = self._choose("decimal", numeral.readings, usual, name, cell, place)
        if not abs(value) < MAX_MAGNITUDE:
            raise ValueError("is too large to learn from. Fix it, or leave the cell empty.")
        return shortest(value)

    def _date(self, name: str, cell: Cell, place: str) -> float:
        if numeral := cell.numeral:
            fitting = {seconds for value in numeral.readings.values() if (seconds := from_number(value)) is not None}
            if len(fitting) == 1 and not numeral.unit:
                seconds = fitting.pop()
                self._warn_once(
                    name, "number", f'{place}: the number "{cell.text}" in {name} is read as {_day(seconds)}.'
                )
                return seconds
        date = cell.date
        if date is None or not date.readings:
            raise ValueError(f"cannot be read as a date, such as 2024-01-31. {self._fix(name)}")
        if date.short_year:
            self._warn_once(
                name, "year", f'{place}: years as short as in "{cell.text}" are taken to lie in 1969 to 2068.'
            )
        return self._choose("dates", date.readings, "day-first" if date.dotted else None, name, cell, place)

    def _choose(
        self, key: str, readings: Mapping[str, float], usual: str | None, name: str, cell: Cell, place: str
    ) -> float:
        """Choose among a cell's possible `readings`. `key` is the setting that decides: `decimal` or `dates`.

        In order of priority, we go by the column's other cells, the command's option, the file's other columns, the
        task's setting, and the convention `usual`.
        """
        if len(set(readings.values())) == 1:
            return next(iter(readings.values()))
        option, setting = getattr(self._options, key, "auto"), getattr(self._settings, key)
        asked = setting if option == "auto" else option
        own = self._columns[name].shows[key]
        shown = own or (self._shown[key] if option == "auto" else set())
        show = _day if key == "dates" else "{:.15g}".format
        if len(shown) == 1:
            (way,) = shown
        elif asked != "auto":
            way = asked
        elif usual and not shown:
            way = usual
        else:
            choices = [f"{show(value)} ({self._prefix}{key}={each})" for each, value in readings.items()]
            raise ValueError(f"may be {' or '.join(choices)}. Add the setting that is meant.")
        said = f'{place}: "{cell.text}" in {name} is read as {show(readings[way])}'
        if len(shown) == 1:
            if asked not in ("auto", way):
                self._warn_once(name, key, f"{said}, as the file's other cells demand, despite {key}={asked}.")
        elif asked == "auto":
            other = next(each for each in readings if each != way)
            self._warn_once(name, key, f"{said}. If {show(readings[other])} is meant, set {self._prefix}{key}={other}.")
        elif self._options and option == "auto":
            self._warn_once(
                name, key, f"{said}, since the run was trained with task.{key}={way}. {key}= overrides that."
            )
        return readings[way]

    def _fix(self, name: str) -> str:
        if name == self._layout.target:
            return self._advice("Fix it", "task.objective=classification")
        return self._advice("Fix it, or leave the cell empty", f"task.kinds.{name}=category")

    def _advice(self, in_the_file: str, setting: str) -> str:
        """Suggest the setting only during training, since a trained run's settings cannot be changed."""
        return f"{in_the_file}." if self._options else f"{in_the_file}, or set {setting}."

    def _warn_once(self, name: str, topic: str, text: str) -> None:
        if (name, topic) not in self._warned:
            self._warned.add((name, topic))
            self._source.warn(text)


def _is_compatible_unit(unit: str, learned: str) -> bool:
    if unit == learned:
        return True
    if not learned:
        return is_currency(unit)  # any other unit might be kg where the bare training numbers were grams
    return not unit and learned != "%"  # without the % sign, 25 may be 25% or 2500%


def describe_outlier(layout: Layout, name: str, value: float, place: str) -> str:
    shown = _day(value) if layout.kinds[name] == "date" else f"{value:.15g}"
    effect = "Rows with such a target stay out of the loss" if name == layout.target else "Such values are clipped"
    return f"{place}: {shown} in {name} is far from the usual values. {effect}."


def _day(seconds: float) -> str:
    return (datetime(1970, 1, 1) + timedelta(seconds=seconds)).isoformat(" ").removesuffix(" 00:00:00")
