"""What a file format implements."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from graftwork.input_file import InputFile

Row = tuple[int, dict[str, Any] | str]
"""A row's first line or its number, with its fields or the reason why it cannot be read."""


@dataclass(frozen=True)
class Hints:
    """What the task has told `Source.records` about the columns."""

    known: Sequence[str] = ()
    headerless: Sequence[str] = ()
    columns: Sequence[str] = ()


class Format(ABC):
    """One kind of record file. The format of the highest rank that recognises a file reads it."""

    name: str
    """For messages, and `Records.format`."""
    has_header = True
    """False if the names of the columns came from `hints`."""
    is_plain_text: ClassVar[bool] = False
    """Whether `Source.head` shows its lines, so that a task can take it for a list instead."""
    has_fixed_columns: ClassVar[bool] = True
    """Whether all rows have the same fields."""

    def __init__(self, file: InputFile, hints: Hints) -> None:
        self.file, self.hints = file, hints

    @classmethod
    @abstractmethod
    def recognises(cls, file: InputFile) -> bool:
        """Decide by `file.start` or `file.path`. Opening a binary file as text raises `UserError`."""

    @abstractmethod
    def rows(self) -> Iterator[Row]:
        """May be called several times. Raise `UserError` if the file as a whole cannot be read."""

    @functools.cached_property
    def columns(self) -> list[str]:
        names: dict[str, Any] = {}
        for _, row in self.rows():
            if isinstance(row, dict):
                names |= row
                if self.has_fixed_columns:
                    break
        return list(names)
