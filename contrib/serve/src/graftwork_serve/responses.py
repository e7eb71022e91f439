"""JSON answers. Errors have OpenAI's shape on every route, so that one client can read them all."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

import pydantic_core
from starlette.responses import Response, StreamingResponse

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MAX_MESSAGE_LENGTH = 2000
_PIECE_BYTES = 2**18


def to_json(content: Any) -> bytes:
    return pydantic_core.to_json(content, inf_nan_mode="null", fallback=lambda array: array.tolist())


def json_response(content: Any, status: int = 200) -> Response:
    return response_of([to_json(content)], "application/json", status)


def response_of(parts: list[bytes], media_type: str, status: int = 200) -> Response:
    """Send a large answer in pieces, so that it is never copied and a slow reader is not taken for a stalled one."""
    length = sum(len(part) for part in parts)
    headers = {"X-Content-Type-Options": "nosniff", "Content-Length": str(length), **_HEADERS.get(status, {})}
    if length <= _PIECE_BYTES:
        return Response(b"".join(parts), status, headers, media_type)
    return StreamingResponse(_pieces(parts), status, headers, media_type)


async def _pieces(parts: list[bytes]) -> AsyncIterator[bytes]:
    for part in parts:
        for start in range(0, len(part), _PIECE_BYTES):
            yield part[start : start + _PIECE_BYTES]


def error_response(message: str, status: int) -> Response:
    text = message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
    error = {"message": text, "type": _TYPES.get(status, "invalid_request_error"), "param": None, "code": None}
    return json_response({"error": error}, status)
