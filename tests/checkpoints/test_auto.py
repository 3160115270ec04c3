"""When checkpoints are taken unasked, and that nobody notices."""

from concurrent.futures import ThreadPoolExecutor

from support.api import interrupt, post, remember, run_all, start_cell, state
from support.checkpoints import history, settled
from support.faults import FakeGpu, Faults, busy_disk, hurry_checkpoints
from support.host import alive, supervisor_of, wait_for


def why(notebook):
    return state(notebook)["checkpoints"]["why"] or ""


def test_a_resting_kernel_gets_one_in_silence_unless_an_obstacle_stands(site):
    hurry_checkpoints(site, IDLE_SECONDS=0.2)
    faults, server = Faults(site), site.start()
    notebook = server.open("a.ipynb")

    def activity():
        return server.call("GET", f"api/kernels/{notebook.kernel_id}")["last_activity"]

    with faults.stopped_at("storing", lambda: notebook.run("x = 1")):
        before = activity()
        assert state(notebook)["state"] == "running" and history(notebook) == []
    assert len(settled(notebook)) == 1 and activity() == before and site.names() == []

    with faults.stopped_at("storing", lambda: notebook.run("x = 2")):
        assert notebook.run("x = 3; print(x)") == "3"  # it does not wait for the disk
    settled(notebook)

    with faults.stopped_at("keeping files", lambda: notebook.run("x = 4")):
        waiting = notebook.submit("x = 'interrupted'")
        notebook.wait(notebook.send("kernel_info_request", {}))  # so the cell has arrived
        interrupt(notebook)
        assert notebook.wait(waiting).replies[0]["ename"] == "KeyboardInterrupt"
    count = len(settled(notebook))

    notebook.run("import ctypes; c = ctypes.CDLL(None); c.shmat.restype = ctypes.c_void_p; key = c.shmget(0, 9, 0o600)")
    assert notebook.run("at = c.shmat(key, None, 0); c.shmctl(key, 0, None);") == ""
    wait_for(lambda: "System V" in why(notebook))
    assert "System V" in notebook.run("%gpusnap status") and state(notebook)["last_error"] is None
    notebook.run("c.shmdt(ctypes.c_void_p(at)); assert x == 4")
    assert len(settled(notebook)) > count and not why(notebook)

    notebook.run("x = 5\n%gpusnap hibernate")
    assert notebook.run("%gpusnap history") and state(notebook)["state"] == "hibernated"
    assert notebook.run("%gpusnap undo\nprint(x)").endswith("\n4")

    notebook.run("x = 6")
    last, supervisor = settled(notebook)[0]["name"], supervisor_of(notebook)
    notebook.close()
    wait_for(lambda: not alive(supervisor))
    assert [each.name for each in site.store.checkpoints().snapshots()] == [last]
    assert server.open("a.ipynb").run("%gpusnap load\nprint(x)").endswith("\n6")


def test_a_cell_never_waits_for_the_disk(site):
    busy = busy_disk(site)
    notebook = site.start("--GpuSnapApp.checkpoints=every-cell").open("a.ipynb")
    notebook.run("import os, subprocess, tempfile; table, folder = open('table', 'wb', 0), tempfile.mkdtemp()")
    count = len(settled(notebook))
    busy.touch()
    try:
        notebook.run(
            "table.write(b'row'); open(f'{folder}/new', 'w').write('text'); os.environ['NEW'] = '1'\n"
            "job = subprocess.Popen(['sleep', '600'], start_new_session=True)"
        )
        assert notebook.run("print(table.tell())") == "3" and len(history(notebook)) == count
    finally:
        busy.unlink()
    assert len(settled(notebook)) == count + 2
    notebook.run("job.kill()")


def test_long_cells_get_one_inside_and_one_before_the_next_cell(site):
    hurry_checkpoints(site, IDLE_SECONDS=999, LONG_CELL_SECONDS=0.6, SHORTEST_INTERVAL=1.5, _CELL_SHARE=999)
    notebook = site.start().open("a.ipynb")
    notebook.run("import os, time")
    long = start_cell(notebook, "x = 'long'; print('on')\nwhile not os.path.exists('go'): time.sleep(0.01)")
    queued = notebook.submit("x = 'next'")
    assert wait_for(lambda: history(notebook))[0]["inside_cell"]
    (site.root / "go").touch()
    assert notebook.wait(long).text == "on\n" and notebook.wait(queued).status == "ok"
    assert notebook.run("%gpusnap undo\nprint(x)").endswith("\nlong")
    assert [result.status for result in run_all(notebook, "time.sleep(1); 1 / 0", "x = 0")] == ["error", "aborted"]


