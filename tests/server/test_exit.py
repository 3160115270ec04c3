"""save_on_exit."""

import signal

import pytest

from support.api import interrupt, remember, start_cell
from support.host import alive, private_folders, processes_of, supervisor_of, wait_for


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_kernels_that_ran_code_are_saved_when_the_server_ends(site, number):
    server = site.start(save_on_exit=True)
    idle, busy, unused = (server.open(f"{name}.ipynb") for name in ("idle", "busy", "unused"))
    same_idle, same_busy = remember(idle), remember(busy)
    unused.run("%gpusnap status")
    start_cell(busy, "import time\nwhile True: print('tick', flush=True); time.sleep(0.05)")
    before = processes_of(server)
    server.stop(number)
    assert number == signal.SIGKILL or len(site.names()) == 2  # a container ends with its server
    wait_for(lambda: not any(map(alive, before)))
    wait_for(lambda: private_folders(site.temp) == [])
    assert site.log().count("gpusnap] Saved") == 2

    server = site.start()
    saved = server.call("GET", "api/gpusnap/snapshots")
    assert sorted((s["notebook"], s["automatic"]) for s in saved) == [("busy.ipynb", True), ("idle.ipynb", True)]
    idle, busy = server.open("idle.ipynb"), server.open("busy.ipynb")
    idle.run("%gpusnap load")
    same_idle(idle)
    cell = busy.submit("%gpusnap load")
    busy.read_until(lambda: "tick" in busy.results[cell].text)
    interrupt(busy)
    busy.wait(cell)
    same_busy(busy)


def test_a_kernel_that_the_user_ends_is_not_saved(site):
    server = site.start(save_on_exit=True)
    ended, restarted = server.open("ended.ipynb"), server.open("restarted.ipynb")
    remember(ended), remember(restarted)
    ended.close()
    server.call("POST", f"api/kernels/{restarted.kernel_id}/restart", {})
    server.stop()
    assert site.names() == []


def test_a_culled_kernel_is_saved(site):
    options = ("cull_idle_timeout=3", "cull_interval=1", "cull_connected=True")
    server = site.start(*(f"--MappingKernelManager.{option}" for option in options), save_on_exit=True)
    unchanged = remember(server.open("a.ipynb"))
    wait_for(lambda: server.call("GET", "api/kernels") == [])
    assert processes_of(server) == []
    notebook = site.reboot(server).open("a.ipynb")
    notebook.run("%gpusnap load")
    unchanged(notebook)


def test_a_supervisor_that_is_told_to_terminate_saves_first(site):
    notebook = site.start(save_on_exit=True).open("a.ipynb")
    remember(notebook)
    supervisor = supervisor_of(notebook)
    supervisor.terminate()
    wait_for(lambda: not alive(supervisor))
    assert [snapshot.reason for snapshot in site.store.snapshots()] == ["exit"]


def test_a_server_whose_extension_failed_to_load_still_stops(site):
    config = site.home / "broken.py"
    config.write_text("import jupyter_gpusnap.server.app as app; app._EVENT_SCHEMA = 'not a schema'")
    server = site.start(f"--config={config}")
    assert "extension failed loading" in site.log()
    server.process.terminate()
    assert server.process.wait(60) == 0
