"""Suspend and resume: moving a kernel's GPU state to host memory and back."""

from __future__ import annotations

import contextlib
import shlex
from dataclasses import replace
from typing import Any

from ... import records
from ...engine import obstacles
from ...engine.cuda import checkpoint, cuda_state, nvml, placement, usage
from ...engine.cuda.nvml import GpuUse
from ...engine.linux import host, procfs
from ...errors import GpuSnapError, explain
from ...store.array_index import Catalog
from ..kernel import Kernel
from ..process import KernelProcess, Suspension
from ..relay.magic_answers import END_CELL
from . import fast_memory
from .kernel_operation import KernelOperation


def touches_gpu(process: KernelProcess) -> bool:
    return bool(checkpoint.device_users(process.pids()))


def use(process: KernelProcess, polling: bool = False) -> tuple[GpuUse, ...]:
    """What the kernel holds on each GPU, at most, or if suspended will need there."""
    if process.suspension:
        return process.suspension.use
    if not touches_gpu(process):
        return ()
    return usage.at_most(process.pids(), nvml.from_nvml() if polling else nvml.gpus())


def set_aside(
    kernel: Kernel,
    process: KernelProcess,
    operation: KernelOperation,
    undo: contextlib.ExitStack,
    after_load: dict[str, Any] = END_CELL,
    save: fast_memory.ForSave | None = None,
) -> None:
    """Hang up on the kernel and move it off the GPU: all of a suspend, and the first half of a save.

    The caller has paused it and checked for obstacles.
    """
    process.note_stopped()
    if process.suspension:
        undo.callback(process.thaw)
        return
    cached = fast_memory.zero_caches(kernel, process, operation, undo)
    # For a suspend too: the kernel may be saved while it sleeps, when it cannot be asked, and `extract` needs this.
    process.arrays = records.from_json(Catalog, kernel.handover.ask("arrays"))
    kernel.handover.hang_up(operation.call, after_load)
    undo.callback(_take_back, kernel, process, operation)
    if not touches_gpu(process):
        return

    pids, locked = process.pids(), list[int]()
    before = usage.opened(pids, nvml.gpus())
    held = usage.at_most(pids, before)
    resident = procfs.memory_bytes(pids)
    operation.step("moving off the GPU", nvml.total(held), lambda: max(0, procfs.memory_bytes(pids) - resident))
    try:
        fast_memory.prepare(kernel, process, operation)
        operation.cuda.lock(process.sandbox.pid, operation.gpu_timeout(kernel.settings), locked)
        _require_nothing_shared(process, locked)
        fast_memory.move_out(kernel, process, operation, locked, cached, save)
        host.require_memory(nvml.total(held) - staged_bytes(process), "Moving the kernel off the GPU")
        operation.cuda.checkpoint(locked)
    except checkpoint.LockRefused as refusal:
        raise explain_refusal(kernel, process, refusal) from refusal
    finally:
        if locked:
            moved = staged_bytes(process), procfs.memory_bytes(pids) - resident
            process.suspension = Suspension(tuple(locked), usage.moved_off(locked, before, _gpus_for(process), *moved))
    for pid in heirs(process, locked):
        checkpoint.drop_inherited_handles(pid)


def _require_nothing_shared(process: KernelProcess, locked: list[int]) -> None:
    """A running cell may have shared memory since the check. From the lock on, it cannot."""
    for pid in locked:
        for obstacle in obstacles.in_memory(pid, lambda pid, _: describe(process, pid), {}):
            raise obstacle.error


def describe(process: KernelProcess, pid: int) -> str:
    return "the kernel" if pid == process.host_pid() else procfs.describe(pid)


def explain_refusal(kernel: Kernel, process: KernelProcess, refusal: checkpoint.LockRefused) -> GpuSnapError:
    process.gpu_is_dead |= refusal.pid == process.host_pid() and obstacles.is_fatal(refusal)
    way_back = _way_back(kernel) if refusal.pid == process.host_pid() else "To save the kernel, end that process."
    found = obstacles.behind(refusal, describe(process, refusal.pid), way_back)
    return found.error if found else GpuSnapError(refusal.code, refusal.message, refusal.hint)


def _way_back(kernel: Kernel) -> str:
    """To a kernel that can be saved: its own newest snapshot, or else its notebook's."""
    if (last := kernel.history.captured) and last.is_checkpoint:
        return "To go back to the last checkpoint, run `%gpusnap undo`."
    own = [snapshot for snapshot in kernel.store.snapshots() if snapshot.lineage == kernel.lineage]
    for snapshot in own or (kernel.store.snapshots(kernel.notebook) if kernel.notebook else []):
        return f"To go back to the last snapshot, run `%gpusnap load {shlex.quote(snapshot.name)}`."
    return "There is no snapshot to go back to: only a restart gives a kernel that can be saved."


def staged_bytes(process: KernelProcess) -> int:
    """The part of its GPU state that waits outside the kernel's own memory."""
    return process.staged.block_bytes if process.staged else 0


def heirs(process: KernelProcess, with_cuda: list[int]) -> list[int]:
    """Forks that have inherited the GPU's device files, and cannot use them."""
    others = set(checkpoint.device_users(process.pids())) - {
        process.host_pid(),
        *with_cuda,
    }
    return [pid for pid in others if procfs.is_fork_without_exec(pid) and not cuda_state.has_opencl(pid)]


def shortage(process: KernelProcess) -> GpuSnapError | None:
    """What keeps a suspended kernel off the GPU. After a failed suspend, some of it has never left."""
    present = _gpus_for(process)
    return placement.gpu_shortage(use(process), present, usage.listed(process.pids(), present))


def _gpus_for(process: KernelProcess) -> list[nvml.Gpu]:
    """As if the memory that is held for it had left them."""
    held = process.staged.held.bytes_on if process.staged else lambda _: 0
    return [replace(gpu, free_bytes=gpu.free_bytes + held(gpu.uuid)) for gpu in nvml.gpus()]


def move_back(process: KernelProcess, operation: KernelOperation) -> None:
    """After a failure the kernel is still suspended. After a success it waits for `thaw`."""
    if process.suspension is None:
        return
    operation.cuda.warm_up()
    if error := shortage(process):
        raise error
    operation.step("moving onto the GPU", staged_bytes(process))
    operation.cuda.resume(list(process.suspension.pids), process.suspension.moves)
    fast_memory.move_in(process, operation, list(process.suspension.pids))
    process.suspension = None


def resume(kernel: Kernel, process: KernelProcess, operation: KernelOperation) -> None:
    """The reverse of `set_aside`."""
    try:
        move_back(process, operation)
    finally:
        process.thaw()
    kernel.handover.reconnect(process)
    kernel.stalled = False


def _take_back(kernel: Kernel, process: KernelProcess, operation: KernelOperation) -> None:
    """`resume` as an undo, which never fails: the kernel stays suspended, and is resumed when it can be."""
    rolling_back, operation.rolling_back = operation.rolling_back, True
    try:
        if not process.ended:
            resume(kernel, process, operation)
    except Exception as error:
        kernel.stalled = True
        operation.warnings.append(f"The kernel is suspended for now, and goes on when it can. {explain(error).message}")
    finally:
        operation.rolling_back = rolling_back
