"""Record files, told by their content: delimited text, JSON and Parquet."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from graftwork.data import tables
from graftwork.data.decoding import TextFile, open_bytes
from graftwork.data.json_rows import Typed, read_json
from graftwork.errors import UserError, first_line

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
        if isinstance(value, Mapping | list | bytes):
            raise UserError(f'{self.place}: "{name}" holds a {type(value).__name__}, where one text belongs.')
        if isinstance(value, bool):
            return str(value).lower()
        return "" if value is None or value != value else value.text if isinstance(value, Typed) else str(value)


class Records:
    """The rows of one file, from `Source.records`; can be iterated repeatedly."""

    def __init__(
        self, file: TextFile, source: Source, known: Iterable[str] = (), headerless: Sequence[str] = ()
    ) -> None:
        self.path = path = file.path
        self._file, self._source, known = file, source, frozenset(map(_normalise, known))
        self._rejected: set[int] = set()
        self._has_header = True
        self.format: str = file.format()
        """`Parquet`, `JSON`, or a table's kind, such as `semicolon-separated`."""
        if self.format == "text":
            self._layout = tables.find_layout(file, known)
            self.format = f"{tables.SEPARATORS.get(self._layout.separator, 'line')}-separated"
            self._names = self._column_names(known, headerless)
        elif not any(isinstance(row, dict) and row for _, row in self._rows()):
            broken = next(((line, row) for line, row in self._rows() if isinstance(row, str)), None)
            line, cause = broken or (1, "the file holds no rows. Check that it is the right file, and whole.")
            raise UserError(f"{path}:{line}: {cause}")

    @functools.cached_property
    def columns(self) -> list[str]:
        """The names, in lower case with `_`. For JSON, those of all records: a field may first come late."""
        if self.format.endswith("separated"):
            return [name for name in self._names if name]
        rows = itertools.islice(self._rows(), 1 if self.format == "Parquet" else None)
        names = dict.fromkeys(name for _, row in rows if isinstance(row, dict) for name in row)
        return list(dict.fromkeys(map(_normalise, names)))

    def __iter__(self) -> Iterator[Record]:
        for line, row in self._rows():
            if isinstance(row, dict):
                record = Record(row, f"{self.path}:{line}")
                if len(record) == len(row):
                    if any(value not in (None, "") for value in row.values()):
                        yield record
                    continue
                row = "two fields differ only in letter case or spacing. Rename one."
            if line not in self._rejected:
                self._rejected.add(line)
                self._source.reject(f"{self.path}:{line}", row)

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
                mend = f"Name the right one with {setting}.{role}=NAME." if setting else "Rename the right one."
                raise UserError(f"{self.path}:1: {cause} the {role}. {found}\n{mend}")
            mapping[role] = fits[0]
        pairs = ", ".join(f"{role} = {name}" for role, name in mapping.items())
        self._source.note(f"{self.path}: {self.format}; {pairs}")
        return mapping

    def _column_names(self, known: frozenset[str], headerless: Sequence[str]) -> list[str]:
        cells, place = self._layout.cells, f"{self.path}:{self._layout.first_line}"
        names = [_normalise(cell) for cell in cells]
        if headerless and not known.intersection(names) and tables.looks_like_data(cells):
            # A single word among sentences may be an id, and taking it for a text would shift every column.
            words = [name for name, cell in zip(headerless, cells, strict=False) if cell and " " not in cell]
            if len(cells) > len(headerless) or words != ["id"] * ("id" in headerless):
                raise UserError(
                    f"{place}: the table has no header. Add one, with names such as {', '.join(headerless)}."
                )
            self._has_header = False
            self._source.warn(f"{place}: no header, so the columns are taken as {', '.join(headerless[: len(cells)])}")
            return list(headerless)
        names = ["" if re.fullmatch(r"unnamed:_\d+", name) else name for name in names]  # pandas' index
        for name in names:
            if name and names.count(name) > 1:
                raise UserError(f'{place}: two columns are named "{name}". Rename or remove one.')
        return names

    def _rows(self) -> Iterator[tuple[int, dict[str, Any] | str]]:
        if self.format == "JSON":
            return read_json(self._file)
        return self._parquet_rows() if self.format == "Parquet" else self._table_rows()

    def _table_rows(self) -> Iterator[tuple[int, dict[str, Any] | str]]:
        layout, width = self._layout, len(self._names)
        needed = max(index for index, name in enumerate(self._names, start=1) if name) if any(self._names) else 0
        header = [_normalise(cell) for cell in layout.cells]
        for line, cells in tables.split_rows(self._file.lines(), layout.separator, layout.quoted):
            if line < layout.first_line + self._has_header:
                continue
            if isinstance(cells, str):
                yield line, cells
            elif any(cells[width:]):
                yield line, f"the row has {len(cells)} cells, the header {width}. Quote cells that hold the separator."
            elif len(cells) == 1 < needed:
                yield line, f"the row has 1 cell, the header {width}. Complete or remove it."
            elif not (self._has_header and cells[0].casefold() == layout.cells[0].casefold() and width > 1) or (
                [_normalise(cell) for cell in cells] != header  # joined files repeat their header
            ):
                if layout.separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    self._source.warn(
                        f"{self.path}:{line}: a quoted cell holds tabs and line breaks, and is read as one. "
                        'If its quotes are stray and it is several rows, put those cells in quotes and write "".'
                    )
                # Some writers leave out empty cells at a row's end.
                yield (
                    line,
                    {name: cell for name, cell in itertools.zip_longest(self._names, cells, fillvalue="") if name},
                )

    def _parquet_rows(self) -> Iterator[tuple[int, dict[str, Any] | str]]:
        import pyarrow.parquet

        with open_bytes(self.path) as raw:
            try:
                batches = pyarrow.parquet.ParquetFile(raw).iter_batches(batch_size=1024)
                yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)
            except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
                raise UserError(
                    f"{self.path}:1: the Parquet file is damaged ({first_line(error)}). Copy it again."
                ) from error
