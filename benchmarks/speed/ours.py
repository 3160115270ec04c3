"""jupyter-gpusnap, through a real server's REST routes."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from common import IDLE_SECONDS, Figures, evict, require_same, settle, timing
from workloads import Workload

from jupyter_gpusnap.cli.scratch_server import Notebook, Server
from jupyter_gpusnap.store import chunks
from jupyter_gpusnap.store.store import Store
from jupyter_gpusnap.supervisor import stored_gpu
from jupyter_gpusnap.units import GIB

ALLOWANCE = 8 * GIB
_TICKER = """
import threading, time
gaps, ticking = [], True
def tick():
    while ticking: before = time.monotonic(); time.sleep(0.005); gaps.append(time.monotonic() - before)
threading.Thread(target=tick).start()
"""


@contextlib.contextmanager
def running_server(folder: Path) -> Iterator[Server]:
    env = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(folder / "compiled")}
    settings = {"store_dir": folder / "store", "save_on_exit": False, "checkpoints": "off", "checkpoint_limit": 0}
    server = Server(folder, [f"--GpuSnapApp.{key}={value}" for key, value in settings.items()], env)
    try:
        yield server
    finally:
        server.stop()


@contextlib.contextmanager
def _standstill(notebook: Notebook, figures: Figures, name: str) -> Iterator[None]:
    notebook.run(_TICKER)
    yield
    figures[name] = float(notebook.run("ticking = False; print(max(gaps))"))


def _load(server: Server, figures: Figures, name: str) -> Notebook:
    notebook = server.open("loaded.ipynb")
    notebook.run("pass")
    with timing(figures, name):
        notebook.ask("restore", name="first")
        notebook.run("pass")
    return notebook


def _block_bytes(store: Path, name: str) -> int:
    """What the snapshot stores of the GPU memory that took the fast path."""
    with contextlib.closing(Store(store).open(name)) as reader:
        return sum(length for chunk, length in reader.files.get(stored_gpu.FILE, ()) if chunk != chunks.ZERO)


def measure(workload: Workload, size: int, folder: Path) -> Figures:
    figures: Figures = {}
    with running_server(folder) as server:
        notebook = server.open("warm.ipynb")
        notebook.run(f"size = {size}")
        with timing(figures, "rebuild"):
            notebook.run(workload.warm, timeout=1800)
        expected = notebook.run(workload.digest)
        if workload.gpu:
            with timing(figures, "suspend"):
                notebook.ask("suspend")
            with timing(figures, "resume"):
                notebook.run("pass")
            require_same(notebook.run, workload, expected)
        if not workload.saves:
            return figures

        settle()
        with _standstill(notebook, figures, "standstill"), timing(figures, "save"):
            first = notebook.ask("snapshot", name="first")
        figures["bytes"], figures["block bytes"] = first["size_bytes"], _block_bytes(folder / "store", "first")
        if workload.change:
            notebook.run(workload.change)
            with _standstill(notebook, figures, "second standstill"), timing(figures, "second save"):
                figures["second bytes"] = notebook.ask("snapshot", name="second")["added_bytes"]
            with timing(figures, "live load"):
                notebook.ask("restore", name="first")
                notebook.run("pass")
            require_same(notebook.run, workload, expected)
        notebook.close()

        for name in ("load", "cold load"):
            notebook = _load(server, figures, name)
            require_same(notebook.run, workload, expected)
            if name == "cold load" and workload.by_hand:
                _with_checkpoints(notebook, workload, expected, figures)
            if name == "cold load" and workload.gpu and size > ALLOWANCE:
                _with_little_memory(notebook, workload, expected, figures)
            notebook.close()
            evict(folder / "store")
    return figures


def _empty_store(server: Server) -> None:
    for each in server.call("GET", "api/gpusnap/snapshots?checkpoints=true"):
        server.call("DELETE", f"api/gpusnap/snapshots/{each['name']}")


def _with_checkpoints(notebook: Notebook, workload: Workload, expected: str, figures: Figures) -> None:
    _empty_store(notebook.server)
    notebook.ask("checkpoints", mode="auto")
    notebook.run("ticking = False")
    time.sleep(IDLE_SECONDS)
    with timing(figures, "save after rest"):
        notebook.ask("snapshot", name="first")
    if workload.change:
        notebook.ask("checkpoints", mode="every-cell")
        notebook.run(workload.change)
        with timing(figures, "checkpoint"):
            notebook.run("# nothing")
        notebook.wait_for_checkpoint()
        with timing(figures, "undo"):
            notebook.ask("undo")
            notebook.run("# nothing")
        require_same(notebook.run, workload, expected)
        notebook.wait_for_checkpoint()
    notebook.ask("checkpoints", mode="off")


def _with_little_memory(notebook: Notebook, workload: Workload, expected: str, figures: Figures) -> None:
    """Save and load with the server in a control group that may take only ALLOWANCE more, page cache included."""
    server = notebook.server
    _empty_store(server)
    with _confined(server.process.pid, ALLOWANCE) as confined:
        if confined:
            with timing(figures, "save, little memory"):
                notebook.ask("snapshot", name="first")
            notebook.close()
            require_same(_load(server, figures, "load, little memory").run, workload, expected)


@contextlib.contextmanager
def _confined(pid: int, limit: int) -> Iterator[bool]:
    def move(target: Path) -> None:
        top = psutil.Process(pid)
        for process in (top, *top.children(recursive=True)):
            with contextlib.suppress(ProcessLookupError):
                (target / "cgroup.procs").write_text(str(process.pid))

    lines = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    home = Path(f"/sys/fs/cgroup/memory{lines['memory']}" if "memory" in lines else f"/sys/fs/cgroup{lines['']}")
    # In version 2, a group that has processes cannot have limited groups below it, unless it is the root.
    parent = home if "memory" in lines or lines[""] == "/" else home.parent
    group = parent / f"gpusnap-benchmark-{time.time_ns()}"
    with contextlib.ExitStack() as undo:
        try:
            group.mkdir()
            undo.callback(group.rmdir)
            with open(group / ("memory.limit_in_bytes" if "memory" in lines else "memory.max"), "r+") as file:
                file.write(str(limit))
            undo.callback(move, home)
            move(group)
        except OSError as error:
            print(f"Not measured with little memory: {error}")
            yield False
        else:
            yield True
