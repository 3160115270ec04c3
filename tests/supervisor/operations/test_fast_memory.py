"""fast_memory when things go wrong, with the real shim on a stand-in for the driver. tests/gpu/ has the real thing."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from jupyter_gpusnap.units import MIB

from support.api import failure, post, state
from support.faults import FakeGpu, Faults, limit_memory
from support.host import wait_for
from support.stored import data_files, pieces_of, stored_gpu_bytes

OUT_OF_MEMORY, NOT_READY, UNKNOWN = 2, 600, 999
WARM = """
data, zeros, small = on_gpu(21 * 2**20), on_gpu(32 * 2**20), on_gpu(1000)
data[:], zeros[:], small[:] = numpy.frombuffer(os.urandom(len(data)), "u1"), 0, 7
"""
READ = "print(hashlib.sha256(numpy.concatenate([data, zeros, small])).hexdigest())"


@pytest.fixture
def gpu(site):
    return FakeGpu(site)


def warm(server):
    notebook = server.open("gpu.ipynb")
    notebook.run(FakeGpu.USE + FakeGpu.ALLOCATE + WARM)
    expected = notebook.run(READ)

    def unharmed(notebook=notebook):
        assert notebook.run(READ, timeout=60) == expected

    return notebook, unharmed


@pytest.mark.parametrize("spare_memory", [True, False], ids=["in memory", "streamed"])
def test_each_fault_leaves_the_kernel_whole(site, gpu, spare_memory):
    if not spare_memory:
        limit_memory(site, 900 * MIB)
    notebook, unharmed = warm(site.start())
    assert "fast: 54.0 MiB" in notebook.run("%gpusnap status")

    # Before anything is given up, the driver's path takes over.
    gpu.fail_once("CopyOut", UNKNOWN, after=2)
    notebook.run("%gpusnap save by-the-driver")
    assert stored_gpu_bytes(site, "by-the-driver") == 0
    assert "driver: the last time, copying failed" in notebook.run("%gpusnap status")
    gpu.fail_once("Synchronize", UNKNOWN, after=3)
    notebook.run("%gpusnap suspend")
    assert "copying failed" in state(notebook)["fast_memory"]["reason"]
    unharmed()
    (gpu.folder / "held-in-a-call").touch()
    notebook.run("%gpusnap suspend")
    assert "in the middle of a CUDA call" in state(notebook)["fast_memory"]["reason"]
    (gpu.folder / "held-in-a-call").unlink()
    unharmed()
    # A thread that was there only once costs another try.
    gpu.fail_once("Lock", NOT_READY, after=2)
    notebook.run("%gpusnap suspend")
    assert state(notebook)["fast_memory"]["path"] == "fast"
    unharmed()

    gpu.set(free_bytes=0)  # what has not left the GPU needs no room to come back
    for call, after in (("Unmap", 1), ("Release", 1), ("Lock", 3), ("Checkpoint", 0)):
        gpu.fail_once(call, UNKNOWN, after)
        assert "The CUDA driver could not" in failure(notebook, "%gpusnap save failed")
        assert gpu.states() == ["running"]
        unharmed()

    gpu.set()
    notebook.run("%gpusnap suspend")
    assert bool(list((site.store.root / "work").iterdir())) != spare_memory
    for call, after in (("Create", 1), ("SetAccess", 1), ("Synchronize", 0), ("Synchronize", 2), ("CopyIn", 1)):
        gpu.fail_once(call, OUT_OF_MEMORY if call == "Create" else UNKNOWN, after)
        assert ("out of memory" if call == "Create" else "back on the GPU") in failure(notebook, "1")
        assert gpu.states() == ["checkpointed"]
    notebook.run("%gpusnap save asleep")
    unharmed()
    assert stored_gpu_bytes(site, "asleep") == 22 * MIB
    assert list((site.store.root / "work").iterdir()) == []
    notebook.run("data[:] = 0\n%gpusnap load asleep")
    unharmed()


def test_a_save_that_fails_while_gpu_memory_is_being_stored_leaves_nothing(site, gpu):
    faults = Faults(site)
    notebook, unharmed = warm(site.start())
    steps = faults.steps_of(lambda: notebook.run("%gpusnap save one\n%gpusnap rm one"))
    for step in steps[steps.index("writing memory") :]:
        faults.arm("fail", step)
        assert "injected" in failure(notebook, "%gpusnap save one")
        unharmed()
        assert data_files(site.store) == []


def test_a_damaged_piece_of_gpu_memory_never_runs(site, gpu):
    notebook, unharmed = warm(site.start())
    notebook.run("%gpusnap save one")
    with open(site.store.root / "chunks" / pieces_of(site, "one", "gpu")[-1][0], "r+b") as chunk:
        chunk.write(b"rot")
    notebook.run("data += 1")
    assert "damaged" in failure(notebook, "%gpusnap load one")
    notebook.run("data -= 1")
    unharmed()


def test_a_new_kernel_that_is_killed_while_its_threads_are_held_leaves_the_old_one_running(site, gpu):
    notebook, unharmed = warm(site.start())
    notebook.run("%gpusnap save one")
    gpu.fail_once("CopyOnGpu", signal.SIGKILL.value)
    assert "ended or hung" in failure(notebook, "%gpusnap load one")
    unharmed()


def test_a_traced_kernel_is_refused_and_runs_on(site, gpu):
    notebook, unharmed = warm(site.start())
    notebook.run(
        """
