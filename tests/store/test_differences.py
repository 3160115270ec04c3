"""A save stores only what has changed, and misses nothing."""

import contextlib
import json
import os
import random
from pathlib import Path

import pytest

from jupyter_gpusnap.errors import GpuSnapError
from jupyter_gpusnap.operation import Operation
from jupyter_gpusnap.store import chunks, hints
from jupyter_gpusnap.store.credentials import detection
from jupyter_gpusnap.store.manifest import Snapshot
from jupyter_gpusnap.units import MIB

from support.stored import changed, data_files, fill_memory, folder_of, get, index_of, put_memory

PAGE = 4096
DATA = random.Random(0).randbytes(MIB + 9 * PAGE)
TOKEN = "hf_Zq3VxW8kLm2PbN7tRy5CdJ9sGh4FeA6u"


def mutated(data, rng):
    at, page = rng.randrange(len(data)), rng.randrange(len(data) // PAGE) * PAGE
    size = rng.choice([1, 127, 129, PAGE, 9 * PAGE])
    return rng.choice(
        [
            lambda: changed(data, at),
            lambda: changed(data, 0, len(data) - 1),
            lambda: changed(data, *range(at % 999, len(data), 5000)),
            lambda: data[:at] + rng.randbytes(size) + data[at + size :],
            lambda: data[:at] + bytes(size) + data[at + size :],
            lambda: data[:page] + rng.randbytes(PAGE) + data[page:],
            lambda: data[:page] + data[page + PAGE :],
            lambda: data[:page] + data[:PAGE] + data[page:],
            lambda: data[: -rng.choice([1, 127, PAGE])],
            lambda: data,
        ]
    )()


def test_every_change_is_kept_at_a_bounded_cost_whatever_is_removed(here):
    rng, data, kept, saves = random.Random(1), DATA[: 64 * PAGE], {}, []
    for number in range(150):
        saves.append(put_memory(here, str(number), data))
        kept[str(number)] = data
        if len(kept) > 3:
            here.remove([gone := rng.choice(list(kept)[:-1])])
            del kept[gone]
        assert {name: get(here, name) for name in kept} == kept
        held = [path.stat().st_size for path in (folder_of(here, str(number)) / "chunks").iterdir()]
        assert len(held) <= 2 and sum(held) < 1.6 * len(data)
        data = mutated(data, rng)
    assert {each.format for each in saves[1:]} == {1, 3}  # now and then, a new base
    assert sum(each.added_bytes for each in saves) < sum(each.size_bytes for each in saves) / 3
    here.remove(list(kept))
    assert data_files(here) == []


@pytest.mark.parametrize("filler", [bytes(PAGE), b"x" * PAGE], ids=["zeros", "a pattern"])
def test_a_run_of_equal_pages_costs_one_move(here, filler):
    """The driver's copy of a CUDA context is mostly such runs, and lies elsewhere at each save."""
    put_memory(here, "a", DATA[: 8 * PAGE] + filler * 200)
    moved = filler * 100 + DATA[: 8 * PAGE] + filler * 100
    assert put_memory(here, "b", moved).added_bytes < 64 and get(here, "b") == moved


def test_pages_that_have_been_cleared_cost_no_bytes(here):
    put_memory(here, "a", DATA[:MIB])
    cleared = DATA[: 50 * PAGE] + bytes(50 * PAGE) + DATA[100 * PAGE : MIB]
    assert put_memory(here, "b", cleared).added_bytes < 64 and get(here, "b") == cleared


def test_added_bytes_are_those_of_its_new_chunks(here):
    put_memory(here, "a", DATA)
    for data in (changed(DATA, 3), changed(DATA, 3), DATA, os.urandom(len(DATA))):
        before = {path.name for path in here.pool.iterdir()}
        saved = put_memory(here, os.urandom(4).hex(), data)
        assert saved.added_bytes == sum(path.stat().st_size for path in here.pool.iterdir() if path.name not in before)
        assert saved.size_bytes == len(data)


def test_damage_to_a_base_a_patch_or_the_hints_is_found_and_not_passed_on(here):
    data = changed(DATA[: 8 * PAGE], 0)
    for number in range(4):
        put_memory(here, "first", DATA[: 8 * PAGE]), put_memory(here, "a", data)
        patch, base = sorted((folder_of(here, "a") / "chunks").iterdir(), key=lambda path: path.stat().st_size)
        # The first byte of the base is under the patch.
        path, at = [(base, 0), (base, -1), (patch, -1), (folder_of(here, "a") / "hints", 60)][number]
        path.write_bytes(changed(path.read_bytes(), at))
        put_memory(here, "b", data)
        with contextlib.closing(here.open("a")) as old, contextlib.closing(here.open("b")) as new:
            with contextlib.nullcontext() if path.name == "hints" else pytest.raises(GpuSnapError, match="damaged"):
                old.verify()
            new.verify()
        assert get(here, "b") == data
        here.remove(["first", "a", "b"])


@pytest.mark.parametrize("way", ["file", "remote"])
def test_what_leaves_has_neither_credentials_nor_bytes_of_an_earlier_state(cli, here, there, way, monkeypatch):
    def save(name, data):
        with here.draft() as draft:
            here.follow(draft)
            fill_memory(draft, data)
            found = draft.locate(detection.known([{"HF_TOKEN": TOKEN}]), Operation())
            return here.commit(draft, Snapshot(name), {}, False).format, list(found)

    # It comes to lie across two pieces, of which the second has been searched before, and has not changed.
    without = DATA[: MIB - 20] + b"an earlier secret..." + TOKEN[20:].encode() + DATA[MIB + 15 :]
    data = without[: MIB - 20] + TOKEN[:20].encode() + without[MIB:]
    assert [save("a", without), save("b", data), save("c", data)] == [(1, []), (3, [TOKEN]), (3, [TOKEN])]

    stored, bring = index_of(here, "b"), ("import", "out") if way == "file" else ("pull", "b", "out")
    assert cli(here, "export" if way == "file" else "push", "b", "out").code == 0
    sent = b"".join(path.read_bytes() for path in (Path("out"), *Path("out").rglob("*")) if path.is_file())
    assert TOKEN[:20].encode() not in sent and b"an earlier secret" not in sent
    assert cli(there, *bring, "--trust").code == cli(there, "verify").code == 0
    with contextlib.closing(there.open("b")) as reader:
        assert TOKEN.encode() not in get(there, "b") and reader.snapshot.format == 2
        reader.refill(detection.known([{"HF_TOKEN": TOKEN}]))
        assert b"".join(reader.read_range("data", 0, len(data))) == data
    assert cli(here, *bring, "--trust").code == 0 and index_of(here, "b") == stored


def test_a_library_is_read_again_only_if_it_may_have_changed_or_its_copy_is_damaged(here, tmp_path, monkeypatch):
    def save():
        """Whether it was read."""
        reads.clear()
        saved = put_memory(here, os.urandom(4).hex(), b"", libraries=[library], lineage=os.urandom(4).hex())
        was_read = bool(reads)
        with contextlib.closing(here.open(saved.name)) as reader:
            assert b"".join(reader.read_range(library.name, 0, MIB)) == library.read_bytes()
        return was_read

    reads, read_at = [], chunks.read_at
    monkeypatch.setattr(chunks, "read_at", lambda *args: reads.append(args) or read_at(*args))
    (library := tmp_path / "lib.so").write_bytes(b"first")
    monkeypatch.setattr(hints, "_SETTLED_NS", 10**15)
    assert [save(), save()] == [True, True]  # it has just been written
    monkeypatch.setattr(hints, "_SETTLED_NS", 0)
    assert [save(), save()] == [True, False]

    before = library.stat()
    while library.stat().st_ctime_ns == before.st_ctime_ns:
        library.write_bytes(b"other")
        os.utime(library, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [save(), save()] == [True, False]

    newest = here.snapshots()[0].name
    (folder_of(here, newest) / "chunks" / json.loads(index_of(here, newest)[1])["files"]["lib.so"][0][0]).write_text(
        "rot!!"
    )
    with contextlib.closing(here.open(newest)) as reader, pytest.raises(GpuSnapError, match="damaged"):
        reader.verify()
    assert [save(), save()] == [True, False]
