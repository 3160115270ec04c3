"""The processes of a kernel that have the shim, and how each is reached."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ...agent import wire
from ...engine.cuda import safe_points, shim_client
from ...engine.cuda.checkpoint import Cuda
from ...engine.cuda.shim_client import KERNEL, Flag, Report
from ...engine.linux import procfs, ptrace
from ..process import KernelProcess


@dataclass(frozen=True)
class Shim:
    pid: int
    owner: int | None  # as in its blocks. A child has none until it has been made to listen
    report: Report

    @property
    def has_plan(self) -> bool:
        return Flag.HAS_PLAN in self.report.flags


def of_kernel(process: KernelProcess) -> Shim | None:
    pid = process.host_pid()
    with contextlib.suppress(OSError):
        return Shim(pid, KERNEL, shim_client.report(pid, process.shim_report)) if pid and process.shim_report else None
    return None


def of_children(process: KernelProcess) -> list[Shim]:
    """Those that have started CUDA."""
    pids = [pid for pid in process.pids() if procfs.inner_pid(pid) != process.pid and safe_points.helpers(pid)]
    return [Shim(pid, report.owner or None, report) for pid in pids if (report := shim_client.report_of_child(pid))]


def of_all(process: KernelProcess) -> list[Shim]:
    """The kernel's comes first. Its agent tells of that, so after a load there are none until that has answered."""
    return [kernel, *of_children(process)] if (kernel := of_kernel(process)) else []


def has_plan(process: KernelProcess) -> bool:
    shim = of_kernel(process)
    return shim is not None and shim.has_plan


def start_in_children(process: KernelProcess, cuda: Cuda) -> None:
    """In those that have blocks. Where that fails, the driver moves them."""
    found = of_children(process)
    unused = (owner for owner in itertools.count(1) if all(owner != shim.owner for shim in found))
    for shim in found:
        if shim.owner is not None or not shim.report.bytes or procfs.is_stopped(shim.pid):
            continue
        if ptrace.can_borrow(shim.pid) and (thread := cuda.restore_thread(shim.pid)):
            path = _socket(process, owner := next(unused))
            with contextlib.suppress(OSError):
                Path(path).unlink(missing_ok=True)  # of a child that has ended
                shim_client.make_listen(shim.pid, thread, path, owner)
                process.guard.renew(path)


def sockets(process: KernelProcess, owners: Iterable[int | None]) -> dict[int, str]:
    return {owner: _socket(process, owner) for owner in owners if owner is not None}


def _socket(process: KernelProcess, owner: int) -> str:
    return os.path.join(process.folder, wire.SHIM if owner == KERNEL else f"{wire.SHIM}-{owner}")
