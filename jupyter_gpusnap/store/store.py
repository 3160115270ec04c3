"""The store: which snapshots exist, and the only code that adds or removes one.

Any number of servers may share a store. Changes to the list happen under one lock, by rename.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import GpuSnapError
from ..operation import Operation
from . import chunks, disk, elsewhere, entries, layout, manifest, notebooks
from .draft import Draft
from .entries import Entry, addressable, current, find, versions
from .hints import Hints
from .manifest import Snapshot
from .reader import Reader
from .root import StoreRoot
from .usage import Meter, Usage

_KEPT_DOWNLOAD_SECONDS = 7 * 86400
_READER_PATIENCE = 60  # a checkpoint of GPU memory, which nobody has asked for, reads the snapshot before it


class Store(StoreRoot):
    def __init__(self, root: str | Path) -> None:
        super().__init__(root)
        self._main = self
        self._checkpoints: dict[Path, Store] = {}
        self._listing = entries.Listing(self.root / layout.SNAPSHOTS)
        self._meter = Meter(self.root)

    # Checkpoints

    def checkpoints(self, folder: str = "") -> Store:
        """The store of them, which is made in `folder`, or else in this one."""
        parent = Path(os.path.realpath(folder or self.root))
        return self._checkpoints_at(parent / (layout.CHECKPOINTS + (f"-{os.geteuid()}" if parent != self.root else "")))

    def _checkpoints_at(self, root: Path) -> Store:
        return self._checkpoints.get(root) or self._checkpoints.setdefault(root, _Checkpoints(root, self))

    def checkpoint_stores(self) -> list[Store]:
        """All that have been used with this one, and are on this machine."""
        stores = map(self._checkpoints_at, [self.root / layout.CHECKPOINTS, *elsewhere.noted(self.root)])
        return [each for each in stores if each.is_used()]

    def _family(self) -> list[Store]:
        return [self._main, *self._main.checkpoint_stores()]

    def usage(self, with_checkpoints: bool = False) -> Usage:
        """Of the snapshots on this disk. The first call looks into each one's folder."""
        stores = [str(each.root) for each in self._family()]
        return self._main._meter.measure(stores, stores if with_checkpoints else [str(self.root)])

    # Reading

    def stored(self) -> list[Entry]:
        """Those on this disk, with the versions that were replaced. Newest first; unreadable ones last."""
        return entries.linked(entries.newest_first(self._listing.read()))

    def _known(self) -> list[Entry]:
        """The same, with those that are only on a remote."""
        return self.stored()

    def known(self) -> list[Entry]:
        if not self.is_used():
            return []
        # A scan during a replacement could miss both the old snapshot and the new one.
        with self.locked():
            return self._known()

    def entries(self) -> list[Entry]:
        return current(self.stored())

    def listed(self) -> list[Entry]:
        return current(self.known())

    def openable(self) -> list[Entry]:
        """Those on this disk, under the names that `open` takes."""
        return [entry for entry in addressable(self._known()) if entry.folder.exists()]

    def snapshots(self, notebook: str | None = None) -> list[Snapshot]:
        """Newest first. With `notebook` (an absolute path), only its own."""
        found = _newest_of_each_name(self.listed())
        return found if notebook is None else notebooks.own(found, notebook)

    def entry(self, name: str) -> Entry:
        return find(addressable(self.known()), name)

    def get(self, name: str) -> Snapshot:
        return self.entry(name).snapshot

    def is_held(self, snapshot: Snapshot) -> bool:
        """Under the lock."""
        return entries.is_held(self.root / layout.SNAPSHOTS / snapshot.id)

    def open(self, name: str) -> Reader:
        with self.locked():
            entry = find(self.openable(), name)
            return Reader(entry.snapshot, entry.folder, self._unpool)

    # Writing

    def follow(self, draft: Draft, lineage: str = "") -> None:
        """Have `draft` store only its difference from its `parent`, or else from the newest of this lineage.

        That may be in any store that shares chunks with the draft's. Any other snapshot still knows the libraries.
        """
        stores = [each for each in self._family() if each.is_used() and each.pool == draft.pool]
        named = (each.root / layout.SNAPSHOTS / draft.parent for each in stores if draft.parent)
        if folder := next(filter(Hints.are_in, named), None):
            draft.follow(Hints.read(folder))
            return
        found = entries.newest_first([entry for each in stores for entry in each.stored()])
        own = [entry.folder for entry in found if getattr(entry.content, "lineage", None) == lineage]
        if folder := next(filter(Hints.are_in, [*own, *(entry.folder for entry in found)]), None):
            hints = Hints.read(folder)
            draft.follow(hints if folder in own else Hints(folder, libraries=hints.libraries))

    def commit(self, draft: Draft, snapshot: Snapshot, process: dict[str, Any], force: bool) -> Snapshot:
        """What had its name stays as its previous version."""
        entries.require_ordinary(snapshot.name)
        snapshot = draft.seal(snapshot, process)
        with self.locked():
            known = self._known()
            if not force:
                entries.require_name(current(known), snapshot)
            if old := next((entry for entry in current(known) if entry.name == snapshot.name), None):
                _edit(draft.folder, previous=old.id)
                snapshot = dataclasses.replace(snapshot, previous=old.id, has_previous=True)
            self._replace(draft.folder, snapshot, known)
        self._empty_work()
        return snapshot

    def admit(self, folder: Path, snapshot: Snapshot, check: Callable[[list[Entry]], None]) -> None:
        """List a durable folder in place of any snapshot of its name, unless `check` raises."""
        with self.locked():
            known = self._known()
            check(current(known))
            self._replace(folder, snapshot, known)
        self._empty_work()

    def _replace(self, folder: Path, snapshot: Snapshot, known: list[Entry]) -> None:
        self._place(folder, snapshot)
        namesakes = [old for entry in current(known) if entry.name == snapshot.name for old in versions(known, entry)]
        self._let_go([entry for entry in namesakes if entry.id not in (snapshot.id, snapshot.previous)])

    def _place(self, folder: Path, snapshot: Snapshot) -> None:
        target = self.root / layout.SNAPSHOTS / snapshot.id
        if target.exists():  # a damaged or replaced copy of the same snapshot
            self._throw_out(target)
        # The draft's lock stays held for a moment, and would look like a reader's.
        (folder / disk.LOCK).unlink()
        (folder / disk.LOCK).touch(0o600)
        folder.rename(target)
        disk.sync_folder(self.root / layout.SNAPSHOTS)

    def remove(self, names: Sequence[str]) -> None:
        """Remove all of them with their previous versions, or none."""
        deadline, meant = time.monotonic() + _READER_PATIENCE, set[Path]()
        while True:
            with self.locked():
                known = self._known()
                doomed = _named(known, names)
                meant = meant or set(doomed)
                if set(doomed) != meant:
                    cause = "A save has replaced the snapshot while its removal waited, so nothing was removed."
                    raise GpuSnapError("busy", cause, "To remove the new one too, try again.")
                busy = next(filter(entries.is_in_use, doomed.values()), None)
                if busy is None:
                    self._retire_with_versions(known, doomed)
                    break
            if time.monotonic() > deadline or (busy.folder / layout.ASLEEP).exists():
                raise entries.in_use(busy)
            time.sleep(0.2)
        self._empty_work()

    def _retire_with_versions(self, known: list[Entry], doomed: dict[Path, Entry]) -> None:
        older = {old.folder: old for entry in doomed.values() for old in versions(known, entry)[1:]}
        # First, or a crash would leave an older version under the name.
        self._let_go([entry for folder, entry in older.items() if folder not in doomed], asked=True)
        self._retire(sorted(doomed.values(), key=lambda entry: not entry.replaced), asked=True)

    def remove_unasked(
        self, choose: Callable[[list[Snapshot]], list[Snapshot]], dry_run: bool = False
    ) -> list[Snapshot]:
        """Every removal that no user asked for. `choose` picks from the list, which cannot change meanwhile.

        Whatever it picks, a snapshot that is named, pinned or held stays. Returns those removed.
        """
        if not self.is_used():
            return []
        with self.locked():
            listed = current(self._known())
            chosen = choose(_newest_of_each_name(listed))
            doomed = [each for each in chosen if each.automatic and not each.pinned and not self.is_held(each)]
            ids = {snapshot.id for snapshot in doomed if not dry_run}
            self._retire([entry for entry in listed if entry.id in ids])
        if ids:
            self._empty_work()
        return doomed

    def _let_go(self, doomed: list[Entry], asked: bool = False) -> None:
        """They have lost their name. One that must stay gets another."""
        for entry in doomed:
            if entry.pinned or (entry.folder / layout.ASLEEP).exists():
                self._relabel(entry, name=entries.name_apart(entry))
            else:
                self._retire([entry], asked)

    # Labels

    def pin(self, name: str, pinned: bool) -> Snapshot:
        with self.locked():
            entry = find(addressable(self._known()), name)
            self._relabel(entry, pinned=pinned)
        return dataclasses.replace(entry.snapshot, pinned=pinned)

    def rename(self, old: str, new: str) -> Snapshot:
        """Its previous version follows it. An automatic snapshot counts as a named one from then on."""
        entries.require_ordinary(new := manifest.clean_name(new))
        with self.locked():
            known = self._known()
            entry = find(addressable(known), old)
            if entry.snapshot.name == new:
                return entry.snapshot
            if any(other.name == new for other in known):
                hint = "Choose another name, or remove that snapshot first."
                raise GpuSnapError("name_taken", f"A snapshot named {new!r} exists.", hint)
            for version in versions(known, entry):
                if isinstance(version.content, Snapshot):
                    self._relabel(version, name=new, reason="user")
        return dataclasses.replace(entry.snapshot, name=new, reason="user")

    def follow_rename(self, old: str, new: str) -> None:
        """A notebook, or a folder above it, has moved."""
        self._relabel_below(old, lambda rest: {"notebook": new + rest})

    def follow_delete(self, path: str) -> None:
        """The notebook that was here, or any in this folder, is gone: the next one of that name is another."""
        self._relabel_below(path, lambda _: {"notebook_deleted": True})

    def _relabel_below(self, place: str, labels: Callable[[str], dict[str, Any]]) -> None:
        for each in self.checkpoint_stores():
            each._relabel_below(place, labels)
        if not self.is_used():
            return
        with self.locked():
            for entry in self._known():
                if isinstance(entry.content, Snapshot) and (rest := notebooks.below(entry.content, place)) is not None:
                    self._relabel(entry, **labels(rest))

    def _relabel(self, entry: Entry, **labels: Any) -> None:
        if isinstance(entry.content, GpuSnapError):
            raise entry.content  # it must not get a new checksum
        if entry.folder.exists():
            _edit(entry.folder, **labels)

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

    @contextlib.contextmanager
    def changing(self) -> Iterator[Store]:
        """For a change by name, which the remote is then told of."""
        with self.refreshed():
            yield self
        self.send_changes()

    def fetch(self, name: str, operation: Operation) -> None:
        """Make sure that `open` finds a listed snapshot on this disk."""

    def send_changes(self) -> None:
        """Start to bring the remote up to date, in the background."""

    def remote_status(self) -> dict[str, Any] | None:
        return None

    # Cleaning

    def sweep(self) -> None:
        """Remove what killed processes left behind."""
        for each in self.checkpoint_stores():
            each.sweep()
        if not self.is_used():
            return
        with self.locked():
            named = {entry.name: entry.folder for entry in reversed(self.openable())}.values()
            readable = [entry for entry in self.stored() if isinstance(entry.content, Snapshot)]
            self._let_go([entry for entry in readable if entry.folder not in named])
            for folder in disk.folders_in(self.root / layout.INCOMING):
                if time.time() - folder.stat().st_mtime > _KEPT_DOWNLOAD_SECONDS:
                    self._throw_out(folder)
        self._empty_work()
        if not any(disk.ids_in(each.root / layout.SNAPSHOTS) for each in self._family()):
            self._meter.drop_index()
        chunks.drop_unused(self.pool, (path.name for path in self.pool.glob("[0-9a-f]" * 32)))

    def _retire(self, doomed: list[Entry], asked: bool = False) -> None:
        for entry in doomed:
            self._throw_out(entry.folder)
        if doomed:
            disk.sync_folder(self.root / layout.SNAPSHOTS)


