"""A request's rows as records, within the limits."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from graftwork import Record
from graftwork_serve.limits import Limits, Refusal
from graftwork_serve.uploads import Upload

_DEEPEST = 16
_USUAL_NAMES, _COST_BEYOND = 4000, 8
"""`Record` remembers how so many names are spelt. With more, each field takes far longer, and counts as several."""


def check_rows(
    rows: Sequence[str | Mapping[str, Any]], file_fields: Collection[str], limits: Limits
) -> tuple[list[Record], list[int]]:
    """The records, and the characters in each."""
    limits.check_rows(len(rows))
    records, characters, counter = [], [], _Counter(limits.values)
    names: set[str] = set()
    for number, row in enumerate(rows, start=1):
        place = f"row {number}"
        fields = {"text": row} if isinstance(row, str) else row
        names.update(fields)
        counter.spend(len(fields) if len(names) <= _USUAL_NAMES else _COST_BEYOND * len(fields))
        characters.append(0)
        for name, value in fields.items():
            length = counter.characters(value, place)
            if length > limits.chars:
                cause = f"has {length:,} characters, over the limit of {limits.chars:,}"
                raise Refusal(f'{place}: "{name}" {cause}. Shorten it.')
            characters[-1] += length
        records.append(_record(fields, number, place, file_fields))
    return records, characters


def _record(fields: Mapping[str, Any], number: int, place: str, file_fields: Collection[str]) -> Record:
    record = Record(fields, place)
    if len(record) < len(fields):
        raise Refusal(f"{place}: two fields differ only in letter case or spacing. Keep one.")
    for name in file_fields:
        if name in record and not isinstance(record[name], Upload):
            fix = "Send the file's content as a data URL: data:audio/wav;base64,…"
            raise Refusal(f'{place}: "{name}" names a file, which a request cannot do. {fix}')
    if not fields or (fields.keys() == {"text"} and not str(fields["text"] or "").strip()):
        raise Refusal(f"{place}: it is empty. Fill it in.")
    if any(record.get(name) not in (None, "") for name in ("id", "_id")):
        return record
    # Numbered within the request, never the batch: a task may seed its draws from the id.
    return Record({**fields, "id": str(number)}, place)


class _Counter:
    """Counts characters on the event loop, and so gives up on a request with too many values to look at."""

    def __init__(self, most_values: int) -> None:
        self._most_values, self._values = most_values, 0

    def spend(self, values: int) -> None:
        self._values += values
        if self._values > self._most_values:
            raise Refusal("The rows hold too many values in all. Send less at a time.")

    def characters(self, value: Any, place: str, depth: int = 0) -> int:
        if isinstance(value, str):
            return len(value)
        if depth > _DEEPEST or (isinstance(value, float) and not math.isfinite(value)):
            raise Refusal(f"{place}: it holds a number that is too large, or is nested too deeply.")
        if not isinstance(value, dict | list):
            return 1
        self.spend(len(value))
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return sum(max(1, self.characters(part, place, depth + 1)) for part in parts)
