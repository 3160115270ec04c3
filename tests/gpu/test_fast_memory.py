"""The fast path on a real GPU: that it is taken, what it stores, and that a notebook cannot tell."""

import json
import random

import pytest

from jupyter_gpusnap.engine import preload
from jupyter_gpusnap.store import layout
from jupyter_gpusnap.units import GIB, MIB

from support.api import post, state
from support.extracted import DIGESTS, digests_in
from support.faults import FakeGpu, limit_memory
from support.spin import SPIN
from support.stored import pieces_of, stored_gpu_bytes

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("fast_memory", ["fast_on"], indirect=True)]

CUPY = (
    "import cupy as xp; rand = lambda n: xp.random.default_rng().random(n, 'f4'); zeros = lambda n: xp.zeros(n, 'f4')"
)
TORCH = "import torch; torch.set_default_device('cuda'); rand, zeros = torch.rand, torch.zeros"
READ = "print([float(data[at :: 7].sum()) for at in range(7)])"


def on_fast_path(notebook):
    described = state(notebook)["fast_memory"]
    assert described["path"] == "fast", described["reason"]
    return described["bytes"]


@pytest.mark.parametrize("library", [CUPY, TORCH], ids=["cupy", "torch"])
def test_zeros_cached_blocks_and_unchanged_pieces_are_not_stored(site, library):
    notebook = site.start().open("a.ipynb")
    notebook.run(f"{library}\ndata, nothing, cached = rand(2**28), zeros(2**28), rand(2**28); del cached")
    assert on_fast_path(notebook) >= 3 * GIB
    print(notebook.run("%gpusnap save one"))
    assert GIB <= stored_gpu_bytes(site, "one") < GIB + 64 * MIB
    notebook.run("data[: 2**28 // 100] += 1")
    print(notebook.run("%gpusnap save two"))
    expected = notebook.run(READ)
    new = set(pieces_of(site, "two", "gpu")) - set(pieces_of(site, "one", "gpu"))
    assert 0 < sum(length for _, length in new) < GIB // 20
    print(notebook.run("data *= 0; nothing += 1\n%gpusnap load two"))
    assert notebook.run("assert not nothing.any()\n" + READ) == expected
    print(notebook.run("%gpusnap suspend"), notebook.run("%gpusnap resume"))
    assert on_fast_path(notebook) and notebook.run(READ) == expected


def test_a_bit_that_changes_anywhere_is_saved_and_undone(site):
    notebook, choose = site.start().open("a.ipynb"), random.Random(0)
    notebook.run(f"{CUPY}\ndata = rand(2**28 + 2**19).view('u1')\n%gpusnap save 0")
    read, size = "import hashlib; print(hashlib.sha256(data.get()).hexdigest())", GIB + 2 * MIB
    states = [notebook.run(read)]
    for number, at in enumerate([0, size - 1, *(choose.randrange(size) for _ in range(4))], 1):
        states.append(notebook.run(f"data[{at}] ^= {1 << choose.randrange(8)}\n{read}"))
        notebook.run(f"%gpusnap save {number}")
    # Or every piece would have been copied, and this would prove nothing.
    assert all((entry.folder / layout.FINGERPRINTS).exists() for entry in site.store.entries())
    for number in choose.sample(range(len(states)), len(states)):
        notebook.run(f"%gpusnap load {number}")
        assert notebook.run(read) == states[number]


@pytest.mark.whole_gpu
@pytest.mark.parametrize(
    ("env", "code", "most"),
    [
        ({}, "import jax; data = jax.random.normal(jax.random.key(0), (2**20,)); data.block_until_ready();", GIB),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, f"{TORCH}\ndata = rand(2**28)", 2 * GIB),
    ],
    ids=["jax", "expandable-segments"],
)
def test_memory_that_a_library_maps_by_itself_takes_the_fast_path(site, env, code, most):
    notebook = site.start(env=env).open("a.ipynb")
    notebook.run(code)
    expected = notebook.run(READ)
    for line in ("suspend", "save one", "load one", "save two"):
        notebook.run(f"%gpusnap {line}")
        assert notebook.run(READ) == expected and on_fast_path(notebook) >= GIB
    assert 0 < stored_gpu_bytes(site, "two") < most


IN_A_CHILD = f"""{FakeGpu.CHILD}
in_child({TORCH!r}); in_child("data = rand(2**28); torch.cuda.synchronize()")
def read(): print(in_child("result = [float(data[at :: 7].sum()) for at in range(7)]"), float(own.sum()))
{CUPY}
own = rand(2**24)
"""


