"""A file or folder of data, with what the user has said about it and the files that lie beside it."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from graftwork import Record, Records, Source, UserError
from graftwork_retrieval.data import names
from graftwork_retrieval.data.cells import Extra
from graftwork_retrieval.data.collections import CORPUS_NAMES, QUERY_NAMES, Text, find_named, read_texts
from graftwork_retrieval.data.folders import SilentSource
from graftwork_retrieval.data.layout import Layout
from graftwork_retrieval.settings import EncoderSettings

if TYPE_CHECKING:
    from graftwork_retrieval.pretrained.tokens import Tokens

Companion = Literal["corpus", "queries"]

_SAMPLE = 200
_NUMBERS = [str(number) for number in range(1024)]
_BY_POSITION = ("query", "positive", "negative")


@dataclass
class DataFile:
    source: Source
    path: Path
    split: str | None
    settings: EncoderSettings
    layouts: Sequence[type[Layout]]
    tokens: Callable[[], Tokens | None] = lambda: None
    """Of the model's documents, where there is a model."""
    _queries: dict[Path, dict[str, Text]] = field(default_factory=dict)
    """By file, and shared by the files of one folder."""

    def layout(self) -> Layout:
        return next(layout for layout in self.layouts if layout.recognises(self))(self)  # a table takes what is left

    def head(self) -> list[str]:
        """The first lines of a text file. None of a folder, of JSON or of Parquet."""
        return self.source.head(self.path) if self.path.is_file() else []

    @functools.cached_property
    def json(self) -> dict[str, Any]:
        """The content of a file that is one JSON object; else empty."""
        try:
            return (self.path.is_file() and self.source.json(self.path)) or {}
        except UserError:  # perhaps JSON lines, whose broken rows can be named and skipped
            return {}

    @functools.cached_property
    def arrays(self) -> list[list[Any]]:
        """The first rows of a file of JSON arrays; else empty."""
        if not self.path.is_file() or self.head():
            return []
        first = itertools.takewhile(lambda row: list(row) == _NUMBERS[: len(row)], self.numbered())
        return [list(row.values()) for row in itertools.islice(first, _SAMPLE)]

    def numbered(self) -> Records:
        return self.source.records(self.path, columns=_NUMBERS)

    @functools.cached_property
    def header(self) -> list[str]:
        """The columns as `task.header` states them. Empty if the file has a header."""
        stated = getattr(self.source.options, "header", None) or self.settings.header or []
        for line in self.head()[:1] if stated else ():
            cells = {names.normalise(cell.strip(' "')) for cell in re.split(r"[\t,;|]", line)}
            if len(cells & {*names.TEXTS, *names.IDS}) > 1:
                return []
        header = []
        for number, name in enumerate(map(names.normalise, stated), start=1):
            if name == "_":  # as "-" is normalised
                header.append(f"{names.SKIPPED}{number}")
            elif names.is_negative(name) or names.is_negative_id(name):
                header.append(f"{name}_{number}" if stated.count(name) > 1 else name)
            else:
                header.append(name)
        return header

    @functools.cached_property
    def records(self) -> Records:
        known = [*names.TEXTS, *names.IDS, *filter(None, self._stated_columns.values())]
        if self.header:
            return self.source.records(self.path, columns=self.header)
        try:
            return self.source.records(self.path, known=known, headerless=_BY_POSITION)
        except UserError as error:
            if not self._lacks_header():
                raise
            raise UserError(f"{error}\n{names.HEADER_HINT}") from error

    def _lacks_header(self) -> bool:
        """Whether the file is readable once its columns are stated."""
        try:
            return self.numbered().format.endswith("separated")
        except UserError:
            return False

    @property
    def _stated_columns(self) -> dict[str, str]:
        given: dict[str, str] | None = getattr(self.source.options, "columns", None)
        return self.settings.columns if given is None else given

    @functools.cached_property
    def columns(self) -> dict[str, str]:
        """The user's choice of columns. Under `evaluate`, the run's own counts only where this file has them."""
        chosen = {
            role: name for role, name in self._stated_columns.items() if role not in (*names.EXTRAS, names.TEACHER)
        }
        if not chosen or self.source.options is None or self.source.options.columns is not None:
            return chosen
        try:
            first = next(iter(self.records), Record({}))
        except UserError:
            return {}
        inner = next(iter(first.values())) if len(first) == 1 else None
        present = {*first, *map(names.normalise, inner if isinstance(inner, dict) else ())}
        return {role: name for role, name in chosen.items() if not name or names.normalise(name) in present}

    @property
    def teacher_column(self) -> str | None:
        """Empty if scores are not to be read. An evaluation has no use for them."""
        stated = self._stated_columns.get(names.TEACHER)
        is_unwanted = getattr(self.settings, "teacher", None) or (stated and self.source.options is not None)
        return "" if is_unwanted else stated and names.normalise(stated)

    @property
    def threshold(self) -> float | None:
        given: float | None = getattr(self.source.options, "threshold", None)
        return self.settings.threshold if given is None else given

    def extra(self, role: str) -> Extra:
        return Extra(self._stated_columns.get(role) or self.settings.columns.get(role), f"task.columns.{role}")

    def companion(self, kind: Companion, search: bool = True) -> Path | None:
        """The setting's file; where that has moved with the data, or is not given, the one that lies by the data."""
        top = self.source.path.absolute()
        homes = [top.parent, top.parent.parent] if self.source.data is None else []
        if top.is_dir():
            homes = [self.source.path, top.parent] if self.source.is_sharded() else [self.source.path]
        usual = CORPUS_NAMES if kind == "corpus" else QUERY_NAMES
        given: Path | None = getattr(self.source.options, kind, None) or getattr(self.settings, kind)
        if given is None:
            found = (find_named(self.source, home, usual, self.path) for home in homes if search)
            return next(filter(None, found), None)
        if top.is_dir() and (own := _only_one(self.source, top, usual)) and own.resolve() != given.resolve():
            self.source.note(f"The {kind} is {given}, as task.{kind} says, and not {own}.")
        for path in (given, *(home / given.name for home in homes)):
            if path.is_file() or self.source.is_sharded(path):
                return path
        raise UserError(f"task.{kind}: there is no file {given}. Check the path.")

    def queries(self) -> tuple[Path, dict[str, Text]]:
        """The file of queries, and what it holds by id."""
        path = self.companion("queries")
        if path is None:
            raise UserError(
                f"{self.path}: its queries are ids, and no queries.jsonl or queries.tsv is next to it. "
                "Give task.queries=FILE."
            )
        if path not in self._queries:
            texts = read_texts(self.source, path, "queries", by_id=True, extra=self.extra("query_extra"))
            self._queries[path] = {text.id: text for text in texts}
        return path, self._queries[path]

    def are_ids(self, values: Collection[str], kind: Companion) -> bool:
        """The evidence that single words are ids: most of them are those of the queries, or of the corpus."""
        wanted = {value for value in values if is_word(value)}
        needed = len(set(values)) // 2 + 1
        if len(wanted) < needed:
            return False
        try:
            path = self.companion(kind)
            if path is None:
                return False
            # Silently: a file that happens to lie nearby may have nothing to do with this data.
            texts = read_texts(SilentSource(path), path, "documents" if kind == "corpus" else "queries", by_id=True)
            return len(list(itertools.islice((text for text in texts if text.id in wanted), needed))) == needed
        except (UserError, OSError):  # where the file is needed, the real read reports what is wrong
            return False


def is_word(value: str) -> bool:
    return len(value.split()) == 1


def _only_one(source: Source, folder: Path, usual: Sequence[str]) -> Path | None:
    try:
        return find_named(source, folder, usual)
    except UserError:
        return None
