"""Data that is given from Python, in place of a path. No library is imported to recognise its objects."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from graftwork.data.splits import find_shards
from graftwork.errors import UserError
from graftwork.registry import get_registry

NAMES = ("<data>", "<val>")
"""The names of in-memory data in messages and in run.json."""


class Indexable(Protocol):
    def __getitem__(self, index: Any, /) -> Any: ...


Given = str | os.PathLike[str] | Indexable
"""A path; a list, a DataFrame, a `datasets.Dataset` or a torch Dataset; or a dict of such splits."""


@dataclass(frozen=True, eq=False)
class InMemory:
    content: Any
    name: str

    def __str__(self) -> str:
        return self.name


Data = Path | InMemory


class Several(tuple[Path, ...]):
    """`--data`, given more than once."""

    def __str__(self) -> str:
        return ", ".join(map(str, self))

    def names(self) -> list[str]:
        """Prefixes for their metrics: the shortest suffix of each path that distinguishes it from the others."""
        paths = [Path(os.path.abspath(path)).parts[1:] for path in self]
        names = []
        for parts in paths:
            if paths.count(parts) > 1:
                raise UserError(f"--data {Path(os.sep, *parts)}: it is given twice. Use train.data_weights instead.")
            endings = (parts[-length:] for length in range(1, len(parts)))
            own = (ending for ending in endings if sum(other[-len(ending) :] == ending for other in paths) == 1)
            names.append("-".join(next(own, parts)))
        return names


def as_training_data(given: Given | Data) -> Data | Several:
    """A list of paths is several datasets, and not a list of texts."""
    is_listed = isinstance(given, list | tuple) and all(isinstance(entry, str | os.PathLike) for entry in given)
    listed: Sequence[Any] = given if is_listed else ()  # type: ignore[assignment]
    if all(map(_may_be_a_path, listed)) and any(map(_is_a_path, listed)):
        return Several(map(Path, listed)) if len(listed) > 1 else Path(listed[0])
    return as_data(given)


def _is_a_path(entry: str | os.PathLike[str]) -> bool:
    return isinstance(entry, os.PathLike) or os.path.exists(entry) or bool(find_shards(Path(entry)))


def _may_be_a_path(entry: str | os.PathLike[str]) -> bool:
    """A misspelt `part2.csv` or `data/part2` counts, so that it is named as missing."""
    if isinstance(entry, os.PathLike) or os.path.exists(entry):
        return True
    return bool(re.fullmatch(r"\S*[/\\]\S*|\S+\.\w+", entry))


def each(data: Data | Several) -> Sequence[Data]:
    return data if isinstance(data, Several) else [data]


def as_data(given: Given | Data, name: str = "data") -> Data:
    if isinstance(given, str | os.PathLike):
        return Path(given)
    if isinstance(given, InMemory):
        return given
    for part in given.values() if isinstance(given, Mapping) else [given]:
        is_indexable = hasattr(part, "__len__") and hasattr(part, "__getitem__")
        if isinstance(part, str | bytes | Mapping) or not is_indexable or is_stream(part):
            raise UserError(
                f"a {type(part).__name__} has no rows that can be taken by index. Give a path, a list of dicts, "
                "a DataFrame or a Dataset; of a DataLoader, its .dataset; of a stream, list(…).",
                place=name,
            )
    return InMemory(given, f"<{name}>")


def recorded(data: Data) -> str:
    return data.name if isinstance(data, InMemory) else os.path.abspath(data)


def is_table(content: Any) -> bool:
    """Whether it is stored by column: a DataFrame of any library, an Arrow table or a `datasets.Dataset`."""
    is_frame = hasattr(content, "__arrow_c_stream__") and hasattr(content, "columns")
    return is_frame or _is(content, "datasets", "Dataset")


def is_stream(content: Any) -> bool:
    """An `IterableDataset` inherits a `__getitem__` that only raises."""
    return isinstance(content, Iterator) or _is(content, "torch.utils.data", "IterableDataset")


def rows_of(content: Any, names: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """The fields of each row. A text is the field `text`; a tuple's values take `names`, or else 0, 1, …."""
    if is_table(content):
        for row in _table_rows(content):
            yield {str(name): _plain(value, arrays=True) for name, value in row.items()}
        return
    if _is(content, "pandas", "Series"):  # its index need not count from 0
        content = content.tolist()
    for index in range(len(content)):
        yield fields_of(content[index], names)


def fields_of(row: Any, names: Sequence[str] = ()) -> dict[str, Any]:
    if isinstance(row, str):
        row = {"text": row}
    elif hasattr(row, "_asdict"):
        row = row._asdict()
    elif not isinstance(row, Mapping):
        values = row if isinstance(row, tuple | list) else [row]
        row = {names[place] if place < len(names) else place: value for place, value in enumerate(values)}
    return {str(name): _plain(value, arrays=False) for name, value in row.items()}


def _table_rows(table: Any) -> Iterator[dict[str, Any]]:
    if _is(table, "pandas", "DataFrame"):  # not through Arrow, which refuses a column of mixed types
        if table.columns.has_duplicates:
            raise UserError(f'Two columns are named "{table.columns[table.columns.duplicated()][0]}". Rename one.')
        if named := [name for name in table.index.names if name is not None and name not in table.columns]:
            table = table.reset_index(named)
        for values in table.itertuples(index=False, name=None):
            yield dict(zip(table.columns, values, strict=True))
    elif not _is(table, "datasets", "Dataset"):
        if hint := get_registry().hint("graftwork-formats"):
            raise UserError(f"A {type(table).__name__} is read through Arrow.{hint}")
        import pyarrow

        for batch in pyarrow.table(table).to_batches(256):
            yield from batch.to_pylist()
    elif table.format["type"] == "custom":  # with_transform
        yield from table
    else:  # undecoded, as from its files
        for batch in table.with_format("arrow").iter(256):
            yield from batch.to_pylist()


def _plain(value: Any, arrays: bool) -> Any:
    """Convert a value to what a file would give. Numeric arrays become lists only with `arrays`. Images are kept."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    is_array = hasattr(value, "tolist") and hasattr(value, "dtype")
    if is_array and (arrays or not value.ndim or getattr(value.dtype, "kind", "") in ("O", "U")):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(held, arrays) for held in value]
    if isinstance(value, dict):
        return {str(name): _plain(held, arrays) for name, held in value.items()}
    is_missing = type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and value != value)
    return None if is_missing else value


def _is(value: Any, library: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), name, ()))
