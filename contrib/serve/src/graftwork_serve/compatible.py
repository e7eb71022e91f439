"""OpenAI's routes, by the task's kind of output."""

import base64
from datetime import datetime
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from graftwork_serve.limits import Refusal, TaskRefusal
from graftwork_serve.responses import json_response, response_of
from graftwork_serve.schemas import EmbeddingsRequest, SpeechRequest
from graftwork_serve.service import Service

_STOCK_VOICES = "default alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"
_SIDES = {
    "query": "query",
    "search_query": "query",
    "document": "document",
    "search_document": "document",
    "passage": "document",
}


def add_routes(router: APIRouter, service: Service) -> None:
    if service.run.task.output == "embedding":
        _add_embeddings(router, service)
        _add_models(router, service)
    elif service.run.task.output == "audio":
        _add_speech(router, service)
        _add_models(router, service)


def _add_models(router: APIRouter, service: Service) -> None:
    created = round(datetime.fromisoformat(service.run.manifest()["created"]).timestamp())
    names = [service.name]
    if service.has_sides:
        names += [f"{service.name}:query", f"{service.name}:document"]
    known = {name: {"id": name, "object": "model", "created": created, "owned_by": "graftwork"} for name in names}

    @router.get("/v1/models")
    async def models() -> Response:
        """The model, named as its run's folder is, and its sides."""
        return json_response({"object": "list", "data": list(known.values())})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """One of those."""
        if name not in known:
            raise Refusal(f'There is no model "{name[:100]}". This server has: {", ".join(known)}.', 404)
        return json_response(known[name])


def _side(asked: EmbeddingsRequest, own_name: str) -> str | None:
    """The side that the request chooses. Clients must name some model, so a name that is not ours chooses none."""
    choices = {"input_type": _SIDES.get(asked.input_type or ""), "options.side": asked.options.get("side")}
    name, colon, suffix = asked.model.rpartition(":")
    if colon and asked.model != own_name:
        choices["model"] = _SIDES.get(suffix.strip().lower())
        if choices["model"] is None and name == own_name:
            raise Refusal(f'model: it has no side "{suffix[:100]}". Ask for "{name}:query" or "{name}:document".')
    made = {field: str(side) for field, side in choices.items() if side is not None}
    if len(set(made.values())) > 1:
        raise Refusal(", but ".join(f"{field} says {side}" for field, side in made.items()) + ". Keep one of them.")
    return next(iter(made.values()), None)


def _add_embeddings(router: APIRouter, service: Service) -> None:
    @router.post("/v1/embeddings")
    async def embeddings(asked: EmbeddingsRequest, request: Request) -> Response:
        """As OpenAI's."""
        texts = [asked.input] if isinstance(asked.input, str) else asked.input
        options, name = dict(asked.options), service.name
        if service.has_sides and (side := _side(asked, service.name)):
            options["side"], name = side, f"{name}:{side}"
        if asked.dimensions is not None and "dimensions" in service.options.open:
            options["dimensions"] = asked.dimensions
        outputs = await service.predict(request, texts, options)
        vectors = [output.values["embedding"] for output in outputs]
        if asked.dimensions not in (None, len(vectors[0])):
            raise Refusal(f"dimensions: this model's embeddings have {len(vectors[0])}. Leave the field out.")
        if asked.encoding_format == "base64":
            vectors = [base64.b64encode(np.asarray(vector, "<f4").tobytes()) for vector in vectors]
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        tokens = sum(output.values.get("tokens", 0) for output in outputs)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response({"object": "list", "data": data, "model": name, "usage": usage})


def _add_speech(router: APIRouter, service: Service) -> None:
    from graftwork_serve.sound import MEDIA_TYPES, encode

    documented: dict[int | str, dict[str, Any]] = {200: {"content": {kind: {} for kind in MEDIA_TYPES.values()}}}
    not_speakers = {""}

    @router.post("/v1/audio/speech", response_class=Response, responses=documented)
    async def speech(asked: SpeechRequest, request: Request) -> Response:
        """As OpenAI's. `default`, or one of OpenAI's voices that is no speaker here, means the server's own."""
        options = dict(asked.options)
        voice = asked.voice if isinstance(asked.voice, str) else asked.voice.id
        if asked.speed != 1:
            if "length_scale" not in service.options.open:
                raise Refusal(f'speed: the task "{service.task_name}" speaks at one speed. Leave the field out.')
            usual = service.run.options(service.options.merge(options)).length_scale
            options["length_scale"] = (usual or 1) / asked.speed
        row = {"text": asked.input}
        if voice not in not_speakers:
            row["speaker"] = voice
        try:
            (output,) = await service.predict(request, [row], options)
        except TaskRefusal as refusal:
            # Clients must name a voice, and many name OpenAI's. Only the task knows its speakers, so it is asked first.
            if "speaker" not in row or voice not in _STOCK_VOICES.split():
                raise
            try:
                (output,) = await service.predict(request, [asked.input], options)
            except TaskRefusal as second:
                if str(second) == str(refusal):  # nothing is gained by saying it twice
                    raise
                raise Refusal(f"voice: {refusal}\nWith the server's own voice instead: {second}") from None
            not_speakers.add(voice)
        sound = await run_in_threadpool(encode, output.files[".wav"], asked.response_format)
        return response_of([sound], MEDIA_TYPES[asked.response_format])
