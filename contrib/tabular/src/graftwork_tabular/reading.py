"""Turns a table into training examples, or into rows to predict."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from graftwork import Example, Record, Source, UserError
from graftwork_tabular.cells import CellReader, Cells, describe_outlier
from graftwork_tabular.class_labels import NO_LABEL, class_label_columns
from graftwork_tabular.header import open_table
from graftwork_tabular.labels import describe_lookalikes
from graftwork_tabular.layout import (
    TARGET_NAMES,
    Layout,
    by_column,
    find_layout,
    holds_splits,
    listed,
    why_unused,
)
from graftwork_tabular.outliers import NumberSample
from graftwork_tabular.settings import ReadingOptions, TabularSettings
from graftwork_tabular.survey import MISSING, Cell, Column, Survey

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|VALUE!|REF!|NUM!|NULL!|NAME\?)")


@dataclasses.dataclass(frozen=True)
class Learned:
    """The layout and labels that are already decided, by a trained run or by the first file that was read."""

    layout: Layout
    labels: Mapping[str, Collection[str]]
    """The labels of each category column, including the target."""
    limits_outliers: bool = True
    """False for a run that was trained without limits."""


class Table:
    """One file, after the first pass over it. If a layout was already `learned`, the columns keep those kinds."""

    def __init__(self, source: Source, settings: TabularSettings, learned: Learned | None) -> None:
        self._source, self._settings, self._learned = source, settings, learned
        if learned:
            known = list(learned.layout.kinds)
        else:
            targets = [settings.target] if settings.target else TARGET_NAMES
            known = [Record.normalise(name) for name in (*targets, *settings.kinds)]
        self._own_header = getattr(source.options, "header", None)
        opened = open_table(source, self._own_header or settings.header, known, is_learned=learned is not None)
        self._records = opened.records
        self._survey = Survey.of(self._records)
        if not self._survey.rows:
            first = source.problems[0] if source.problems else None
            raise UserError(str(first or f"{source.path}:1: there is a header, but no row. Add the rows."))
        self._require_stated_columns(opened.stated, may_lack=learned.layout.target if learned else None)
        self._class_labels = class_label_columns(source, self._records)
        self.layout = learned.layout if learned else find_layout(self._survey, settings, source, self._class_labels)
        source.note(f"{source.path}: {self._records.format}; {self.layout}")
        self._name_unused(opened.unnamed)

    @property
    def labels(self) -> dict[str, Collection[str]]:
        categories = [name for name, kind in self.layout.kinds.items() if kind == "category"]
        return {name: self._survey.columns[name].labels for name in categories if name in self._survey.columns}

    def examples(self) -> Iterator[Example]:
        layout, target = self.layout, self.layout.target
        numeric = self._survey.columns.get(target, Column()).numeric
        has_splits = holds_splits(self._survey) and "split" not in layout.kinds
        described, caseless, unlabelled = dataclasses.asdict(layout), self._caseless(), 0
        self._warn_of_lookalikes()
        sample = NumberSample(layout.scaled(by_column(self._settings.periods)), target)
        for row, cells in self._rows(list(layout.kinds)):
            if target in self._class_labels and row.text(target) == NO_LABEL:
                unlabelled += 1
                continue
            if cells[target] in (None, "") or (numeric and row.text(target).lower() in MISSING):
                self._source.reject(row.place, f"the target {target} is missing. Fill it in, or remove the row.")
                continue
            if layout.classifies and not self._is_a_class(Cell.of(row, target), numeric, row.place):
                continue
            sample.add(cells, row.place)
            content = {name: value.casefold() if name in caseless else value for name, value in cells.items()}
            yield Example(
                {"cells": cells, "layout": described},  # `fit` gets nothing but the examples
                row.place,
                Source.split_named(row.text("split")) if has_splits else None,
                content=[content, target, list(layout.kinds.values())],
                labels=[cells[target]] if layout.classifies else (),
            )
        limits_outliers = self._learned is None or self._learned.limits_outliers
        if limits_outliers and self._settings.limit_outliers and self._source.options is None:
            for outlier in sample.outliers():
                self._source.warn(
                    f"{describe_outlier(layout, *outlier)} If it stands for a missing value, empty the cell. "
                    "To learn from it as it is, set task.limit_outliers=false."
                )
        if unlabelled:
            self._source.warn(
                f"{self._source.path}: rows without a label ({target} is -1) are left out: {unlabelled:,}"
            )

    def inputs(self) -> Iterator[Record]:
        """The rows to predict. They are parsed here, because one row alone may not show the file's number format."""
        for row, cells in self._rows(self.layout.features):
            yield Record({"id": row.get("id"), "_id": row.get("_id"), "cells": cells}, row.place)

    def _rows(self, names: list[str]) -> Iterator[tuple[Record, Cells]]:
        source, survey = self._source, self._survey
        reader = CellReader(self.layout, names, source, self._settings)
        reader.study(survey, f"{source.path}:1", self._records.format == "comma-separated")
        for number, row in enumerate(self._records, start=1):
            try:
                if number == survey.rows and number > 2:
                    self._refuse_totals(row)
                yield row, reader.read(row)
            except ValueError as error:
                source.reject(row.place, str(error))

    def _is_a_class(self, cell: Cell, is_among_numbers: bool, place: str) -> bool:
        """Reject a target that a failed calculation left behind, and warn of one that looks like a typo."""
        target = self.layout.target
        if self._learned and cell.label in self._learned.labels.get(target, ()):
            return True
        if _SPREADSHEET_ERROR.fullmatch(cell.text) or (is_among_numbers and cell.infinite):
            self._source.reject(
                place, f'"{cell.text}" in the target {target} is not a class. Fix it, or remove the row.'
            )
            return False
        column = self._survey.columns[target]
        is_alone = column.labels[cell.label] == 1 and column.filled >= 20 * len(column.labels)
        if is_among_numbers and is_alone and self._source.options is None:
            self._source.warn(
                f'{place}: "{cell.text}" in the target {target} occurs only here, and becomes a class of its own. '
                "If it is a mistake, fix it or remove the row."
            )
        return True

    def _refuse_totals(self, row: Record) -> None:
        for name, value in row.items():
            if isinstance(value, str) and _TOTAL.fullmatch(value) and self._survey.columns[name].labels[value] <= 1:
                raise ValueError(
                    f'"{value}" makes this look like a row of totals. Remove it; or if it is data, move it up.'
                )

    def _require_stated_columns(self, stated: list[str], may_lack: str | None) -> None:
        """Refuse a table with fewer columns than `task.header`, since the columns after the missing one would shift."""
        needed = [name for name in stated if name]
        if needed and needed[-1] == may_lack:  # rows to predict have no target
            needed.pop()
        if needed and not self._own_header and not self._survey.columns[needed[-1]].filled:
            setting = "task.header" if self._source.options is None else "header"
            raise UserError(
                f"{self._source.path}:1: the table has fewer columns than task.header, so {needed[-1]} is empty in "
                f"every row. Name the columns that it has with {setting}=NAME,NAME,…"
            )

    def _name_unused(self, unnamed: list[int]) -> None:
        unused = [f"column {number} (no name)" for number in unnamed]
        for name in self._survey.columns:
            if name not in self.layout.kinds:
                why = why_unused(name, self._survey, self._settings) or "not in training"
                unused.append(f"{name} ({why})")
        if unused:
            self._source.note(f"{self._source.path}: not used: {listed(unused)}")

    def _warn_of_lookalikes(self) -> None:
        for name, labels in self.labels.items():
            if lookalikes := describe_lookalikes(labels, self._learned.labels.get(name, ()) if self._learned else ()):
                self._source.warn(
                    f"{self._source.path}: {name} has both {lookalikes}, which are kept apart. "
                    "If they mean the same, write them alike."
                )

    def _caseless(self) -> set[str]:
        """The columns in which letter case makes no difference, and is therefore left out of the fingerprint."""
        caseless = set(self.layout.of_kind("text"))
        for name, labels in self.labels.items():
            if len({label.casefold() for label in labels}) == len(labels):
                caseless.add(name)
        return caseless


def read_features(
    rows: Iterable[Record], layout: Layout, settings: ReadingOptions, options: ReadingOptions
) -> Iterator[Cells]:
    """Parse the rows that were not read from a file. Each is parsed alone, so it cannot affect another's result."""
    reader = CellReader(layout, layout.features, Source(Path(), options), settings)
    for row in rows:
        if not isinstance(cells := row.get("cells"), Cells):
            if row.keys() == {"id", "text"} and not row.keys() >= set(layout.features):
                row = _lone_text_as_feature(row, layout)
            reader.study(Survey.of([row]), row.place)
            try:
                cells = reader.read(row)
            except ValueError as error:
                raise UserError(f"{row.place}: {error}") from error
        yield cells


def _lone_text_as_feature(row: Record, layout: Layout) -> Record:
    if len(layout.features) > 1:
        raise UserError(
            f"{row.place}: a text alone is not enough, since this run learned from {listed(layout.features)}. "
            "Give a table with --input, or a row with these fields."
        )
    return Record({layout.features[0]: row["text"]}, row.place)
