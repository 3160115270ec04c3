"""Where the GPU memory that the shim gives up waits: in host memory, on the disk, or for a save still on the GPU."""

from __future__ import annotations

import contextlib
import mmap
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from ..engine.cuda.fingerprints import OF_ZEROS, Fingerprints
from ..engine.cuda.held_memory import HeldMemory
from ..engine.cuda.shim_client import Span, pieces_of
from ..engine.linux import host, libc
from ..operation import Operation
from ..store import chunks
from ..store.chunks import Extent
from ..store.draft import Draft
from ..store.reader import Reader
from ..store.store import Store
from ..units import GIB, MIB
from . import stored_gpu
from .background import in_background
from .stored_gpu import FILE, StoredGpu

_FREED_AT_ONCE = 64 * MIB


class Staging:
    """`blocks` are given up and put back. `extras` stay with the driver, and are copied only for `extract`.

    It can `fill` every piece without what is `held`.
    """

    holds_its_own = False  # and not another kernel's, of which any piece may differ

    def __init__(self, blocks: tuple[Span, ...], extras: tuple[Span, ...], fingerprints: Fingerprints | None) -> None:
        self.blocks, self.extras = blocks, extras
        self.fingerprints = fingerprints  # of the blocks' pieces
        self.block_pieces = pieces_of(blocks)
        self.pieces = self.block_pieces + pieces_of(extras)
        self.block_bytes = sum(block.size for block in blocks)
        self.zero = [False] * len(self.pieces)
        self.held = HeldMemory()

    @property
    def host_bytes(self) -> int:
        return 0

    @property
    def data_bytes(self) -> int:
        return sum(piece.size for piece, zero in zip(self.pieces, self.zero, strict=True) if not zero)

    def fill(self, number: int, place: memoryview) -> None:
        raise NotImplementedError

    def storing(self, draft: Draft) -> contextlib.AbstractContextManager[Callable[[Operation], None]]:
        """Entered while it is off the GPU. Gives a function that puts it in `draft`, also after `close`."""
        raise NotImplementedError

    def require_spare(self) -> None:
        """Raises if what is held turns out to be the only good copy."""

    def leave_the_gpu(self) -> None:
        self.require_spare()
        self.held.close()

    def close(self) -> None:
        self.held.close()


class InSnapshot(Staging):
    def __init__(self, reader: Reader, blocks: tuple[Span, ...]) -> None:
        super().__init__(blocks, (), stored_gpu.read_fingerprints(reader))
        self._reader = reader
        self._extents = reader.files[FILE]
        self.zero = [name == chunks.ZERO for name, _ in self._extents[: len(self.pieces)]]

    def fill(self, number: int, place: memoryview) -> None:
        self._reader.read(self._extents[number], place)


