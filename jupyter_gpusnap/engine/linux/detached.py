"""Which of a kernel's processes a plain Jupyter would not end with it: those under `nohup`, `setsid` or `&`."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import GpuSnapError
from . import procfs, ptrace, stopping

_SYS_SETSID = 112


@dataclass(frozen=True)
class Manner:
    """What a child inherits, unless it is set apart."""

    group: int  # in its own pid namespace
    ignores_hangup: bool
    has_terminal: bool  # as under `!`. It ends when the kernel closes that

    @classmethod
    def of(cls, pid: int) -> Manner | None:
        """None once it has ended."""
        status = procfs.status(pid)
        with contextlib.suppress(OSError, KeyError, ValueError):
            state, _, _, _, terminal, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            group, ignores = int(status["NSpgid"].split()[-1]), procfs.has_signal(status, "SigIgn", signal.SIGHUP)
            return None if state == b"Z" else cls(group, ignores, terminal != b"0")
        return None

    def is_apart_from(self, kernel: Manner) -> bool:
        return (self.group != kernel.group and not self.has_terminal) or self.ignores_hangup > kernel.ignores_hangup


def parent(pid: int) -> int:
    return int(procfs.status(pid).get("PPid", 0))


def families(pids: Sequence[int], kernel: Manner, host_pid: int | None) -> list[list[int]]:
    """Each with its first process first. `pids` are all below the keeper; `host_pid` is the kernel's, if it lives."""
    parents = {pid: parent(pid) for pid in pids}
    line = [host_pid] if host_pid else []  # up through any wrapper to the reaper
    while line and parents.get(line[-1]) in parents:
        line.append(parents[line[-1]])
    found: dict[int, list[int]] = {}
    for pid in pids:
        if parents[pid] in found:
            found[pid] = found[parents[pid]]
            found[pid].append(pid)
        elif pid not in line and (own := Manner.of(pid)) and (own.is_apart_from(kernel) or parents[pid] in line[-1:]):
            found[pid] = [pid]
    return [family for pid, family in found.items() if family[0] == pid]


def leave_session(pids: Sequence[int], session: int) -> None:
    """Linux keeps an ended process's id taken for as long as it names a session or a process group."""
    for pid in reversed(pids):
        with contextlib.suppress(OSError, GpuSnapError), contextlib.ExitStack() as undo:
            if os.getsid(pid) == session and ptrace.can_borrow(pid):
                if not procfs.is_stopped(pid):
                    undo.callback(procfs.send, [pid], signal.SIGCONT)
                stopping.stop_for_good([pid])
                with ptrace.system_calls(pid) as call:
                    call(_SYS_SETSID)
