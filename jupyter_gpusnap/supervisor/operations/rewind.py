"""Where an undo, a redo or `load --cell` goes."""

from __future__ import annotations

from ... import records
from ...errors import GpuSnapError
from ...store import entries, notebooks
from ...store.manifest import CellRun, Snapshot
from ...store.retention import thinning
from ..kernel import Kernel
from ..timeline import Move
from .kernel_operation import KernelOperation

_HISTORY_HINT = "`%gpusnap history` lists the checkpoints."
_NAMED = 8


def _points(kernel: Kernel) -> list[Snapshot]:
    """A snapshot serves as well as a checkpoint. Newest first."""
    stores = (kernel.checkpoints.store, kernel.store)
    return entries.readable(entries.newest_first([e for store in stores if store.is_used() for e in store.openable()]))


def back(kernel: Kernel, operation: KernelOperation, count: int) -> Move:
    """Of a paused kernel."""
    history, checkpoints = kernel.history, kernel.checkpoints
    if count < 1:
        raise GpuSnapError("bad_request", f"{count} cells cannot be undone.", "Give a number from 1 up.")
    checkpoints.wait(operation, but=history.captured.id if history.captured and history.is_captured else "")
    # The cell that asks is not the last cell, whatever it ran before it asked.
    spared = int(operation.cell is not None and operation.cell is history.step)
    if move := history.timeline.back(count, _points(kernel), spared):
        return move
    steps, crash = len(history.timeline.trail) - spared, kernel.crashes.last(kernel.notebook)
    if crash and crash.snapshot and not history.loaded:
        hint = "`%gpusnap load` brings back the kernel that crashed, and `undo` goes on from there."
    elif checkpoints.mode == "off":
        hint = "Checkpoints are off. `%gpusnap checkpoints auto` turns them on for the cells to come."
    elif checkpoints.failure:
        hint = f"The last one was skipped: {checkpoints.failure.message} {checkpoints.failure.hint}"
    elif checkpoints.mode == "auto" and steps > count:
        hint = (
            "The cells left no rest for one, or it was removed. `%gpusnap checkpoints every-cell` takes one for each."
        )
    else:
        hint = f"{_HISTORY_HINT} A restart goes back to before the first cell."
    cells = "the last cell" if count == 1 else f"the last {count} cells"
    cause = f"There is no checkpoint from before {cells}." if steps else "This kernel has run no cell."
    raise GpuSnapError("not_found", cause, hint)


def forth(kernel: Kernel, operation: KernelOperation) -> Move:
    timeline = kernel.history.timeline
    kernel.checkpoints.wait(operation)
    if move := timeline.forth(_points(kernel)):
        return move
    cause = "The state that the last undo left has been removed." if timeline.can_redo else "There is nothing to redo."
    raise GpuSnapError("not_found", cause, _HISTORY_HINT)


def public(move: Move) -> dict[str, object]:
    cells = [records.to_json(step.cell) for step in move.passed]
    return {"cells": cells, "files": _files(move), "message": describe(move)}


def _files(move: Move) -> list[str]:
    return list(dict.fromkeys(path for step in move.passed for path in step.files))


def describe(move: Move, took: str = "") -> str:
    cells = [step.cell.label for step in move.passed]
    files = [path for path in _files(move) if path not in move.put_back]
    count = f"{len(cells)} cells" if len(cells) > 1 else "1 cell"
    text = f"{'Redid' if move.forward else 'Undid'} {count}{f' in {took}' * bool(took)}: {_some(cells)}."
    if files and not move.forward:
        text += f" These files stay as {'they' if len(cells) > 1 else 'it'} left them: {_some(files)}."
    return text


def _some(items: list[str]) -> str:
    return ", ".join(items[:_NAMED]) + f" and {len(items) - _NAMED} more" * (len(items) > _NAMED)


def after_cell(kernel: Kernel, operation: KernelOperation, count: int) -> Snapshot:
    """Counts repeat after an undo or a restart. That of the present branch comes first, then the newest."""
    kernel.checkpoints.wait(operation)
    own = [each for each in of_notebook(kernel, _points(kernel)) if each.step and each.cell]
    found = [each for each in own if each.cell and each.cell.execution_count == count]
    if found:
        return max(found, key=lambda each: is_in_effect(kernel, each))
    counts = {each.cell.execution_count for each in own if each.cell and each.cell.execution_count}
    near = ", ".join(f"[{n}]" for n in sorted(sorted(counts, key=lambda n: abs(n - count))[:2]))
    hint = f"There is one after {near}. " * bool(near) + "`%gpusnap checkpoints every-cell` takes one after each."
    raise GpuSnapError("not_found", f"There is no checkpoint from right after cell [{count}].", hint)


def of_notebook(kernel: Kernel, snapshots: list[Snapshot]) -> list[Snapshot]:
    if kernel.notebook:
        return notebooks.own(snapshots, kernel.notebook)
    crash = kernel.crashes.last(None)
    lineages = {kernel.lineage, *(each.lineage for each in snapshots if crash and each.name == crash.snapshot)}
    return [each for each in snapshots if each.kernel == kernel.history.kernel or each.lineage in lineages]


def is_in_effect(kernel: Kernel, snapshot: Snapshot) -> bool:
    return bool(snapshot.effect) and thinning.holds(kernel.history.timeline.effect, snapshot.effect[-1])


def checkpoints(kernel: Kernel) -> list[Snapshot]:
    """The notebook's, newest first."""
    return of_notebook(kernel, kernel.checkpoints.store.snapshots())


def is_current(kernel: Kernel, snapshot: Snapshot) -> bool:
    history = kernel.history
    return history.is_captured and history.captured is not None and history.captured.id == snapshot.id


def listing(kernel: Kernel) -> list[dict[str, object]]:
    """As REST has them."""
    return [
        {
            **{field: getattr(each, field) for field in ("name", "created", "size_bytes", "added_bytes", "changed")},
            **records.to_json(each.cell or CellRun()),
            "inside_cell": not each.step,
            "current": is_current(kernel, each),
            "in_effect": is_in_effect(kernel, each),
        }
        for each in checkpoints(kernel)
    ]
