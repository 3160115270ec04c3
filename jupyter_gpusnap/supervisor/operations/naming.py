"""Names for snapshots that were not given one, and the snapshot that a load means."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from pathlib import Path

from ...errors import GpuSnapError
from ...store import endings, finding, render
from ...store.manifest import Snapshot
from ...store.reader import Reader
from ...store.retention import ranking
from ..kernel import Kernel
from . import succession
from .kernel_operation import KernelOperation
from .restore import LoadOrder

_CANDIDATES_SHOWN = 5


def fresh(kernel: Kernel, reason: str) -> str:
    """Like `train-20261225-104107`, or `train-auto-20261225-104107`: a name that needs no quotes."""
    base = f"{_stem(kernel)}{'' if reason == 'user' else '-auto'}-{time.strftime('%Y%m%d-%H%M%S')}"
    if kernel.notebook is None or reason != "user":
        base += f"-{kernel.runtime[-4:]}"  # a server that stops saves all its kernels in the same second
    taken = {snapshot.name for snapshot in kernel.store.snapshots()}
    candidates = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
    return next(name for name in candidates if name not in taken)


def of_checkpoint(kernel: Kernel) -> str:
    """Like `train-cell7-3fa9c2`."""
    cell = kernel.history.timeline.cell
    return f"{_stem(kernel)}-cell{(cell and cell.execution_count) or ''}-{os.urandom(3).hex()}"


def _stem(kernel: Kernel) -> str:
    stem = Path(kernel.notebook).stem if kernel.notebook else "kernel"
    return "".join(char if char.isalnum() or char in "_.-" else "-" for char in stem)[:80].strip("-") or "kernel"


def open_for(kernel: Kernel, operation: KernelOperation, order: LoadOrder) -> Reader:
    """The snapshot to load, once it is here."""
    succession.wait_for_saves(kernel, operation)
    if order.name is not None and (store := finding.store_with(kernel.store, order.name)) is not kernel.store:
        name = order.name
    else:
        with kernel.store.refreshed() as failure:
            name = _preferred(kernel, operation) if order.name is None else order.name
            (store := finding.store_with(kernel.store, name)).get(name)
        operation.warnings += [failure.message] if failure else []
    if not order.force:
        kernel.history.parameters.require_kept(store.get(name))
    store.fetch(name, operation)
    return store.open(name)


def _preferred(kernel: Kernel, operation: KernelOperation) -> str:
    """Not one of this kernel's own checkpoints, which would only hold what the user wants to get away from."""
    snapshots, history, store = own(kernel), kernel.history, kernel.checkpoints.store
    crash = None if history.loaded else kernel.crashes.last(kernel.notebook)
    if crash and crash.snapshot and not any(each.created > crash.time for each in snapshots):
        with contextlib.suppress(GpuSnapError):  # it has been removed since
            last = finding.store_with(kernel.store, crash.snapshot).get(crash.snapshot)
            # A kernel that had barely begun may have died as the one before it did, which held the real work.
            if not (kernel.notebook and ranking.is_quick_to_redo(last)):
                return last.name
    if snapshots and not kernel.notebook:
        candidates = snapshots
        snapshots = [each for each in candidates if each.kernel == history.kernel or history.has_been(each)]
        if not snapshots:
            raise _unknown_notebook(candidates)
    if kernel.notebook:
        snapshots = endings.with_heads(store, snapshots, store.snapshots(kernel.notebook), but=history.kernel)
    if snapshot := ranking.preferred(snapshots):
        if snapshot is not snapshots[0]:
            operation.warnings.append(f"The newer snapshot {snapshots[0].name!r} holds less work; name it to load it.")
        elif snapshot.is_checkpoint and (named := next((each for each in snapshots if not each.automatic), None)):
            operation.warnings.append(f"This checkpoint is newer than {named.name!r}, the last that you saved.")
        return snapshot.name
    undo = " `%gpusnap undo` goes back to a checkpoint." * bool(history.captured)
    if not undo and kernel.notebook and store.snapshots(kernel.notebook):
        undo = " `%gpusnap history` lists its checkpoints, which load by name."
    raise GpuSnapError(
        "not_found",
        "This notebook has no snapshot.",
        f"Make one with `%gpusnap save`, or name another notebook's; `%gpusnap list --all` shows them.{undo}",
    )


def _unknown_notebook(candidates: list[Snapshot]) -> GpuSnapError:
    shown = ", ".join(f"{each.name!r} ({render.age(each)})" for each in candidates[:_CANDIDATES_SHOWN])
    more = len(candidates) - _CANDIDATES_SHOWN
    return GpuSnapError(
        "bad_request",
        f"This kernel's client did not say which notebook it runs, so a load needs a name: {shown}"
        + (f", or one of {more} more in `%gpusnap list`." if more > 0 else "."),
        "Name one, or start the client with JUPYTER_GPUSNAP_NOTEBOOK set to the notebook's path.",
    )


def own(kernel: Kernel) -> list[Snapshot]:
    """This notebook's snapshots or, for a kernel without a notebook, those of such kernels."""
    if kernel.notebook:
        return kernel.store.snapshots(kernel.notebook)
    return [snapshot for snapshot in kernel.store.snapshots() if snapshot.notebook is None]
