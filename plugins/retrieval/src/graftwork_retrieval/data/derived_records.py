"""Rows that a layout builds itself, with the parts of the kernel's `Records` interface that `Table` uses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from graftwork import Record
from graftwork_retrieval.data.files import DataFile
from graftwork_retrieval.data.names import normalise


class DerivedRecords:
    has_header = True

    def __init__(self, data: DataFile, format: str, columns: Sequence[str], rows: Callable[[], Iterator[Record]]):
        self._data = data
        self.format = format
        self.columns = list(columns)
        self._rows = rows

    def __iter__(self) -> Iterator[Record]:
        return self._rows()

    def match(self, roles: Mapping[str, Sequence[str]], *, required: Sequence[str] = (), chosen: Any = None) -> Any:
        mapping = {role: normalise(name) for role, name in (chosen or {}).items()}
        for role in {**roles, **mapping}:
            wanted = [mapping[role]] if role in mapping else set(roles[role]) - set(mapping.values())
            fits = [name for name in self.columns if name in wanted]
            if len(fits) == 1 and role in roles:
                mapping[role] = fits[0]
            elif fits or role in mapping or role in required:
                raise self._data.error(
                    f"it is not clear which column is the {role}. Columns found: "
                    f"{', '.join(self.columns)}.\nName the right one with task.columns.{role}=NAME."
                )
        pairs = ", ".join(f"{role} = {name}" for role, name in mapping.items())
        self._data.note(f"{self.format}; {pairs}")
        return mapping

    def report_unused(self, used: Iterable[str]) -> None:
        if unused := sorted(set(self.columns) - set(used)):
            self._data.warn(f"these columns are not used: {', '.join(unused)}")
