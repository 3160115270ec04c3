"""Two machines that share a disk. Each is a FUSE mount of one folder: `flock` does not reach from one to the other, and
a deleted file stays under another name while it is open, as on NFS."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from jupyter_gpusnap import locks
from jupyter_gpusnap.errors import GpuSnapError
from jupyter_gpusnap.store.manifest import Snapshot
from jupyter_gpusnap.store.store import Store

from support.host import alive, private_folders, processes_of, send, wait_for
from support.stored import fill, get, put


@pytest.fixture
def nodes(site):
    disk, nodes = site.home / "disk", [site.home / "a", site.home / "b"]
    (disk / "tmp").mkdir(parents=True)
    options = "attr_timeout=0,entry_timeout=0,negative_timeout=0"
    with contextlib.ExitStack() as mounts:
        for node in nodes:
            node.mkdir()
            subprocess.run(["bindfs", "--no-allow-other", "-o", options, disk, node], check=True)
            mounts.callback(subprocess.run, ["fusermount", "-uz", node], check=True)
        yield nodes


def pass_time(folder, seconds):
    for path in Path(folder).rglob("*"):
        os.utime(path, (then := time.time() - seconds, then), follow_symlinks=False)


def test_a_kernels_folders_outlast_another_machines_sweep_until_it_is_long_dead(site, nodes):
    first, second = ({"JUPYTER_GPUSNAP_DIR": str(node / "store"), "TMPDIR": str(node / "tmp")} for node in nodes)
    temp, work = nodes[1] / "tmp", nodes[1] / "store" / "work"
    server = site.start(env=first)
    notebook = server.open("a.ipynb")
    notebook.run("import tempfile; x = 42\n%gpusnap save one")
    notebook.run("%gpusnap load one"), notebook.run("%gpusnap load one")
    before = private_folders(temp), os.listdir(work)
    assert list(map(len, before)) == [2, 1]

    def swept_after(seconds):
        pass_time(site.home / "disk", seconds)
        assert site.cli("prune", env=second).returncode == 0
        return private_folders(temp), os.listdir(work)

    assert swept_after(3600) == before
    assert notebook.run("tempfile.TemporaryFile().close(); print(x)") == "42"

    doomed = [psutil.Process(server.process.pid), *processes_of(server)]
    send(doomed, signal.SIGSTOP), send(doomed)  # as when the power fails
    wait_for(lambda: not any(map(alive, doomed)))
    assert swept_after(locks.FOR_DELETING + 60) == ([], [])


def test_what_one_machine_writes_or_reads_is_not_removed_by_another(nodes, monkeypatch):
    monkeypatch.setattr("jupyter_gpusnap.store.store._READER_PATIENCE", 0.3)
    ours, theirs = (Store(node / "store") for node in nodes)
    put(ours, "read", b"old", reason="timer")
    with ours.draft() as draft, contextlib.closing(ours.open("read")) as reader:
        fill(draft, b"old")
        pass_time(ours.root, 2 * locks.FOR_DELETING)
        for lock in locks._renewer.held.copy():
            lock.renew()
        with pytest.raises(GpuSnapError, match="in use"):
            theirs.remove(["read"])
        assert theirs.remove_unasked(lambda snapshots: snapshots) == []
        put(theirs, "other", b"old"), theirs.remove(["other"]), theirs.sweep()
        reader.verify()
        ours.commit(draft, Snapshot("written"), {}, force=False)
    assert get(theirs, "written") == b"old"
    theirs.remove(["read", "written"])
    assert [path.name for path in theirs.root.glob("*/*")] == ["lock"]


def count(store, counter):
    for _ in range(15):
        with store.locked():
            seen = int(counter.read_text())
            time.sleep(0.002)
            counter.write_text(str(seen + 1))


@pytest.mark.parametrize("has_flock", [True, False])
def test_one_machine_at_a_time_changes_the_list_and_a_dead_one_is_passed(nodes, tmp_path, monkeypatch, has_flock):
    def no_flock(*_):
        raise OSError(38, "Function not implemented")

    if not has_flock:
        monkeypatch.setattr("fcntl.flock", no_flock)
    stores, counter = [Store(node / "store") for node in nodes], tmp_path / "counter"
    counter.write_text("0")
    put(stores[0], "a")
    (stores[0].root / "snapshots" / f"{locks.MARK}gone-0").touch()
    pass_time(stores[0].root, locks.FOR_WAITING + 1)
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=count, args=(store, counter)) for store in stores * 2]
    for worker in workers:
        worker.start()
    wait_for(lambda: all(worker.exitcode == 0 for worker in workers))
    assert counter.read_text() == "60"
