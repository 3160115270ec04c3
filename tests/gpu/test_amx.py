"""Intel's AMX, which hosts with a GPU often have."""

import pytest

from jupyter_gpusnap.engine.tasks import amx

from support.round_trip import Case, round_trip

pytestmark = pytest.mark.gpu

# The tiles stay loaded in the main thread and in another, as in a product that a save interrupts.
TILES = """
import concurrent.futures, ctypes, mmap, os, struct
libc = ctypes.CDLL(None)
code = mmap.mmap(-1, 4096, prot=7)
# ldtilecfg [rdi]; tileloadd tmm0, [rsi + rdx]; ret. Then, at 64: tilestored [rsi + rdx], tmm0; ret.
code.write(bytes.fromhex("c4e2784907 c4e27b4b0416 c3").ljust(64) + bytes.fromhex("c4e27a4b0416 c3"))
start, kind = ctypes.addressof(ctypes.c_char.from_buffer(code)), ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)
def load(): kind(start)(struct.pack("<B15xH30xB15x", 1, 64, 16), os.urandom(1024), 64)
def store():
    rows = ctypes.create_string_buffer(1024); kind(start + 64)(None, rows, 64)
    return rows.raw[::64].hex()
assert libc.syscall(158, 0x1023, 18) == 0
other = concurrent.futures.ThreadPoolExecutor(1)
load(), other.submit(load).result()
before = store(), other.submit(store).result()
"""

PRODUCT = """
import multiprocessing, torch
pool = multiprocessing.get_context("spawn").Pool(1)
a = torch.rand(512, 512).bfloat16()
CHILD = "(lambda torch: (torch.ones(512, 512).bfloat16() @ torch.ones(512, 512).bfloat16()).sum().item())"
products = lambda: ((a @ a).float().sum().item(), pool.apply(eval, [CHILD + "(__import__('torch'))"]))
products()
"""


def test_tiles_in_use_come_back_and_a_save_leaves_them(any_site):
    if not amx.present():
        pytest.skip("this GPU's host has no AMX")
    round_trip(any_site, Case(TILES, "assert before == (store(), other.submit(store).result()); print(before)"))


def test_a_bfloat16_product_on_the_cpu_works_after_a_load(site):
    round_trip(site, Case(PRODUCT, "print(products())"))
