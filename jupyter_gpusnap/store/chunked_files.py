"""A snapshot's files, read from a folder of chunks."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Iterator
from pathlib import Path

from . import chunks, manifest, patches
from .chunks import Extent


class ChunkedFiles:
    def __init__(self, label: str, files: dict[str, list[Extent]], folder: Path, parent_fd: int | None = None) -> None:
        self.files = {name: [(digest, length) for digest, length in extents] for name, extents in files.items()}
        self._label, self._chunks, self._parent_fd = label, folder, parent_fd
        self._starts: dict[str, list[int]] = {}
        # An edited piece has a name of its own, since its chunk may be used elsewhere too.
        self._edits: dict[str, tuple[Extent, list[tuple[int, bytes]]]] = {}
        self._stored_as: dict[str, Extent] = {}  # see `name_as_whole`

    def size(self, name: str) -> int:
        return sum(length for _, length in self.files[name])

    def starts(self, name: str) -> list[int]:
        """Of each piece."""
        if name not in self._starts:
            self._starts[name] = [start for start, _ in chunks.spans(length for _, length in self.files[name])]
        return self._starts[name]

    def _holding(self, name: str, offset: int, length: int) -> Iterator[tuple[int, Extent, int]]:
        """The number, extent and start of each piece that has part of this range."""
        starts = self.starts(name)
        first = max(0, bisect.bisect_right(starts, offset) - 1)
        for number in range(first, bisect.bisect_left(starts, offset + length)):
            yield number, self.files[name][number], starts[number]

    def read_range(self, name: str, offset: int, length: int) -> Iterator[bytes]:
        """Part of a file, piece by piece, checking every byte."""
        for _, extent, start in self._holding(name, offset, length):
            data = bytes(extent[1]) if extent[0] == chunks.ZERO else self.read(extent)
            yield bytes(data[max(0, offset - start) : offset + length - start])

    def read_file(self, name: str) -> bytes:
        return b"".join(self.read_range(name, 0, self.size(name)))

    def read(self, extent: Extent, into: memoryview | None = None) -> memoryview:
        """One piece, checked. Without `into`, it is valid until this thread reads another."""
        stored, edits = self._edits.get(extent[0], (extent, []))
        try:
            data = patches.read(self._chunks, self._stored_as.get(stored[0], stored), self._parent_fd, into)
        except chunks.BadChunk as error:
            self._found_damaged(stored[0])
            raise manifest.damaged(self._label, str(error)) from error
        for offset, new in edits:
            data[offset : offset + len(new)] = new
        return data

    def _found_damaged(self, name: str) -> None:
        pass

    def _pieces(self) -> set[Extent]:
        return {extent for file in self.files.values() for extent in file if extent[0] != chunks.ZERO}

    def verify(self) -> None:
        def check(extent: Extent) -> None:
            self.read(extent)
            if patches.is_patched(name := self._stored_as.get(extent[0], extent)[0]):
                try:  # also what the patch covers
                    chunks.read_whole(self._chunks / patches.chunks_of(name)[0], self._parent_fd)
                except chunks.BadChunk as error:
                    raise manifest.damaged(self._label, str(error)) from error

        chunks.in_parallel(check, [(extent,) for extent in self._pieces()])

    def name_as_whole(self) -> bool:
        """Give each piece that has a patch the name that it would have as a chunk. Returns whether there was any."""
        pieces, whole = self._pieces(), {}
        claims = collections.Counter(patches.digest_of(name) for name, _ in pieces)
        for extent in sorted(extent for extent in pieces if patches.is_patched(extent[0])):
            digest = patches.digest_of(extent[0])
            whole[extent] = digest if claims[digest] == 1 else chunks.sha256(self.read(extent)), extent[1]
        self._stored_as = {name: extent for extent, (name, _) in whole.items()}
        self.files = {name: [whole.get(extent, extent) for extent in file] for name, file in self.files.items()}
        return bool(whole)

    def sha256(self, extent: Extent) -> str:
        """Of a piece as it is stored."""
        if extent[0] in self._stored_as:
            return chunks.sha256(self.read(extent))
        try:
            return chunks.sha256_of_chunk(self._chunks / extent[0], extent)
        except chunks.BadChunk as error:
            raise manifest.damaged(self._label, str(error)) from None

    def edit(self, name: str, offset: int, data: bytes) -> None:
        """The file reads as if this had been written over it, except in pieces of zeros. The disk is not touched."""
        for number, extent, start in self._holding(name, offset, len(data)):
            if extent[0] != chunks.ZERO:
                own = f"{name}#{number}"
                edit = max(0, offset - start), data[max(0, start - offset) : start + extent[1] - offset]
                self._edits.setdefault(own, (extent, []))[1].append(edit)
                self.files[name][number] = own, extent[1]

    def is_edited(self, extent: Extent) -> bool:
        return extent[0] in self._edits
