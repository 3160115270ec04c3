"""What a program can do with memory that the shim has in hand. On the stand-in; tests/gpu/ has the real thing."""

import subprocess
import sys

import pytest

from jupyter_gpusnap.units import MIB

from support.api import state
from support.faults import FakeGpu
from support.host import wait_for
from support.refusals import refusal
from support.stored import stored_gpu_bytes

DRIVER = """
import ctypes, hashlib, numpy, os
from ctypes import byref, c_long
cuda, M = ctypes.CDLL("libcuda.so.1"), 2**21
class Ticket(ctypes.Structure): _fields_ = [("bytes", ctypes.c_uint8 * 64)]
def attempt(name, *args): return getattr(cuda, name)(*(c_long(each) if type(each) is int else each for each in args))
def call(name, *args): assert (code := attempt(name, *args)) == 0, (name, code)
def get(name, *args): call(name, byref(value := c_long()), *args); return value.value
def view(address, size): return numpy.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
def create(size, gpu=0, exportable=1): return get("cuMemCreate", size, (ctypes.c_int * 8)(1, exportable, 1, gpu), 0)
def grant(address, size, gpu=0, flags=3): call("cuMemSetAccess", address, size, (ctypes.c_int * 3)(1, gpu, flags), 1)
def access(address, gpu, call="fakeAccess"): return get(call, (ctypes.c_int * 2)(1, gpu), address)
def fill(address, size): view(address, size)[:] = numpy.frombuffer(os.urandom(size), "u1")
"""
# As PyTorch's expandable segments: one range, in pieces whose handles are kept. Then the odd ones.
HANDLES = """
base = get("cuMemAddressReserve", 16 * M, 0, 0, 0)
handles = [create(M), create(2 * M), create(M, exportable=0), create(M), create(M), create(M)]
for handle, at, size in zip(handles, (0, 1, 3, 4, 5), (1, 2, 1, 1, 1)):
    call("cuMemMap", base + at * M, size * M, 0, handle, 0)
grant(base, 6 * M); fill(base, 6 * M)
call("cuMemRelease", handles[3])
grant(base + 5 * M, M, flags=1)
call("cuMemMap", base + 8 * M, M, 0, handles[0], 0); grant(base + 8 * M, M, flags=1)
call("cuMemMap", base + 9 * M, M, 0, handles[5], 0); grant(base + 9 * M, M); view(base + 9 * M, M)[:] = 5
call("cuMemUnmap", base + 9 * M, M)
"""


@pytest.fixture
def gpu(site):
    return FakeGpu(site)


def test_handles_mappings_and_access_outlast_the_memory_behind_them(site, gpu):
    notebook = site.start().open("a.ipynb")
    notebook.run(FakeGpu.USE + DRIVER + HANDLES)
    read = "print(hashlib.sha256(view(base, 6 * M)).hexdigest(), [access(base + at * M, 0) for at in (0, 5, 8)])"
    expected = notebook.run(read)
    assert expected.endswith("[3, 1, 1]")
    for line in ("suspend", "save one", "load one"):
        notebook.run(f"%gpusnap {line}")
        assert notebook.run(read) == expected
    # The driver has the one that cannot be written, and the one that is not mapped.
    assert stored_gpu_bytes(site, "one") == 10 * MIB
    notebook.run(
        """
view(base, M)[:] = 1; assert view(base + 8 * M, M).all()
call("cuMemMap", base + 9 * M, M, 0, handles[5], 0); grant(base + 9 * M, M); assert (view(base + 9 * M, M) == 5).all()
call("cuMemGetAllocationPropertiesFromHandle", kind := (ctypes.c_int * 8)(), handles[2]); assert kind[:3] == [1, 0, 1]
assert attempt("cuMemRelease", handles[3]) == 1 and get("cuMemRetainAllocationHandle", base + 4 * M + 9) == handles[3]
assert attempt("cuMemUnmap", base + 2 * M, M) == 1
os.close(get("cuMemExportToShareableHandle", handles[1], 1, 0))"""
    )
    assert "has exported GPU memory" in refusal(notebook)
    notebook.run(
        """
call("cuMemUnmap", base, 6 * M); call("cuMemUnmap", base + 8 * M, 2 * M)
for handle in handles: call("cuMemRelease", handle)
assert not [each for each in os.scandir("/proc/self/fd") if "fake-gpu" in os.path.realpath(each)]"""
    )
    assert state(notebook)["fast_memory"]["bytes"] == 0