def test_they_keep_to_their_limit_and_make_way_for_a_snapshot(site):
    free = site.home / "free"
    free.write_text(str(2**40))
    site.env["FREE_DISK"] = str(free)
    hurry_checkpoints(site)
    options = ["--GpuSnapApp.checkpoint_limit=400 MiB", f"--GpuSnapApp.checkpoint_dir={site.home / 'fast'}"]
    notebook = site.start("--GpuSnapApp.checkpoints=every-cell", *options).open("a.ipynb")
    store = site.store.checkpoints(str(site.home / "fast"))
    for _ in range(4):
        notebook.run("import os; data = os.urandom(100 * 2**20)")
    newest = settled(notebook)[0]
    wait_for(lambda: store.usage().total <= 400 * 2**20)
    assert 1 <= len(listed := history(notebook)) < 4 and listed[0] == newest

    notebook.run("more = data * 4")
    wait_for(lambda: "they may use 400.0 MiB" in why(notebook))
    free.write_text(str(2**29))
    notebook.run("del more, data")
    wait_for(lambda: "has only 512.0 MiB free" in why(notebook))
    assert newest["name"] in [each["name"] for each in history(notebook)]

    free.write_text(str(250 * 2**20))
    assert "would work" in notebook.run("%gpusnap check") and len(history(notebook)) == len(listed)
    post(notebook, "snapshot", name="mine")
    assert len(history(notebook)) < len(listed) and site.names() == ["mine"]


def test_on_a_gpu_none_is_risked_and_undo_gives_a_working_gpu_back(site):
    gpu = FakeGpu(site)
    notebook = site.start("--GpuSnapApp.checkpoints=every-cell").open("a.ipynb")
    notebook.run(FakeGpu.USE)
    unharmed = remember(notebook)
    settled(notebook)

    gpu.set(lists="host ids", free_bytes=2**31)
    notebook.run("pass")
    wait_for(lambda: "Other programs share" in why(notebook))
    gpu.set()
    notebook.run("pass")
    settled(notebook)

    # The dead kernel cannot be moved off the GPU, which has no room for two.
    gpu.fail_always("Lock", 710)
    gpu.set(lists="one fits")
    failed = notebook.wait(notebook.submit("del secret; raise RuntimeError('CUDA_ERROR_ASSERT')"))
    assert "`%gpusnap undo` gives a working GPU back" in failed.text
    wait_for(lambda: "context of the kernel is dead" in why(notebook))
    assert "could not be kept" not in notebook.run("%gpusnap undo")
    unharmed()


def test_a_kernel_that_cannot_be_reconnected_at_once_is_not_left_cut_off(site):
    faults = Faults(site)
    notebook = site.start("--GpuSnapApp.checkpoints=every-cell").open("a.ipynb")
    with faults.stopped_at("keeping files", lambda: notebook.run("x = 1")):
        (outbox,) = (folder / "outbox" for folder in site.temp.glob("gpusnap-run-*/??????") if folder.name != "import")
        outbox.unlink(missing_ok=True)
        outbox.mkdir()
    wait_for(lambda: "After a checkpoint" in site.log())
    outbox.rmdir()
    assert notebook.run("print(x)", timeout=60) == "1"


def test_a_shutdown_in_the_middle_of_one_still_closes_the_kernels_files(site):
    faults = Faults(site)
    notebook = site.start("--GpuSnapApp.checkpoints=every-cell").open("a.ipynb")
    code = "import atexit; file = open('out', 'w'); file.write('buffered'); atexit.register(file.close);"
    with ThreadPoolExecutor(1) as pool, faults.stopped_at("keeping files", lambda: notebook.run(code)):
        pool.submit(notebook.close)
        wait_for(lambda: "Kernel shutdown" in site.log())
    assert (site.root / "out").read_text() == "buffered"
