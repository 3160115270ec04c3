"""The files that a kernel holds open or mapped, recorded at a save. file_plan.py uses the record."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from . import images, tree

SHARED_MEMORY = "/dev/shm"
# Data files are kept up to `file_limit` each, and this many times that in all.
TOTAL_FACTOR = 4

# Databases keep recent writes beside their file, under its name and one of these endings.
JOURNALS = ("-wal", ".wal", "-shm", "-journal")

Identity = tuple[int, int]


class Kept(Protocol):
    """The copies in a snapshot."""

    def extract(self, name: str, target: Path) -> None: ...
    def equals(self, name: str, path: str) -> bool: ...


@dataclass(frozen=True)
class HeldFile:
    ids: tuple[int, ...]  # its entries in files.img
    path: str  # where the user knows it to be
    size: int
    mode: int
    inode: int
    mtime_ns: int
    ctime_ns: int
    writable: bool = False
    append: bool = False
    mapped: bool = False
    code: bool = False
    locked: bool = False
    unlinked: bool = False  # deleted under this name while it has another
    shared_names: tuple[str, ...] = ()  # set for the kernel's own shared memory
    kept: str | None = None  # the name of its copy in the snapshot

    def matches(self, status: os.stat_result) -> bool:
        return (status.st_size, status.st_mtime_ns, status.st_ino) == (self.size, self.mtime_ns, self.inode)


def identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


def choose_kept(sizes: Iterable[tuple[str, int, bool]], limit: int) -> set[str]:
    """Which of the (name, size, writable) data files fit: writable ones first, then the smallest."""
    chosen, room = set(), TOTAL_FACTOR * limit
    for name, size, _ in sorted(sizes, key=lambda file: (not file[2], file[1])):
        if size <= min(limit, room):
            chosen.add(name)
            room -= size
    return chosen


@dataclass(frozen=True)
class OpenFile:
    file: HeldFile
    fd: int  # O_PATH

    @property
    def path(self) -> str:
        """Leads to it, whatever becomes of its name."""
        return f"/proc/self/fd/{self.fd}"


def capture(
    folder: Path, keeper: int, temp: str, origins: dict[str, str], limit: int, cleanup: contextlib.ExitStack
) -> list[OpenFile]:
    """Open every file named in the images in `folder`, while the kernel is still stopped."""
    root = f"/proc/{keeper}/root"
    pids = tree.descendants(keeper)
    areas = list(tree.mappings(pids))
    mapped, code = {a.inode for a in areas}, {a.inode for a in areas if "x" in a.permissions}
    shared = {a.inode for a in areas if a.shared_writable}
    locked = {identity(d.status) for d in tree.descriptors(pids) if stat.S_ISREG(d.status.st_mode) and d.locked}

    entries = {entry.id: entry.reg for entry in images.files(folder).entries if entry.type == images.REGULAR}
    remaps = images.remaps(folder).entries
    links = {remap.orig_id: remap.remap_id for remap in remaps if remap.remap_type == images.LINKED}
    skipped = {remap.orig_id for remap in remaps if remap.orig_id not in links} | set(links.values())

    found: dict[tuple[Identity, bool], OpenFile] = {}
    try:
        for number, entry in entries.items():
            path = os.fsdecode(entry.name)
            if number in skipped or not stat.S_ISREG(entry.mode) or path.startswith(("/proc/", "/sys/")):
                continue
            fd = os.open(root + os.fsdecode(entries[links.get(number, number)].name), os.O_PATH)
            status = os.fstat(fd)
            writable = entry.flags & os.O_ACCMODE != os.O_RDONLY
            # A journal may be opened for appending too, but is no log: it must match its database.
            append = bool(writable and entry.flags & os.O_APPEND) and not (number in links or path.endswith(JOURNALS))
            earlier = found.get((identity(status), append))
            if earlier is None:
                cleanup.callback(os.close, fd)
                is_shared = status.st_ino in shared and os.path.dirname(path) == SHARED_MEMORY
                file = HeldFile(
                    ids=(),
                    path=origins.get(path, path),
                    size=status.st_size,
                    mode=stat.S_IMODE(status.st_mode),
                    inode=status.st_ino,
                    mtime_ns=status.st_mtime_ns,
                    ctime_ns=status.st_ctime_ns,
                    append=append,
                    mapped=status.st_ino in mapped,
                    code=status.st_ino in code,
                    locked=identity(status) in locked,
                    unlinked=number in links,
                    shared_names=shared_names(root, status.st_ino) if is_shared else (),
                )
            else:
                os.close(fd)
                file, fd = earlier.file, earlier.fd
            file = dataclasses.replace(file, ids=(*file.ids, number), writable=file.writable or writable)
            found[identity(status), append] = OpenFile(file, fd)
    finally:
        # CRIU leaves these for its first restore to use up. The snapshot holds their bytes instead.
        for link in set(links.values()):
            Path(root + os.fsdecode(entries[link].name)).unlink(missing_ok=True)
    return _name_copies(list(found.values()), temp, set(origins.values()), limit)


def _name_copies(found: list[OpenFile], temp: str, on_copies: set[str], limit: int) -> list[OpenFile]:
    wanted = {
        f"file-{held.file.ids[0]}": held.file
        for held in found
        if not held.file.append and os.access(held.path, os.R_OK)
    }
    always = {n for n, f in wanted.items() if f.code or f.unlinked or f.shared_names or f.path.startswith(temp + "/")}
    always |= {n for n, f in wanted.items() if f.path in on_copies}  # the original is not what the kernel has
    kept = always | choose_kept(((n, f.size, f.writable) for n, f in wanted.items() if n not in always), limit)
    return [
        OpenFile(dataclasses.replace(held.file, kept=name), held.fd)
        if (name := f"file-{held.file.ids[0]}") in kept
        else held
        for held in found
    ]


def shared_names(root: str, inode: int) -> tuple[str, ...]:
    with os.scandir(root + SHARED_MEMORY) as listing:
        return tuple(e.name for e in listing if e.inode() == inode and not e.name.startswith("link_remap."))
