"""Middleware that checks the API key, the host, and the size and format of the body before any route runs."""

from __future__ import annotations

import asyncio
import hmac
import re

import pydantic_core
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graftwork_serve.limits import Limits, Refusal
from graftwork_serve.listening import is_loopback
from graftwork_serve.responses import error_response

BODY_SECONDS = 30.0
FORM_ROUTE = "/v1/audio/transcriptions"
"""The one route whose body is not JSON."""
_SMALL_BODY = 8192
"""Bodies up to this many bytes are always admitted, so large ones cannot crowd them out. The queue limits them."""
_WITHOUT_KEY = ("/health", "/docs", "/openapi.json")


class Guard:
    def __init__(self, app: ASGIApp, limits: Limits, api_key: str | None, local_only: bool) -> None:
        self._app, self._limits, self._key, self._local_only = app, limits, api_key, local_only
        self._bytes_in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, body = Headers(scope=scope), b""
        try:
            self._authorise(scope["path"], headers)
            if scope["method"] == "POST":
                body = await self._checked_body(scope["path"], headers, receive)
                receive = _replaying(body, receive)
        except Refusal as refusal:
            return await error_response(str(refusal), refusal.status)(scope, receive, send)
        self._bytes_in_flight += len(body)
        try:
            await self._app(scope, receive, send)
        finally:
            self._bytes_in_flight -= len(body)

    def _authorise(self, path: str, headers: Headers) -> None:
        # DNS rebinding: a web page can point its own domain at 127.0.0.1, and then read a server that trusts loopback.
        host = re.sub(r":\d+$", "", headers.get("host", "localhost")).strip("[]").lower()
        if self._local_only and host != "localhost" and not is_loopback(host):
            raise Refusal("Without an API key, this server answers only as localhost or a loopback address.", 403)
        if self._key and path not in _WITHOUT_KEY:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode(), self._key.encode()):
                raise Refusal("The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.", 401)

    async def _checked_body(self, path: str, headers: Headers, receive: Receive) -> bytes:
        body = await self._read(int(headers.get("content-length", 0)), receive)
        if len(body) > _SMALL_BODY and self._bytes_in_flight + len(body) > self._limits.all_bodies:
            raise Refusal("Too many large requests are in flight. Try again shortly.", 429)
        if path == FORM_ROUTE:
            if "origin" in headers and not self._key:  # a browser lets any page post a form to any server
                raise Refusal("Without an API key, this route does not answer web pages.", 403)
            return body
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal("The body must be JSON, sent with `Content-Type: application/json`.")
        body = body.removeprefix(b"\xef\xbb\xbf")
        try:
            # Python's own parser would accept NaN, half a surrogate pair, and nesting that overflows the stack.
            pydantic_core.from_json(body, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise Refusal(f"The body is not valid JSON in UTF-8: {error}.") from error
        return body

    async def _read(self, declared: int, receive: Receive) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while max(declared, len(body)) <= self._limits.body:
                    message = await receive()
                    body += message.get("body", b"")
                    if message["type"] == "http.disconnect":
                        raise Refusal("The client closed the connection.", 400)
                    if not message.get("more_body") and len(body) <= self._limits.body:
                        return bytes(body)
        except TimeoutError:
            raise Refusal(f"The body did not arrive in {BODY_SECONDS:g} seconds.", 408) from None
        raise Refusal(f"The body is over the limit of {self._limits.body:,} bytes. Send less at a time.", 413)


def _replaying(body: bytes, receive: Receive) -> Receive:
    """A `receive` function that first returns the body that the guard has already read."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again
