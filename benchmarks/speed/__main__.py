"""Times jupyter-gpusnap beside the stock path and the hardware's limits, and checks every state that comes back."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import platform
import signal
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import limits
import ours
import report
import steps
import stock
from common import Figures, settle
from workloads import WORKLOADS

from jupyter_gpusnap.engine.cuda import nvml
from jupyter_gpusnap.engine.isolation import privilege
from jupyter_gpusnap.server.config import configuration, settings_from
from jupyter_gpusnap.store.store import Store
from jupyter_gpusnap.units import GIB, parse_size

ON_A_GPU = ["cupy:8GiB", "torch:8GiB", "expandable:8GiB", "cupy:32GiB", "torch:32GiB", "jax:4MiB"]
ON_A_GPU += ["transformer", "compiled", "step"]


def _medians(rounds: list[Figures]) -> Figures:
    return {key: statistics.median(each[key] for each in rounds) for key in set.intersection(*map(set, rounds))}


def main() -> None:
    gpus, settings = nvml.gpus(), settings_from(configuration())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="WORKLOAD[:SIZE]", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw those with saves, as .svg or .png")
    parser.add_argument("--rounds", type=int, default=1, help="give the medians of this many")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="add the figures to this JSON file, and chart it all")
    parser.add_argument("--no-saves", action="store_true", help="only suspend and resume")
    options = parser.parse_args()
    runs = {}
    for run in options.runs or [*ON_A_GPU * bool(gpus), "numpy:1GiB"]:
        name, _, size = run.partition(":")
        if name not in WORKLOADS or (WORKLOADS[name].gpu and not gpus):
            parser.error(f"{name} is no workload, or needs a GPU")
        runs[run] = replace(WORKLOADS[name], saves=not options.no_saves), parse_size(size or "1GiB")
    if os.geteuid():
        parser.error("the stock path needs root")
    # Unwind as for Ctrl-C: the stock kernel has a session of its own, and would stay on the GPU.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    @contextlib.contextmanager
    def folder() -> Iterator[Path]:
        """On the store's disk."""
        with contextlib.closing(Store(settings.store_dir).workspace()) as workspace:
            yield workspace.path

    print(
        *(f"{gpu.model}, driver {gpu.driver}," for gpu in gpus), f"{os.cpu_count()} cores, Linux {platform.release()}"
    )
    with folder() as path:
        largest = max(size * workload.saves for workload, size in runs.values())
        rates = limits.measure(path, min(largest, 8 * GIB), any(workload.gpu for workload, _ in runs.values()))
    print("Limits:", ", ".join(f"{name} {rate / 1e9:.2f} GB/s" for name, rate in rates.items()), flush=True)
    results: report.Results = json.loads(options.keep.read_text()) if options.keep and options.keep.exists() else {}
    criu = privilege.require_criu(settings)
    for run, (workload, size) in runs.items():
        if workload.step:
            with folder() as path:
                print("\n" + steps.table(workload, path, criu), flush=True)
            continue
        rounds: dict[Any, list[Figures]] = {ours.measure: [], functools.partial(stock.measure, criu=criu): []}
        for measure in list(rounds) * options.rounds:
            with folder() as path:
                settle()
                skipped = measure is not ours.measure and not workload.by_hand
                rounds[measure].append({} if skipped else measure(workload, size, path))
        results[run] = (*map(_medians, rounds.values()), rates)
        print("\n" + report.table(run, *results[run]), flush=True)
        if options.keep:
            options.keep.write_text(json.dumps(results, indent=1))
    if options.chart and (saved := {run: each for run, each in results.items() if "save" in each[1]}):
        report.chart(saved, options.chart)


if __name__ == "__main__":
    main()
