"""The release saves, the package is upgraded, and today's code takes over: with the old agent and shim inside."""

import hashlib
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from release.installed import command, install, upgrade

from support import users
from support.api import post, start_cell, state

pytestmark = pytest.mark.timeout(900)

# Unseeded, so that running the cells again cannot pass. `look` changes nothing, so it can be asked before any save.
WORKERS_AND_FILES = """
import copy, hashlib, json, multiprocessing, multiprocessing.shared_memory, os, queue, subprocess, sys, tempfile
import threading, time, numpy
secret = os.urandom(8).hex()
def tell(): return secret
pool = multiprocessing.get_context("fork").Pool(2)
code = "import os; secret = os.urandom(8).hex()\\nwhile input(): print(secret, flush=True)"
child = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, bufsize=0)
asks, answers = queue.Queue(), queue.Queue()
def serve(own):
    while asks.get(): answers.put(own)
threading.Thread(target=serve, args=[os.urandom(8).hex()], daemon=True).start()

shared = multiprocessing.shared_memory.SharedMemory(create=True, size=8); shared.buf[:8] = os.urandom(8)
with open("input", "wb") as file: file.write(os.urandom(16))
source = open("input", "rb", 0); source.read(3)
scratch = tempfile.NamedTemporaryFile(); scratch.write(os.urandom(16)); scratch.flush()
log, table = open("log.txt", "a"), open("table.csv", "w")
lines = []
def write(line):
    lines.append(line)
    for file in (log, table): print(line, file=file, flush=True)
write("released")

rng = numpy.random.default_rng(); counts = rng.integers(2**60, size=99)
def digest(array): return hashlib.sha256(array.tobytes()).hexdigest()
def look():
    asks.put(1); child.stdin.write(b"?\\n")
    with open(scratch.name, "rb") as file: kept = file.read()
    return json.dumps({
        "counts": digest(counts), "data": digest(to_host(data)), "work": digest(to_host(work())),
        "rng": copy.deepcopy(rng).random(), "token": os.environ["HF_TOKEN"], "folder": os.getcwd(),
        "workers": [pool.apply(tell), child.stdout.readline().hex(), answers.get()],
        "files": [source.tell(), os.pread(source.fileno(), 16, 0).hex(), kept.hex(), shared.buf[:8].hex()],
    })
"""
LIBRARIES = {
    "numpy": """
data, to_host = numpy.random.default_rng().random((1024, 1024), dtype="float32"), numpy.asarray
def work(): return numpy.tanh(data[:8] - 0.5)
""",
    "cupy": """
import cupy
data, to_host = cupy.random.default_rng().random((4096, 4096), dtype=cupy.float32), cupy.asnumpy
def work(): return cupy.tanh((data[:256] - 0.5) @ data)
""",
    "torch": """
import torch
data, layer = torch.rand(4096, 4096, device="cuda"), torch.nn.Linear(4096, 256).cuda()
def to_host(tensor): return tensor.detach().cpu().numpy()
def work(): return layer(data[:256] - 0.5).tanh()
""",
}
UNTIL_TOLD = """
def until_told(local):
    print("began", local, flush=True)
    while not os.path.exists("go on"): to_host(work()); time.sleep(0.1)
    print("ended", local)
until_told(os.urandom(8).hex())
"""
# How each is saved, and whether a cell is running then.
KINDS = {
    "magic": ("user", False),
    "rest": ("user", True),
    "stopped": ("exit", False),
    "interrupted": ("exit", True),
    "hibernated": ("hibernate", False),
}


@dataclass
class Saved:
    kind: str
    look: str
    local: str | None  # of the cell that was running


@pytest.mark.parametrize("any_site", [*users.USUAL[:-1], "ordinary"], indirect=True)
def test_snapshots_of_the_release(any_site, released):
    save_upgrade_and_load(any_site, released, "numpy", path=None)


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["fast", "driver"], ids=["fast_on", "fast_off"])
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_gpu_snapshots_of_the_release(site, released, library, path):
    site.env["JUPYTER_GPUSNAP_FAST_MEMORY"] = str(int(path == "fast"))
    site.env["NEEDS_MEMFD"] = "1"  # the release's fast path does
    save_upgrade_and_load(site, released, library, path)


def save_upgrade_and_load(site, released, library, path):
    """`path` is who moves the GPU's memory, if there is any."""
    site.env["HF_TOKEN"] = f"hf_{os.urandom(17).hex()}"
    install(site, released)
    server = site.start(save_on_exit=True)
    saved = {kind: save(server, kind, library, path) for kind in KINDS}
    server.stop()
    listed = command(site, "list")
    command(site, "export", "magic", "released.tar")
    command(site, "push", "magic", site.root / "remote")
    # It was the release that ran, and not today's code.
    contents = Path(site.env["JUPYTER_GPUSNAP_DIR"]).glob("snapshots/*/contents.json")
    assert {json.loads(file.read_bytes())["process"]["protocol"] for file in contents} == {1}

    upgrade(site)
    server = site.reboot(server, save_on_exit=True)
    names = check_the_list(site, listed)
    for kind in ("magic", "interrupted", "hibernated"):
        check_extract(site, names[kind], saved[kind], path)
    check_get(server, names, saved)
    move_about(site)
    for each in saved.values():
        notebook = load(server, each, path)
        if each.kind == "magic":
            notebook.run("%gpusnap get rest secret --as other")  # into a kernel with the old agent
            assert notebook.run("print(other != secret, len(other))") == "True 16"
            go_on_through_every_verb(site, notebook, each, path)
        notebook.run("write('today')")
        written = {file.name: file.read_text() for file in (site.root / each.kind).glob("*.*")}
        assert written == dict.fromkeys(["log.txt", "table.csv"], "released\ntoday\n"), each.kind
        if each.kind != "stopped":
            notebook.close()

    # Today's save on exit, of the release's kernel.
    notebook = site.reboot(server).open("stopped/a.ipynb")
    notebook.run("%gpusnap load")
    check(notebook, saved["stopped"], path)
    assert notebook.run("print(lines)") == "['released', 'today']"


