"""The hooks by which a plugin adds routes and kinds of index to `graftwork serve`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from graftwork import Component, hookspec

if TYPE_CHECKING:
    import torch
    from starlette.requests import Request

    from graftwork import Output, Record, Run

Work = Callable[["Record", Any, Callable[[Any], None]], None]
"""Takes a row, the task's `PredictOptions`, and a function that sends one piece of the result to the route."""


class Served(Protocol):
    """A run on a server. Both methods apply the server's limits, and stop working when the client disconnects."""

    run: Run
    name: str
    """What `/v1/models` calls the model."""

    async def predict(
        self, request: Request, rows: Sequence[str | Mapping[str, Any]], options: Mapping[str, Any]
    ) -> list[Output]:
        """The task's output for each row. The rows are batched with those of other requests."""

    def stream(
        self, request: Request, work: Work, row: Mapping[str, Any], options: Mapping[str, Any]
    ) -> AsyncIterator[Any]:
        """Call `work` in place of the task's `predict`, and yield each piece as soon as it is sent.

        A busy server may drop the call and start it again later, so it must send the same pieces every time.
        """


class Searcher(Protocol):
    """Serves one kind of index. Calls run one at a time and may be paused. A `UserError` is sent to the client."""

    device: torch.device

    @staticmethod
    def opens(path: Path) -> bool:
        """Whether this folder, which is not a run, is an index that this class can serve."""

    def __init__(self, path: Path, *, device: str, precision: str, rerank: str | None, run: Path | None = None) -> None:
        """Load all that a search needs. The keywords are the command's flags; `run` is passed only if given."""

    def search(self, queries: Sequence[str], **options: Any) -> Sequence[Sequence[Mapping[str, Any]]]:
        """Each query's hits, as JSON objects. `options` are the other fields of a request to `/search`."""

    def score(self, queries: Sequence[str], documents: Sequence[str]) -> Sequence[float]:
        """Score each pair from 0 to 1. This is called only if `rerank` was given."""

    def embed(self, texts: Sequence[str], side: str) -> Sequence[Sequence[float]]:
        """Optional. Embed each text as a `query` or a `document`, comparably with the index's own embeddings."""

    def health(self) -> str | None:
        """Optional. Why a search would fail now, such as a damaged file, or `None` if it would work.

        Called for each request to `/health`, and after a search has failed. Unlike the other methods, it runs on a
        thread of its own and may overlap a search. It should be quick, and load no model.
        """
        return None


@hookspec
def graftwork_routes() -> list[Component]:
    """Register functions `add(router, served)`, which add routes to a FastAPI router. Use `optionalhook=True`.

    Each is called once before a run is served, whatever its task, with a `Served`. It should add nothing for a task
    that it does not know. A `UserError` that a route raises is sent to the client, with the status 422.
    """
    return []


@hookspec
def graftwork_searchers() -> list[Component]:
    """Register classes that follow `Searcher`. Implement it with `optionalhook=True`: this package may be absent.

    Called once per process: import nothing heavy. A folder is served by the highest-ranked class that `opens` it.

    """
    return []
