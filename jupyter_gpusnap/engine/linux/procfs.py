"""The kernel's processes, as /proc shows them."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

import psutil

from ...errors import GpuSnapError

DELETED = " (deleted)"
STOP_SECONDS = 30.0
_PF_FORKNOEXEC = 0x40

Identity = tuple[int, int]  # of a file: device, inode
Tasks = dict[int, int]  # restored processes and threads, by the ids that they have in the dump


def identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


@dataclass(frozen=True)
class Descriptor:
    pid: int
    fd: int
    target: str  # a path, or the likes of "socket:[123]"
    status: os.stat_result

    @property
    def link(self) -> str:
        return f"/proc/{self.pid}/fd/{self.fd}"

    def info(self) -> str:
        return _read(f"/proc/{self.pid}/fdinfo/{self.fd}")

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.status.st_mode)

    @property
    def flags(self) -> int:
        """As for open(2). 0 once it has been closed."""
        return int(self.info().partition("flags:")[2].partition("\n")[0] or "0", 8)

    @property
    def writable(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY

    @property
    def locked(self) -> bool:
        return "\nlock:" in self.info()


@dataclass(frozen=True)
class Mapping:
    pid: int
    start: int
    end: int
    permissions: str
    device: int
    inode: int
    path: str
    offset: int

    @property
    def shared_writable(self) -> bool:
        return self.permissions[1] == "w" and self.permissions[3] == "s"

    def identity(self) -> Identity:
        """As stat gives it. On btrfs /proc/PID/maps has another device, and on overlayfs before Linux 6.8 the numbers
        of the file beneath.
        """
        with contextlib.suppress(OSError):
            status = os.stat(f"/proc/{self.pid}/root{self.path}")
            if status.st_ino == self.inode or (status.st_dev != self.device and not self.path.endswith(DELETED)):
                return identity(status)
        return self.device, self.inode


def _read(path: str) -> str:
    """Empty if the process has just ended."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _list(path: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(path) if name.isdigit()]
    except OSError:
        return []


def _stat_fields(pid: int, thread: int | None = None) -> list[str]:
    """From the state on: field 3 of proc(5) is at index 0."""
    return _read(f"/proc/{pid}/task/{thread}/stat" if thread else f"/proc/{pid}/stat").rpartition(")")[2].split()


def all_but(pids: Container[int]) -> list[int]:
    return [pid for pid in _list("/proc") if pid not in pids]


def descendants(pid: int) -> list[int]:
    return list(walk(pid))


def walk(pid: int) -> Iterator[int]:
    """Its descendants, parents before children. Each thread is asked for its own, so it pays to stop early."""
    if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        with contextlib.suppress(psutil.Error):
            yield from (child.pid for child in psutil.Process(pid).children(recursive=True))
        return
    found = [pid]
    for parent in found:
        for thread in threads(parent):
            children = list(map(int, _read(f"/proc/{parent}/task/{thread}/children").split()))
            found += children
            yield from children


def threads(pid: int) -> list[int]:
    return _list(f"/proc/{pid}/task")


def status(pid: int) -> dict[str, str]:
    """/proc/PID/status, of a process or thread."""
    rows = (line.partition(":") for line in _read(f"/proc/{pid}/status").split("\n"))
    return {name: value.strip() for name, _, value in rows}


def has_signal(status: dict[str, str], mask: str, number: int) -> bool:
    return bool(int(status.get(mask, "0"), 16) >> number - 1 & 1)


def inner_pid(pid: int) -> int:
    """The id that a process or thread has in its own pid namespace, and so in a dump."""
    return int(status(pid).get("NSpid", str(pid)).split()[-1])


def is_stopped(pid: int, thread: int | None = None) -> bool:
    return _stat_fields(pid, thread)[:1] in (["T"], ["t"])


def is_running(pid: int) -> bool:
    """Whether one of its threads is on a CPU, or waits for one or for the disk."""
    return any(_stat_fields(pid, thread)[:1] in (["R"], ["D"]) for thread in threads(pid))


def is_zombie(pid: int) -> bool:
    return _stat_fields(pid)[:1] == ["Z"]


def thread_name(pid: int, thread: int) -> str:
    return _read(f"/proc/{pid}/task/{thread}/comm").strip()


def system_call(pid: int, thread: int) -> list[int]:
    """Of a stopped thread: the call's number (-1 if none) and arguments, and last its instruction pointer."""
    words = _read(f"/proc/{pid}/task/{thread}/syscall").split()
    return [int(word, 0) for word in words] if len(words) > 1 else []


def is_fork_without_exec(pid: int) -> bool:
    fields = _stat_fields(pid)
    return bool(fields) and bool(int(fields[6]) & _PF_FORKNOEXEC)


def describe(pid: int) -> str:
    words = _read(f"/proc/{pid}/cmdline").split("\0")
    return f"child process {inner_pid(pid)} (`{' '.join([os.path.basename(words[0]), *words[1:]]).strip()[:60]}`)"


def environment_at_start(pid: int) -> list[str]:
    return _read(f"/proc/{pid}/environ").split("\0")


def security_label(pid: int) -> str:
    """AppArmor's or SELinux's."""
    return _read(f"/proc/{pid}/attr/current").strip("\0\n")


