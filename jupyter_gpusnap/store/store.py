"""The store: which snapshots exist, and the only code that adds or removes one.

Any number of servers may share a store. Changes to the list happen under one lock, by rename.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from ..errors import GpuSnapError
from . import chunks, disk, layout, manifest
from .draft import Draft
from .entries import Entry, find, newest_first, read_entry, require_name, require_unused
from .manifest import Snapshot
from .reader import Reader

_KEPT_LOGS = 20
_KEPT_DOWNLOAD_SECONDS = 7 * 86400


class Progress(Protocol):
    """Either call may raise, to stop the work."""

    def step(self, phase: str, total_bytes: int = 0) -> None: ...
    def advance(self, count: int) -> None: ...


class Workspace:
    """A private folder on the store's disk. If its owner dies, the next sweep removes it."""

    def __init__(self, path: Path) -> None:
        path.mkdir(mode=0o700)
        self.path = path
        self._lock = disk.try_lock(path)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


class Store:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(os.path.realpath(root))

    # Reading

    def entries(self) -> list[Entry]:
        """Those on this disk. Newest first; unreadable ones last."""
        return newest_first(
            [e for folder in disk.folders_in(self.root / layout.SNAPSHOTS) if (e := read_entry(folder))]
        )

    def snapshots(self, notebook: str | None = None) -> list[Snapshot]:
        """Newest first. With `notebook` (an absolute path), only its own."""
        newest: dict[str, Snapshot] = {}
        for entry in self.listed():
            if isinstance(entry.content, Snapshot):
                newest.setdefault(entry.name, entry.content)
        return [snapshot for snapshot in newest.values() if notebook in (None, snapshot.notebook)]

    def get(self, name: str) -> Snapshot:
        return find(self.listed(), name).snapshot

    def listed(self) -> list[Entry]:
        if not (self.root / layout.SNAPSHOTS).is_dir():
            return []
        # A scan during a replacement could miss both the old snapshot and the new one.
        with self.locked():
            return self._listed()

    def _listed(self) -> list[Entry]:
        return self.entries()

    def open(self, name: str) -> Reader:
        with self.locked():
            return self.open_locked(name)

    def open_locked(self, name: str) -> Reader:
        entry = find(self.entries(), name)
        snapshot = entry.snapshot
        lock = disk.lock(entry.folder, fcntl.LOCK_SH)
        assert lock is not None
        return Reader(snapshot, entry.folder, lock)

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(path for path in (self.root, *self.root.parents) if path.exists())).free

    # Writing

    def workspace(self) -> Workspace:
        with self.locked():
            return Workspace(self.root / layout.WORK / disk.new_id())

    @contextlib.contextmanager
    def draft(self) -> Iterator[Draft]:
        workspace = self.workspace()
        try:
            yield Draft(workspace.path, self.root / layout.POOL)
        finally:
            self.discard(workspace.path)  # nothing is there once it is committed
            workspace.close()

    def require_name(self, name: str, notebook: str | None) -> None:
        """Raise unless `notebook` may save under this name without forcing."""
        require_name(self.listed(), name, notebook)

    def commit(self, draft: Draft, snapshot: Snapshot, process: dict[str, Any], force: bool) -> Snapshot:
        snapshot = draft.seal(snapshot, process)
        name, notebook = snapshot.name, snapshot.notebook
        self.admit(draft.folder, snapshot, lambda entries: None if force else require_name(entries, name, notebook))
        return snapshot

    def admit(self, folder: Path, snapshot: Snapshot, check: Callable[[list[Entry]], None]) -> None:
        """List a durable folder in place of any snapshot of its name, unless `check` raises."""
        with self.locked():
            entries = self._listed()
            check(entries)
            target = self.root / layout.SNAPSHOTS / snapshot.id
            if target.exists():  # a damaged copy of the same snapshot
                target.rename(self.root / layout.WORK / disk.new_id())
            # The draft's lock stays held for a moment, and would look like a reader's.
            (folder / disk.LOCK).unlink()
            (folder / disk.LOCK).touch(0o600)
            folder.rename(target)
            disk.sync_folder(self.root / layout.SNAPSHOTS)
            self._retire([entry for entry in entries if entry.name == snapshot.name and entry.folder != target])
        self._empty_work()

    def remove(self, names: Sequence[str], asked: bool = True) -> None:
        """Remove all of them, or none. Without `asked`, it is because newer ones have taken their place."""
        with self.locked():
            entries = self._listed()
            wanted = {find(entries, name).name for name in names}
            doomed = [entry for entry in entries if entry.name in wanted]
            for entry in doomed:
                require_unused(entry)
            self._retire(doomed, asked)
        self._empty_work()

    def follow_rename(self, old: str, new: str) -> None:
        """A notebook, or a folder above it, has moved."""
        if not (self.root / layout.SNAPSHOTS).is_dir():
            return
        with self.locked():
            for entry in self.entries():
                notebook = getattr(entry.content, "notebook", None)
                if notebook and Path(notebook).is_relative_to(old):
                    path = entry.folder / layout.MANIFEST
                    disk.write_durably(path, manifest.edit(path.read_bytes(), notebook=new + notebook[len(old) :]))

    def keep_log(self, log: Path) -> Path:
        self._create()
        folder = self.root / layout.LOGS
        kept = folder / f"criu-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.log"
        shutil.copyfile(log, kept)
        for old in sorted(folder.glob("criu-*.log"))[:-_KEPT_LOGS]:
            old.unlink(missing_ok=True)
        return kept

    # For a store that has a remote; see remote/mirror.py

    def refresh(self) -> GpuSnapError | None:
        """Learn what the remote holds. If that fails, what was known stays listed."""
        return None

    @contextlib.contextmanager
    def refreshed(self) -> Iterator[GpuSnapError | None]:
        """For looking a name up: if it is not found and the remote could not be asked, that is the error."""
        failure = self.refresh()
        try:
            yield failure
        except GpuSnapError as error:
            raise failure if failure and error.code == "not_found" else error from None

    def fetch(self, name: str, progress: Progress) -> None:
        """Make sure that `open` finds a listed snapshot on this disk."""

    def send_changes(self) -> None:
        """Start to bring the remote up to date, in the background."""

    def remote_status(self) -> dict[str, Any] | None:
        return None

    # Cleaning

    def sweep(self) -> None:
        """Remove what killed processes left behind."""
        if not (self.root / layout.SNAPSHOTS).is_dir():
            return
        with self.locked():
            seen: set[str] = set()
            for entry in self.entries():
                if isinstance(entry.content, Snapshot):
                    if entry.name in seen:
                        self._retire([entry])
                    seen.add(entry.name)
            for folder in disk.folders_in(self.root / layout.INCOMING):
                if time.time() - folder.stat().st_mtime > _KEPT_DOWNLOAD_SECONDS:
                    folder.rename(self.root / layout.WORK / disk.new_id())
        self._empty_work()
        pool = self.root / layout.POOL
        chunks.drop_unused(pool, (path.name for path in pool.glob("[0-9a-f]" * 32)))

    def _retire(self, entries: list[Entry], asked: bool = False) -> None:
        for entry in entries:
            # Under a new name: its own was its draft's, which the saver may be about to clean up.
            entry.folder.rename(self.root / layout.WORK / disk.new_id())
        if entries:
            disk.sync_folder(self.root / layout.SNAPSHOTS)

    def _empty_work(self) -> None:
        abandoned = {}
        with self.locked():
            for folder in disk.folders_in(self.root / layout.WORK):
                with contextlib.suppress(OSError):
                    if (lock := disk.try_lock(folder)) is not None:
                        abandoned[folder] = lock
        for folder, lock in abandoned.items():
            self.discard(folder)
            os.close(lock)

    def discard(self, folder: Path) -> None:
        names = []
        with contextlib.suppress(OSError):  # it has none, or another process is deleting it too
            names = os.listdir(folder / layout.CHUNKS)
        shutil.rmtree(folder, ignore_errors=True)
        chunks.drop_unused(self.root / layout.POOL, names)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self._create()
        lock = disk.lock(self.root / layout.SNAPSHOTS, fcntl.LOCK_EX)
        assert lock is not None
        try:
            yield
        finally:
            os.close(lock)

    def _create(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not any(self.root.iterdir()) and self.root.stat().st_uid == os.geteuid():
            self.root.chmod(0o700)
        for name in (layout.POOL, layout.WORK, layout.LOGS, layout.SNAPSHOTS):
            folder = self.root / name
            if not folder.is_dir():
                folder.mkdir(mode=0o700, exist_ok=True)
                disk.sync_folder(self.root)
            disk.require_private(folder.stat(), folder)
