"""One life of a kernel: its processes and private folders. A load makes a new one."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ..agent import wire
from ..engine.cuda.nvml import GpuUse
from ..engine.files import aliases, shared_memory
from ..engine.files.folder_guard import FolderGuard
from ..engine.files.temp_folders import TempFolder
from ..engine.isolation.sandbox import Sandbox
from ..engine.linux import detached, procfs, stopping, write_trace
from ..store.array_index import Catalog
from ..store.credentials.detection import Credentials
from . import afterlife
from .staging import Staging

FIRST_EPOCH = "first"
IMPORTS = "import"  # in the supervisor's folder: links to what its first kernel starts with
# On the ipc transport, a "port" is the ending of a socket's name.
PORTS = {"shell": 1, "iopub": 2, "stdin": 3, "control": 4, "hb": 5}


@dataclass(frozen=True)
class Suspension:
    """GPU state that is off the GPU. Its processes are stopped."""

    pids: tuple[int, ...]
    use: tuple[GpuUse, ...]
    moves: tuple[tuple[str, str], ...] = ()  # to other GPUs, by UUID


class KernelProcess:
    def __init__(self, runtime: str, sandbox: Sandbox, temp: TempFolder, leftovers: tuple[str, ...] = ()) -> None:
        self.sandbox = sandbox
        self.temp = temp
        self.folder = os.path.join(runtime, os.urandom(3).hex())
        os.mkdir(self.folder, 0o700)
        os.mkdir(changed := os.path.join(self.folder, aliases.CHANGED))
        self.guard = FolderGuard([self.folder], [changed], ignored=(wire.OUTBOX, "pause", "moved-"))
        self._mending = threading.Lock()
        # Both as the kernel sees them, which after a load is not as the host does.
        self.root = 0
        self.pid = 0
        self.key = ""
        self.protocol = wire.PROTOCOL  # of its agent, which is as old as the kernel
        self.suspension: Suspension | None = None
        # While this is set, the kernel's large GPU allocations may have no memory behind them.
        self.staged: Staging | None = None
        self.shim_report = 0  # its address in the kernel, if that has the shim
        self.slow_because: str | None = None  # why fast_memory is, or was last, not used
        # While it is hung up: the agent's last word on its variables.
        self.survey: dict[str, Any] = {}
        self.arrays = Catalog()
        self.origins: dict[str, str] = {}  # private copy -> the file that it stands for
        self.credentials: Credentials = {}  # those that its last save or load found in it
        self.own_variables = frozenset[str]()  # those of its environment that it had set itself when it was saved
        self.renewed_variables: dict[str, str | None] = {}  # what a load changes there; None removes one
        self.saved_packages: dict[str, str] = {}  # their versions, in the snapshot that it comes from
        self.resources = contextlib.ExitStack()  # closed once the processes have ended
        self.exited: Future[int] = Future()
        self.ended = False
        self.gpu_is_dead = False  # its CUDA context, for good
        self.files_seen_ns = time.time_ns()  # when the files that it changes were last looked at
        self.stopped_by_user: tuple[int, ...] = ()  # as the kernel sees them
        self.stopping_server: int | None = None  # its pid, if that is why this kernel ends
        self.ids_wanted = False  # a load would need this very process's ids on the host
        self._manner: detached.Manner | None = None
        self._spared: list[int] = []
        self._start_spared: Callable[[], None] | None = None
        sandbox.remove_if_orphaned([runtime, *leftovers], temp.removable_if_empty)

    @property
    def socket_prefix(self) -> str:
        return os.path.join(self.folder, "kernel")

    def mend_folders(self) -> None:
        with self._mending:
            if not self.guard.is_closed:
                self.guard.mend()
                self.temp.mend()

    def watch(self, root: int) -> None:
        self.root = root
        self.sandbox.on_exit(root, self.exited.set_result)

    def pids(self) -> list[int]:
        return [] if self.ended else procfs.descendants(self.sandbox.pid)

    def host_pid(self) -> int | None:
        pids = () if self.ended else procfs.walk(self.sandbox.pid)
        return next((pid for pid in pids if procfs.inner_pid(pid) == self.pid), None)

    def note_manner(self) -> None:
        """Once it is up. After a crash, only this tells its jobs from the rest."""
        if self._manner is None and (manner := detached.Manner.of(self.host_pid() or 0)):
            self._manner = manner
            self.sandbox.spare_jobs_if_orphaned(self.root, manner.group)

    def detached(self) -> list[list[int]]:
        """The families of processes that its user has set apart from it."""
        self.note_manner()
        families = detached.families(self.pids(), self._manner, self.host_pid()) if self._manner else []
        return [family for family in families if procfs.inner_pid(family[0]) != self.root]

    def is_apart(self, pid: int) -> bool:
        """On purpose, and not only by having lost its parent."""
        own = detached.Manner.of(pid)
        return bool(own and self._manner and own.is_apart_from(self._manner))

    def host_bytes(self) -> int:
        staged = self.staged
        return procfs.resident_bytes(self.pids()) + (staged.host_bytes if staged else 0)

    def send_signal(self, number: int) -> None:
        """To the kernel's process group, as Jupyter does."""
        pid = self.host_pid()
        if pid is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(os.getpgid(pid), number)

    def interrupt_when_thawed(self) -> None:
        """So that its running cell takes no further step."""
        if (main := self.host_pid()) is not None:
            write_trace.interrupt(main)
            procfs.send([p for p in self.pids() if p != main and os.getpgid(p) == os.getpgid(main)], signal.SIGINT)

    def note_stopped(self) -> None:
        """Before a freeze: children that the user has stopped must stay so after `thaw`."""
        ours = self.suspension.pids if self.suspension else ()
        self.stopped_by_user = tuple(procfs.inner_pid(p) for p in self.pids() if procfs.is_stopped(p) and p not in ours)

    def freeze(self) -> None:
        self.note_stopped()
        stopping.stop_all(self.pids)

    def thaw(self) -> None:
        """Processes whose GPU state is out stay stopped."""
        self.note_manner()
        self._let_run(self.pids())

    def _let_run(self, pids: list[int]) -> None:
        stay, out = self.stopped_by_user, self.suspension.pids if self.suspension else ()
        # Whatever their state: one that a tracer has just let go shows as running on its way to stopping.
        procfs.send([p for p in reversed(pids) if p not in out and procfs.inner_pid(p) not in stay], signal.SIGCONT)

    def drop_staged(self) -> None:
        staged, self.staged = self.staged, None
        if staged is not None:
            staged.close()

    def spare(self, pids: Iterable[int], start: Callable[[], None] | None = None) -> None:
        """These and their descendants outlive it. With `start`, they stay stopped until that lets them run."""
        self._spared, self._start_spared = list(pids), start

    def _split(self) -> tuple[list[int], list[int]]:
        """Those that end with it, and those that are spared."""
        pids, spared = self.pids(), set(self._spared)
        for pid in pids if spared else ():
            if detached.parent(pid) in spared:
                spared.add(pid)
        return [pid for pid in pids if pid not in spared], [pid for pid in pids if pid in spared]

    def kill(self) -> None:
        """Children first: Linux sends SIGCONT to a stopped group whose parent ends, and it would take a step."""
        doomed, spared = self._split()
        if self._start_spared is None:
            self._let_run(spared)  # first, or Linux would send SIGHUP along with that
        procfs.send(reversed(doomed), signal.SIGKILL)

    def end(self) -> None:
        """Kill all of it but what is spared."""
        if self.ended:
            return
        with self._mending:
            self.guard.close()
        generated = [] if self.sandbox.private_shm else shared_memory.left_by(self._split()[0])
        self.kill()
        deadline = time.monotonic() + procfs.STOP_SECONDS
        while self._spared and (left := self._split()[0]) and time.monotonic() < deadline:
            procfs.send(left, signal.SIGKILL)  # forked meanwhile
            time.sleep(0.002)
        for _ in range(2 * self.ids_wanted):  # again, for a fork that was made meanwhile
            detached.leave_session(self._split()[1], self.root)
        outlived, self.ended = bool(self._split()[1]), True
        if not outlived:
            self.sandbox.close()
        self.drop_staged()
        if outlived:
            self._leave_to_jobs()
        else:
            self._clean_up()
        for path in generated:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def end_as_jupyter_would(self, shut_down: bool) -> None:
        """With no snapshot to come back from. Jupyter kills nothing after a kernel has `shut_down` on request."""
        # multiprocessing's resource tracker needs a moment to remove what the kernel left in /dev/shm.
        deadline = time.monotonic() + 0.5
        while self.exited.done() and self.pids() and time.monotonic() < deadline:
            time.sleep(0.01)
        out = set(self.suspension.pids if self.suspension else ())
        families = [self.pids()] if shut_down and self.exited.done() else self.detached()
        self.spare(pid for family in families if not out & set(family) for pid in family)
        self.end()

    def _leave_to_jobs(self) -> None:
        self.sandbox.release()
        if not self.temp.is_private:
            self.temp.close()  # its files stay, and the next load may want the folder
        clean_up = functools.partial(self._clean_up, with_temp=self.temp.is_private)
        afterlife.look_after(afterlife.Remains(self.sandbox, self._start_spared or (lambda: None), clean_up))

    def _clean_up(self, with_temp: bool = True) -> None:
        self.resources.close()
        if with_temp:
            self.temp.close()
        shutil.rmtree(self.folder, ignore_errors=True)
