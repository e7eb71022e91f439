"""JSON answers. Errors have OpenAI's shape on every route, so that one client can read them all."""

from __future__ import annotations

from typing import Any

import pydantic_core
from starlette.responses import Response

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_LONGEST_MESSAGE = 2000


def json_response(content: Any, status: int = 200) -> Response:
    body = pydantic_core.to_json(content, inf_nan_mode="null", fallback=lambda array: array.tolist())
    headers = {"X-Content-Type-Options": "nosniff", **_HEADERS.get(status, {})}
    return Response(body, status, headers, media_type="application/json")


def error_response(message: str, status: int) -> Response:
    text = message[:_LONGEST_MESSAGE].encode(errors="replace").decode()
    error = {"message": text, "type": _TYPES.get(status, "invalid_request_error"), "param": None, "code": None}
    return json_response({"error": error}, status)
