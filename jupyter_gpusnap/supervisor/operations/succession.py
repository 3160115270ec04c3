"""What a notebook's next kernel is told of its last, where no page can offer a snapshot: in VS Code and the like.

From its first cell on, such a kernel has a notice in the store, which is locked for as long as its supervisor lives.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import platform
import re
import shlex
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from ... import locks, records
from ...engine.cuda import checkpoint
from ...engine.linux import host, ports, process_names, procfs
from ...errors import GpuSnapError
from ...store import chunks, disk, layout, render
from ...store.manifest import Snapshot
from ...store.retention import ranking
from ..kernel import Kernel
from ..relay.ledger import Request
from .kernel_operation import KernelOperation

# In a folder NOTEBOOK-KERNEL, by their digest and id.
_NOTICE, _TOLD = "notice.json", "told"
_RUNNING, _SAVING, _ENDED = "running", "saving", "ended"
# At a restart, VS Code starts the next kernel at once, and takes up to this long to signal the last.
_SIGNAL_SECONDS = 1
_LOADS = re.compile(r"^\s*%?gpusnap\s+load\b", re.MULTILINE)


@dataclass(frozen=True)
class _Notice:
    state: str
    host: str
    supervisor: str  # as process_names.py has it
    keeper: int = 0
    snapshot: str = ""  # its id
    failure: str = ""


def _prefix(notebook: str) -> str:
    return chunks.digest(os.fsencode(notebook))[:16] + "-"


def _others(kernel: Kernel) -> Iterator[tuple[Path, _Notice]]:
    """The notices of this notebook's other kernels."""
    found = (kernel.store.root / layout.NOTICES).glob(_prefix(kernel.notebook) + "*") if kernel.notebook else ()
    for folder in (folder for folder in found if not folder.name.endswith(kernel.history.kernel)):
        with contextlib.suppress(OSError, ValueError, TypeError):  # it is being made or removed
            if not (folder / _NOTICE).exists():
                continue
            if abandoned := locks.try_take(folder, disk.LOCK):
                abandoned.close()
            notice = records.from_json(_Notice, json.loads((folder / _NOTICE).read_bytes()))
            if abandoned and notice.state != _ENDED:
                failure = "It was killed during the save." if notice.state == _SAVING else ""
                notice = dataclasses.replace(notice, state=_ENDED, failure=failure)
            yield folder, notice


def wait_for_saves(kernel: Kernel, operation: KernelOperation, only_in_the_way: bool = False) -> None:
    """Of this notebook's earlier kernels."""
    while any(n.state == _SAVING and (not only_in_the_way or _is_in_the_way(n)) for _, n in _others(kernel)):
        operation.step("waiting for this notebook's last kernel to be saved")
        time.sleep(0.1)


def _is_in_the_way(notice: _Notice) -> bool:
    """Whether it still holds what the same code will want again: a GPU, a lock, a port, or most of the memory."""
    if not (supervisor := process_names.living(notice.supervisor)) or not notice.keeper:
        return False
    pids = procfs.descendants(notice.keeper)
    listeners = (each for each in psutil.net_connections("tcp") if each.pid in pids and not each.raddr)
    return (
        bool(checkpoint.device_users(pids))
        or any(handle.is_file and handle.locked for handle in procfs.descriptors(pids))
        or any(each.laddr and each.laddr.port < ports.FIRST_RANDOM for each in listeners)
        or procfs.memory_bytes([supervisor, *pids]) > host.available_memory()
    )


class Succession:
    def __init__(self, kernel: Kernel) -> None:
        self.has_more_to_tell = True
        self._kernel = kernel
        self._own: tuple[Path, locks.Lock] | None = None
        self._waits = True
        self._told_of: set[Path] = set()  # those that were still running

    def before(self, cell: Request, operation: KernelOperation) -> None:
        """What there is to tell becomes the operation's warnings."""
        first, self.has_more_to_tell = self._own is None, False
        self._post(_RUNNING)
        deadline = time.monotonic() + _SIGNAL_SECONDS * first
        while time.monotonic() < deadline and any(n.state == _RUNNING for _, n in _others(self._kernel)):
            time.sleep(0.05)
        loads = bool(_LOADS.search(cell.code))
        try:
            if self._waits:
                self._waits = False  # after an interrupt, no later cell does
                wait_for_saves(self._kernel, operation, only_in_the_way=True)
                self._waits = True
        finally:
            for folder, notice in _others(self._kernel):
                self.has_more_to_tell |= notice.state != _ENDED
                text = self._tell(folder, notice)
                operation.warnings += [text] if text and (notice.failure or not loads) else []

    def _tell(self, folder: Path, notice: _Notice) -> str | None:
        told = (folder / _TOLD).exists()
        if notice.state == _RUNNING and folder not in self._told_of:
            self._told_of.add(folder)
            pid = notice.supervisor.rpartition("-")[2]
            return (
                f"An earlier kernel of this notebook still runs on {notice.host}. It is saved when its window ends it, "
                f"or now with `kill {pid}`. Then `%gpusnap load` brings it back."
            )
        if notice.state == _SAVING and not told:
            with contextlib.suppress(OSError):
                (folder / _TOLD).touch()
            return "This notebook's last kernel is being saved. `%gpusnap load` waits for that, and brings it back."
        if notice.state != _ENDED:
            return None
        shutil.rmtree(folder, ignore_errors=True)
        if notice.failure:
            return f"This notebook's last kernel could not be saved when it was ended. {notice.failure}"
        saved = next((each for each in self._kernel.store.snapshots() if each.id == notice.snapshot), None)
        if told or saved is None or ranking.is_empty(saved) or self._is_taken_up(saved):
            return None
        return (
            f"This notebook's last kernel was saved when it was ended, {render.age(saved)}. "
            f"`%gpusnap load {shlex.quote(saved.name)}` brings it back."
        )

    def _is_taken_up(self, saved: Snapshot) -> bool:
        """As by a kernel in JupyterLab."""
        later = (each for each in self._kernel.store.snapshots() if saved.id in each.past)
        return self._kernel.history.has_been(saved) or any(later)

    def saving(self) -> None:
        if self._own and self._kernel.router.ran_code and self._kernel.settings.save_on_exit:
            self._post(_SAVING)

    def ended(self, snapshot: Snapshot | None, failure: GpuSnapError | None) -> None:
        if self._own and (snapshot or failure):
            self._post(_ENDED, snapshot.id if snapshot else "", failure.message if failure else "")
            self._own[1].close()
            self._own = None

    def close(self) -> None:
        """Unless it has `ended` with something to tell, the kernel leaves no notice."""
        if self._own:
            self._own[1].close()
            shutil.rmtree(self._own[0], ignore_errors=True)

    def _post(self, state: str, snapshot: str = "", failure: str = "") -> None:
        kernel, process = self._kernel, self._kernel.process
        with contextlib.suppress(OSError, GpuSnapError):  # a store that cannot be written must not hold up a cell
            if self._own is None and kernel.notebook:
                folder = kernel.store.root / layout.NOTICES / (_prefix(kernel.notebook) + kernel.history.kernel)
                with kernel.store.locked():
                    disk.make_private(folder.parent, folder)
                self._own = folder, locks.take(folder, disk.LOCK)
            if self._own:
                keeper = process.sandbox.pid if process else 0
                notice = _Notice(state, platform.node(), process_names.name_of(os.getpid()), keeper, snapshot, failure)
                disk.write_durably(self._own[0] / _NOTICE, json.dumps(records.to_json(notice)).encode())
