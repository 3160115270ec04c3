"""Keeps uvloop off io_uring, which CRIU cannot dump. libuv has no switch for it, but does without it.

The loop is created on a short-lived thread to which a seccomp filter denies io_uring. The filter ends
with that thread, so `sudo` and unprivileged dumps, which a lasting one would break, are unaffected.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from typing import Any

_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2
_IO_URING_SETUP = 425  # on every architecture
# Load the call's number; if it is io_uring_setup, fail with ENOSYS; else allow.
_FILTER = ((0x20, 0, 0, 0), (0x15, 0, 1, _IO_URING_SETUP), (0x06, 0, 0, 0x50000 | 38), (0x06, 0, 0, 0x7FFF0000))


def _deny_io_uring_to_this_thread() -> None:
    prctl = ctypes.CDLL(None).prctl
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _FILTER))
    prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    prctl(
        _PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_MODE_FILTER), struct.pack("HP", len(_FILTER), ctypes.addressof(code))
    )


def do_without(uvloop: Any) -> None:
    if not hasattr(uvloop, "Loop"):
        return
    create = uvloop.Loop.__new__

    def create_without_ring(*args: Any, **kwargs: Any) -> Any:
        made = []

        def work() -> None:
            _deny_io_uring_to_this_thread()
            made.append(create(*args, **kwargs))

        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        return made[0] if made else create(*args, **kwargs)

    uvloop.Loop.__new__ = staticmethod(create_without_ring)
