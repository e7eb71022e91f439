"""The hook by which a plugin has `graftwork serve` offer its indexes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from graftwork import Component, hookspec

if TYPE_CHECKING:
    import torch


class Searcher(Protocol):
    """One call runs at a time, and may be paused before any module. A `UserError` is the client's answer."""

    device: torch.device

    @staticmethod
    def opens(path: Path) -> bool:
        """Whether this folder, which is no run, is one of its indexes."""

    def __init__(self, path: Path, *, device: str, precision: str, rerank: str | None, run: Path | None = None) -> None:
        """Load all that a search needs. The keywords are the command's flags; `run` is passed only if given."""

    def search(self, queries: Sequence[str], **options: Any) -> Sequence[Sequence[Mapping[str, Any]]]:
        """Each query's hits, as JSON objects. `options` are the other fields of a request to `/search`."""

    def score(self, queries: Sequence[str], documents: Sequence[str]) -> Sequence[float]:
        """Of each pair, from 0 to 1. Called only where `rerank` was given."""

    def embed(self, texts: Sequence[str], side: str) -> Sequence[Sequence[float]]:
        """Optional. Each text as a `query` or a `document`, comparable with the index's own embeddings."""

    def health(self) -> str | None:
        """Optional. Why a search would fail now, such as a damaged file, or `None` if it would work.

        Called for each request to `/health`, and after a search has failed. Unlike the other methods, it runs on a
        thread of its own and may overlap a search. It should be quick, and load no model.
        """
        return None


@hookspec
def graftwork_searchers() -> list[Component]:
    """Offer classes that follow `Searcher`. Implement it with `optionalhook=True`: this package may be absent.

    Called once per process: import nothing heavy. The one of the highest rank that `opens` a folder serves it.
    """
    return []
