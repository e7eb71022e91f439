"""Reading the passages in a table's cell, which may be a text, an id, an object with a title, or a list of these."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graftwork import Record, Source, UserError
from graftwork_retrieval.data.layout import Passage

_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_IDS = ("docid", "passage_id", "id", "_id")
_USED = frozenset(("title", "text", "contents", *_IDS))


def join_texts(*parts: str) -> str:
    """Join a title, a text and any appended field with spaces, skipping empty parts."""
    return " ".join(filter(None, parts))


def field_text(record: Record, path: str | None) -> str:
    """Look up a field by its name or by a path such as `metadata.definition`. A missing field gives ""."""
    if not path or path in record:
        return record.text(path)
    outer, _, inner = path.partition(".")
    value = record.get(outer)
    return field_text(Record(value, record.place), inner) if isinstance(value, Mapping) else ""


def flattened(record: Record, used: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The fields that are not `used`. Those of an inner object get names such as `metadata.year`."""
    for name in record:
        if name in used:
            continue
        value = record[name]
        if isinstance(value, Mapping):
            yield from ((f"{name}.{key}", inner) for key, inner in value.items())
        else:
            yield name, value


@dataclass(frozen=True)
class Extra:
    """A field to append to each text, and the setting that names it."""

    field: str | None
    setting: str | None


NO_EXTRA = Extra(None, None)


class Fields:
    """Tracks the fields of documents or queries: the one to append to the text, and the unused ones to warn about."""

    def __init__(self, used: Collection[str], extra: Extra) -> None:
        self.used = used
        self.extra = extra
        self.found_extra = False
        self._unused: dict[str, None] = {}

    def extra_of(self, record: Record) -> str:
        text = field_text(record, self.extra.field)
        self.found_extra |= bool(text)
        return text

    def remember_unused(self, record: Record) -> None:
        for path, content in flattened(record, self.used):
            if content not in (None, "", [], {}) and path != self.extra.field and len(self._unused) < 20:
                self._unused[path] = None

    def report(self, source: Source, path: Path, kind: str) -> None:
        if self.extra.field and not self.found_extra:
            source.warn(f'{path}: none of the {kind} has a field "{self.extra.field}", so nothing is appended to them.')
        if self._unused:
            offer = f" To append one to the text, set {self.extra.setting}=NAME." if self.extra.setting else ""
            source.warn(f"{path}: these fields of the {kind} are not used: {', '.join(self._unused)}.{offer}")


class Passages(Fields):
    def __init__(self, extra: Extra) -> None:
        super().__init__(_USED, extra)

    def read(self, record: Record, column: str, by_id: bool, appended: str = "") -> list[Passage]:
        """Read the passages in one cell. `appended` is added to each passage that is a plain string."""
        passages = []
        for entry in entries(record, column, by_id):
            if isinstance(entry, Mapping):
                passage = self._from_object(Record(entry, record.place), column)
            elif by_id:
                passage = Passage(None, record.as_text(entry, column))
            else:
                text = record.as_text(entry, column)
                passage = Passage(text and join_texts(text, appended))
            if passage.text or (passage.text is None and passage.id):
                passages.append(passage)
        return passages

    def _from_object(self, fields: Record, column: str) -> Passage:
        if "text" not in fields and "contents" not in fields:
            raise UserError(f'a passage of "{column}" has no field "text", only {", ".join(fields)}. Rename one.')
        self.remember_unused(fields)
        text = join_texts(fields.text("title"), fields.text("text") or fields.text("contents"), self.extra_of(fields))
        return Passage(text, next(filter(None, map(fields.text, _IDS)), ""))


def entries(record: Record, column: str, by_id: bool) -> list[Any]:
    value = record.get(column)
    if isinstance(value, str):
        value = _parse_list(value, by_id)
    if by_id and isinstance(value, Mapping) and all(isinstance(ids, list) for ids in value.values()):
        return [each for ids in value.values() for each in ids]  # one list per mining system
    return value if isinstance(value, list) else [value]


def _parse_list(cell: str, holds_ids: bool) -> Any:
    """Parse a list that was saved in a table's cell, as JSON or as Python or NumPy prints it.

    Other text is unchanged.
    """
    if not (cell.startswith("[") and cell.endswith("]")):
        return cell
    if holds_ids:
        return re.findall(r"""[^\s,'"]+""", cell[1:-1])
    if not re.match(r"""\[\s*["'{\]]""", cell):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings(action="ignore"):
        if _LITERAL.sub("", cell[1:-1]).strip(", \n"):
            return ast.literal_eval(cell)
        # Parse each string separately. NumPy prints no commas, so Python would concatenate them.
        return [ast.literal_eval(literal) for literal in _LITERAL.findall(cell)]
    return cell
