"""A kernel that dies is restarted as ever, and its user is told what happened and can go back."""

import re
import signal

import pytest

from support.api import failure, post, start_cell, state
from support.checkpoints import QUICK_RESTARTS, crash, history, restarted, settled
from support.faults import FakeGpu, busy_disk, hurry_checkpoints
from support.host import alive, kernel_of, processes_of, supervisor_of, wait_for

TRAINING = """
steps = 1; print("on")
while not os.path.exists("go"): time.sleep(0.01)
steps = 2
if not os.path.exists("fixed"): ctypes.string_at(0)
"""


def test_the_cause_the_cell_and_the_loss_are_told_and_a_load_goes_back(any_site):
    notebook = any_site.start("--GpuSnapApp.checkpoints=every-cell", *QUICK_RESTARTS).open("a.ipynb")
    assert "It had no checkpoint." in crash(notebook, "import os; os._exit(0)")
    notebook.run("import ctypes, os; x = 1")
    notebook.run("x = 2")
    assert re.sub(r" and \d+ s of work", "", crash(notebook, "x = 3; ctypes.string_at(0)")).endswith(
        "gpusnap: The kernel crashed in cell [3] `x = 3; ctypes.string_at(0)`: a segmentation fault. "
        "Its last checkpoint lacks 1 cell. `%gpusnap load` goes back to it.\n"
    )
    told = state(notebook)["last_crash"]
    assert (told["exit_code"], told["cell"]["execution_count"], told["recovered"]) == (128 + signal.SIGSEGV, 3, False)
    assert "`%gpusnap load` brings back" in failure(notebook, "%gpusnap undo")
    recovered = post(notebook, "restore", name=told["snapshot"])
    assert recovered["last_crash"]["recovered"] and recovered["undone_cells"] == [told["cell"]]
    assert notebook.run("%gpusnap undo\nprint(x)").endswith("\n1")

    # With no cell to show it under, the next one does. After the undo, the newest checkpoint is not the last.
    notebook.run("%gpusnap undo")
    supervisor = supervisor_of(notebook)
    kernel_of(notebook).kill()
    restarted(notebook, supervisor)
    assert "crashed between cells: it was killed with SIGKILL" in notebook.run("pass")
    assert notebook.run("%gpusnap load\nprint(x)").endswith("\n1")

    notebook.server.call("POST", f"api/kernels/{notebook.kernel_id}/restart", {})
    assert state(notebook)["last_crash"] is None


def test_recovery_does_not_run_the_fatal_cell_again(site):
    hurry_checkpoints(site, IDLE_SECONDS=0.1, SHORTEST_INTERVAL=0.5, _CELL_SHARE=999)
    server = site.start(*QUICK_RESTARTS)
    notebook = server.open("a.ipynb")

    def stopped(line):
        result = notebook.wait(notebook.submit(line))
        return result.replies[0]["ename"] == "KeyboardInterrupt" and notebook.run("print(steps)") == "1"

    notebook.run("import ctypes, os, time")
    settled(notebook)
    start_cell(notebook, TRAINING)
    wait_for(lambda: history(notebook)[0]["inside_cell"])
    post(notebook, "checkpoints", mode="off")
    post(notebook, "snapshot", name="training")
    supervisor = supervisor_of(notebook)
    (site.root / "go").touch()
    restarted(notebook, supervisor)
    assert state(notebook)["last_crash"]["lost_cells"] == 0
    assert stopped("%gpusnap load")

    (site.root / "fixed").touch()
    notebook.run("%gpusnap load training --continue")
    assert notebook.run("print(steps)") == "2"

    # When a container is killed for its memory, nothing is left to record a crash.
    (site.root / "go").unlink()
    post(notebook, "checkpoints", mode="auto")
    cell = start_cell(notebook, TRAINING)
    wait_for(lambda: (last := history(notebook)[0])["inside_cell"] and last["cell_id"] == f"cell-{cell}")
    post(notebook, "checkpoints", mode="off")
    post(notebook, "snapshot", name="harmless")
    post(notebook, "checkpoints", mode="auto")
    wait_for(lambda: state(notebook)["checkpoints"]["last"]["name"] != "harmless")
    doomed = processes_of(server)
    server.process.send_signal(signal.SIGSTOP)
    supervisor_of(notebook).kill()
    server.stop(signal.SIGKILL)
    wait_for(lambda: not any(map(alive, doomed)))
    (site.root / "go").touch()
    notebook = site.start("--GpuSnapApp.checkpoints=off").open("a.ipynb")
    assert stopped("%gpusnap load") and stopped("%gpusnap load harmless --stop")


