"""The temporary folder, or the store, is emptied under a kernel."""

import shutil

import pytest

from support import users
from support.api import failure, remember, route
from support.faults import Faults
from support.host import private_folders, wait_for

AT_WORK = """
import multiprocessing, os, subprocess, tempfile
pool, own, scratch = multiprocessing.get_context("fork").Pool(1), os.getpid(), tempfile.NamedTemporaryFile()
"""
WORKS = """
assert pool.apply(os.getppid) == os.getpid() == own == int(subprocess.getoutput("echo $PPID"))
with tempfile.NamedTemporaryFile() as new: assert "gpusnap-tmp" in new.name, new.name
"""


def empty(folder):
    for path in folder.iterdir():
        shutil.rmtree(path, ignore_errors=True)


@pytest.mark.parametrize("any_site", [*users.KINDS, "namespaced"], indirect=True)
def test_a_kernel_outlasts_a_cleaning_of_the_temporary_folder(any_site):
    site, faults = any_site, Faults(any_site)
    notebook = site.start().open("a.ipynb")
    unharmed = remember(notebook)
    notebook.run(AT_WORK)
    for life in ("first", "loaded"):
        empty(site.temp)
        notebook.run(f"%gpusnap save {life}")
        wait_for(lambda: notebook.server.request("GET", route(notebook))[0] == 200)
        for cell in (WORKS, f"%gpusnap load {life}", WORKS):
            notebook.run(cell)

    # While the supervisor has hung up on the kernel.
    with faults.stopped_at("keeping files", lambda: notebook.submit("%gpusnap save during")) as cell:
        empty(site.temp)
    notebook.wait(cell)
    for cell in (WORKS, "%gpusnap hibernate"):
        notebook.run(cell)
    empty(site.temp)
    notebook.run(WORKS)
    unharmed()
    notebook.close()
    wait_for(lambda: not [name for name in private_folders(site.temp) if "-run-" in name])


# The supervisor has made its new socket, and the kernel has yet to find it.
AS_IT_RECONNECTS = """
import pathlib, shutil, zmq
def connect(socket, address):
    zmq.Socket.connect = plain
    for path in pathlib.Path({!r}).iterdir(): shutil.rmtree(path, ignore_errors=True)
    return plain(socket, address)
plain, zmq.Socket.connect = zmq.Socket.connect, connect
"""


@pytest.mark.parametrize("any_site", [*users.KINDS, "namespaced"], indirect=True)
def test_a_cleaning_does_not_cut_off_a_kernel_that_is_being_reconnected(any_site):
    site = any_site
    notebook = site.start().open("a.ipynb")
    unharmed = remember(notebook)
    # The load brings the cleaner back, as it was saved too.
    for cell in ("{}%gpusnap save one", "%gpusnap load one", "{}%gpusnap save two", "{}%gpusnap hibernate"):
        notebook.run(cell.format(AS_IT_RECONNECTS.format(str(site.temp))), timeout=60)
        assert notebook.run("print(zmq.Socket.connect is plain)", timeout=60) == "True"
    unharmed()


def test_a_store_that_is_deleted_costs_only_a_hibernated_kernel_and_says_so(site):
    notebook = site.start("--GpuSnapApp.checkpoints=every-cell").open("a.ipynb")
    unharmed = remember(notebook)
    notebook.wait_for_checkpoint()
    site.store.root.rename(site.home / "deleted")  # at once, as old checkpoints may be being thinned
    for cell in ("x = 1", "x = 2", "%gpusnap undo", "%gpusnap save again", "%gpusnap load again", "%gpusnap hibernate"):
        notebook.run(cell)
    assert notebook.run("print(x)") == "1"
    unharmed()

    notebook.run("%gpusnap hibernate")
    shutil.rmtree(site.store.root)
    assert "has been deleted" in (error := failure(notebook, "x")) and "restart the kernel" in error
    notebook.server.call("POST", f"api/kernels/{notebook.kernel_id}/restart", {})
    assert notebook.run("print(1)") == "1"
