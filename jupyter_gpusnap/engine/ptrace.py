"""ptrace: holding threads still, and making system calls as another process."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import signal
from collections.abc import Callable, Iterable, Iterator

from . import tree
from .libc import ptrace

_GETREGS, _SETREGS, _SINGLESTEP, _DETACH = 12, 13, 9, 17
_SEIZE, _INTERRUPT, _GETSIGMASK, _SETSIGMASK = 0x4206, 0x4207, 0x420A, 0x420B
_WALL = 0x40000000

# Places in x86-64's user_regs_struct.
_RAX, _ORIG_RAX, _RIP = 10, 15, 16
_ARGUMENTS = (14, 13, 12, 7, 9, 8)
_SYSCALL = b"\x0f\x05"
SYS_OPEN, SYS_CLOSE, SYS_MMAP, SYS_MPROTECT, SYS_MUNMAP, SYS_MREMAP, SYS_DUP3 = 2, 3, 9, 10, 11, 25, 292
CAN_INJECT = platform.machine() == "x86_64"


def _wait(thread: int) -> int:
    """Wait for a stop. Returns the signal that the thread was about to receive, if any."""
    status = os.waitpid(thread, _WALL)[1]
    if not os.WIFSTOPPED(status):
        raise ProcessLookupError(f"thread {thread} ended")
    return 0 if status >> 16 else os.WSTOPSIG(status)


@contextlib.contextmanager
def holding(threads: Iterable[int]) -> Iterator[None]:
    """These threads stand still, even through a SIGCONT to their process."""
    held = {}
    try:
        for thread in threads:
            with contextlib.suppress(ProcessLookupError):
                ptrace(_SEIZE, thread)
                ptrace(_INTERRUPT, thread)
                held[thread] = _wait(thread)
        yield
    finally:
        for thread, pending in reversed(held.items()):  # a main thread cannot be reaped before the others
            try:
                ptrace(_DETACH, thread, 0, pending)
            except ProcessLookupError:
                # It was killed, and until its tracer has reaped it, its process never ends.
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(thread, _WALL)


@contextlib.contextmanager
def system_calls(pid: int) -> Iterator[Callable[..., int]]:
    """Yields a function that makes a system call as process `pid`, which then goes on unawares."""
    instruction = _find_syscall_instruction(pid)
    saved, mask = (ctypes.c_uint64 * 27)(), ctypes.c_uint64()

    def system_call(number: int, *arguments: int) -> int:
        registers = (ctypes.c_uint64 * 27)(*saved)
        # With orig_rax at -1, Linux does not try to restart the call that the process was in.
        registers[_RIP], registers[_RAX], registers[_ORIG_RAX] = instruction, number, -1
        for place, value in zip(_ARGUMENTS, arguments, strict=False):
            registers[place] = value
        ptrace(_SETREGS, pid, 0, registers)
        while registers[_RIP] == instruction:
            ptrace(_SINGLESTEP, pid)
            _wait(pid)
            ptrace(_GETREGS, pid, 0, registers)
        result = ctypes.c_int64(registers[_RAX]).value
        if -4096 < result < 0:
            raise OSError(-result, os.strerror(-result))
        return result

    with holding([pid]):
        ptrace(_GETREGS, pid, 0, saved)
        ptrace(_GETSIGMASK, pid, 8, ctypes.byref(mask))
        # SIGTRAP stays open: stepping with it blocked would reset its handler.
        ptrace(_SETSIGMASK, pid, 8, ctypes.byref(ctypes.c_uint64(~(1 << signal.SIGTRAP - 1))))
        try:
            yield system_call
        finally:
            ptrace(_SETREGS, pid, 0, saved)
            ptrace(_SETSIGMASK, pid, 8, ctypes.byref(mask))


def _find_syscall_instruction(pid: int) -> int:
    code = tree.vdso(pid)
    return code.start + tree.read_memory(pid, code.start, len(code)).index(_SYSCALL)
