"""A file or folder of data, with the settings that say how to read it and the files next to it."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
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
    """Returns the model's tokenizer for documents, or `None` if no model is loaded."""
    _queries: dict[Path, dict[str, Text]] = field(default_factory=dict)
    """A cache of the files of queries, shared by the files of one folder."""

    def layout(self) -> Layout:
        return next(layout for layout in self.layouts if layout.recognises(self))(self)  # `Table` accepts anything

    def setting(self, name: str) -> Any:
        """The option of that name that `evaluate` was given, or else the run's own setting."""
        given = getattr(self.source.options, name, None)
        return getattr(self.settings, name) if given in (None, []) else given

    def note(self, text: str) -> None:
        self.source.note(f"{self.path}: {text}")

    def warn(self, text: str) -> None:
        self.source.warn(f"{self.path}: {text}")

    def error(self, cause: str) -> UserError:
        """An error about the file as a whole."""
        return UserError(f"{self.path}:1: {cause}")

    def head(self) -> list[str]:
        """The first lines of a text file. For a folder, JSON or Parquet, the list is empty."""
        return self.source.head(self.path) if self.path.is_file() else []

    @functools.cached_property
    def json(self) -> dict[str, Any]:
        """The content of a file that is a single JSON object. For any other file, it is empty."""
        try:
            return (self.path.is_file() and self.source.json(self.path)) or {}
        except UserError:  # it may be JSON lines, whose broken rows can be reported and skipped
            return {}

    @functools.cached_property
    def arrays(self) -> list[list[Any]]:
        """The first rows of a file whose rows are JSON arrays. For any other file, it is empty."""
        if not self.path.is_file() or self.head():
            return []
        first = itertools.takewhile(lambda row: list(row) == _NUMBERS[: len(row)], self.numbered())
        return [list(row.values()) for row in itertools.islice(first, _SAMPLE)]

    def numbered(self) -> Records:
        return self.source.records(self.path, columns=_NUMBERS)

    @functools.cached_property
    def header(self) -> list[str]:
        """The column names from `task.header`. They are ignored if the file has a header of its own."""
        stated = self.setting("header")
        for line in self.head()[:1] if stated else ():
            cells = {names.normalise(cell.strip(' "')) for cell in re.split(r"[\t,;|]", line)}
            if len(cells & {*names.TEXTS, *names.IDS}) > 1:
                return []
        header = []
        for number, name in enumerate(map(names.normalise, stated), start=1):
            if name == "_":  # "-" after normalising
                header.append(f"{names.SKIPPED}{number}")
            elif names.is_negative(name) or names.is_negative_id(name):
                header.append(f"{name}_{number}" if stated.count(name) > 1 else name)
            else:
                header.append(name)
        return header

    @functools.cached_property
    def records(self) -> Records:
        known = [*names.TEXTS, *names.IDS, *filter(None, self.setting("columns").values())]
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

    def first_record(self) -> Record:
        return next(iter(self.records), Record({}))

    @functools.cached_property
    def columns(self) -> dict[str, str]:
        """The columns that the user has chosen. In `evaluate`, the run's choices apply only if this file has them."""
        chosen = {
            role: name for role, name in self.setting("columns").items() if role not in (*names.EXTRAS, names.TEACHER)
        }
        if not chosen or self.source.options is None or self.source.options.columns is not None:
            return chosen
        try:
            first = self.first_record()
        except UserError:
            return {}
        inner = next(iter(first.values())) if len(first) == 1 else None
        present = {*first, *map(names.normalise, inner if isinstance(inner, dict) else ())}
        return {role: name for role, name in chosen.items() if not name or names.normalise(name) in present}

    @property
    def teacher_column(self) -> str | None:
        """The column of teacher scores: `None` to detect it, or "" to read none. Evaluation does not need them."""
        stated = self.setting("columns").get(names.TEACHER)
        is_unwanted = getattr(self.settings, "teacher", None) or (stated and self.source.options is not None)
        return "" if is_unwanted else stated and names.normalise(stated)

    def extra(self, role: str) -> Extra:
        return Extra(self.setting("columns").get(role) or self.settings.columns.get(role), f"task.columns.{role}")

    def companion(self, kind: Companion, search: bool = True) -> Path | None:
        """Find the corpus or the file of queries.

        This is the file that the setting names. If that has moved along with the data, or is not set, look next to the
        data.
        """
        top = self.source.path.absolute()
        folders = [top.parent, top.parent.parent] if self.source.data is None else []
        if top.is_dir():
            folders = [self.source.path, top.parent] if self.source.is_sharded() else [self.source.path]
        usual = CORPUS_NAMES if kind == "corpus" else QUERY_NAMES
        given: Path | None = self.setting(kind)
        if given is None:
            found = (find_named(self.source, folder, usual, self.path) for folder in folders if search)
            return next(filter(None, found), None)
        with suppress(UserError):  # the folder may hold several candidates
            found_nearby = find_named(self.source, top, usual)
            if found_nearby and found_nearby.resolve() != given.resolve():
                self.source.note(f"The {kind} is {given}, as task.{kind} says, and not {found_nearby}.")
        for path in (given, *(folder / given.name for folder in folders)):
            if path.is_file() or self.source.is_sharded(path):
                return path
        raise UserError(f"task.{kind}: there is no file {given}. Check the path.")

    def queries(self) -> tuple[Path, dict[str, Text]]:
        """Return the file of queries, and its queries by id."""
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
        """Whether most of the values are single words that are ids of the queries or of the corpus."""
        wanted = {value for value in values if is_word(value)}
        needed = len(set(values)) // 2 + 1
        if len(wanted) < needed:
            return False
        try:
            path = self.companion(kind)
            if path is None:
                return False
            # Read without messages, because a file that happens to be nearby may be unrelated to this data.
            texts = read_texts(SilentSource(path), path, "documents" if kind == "corpus" else "queries", by_id=True)
            return len(list(itertools.islice((text for text in texts if text.id in wanted), needed))) == needed
        except (UserError, OSError):  # if the file is needed, reading it later reports the problem
            return False


def is_word(value: str) -> bool:
    return len(value.split()) == 1


def most(test: Callable[[Any], object], values: Sequence[Any]) -> bool:
    """Whether more than half of the values pass the test."""
    return 2 * sum(bool(test(value)) for value in values) > len(values)
