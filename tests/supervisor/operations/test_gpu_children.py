"""The GPU memory of a kernel's children takes the fast path too. On the stand-in for the driver."""

import shutil
from pathlib import Path

import pytest

from jupyter_gpusnap.engine import preload
from jupyter_gpusnap.units import MIB

from support import users
from support.api import state
from support.faults import FakeGpu
from support.host import alive, supervisor_of, wait_for
from support.stored import stored_gpu_bytes

WARM = f"""{FakeGpu.USE}{FakeGpu.ALLOCATE.replace("libcudart", "libc10_cuda")}
data = on_gpu(8 * 2**20); data[:] = numpy.frombuffer(os.urandom(len(data)), "u1")
def digest(): return hashlib.sha256(data).hexdigest()
"""
CHILD = f"{FakeGpu.CHILD}in_child({WARM!r})\n"
READ = "print(in_child('result = digest()'))"
# It is made before its parent has touched the GPU.
FORK = f"""
import multiprocessing
def run(code): return eval(compile(code, "", "eval" if code == "digest()" else "exec"), globals())
import ctypes, hashlib, numpy
pool = multiprocessing.get_context("fork").Pool(1); pool.apply(run, [{WARM!r}])
"""


def with_pytorch(site):
    (gpu := FakeGpu(site)).build("libc10_cuda.so", "fake_cudart.c")
    return gpu


def test_a_program_and_a_fork_are_saved_as_their_difference_beside_the_kernel(any_site):
    gpu, notebook = with_pytorch(any_site), any_site.start().open("a.ipynb")
    notebook.run(FORK + WARM + CHILD)
    read = f"{READ}; print(digest(), pool.apply(run, ['digest()']))"
    expected = notebook.run(read)
    notebook.run("%gpusnap save one")
    assert state(notebook)["fast_memory"]["bytes"] == 24 * MIB and gpu.copied()["CopyOut"] == 24
    notebook.run("in_child('data[-1] ^= 1')\n%gpusnap save two")
    assert gpu.copied() == {"CopyOut": 4, "CopyOnGpu": 24}
    notebook.run("%gpusnap load one")
    assert gpu.copied() == {"CopyIn": 4, "CopyOnGpu": 24} and notebook.run(read) == expected
    for line in ("suspend", "hibernate"):
        notebook.run(f"%gpusnap {line}")
        assert notebook.run(read).endswith(expected)
    notebook.run("%gpusnap get two data --as other\nassert hashlib.sha256(other).hexdigest() == digest()")


def test_a_child_takes_over_from_one_that_has_ended_and_wakes_after_its_socket_is_removed(site):
    with_pytorch(site)
    notebook = site.start().open("a.ipynb")
    notebook.run(CHILD + "%gpusnap suspend")
    expected = notebook.run(f"child.kill(); child.wait(); {FakeGpu.USE}\n{CHILD}{READ}")
    notebook.run("%gpusnap suspend")
    (socket,) = site.temp.rglob("shim-*")
    shutil.rmtree(socket.parent)
    assert notebook.run(READ) == expected
    notebook.run("%gpusnap save one")
    assert stored_gpu_bytes(site, "one") == 8 * MIB


def test_a_child_that_is_killed_while_they_sleep_costs_the_kernel_nothing(site):
    with_pytorch(site)
    notebook = site.start().open("a.ipynb")
    expected = notebook.run(f"{WARM}{CHILD}print(digest())")
    notebook.run("%gpusnap suspend")
    (child,) = (each for each in supervisor_of(notebook).children(True) if "input()" in each.cmdline()[-1])
    child.kill()
    wait_for(lambda: not alive(child))
    assert notebook.run("print(digest())") == expected


@pytest.mark.parametrize(
    "env", [{preload.SWITCH: "0"}, {"FAKE_GPU_COUNT": "2", "FAKE_NVLINK": "1"}], ids=["off", "two"]
)
def test_a_childs_memory_is_the_drivers_own_where_that_is_off_or_it_sees_several_gpus(site, env):
    with_pytorch(site)
    notebook = site.start(env=env).open("a.ipynb")
    create = "cuMemCreate(ctypes.byref(handle := ctypes.c_long()), 2**21, (ctypes.c_int * 8)(1, 1, 1), None)"
    notebook.run(f"{CHILD}assert in_child('ctypes.CDLL(\"libcuda.so.1\").{create}; result = handle.value') == 1")
    notebook.run("%gpusnap save one")
    assert stored_gpu_bytes(site, "one") == 0


def test_what_a_child_allocates_by_itself_can_be_shared_with_a_program_that_lacks_the_shim(site):
    FakeGpu(site)
    notebook = site.start().open("a.ipynb")
    notebook.run(f"{FakeGpu.CHILD}in_child({FakeGpu.USE + FakeGpu.ALLOCATE!r})")
    export = "cuIpcGetMemHandle(handle := ctypes.create_string_buffer(b'?', 64), on_gpu(2**22).ctypes)"
    notebook.run(f"""assert in_child("ctypes.CDLL('libcuda.so.1').{export}; result = handle.raw") == bytes(64)""")


@pytest.mark.parametrize("any_site", users.KINDS[:1], indirect=True)  # as root, CRIU itself keeps a deleted library
def test_a_childs_memory_comes_back_after_the_shim_has_been_upgraded(any_site):
    with_pytorch(any_site)
    shim = Path(shutil.copy(preload.LIBRARY, any_site.home))

    def upgrade():
        data = shim.read_bytes()
        shim.unlink()
        shim.write_bytes(data + b"new")

    notebook = any_site.start(env={"SHIM": str(shim)}).open("a.ipynb")
    expected = notebook.run(CHILD + READ)
    for line in ("save one", "save two", "load one", "load two", "hibernate"):
        notebook.run(f"%gpusnap {line}")
        upgrade()
        assert notebook.run(READ, timeout=60).endswith(expected)
        assert state(notebook)["fast_memory"]["bytes"] == 8 * MIB
