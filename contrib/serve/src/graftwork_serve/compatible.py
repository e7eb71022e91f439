"""OpenAI's routes for embeddings, and its list of models."""

import base64
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response

from graftwork_serve.limits import Refusal
from graftwork_serve.responses import json_response
from graftwork_serve.schemas import EmbeddingsRequest
from graftwork_serve.service import BaseService

SIDES = {
    "query": "query",
    "search_query": "query",
    "document": "document",
    "search_document": "document",
    "passage": "document",
}


def add_models(router: APIRouter, service: BaseService) -> None:
    names = [service.name]
    if service.has_sides:
        names += [f"{service.name}:query", f"{service.name}:document"]
    known = {
        name: {"id": name, "object": "model", "created": service.created, "owned_by": "graftwork"} for name in names
    }

    @router.get("/v1/models")
    async def models() -> Response:
        """List the model, which is named after the run's folder, and its query and document sides."""
        return json_response({"object": "list", "data": list(known.values())})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """Describe one of the models that `/v1/models` lists."""
        if name not in known:
            raise Refusal(f'There is no model "{name[:100]}". This server has: {", ".join(known)}.', 404)
        return json_response(known[name])


def _side(asked: EmbeddingsRequest, own_name: str) -> str | None:
    """Whether the request asks for query or document embeddings. Clients must name a model, so any name is allowed."""
    choices = {"input_type": SIDES.get(asked.input_type or ""), "options.side": asked.options.get("side")}
    name, colon, suffix = asked.model.rpartition(":")
    if colon and asked.model != own_name:
        choices["model"] = SIDES.get(suffix.strip().lower())
        if choices["model"] is None and name == own_name:
            raise Refusal(f'model: it has no side "{suffix[:100]}". Ask for "{name}:query" or "{name}:document".')
    made = {field: str(side) for field, side in choices.items() if side is not None}
    if len(set(made.values())) > 1:
        raise Refusal(", but ".join(f"{field} says {side}" for field, side in made.items()) + ". Keep one of them.")
    return next(iter(made.values()), None)


async def embed(
    service: BaseService, request: Request, texts: list[str], options: dict[str, Any], dimensions: int | None
) -> tuple[list[Any], int]:
    """The embeddings, and the number of tokens that were read."""
    if dimensions is not None and service.takes_dimensions:
        options = options | {"dimensions": dimensions}
    outputs = await service.predict(request, texts, options)
    embeddings = [output.values["embedding"] for output in outputs]
    if dimensions not in (None, len(embeddings[0])):
        raise Refusal(f"dimensions: this model's embeddings have {len(embeddings[0])}. Leave the field out.")
    return embeddings, sum(output.values.get("tokens", 0) for output in outputs)


def add_embeddings(router: APIRouter, service: BaseService) -> None:
    @router.post("/v1/embeddings")
    async def embeddings(asked: EmbeddingsRequest, request: Request) -> Response:
        """As OpenAI's."""
        texts = [asked.input] if isinstance(asked.input, str) else asked.input
        options, name = dict(asked.options), service.name
        if service.has_sides and (side := _side(asked, service.name)):
            options["side"], name = side, f"{name}:{side}"
        embeddings, tokens = await embed(service, request, texts, options, asked.dimensions)
        if asked.encoding_format == "base64":
            embeddings = [base64.b64encode(np.asarray(embedding, "<f4").tobytes()) for embedding in embeddings]
        data = [
            {"object": "embedding", "index": index, "embedding": embedding}
            for index, embedding in enumerate(embeddings)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response({"object": "list", "data": data, "model": name, "usage": usage})
