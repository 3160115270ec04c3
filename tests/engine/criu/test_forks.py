"""Memory that several processes share counts once."""

import hashlib
import random
import re
import struct
from mmap import PAGESIZE as PAGE

import pytest

from jupyter_gpusnap.engine.criu import images, pages
from jupyter_gpusnap.engine.criu.forks import Forks
from jupyter_gpusnap.units import MIB

from support.api import failure, post, state
from support.faults import limit_memory

# `data` is the upper part of an area, which grows downwards in the parent after the fork, as it does by any allocation.
POOL = """
import ctypes, gc, mmap, multiprocessing, os, zlib
gc.disable()  # a collection writes all over the heap, which that process then shares no more
MIB = 2**20
area, shared = mmap.mmap(-1, 52 * MIB, mmap.MAP_PRIVATE), mmap.mmap(-1, 32 * MIB)
area[4 * MIB :], shared[:] = os.urandom(48 * MIB), os.urandom(32 * MIB)
def read(_=None):
    return zlib.crc32(memoryview(area)[4 * MIB :]), zlib.crc32(shared)
protect = lambda flags: ctypes.CDLL(None).mprotect(ctypes.byref(ctypes.c_char.from_buffer(area)), 4 * MIB, flags)
protect(mmap.PROT_READ)
everyone = multiprocessing.Barrier(8)
def read_in_each(_):
    everyone.wait()
    return read()
pool = multiprocessing.get_context("fork").Pool(8)
protect(mmap.PROT_READ | mmap.PROT_WRITE)
area[9 * MIB] ^= 1
ask = lambda: print(read(), set(pool.map(read_in_each, range(8), 1)))
"""


def test_a_kernel_with_eight_forks_wakes_in_the_memory_that_it_had(site):
    limit_memory(site, 450 * MIB)  # the processes' own counts add up to over 1 GiB
    notebook = site.start().open("a.ipynb")
    notebook.run(POOL)
    expected = notebook.run("ask()")
    before = state(notebook)["host_bytes"]
    assert 80 * MIB < before < 300 * MIB
    assert post(notebook, "hibernate")["hibernated_as"]
    assert notebook.run("ask()") == expected
    woken = state(notebook)["host_bytes"]
    assert woken < before + 48 * MIB

    (name,) = site.names()
    limit_memory(site, 64 * MIB)
    refusal = failure(site.reboot(notebook.server).open("b.ipynb"), f"%gpusnap load {name}")
    assert abs(float(re.search(r"needs ([\d.]+) MiB", refusal)[1]) * MIB - woken) < 16 * MIB


def image(*entries):
    payloads = []
    for kind, fields in entries:
        message = type(images.decode(b"", kind))(**fields)
        payloads.append(message.SerializeToString())
    return bytes(8) + b"".join(struct.pack("<I", len(payload)) + payload for payload in payloads)


def family(heaps, piece_size):
    """Of a parent and its forks, with one area each. Also returns the list to which each read adds its piece."""
    start, stored, contents, reads = 2**30, {}, {}, []
    files = {"pstree.img": image(*(("Process", {"pid": pid, "ppid": int(pid > 1)}) for pid in heaps))}
    for pid, heap in heaps.items():
        area = {"start": start, "end": start + len(heap), "status": pages.PLAIN_MEMORY[0]}
        run = {"vaddr": start, "pages": len(heap) // PAGE, "flags": 4}
        files[f"mm-{pid}.img"] = image(("Memory", {"vmas": [area]}))
        files[f"pagemap-{pid}.img"] = image(("PagemapHead", {"pages_id": pid}), ("Pagemap", run))
        files[f"pages-{pid}.img"] = bytes(heap)
    for name, data in files.items():
        parts = [data[at : at + piece_size] for at in range(0, len(data), piece_size)]
        stored[name] = [(hashlib.sha256(part).hexdigest(), len(part)) for part in parts]
        contents |= dict(zip(stored[name], parts, strict=True))
    return Forks(stored, lambda piece: reads.append(piece) or contents[piece]), reads


@pytest.mark.parametrize("seed", range(5))
def test_the_memory_needed_is_exact_for_a_heap_whose_changes_cluster(seed):
    chance, pieces, pages_in_each = random.Random(seed), 30, 16
    parent = chance.randbytes(pieces * pages_in_each * PAGE)
    heaps, changed = {1: parent}, 0
    for pid in (2, 3, 4):
        heaps[pid] = bytearray(parent)
        for piece in range(pieces):
            for page in range(chance.choice([0, 1, 1, pages_in_each])):
                heaps[pid][(piece * pages_in_each + page) * PAGE] ^= 1
                changed += PAGE
    forks, _ = family(heaps, pages_in_each * PAGE)
    assert forks.memory_needed(4 * len(parent), 0) == len(parent) + changed


def test_a_large_heap_is_judged_from_a_part_of_it():
    parent = random.Random(0).randbytes(1000 * 4 * PAGE)
    child = bytearray(parent)
    child[:: 4 * PAGE] = bytes(byte ^ 1 for byte in parent[:: 4 * PAGE])
    forks, reads = family({1: parent, 2: child}, 4 * PAGE)
    assert forks.memory_needed(2 * len(parent), 0) == pytest.approx(1.25 * len(parent))
    assert len(reads) < 100
