"""What a running cell has shown so far, for a page that did not see it: after a reload, a restart or a kill."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from ...units import MIB
from .messages import Message

LIMIT = MIB
_LONGEST_STREAM = 16 * MIB  # that is read for the sake of its end
_SHOWN = ("stream", "display_data", "execute_result", "error")
_KEPT = (*_SHOWN, "update_display_data", "clear_output", "comm_close")
_WIDGET = "application/vnd.jupyter.widget-view+json"


@dataclass(frozen=True)
class Outputs:
    shown: tuple[dict[str, Any], ...] = ()  # each has `msg_type` and `content`
    truncated: bool = False  # the start is missing


class Transcript:
    """Messages are only collected as they pass. They are read when asked for, or when there are too many."""

    def __init__(self, earlier: Outputs | None = None) -> None:
        self._shown = list(earlier.shown) if earlier else []
        self._truncated = bool(earlier and earlier.truncated)
        self.messages = self.bytes = 0  # all that have passed, whether kept or not
        self._unread: list[Message] = []
        self._unread_bytes = 0
        self._clear_at_next = False
        self._captors: set[str] = set()  # Output widgets, which take what the cell shows inside `with widget:`

    def add(self, kind: str, message: Message) -> None:
        size = sum(map(len, message.parts))
        self.messages, self.bytes = self.messages + 1, self.bytes + size
        if kind in _KEPT or (kind == "comm_msg" and b'"msg_id"' in bytes(message.parts[3][:256])):
            self._unread.append(message)
            self._unread_bytes += size
            if self._unread_bytes > LIMIT:
                self.outputs()

    def outputs(self) -> Outputs:
        unread, self._unread, self._unread_bytes = self._unread, [], 0
        for message in unread:
            if len(message.parts[3]) > (_LONGEST_STREAM if message.kind == "stream" else LIMIT):
                self._shown, self._truncated = [], True
            else:
                self._apply(message.kind, message.content)
        self._shown = _joined(self._shown)
        self._trim()
        return Outputs(tuple(self._shown), self._truncated)

    def widgets(self) -> list[str]:
        return list(filter(None, map(_widget, self.outputs().shown)))

    def _apply(self, kind: str, content: dict[str, Any]) -> None:
        if kind == "comm_msg":
            captures = content.get("data", {}).get("state", {}).get("msg_id")
            (self._captors.add if captures else self._captors.discard)(content["comm_id"])
        elif kind == "comm_close":  # as tqdm does with an inner bar
            self._shown = [output for output in self._shown if _widget(output) != content["comm_id"]]
        elif kind == "update_display_data":
            for number, output in enumerate(self._shown):
                if output["content"].get("transient") == content.get("transient"):
                    self._shown[number] = {**output, "content": {**output["content"], **content}}
        elif not self._captors:
            waits = kind == "clear_output" and bool(content.get("wait"))
            if not waits and (self._clear_at_next or kind == "clear_output"):
                self._shown, self._truncated = [], False
            self._clear_at_next = waits
            self._shown += [{"msg_type": kind, "content": content}] * (kind in _SHOWN)

    def _trim(self) -> None:
        room = LIMIT
        for number, output in reversed(list(enumerate(self._shown))):
            text = output["content"].get("text")
            size = len(text or json.dumps(output))
            if size > room:
                lines = (text or "")[size - room :].partition("\n")[2]
                self._shown[: number + 1] = [_with_text(output, lines)] * bool(lines)
                self._truncated = True
                return
            room -= size


def _widget(output: dict[str, Any]) -> Any:
    return output["content"].get("data", {}).get(_WIDGET, {}).get("model_id")


def _with_text(output: dict[str, Any], text: str) -> dict[str, Any]:
    return {**output, "content": {**output["content"], "text": text}}


def _joined(shown: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With one output for each run of a stream, and only the last state of each progress bar in it."""
    runs: list[list[dict[str, Any]]] = []
    for output in shown:
        name = output["msg_type"] == "stream" and output["content"].get("name")
        if name and runs and runs[-1][0]["content"].get("name") == name:
            runs[-1].append(output)
        else:
            runs.append([output])
    return [
        _with_text(run[0], _overprinted("".join(output["content"].get("text", "") for output in run)))
        if run[0]["msg_type"] == "stream"
        else run[0]
        for run in runs
    ]


def _overprinted(text: str) -> str:
    def visible(line: str) -> str:
        *earlier, last = line.split("\r")
        under = ""
        for part in earlier:
            under = part + under[len(part) :]
        # The cursor must stay where it is, for what is printed next.
        return last if len(last) >= len(under) else f"{under}\r{last}"

    return "\n".join(map(visible, text.split("\n"))) if "\r" in text else text
