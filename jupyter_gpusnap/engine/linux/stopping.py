"""SIGSTOP, after which each thread goes on with the system call that it was in."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable

from . import cut_calls, procfs, ptrace


def stop(pids: list[int]) -> None:
    """Waits until it has taken hold. If it does not, those that were running run on."""
    with contextlib.ExitStack() as undo:
        # One by one, parents first: a parent cannot stop while its vfork child has yet to reach exec.
        for pid in pids:
            if not procfs.is_stopped(pid):
                undo.callback(procfs.send, [pid], signal.SIGCONT)
            stop_for_good([pid])
        undo.pop_all()


def stop_all(find: Callable[[], list[int]]) -> list[int]:
    """Also those that they start meanwhile."""
    stopped: list[int] = []
    while late := [pid for pid in find() if pid not in stopped]:
        stop(late)
        stopped += late
    return stopped


def stop_for_good(pids: list[int]) -> None:
    """For processes that must not run: the signal stays pending even if the wait fails."""
    procfs.send([pid for pid in pids if not procfs.status(pid).get("State", "").startswith("T")], signal.SIGSTOP)
    procfs.wait_until_stopped(pids)
    for thread in (thread for pid in pids for thread in procfs.threads(pid) if _may_be_cut(pid, thread)):
        # Holding it mends the call. One that is held already has had that.
        with contextlib.suppress(PermissionError), ptrace.holding([thread]):
            pass
    procfs.wait_until_stopped(pids)


def drop_repeated_stops(pids: list[int]) -> None:
    """A SIGSTOP that is sent to a stopped process stays pending. A borrowed thread takes it, and no other signal."""
    repeated = [pid for pid in pids if procfs.has_signal(procfs.status(pid), "ShdPnd", signal.SIGSTOP)]
    for pid in filter(ptrace.can_borrow, repeated):
        with ptrace.system_calls(pid) as call:
            call(ptrace.SYS_GETPID)
    procfs.wait_until_stopped(repeated)


def _may_be_cut(pid: int, thread: int) -> bool:
    number, *arguments = procfs.system_call(pid, thread) or [-1]
    return cut_calls.is_transfer(thread, number, arguments) or cut_calls.is_countdown(number, arguments)
