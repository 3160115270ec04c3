"""The supervisor's end of the shim, whose source is in shim/: copying GPU memory through a shared buffer."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import mmap
import os
import socket
import struct
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from ...errors import GpuSnapError
from ...own_code import memory_file
from ..linux import procfs
from . import fingerprints
from .fingerprints import PIECE_BYTES, Fingerprints
from .libcuda import DriverError

_LANES = 16  # each has a connection, a thread, and its own piece of the buffer
_PATIENCE = 120
_MAX_GPUS = 16
_REQUEST, _REPLY, _REPORT = struct.Struct("<4Q"), struct.Struct("<3Q"), struct.Struct("<3Q")
# In the buffer.
_GPU, _PLACE, _SPAN = struct.Struct("<16sQ"), struct.Struct("<3Q"), struct.Struct("<2Q")
_PIECE = struct.Struct(f"<2Q{fingerprints.SIZE}s")
_ERRORS = {2: "CUDA_ERROR_OUT_OF_MEMORY"}


class _Verb(enum.IntEnum):
    OPEN = 0
    BLOCK = 1
    COPY_OUT = 2
    COPY_IN = 3
    RELEASE = 4
    RECREATE = 5
    PLAN = 6
    ZERO = 7
    FINGERPRINT = 8
    HOLD = 9
    TAKE = 10
    PREPARE = 11


class Flag(enum.IntFlag):
    UNSUITABLE = 1
    HAS_PLAN = 2  # and the verbs after it. The shim in a snapshot of 0.1.0 has BLOCK instead
    SEVERAL_GPUS = 4
    MULTICAST = 8


@dataclass(frozen=True, order=True)
class Span:
    """Addresses on the GPU."""

    address: int
    size: int


@dataclass(frozen=True)
class Report:
    bytes: int
    gpus: int
    flags: Flag


@dataclass(frozen=True)
class Plan:
    """What the shim will give up. The first shim does not say where that is."""

    blocks: tuple[Span, ...]
    gpus: dict[Span, str] = field(default_factory=dict)
    free_bytes: dict[str, int] = field(default_factory=dict)  # by UUID


# Is given a piece's number, and the buffer that holds it or is to.
Visit = Callable[[int, memoryview], None]


def report(pid: int, address: int) -> Report:
    """Read from the kernel's memory, which works whatever the kernel is doing."""
    size, gpus, flags = _REPORT.unpack(procfs.read_memory(pid, address, _REPORT.size))
    return Report(size, gpus, Flag(flags))


@functools.lru_cache(maxsize=2)  # a save asks for the same thousands again and again, while the kernel stands still
def pieces_of(spans: tuple[Span, ...]) -> tuple[Span, ...]:
    return tuple(
        Span(span.address + start, min(PIECE_BYTES, span.size - start))
        for span in spans
        for start in range(0, span.size, PIECE_BYTES)
    )


class Connection:
    """Once it is closed, nothing of it is left in the kernel for a dump to meet."""

    def __init__(self, path: str, patience: int, lanes: int = 1) -> None:
        self._lanes: list[socket.socket] = []
        try:
            for _ in range(lanes):
                self._lanes.append(lane := socket.socket(socket.AF_UNIX))
                lane.connect(path)
                # Not settimeout, with which each call would be a poll and then the call.
                lane.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", patience, 0))
        except BaseException:
            self.close()
            raise

    def prepare(self) -> None:
        """For fingerprints. The kernel must be running."""
        self._ask(0, _Verb.PREPARE)

    def export(self, block: Span) -> int:
        """A descriptor of its memory. The kernel may be running."""
        if received := self._ask(0, _Verb.HOLD, block.address, block.size)[2]:
            return received[0]
        raise DriverError("no descriptor is left")

    def close(self) -> None:
        for lane in self._lanes:
            with contextlib.suppress(OSError):
                lane.shutdown(socket.SHUT_WR)
        with contextlib.suppress(OSError):
            for lane in self._lanes:
                while lane.recv(_REPLY.size):
                    pass
        for lane in self._lanes:
            lane.close()

    def _ask(
        self, lane: int, verb: _Verb, address: int = 0, size: int = 0, offset: int = 0, descriptors: Sequence[int] = ()
    ) -> tuple[int, int, list[int]]:
        try:
            socket.send_fds(self._lanes[lane], [_REQUEST.pack(verb, address, size, offset)], descriptors)
            reply, received, *_ = socket.recv_fds(self._lanes[lane], _REPLY.size, 1)
            result, address, size = _REPLY.unpack(reply)
        except (OSError, struct.error):
            raise GpuSnapError(
                "gpu_failed",
                "The kernel ended or hung while its GPU memory was being copied.",
                "Look for Xid errors in `dmesg`. If it happens again, set c.GpuSnapApp.fast_memory = False.",
            ) from None
        if result:
            raise DriverError(_ERRORS.get(result, f"CUDA error {result}"))
        return address, size, received


