"""`get`, top to bottom: a copy of the snapshot packs variables into a parcel, which today's kernel unpacks."""

from __future__ import annotations

import contextlib
import json
import keyword
import pkgutil
import time
import unicodedata
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ... import agent
from ...agent import travel
from ...engine.linux import procfs
from ...engine.tasks import takeover
from ...errors import GpuSnapError
from ...store.manifest import CellRun, Snapshot
from ..background import in_background
from ..kernel import Kernel
from . import check, naming, suspend
from .kernel_operation import KernelOperation
from .restore import LoadOrder
from .side_copy import SideCopy

_IDLE_SECONDS, _LONGEST_SILENCE = 15, 600
_PACK = """
import runpy
runpy.run_path({folder!a} + "/{packer}")["main"]({folder!a}, {names!a})
"""
_BIND = """__import__("builtins").exec('''
space = {{"__name__": "_gpusnap_travel"}}
exec(open(folder + "/{travel}", "rb").read(), space)
space["unpack"](folder, bind=True)
''', {{"folder": {folder!a}}})"""


@dataclass(frozen=True)
class Parcel:
    snapshot: Snapshot
    folder: Path
    names: dict[str, str]  # there -> here
    warnings: list[str]
    comes_later: bool  # no magic of today's waits for it, so a silent request unpacks it
    unpacked: Future[dict[str, Any]] = field(default_factory=Future)  # gives the receipt

    @property
    def failure(self) -> GpuSnapError | None:
        """Waits until it has been unpacked."""
        failure = self.unpacked.result().get("failure")
        return GpuSnapError("cannot_load", *failure) if failure else None

    def outcome(self) -> dict[str, Any]:
        if failure := self.failure:
            raise failure
        warnings = self.warnings + self.unpacked.result()["notes"]
        return {"snapshot": self.snapshot.public(), "variables": list(self.names.values()), "warnings": warnings}


def clean_names(variables: Sequence[str], new: str | None) -> dict[str, str]:
    """Each with the name that it is to have here."""
    wanted = list(dict.fromkeys(unicodedata.normalize("NFKC", " ".join(variables)).replace(",", " ").split()))
    given = wanted if new is None else [unicodedata.normalize("NFKC", new.strip())]
    if not wanted:
        raise GpuSnapError("bad_request", "No variable is named.", "Use `%gpusnap get NAME VARIABLE`.")
    if len(given) != len(wanted):
        raise GpuSnapError("bad_request", "--as names one variable, and there are several.", "Get them one by one.")
    for name in (name for name in (*wanted, *given) if not name.isidentifier() or keyword.iskeyword(name)):
        hint = "Name a whole variable, such as `model`. Its parts come with it."
        raise GpuSnapError("bad_request", f"{name[:64]!r} is not the name of a variable.", hint)
    return dict(zip(wanted, given, strict=True))


def get(kernel: Kernel, operation: KernelOperation, name: str, names: dict[str, str]) -> Parcel:
    """The kernel is awake. It changes only when it unpacks the parcel, after this has returned."""
    process = kernel.awake_process()
    with contextlib.ExitStack() as until_packed:
        with (
            contextlib.closing(naming.open_for(kernel, operation, LoadOrder(name, force=True))) as reader,
            contextlib.ExitStack() as undo,
        ):
            copy = SideCopy(kernel, operation, reader, undo)
            folder = until_packed.enter_context(contextlib.closing(kernel.store.workspace())).path
            if copy.needs_gpu_room():
                kernel.handover.pause()
                check.require_suspendable(kernel, process, operation)
                suspend.set_aside(kernel, process, operation, undo)
            _pack(copy.start(undo), folder, names, operation)
        _require_packed(folder, reader.snapshot, names, copy.lost_mappings)
        parcel = Parcel(reader.snapshot, folder, names, operation.warnings, not operation.call or process.protocol < 2)
        if parcel.comes_later:
            kernel.handover.run_first(_BIND.format(folder=str(folder), travel=travel.SELF))
        kernel.router.ran_code, kernel.router.last_activity = True, time.monotonic()
        kernel.history.note_change(_step(kernel, operation, f"%gpusnap get {reader.snapshot.name} {' '.join(names)}"))
        cleanup = until_packed.pop_all()

    def see_to_the_end() -> None:
        with cleanup:
            while not (receipt := _read(folder / travel.RECEIPT)) and not process.ended and not process.exited.done():
                time.sleep(0.05)
        ended = {"failure": ["The kernel ended while it was unpacking.", "Try again."]}
        parcel.unpacked.set_result(receipt or ended)

    in_background(see_to_the_end)
    return parcel


