"""Durable writes, locks and ownership: what the store asks of the file system."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

import xxhash

from .. import locks, pod_volume
from ..errors import GpuSnapError

LOCK = "lock"
ID = "[0-9a-f]{24}"
DIGEST = "[0-9a-f]{32}"


def new_id() -> str:
    return os.urandom(12).hex()


def ids_in(parent: str | Path) -> list[str]:
    """Only of the folders that the store made: `store_dir` may be a folder that also holds a user's files."""
    try:
        return list(filter(re.compile(ID).fullmatch, os.listdir(parent)))
    except FileNotFoundError:
        return []


def folders_in(parent: Path) -> list[Path]:
    return [parent / name for name in ids_in(parent)]


def sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def write_whole(path: Path, data: bytes, sync: bool = False) -> None:
    """No reader sees a part of it."""
    draft = path.with_name(path.name + ".new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        if sync:
            os.fsync(file.fileno())
    draft.replace(path)


def write_durably(path: Path, data: bytes) -> None:
    write_whole(path, data, sync=True)
    sync_folder(path.parent)


def write_checked(path: Path, data: bytes) -> None:
    """For what can be done without. It is not synced, and a file that is cut short counts as none."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(xxhash.xxh3_128_hexdigest(data).encode() + b" " + data)


def read_checked(path: Path) -> bytes | None:
    with contextlib.suppress(OSError, GpuSnapError), open(path, "rb") as file:
        require_private(os.fstat(file.fileno()), path)
        checksum, _, data = file.read().partition(b" ")
        if checksum == xxhash.xxh3_128_hexdigest(data).encode():
            return data
    return None


@contextlib.contextmanager
def locked(folder: Path, wait: bool = True, dead_after: float = locks.FOR_WAITING) -> Iterator[bool]:
    """Gives whether the lock was had."""
    lock = locks.take(folder, LOCK) if wait else locks.try_take(folder, LOCK, dead_after)
    try:
        yield lock is not None
    finally:
        if lock is not None:
            lock.close()


def make_private(*folders: Path) -> None:
    for folder in folders:
        folder.mkdir(mode=0o700, exist_ok=True)
        require_private(folder.stat(), folder)


def require_private(status: os.stat_result, path: Path, is_root: bool = False) -> None:
    """Loading runs the snapshot's code as this user, so nobody else may have had a hand in it.

    What Kubernetes has opened is closed again. Not so a store's root, which may be the volume's, and root's.
    """
    if status.st_mode & stat.S_IWGRP and (is_root or status.st_uid == os.geteuid()) and pod_volume.is_own(status, path):
        if not is_root:
            path.chmod(status.st_mode & stat.S_IRWXU)
        return
    if status.st_uid != os.geteuid():
        raise GpuSnapError(
            "forbidden",
            f"{path} belongs to another user (uid {status.st_uid}), and loading a snapshot runs its code.",
            "Use a store of your own: set JUPYTER_GPUSNAP_DIR.",
        )
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise GpuSnapError(
            "forbidden",
            f"Other users can write to {path}, and loading a snapshot runs its code.",
            "If you are sure that nobody has changed it, run `chmod -R go-rwx` on it. Or set JUPYTER_GPUSNAP_DIR.",
        )
