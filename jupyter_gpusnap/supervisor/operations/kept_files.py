"""Copying the files that a kernel holds into its snapshot, and reading them from it."""

from __future__ import annotations

import dataclasses
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from ...engine.files import databases, file_digests, temp_folders
from ...engine.files.held_files import HeldFile, OpenFile
from ...engine.files.temp_folders import TempEntry, TempFolder
from ...store.draft import Draft
from ...store.reader import Reader
from .kernel_operation import KernelOperation


@dataclasses.dataclass(frozen=True)
class Copies:
    """A snapshot as `held_files.Kept`."""

    reader: Reader
    operation: KernelOperation

    def extract(self, name: str, target: Path) -> None:
        self.reader.extract(name, target, self.operation)

    def equals(self, name: str, path: str) -> bool:
        return self.reader.equals(name, path)

    def head(self, name: str) -> bytes:
        return b"".join(self.reader.read_range(name, 0, databases.HEAD_BYTES))


def kept_bytes(held: Sequence[OpenFile]) -> int:
    return sum(each.file.size for each in held if each.file.kept)


def keep_files(draft: Draft, operation: KernelOperation, held: Sequence[OpenFile], *, sync: bool) -> list[HeldFile]:
    steady = _copy_sqlite_files(draft, held)
    sources = {each.file.kept: steady.get(each, each.path) for each in held if each.file.kept}
    libraries = [each.file.kept for each in held if each.file.kept and _is_library(each.file)]
    draft.add(sources, operation, libraries, sync=sync)
    files, deadline = [], time.monotonic() + file_digests.BUDGET_SECONDS
    for each in sorted(held, key=lambda each: each.file.size):
        file = each.file
        if each in steady:
            file = dataclasses.replace(file, size=os.path.getsize(steady[each]))
            os.unlink(steady[each])
        elif not file.kept and not file.append:
            file = dataclasses.replace(file, digest=_digest(each, operation, deadline))
        elif file.kept and not (file.shared_names or file.shared) and not file.matches(os.fstat(each.fd)):
            operation.warnings.append(f"{file.path} changed while it was being saved, so it was not kept.")
            file = dataclasses.replace(file, kept=None)
        files.append(file)
    return files


def _is_library(file: HeldFile) -> bool:
    """Its times are trusted. Not so those of data, which another program may be writing through a mapping."""
    return file.code and not (file.volatile or file.shared)


def _copy_sqlite_files(draft: Draft, held: Sequence[OpenFile]) -> dict[OpenFile, str]:
    """Under SQLite's own locks, as another program may be writing. It waits for a plain copy, not for the store."""
    by_path, copies = {each.file.path: each for each in held}, {}
    for path, main in by_path.items():
        parts = [by_path[path + end] for end in ("-shm", "-wal", "") if path + end in by_path]
        if main.file.header and main.file.header.format == databases.SQLITE and all(part.file.kept for part in parts):
            with databases.held_still(main.path, parts[0].path if path + "-shm" in by_path else None) as still:
                for part in parts if still else ():
                    copies[part] = shutil.copyfile(part.path, f"{draft.scratch}/{part.file.kept}")
    return copies


def _digest(held: OpenFile, operation: KernelOperation, deadline: float) -> str | None:
    file = held.file
    if not os.access(held.path, os.R_OK):
        return None
    if file.mapped and file.writable:
        with open(held.path, "rb") as source:
            os.fsync(source.fileno())  # or later writes through the mapping would not show in its time
    digest, now = file_digests.digest(held.path, file.times_tell, operation, deadline), os.fstat(held.fd)
    return digest if file.matches(now) and now.st_ctime_ns == file.ctime_ns else None


def keep_temp(
    draft: Draft, operation: KernelOperation, temp: TempFolder, held: Sequence[OpenFile], limit: int
) -> tuple[TempEntry, ...]:
    entries = temp_folders.list_temp(temp.backing, limit, {os.path.relpath(each.file.path, temp.path) for each in held})
    draft.add({e.kept: temp_folders.real_path(temp.backing, e.path) for e in entries if e.kept}, operation, sync=False)
    operation.warnings += [
        f"The temporary file {temp.path}/{entry.path} is too large to keep in the snapshot."
        for entry in entries
        if entry.too_large
    ]
    return tuple(entries)
