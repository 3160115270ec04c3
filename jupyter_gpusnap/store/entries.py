"""The folders of a store as a list: reading one, finding one by name, and whether one may be replaced."""

from __future__ import annotations

import contextlib
import dataclasses
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .. import locks
from ..errors import FORCE, GpuSnapError
from . import chunks, disk, layout, manifest, notebooks
from .manifest import Snapshot


@dataclass(frozen=True)
class Entry:
    """A folder in the store: a snapshot, or the reason why it cannot be read as one."""

    folder: Path
    name: str
    content: Snapshot | GpuSnapError
    replaced: bool = False  # a later save has its name

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def pinned(self) -> bool:
        return isinstance(self.content, Snapshot) and self.content.pinned

    @property
    def snapshot(self) -> Snapshot:
        if isinstance(self.content, GpuSnapError):
            raise self.content
        return self.content


def readable(entries: Iterable[Entry]) -> list[Snapshot]:
    return [entry.content for entry in entries if isinstance(entry.content, Snapshot)]


def newest_first(entries: list[Entry]) -> list[Entry]:
    """Unreadable ones come last."""
    return sorted(entries, key=lambda entry: getattr(entry.content, "created", ""), reverse=True)


def linked(entries: list[Entry]) -> list[Entry]:
    """Tells each whether it was replaced, and whether what it replaced is among them.

    Only the later manifest says so, which makes a replacement one atomic step, here and on a remote.
    """
    keys = [(entry.name, entry.id, _previous_id(entry)) for entry in entries]
    present = {(name, own) for name, own, _ in keys}
    replaced = {(name, previous) for name, own, previous in keys if previous != own}
    result = []
    for entry, (name, own, previous) in zip(entries, keys, strict=True):
        content, has_previous, is_replaced = entry.content, (name, previous) in present, (name, own) in replaced
        if isinstance(content, Snapshot) and content.has_previous != has_previous:
            content = dataclasses.replace(content, has_previous=has_previous)
        is_same = content is entry.content and is_replaced == entry.replaced
        result.append(entry if is_same else Entry(entry.folder, name, content, is_replaced))
    return result


def _previous_id(entry: Entry) -> str:
    return getattr(entry.content, "previous", "")


def current(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if not entry.replaced]


def versions(entries: list[Entry], entry: Entry) -> list[Entry]:
    """It, the one that it replaced, and so on."""
    older = {each.id: each for each in entries if each.replaced}
    found = [entry]
    while before := older.pop(_previous_id(found[-1]), None):
        found.append(before)
    return found


def addressable(entries: list[Entry]) -> list[Entry]:
    """The current ones, then each one's previous version as `NAME~previous`."""
    found = current(entries)
    for entry in [entry for entry in found if getattr(entry.content, "has_previous", False)]:
        found += [renamed(older, entry.name + manifest.PREVIOUS) for older in versions(entries, entry)[1:2]]
    return found


def previous_versions(addressed: list[Entry], names: list[str]) -> list[Entry]:
    """Those of `names`, from the result of `addressable`, unless they are among `names` themselves."""
    wanted = {name + manifest.PREVIOUS for name in names}.difference(names)
    return [entry for entry in addressed if entry.name in wanted]


def renamed(entry: Entry, name: str) -> Entry:
    content = dataclasses.replace(entry.content, name=name) if isinstance(entry.content, Snapshot) else entry.content
    return dataclasses.replace(entry, name=name, content=content)


def name_apart(entry: Entry) -> str:
    """For one that must stay, though another has its name."""
    return f"{entry.name.removesuffix(manifest.PREVIOUS)[: manifest.MAX_NAME - 7]}~{entry.id[:6]}"


class Listing:
    """Reads every manifest each time, as times may not show a change, but decodes only those that are new."""

    def __init__(self, snapshots: Path) -> None:
        self._snapshots = snapshots
        self._known: dict[tuple[str, str], Entry] = {}  # by id and the digest of the manifest

    def read(self) -> list[Entry]:
        found = {}
        for key in disk.ids_in(self._snapshots):
            try:
                with open(f"{self._snapshots}/{key}/{layout.MANIFEST}", "rb", buffering=0) as file:
                    data = file.readall()
            except OSError as error:
                if (folder := self._snapshots / key).exists():
                    cause = f"its manifest cannot be read ({error.strerror})"
                    found[key, ""] = Entry(folder, key, manifest.damaged(key, cause))
                continue
            version = key, chunks.digest(data)
            found[version] = self._known.get(version) or _decoded(self._snapshots / key, data)
        self._known = {version: entry for version, entry in found.items() if isinstance(entry.content, Snapshot)}
        return list(found.values())


