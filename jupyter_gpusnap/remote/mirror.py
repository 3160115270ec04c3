"""A store with a `remote_url`. It lists what is only on the remote, and notes each change for sync.py to send."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import GpuSnapError, explain
from ..operation import Operation
from ..store import chunks, layout, manifest
from ..store.entries import Entry, current, in_use, is_in_use, linked, newest_first
from ..store.manifest import Snapshot
from ..store.store import Store
from . import address, catalog, spawn, sync_state
from .sync_state import SyncState

# How long a list or a load waits for the remote: as a rule, with nothing else to show, and after a failure.
_PATIENCE_SECONDS, _FIRST_PATIENCE_SECONDS, _SHORT_PATIENCE_SECONDS = 10, 30, 3


@dataclass(frozen=True)
class Located(Snapshot):
    location: str = "local"  # or "remote", or "both"


class MirroredStore(Store):
    def __init__(self, root: str | Path, url: str) -> None:
        super().__init__(root)
        self.url = url
        self.state = SyncState(self.root, url)
        self._refreshing: threading.Thread | None = None
        self._refresh_failure: GpuSnapError | None = None
        self._overdue = False

    # The list

    def remote_manifests(self) -> dict[str, bytes]:
        """By id, as they will be once the remote has been told of every change."""
        removed, labels = self.state.each(sync_state.REMOVED), self.state.each(sync_state.RELABELLED)
        found = {key: data for key, data in self.state.catalog().by_id().items() if key not in removed}
        return {key: catalog.relabelled(data, labels[key]) if key in labels else data for key, data in found.items()}

    def _known(self) -> list[Entry]:
        stored, manifests = self.stored(), self.remote_manifests()
        here = {entry.id for entry in stored}
        only_there = {key: data for key, data in manifests.items() if key not in here}
        both = linked(stored + catalog.entries_of(only_there, self.root / layout.SNAPSHOTS))
        local, remote = both[: len(stored)], both[len(stored) :]
        sent, identity = self.state.each(sync_state.SENT), self.state.catalog().identity

        def replaced_there(entry: Entry) -> bool:
            """Another host has saved this name again. Then the name means the new one here too."""
            gone = entry.id not in manifests and sent.get(entry.id, [None])[0] == identity
            return gone and any(other.name == entry.name and _follows(other, entry) for other in remote)

        remote = catalog.told_apart(
            remote, {entry.name for entry in local if not (entry.replaced or replaced_there(entry))}
        )
        return newest_first(
            [_located(entry, "both" if entry.id in manifests else "local") for entry in local]
            + [_located(entry, "remote") for entry in remote]
        )

    def _place(self, folder: Path, snapshot: Snapshot) -> None:
        # If it has been here before, these would have it removed there, or never sent again.
        for kind in (sync_state.SENT, sync_state.REMOVED, sync_state.DISPLACED):
            self.state.drop(kind, snapshot.id)
        super()._place(folder, snapshot)

    def _retire(self, doomed: list[Entry], asked: bool = False) -> None:
        unasked = {entry.id for entry in doomed if not asked}
        there = {key: data for key, data in self.state.catalog().by_id().items() if key in unasked}
        for old in catalog.snapshots_of(there).values():
            self.state.write([old.name, old.pinned], sync_state.DISPLACED, old.id)
        for entry in doomed:
            self.state.write(asked, sync_state.REMOVED, entry.id)
        super()._retire([entry for entry in doomed if entry.folder.exists()])

    def free(self, entry: Entry) -> None:
        """Remove it from this disk only."""
        with self.locked():
            if is_in_use(entry):
                raise in_use(entry)
            super()._retire([entry] if entry.folder.exists() else [])
        self._empty_work()

    def _relabel(self, entry: Entry, **labels: Any) -> None:
        key = entry.snapshot.id
        self.state.write((self.state.read(sync_state.RELABELLED, key) or {}) | labels, sync_state.RELABELLED, key)
        super()._relabel(entry, **labels)

    def adopt_labels(self) -> None:
        """What another host has pinned or renamed is so here too, unless our copy has changes of its own to send."""
        with self.locked():
            stored, sent = self.stored(), self.state.each(sync_state.SENT)
            there = catalog.snapshots_of(self.remote_manifests())
            for entry in stored:
                key, path = entry.id, entry.folder / layout.MANIFEST
                ours, theirs = entry.content, there.get(key)
                if not (isinstance(ours, Snapshot) and theirs and key in sent):
                    continue
                labels = {n: getattr(theirs, n) for n in manifest.LABELS if getattr(theirs, n) != getattr(ours, n)}
                rivals = [each.id for each in current(stored) if each.name == theirs.name]
                if set(rivals) - {key, theirs.previous} and not entry.replaced:
                    labels.pop("name", None)
                if labels and chunks.digest(path.read_bytes()) == sent[key][1]:
                    super()._relabel(entry, **labels)
                    self.state.write([sent[key][0], chunks.digest(path.read_bytes())], sync_state.SENT, key)

    # What the remote has yet to be told

    def unsent(self) -> list[Snapshot]:
        """Newest first. One that another host has removed there is not among them: it would never go away."""
        known, sent, found = self.state.catalog(), self.state.each(sync_state.SENT), []
        there = known.by_id()
        # Of two of one name, which a crash can leave, the newer one counts.
        for entry in newest_first(list({entry.name: entry for entry in reversed(self.openable())}.values())):
            with contextlib.suppress(FileNotFoundError, GpuSnapError):
                digest = chunks.digest((entry.folder / layout.MANIFEST).read_bytes())
                identity, sent_digest = sent.get(entry.id, (None, None))
                if identity != known.identity or (digest != sent_digest and entry.id in there):
                    found.append(entry.snapshot)
        return found

    def has_changes(self) -> bool:
        noted = self.state.each(sync_state.REMOVED) or self.state.each(sync_state.RELABELLED)
        return bool(noted or self.state.read(sync_state.SWEEP_DUE) or self.unsent())

    def send_changes(self) -> None:
        # If no process can be started now, the notes are still there for the next try.
        with contextlib.suppress(OSError):
            if self.has_changes():
                spawn.start(self.root, self.url, "sync")

    def remote_status(self) -> dict[str, Any]:
        with self.state.lock(sync_state.SYNCING, wait=False) as idle:
            progress = None if idle else self.state.read(sync_state.PROGRESS)
        return {
            "url": address.shown(self.url),
            "waiting": [snapshot.name for snapshot in self.unsent()],
            "progress": progress,
            "last_error": self.state.read(sync_state.SYNC_FAILURE) or self.state.read(sync_state.REFRESH_FAILURE),
        }

    # Asking the remote

    def refresh(self) -> GpuSnapError | None:
        """A remote that does not answer is waited for once, and then not until it has."""

        def ask() -> None:
            try:
                self._do("refresh", Operation())
                self._refresh_failure = None
            except Exception as error:
                self._refresh_failure = explain(error)

        if not (self._overdue and self._refreshing is not None and self._refreshing.is_alive()):
            patience = _PATIENCE_SECONDS if self.state.read(sync_state.CATALOG) else _FIRST_PATIENCE_SECONDS
            patience = _SHORT_PATIENCE_SECONDS if self.state.read(sync_state.REFRESH_FAILURE) else patience
            self._refreshing = asking = threading.Thread(target=ask, daemon=True)
            asking.start()
            asking.join(patience)
            self._overdue = asking.is_alive()
            if not self._overdue:
                return self._refresh_failure
        cause = f"{address.shown(self.url)} has not answered, so its newest snapshots may be missing here."
        return GpuSnapError("remote_failed", cause, "Check the network and the endpoint, then try again.")

    def fetch(self, name: str, operation: Operation) -> None:
        if not self.entry(name).folder.exists():
            self._do("fetch", operation, name=name)

    def _do(self, verb: str, operation: Operation, **args: Any) -> None:
        """In another process, which keeps fsspec out of this one. `verb` is a method of `Sync`."""
        spawn.run(self.root, self.url, verb, operation, **args)


def _follows(new: Entry, old: Entry) -> bool:
    first, second = old.content, new.content
    both = isinstance(first, Snapshot) and isinstance(second, Snapshot)
    return both and new.snapshot.created > old.snapshot.created and new.snapshot.notebook == old.snapshot.notebook


def _located(entry: Entry, location: str) -> Entry:
    if isinstance(entry.content, GpuSnapError):
        return entry
    return dataclasses.replace(entry, content=Located(**vars(entry.content), location=location))
