"""Every call of the C library that Python lacks. keeper.py has its own, as it runs without this package."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os

_PR_SET_CHILD_SUBREAPER, _M_ARENA_MAX = 36, -8

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
_libc.ptrace.restype = ctypes.c_long
_libc.process_vm_writev.restype = ctypes.c_ssize_t


def become_subreaper(on: bool) -> None:
    """Stay an ancestor of every kernel: under Yama, only ancestors may trace."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(on), 0, 0, 0)


def _checked(result: int, prefix: str = "") -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), prefix + os.strerror(ctypes.get_errno()))
    return result


def ptrace(request: int, thread: int, address: int = 0, data: object = None) -> None:
    _checked(_libc.ptrace(request, thread, address, data), "ptrace: ")


def system_call(number: int, *arguments: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (number, *arguments))))


def disconnect(fd: int) -> None:
    """Reset a TCP socket's connection, and leave the socket fit for another."""
    no_family = bytes(16)
    _checked(_libc.connect(fd, no_family, len(no_family)))


def copy(target: memoryview, source: memoryview) -> None:
    """Unlike a slice assignment, this lets go of the GIL."""
    assert len(target) == len(source)
    ctypes.memmove(_address(target), _address(source), len(source))


def write_memory(pid: int, address: int, data: memoryview) -> None:
    here, there = ((ctypes.c_size_t * 2)(place, len(data)) for place in (_address(data), address))
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    done = _libc.process_vm_writev(pid, here, one, there, one, no_flags)
    if done < 0 and ctypes.get_errno() in (errno.EPERM, errno.ENOSYS):  # Docker before 23 denies it
        with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
            done = os.pwrite(memory.fileno(), data, address)
    if done != len(data):
        number = ctypes.get_errno() if done < 0 else errno.ENOMEM
        raise OSError(number, os.strerror(number), f"/proc/{pid}/mem")


def use_one_heap() -> None:
    """Before any thread starts. glibc gives threads heaps of their own, whose free ends malloc_trim leaves alone."""
    with contextlib.suppress(AttributeError):
        _libc.mallopt(_M_ARENA_MAX, 1)


def give_back_freed_memory() -> None:
    """glibc keeps what an operation's many threads have freed, some 50 MB in the end."""
    with contextlib.suppress(AttributeError):
        _libc.malloc_trim(0)


def _address(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
