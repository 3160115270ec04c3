"""The steps that led to a kernel's state, and the ways back and forth along them.

A step is a cell, a `get` or a load. Its id is `RUN.NUMBER`, where a run lasts from one load to the next. So the
last step of each run that a state holds says which cells are in effect there, on whatever branch.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..store.manifest import CellRun, Snapshot
from ..store.retention.thinning import holds

_KEPT_STEPS, _KEPT_RUNS = 200, 100


@dataclass(frozen=True)
class Step:
    """Part of the snapshot format."""

    id: str
    cell: CellRun
    files: tuple[str, ...] = ()  # that it changed
    # Of a load, the ids of the snapshots that hold the state before and after it.
    before: str = ""
    after: str = ""


@dataclass(frozen=True)
class Move:
    """An undo or a redo: where it goes, the trail there, and the steps in between."""

    target: Snapshot
    trail: tuple[Step, ...]
    passed: tuple[Step, ...]
    forward: bool = False
    put_back: frozenset[str] = frozenset()  # files, once it has been made


@dataclass(frozen=True)
class _Left:
    """What an undo went away from."""

    snapshot: str
    trail: tuple[Step, ...]
    arrived: tuple[Step, ...]


class Timeline:
    def __init__(self) -> None:
        self.trail: tuple[Step, ...] = ()  # what `undo` walks back along
        self.effect: tuple[str, ...] = ()
        self.cell: CellRun | None = None  # the last that is in effect
        self._left: list[_Left] = []
        self._latest: dict[str, Step] = {}  # by the id of the notebook's cell
        self._run, self._number = _new_run(), 0
        self._lock = threading.Lock()

    def _next_id(self) -> str:
        self._number += 1
        earlier = self.effect[:-1] if self._number > 1 else self.effect
        self.effect = (*earlier[-_KEPT_RUNS:], f"{self._run}.{self._number}")
        return self.effect[-1]

    def begin(self, cell: CellRun) -> None:
        with self._lock:
            self.trail = (*self.trail[-_KEPT_STEPS:], Step(self._next_id(), cell))
        self.count(cell.execution_count)

    def count(self, execution_count: int | None) -> None:
        """Of the cell that has just begun."""
        with self._lock:
            self.cell = replace(self.trail[-1].cell, execution_count=execution_count)
            self.trail = (*self.trail[:-1], replace(self.trail[-1], cell=self.cell))
            if self.cell.cell_id:
                self._latest[self.cell.cell_id] = self.trail[-1]

    def add_files(self, files: Sequence[str], most: int) -> None:
        with self._lock:
            if self.trail and files:
                last = self.trail[-1]
                self.trail = (*self.trail[:-1], replace(last, files=tuple(dict.fromkeys((*last.files, *files)))[:most]))

    def latest_runs(self) -> dict[str, CellRun]:
        """Of each of the notebook's cells, by step."""
        with self._lock:
            return {step.id: step.cell for step in self._latest.values()}

    def take_over(self, latest_runs: dict[str, CellRun]) -> None:
        """From a kernel that has crashed."""
        with self._lock:
            self._latest = {cell.cell_id or "": Step(id, cell) for id, cell in latest_runs.items()} | self._latest

    def undone_cells(self) -> list[CellRun]:
        """The notebook's cells whose latest run is not part of the state."""
        with self._lock:
            return [step.cell for step in self._latest.values() if not holds(self.effect, step.id)]

    # Choosing

    def back(self, count: int, points: Sequence[Snapshot], spared: int = 0) -> Move | None:
        """To the latest of `points`, newest first, from before the last `count` steps and `spared` more."""
        trail, by_id = self.trail, {point.id: point for point in points}
        by_step = {point.step: point for point in reversed(points)}
        for kept in range(len(trail) - count - spared, 0, -1):
            last = trail[kept - 1]
            if target := by_id.get(trail[kept].before) or by_step.get(last.id) or by_id.get(last.after):
                return Move(target, trail[:kept], trail[kept:])
        return None

    @property
    def can_redo(self) -> bool:
        return bool(self._left)

    def forth(self, points: Sequence[Snapshot]) -> Move | None:
        left = self._left[-1] if self._left else None
        target = next((point for point in points if left and point.id == left.snapshot), None)
        return Move(target, left.trail, left.trail[len(left.arrived) :], True) if left and target else None

    # Arriving. `before` is the id of the snapshot that holds the state which was left, if one does.

    def moved(self, move: Move, before: str) -> None:
        with self._lock:
            trail, self.trail = self.trail, move.trail
            self._enter(move.target)
            if not move.forward:
                self._left = [*self._left, _Left(before, trail, move.trail)] if before else []
            elif [step.id for step in self._left.pop().arrived[-1:]] != [step.id for step in trail[-1:]]:
                self.trail = trail  # cells have run since the undo, so the next undo must lead back to them
                self._add_load(move.target, before, "%gpusnap redo")

    def loaded(self, snapshot: Snapshot, its_trail: tuple[Step, ...], before: str) -> None:
        """A kernel that has run nothing takes the snapshot's trail as its own."""
        with self._lock:
            self._enter(snapshot)
            if self.trail or not its_trail:
                self._add_load(snapshot, before, f"%gpusnap load {snapshot.name}")
            else:
                last = replace(its_trail[-1], id=self._next_id(), after=_when_idle(snapshot))
                self.trail = (*its_trail[:-1], last)

    def _enter(self, snapshot: Snapshot) -> None:
        self.effect, self.cell = snapshot.effect, snapshot.cell
        self._run, self._number = _new_run(), 0

    def _add_load(self, snapshot: Snapshot, before: str, line: str) -> None:
        step = Step(self._next_id(), CellRun(first_line=line), before=before, after=_when_idle(snapshot))
        self.trail = (*self.trail[-_KEPT_STEPS:], step)


def _when_idle(snapshot: Snapshot) -> str:
    """A cell that carries on belongs to the load's step, which then ends in another state."""
    return "" if snapshot.running_cell else snapshot.id


def _new_run() -> str:
    return os.urandom(5).hex()
