"""Memory that a process shares with its forks. A dump holds it once for each; a load must not.

CRIU shares equal pages between a child and its parent again, but only in areas with the same bounds in both. Bounds
move whenever a neighbouring allocation merges into an area, so the areas are cut where they overlap.
"""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import images, pages

Piece = tuple[str, int]  # a digest of its bytes, and their number

_PRIVATE = 1 << 6 | 1 << 9  # VMA_FILE_PRIVATE and VMA_ANON_PRIVATE in CRIU's image.h
_MAP_GROWSDOWN, _MAP_HUGETLB = 0x100, 0x40000
_WORTH_A_CUT = 2**20
# Changes cluster in a heap, and an error counts once for each fork, so a few pieces would not do.
_SAMPLES = 32
_CACHED_PIECES = 8


@dataclass(frozen=True)
class _Run:
    start: int
    end: int
    piece: Piece
    shift: int  # an address, less its offset in the piece


@dataclass(frozen=True)
class _Overlap:
    parent: int
    child: int
    start: int
    end: int
    same_bounds: bool
    can_cut: bool


class Forks:
    """`stored` has the pieces of each image, and `read` gives a piece's bytes."""

    def __init__(self, stored: Mapping[str, Sequence[Piece]], read: Callable[[Piece], bytes]) -> None:
        self._stored, self._read = stored, functools.lru_cache(_CACHED_PIECES)(read)
        self._runs = functools.cache(self._find_runs)
        self._tree = [e for e in images.parse(self._image("pstree.img"), "Process") if f"mm-{e.pid}.img" in stored]
        self._memory = {e.pid: images.parse(self._image(f"mm-{e.pid}.img"), "Memory")[0] for e in self._tree}

    def memory_needed(self, counted: int, named_shared: int) -> int:
        """Once `align` has run. In `counted`, each process counts again what it shares, as with `named_shared`."""
        private = sum(run.end - run.start for pid in self._memory for run in self._runs(pid))
        names = (name for name in self._stored if pages.is_pages_file(name) or name.startswith("ghost-file-"))
        shared = sum(size for name in names for _, size in self._stored[name]) - private + named_shared
        repeated = min(counted - private - shared, (len(self._tree) - 1) * shared)
        shared_again = sum(sum(self._equal_bytes(each)) for each in self._overlaps() if self._is_shared_again(each))
        return counted - shared_again - max(0, repeated)

    def align(self, folder: Path) -> None:
        """Edits a private copy of the images."""
        links = [each for each in self._overlaps() if each.can_cut and self._is_shared_again(each)]
        cuts: dict[int, set[int]] = collections.defaultdict(set)
        if all(link.same_bounds for link in links):
            return
        count = -1
        while count != (count := sum(map(len, cuts.values()))):  # a cut for one child holds for the others too
            for link in links:
                inside = {at for at in cuts[link.parent] | cuts[link.child] if link.start < at < link.end}
                for pid in (link.parent, link.child):
                    cuts[pid] |= inside if link.same_bounds else inside | {link.start, link.end}
        for pid, addresses in cuts.items():
            _cut(folder / f"mm-{pid}.img", sorted(addresses))

    def _image(self, name: str) -> bytes:
        return b"".join(map(self._read, self._stored[name]))

    def _find_runs(self, pid: int) -> list[_Run]:
        name, runs = pages.runs_in(self._image(f"pagemap-{pid}.img"))
        parts = pages.by_piece(runs, (size for _, size in self._stored[name]))
        return [_Run(part.start, part.stop, self._stored[name][n], part.start - offset) for n, offset, part in parts]

    def _overlaps(self) -> Iterator[_Overlap]:
        """In the order of their addresses, so that a parent's pieces are read once for all its children."""
        found = []
        for entry in self._tree:
            child, parent = self._memory[entry.pid], self._memory.get(entry.ppid)
            if parent is None or parent.exe_file_id != child.exe_file_id:
                continue
            theirs = _private(parent)
            for area in _private(child):
                for other in _within(theirs, area.start, area.end):
                    start, end = max(area.start, other.start), min(area.end, other.end)
                    same = (area.start, area.end) == (other.start, other.end)
                    can_cut = _is_plain(area) and _is_plain(other)
                    if can_cut or (same and (area.status, area.shmid) == (other.status, other.shmid)):
                        found.append(_Overlap(entry.ppid, entry.pid, start, end, same, can_cut))
        return iter(sorted(found, key=lambda overlap: overlap.start))

    def _is_shared_again(self, overlap: _Overlap) -> bool:
        if overlap.same_bounds or overlap.end - overlap.start < _WORTH_A_CUT:
            return overlap.same_bounds
        return any(so_far >= _WORTH_A_CUT for so_far in itertools.accumulate(self._equal_bytes(overlap)))

    def _equal_bytes(self, overlap: _Overlap) -> Iterator[int]:
        """In parts. Pieces with one digest come first, and are not read. Of the others, a sample stands for all."""
        unknown = collections.defaultdict(list)
        for own in _within(self._runs(overlap.child), overlap.start, overlap.end):
            start, end = max(own.start, overlap.start), min(own.end, overlap.end)
            for other in _within(self._runs(overlap.parent), start, end):
                common = range(max(start, other.start), min(end, other.end), mmap.PAGESIZE)
                if (own.piece, own.shift) == (other.piece, other.shift):
                    yield len(common) * mmap.PAGESIZE
                else:
                    unknown[own.piece, own.shift].append((own, other, common))
        groups = list(unknown.values())
        sample = [each for group in groups[:: -(-len(groups) // _SAMPLES) or 1] for each in group]
        total, sampled = (sum(len(common) for *_, common in some) for some in (itertools.chain(*groups), sample))
        for own, other, common in sample:
            yield sum(self._page(own, at) == self._page(other, at) for at in common) * mmap.PAGESIZE * total // sampled

    def _page(self, run: _Run, address: int) -> bytes:
        return self._read(run.piece)[address - run.shift : address - run.shift + mmap.PAGESIZE]


def _private(memory: Any) -> list[Any]:
    return [area for area in memory.vmas if area.status & _PRIVATE and not area.flags & _MAP_HUGETLB]


def _is_plain(area: Any) -> bool:
    return area.status in pages.PLAIN_MEMORY and not area.flags & (_MAP_GROWSDOWN | _MAP_HUGETLB)


def _within(spans: Sequence[Any], start: int, end: int) -> Sequence[Any]:
    first = bisect.bisect_right(spans, start, key=lambda span: span.end)
    return spans[first : bisect.bisect_left(spans, end, key=lambda span: span.start)]


def _cut(path: Path, addresses: list[int]) -> None:
    image = images.Image(path, "Memory")
    areas, parts = image.entries[0].vmas, []
    for area in areas:
        inside = addresses[bisect.bisect_right(addresses, area.start) : bisect.bisect_left(addresses, area.end)]
        for start, end in itertools.pairwise([area.start, *(inside if _is_plain(area) else ()), area.end]):
            parts.append(part := type(area).FromString(area.SerializeToString()))
            part.start, part.end = start, end
    del areas[:]
    areas.extend(parts)
    image.write()
