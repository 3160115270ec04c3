"""Which snapshots go unasked. docs/architecture.md has the invariants, and `Store.remove_unasked` does the removing."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timezone

from ...units import MIB
from .. import entries, notebooks
from ..manifest import Snapshot
from ..store import Store
from . import ranking

# A notebook's newest few stay even if they are empty, or the disk is.
_RECENT = 3
_DENSEST_SECONDS = 3600
_DISK_MARGIN = 256 * MIB


def after_save(store: Store, new: Snapshot, limit: int, spare_bytes: int = 0) -> None:
    """Remove what the automatic snapshot `new` makes needless, then what there is no room for. 0 is no limit.

    `spare_bytes` of the disk are in use, and would be given up for a save.
    """
    store.remove_unasked(lambda snapshots: _superseded(snapshots, new))
    if limit:
        prune(store, limit)
        # What is kept must not leave the next save without a disk.
        missing = 2 * new.size_bytes + _DISK_MARGIN - store.free_bytes() - spare_bytes
        store.remove_unasked(lambda snapshots: _amounting_to(missing, _beyond_the_recent(snapshots)))


def prune(store: Store, limit: int, dry_run: bool = False) -> list[Snapshot]:
    def choose(snapshots: list[Snapshot]) -> list[Snapshot]:
        total = sum(snapshot.size_bytes for snapshot in snapshots if snapshot.automatic and not snapshot.pinned)
        spare = [snapshot for snapshot in _dispensable(snapshots) if not store.is_held(snapshot)]
        return _amounting_to(total - limit, spare)

    return store.remove_unasked(choose, dry_run)


def prune_old(store: Store, seconds: float, everything: bool, dry_run: bool) -> tuple[list[Snapshot], list[Snapshot]]:
    """Returns those removed, and the old ones that stay. With `everything`, only pinned and held ones do."""
    now = datetime.now(timezone.utc).isoformat()

    def old(snapshots: list[Snapshot]) -> list[Snapshot]:
        return [snapshot for snapshot in snapshots if _seconds(snapshot.created, now) > seconds]

    def choose(snapshots: list[Snapshot]) -> list[Snapshot]:
        return old(snapshots if everything else _dispensable(snapshots))

    removed = [
        each for holder in (store, *store.checkpoint_stores()) for each in holder.remove_unasked(choose, dry_run)
    ]
    if everything:
        named = [each for each in old(store.snapshots()) if not (each.automatic or each.pinned or store.is_held(each))]
        names = [snapshot.name for snapshot in named]
        older = entries.previous_versions(entries.addressable(store.known()), names)
        if named and not dry_run:
            store.remove(names)
        removed += named + entries.readable(each for each in older if not each.pinned)
    gone = {snapshot.id for snapshot in removed}
    return removed, [snapshot for snapshot in old(store.snapshots()) if snapshot.id not in gone]


def remove(store: Store, snapshots: Sequence[Snapshot]) -> None:
    """For those that were only made to be able to take a step back."""
    if ids := {snapshot.id for snapshot in snapshots}:
        store.remove_unasked(lambda listed: [snapshot for snapshot in listed if snapshot.id in ids])


def _superseded(snapshots: list[Snapshot], new: Snapshot) -> list[Snapshot]:
    own = [snapshot for snapshot in notebooks.own(snapshots, new.notebook) if snapshot.automatic]
    if new.id not in {snapshot.id for snapshot in own}:
        return []  # it has been removed or renamed already
    timer = new.reason == "timer"
    past = [snapshot for snapshot in own if snapshot.id in new.past and (snapshot.reason == "timer") == timer]
    wanted = {snapshot.loaded_from for snapshot in snapshots}
    if new.keep > 1:  # a busy thread must not push out the state from before the last cell
        wanted.add(next((old.id for old in past if old.cells < new.cells), ""))
    kept, doomed = [new], []
    for number, old in enumerate(past):
        before = past[number + 1].created if past[number + 1 :] else old.began or old.created
        if (
            (timer and (number + 1 < max(old.keep, new.keep) or old.id in wanted))
            or all(ranking.is_richer(old, later) for later in kept)
            or _seconds(before, kept[-1].created) > max(_DENSEST_SECONDS, _seconds(old.created, new.created))
        ):
            kept.append(old)
        else:
            doomed.append(old)
    if new.notebook:
        left = [snapshot for snapshot in own if snapshot not in doomed and snapshot.reason != "timer"]
        spare = {snapshot.id for snapshot in _dispensable([each for each in snapshots if each not in doomed])}
        doomed += [snapshot for snapshot in left[_RECENT:] if snapshot.id in spare and ranking.is_empty(snapshot)]
    return doomed


def _dispensable(snapshots: list[Snapshot]) -> list[Snapshot]:
    """Those that may go for lack of room, the least missed first."""
    found: list[Snapshot] = []
    for own in notebooks.grouped(snapshots).values():
        offered, kept = ranking.preferred(own), list[Snapshot]()
        for snapshot in own:
            fixed = not snapshot.automatic or snapshot.pinned or snapshot is offered
            (kept if fixed or all(ranking.is_richer(snapshot, later) for later in kept) else found).append(snapshot)
    continued = {key for snapshot in snapshots for key in snapshot.past}
    return sorted(found, key=lambda each: (not ranking.is_empty(each), each.id not in continued, each.created))


def _beyond_the_recent(snapshots: list[Snapshot]) -> list[Snapshot]:
    recent = {snapshot.id for own in notebooks.grouped(snapshots).values() for snapshot in own[:_RECENT]}
    return [
        each for each in _dispensable(snapshots) if each.id not in recent and getattr(each, "location", "") != "remote"
    ]


def _amounting_to(size: int, snapshots: list[Snapshot]) -> list[Snapshot]:
    """As many from the start as add up to `size` bytes."""
    taken = []
    for snapshot in snapshots:
        if size > 0:
            taken.append(snapshot)
            size -= snapshot.size_bytes
    return taken


def _seconds(start: str, end: str) -> float:
    first, last = (datetime.fromisoformat(text.replace("Z", "+00:00")) for text in (start, end))
    return (last - first).total_seconds()
