"""Undo, redo and history, with a checkpoint after each cell."""

from support.api import NO_TIPS, failure, post, route, run_all, start_cell, state
from support.checkpoints import history, settled
from support.faults import hurry_checkpoints

WARM = f"""
{NO_TIPS}
import itertools, os, queue, random, subprocess, threading
random.seed(1); numbers, weights, inbox, total = itertools.count(), [1.0] * 3, queue.Queue(), []
batches = (n * n for n in itertools.count())
def add_up():
    while True: total.append(inbox.get()); inbox.task_done()
threading.Thread(target=add_up, daemon=True).start()
for name in ("old.txt", "read.txt"): open(name, "w").close()
log = open("log.txt", "a")
"""
STEP = "inbox.put(next(batches)); inbox.join(); print(random.random(), next(numbers), weights, total)"
WRECK = """weights[0] = float("nan")
open("out.txt", "w").close(); os.remove("old.txt"); print(1, file=log, flush=True); open("read.txt", "r+").close()
open("gone.tmp", "w").close(); os.remove("gone.tmp"); subprocess.run("echo > child.txt", shell=True)
"""


def test_undo_brings_back_the_whole_state_and_says_what_it_undid(any_site):
    notebook = any_site.start("--GpuSnapApp.checkpoints=Every_Cell").open("a.ipynb")
    notebook.run(WARM)
    assert "no checkpoint from before the last cell" in failure(notebook, "%gpusnap undo")
    expected = notebook.run(STEP)
    assert "Undid 1 cell in" in (text := notebook.run("%gpusnap undo")) and "[3] `inbox.put(" in text
    assert "files" not in text

    wreck = notebook.submit(WRECK + STEP)
    assert "nan" in notebook.wait(wreck).text
    notebook.run("%gpusnap status")  # it does not count as a cell
    undone = post(notebook, "undo")
    assert [cell["cell_id"] for cell in undone["cells"]] == [f"cell-{wreck}"]
    assert undone["files"] == [str(any_site.root / f"{name}.txt") for name in ("child", "log", "old", "out")]
    assert f"cell-{wreck}" in [cell["cell_id"] for cell in undone["undone_cells"]]
    assert (any_site.root / "out.txt").exists() and notebook.run(STEP) == expected
    assert any_site.names() == []

    notebook.run("print(2, file=log, flush=True); open('last.txt', 'w').close()")
    said, note = notebook.run("%gpusnap undo --files rollback").splitlines()[-2:]
    assert said.endswith(f"stay as it left them: {any_site.root}/last.txt.") and "log.txt has been put back" in note


def test_no_branch_is_lost_and_a_load_can_be_taken_back(notebook):
    cells = ["%gpusnap checkpoints every-cell", "x = 'a'", "x += 'b'", "x += 'c'", "%gpusnap undo 2\nprint(x)"]
    assert run_all(notebook, *cells)[-1].text.endswith("\na\n")
    count = len(settled(notebook))
    assert "Redid 2 cells" in notebook.run("%gpusnap redo") and len(settled(notebook)) == count  # none is taken twice
    assert not {"x += 'b'", "x += 'c'"} & {cell["first_line"] for cell in state(notebook)["undone_cells"]}
    assert "nothing to redo" in failure(notebook, "%gpusnap redo")

    notebook.run("%gpusnap load --cell 4")
    assert notebook.run("x += 'd'; print(x)") == "abd"
    listed = {each["first_line"]: each for each in settled(notebook)}
    assert [listed[f"x += '{letter}'"]["in_effect"] for letter in "bc"] == [True, False]
    assert listed["x += 'c'"]["changed"] == "changed x='abc'" and listed["x += 'c'"]["execution_count"] == 5
    assert "x += 'c'" in notebook.run("%gpusnap history")
    assert "no checkpoint from right after cell [77]" in failure(notebook, "%gpusnap load --cell 77")

    # Without a name, it is the snapshot that is loaded, and not the checkpoint of what came after it.
    for cell in ("%gpusnap save good-branch", "%gpusnap checkpoints auto", "x = 'unsaved'\n%gpusnap load"):
        notebook.run(cell)
    assert notebook.run("%gpusnap undo\nprint(x)").endswith("\nunsaved")
    other_branch = listed["x += 'c'"]["name"]
    assert notebook.run(f"%gpusnap load {other_branch}\nprint(x)").endswith("\nabc")

    def names(query=""):
        path = f"api/gpusnap/snapshots?notebook={state(notebook)['notebook']}{query}"
        return {each["name"] for each in notebook.server.call("GET", path)}

    assert names() == {"good-branch"} and names("&checkpoints=true") > {each["name"] for each in listed.values()}


