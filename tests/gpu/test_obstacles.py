"""What the real driver cannot save: `check` and `save` name it alike, and the kernel is unharmed."""

import os
import subprocess
import sys

import pytest

from jupyter_gpusnap.engine.cuda import cuda_state
from jupyter_gpusnap.engine.linux import procfs

from support.api import failure
from support.host import kernel_of
from support.refusals import refusal

pytestmark = pytest.mark.gpu
on_one_path = pytest.mark.parametrize("fast_memory", ["fast_on"], indirect=True)

WARM = "import cupy as cp, ctypes, os; data, runtime = cp.random.rand(2**20), cp.cuda.runtime"
READ = "print(float(data.sum()))"
# `child(command)` gives a function that runs code in a new program, and returns what that leaves in `result`.
CHILD = f"""
import subprocess, sys
def child(*launcher):
    loop = "while True: result = None; exec(eval(input())); print(repr(result), flush=True)"
    process = subprocess.Popen([*launcher, sys.executable, "-c", loop], stdin=-1, stdout=-1, text=True)
    def run(code):
        print(repr(code), file=process.stdin, flush=True)
        return eval(process.stdout.readline())
    run({WARM!r})
    return run
"""
# Not at the start of its block, and below the size that fast_memory takes.
EXPORT = "runtime.malloc(999); address = runtime.malloc(999); result = runtime.ipcGetMemHandle(address)"
SHAREABLE = """
cuda, size, handle, fd = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(2**21), ctypes.c_uint64(), ctypes.c_int()
assert not cuda.cuMemCreate(ctypes.byref(handle), size, (ctypes.c_int * 8)(1, 1, 1), 0)
assert not cuda.cuMemExportToShareableHandle(ctypes.byref(fd), handle, 1, 0)
"""


def warm(site):
    notebook = site.start().open("a.ipynb")
    expected = notebook.run(f"{WARM}\n{CHILD}\n{READ}")

    def unharmed():
        assert notebook.run(READ) == expected

    return notebook, unharmed


def test_an_export_is_refused_until_it_is_freed_and_its_importer_stays_in_touch(site):
    notebook, unharmed = warm(site)
    handle = notebook.run(f"{EXPORT}; print(result)")
    code = f"""{WARM}
address, byte = runtime.ipcOpenMemHandle({handle}), ctypes.c_uint8()
print(flush=True); input()
runtime.memcpy(ctypes.addressof(byte), address, 1, runtime.memcpyDeviceToHost); print(byte.value)"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, text=True) as outsider:
        assert outsider.stdout.readline()
        assert "The kernel has exported GPU memory (CUDA IPC)" in refusal(notebook)
        assert "CUDA IPC" in failure(notebook, "%gpusnap suspend")
        notebook.run("runtime.memset(address, 42, 1); runtime.deviceSynchronize()")
        assert outsider.communicate("\n")[0] == "42\n"
    notebook.run("runtime.free(address)\n%gpusnap suspend")
    unharmed()


def test_both_ends_are_named_in_the_kernel_and_in_its_children(site):
    notebook, unharmed = warm(site)
    notebook.run(f"owner = child(); address = runtime.ipcOpenMemHandle(owner({EXPORT!r}))")
    error = refusal(notebook)
    assert "The kernel has another process's GPU memory open" in error and "`) has exported GPU memory" in error
    notebook.run("runtime.ipcCloseMemHandle(address); owner('runtime.free(address)')\n%gpusnap suspend")
    unharmed()

    # `stdbuf` does not pass the shim on, so only the driver can tell of this import.
    notebook.run(
        "handle = owner('result = runtime.ipcGetMemHandle(runtime.malloc(2**22))'); reader = child('stdbuf', '-oL')"
    )
    notebook.run("reader(f'runtime.ipcOpenMemHandle({handle})')")
    assert "`) has another process's GPU memory open" in refusal(notebook)
    assert notebook.run("reader('result = int(data.size)')") == str(2**20)
    unharmed()


def test_a_tensor_that_pytorch_shares_is_refused(site):
    notebook, unharmed = warm(site)
    notebook.run("import torch; shared = torch.multiprocessing.reductions.reduce_tensor(torch.ones(4, device='cuda'))")
    assert "CUDA IPC" in refusal(notebook)
    unharmed()


def test_a_shareable_handle_is_refused_until_it_is_released(site):
    notebook, unharmed = warm(site)
    notebook.run(SHAREABLE)
    assert "has exported GPU memory" in (error := refusal(notebook))
    if procfs.status(os.getpid())["Seccomp"] == "0":  # a container does not let us look at the descriptor
        assert "which is GPU memory from cuMemExportToShareableHandle" in error
    notebook.run(
        "imported = ctypes.c_uint64(); cuda.cuMemImportFromShareableHandle(ctypes.byref(imported), fd, 1)\n"
        "os.close(fd.value); cuda.cuMemRelease(handle)"
    )
    assert "has another process's GPU memory open" in refusal(notebook)
    notebook.run("cuda.cuMemRelease(imported)\n%gpusnap save")
    unharmed()


@on_one_path
def test_the_profiler_is_named_and_can_go_on(site):
    notebook, unharmed = warm(site)
    profile = """
with torch.profiler.profile() as profile: torch.ones(9, device="cuda").sum().item()
assert any(event.device_type.name == "CUDA" for event in profile.events())"""
    notebook.run("import torch; torch.ones(9, device='cuda').sum().item()\n%gpusnap save before")
    assert not cuda_state.has_been_profiled(kernel_of(notebook).pid)
    notebook.run(profile)
    assert "A GPU profiler (CUPTI" in (error := refusal(notebook)) and "`%gpusnap load before`" in error
    notebook.run(profile)
    unharmed()
    notebook.run("%gpusnap load before")
    notebook.run(profile)


@on_one_path
def test_a_dead_context_names_the_snapshot_that_brings_it_back(site):
    notebook, unharmed = warm(site)
    notebook.run("import torch; tensor = torch.ones(1, device='cuda')\n%gpusnap save good")
    assert "device-side assert" in notebook.wait(notebook.submit("tensor[torch.tensor([9]).cuda()].item()")).error
    error = refusal(notebook)
    assert "The CUDA context of the kernel is dead, as after a device-side assert" in error
    assert "`%gpusnap load good`" in error
    notebook.run("%gpusnap load good")
    unharmed()


@on_one_path
def test_opencl_is_foreseen(site):
    notebook, unharmed = warm(site)
    notebook.run("assert not ctypes.CDLL('libOpenCL.so.1').clGetPlatformIDs(0, None, ctypes.byref(ctypes.c_int()))")
    assert "NVIDIA's OpenCL driver" in refusal(notebook)
    unharmed()


def test_a_check_disturbs_neither_work_nor_a_capture(site):
    notebook, unharmed = warm(site)
    notebook.run("helper, stream, counter = child(), cp.cuda.Stream(non_blocking=True), cp.zeros(9); counter += 1")
    notebook.run("runtime.deviceSynchronize(); stream.use(); stream.begin_capture(); counter += 1")
    assert notebook.server.call("GET", f"api/gpusnap/kernels/{notebook.kernel_id}/check")["ok"]
    notebook.run("stream.end_capture().launch(); assert counter[0] == 2; helper('data.sum().item()')")
    unharmed()
