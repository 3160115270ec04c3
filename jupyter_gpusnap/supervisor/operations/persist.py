"""The second half of a save: from what was captured to a durable snapshot. The kernel may be running, or gone."""

from __future__ import annotations

import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from ... import records
from ...engine.criu import pages
from ...operation import Operation
from ...store import chunks
from ...store.draft import Draft
from ...store.manifest import Snapshot
from ..kernel import Kernel
from ..staging import Staging
from . import credentials, kept_files
from .capture import Capture, image_bytes
from .kernel_operation import KernelOperation
from .record import IMAGE_PREFIX


class GpuMemory:
    """Goes to the store in the background, from the moment that it is off the GPU: the disk is the slowest part."""

    def __init__(self, draft: Draft, staged: Staging | None, cleanup: contextlib.ExitStack) -> None:
        self.total_bytes = staged.block_bytes if staged else 0
        self._operation = Operation("save")
        self._operation.step("storing", self.total_bytes)
        store = cleanup.enter_context(staged.storing(draft)) if staged else lambda _: None
        self._stored = cleanup.enter_context(ThreadPoolExecutor(1)).submit(store, self._operation)
        cleanup.callback(self._operation.cancel, "abandoned")

    def stored_bytes(self) -> int:
        return int(self._operation.progress()["done_bytes"])

    def wait(self, operation: Operation) -> None:
        while not wait([self._stored], timeout=0.1).done:
            operation.advance(0)
        self._stored.result()


def persist(
    kernel: Kernel, operation: KernelOperation, draft: Draft, captured: Capture, gpu_memory: GpuMemory, force: bool
) -> Snapshot:
    total_bytes = gpu_memory.total_bytes + image_bytes(captured.images) + kept_files.kept_bytes(captured.steady_files)
    operation.step("storing", total_bytes, gpu_memory.stored_bytes)
    kernel.store.follow(draft, captured.description.lineage)
    # Side by side, so that the store's disk is kept busy while libraries are read from another.
    with ThreadPoolExecutor(1) as pool:
        steady = pool.submit(kept_files.keep_files, draft, operation, captured.steady_files, sync=True)
        _store_images(draft, operation, captured.images)
        saved = dataclasses.replace(captured.saved, files=(*captured.saved.files, *steady.result()))
    gpu_memory.wait(operation)
    captured.arrays.record(draft, saved.files)
    credentials.record(draft, captured.variables, operation)

    operation.step("committing")
    described = captured.description
    queued = kernel.handover.queued_cells() if described.reason == "exit" else ()
    described = dataclasses.replace(described, queued_cells=queued, warnings=(*described.warnings, *operation.warnings))
    return kernel.history.commit(draft, described, records.to_json(saved), force)


def _store_images(draft: Draft, operation: KernelOperation, folder: Path) -> None:
    cuts = pages.cuts(folder, chunks.CHUNK_BYTES)
    small = [(IMAGE_PREFIX + path.name, path, operation) for path in folder.iterdir() if path.name not in cuts]
    chunks.in_parallel(draft.move_in, small)
    for name, pieces in cuts.items():
        draft.move_in(IMAGE_PREFIX + name, folder / name, operation, pieces)
