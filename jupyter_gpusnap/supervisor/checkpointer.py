"""Takes checkpoints when they are due. budget.py says what they may cost."""

from __future__ import annotations

import threading
import time

from ..engine.linux import procfs
from ..errors import GpuSnapError
from . import budget
from .background import guarded
from .lifecycle import Lifecycle
from .operations import checkpoint
from .process import KernelProcess
from .relay.ledger import Request

_TICK_SECONDS, _SLOW_TICK_SECONDS = 0.25, 2.0
# A slider, or a page that inspects variables, would otherwise have the kernel stand still all the time.
_REST_AFTER_WIDGETS = 30.0
_MOST_PENDING = 2


class Checkpointer:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._kernel = kernel = lifecycle.kernel
        self._checkpoints, self._history = kernel.checkpoints, kernel.history
        self._wake = threading.Event()
        self._stopped = False
        self._ended: float | None = None  # how long the cell ran that the next one waits behind
        self._is_awaited = False  # by that next one
        self._tried = (0.0, 0.0)  # the history's `last_work` and `work_seconds` at the last try
        self._resting: tuple[object, float, float] | None = None  # after this capture, its CPU seconds at this time

    # On the loop

    @property
    def holds_cells(self) -> bool:
        return self._ended is not None

    def note_waiting_cell(self) -> None:
        self._is_awaited = True
        self._wake.set()

    def cell_ended(self, cell: Request) -> None:
        if self._checkpoints.mode == "off" or self._stopped or cell.quiet or not cell.is_work:
            return
        if cell.is_users_cell:
            self._history.last_work, seconds = time.monotonic(), time.monotonic() - cell.began
            is_long = seconds > budget.LONG_CELL_SECONDS or self._unsaved_seconds() >= budget.SHORTEST_INTERVAL
            if self._checkpoints.mode == "every-cell" or is_long:
                self._ended = seconds
        self._wake.set()

    def stop(self) -> None:
        self._stopped = True

    # On its own thread

    def run(self) -> None:
        while not self._lifecycle.closing:
            resting = self._history.is_captured or self._checkpoints.mode == "off" or not self._kernel.router.ran_code
            self._wake.wait(_SLOW_TICK_SECONDS if resting else _TICK_SECONDS)
            self._wake.clear()
            if (process := self._kernel.process) and not process.exited.done():
                self._kernel.crashes.note_alive()
            # A batch client shuts the kernel down right after its last cell, and would not wait for a capture.
            ended = self._ended if self._is_awaited or self._history.has_user else None
            guarded(lambda: self._consider(ended))  # noqa: B023
            if ended is not None:
                self._ended, self._is_awaited = None, False
                self._kernel.handover.pump()

    def _consider(self, ended: float | None) -> None:
        kernel, checkpoints, process = self._kernel, self._checkpoints, self._kernel.process
        if checkpoints.mode == "off" or self._stopped or process is None or process.suspension:
            return
        if not self._history.timeline.trail or process.exited.done():
            return
        if ended is not None and self._history.is_captured:
            return
        if ended is not None and checkpoints.mode == "every-cell":
            while not checkpoints.settle(0.1, most=_MOST_PENDING) and not self._stopped:
                pass
            self._take(inside_cell=False)
            return
        cells = kernel.handover.working_cells()
        age = time.monotonic() - min(cell.began for cell in cells) if cells else 0
        if age > budget.LONG_CELL_SECONDS - 2 * _TICK_SECONDS:
            kernel.handover.one_cell_at_a_time()  # or the next would begin before the checkpoint that it will be owed
        if self._lifecycle.operation is not None:  # as a save that waits for the disk, which no cell should
            return
        if checkpoints.pending > (_MOST_PENDING if ended else 0) or checkpoints.budget.disk_wait(time.monotonic()):
            return
        # By the size that it had; if that says yes, by today's.
        if self._is_due(process, ended, cells, age):
            checkpoints.budget.size = checkpoint.size_of(process)
            if self._is_due(process, ended, cells, age):
                self._take(inside_cell=bool(cells))

    def _is_due(self, process: KernelProcess, ended: float | None, cells: list[Request], age: float) -> bool:
        history, cost = self._history, self._checkpoints.budget
        if cells:
            return self._unsaved_seconds() >= cost.interval(age)
        if ended is not None:
            return cost.is_owed(ended, self._unsaved_seconds())
        if history.is_captured or self._tried[0] == history.last_work:
            return self._background_seconds(process) >= cost.interval()
        has_new_step = history.captured is None or history.captured.step != history.timeline.trail[-1].id
        return time.monotonic() - history.last_work >= max(cost.idle_wait, _REST_AFTER_WIDGETS * (not has_new_step))

    def _unsaved_seconds(self) -> float:
        """In cells, since the last capture or try."""
        since_try = self._history.work_seconds - self._tried[1]
        return min(self._history.since(self._history.captured)[1], since_try if since_try >= 0 else float("inf"))

    def _background_seconds(self, process: KernelProcess) -> float:
        """For how long its threads and children have worked since the last capture or try."""
        cpu, now = procfs.cpu_seconds(process.pids()), time.monotonic()
        if self._resting is None or self._resting[0] is not self._history.captured:
            self._resting = self._history.captured, cpu, now
        return min(cpu - self._resting[1], now - self._resting[2])

    def _take(self, inside_cell: bool) -> None:
        tried = self._history.last_work, self._history.work_seconds
        try:
            if not self._lifecycle.checkpoint(inside_cell, lambda: not self._stopped):
                return
        except GpuSnapError:
            pass  # `status` tells of it
        self._tried, self._resting = tried, None
