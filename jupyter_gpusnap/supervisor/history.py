"""What a kernel has done and where its state came from. Its snapshots record that, and retention goes by it."""

from __future__ import annotations

import dataclasses
import os
import re
import threading
import time
from datetime import datetime, timezone
from typing import Any

from ..errors import GpuSnapError
from ..store import endings, entries
from ..store.draft import Draft
from ..store.inventory import Inventory
from ..store.manifest import CellRun, Snapshot
from ..store.store import Store
from .background import log
from .parameters import Parameters
from .relay.ledger import Request
from .timeline import Timeline

# Whatever follows such a line runs in the next kernel, as a cell of its own.
_REPLACES_KERNEL = re.compile(r"\s*%gpusnap\s+(load|undo|redo)\b", re.IGNORECASE)


class History:
    def __init__(self, store: Store, checkpoints: Store) -> None:
        self._store, self._checkpoints = store, checkpoints
        self.kernel = os.urandom(8).hex()
        self.parameters = Parameters()
        self.timeline = Timeline()
        self.keep = 0  # the timer's; it outlasts `auto off`, for a save that is under way
        self.work_seconds = 0.0
        self.changed = False  # since the last periodic save or load
        self.loaded: Snapshot | None = None
        self.last: Snapshot | None = None  # the latest durable one of this state's past
        self.captured: Snapshot | None = None  # the same, or one that is on its way to the disk
        self.inventory = Inventory()  # of that one
        self.is_captured = False  # nothing has run since
        self.step: Request | None = None  # the cell that is the timeline's last step
        self.has_user = False  # a client that can answer input() has run a cell
        self.last_work = time.monotonic()
        self._saved: set[str] = set()  # ids, since the last load
        self._unfinished: set[str] = set()  # ids of the captures since then that are not durable yet
        self._cells = 0
        self._began = datetime.now(timezone.utc).isoformat()
        self._lock = threading.Lock()  # a checkpoint is committed beside the next operation

    def note_work(self, request: Request) -> None:
        """On the loop, as a cell or the use of a widget begins."""
        self.changed, self.last_work = True, time.monotonic()
        if request.is_cell:
            self.parameters.overhear(request)
            if _REPLACES_KERNEL.match(request.code_lines[0]):
                return
            self._cells += 1
        self.is_captured = False
        if request.is_users_cell:
            self.step, self.has_user = request, self.has_user or request.has_user
            self.timeline.begin(CellRun(None, request.cell_id, request.first_line))

    def note_change(self, step: CellRun | None) -> None:
        """One that the supervisor makes. It is a `step` of its own, unless it belongs to a running cell's."""
        self.changed, self.is_captured, self.last_work = True, False, time.monotonic()
        if step:
            self._cells += 1
            self.timeline.begin(step)

    def note_count(self, request: Request) -> None:
        if request is self.step:
            self.timeline.count(request.count)

    def since(self, snapshot: Snapshot | None) -> tuple[int, float]:
        """The cells that have begun, and the seconds spent in cells."""
        cells, seconds = (snapshot.cells, snapshot.work_seconds or 0) if snapshot else (0, 0)
        return self._cells - cells, max(0, self.work_seconds - seconds)

    def continue_from(self, snapshot: Snapshot, inventory: Inventory) -> None:
        with self._lock:
            self.loaded = self.last = self.captured = snapshot
            self.inventory, self.is_captured, self.step = inventory, not snapshot.running_cell, None
            self._saved, self._unfinished, self.changed = set(), set(), False
            self._began = snapshot.began or snapshot.created
            self._cells, self.work_seconds = snapshot.cells, snapshot.work_seconds or 0.0
            self.parameters.continue_from(snapshot)
            self._set_head(snapshot)

    def has_been(self, snapshot: Snapshot) -> bool:
        """Whether the kernel's state continues that one."""
        loaded = self.loaded
        if loaded is None or snapshot.id in self._saved:
            return snapshot.id in self._saved
        if loaded.work_seconds is None:  # it does not record its past
            return snapshot.lineage == loaded.lineage and snapshot.created <= loaded.created
        return snapshot.id == loaded.id or snapshot.id in loaded.past

    def require_name(self, name: str, notebook: str | None) -> None:
        entries.require_ordinary(name)
        entries.require_name(self._store.listed(), self._stamped(Snapshot(name, notebook=notebook)))

    def note_capture(self, draft: Draft, snapshot: Snapshot, inventory: Inventory, between_cells: bool) -> Snapshot:
        """While the kernel stands still. Returns the snapshot with its place in this history."""
        timeline = self.timeline
        snapshot = dataclasses.replace(
            self._stamped(snapshot),
            id=draft.folder.name,
            step=timeline.trail[-1].id if between_cells and timeline.trail else "",
            effect=timeline.effect,
            cell=timeline.cell,
        )
        with self._lock:
            self._unfinished.add(snapshot.id)
            draft.parent = self.captured.id if self.captured else ""
            self.captured, self.inventory, self.is_captured = snapshot, inventory, between_cells
        return snapshot

    def note_failure(self, id: str) -> None:
        """Of a capture, unless it has been committed."""
        with self._lock:
            if id in self._unfinished and self.captured and self.captured.id == id:
                self.captured, self.inventory, self.is_captured = self.last, Inventory(), False
            self._unfinished.discard(id)

    def commit(self, draft: Draft, snapshot: Snapshot, process: dict[str, Any], force: bool) -> Snapshot:
        store = self._checkpoints if snapshot.is_checkpoint else self._store
        snapshot = store.commit(draft, snapshot, process, force)
        with self._lock:
            if snapshot.id in self._unfinished:
                self._unfinished.remove(snapshot.id)
                self.last, self._saved = snapshot, {*snapshot.past, snapshot.id}
                self._set_head(snapshot)
        return snapshot

    def _set_head(self, snapshot: Snapshot) -> None:
        try:
            if self._checkpoints.is_used():
                endings.set_head(self._checkpoints, self.kernel, snapshot.id)
        except (OSError, GpuSnapError) as error:
            log.warning("Could not note which checkpoint is the kernel's last: %s", error)

    def _stamped(self, snapshot: Snapshot) -> Snapshot:
        # Named ones can be thousands, and matter only where no notebook says whose they are.
        relevant = (each for each in self._store.snapshots() if each.automatic or each.notebook is None)
        return dataclasses.replace(
            snapshot,
            kernel=self.kernel,
            past=tuple(each.id for each in relevant if self.has_been(each)),
            loaded_from=self.loaded.id if self.loaded else "",
            keep=self.keep if snapshot.reason == "timer" else 0,
            parameters=self.parameters.in_force(),
            began=self._began,
            cells=self._cells,
            work_seconds=round(self.work_seconds, 1),
        )