import subprocess, sys, threading
thread = threading.Thread(target=threading.Event().wait, daemon=True); thread.start()
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1))  # under Yama, let a child trace
code = f"import ctypes; print(ctypes.CDLL(None).ptrace(0x4206, {thread.native_id}, 0, 0), flush=True); input()"
tracer = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1)
assert tracer.stdout.readline().strip() == b"0"
"""
    )
    assert "being traced" in failure(notebook, "%gpusnap suspend")
    assert gpu.states() == ["running"]
    unharmed()


def test_a_thread_at_work_never_meets_unmapped_memory(any_site):
    FakeGpu(any_site)
    server = any_site.start()
    notebook, _ = warm(server)
    notebook.run(
        """
import threading
zeros, steps, stop = zeros[: 2**21], [], threading.Event()
def work(increment=ctypes.CDLL("libcuda.so.1").fakeIncrement):
    while not stop.is_set():
        steps.append(increment(ctypes.c_void_p(zeros.ctypes.data), ctypes.c_size_t(len(zeros)), 2000))
thread = threading.Thread(target=work); thread.start()"""
    )
    states = {"suspend": "suspended", "resume": "running", "hibernate": "hibernated", "snapshot": None}
    for verb in ("suspend", "resume", "snapshot", "hibernate", "resume", "suspend"):
        assert post(notebook, verb).get("state") == states[verb]
        assert (state(notebook)["fast_memory"] or {"path": "fast"})["path"] == "fast"
    notebook.run("stop.set(); thread.join(); assert steps and (zeros == len(steps) % 256).all()")


def test_a_suspended_kernel_whose_libraries_were_replaced_is_saved_and_stays_on_the_fast_path(any_site):
    gpu = FakeGpu(any_site)
    notebook, unharmed = warm(any_site.start())
    notebook.run("%gpusnap suspend")
    for library in gpu.folder.glob("libcudart*"):
        shutil.copy(library, gpu.folder / "new").replace(library)
    notebook.run("%gpusnap save one")
    assert gpu.states() == ["checkpointed"]
    for line in ("resume", "save two", "load one"):
        notebook.run(f"%gpusnap {line}")
        assert state(notebook)["fast_memory"]["path"] == "fast"
        unharmed()


def test_caches_are_left_alone_while_a_thread_could_need_them(site, gpu):
    notebook, _ = warm(site.start())
    notebook.run(
        "import sys, threading, time, tqdm, unittest.mock; list(tqdm.trange(1))\n"
        "sys.modules['cupy'] = unittest.mock.Mock(); asked = sys.modules['cupy'].get_default_memory_pool\n"
        "sys.modules['cupy'].cuda.MemoryHook = object"
    )
    notebook.run("%gpusnap suspend\nassert asked.call_count == 1")
    notebook.run("threading.Thread(target=lambda: time.sleep(999), daemon=True).start()")
    notebook.run("%gpusnap suspend\nassert asked.call_count == 1")


def test_pytorchs_free_blocks_are_dropped_only_if_they_are_still_free_at_the_lock(site, gpu):
    notebook, _ = warm(site.start())
    notebook.run(
        """
import itertools, sys, unittest.mock
torch = sys.modules["torch"] = unittest.mock.Mock(**{"_C._cuda_isHistoryEnabled.return_value": False})
block = {"address": data.ctypes.data + 2**20 + 512, "size": 13 * 2**20, "state": "inactive"}
torch.cuda.memory_snapshot.return_value = [{"segment_pool_id": (0, 0), "blocks": [block]}]
torch.cuda.device_count.return_value, counter, before = 2, itertools.count(), data.copy()
torch.cuda.memory_stats_as_nested_dict.side_effect = lambda gpu: gpu and next(counter)"""
    )
    notebook.run("%gpusnap suspend\nassert (data == before).all()")
    notebook.run("torch.cuda.memory_stats_as_nested_dict.side_effect = None; before[2**20 + 512 :][: 13 * 2**20] = 0")
    notebook.run("%gpusnap suspend\nassert (data == before).all()")


def test_the_shim_stays_out_of_the_way(site, gpu):
    notebook, _ = warm(site.start(env={"LD_PRELOAD": "libm.so.6"}))
    assert notebook.run("!echo $LD_PRELOAD; grep -c libgpusnap /proc/self/maps").split() == ["libm.so.6", "0"]
    notebook.run("assert runtime.finds_own_symbols()")

    # What cannot be had as a block is the driver's to give or refuse.
    gpu.fail_once("Create", OUT_OF_MEMORY)
    gpu.fail_once("SetAccess", UNKNOWN)
    notebook.run("on_gpu(2**22)[:] = 1")  # from the driver, then
    notebook.run("on_gpu(2**21)[:] = 1; assert runtime.allocate(ctypes.c_size_t(2**60)) is None")
    notebook.run("assert runtime.release(ctypes.c_void_p(zeros.ctypes.data)) == 0; del zeros")
    assert state(notebook)["fast_memory"]["bytes"] == 22 * MIB
    notebook.run("del data; runtime.reset()")
    assert "no large allocation" in state(notebook)["fast_memory"]["reason"]


LOOK_UP = """
cuda = ctypes.CDLL("libcuda.so.1")
def called(name, version, flags=0):
    function = ctypes.c_void_p()
    if result := cuda.cuGetProcAddress_v2(name.encode(), ctypes.byref(function), version, ctypes.c_long(flags), None):
        return result
    if function.value:
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long, ctypes.c_long)(function.value)(0, 0)
        return ctypes.c_char_p.in_dll(cuda, "fakeLastCall").value.decode()
