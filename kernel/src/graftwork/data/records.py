"""Rows by name, from a file of any format or from memory."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from graftwork.data import in_memory
from graftwork.data.format import Format, Row
from graftwork.data.json_lines import WrittenNumber
from graftwork.errors import UserError


@functools.lru_cache(maxsize=4096)
def _normalise(name: str) -> str:
    """A column's name without the differences that people do not mean: `Query ID ` is `query_id`."""
    return re.sub(r"[\s\-]+", "_", name.strip().casefold())


class Record(Mapping[str, Any]):
    """One row. Names match in any case and spacing. A table's cells are text; JSON keeps its types."""

    normalise = staticmethod(_normalise)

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
        return value.text if isinstance(value, WrittenNumber) else str(value)


class Reporter(Protocol):
    def reject(self, place: str, cause: str) -> None: ...
    def note(self, text: str) -> None: ...
    def warn(self, text: str) -> None: ...


class RowsInMemory:
    """The counterpart of a `Format` for in-memory data. Rows count from 1."""

    name, has_header, has_fixed_columns = "in memory", True, False

    def __init__(self, path: Path, content: Any, names: Sequence[str]) -> None:
        self._content, self._names = content, names
        if not len(content):
            raise UserError(f"{path}: it holds no rows. Check the code that made it.")

    def rows(self) -> Iterator[Row]:
        return enumerate(in_memory.rows_of(self._content, self._names), start=1)

    @functools.cached_property
    def columns(self) -> list[str]:
        # In a list, a field may first come late. A Dataset may decode a file for each row.
        rows = itertools.islice(self.rows(), None if isinstance(self._content, Sequence) else 1)
        return list(dict.fromkeys(name for _, row in rows for name in row))


class Records:
    """The rows of a file, or of a dataset's shards, from `Source.records`; can be iterated repeatedly."""

    def __init__(
        self,
        path: Path,
        readers: Mapping[Path, Format | RowsInMemory],
        splits: Mapping[Path, str | None],
        source: Reporter,
    ) -> None:
        (first_path, first), *others = readers.items()
        self.path, self._readers, self._splits, self._source = path, readers, splits, source
        self._rejected: set[str] = set()
        self.format = first.name
        """`Parquet`, `Arrow`, `JSON`, `in memory`, or a table's kind, such as `semicolon-separated`."""
        self.has_header = first.has_header
        """False for a table whose names came from `headerless` or `columns`."""
        for file, other in others if first.has_fixed_columns else ():
            if set(map(_normalise, other.columns)) != set(map(_normalise, first.columns)):
                raise UserError(
                    f"{file}:1: its columns ({', '.join(other.columns)}) differ from those of {first_path} "
                    f"({', '.join(first.columns)}). Name the files of one table."
                )

    @functools.cached_property
    def columns(self) -> list[str]:
        """The names, in lower case with `_`. For JSON, those of all records: a field may first come late."""
        names = [_normalise(name) for reader in self._readers.values() for name in reader.columns]
        if any(self._splits.values()):
            names.append("split")
        return list(dict.fromkeys(names))

    def __iter__(self) -> Iterator[Record]:
        for file, split in self._splits.items():
            for line, row in self._readers[file].rows():
                place = f"{file}:{line}"
                if isinstance(row, str):
                    self._reject(place, row)
                elif len(record := Record(row, place)) < len(row):
                    self._reject(place, "two fields differ only in letter case or spacing. Rename one.")
                elif any(value if isinstance(value, str) else value is not None for value in row.values()):
                    yield Record({**record, "split": split}, place) if split else record

    def report_unused(self, used: Iterable[str]) -> None:
        """Warn, once, of the columns that are not among `used`."""
        used = {"split", *map(_normalise, used)} if any(self._splits.values()) else set(map(_normalise, used))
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
                raise UserError(f'{self.path}:1: {setting}.{role} names "{name}", which is not a column. {found}')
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
