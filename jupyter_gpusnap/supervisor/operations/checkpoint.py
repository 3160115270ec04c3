"""A save that nobody waits for: the capture now, and the disk's half in the background."""

from __future__ import annotations

import contextlib
import time

from ...engine.cuda import nvml, usage
from ...engine.cuda.checkpoint import device_users
from ...engine.linux import host, procfs
from ...errors import GpuSnapError, explain
from ...units import MIB
from ..budget import Size
from ..kernel import Kernel
from ..process import KernelProcess
from . import fast_memory, jobs, naming, persist, suspend
from .capture import SaveOrder
from .kernel_operation import KernelOperation
from .save import take

_SPARE_MEMORY = 256 * MIB
_PAGE_SECONDS = 0.5


def size_of(process: KernelProcess) -> Size:
    on_gpu = nvml.total(suspend.use(process, polling=True))
    fast = min(on_gpu, fast_memory.block_bytes(process))
    return Size(procfs.memory_bytes(process.pids()), fast, on_gpu - fast)


def pause(kernel: Kernel, inside_cell: bool) -> bool:
    """False if a cell is running, and that was not meant. Code that a page runs by itself gets a moment to end."""
    kernel.handover.pause()
    deadline = time.monotonic() + _PAGE_SECONDS
    while not inside_cell and (cells := kernel.handover.running_cells()):
        if any(cell.is_users_cell for cell in cells) or time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return not kernel.router.calls  # a `%gpusnap` line would be cut off in the checkpoint


def capture(kernel: Kernel, operation: KernelOperation) -> str:
    """Returns its id. The kernel runs again, but stays paused."""
    process, checkpoints, started = kernel.awake_process(), kernel.checkpoints, time.monotonic()
    checkpoints.budget.size = size_of(process)
    checkpoints.require_room(max(0, checkpoints.budget.size.total - fast_memory.unmeasured_bytes(process)))
    # Its own, which nothing cancels once the capture is over.
    storing, order = KernelOperation("checkpoint"), SaveOrder(naming.of_checkpoint(kernel), reason="checkpoint")
    earlier = list(operation.warnings)
    with contextlib.ExitStack() as cleanup:
        with contextlib.ExitStack() as undo:
            taken = take(kernel, operation, order, cleanup, undo)
            storing.warnings = operation.warnings[len(earlier) :]
            del operation.warnings[len(earlier) :]  # but for one that `undo` may add
        held = cleanup.pop_all()

    def finish() -> None:
        event = {"action": "checkpoint", "automatic": True, "outcome": "failed"}
        try:
            with held:
                persist.persist(kernel, storing, taken.draft, taken.captured, taken.gpu_memory, force=True)
            event |= {"outcome": "succeeded", "snapshot": order.name}
        finally:
            kernel.tell_server({**event, "state": kernel.describe_state()})

    checkpoints.failure = None
    checkpoints.budget.captured(time.monotonic() - started)
    checkpoints.persist_later(taken.captured.description.id, finish)
    return taken.captured.description.id


def require_no_risk(process: KernelProcess, operation: KernelOperation) -> None:
    """Beyond the obstacles to any save: what a user may risk by asking for one, we do not risk unasked."""
    host.require_memory(_SPARE_MEMORY, "A checkpoint")
    if not suspend.touches_gpu(process):
        return
    operation.cuda.warm_up()
    if job := jobs.on_gpu(process):
        raise GpuSnapError("busy", f"The job `{job.command}` uses the GPU.", "Checkpoints go on once it has ended.")
    for gpu in usage.opened(process.pids(), nvml.gpus()):
        is_shared = len(gpu.process_bytes) > max(1, len(device_users(process.pids())))
        if is_shared and gpu.free_bytes < gpu.total_bytes / 2:
            cause = f"Other programs share the {gpu.model}, and could take this kernel's memory during a checkpoint."
            raise GpuSnapError("gpu_full", cause, "Checkpoints go on when half of its memory is free.")


def before_load(kernel: Kernel, operation: KernelOperation) -> str:
    """Of a paused kernel. Returns the id of a snapshot that holds its state, or "" if there can be none."""
    history, process = kernel.history, kernel.process
    if history.is_captured and history.captured and not _may_have_changed(kernel) and _is_kept(kernel):
        return history.captured.id
    if process is None or not history.timeline.trail or kernel.checkpoints.mode == "off":
        return ""
    try:
        return capture(kernel, operation)
    except Exception as error:
        if explain(error).code == "cancelled":
            raise
        why = kernel.checkpoints.note_failure(error).message
        operation.warnings += [f"The state before this could not be kept. {why}"] * (not process.gpu_is_dead)
        return ""


def _is_kept(kernel: Kernel) -> bool:
    captured = kernel.history.captured
    if captured is None or captured.id != getattr(kernel.history.last, "id", ""):
        return True  # it is on its way
    return kernel.folder_of(captured).exists()


def _may_have_changed(kernel: Kernel) -> bool:
    """With no cell run, by its threads or children."""
    process = kernel.process
    if process is None or process.suspension:
        return False
    if len(process.pids()) > 2:  # the reaper and the kernel
        return True
    return process.protocol < 2 or bool(kernel.handover.ask("background"))
