"""A scratch server with one notebook, and how figures are printed."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jupyter_gpusnap.cli.scratch_server import Notebook, Server
from jupyter_gpusnap.server.config import configuration, settings_from
from jupyter_gpusnap.store.store import Store

DATA = "import numpy; random = numpy.random.default_rng(); data = random.random({} // 8)"
# In place: an array that is made and then copied in changes a second MiB, on the heap.
CHANGE_ONE_MIB = "at = random.integers(len(data) - 2**17); random.random(out=data[at : at + 2**17]);"
DIGEST = "import zlib; print(zlib.crc32(data))"


@dataclass(frozen=True)
class Bench:
    server: Server
    store: Store
    notebook: Notebook

    def save(self, name: str) -> int:
        """Returns what the disk grew by."""
        before = disk_bytes(self.store.root)
        self.notebook.ask("snapshot", name=name)
        return disk_bytes(self.store.root) - before

    def require(self, digest: str) -> None:
        if self.notebook.run(DIGEST).splitlines()[-1] != digest:
            raise SystemExit("The state came back DIFFERENT.")


@contextlib.contextmanager
def bench(checkpoints: str = "off", **popen: Any) -> Iterator[Bench]:
    """On the store's disk."""
    with contextlib.closing(Store(settings_from(configuration()).store_dir).workspace()) as workspace:
        store = Store(workspace.path / "store")
        with serving(workspace.path, store, checkpoints, **popen) as it:
            yield it


@contextlib.contextmanager
def serving(home: Path, store: Store, checkpoints: str = "off", **popen: Any) -> Iterator[Bench]:
    settings = {"store_dir": store.root, "save_on_exit": False, "checkpoints": checkpoints}
    server = Server(home, [f"--GpuSnapApp.{key}={value}" for key, value in settings.items()], **popen)
    try:
        with contextlib.closing(server.open("a.ipynb")) as notebook:
            yield Bench(server, store, notebook)
    finally:
        server.stop()


def disk_bytes(folder: Path) -> int:
    """As `du` counts it."""
    return sum({status.st_ino: status.st_blocks * 512 for status in map(os.stat, folder.rglob("*"))}.values())


def seconds(work: Callable[..., object], *args: Any, **options: Any) -> float:
    started = time.perf_counter()
    work(*args, **options)
    return time.perf_counter() - started


def say(what: str, value: str, target: str = "") -> None:
    print(f"| {what} | {value} | {target} |", flush=True)
