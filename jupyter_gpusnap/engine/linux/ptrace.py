"""ptrace: holding threads still, and making system calls as another process."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import signal
from collections.abc import Iterable, Iterator

from . import cut_calls, procfs
from .libc import ptrace

GETREGS, SETREGS, _SINGLESTEP, _DETACH, CONT, SYSCALL = 12, 13, 9, 17, 7, 24
SEIZE, INTERRUPT, _GETSIGMASK, _SETSIGMASK = 0x4206, 0x4207, 0x420A, 0x420B
_GETREGSET, _NT_X86_XSTATE = 0x4204, 0x202
WALL = 0x40000000
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL)

# Places in x86-64's user_regs_struct.
RAX, _RCX, ORIG_RAX, RIP, RSP, FS_BASE = 10, 11, 15, 16, 19, 21
Registers = ctypes.c_uint64 * 27
ARGUMENTS = (14, 13, 12, 7, 9, 8)
_SYSCALL_INSTRUCTION = b"\x0f\x05"
# As a result, each has Linux make the call again unless a signal's handler runs. CRIU turns the last into EINTR.
_ERESTARTSYS, _ERESTARTNOHAND, _ERESTART_RESTARTBLOCK = -512, -514, -516
SYS_OPEN, SYS_CLOSE, SYS_MMAP, SYS_MPROTECT, SYS_MUNMAP, SYS_MREMAP, SYS_DUP3 = 2, 3, 9, 10, 11, 25, 292
SYS_GETPID, SYS_PRCTL, SYS_ARCH_PRCTL, SYS_EXIT_GROUP = 39, 157, 158, 231


def _wait(thread: int) -> int:
    """Wait for a stop. Returns the signal that the thread was about to receive, if any."""
    status = os.waitpid(thread, WALL)[1]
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
                ptrace(SEIZE, thread)
                ptrace(INTERRUPT, thread)
                held[thread] = _wait(thread)
                _mend_call(thread)
        yield
    finally:
        for thread, pending in reversed(held.items()):  # a main thread cannot be reaped before the others
            try:
                ptrace(_DETACH, thread, 0, pending)
            except ProcessLookupError:
                # It was killed, and until its tracer has reaped it, its process never ends.
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(thread, WALL)


def _mend_call(thread: int) -> None:
    """If its stop has cut a system call short, it is to go on with that."""
    values = Registers()
    ptrace(GETREGS, thread, 0, values)
    if values[_RCX] != values[RIP]:  # it is not on its way back. In one that is to call again, rax is no result
        return
    number, result = values[ORIG_RAX], ctypes.c_int64(values[RAX]).value
    _, address, size, *_ = arguments = [values[place] for place in ARGUMENTS]
    if cut_calls.is_countdown(number, arguments) and result == _ERESTART_RESTARTBLOCK:
        values[RAX] = _ERESTARTNOHAND
    elif 0 < result < size and cut_calls.is_transfer(thread, number, arguments):
        if not (code := _place_code(thread, cut_calls.code_for_the_rest(result, address, size, values[RIP]))):
            return
        values[RIP], values[RAX] = code + len(_SYSCALL_INSTRUCTION), _ERESTARTSYS
        values[ARGUMENTS[1]], values[ARGUMENTS[2]] = address + result, size - result
    else:
        return
    ptrace(SETREGS, thread, 0, values)


def _place_code(thread: int, code: bytes) -> int | None:
    """In a page of its own, which stays. None where the process may not have one."""
    with contextlib.suppress(OSError, ValueError):
        if _can_step(procfs.status(thread), procfs.status(os.getpid())):
            with _stepping(thread, find_syscall_instruction(thread)) as call:
                kind = mmap.PROT_READ | mmap.PROT_EXEC, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
                procfs.write_memory(thread, address := call(SYS_MMAP, 0, len(code), *kind, -1, 0), code)
            return address
    return None


@contextlib.contextmanager
def registers(thread: int) -> Iterator[ctypes.Array[ctypes.c_uint64]]:
    """To read, or to change."""
    values = Registers()
    with holding([thread]):
        ptrace(GETREGS, thread, 0, values)
        yield values
        ptrace(SETREGS, thread, 0, values)


class Tracee:
    """A thread that is held, and runs single instructions for us. Calling it makes a system call."""

    def __init__(self, thread: int, registers: ctypes.Array[ctypes.c_uint64], instruction: int) -> None:
        self.thread = thread
        self._registers = registers
        self._instruction = instruction

    def __call__(self, number: int, *arguments: int) -> int:
        result = self.step(self._instruction, number, *arguments)
        if -4096 < result < 0:
            raise OSError(-result, os.strerror(-result))
        return result

    def step(self, address: int, rax: int, *arguments: int) -> int:
        """Run the instruction at `address`, with `arguments` in rdi, rsi, rdx and so on. Returns rax."""
        registers = Registers(*self._registers)
        # With orig_rax at -1, Linux does not try to restart the call that the process was in.
        registers[RIP], registers[RAX], registers[ORIG_RAX] = address, rax, -1
        for place, value in zip(ARGUMENTS, arguments, strict=False):
            registers[place] = value
        ptrace(SETREGS, self.thread, 0, registers)
        while registers[RIP] == address:
            ptrace(_SINGLESTEP, self.thread)
            if _wait(self.thread) in _FAULTS:
                raise OSError(errno.EFAULT, f"thread {self.thread} faulted")
            ptrace(GETREGS, self.thread, 0, registers)
        return ctypes.c_int64(registers[RAX]).value

    @contextlib.contextmanager
    def memory(self, size: int = mmap.PAGESIZE, protection: int = READ_WRITE) -> Iterator[int]:
        """The address of new memory in its process."""
        address = self(SYS_MMAP, 0, size, protection, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        try:
            yield address
        finally:
            self(SYS_MUNMAP, address, size)

    @contextlib.contextmanager
    def placed(self, data: bytes, protection: int = READ_WRITE) -> Iterator[int]:
        """The address of a copy of `data` in its process."""
        with self.memory(len(data), protection) as address:
            procfs.write_memory(self.thread, address, data)
            yield address

    def sibling(self, thread: int) -> contextlib.AbstractContextManager[Tracee]:
        """Any thread of the same process."""
        return contextlib.nullcontext(self) if thread == self.thread else _borrow(thread, self._instruction)


def system_calls(pid: int) -> contextlib.AbstractContextManager[Tracee]:
    """Yields a function that makes a system call as process `pid`, which then goes on unawares."""
    return _borrow(pid, find_syscall_instruction(pid))


@contextlib.contextmanager
def _borrow(thread: int, instruction: int) -> Iterator[Tracee]:
    with holding([thread]), _stepping(thread, instruction) as tracee:
        yield tracee


@contextlib.contextmanager
def _stepping(thread: int, instruction: int) -> Iterator[Tracee]:
    saved, mask = Registers(), ctypes.c_uint64()
    ptrace(GETREGS, thread, 0, saved)
    ptrace(_GETSIGMASK, thread, 8, ctypes.byref(mask))
    # SIGTRAP stays open: stepping with it blocked would reset its handler.
    ptrace(_SETSIGMASK, thread, 8, ctypes.byref(ctypes.c_uint64(~(1 << signal.SIGTRAP - 1))))
    try:
        yield Tracee(thread, saved, instruction)
    finally:
        ptrace(SETREGS, thread, 0, saved)
        ptrace(_SETSIGMASK, thread, 8, ctypes.byref(mask))


def _can_step(status: dict[str, str], own: dict[str, str]) -> bool:
    """Not under a seccomp filter of its own, which may kill it for a call, nor where stepping would leave a trace."""
    return (
        all(status.get(field) == own.get(field) for field in ("Seccomp", "Seccomp_filters"))
        and not procfs.has_signal(status, "SigIgn", signal.SIGTRAP)  # a step resets it
    )


def can_borrow(pid: int) -> bool:
    with contextlib.suppress(OSError, ValueError):  # it has ended, or may not be traced
        own, statuses = procfs.status(os.getpid()), map(procfs.status, procfs.threads(pid))
        fit = all(status.get("TracerPid") == "0" and _can_step(status, own) for status in statuses)
        return fit and bool(find_syscall_instruction(pid))
    return False


def extended_registers(thread: int) -> bytes:
    """Of a thread that is held, as the XSAVE instruction lays them out."""
    area = ctypes.create_string_buffer(2**16)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(area), len(area))
    ptrace(_GETREGSET, thread, _NT_X86_XSTATE, vector)
    return area.raw[: vector[1]]


def find_syscall_instruction(pid: int) -> int:
    code = procfs.vdso(pid)
    return code.start + procfs.read_memory(pid, code.start, len(code)).index(_SYSCALL_INSTRUCTION)
