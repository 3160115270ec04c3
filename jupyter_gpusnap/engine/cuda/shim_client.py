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
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from ...errors import GpuSnapError
from ...own_code import memory_file
from ..linux import borrowed_thread, loaded_code, procfs
from . import fingerprints
from .fingerprints import PIECE_BYTES, Fingerprints
from .libcuda import DriverError

KERNEL = 0  # as an owner; its children count from 1
_LANES = 16  # each has a connection, a thread, and its own piece of the buffer
_PATIENCE = 120
_MAX_GPUS = 16
_REQUEST, _REPLY, _REPORT = struct.Struct("<4Q"), struct.Struct("<3Q"), struct.Struct("<4Q")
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
    owner: int = KERNEL  # the process whose addresses they are


@dataclass(frozen=True)
class Report:
    bytes: int
    gpus: int
    flags: Flag
    owner: int  # of a child, once it listens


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
    size, gpus, flags, owner = _REPORT.unpack(procfs.read_memory(pid, address, _REPORT.size))
    return Report(size, gpus, Flag(flags), owner)


def symbol(pid: int, name: str) -> int | None:
    """Its address in that process's shim, if it has one."""
    shim = loaded_code.find(pid, "/libgpusnap.so")
    return shim.symbol(name) if shim else None


def report_of_child(pid: int) -> Report | None:
    with contextlib.suppress(OSError, struct.error):  # it has ended
        if address := symbol(pid, "gpusnap_report"):
            return report(pid, address)
    return None


def make_listen(pid: int, restore_thread: int, path: str, owner: int) -> None:
    """Start the shim's service in a child. The driver's own thread does it: that is idle, and not the program's."""
    if (place := symbol(pid, "gpusnap_socket")) and (function := symbol(pid, "gpusnap_listen")):
        procfs.write_memory(pid, place, struct.pack("107sx", os.fsencode(path)))
        with borrowed_thread.borrow(restore_thread) as thread:
            thread.call(function, owner)


@functools.lru_cache(maxsize=2)  # a save asks for the same thousands again and again, while the kernel stands still
def pieces_of(spans: tuple[Span, ...]) -> tuple[Span, ...]:
    return tuple(
        Span(span.address + start, min(PIECE_BYTES, span.size - start), span.owner)
        for span in spans
        for start in range(0, span.size, PIECE_BYTES)
    )


class Connection:
    """To the shims at these paths, by owner. Once it is closed, nothing of it is left there for a dump to meet."""

    def __init__(self, paths: Mapping[int, str], patience: int, lanes: int = 1) -> None:
        self._lanes: dict[int, list[socket.socket]] = {owner: [] for owner in paths}
        try:
            for owner in list(paths) * lanes:
                self._lanes[owner].append(lane := socket.socket(socket.AF_UNIX))
                lane.connect(paths[owner])
                # Not settimeout, with which each call would be a poll and then the call.
                lane.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", patience, 0))
        except BaseException:
            self.close()
            raise

    def reaches(self, span: Span) -> bool:
        """A child may have been killed, or left out of a load."""
        return span.owner in self._lanes

    def prepare(self) -> None:
        """For fingerprints. The processes must be running."""
        self._ask_each(_Verb.PREPARE)

    def export(self, block: Span) -> int:
        """A descriptor of its memory. The process may be running."""
        if self.reaches(block) and (received := self._ask(block.owner, _Verb.HOLD, block.address, block.size)[2]):
            return received[0]
        raise DriverError("no descriptor is to be had")

    def close(self) -> None:
        for lanes in self._lanes.values():
            for lane in lanes:
                with contextlib.suppress(OSError):
                    lane.shutdown(socket.SHUT_WR)
            with contextlib.suppress(OSError):
                for lane in lanes:
                    while lane.recv(_REPLY.size):
                        pass
            for lane in lanes:
                lane.close()

    def _ask_each(self, verb: _Verb, size: int = 0, descriptors: Sequence[int] = ()) -> None:
        for owner in self._lanes:
            self._ask(owner, verb, size=size, descriptors=descriptors)

    def _ask(
        self,
        owner: int,
        verb: _Verb,
        address: int = 0,
        size: int = 0,
        offset: int = 0,
        descriptors: Sequence[int] = (),
        lane: int = 0,
    ) -> tuple[int, int, list[int]]:
        try:
            socket.send_fds(self._lanes[owner][lane], [_REQUEST.pack(verb, address, size, offset)], descriptors)
            reply, received, *_ = socket.recv_fds(self._lanes[owner][lane], _REPLY.size, 1)
            result, address, size = _REPLY.unpack(reply)
        except (OSError, struct.error):
            who = "The kernel" if owner == KERNEL else "A child of the kernel"
            raise GpuSnapError(
                "gpu_failed",
                f"{who} ended or hung while its GPU memory was being copied.",
                "Look for Xid errors in `dmesg`. If it happens again, set c.GpuSnapApp.fast_memory = False.",
            ) from None
        if result:
            raise DriverError(_ERRORS.get(result, f"CUDA error {result}"))
        return address, size, received


