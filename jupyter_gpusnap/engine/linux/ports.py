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
    is_tcp = connection_info.get("transport", "tcp") == "tcp"
    numbers = (port for key, port in connection_info.items() if is_tcp and key.endswith("_port"))
    return _take_those_free((connection_info["ip"], port) for port in numbers)


def keep_from_chance(numbers: Iterable[int]) -> contextlib.ExitStack:
    """Reserves those that Linux might give away. CRIU can still bind them, as it sets SO_REUSEADDR."""
    return _take_those_free(("", port) for port in numbers if port >= FIRST_RANDOM)


def _take_those_free(addresses: Iterable[tuple[str, int]]) -> contextlib.ExitStack:
    reserved = contextlib.ExitStack()
    for ip, port in addresses:
        with contextlib.suppress(OSError):  # if it matters, the relay or the load says so
            take(reserved, ip, port)
    return reserved


def take(reserved: contextlib.ExitStack, ip: str, port: int = 0) -> int:
    """Reserves it, or without one a free port."""
    holder = reserved.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((ip, port))
    return int(holder.getsockname()[1])
