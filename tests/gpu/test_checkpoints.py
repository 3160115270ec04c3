"""Checkpoints, undo and `get` with a real driver. test_notebooks.py undoes a device-side assert."""

import pytest

from support.checkpoints import QUICK_RESTARTS, crash

pytestmark = pytest.mark.gpu

WARM = "import ctypes, cupy as cp; data = cp.random.rand(2**24)"
READ = "print(float(data.sum()), float(cp.random.rand()))"


def test_an_undo_and_a_crash_bring_the_gpu_state_back(site):
    notebook = site.start("--GpuSnapApp.checkpoints=every-cell", *QUICK_RESTARTS).open("a.ipynb")
    notebook.run(WARM)
    expected = notebook.run(f"{READ}; data[:] = 0")
    assert notebook.run(f"%gpusnap undo\n{READ}").endswith(expected)
    notebook.run("%gpusnap undo")
    crash(notebook, "data[:] = 0; ctypes.string_at(0)")
    assert notebook.run(f"%gpusnap load\n{READ}").endswith(expected)


@pytest.mark.parametrize("layer", ["Linear(64, 64)", "Conv1d(8, 8, 3)"])
def test_a_fatal_error_that_a_library_meets_first_names_the_way_back(site, layer):
    notebook = site.start("--GpuSnapApp.checkpoints=every-cell").open("a.ipynb")
    read = "print(layer(data).sum().item())"
    expected = notebook.run(
        f"import time, torch; layer, data = torch.nn.{layer}.cuda(), torch.rand(4, 8, 64).cuda()\n"
        f"index = torch.tensor([0]).cuda(); data[index]; {read}"
    )
    failed = notebook.wait(notebook.submit(f"data[index + 99]; time.sleep(1); {read}"))
    assert "`%gpusnap undo` gives a working GPU back" in failed.text, failed.error
    assert notebook.run(f"%gpusnap undo\n{read}").endswith(expected)


def test_a_variable_comes_from_a_snapshot_to_the_same_device(site):
    notebook = site.start().open("a.ipynb")
    notebook.run(f"{WARM}; import torch; model = torch.nn.Linear(2048, 2048).cuda()")
    read = "print(float(data.sum()), data.device, model.weight.sum().item(), model.weight.device)"
    expected = notebook.run(read)
    notebook.run("%gpusnap save warm\ndata[:] = 0; model.weight.data.zero_(); today = cp.ones(9)")
    notebook.run("%gpusnap get warm data model")
    assert notebook.run(read) == expected and notebook.run("print(int(today.sum()))") == "9"