def _step(kernel: Kernel, operation: KernelOperation, line: str) -> CellRun | None:
    """So that `undo` takes it back."""
    if kernel.handover.working_cells():
        return None
    return CellRun(operation.cell.count, operation.cell.cell_id, line) if operation.cell else CellRun(first_line=line)


def _pack(pid: int, folder: Path, names: dict[str, str], operation: KernelOperation) -> None:
    """Each side gets today's code, whatever its agent's age and its environment."""
    for package, file in (
        (agent.__name__, travel.SELF),
        (agent.__name__, travel.PACKER),
        ("cloudpickle", travel.CLOUD),
    ):
        (folder / file).write_bytes(pkgutil.get_data(package, file) or b"")
    operation.step("packing")
    code = _PACK.format(folder=str(folder), packer=travel.PACKER, names=names)
    takeover.run(pid, code, str(folder), _Watch(pid, folder, names, operation).look)


class _Watch:
    """Ends a copy that waits for what will never come, such as a lock that one of its threads held at the save."""

    def __init__(self, pid: int, folder: Path, names: dict[str, str], operation: KernelOperation) -> None:
        self._pid, self._folder, self._names, self._operation = pid, folder, names, operation
        self._looked = self._grew = time.monotonic()
        self._work = self._written = 0.0

    def look(self) -> None:
        self._operation.advance(0)
        if (now := time.monotonic()) - self._looked < _IDLE_SECONDS:
            return
        work = procfs.cpu_seconds([self._pid]) + procfs.io_bytes([self._pid]) / 2**20
        written = sum(path.stat().st_size for path in self._folder.iterdir())
        self._grew = now if written != self._written else self._grew
        if work - self._work < 0.2 or now - self._grew > _LONGEST_SILENCE:
            cause = f"{_listed(self._names)} cannot travel: packing waits for a thread or a lock of the saved kernel."
            raise GpuSnapError("cannot_load", cause, travel.LOAD_INSTEAD)
        self._looked, self._work, self._written = now, work, written


def _require_packed(folder: Path, snapshot: Snapshot, names: dict[str, str], lost: Sequence[str]) -> None:
    slip = _read(folder / travel.SLIP)
    if missing := slip.get("missing"):
        hint = f"Did you mean {_listed(slip['close'], ' or ')}? " if slip["close"] else ""
        hint += "`%gpusnap show` lists the largest."
        raise GpuSnapError("not_found", f"{snapshot.name!r} has no variable {_listed(missing, ' or ')}.", hint)
    if slip.get("errno"):
        raise OSError(slip["errno"], slip["failure"], str(folder))
    if not slip or "failure" in slip:
        cause = slip.get("failure") or f"{_listed(names)} cannot travel: packing crashed the snapshot's kernel."
        cause += f" It maps files that have changed and were too large to keep: {', '.join(lost)}." if lost else ""
        raise GpuSnapError("cannot_load", cause, f"Nothing was changed. {travel.LOAD_INSTEAD}")


def _listed(names: Sequence[str] | dict[str, str], between: str = ", ") -> str:
    return between.join(f"`{name}`" for name in names)


def _read(path: Path) -> dict[str, Any]:
    """Empty until it is whole."""
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return {}
