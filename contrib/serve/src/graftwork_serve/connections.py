"""Protection from stalled clients: connections have deadlines, and are closed when memory or file handles run short."""

from __future__ import annotations

import asyncio
import os
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from graftwork_serve import guard
from graftwork_serve.limits import Limits

HEADER_SECONDS = 10.0
READING_SECONDS = 30.0
_MAX_CONNECTIONS = 4096


def max_connections() -> int:
    """Stay below the limit on file handles, since a server that has none left cannot accept anybody."""
    handles = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return _MAX_CONNECTIONS if handles < 0 else min(_MAX_CONNECTIONS, handles * 3 // 4)


class Arrivals:
    """The connections whose request is still arriving, ordered from the longest silent to the most recent."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._max_connections = limits, max_connections()
        self._received: dict[Connection, int] = {}
        self._bytes = 0

    def add(self, connection: Connection, new_bytes: int) -> None:
        before = self._received.pop(connection, 0)
        new_bytes = min(new_bytes, self._limits.body - before)  # the guard buffers no more than this
        self._received[connection] = before + new_bytes
        self._bytes += new_bytes
        if len(connection.connections) > self._max_connections:
            next(iter(self._received)).close()
        while self._bytes > self._limits.all_bodies:
            next(each for each, received in self._received.items() if received).close()

    def remove(self, connection: Connection) -> None:
        self._bytes -= self._received.pop(connection, 0)


class Connection(H11Protocol):
    """Adds deadlines. uvicorn alone would wait forever for the end of a header, or for a client to read its answer."""

    def __init__(self, *arguments: Any, arrivals: Arrivals, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._arrivals = arrivals
        self._stage: object = None
        self._sending_deadline: asyncio.TimerHandle | None = None
        self._reading_deadline: asyncio.TimerHandle | None = None

    def close(self) -> None:
        self._arrivals.remove(self)
        self.connections.discard(self)
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # The rest of a body that was already refused is not kept, so it takes no room.
        self._watch(0 if self.conn.our_state is h11.DONE else len(data))

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._arrivals.remove(self)
        self._watch()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._reading_deadline = self.loop.call_later(READING_SECONDS, self.close)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._reading_deadline)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._arrivals.remove(self)
        _cancel(self._sending_deadline)
        _cancel(self._reading_deadline)

    def _watch(self, new_bytes: int = 0) -> None:
        # The guard answers a late body with 408, a moment before this deadline.
        allowed: dict[object, float] = {h11.IDLE: HEADER_SECONDS, h11.SEND_BODY: guard.BODY_SECONDS + 1}
        seconds = None if self.transport.is_closing() else allowed.get(self.conn.their_state)
        stage = (self.cycle, self.conn.their_state)
        if stage != self._stage:
            self._stage = stage
            _cancel(self._sending_deadline)
            if seconds is not None:
                # Not `self.close`, which would discard any part of the last answer that the client has not read.
                self._sending_deadline = self.loop.call_later(seconds, self.transport.close)
        if seconds is None:
            self._arrivals.remove(self)
        else:
            self._arrivals.add(self, new_bytes)


def _cancel(deadline: asyncio.TimerHandle | None) -> None:
    if deadline is not None:
        deadline.cancel()