CHURN = """
import concurrent.futures
pool, base = concurrent.futures.ThreadPoolExecutor(1), get("cuMemAddressReserve", 2 * M, 0, 0, 0)
call("cuMemMap", base, M, 0, kept := create(M), 0); grant(base, M); fill(base, M); expected = bytes(view(base, M))
def churn():
    call("cuMemMap", base + M, M, 0, kept, 0); grant(base + M, M)
    block = get("cuMemAlloc_v2", M); view(block, M)[:] = view(base + M, M)
    call("cuMemUnmap", base + M, M)
    found = bytes(view(block, M))
    call("cuMemFree_v2", block)
    return found
"""


def test_a_thread_that_is_held_in_any_call_of_a_hook_goes_on_with_the_right_memory(site, gpu):
    notebook = site.start().open("a.ipynb")
    notebook.run(FakeGpu.USE + DRIVER + CHURN)
    for calls in range(10):  # that it makes of the driver
        gpu.fail_once("Linger", 1, after=calls)
        notebook.run("done = pool.submit(churn)")
        wait_for(lambda: not (gpu.folder / "Linger").exists())
        notebook.run("%gpusnap suspend")
        notebook.run("assert done.result() == expected == bytes(view(base, M))")


LINKED = """
int cuPointerGetAttribute(void *, int, long);
long context_of(long address) { long context = 0; cuPointerGetAttribute(&context, 1, address); return context; }
"""
ATTRIBUTES = """
def describe(address):
    names, values = (ctypes.c_int * 8)(1, 6, 9, 10, 12, 14, 15, 21), (c_long * 8)()
    places = (c_long * 8)(*(ctypes.addressof(values) + 8 * n for n in range(8)))
    call("cuPointerGetAttributes", 8, names, places, address)
    assert values[:] == [get("cuPointerGetAttribute", name, address) for name in names]
    call("cuMemGetAddressRange_v2", byref(c_long()), byref(size := c_long()), address)
    linked.context_of.restype = c_long
    retained = attempt("cuMemRetainAllocationHandle", byref(c_long()), address)
    return *values, size.value, retained, access(address, 0, "cuMemGetAccess"), linked.context_of(c_long(address))
linked, block = ctypes.CDLL("liblinked.so"), get("cuMemAlloc_v2", 3 * M + 9)
print(describe(block + 9)); call("cuPointerSetAttribute", byref(ctypes.c_int(1)), 6, block); print(describe(block))
get("cuPointerGetAttribute", 5, other := get("cuMemAlloc_v2", M)); print(describe(other))
"""


def test_a_block_answers_as_the_drivers_own_memory_does_also_to_a_library_that_is_linked_to_it(site, gpu):
    flags = ["-shared", "-fPIC", "-xc", "-", "-xnone", gpu.folder / "libcuda.so.1"]
    subprocess.run(["cc", *flags, "-o", gpu.folder / "liblinked.so"], input=LINKED.encode(), check=True)
    code = FakeGpu.USE + DRIVER + ATTRIBUTES
    plain = subprocess.run([sys.executable, "-c", code], env=site.env, capture_output=True, text=True, check=True)
    notebook = site.start().open("a.ipynb")
    assert notebook.run(code) == plain.stdout.strip()
    assert state(notebook)["fast_memory"]["bytes"] == 10 * MIB
    notebook.run("assert get('cuCtxGetFlags') & 0x80  # the only way to have such memory's copies wait")


CHILD = f"{FakeGpu.CHILD}in_child({FakeGpu.USE + DRIVER!r})\n"


