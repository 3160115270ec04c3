"""Many save and load cycles, of one kernel and of several at once, watching for anything that grows."""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from jupyter_gpusnap.cli.scratch_server import Notebook, Server
from jupyter_gpusnap.store.store import Store

WARM_UP = 10  # cycles that are run before the first reading
# Python's allocator and IPython's `In` grow a little with every cell.
TOLERANCE = {"Memory (MB)": 0.1, "Snapshots (MB)": 0.1, "Store on disk (MB)": 0.1}


def cycle(notebook: Notebook, name: str, count: int) -> None:
    for _ in range(count):
        expected = notebook.run("state = os.urandom(8).hex(); print(state)")
        notebook.run(f"%gpusnap save {name}")
        notebook.run("del state")
        notebook.run(f"%gpusnap load {name}")
        assert notebook.run("print(state)") == expected


def reading(server: Server, store: Store) -> dict[str, float]:
    time.sleep(1)  # for the last operation's threads to end
    top = psutil.Process(server.process.pid)
    processes = [top, *top.children(recursive=True)]
    files = {path.stat().st_ino: path.stat().st_size for path in store.root.rglob("*") if path.is_file()}
    return {
        "Processes": len(processes),
        "Threads": sum(process.num_threads() for process in processes),
        "Descriptors": sum(process.num_fds() for process in processes),
        "Mounts": sum(len(Path(f"/proc/{process.pid}/mountinfo").read_bytes().splitlines()) for process in processes),
        "Memory (MB)": sum(process.memory_info().rss - process.memory_info().shared for process in processes) / 1e6,
        "Snapshots (MB)": sum(snapshot.size_bytes for snapshot in store.snapshots()) / 1e6,
        "Store on disk (MB)": sum(files.values()) / 1e6,
    }


def soak(home: Path, kernels: int, cycles: int) -> bool:
    # Every other load finds the temporary folder's path in use by the kernel that it replaces, and mounts its own.
    cycles += (cycles - WARM_UP) % 2
    store = Store(home / "store")
    settings = {"store_dir": store.root, "save_on_exit": False, "checkpoints": "off"}
    server = Server(home, [f"--GpuSnapApp.{key}={value}" for key, value in settings.items()])
    try:
        notebooks = {f"k{number}": server.open(f"{number}.ipynb") for number in range(kernels)}
        readings, started = [], time.monotonic()
        for notebook in notebooks.values():
            notebook.run("import os")
        for count in (WARM_UP, cycles - WARM_UP):
            with ThreadPoolExecutor(kernels) as pool:
                list(pool.map(cycle, notebooks.values(), notebooks, [count] * kernels))
            readings.append(reading(server, store))
    finally:
        server.stop()
    print(f"\n{kernels} at once, {cycles} cycles each, no failure, {time.monotonic() - started:.0f} s\n")
    print(f"| | After {WARM_UP} | After {cycles} |\n|---|---|---|")
    first, last = readings
    for row in first:
        print(f"| {row} | {first[row]:.0f} | {last[row]:.0f} |", flush=True)
    return all(last[row] <= first[row] * (1 + TOLERANCE.get(row, 0)) for row in first)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=200)
    parser.add_argument("--kernels", type=int, default=8, help="how many then share those cycles, at once")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        steady = soak(Path(home, "one"), 1, options.cycles)
        steady &= soak(Path(home, "many"), options.kernels, max(WARM_UP + 1, options.cycles // options.kernels))
    print("Nothing grew beyond its tolerance." if steady else "SOMETHING GREW.")
    return 0 if steady else 1


if __name__ == "__main__":
    sys.exit(main())
