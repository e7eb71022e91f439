"""Rows that a layout has made itself, with what a table needs of the kernel's `Records`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from graftwork import Record, UserError
from graftwork_retrieval.data.files import DataFile
from graftwork_retrieval.data.names import normalise


class MadeRecords:
    has_header = True

    def __init__(self, data: DataFile, format: str, columns: Sequence[str], rows: Callable[[], Iterator[Record]]):
        self._data, self.format, self.columns, self._rows = data, format, list(columns), rows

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
                raise UserError(
                    f"{self._data.path}:1: it is not clear which column is the {role}. Columns found: "
                    f"{', '.join(self.columns)}.\nName the right one with task.columns.{role}=NAME."
                )
        pairs = ", ".join(f"{role} = {name}" for role, name in mapping.items())
        self._data.source.note(f"{self._data.path}: {self.format}; {pairs}")
        return mapping

    def report_unused(self, used: Iterable[str]) -> None:
        if unused := sorted(set(self.columns) - set(used)):
            self._data.source.warn(f"{self._data.path}: these columns are not used: {', '.join(unused)}")