def test_a_childs_memory_takes_the_fast_path_too(site):
    notebook = site.start().open("a.ipynb")
    expected = notebook.run(IN_A_CHILD + "read()")
    notebook.run("%gpusnap save one\nin_child('data[0] += 1')\n%gpusnap save two")
    for line in ("load one", "suspend"):
        notebook.run(f"%gpusnap {line}")
        assert notebook.run("read()") == expected and on_fast_path(notebook) > GIB
    assert stored_gpu_bytes(site, "one") > GIB
    assert len(set(pieces_of(site, "two", "gpu")) - set(pieces_of(site, "one", "gpu"))) < 4


@pytest.mark.whole_gpu
def test_what_jax_reserves_in_a_child_is_not_stored(site):
    notebook = site.start().open("a.ipynb")
    notebook.run(FakeGpu.CHILD)
    notebook.run("in_child('import jax; data = jax.random.normal(jax.random.key(0), (2**20,))')")
    read = "print(in_child('result = float(data.sum())'))"
    expected = notebook.run(read)
    notebook.run("%gpusnap save one\nin_child('data = data * 0')")
    for line in ("load one", "suspend"):
        notebook.run(f"%gpusnap {line}")
        assert notebook.run(read) == expected and on_fast_path(notebook) >= GIB
    assert 0 < stored_gpu_bytes(site, "one") < GIB


def test_a_save_in_the_middle_of_a_capture_spoils_nothing(site):
    notebook = site.start().open("a.ipynb")
    notebook.run(f"{CUPY}\ndata, stream = zeros(2**24), xp.cuda.Stream(non_blocking=True); data += 1")
    notebook.run("xp.cuda.runtime.deviceSynchronize(); stream.use(); stream.begin_capture(); data += 1")
    notebook.run("%gpusnap save one")
    notebook.run("stream.end_capture().launch(); assert data[-1] == 2")


STATISTICS = """
pool = xp.get_default_memory_pool()
segments = [(s["address"], [(b["size"], b["state"]) for b in s["blocks"]]) for s in torch.cuda.memory_snapshot()]
print(torch.cuda.memory_stats(), segments)
print(pool.used_bytes(), pool.free_bytes(), pool.total_bytes(), pool.n_free_blocks())
"""
SUMS = "print(float(kept.sum()), float(other.sum()))"


def test_a_save_changes_no_statistic_of_the_allocators(site):
    notebook = site.start().open("a.ipynb")
    # Each library ends with a cached block of its own, and one that shares an allocation with live data.
    notebook.run(f"{TORCH}\na, b = rand(2**26), rand(2**27); del a, b; kept = rand(2**22 + 9)")
    notebook.run(f"{CUPY}\na, b = rand(2**26), rand(2**27); del a, b; other = rand(2**22 + 9)")
    expected = notebook.run(SUMS)
    notebook.run("torch.cuda.reset_peak_memory_stats()")
    before = notebook.run(STATISTICS)
    for line in ("check", "save one", "suspend", "load one"):
        notebook.run(f"%gpusnap {line}")
        assert notebook.run(STATISTICS) == before
    assert notebook.run(SUMS) == expected
    assert stored_gpu_bytes(site, "one") < 96 * MIB


def test_without_memory_to_spare_it_streams_through_the_disk(site):
    limit_memory(site, 3 * GIB)
    notebook = site.start().open("a.ipynb")
    expected = notebook.run(f"{CUPY}\ndata = rand(2**29)\n{READ}")
    notebook.run("%gpusnap suspend")
    assert list((site.store.root / "work").iterdir())
    for line in ("save one", "resume", "save one", "load one"):
        notebook.run(f"%gpusnap {line}")
    assert notebook.run(READ) == expected
    assert stored_gpu_bytes(site, "one") >= 2 * GIB


# CuPy's step waits for the GPU, and PyTorch's runs ahead of it, also on autograd's threads.
WORK = {
    "cupy": (CUPY, "counter += 1; float(counter[0])"),
    "torch": (TORCH, "counter.add_(1); torch.autograd.grad((weights @ weights).sum(), weights)"),
}


