"""Files as lists of checksummed chunks, each stored once.

A snapshot's folder holds a hard link to every chunk that it needs, and so does a shared pool. The
file system's link count is therefore the reference count: no removal can take a chunk from a
snapshot, not even from one that is still being written.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import mmap
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import xxhash

CHUNK_BYTES = 4 * 2**20
ZERO = ""  # stands for the digest of a chunk of zeros, which is not stored
# How much of a snapshot is new shows only as it is written, and the notebook's own writes must not fail meanwhile.
_LEFT_FREE = 128 * 2**20

Extent = tuple[str, int]  # digest, length
Advance = Callable[[int], None]
T = TypeVar("T")

_buffers = threading.local()


class BadChunk(Exception):
    pass


def digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def even_lengths(size: int) -> list[int]:
    return [min(CHUNK_BYTES, size - start) for start in range(0, size, CHUNK_BYTES)]


def spans(lengths: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Offset and length of each piece."""
    offset = 0
    for length in lengths:
        yield offset, length
        offset += length


def in_parallel(work: Callable[..., T], items: Sequence[tuple[object, ...]]) -> list[T]:
    if len(items) < 2:
        return [work(*item) for item in items]
    # More threads than cores: most of them wait for the disk.
    pool = ThreadPoolExecutor(min(16, 2 * (os.cpu_count() or 1) + 2))
    try:
        return list(pool.map(lambda item: work(*item), items))
    finally:
        pool.shutdown(cancel_futures=True)


def read_at(fd: int, offset: int, length: int, slot: str = "data") -> memoryview:
    """Read into a buffer of this thread's, which is valid until its next read with the same slot."""
    buffer = getattr(_buffers, slot, None)
    if buffer is None or len(buffer) < length:
        # Not from malloc, which would keep the memory long after the thread has ended.
        buffer = mmap.mmap(-1, max(length, CHUNK_BYTES), mmap.MAP_PRIVATE)
        setattr(_buffers, slot, buffer)
    return _read_into(fd, offset, memoryview(buffer)[:length])


def _read_into(fd: int, offset: int, view: memoryview) -> memoryview:
    done = 0
    while done < len(view) and (count := os.preadv(fd, [view[done:]], offset + done)):
        done += count
    return view[:done]


def write_at(fd: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(fd, data, offset)
        data, offset = data[count:], offset + count


def is_zero(data: memoryview) -> bool:
    return not any(data[:64]) and name_of(data) == ZERO


def name_of(data: memoryview) -> str:
    # By digest, because hashing lets go of the GIL and comparing does not.
    name = digest(data)
    return ZERO if not any(data[:64]) and name == _digest_of_zeros(len(data)) else name


@functools.lru_cache(1024)
def _digest_of_zeros(length: int) -> str:
    # Not `bytes`, which malloc would keep in this thread's arena.
    return digest(memoryview(mmap.mmap(-1, length or 1, mmap.MAP_PRIVATE))[:length])


def read_chunk(
    path: str | Path, extent: Extent, folder_fd: int | None = None, into: memoryview | None = None
) -> memoryview:
    """The chunk's bytes, checked against its digest."""
    name, length = extent
    try:
        fd = os.open(path, os.O_RDONLY, dir_fd=folder_fd)
        try:
            if os.fstat(fd).st_size != length:
                raise BadChunk(f"chunk {name} has the wrong length")
            data = read_at(fd, 0, length, slot="stored") if into is None else _read_into(fd, 0, into)
        finally:
            os.close(fd)
    except OSError as error:
        raise BadChunk(f"chunk {name} cannot be read ({error.strerror})") from error
    if digest(data) != name:
        raise BadChunk(f"chunk {name} does not match its checksum")
    return data


def put_chunk(data: memoryview, folder: Path, pool: Path) -> tuple[str, int]:
    """Make `data` durable in `folder`. Returns its digest and how many bytes of disk it took."""
    name = name_of(data)
    own, shared = folder / name, pool / name
    if name == ZERO:
        return name, 0
    try:
        os.link(shared, own)
        # Without this read, one rotten chunk would pass into every later snapshot.
        read_chunk(own, (name, len(data)))
        return name, 0
    except FileExistsError:
        return name, 0
    except BadChunk:
        own.unlink()
        shared.unlink(missing_ok=True)
    except OSError:
        pass  # not in the pool, or a file system without hard links
    if shutil.disk_usage(folder).free < len(data) + _LEFT_FREE:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
    try:
        fd = os.open(own, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        return name, 0
    try:
        write_at(fd, data, 0)
        os.fsync(fd)
    finally:
        os.close(fd)
    with contextlib.suppress(OSError):
        os.link(own, shared)
    return name, len(data)


def drop_unused(pool: Path, names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            if (pool / name).stat().st_nlink == 1:
                (pool / name).unlink()