def _decoded(folder: Path, data: bytes) -> Entry:
    with contextlib.suppress(GpuSnapError):
        snapshot = manifest.decode(data, "")
        if snapshot.id == folder.name and snapshot.name and type(snapshot.name) is str:
            return Entry(folder, snapshot.name, snapshot)
    name = manifest.readable_name(data) or folder.name
    try:
        return Entry(folder, name, dataclasses.replace(manifest.decode(data, name), id=folder.name))
    except GpuSnapError as error:
        return Entry(folder, name, error)


def find(
    entries: list[Entry],
    name: str,
    absent: str = "There is no snapshot",
    remedy: str = "`%gpusnap list --all` shows every snapshot.",
) -> Entry:
    name = unicodedata.normalize("NFC", name)
    for entry in entries:
        if entry.name == name:
            return entry
    if name.endswith(manifest.PREVIOUS):
        name = find(entries, name.removesuffix(manifest.PREVIOUS), absent, remedy).name
        hint = "A name has one once it has been saved again."
        raise GpuSnapError("not_found", f"Snapshot {name!r} has no previous version.", hint)
    name = name[: manifest.MAX_NAME]
    raise GpuSnapError("not_found", f"{absent} named {name!r}.", _guess(name, entries) + remedy)


def _guess(name: str, entries: list[Entry]) -> str:
    import difflib  # only here, to keep supervisors small

    typed = name.casefold().strip()
    names = {entry.name.casefold(): entry.name for entry in reversed(entries) if not entry.replaced}
    close = difflib.get_close_matches(typed, names, n=1) or [each for each in names if typed and typed in each][-1:]
    guess = f"Did you mean {names[close[0]]!r}? " if close else ""
    return guess + "Only `list` and `rm --glob` take a pattern. " * bool(set("*?") & set(name))


def require_name(entries: list[Entry], new: Snapshot) -> None:
    """Raise unless `new` may take its name without being forced."""
    name = new.name
    old = next((entry.content for entry in entries if entry.name == name), None)
    if old is None:
        return
    if isinstance(old, GpuSnapError):
        cause = f"A snapshot named {name!r} exists, which this release cannot read."
    elif old.notebook_deleted:
        cause = f"The name {name!r} is taken by a deleted notebook, {old.notebook}."
    elif not notebooks.same(old.notebook, new.notebook):
        cause = f"The name {name!r} is taken by {old.notebook or 'a kernel without a notebook'}."
    elif new.notebook is None and old.kernel != new.kernel and old.id not in new.past:
        cause = f"The name {name!r} is taken by another kernel, whose client did not say which notebook it ran."
    else:
        return
    raise GpuSnapError("name_taken", cause, "Choose another name, or replace that snapshot with --force.", FORCE)


def require_ordinary(name: str) -> None:
    if name.endswith(manifest.PREVIOUS):
        cause = f"A name that ends in {manifest.PREVIOUS!r} means the version that a save has replaced."
        raise GpuSnapError("bad_request", cause, "Choose another name.")


def is_held(folder: Path) -> bool:
    """Whether it is being read, or is all that there is of a hibernated kernel."""
    return _is_locked(folder, locks.FOR_DELETING) or (folder / layout.ASLEEP).exists()


def is_in_use(entry: Entry) -> bool:
    return _is_locked(entry.folder, locks.FOR_WAITING)


def in_use(entry: Entry) -> GpuSnapError:
    notebook = getattr(entry.content, "notebook", None)
    kernel = f"the hibernated kernel of {notebook}" if notebook else "a hibernated kernel"
    cause = f"Snapshot {entry.name!r} is in use: a load, save or export is reading it, or it holds {kernel}."
    return GpuSnapError("busy", cause, "Wait for that to end, or wake or shut down that kernel, then remove it.")


def _is_locked(folder: Path, dead_after: float) -> bool:
    if not folder.exists():
        return False  # it is only on the remote
    with disk.locked(folder, False, dead_after) as had:
        return not had