@pytest.mark.parametrize("library", WORK)
def test_threads_that_launch_work_never_meet_unmapped_memory(site, library):
    start, step = WORK[library]
    notebook = site.start().open("a.ipynb")
    notebook.run(
        f"""{start}
import concurrent.futures, threading
counters, stop = [zeros(2**24), zeros(2**24)], threading.Event()
weights = rand(2**20).reshape(1024, 1024); getattr(weights, "requires_grad_", int)()
def step(counter): {step}
def work(counter, steps=0):
    while not stop.is_set(): step(counter); steps += 1
    return steps
step(zeros(2**24))
done = concurrent.futures.ThreadPoolExecutor(2).map(work, counters)"""
    )
    paths = []
    for verb in ("suspend", "resume", "snapshot", "suspend", "resume"):
        post(notebook, verb)
        paths.append(state(notebook)["fast_memory"])
    count = "stop.set(); print([[steps, float(c.min()), float(c.max())] for steps, c in zip(done, counters)])"
    for code in (count, "%gpusnap load\n" + count):
        for steps, least, most in json.loads(notebook.run(code).splitlines()[-1]):
            assert 0 < steps == least == most
    assert [each["reason"] for each in paths if each["path"] != "fast"] == []


def test_the_allocators_behave_as_before(site):
    notebook = site.start().open("a.ipynb")
    notebook.run(f"{TORCH}\n{CUPY}\ndata, other = torch.rand(2**28), xp.ones(2**28, 'f4')")
    notebook.run("%gpusnap suspend\nassert other.all()")
    for code in ("del data; torch.cuda.empty_cache()", "del other; xp.get_default_memory_pool().free_all_blocks()"):
        before = state(notebook)["gpu_bytes"]
        notebook.run(code)
        assert state(notebook)["gpu_bytes"] < before - 0.9 * GIB
    for code in ("torch.empty(2**40)", "xp.empty(2**40)"):
        assert notebook.wait(notebook.submit(code)).replies[0]["ename"] == "OutOfMemoryError"
    assert notebook.run("!env | grep -c libgpusnap") == "0"


def test_a_device_reset_frees_the_blocks(site):
    notebook = site.start().open("a.ipynb")
    notebook.run(f"{TORCH}\ndata = rand(2**28); torch.cuda.synchronize()")
    assert on_fast_path(notebook) >= GIB
    notebook.run("import ctypes; ctypes.CDLL(f'libcudart.so.{torch.version.cuda[:2]}').cudaDeviceReset()")
    assert state(notebook)["gpu_bytes"] < GIB
    assert state(notebook)["fast_memory"]["bytes"] == 0


def test_extract_gives_gpu_arrays_bit_for_bit(site):
    notebook = site.start().open("a.ipynb")
    notebook.run(
        f"""{CUPY}
import torch
large, small = rand(3 * 2**20).reshape(1024, -1), rand(100)
turned, pinned = large.T[::2], torch.rand(99).pin_memory()
model = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.LayerNorm(2048)).cuda().bfloat16()
optimizer = torch.optim.Adam(model.parameters())
model(torch.rand(8, 2048, device="cuda").bfloat16()).square().sum().backward(); optimizer.step()
%gpusnap save one
arrays = dict(large=large, small=small, turned=turned, pinned=pinned)
arrays |= {{f"model.{{k}}": v for k, v in model.state_dict().items()}}
for number, state in optimizer.state_dict()["state"].items():
    arrays |= {{f"optimizer.state.{{number}}.{{k}}": v for k, v in state.items()}}"""
    )
    expected = json.loads(notebook.run(DIGESTS))
    notebook.server.stop()
    result = site.cli("extract", "one", "-o", "out", env={"CUDA_VISIBLE_DEVICES": ""})
    print(result.stdout, result.stderr)
    assert digests_in(site.root / "out") == expected


@pytest.mark.parametrize("fast", ["1", "0"], ids=["shim", "driver"])
def test_a_free_waits_for_the_gpu_and_spares_a_capture(site, fast):
    notebook = site.start(env={preload.SWITCH: fast}).open("a.ipynb")
    notebook.run(
        f"""{CUPY}
{SPIN}
runtime, stream, counter = xp.cuda.runtime, xp.cuda.Stream(non_blocking=True), zeros(9)
in_use, unused = runtime.malloc(2**26), runtime.malloc(2**26)
counter += 1; runtime.deviceSynchronize()
with stream:
    spin((1,), (1,), (xp.uint64(in_use), 0.5))
    runtime.free(in_use)
    assert stream.done
    stream.begin_capture()
    counter += 1
    runtime.free(unused)
    stream.end_capture().launch()
    assert counter[0] == 2"""
    )
