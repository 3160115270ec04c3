"""The kernel as its clients know it: one identity, whichever process or snapshot is behind it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..engine.files.folder_guard import FolderGuard
from ..engine.isolation import kinds
from ..engine.linux import ports
from ..errors import GpuSnapError
from ..remote import open_store
from ..settings import Launch, parse_checkpoint_mode
from ..store import layout
from ..store.inventory import Inventory
from ..store.manifest import Snapshot
from ..store.reader import Reader
from ..store.store import Store
from ..units import parse_duration
from .checkpoints import Checkpoints
from .crashes import Crashes
from .history import History
from .process import IMPORTS, KernelProcess
from .relay.arrival import Arrival
from .relay.handover import Handover
from .relay.loop import Loop
from .relay.router import Router


@dataclass(frozen=True)
class Timer:
    seconds: float
    keep: int


class Kernel:
    def __init__(self, launch: Launch, loop: Loop, router: Router, on_exit: Callable[[KernelProcess], None]) -> None:
        self.settings = launch.settings
        self.runtime = launch.folder
        self.guard = FolderGuard([launch.folder, os.path.join(launch.folder, IMPORTS)])
        self.notebook = launch.notebook
        self.store = open_store(launch.settings, stay_small=True)
        self.router = router
        self.handover = Handover(loop, router, launch.connection_file)
        self.arrival = Arrival(loop, router, self.handover)
        checkpoints = self.store.checkpoints(launch.settings.checkpoint_dir)
        self.history = History(self.store, checkpoints)
        self.checkpoints = Checkpoints(checkpoints, launch.settings, self.history)
        self.crashes = Crashes(checkpoints, self.history, launch.connection_file)
        self.history.parameters.notebook = launch.notebook
        self.lineage = self.history.kernel
        self.timer: Timer | None = None
        self._run_timer(Timer(self.settings.auto_every, self.settings.auto_keep))
        self._timer_chosen = False
        self.describe_state: Callable[[], str] = str
        self.tell_server: Callable[[dict[str, Any]], None] = lambda _: None
        # One of these two is set.
        self.process: KernelProcess | None = None
        self.hibernation: Reader | None = None
        self._kept_ports = contextlib.ExitStack()  # of the hibernated kernel's listeners
        # Suspended or cut off against its will, as when someone took the GPU's memory during a save.
        self.stalled = False
        self._on_exit = on_exit
        router.replies.on_notebook = self._learn_notebook
        router.on_count = self.history.note_count
        router.always_one_by_one = self.checkpoints.mode == "every-cell"
        self.store.send_changes()  # where there is no server, nothing else resumes an upload

    def _learn_notebook(self, path: str) -> None:
        self.notebook = self.notebook or os.path.realpath(path)

    def set_timer(self, every: str | None, keep: int | None) -> None:
        """Without `every`, the interval stays as it is."""
        if every is None and keep is None:
            return
        if every is not None:
            seconds = parse_duration(every)
        elif self.timer is not None:
            seconds = self.timer.seconds
        else:
            hint = f"Say how often, as in `%gpusnap auto 30m --keep {keep}`."
            raise GpuSnapError("bad_request", "Periodic snapshots are off.", hint)
        if keep is not None and keep < 1:
            hint = "Use 1 or more, or `auto off`."
            raise GpuSnapError("bad_request", f"Keeping {keep} snapshots keeps nothing.", hint)
        if seconds:
            self.isolation()
        self._timer_chosen = True
        self._choose_timer(Timer(seconds, keep or self.settings.auto_keep))

    def _choose_timer(self, timer: Timer) -> None:
        self._run_timer(timer)
        self.tell_server({"settings": {"auto_every": timer.seconds, "auto_keep": timer.keep}})

    def _run_timer(self, timer: Timer) -> None:
        self.timer = timer if timer.seconds else None
        if self.timer:
            self.history.keep = timer.keep

    def set_checkpoints(self, mode: str) -> None:
        if (mode := parse_checkpoint_mode(mode)) != "off":
            self.isolation()
        self.checkpoints.mode, self.router.always_one_by_one = mode, mode == "every-cell"
        self.tell_server({"settings": {"checkpoints": mode}})
        if mode == "every-cell":
            self.handover.one_cell_at_a_time()

    def mend_folders(self) -> None:
        self.guard.mend()
        if process := self.process:
            process.mend_folders()

    def store_of(self, snapshot: Snapshot) -> Store:
        return self.checkpoints.store if snapshot.is_checkpoint else self.store

    def folder_of(self, snapshot: Snapshot) -> Path:
        return self.store_of(snapshot).root / layout.SNAPSHOTS / snapshot.id

    def continue_from(self, snapshot: Snapshot, timer: Timer | None, inventory: Inventory) -> None:
        """It has been loaded. Its timer comes with it, unless this kernel's user has chosen otherwise."""
        self.history.continue_from(snapshot, inventory)
        self.checkpoints.failure = None
        self.crashes.notice(self.notebook)
        if crash := self.crashes.last(self.notebook):
            self.history.timeline.take_over(crash.latest_runs)
        self.lineage = snapshot.lineage
        self.router.ran_code, self.router.last_cell = True, snapshot.last_cell
        if timer is not None and not self._timer_chosen:
            self._choose_timer(timer)

    def adopt(self, process: KernelProcess) -> None:
        """`process` is the kernel from now on; what was before it ends."""
        old, self.process = self.process, process
        hibernation, self.hibernation = self.hibernation, None
        self.stalled = False
        process.exited.add_done_callback(lambda _: self._on_exit(process))
        if hibernation is not None:
            hibernation.close()
            self._kept_ports.close()
        if old is not None:
            old.end()

    def fall_asleep(self, snapshot: Reader, listening: Iterable[int]) -> None:
        process = self.awake_process()
        self.hibernation, self.process = snapshot, None
        process.end()
        self._kept_ports = ports.keep_from_chance(listening)

    def awake_process(self) -> KernelProcess:
        if self.process is None:
            raise GpuSnapError("busy", "The kernel is hibernated.", "Run a cell or `%gpusnap resume` to wake it.")
        return self.process

    @property
    def sleep_state(self) -> str | None:
        process = self.process
        if process is None:
            return "hibernated"
        return "suspended" if process.suspension else None

    def isolation(self) -> kinds.Isolation:
        """Raises where no kernel can be saved."""
        return kinds.require(self.settings)
