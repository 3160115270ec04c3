"""Which snapshots stay, and which one a name or a notebook means, with real kernels."""

import json
import time

import pytest

from jupyter_gpusnap.cli.scratch_server import Notebook
from jupyter_gpusnap.errors import GpuSnapError

from support.api import failure, post, remember, state
from support.host import alive, supervisor_of, wait_for
from support.stored import put


def listed(server, notebook=None):
    return server.call("GET", "api/gpusnap/snapshots" + (f"?notebook={notebook}" if notebook else ""))


def terminate(notebook):
    """Its kernel is saved as at a server's stop, and the server starts another."""
    supervisor = supervisor_of(notebook)
    supervisor.terminate()
    wait_for(lambda: not alive(supervisor))
    notebook.close()


@pytest.mark.parametrize(("limit", "later_kernels"), [("100GB", 3), ("1MB", 1)])
def test_empty_kernels_neither_evict_work_nor_hide_it(site, limit, later_kernels):
    server = site.start(f"--GpuSnapApp.store_limit={limit}", save_on_exit=True)
    unchanged = remember(notebook := server.open("a.ipynb"))
    terminate(notebook)
    (model,) = site.names()
    for _ in range(later_kernels):
        (notebook := server.open("a.ipynb")).run("1+1")
        terminate(notebook)
    found = listed(server, "a.ipynb")
    assert len(found) == (2 if limit == "1MB" else 4)
    assert [each["name"] for each in found if each["preferred"]] == [model]
    notebook = server.open("a.ipynb")
    assert "holds less work" in notebook.run("%gpusnap load")
    unchanged(notebook)


def test_two_kernels_without_a_notebook_that_load_one_snapshot_are_two(site):
    server = site.start(save_on_exit=True)
    kernels = []
    for path in "ab":
        session = {"path": path, "type": "console", "kernel": {"name": "python3"}}
        kernels.append(Notebook(server, server.call("POST", "api/sessions", session)))
    kernels[0].run("x = 1\n%gpusnap save start")
    for kernel in kernels:
        kernel.run("%gpusnap load start\nx += 1")
    for kernel in kernels:
        terminate(kernel)
    assert [(each["notebook"], each["reason"]) for each in listed(server)] == [(None, "exit")] * 2 + [(None, "user")]


def test_periodic_saves(site):
    def timers():
        return [each.name for each in site.store.snapshots() if each.reason == "timer"]

    def change(code):
        """Returns once that has been saved, and three ticks have saved nothing more."""
        before = timers()[:1]
        notebook.run(code)
        wait_for(lambda: timers()[:1] != before)
        wait_for(lambda: (timers(), time.sleep(1.6), state(notebook)["state"]) == (timers(), None, "running"), 60)

    notebook = site.start().open("a.ipynb")
    unchanged = remember(notebook)
    change("%gpusnap auto 0.1 --keep 3")
    good = timers()[0]
    change("secret = 'ruined'")
    assert good in timers()

    # The snapshot brings its timer along, and stays, however many follow. A thread that mostly sleeps is a change.
    notebook.close()
    notebook = notebook.server.open("a.ipynb")
    notebook.run(f"%gpusnap load {good}")
    unchanged(notebook)
    seen = set(earlier := timers())
    notebook.run("import threading; threading.Thread(target=lambda: threading.Event().wait(), daemon=True).start()")
    wait_for(lambda: seen.update(timers()) or len(seen) >= len(earlier) + 5, 90)

    # Turned off during a save, which ends all the same.
    wait_for(lambda: state(notebook)["state"] == "saving")
    post(notebook, "auto", every="off")
    notebook.run("%gpusnap check")
    cells = [each.cells for each in site.store.snapshots()]
    assert good in timers() and cells.count(cells[0]) == 3
    notebook.run(f"%gpusnap load {good}")
    assert state(notebook)["auto"] is None


def test_periodic_saves_go_on_after_a_restart(notebook, server):
    for every, expected in (("1h", {"seconds": 3600, "keep": 5}), ("off", None)):
        notebook.run(f"%gpusnap auto {every} --keep 5")
        server.call("POST", f"api/kernels/{notebook.kernel_id}/restart", {})
        assert state(notebook)["auto"] == expected
        notebook.connect()


def test_a_name_that_is_saved_again_keeps_its_previous_version(notebook, server):
    unchanged = remember(notebook)
    assert post(notebook, "snapshot", name="good")["replaced"] is False
    assert "no previous version" in failure(notebook, "%gpusnap load good --previous")
    assert "replaced" in notebook.run("secret = 'ruined'\n%gpusnap save good")
    notebook.run("%gpusnap load good --previous")
    unchanged()

    assert "Pinned" in notebook.run("%gpusnap pin good\n%gpusnap rename good 'so so'")
    assert "[pinned]" in notebook.run("%gpusnap list") and "Unpinned" in notebook.run("%gpusnap unpin 'so so'")
    assert server.call("POST", "api/gpusnap/snapshots/so%20so/rename", {"name": "fine"})["has_previous"]
    assert server.call("POST", "api/gpusnap/snapshots/fine/pin")["pinned"]
    assert post(notebook, "snapshot", name="fine")["replaced"]
    post(notebook, "restore", name="fine", previous=True)
    assert notebook.run("print(secret)") == "ruined"


def test_a_removal_says_what_becomes_of_the_previous_version(site):
    notebook = site.start().open("a.ipynb")
    notebook.run("%gpusnap save a\n%gpusnap save a\n%gpusnap save b\n%gpusnap pin b\n%gpusnap save b")
    planned, done = (notebook.run(f"%gpusnap rm a b {flag}") for flag in ("--dry-run", ""))
    (kept,) = site.names()
    assert done == f"Removed 'a', 'b', 'a~previous'. Pinned, and so kept: {kept!r}."
    assert planned == done.replace("Removed", "Would remove")


def test_a_new_notebook_inherits_nothing_from_a_deleted_one(server, shared_site):
    def new():
        assert server.call("POST", "api/contents", {"type": "notebook"})["path"] == "Untitled.ipynb"

    path = shared_site.root / "Untitled.ipynb"
    new()
    listed(server)  # which waits until the store has heard of it
    ways = {"in-jupyter": lambda: server.call("DELETE", f"api/contents/{path.name}"), "rm": path.unlink}
    for name, delete in ways.items():
        put(shared_site.store, name, notebook=str(path))
        assert [each["name"] for each in listed(server, path.name)] == [name]
        delete(), new()
        assert listed(server, path.name) == []
    server.call("PATCH", f"api/contents/{path.name}", {"path": "named.ipynb"})
    deleted = [(each["name"], each["notebook"]) for each in listed(server) if each["notebook_deleted"]]
    assert deleted == [("rm", path.name), ("in-jupyter", path.name)]
    with pytest.raises(GpuSnapError, match="deleted notebook"):
        put(shared_site.store, "rm", notebook=str(path))


def test_a_notebook_in_a_linked_folder_is_one_by_either_path(server, shared_site):
    (real := shared_site.home / "elsewhere").mkdir()
    (shared_site.root / "link").symlink_to(real)
    notebook = server.open("link/a.ipynb")
    assert post(notebook, "snapshot", name="linked")["notebook"] == "link/a.ipynb"
    notebook.close()
    put(shared_site.store, "direct", notebook=str(real / "a.ipynb"))
    found = json.loads(shared_site.cli("list", "--notebook", "link/a.ipynb", "--json").stdout)
    assert [each["name"] for each in found] == [each["name"] for each in listed(server, "link/a.ipynb")]
    assert len(found) == 2
