"""The three promises, with a fault at every step: the kernel lives, snapshots are whole, one reply each."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from support.api import failure, interrupt, post, remember, route, run_all, start_cell, state
from support.faults import Faults, end_slowly
from support.host import alive, fingerprint, private_folders, processes_of, supervisor_of, wait_for

pytestmark = pytest.mark.timeout(480)

# Work that holds a lock, so that a load must first set the old kernel aside.
LOCK = "import fcntl; held = open('locked', 'w'); fcntl.flock(held, fcntl.LOCK_EX)"


@pytest.fixture
def faults(site):
    return Faults(site)


def all_whole(site):
    for name in site.names():
        with contextlib.closing(site.store.open(name)) as reader:
            reader.verify()
    return True


def work_folders(site):
    return list((site.store.root / "work").iterdir())


@pytest.mark.parametrize(
    ("line", "set_up"), [("save one", ""), ("hibernate", ""), ("load one", ""), ("load one", LOCK)]
)
def test_a_failure_at_each_step_changes_nothing(site, faults, line, set_up):
    notebook = site.start().open("a.ipynb")
    notebook.run(f"{set_up}\n%gpusnap save one")
    steps = faults.steps_of(lambda: notebook.run(f"%gpusnap {line}"))
    assert len(steps) >= 5
    unharmed = remember(notebook)
    before, count = fingerprint(site.store.root / "snapshots"), len(processes_of(notebook.server))
    for step in steps:
        faults.arm("fail", step)
        failed, queued = run_all(notebook, f"%gpusnap {line}", "secret = 'ran on'")
        assert "injected" in failed.error and queued.status == "aborted", step
        unharmed()
        wait_for(lambda: len(processes_of(notebook.server)) <= count)
    assert fingerprint(site.store.root / "snapshots") == before
    assert len(work_folders(site)) <= 1  # a loaded kernel's own
    assert all(len(result.replies) == 1 for parent, result in notebook.results.items() if result.done and parent)


def test_a_wake_that_fails_at_each_step_leaves_the_kernel_hibernated(site, faults):
    notebook = site.start().open("a.ipynb")
    unharmed = remember(notebook)
    notebook.run("%gpusnap hibernate")
    steps = faults.steps_of(unharmed)
    notebook.run("%gpusnap hibernate")
    for step in steps:
        faults.arm("fail", step)
        assert "injected" in failure(notebook, "secret = 'ran'")
        assert state(notebook)["state"] == "hibernated"
    unharmed()


@pytest.mark.parametrize("verb", ["snapshot", "restore", "hibernate"])
def test_a_supervisor_killed_at_each_step_leaves_no_process_and_no_broken_snapshot(site, faults, verb):
    if verb == "snapshot":
        del site.env["UNSYNCED"]  # one test runs the store's real syncs
    server = site.start()
    notebook = server.open("a.ipynb")
    restored = remember(notebook)
    post(notebook, "snapshot", name="one")
    body = {} if verb == "hibernate" else {"name": "one"}
    steps = faults.steps_of(lambda: post(notebook, verb, **body))
    notebook.close()
    names = site.names()
    for step in steps:
        notebook = server.open("a.ipynb")
        notebook.run("1")
        with faults.stopped_at(step, lambda: in_thread(server, route(notebook, verb), body)):  # noqa: B023
            supervisor = supervisor_of(notebook)
            doomed = [supervisor, *supervisor.children(recursive=True)]
            supervisor.kill()
        wait_for(lambda: not any(map(alive, doomed)))  # noqa: B023
        notebook.close()
        assert site.names() == names and all_whole(site)

    server.stop()
    notebook = site.start().open("a.ipynb")
    wait_for(lambda: not work_folders(site) and len(private_folders(site.temp)) == 2)
    notebook.run("%gpusnap load one")
    restored(notebook)


def in_thread(server, path, body):
    def request():
        with contextlib.suppress(OSError):
            server.request("POST", path, body)

    threading.Thread(target=request, daemon=True).start()


@pytest.mark.parametrize("verb", ["restore", "hibernate"])  # the second has every step of a save
def test_a_server_killed_at_each_step_loses_nothing(site, faults, verb):
    server = site.start(save_on_exit=True)
    notebook = server.open("a.ipynb")
    restored = remember(notebook)
    post(notebook, "snapshot", name="one")
    body = {} if verb == "hibernate" else {"name": "one"}
    steps = faults.steps_of(lambda: post(notebook, verb, **body))
    restored()
    for step in steps:
        before = site.store.snapshots()[0]
        with faults.stopped_at(step, lambda: in_thread(server, route(notebook, verb), body)):  # noqa: B023
            orphans = processes_of(server)
            server.stop(signal.SIGKILL)
        wait_for(lambda: not any(map(alive, orphans)))  # noqa: B023
        assert site.store.snapshots()[0].automatic and site.store.snapshots()[0] != before
        server = site.start(save_on_exit=True)
        notebook = server.open("a.ipynb")
        notebook.run("%gpusnap load")
        restored(notebook)
    assert all_whole(site)


def test_ctrl_c_at_each_step_of_a_save(site, faults):
    notebook = site.start().open("a.ipynb")
    unharmed = remember(notebook)
    *steps, _ = faults.steps_of(lambda: notebook.run("%gpusnap save one"))  # after the last, it is too late
    for step in steps:
        with faults.stopped_at(step, lambda: notebook.submit("%gpusnap save two")) as cell:
            interrupt(notebook)
            state(notebook)
        assert "interrupted" in notebook.wait(cell).error, step
        unharmed()
    assert site.names() == ["one"]


def test_ctrl_c_too_late_to_stop_a_load_reaches_the_cell_that_carries_on(site, faults):
    notebook = site.start().open("a.ipynb")
    cell = start_cell(notebook, "import time\nwhile True: print('tick', flush=True); time.sleep(0.05)")
    post(notebook, "snapshot", name="busy")
    interrupt(notebook)
    notebook.wait(cell)
    with faults.stopped_at("connecting", lambda: notebook.submit("%gpusnap load busy")) as cell:
        interrupt(notebook)
        state(notebook)
    assert notebook.wait(cell, 60).replies[0]["ename"] == "KeyboardInterrupt"


def test_ctrl_c_stops_a_load_that_waits_for_its_turn(site, faults):
    notebook = site.start().open("a.ipynb")
    notebook.run("%gpusnap save old")
    unharmed = remember(notebook)
    with faults.stopped_at("storing", lambda: post(notebook, "auto", every="1")):
        cell = start_cell(notebook, "print(1, flush=True)\n%gpusnap load old")
        state(notebook)
        interrupt(notebook)
        assert notebook.wait(cell).status == "error"
        post(notebook, "auto", every="off")
    notebook.run("%gpusnap check")
    unharmed()
    assert len(notebook.results[cell].replies) == 1


def test_a_request_that_the_kernel_never_answers_blocks_nothing(notebook):
    notebook.send("execute_request", {})
    assert notebook.run("%gpusnap save\n", 60) and notebook.run("6 * 7", 60) == "42"


def test_what_follows_a_load_at_once_is_not_refused_as_busy(site):
    end_slowly(site)
    notebook = site.start().open("a.ipynb")
    notebook.run("%gpusnap save one")
    notebook.run("%gpusnap load one")
    assert (state(notebook)["state"], state(notebook)["progress"]) == ("running", None)
    post(notebook, "snapshot", name="two")
    assert [result.error for result in run_all(notebook, "%gpusnap load two", "%gpusnap save three")] == ["", ""]


def test_two_saves_at_once_and_removing_a_snapshot_while_it_loads(site, faults):
    server = site.start()
    notebook = server.open("a.ipynb")
    unharmed = remember(notebook)
    with faults.stopped_at("storing", lambda: notebook.submit("%gpusnap save one")) as cell:
        assert state(notebook)["state"] == "saving"
        assert state(notebook)["progress"]["phase"] == "storing" and state(notebook)["progress"]["total_bytes"]
        notebook.read_until(lambda: "save: storing" in str(notebook.results[cell].outputs))
        status, error = server.request("POST", route(notebook, "snapshot"), {"name": "two"})
        assert (status, error["code"]) == (409, "busy")
        assert site.names() == []
    assert notebook.wait(cell).status == "ok"

    with (
        ThreadPoolExecutor() as pool,
        faults.stopped_at("reading", lambda: notebook.submit("%gpusnap load one")) as cell,
    ):
        removal = pool.submit(server.request, "DELETE", "api/gpusnap/snapshots/one")
        assert not wait([removal], timeout=1).done
        # Its name may be saved again meanwhile, and that snapshot is not the one to remove.
        post(server.open("b.ipynb"), "snapshot", name="one", force=True)
        status, error = removal.result()
        assert (status, error["code"], site.names()) == (409, "busy", ["one"])
    assert notebook.wait(cell).status == "ok"
    unharmed()


def test_a_save_on_exit_gives_up_at_its_deadline(site, faults):
    server = site.start("--GpuSnapApp.exit_deadline=1", save_on_exit=True)
    remember(server.open("a.ipynb"))
    before = processes_of(server)
    with faults.stopped_at("storing", lambda: server.process.send_signal(signal.SIGTERM)):
        wait_for(lambda: "save: storing" in site.log())  # its progress, logged every two seconds
    server.process.wait()
    assert "stopped at its deadline" in site.log()
    assert site.names() == [] and not any(map(alive, before))
