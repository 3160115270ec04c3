"""Keeping a kernel's ports from other programs while nothing listens on them."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterable, Mapping
from typing import Any

FIRST_RANDOM = 32768  # Linux gives those from here on to programs that ask for any port


def reserve(connection_info: Mapping[str, Any]) -> contextlib.ExitStack:
    """Bound without listening, so that Linux gives them to nobody else and the relay can still bind them.

    Every starting ipykernel listens on a random port for a moment. If that were one of these, the relay could not
    bind it, and a client that met the wrong socket there would never reconnect.
    """
    reserved = contextlib.ExitStack()
    for key, port in connection_info.items():
        if key.endswith("_port") and connection_info.get("transport", "tcp") == "tcp":
            with contextlib.suppress(OSError):  # if it matters, the relay says so
                take(reserved, connection_info["ip"], port)
    return reserved


def keep_from_chance(numbers: Iterable[int]) -> contextlib.ExitStack:
    """Reserves those that Linux might give away. CRIU can still bind them, as it sets SO_REUSEADDR."""
    reserved = contextlib.ExitStack()
    for port in numbers:
        if port >= FIRST_RANDOM:
            with contextlib.suppress(OSError):  # if it is still taken at the load, that says so
                take(reserved, "", port)
    return reserved


def take(reserved: contextlib.ExitStack, ip: str, port: int = 0) -> int:
    """Reserves it, or without one a free port."""
    holder = reserved.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((ip, port))
    return int(holder.getsockname()[1])
