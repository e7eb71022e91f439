"""What a layout of data implements, and what it yields."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graftwork_retrieval.data.files import DataFile


@dataclass(frozen=True)
class Passage:
    """A document by its text, by its id in a corpus, or both."""

    text: str | None = None
    id: str = ""
    grade: int = 1
    score: float | None = None
    """A teacher's."""
    alike: tuple[Passage, ...] = ()
    """Of a positive: passages that would do as well, such as the rest of its file. Finding any one of them counts."""


@dataclass
class Judged:
    """A query with what is known about it."""

    query: str
    place: str
    split: str | None = None
    id: str = ""
    prefix: str | None = None
    positives: list[Passage] = field(default_factory=list)
    negatives: list[Passage] = field(default_factory=list)
    similarity: float | None = None
    """Of a scored pair, whose one passage is then no more relevant than this says."""
    made_from: Passage | None = None
    """Of a made-up query: the passage that it comes from, which is never its negative. Its figures are marked."""


class SharedNegatives(list[Passage]):
    """One list for all rows of a query, so that it is looked up once and not once for each positive."""

    positives = 0
    """Of those rows together."""


class Layout(ABC):
    """One way to lay out queries and documents in files.

    `data.path` is a file or a folder, and `data.source` reads it. `data.split` is what its name says, if anything.
    """

    uses_corpus = False
    """Whether to look for a corpus beside the data, as passages that have only an id need."""

    brings_corpus = False
    """Whether `documents` gives all of them, so that `task.corpus` is the layout's own to read."""

    def __init__(self, data: DataFile) -> None:
        self.data = data

    @classmethod
    @abstractmethod
    def recognises(cls, data: DataFile) -> bool:
        """Asked of all data, so look at little of it."""

    @abstractmethod
    def rows(self) -> Iterable[Judged]:
        """May be called more than once. Name a bad row with `data.source.reject`."""

    def documents(self) -> Iterable[Passage]:
        """Documents to search, besides those in the rows."""
        return ()
