"""Serves an index at `/search`, along with its embedding model and its reranker."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field

from graftwork import Output, Record, UserError, first_line
from graftwork_serve.hookspecs import Searcher
from graftwork_serve.limits import Limits, Refusal, TaskRefusal
from graftwork_serve.privacy import without_folders
from graftwork_serve.responses import response_of, to_json
from graftwork_serve.rows import checked_rows
from graftwork_serve.schemas import Body
from graftwork_serve.service import BaseService

log = logging.getLogger("graftwork")

Value = str | bool | int | float
_CHARACTERS_PER_HIT = 16
"""Each requested hit fills a batch like this many characters, so that requests for many hits run one at a time."""


class SearchRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"query": "where is the spare key?", "top": 3}]})

    query: str
    top: int = Field(10, ge=1, le=1000, description="How many hits.")
    mode: Literal["dense", "exact", "bm25", "hybrid"] | None = Field(
        None, description="The kind of search. By default, the best that the index supports."
    )
    where: dict[str, Value | Annotated[list[Value], Field(max_length=1000, fail_fast=True)]] = Field(
        {}, description="Keep only documents in which each field has the given value, or one in the given list."
    )
    rerank: bool | None = Field(None, description="Default: true, if the server was started with --rerank.")
    rerank_depth: int = Field(
        20, ge=1, le=1000, description="How many candidates are reranked. At least `top` of them are."
    )


class SearchService(BaseService):
    def __init__(self, searcher: Searcher, path: Path, limits: Limits, reranks: bool) -> None:
        super().__init__(path, searcher.device, limits)
        self._searcher, self.reranks = searcher, reranks
        self.embeds = self.has_sides = hasattr(searcher, "embed")
        self.about = {"index": self.name, "reranks": reranks}
        self.description = "An index, which follows its updates."
        self._checking = asyncio.Lock()
        self._logged_fault: str | None = None

    async def fault(self) -> str | None:
        if not hasattr(self._searcher, "health"):
            return None
        try:
            async with self._checking:
                reason = await asyncio.to_thread(self._searcher.health)
        except Exception as error:
            reason = first_line(error)
        if reason and reason != self._logged_fault:
            log.warning("The index cannot be searched: %s", reason)
        self._logged_fault = reason
        return without_folders(reason) if reason else None

    async def search(self, request: Request, asked: SearchRequest) -> bytes:
        """The hits, as JSON."""
        with checked_rows([{"query": asked.query}], self.limits) as (records, _):
            cost, options = self._cost(asked), asked.model_dump(exclude={"query"})
            try:
                (output,) = await self._answer(request, self._search, records, [cost], options)
            except TaskRefusal:
                if reason := await self.fault():  # the index is at fault, not the request
                    raise Refusal(reason, 503) from None
                raise
        return output.files[".json"]

    async def predict(
        self, request: Request, rows: Sequence[str | Mapping[str, Any]], options: Mapping[str, Any]
    ) -> list[Output]:
        """Embed rows that are texts, or score rows that hold a query and a document."""
        if any(item not in (("side", "query"), ("side", "document")) for item in options.items()):
            raise Refusal('options: an index takes only "side", which is query or document.')
        with checked_rows(rows, self.limits) as (records, characters):
            method = self._embed if isinstance(rows[0], str) else self._score
            return await self._answer(request, method, records, characters, options)

    def _cost(self, asked: SearchRequest) -> int:
        """How much of a batch the search takes up, in characters."""
        characters = len(asked.query)
        candidates = max(asked.top, asked.rerank_depth) if self.reranks and asked.rerank is not False else 0
        if characters * candidates > self.limits.reranked_characters:
            raise Refusal(
                f"query: {characters:,} characters times {candidates:,} candidates to rerank is over the limit of "
                f"{self.limits.reranked_characters:,}. Shorten the query, or lower top and rerank_depth."
            )
        return characters + asked.top * _CHARACTERS_PER_HIT + candidates * self.limits.usual_chars

    def _embed(self, rows: Sequence[Record], options: Mapping[str, Any]) -> list[Output]:
        embeddings = self._searcher.embed([row["text"] for row in rows], options.get("side", "query"))
        return [Output({"embedding": embedding}) for embedding in embeddings]

    def _score(self, rows: Sequence[Record], options: Mapping[str, Any]) -> list[Output]:
        scores = self._searcher.score([row["query"] for row in rows], [row["document"] for row in rows])
        return [Output({"score": score}) for score in scores]

    def _search(self, rows: Sequence[Record], options: Mapping[str, Any]) -> list[Output]:
        try:
            found = self._searcher.search([row["query"] for row in rows], **options)
        except UserError as error:  # the message names a flag of `graftwork search`, which is a field here
            raise UserError(str(error).removeprefix("--")) from error
        return [Output({}, {".json": to_json({"hits": hits})}) for hits in found]  # --max-answer counts only files


def add_search(router: APIRouter, service: SearchService) -> None:
    @router.post("/search")
    async def search(asked: SearchRequest, request: Request) -> Response:
        """Return what `graftwork search --json` gives, as `hits`."""
        return response_of([await service.search(request, asked)], "application/json")
