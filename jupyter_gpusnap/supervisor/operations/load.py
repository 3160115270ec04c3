"""Load and wake, top to bottom. The new process is up before the old one ends."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
import time
from collections.abc import Callable
from typing import Any

from ...engine.linux import procfs
from ...errors import GpuSnapError, explain
from ...store import endings
from ...store.inventory import Inventory
from ...store.manifest import Snapshot
from ...store.retention import pruning
from ..kernel import Kernel
from ..process import KernelProcess
from . import check, checkpoint, jobs, naming, rewind, suspend
from .capture import SaveOrder
from .kernel_operation import KernelOperation
from .record import SavedKernel, listening_ports
from .restore import LoadOrder, Restoration
from .save import note_changed_files, save


def load(
    kernel: Kernel, operation: KernelOperation, order: LoadOrder, report: Callable[[Snapshot], dict[str, Any]]
) -> Snapshot:
    """`report` gives what the cell with the magic is shown; its own kernel is gone by then."""
    order = _aimed(kernel, operation, order)
    with (
        contextlib.closing(naming.open_for(kernel, operation, order)) as reader,
        contextlib.ExitStack() as old_kernel,
        contextlib.ExitStack() as undo,
    ):
        restoration = Restoration(kernel, operation, reader, order, undo)
        stops = _stops(kernel, operation, order, reader.snapshot)
        kernel.handover.pause()
        before = checkpoint.before_load(kernel, operation)
        set_aside = _make_room(kernel, operation, restoration, old_kernel)
        if set_aside and not before and kernel.checkpoints.mode != "off" and kernel.history.timeline.trail:
            before, set_aside = set_aside.id, None  # it serves for the checkpoint that could not be taken
        process = restoration.start(interrupted=stops)
        agent, epoch = kernel.arrival.greet(process)

        # Nothing can fail from here on.
        old_kernel.pop_all()
        restoration.keep(process)
        snapshot, saved = reader.snapshot, restoration.saved
        if kernel.process:
            jobs.spare(kernel.process)
        kernel.adopt(process)
        kernel.continue_from(snapshot, saved.timer, restoration.inventory)
        kernel.history.has_user |= operation.cell is None or operation.cell.has_user
        if operation.move:
            operation.move = dataclasses.replace(operation.move, put_back=restoration.put_back)
            kernel.history.timeline.moved(operation.move, before)
        else:
            kernel.history.timeline.loaded(snapshot, saved.trail, before)
        kernel.router.left_in_queue = snapshot.queued_cells
        if snapshot.queued_cells and operation.call:
            lines = ", ".join(f"`{cell.first_line}`" for cell in snapshot.queued_cells)
            operation.warnings.append(
                f"These cells were waiting when the kernel was stopped, and have not run: {lines}."
            )
        operation.finished.set()  # the next line answers its cell
        kernel.arrival.replace(agent, epoch, kernel.notebook, saved.conversation, operation.call, report(snapshot))
    pruning.remove(kernel.store, [set_aside] if set_aside else [])
    return snapshot


def _aimed(kernel: Kernel, operation: KernelOperation, order: LoadOrder) -> LoadOrder:
    """With the name of the snapshot that an undo, a redo or a cell's count means."""
    if order.cell is not None:
        return dataclasses.replace(order, name=rewind.after_cell(kernel, operation, order.cell).name)
    if order.undo is None and not order.redo:
        return order
    kernel.handover.pause()
    note_changed_files(kernel)
    operation.move = rewind.forth(kernel, operation) if order.redo else rewind.back(kernel, operation, order.undo or 0)
    return dataclasses.replace(order, name=operation.move.target.name)


def _stops(kernel: Kernel, operation: KernelOperation, order: LoadOrder, snapshot: Snapshot) -> bool:
    """Whether the snapshot's running cell is interrupted."""
    if snapshot.running_cell is None or order.stop is not None:
        operation.stops_cell = bool(snapshot.running_cell and order.stop)
        return operation.stops_cell
    # No record says why, as when a whole container is killed for its memory. A batch job has nobody to decide.
    head = endings.heads(kernel.checkpoints.store).get(snapshot.kernel) if snapshot.is_checkpoint else None
    was_last = head is not None and head.snapshot == snapshot.id and snapshot.kernel != kernel.history.kernel
    has_user = operation.cell is None or operation.cell.has_user
    operation.stops_cell = kernel.crashes.was_fatal(snapshot) or (was_last and has_user)
    if operation.stops_cell:
        operation.warnings.append(
            "The cell that was running has been interrupted, as its kernel ended in it. "
            f"`%gpusnap load {shlex.quote(snapshot.name)} --continue` lets it run on."
        )
    return operation.stops_cell


