"""OpenAI's route for chat completions."""

import functools
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from graftwork import UserError
from graftwork_chat.base import ChatModelTask
from graftwork_chat.serving.reply import Ending, write_reply
from graftwork_chat.serving.request import ChatRequest

Pieces = AsyncIterator[str | Ending]


def add_routes(router: APIRouter, served: Any) -> None:
    task = served.run.task
    if not isinstance(task, ChatModelTask):
        return

    @router.post("/v1/chat/completions")
    async def chat_completions(asked: ChatRequest, request: Request) -> Response:
        """OpenAI's chat completions. With `stream`, the answer is sent as server-sent events as it is generated."""
        work = functools.partial(write_reply, task, served.run.predictor, asked.stops())
        pieces = served.stream(request, work, asked.row(), asked.options())
        await anext(pieces)  # an empty first piece, so that a bad request is refused before the status is sent
        about = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": served.name}
        if asked.stream:
            return StreamingResponse(_events(pieces, asked, about), media_type="text/event-stream")
        return JSONResponse(await _completion(pieces, asked, about))


async def _completion(pieces: Pieces, asked: ChatRequest, about: dict[str, Any]) -> dict[str, Any]:
    text = ""
    async for piece in pieces:
        if isinstance(piece, str):
            text += piece
        else:
            ending = piece
    message: dict[str, Any] = {"role": "assistant", "content": text}
    if ending.calls:
        message |= {"content": text or None, "tool_calls": _tool_calls(ending, asked)}
    choice = {"index": 0, "message": message, "finish_reason": ending.finish_reason, "logprobs": None}
    return {**about, "object": "chat.completion", "choices": [choice], "usage": _usage(ending)}


async def _events(pieces: Pieces, asked: ChatRequest, about: dict[str, Any]) -> AsyncIterator[str]:
    about = {**about, "object": "chat.completion.chunk"}

    def chunk(delta: dict[str, Any], finish_reason: str | None = None) -> str:
        return _event({**about, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    yield chunk({"role": "assistant", "content": ""})
    try:
        async for piece in pieces:
            if isinstance(piece, Ending):
                for index, call in enumerate(_tool_calls(piece, asked)):
                    yield chunk({"tool_calls": [{"index": index, **call}]})
                yield chunk({}, piece.finish_reason)
                if asked.stream_options.include_usage:
                    yield _event({**about, "choices": [], "usage": _usage(piece)})
            elif piece:
                yield chunk({"content": piece})
    except UserError as error:  # a limit was reached, or the server is stopping
        yield _event({"error": {"message": str(error), "type": "invalid_request_error"}})
    yield "data: [DONE]\n\n"


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _tool_calls(ending: Ending, asked: ChatRequest) -> list[dict[str, Any]]:
    calls = []
    for call in ending.calls if asked.parallel_tool_calls else ending.calls[:1]:
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
        # Mistral's templates accept only ids of nine letters and digits.
        calls.append({"id": secrets.token_hex(5)[:9], "type": "function", "function": function})
    return calls


def _usage(ending: Ending) -> dict[str, int]:
    return {
        "prompt_tokens": ending.prompt_tokens,
        "completion_tokens": ending.completion_tokens,
        "total_tokens": ending.prompt_tokens + ending.completion_tokens,
    }
