"""The GPU memory that a snapshot has, found by fingerprint. A save need not copy those pieces off the GPU again."""

from __future__ import annotations

import contextlib
from pathlib import Path

from ..engine.cuda.fingerprints import Fingerprints
from ..errors import GpuSnapError
from ..store import chunks, disk, layout
from ..store.chunks import Extent
from ..store.draft import Draft
from ..store.reader import Reader
from ..store.store import Store

FILE = "gpu"  # in a snapshot: the blocks, then the extras


def write_fingerprints(draft: Draft, fingerprints: Fingerprints) -> None:
    disk.write_checked(draft.folder / layout.FINGERPRINTS, fingerprints.encode())


def read_fingerprints(reader: Reader) -> Fingerprints | None:
    """Of the pieces of its blocks. Only the store in which it was saved has them."""
    data = disk.read_checked(reader.folder / layout.FINGERPRINTS)
    return Fingerprints.decode(data) if data else None


class StoredGpu:
    """The snapshot stays until this is closed."""

    def __init__(self, reader: Reader, pool: Path, fingerprints: Fingerprints) -> None:
        self._reader, self.pool, self.seed = reader, pool, fingerprints.seed
        # A chunk that was found damaged has left the pool, and is copied again.
        sound = chunks.pooled(reader.folder / layout.CHUNKS, pool)
        pieces = zip(fingerprints.values, reader.files[FILE], strict=False)  # the extras have none
        self._extents = {(value, extent[1]): extent for value, extent in pieces if extent[0] in sound}

    @classmethod
    def open(cls, store: Store, name: str) -> StoredGpu | None:
        with contextlib.suppress(GpuSnapError, OSError), contextlib.ExitStack() as undo:
            reader = undo.enter_context(contextlib.closing(store.open(name)))
            if fingerprints := read_fingerprints(reader):
                opened = cls(reader, store.pool, fingerprints)
                undo.pop_all()
                return opened
        return None

    def find(self, fingerprint: bytes, size: int) -> Extent | None:
        return self._extents.get((fingerprint, size))

    def read(self, extent: Extent, into: memoryview | None = None) -> memoryview:
        return self._reader.read(extent, into)

    def link_in(self, draft: Draft, extent: Extent) -> bool:
        return draft.link(extent, self._reader.folder)

    def put_in(self, draft: Draft, extent: Extent) -> Extent:
        return draft.share(extent, self._reader.folder, self.read)

    def close(self) -> None:
        self._reader.close()
