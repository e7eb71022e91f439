"""An index behind `/search`, and a reranker behind `/v1/rerank`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from graftwork import Output, Record, UserError
from graftwork_serve.hookspecs import Searcher
from graftwork_serve.limits import Limits
from graftwork_serve.responses import json_response
from graftwork_serve.rows import check_rows
from graftwork_serve.schemas import Body
from graftwork_serve.service import BaseService

Value = str | bool | int | float


class SearchRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"query": "where is the spare key?", "top": 3}]})

    query: str
    top: int = Field(10, ge=1, le=1000, description="How many hits.")
    mode: Literal["dense", "exact", "bm25", "hybrid"] | None = Field(None, description="Default: the best it has.")
    where: dict[str, Value | Annotated[list[Value], Field(max_length=1000, fail_fast=True)]] = Field(
        {}, description="Only documents that have, in each field, the value or one of the list."
    )
    rerank: bool | None = Field(None, description="Default: true, if the server was started with --rerank.")
    rerank_depth: int = Field(20, ge=1, le=1000, description="Candidates that are reranked; at least `top`.")


class Document(BaseModel):
    text: str


class RerankRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"query": "who?", "documents": ["Ana.", "At noon."]}]})

    query: str
    documents: list[str | Document] = Field(fail_fast=True)
    model: str | None = Field(None, description="Ignored: a server has one reranker.")
    top_n: int | None = Field(None, ge=1, description="How many results. Default: all.")
    return_documents: bool = False


class SearchService(BaseService):
    def __init__(self, searcher: Searcher, path: Path, limits: Limits, reranks: bool) -> None:
        super().__init__(path, searcher.device, limits)
        self._searcher, self.reranks = searcher, reranks

    def about(self) -> dict[str, Any]:
        return {"index": self.name, "reranks": self.reranks}

    def describe(self) -> str:
        return "An index, which follows its updates."

    def _run_batch(self, rows: Sequence[Record], options: Mapping[str, Any]) -> list[Output]:
        """Rows to score come without options."""
        queries = [row["query"] for row in rows]
        if not options:
            scores = self._searcher.score(queries, [row["document"] for row in rows])
            return [Output({"score": score}) for score in scores]
        try:
            return [Output({"hits": hits}) for hits in self._searcher.search(queries, **options)]
        except UserError as error:  # what is a flag of the command is a field here
            raise UserError(str(error).removeprefix("--")) from error

    async def predict(
        self, request: Request, rows: Sequence[str | Mapping[str, Any]], options: Mapping[str, Any]
    ) -> list[Output]:
        return await self._answer(request, *check_rows(rows, (), self.limits), options)


def add_search(router: APIRouter, service: SearchService) -> None:
    @router.post("/search")
    async def search(asked: SearchRequest, request: Request) -> Response:
        """What `graftwork search --json` gives, as `hits`."""
        (output,) = await service.predict(request, [{"query": asked.query}], asked.model_dump(exclude={"query"}))
        return json_response(dict(output.values))


def add_rerank(router: APIRouter, service: BaseService) -> None:
    @router.post("/v1/rerank")
    async def rerank(asked: RerankRequest, request: Request) -> Response:
        """As Cohere's and Jina's: the documents' places in the request, the most relevant first."""
        texts = [each if isinstance(each, str) else each.text for each in asked.documents]
        rows = [{"query": asked.query, "document": text} for text in texts]
        scores = [output.values["score"] for output in await service.predict(request, rows, {})] if rows else []
        results = []
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: asked.top_n]:
            document = {"document": {"text": texts[index]}} if asked.return_documents else {}
            results.append({"index": index, "relevance_score": scores[index], **document})
        return json_response({"model": service.name, "results": results})
