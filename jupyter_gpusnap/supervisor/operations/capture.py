"""The first half of a save: all that needs the kernel to stand still."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from dataclasses import dataclass
from pathlib import Path

from ...engine.criu.command import Criu
from ...engine.cuda import nvml, placement
from ...engine.files import aliases, deleted_files, held_files
from ...engine.files.held_files import OpenFile
from ...engine.isolation import abilities, kinds, privilege
from ...engine.isolation.kinds import Isolation
from ...engine.linux import host, procfs
from ...engine.tasks import linux_state
from ...errors import GpuSnapError
from ...store.draft import Draft
from ...store.inventory import Inventory
from ...store.manifest import RunningCell, Snapshot
from ...store.store import Store
from ..kernel import Kernel
from ..process import KernelProcess
from ..relay.magic_answers import END_CELL
from . import check, credentials, describe, fast_memory, kept_files, locate_arrays, suspend
from .kernel_operation import KernelOperation
from .record import SavedKernel


@dataclass(frozen=True)
class SaveOrder:
    name: str
    note: str = ""
    reason: str = "user"
    force: bool = False
    carry_on: bool = False  # after a load, the cell with the magic runs on
    then_sleep: bool = False  # end the process: the snapshot is the kernel from here on
    flushes: bool = False  # its buffered files first, as it may never run again
    closes_files: bool = False  # and end it by a shutdown, not by a kill


@dataclass(frozen=True)
class Capture:
    """Nothing here changes when the kernel runs again."""

    description: Snapshot
    inventory: Inventory  # it is in the draft already
    saved: SavedKernel  # its `files` are those that the kernel can change, which are in the draft already
    steady_files: tuple[OpenFile, ...]  # the others
    images: Path
    arrays: locate_arrays.Locator
    variables: credentials.Variables


def stand_still(
    kernel: Kernel, operation: KernelOperation, order: SaveOrder, store: Store, undo: contextlib.ExitStack
) -> check.Report:
    """Pause the kernel, look for obstacles, hang up on it and move it off the GPU."""
    process, handover = kernel.awake_process(), kernel.handover
    handover.pause()
    idle = handover.running_cells() in ([], [operation.cell])
    # A checkpoint must not cost the next torch.compile its workers.
    if not process.suspension and order.reason != "checkpoint" and idle:
        handover.ask("shed")
    # A log goes on at today's end after a load, so what is buffered now would come a second time.
    if not process.suspension and process.protocol >= 2 and (order.flushes or (idle and _has_log(process))):
        handover.ask("flush", only_logs=not order.flushes)
    report = check.inspect(kernel, process, operation, order.reason)
    check.require_none(report.problems)

    operation.step("pausing")
    continuing = {"text": f"Continuing from snapshot {order.name!r}.", "loaded": order.name}
    save = fast_memory.ForSave(store, functools.partial(check.require_room, kernel, process, order.reason, report))
    suspend.set_aside(kernel, process, operation, undo, continuing if order.carry_on else END_CELL, save)
    check.require_gpu_closed(kernel, process)
    return report


def _has_log(process: KernelProcess) -> bool:
    handles = procfs.descriptors([process.host_pid() or 0])
    return any(handle.is_file and handle.flags & os.O_APPEND for handle in handles)


def capture(
    kernel: Kernel,
    operation: KernelOperation,
    order: SaveOrder,
    report: check.Report,
    draft: Draft,
    cleanup: contextlib.ExitStack,
) -> Capture:
    """After `stand_still`. It leaves the kernel stopped; `cleanup` holds the steady files open."""
    process, folder, limit = kernel.awake_process(), draft.scratch / "images", kernel.settings.file_limit
    isolation = kinds.for_save(kernel.settings, process.sandbox)
    if isolation.hides_deleted_files:
        _copy_replaced_libraries(kernel, process, operation)

    memory_bytes = procfs.memory_bytes(process.pids())
    operation.step("writing memory", memory_bytes, lambda: image_bytes(folder))
    dump = functools.partial(_dump, kernel, isolation, folder, report.outside_sockets)
    try:
        linux = linux_state.capture(process.sandbox.pid, folder, dump, operation.warnings)
        held = held_files.capture(folder, process.sandbox.pid, process.temp.path, process.origins, limit, cleanup)
    finally:
        _require_not_cleaned(process)
    report = check.once_stopped(report, process) if report.connections else report
    saved = _record(kernel, process, report, memory_bytes)
    arrays, variables = locate_arrays.Locator(process, folder), credentials.Variables.of(process)

    volatile = [file for file in held if file.file.volatile]
    operation.step("keeping files", kept_files.kept_bytes(volatile))
    files = tuple(kept_files.keep_files(draft, operation, volatile, sync=False))
    temp = kept_files.keep_temp(draft, operation, process.temp, held, limit)
    saved = dataclasses.replace(saved, files=files, temp_entries=temp, linux=linux, isolation=isolation.name)
    steady = tuple(file for file in held if not file.file.volatile)
    known = describe.known_secrets(process, variables)
    inventory = dataclasses.replace(describe.inventory(process, known), isolation=saved.isolation, criu=saved.criu)
    inventory.write(draft)
    described = dataclasses.replace(
        _describe(kernel, order, report, saved),
        variables=inventory.largest(),
        values=inventory.small_values(),
        last_cell=describe.last_cell(kernel, known),
    )
    return Capture(described, inventory, saved, steady, folder, arrays, variables)


def _require_not_cleaned(process: KernelProcess) -> None:
    """Or the snapshot would lack the table of libaliases."""
    if (process.guard.has_new_files or not os.path.exists(aliases.Table(process.folder).path)) and any(
        map(aliases.is_lost, procfs.mappings(process.pids()))
    ):
        cause = f"The kernel's folder {process.folder} was emptied in the middle of the save."
        raise GpuSnapError("busy", cause, "Try again: it has been put back.")


def image_bytes(folder: Path) -> int:
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        return sum(entry.stat().st_size for entry in listing)
    return 0


def _copy_replaced_libraries(kernel: Kernel, process: KernelProcess, operation: KernelOperation) -> None:
    """It needs no undo: the kernel runs on the copies from now on, and cannot tell."""
    if files := deleted_files.to_move(process.sandbox.pid):
        operation.step("copying replaced libraries")
        workspace = process.resources.enter_context(contextlib.closing(kernel.store.workspace()))
        deleted_files.move_to_copies(files, workspace.path, process.origins)


def _dump(kernel: Kernel, isolation: Isolation, folder: Path, outside_sockets: tuple[int, ...]) -> None:
    process = kernel.awake_process()
    criu = Criu(kernel.settings, isolation, process.sandbox, kernel.store.keep_log)
    with deleted_files.linked(process.sandbox.pid) if isolation.hides_deleted_files else contextlib.nullcontext():
        criu.dump(process.root, folder, outside_sockets)


def _record(kernel: Kernel, process: KernelProcess, report: check.Report, memory_bytes: int) -> SavedKernel:
    suspension = process.suspension
    return SavedKernel(
        protocol=process.protocol,
        host=host.this_host(),
        root_pid=process.root,
        kernel_pid=process.pid,
        cuda_pids=tuple(map(procfs.inner_pid, suspension.pids)) if suspension else (),
        stopped_pids=process.stopped_by_user,
        gpus=suspension.use if suspension else (),
        memory_bytes=memory_bytes,
        clocks_ns=procfs.clocks_ns(process.sandbox.pid),
        output_inodes=process.sandbox.output_inodes,
        socket_folder=process.folder,
        temp_folder=process.temp.path,
        temp_entries=(),
        files=(),
        connections=tuple(report.connections.values()),
        conversation=kernel.handover.conversation,
        timer=kernel.timer,
        gpu_blocks=process.staged.blocks if process.staged else (),
        gpu_uuids=tuple(each.uuid for each in nvml.gpus()) if suspension else (),
        visible_gpus=placement.visible(),
        criu=str(abilities.of(privilege.require_criu(kernel.settings))),
    )


def _describe(kernel: Kernel, order: SaveOrder, report: check.Report, saved: SavedKernel) -> Snapshot:
    cell = saved.conversation.running_cell
    return Snapshot(
        name=order.name,
        note=order.note,
        notebook=kernel.notebook,
        reason=order.reason,
        lineage=kernel.lineage,
        gpu_bytes=sum(use.bytes for use in saved.gpus),
        host_bytes=report.host_bytes,
        running_cell=RunningCell(cell.header["msg_id"], cell.cell_id, cell.count) if cell else None,
        warnings=report.warnings,
    )
