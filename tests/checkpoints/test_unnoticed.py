"""Code that a save stops in the middle gives what it would have given."""

from support.api import post, start_cell
from support.host import wait_for

# Each is half done, and waits for the cell.
HALF_DONE = """
import concurrent.futures, ctypes, os, select, socket, subprocess, sys, threading
data, pool = os.urandom(10**6), concurrent.futures.ThreadPoolExecutor()
child = subprocess.Popen([sys.executable, "-uc", "print('x' * 10**6)"], stdout=-1)
(reading, writing), (sender, drain), (source, receiver) = os.pipe(), socket.socketpair(), socket.socketpair()
source.send(b"ab")
calls = (os.write, writing, data), (sender.send, data), (receiver.recv, 4, socket.MSG_WAITALL)
results = [pool.submit(*call) for call in calls]
(sleeper := threading.Thread(target=ctypes.CDLL(None).sleep, args=[999], daemon=True)).start()
for each in (child.stdout, reading, drain): select.select([each], [], [])
while select.select([receiver], [], [], 0.01)[0]: pass
while open(f"/proc/self/task/{sleeper.native_id}/stat").read().split()[2] != "S": select.select([], [], [], 0.01)
"""
FINISH = """
source.send(b"cd")
assert not any(each.done() for each in results[:2]) and sleeper.is_alive(), (results, sleeper)
assert os.fdopen(reading, "rb").read(10**6) == drain.recv(10**6, socket.MSG_WAITALL) == data
print(len(child.stdout.read()), *(each.result() for each in results))"""


def test_a_system_call_that_a_stop_cuts_short_goes_on(any_site):
    notebook = any_site.start().open("a.ipynb")
    notebook.run(HALF_DONE + "%gpusnap save\n%gpusnap save")
    for before in ("", "%gpusnap load"):
        assert notebook.run(before + FINISH).endswith("1000001 1000000 1000000 b'abcd'")


MOCKED = """
import contextlib, os, sys, time
from unittest import mock
names = "threading.Thread threading.Event os.path.join os.open json.loads json.dumps builtins.open time.sleep".split()
exists, sleep, callers = os.path.exists, time.sleep, set()
print("on", flush=True)
with contextlib.ExitStack() as stack:
    mocks = {name: stack.enter_context(mock.patch(name)) for name in (*names, "socket.socket")}
    mocks["json.loads"].side_effect = lambda *_, **__: callers.add(sys._getframe(4).f_code.co_filename) or mock.DEFAULT
    os.mkdir("mocked")
    while not exists("saved"): sleep(0.01)
print("done")"""


def test_a_cell_that_has_mocked_the_standard_library_is_saved_and_runs_on(notebook, shared_site):
    notebook.wait(notebook.send("kernel_info_request", {}, "control"))
    cell = start_cell(notebook, MOCKED)
    wait_for((shared_site.root / "mocked").exists)
    post(notebook, "snapshot")
    (shared_site.root / "saved").touch()
    assert notebook.wait(cell, 60).text.split() == ["on", "done"]
    called = notebook.run("print(*(name for name, each in mocks.items() if each.mock_calls))", timeout=60)
    # By IPython's thread for the history, and by ipykernel's for a late greeting from the server.
    assert set(called.split()) <= {"threading.Event", "json.loads"}
    assert "gpusnap" not in notebook.run("print(callers)")
