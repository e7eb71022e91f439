"""OpenAI's routes, by the task's kind of output."""

import base64
from datetime import datetime
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from graftwork_serve.limits import Refusal
from graftwork_serve.responses import json_response
from graftwork_serve.schemas import EmbeddingsRequest, SpeechRequest
from graftwork_serve.service import Service

_STOCK_VOICES = "default alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"


def add_routes(router: APIRouter, service: Service) -> None:
    add = {"embedding": _add_embeddings, "audio": _add_speech}.get(service.run.task.output)
    if add is None:
        return
    add(router, service)
    created = round(datetime.fromisoformat(service.run.manifest()["created"]).timestamp())

    @router.get("/v1/models")
    async def models() -> Response:
        """The one model, named as its run's folder is."""
        model = {"id": service.name, "object": "model", "created": created, "owned_by": "graftwork"}
        return json_response({"object": "list", "data": [model]})


def _add_embeddings(router: APIRouter, service: Service) -> None:
    @router.post("/v1/embeddings")
    async def embeddings(asked: EmbeddingsRequest, request: Request) -> Response:
        """As OpenAI's. Tokens are not counted, so `usage` is 0."""
        texts = [asked.input] if isinstance(asked.input, str) else asked.input
        options = dict(asked.options)
        if asked.dimensions is not None and "dimensions" in service.options.open:
            options["dimensions"] = asked.dimensions
        vectors = [output.values["embedding"] for output in await service.predict(request, texts, options)]
        if asked.dimensions not in (None, len(vectors[0])):
            raise Refusal(f"dimensions: this model's embeddings have {len(vectors[0])}. Leave the field out.")
        if asked.encoding_format == "base64":
            vectors = [base64.b64encode(np.asarray(vector, "<f4").tobytes()) for vector in vectors]
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        usage = {"prompt_tokens": 0, "total_tokens": 0}
        return json_response({"object": "list", "data": data, "model": service.name, "usage": usage})


def _add_speech(router: APIRouter, service: Service) -> None:
    from graftwork_serve.sound import MEDIA_TYPES, encode

    documented: dict[int | str, dict[str, Any]] = {200: {"content": {kind: {} for kind in MEDIA_TYPES.values()}}}
    not_speakers = {""}

    @router.post("/v1/audio/speech", response_class=Response, responses=documented)
    async def speech(asked: SpeechRequest, request: Request) -> Response:
        """As OpenAI's. `default`, or one of OpenAI's voices that is no speaker here, means the server's own."""
        options, voice = dict(asked.options), asked.voice if isinstance(asked.voice, str) else asked.voice.id
        if asked.speed != 1:
            if "length_scale" not in service.options.open:
                raise Refusal(f'speed: the task "{service.task_name}" speaks at one speed. Leave the field out.')
            usual = service.run.options(service.options.merge(options)).length_scale
            options["length_scale"] = (usual or 1) / asked.speed
        row = {"text": asked.input} | ({} if voice in not_speakers else {"speaker": voice})
        try:
            (output,) = await service.predict(request, [row], options)
        except Refusal as refusal:
            # Clients must name a voice, and many name OpenAI's. Only the task knows its speakers, so it is asked first.
            if refusal.status != 422 or "speaker" not in row or voice not in _STOCK_VOICES.split():
                raise
            try:
                (output,) = await service.predict(request, [asked.input], options)
            except Refusal as second:
                if second.status != 422 or str(second) == str(refusal):
                    raise
                raise Refusal(f"voice: {refusal}\nWith the server's own voice instead: {second}") from None
            not_speakers.add(voice)
        sound = await run_in_threadpool(encode, output.files[".wav"], asked.response_format)
        return Response(sound, media_type=MEDIA_TYPES[asked.response_format])
