"""The inverted index of field values that `--where` uses. Values are compared as text."""

from __future__ import annotations

import json
import unicodedata
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graftwork import UserError, suggest
from graftwork_retrieval.data.collections import key

Where = Mapping[str, Any]
"""A filter. For each field, a hit must have the given value, or one of a list of values."""

MAX_FILTER_FIELDS = 100


def _as_texts(value: Any) -> set[str]:
    """Convert a value to text. 2020, 2020.0 and "2020" match, since a table's cells are text. True does not match 1."""
    if isinstance(value, list | tuple | set):
        return {text for each in value for text in _as_texts(each)}
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return {value if isinstance(value, str) else json.dumps(value, default=str)}


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _spellings(text: str) -> set[str]:
    """Indexes of format 2 hold each value as it came, with its accents composed or decomposed."""
    return {text, _composed(text), unicodedata.normalize("NFD", text)}


class Postings:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self._entries = array("q")

    def add(self, first: int, last: int, fields: Mapping[str, Any]) -> None:
        """The rows from `first` to `last`, both included, have these fields."""
        self.names.update(fields)
        for field, value in fields.items():
            for text in sorted(_as_texts(value)):
                self._entries.extend((key(field, _composed(text)), first, last))

    def save(self, path: Path) -> None:
        entries = np.array(self._entries, "<i8").reshape(-1, 3)
        path.write_bytes(entries[np.argsort(entries[:, 0], kind="stable")].T.tobytes())


def rows_where(postings: np.ndarray, names: Sequence[str], where: Where, count: int) -> np.ndarray:
    """Return the rows that pass the filter, in order. `postings` is what `Postings.save` wrote."""
    if len(where) > MAX_FILTER_FIELDS:
        raise UserError(f"--where: {len(where):,} fields are over the limit of {MAX_FILTER_FIELDS}. Give fewer.")
    passes = np.ones(count, bool)
    for given, value in where.items():
        texts = {spelling for text in _as_texts(value) for spelling in _spellings(text)}
        keys = [key(field, text) for field in _fields_named(given, names) for text in texts]
        passes &= _rows_with(postings, np.array(keys, np.int64), count)
    return np.flatnonzero(passes)


def _fields_named(given: str, names: Sequence[str]) -> list[str]:
    found = [name for name in names if _composed(name) == _composed(given)]
    found = found or [name for name in names if _composed(name).lower() == _composed(given).lower()][:1]
    if not found:
        raise UserError(f"--where {given[:100]}: no document has this field. {suggest(given[:100], names)}")
    return found


def _rows_with(postings: np.ndarray, keys: np.ndarray, count: int) -> np.ndarray:
    """Return a mask [count] of the rows that have any of the keys."""
    hashes = postings[0]
    firsts = postings[1]
    lasts = postings[-1]
    edges = np.zeros(count + 1, np.int64)  # +1 where a range of rows opens, and -1 after it closes
    for start, end in zip(np.searchsorted(hashes, keys), np.searchsorted(hashes, keys, "right"), strict=True):
        if start < end:
            np.add.at(edges, firsts[start:end], 1)
            np.add.at(edges, lasts[start:end] + 1, -1)
    return edges.cumsum()[:count] > 0
