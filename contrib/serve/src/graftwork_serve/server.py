"""uvicorn, ending as other graftwork commands do."""

from __future__ import annotations

import signal
import socket
from types import FrameType

import uvicorn
from fastapi import FastAPI

from graftwork import Interrupted


def make_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_config=None, access_log=False, proxy_headers=False, server_header=False
    )
    return uvicorn.Server(config)


def run_server(app: FastAPI, listener: socket.socket) -> None:
    """Until a signal; the requests in flight are answered first."""
    server, received = make_server(app), []

    def stop(number: int, _: FrameType | None) -> None:  # uvicorn passes the signal on when it has finished
        received.append(number)
        server.should_exit = True

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        server.run([listener])
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        raise Interrupted(received[0])
