"""`remote_url`, with real kernels and an S3 server."""

import shutil
import signal

from support.api import failure, interrupt, post, remember, state
from support.host import alive, processes_of, supervisor_of, wait_for
from support.s3 import KEY, SECRET, TOKEN
from support.stored import data_files, put


def remote(server):
    return server.call("GET", "api/gpusnap")["remote"]


def listed(server):
    return {s["notebook"]: s for s in server.call("GET", "api/gpusnap/snapshots")}


def test_snapshots_outlast_their_server_and_its_disk(bucket, site):
    def start():
        return site.start(f"--GpuSnapApp.remote_url={bucket.url}", save_on_exit=True)

    # A save does not wait for its upload. The server is killed, and the save on exit cannot be uploaded.
    server = start()
    notebook = server.open("a.ipynb")
    unchanged = remember(notebook)
    bucket.block("hold", "PUT.*/manifests/")
    notebook.run("%gpusnap save named")
    wait_for(bucket.caught)
    assert remote(server)["waiting"] == ["named"] and "'named' is at" in notebook.run("%gpusnap status")
    with open(f"/proc/{supervisor_of(notebook).pid}/maps") as maps:
        assert "aiohttp" not in maps.read()
    bucket.block("refuse", "")
    notebook.run("later = 1")
    before = processes_of(server)
    server.stop(signal.SIGKILL)
    wait_for(lambda: len(site.names()) == 2)
    wait_for(lambda: not any(map(alive, before)))
    assert bucket.objects("/manifests/") == []

    # The next server says what is wrong. It has sent everything, its own save on exit too, before it ends.
    server = start()
    wait_for(lambda: "The remote is not up to date" in site.log())
    assert remote(server)["last_error"]["code"] == "remote_failed"
    notebook = server.open("b.ipynb")
    assert bucket.url in failure(notebook, "%gpusnap load elsewhere")
    same_b = remember(notebook)
    bucket.unblock()
    server.stop()
    assert len(bucket.objects("/manifests/")) == 3
    shutil.rmtree(site.store.root)

    # With an empty disk. A download can be interrupted.
    server = start()
    assert [s["location"] for s in server.call("GET", "api/gpusnap/snapshots")] == ["remote"] * 3
    notebook = server.open("a.ipynb")
    assert "remote" in notebook.run("%gpusnap list")
    unharmed = remember(notebook)
    bucket.block("hold", "GET.*/chunks/.", after=5)
    cell = notebook.submit("%gpusnap load")
    wait_for(lambda: bucket.caught() and state(notebook)["progress"]["phase"] == "downloading")
    interrupt(notebook)
    assert "interrupted" in notebook.wait(cell).error
    unharmed()
    bucket.unblock()
    assert notebook.run("%gpusnap load\nprint(later)").endswith("1")
    unchanged(notebook)
    post(notebook, "restore", name=listed(server)["b.ipynb"]["name"])
    same_b(notebook)
    assert listed(server)["b.ipynb"]["location"] == "both"
    server.call("DELETE", "api/gpusnap/snapshots/named")
    wait_for(lambda: len(bucket.objects("/contents/")) == 2)
    assert not any(secret in site.log() for secret in (KEY, SECRET, TOKEN))


def test_a_killed_servers_kernels_are_uploaded_without_it_and_the_next_start_resumes(site):
    url = site.home / "remote"
    server = site.start(f"--GpuSnapApp.remote_url={url}", save_on_exit=True)
    remember(server.open("a.ipynb"))
    server.stop(signal.SIGKILL)
    wait_for(lambda: list(url.glob("*/manifests/*.json")))

    put(site.store, "left over")
    site.start(f"--GpuSnapApp.remote_url={url}")
    wait_for(lambda: len(list(url.glob("*/manifests/*.json"))) == 2)


def test_doctor_proves_the_remote_and_puts_no_snapshot_there(site):
    result = site.cli("doctor", env={"JUPYTER_GPUSNAP_REMOTE": str(site.home / "remote")})
    assert "ok     Remote:" in result.stdout and "ok     Save and load" in result.stdout
    assert [path.name for path in (site.home / "remote").rglob("*")] == ["gpusnap-1", "markers"]


def test_a_password_in_the_url_reaches_neither_a_kernel_nor_the_log(site):
    url = "nonsense://ann:hunter2@127.0.0.1/folder"
    server = site.start(f"--GpuSnapApp.remote_url={url}", env={"JUPYTER_GPUSNAP_REMOTE": url})
    notebook = server.open("a.ipynb")
    shown = notebook.run("import os; print(os.environ)\n%gpusnap save\n%gpusnap list\n%gpusnap status")
    shown += str(remote(server))
    server.stop()
    assert "Cannot open nonsense://***@" in shown and "Not uploaded yet" in site.log()
    assert "hunter2" not in shown + site.log()
    assert not any(b"hunter2" in path.read_bytes() for path in data_files(site.store))
