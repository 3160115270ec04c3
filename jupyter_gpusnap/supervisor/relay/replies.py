"""What the supervisor says in the kernel's place: when it sleeps, or when it has been replaced."""

from __future__ import annotations

import os
import platform
import re
import uuid
from collections.abc import Callable
from typing import Any

from .clients import Clients
from .ledger import Request
from .messages import Message

# VS Code has no session to name a kernel's notebook, but sets this variable as the kernel starts.
_VS_CODE_NOTEBOOK = re.compile(r'^__vsc_ipynb_file__ = "(/[^\0\n]*)"$', re.MULTILINE)
_REPLAYED_CODE = 500
_FLOOD_MESSAGES, _FLOOD_BYTES = 300, 300_000  # a tenth of the server's default limits


class Replies:
    """It listens in on the kernel, to know what the clients have been told."""

    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self.kernel_info: dict[str, Any] | None = None
        self.subshells: list[str] = []
        self.comms: dict[str, str] = {}  # id -> target
        self.count = 0
        self.debugging = False
        self._in_vs_code = False
        self.on_notebook: Callable[[str], None] = lambda _: None
        self._debug_info: dict[str, Any] = {"isStarted": False, "breakpoints": [], "stoppedThreads": []}

    def overhear(self, kind: str, message: Message) -> None:
        if kind == "comm_open":
            self.comms[str(message.content.get("comm_id"))] = str(message.content.get("target_name"))
        elif kind == "comm_close":
            self.comms.pop(str(message.content.get("comm_id")), None)
        elif kind == "execute_request" and not message.content.get("store_history", True):
            if named := _VS_CODE_NOTEBOOK.search(str(message.content.get("code"))):
                self._in_vs_code = True
                self.on_notebook(named[1].replace("\\\\", "\\"))
        elif kind == "kernel_info_reply":
            self.kernel_info = message.content
        elif kind == "create_subshell_reply" and "subshell_id" in message.content:
            self.subshells.append(message.content["subshell_id"])
        elif kind == "delete_subshell_request":
            self.subshells = [name for name in self.subshells if name != message.content.get("subshell_id")]
        elif kind == "debug_request" and message.content.get("command") in ("initialize", "disconnect"):
            self.debugging = message.content["command"] == "initialize"
        elif kind == "debug_reply" and message.content.get("command") == "debugInfo":
            self._debug_info = message.content.get("body", self._debug_info)

    def is_editors_own(self, request: Request) -> bool:
        """VS Code runs code of its own in every kernel, and does not mark it as silent."""
        return request.is_cell and not request.is_users_cell and (self._in_vs_code or "_VSCODE_" in request.code)

    def answer_idle_question(self, request: Request, asleep: bool) -> bool:
        """Answer what pages ask by themselves, if it can be done without the kernel."""
        kind, asked = request.message.kind, request.message.content
        if kind == "kernel_info_request" and self.kernel_info is not None:
            content = self.kernel_info
        elif not asleep or (found := self._while_asleep(kind, asked)) is None:
            return False
        else:
            content = {"status": "ok", **found}
        self.reply(request, content)
        return True

    def _while_asleep(self, kind: str, asked: dict[str, Any]) -> dict[str, Any] | None:
        match kind.removesuffix("_request"):
            case "comm_info":
                wanted = asked.get("target_name")
                return {"comms": {c: {"target_name": t} for c, t in self.comms.items() if wanted in (None, t)}}
            case "complete":
                cursor = asked.get("cursor_pos", 0)
                return {"matches": [], "cursor_start": cursor, "cursor_end": cursor, "metadata": {}}
            case "inspect":
                return {"found": False, "data": {}, "metadata": {}}
            case "is_complete":
                return {"status": "unknown"}
            case "history":
                return {"history": []}
            case "interrupt" | "delete_subshell":
                return {}
            case "create_subshell":
                self.subshells.append(str(uuid.uuid4()))
                return {"subshell_id": self.subshells[-1]}
            case "list_subshell":
                return {"subshell_id": self.subshells}
            case "usage":
                return {"hostname": platform.node(), "pid": os.getpid(), "kernel_cpu": 0, "kernel_memory": 0}
            case "debug" if asked.get("command") == "debugInfo":
                response = {"type": "response", "request_seq": asked.get("seq"), "success": True}
                return {**response, "command": "debugInfo", "body": self._debug_info}
        return None

    def status(self, state: str, parent: Message | None) -> None:
        self._clients.announce("status", {"execution_state": state}, parent)

    def begin(self, request: Request) -> None:
        if request.audience is not None and not request.started:
            self.status("busy", request.audience)
        request.started = True

    def reply(self, request: Request, content: dict[str, Any]) -> None:
        """Send whatever part of busy, reply and idle the client has not had yet."""
        audience = request.audience
        self.begin(request)
        if audience is not None and not request.replied and audience.kind.endswith("_request"):
            kind = audience.kind.replace("_request", "_reply")
            metadata = {"status": content.get("status")} if request.is_cell else {}
            self._clients.reply(request.channel, audience.idents, Message.build(kind, content, audience, metadata))
        if not request.quiet and not request.idle:
            self.status("idle", audience or request.message)

    def ask_for_input(self, cell: Request) -> None:
        if cell.audience is not None:
            prompt = Message.build("input_request", cell.prompt or {}, cell.audience)
            self._clients.reply("stdin", cell.audience.idents, prompt)
        else:
            text = "This cell waits in input(), which cannot ask here. Interrupt it, or use `%gpusnap load`.\n"
            self._clients.announce("stream", {"name": "stderr", "text": text}, cell.message)

    def abort(self, request: Request) -> None:
        self.reply(request, {"status": "aborted"})

    def replay(self, cell: Request) -> None:
        """In order with the cell's live output, so that a page can take one and go on with the other."""
        outputs = cell.transcript.outputs()
        content = {
            "cell_id": cell.cell_id,
            "execution_count": cell.count,
            "code": cell.code[:_REPLAYED_CODE],
            "loaded": cell.loaded,
            "outputs": outputs.shown,
            "truncated": outputs.truncated,
        }
        self._clients.announce("gpusnap_replay", content, cell.audience or cell.message)

    def output(self, cell: Request, kind: str, content: dict[str, Any]) -> None:
        message = Message.build(kind, content, cell.audience or cell.message)
        cell.transcript.add(kind, message)
        self._clients.publish(message, [kind.encode()])

    def _end_flood(self, cell: Request) -> None:
        """Past its rate limits, the server drops all output until it sees an idle status."""
        floods = cell.transcript.messages > _FLOOD_MESSAGES or cell.transcript.bytes > _FLOOD_BYTES
        if floods and not cell.idle:  # or the kernel would look busy from now on
            for state in ("idle", "busy"):
                self.status(state, None)

    def tell(self, cell: Request, text: str, about: Message | None = None) -> None:
        """`about` is the kernel's own message, which goes first. Both get through, whatever the cell has printed."""
        self._end_flood(cell)
        if about:
            self._clients.publish(about, about.idents)
        self.output(cell, "stream", {"name": "stderr", "text": f"gpusnap: {text}\n"})

    def show(self, cell: Request, outcome: dict[str, Any]) -> None:
        self.begin(cell)
        if outcome.get("html"):
            data = {"text/plain": outcome["text"], "text/html": outcome["html"]}
            self.output(cell, "display_data", {"data": data, "metadata": {}})
        elif outcome.get("text"):
            self.output(cell, "stream", {"name": "stdout", "text": outcome["text"] + "\n"})

    def succeed(self, cell: Request) -> None:
        count = self.count if cell.count is None else cell.count
        self.reply(cell, {"status": "ok", "execution_count": count, "user_expressions": {}, "payload": []})

    def fail(self, cell: Request, text: str, kind: str = "GpuSnapError") -> None:
        """An ordinary cell error, like the one that the magic raises."""
        error = {"ename": kind, "evalue": text, "traceback": [f"\x1b[31m{kind}\x1b[0m: {text}"]}
        self.begin(cell)
        if not cell.quiet and not cell.replied:
            self._clients.announce("error", error, cell.audience or cell.message)
        count = self.count if cell.count is None else cell.count
        self.reply(cell, {"status": "error", "execution_count": count, "user_expressions": {}, **error})