def test_a_get_can_be_undone_and_redone(notebook):
    def look():
        return notebook.run("print(x, n)")

    notebook.run("%gpusnap checkpoints every-cell")
    notebook.run("x = 'old'\n%gpusnap save old")
    notebook.run("x, n = 'precious', 1")
    notebook.run("%gpusnap get old x")
    assert "`%gpusnap get old x`." in notebook.run("%gpusnap undo") and look() == "precious 1"
    assert "`%gpusnap get old x`." in notebook.run("%gpusnap redo") and look() == "old 1"
    notebook.run("x = 'new'")
    notebook.run("n = 2\n%gpusnap get old x")
    assert "Undid 1 cell" in notebook.run("%gpusnap undo") and look() == "new 1"


def test_a_running_cell_can_be_undone_and_redone(notebook):
    notebook.run("%gpusnap checkpoints every-cell")
    notebook.run("import os, time; x = 1")
    cell = start_cell(notebook, "x = 2; print('on')\nwhile not os.path.exists('redone'): time.sleep(0.01)\nx = 3")
    post(notebook, "undo")
    assert "replaced" in notebook.wait(cell).error and notebook.run("print(x)") == "1"
    assert [each["inside_cell"] for each in history(notebook)].count(True) == 1
    post(notebook, "redo")
    (notebook.server.root / "redone").touch()
    assert notebook.run("print(x)") == "3"


def test_bad_requests_lose_nothing(notebook):
    assert "has run no cell" in failure(notebook, "%gpusnap undo")
    notebook.run("x = 1")
    assert "Checkpoints are off" in failure(notebook, "%gpusnap undo")
    for line, cause in {
        "undo 0": "from 1 up",
        "undo two": "not a whole number",
        "checkpoints often": "auto, every-cell or off",
        "load x --cell 1": "not both",
        "load x --stop --continue": "not allowed with",
    }.items():
        assert cause in failure(notebook, f"%gpusnap {line}")
    assert notebook.server.request("POST", route(notebook, "undo"), {"cells": "1"})[0] == 400
    assert post(notebook, "checkpoints", mode=" Every cell")["checkpoints"]["mode"] == "every-cell"
    assert notebook.run("print(x)") == "1"


def test_after_a_restart_a_load_takes_the_last_checkpoint_and_cells_without_a_rest_share_one(site):
    hurry_checkpoints(site, IDLE_SECONDS=999)
    notebook = site.start().open("a.ipynb")
    notebook.run("x = 1"), notebook.run("x = 2")
    assert "left no rest for one" in failure(notebook, "%gpusnap undo")
    for cell in ("%gpusnap save old", "%gpusnap checkpoints every-cell", "x = 3"):
        notebook.run(cell)
    settled(notebook)
    notebook.server.call("POST", f"api/kernels/{notebook.kernel_id}/restart", {})
    notebook.connect()
    assert notebook.run("%gpusnap load\nprint(x)").endswith("\n3")


def test_a_checkpoint_has_a_name_that_other_verbs_take(site):
    notebook = site.start("--GpuSnapApp.checkpoints=every-cell").open("a.ipynb")
    for cell in ("x = 1", "x = 2"):
        notebook.run(cell)
    new, old = (each["name"] for each in settled(notebook))
    assert "x = 1" in notebook.run(f"%gpusnap show {old}") and "changed" in notebook.run(f"%gpusnap diff {old}")
    assert notebook.run(f"%gpusnap get {old} x --as y\nprint(x, y)").endswith("\n2 1")
    assert "is a checkpoint" in failure(notebook, f"%gpusnap rename {old} kept")
    notebook.run(f"%gpusnap pin {old}")
    assert old in site.cli("list", "--checkpoints").stdout and old not in site.cli("list").stdout
    assert "1 plain value" in site.cli("extract", old, "-o", "x.safetensors").stdout
    assert site.cli("export", new, "file").returncode == 0
    notebook.run(f"%gpusnap rm {new}")
    assert site.cli("import", "file", "--trust").returncode == 0
    assert not site.store.get(new).automatic and notebook.run(f"%gpusnap load {new}\nprint(x)").endswith("\n2")
    notebook.close()
    assert old in [each.name for each in site.store.checkpoints().snapshots()]
