"""Rows by name, from files that are told by their content: delimited text, JSON, Parquet and Arrow."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graftwork.data import in_memory, json_rows, shards, tables
from graftwork.errors import UserError
from graftwork.text import TextFile

if TYPE_CHECKING:
    from graftwork.data.source import Source

_normalise = functools.lru_cache(maxsize=4096)(tables.normalise)


class Record(Mapping[str, Any]):
    """One row. Names match in any case and spacing. A table's cells are text; JSON keeps its types."""

    def __init__(self, fields: Mapping[str, Any], place: str = "") -> None:
        self._fields = {_normalise(name): value for name, value in fields.items()}
        self.place = place

    def __getitem__(self, name: str) -> Any:
        return self._fields[_normalise(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"Record({self._fields!r}, {self.place!r})"

    def text(self, name: str | None) -> str:
        """A field as it was typed, trimmed; empty where it is absent or null."""
        return self.as_text(self._fields.get(_normalise(name)) if name else None, name or "")

    def as_text(self, value: Any, name: str) -> str:
        """The same for a value from inside the field `name`.

        A list or an object raises `UserError`; catch it to reject the row and read on.
        """
        if isinstance(value, str):
            return value.replace("\r\n", "\n").strip()
        if isinstance(value, Mapping | list | bytes) or getattr(value, "ndim", 0) > 0:
            raise UserError(f'"{name}" holds a {type(value).__name__}, where one text belongs.', place=self.place)
        if isinstance(value, bool):
            return str(value).lower()
        if value is None or value != value:  # NaN
            return ""
        return value.text if isinstance(value, json_rows.WrittenNumber) else str(value)


class RowFile:
    """One file's rows, each with its first line; or in its place, why it cannot be read."""

    def __init__(
        self, file: TextFile, source: Source, known: Iterable[str], headerless: Sequence[str], columns: Sequence[str]
    ) -> None:
        self.path, self._file, self._names = file.path, file, columns or headerless
        self.format: str = file.format()
        self.table = None
        if self.format == "text":
            self.table = tables.Table(file, frozenset(map(_normalise, known)), headerless, columns, source.warn)
            self.format = self.table.format
            if columns and not self.table.has_header and self.table.first_line > 1:
                source.note(f"{self.path}: what stands above line {self.table.first_line} is taken for a title")
        elif not any(isinstance(row, dict) and row for _, row in self):
            broken = next(((line, row) for line, row in self if isinstance(row, str)), None)
            line, cause = broken or (1, "the file holds no rows. Check that it is the right file, and whole.")
            raise UserError(f"{self.path}:{line}: {cause}")

    def __iter__(self) -> Iterator[json_rows.Row]:
        if self.table:
            return self.table.rows()
        if self.format == "JSON":
            return json_rows.read_rows(self._file, self._names)
        return shards.read_rows(self.path, self.format)

    @functools.cached_property
    def columns(self) -> list[str]:
        if self.table:
            return [name for name in self.table.names if name]
        rows = itertools.islice(self, None if self.format == "JSON" else 1)
        names = dict.fromkeys(name for _, row in rows if isinstance(row, dict) for name in row)
        return list(dict.fromkeys(map(_normalise, names)))


class RowsInMemory:
    """The same, of data that was given from Python. Rows count from 1."""

    format, table = "in memory", None

    def __init__(self, path: Path, content: Any, names: Sequence[str]) -> None:
        self.path, self._content, self._names = path, content, names
        if not len(content):
            raise UserError(f"{path}: it holds no rows. Check the code that made it.")

    def __iter__(self) -> Iterator[json_rows.Row]:
        return enumerate(in_memory.rows_of(self._content, self._names), start=1)

    @functools.cached_property
    def columns(self) -> list[str]:
        # In a list, a field may first come late. A Dataset may decode a file for each row.
        rows = itertools.islice(self, None if isinstance(self._content, Sequence) else 1)
        return list(dict.fromkeys(_normalise(name) for _, row in rows for name in row))


class Records:
    """The rows of a file, or of a data set's shards, from `Source.records`; can be iterated repeatedly."""

    def __init__(self, path: Path, files: Mapping[RowFile | RowsInMemory, str | None], source: Source) -> None:
        first, *others = files
        self.path, self._files, self._source = path, files, source
        self._rejected: set[str] = set()
        self.format = first.format
        """`Parquet`, `Arrow`, `JSON`, `in memory`, or a table's kind, such as `semicolon-separated`."""
        self.has_header = first.table is None or first.table.has_header
        """False for a table whose names came from `headerless` or `columns`."""
        for other in others:
            if self.format not in ("JSON", "in memory") and set(other.columns) != set(first.columns):
                raise UserError(
                    f"{other.path}:1: its columns ({', '.join(other.columns)}) differ from those of {first.path} "
                    f"({', '.join(first.columns)}). Name the files of one table."
                )

    @functools.cached_property
    def columns(self) -> list[str]:
        """The names, in lower case with `_`. For JSON, those of all records: a field may first come late."""
        names = [name for file in self._files for name in file.columns]
        if any(self._files.values()):
            names.append("split")
        return list(dict.fromkeys(names))

    def __iter__(self) -> Iterator[Record]:
        for file, split in self._files.items():
            for line, row in file:
                place = f"{file.path}:{line}"
                if isinstance(row, str):
                    self._reject(place, row)
                elif len(record := Record(row, place)) < len(row):
                    self._reject(place, "two fields differ only in letter case or spacing. Rename one.")
                elif any(value if isinstance(value, str) else value is not None for value in row.values()):
                    yield Record({**record, "split": split}, place) if split else record

    def report_unused(self, used: Iterable[str]) -> None:
        """Warn, once, of the columns that are not among `used`."""
        used = {"split", *map(_normalise, used)} if any(self._files.values()) else set(map(_normalise, used))
        if unused := [name for name in self.columns if name not in used]:
            self._source.warn(f"{self.path}: these columns are not used: {', '.join(unused)}")

    def match(
        self,
        roles: Mapping[str, Sequence[str]],
        *,
        required: Iterable[str] = (),
        chosen: Mapping[str, str] | None = None,
        setting: str | None = "task.columns",
    ) -> dict[str, str]:
        """The column that plays each role, from its usual names or the user's `chosen` one. Says what it found.

        `setting` is where the user chooses, for the messages; `None` if there is no such setting.
        """
        found = f"Columns found: {', '.join(self.columns)}."
        mapping = {role: _normalise(name) for role, name in (chosen or {}).items()}
        for role, name in mapping.items():
            if role not in roles:
                raise UserError(f"{setting}.{role}: there is no such role. Choose from: {', '.join(roles)}.")
            if name not in self.columns:
                raise UserError(f'{self.path}:1: {setting}.{role} names "{name}", which is no column. {found}')
        taken, required = set(mapping.values()), set(required)
        for role, names in roles.items():
            fits = [name for name in dict.fromkeys(map(_normalise, names)) if name in set(self.columns) - taken]
            if role in mapping or not (fits or role in required):
                continue
            if len(fits) != 1:
                cause = f"{' and '.join(fits)} could each be" if fits else f"no column ({', '.join(names)}) holds"
                fix = f"Name the right one with {setting}.{role}=NAME." if setting else "Rename the right one."
                raise UserError(f"{self.path}:1: {cause} the {role}. {found}\n{fix}")
            mapping[role] = fits[0]
        pairs = ", ".join(f"{role} = {name}" for role, name in mapping.items())
        self._source.note(f"{self.path}: {self.format}; {pairs}")
        return mapping

    def _reject(self, place: str, cause: str) -> None:
        if place not in self._rejected:
            self._rejected.add(place)
            self._source.reject(place, cause)
