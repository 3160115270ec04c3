"""From the addresses of a stopped kernel's arrays to their places in its snapshot."""

from __future__ import annotations

import bisect
import dataclasses
import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ... import records
from ...engine.criu import pages
from ...engine.cuda.shim_client import Span
from ...engine.files.held_files import HeldFile
from ...engine.linux import procfs
from ...store import array_index, chunks
from ...store.array_index import Array, Catalog, Segment
from ...store.draft import Draft
from ...units import MIB
from .. import stored_gpu
from ..process import KernelProcess
from .record import IMAGE_PREFIX

# Arrays outside the shim's blocks are in the snapshot twice, so only this much of them.
_EXTRA_BYTES = 64 * MIB
_ANONYMOUS = "/dev/zero"  # how shared memory without a file shows
_WITH_THE_DRIVER = "the driver stored it, in a layout of its own; `%gpusnap status` says why fast_memory did not"


class _Missing(Exception):
    pass


class _Places:
    """Ranges of addresses, each with the place where its bytes start."""

    def __init__(self, file: str, spans: Iterable[tuple[int, int]]) -> None:
        spans = list(spans)
        offsets = chunks.spans(size for _, size in spans)
        self._file = file
        self._runs = sorted((start, *place) for (start, _), place in zip(spans, offsets, strict=True))

    def split(self, wanted: range) -> Iterator[Segment | range]:
        """What is here as segments, and the gaps as ranges."""
        at = wanted.start
        first = max(0, bisect.bisect_right(self._runs, at, key=lambda run: run[0]) - 1)
        for start, offset, size in self._runs[first : bisect.bisect_left(self._runs, (wanted.stop,))]:
            low, high = max(at, start), min(wanted.stop, start + size)
            if low < high:
                yield from [range(at, low)] * (at < low)
                yield Segment(self._file, offset + low - start, high - low)
                at = high
        yield from [range(at, wanted.stop)] * (at < wanted.stop)

    def hold(self, wanted: range) -> bool:
        return all(isinstance(part, Segment) for part in self.split(wanted))


def current(process: KernelProcess) -> Catalog:
    """As the agent listed them, without those that running code has freed or moved since."""
    catalog, pid = process.arrays, process.host_pid()
    if not catalog.arrays or pid is None:
        return catalog

    def has_moved(array: Array) -> bool:
        return bool(array.pointer_at) and procfs.read_memory(pid, array.pointer_at, 8) != struct.pack(
            "Q", array.pointer
        )

    try:
        freed, why = procfs.read_memory(pid, catalog.freed_at, len(catalog.arrays)), "running code replaced it"
        gone = [is_freed or has_moved(array) for array, is_freed in zip(catalog.arrays, freed, strict=True)]
    except OSError:
        gone, why = [True] * len(catalog.arrays), "this host does not let the supervisor read the kernel's memory"
    kept = (array.lost(why) if lost else array for array, lost in zip(catalog.arrays, gone, strict=True))
    return dataclasses.replace(catalog, arrays=tuple(kept))


def extras(process: KernelProcess, blocks: Sequence[Span]) -> tuple[Span, ...]:
    """The smallest of the GPU arrays that are outside `blocks`. None overlaps another."""
    places, room, merged = _gpu_places(blocks), _EXTRA_BYTES, list[range]()
    outside = {array.addresses for array in current(process).arrays if array.gpu and not places.hold(array.addresses)}
    chosen = [addresses for addresses in sorted(outside, key=len) if (room := room - len(addresses)) >= 0]
    for addresses in sorted(chosen, key=lambda addresses: addresses.start):
        if merged and addresses.start < merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, addresses.stop))
        else:
            merged.append(addresses)
    return tuple(Span(addresses.start, len(addresses)) for addresses in merged)


def _gpu_places(spans: Sequence[Span]) -> _Places:
    """A child's take their room in the file, but lie beyond all of the kernel's addresses."""
    return _Places(stored_gpu.FILE, ((span.address + (span.owner << 64), span.size) for span in spans))


class Locator:
    """Made while the kernel is stopped and its images are still in `folder`."""

    def __init__(self, process: KernelProcess, folder: Path) -> None:
        self._catalog = current(process)
        self._gpu = _gpu_places(process.staged.blocks + process.staged.extras if process.staged else ())
        self._areas = list(procfs.mappings([process.host_pid() or 0])) if self._catalog.arrays else []
        self._pages = _dumped(pages.of_process(folder, process.pid))
        self._origins = process.origins
        anonymous = {area.inode for area in self._areas if area.path.startswith(_ANONYMOUS)}
        self._shared = {n: _dumped(found) for n in anonymous if (found := pages.of_shared_memory(folder, n))}

    def record(self, draft: Draft, files: Sequence[HeldFile]) -> None:
        kept = {(file.inode, file.path): file.kept for file in files if file.kept and file.mapped}
        located = tuple(self._locate(array, kept) for array in self._catalog.arrays)
        data = json.dumps(records.to_json(dataclasses.replace(self._catalog, arrays=located, freed_at=0))).encode()
        draft.add_bytes(array_index.FILE, data)

    def _locate(self, array: Array, kept: dict[tuple[int, str], str]) -> Array:
        segments: list[Segment] = []
        try:
            for part in (self._gpu if array.gpu else self._pages).split(array.addresses):
                if isinstance(part, range) and array.gpu:
                    raise _Missing(_WITH_THE_DRIVER)
                segments += self._undumped(part, kept) if isinstance(part, range) else [part]
        except _Missing as error:
            return array.lost(str(error))
        return dataclasses.replace(array, segments=tuple(segments))

    def _undumped(self, gap: range, kept: dict[tuple[int, str], str]) -> Iterator[Segment]:
        """CRIU leaves out the pages that were never written, and those that a file or shared memory holds."""
        at = gap.start
        for area in self._areas:
            low, high = max(at, area.start), min(gap.stop, area.end)
            if low >= high:
                continue
            yield from [Segment("", 0, low - at)] * (at < low)
            inside, at = range(area.offset + low - area.start, area.offset + high - area.start), high
            if copy := kept.get((area.identity()[1], self._origins.get(area.path, area.path))):
                yield Segment(copy, inside.start, len(inside))
            elif area.inode in self._shared and area.path.startswith(_ANONYMOUS):
                for part in self._shared[area.inode].split(inside):
                    yield Segment("", 0, len(part)) if isinstance(part, range) else part
            elif area.path.endswith(procfs.DELETED):
                raise _Missing("it is in shared memory or a deleted file, which CRIU stored in a layout of its own")
            else:
                raise _Missing(f"it is mapped from {area.path}, of which the snapshot has no copy")
        yield from [Segment("", 0, gap.stop - at)] * (at < gap.stop)


def _dumped(found: pages.Pages) -> _Places:
    return _Places(IMAGE_PREFIX + found[0], found[1])
