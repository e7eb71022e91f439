"""OpenAI's route for speech. A text of several sentences is streamed, one sentence at a time."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.responses import StreamingResponse
from starlette.types import Send

from graftwork import Output, UserError
from graftwork_serve.limits import Refusal, TaskRefusal, Usage
from graftwork_serve.responses import response_of
from graftwork_serve.rows import checked_rows
from graftwork_serve.schemas import SpeechRequest
from graftwork_serve.service import Service, usage_of
from graftwork_serve.sound import MEDIA_TYPES, Encoder, encode

log = logging.getLogger("graftwork")

_OPENAI_VOICES = "default alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"
_RETRY_SECONDS = 0.05

Row = Mapping[str, Any]


def add_speech(router: APIRouter, service: Service) -> None:
    documented: dict[int | str, dict[str, Any]] = {200: {"content": {kind: {} for kind in MEDIA_TYPES.values()}}}
    not_speakers = {""}

    @router.post("/v1/audio/speech", response_class=Response, responses=documented)
    async def speech(asked: SpeechRequest, request: Request) -> Response:
        """OpenAI's speech. `default`, or an OpenAI voice that the run lacks, selects the server's own speaker."""
        options, format = dict(asked.options), asked.response_format
        voice = asked.voice if isinstance(asked.voice, str) else asked.voice.id
        if asked.speed != 1:
            if "length_scale" not in service.options.allowed:
                raise Refusal(f'speed: the task "{service.task_name}" speaks at one speed. Leave the field out.')
            usual = service.run.options(service.options.merge(options)).length_scale
            options["length_scale"] = (usual or 1) / asked.speed

        async def begin(row: Row) -> tuple[Output, Sequence[Row]]:
            """Synthesise the first sentence and return the others, so that any refusal comes before audio is sent."""
            # Many readers of FLAC need the length in its header.
            first, *others = [row] if format == "flac" else await _sentences(service, row, options)
            (output,) = await service.predict(request, [first], options)
            return output, others

        row = {"text": asked.input}
        try:
            first, others = await begin(row if voice in not_speakers else {**row, "speaker": voice})
        except TaskRefusal as refusal:
            # Many clients name one of OpenAI's voices. The task may have a speaker of that name, so it is tried first.
            if voice in not_speakers or voice not in _OPENAI_VOICES.split():
                raise
            try:
                first, others = await begin(row)
            except TaskRefusal as second:
                if str(second) == str(refusal):  # nothing is gained by saying it twice
                    raise
                raise Refusal(f"voice: {refusal}\nWith the server's own voice instead: {second}") from None
            not_speakers.add(voice)
        if not others:
            sound = await run_in_threadpool(encode, first.files[".wav"], format)
            service.limits.check_answer(len(sound))  # resampling may have made it larger than the WAV
            return response_of([sound], MEDIA_TYPES[format])
        pieces = _stream(service, first, others, options, format, usage_of(request))
        return _SpeechResponse(pieces, 200, {"X-Content-Type-Options": "nosniff"}, MEDIA_TYPES[format])


class _SpeechResponse(StreamingResponse):
    """A refusal that comes after the status was sent leaves the body unfinished, which clients report as an error."""

    async def stream_response(self, send: Send) -> None:
        try:
            await super().stream_response(send)
        except Refusal as refusal:
            log.warning("Streamed speech was cut off: %s", refusal)


async def _sentences(service: Service, row: Row, options: Row) -> Sequence[Row]:
    with checked_rows([row], service.limits, service.run.task.file_fields) as ((record,), _):
        chosen = service.run.options(service.options.merge(options))
        try:
            sentences = await run_in_threadpool(service.run.task.split_row, record, chosen)
        except UserError as error:
            raise TaskRefusal(str(error)) from error
    return sentences if len(sentences) > 1 else [row]


async def _stream(
    service: Service, spoken: Output, rows: Sequence[Row], options: Row, format: str, usage: Usage
) -> AsyncIterator[bytes]:
    sent = 0
    with closing(Encoder(format, spoken.files[".wav"], is_streamed=True)) as encoder:

        async def encoded(output: Output, last: bool = False) -> bytes:
            nonlocal sent
            sound = await run_in_threadpool(encoder.add, output.files[".wav"], last)
            sent += len(sound)
            service.limits.check_answer(sent)
            return sound

        for row in rows:
            sound = await encoded(spoken)
            # Stay only one sentence ahead, so that a client that stops reading causes no more work.
            following = asyncio.ensure_future(_speak(service, row, options, usage))
            try:
                yield sound
                spoken = await following
            finally:
                following.cancel()
        yield await encoded(spoken, last=True)


async def _speak(service: Service, row: Row, options: Row, usage: Usage) -> Output:
    """Synthesise a later sentence. If the queue is full, wait: it is too late to answer "try again"."""
    options = service.options.merge(options)
    with checked_rows([row], service.limits, service.run.task.file_fields) as (records, characters):
        while service.batcher.waiting >= service.limits.queue:
            await asyncio.sleep(_RETRY_SECONDS)
        (output,) = await service.batcher.submit(service.run.predict, records, characters, options, usage)
    return output