class Session(Connection):
    """Only inside `Cuda.shim_alone` for each. They all share the one buffer."""

    def __init__(self, paths: Mapping[int, str]) -> None:
        super().__init__(paths, _PATIENCE, _LANES)
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as cleanup:
            undo.callback(self.close)
            cleanup.callback(os.close, shared := memory_file("gpusnap"))
            os.ftruncate(shared, _LANES * PIECE_BYTES)
            self._buffer = memoryview(mmap.mmap(shared, 0))
            self._ask_each(_Verb.OPEN, len(self._buffer), [shared])
            undo.pop_all()

    def plan(self, has_plan: bool) -> Plan:
        if not has_plan:
            found = (Span(*self._ask(KERNEL, _Verb.BLOCK, offset=index)[:2]) for index in itertools.count())
            return Plan(tuple(sorted(itertools.takewhile(lambda block: block.size, found))))
        where: dict[Span, tuple[str, int]] = {}
        for owner in self._lanes:
            count, start = self._ask(owner, _Verb.PLAN)[1], _MAX_GPUS * _GPU.size
            gpus = [(f"GPU-{uuid.UUID(bytes=name)}", free) for name, free in _GPU.iter_unpack(self._buffer[:start])]
            places = _PLACE.iter_unpack(self._buffer[start:][: count * _PLACE.size])
            where |= {Span(address, size, owner): gpus[gpu] for address, size, gpu in places}
        return Plan(tuple(where), {block: name for block, (name, _) in where.items()}, dict(where.values()))

    def zero(self, spans: Sequence[Span]) -> None:
        """Each lies within a block."""
        for owner, own in self._by_owner(spans):
            self._write(b"".join(_SPAN.pack(span.address, span.size) for span in own))
            self._ask(owner, _Verb.ZERO, size=len(own))

    def fingerprint(self, pieces: Sequence[Span], seed: bytes) -> Fingerprints | None:
        """None where the GPU has no room for that, or the driver cannot compile it or gets it wrong."""
        key, found = fingerprints.key_of(seed), dict[tuple[int, int], bytes]()
        for owner, own in self._by_owner(pieces):
            self._write(key + b"".join(_PIECE.pack(piece.address, piece.size, b"") for piece in own))
            try:
                self._ask(owner, _Verb.FINGERPRINT, size=len(own))
            except DriverError:
                return None
            answers = _PIECE.iter_unpack(self._buffer[len(key) :][: len(own) * _PIECE.size])
            found |= {(owner, address): value for address, _, value in answers}
        return Fingerprints(seed, tuple(found.get((piece.owner, piece.address), b"") for piece in pieces))

    def _by_owner(self, spans: Sequence[Span]) -> Iterator[tuple[int, list[Span]]]:
        for owner in self._lanes:
            if own := [span for span in spans if span.owner == owner]:
                yield owner, own

    def _write(self, data: bytes) -> None:
        self._buffer[: len(data)] = data

    def copy_out(self, pieces: Sequence[Span], numbers: Sequence[int], take: Visit) -> None:
        def move(lane: int, number: int, place: memoryview) -> None:
            self._copy(_Verb.COPY_OUT, pieces[number], lane)
            take(number, place)

        self._in_lanes(pieces, numbers, move)

    def copy_in(self, pieces: Sequence[Span], numbers: Sequence[int], fill: Visit) -> None:
        def move(lane: int, number: int, place: memoryview) -> None:
            fill(number, place)
            self._copy(_Verb.COPY_IN, pieces[number], lane)

        self._in_lanes(pieces, numbers, move)

    def _copy(self, verb: _Verb, piece: Span, lane: int) -> None:
        self._ask(piece.owner, verb, piece.address, piece.size, lane * PIECE_BYTES, lane=lane)

    def release(self) -> None:
        """Give up the memory behind every block, keeping the addresses."""
        self._ask_each(_Verb.RELEASE)

    def take(self, block: Span, descriptor: int) -> None:
        """Put a copy of that exported memory behind a block."""
        if self.reaches(block):
            self._ask(block.owner, _Verb.TAKE, block.address, descriptors=[descriptor])

    def recreate(self) -> None:
        """Put zeroed memory behind every other."""
        self._ask_each(_Verb.RECREATE)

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
