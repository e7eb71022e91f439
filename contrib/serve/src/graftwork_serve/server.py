"""uvicorn, changed to shut down within the grace time and to exit like other graftwork commands."""

from __future__ import annotations

import asyncio
import functools
import os
import socket
import threading
from types import FrameType
from typing import Any

import uvicorn
from fastapi import FastAPI

from graftwork_serve.connections import Arrivals, Connection
from graftwork_serve.service import BaseService

# Fractions of the grace time. The remainder after the last one is left for Python to exit.
_REFUSE_AT, _DISCONNECT_AT, _KILL_AT = 0.5, 0.55, 0.9


class Server(uvicorn.Server):
    """`run` returns after a signal, whose number is then `signal`."""

    def __init__(self, app: FastAPI, service: BaseService, grace: float) -> None:
        protocol: Any = functools.partial(Connection, arrivals=Arrivals(service.limits))
        quiet: dict[str, Any] = {"log_config": None, "access_log": False, "server_header": False}
        super().__init__(uvicorn.Config(app, http=protocol, lifespan="off", ws="none", proxy_headers=False, **quiet))
        self._service, self._grace = service, grace
        self._killer = threading.Timer(_KILL_AT * grace, self._kill)
        self.signal = 0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.signal:
            self._kill()
        self.signal, self.should_exit = sig, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn closes the port and waits for the requests in flight. This bounds the wait."""
        if self.signal:
            self._killer.start()
        loop = asyncio.get_running_loop()
        message = "The server is shutting down. Try again when it is back."
        loop.call_later(_REFUSE_AT * self._grace, self._service.batcher.refuse_all, message, 503)
        loop.call_later(_DISCONNECT_AT * self._grace, self._disconnect_all)
        await super().shutdown(sockets)

    def confirm_stopped(self) -> None:
        """To be called once the model's threads have ended too. Otherwise the process is ended by force."""
        self._killer.cancel()

    def _disconnect_all(self) -> None:
        for connection in list(self.server_state.connections):
            assert isinstance(connection, Connection)
            connection.close()

    def _kill(self) -> None:
        """A thread that is inside one long operation cannot be stopped, and Python would wait for it."""
        os._exit(128 + self.signal)
