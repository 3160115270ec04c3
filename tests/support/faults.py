"""The test's end of injected/sitecustomize.py and the stand-ins for CUDA."""

import collections
import contextlib
import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path

from support.host import wait_for

HERE = Path(__file__).parent


class Faults:
    def __init__(self, site):
        self._folder = site.home / "faults"
        self._folder.mkdir()
        os.chown(self._folder, site.uid, -1)
        site.env |= {"FAULTS": str(self._folder), **site.python_path(HERE / "injected")}

    def steps_of(self, operation):
        """Found by running it, so that a new step cannot go untested."""
        (self._folder / "steps").unlink(missing_ok=True)
        operation()
        return list(dict.fromkeys((self._folder / "steps").read_text().splitlines()))

    def arm(self, action, step):
        (self._folder / "fault").write_text(f"{action} {step}")

    @contextlib.contextmanager
    def stopped_at(self, step, start):
        """The operation that `start` sets off stands at `step` for the length of the block."""
        self.arm("wait", step)
        started = start()
        wait_for((self._folder / "waiting").exists)
        try:
            yield started
        finally:
            (self._folder / "waiting").unlink()


def limit_memory(site, available):
    """Supervisors find only this much host memory available."""
    site.env |= {"AVAILABLE_MEMORY": str(available), **site.python_path(HERE / "injected")}


def busy_disk(site):
    """While the file that this returns is there, no supervisor's fsync ends."""
    site.env |= {"BUSY_DISK": str(site.home / "busy"), **site.python_path(HERE / "injected")}
    return site.home / "busy"


def leave_out_aliases(site):
    """As if it had been installed without a C compiler."""
    site.env |= {"NO_ALIASES": "1", **site.python_path(HERE / "injected")}


def pretend_machine(site, name):
    site.env |= {"MACHINE": name, **site.python_path(HERE / "injected")}


def pretend_linux(site, release):
    site.env |= {"LINUX": release, **site.python_path(HERE / "injected")}


def hurry_checkpoints(site, **seconds):
    """Replaces constants of budget.py. On a busy machine too, a small kernel then counts as cheap to checkpoint."""
    constants = {"_UNNOTICED_SECONDS": 999, "_DISK_BURST_SECONDS": 999, **seconds}
    site.env |= {"BUDGET": json.dumps(constants), "JUPYTER_GPUSNAP_CHECKPOINTS": "auto"}
    site.env |= site.python_path(HERE / "injected")


def end_slowly(site):
    """Each operation keeps its turn for a second after its work is done."""
    site.env |= {"SLOW_ENDING": "1", **site.python_path(HERE / "injected")}


@functools.cache
def _compiled(library, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-w", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-Wl,-soname,{library}"]
        subprocess.run(["cc", *flags, "-o", Path(folder, library), *arguments], cwd=HERE, check=True)
        return Path(folder, library).read_bytes()


class FakeGpu:
    USE = "import ctypes, os; ctypes.CDLL('libcuda.so.1').fakeUseGpu(); secret = os.urandom(8)"
    # `on_gpu(size)` is a NumPy array on memory from the stand-in for the runtime.
    ALLOCATE = """
import hashlib, numpy
runtime = ctypes.CDLL("libcudart.so"); runtime.allocate.restype = ctypes.c_void_p
def on_gpu(size):
    return numpy.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(runtime.allocate(ctypes.c_size_t(size))))
"""
    # `in_child(code)` runs that in another program, and returns what it leaves in `result`.
    CHILD = """
import subprocess, sys
loop = "while True: result = None; exec(eval(input())); print(repr(result), flush=True)"
child = subprocess.Popen([sys.executable, "-c", loop], stdin=-1, stdout=-1, text=True)
def in_child(code):
    print(repr(code), file=child.stdin, flush=True)
    return eval(child.stdout.readline())
"""

    def __init__(self, site, *compiler_flags):
        self.folder = site.home / "gpu"
        self.folder.mkdir()
        self.folder.chmod(0o777)  # the site's user may be another
        self.build("libcuda.so.1", "fake_cuda.c", "fake_memory.c", *compiler_flags)
        self.build("libcudart.so", "fake_cudart.c", *compiler_flags)
        self.set()
        site.env |= {"FAKE_GPU": str(self.folder), "LD_LIBRARY_PATH": str(self.folder)}
        site.env |= site.python_path(HERE / "injected")

    def build(self, library, *arguments):
        (self.folder / library).write_bytes(_compiled(library, *arguments))

    def set(self, **fields):
        (self.folder / "gpu.new").write_text(json.dumps(fields))
        (self.folder / "gpu.new").replace(self.folder / "gpu")

    def fail_once(self, call, code, after=0):
        (self.folder / call).write_text(f"{code} {after}")

    def fail_always(self, call, code):
        self.fail_once(call, code, after=-1)

    def copied(self):
        """The MiB of each kind of copy, since the last time that this was asked."""
        (log := self.folder / "copies").touch()
        sizes = collections.Counter()
        for call, size in map(str.split, log.read_text().splitlines()):
            sizes[call] += int(size) / 2**20
        log.unlink()
        return sizes

    def states(self):
        return [("running", "locked", "checkpointed")[int(path.read_text())] for path in self.folder.glob("state*")]