def save(server, kind, library, path):
    server.call("PUT", f"api/contents/{kind}", {"type": "directory"})
    notebook = server.open(f"{kind}/a.ipynb")
    notebook.run(WORKERS_AND_FILES + LIBRARIES[library])
    saved = Saved(kind, notebook.run("print(look())"), None)
    check(notebook, saved, path)
    if KINDS[kind][1]:
        cell = start_cell(notebook, UNTIL_TOLD)
        notebook.read_until(lambda: notebook.results[cell].text.endswith("\n"))
        saved.local = notebook.results[cell].text.split()[1]
    if kind == "magic":
        notebook.run("%gpusnap save continued --continue\nprint('carried on', look())")
        notebook.run("%gpusnap save magic -m 'naïve note'")
    elif kind == "rest":
        post(notebook, "snapshot", name="rest")
    elif kind == "hibernated":
        notebook.run("%gpusnap hibernate")
    if KINDS[kind][0] == "user":
        notebook.close()
    return saved


def check(notebook, saved, path):
    *_report_of_a_wake, look = notebook.run("print(look())", timeout=300).splitlines()
    assert look == saved.look, saved.kind
    if path:
        assert state(notebook)["fast_memory"]["path"] == path, state(notebook)


def check_the_list(site, then):
    """Returns the name of each kind's snapshot."""
    now = {snapshot["name"]: snapshot for snapshot in command(site, "list")}
    assert list(now) == [snapshot["name"] for snapshot in then]
    for snapshot in then:
        listed = now[snapshot["name"]]
        assert listed.items() >= (snapshot | {"variables": listed["variables"]}).items()
        assert all(
            new.items() >= old.items() for new, old in zip(listed["variables"], snapshot["variables"], strict=True)
        )
    assert [result["ok"] for result in command(site, "verify")] == [True] * len(then)
    by_kind = {Path(snapshot["notebook"]).parent.name: snapshot for snapshot in reversed(then)}
    assert {kind: snapshot["reason"] for kind, snapshot in by_kind.items()} == {k: v[0] for k, v in KINDS.items()}
    return {kind: snapshot["name"] for kind, snapshot in by_kind.items()}


def check_extract(site, name, saved, path):
    command(site, "extract", name, "-o", "arrays", "--force", env={"CUDA_VISIBLE_DEVICES": ""})
    arrays, expected = load_file(site.root / "arrays"), json.loads(saved.look)
    # What the driver stored cannot be read.
    for key in {"counts"} | ({"data"} & set(arrays) if path == "driver" else {"data"}):
        assert hashlib.sha256(arrays[key].tobytes()).hexdigest() == expected[key], (name, key)


def check_get(server, names, saved):
    notebook = server.open("get.ipynb")
    notebook.run(f"%gpusnap get {names['interrupted']} data to_host digest")
    assert notebook.run("print(digest(to_host(data)))") == json.loads(saved["interrupted"].look)["data"]
    notebook.close()


def move_about(site):
    """Today's export and import, and today's reading of what the release exported and pushed."""
    command(site, "export", "rest", "busy.tar")
    command(site, "rm", "rest")
    take_in(site, "busy.tar")
    command(site, "export", "magic", "today.tar")
    command(site, "rm", "magic")
    take_in(site, "released.tar", "--as", "from-its-file")
    command(site, "pull", "magic", site.root / "remote", "--trust", "--as", "from-its-remote")
    shutil.rmtree(site.root / "remote")
    take_in(site, "today.tar")


def take_in(site, file, *options):
    command(site, "import", file, "--trust", *options)
    (site.root / file).unlink()  # with CUDA's libraries, each is gigabytes


def load(server, saved, path):
    notebook = server.open(f"{saved.kind}/a.ipynb")
    cell = notebook.submit(f"%gpusnap load {saved.kind if KINDS[saved.kind][0] == 'user' else ''}")
    (server.root / saved.kind / "go on").touch()
    result = notebook.wait(cell, 300)
    assert result.status == "ok", (saved.kind, result.error)
    assert re.findall(r"(began|ended) (\w{16})", result.text)[-1:] == [("ended", saved.local)] * bool(saved.local)
    check(notebook, saved, path)
    return notebook


def go_on_through_every_verb(site, notebook, saved, path):
    assert notebook.run("%gpusnap load continued").endswith(f"carried on {saved.look}")
    for name in ("from-its-file", "from-its-remote"):
        notebook.run(f"%gpusnap load {name}")
        check(notebook, saved, path)

    assert notebook.server.call("GET", f"api/gpusnap/kernels/{notebook.kernel_id}/check")["problems"] == []
    for verb, asleep in (("suspend", "suspended" if path else "running"), ("hibernate", "hibernated")):
        notebook.run(f"%gpusnap {verb}")
        assert state(notebook)["state"] == asleep
        check(notebook, saved, path)

    notebook.run("later = os.urandom(8).hex()\n%gpusnap save again")
    later = notebook.run("print(later); del later")
    check_extract(site, "again", saved, path)
    command(site, "export", "again", "again.tar")
    command(site, "rm", "again")
    take_in(site, "again.tar")
    notebook.run("%gpusnap load again")
    assert notebook.run("print(later)") == later
    check(notebook, saved, path)
