"""Cohere's routes, in both versions of its API. Jina's reranking is the same."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field

from graftwork_serve.compatible import SIDES, embed
from graftwork_serve.limits import Refusal
from graftwork_serve.responses import json_response
from graftwork_serve.schemas import Body
from graftwork_serve.service import BaseService


class RerankRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"query": "who?", "documents": ["Ana.", "At noon."]}]})

    query: str
    documents: list[str | dict[str, Any]] = Field(fail_fast=True)
    model: str | None = Field(None, description="Ignored: a server has one reranker.")
    top_n: int | None = Field(None, ge=1, description="How many results. Default: all.")
    return_documents: bool = False
    rank_fields: list[str] = Field(
        ["text"], min_length=1, max_length=100, description="The fields to read from documents that are objects."
    )
    max_tokens_per_doc: int | None = Field(None, ge=1, description="Documents are truncated to this many words.")
    max_chunks_per_doc: int | None = Field(None, description="Ignored: only the start of a long document is read.")
    priority: int | None = Field(None, description="Ignored.")


class EmbedRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"texts": ["who?"], "input_type": "search_query"}]})

    texts: list[str] = Field(fail_fast=True)
    model: str | None = Field(None, description="Ignored: a server has one model.")
    input_type: Literal["search_query", "search_document", "classification", "clustering"] = "search_query"
    embedding_types: Annotated[list[Literal["float"]], Field(fail_fast=True)] = []
    output_dimension: int | None = Field(
        None, description="Shortens the embeddings, if the task has the option `dimensions`."
    )
    truncate: Literal["END"] = Field("END", description="A long text is always cut at its end.")
    priority: int | None = Field(None, description="Ignored.")


def add_rerank(router: APIRouter, service: BaseService) -> None:
    @router.post("/v1/rerank")
    @router.post("/v2/rerank")
    async def rerank(asked: RerankRequest, request: Request) -> Response:
        """Cohere's and Jina's reranking: returns the documents' indices, with the most relevant first."""
        texts = [_text_of(document, number, asked) for number, document in enumerate(asked.documents)]
        rows = [{"query": asked.query, "document": text} for text in texts]
        scores = [output.values["score"] for output in await service.predict(request, rows, {})] if rows else []
        results = []
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: asked.top_n]:
            results.append({"index": index, "relevance_score": scores[index]})
            if asked.return_documents:
                given = asked.documents[index]
                results[-1]["document"] = {"text": given} if isinstance(given, str) else given
        return json_response({"model": service.name, "results": results})


def _text_of(document: str | dict[str, Any], number: int, asked: RerankRequest) -> str:
    if not isinstance(document, str):
        fields = [document[name] for name in asked.rank_fields if document.get(name) is not None]
        if not fields:
            raise Refusal(f'documents.{number}: it has no field "{asked.rank_fields[0][:100]}". Set rank_fields.')
        document = "\n".join(map(str, fields))
    if asked.max_tokens_per_doc and len(document) > asked.max_tokens_per_doc:
        words = document.split(maxsplit=asked.max_tokens_per_doc)
        if len(words) > asked.max_tokens_per_doc:
            return document.removesuffix(words[-1]).rstrip()
    return document


def add_embed(router: APIRouter, service: BaseService) -> None:
    @router.post("/v1/embed")
    @router.post("/v2/embed")
    async def embeddings(asked: EmbedRequest, request: Request) -> Response:
        """Cohere's embeddings. Its clients always say whether a text is a query or a document."""
        options = {"side": SIDES.get(asked.input_type, "query")} if service.has_sides else {}
        embeddings, tokens = await embed(service, request, asked.texts, options, asked.output_dimension)
        answer = {"id": service.name, "texts": asked.texts, "meta": {"billed_units": {"input_tokens": tokens}}}
        if asked.embedding_types or request.url.path.endswith("/v2/embed"):
            return json_response(answer | {"response_type": "embeddings_by_type", "embeddings": {"float": embeddings}})
        return json_response(answer | {"response_type": "embeddings_floats", "embeddings": embeddings})
