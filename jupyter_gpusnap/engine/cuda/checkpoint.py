"""Suspending and resuming the CUDA state of a kernel's processes.

A process whose GPU state is out must not run. The driver's lock holds back most CUDA calls, but not
cuStreamQuery, which then reads memory that is gone and crashes; XLA has a thread that calls it every
few seconds. So a suspended process is stopped, and only the driver's own thread is ever let go.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import select
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from ... import own_code, protocol
from ...errors import GpuSnapError
from ..linux import procfs, ptrace, stopping
from . import nvml, safe_points
from .libcuda import DriverError, State

DEVICES = "/dev/nvidia"
CONTROL_DEVICE = "/dev/nvidiactl"
DRIVER = "/libcuda.so"
_PATIENCE = 900
# The GPU is idle by then, so only a thread held inside the driver can delay a lock. With PyTorch at work,
# one is there about one time in ten, and it has moved on by the next try.
_RELOCK_SECONDS = (0.1, 0.1, 0.2, 0.2, 0.4, 0.9)
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000


class NotQuiet(Exception):
    """Says why the threads of a process could not be held safely."""


class LockRefused(GpuSnapError):
    """The driver will not pause process `pid`. obstacles.py may know what its `answer` means."""

    def __init__(self, pid: int, answer: DriverError, error: GpuSnapError) -> None:
        super().__init__(error.code, error.message, error.hint)
        self.pid, self.answer = pid, answer


class Cuda:
    """Has one worker process, started at the first need and ended by `close`. For as long, it keeps NVML started."""

    def __init__(self) -> None:
        self._worker: subprocess.Popen[bytes] | None = None
        self._nvml = contextlib.ExitStack()

    def lock(self, keeper: int, timeout: float, locked: list[int]) -> None:
        """Pause every CUDA process under `keeper`, adding each to `locked`. The undo is `resume(locked)`."""
        # A child may start CUDA while the others are being locked, so look until nothing is new.
        while new := self.users([pid for pid in procfs.descendants(keeper) if pid not in locked]):
            for pid in new:
                self._lock(pid, timeout)
                locked.append(pid)

    def _lock(self, pid: int, timeout: float) -> None:
        try:
            self._call("act", "lock", pid, max(1, int(timeout * 1000)))
        except DriverError as error:
            raise LockRefused(pid, error, blame(error, "could not pause the kernel's GPU work", timeout)) from error

    def wait_for_work(self, pid: int, timeout: float) -> None:
        """That which is on the GPU now. Raises what `lock` would."""
        self._lock(pid, timeout)
        self._unlock(pid)

    def try_lock(self, pid: int) -> None:
        """Raises what `lock` would, except that it does not wait for work on the GPU."""
        try:
            self.wait_for_work(pid, 0.001)
        except LockRefused as refusal:
            if refusal.code != "busy":
                raise

    def users(self, pids: list[int]) -> list[int]:
        """Those that have CUDA state of their own."""
        with_driver = {area.pid: None for area in procfs.mappings(pids) if DRIVER in area.path}
        return list(filter(self.restore_thread, with_driver))

    def is_exported_memory(self, handle: procfs.Descriptor) -> bool:
        with _blaming("did not start"):
            return bool(self._call("is_exported_memory", handle.pid, handle.fd))

    def _unlock(self, pid: int) -> None:
        with _blaming("could not let the kernel's GPU work go on"):
            self._call("act", "unlock", pid)

    @contextlib.contextmanager
    def quiet(self, pid: int, timeout: float) -> Iterator[bool]:
        """Lets the shim of a locked process call CUDA, with the GPU idle and no other thread able to start work.

        Yields whether none has had a chance to since the lock. The process is locked again afterwards, and also
        after NotQuiet.
        """
        for tried, patience in enumerate(_RELOCK_SECONDS):
            _stop_safely(pid)
            with contextlib.ExitStack() as gate:
                try:
                    gate.enter_context(self.shim_alone(pid))
                except GpuSnapError:
                    procfs.send([pid], signal.SIGCONT)  # or unlocking it would need the gate that cannot be had
                    raise
                self._unlock(pid)
                if self._relocks(pid, patience):  # which shows that no held thread is in the middle of a CUDA call
                    self._unlock(pid)
                    try:
                        yield not tried
                    finally:
                        self._lock(pid, timeout)
                    return
            procfs.send([pid], signal.SIGCONT)
            self._lock(pid, timeout)
        raise NotQuiet("a thread was in the middle of a CUDA call")

    def _relocks(self, pid: int, seconds: float) -> bool:
        try:
            self._call("act", "lock", pid, int(seconds * 1000))
        except DriverError:
            return False
        return True

    def shim_alone(self, pid: int) -> contextlib.AbstractContextManager[None]:
        """Only the shim's thread and the driver's own run, and afterwards none."""
        return self._thread_gate([pid], safe_points.helpers(pid))

    def lock_stopped(self, pids: list[int]) -> None:
        with self._thread_gate(pids, [thread for pid in pids for thread in safe_points.helpers(pid)]):
            for pid in pids:
                self._lock(pid, sum(_RELOCK_SECONDS))

    def checkpoint(self, pids: list[int]) -> None:
        """Move the state of locked processes to host memory, and leave them stopped."""
        with _blaming("could not move the kernel's GPU state to host memory"), self._thread_gate(pids, safely=True):
            for pid in pids:
                self._call("act", "checkpoint", pid)

    def resume(self, pids: list[int], moves: Sequence[tuple[str, str]] = ()) -> None:
        """From whichever state each one is in. Those that were stopped stay so, for the caller to let go."""
        with _blaming("could not put the kernel's state back on the GPU"):
            pids = [pid for pid in pids if self.restore_thread(pid)]
            with self._thread_gate([pid for pid in pids if procfs.is_stopped(pid) or self._is_out(pid)]):
                for pid in filter(self._is_out, pids):
                    self._call("restore", pid, moves)
                for pid in pids:
                    if self._call("state", pid) == State.LOCKED:
                        self._call("act", "unlock", pid)

    def _is_out(self, pid: int) -> bool:
        """The restore thread answers this, so asking it of a stopped process never returns."""
        return self._call("state", pid) in (State.CHECKPOINTED, State.FAILED)

    @contextlib.contextmanager
    def _thread_gate(self, pids: list[int], also: Sequence[int] = (), safely: bool = False) -> Iterator[None]:
        """Only each process's restore thread runs, with `also`, and afterwards none.

        With `safely`, those that still run are stopped at a safe point. Their GPU state must be in place.
        """
        free = {*map(self.restore_thread, pids), *also}
        were_running = [pid for pid in pids if not procfs.is_stopped(pid)]
        with contextlib.ExitStack() as undo:
            for pid in were_running if safely else ():
                _stop_safely(pid)
                undo.callback(procfs.send, [pid], signal.SIGCONT)
            undo.pop_all()
        with contextlib.ExitStack() as gate:
            stopping.stop(pids)  # first, so that no thread can start another that we would miss
            gate.callback(procfs.wait_until_stopped, pids)  # a thread that is let go shows as running for a moment
            try:
                threads = [thread for pid in pids for thread in procfs.threads(pid)]
                gate.enter_context(ptrace.holding(thread for thread in threads if thread not in free))
            except PermissionError as error:
                gate.close()
                procfs.send(were_running, signal.SIGCONT)
                raise _cannot_hold() from error
            gate.callback(stopping.stop_for_good, pids)
            procfs.send(pids, signal.SIGCONT)
            yield

    def restore_thread(self, pid: int) -> int | None:
        """As this process sees it. None where `pid` has no CUDA state of its own."""
        with _blaming("did not start"):
            found = self._call("restore_thread", pid)
        threads = procfs.threads(pid)
        return found if found in threads else next((t for t in threads if found and procfs.inner_pid(t) == found), None)

    def warm_up(self) -> subprocess.Popen[bytes]:
        if self._worker is None:
            # The kernel may have chosen its devices after it started.
            env = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
            self._worker = own_code.start_helper("cuda", env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._nvml.enter_context(nvml.library())
        return self._worker

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.kill()  # it is idle, or it hangs
            threading.Thread(target=worker.communicate, daemon=True).start()
        self._nvml.close()

    def _call(self, *call: Any) -> Any:
        """A method of libcuda's `Api` or `Utility`, with its arguments."""
        worker = self.warm_up()
        assert worker.stdin and worker.stdout
        with contextlib.suppress(BrokenPipeError):
            os.write(worker.stdin.fileno(), protocol.encode({"call": call}))
        answered = select.poll()
        answered.register(worker.stdout, select.POLLIN)
        line = worker.stdout.readline() if answered.poll(_PATIENCE * 1000) else b""
        if not line:
            self.close()
            raise GpuSnapError(
                "gpu_failed",
                "The CUDA driver crashed or hung.",
                "Look for Xid errors in `dmesg`. `jupyter gpusnap doctor` tests this GPU.",
            )
        answer = protocol.decode_answer(line)
        if "refused" in answer:
            raise DriverError(answer["refused"])
        return answer["value"]


