"""An index behind `/search`, with its model and its reranker."""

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
from graftwork_serve.rows import check_rows
from graftwork_serve.schemas import Body
from graftwork_serve.service import BaseService

log = logging.getLogger("graftwork")

Value = str | bool | int | float
_CHARACTERS_PER_HIT = 16
"""What a hit counts as when batches are filled, so that requests for many hits run one at a time."""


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
        self.has_sides = hasattr(searcher, "embed")
        self._checking = asyncio.Lock()
        self._logged_fault: str | None = None

    def about(self) -> dict[str, Any]:
        return {"index": self.name, "reranks": self.reranks}

    def describe(self) -> str:
        return "An index, which follows its updates."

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
        """The answer, as JSON."""
        records, (characters,) = check_rows([{"query": asked.query}], (), self.limits)
        cost = characters + asked.top * _CHARACTERS_PER_HIT
        if self.reranks and asked.rerank is not False:
            candidates = max(asked.top, asked.rerank_depth)
            if characters * candidates > self.limits.reranked_characters:
                raise Refusal(
                    f"query: {characters:,} characters times {candidates:,} candidates to rerank is over the limit of "
                    f"{self.limits.reranked_characters:,}. Shorten the query, or lower top and rerank_depth."
                )
            cost += candidates * self.limits.usual_chars
        try:
            (output,) = await self._answer(request, records, [cost], asked.model_dump(exclude={"query"}))
        except TaskRefusal:
            if reason := await self.fault():  # the request is not to blame
                raise Refusal(reason, 503) from None
            raise
        return output.files[".json"]

    def _run_batch(self, rows: Sequence[Record], options: Mapping[str, Any]) -> list[Output]:
        """Rows to score come without options, and rows to embed with their side."""
        if "side" in options:
            embeddings = self._searcher.embed([row["text"] for row in rows], options["side"])
            return [Output({"embedding": embedding}) for embedding in embeddings]
        queries = [row["query"] for row in rows]
        if not options:
            scores = self._searcher.score(queries, [row["document"] for row in rows])
            return [Output({"score": score}) for score in scores]
        try:
            found = self._searcher.search(queries, **options)
        except UserError as error:  # what is a flag of the command is a field here
            raise UserError(str(error).removeprefix("--")) from error
        return [Output({}, {".json": to_json({"hits": hits})}) for hits in found]  # --max-answer counts files

    async def predict(
        self, request: Request, rows: Sequence[str | Mapping[str, Any]], options: Mapping[str, Any]
    ) -> list[Output]:
        if any(isinstance(row, str) for row in rows):  # texts to embed
            options = {"side": "query", **options}
            if len(options) > 1 or options["side"] not in ("query", "document"):
                raise Refusal('options: an index takes only "side", which is query or document.')
        return await self._answer(request, *check_rows(rows, (), self.limits), options)


def add_search(router: APIRouter, service: SearchService) -> None:
    @router.post("/search")
    async def search(asked: SearchRequest, request: Request) -> Response:
        """Return what `graftwork search --json` gives, as `hits`."""
        return response_of([await service.search(request, asked)], "application/json")
