"""Snapshots by what people type: a pattern, or `latest`."""

from __future__ import annotations

import fnmatch
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import GpuSnapError
from . import entries
from .manifest import MAX_NAME, PREVIOUS, Snapshot
from .store import Store

_NEWEST = ("latest", "last", "newest")


def matching(snapshots: Sequence[Snapshot], pattern: str | None) -> list[Snapshot]:
    """In any case. A pattern with `*`, `?` or `[` is for the whole name; other text may be in a note or value too."""
    text = _clean(pattern or "").casefold()

    def matches(snapshot: Snapshot) -> bool:
        if set("*?[") & set(text):
            return _fits(snapshot.name.casefold(), text)
        values = (f"{name}={value}" for name, value in snapshot.values.items())
        return any(text in each.casefold() for each in (snapshot.name, snapshot.note, *values))

    return list(filter(matches, snapshots))


def _fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _clean(pattern: str) -> str:
    if len(pattern) > 2 * MAX_NAME:
        raise GpuSnapError("bad_request", f"The pattern has {len(pattern)} characters.", f"Use up to {2 * MAX_NAME}.")
    return unicodedata.normalize("NFC", pattern)


def store_with(store: Store, name: str) -> Store:
    """`store`, unless only a store of checkpoints has this name."""
    if not re.fullmatch(r".*-cell\d*-[0-9a-f]{6}", name):
        return store
    stores = (store, *store.checkpoint_stores())
    return next((each for each in stores if any(entry.name == name for entry in each.listed())), store)


def pin(store: Store, name: str, pinned: bool) -> Snapshot:
    return store_with(store, name).pin(name, pinned)


def rename(store: Store, old: str, new: str) -> Snapshot:
    if store_with(store, old) is not store:
        hint = "Pin it to keep it, or load it and save it under that name."
        raise GpuSnapError("bad_request", f"{old!r} is a checkpoint, and those keep their names.", hint)
    return store.rename(old, new)


def means_newest(store: Store, name: str) -> bool:
    """Only where no snapshot has that name."""
    word = name.removesuffix(PREVIOUS)
    return word.lower() in _NEWEST and all(entry.name != word for entry in store.listed())


def resolve(store: Store, name: str, among: Sequence[Snapshot]) -> str:
    """`among` is newest first."""
    return among[0].name + PREVIOUS * name.endswith(PREVIOUS) if among and means_newest(store, name) else name


@dataclass(frozen=True)
class Removal:
    removed: Sequence[str]
    kept: Sequence[str] = ()  # these matched too
    dry_run: bool = False

    def carry_out(self, store: Store, dry_run: bool) -> Removal:
        if word := next((name for name in self.removed if means_newest(store, name)), None):
            raise GpuSnapError(
                "not_found", f"There is no snapshot named {word!r}.", "To remove one, give its own name."
            )
        holders = {name: store_with(store, name) for name in self.removed}
        listed = {holder: entries.addressable(holder.known()) for holder in {store, *holders.values()}}
        found = [entries.find(listed[holder], name).name for name, holder in holders.items()]
        older = entries.previous_versions(listed[store], found)
        if not dry_run:
            for holder in dict.fromkeys(holders.values()):
                holder.remove([name for name in holders if holders[name] is holder])
        kept = [entries.name_apart(entry) for entry in older if entry.pinned]
        return Removal(found + [entry.name for entry in older if not entry.pinned], [*self.kept, *kept], dry_run)

    def text(self, where: str = "") -> str:
        verb = "Would remove" if self.dry_run else "Removed"
        text = f"{verb} {', '.join(map(repr, self.removed))}{where}." if self.removed else "Nothing to remove."
        return text + f" Pinned, and so kept: {', '.join(map(repr, self.kept))}." * bool(self.kept)


def by_glob(among: Sequence[Snapshot], patterns: Sequence[str], whose: str = "") -> Removal:
    """Here a pattern is always for the whole name, and case counts."""
    found: dict[str, Snapshot] = {}
    for pattern in map(_clean, patterns):
        if not (matched := {each.name: each for each in among if _fits(each.name, pattern)}):
            cause = f"No snapshot{whose} has a name that matches {pattern!r}."
            raise GpuSnapError("not_found", cause, "Put `*` for any text. The rest must match exactly, also in case.")
        found |= matched
    pinned = [name for name, snapshot in found.items() if snapshot.pinned]
    return Removal([name for name in found if name not in pinned], pinned)
