"""Passes messages between the clients and the kernel, and decides which must wait. Runs on the loop."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ...agent import wire
from ...store.manifest import QueuedCell
from .agent_client import AgentClient
from .clients import Clients
from .ledger import Ledger, Request
from .loop import Loop
from .messages import Message
from .replies import Replies

_LAST_CELL_CHARACTERS = 500


@dataclass(frozen=True)
class Call:
    """A `%gpusnap` line, or a completion of one. Without an id, the supervisor runs the cell itself."""

    id: int | None
    verb: str
    line: str
    cell: Request | None


class Owner(Protocol):
    """What the relay needs of the supervisor."""

    def is_asleep(self) -> bool: ...
    def work_began(self, request: Request) -> None: ...
    def advice_on(self, error: Message) -> str | None: ...
    def cell_ended(self, cell: Request) -> None: ...
    def holds_back(self, cell: Request) -> bool: ...
    def wake(self, cell: Request | None) -> None: ...
    def serve(self, call: Call) -> None: ...
    def runs_without_kernel(self, cell: Request) -> str | None: ...
    def takes_interrupt(self) -> bool: ...
    def shutdown_requested(self, request: Request) -> None: ...


class Router:
    def __init__(self, loop: Loop, connection_file: str, owner: Owner) -> None:
        self.clients = Clients(loop, connection_file, self._from_client)
        self.replies = Replies(self.clients)
        self.ledger = Ledger()
        self.agent: AgentClient | None = None
        self.calls: dict[int, Call] = {}
        self.epoch = ""
        self.ready = False  # the agent is known to accept `epoch`
        self.paused = False
        # After a recall, cells go one at a time: ipykernel cannot abort those that it has not been given.
        self.one_by_one = False
        self.always_one_by_one = False
        self.last_cell = ""
        self.ran_code = False
        self.left_in_queue: tuple[QueuedCell, ...] = ()  # of the snapshot that was loaded, until a cell is sent
        self.server_gone = False
        self.last_activity = time.monotonic()
        self.on_count: Callable[[Request], None] = lambda _: None
        self._owner = owner
        self._numbers = itertools.count()

    # From the clients

    def _from_client(self, channel: str, message: Message) -> None:
        if channel == "stdin":
            self._pass_input(message)
            return
        request = Request(channel, message, audience=message)
        kind = message.kind
        self.replies.overhear(kind, message)
        if kind == "interrupt_request" and self._owner.takes_interrupt():
            self.replies.reply(request, {"status": "ok"})
            return
        if kind == "shutdown_request":
            self._owner.shutdown_requested(request)
        if self.left_in_queue and request.is_users_cell and request.is_work:
            self.left_in_queue = ()
        self.ledger.held.append(request)
        self.pump()

    def replay(self) -> int:
        cells = [cell for cell in self.ledger.running_cells() if cell.started and not cell.quiet and not cell.idle]
        for cell in cells:
            self.replies.replay(cell)
            if self.agent is not None and self.ready and not self.paused and (shown := cell.transcript.widgets()):
                self.agent.command("reopen_widgets", shown=shown)
        return len(cells)

    def cells_at_death(self) -> list[Request]:
        """A cell can end its kernel before the word that it has begun is out."""
        cells = [cell for cell in self.ledger.running_cells() if not cell.replied and not cell.quiet]
        if cells and not any(cell.started for cell in cells):
            self._note_start(self.ledger.mark_started(cells[0].ticket or b""))
        for cell in cells:
            if cell.started and cell.count is None and cell.is_users_cell:
                cell.count = self.replies.count + 1
                self.on_count(cell)
        return [cell for cell in cells if cell.started]

    def _pass_input(self, message: Message) -> None:
        if self.agent is not None and self.ready and not self.paused:
            for request in self.ledger.sent.values():
                request.prompt = None
            self.agent.forward("stdin", [], message)
        else:
            self.ledger.held.append(Request("stdin", message, audience=None))

    def pump(self) -> None:
        """Move on every held request that can. Called whenever that may have changed."""
        if not self.ledger.held:
            self.one_by_one = self.one_by_one and bool(self.ledger.running_cells())
            return
        asleep = self._owner.is_asleep()
        waiting, self.ledger.held = self.ledger.held, []
        blocked: set[str | None] = set()  # subshells on which an earlier cell waits
        for request in waiting:
            if request.doomed:
                self.replies.abort(request)
            elif (request.is_cell and request.subshell in blocked) or not self._dispatch(request, asleep):
                self.ledger.held.append(request)
                if request.is_cell:
                    blocked.add(request.subshell)

    def _dispatch(self, request: Request, asleep: bool) -> bool:
        if self.paused or not (asleep or self.ready):
            return self.replies.answer_idle_question(request, asleep=False)
        if request.is_cell and self._behind_another_cell(request, asleep):
            return False
        if request.is_users_cell and self._owner.holds_back(request):
            return False
        if not asleep:
            self.send(request)
        elif request.is_cell and (line := self._owner.runs_without_kernel(request)) is not None:
            self.replies.begin(request)
            self._serve(Call(None, "magic", line, request))
        elif not self.replies.answer_idle_question(request, asleep=True):
            if request.is_work or request.message.kind.endswith("_request"):
                self._owner.wake(request if request.is_cell else None)
            return False
        return True

    def _behind_another_cell(self, cell: Request, asleep: bool) -> bool:
        if any(asleep or call.id is None for call in self.calls.values()):
            return True  # the supervisor has yet to finish that one
        ahead = [other for other in self.ledger.running_cells() if other.subshell == cell.subshell]
        return (
            any(not other.quiet for other in ahead)
            if asleep
            else (self.one_by_one or self.always_one_by_one) and bool(ahead)
        )

    def send(self, request: Request) -> None:
        assert self.agent is not None
        if request.channel == "stdin":
            self._pass_input(request.message)
            return
        ticket = wire.ticket(self.epoch, next(self._numbers))
        self.ledger.mark_sent(request, ticket)
        self.agent.forward(request.channel, [ticket, *request.message.idents], request.message)

    # From the kernel

    def from_kernel(self, packet: list[bytes]) -> None:
        channel = packet[0]
        if channel == b"iopub":
            self._pass_output(self._restamped(packet))
        elif channel == b"started":
            self._note_start(self.ledger.mark_started(packet[1]))
        elif channel == b"failed":
            for request in [each for each in self.ledger.sent.values() if each.ticket == packet[1]]:
                request.idle = request.replied = True
                self._settle(request)
        elif channel == wire.NOTE:
            note = json.loads(bytes(packet[1]))
            self._serve(Call(note["call"], note["verb"], note["line"], self.ledger.sent.get(note["request"])))
        else:
            self._pass_reply(channel.decode(), self._restamped(packet))

    def _restamped(self, packet: list[bytes]) -> Message:
        return Message.from_frames(packet[1:]).restamp(self.agent.name if self.agent else "")

    def _serve(self, call: Call) -> None:
        self.calls[-1 if call.id is None else call.id] = call
        self._owner.serve(call)

    def _note_start(self, request: Request | None) -> None:
        if request is not None and request.is_work and not request.message.content.get("silent"):
            self.last_activity = time.monotonic()
            if self.replies.is_editors_own(request):
                return
            self._owner.work_began(request)
            if request.is_cell:
                self.ran_code = True
                self.last_cell = request.code[:_LAST_CELL_CHARACTERS]

    def _pass_output(self, message: Message) -> None:
        kind = message.kind
        request = self.ledger.sent.get(message.parent_id or "")
        if kind.startswith("comm"):
            self.replies.overhear(kind, message)
        elif kind in ("stream", "display_data", "update_display_data"):
            self.last_activity = time.monotonic()
        if request is None:
            self.clients.publish(message, message.idents)
            return
        if kind == "execute_input":
            request.count = self.replies.count = message.content.get("execution_count", 0)
            self.on_count(request)
        elif request.is_cell:
            request.transcript.add(kind, message)
            if self.server_gone:
                request.unheard.add(kind, message)
        idle = kind == "status" and message.content.get("execution_state") == "idle"
        stands_for_another = request.audience is not None and request.audience is not request.message
        if stands_for_another and request.audience is not None:
            message.set_parent(request.audience)
        # A request that takes a count of its own must say so, or the cell would keep the replaced kernel's.
        repeats_input = stands_for_another and kind == "execute_input" and not request.is_users_cell
        unwanted = ("status", "error") if request.quiet else ("execute_input",) if repeats_input else ()
        if kind == "error" and request.is_cell and not request.quiet and (advice := self._owner.advice_on(message)):
            self.replies.tell(request, advice, about=message)
        elif kind not in unwanted and not (stands_for_another and kind == "status" and not idle):
            self.clients.publish(message, message.idents)
        if idle:
            request.idle = True
            self._settle(request)

    def _pass_reply(self, channel: str, message: Message) -> None:
        self.replies.overhear(message.kind, message)
        request = self.ledger.sent.get(message.parent_id or "")
        if request is None:
            # A type that only this kernel knows. The frames are: our socket, the ticket, the client.
            if len(message.idents) > 2 and wire.epoch_of(message.idents[1]) == self.epoch:
                self.clients.reply(channel, message.idents[2:], message)
            return
        if request.audience is not None:
            message.set_parent(request.audience)
            self.clients.reply(channel, request.audience.idents, message)
        if channel == "stdin":
            request.prompt = message.content
            if request.audience is None:
                self.replies.ask_for_input(request)
            return
        request.replied = True
        if request.is_cell and not request.quiet and message.content.get("status") == "error":
            self.ledger.doom_queue(request)
        self._settle(request)

    def _settle(self, request: Request) -> None:
        if self.ledger.settle(request) and request.is_cell:
            if not request.message.content.get("silent") and not request.only_magics:
                self.last_activity = time.monotonic()
            self._owner.cell_ended(request)
            self.pump()
