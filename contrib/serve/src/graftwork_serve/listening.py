"""The server's socket."""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
from dataclasses import dataclass
from typing import Any

from graftwork import UserError


@dataclass(frozen=True)
class Address:
    family: socket.AddressFamily
    where: tuple[Any, ...]

    @property
    def ip(self) -> str:
        return str(self.where[0])


def resolve(host: str, port: int) -> Address:
    """Once, so that the address which is judged is the one which is bound. IPv4 comes first."""
    try:
        found = socket.getaddrinfo(host.strip("[]") or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise UserError(f"--host {host}: this is no address. Give one of this machine's, such as 127.0.0.1.") from error
    family, *_, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return Address(family, where)


def is_loopback(ip: str) -> bool:
    try:
        return ipaddress.ip_address(ip).is_loopback
    except ValueError:
        return False


def listen(address: Address) -> socket.socket:
    # asyncio turns Nagle's algorithm off only where the protocol is named. With it on, each answer takes 40 ms more.
    listener = socket.socket(address.family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        if os.name != "nt":  # there it would allow taking a port that is in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address.where)
        listener.listen()
    except OSError as error:
        listener.close()
        port = address.where[1]
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"--port {port}: it is in use. Choose another, or 0 for any that is free.") from None
        raise UserError(f"Cannot listen on {address.ip}:{port} ({error.strerror}). Check --host and --port.") from error
    return listener


def url_of(listener: socket.socket) -> str:
    ip, port, *_ = listener.getsockname()
    return f"http://[{ip}]:{port}" if ":" in ip else f"http://{ip}:{port}"
