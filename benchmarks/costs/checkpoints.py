"""What checkpoints cost a kernel on the CPU, and how soon an undo is done."""

from __future__ import annotations

import contextlib
import functools
import os
import statistics
import time

import psutil
from bench import CHANGE_ONE_MIB, DATA, DIGEST, bench, disk_bytes, say, seconds

from jupyter_gpusnap.units import GIB

# glibc may give the gradients' pages back after each step, as the heap happens to lie, which costs far more than we do.
# M_TRIM_THRESHOLD and M_MMAP_THRESHOLD stop that in both kernels.
_TRAINING = """
import ctypes, time, torch
ctypes.CDLL(None).mallopt(-1, 2**30); ctypes.CDLL(None).mallopt(-3, 2**25)
torch.set_num_threads(1)
model = torch.nn.Sequential(*(part for _ in range(8) for part in (torch.nn.Linear(1024, 1024), torch.nn.GELU())))
optimizer, batch = torch.optim.Adam(model.parameters(), 1e-5), torch.randn(64, 1024)
def step():
    (model(batch) - batch.sin()).square().mean().backward()
    optimizer.step(); optimizer.zero_grad()
step()
"""
_TEN_MINUTES = """
steps, stood, end = 0, 0.0, time.monotonic() + 600
while (before := time.monotonic()) < end:
    ran = time.thread_time()
    step()
    steps, stood = steps + 1, stood + time.monotonic() - before - (time.thread_time() - ran)
print(steps, stood)
"""


def undo() -> None:
    with bench("every-cell") as it:
        notebook, waits, undos = it.notebook, [], []
        notebook.run(DATA.format(GIB))
        for _ in range(99):
            notebook.wait_for_checkpoint()
            notebook.run(CHANGE_ONE_MIB)
            waits.append(seconds(notebook.run, "%gpusnap checkpoints"))
        notebook.wait_for_checkpoint()
        size = disk_bytes(it.store.root) - it.store.usage(with_checkpoints=True).libraries
        say("100 checkpoints of 1 GiB, 1 MiB changed for each, less libraries", f"{size / GIB:.2f} GiB", "1.5 GiB")
        say(f"The longest wait of a cell ({statistics.median(waits):.2f} s as a rule)", f"{max(waits):.2f} s", "2.5 s")
        for _ in range(9):
            digest = notebook.run(DIGEST)
            notebook.run(CHANGE_ONE_MIB)
            notebook.wait_for_checkpoint()
            undos.append(seconds(notebook.run, "%gpusnap undo"))
            it.require(digest)
        say("An undo in that kernel: the median of 9", f"{statistics.median(undos):.2f} s", "1.5 s")


def run_all() -> None:
    def run(mode: str) -> float:
        with bench(mode) as it:
            it.notebook.run("%gpusnap status")
            return seconds(lambda: list(map(it.notebook.wait, [it.notebook.submit(f"x = {n}") for n in range(200)])))

    off, auto = map(statistics.median, zip(*((run("off"), run("auto")) for _ in range(5)), strict=True))
    say(f"Run All of 200 trivial cells, against {off:.2f} s with `off`", f"{auto - off:+.2f} s", "1 s")


def _move(server: int, core: int) -> None:
    for process in psutil.Process(server).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, [core])


def training() -> None:
    """Both at once, so that the host's speed is the same. Each has one core, also for storing its checkpoints.

    They swap cores every few seconds, as two cores of a virtual machine need not be equally fast.
    """
    cores = sorted(os.sched_getaffinity(0))[:2]
    with contextlib.ExitStack() as stack:
        notebooks = [
            stack.enter_context(bench(mode, preexec_fn=functools.partial(os.sched_setaffinity, 0, [core]))).notebook
            for mode, core in zip(("off", "auto"), cores, strict=True)
        ]
        for notebook in notebooks:
            notebook.run(_TRAINING)
        notebooks[1].wait_for_checkpoint()
        cells = [notebook.submit(_TEN_MINUTES) for notebook in notebooks]
        for _ in range(120):
            time.sleep(5)
            cores.reverse()
            for notebook, core in zip(notebooks, cores, strict=True):
                _move(notebook.server.process.pid, core)
        (steps_off, off), (steps, auto) = (
            map(float, notebook.wait(cell).text.split()) for notebook, cell in zip(notebooks, cells, strict=True)
        )
        inside = sum(each["inside_cell"] for each in notebooks[1].look("history"))
    what = f"Ten minutes of training with {inside} checkpoints kept"
    say(f"{what}: more time off the CPU than with `off`", f"{(auto - off) / 600:.1%}", "2%")
    say("The same: fewer steps", f"{1 - steps / steps_off:.1%}", "2%")
