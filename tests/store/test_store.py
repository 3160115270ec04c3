import contextlib
import multiprocessing
import os
import stat
import subprocess
import sys

import pytest

from jupyter_gpusnap.engine.isolation import keeper
from jupyter_gpusnap.errors import GpuSnapError
from jupyter_gpusnap.store import manifest
from jupyter_gpusnap.store.chunks import CHUNK_BYTES
from jupyter_gpusnap.store.store import Store

from support import users
from support.stored import folder_of, get, put

MS_REMOUNT = 32


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def test_equal_chunks_are_stored_once_and_zeros_not_at_all(store):
    data = os.urandom(CHUNK_BYTES) + bytes(CHUNK_BYTES) + b"end"
    first, second = put(store, "a", data), put(store, "b", data + b"!")
    assert (first.added_bytes, second.added_bytes) == (CHUNK_BYTES + 3, 4)
    store.remove(["a"])
    assert get(store, "b") == data + b"!"
    store.remove(["b"])
    assert [path.name for path in store.root.rglob("*") if path.is_file()] == ["lock"]


def test_everything_is_private(store):
    put(store, "a")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (store.root, *store.root.rglob("*"))} == {0o700, 0o600}


def test_any_damaged_byte_is_found(store):
    snapshot = put(store, "a", b"some bytes")
    files = [path for path in folder_of(store, snapshot.name).rglob("*") if path.is_file()]
    assert len(files) == 4
    for path in files:
        whole = path.read_bytes()
        flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole)))
        for damaged in (*flipped, whole[:-1], whole + b" ") if whole else ():
            path.write_bytes(damaged)
            (entry,) = store.entries()
            with pytest.raises(GpuSnapError), contextlib.closing(store.open(entry.name)) as reader:
                reader.verify()
        path.write_bytes(whole)
    assert get(store, "a") == b"some bytes"


def test_a_rotten_chunk_is_not_passed_on_to_a_new_snapshot(store):
    put(store, "a", b"shared")
    next((store.root / "chunks").iterdir()).write_bytes(b"rotten")
    put(store, "b", b"shared")
    assert get(store, "b") == b"shared"


def test_a_snapshot_that_cannot_be_read_is_not_listed_or_replaced_but_can_be_removed(store):
    path = folder_of(store, put(store, "a").name) / "manifest.json"
    path.write_bytes(manifest.encode({"name": "a", "format": manifest.FORMAT + 1}))
    store.sweep()
    assert store.snapshots() == []
    with pytest.raises(GpuSnapError, match="cannot read"):
        put(store, "a")
    store.remove(["a"])
    assert store.entries() == []


def test_a_store_in_a_folder_with_a_users_files_leaves_them_alone(store):
    mine = [store.root / name / "thesis" / "draft" for name in ("work", "chunks", "logs", "snapshots")]
    for path in mine:
        path.parent.mkdir(parents=True, mode=0o755)
        path.write_text("mine")
    put(store, "a")
    store.remove(["a"])
    store.sweep()
    assert [path.read_text() for path in mine] == ["mine"] * 4


def test_names_are_text_and_accents_have_one_spelling(store):
    name = manifest.clean_name("e\u0301 👩\u200d🔬 .. \\ $(x)")
    put(store, name)
    assert store.get("é 👩\u200d🔬 .. \\ $(x)") == store.get("e\u0301 👩\u200d🔬 .. \\ $(x)")


def churn(root, worker):
    store = Store(root)
    for number in range(25):
        put(store, "shared", b"same" * 999, force=True)
        put(store, f"own-{worker}", b"same" * 999 + bytes([number]))
        assert get(store, "shared") == b"same" * 999
        store.remove([f"own-{worker}"])
        store.sweep()


def test_several_processes_share_a_store(store):
    workers = [multiprocessing.get_context("fork").Process(target=churn, args=(store.root, n)) for n in range(3)]
    for worker in workers:
        worker.start()
    assert [worker.join() or worker.exitcode for worker in workers] == [0] * 3
    assert [snapshot.name for snapshot in store.snapshots()] == ["shared"]


def test_a_store_on_a_read_only_disk_can_be_listed_and_verified(store):
    def read_only():
        keeper.call("unshare", keeper.CLONE_NEWNS) if users.AM_ROOT else users.enter_own_namespaces()
        keeper.mount("none", "/", None, keeper.MS_REC | keeper.MS_SLAVE)
        keeper.mount(str(store.root), str(store.root), None, keeper.MS_BIND)
        kept = os.statvfs(store.root).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        keeper.mount("none", str(store.root), None, keeper.MS_BIND | MS_REMOUNT | os.ST_RDONLY | kept)

    def command(*words):
        argv, env = [sys.executable, "-m", "jupyter_gpusnap.cli.main", *words], {"JUPYTER_GPUSNAP_DIR": str(store.root)}
        return subprocess.run(argv, env=os.environ | env, preexec_fn=read_only, capture_output=True, text=True)

    put(store, "kept", b"1")
    assert "kept" in command("list").stdout and command("verify").stdout.split() == ["ok", "'kept'"]
    assert "on a disk that is read-only" in command("rm", "kept").stderr


def test_a_removal_that_waits_for_a_reader_spares_a_save_that_takes_the_name_meanwhile(store, monkeypatch):
    put(store, "a", b"old")
    reader = store.open("a")

    def save_again(_):
        monkeypatch.undo()
        put(store, "a", b"new")
        reader.close()

    monkeypatch.setattr("time.sleep", save_again)
    with pytest.raises(GpuSnapError, match="nothing was removed"):
        store.remove(["a"])
    assert (get(store, "a"), get(store, "a~previous")) == (b"new", b"old")
