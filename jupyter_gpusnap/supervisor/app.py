"""Wires the parts of a supervisor together, and sees it to its end."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import signal
import sys
import threading
import time
from concurrent.futures import Future, wait
from typing import Any

import zmq

from ..errors import GpuSnapError
from ..settings import Launch
from . import afterlife, crash_notices
from .background import guarded, in_background, log
from .checkpointer import Checkpointer
from .control import ControlServer
from .kernel import Kernel
from .lifecycle import Lifecycle
from .operations import rewind
from .operations.reporter import Reporter
from .operations.restore import LoadOrder
from .operations.succession import Succession
from .policy import Policy
from .process import FIRST_EPOCH, KernelProcess
from .relay.ledger import Request
from .relay.loop import Loop
from .relay.messages import Message
from .relay.router import Call, Router
from .sleeper import Mark

_START_SECONDS, _CLOSING_SECONDS = 60, 2
_LAST_CHECKPOINT_SECONDS = 2  # a restart should not wait long for the disk


def _magic_verbs() -> Any:
    """Imported at the first `%gpusnap`, so that a kernel that never uses it pays nothing for it."""
    from .magic import verbs

    return verbs


class Supervisor:
    def __init__(self, launch: Launch, process: KernelProcess) -> None:
        logging.basicConfig(format="[%(levelname).1s %(asctime)s gpusnap] %(message)s", level=logging.INFO)
        self._loop = Loop()
        self._control = ControlServer(launch.folder)
        self._router = Router(self._loop, launch.connection_file, self)
        self._kernel = Kernel(launch, self._loop, self._router, self._kernel_exited)
        self._kernel.tell_server = self._control.broadcast
        reporter = Reporter(self._loop, self._router, self._control.broadcast)
        reporter.label = lambda: self._kernel.notebook or "a kernel without a notebook"
        self._lifecycle = Lifecycle(self._kernel, reporter, Mark(self._kernel, launch.kernel_name))
        self._checkpointer = Checkpointer(self._lifecycle)
        self._code: int | None = None
        self._leaving = self._asked_to_shut_down = False
        self._saves_to_leave = threading.Lock()
        self._front = launch.front
        self._succession = Succession(self._kernel)
        self._held_back: Request | None = None
        self._let_through: Request | None = None
        self._dismissed = False  # the shutdown that follows is the server's, not the user's
        agent, self._attached = self._kernel.handover.connect_first(process, FIRST_EPOCH)
        agent.on_bare_reply(self._loop.stop)
        self._attached.add_done_callback(self._open_ports)
        self._kernel.adopt(process)

    def run(self) -> int | None:
        """Returns the kernel's exit status, or None if it should be started again without a supervisor."""
        # A capture makes thousands of system calls. Beside a thread that computes, each would wait 5 ms for its turn.
        sys.setswitchinterval(0.0005)
        signal.set_wakeup_fd(self._loop.wake_fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGINT, lambda *_: self._loop.post(self._interrupt))
        signal.signal(signal.SIGTERM, lambda *_: self._loop.post(self._terminate))
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, _: self._loop.post(lambda: self._signal_kernel(number)))
        self._control.start(self._verbs())
        in_background(Policy(self._lifecycle).run)
        in_background(self._checkpointer.run)
        in_background(self._outlive_server if self._front is None else self._outlive_front)
        self._loop.run()

        self._lifecycle.closing = True
        while self._loop.step(timeout_ms=20):  # the kernel's last words
            pass
        self._kernel.handover.drop_agent()
        self._kernel.guard.close()
        process = self._kernel.process
        if process is not None and self._code is not None:
            process.end_as_jupyter_would(shut_down=self._leaving)
        elif process is not None:
            process.end()
        self._router.clients.close()
        if self._code is not None:
            self._succession.close()
            if self._front is not None:
                self._lifecycle.mark.remove()  # the next kernel is told of the snapshot, and does not take it up
                with contextlib.suppress(OSError):
                    os.write(self._front, bytes([self._code]))
            self._lifecycle.mark.let_go()
            if self._kernel.hibernation:
                self._kernel.hibernation.close()
            with contextlib.suppress(OSError):  # out of processes; the keeper still stays
                afterlife.stay_for_jobs(self._code)
        return self._code

    def _open_ports(self, attached: Future[Any]) -> None:
        """Only now: were the supervisor to step aside, it would take the clients' first requests with it."""
        try:
            if attached.exception() is None:
                self._router.clients.bind("shell", "control")
                self._kernel.awake_process().note_manner()
                guarded(self._kernel.mend_folders)
        except zmq.ZMQError as error:
            log.error("Cannot listen on the kernel's ports: %s", error)
            self._finish(1)

    def _verbs(self) -> dict[str, Any]:
        lifecycle = self._lifecycle

        def then_status(verb: Any) -> Any:
            return lambda **args: (verb(**args), lifecycle.status())[1]

        def load(**fields: Any) -> dict[str, Any]:
            snapshot, operation = lifecycle.load(LoadOrder(**fields), None, lambda *_: {})
            moved = rewind.public(operation.move) if operation.move else {}
            return {**lifecycle.status(), "snapshot": snapshot.public(), "warnings": operation.warnings, **moved}

        def diff(name: str) -> dict[str, Any]:
            from .magic import comparison  # late, like the magic's verbs

            return comparison.with_kernel(lifecycle, name).public()

        def set_notebook(notebook: str | None) -> None:
            self._kernel.notebook = notebook
            lifecycle.take_up_sleeper(self._wait_until_started)

        return {
            "status": lifecycle.status,
            "save": lambda name, note, force: lifecycle.save(name, note, force).public(),
            "load": load,
            "get": lambda name, variables, new: lifecycle.get(name, variables, new).outcome(),
            "suspend": then_status(lifecycle.suspend),
            "resume": lambda: {"warnings": lifecycle.resume(), **lifecycle.status()},
            "hibernate": then_status(lifecycle.hibernate),
            "auto": then_status(self._kernel.set_timer),
            "checkpoints": then_status(self._kernel.set_checkpoints),
            "history": lambda: rewind.listing(self._kernel),
            "diff": diff,
            "check": lambda: lifecycle.check().public(),
            "replay": lambda: {"cells": self._kernel.handover.replay(), **lifecycle.status()},
            "save_on_exit": self._dismiss,
            "set_notebook": set_notebook,
        }

    def _wait_until_started(self) -> None:
        """Until the stand-in has all its answers."""
        deadline = time.monotonic() + _START_SECONDS
        while not (self._router.ready and self._router.replies.kernel_info):
            if time.monotonic() > deadline:
                raise GpuSnapError("busy", "The kernel has not started.", "Load the notebook's snapshot once it has.")
            time.sleep(0.01)

    def _dismiss(self, unless_wanted: bool = False, server_stops: bool = False) -> bool:
        """Before the server shuts this kernel down. False if it should not, as its user has come back meanwhile."""
        self._dismissed = True
        if server_stops and self._kernel.process:
            self._kernel.process.stopping_server = os.getppid()
        try:
            saved = self._lifecycle.save_on_exit(closes_files=True)
        finally:
            waiting = self._loop.call(lambda: any(request.is_work for request in self._router.ledger.held))
            if unless_wanted and (waiting or not self.is_asleep()):
                self._dismissed = False
                self._kernel.handover.pump()
        return self._dismissed or saved is None

    # The relay's Owner

    def is_asleep(self) -> bool:
        return self._kernel.sleep_state is not None

    def work_began(self, request: Request) -> None:
        self._kernel.history.note_work(request)
        if request.is_users_cell and not self._router.ran_code:
            crash_notices.at_first_cell(self._kernel, request)

    def advice_on(self, error: Message) -> str | None:
        return crash_notices.advice_on(self._kernel, error)

    def cell_ended(self, cell: Request) -> None:
        self._checkpointer.cell_ended(cell)

    def holds_back(self, cell: Request) -> bool:
        if self._checkpointer.holds_cells:
            self._checkpointer.note_waiting_cell()
            return True
        if self._held_back is None and self._front is not None and self._succession.has_more_to_tell:
            if cell is self._let_through:
                return False

            def let_through() -> None:
                self._held_back, self._let_through = None, cell
                self._router.pump()

            def tell() -> None:
                self._lifecycle.before_cell(cell, self._succession.before)
                self._loop.post(let_through)

            self._held_back = cell
            in_background(tell)
        return self._held_back is not None

    def wake(self, cell: Request | None) -> None:
        if not self._leaving and not self._dismissed:
            self._lifecycle.wake_for(cell)

    def serve(self, call: Call) -> None:
        in_background(lambda: _magic_verbs().serve(self._lifecycle, call))

    def runs_without_kernel(self, cell: Request) -> str | None:
        line: str | None = _magic_verbs().line_without_kernel(cell)
        return line

    def takes_interrupt(self) -> bool:
        return self._lifecycle.takes_interrupt(self._checkpointer.holds_cells)

    def shutdown_requested(self, request: Request) -> None:
        self._leaving = self._asked_to_shut_down = True
        self._checkpointer.stop()
        if (operation := self._lifecycle.operation) is not None:
            operation.cancel("stopped by a shutdown")

        def see_to_a_sleeper() -> None:
            self._lifecycle.wait_until_free()
            if not self._dismissed:
                self._lifecycle.mark.remove()
            if self._kernel.sleep_state == "suspended":
                # So that it closes its files as any other kernel does.
                with contextlib.suppress(GpuSnapError):
                    self._lifecycle.resume()
            if self.is_asleep():
                content = {"status": "ok", "restart": request.message.content.get("restart")}
                self._loop.call(lambda: self._router.replies.reply(request, content))
                self._finish(0)

        in_background(see_to_a_sleeper)

    # Signals and endings

    def _signal_kernel(self, number: int) -> None:
        if self._kernel.process is not None:
            self._kernel.process.send_signal(number)

    def _interrupt(self) -> None:
        if not self.takes_interrupt():
            self._signal_kernel(signal.SIGINT)

    def _terminate(self) -> None:
        """After a shutdown request this is the server losing patience; before one, the host is going down."""
        if self._leaving and self._lifecycle.operation is None and not self._saves_to_leave.locked():
            self._finish(128 + signal.SIGTERM)
        else:
            in_background(self._save_and_leave)

    def _outlive_server(self) -> None:
        server = int(os.environ.get("JPY_PARENT_PID") or 0)
        if server > 1:
            with contextlib.suppress(OSError, AttributeError):  # this tells at once, but not every Python has it
                ended = os.pidfd_open(server)
                if os.getppid() == server:
                    select.select([ended], [], [])
            while os.getppid() == server:
                time.sleep(0.05)
            self._router.server_gone = True
            self._save_and_leave()

    def _outlive_front(self) -> None:
        with contextlib.suppress(OSError):
            os.read(self._front or 0, 1)
        self._save_and_leave()

    def _save_and_leave(self) -> None:
        """A signal and the end of the client often come together, and the second must not cut the first one short."""
        self._router.server_gone |= self._front is not None
        if not self._saves_to_leave.acquire(blocking=False):
            return
        leaving, self._leaving = self._leaving, True
        self._checkpointer.stop()
        if not leaving:
            if (operation := self._lifecycle.operation) is not None and operation.verb == "wait":
                operation.cancel("stopped by a shutdown")
            self._succession.saving()
            try:
                # A plain kernel would end at once too.
                self._succession.ended(self._lifecycle.save_on_exit(closes_files=False), None)
            except GpuSnapError as error:  # it has been logged
                self._succession.ended(None, error)
        elif self._asked_to_shut_down and not self._dismissed and (process := self._kernel.process):
            # An operation has kept the request from it, and it has yet to close its files.
            self._lifecycle.wait_until_free(self._kernel.settings.exit_deadline)
            wait([process.exited], _CLOSING_SECONDS)
        self._finish(128 + signal.SIGTERM)

    def _kernel_exited(self, process: KernelProcess) -> None:
        def notice() -> None:
            if process is not self._kernel.process or process.ended:
                return
            if not self._attached.done():
                self._loop.stop()  # perhaps it is our way of starting it that fails
                return
            code = process.exited.result()
            self._finish(code if code >= 0 else 128 - code, ended=process)

        self._loop.post(notice)

    def _finish(self, code: int, ended: KernelProcess | None = None) -> None:
        """Stop, once the operation at hand is over: a save whose memory is written no longer needs the kernel."""

        def stop() -> None:
            if ended is not None and self._lifecycle.operation is not None:
                time.sleep(0.1)  # for its last words, before the operation is told that nobody will answer
                self._loop.call(lambda: self._kernel.handover.drop_agent() if ended is self._kernel.process else None)
            self._lifecycle.wait_until_free(self._kernel.settings.exit_deadline)
            if ended is None or ended is self._kernel.process:
                guarded(lambda: self._see_to_checkpoints(code, has_ended=ended is not None))
                self._code = code
                self._loop.post(self._loop.stop)

        in_background(stop)

    def _see_to_checkpoints(self, code: int, has_ended: bool) -> None:
        self._checkpointer.stop()
        if self._asked_to_shut_down:
            self._kernel.checkpoints.settle(_LAST_CHECKPOINT_SECONDS)
            if not self._dismissed:
                self._kernel.checkpoints.keep_only_last(self._kernel.notebook)
        elif has_ended and not self._leaving:
            crash_notices.at_exit(self._kernel, self._loop, code)
