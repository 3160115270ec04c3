"""What a save adds to the disk, and whether many saves slow a load or a list."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable

from bench import CHANGE_ONE_MIB, DATA, DIGEST, Bench, bench, say, seconds, serving

from jupyter_gpusnap.store import layout, manifest
from jupyter_gpusnap.units import GIB, MIB

_LISTS: dict[str, Callable[[Bench], object]] = {
    "over REST": lambda it: it.server.call("GET", "api/gpusnap/snapshots"),
    "by `%gpusnap list --all`": lambda it: it.notebook.run("%gpusnap list --all"),
}


def unchanged() -> None:
    with bench() as it:
        it.notebook.run("import numpy")
        it.save("first")
        added = max(it.save(f"again {number}") for number in range(5))
    say("A kernel that has imported NumPy, saved again: the most of 5", f"{added / MIB:.1f} MiB", "5 MiB")


def scattered() -> None:
    with bench() as it:
        it.notebook.run(DATA.format(GIB))
        it.save("first")
        digest = it.notebook.run(f"data[:: 2**17] += 1\n{DIGEST}")
        say("1 GiB with one value changed in every MiB, saved again", f"{it.save('second') / GIB:.2%}", "8%")
        it.notebook.ask("restore", name="second")
        it.require(digest)


def age() -> None:
    with bench() as it:
        it.notebook.run(DATA.format(32 * MIB))
        digests = {}
        for number in range(200):
            digests[str(number)] = it.notebook.run(f"{CHANGE_ONE_MIB}\n{DIGEST}")
            it.notebook.ask("snapshot", name=str(number))

        def load(name: str) -> float:
            taken = seconds(it.notebook.ask, "restore", name=name)
            it.require(digests[name])
            return taken

        first, last = map(statistics.median, zip(*((load("0"), load("199")) for _ in range(9)), strict=True))
    say(f"A load of the 200th save in a row ({last:.2f} s), against the first", f"{last / first:.2f}x", "1.2x")


def listing() -> None:
    """They are copies of one real snapshot, in 50 notebooks."""
    with bench() as it:
        it.notebook.run(DATA.format(MIB) + "; a, b, c, d, e, f = (data.copy() for _ in range(6))")
        it.save("0")
        (entry,) = it.store.entries()
        real = (entry.folder / layout.MANIFEST).read_bytes()
        files = [path.relative_to(entry.folder) for path in entry.folder.glob(f"{layout.CHUNKS}/*")]
        for number in range(1, 2000):
            (folder := entry.folder.with_name(f"{number:024x}")).mkdir(mode=0o700)
            (folder / layout.CHUNKS).mkdir(mode=0o700)
            for file in (*files, layout.CONTENTS, layout.HINTS):
                os.link(entry.folder / file, folder / file)
            fields = {"id": folder.name, "name": str(number), "notebook": f"/notebooks/{number % 50}.ipynb"}
            (folder / layout.MANIFEST).write_bytes(manifest.edit(real, **fields))

        for way, work in _LISTS.items():
            first, *later = (seconds(work, it) for _ in range(6))
            say(f"Listing 2,000 {way} ({first:.2f} s once copied in)", f"{statistics.median(later):.2f} s", "0.3 s")
        with serving(it.server.root.parent / "next", it.store) as after:
            after.notebook.run("%gpusnap status")
            for way, work in _LISTS.items():
                say(f"The same {way}, the first time in the next server", f"{seconds(work, after):.2f} s", "0.3 s")
