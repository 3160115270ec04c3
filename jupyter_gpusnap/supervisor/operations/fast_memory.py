"""Moving a kernel's large GPU allocations by ourselves, around the driver's checkpoint of the rest."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ...engine.cuda import checkpoint, fingerprints, shim_client
from ...engine.cuda.libcuda import DriverError
from ...engine.cuda.shim_client import KERNEL, Flag, Session, Span
from ...engine.linux import procfs
from ...errors import GpuSnapError
from ...store.store import Store
from ...units import format_size
from .. import staging
from ..kernel import Kernel
from ..process import KernelProcess
from ..stored_gpu import StoredGpu
from . import cached_blocks, locate_arrays, shims
from .cached_blocks import Listing
from .kernel_operation import KernelOperation
from .shims import Shim

_LENDING_PATIENCE, _COMPILING_PATIENCE = 5, 30


@dataclass(frozen=True)
class ForSave:
    """The kernel is to be back on the GPU in a moment, so what can stays there."""

    store: Store
    # Raises unless its disk has room. It is given the GPU bytes that `unmeasured_bytes` left out, and the new of those.
    require_room: Callable[[int, int], None]


def block_bytes(process: KernelProcess) -> int:
    return sum(shim.report.bytes for shim in shims.of_all(process))


def unmeasured_bytes(process: KernelProcess) -> int:
    """Those that a save may well not store, being zeros or unchanged. Only the fingerprints will tell."""
    if staged := process.staged:
        return max(0, staged.block_bytes - staged.data_bytes)
    return _unmeasured_in(shims.of_all(process))


def _unmeasured_in(found: Iterable[Shim]) -> int:
    return sum(shim.report.bytes for shim in found if shim.has_plan)


def zero_caches(
    kernel: Kernel, process: KernelProcess, operation: KernelOperation, undo: contextlib.ExitStack
) -> Listing | None:
    """Not under a running cell, which could run out of memory for want of a block that the agent holds."""
    idle = kernel.handover.running_cells() in ([], [operation.cell])
    # The agent that came with the first shim takes PyTorch's blocks to zero them, which shows in its statistics.
    if idle and shims.has_plan(process) and block_bytes(process) and (found := kernel.handover.ask("zero_caches")):
        listing = Listing(**found)
        undo.callback(lambda: listing.ask(process.host_pid()))
        return listing
    return None


def prepare(kernel: Kernel, process: KernelProcess, operation: KernelOperation) -> None:
    """Before the driver's lock."""
    if not shims.has_plan(process):
        return
    shims.start_in_children(process, operation.cuda)
    found = [shim for shim in shims.of_all(process) if shim.report.bytes and shim.owner is not None]
    for shim in found:
        # The driver waits for that before it loads code, and unlike the lock it would never give up.
        operation.cuda.wait_for_work(shim.pid, operation.gpu_timeout(kernel.settings))
    paths = shims.sockets(process, (shim.owner for shim in found))
    with contextlib.closing(shim_client.Connection(paths, _COMPILING_PATIENCE)) as connection:
        try:
            connection.prepare()
        except GpuSnapError as error:
            cause = f"Work on the GPU did not finish within {_COMPILING_PATIENCE} s, or a process has ended."
            raise GpuSnapError("busy", cause, "Wait and try again.") from error


def _has_any_to_move(process: KernelProcess, shim: Shim) -> bool:
    report = shim.report
    if shim.owner is None or (report.gpus > 1 and not shim.has_plan):
        return False
    return bool(report.bytes) or (shim.owner == KERNEL and any(array.gpu for array in process.arrays.arrays))


