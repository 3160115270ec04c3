"""A program cannot tell the shim's blocks from the driver's own memory."""

import json

import pytest

from jupyter_gpusnap.engine import preload

from support.api import state
from support.refusals import refusal

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("fast_memory", ["fast_on"], indirect=True)]

# Each call of cuda.h that takes a pointer to device memory and is no plain copy, fill or launch, and one of each of
# those. What differs between any two processes, such as an address, is given only as far as it must agree.
CALLS = """
import ctypes, cupy, json, os
from ctypes import byref, c_long
cuda, size = ctypes.CDLL("libcuda.so.1"), 5 * 2**20 + 256
cupy.zeros(1); base = cupy.cuda.runtime.malloc(size); inside = base + 4096
def call(name, *args): return getattr(cuda, name)(*(c_long(each) if type(each) is int else each for each in args))
def get(name, *args, room=8):
    result = call(name, value := (c_long * room)(), *args)
    return [result, value[0]]
def answers():
    context, host = get("cuCtxGetCurrent")[1], ctypes.create_string_buffer(4096)
    relative = {1: context, 3: inside, 11: base}
    found = {}
    for name in range(1, 22):
        result, value = get("cuPointerGetAttribute", name, inside)
        # Ids, and how the driver has laid out its pages.
        value = bool(value) if name in (5, 7, 18, 19, 20) else value - relative.get(name, 0)
        places = ctypes.pointer((c_long * 8)())
        many = call("cuPointerGetAttributes", 1, byref(ctypes.c_int(name)), byref(places), inside)
        found[f"attribute {name}"] = result, value, many
    result = call("cuMemGetAddressRange_v2", byref(start := c_long()), byref(length := c_long()), inside)
    found["range"] = result, start.value - base, length.value
    found["sync"] = call("cuPointerSetAttribute", byref(ctypes.c_int(1)), 6, inside)
    found["is synced"] = get("cuPointerGetAttribute", 6, base)
    found["retain"] = get("cuMemRetainAllocationHandle", inside)[0]
    found["access"] = get("cuMemGetAccess", (ctypes.c_int * 2)(1, 0), base)
    found["range attribute"] = get("cuMemRangeGetAttribute", 4, 1, base, 4096)
    found["advise"] = call("cuMemAdvise", base, 4096, 1, 0), call("cuMemPrefetchAsync", base, 4096, 0, 0)
    found["attach"] = call("cuStreamAttachMemAsync", 0, base, 0, 1)
    found["pool"] = get("cuMemPoolExportPointer", base)[0]
    result, descriptor = get("cuMemGetHandleForAddressRange", base, 2**21, 1, 0)
    found["dma-buf"] = result, None if result else os.close(descriptor)
    found["register"] = call("cuMemHostRegister_v2", base, 4096, 0), call("cuMemFreeHost", base)
    found["fill"] = call("cuMemsetD8_v2", base, 1, size), call("cuStreamWriteValue32_v2", 0, base, 2, 0)
    found["copy"] = call("cuMemcpy", host, base, 4096), host[0][0]
    found["peer copy"] = call("cuMemcpyPeer", inside, context, base, context, 9)
    found["free inside"] = call("cuMemFree_v2", inside)
    return found
"""


def test_every_call_that_takes_its_pointer_answers_alike_also_after_a_save(site):
    server = site.start()
    argv = server.call("GET", "api/kernelspecs/python3")["spec"]["argv"]
    site.add_kernel("plain", argv, env={preload.SWITCH: "0"})
    plain, ours = server.open("plain.ipynb", "plain"), server.open("ours.ipynb")
    plain.run(CALLS), ours.run(CALLS)
    assert state(ours)["fast_memory"]["path"] == "fast"
    for _ in range(2):
        expected, found = (json.loads(each.run("print(json.dumps(answers()))")) for each in (plain, ours))
        assert found == expected
        ours.run("%gpusnap save")


WORKER = """
def add_one(tensors, done):
    done.put([tensor.add_(1).sum().item() for tensor in tensors.get()])
"""


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True"])
def test_a_tensor_is_shared_with_a_child_also_after_a_load(site, allocator):
    (site.root / "worker.py").write_text(WORKER)
    notebook = site.start(env={"PYTORCH_CUDA_ALLOC_CONF": allocator}).open("a.ipynb")
    notebook.run("import torch, worker; both = [torch.ones(n, device='cuda') for n in (2**22, 9)]")
    notebook.run("%gpusnap save one")
    notebook.run("%gpusnap load one")
    notebook.run(
        """
context = torch.multiprocessing.get_context("spawn")
tensors, done = context.Queue(), context.Queue()
(child := context.Process(target=worker.add_one, args=(tensors, done))).start(); tensors.put(both)
assert done.get(timeout=120) == [each.sum().item() for each in both] == [2**23, 18]; child.join()"""
    )
    assert "CUDA IPC" in refusal(notebook)
