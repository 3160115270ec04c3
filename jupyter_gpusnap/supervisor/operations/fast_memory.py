"""Moving a kernel's large GPU allocations by ourselves, around the driver's checkpoint of the rest."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

from ...agent import wire
from ...engine.cuda import checkpoint, fingerprints, shim_client
from ...engine.cuda.libcuda import DriverError
from ...engine.cuda.shim_client import Flag, Session
from ...errors import GpuSnapError
from ...store.store import Store
from ...units import format_size
from .. import staging
from ..kernel import Kernel
from ..process import KernelProcess
from ..stored_gpu import StoredGpu
from . import cached_blocks, locate_arrays
from .cached_blocks import Listing
from .kernel_operation import KernelOperation

_LENDING_PATIENCE, _COMPILING_PATIENCE = 5, 30


@dataclass(frozen=True)
class ForSave:
    """The kernel is to be back on the GPU in a moment, so what can stays there."""

    store: Store
    # Raises unless its disk has room. It is given the GPU bytes that `unmeasured_bytes` left out, and the new of those.
    require_room: Callable[[int, int], None]


def block_bytes(process: KernelProcess) -> int:
    report = _report(process)
    return report.bytes if report else 0


def unmeasured_bytes(process: KernelProcess) -> int:
    """Those that a save may well not store, being zeros or unchanged. Only the fingerprints will tell."""
    if staged := process.staged:
        return max(0, staged.block_bytes - staged.data_bytes)
    return block_bytes(process) if _has_plan(process) else 0


def zero_caches(
    kernel: Kernel, process: KernelProcess, operation: KernelOperation, undo: contextlib.ExitStack
) -> Listing | None:
    """Not under a running cell, which could run out of memory for want of a block that the agent holds."""
    idle = kernel.handover.running_cells() in ([], [operation.cell])
    # The agent that came with the first shim takes PyTorch's blocks to zero them, which shows in its statistics.
    if idle and _has_plan(process) and block_bytes(process) and (found := kernel.handover.ask("zero_caches")):
        listing = Listing(**found)
        undo.callback(lambda: listing.ask(process.host_pid()))
        return listing
    return None


def prepare(kernel: Kernel, process: KernelProcess, operation: KernelOperation) -> None:
    """Before the driver's lock."""
    if _has_plan(process) and block_bytes(process) and (pid := process.host_pid()):
        # The driver waits for that before it loads code, and unlike the lock it would never give up.
        operation.cuda.wait_for_work(pid, operation.gpu_timeout(kernel.settings))
        with contextlib.closing(shim_client.Connection(_socket(process), _COMPILING_PATIENCE)) as shim:
            try:
                shim.prepare()
            except GpuSnapError as error:
                cause = f"Work on the GPU did not finish within {_COMPILING_PATIENCE} s, or the kernel has ended."
                raise GpuSnapError("busy", cause, "Wait and try again.") from error


def move_out(
    kernel: Kernel,
    process: KernelProcess,
    operation: KernelOperation,
    locked: list[int],
    cached: Listing | None,
    save: ForSave | None,
) -> None:
    """Between the driver's lock and its checkpoint. Where that is not safe, it leaves all to the driver."""
    pid, report = process.host_pid(), _report(process)
    if pid is None or pid not in locked or report is None or (report.gpus > 1 and Flag.HAS_PLAN not in report.flags):
        return
    if not report.bytes and not any(array.gpu for array in process.arrays.arrays):
        return
    process.slow_because, unmeasured = None, unmeasured_bytes(process)
    free = cached.confirmed(pid) if cached else []
    try:
        with (
            operation.cuda.quiet(pid, operation.gpu_timeout(kernel.settings)) as undisturbed,
            _session(process) as session,
            contextlib.ExitStack() as undo,
        ):
            plan = session.plan(report.flags)
            session.zero(cached_blocks.within(free, plan.blocks) if undisturbed else [])
            staged = _survey(kernel, process, session, plan, save is not None)
            undo.callback(staged.close)
            if save and unmeasured:
                left = max(0, unmeasured - staged.block_bytes)  # to the driver
                save.require_room(left + staged.data_bytes, left + staged.new_bytes(save.store))
            if staged.pieces:
                _copy_out(kernel, operation, session, staged)
                undo.pop_all()
                process.staged = staged
                session.release()
    except (checkpoint.NotQuiet, DriverError) as error:
        if process.staged is not None:
            raise checkpoint.blame(error, "could not give up the kernel's GPU memory") from error
        process.slow_because = str(error) if isinstance(error, checkpoint.NotQuiet) else f"copying failed ({error})"
        if save and unmeasured:
            save.require_room(unmeasured, unmeasured)


def _survey(
    kernel: Kernel, process: KernelProcess, session: Session, plan: shim_client.Plan, for_save: bool
) -> staging.FromKernel:
    """Which pieces are zeros, which the kernel's last snapshot has, and which blocks stay on the GPU."""
    extras, last = locate_arrays.extras(process, plan.blocks), kernel.history.last
    if not plan.gpus:
        return staging.FromKernel(plan.blocks, extras, None, None)
    with contextlib.ExitStack() as undo:
        if earlier := StoredGpu.open(kernel.store_of(last), last.name) if last and for_save else None:
            undo.callback(earlier.close)
        seed = earlier.seed if earlier else fingerprints.new_seed()
        staged = staging.FromKernel(
            plan.blocks, extras, session.fingerprint(shim_client.pieces_of(plan.blocks), seed), earlier
        )
        if for_save and staged.fingerprints:
            undo.callback(staged.held.close)
            staged.held.hold_what_fits(session, plan)
        undo.pop_all()
    return staged


