"""What has become of the jobs that snapshots hold. It is known on this disk only.

A job keeps its id through saves and loads. The store's `jobs/` has a file for each run of one, named after its first
process. An exit snapshot's own `jobs/` has:

    outlived.json   the ids of those that did not end with the kernel
    stopped         those have taken no step that a load cannot undo
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ... import records
from ...engine.linux.process_names import living, name_of
from ...store import disk, layout
from ...store.manifest import Snapshot
from ...store.store import Store

_OUTLIVED, _STOPPED = "outlived.json", "stopped"
# A run that is not seen here may be on another node.
_KEPT_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True)
class _Run:
    id: str
    processes: tuple[str, ...]
    kernel: str = ""  # for a tied one, which is a part of that kernel while it lives


def _runs(store: Store) -> Iterator[tuple[Path, _Run]]:
    for path in (store.root / layout.JOBS).glob("*.json"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            run = records.from_json(_Run, json.loads(path.read_bytes()))
            if time.time() - path.stat().st_mtime > _KEPT_SECONDS and not any(map(living, run.processes)):
                path.unlink()
            else:
                yield path, run


def running(store: Store) -> dict[str, int]:
    """The jobs that run by themselves, each with its first process that is still there."""
    free = (run for _, run in _runs(store) if not living(run.kernel))
    return {run.id: pid for run in free if (pid := next(filter(None, map(living, run.processes)), None))}


def note_run(store: Store, pids: Sequence[int], kernel_pid: int | None, id: str | None = None) -> str:
    """Returns the job's id: without `id`, the one that it has, or a new one. `kernel_pid` is given if it is tied."""
    names = tuple(filter(None, map(name_of, pids))) or ("ended",)
    path, known = store.root / layout.JOBS / f"{names[0]}.json", None
    with contextlib.suppress(OSError, ValueError, TypeError):
        known = records.from_json(_Run, json.loads(path.read_bytes()))
    run = _Run(id or (known.id if known else names[0]), names, name_of(kernel_pid or 0))
    if run != known:
        disk.make_private(path.parent)
        # Not synced: the kernel stands still, and a loss of power ends the run too.
        disk.write_whole(path, json.dumps(records.to_json(run)).encode())
    return run.id


class Exit:
    """The jobs of a kernel that was saved on exit."""

    def __init__(self, store: Store, snapshot: Snapshot) -> None:
        self._store, self._folder = store, store.root / layout.SNAPSHOTS / snapshot.id / layout.JOBS

    def note_outlived(self, ids: Iterable[str]) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self.note_stopped()
        disk.write_durably(self._folder / _OUTLIVED, json.dumps(list(ids)).encode())

    def outlived(self) -> list[str] | None:
        """None where that is not known, as for a snapshot from another store."""
        with contextlib.suppress(OSError, ValueError):
            return list(json.loads((self._folder / _OUTLIVED).read_bytes()))
        return None

    def note_stopped(self) -> None:
        (self._folder / _STOPPED).touch()

    def note_started(self) -> bool:
        """False if they had been, or the snapshot is gone."""
        with contextlib.suppress(OSError):
            (self._folder / _STOPPED).unlink()
            disk.sync_folder(self._folder)
            return True
        return False

    def have_gone_on(self) -> bool:
        """Whether those that outlived it have run since, or are about to."""
        return not (self._folder / _STOPPED).exists() or bool(running(self._store).keys() & (self.outlived() or ()))
