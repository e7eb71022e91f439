"""Which rows have a value in a field: what `--where` looks up. Values are compared as text, and exactly."""

from __future__ import annotations

import functools
import hashlib
import json
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graftwork import UserError, suggest

Where = Mapping[str, Any]
"""A hit has, in every field, the value or one of a list of them."""


def _as_texts(value: Any) -> list[str]:
    """2020, 2020.0 and "2020" are one value: a table's cells are text, and so is all that is typed."""
    if isinstance(value, list | tuple | set):
        return [text for each in value for text in _as_texts(each)]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return [value if isinstance(value, str) else json.dumps(value, default=str)]


@functools.lru_cache(maxsize=4096)
def _hash(field: str, text: str) -> int:
    digest = hashlib.blake2b(f"{field}\0{text}".encode(errors="backslashreplace"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class Postings:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self._hashes, self._rows = array("q"), array("q")

    def add(self, row: int, fields: Mapping[str, Any]) -> None:
        self.names.update(fields)
        for field, value in fields.items():
            for text in _as_texts(value):
                self._hashes.append(_hash(field, text))
                self._rows.append(row)

    def save(self, path: Path) -> None:
        entries = np.array([self._hashes, self._rows], "<i8")
        path.write_bytes(entries[:, np.argsort(entries[0], kind="stable")].tobytes())


def rows_where(postings: np.ndarray, names: Sequence[str], where: Where) -> np.ndarray:
    """Sorted. `postings` is what `Postings.save` wrote."""
    (hashes, rows), wanted = postings, []
    for given, value in where.items():
        field = given if given in names else next((name for name in names if name.lower() == given.lower()), None)
        if field is None:
            raise UserError(f"--where {given}: no document has this field. {suggest(given, names)}")
        keys = [_hash(field, text) for text in _as_texts(value)]
        parts = [rows[np.searchsorted(hashes, key) : np.searchsorted(hashes, key, "right")] for key in keys]
        wanted.append(np.concatenate([rows[:0], *parts]))
    counts = np.zeros(max(int(each.max(initial=-1)) for each in wanted) + 1, np.int32)
    for each in wanted:
        counts[each] += 1  # once, however often a row is listed
    return np.flatnonzero(counts == len(wanted))