class Session(Connection):
    """Only inside `Cuda.shim_alone`."""

    def __init__(self, path: str) -> None:
        super().__init__(path, _PATIENCE, _LANES)
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as cleanup:
            undo.callback(self.close)
            cleanup.callback(os.close, shared := memory_file("gpusnap"))
            os.ftruncate(shared, _LANES * PIECE_BYTES)
            self._buffer = memoryview(mmap.mmap(shared, 0))
            self._ask(0, _Verb.OPEN, size=len(self._buffer), descriptors=[shared])
            undo.pop_all()

    def plan(self, flags: Flag) -> Plan:
        if Flag.HAS_PLAN not in flags:
            found = (Span(*self._ask(0, _Verb.BLOCK, offset=index)[:2]) for index in itertools.count())
            return Plan(tuple(sorted(itertools.takewhile(lambda block: block.size, found))))
        count, start = self._ask(0, _Verb.PLAN)[1], _MAX_GPUS * _GPU.size
        gpus = [(f"GPU-{uuid.UUID(bytes=name)}", free) for name, free in _GPU.iter_unpack(self._buffer[:start])]
        places = _PLACE.iter_unpack(self._buffer[start:][: count * _PLACE.size])
        where = {Span(address, size): gpus[gpu] for address, size, gpu in places}
        return Plan(tuple(where), {block: name for block, (name, _) in where.items()}, dict(where.values()))

    def zero(self, spans: Sequence[Span]) -> None:
        """Each lies within a block."""
        if spans:
            self._write(b"".join(_SPAN.pack(span.address, span.size) for span in spans))
            self._ask(0, _Verb.ZERO, size=len(spans))

    def fingerprint(self, pieces: Sequence[Span], seed: bytes) -> Fingerprints | None:
        """None where the GPU has no room for that, or the driver cannot compile it or gets it wrong."""
        key = fingerprints.key_of(seed)
        self._write(key + b"".join(_PIECE.pack(piece.address, piece.size, b"") for piece in pieces))
        try:
            self._ask(0, _Verb.FINGERPRINT, size=len(pieces))
        except DriverError:
            return None
        found = _PIECE.iter_unpack(self._buffer[len(key) :][: len(pieces) * _PIECE.size])
        return Fingerprints(seed, tuple(value for _, _, value in found))

    def _write(self, data: bytes) -> None:
        self._buffer[: len(data)] = data

    def copy_out(self, pieces: Sequence[Span], numbers: Sequence[int], take: Visit) -> None:
        def move(lane: int, number: int, place: memoryview) -> None:
            self._ask(lane, _Verb.COPY_OUT, pieces[number].address, len(place), lane * PIECE_BYTES)
            take(number, place)

        self._in_lanes(pieces, numbers, move)

    def copy_in(self, pieces: Sequence[Span], numbers: Sequence[int], fill: Visit) -> None:
        def move(lane: int, number: int, place: memoryview) -> None:
            fill(number, place)
            self._ask(lane, _Verb.COPY_IN, pieces[number].address, len(place), lane * PIECE_BYTES)

        self._in_lanes(pieces, numbers, move)

    def release(self) -> None:
        """Give up the memory behind every block, keeping the addresses."""
        self._ask(0, _Verb.RELEASE)

    def take(self, block: Span, descriptor: int) -> None:
        """Put a copy of that exported memory behind a block."""
        self._ask(0, _Verb.TAKE, block.address, descriptors=[descriptor])

    def recreate(self) -> None:
        """Put zeroed memory behind every other."""
        self._ask(0, _Verb.RECREATE)

    def _in_lanes(
        self, pieces: Sequence[Span], numbers: Sequence[int], move: Callable[[int, int, memoryview], None]
    ) -> None:
        waiting = list(reversed(numbers))

        def work(lane: int) -> None:
            try:
                for number in iter(lambda: _pop(waiting), None):
                    move(lane, number, self._buffer[lane * PIECE_BYTES :][: pieces[number].size])
            finally:
                waiting.clear()  # after a failure, the others stop too

        with ThreadPoolExecutor(_LANES) as pool:
            list(pool.map(work, range(_LANES)))


def _pop(numbers: list[int]) -> int | None:
    with contextlib.suppress(IndexError):
        return numbers.pop()
    return None