def _copy_out(kernel: Kernel, operation: KernelOperation, session: Session, staged: staging.FromKernel) -> None:
    def take(number: int, data: memoryview) -> None:
        staged.take(number, data)
        operation.advance(len(data))

    wanted = staged.make_room(kernel.store, unasked=operation.verb == "checkpoint")
    operation.advance(sum(piece.size for piece in staged.pieces) - sum(staged.pieces[n].size for n in wanted))
    session.copy_out(staged.pieces, wanted, take)


def borrow(old: KernelProcess, staged: staging.Staging) -> None:
    """For a load: hold the running kernel's blocks that are where the snapshot has its own. They are only read."""
    if old.suspension or not staged.fingerprints or not _has_plan(old):
        return
    with (
        contextlib.suppress(GpuSnapError, OSError),
        contextlib.closing(shim_client.Connection(_socket(old), _LENDING_PATIENCE)) as shim,
    ):
        for block in staged.blocks:
            staged.held.hold(shim, block)


def move_in(process: KernelProcess, operation: KernelOperation, pids: list[int]) -> None:
    """After the driver's restore of `pids`. After a failure they are off the GPU again."""
    pid, source = process.host_pid(), process.staged
    if pid is None or source is None or not source.blocks:
        process.drop_staged()
        return

    def fill(number: int, place: memoryview) -> None:
        source.fill(number, place)
        operation.count(len(place))

    try:
        with operation.cuda.shim_alone(pid), _session(process) as session, contextlib.ExitStack() as undo:
            undo.callback(session.release)
            lacking = _put_back_on_gpu(session, source, undo)
            operation.count(source.block_bytes - sum(source.pieces[number].size for number in lacking))
            session.copy_in(source.pieces, lacking, fill)
            undo.pop_all()
    except Exception as error:
        with contextlib.suppress(GpuSnapError):
            operation.cuda.lock_stopped(pids)
            operation.cuda.checkpoint(pids)
        if isinstance(error, DriverError):
            raise checkpoint.blame(error, "could not put the kernel's memory back on the GPU") from error
        raise
    process.drop_staged()


def _put_back_on_gpu(session: Session, source: staging.Staging, undo: contextlib.ExitStack) -> list[int]:
    """All that needs no copy from the host. Returns the pieces that do."""
    pieces, wanted = source.block_pieces, source.fingerprints
    taken = set(shim_client.pieces_of(tuple(sorted(source.held.give_to(session, undo, source.require_spare)))))
    session.recreate()
    wrong = list(range(len(pieces)))
    if taken:
        if wanted and (found := session.fingerprint(pieces, wanted.seed)):
            wrong = [number for number in wrong if found.values[number] != wanted.values[number]]
        elif source.holds_its_own:
            wrong = [number for number in wrong if pieces[number] not in taken]
        session.zero([pieces[number] for number in wrong if source.zero[number]])
    return [number for number in wrong if not source.zero[number]]


def _socket(process: KernelProcess) -> str:
    return os.path.join(process.folder, wire.SHIM)


def _session(process: KernelProcess) -> contextlib.closing[Session]:
    return contextlib.closing(Session(_socket(process)))


def _report(process: KernelProcess) -> shim_client.Report | None:
    pid = process.host_pid()
    with contextlib.suppress(OSError):
        return shim_client.report(pid, process.shim_report) if pid and process.shim_report else None
    return None


def _has_plan(process: KernelProcess) -> bool:
    report = _report(process)
    return report is not None and Flag.HAS_PLAN in report.flags


def describe(process: KernelProcess) -> dict[str, object]:
    """Which path the kernel's GPU memory takes, and why."""
    report = _report(process)
    if report is None:
        reason = process.slow_because or "the kernel was started without the fast_memory library"
    elif Flag.MULTICAST in report.flags:
        reason = "the kernel has made a multicast object, as NCCL does on NVSwitch"
    elif report.gpus > 1 and (
        Flag.HAS_PLAN not in report.flags or (Flag.SEVERAL_GPUS in report.flags and not report.bytes)
    ):
        reason = f"the kernel sees {report.gpus} GPUs, and here fast_memory needs CUDA_VISIBLE_DEVICES to name one"
    elif Flag.UNSUITABLE in report.flags and not report.bytes:
        reason = "this GPU cannot remap its memory"
    elif not report.bytes:
        reason = "no large allocation comes from an allocator that fast_memory knows"
    elif process.slow_because:
        reason = f"the last time, {process.slow_because}"
    else:
        reason = f"{format_size(report.bytes)} are in large allocations; the driver moves the rest"
        return {"path": "fast", "bytes": report.bytes, "reason": reason}
    return {"path": "driver", "bytes": 0, "reason": reason}