class _Checkpoints(Store):
    """It has a list and a lock of its own, and no remote. Where hard links reach, its pool is the main store's."""

    def __init__(self, root: Path, main: Store) -> None:
        super().__init__(root)
        self._main = main
        self._pool: Path | None = None

    def checkpoint_stores(self) -> list[Store]:
        return []

    def _create(self) -> None:
        is_new = self._pool is None or not self.is_used()
        if is_new:
            self._main._create()
        super()._create()
        if is_new:
            own, shared, is_inside = self.root / layout.POOL, self._main.pool, self.root.parent == self._main.root
            if not is_inside:
                elsewhere.note(self._main.root, self.root)
            self._pool = shared if is_inside or elsewhere.can_link(own, shared) else own

    @property
    def pool(self) -> Path:
        if self._pool is None:
            self._create()
        assert self._pool is not None
        return self._pool


def _named(known: list[Entry], names: Sequence[str]) -> dict[Path, Entry]:
    """By folder: a crash can leave two of one name."""
    candidates = addressable(known)
    wanted = {find(candidates, name).name for name in names}
    return {entry.folder: entry for entry in candidates if entry.name in wanted}


def _newest_of_each_name(listed: list[Entry]) -> list[Snapshot]:
    """A crash can leave two of one name."""
    newest: dict[str, Snapshot] = {}
    for snapshot in entries.readable(listed):
        newest.setdefault(snapshot.name, snapshot)
    return list(newest.values())


def _edit(folder: Path, **changes: Any) -> None:
    path = folder / layout.MANIFEST
    disk.write_durably(path, manifest.edit(path.read_bytes(), **changes))
