"""Rows nested in a single field: `{"set": {"query": …, "pos": […]}}`, or `{"set": ["a query", "a passage"]}`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from graftwork import Record
from graftwork_retrieval.data import names
from graftwork_retrieval.data.derived_records import DerivedRecords
from graftwork_retrieval.data.files import DataFile
from graftwork_retrieval.layouts.table import Table


class Nested(Table):
    @classmethod
    def recognises(cls, data: DataFile) -> bool:
        values = [] if data.arrays else _values(data.first_record())
        return len(values) == 1 and isinstance(values[0], Mapping | list)

    def open(self) -> DerivedRecords:
        data = self.data
        if not data.header and isinstance(_values(data.first_record())[0], list):
            # A longer list could just as well be a set of paraphrases as a triple.
            if any(isinstance(value, list) and len(value) > 2 for row in data.records for value in _values(row)):
                raise data.error(f"its rows are lists of more than two texts. {names.HEADER_HINT}")
            data.warn("rows without names, so they are taken as query, positive")
        columns = dict.fromkeys(name for record in self._inner() for name in record)
        return DerivedRecords(data, f"{data.records.format}, nested", list(columns), self._inner)

    def _inner(self) -> Iterator[Record]:
        positions = self.data.header or ["query", "positive"]
        for record in self.data.records:
            inner, *others = _values(record) or [None]
            if isinstance(inner, list) and len(inner) <= len(positions):
                inner = dict(zip(positions, inner, strict=False))
            if others or not isinstance(inner, Mapping):
                self.data.source.reject(record.place, "the row is not nested as the first is. Fix or remove it.")
            else:
                split = {"split": record["split"]} if "split" in record else {}
                yield Record({**inner, **split}, record.place)


def _values(record: Record) -> list[object]:
    return [value for name, value in record.items() if name != "split"]