def move_out(
    kernel: Kernel,
    process: KernelProcess,
    operation: KernelOperation,
    locked: list[int],
    cached: Listing | None,
    save: ForSave | None,
) -> None:
    """Between the driver's lock and its checkpoint. Where that is not safe, it leaves all to the driver."""
    present = shims.of_all(process)
    found = [shim for shim in present if shim.pid in locked and _has_any_to_move(process, shim)]
    unmeasured = _unmeasured_in(present)
    if not found:
        if save and unmeasured:
            save.require_room(unmeasured, unmeasured)
        return
    process.slow_because, has_kernel = None, found[0].owner == KERNEL
    free = cached.confirmed(found[0].pid) if cached and has_kernel else []
    quiet = functools.partial(operation.cuda.quiet, timeout=operation.gpu_timeout(kernel.settings))
    try:
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as undo:
            undisturbed, owners = cleanup.enter_context(quiet(found[0].pid)), [found[0].owner]
            for child in found[1:]:
                with contextlib.suppress(checkpoint.NotQuiet):
                    cleanup.enter_context(quiet(child.pid))
                    owners.append(child.owner)
            session = cleanup.enter_context(_session(process, owners))
            plan = session.plan(found[0].has_plan)
            own = [block for block in plan.blocks if block.owner == KERNEL]
            session.zero(cached_blocks.within(free, own) if undisturbed else [])
            extras = locate_arrays.extras(process, own) if has_kernel else ()
            staged = _survey(kernel, session, plan, extras, save is not None)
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
    kernel: Kernel, session: Session, plan: shim_client.Plan, extras: tuple[Span, ...], for_save: bool
) -> staging.FromKernel:
    """Which pieces are zeros, which the kernel's last snapshot has, and which blocks stay on the GPU."""
    last = kernel.history.last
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
    if old.suspension or not staged.fingerprints or not shims.has_plan(old):
        return
    running = shims.sockets(old, (shim.owner for shim in shims.of_all(old) if not procfs.is_stopped(shim.pid)))
    with (
        contextlib.suppress(GpuSnapError, OSError),
        contextlib.closing(shim_client.Connection(running, _LENDING_PATIENCE)) as shim,
    ):
        for block in staged.blocks:
            staged.held.hold(shim, block)


def move_in(process: KernelProcess, operation: KernelOperation, pids: list[int]) -> None:
    """After the driver's restore of `pids`. After a failure they are off the GPU again."""
    source = process.staged
    if source is None or not source.blocks:
        process.drop_staged()
        return
    owners = {block.owner for block in source.blocks}
    children = shims.of_children(process) if owners != {KERNEL} else []
    living = {shim.owner: shim.pid for shim in children} | {KERNEL: process.host_pid()}
    found = {owner: pid for owner in owners if (pid := living.get(owner))}

    def fill(number: int, place: memoryview) -> None:
        source.fill(number, place)
        operation.count(len(place))

    try:
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as undo:
            for pid in found.values():
                cleanup.enter_context(operation.cuda.shim_alone(pid))
            session = cleanup.enter_context(_session(process, found))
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
    wrong = [number for number, piece in enumerate(pieces) if session.reaches(piece)]
    if taken:
        if wanted and (found := session.fingerprint(pieces, wanted.seed)):
            wrong = [number for number in wrong if found.values[number] != wanted.values[number]]
        elif source.holds_its_own:
            wrong = [number for number in wrong if pieces[number] not in taken]
        session.zero([pieces[number] for number in wrong if source.zero[number]])
    return [number for number in wrong if not source.zero[number]]


def _session(process: KernelProcess, owners: Iterable[int | None]) -> contextlib.closing[Session]:
    return contextlib.closing(Session(shims.sockets(process, owners)))


def describe(process: KernelProcess) -> dict[str, object]:
    """Which path the kernel's GPU memory takes, and why."""
    found = shims.of_all(process)
    report, size = found[0].report if found else None, sum(shim.report.bytes for shim in found)
    if report is None:
        reason = process.slow_because or "the kernel was started without the fast_memory library"
    elif Flag.MULTICAST in report.flags:
        reason = "the kernel has made a multicast object, as NCCL does on NVSwitch"
    elif report.gpus > 1 and (Flag.HAS_PLAN not in report.flags or (Flag.SEVERAL_GPUS in report.flags and not size)):
        reason = f"the kernel sees {report.gpus} GPUs, and here fast_memory needs CUDA_VISIBLE_DEVICES to name one"
    elif Flag.UNSUITABLE in report.flags and not size:
        reason = "this GPU cannot remap its memory"
    elif not size:
        reason = "no large allocation comes from an allocator that fast_memory knows"
    elif process.slow_because:
        reason = f"the last time, {process.slow_because}"
    else:
        reason = f"{format_size(size)} are in large allocations; the driver moves the rest"
        return {"path": "fast", "bytes": size, "reason": reason}
    return {"path": "driver", "bytes": 0, "reason": reason}
