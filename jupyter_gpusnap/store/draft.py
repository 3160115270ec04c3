"""A snapshot that is being written."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import itertools
import json
import os
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from .. import records
from ..errors import GpuSnapError
from ..operation import Operation
from . import chunks, disk, layout, manifest, patches, quota
from .chunked_files import ChunkedFiles
from .chunks import Extent
from .credentials import blanks
from .credentials.detection import Credentials
from .hints import Hints, Piece, version_of
from .manifest import Snapshot

_BATCH = 128
# Up to this size, threads would only get in each other's way, and it is quicker to sync all new chunks at once.
_SMALL_FILE = 16 * chunks.CHUNK_BYTES


class Draft:
    """Made by `Store.draft` and listed by `Store.commit`; until then nobody sees it."""

    def __init__(self, folder: Path, pool: Path) -> None:
        self.folder, self.pool = folder, pool
        self.parent = ""  # the id of the snapshot or checkpoint that is most like it; see `Store.follow`
        self.hints = Hints(folder)
        self._earlier: list[Hints] = []
        self._files: dict[str, list[Extent]] = {}
        self._libraries: set[str] = set()  # of the files
        self._added: dict[str, int] = {}
        self._unsettled: set[str] = set()
        self._allowed = quota.room(folder)
        self._credentials: dict[str, Any] = {}
        self._chunks = folder / layout.CHUNKS
        self._chunks.mkdir(mode=0o700)
        self.scratch = folder / "scratch"  # for the writer's own use; not part of the snapshot
        self.scratch.mkdir(mode=0o700)

    def follow(self, earlier: Hints) -> None:
        """Store only the difference from that, for as long as it is there. Of several, the first counts most."""
        self._earlier.append(earlier)

    def add(
        self, paths: Mapping[str, str], operation: Operation, libraries: Collection[str] = (), *, sync: bool
    ) -> None:
        """Store files under these names. Those among `libraries` are not read if their times show no change.

        Without `sync`, the wait for the disk is left to `seal`, as it must be while a kernel stands still.
        """
        versions = {name: version_of(paths[name]) for name in libraries}
        known = {name: file for name in libraries if (file := self._link_library(versions[name]))}
        operation.advance(sum(length for file in known.values() for _, length in file))
        lengths = {
            name: chunks.even_lengths(os.stat(path).st_size) for name, path in paths.items() if name not in known
        }
        # They share one queue, or each small one would wait for the disk alone.
        pieces = [(paths[name], *piece, operation) for name in lengths for piece in chunks.spans(lengths[name])]
        extents = iter(chunks.in_parallel(lambda *piece: self.put(_read(*piece), sync), pieces))
        self._files |= known | {name: list(itertools.islice(extents, len(lengths[name]))) for name in lengths}
        self._libraries.update(libraries)
        # If it has changed meanwhile, no file will have this version again.
        self.hints.libraries.update({version: self._files[name] for name, version in versions.items()})

    def add_bytes(self, name: str, data: bytes) -> None:
        pieces = chunks.spans(chunks.even_lengths(len(data)))
        self._files[name] = [self.put(memoryview(data)[at : at + size], sync=False) for at, size in pieces]

    def _link_library(self, version: str) -> list[Extent] | None:
        for earlier in self._earlier:
            file = earlier.libraries.get(version)
            if file and all(self.link(each, earlier.folder) for each in file if each[0]):
                return file
        return None

    def move_in(self, name: str, path: Path, operation: Operation, cuts: Sequence[tuple[int, int]] = ()) -> None:
        """Store a file, shrinking it on the way so that the disk never holds it twice.

        For memory, `cuts` has each piece's address and length. The address only finds a base, so it need not be exact.
        """
        size = path.stat().st_size
        is_large = size > _SMALL_FILE

        def put(address: int, offset: int, length: int) -> Piece:
            data = _read(path, offset, length, operation)
            if chunks.is_zero(data):
                return Piece(chunks.ZERO)
            digest = chunks.digest(data)
            piece = self._put_like_earlier(data, digest, name, address) if cuts else None
            return piece or Piece(self._put_whole(data, digest, sync=is_large))

        sizes = cuts or list(chunks.spans(chunks.even_lengths(size)))
        addresses, lengths = [address for address, _ in sizes], [length for _, length in sizes]
        waiting = [(address, *span) for address, span in zip(addresses, chunks.spans(lengths), strict=True)]
        pieces: list[Piece] = []
        while waiting:
            waiting, batch = waiting[:-_BATCH], waiting[-_BATCH:]
            pieces[:0] = chunks.in_parallel(put, batch) if is_large else itertools.starmap(put, batch)
            if waiting:
                os.truncate(path, batch[0][1])
        path.unlink()
        self._files[name] = [(piece.name, length) for piece, length in zip(pieces, lengths, strict=True)]
        if cuts:
            self.hints.memory[name] = {at: piece for at, piece in zip(addresses, pieces, strict=True) if piece.name}

    def put(self, data: memoryview, sync: bool = True) -> Extent:
        """Store one piece, from any thread. `add_extents` makes a file of such pieces."""
        return chunks.ZERO if chunks.is_zero(data) else self._put_whole(data, chunks.digest(data), sync), len(data)

    def _put_like_earlier(self, data: memoryview, digest: str, file: str, address: int) -> Piece | None:
        for earlier in self._earlier:
            # A process's file may have had another name, and a new fork is like its parent.
            for each in (earlier.memory.get(file, {}), *earlier.memory.values()):
                if address in each:
                    with contextlib.suppress(chunks.BadChunk):
                        return self._put_like(each[address], earlier.folder / layout.CHUNKS, data, digest)
                    return None
        return None

    def _put_like(self, old: Piece, folder: Path, data: memoryview, digest: str) -> Piece | None:
        """None if it is better stored whole. Whatever is returned has been read back, and has the bytes of `data`."""

        def is_right(name: str) -> bool:
            return chunks.equal(patches.read_unchecked(self._chunks, (name, len(data))), data)

        base, *patch = patches.chunks_of(old.name)
        if (self.pool / digest).exists() or not chunks.link(base, folder, self._chunks):
            return None
        if patches.digest_of(old.name) == digest:
            if patch and chunks.link(patch[0], folder, self._chunks):
                chunks.read_whole(self._chunks / base)  # or damage under the patch would be passed on
                return old if is_right(old.name) else None
            return None
        new = patches.make(self._chunks / base, data, patches.largest(len(data), old.patches, old.patch_bytes))
        if new is None:
            return None
        name = patches.name_of(digest, base, self._put_whole(memoryview(new), chunks.digest(new), sync=False))
        return Piece(name, old.patches + 1, old.patch_bytes + len(new)) if is_right(name) else None

    def _put_whole(self, data: memoryview, digest: str, sync: bool) -> str:
        name, added = chunks.put_chunk(data, digest, self._chunks, self.pool, sync)
        if added:
            self._added[name] = added
            self._unsettled.update(() if sync else (name,))
        if added and self._allowed is not None:
            self._allowed -= added
            if self._allowed < chunks.LEFT_FREE:
                raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT), str(self.folder))
        return name

    def add_extents(self, name: str, extents: list[Extent]) -> None:
        self._files[name] = extents

    def read(self, extent: Extent, into: memoryview | None = None) -> memoryview:
        try:
            return patches.read(self._chunks, extent, into=into)
        except chunks.BadChunk as error:
            cause = f"The disk did not give back what was written to {self.folder}: {error}."
            raise GpuSnapError("damaged", cause, "Look for disk errors in `dmesg`, then try again.") from error

    def link(self, extent: Extent, folder: Path) -> bool:
        """Whether it has got this piece of the snapshot or draft in that folder, without reading it."""
        return chunks.link_unread(extent, folder / layout.CHUNKS, self._chunks, self.pool)

    def share(self, extent: Extent, folder: Path, read: Callable[[Extent, memoryview], memoryview]) -> Extent:
        """The same, but it is `read` if it cannot be linked."""
        # Into another buffer than that which `put` reads what it compares with into.
        return extent if self.link(extent, folder) else self.put(read(extent, chunks.buffer(extent[1], "data")))

    def take_over(self, extent: Extent, other: Draft) -> Extent:
        """A piece that was put in another draft, and so counts as added by this one."""
        shared = self.share(extent, other.folder, other.read)
        if shared == extent and (added := other._added.get(extent[0])):
            self._added[extent[0]] = added
        return shared

    def locate(self, known: Credentials, operation: Operation) -> Credentials:
        """Record where its files hold these. Returns those that they do."""
        found = blanks.locate(
            ChunkedFiles(self.folder.name, self._files, self._chunks), known, self._libraries, operation
        )
        self._credentials = {blanks.RECORDED: [records.to_json(each) for each in found.values()]} if found else {}
        return {value: known[value] for value in found}

    def seal(self, snapshot: Snapshot, process: dict[str, Any]) -> Snapshot:
        """Write the index, then the manifest. Afterwards everything in the folder is durable."""
        shutil.rmtree(self.scratch)
        contents = json.dumps({"files": self._files, "process": process, **self._credentials}).encode()
        needed = patches.chunks_in(self._files)
        for name in (unused := set(os.listdir(self._chunks)) - needed):  # such as bases that were of no use
            (self._chunks / name).unlink()
        chunks.drop_unused(self.pool, unused)
        chunks.in_parallel(chunks.settle, [(name, self._chunks, self.pool) for name in self._unsettled & needed])
        stored = {name: length for file in self._files.values() for name, length in file if name != chunks.ZERO}
        snapshot = dataclasses.replace(
            snapshot,
            id=self.folder.name,
            created=datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            size_bytes=sum(stored.values()),
            added_bytes=sum(size for name, size in self._added.items() if name in needed),
            contents_digest=chunks.digest(contents),
            format=max(snapshot.format, patches.format_for(stored)),
        )
        self.hints.write()
        disk.sync_folder(self._chunks)
        disk.write_durably(self.folder / layout.CONTENTS, contents)
        disk.write_durably(self.folder / layout.MANIFEST, manifest.encode(records.to_json(snapshot)))
        return snapshot


def _read(path: str | Path, offset: int, length: int, operation: Operation) -> memoryview:
    with open(path, "rb", buffering=0) as file:
        data = chunks.read_at(file.fileno(), offset, length)
    operation.advance(length)
    return data
