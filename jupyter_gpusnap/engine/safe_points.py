"""Stopping a process where its threads hold no lock that the CUDA driver, run on another thread, would need."""

from __future__ import annotations

import re
import signal
import time

from . import tree

# The shim's thread and the driver's own, none of which starts work for the notebook.
_HELPER = re.compile(r"gpusnap-shim|cuda-EvtHandlr|cuda[0-9a-f]{8,}")
# Code in which a thread may hold such a lock: the driver's, malloc's, the loader's and the shim's.
_LOCKING_CODE = re.compile(r"/(libcuda\.so|libc[.-]|libpthread|ld-|lib\w*malloc|libgpusnap)[^/]*$")
DRIVER_CODE = re.compile(r"/libcuda\.so[^/]*$")
# System calls of x86-64 that only wait: for a descriptor, a child, a signal or the clock.
_WAITS = {0, 1, 7, 23, 34, 35, 43, 44, 45, 47, 61, 128, 130, 219, 230, 232, 247, 270, 271, 281, 288, 441}
_FUTEX, _FUTEX_WAITS = 202, (0, 9)
_PATIENCE = 2


def helpers(pid: int) -> list[int]:
    return [thread for thread in tree.threads(pid) if _HELPER.fullmatch(tree.thread_name(pid, thread))]


def stop(pid: int, outside: re.Pattern[str] = _LOCKING_CODE) -> bool:
    """False, with the process running, if no such moment came."""
    code = [
        range(area.start, area.end)
        for area in tree.mappings([pid])
        if "x" in area.permissions and outside.search(area.path)
    ]
    code.append(tree.vdso(pid))  # the driver may be reading the clock
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        tree.stop([pid])
        exempt = helpers(pid)
        if all(thread in exempt or _is_safe(tree.system_call(pid, thread), code) for thread in tree.threads(pid)):
            return True
        tree.send([pid], signal.SIGCONT)
        time.sleep(0.002)
    return False


def _is_safe(call: list[int], locking_code: list[range]) -> bool:
    if not call:
        return False
    if call[0] == _FUTEX:
        return call[2] & 0x7F in _FUTEX_WAITS
    return call[0] in _WAITS or not any(call[-1] in area for area in locking_code)
