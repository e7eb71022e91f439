"""OpenAI's route for speech. A text of several sentences is sent as each is ready."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.responses import StreamingResponse
from starlette.types import Send

from graftwork import Output, UserError
from graftwork_serve.limits import Refusal, TaskRefusal, Usage
from graftwork_serve.responses import response_of
from graftwork_serve.rows import check_rows
from graftwork_serve.schemas import SpeechRequest
from graftwork_serve.service import Service, usage_of
from graftwork_serve.sound import MEDIA_TYPES, Stream, encode

log = logging.getLogger("graftwork")

_STOCK_VOICES = "default alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"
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
            if "length_scale" not in service.options.open:
                raise Refusal(f'speed: the task "{service.task_name}" speaks at one speed. Leave the field out.')
            usual = service.run.options(service.options.merge(options)).length_scale
            options["length_scale"] = (usual or 1) / asked.speed

        async def begin(row: Row) -> tuple[Output, Sequence[Row]]:
            """The first sentence, spoken, and the others. What can be refused is, before any sound is sent."""
            # Many readers of FLAC need the length in its header.
            first, *others = [row] if format == "flac" else await _sentences(service, row, options)
            (output,) = await service.predict(request, [first], options)
            return output, others

        row = {"text": asked.input}
        try:
            first, others = await begin(row if voice in not_speakers else {**row, "speaker": voice})
        except TaskRefusal as refusal:
            # Clients must name a voice, and many name OpenAI's. Only the task knows its speakers, so it is asked first.
            if voice in not_speakers or voice not in _STOCK_VOICES.split():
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
    (record,), _ = check_rows([row], service.run.task.file_fields, service.limits)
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
    with Stream(format) as stream:

        async def encoded(output: Output, last: bool = False) -> bytes:
            nonlocal sent
            sound = await run_in_threadpool(stream.add, output.files[".wav"], last)
            sent += len(sound)
            service.limits.check_answer(sent)
            return sound

        for row in rows:
            sound = await encoded(spoken)
            # One sentence ahead, so that a client that has stopped reading costs no more work.
            following = asyncio.ensure_future(_speak(service, row, options, usage))
            try:
                yield sound
                spoken = await following
            finally:
                following.cancel()
        yield await encoded(spoken, last=True)


async def _speak(service: Service, row: Row, options: Row, usage: Usage) -> Output:
    records, characters = check_rows([row], service.run.task.file_fields, service.limits)
    while service.batcher.waiting >= service.limits.queue:  # it is too late to answer "try again"
        await asyncio.sleep(_RETRY_SECONDS)
    (output,) = await service.batcher.submit(records, characters, service.options.merge(options), usage)
    return output
