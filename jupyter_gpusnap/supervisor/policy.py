"""What the supervisor does unasked: suspends and hibernates an idle kernel, and saves a changed one on a timer."""

from __future__ import annotations

import contextlib
import time

from ..engine.cuda import nvml
from ..engine.linux import procfs
from ..errors import GpuSnapError
from .background import log
from .kernel import Timer
from .lifecycle import Lifecycle
from .operations import jobs, suspend
from .relay.agent_client import AgentFailed

_TICK_SECONDS = 0.5
_RETRY_SECONDS = 2
# An idle kernel with CUDA or JAX loaded stays well under this share of one core.
_WORKING_SHARE = 0.02
_CPU_WINDOW_SECONDS = 2.0


class Policy:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._kernel = lifecycle.kernel
        self._timer: Timer | None = None
        self._timer_started = self._last_work = time.monotonic()
        self._loaded = self._kernel.history.loaded
        self._children_cpu = 0.0
        self._turns = 0
        self._ticked = time.monotonic()
        self._samples: list[tuple[float, float, int]] = []  # when, CPU seconds, bytes of I/O
        self._tried: dict[str, float] = {}  # verb -> the idle period in which it was last tried

    def run(self) -> None:
        while not self._lifecycle.closing:
            time.sleep(_TICK_SECONDS)
            self._lifecycle.deliver_interrupt()
            seconds, self._ticked = time.monotonic() - self._ticked, time.monotonic()
            turns, self._turns = self._turns, self._lifecycle.turns
            if self._lifecycle.operation is not None or turns != self._turns:
                self._samples.clear()  # what an operation makes the kernel do is not its own work
            if self._lifecycle.operation is not None:
                continue
            self._kernel.handover.tidy()
            with contextlib.suppress(OSError, GpuSnapError):  # the next operation reports it
                self._kernel.mend_folders()
            try:
                with contextlib.suppress(GpuSnapError):  # the lifecycle has reported it
                    self._watch(min(seconds, 2 * _TICK_SECONDS))
                    self._retry_stalled()
                    self._save_on_timer()
                    self._sleep_if_idle()
            except Exception:
                log.exception("Unexpected error while watching the kernel")

    def _retry_stalled(self) -> None:
        process = self._kernel.process
        if self._kernel.stalled and process is not None and not (process.suspension and suspend.shortage(process)):
            self._lifecycle.wake_for(None, for_waiting_cells=False)
            time.sleep(_RETRY_SECONDS)

    def _watch(self, seconds: float) -> None:
        """Note whether the kernel works, and count the time that it spends in cells."""
        kernel, settings, process = self._kernel, self._kernel.settings, self._kernel.process
        if process is None or not kernel.router.ran_code:
            return
        cells = kernel.handover.running_cells() if kernel.router.ledger.sent else []
        if any(cell.is_work for cell in cells) and not kernel.sleep_state:
            kernel.history.work_seconds += seconds
            kernel.history.changed = True
        if not (kernel.timer or settings.suspend_after or settings.hibernate_after):
            self._samples.clear()
        elif cells:
            self._samples.clear()
            self._last_work = time.monotonic()
        elif self._is_working(process.pids(), suspend.touches_gpu(process)):
            self._last_work, kernel.history.changed = time.monotonic(), True

    def _save_on_timer(self) -> None:
        kernel, history, now = self._kernel, self._kernel.history, time.monotonic()
        if kernel.timer is not self._timer:
            # Nobody was watching what it did in the background.
            history.changed = history.changed or (self._timer is None and history.loaded is self._loaded)
            self._timer, self._timer_started = kernel.timer, now
        self._loaded = history.loaded
        if self._timer is None or now - self._timer_started < self._timer.seconds or kernel.hibernation:
            return
        try:
            if kernel.router.ran_code and (history.changed or self._may_change_unseen()):
                history.changed = False
                self._lifecycle.save_on_timer()
                self._samples.clear()
        except BaseException:
            history.changed = True
            raise
        finally:
            self._timer_started = time.monotonic()

    def _may_change_unseen(self) -> bool:
        """A thread or a child that mostly sleeps counts as idle, and may still be collecting results."""
        process = self._kernel.process
        if process is None or process.suspension:
            return False
        children = set(process.pids()) - {process.host_pid()}
        earlier, self._children_cpu = self._children_cpu, procfs.cpu_seconds(children)
        try:
            return earlier != self._children_cpu or bool(self._kernel.handover.ask("background"))
        except (AgentFailed, GpuSnapError):
            return True

    def _sleep_if_idle(self) -> None:
        kernel, settings = self._kernel, self._kernel.settings
        process = kernel.process
        if process is None or not (settings.suspend_after or settings.hibernate_after) or not kernel.router.ran_code:
            return
        since = max(self._last_work, kernel.router.last_activity)
        if len(self._samples) < 2:
            return
        # A job that waits, for a request or for its hour, looks idle. Nothing would wake the kernel for it.
        if self._is_due("hibernate", settings.hibernate_after, since) and not jobs.independent(process):
            self._tried["hibernate"] = since
            self._lifecycle.hibernate(automatic=True)
        elif (
            self._is_due("suspend", settings.suspend_after, since)
            and suspend.touches_gpu(process)
            and not jobs.on_gpu(process)
        ):
            self._tried["suspend"] = since
            self._lifecycle.suspend(automatic=True)

    def _is_due(self, verb: str, after: float, idle_since: float) -> bool:
        """A kernel that cannot be saved is asked once each time that it falls idle, not twice a second."""
        return 0 < after <= time.monotonic() - idle_since and self._tried.get(verb) != idle_since

    def _is_working(self, pids: list[int], on_gpu: bool) -> bool:
        """Whether its threads or children compute, write files or use the GPU."""
        now = time.monotonic()
        self._samples = [sample for sample in self._samples if now - sample[0] <= _CPU_WINDOW_SECONDS + 0.1]
        self._samples.append((now, procfs.cpu_seconds(pids), procfs.io_bytes(pids)))
        (_, cpu_then, _), (_, cpu_now, io_now) = self._samples[0], self._samples[-1]
        if abs(cpu_now - cpu_then) > _WORKING_SHARE * _CPU_WINDOW_SECONDS or io_now != self._samples[-2:][0][2]:
            return True
        return on_gpu and not nvml.busy_pids().isdisjoint(pids)
