"""A piece that is stored as its difference from an earlier chunk, its *base*.

The difference, its *patch*, is a chunk too, and the snapshot links both. A base is always whole, so a piece takes two
files to read however many saves came before it. The two take at most about half as much again as the piece.
"""

from __future__ import annotations

import functools
import itertools
import operator
import os
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from . import chunks
from .chunks import Extent

_JOINT = "+"  # such a piece is named DIGEST+BASE+PATCH
_PAGE = 4096
_GRAIN = 128  # Python changes a reference count here and there, all over its heap
_STRETCH = 8 * _PAGE
_LARGEST_SHARE = 0.55  # of the piece
_MOST_EDITS = 4096  # each takes a load about as long as a kilobyte does
_PROBES = 8
_ZEROS = bytes(_STRETCH)
_OFFSETS = range(0, _PAGE, _GRAIN)
_grains = struct.Struct(f"{_GRAIN}s" * len(_OFFSETS)).unpack


def is_patched(name: str) -> bool:
    return _JOINT in name


def name_of(digest: str, base: str, patch: str) -> str:
    return _JOINT.join((digest, base, patch))


def digest_of(name: str) -> str:
    return name.partition(_JOINT)[0]


def chunks_of(name: str) -> list[str]:
    """The files that hold a piece: none, itself, or its base and its patch."""
    return name.split(_JOINT)[-2:] if name != chunks.ZERO else []


def chunks_in(files: Mapping[str, Sequence[Extent]]) -> set[str]:
    return {chunk for file in files.values() for name, _ in file for chunk in chunks_of(name)}


def format_for(names: Collection[str]) -> int:
    """The lowest that can name these pieces."""
    return 3 if any(map(is_patched, names)) else 2 if any(map(chunks.is_sha256, names)) else 1


def read(folder: Path, extent: Extent, folder_fd: int | None = None, into: memoryview | None = None) -> memoryview:
    """Any stored piece, checked. Without `into`, it is valid until this thread reads another."""
    data = read_unchecked(folder, extent, folder_fd, into)
    if not chunks.matches(data, digest_of(extent[0])):
        raise chunks.BadChunk(f"chunk {chunks_of(extent[0])[0]} does not match its checksum")
    return data


def read_unchecked(
    folder: Path, extent: Extent, folder_fd: int | None = None, into: memoryview | None = None
) -> memoryview:
    name, length = extent
    if not is_patched(name):
        return chunks.read_unchecked(folder / name, extent, folder_fd, into)
    base, patch_name = chunks_of(name)
    patch = chunks.read_whole(folder / patch_name, folder_fd, slot="patch")
    data = chunks.buffer(length, "stored") if into is None else into
    counts = struct.unpack_from("<2I", patch)
    numbers = struct.unpack_from(f"<{2 * sum(counts)}I", patch, 8)
    pairs, at = list(zip(numbers[::2], numbers[1::2], strict=True)), 8 + 4 * len(numbers)
    with chunks.opened(folder / base, folder_fd) as fd:
        for (start, source), (end, _) in itertools.pairwise([*pairs[: counts[0]], (length, 0)]):
            count = len(chunks.read_into(fd, source, data[start:end]))
            data[start + count : end] = bytes(end - start - count)  # past the base's end
    for start, size in pairs[counts[0] :]:
        data[start : start + size] = patch[at : at + size]
        at += size
    return data


def largest(length: int, count: int, spent: int) -> int:
    """How large a piece's next patch may be, after `count` of `spent` bytes in all.

    Each patch repeats the changes before it. A new base pays once a patch costs more than the average save so far.
    """
    return int(min(_LARGEST_SHARE * length, (length + spent) / (count + 1)))


def make(base_path: Path, data: memoryview, limit: int) -> bytes | None:
    """None if they differ too much. Raises BadChunk if the base is damaged."""
    if not _may_be_alike(base_path, data):
        return None
    base = chunks.read_whole(base_path)
    find = functools.cache(lambda: _page_finder(base))
    moves, edits, room = [0, 0], list[int](), limit
    shift = own_shift = 0  # of the last move, and of the last that was not to the zeros past the base's end
    for first in range(0, len(data), _STRETCH):
        stretch = data[first : first + _STRETCH].tobytes()
        if _equal(stretch, base, first + shift):
            continue
        for at in range(first, first + len(stretch), _PAGE):
            page = stretch[at - first : at - first + _PAGE]
            if _equal(page, base, at + shift):
                continue
            if _ZEROS.startswith(page):
                moves += (at, len(base))
                shift = len(base) - at
                continue
            changed = _changed(page, base, at + own_shift)
            # A dump lacks the pages that were never used, so one that is used now moves all that follow it.
            source = find()(page) if len(changed) * _GRAIN > _PAGE // 2 else None
            if source is not None and len(fewer := _changed(page, base, source)) < len(changed):
                own_shift, changed = source - at, fewer
            if shift != own_shift:
                moves += (at, at + own_shift)
                shift = own_shift
            step = _PAGE if len(changed) == len(_OFFSETS) else _GRAIN
            for offset in changed[:: step // _GRAIN]:
                if not edits or edits[-2] + edits[-1] != at + offset:
                    edits += (at + offset, 0)
                edits[-1] += min(step, len(page) - offset)
            room -= len(changed) * _GRAIN
        if room < 0 or len(moves) + len(edits) > 2 * _MOST_EDITS:
            return None
    head = struct.pack(f"<{2 + len(moves) + len(edits)}I", len(moves) // 2, len(edits) // 2, *moves, *edits)
    patch = b"".join([head, *(data[start : start + size] for start, size in zip(edits[::2], edits[1::2], strict=True))])
    dead = max(len(base) - len(data), 0) + len(patch)  # about what the base holds in vain
    return patch if len(patch) <= limit and dead <= _LARGEST_SHARE * len(data) else None


def _may_be_alike(base_path: Path, data: memoryview) -> bool:
    """So that memory which has changed throughout costs next to nothing more than it would without a base."""
    with chunks.opened(base_path) as fd:
        if (size := os.fstat(fd).st_size) != len(data):
            return abs(size - len(data)) <= _LARGEST_SHARE * len(data)
        places = (size * (2 * number + 1) // (2 * _PROBES + 1) for number in range(_PROBES))
        return sum(os.pread(fd, 32, at) == data[at : at + 32] for at in places) > _PROBES // 4


def _equal(data: bytes, base: memoryview, source: int) -> bool:
    old = base[source : source + len(data)]
    return data.startswith(old) and _ZEROS.startswith(data[len(old) :])  # `==` would compare a view byte by byte


def _changed(page: bytes, base: memoryview, source: int) -> list[int]:
    """The offsets of the grains in which the base has other bytes."""
    old = base[source : source + len(page)].tobytes()
    differ = map(operator.ne, _grains(page.ljust(_PAGE, b"\0")), _grains(old.ljust(_PAGE, b"\0")))
    return list(itertools.compress(_OFFSETS, differ))


def _page_finder(base: memoryview) -> Callable[[bytes], int | None]:
    """Finds where a page was, by either of two grains. Of several it is the first, so that one move covers a run."""
    marks, starts = (_PAGE // 4, 3 * _PAGE // 4), range(0, len(base), _PAGE)[::-1]
    pages = {(m, base[at + m : at + m + _GRAIN].tobytes()): at for m in marks for at in starts}
    return lambda page: next((pages[key] for m in marks if (key := (m, page[m : m + _GRAIN])) in pages), None)
