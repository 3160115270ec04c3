"""Pausing the kernel, hanging up on it and connecting again. Called by operations, from their own threads."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from ...agent import wire
from ...errors import GpuSnapError
from ...operation import Operation
from ...store.manifest import QueuedCell
from ..process import KernelProcess
from .agent_client import AgentClient
from .ledger import Conversation, Request, SavedCall
from .loop import Loop
from .magic_answers import END_CELL, MagicAnswers
from .messages import Message
from .router import Call, Router

T = TypeVar("T")

_AGENT_PATIENCE, _TICK = 60, 0.1

_CUT_OFF = {
    "error": {
        "message": "This %gpusnap line was waiting when the snapshot was made, and did not finish.",
        "hint": "Run it again.",
    }
}


class Handover:
    def __init__(self, loop: Loop, router: Router, connection_file: str) -> None:
        self._loop = loop
        self._router = router
        self._connection_file = connection_file
        self.answers = MagicAnswers(loop, router)
        self.operation: Operation | None = None  # whose turn it is: cancelling it ends any wait for the kernel
        self.conversation = Conversation()  # what the kernel was in the middle of when it was last hung up on
        self._hanging_up: Future[None] | None = None  # after a `hang_up` that was given up

    def ask(self, verb: str, **args: Any) -> Any:
        return self.wait(self._loop.call(lambda: self._agent().command(verb, **args)))

    def wait(self, future: Future[T], at_work: Callable[[], bool] = lambda: False) -> T:
        """For the agent, which needs Python's global lock. The time in which the kernel is `at_work` is not counted."""
        operation = self.operation
        patience = math.inf if operation and operation.has_deadline else _AGENT_PATIENCE
        while not wait([future], _TICK).done:
            if operation is not None:
                operation.advance(0)
            if (patience := patience - _TICK * (not at_work())) <= 0:
                raise GpuSnapError(
                    "busy",
                    f"The kernel did not respond for {_AGENT_PATIENCE} s: "
                    "it is in one long call that holds Python's global lock.",
                    "Try again when that call has returned.",
                )
        try:
            return future.result()
        except ConnectionError:
            raise _ended() from None

    def _agent(self) -> AgentClient:
        if self._router.agent is None:
            raise _ended()
        return self._router.agent

    def running_cells(self) -> list[Request]:
        return self._loop.call(lambda: [c for c in self._router.ledger.running_cells() if c.started and not c.quiet])

    def working_cells(self) -> list[Request]:
        """Those that may change the kernel's state. Cheap enough to poll: an idle kernel's loop is not woken."""
        return [cell for cell in self.running_cells() if cell.is_work] if self._router.ledger.sent else []

    def tell_running_cells(self, text: str) -> None:
        for cell in self.running_cells():
            self._loop.call(functools.partial(self._router.replies.tell, cell, text))

    def queued_cells(self) -> tuple[QueuedCell, ...]:
        return self._loop.call(lambda: self._router.left_in_queue + self._router.ledger.queued_cells())

    def replay(self) -> int:
        return self._loop.call(self._router.replay)

    def run_first(self, code: str) -> None:
        """Unseen, and before any request that waits."""

        def queue() -> None:
            self._router.ledger.held.insert(0, unseen(code))
            self._router.pump()

        self._loop.call(queue)

    def stop_debugger(self) -> None:
        """As a page would. The next `pause` waits for it."""
        router, arguments = self._router, {"restart": False, "terminateDebuggee": False}
        content = {"type": "request", "command": "disconnect", "seq": 0, "arguments": arguments}

        def disconnect() -> None:
            if router.replies.debugging and router.agent is not None:
                router.send(Request("control", Message.build("debug_request", content), audience=None, quiet=True))

        self._loop.call(disconnect)

    # Pausing

    def pause(self) -> None:
        """From here to `unpause`, the kernel starts no request. Those it has begun go on."""
        router = self._router

        def recall() -> Future[Any] | None:
            already, router.paused = router.paused, True
            if already or router.agent is None:
                return None
            router.ready, epoch = False, new_epoch()
            recalled = router.agent.command("recall", epoch=epoch)
            # As a callback, so that the ledger is right even if the agent answers after we give up.
            self._accept_after(recalled, epoch)
            return recalled

        if self._hanging_up is not None:
            self.wait(self._hanging_up)
            self._hanging_up = None
        if (recalled := self._loop.call(recall)) is not None:
            self.wait(recalled)
            deadline = time.monotonic() + 5
            while (pending := self._loop.call(self._control_pending)) and time.monotonic() < deadline:
                time.sleep(0.005)
            for request in pending:
                request.given_up = True

    def one_cell_at_a_time(self) -> None:
        """Until no cell is left. Those that wait in the kernel are taken back, without waiting for that."""
        router = self._router

        def recall() -> None:
            router.one_by_one = True
            waiting = any(not cell.started for cell in router.ledger.running_cells())
            if waiting and router.ready and not router.paused and router.agent is not None:
                router.ready, epoch = False, new_epoch()
                self._accept_after(router.agent.command("recall", epoch=epoch), epoch)

        self._loop.call(recall)

    def _control_pending(self) -> list[Request]:
        return [each for each in self._router.ledger.sent.values() if each.channel == "control" and not each.given_up]

    def _accept_after(self, command: Future[Any], epoch: str) -> None:
        command.add_done_callback(lambda done: None if done.exception() else self.accept(epoch))

    def accept(self, epoch: str) -> None:
        router = self._router
        router.ledger.recall()
        router.epoch, router.ready, router.one_by_one = epoch, True, True
        router.pump()

    def unpause(self) -> None:
        def carry_on() -> None:
            self._router.paused = False
            self._router.pump()

        self._loop.call(carry_on)

    def tidy(self) -> None:
        def forget_then_pump() -> None:
            if self._router.ready:
                self._router.ledger.forget_unanswered()
                self._router.pump()

        if self._router.ledger.sent:
            self._loop.post(forget_then_pump)

    def pump(self) -> None:
        self._loop.post(self._router.pump)

    # Hanging up and reconnecting

    def hang_up(self, call: Call | None, after_load: dict[str, Any]) -> None:
        """Close every connection. `after_load` is what `call` will be told in a kernel loaded from here."""
        router = self._router
        described: Future[Conversation] = Future()

        def close(done: Future[Any]) -> None:
            if (error := done.exception()) is not None:
                router.ready = router.agent is not None
                described.set_exception(error)
                return
            ending = call.cell if call and after_load is END_CELL else None
            calls = (SavedCall(n, after_load if waiting is call else _CUT_OFF) for n, waiting in router.calls.items())
            self.drop_agent()
            described.set_result(Conversation(router.ledger.describe(ending), tuple(calls), router.replies.count))

        def detach() -> AgentClient:
            agent, router.ready = self._agent(), False
            agent.command("detach").add_done_callback(close)
            return agent

        agent = self._loop.call(detach)
        try:
            self.conversation = self.wait(described)
        except GpuSnapError:
            # The agent will still hang up when it gets to it, and is then connected again.
            self._hanging_up = reconnected = Future[None]()

            def reconnect(_: object) -> None:
                if not described.exception():
                    self.reconnect(agent.process)
                reconnected.set_result(None)

            self._loop.call(lambda: described.add_done_callback(reconnect))
            raise

    def drop_agent(self) -> None:
        def drop() -> None:
            agent, self._router.agent, self._router.ready = self._router.agent, None, False
            if agent is not None:
                agent.close()

        self._loop.call(drop)

    def attach(self, process: KernelProcess, epoch: str) -> tuple[AgentClient, Future[Any]]:
        process.mend_folders()
        agent = AgentClient(self._loop, process)
        return agent, agent.command("attach", folder=process.folder, connection_file=self._connection_file, epoch=epoch)

    def connect_first(self, process: KernelProcess, epoch: str) -> tuple[AgentClient, Future[Any]]:
        """On the loop. The probes give the stand-in its answers, and show whether the agent has loaded."""
        router = self._router
        agent, attached = self.attach(process, epoch)
        router.agent, router.epoch = agent, epoch

        def until_started(packet: list[bytes]) -> None:
            router.from_kernel(packet)
            if router.replies.kernel_info is not None:
                agent.deliver_to(router.from_kernel)
                # No sooner: ipykernel 7.3 can lose a control request that is waiting when it starts.
                probe = Message.build("debug_request", {"type": "request", "command": "debugInfo", "seq": 0})
                router.ledger.held.append(Request("control", probe, audience=None, quiet=True))
                router.pump()

        agent.deliver_to(until_started)
        router.send(Request("shell", Message.build("kernel_info_request", {}), audience=None, quiet=True))

        def welcome(done: Future[Any]) -> None:
            if done.exception() is None:
                process.pid, process.shim_report, router.ready = (
                    done.result()["pid"],
                    done.result()["shim_report"],
                    True,
                )
                if done.result()["greets_subscribers"]:
                    router.clients.greet_subscribers()
                router.pump()

        attached.add_done_callback(welcome)
        return agent, attached

    def reconnect(self, process: KernelProcess) -> None:
        """To the kernel that was hung up on. Does not wait: a busy kernel answers when it can."""

        def connect() -> None:
            if self._router.agent is None and not process.ended:
                epoch = new_epoch()
                agent, attached = self.attach(process, epoch)
                agent.command("carry_on", **self.subshells())
                self.install(agent)
                self._accept_after(attached, epoch)

        self._loop.call(connect)

    @contextlib.contextmanager
    def dismissing(self, process: KernelProcess) -> Iterator[None]:
        """The kernel that was hung up on is asked to shut down once it runs. No client hears any more of it."""

        def connect() -> AgentClient:
            agent, _ = self.attach(process, epoch := new_epoch())
            agent.deliver_to(lambda _: None)
            request = Message.build("shutdown_request", {"restart": False})
            agent.command("carry_on", **self.subshells()).add_done_callback(
                lambda done: (
                    None
                    if isinstance(done.exception(), ConnectionError)
                    else agent.forward("control", [wire.ticket(epoch, 0)], request)
                )
            )
            return agent

        agent = self._loop.call(connect)
        try:
            yield
        finally:
            self._loop.call(agent.close)

    def install(self, agent: AgentClient) -> None:
        self._router.agent = agent
        for call, outcome in self.answers.unsent:
            agent.command("answer", call=call, outcome=outcome)
        self.answers.unsent.clear()
        agent.deliver_to(self._router.from_kernel)

    def subshells(self) -> dict[str, Any]:
        busy = [request.subshell for request in self._router.ledger.sent.values()]
        return {"subshells": self._router.replies.subshells, "busy_subshells": busy}


def unseen(code: str) -> Request:
    content = {"code": code, "silent": True, "allow_stdin": False}
    return Request("shell", Message.build("execute_request", content), audience=None, quiet=True)


def new_epoch() -> str:
    return os.urandom(6).hex()


def _ended() -> GpuSnapError:
    return GpuSnapError("not_found", "The kernel ended in the middle of this.", "Restart it and load a snapshot.")
