"""The passages in a cell: a text, an id, an object with a title, or a list of any of these."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Collection, Mapping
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
    """A title, its text and what is appended."""
    return " ".join(filter(None, parts))


def field_text(record: Record, path: str | None) -> str:
    """A field by its name, or by a path such as `metadata.definition`. Empty where there is none."""
    if not path or path in record:
        return record.text(path)
    outer, _, inner = path.partition(".")
    value = record.get(outer)
    return field_text(Record(value, record.place), inner) if isinstance(value, Mapping) else ""


@dataclass(frozen=True)
class Extra:
    """A field to append to each text, and the setting that names it."""

    field: str | None
    setting: str | None


NO_EXTRA = Extra(None, None)


class Fields:
    """Of documents or queries: appends the field that the user has named, and names the others that hold something."""

    def __init__(self, used: Collection[str], extra: Extra) -> None:
        self.used, self.extra = used, extra
        self.found_extra = False
        self._unused: dict[str, None] = {}

    def extra_of(self, record: Record) -> str:
        text = field_text(record, self.extra.field)
        self.found_extra |= bool(text)
        return text

    def remember_unused(self, record: Record) -> None:
        for name in record:
            if name in self.used:
                continue
            value = record[name]
            inner = {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, Mapping) else None
            for path, content in ({name: value} if inner is None else inner).items():
                if content not in (None, "", [], {}) and path != self.extra.field and len(self._unused) < 20:
                    self._unused[path] = None

    def report(self, source: Source, path: Path, of: str) -> None:
        if self.extra.field and not self.found_extra:
            source.warn(f'{path}: none of the {of} has a field "{self.extra.field}", so nothing is appended to them.')
        if self._unused:
            offer = f" To append one to the text, set {self.extra.setting}=NAME." if self.extra.setting else ""
            source.warn(f"{path}: these fields of the {of} are not used: {', '.join(self._unused)}.{offer}")


class Passages(Fields):
    def __init__(self, extra: Extra) -> None:
        super().__init__(_USED, extra)

    def read(self, record: Record, column: str, by_id: bool, appended: str = "") -> list[Passage]:
        """`appended` follows each passage that is a plain text."""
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
        value = _listed(value, by_id)
    if by_id and isinstance(value, Mapping) and all(isinstance(ids, list) for ids in value.values()):
        return [each for ids in value.values() for each in ids]  # a list from each system that mined them
    return value if isinstance(value, list) else [value]


def _listed(cell: str, of_ids: bool) -> Any:
    """A list that was saved into a table's cell: as JSON, or as Python or NumPy prints it."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return cell
    if of_ids:
        return re.findall(r"""[^\s,'"]+""", cell[1:-1])
    if not re.match(r"""\[\s*["'{\]]""", cell):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings(action="ignore"):
        if _LITERAL.sub("", cell[1:-1]).strip(", \n"):
            return ast.literal_eval(cell)
        # One by one: NumPy prints no commas, and Python would join such texts into one.
        return [ast.literal_eval(literal) for literal in _LITERAL.findall(cell)]
    return cell