def _make_room(
    kernel: Kernel, operation: KernelOperation, restoration: Restoration, undo: contextlib.ExitStack
) -> Snapshot | None:
    """Get the old kernel out of the way, reversibly. Returns its snapshot if it took hibernating."""
    old = kernel.process
    if old is None:
        return None
    if (excluded := restoration.excludes(old)) or old.suspension or restoration.needs_gpu_room():
        jobs.require_none_on_gpu(old)
    try:
        if excluded:
            return _hibernate_old(kernel, operation, undo)
        if restoration.needs_gpu_room():
            check.require_suspendable(kernel, old, operation)
            suspend.set_aside(kernel, old, operation, undo)
    except GpuSnapError:
        if not old.gpu_is_dead:
            raise
        _give_up(old, restoration, undo)
        return None
    restoration.borrow_from(old)
    undo.callback(old.thaw)
    # Or it could change a file after that file has been found unchanged.
    old.freeze()
    return None


def _give_up(old: KernelProcess, restoration: Restoration, undo: contextlib.ExitStack) -> None:
    """With a dead CUDA context it can be neither saved nor moved off the GPU. If the load fails, it has crashed."""
    undo.pop_all()
    jobs.spare(old)
    old.kill()
    deadline = time.monotonic() + procfs.STOP_SECONDS
    while (jobs.all_but_jobs(old) or restoration.needs_gpu_room()) and time.monotonic() < deadline:
        time.sleep(0.02)


def _hibernate_old(kernel: Kernel, operation: KernelOperation, undo: contextlib.ExitStack) -> Snapshot:
    order = SaveOrder(naming.fresh(kernel, "hibernate"), "Set aside for a load", "hibernate", then_sleep=True)
    warnings = list(operation.warnings)
    try:
        set_aside = save(kernel, operation, order)
    except GpuSnapError as error:
        if error.code == "cancelled":
            raise
        cause = f"This kernel and the snapshot cannot run side by side, and it cannot be set aside. {error.message}"
        raise GpuSnapError(error.code, cause, f"{error.hint} Or restart the kernel, then load.") from error
    operation.warnings[:] = warnings
    undo.callback(_wake_old, kernel, operation, set_aside)
    return set_aside


def _wake_old(kernel: Kernel, operation: KernelOperation, set_aside: Snapshot) -> None:
    operation.rolling_back = True
    try:
        wake(kernel, operation)
    except Exception as error:
        operation.warnings.append(f"The kernel is hibernated as {set_aside.name!r}: {explain(error).message}")
    else:
        pruning.remove(kernel.store, [set_aside])


def inherit(kernel: Kernel, snapshot: Snapshot) -> None:
    """This kernel has run nothing, and becomes the one that is hibernated in `snapshot`."""
    with contextlib.ExitStack() as undo:
        reader = undo.enter_context(contextlib.closing(kernel.store.open(snapshot.name)))
        saved, inventory, listening = SavedKernel.read(reader), Inventory.read(reader), listening_ports(reader)
        kernel.handover.pause()
        if kernel.router.ran_code:
            return
        kernel.arrival.inherit(saved.conversation)
        undo.pop_all()
    kernel.fall_asleep(reader, listening)
    kernel.continue_from(snapshot, saved.timer, inventory)
    kernel.history.timeline.loaded(snapshot, saved.trail, "")
    kernel.history.has_user = True


def wake(kernel: Kernel, operation: KernelOperation) -> None:
    """After a failure the kernel is still hibernated."""
    reader = kernel.hibernation
    assert reader is not None
    if not kernel.folder_of(reader.snapshot).exists():
        cause = f"The kernel was hibernated in {kernel.store.root}, and its snapshot has been deleted from there."
        raise GpuSnapError("damaged", cause, "Put it back from a backup, load another snapshot, or restart the kernel.")
    with contextlib.ExitStack() as undo:
        restoration = Restoration(kernel, operation, reader, LoadOrder(), undo)
        process = restoration.start()
        agent, epoch = kernel.arrival.greet(process)
        restoration.keep(process)
    kernel.handover.pause()
    kernel.adopt(process)
    kernel.arrival.wake(agent, epoch, kernel.notebook)
