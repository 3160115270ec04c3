"""The sockets in a dump."""

from __future__ import annotations

import os
import socket
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path

from .images import Image, parse

IMAGE = "files.img"
_INET, _UNIX = 4, 5  # fd_types in fdinfo.proto
_ESTABLISHED, _CLOSE, _LISTEN = 1, 7, 10
_EXTERNAL, _SHUT_BOTH = 1, 3  # USK_EXTERN in CRIU's sk-unix.c; sk_shutdown in sk-opts.proto


@dataclass(frozen=True)
class Port:
    """Of a TCP listener or a UDP socket."""

    type: int
    number: int
    connected: bool


@dataclass(frozen=True)
class Name:
    """Of a Unix socket."""

    handle: int
    name: bytes
    folder: bytes  # that a relative name is in
    deleted: bool
    outside: bool  # the socket is another program's, and is not restored
    hung_up: bool  # it is a connection with such a one, and is restored without a name


def listening(image: bytes) -> set[int]:
    """The ports of the TCP listeners."""
    return {e.isk.src_port for e in parse(image, "File") if e.type == _INET and e.isk.state == _LISTEN}


def read(folder: Path) -> tuple[list[Port], list[Name]]:
    entries = Image(folder / IMAGE, "File").entries
    inet, unix = [e.isk for e in entries if e.type == _INET], {e.id: e.usk for e in entries if e.type == _UNIX}
    bound = [s for s in inet if s.src_port and (s.state == _LISTEN or s.type == socket.SOCK_DGRAM)]
    outside = {s.ino for s in unix.values() if s.uflags & _EXTERNAL}
    return [Port(s.type, s.src_port, bool(s.dst_port)) for s in bound], [
        Name(n, s.name, s.name_dir, s.deleted, s.ino in outside, s.peer in outside and s.type != socket.SOCK_DGRAM)
        for n, s in unix.items()
        if s.name
    ]


def write(folder: Path, ports: Mapping[tuple[int, int], int], names: Mapping[int, bytes], private: str) -> None:
    """Move ports, by type and number, and give new absolute names, by handle.

    Those in the `private` folder get their files back, if a cleaner had removed them.
    Each connection with another program's Unix socket is made to look as it would had that hung up.
    """
    image = Image(folder / IMAGE, "File")
    outside = {e.usk.ino for e in image.entries if e.type == _UNIX and e.usk.uflags & _EXTERNAL}
    image.entries = [e for e in image.entries if e.type != _UNIX or e.usk.ino not in outside]
    for entry in image.entries:
        inet, unix = entry.isk, entry.usk
        if entry.type == _INET and inet.src_port and (inet.state == _LISTEN or inet.type == socket.SOCK_DGRAM):
            inet.src_port = ports.get((inet.type, inet.src_port), inet.src_port)
            if inet.dst_port and inet.src_addr == inet.dst_addr:
                inet.dst_port = ports.get((inet.type, inet.dst_port), inet.dst_port)
        if entry.id in names:
            unix.name = names[entry.id]
            unix.ClearField("name_dir")
            if unix.deleted and unix.name.startswith(os.fsencode(private)):
                unix.deleted = False
                unix.ClearField("file_perms")
        if entry.type == _UNIX and unix.peer in outside:
            unix.peer = 0
            if unix.type == socket.SOCK_DGRAM:
                unix.state = _CLOSE
            else:
                unix.state, unix.shutdown, unix.name = _ESTABLISHED, _SHUT_BOTH, b""
    image.write()


def disconnect(folder: Path, inodes: Container[int]) -> None:
    """These TCP sockets are restored as if new, but with their options and their places in epoll sets."""
    image = Image(folder / IMAGE, "File")
    for inet in (entry.isk for entry in image.entries if entry.type == _INET and entry.isk.ino in inodes):
        inet.state, inet.src_port, inet.dst_port = _CLOSE, 0, 0
        inet.ClearField("shutdown")
    image.write()
