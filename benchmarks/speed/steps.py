"""A training step in supervised and in plain kernels. Pairs of them take turns, so that both meet the same noise."""

from __future__ import annotations

import contextlib
import json
import statistics
from pathlib import Path

import ours
import stock
from common import Run
from workloads import Workload

_PAIRS, _TURNS, _STEPS = 5, 25, 2
# The cores of a virtual machine differ in speed, so all get the same two: for the forward and the backward thread.
_SAME_CORES = "import os, timeit; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-2:])"


def _one_pair(workload: Workload, folder: Path, criu: str) -> list[list[float]]:
    for name in ("ours", "stock"):
        (folder / name).mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(ours.running_server(folder / "ours"))
        plain = stock.Kernel(folder / "stock", criu, gpu=False)
        stack.callback(plain.end)
        times: dict[Run, list[float]] = {server.open("warm.ipynb").run: [], stack.enter_context(plain.connected()): []}
        for run in times:
            run(f"{_SAME_CORES}\n{workload.warm}")
        for run in list(times) * _TURNS:
            times[run] += json.loads(run(f"print(timeit.repeat(lambda: {workload.step}, number=1, repeat={_STEPS}))"))
    return list(times.values())


def table(workload: Workload, folder: Path, criu: str) -> str:
    pairs = [_one_pair(workload, folder / str(number), criu) for number in range(_PAIRS)]
    rows = ["| Training step | gpusnap | Plain | Slower by | In each pair |", "| --- | --- | --- | --- | --- |"]
    for label, pick in (("Median", statistics.median), ("Fastest", min)):
        picked = [(pick(supervised), pick(plain)) for supervised, plain in pairs]
        supervised, plain = map(statistics.mean, zip(*picked, strict=True))
        each = ", ".join(f"{first / second - 1:+.1%}" for first, second in picked)
        rows.append(f"| {label} | {supervised:.4f} s | {plain:.4f} s | {supervised / plain - 1:+.1%} | {each} |")
    return "\n".join(rows)
