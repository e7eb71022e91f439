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
    """A document, given by its text, by its id in a corpus, or by both."""

    text: str | None = None
    id: str = ""
    grade: int = 1
    score: float | None = None
    """A teacher model's score for this passage, if there is one."""
    alike: tuple[Passage, ...] = ()
    """For a positive, other passages that count as equally correct, such as the rest of its file."""


@dataclass
class Judged:
    """A query with its positive and negative passages. `place` says where it was read, for error messages."""

    query: str
    place: str
    split: str | None = None
    id: str = ""
    prefix: str | None = None
    positives: list[Passage] = field(default_factory=list)
    negatives: list[Passage] = field(default_factory=list)
    similarity: float | None = None
    """The score of a scored pair. Its one passage is then not assumed to be relevant."""
    made_from: Passage | None = None
    """For a synthetic query, its source passage, which is never used as its negative. Its metrics start `made_up_`."""


class SharedNegatives(list[Passage]):
    """A list of negatives that all rows of a query share, so that it is looked up once and not for each positive."""

    positives = 0
    """The total number of positives in those rows."""


class Layout(ABC):
    """A reader for one way of arranging queries and documents in files.

    `data.path` is a file or a folder, and `data.source` reads it. `data.split` is the split in its name, if any.
    """

    uses_corpus = False
    """Whether to look for a corpus beside the data, which is needed if passages have only an id."""

    brings_corpus = False
    """Whether `documents` returns the whole corpus. If so, the layout must read `task.corpus` itself."""

    def __init__(self, data: DataFile) -> None:
        self.data = data

    @classmethod
    @abstractmethod
    def recognises(cls, data: DataFile) -> bool:
        """Return whether this layout can read `data`. It is called for every dataset, so read as little as possible."""

    @abstractmethod
    def rows(self) -> Iterable[Judged]:
        """Yield each query with its passages.

        This may be called more than once. Report a bad row with `data.source.reject`.
        """

    def documents(self) -> Iterable[Passage]:
        """Return any documents to search in addition to those in the rows."""
        return ()
