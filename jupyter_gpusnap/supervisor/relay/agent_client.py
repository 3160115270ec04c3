"""One connection to a kernel. It is closed around every dump, as CRIU cannot save half a socket."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import zmq

from ...agent import wire
from ...errors import GpuSnapError
from ..process import PORTS, KernelProcess
from .clients import send
from .loop import Loop
from .messages import Message, Signer

_BURST = 64
# In a flood of output, waking for each message would cost more than passing it on.
_FLOOD, _GATHER_SECONDS = 16, 0.003
_MEND_SECONDS = 0.5


class AgentFailed(Exception):
    pass


class AgentClient:
    """Requests go to ipykernel's own sockets; all that comes back comes through the agent, in order."""

    def __init__(self, loop: Loop, process: KernelProcess) -> None:
        self.process = process
        self.name = os.urandom(4).hex()
        self._loop = loop
        # A context of its own: only ending one waits until its sockets are really closed.
        self._context = zmq.Context()
        self._context.linger = 0
        self._context.reconnect_ivl = 10
        self._context.sndhwm = self._context.rcvhwm = 0
        self._outbox = self._context.socket(zmq.PULL)
        self._outbox_path = os.path.join(process.folder, wire.OUTBOX)
        self._outbox.bind(f"ipc://{self._outbox_path}")
        self._inbox = self._connect(zmq.PUSH, os.path.join(process.folder, wire.INBOX))
        self._channels = {
            channel: self._connect(zmq.DEALER, f"{process.socket_prefix}-{PORTS[channel]}")
            for channel in ("shell", "control", "stdin")
        }
        self._streak = 0
        self._signer: Signer | None = None
        self._awaited: dict[str, Future[Any]] = {}
        self._early: list[list[bytes]] = []
        self._deliver: Callable[[list[bytes]], None] = self._early.append
        loop.watch(self._outbox, self._receive, busy=True)
        self._has_met = False  # cancelling the timer does not take back a call that it has posted
        self._mend_later()

    def _mend_later(self) -> None:
        self._timer = threading.Timer(_MEND_SECONDS, self._loop.post, [self._mend])
        self._timer.daemon = True
        self._timer.start()

    def _mend(self) -> None:
        """Until the agent has answered, a cleaner of the temporary folder can remove the names by which both meet.

        The outbox is bound anew: a link through /proc would lead nowhere in a kernel with a pid namespace.
        """
        if self._has_met or self._outbox.closed:
            return
        self._mend_later()
        with contextlib.suppress(OSError, GpuSnapError, zmq.ZMQError):  # the cleaner may still be at work
            self.process.mend_folders()
            if not os.path.exists(self._outbox_path):
                self._outbox.bind(f"ipc://{self._outbox_path}")

    def _connect(self, kind: int, path: str) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.connect(f"ipc://{path}")
        return socket

    def deliver_to(self, handler: Callable[[list[bytes]], None]) -> None:
        """Packets wait until this is called, so that a load can prepare for them."""
        self._deliver = handler
        for packet in self._early:
            handler(packet)
        self._early.clear()

    def on_bare_reply(self, callback: Callable[[], None]) -> None:
        """A kernel that answers on its own socket has no agent."""

        def bare() -> None:
            self._loop.forget(self._channels["shell"])
            callback()

        self._loop.watch(self._channels["shell"], bare)

    def forward(self, channel: str, prefix: list[bytes], message: Message) -> None:
        self._signer = self._signer or Signer(self.process.key)
        send(self._channels[channel], self._signer.frames(prefix, message))

    def command(self, verb: str, **args: Any) -> Future[Any]:
        """The future's callbacks run on the loop, in order with the kernel's messages."""
        number = os.urandom(8).hex()
        future = self._awaited[number] = Future()
        self._inbox.send(json.dumps({"id": number, "verb": verb, "args": args}).encode())
        return future

    def _receive(self) -> None:
        if not self._has_met:
            self._has_met = True
            self._timer.cancel()
        for _ in range(_BURST):
            try:
                packet = wire.unpack(self._outbox.recv(zmq.DONTWAIT))
            except zmq.Again:
                if self._streak > _FLOOD:
                    time.sleep(_GATHER_SECONDS)
                return
            self._streak = self._streak + 1 if packet[0] == b"iopub" else 0
            if packet[0] == wire.NOTE and "reply" in (note := json.loads(bytes(packet[1]))):
                self._settle(note)
            else:
                self._deliver(packet)
            if self._outbox.closed:
                return

    def _settle(self, note: dict[str, Any]) -> None:
        future = self._awaited.pop(note["reply"], None)
        if future is None:
            return
        if "failure" in note:
            future.set_exception(AgentFailed(note["failure"]))
        else:
            future.set_result(note["result"])

    def close(self) -> None:
        self._timer.cancel()
        self._loop.forget(self._outbox)
        self._loop.forget(self._channels["shell"])
        self._context.destroy(0)
        for future in self._awaited.values():
            future.set_exception(ConnectionError("the kernel has ended"))
        self._awaited.clear()
