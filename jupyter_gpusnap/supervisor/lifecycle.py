"""The kernel's state machine: one operation at a time, whoever asks for it."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .. import records
from ..engine.cuda import nvml
from ..engine.linux import host, libc
from ..errors import GpuSnapError, explain
from ..store import manifest
from ..store.manifest import Snapshot
from .background import in_background, log
from .kernel import Kernel
from .operations import check, checkpoint, fast_memory, get, load, naming, open_files, suspend
from .operations.capture import SaveOrder
from .operations.kernel_operation import KernelOperation
from .operations.reporter import Reporter
from .operations.restore import LoadOrder
from .operations.save import save, thin
from .relay.ledger import Request
from .relay.router import Call
from .sleeper import Mark

_STATE_DURING = {"save": "saving", "hibernate": "saving", "load": "loading", "wake": "loading"}
_CHECKPOINT_GPU_SECONDS = 2.0  # while it waits for running GPU work, the kernel can start none


class Lifecycle:
    def __init__(self, kernel: Kernel, reporter: Reporter, mark: Mark) -> None:
        self.kernel = kernel
        self.operation: KernelOperation | None = None
        self.last_failure: GpuSnapError | None = None  # of something that nobody was waiting for
        self.closing = False
        self.turns = 0
        self._reporter = reporter
        self._turn = threading.Condition()
        self._queue: list[KernelOperation] = []  # waiting for their turn
        self._waking = False
        self._interrupt_waits = False
        self.mark = mark
        kernel.describe_state = lambda: self.state

    @property
    def _working(self) -> KernelOperation | None:
        """Not one that has told of its end and only tidies up: whoever heard that may already ask for the next."""
        operation = self.operation
        return None if operation is None or operation.finished.is_set() else operation

    @property
    def state(self) -> str:
        operation = self._working
        if operation is not None and operation.verb in _STATE_DURING:
            return _STATE_DURING[operation.verb]
        return self.kernel.sleep_state or "running"

    def status(self) -> dict[str, Any]:
        kernel, operation, timeline = self.kernel, self._working, self.kernel.history.timeline
        process, hibernation, failure = kernel.process, kernel.hibernation, self.last_failure
        suspension = process.suspension if process else None
        return {
            "state": self.state,
            "gpu_bytes": nvml.total(suspend.use(process, polling=True)) if process and not suspension else 0,
            "suspended_bytes": nvml.total(suspension.use) if suspension else 0,
            "host_bytes": process.host_bytes() if process else 0,
            "fast_memory": fast_memory.describe(process) if process else None,
            "progress": operation.progress() if operation and operation.verb not in ("check", "checkpoint") else None,
            "fresh": not kernel.router.ran_code,
            "queued_cells": list(map(records.to_json, kernel.router.left_in_queue)),
            "notebook": kernel.notebook,
            "hibernated_as": hibernation.snapshot.name if hibernation else None,
            "auto": {"seconds": kernel.timer.seconds, "keep": kernel.timer.keep} if kernel.timer else None,
            "last_error": failure.to_json() if failure else None,
            "checkpoints": kernel.checkpoints.status(),
            "can_undo": kernel.history.last is not None and len(timeline.trail) > 1,
            "can_redo": timeline.can_redo,
            "undone_cells": list(map(records.to_json, timeline.undone_cells())),
            "last_crash": kernel.crashes.public(kernel.notebook),
        }

    @contextlib.contextmanager
    def _turn_of(self, operation: KernelOperation, patient: bool) -> Iterator[None]:
        with self._turn:
            self._queue.append(operation)
            # What the supervisor started by itself must not make a user's request fail.
            while (
                self.operation is not None
                and (patient or self.operation.automatic or not self._working)
                and operation.cancelled is None
            ):
                self._turn.wait(0.1)
            self._queue.remove(operation)
            if operation.cancelled is not None:
                raise operation.cancelled
            if self.operation is not None or self.closing:
                doing = f"in the middle of a {self.operation.verb}" if self.operation else "shutting down"
                raise GpuSnapError("busy", f"The kernel is {doing}.", "Wait for that to end, then try again.")
            self.operation = self.kernel.handover.operation = operation
            operation.started, self.turns = time.monotonic(), self.turns + 1
        succeeded = False
        try:
            self.kernel.mend_folders()
            yield
            succeeded = True
        finally:
            with self._turn:
                self.operation = self.kernel.handover.operation = None
                self._turn.notify_all()
            # An interrupt that came too late to stop the operation goes to the cell that runs on.
            if succeeded and operation.cancelled and operation.cell and not self.kernel.sleep_state:
                self._interrupt_waits = bool(self.kernel.handover.running_cells())
            self.deliver_interrupt()
            libc.give_back_freed_memory()

    @contextlib.contextmanager
    def _running(self, operation: KernelOperation, patient: bool = False) -> Iterator[KernelOperation]:
        with self._turn_of(operation, patient), self._reported(operation):
            yield operation

    @contextlib.contextmanager
    def _reported(self, operation: KernelOperation) -> Iterator[None]:
        failure = None
        self._reporter.follow(operation)
        try:
            yield
        except Exception as error:
            failure = explain(error)
            if failure.code == "internal":
                log.exception("The %s failed", operation.verb)
            if operation.rolling_back or self.kernel.stalled:
                failure = GpuSnapError(
                    failure.code, " ".join([failure.message, *operation.warnings[-1:]]), failure.hint
                )
            raise failure from error
        finally:
            operation.cuda.close()
            self.mark.update()
            if operation.automatic:
                self.last_failure = failure
            if self.kernel.stalled and failure is None:
                self._reporter.warn(operation)  # its cell cannot go on yet, and would say nothing
            if failure is not None and operation.for_waiting_cells:
                self.kernel.handover.answers.fail_waiting(failure)
            self._reporter.conclude(operation, failure, self.kernel.sleep_state or "running")
            self.kernel.handover.unpause()
            self.kernel.store.send_changes()

    def wait_until_free(self, timeout: float | None = None) -> bool:
        with self._turn:
            return self._turn.wait_for(lambda: self.operation is None, timeout)

    # The verbs

    def save(
        self, name: str | None, note: str, force: bool, carry_on: bool = False, call: Call | None = None
    ) -> Snapshot:
        name, note = None if name is None else manifest.clean_name(name), manifest.clean_note(note)
        with self._running(KernelOperation("save", call)) as operation:
            if self.kernel.hibernation:
                load.wake(self.kernel, operation)
            operation.snapshot = save(
                self.kernel,
                operation,
                SaveOrder(name or naming.fresh(self.kernel, "user"), note, "user", force, carry_on),
            )
            return operation.snapshot

    def load(
        self, order: LoadOrder, call: Call | None, report: Callable[[Snapshot, KernelOperation], dict[str, Any]]
    ) -> tuple[Snapshot, KernelOperation]:
        with self._running(KernelOperation("load", call)) as operation:
            operation.snapshot = load.load(self.kernel, operation, order, lambda snapshot: report(snapshot, operation))
            self._interrupt_waits = False  # it was meant for a cell of the old kernel
            self.kernel.router.last_activity = time.monotonic()
            return operation.snapshot, operation

    def get(self, name: str, variables: Sequence[str], new: str | None, call: Call | None = None) -> get.Parcel:
        kernel, names = self.kernel, get.clean_names(variables, new)
        with self._running(KernelOperation("get", call)) as operation:
            if kernel.hibernation:
                load.wake(kernel, operation)
            elif kernel.sleep_state:
                suspend.resume(kernel, kernel.awake_process(), operation)
            if call is None:
                self._require_idle(operation)
            parcel = get.get(kernel, operation, name, names)
            operation.snapshot = parcel.snapshot
            return parcel

    def suspend(self, call: Call | None = None, automatic: bool = False) -> int:
        """Returns the bytes of GPU memory that were freed."""
        kernel = self.kernel
        with self._running(KernelOperation("suspend", call, automatic=automatic)) as operation:
            host.require_supported()
            process = kernel.process
            if process is None:
                return 0
            if not process.suspension and suspend.touches_gpu(process):
                operation.cuda.warm_up()
                self._require_idle(operation)
                check.require_suspendable(kernel, process, operation)
                with contextlib.ExitStack() as undo:
                    suspend.set_aside(kernel, process, operation, undo)
                    if process.suspension:
                        undo.pop_all()
            if process.staged:  # a save that could not resume the kernel has left some there
                process.staged.leave_the_gpu()
            return max(1, nvml.total(process.suspension.use)) if process.suspension else 0

    def resume(self, call: Call | None = None) -> list[str]:
        return self._resume(KernelOperation("wake" if self.kernel.hibernation else "resume", call))

    def _resume(self, operation: KernelOperation) -> list[str]:
        kernel = self.kernel
        with self._running(operation, patient=operation.automatic):
            if kernel.hibernation:
                load.wake(kernel, operation)
            elif kernel.sleep_state or kernel.stalled:
                suspend.resume(kernel, kernel.awake_process(), operation)
            kernel.router.last_activity = time.monotonic()
            if operation.for_waiting_cells:
                self._reporter.warn(operation)
            return operation.warnings

    def hibernate(self, call: Call | None = None, automatic: bool = False) -> Snapshot:
        with self._running(KernelOperation("hibernate", call, automatic=automatic)) as operation:
            if self.kernel.hibernation:
                return self.kernel.hibernation.snapshot
            self._require_idle(operation)
            return self._save_automatically(operation, "hibernate")

    def take_up_sleeper(self, started: Callable[[], object]) -> None:
        """If this kernel is new, and its notebook's last one was hibernated when its server stopped."""
        kernel = self.kernel
        if kernel.router.ran_code or kernel.hibernation or not self.mark.any_in_store():
            return
        with self.looking():
            if snapshot := self.mark.claim():
                try:
                    started()
                    load.inherit(kernel, snapshot)
                finally:
                    self.mark.update()
                    kernel.handover.unpause()

    def checkpoint(self, inside_cell: bool, is_wanted: Callable[[], bool]) -> bool:
        """False if the moment has passed. Of a failure only `status` tells."""
        kernel, operation = self.kernel, KernelOperation("checkpoint", automatic=True)
        operation.gpu_patience = _CHECKPOINT_GPU_SECONDS
        captured = kernel.history.captured
        with self._turn_of(operation, patient=True), contextlib.ExitStack() as afterwards:
            if kernel.sleep_state or kernel.history.captured is not captured or not is_wanted():
                return False
            kernel.tell_server({"capturing": True})
            afterwards.callback(kernel.tell_server, {"capturing": False})
            afterwards.callback(kernel.handover.unpause)
            afterwards.callback(operation.cuda.close)
            afterwards.callback(self._tell_of_a_stall, operation)
            try:
                checkpoint.require_no_risk(kernel.awake_process(), operation)
                if not checkpoint.pause(kernel, inside_cell):
                    return False
                self._reporter.mention(operation, "started")
                checkpoint.capture(kernel, operation)
            except Exception as error:
                failure = kernel.checkpoints.note_failure(error)
                self._reporter.mention(operation, "failed", state=self.state, error=failure.to_json())
                raise failure from error
        return True

    def _tell_of_a_stall(self, operation: KernelOperation) -> None:
        if self.kernel.stalled:
            text = f"After a checkpoint: {' '.join(operation.warnings[-1:])}"
            log.warning("%s: %s", self.kernel.notebook or "A kernel", text)
            self.kernel.handover.tell_running_cells(text)

    def save_on_timer(self) -> None:
        with self._running(KernelOperation("save", automatic=True)) as operation:
            self._save_automatically(operation, "timer")

    def save_on_exit(self, closes_files: bool) -> Snapshot | None:
        """Leaves the kernel hibernated. None if there is nothing to save.

        It gives up at the deadline, as soon as the step at hand allows.
        """
        kernel, operation = self.kernel, KernelOperation("save", automatic=True)
        operation.loud = operation.has_deadline = True
        deadline = threading.Timer(kernel.settings.exit_deadline, operation.cancel, ["stopped at its deadline"])
        deadline.daemon = True
        deadline.start()
        try:
            with self._turn_of(operation, patient=True):
                if kernel.hibernation:
                    return kernel.hibernation.snapshot
                if not kernel.settings.save_on_exit or not kernel.router.ran_code:
                    return None
                with self._reported(operation):
                    kernel.handover.stop_debugger()  # with it the save would be refused, and it is of no more use
                    return self._save_automatically(operation, "exit", closes_files)
        except GpuSnapError as error:
            if not operation.finished.is_set():  # it never had its turn
                log.warning("%s was not saved: %s", kernel.notebook or "A kernel", error.message)
            raise
        finally:
            deadline.cancel()

    def _save_automatically(self, operation: KernelOperation, reason: str, closes_files: bool = False) -> Snapshot:
        kernel, name = self.kernel, naming.fresh(self.kernel, reason)
        ends = reason != "timer"
        order = SaveOrder(name, reason=reason, then_sleep=ends, flushes=ends, closes_files=closes_files)
        snapshot = operation.snapshot = save(kernel, operation, order)
        thin(kernel, snapshot)
        return snapshot

    def looking(self, call: Call | None = None) -> contextlib.AbstractContextManager[None]:
        """A turn in which nothing changes."""
        return self._turn_of(KernelOperation("check", call, automatic=True), patient=True)

    def check(self, call: Call | None = None) -> check.Report:
        with self.looking(call):
            process = self.kernel.awake_process()
            return open_files.add_to(check.inspect(self.kernel, process), self.kernel, process)

    def _require_idle(self, operation: KernelOperation) -> None:
        self.kernel.handover.pause()
        if any(cell is not operation.cell for cell in self.kernel.handover.running_cells()):
            raise GpuSnapError("busy", "The kernel is running a cell.", "Wait for it or interrupt it, then try again.")

    # What the relay and signals set off

    def wake_for(self, cell: Request | None, for_waiting_cells: bool = True) -> None:
        """From any thread; returns at once."""
        with self._turn:
            if self._waking:
                return
            self._waking = True
        operation = KernelOperation("wake" if self.kernel.hibernation else "resume", cell=cell, automatic=True)
        operation.for_waiting_cells = for_waiting_cells

        def wake() -> None:
            try:
                with contextlib.suppress(GpuSnapError):
                    self._resume(operation)
            finally:
                self._waking = False
                self.kernel.handover.pump()

        in_background(wake)

    def before_cell(self, cell: Request, work: Callable[[Request, KernelOperation], None]) -> None:
        """The cell shows its progress and warnings, and an interrupt ends both."""
        operation = KernelOperation("wait", cell=cell, automatic=True)
        operation.for_waiting_cells = True
        with contextlib.suppress(GpuSnapError), self._running(operation, patient=True):
            try:
                work(cell, operation)
            finally:
                self._reporter.warn(operation)

    def takes_interrupt(self, checkpoint_is_due: bool) -> bool:
        """Ctrl-C stops the operation that a cell waits for. Nothing is ever signalled while it stands still."""
        with self._turn:
            awaited = [
                operation
                for operation in (self.operation, *self._queue)
                if operation and (operation.call or operation.for_waiting_cells)
            ]
            for operation in awaited:
                operation.cancel("interrupted")
        if awaited:
            return True
        in_checkpoint = self.operation is not None and self.operation.verb == "checkpoint"
        if (checkpoint_is_due or in_checkpoint) and not self.kernel.handover.running_cells():
            self.kernel.handover.answers.interrupt_waiting()
            return True
        if self.operation is not None and self.kernel.process is not None and self.kernel.router.agent is None:
            self._interrupt_waits = bool(self.kernel.handover.running_cells())
            return True
        if self.kernel.sleep_state:
            self._interrupt_waits = bool(self.kernel.handover.running_cells())
            return True
        return False

    def deliver_interrupt(self) -> None:
        process = self.kernel.process
        if self._interrupt_waits and not self.kernel.router.paused and not self.kernel.sleep_state:
            self._interrupt_waits = False
            if process is not None:
                process.send_signal(signal.SIGINT)
