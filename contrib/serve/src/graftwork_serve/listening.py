"""The server's socket."""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
from typing import Any, NamedTuple

from graftwork import UserError


class Address(NamedTuple):
    family: socket.AddressFamily
    ip: str
    where: tuple[Any, ...]


def resolve(host: str, port: int) -> Address:
    """Resolve the host only once, so that the address we check is the one we bind. IPv4 is preferred."""
    try:
        found = socket.getaddrinfo(host.strip("[]") or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise UserError(f"--host {host}: this is not an address. Give a local one, such as 127.0.0.1.") from error
    family, *_, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return Address(family, str(where[0]), where)


def is_loopback(ip: str) -> bool:
    try:
        return ipaddress.ip_address(ip).is_loopback
    except ValueError:
        return False


def listen(address: Address) -> socket.socket:
    both_families = address.ip == "::" and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(address.where, family=address.family, dualstack_ipv6=both_families)
    except OSError as error:
        port = address.where[1]
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"--port {port}: it is in use. Choose another, or 0 for any that is free.") from None
        cause = os.strerror(error.errno or 0)
        raise UserError(f"Cannot listen on {address.ip}:{port} ({cause}). Check --host and --port.") from error
    # Connections inherit this. With Nagle's algorithm on, each answer takes 40 ms more.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    ip, port, *_ = listener.getsockname()
    return f"http://[{ip}]:{port}" if ":" in ip else f"http://{ip}:{port}"
