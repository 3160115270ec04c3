"""From a dumped kernel's images, files and GPU memory to a snapshot's chunks."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from pathlib import Path

from ..engine import images, own_files
from ..engine.held_files import HeldFile, OpenFile
from ..engine.own_files import TempEntry, TempFolder
from ..store import chunks
from ..store.draft import Draft
from .bulk import Bulk
from .job import Job
from .saved import IMAGE_PREFIX


def image_bytes(folder: Path) -> int:
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        return sum(entry.stat().st_size for entry in listing)
    return 0


def kept_bytes(held: list[OpenFile]) -> int:
    return sum(each.file.size for each in held if each.file.kept)


def keep_files(draft: Draft, job: Job, held: list[OpenFile]) -> list[HeldFile]:
    draft.add({each.file.kept: each.path for each in held if each.file.kept}, job.advance)
    files = []
    for each in held:
        file = each.file
        if file.mapped and file.writable and not file.kept:
            with open(each.path, "rb") as source:
                os.fsync(source.fileno())  # or later writes through the mapping would not show in its time
        watched = file.kept or (file.mapped and file.writable)
        if watched and not file.shared_names and not file.matches(os.fstat(each.fd)):
            job.warnings.append(f"{file.path} changed while it was being saved, so it was not kept.")
            file = dataclasses.replace(file, kept=None)
        files.append(file)
    return files


def keep_temp(draft: Draft, job: Job, temp: TempFolder, held: list[OpenFile], limit: int) -> tuple[TempEntry, ...]:
    entries = own_files.list_temp(temp.backing, limit, {os.path.relpath(each.file.path, temp.path) for each in held})
    draft.add({entry.kept: os.path.join(temp.backing, entry.path) for entry in entries if entry.kept}, job.advance)
    job.warnings += [
        f"The temporary file {temp.path}/{entry.path} is too large to keep in the snapshot."
        for entry in entries
        if entry.too_large
    ]
    return tuple(entries)


class GpuMemory:
    """Goes to the store in the background, from the moment that it is off the GPU: the disk is the slowest part."""

    def __init__(self, draft: Draft, bulk: Bulk | None, cleanup: contextlib.ExitStack) -> None:
        self.total_bytes = bulk.block_bytes if bulk else 0
        self._counts: list[int] = []
        self._abandoned = False
        store = cleanup.enter_context(bulk.storing(draft)) if bulk else lambda _: None
        self._stored = cleanup.enter_context(ThreadPoolExecutor(1)).submit(store, self._advance)
        cleanup.callback(setattr, self, "_abandoned", True)

    def _advance(self, count: int) -> None:
        if self._abandoned:
            raise CancelledError
        self._counts.append(count)

    def stored_bytes(self) -> int:
        return sum(self._counts)

    def wait(self, job: Job) -> None:
        while not wait([self._stored], timeout=0.1).done:
            job.advance(0)
        self._stored.result()


def store_the_rest(draft: Draft, job: Job, folder: Path, held: list[OpenFile]) -> list[HeldFile]:
    """Side by side, so that the store's disk is kept busy while libraries are read from another."""
    with ThreadPoolExecutor(1) as pool:
        files = pool.submit(keep_files, draft, job, held)
        _store_images(draft, job, folder)
        return files.result()


def _store_images(draft: Draft, job: Job, folder: Path) -> None:
    cuts = images.page_cuts(folder, chunks.CHUNK_BYTES)
    small = [(IMAGE_PREFIX + path.name, path, job.advance) for path in folder.iterdir() if path.name not in cuts]
    chunks.in_parallel(draft.move_in, small)
    for name, lengths in cuts.items():
        draft.move_in(IMAGE_PREFIX + name, folder / name, job.advance, lengths)