def _stop_safely(pid: int) -> None:
    """The driver would wait for ever, in the unlock after a restore, for a mutex that a held thread has."""
    try:
        stopped = safe_points.stop(pid)
    except PermissionError as error:
        raise _cannot_hold() from error
    if not stopped:
        raise GpuSnapError(
            "busy",
            f"A thread of the kernel stays inside the CUDA driver or the C library, and in {safe_points.PATIENCE} s "
            "never came to a point where it can be stopped safely.",
            "Try again, or end the thread that calls them without a pause.",
        )


def _cannot_hold() -> GpuSnapError:
    return GpuSnapError(
        "host_cannot",
        "The kernel's threads cannot be held still: it is being traced, or ptrace is forbidden here.",
        "Detach any debugger or profiler. With Yama, kernel.yama.ptrace_scope must be 0 or 1.",
    )


@contextlib.contextmanager
def _blaming(what: str, timeout: float = 0) -> Iterator[None]:
    try:
        yield
    except DriverError as error:
        raise blame(error, what, timeout) from error


def blame(error: Exception, what: str, timeout: float = 0) -> GpuSnapError:
    name = name_of(error)
    if timeout and "NOT_READY" in name:
        cause = f"Work on the GPU did not finish within {timeout:g} s, so it could not be paused."
        return GpuSnapError("busy", cause, "Wait and try again, or raise GpuSnapApp.gpu_lock_timeout.")
    if "OUT_OF_MEMORY" in name:
        return GpuSnapError("gpu_full", f"The CUDA driver {what}: out of memory.", "Free some memory.")
    hint = "It gives no reason. `jupyter gpusnap doctor` tests this GPU, and `dmesg` shows its Xid errors."
    return GpuSnapError("gpu_failed", f"The CUDA driver {what} ({error}).", hint)


