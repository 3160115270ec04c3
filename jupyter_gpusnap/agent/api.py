"""Save this kernel from Python: in a cell, a callback or a thread. This is `jupyter_gpusnap.api`."""

from __future__ import annotations

import dataclasses
import json
import os
import signal
import sys
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

from . import parcels, wire

__all__ = ["GpuSnapError", "Saved", "Snapshot", "Status", "Variable", "get", "save", "snapshots", "status"]

_T = TypeVar("_T")


class GpuSnapError(Exception):
    """`message` is the cause and `hint` the remedy. `code` is one of the REST API's, such as `no_space`."""

    def __init__(self, code: str, message: str, hint: str) -> None:
        super().__init__(code, message, hint)
        self.code, self.message, self.hint = code, message, hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}"


@dataclass(frozen=True)
class Variable:
    name: str
    type: str
    bytes: int
    gpu: bool
    value: str  # a small one, as Python writes it
    summary: str  # its shape, type of element and device, or its length


@dataclass(frozen=True)
class Snapshot:
    name: str
    note: str
    notebook: str | None
    created: datetime
    automatic: bool
    pinned: bool
    has_previous: bool
    size_bytes: int
    added_bytes: int
    gpu_bytes: int
    host_bytes: int
    variables: tuple[Variable, ...]  # the largest
    values: dict[str, str]  # some small ones, by name
    last_cell: str
    warnings: tuple[str, ...]  # what will not survive


@dataclass(frozen=True)
class Saved:
    name: str
    loaded: bool  # whether this is the kernel that was loaded from it
    snapshot: Snapshot | None  # None in that kernel, whose memory was written before the save had ended


@dataclass(frozen=True)
class Status:
    state: str
    notebook: str | None
    gpu_bytes: int
    host_bytes: int
    last_snapshot: Snapshot | None


def save(name: str | None = None, note: str = "", *, force: bool = False) -> Saved:
    """Write a snapshot, and return once it is durable. In a kernel that is loaded from it, this returns again.

    `force` takes the name even from another notebook.
    """
    outcome = _ask("save", name=name, note=note, force=bool(force))
    if "loaded" in outcome:
        return Saved(outcome["loaded"], True, None)
    return Saved(outcome["result"]["name"], False, _snapshot(outcome["result"]))


def get(name: str, variable: str) -> Any:
    """That variable's value in that snapshot. No variable of this kernel changes."""
    objects, receipt = parcels.unpack(_ask("get", name=name, variable=variable)["result"], bind=False)
    if "failure" in receipt:
        raise GpuSnapError("cannot_load", *receipt["failure"])
    return objects["value"]


def snapshots(pattern: str | None = None, *, all_notebooks: bool = False) -> list[Snapshot]:
    """This notebook's, newest first. `pattern` is as for `%gpusnap list`."""
    return list(map(_snapshot, _ask("snapshots", pattern=pattern, everything=bool(all_notebooks))["result"]))


def status() -> Status:
    """This kernel's state and memory, and its notebook's last snapshot."""
    fields = _ask("status")["result"]
    return _record(Status, fields, last_snapshot=fields["last_snapshot"] and _snapshot(fields["last_snapshot"]))


def _ask(verb: str, **args: Any) -> dict[str, Any]:
    for name, value in args.items():
        if not isinstance(value, (str, bool, type(None))):
            cause = f"The {name} must be text, and is of type {type(value).__name__}."
            raise GpuSnapError("bad_request", cause, "Use str(), an f-string or a snapshot's `.name`.")
    call = getattr(sys.modules.get(wire.MODULE), wire.CALL, None)
    if call is None:
        raise _unsupervised()
    while True:
        outcome: dict[str, Any] = call("api", json.dumps({"verb": verb, "args": args}))
        if outcome.get("interrupted"):
            # The supervisor took the user's interrupt to stop the save. The cell must stop too.
            os.kill(os.getpid(), signal.SIGINT)
        if outcome.get("again") or outcome.get("interrupted"):
            time.sleep(0.1)
        if "error" not in outcome:
            return outcome
        # Without a code: another's snapshot was made while this waited, and has been loaded.
        if "code" in outcome["error"] and not outcome.get("again"):
            raise GpuSnapError(*(outcome["error"][field] for field in ("code", "message", "hint")))


def _unsupervised() -> GpuSnapError:
    if wire.MODULE in sys.modules:
        cause = "This kernel was started by jupyter-gpusnap 0.1.0, which had no Python API."
        return GpuSnapError("not_supervised", cause, "Use `%gpusnap save --continue`, or start a new kernel.")
    return GpuSnapError(
        "not_supervised",
        "This process is not a kernel under the gpusnap supervisor.",
        "Call this in a notebook whose server has jupyter-gpusnap, or in the kernel that `jupyter gpusnap kernelspec` "
        "installs. `jupyter gpusnap doctor` checks the host.",
    )


def _record(kind: type[_T], fields: dict[str, Any], **converted: Any) -> _T:
    """The supervisor may be of a later release, and tell more."""
    names = (field.name for field in dataclasses.fields(kind))  # type: ignore[arg-type]
    return kind(**{**{name: fields[name] for name in names}, **converted})


def _snapshot(fields: dict[str, Any]) -> Snapshot:
    return _record(
        Snapshot,
        fields,
        created=datetime.fromisoformat(fields["created"].replace("Z", "+00:00")),
        variables=tuple(_record(Variable, variable) for variable in fields["variables"]),
        warnings=tuple(fields["warnings"]),
    )
