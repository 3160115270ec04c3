"""Save, top to bottom: capture, then persist."""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass

from ...engine.cuda import nvml
from ...engine.files import changed_files
from ...engine.linux import procfs
from ...errors import GpuSnapError
from ...store import changes
from ...store.draft import Draft
from ...store.manifest import Snapshot
from ...store.retention import pruning
from ..background import log
from ..kernel import Kernel
from . import capture, claims, environment, jobs, persist, shutdown, suspend
from .capture import Capture, SaveOrder
from .jobs import Job
from .kernel_operation import KernelOperation
from .record import listening_ports

_NAMED_FILES = 50


@dataclass(frozen=True)
class Taken:
    draft: Draft
    captured: Capture
    gpu_memory: persist.GpuMemory
    jobs: dict[str, Job]  # by id


def save(kernel: Kernel, operation: KernelOperation, order: SaveOrder) -> Snapshot:
    process = kernel.awake_process()
    # `undo` lets the kernel run again. `cleanup` holds what the snapshot is made from.
    with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as undo:
        taken = take(kernel, operation, order, cleanup, undo)
        if not order.then_sleep:
            undo.close()
            kernel.handover.unpause()

        kernel.checkpoints.wait(operation)  # this one is stored as its difference from those
        snapshot = persist.persist(kernel, operation, taken.draft, taken.captured, taken.gpu_memory, order.force)
        if order.then_sleep:
            reader = undo.enter_context(contextlib.closing(kernel.store.open(snapshot.name)))
            listening = () if order.reason == "exit" else listening_ports(reader)  # the next kernel may want them
            undo.pop_all()
            if order.reason == "exit":
                shutdown.run(kernel, process, operation, snapshot, order.closes_files, taken.jobs)
            elif operation.verb == "load":
                jobs.spare(process)
            kernel.fall_asleep(reader, listening)
    return snapshot


def take(
    kernel: Kernel,
    operation: KernelOperation,
    order: SaveOrder,
    cleanup: contextlib.ExitStack,
    undo: contextlib.ExitStack,
) -> Taken:
    """All up to the persisting. The kernel stands still until `undo`."""
    process, is_checkpoint = kernel.awake_process(), order.reason == "checkpoint"
    store = kernel.checkpoints.store if is_checkpoint else kernel.store
    operation.step("checking")
    kernel.isolation()
    if not order.force and not is_checkpoint:
        kernel.history.require_name(order.name, kernel.notebook)
    if suspend.touches_gpu(process):
        operation.cuda.warm_up()

    gpu_bytes = 0 if process.suspension else nvml.total(suspend.use(process))
    disk_bytes = gpu_bytes + procfs.dump_bytes(process.pids())
    cleanup.enter_context(claims.room(store, operation, gpu_bytes, disk_bytes, waits=not is_checkpoint))
    draft = cleanup.enter_context(store.draft())
    cleanup.callback(kernel.history.note_failure, draft.folder.name)

    gpus = nvml.gpus() if gpu_bytes and process.detached() else []
    report = capture.stand_still(kernel, operation, order, store, undo)
    gpu_memory = persist.GpuMemory(draft, process.staged, cleanup)
    captured = capture.capture(kernel, operation, order, report, draft, cleanup)
    environment.record(process, draft)
    found = jobs.record(kernel, process, draft.folder, gpus)
    if operation.verb == "hibernate":
        operation.warnings += jobs.sleep_notes(found.values())
    note_changed_files(kernel)
    saved = dataclasses.replace(captured.saved, jobs=tuple(found), trail=kernel.history.timeline.trail)
    captured = dataclasses.replace(captured, saved=saved, description=_placed(kernel, operation, draft, captured))
    return Taken(draft, captured, gpu_memory, {saved.id: job for saved, job in found.items()})


def _placed(kernel: Kernel, operation: KernelOperation, draft: Draft, captured: Capture) -> Snapshot:
    history, described = kernel.history, captured.description
    if history.captured is None or history.inventory.complete:
        changed = changes.in_words(history.inventory.variables, captured.inventory.variables)
        described = dataclasses.replace(described, changed=changed)
    # The rest of a cell that asks for a load never runs here.
    ending = operation.cell if operation.verb == "load" else None
    cells = [cell for cell in kernel.handover.working_cells() if cell is not ending]
    return history.note_capture(draft, described, captured.inventory, not cells and not described.running_cell)


def note_changed_files(kernel: Kernel) -> None:
    """Those since the last capture count as the last step's, since no undo can stop between the two."""
    if process := kernel.process:
        own = (kernel.runtime, process.temp.path, str(kernel.store.root), str(kernel.checkpoints.store.root))
        files, process.files_seen_ns = changed_files.take(process.folder, process.pids(), process.files_seen_ns, own)
        kernel.history.timeline.add_files(files, _NAMED_FILES)


def thin(kernel: Kernel, new: Snapshot) -> None:
    """After an automatic save, which has succeeded whatever happens here."""
    try:
        spare = kernel.checkpoints.bytes_beside(kernel.store)
        pruning.after_save(kernel.store, new, kernel.settings.store_limit, spare)
    except (OSError, GpuSnapError) as error:
        log.warning("Could not remove old automatic snapshots: %s", error)