"""


def test_the_shim_hands_out_the_function_of_the_version_and_stream_that_were_asked_for(site, gpu):
    notebook = site.start().open("gpu.ipynb")
    notebook.run(FakeGpu.USE + LOOK_UP)
    for asked, expected in {
        ("cuMemAlloc", 2000): "cuMemAlloc",
        ("cuMemFree", 3010): "cuMemFree",
        ("cuMemFreeAsync", 11010): None,
        ("cuMemFreeAsync", 12000): "cuMemFreeAsync",
        ("cuMemFreeAsync", 12000, 1): "cuMemFreeAsync",
        ("cuMemFreeAsync", 12000, 2): "cuMemFreeAsync_ptsz",
        ("cuDevicePrimaryCtxReset", 10020): "cuDevicePrimaryCtxReset",
        ("cuDevicePrimaryCtxReset", 11000, 2): "cuDevicePrimaryCtxReset_v2",
        ("cuDevicePrimaryCtxRelease", 7000): "cuDevicePrimaryCtxRelease",
        ("cuDevicePrimaryCtxRelease", 13000): "cuDevicePrimaryCtxRelease_v2",
        ("cuMemAlloc", 99000): 1,
    }.items():
        assert notebook.run(f"print(called{asked})") == str(expected), asked


def test_status_says_why_the_driver_does_it(site, gpu):
    gpu.build("libc10_cuda.so", "fake_cudart.c")
    server = site.start("--GpuSnapApp.fast_memory=False")
    argv = server.call("GET", "api/kernelspecs/python3")["spec"]["argv"]
    site.add_kernel("two", argv, env={"JUPYTER_GPUSNAP_FAST_MEMORY": "1", "FAKE_GPU_COUNT": "2"})
    for kernel, reason in (("python3", "fast_memory is off"), ("two", "the kernel sees 2 GPUs")):
        notebook = server.open(f"{kernel}.ipynb", kernel)
        notebook.run(FakeGpu.USE + FakeGpu.ALLOCATE.replace("libcudart", "libc10_cuda") + WARM)  # without NVLink
        notebook.run("%gpusnap suspend")
        assert f"driver: {reason}" in notebook.run("%gpusnap status")
        notebook.close()
        wait_for(lambda: not server.call("GET", "api/kernels"))


def test_a_load_on_another_gpu_tells_the_driver_both_uuids(site, gpu):
    notebook, unharmed = warm(site.start())
    notebook.run("%gpusnap save one")
    assert (gpu.folder / "moves").read_bytes() == b""
    gpu.set(uuid=f"GPU-{'ab' * 16}")
    assert f"is now on GPU-{'ab' * 16}" in notebook.run("%gpusnap load one")
    assert (gpu.folder / "moves").read_bytes() == bytes(range(16)) + b"\xab" * 16
    unharmed()


def test_work_that_outlasts_the_lock_timeout_is_not_waited_for_by_the_first_save_either(site, gpu):
    notebook, unharmed = warm(site.start("--GpuSnapApp.gpu_lock_timeout=1"))
    work = "ctypes.CDLL('libcuda.so.1').fakeIncrement, args=(None, None, 10**9), daemon=True"
    notebook.run(f"import threading, time; threading.Thread(target={work}).start(); time.sleep(0.2)")
    assert "did not finish within 1 s" in failure(notebook, "%gpusnap save")
    unharmed()


def test_a_snapshot_can_be_removed_while_a_checkpoint_is_stored_as_its_difference(site, gpu):
    faults = Faults(site)
    notebook, unharmed = warm(site.start())
    notebook.run("%gpusnap save one")
    notebook.ask("checkpoints", mode="every-cell")
    with ThreadPoolExecutor() as pool, faults.stopped_at("writing memory", lambda: notebook.run("small += 0")):
        removal = pool.submit(notebook.server.call, "DELETE", "api/gpusnap/snapshots/one")
        assert not wait([removal], timeout=1).done
    removal.result()
    assert site.names() == []
    notebook.run("data[:] = 0")
    notebook.run("%gpusnap undo")
    unharmed()