def test_a_block_is_shared_with_a_child_and_saved_once_it_is_not(any_site):
    FakeGpu(any_site)
    notebook = any_site.start().open("a.ipynb")
    notebook.run(FakeGpu.USE + DRIVER + "block = get('cuMemAlloc_v2', 2 * M); view(block, 2 * M)[:] = 1")
    notebook.run("%gpusnap save one\n%gpusnap load one")
    notebook.run(
        CHILD
        + """
call("cuIpcGetMemHandle", byref(ticket := Ticket()), block + 9)
call("cuIpcGetMemHandle", byref(again := Ticket()), block)
assert bytes(ticket) == bytes(again) and attempt("cuIpcOpenMemHandle_v2", byref(c_long()), ticket, 1) == 201
in_child(f"ticket = Ticket.from_buffer_copy({bytes(ticket)}); at = get('cuIpcOpenMemHandle_v2', ticket, 1)")
assert in_child("view(at, 2 * M)[-1] += 1; result = get('cuIpcOpenMemHandle_v2', ticket, 1) == at")
assert view(block, 2 * M)[-1] == 2
opens = "result = attempt('cuIpcOpenMemHandle_v2', byref(c_long()), ticket, 1)"
assert in_child(f"ticket.bytes[30] ^= 1; {opens}; ticket.bytes[30] ^= 1") == 400
assert in_child("call('cuIpcCloseMemHandle', at); result = int(view(at, M)[0])") == 1"""
    )
    error = refusal(notebook)
    assert "The kernel has exported GPU memory" in error and "has another process's GPU memory open" in error
    notebook.run(
        "in_child('call(\"cuIpcCloseMemHandle\", at)'); call('cuMemFree_v2', block); assert in_child(opens) == 400"
    )
    notebook.run("%gpusnap save two")


SECOND_GPU = """
as_pytorch = ctypes.CFUNCTYPE(c_long, c_long)(("allocate", ctypes.CDLL("libc10_cuda.so")))
early, anothers = as_pytorch(2 * M), get("cuMemAlloc_v2", 2 * M); fill(early, 2 * M)
assert access(early, 1) == 0
call("cuCtxSetCurrent", get("cuDevicePrimaryCtxRetain", 1))
late, own = as_pytorch(2 * M), get("cuMemAddressReserve", M, 0, 0, 0)
call("cuMemMap", own, M, 0, create(M, gpu=1), 0); grant(own, M, gpu=1); fill(own, M)
call("cuMemcpy", late, early, 2 * M)
"""


def test_memory_on_two_linked_gpus_comes_back_where_it_was_and_as_reachable(site, gpu):
    gpu.build("libc10_cuda.so", "fake_cudart.c")
    notebook = site.start(env={"FAKE_GPU_COUNT": "3", "FAKE_NVLINK": "1"}).open("a.ipynb")
    notebook.run(FakeGpu.USE + DRIVER + SECOND_GPU)
    read = """
places = early, late, own
print([(get("cuPointerGetAttribute", 9, at), *(access(at, gpu) for gpu in range(3))) for at in places])
print([hashlib.sha256(view(at, M)).hexdigest() for at in places])"""
    expected = notebook.run(read)
    assert expected.startswith("[(0, 3, 3, 0), (1, 3, 3, 0), (1, 0, 3, 0)]")
    for line in ("save one", "suspend", "load one"):
        notebook.run(f"%gpusnap {line}")
        assert notebook.run(read) == expected
    assert state(notebook)["fast_memory"]["bytes"] == 10 * MIB and stored_gpu_bytes(site, "one") == 10 * MIB

    notebook.run(
        CHILD
        + """
call("cuIpcGetMemHandle", byref(ticket := Ticket()), early)
in_child(f"at = get('cuIpcOpenMemHandle_v2', Ticket.from_buffer_copy({bytes(ticket)}), 1)")
assert in_child("get('cuDevicePrimaryCtxRetain', 1); result = [access(at, gpu) for gpu in range(3)]") == [3, 3, 0]
child.kill(); child.wait(); call("cuMemFree_v2", early)"""
    )
    notebook.run("call('cuMulticastCreate', byref(c_long()), None)\n%gpusnap save two")
    assert stored_gpu_bytes(site, "two") == 0 and "multicast" in state(notebook)["fast_memory"]["reason"]