def test_a_second_crash_does_not_hide_the_work_before_the_first(site):
    notebook = site.start("--GpuSnapApp.checkpoints=every-cell", *QUICK_RESTARTS).open("a.ipynb")
    for cells in ("import os; data = os.urandom(2**25)", "import os"):
        notebook.run(cells)
        crash(notebook, "os.abort()")
    assert "holds less work" in notebook.run("%gpusnap load") and notebook.run("print(len(data))") == str(2**25)


def test_only_an_error_that_may_have_ended_the_gpu_names_the_way_back(site):
    def told(error):
        return notebook.wait(notebook.submit(f"raise RuntimeError({error!r})")).text

    notebook = site.start().open("a.ipynb")
    notebook.run("%gpusnap save a")
    for error in ("CUDA error: an illegal memory access was encountered", "cudaErrorInvalidPc", "CUDA_ERROR_ASSERT"):
        assert told(error).startswith("gpusnap: After this error the kernel cannot use the GPU again")
    for error in ("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED", "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"):
        assert "If so, `%gpusnap undo` gives a working GPU back" in told(error)
    for error in ("CUDA out of memory.", "CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling", "misaligned address"):
        assert told(error) == ""


@pytest.mark.parametrize("flood", ["print('x' * 10**5, flush=True)", "for _ in range(100): display(0)"])
def test_the_way_back_gets_past_the_servers_limit_on_output(site, flood):
    """A device-side assert prints a line for each of thousands of threads."""
    limits = ("rate_limit_window=600", "iopub_data_rate_limit=1000", "iopub_msg_rate_limit=1")
    notebook = site.start(*QUICK_RESTARTS, *(f"--ZMQChannelsWebsocketConnection.{each}" for each in limits)).open("a")
    notebook.run(f"import os\ndef flood():\n  for _ in range(7):\n    {flood}\n%gpusnap save a")
    failed = notebook.wait(notebook.submit("flood(); raise RuntimeError('CUDA error: an illegal instruction')"))
    assert "rate exceeded" in failed.text and "gives a working GPU back" in failed.text
    assert "reports a device-side assert" in failed.text
    assert [each["content"]["ename"] for each in failed.outputs if "ename" in each["content"]] == ["RuntimeError"]
    wait_for(lambda: notebook.server.call("GET", f"api/kernels/{notebook.kernel_id}")["execution_state"] == "idle")
    assert "`%gpusnap load` goes back to it" in crash(notebook, "flood(); __import__('time').sleep(0.5); os.abort()")


def test_the_way_back_is_named_while_the_first_checkpoint_is_being_stored(site):
    gpu, busy = FakeGpu(site), busy_disk(site)
    notebook = site.start("--GpuSnapApp.checkpoints=every-cell").open("a.ipynb")
    notebook.run("pass")
    settled(notebook)  # making the store waits for the disk
    notebook = notebook.server.open("b.ipynb")
    busy.touch()
    try:
        notebook.run(f"{FakeGpu.USE}\nx = 1")
        notebook.run("# It waits for the capture.")
        gpu.fail_always("Lock", 710)
        failed = notebook.wait(notebook.submit("x = 2; raise RuntimeError('CUDA_ERROR_ASSERT')"))
        assert "gives a working GPU back" in failed.text
        assert "run `%gpusnap undo`" in failure(notebook, "%gpusnap suspend")
    finally:
        busy.unlink()
    assert notebook.run("%gpusnap undo\nprint(x)").endswith("1")