def may_inspect(pid: int) -> bool:
    try:
        os.readlink(f"/proc/{pid}/cwd")
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True


def has_system_v_memory(pid: int) -> bool:
    """Not by `mappings`: a host's first segment has inode 0, like memory that is no file's."""
    return " /SYSV" in _read(f"/proc/{pid}/maps")


def working_folder(pid: int) -> str | None:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/cwd")
    return None


def descriptors(pids: Iterable[int]) -> Iterator[Descriptor]:
    for pid in pids:
        for fd in _list(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{fd}"
            with contextlib.suppress(OSError):
                yield Descriptor(pid, fd, os.readlink(link), os.stat(link))


def mappings(pids: Iterable[int]) -> Iterator[Mapping]:
    """Those of files."""
    for pid in pids:
        for line in _read(f"/proc/{pid}/maps").split("\n"):
            fields = line.split(maxsplit=5)
            if len(fields) == 6 and fields[4] != "0":
                start, end = (int(address, 16) for address in fields[0].split("-"))
                device = os.makedev(*(int(number, 16) for number in fields[3].split(":")))
                yield Mapping(pid, start, end, fields[1], device, int(fields[4]), fields[5], int(fields[2], 16))


def inodes(areas: Iterable[Mapping]) -> set[int]:
    """As stat gives them."""
    return {area.identity()[1] for area in {(area.device, area.inode): area for area in areas}.values()}


def vdso(pid: int) -> range:
    """The code that Linux itself maps into a process."""
    for line in _read(f"/proc/{pid}/maps").split("\n"):
        if line.endswith(" [vdso]"):
            return range(*(int(address, 16) for address in line.split()[0].split("-")))
    return range(0)


def read_memory(pid: int, address: int, size: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def write_memory(pid: int, address: int, data: bytes) -> None:
    """For its tracer, even memory that is read-only."""
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        os.pwrite(memory.fileno(), data, address)


def memory_bytes(pids: Iterable[int]) -> int:
    """Memory that no file backs. It is quick to ask, but each process counts what it shares again."""
    return sum(_sizes(pids, "status", "RssAnon:", "RssShmem:", "VmSwap:"))


def resident_bytes(pids: Sequence[int]) -> int:
    """What ending them would free. Linux walks their page tables for this, so it is asked only where it matters."""
    if not any(map(is_fork_without_exec, pids)):
        return dump_bytes(pids)
    private = sum(_sizes(pids, "smaps_rollup", "Pss_Anon:", "SwapPss:"))
    return private + _shared_memory_bytes(pids) if private else dump_bytes(pids)


def dump_bytes(pids: Sequence[int]) -> int:
    """What a dump writes: shared memory once, and the pages that forks share once for each."""
    return sum(_sizes(pids, "status", "RssAnon:", "VmSwap:")) + _shared_memory_bytes(pids)


def _shared_memory_bytes(pids: Sequence[int]) -> int:
    each = list(_sizes(pids, "status", "RssShmem:"))
    largest = max(each, default=0)
    # The shares of other programs are not in the sum.
    return sum(each) if sum(each) - largest < 2**20 else max(largest, sum(_sizes(pids, "smaps_rollup", "Pss_Shmem:")))


def _sizes(pids: Iterable[int], file: str, *names: str) -> Iterator[int]:
    lines = (line for pid in pids for line in _read(f"/proc/{pid}/{file}").splitlines())
    return (int(line.split()[1]) * 1024 for line in lines if line.startswith(names))


def cpu_seconds(pids: Iterable[int]) -> float:
    """With that of children which have ended."""
    return sum(int(ticks) for pid in pids for ticks in _stat_fields(pid)[11:15]) / os.sysconf("SC_CLK_TCK")


def io_bytes(pids: Iterable[int]) -> int:
    """Read from and written to disks. Sockets and pipes do not count, so polling a kernel does not."""
    lines = (line for pid in pids for line in _read(f"/proc/{pid}/io").splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith(("read_bytes", "write_bytes")))


def clocks_ns(pid: int) -> tuple[int, int]:
    """The monotonic and boot clocks in a process's time namespace."""

    def offset(process: object, row: int) -> int:
        rows = _read(f"/proc/{process}/timens_offsets").splitlines()
        return int(rows[row].split()[1]) * 10**9 + int(rows[row].split()[2]) if rows else 0

    monotonic, boot = (
        time.clock_gettime_ns(clock) - offset("self", row) + offset(pid, row)
        for row, clock in enumerate((time.CLOCK_MONOTONIC, time.CLOCK_BOOTTIME))
    )
    return monotonic, boot


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def wait_until_stopped(pids: list[int]) -> None:
    deadline = time.monotonic() + STOP_SECONDS
    for pid in pids:
        while awake := [thread for thread in threads(pid) if _stat_fields(pid, thread)[:1] in (["R"], ["S"], ["D"])]:
            if time.monotonic() > deadline:
                raise GpuSnapError(
                    "busy",
                    f"Process {inner_pid(pid)} (`{thread_name(pid, awake[0])}`) of the kernel did not stop "
                    f"within {STOP_SECONDS:g} s.",
                    "It may be waiting for a slow disk, NFS or a device. Try again.",
                )
            time.sleep(0.002)