class FromKernel(Staging):
    """It closes `earlier`."""

    holds_its_own = True

    def __init__(
        self,
        blocks: tuple[Span, ...],
        extras: tuple[Span, ...],
        fingerprints: Fingerprints | None,
        earlier: StoredGpu | None,
    ) -> None:
        super().__init__(blocks, extras, fingerprints)
        self._earlier = earlier
        self._unchanged: dict[int, Extent] = {}  # the pieces that `earlier` has
        self._is_verified = False
        self._copies: _InMemory | _OnDisk = _InMemory({})
        self._users, self._counting = 1, threading.Lock()
        for number, value in enumerate(fingerprints.values if fingerprints else ()):
            self.zero[number] = value == OF_ZEROS
            if earlier and (extent := earlier.find(value, self.pieces[number].size)):
                self._unchanged[number] = extent

    @property
    def host_bytes(self) -> int:
        return self._copies.host_bytes

    def new_bytes(self, store: Store) -> int:
        """Those that it would add there."""
        shared = self._unchanged.values() if self._earlier and self._earlier.pool == store.pool else ()
        return self.data_bytes - sum(length for _, length in shared)

    def make_room(self, store: Store, unasked: bool) -> list[int]:
        """Returns the pieces to `take`. An unchanged one too, unless it is held: no live kernel depends on old chunks.

        The memory stays taken while the kernel runs on, so what is `unasked` leaves most of it free.
        """
        held = set(pieces_of(tuple(block for block in self.blocks if block in self.held)))
        sizes = {
            number: piece.size
            for number, piece in enumerate(self.pieces)
            if not self.zero[number] and not (number in self._unchanged and piece in held)
        }
        size = sum(sizes.values())
        is_tight = (3 * size if unasked else size * 5 // 4) + GIB > host.available_memory()
        if is_tight and self.new_bytes(store) + GIB < store.free_bytes():
            self._copies = _OnDisk(store)
        else:
            host.require_memory(size, "Moving the kernel off the GPU")
            self._copies = _InMemory(sizes)
        return list(sizes)

    def take(self, number: int, data: memoryview) -> None:
        self.zero[number] = chunks.is_zero(data)
        if not self.zero[number]:
            self._copies.take(number, data)

    def fill(self, number: int, place: memoryview) -> None:
        if self._earlier and number not in self._copies:
            self._earlier.read(self._unchanged[number], place)
        else:
            self._copies.fill(number, place)

    def require_spare(self) -> None:
        if self._earlier and not self._is_verified:
            needed = [(extent,) for number, extent in self._unchanged.items() if number not in self._copies]
            chunks.in_parallel(self._earlier.read, needed)
        self._is_verified = True

    @contextlib.contextmanager
    def storing(self, draft: Draft) -> Iterator[Callable[[Operation], None]]:
        def unread(number: int) -> Extent | None:
            if self.zero[number]:
                return chunks.ZERO, self.pieces[number].size
            extent = self._unchanged.get(number)
            return extent if self._earlier and extent and self._earlier.link_in(draft, extent) else None

        def put(number: int, operation: Operation) -> Extent:
            operation.advance(self.pieces[number].size)
            if self._earlier and number in self._unchanged:
                return self._earlier.put_in(draft, self._unchanged[number])
            return self._copies.put_in(draft, number)

        def store(operation: Operation) -> None:
            with using:
                # In this thread alone: many would keep Python's lock from the one that the kernel is waiting for.
                known = [unread(number) for number in range(len(self.pieces))]
                operation.advance(sum(extent[1] for extent in known if extent))
                rest = iter(chunks.in_parallel(put, [(n, operation) for n, extent in enumerate(known) if not extent]))
                draft.add_extents(FILE, [extent or next(rest) for extent in known])
                if self.fingerprints:
                    stored_gpu.write_fingerprints(draft, self.fingerprints)

        with contextlib.ExitStack() as using:
            self._count(1)
            using.callback(self._count, -1)
            yield store

    def close(self) -> None:
        super().close()
        self._count(-1)

    def _count(self, users: int) -> None:
        with self._counting:
            self._users += users
            if self._users:
                return
        self._copies.close()
        if self._earlier:
            self._earlier.close()


class _InMemory:
    """In the supervisor, where no dump sees it."""

    def __init__(self, sizes: Mapping[int, int]) -> None:
        self._places = dict(zip(sizes, chunks.spans(sizes.values()), strict=True))
        self._taken: set[int] = set()
        self._memory = mmap.mmap(-1, max(1, sum(sizes.values())), mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE)  # page faults are most of the cost

    def __contains__(self, number: int) -> bool:
        return number in self._taken

    @property
    def host_bytes(self) -> int:
        return sum(self._places[number][1] for number in self._taken.copy())

    def take(self, number: int, data: memoryview) -> None:
        libc.copy(self._piece(number), data)
        self._taken.add(number)

    def fill(self, number: int, place: memoryview) -> None:
        libc.copy(place, self._piece(number))

    def put_in(self, draft: Draft, number: int) -> Extent:
        return draft.put(self._piece(number))

    def _piece(self, number: int) -> memoryview:
        offset, length = self._places[number]
        return memoryview(self._memory)[offset : offset + length]

    def close(self) -> None:
        memory = self.__dict__.pop("_memory")

        def free() -> None:
            """In steps: while gigabytes are unmapped at once, no other thread can map any."""
            for start in range(0, len(memory), _FREED_AT_ONCE):
                memory.madvise(mmap.MADV_DONTNEED, start, _FREED_AT_ONCE)
                time.sleep(0)

        in_background(free)


class _OnDisk:
    """In a draft of its own, not in the save's: if that save fails, the kernel still needs it."""

    host_bytes = 0

    def __init__(self, store: Store) -> None:
        self._open = contextlib.ExitStack()
        self._draft = self._open.enter_context(store.draft())
        self._extents: dict[int, Extent] = {}

    def __contains__(self, number: int) -> bool:
        return number in self._extents

    def take(self, number: int, data: memoryview) -> None:
        self._extents[number] = self._draft.put(data)

    def fill(self, number: int, place: memoryview) -> None:
        self._draft.read(self._extents[number], place)

    def put_in(self, draft: Draft, number: int) -> Extent:
        return draft.take_over(self._extents[number], self._draft)

    def close(self) -> None:
        self._open.close()
