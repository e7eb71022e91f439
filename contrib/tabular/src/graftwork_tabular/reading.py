"""Tables to examples, and to rows to predict."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from graftwork import Example, Record, Source, UserError
from graftwork_tabular.cells import CellReader, Cells
from graftwork_tabular.layout import TARGET_NAMES, Layout, find_layout, holds_splits
from graftwork_tabular.settings import Spelling, TabularSettings
from graftwork_tabular.survey import MISSING, Column, Survey

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)


class Table:
    """One file, surveyed. Its columns take the kinds of `layout` where there is one already."""

    def __init__(self, source: Source, settings: TabularSettings, layout: Layout | None) -> None:
        named = [settings.target] if settings.target else TARGET_NAMES
        self._records = source.records(known=layout.kinds if layout else [*named, *settings.kinds])
        self._source, self._settings = source, settings
        self._survey = Survey.of(self._records)
        if not self._survey.rows:
            first = source.problems[0] if source.problems else None
            raise UserError(str(first or f"{source.path}:1: there is a header, but no row. Add the rows."))
        self.layout = layout or find_layout(self._survey, settings, source)
        source.note(f"{source.path}: {self._records.format}; {self.layout}")

    def examples(self) -> Iterator[Example]:
        layout, target = self.layout, self.layout.target
        numeric = self._survey.columns.get(target, Column()).numeric
        has_splits = holds_splits(self._survey) and "split" not in layout.kinds
        described, caseless = dataclasses.asdict(layout), self._caseless()
        for row, cells in self._rows(list(layout.kinds)):
            if cells[target] in (None, "") or (numeric and row.text(target).lower() in MISSING):
                self._source.reject(row.place, f"the target {target} is missing. Fill it in, or remove the row.")
                continue
            content = {name: value.casefold() if name in caseless else value for name, value in cells.items()}
            yield Example(
                {"cells": cells, "layout": described},  # `fit` sees the examples alone
                row.place,
                Source.split_named(row.text("split")) if has_splits else None,
                content=[content, target, list(layout.kinds.values())],
                labels=[cells[target]] if layout.classifies else (),
            )

    def inputs(self) -> Iterator[Record]:
        """The rows to predict, their features read already: a row alone may not show how it is spelt."""
        for row, cells in self._rows(self.layout.features):
            yield Record({"id": row.get("id"), "_id": row.get("_id"), "cells": cells}, row.place)

    def _rows(self, names: list[str]) -> Iterator[tuple[Record, Cells]]:
        source, survey = self._source, self._survey
        reader = CellReader(self.layout, names, source, self._settings)
        reader.study(survey, f"{source.path}:1", self._records.format == "comma-separated")
        for number, row in enumerate(self._records, start=1):
            try:
                if number == survey.rows > 2:
                    self._refuse_totals(row)
                yield row, reader.read(row)
            except ValueError as error:
                source.reject(row.place, str(error))

    def _refuse_totals(self, row: Record) -> None:
        for name, value in row.items():
            if isinstance(value, str) and _TOTAL.fullmatch(value) and self._survey.columns[name].labels[value] <= 1:
                raise ValueError(
                    f'"{value}" makes this look like a row of totals. Remove it; or if it is data, move it up.'
                )

    def _caseless(self) -> set[str]:
        """The columns in which letter case tells nothing apart, and so stays out of the fingerprint."""
        caseless = set(self.layout.of_kind("text"))
        for name, kind in self.layout.kinds.items():
            if kind == "category" and name in self._survey.columns:
                first: dict[str, str] = {}
                labels = self._survey.columns[name].labels
                if twin := next((each for each in labels if first.setdefault(each.casefold(), each) != each), None):
                    pair = f'"{first[twin.casefold()]}" and "{twin}"'
                    self._source.warn(f"{self._source.path}: {name} has both {pair}, which are kept apart.")
                else:
                    caseless.add(name)
        return caseless


def read_features(rows: Iterable[Record], layout: Layout, settings: Spelling, options: Spelling) -> Iterator[Cells]:
    """Rows that come from no file are each read alone, so that a result cannot depend on the other rows."""
    reader = CellReader(layout, layout.features, Source(Path(), options), settings)
    for row in rows:
        if not isinstance(cells := row.get("cells"), Cells):
            if len(layout.features) == 1 and row.keys() == {"id", "text"}:  # --text, whatever the column's name
                row = Record({layout.features[0]: row["text"]}, row.place)
            reader.study(Survey.of([row]), row.place)
            try:
                cells = reader.read(row)
            except ValueError as error:
                raise UserError(f"{row.place}: {error}") from error
        yield cells
