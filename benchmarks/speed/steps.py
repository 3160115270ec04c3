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

_PAIRS, _TURNS, _STEPS = 3, 10, 5


def _one_pair(workload: Workload, folder: Path, criu: str) -> list[float]:
    for name in ("ours", "stock"):
        (folder / name).mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(ours.running_server(folder / "ours"))
        plain = stock.Kernel(folder / "stock", criu, gpu=False)
        stack.callback(plain.end)
        times: dict[Run, list[float]] = {server.open("warm.ipynb").run: [], stack.enter_context(plain.connected()): []}
        for run in times:
            run(f"import timeit\n{workload.warm}")
        for run in list(times) * _TURNS:
            times[run] += json.loads(run(f"print(timeit.repeat(lambda: {workload.step}, number=1, repeat={_STEPS}))"))
    return [statistics.median(each) for each in times.values()]


def table(workload: Workload, folder: Path, criu: str) -> str:
    rows = ["| Training step | gpusnap | Plain | Slower by |", "| --- | --- | --- | --- |"]
    for number in range(1, _PAIRS + 1):
        supervised, plain = _one_pair(workload, folder / str(number), criu)
        rows.append(
            f"| Pair {number} | {supervised * 1e3:.1f} ms | {plain * 1e3:.1f} ms | {supervised / plain - 1:+.1%} |"
        )
    return "\n".join(rows)