def name_of(error: Exception) -> str:
    """The API gives an error's name, and the utility its description. Both come out like OUT_OF_MEMORY."""
    return str(error).upper().replace(" ", "_")


def device_users(pids: list[int]) -> list[int]:
    return list({d.pid: None for d in procfs.descriptors(pids) if d.target.startswith(DEVICES)})


def drop_inherited_handles(pid: int) -> None:
    """Take the GPU's device files from a forked child: it cannot use them, and CRIU cannot dump them.

    Their numbers and addresses stay taken, so nothing else can be mistaken for them later.
    """
    own = list(procfs.descriptors([pid]))
    spare = next((d.fd for d in own if d.target == os.devnull), None)
    with contextlib.suppress(ProcessLookupError, FileNotFoundError), ptrace.system_calls(pid) as call:
        for area in procfs.mappings([pid]):
            if area.path.startswith(DEVICES):
                flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED | _MAP_NORESERVE
                call(ptrace.SYS_MMAP, area.start, area.end - area.start, 0, flags, -1, 0)
        for handle in own:
            if not handle.target.startswith(DEVICES):
                continue
            if spare is None:
                call(ptrace.SYS_CLOSE, handle.fd)
            else:
                call(ptrace.SYS_DUP3, spare, handle.fd, os.O_CLOEXEC)
