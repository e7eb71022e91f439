"""Checks a request's rows against the limits, and turns them into records."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from graftwork import Record
from graftwork_serve.limits import Limits, Refusal
from graftwork_serve.uploads import store_upload

_MAX_DEPTH = 16
_CACHED_NAMES, _UNCACHED_COST = 4000, 8
"""`Record` caches the spelling of about this many field names. Beyond that a field is slow, and counts as 8 values."""


@contextmanager
def checked_rows(
    rows: Sequence[str | Mapping[str, Any]], limits: Limits, file_fields: Collection[str] = ()
) -> Iterator[tuple[list[Record], list[int]]]:
    """Yield the records, and the number of characters in each. Uploaded files exist until the block ends."""
    if not 1 <= len(rows) <= limits.queue:
        raise Refusal(f"A request holds 1 to {limits.queue:,} rows, and this one has {len(rows):,}.")
    file_fields = set(map(Record.normalise, file_fields))
    records, characters, counter = [], [], _Counter(limits.values)
    names: set[str] = set()
    with ExitStack() as files:
        for number, row in enumerate(rows, start=1):
            place = f"row {number}"
            fields = {"text": row} if isinstance(row, str) else dict(row)
            names.update(fields)
            counter.spend(len(fields) * (1 if len(names) <= _CACHED_NAMES else _UNCACHED_COST))
            characters.append(0)
            for name in fields:
                if file_fields and Record.normalise(name) in file_fields:
                    fields[name] = store_upload(fields[name], f'{place}: "{name}"', files)
                length = counter.characters(fields[name], place)
                if length > limits.chars:
                    cause = f"has {length:,} characters, over the limit of {limits.chars:,}"
                    raise Refusal(f'{place}: "{name}" {cause}. Shorten it.')
                characters[-1] += length
            records.append(_record(fields, number, place))
        yield records, characters


def _record(fields: Mapping[str, Any], number: int, place: str) -> Record:
    record = Record(fields, place)
    if len(record) < len(fields):
        raise Refusal(f"{place}: two fields differ only in letter case or spacing. Keep one.")
    if not fields or (fields.keys() == {"text"} and not str(fields["text"] or "").strip()):
        raise Refusal(f"{place}: it is empty. Fill it in.")
    if any(record.get(name) not in (None, "") for name in ("id", "_id")):
        return record
    # Number rows within the request rather than the batch, because a task may seed its sampling from the id.
    return Record({**fields, "id": str(number)}, place)


class _Counter:
    """Counts characters. This blocks the event loop, so it refuses a request with too many values to walk through."""

    def __init__(self, max_values: int) -> None:
        self._values_left = max_values

    def spend(self, values: int) -> None:
        self._values_left -= values
        if self._values_left < 0:
            raise Refusal("The rows hold too many values in all. Send less at a time.")

    def characters(self, value: Any, place: str, depth: int = 0) -> int:
        if isinstance(value, str):
            return len(value)
        if depth > _MAX_DEPTH or (isinstance(value, float) and not math.isfinite(value)):
            raise Refusal(f"{place}: it holds a number that is too large, or is nested too deeply.")
        if not isinstance(value, dict | list):
            return 1
        self.spend(len(value))
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return sum(max(1, self.characters(part, place, depth + 1)) for part in parts)
