"""What the measurements share."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from workloads import Workload

Figures = dict[str, float]
Run = Callable[[str], str]

IDLE_SECONDS = 60


@contextlib.contextmanager
def timing(figures: Figures, name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    figures[name] = time.perf_counter() - started


def settle() -> None:
    """A virtual machine hands freed memory back to its host meanwhile, and is slow to get it again.

    Without this, whatever ran after a large free would find its memory at hand.
    """
    time.sleep(3)


def require_same(run: Run, workload: Workload, expected: str) -> None:
    if run(workload.digest) != expected:
        raise SystemExit("The state came back DIFFERENT.")


def files_in(folder: Path) -> Iterator[int]:
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path, "rb") as file:
                yield file.fileno()


def sync(folder: Path) -> None:
    for fd in files_in(folder):
        os.fsync(fd)


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache."""
    for fd in files_in(folder):
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
