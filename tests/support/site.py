"""One user's world: a store, a folder of notebooks, and any number of servers, one after another."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import ClassVar

import psutil

from jupyter_gpusnap.cli.scratch_server import Server
from jupyter_gpusnap.store.store import Store

from support import forked_server, users
from support.host import alive, processes_of, send, wait_for

# Leaves out what a server or kernel does at its start that no test can see.
LEAN = Path(__file__).with_name("lean")
# For JUPYTER_CONFIG_PATH: the front ends, less the parts that run Node.js or nbconvert for each page.
FRONT_END = LEAN / "front_end"


class Site:
    extra_env: ClassVar = {}

    def __init__(self, criu, user="self", uid=users.UID):
        self.uid = uid if users.AM_ROOT and user not in ("self", "root") else os.getuid()
        # Not pytest's tmp_path: sockets need a short path.
        self.home = Path(tempfile.mkdtemp(prefix="gs-"))
        self.root, self.temp, self.data = self.home / "root", self.home / "tmp", self.home / "data"
        for folder in (self.root, self.temp):
            folder.mkdir()
        self.store = Store(self.home / "store")
        self.env = {
            # PYTEST_CURRENT_TEST turns off ipykernel's capture of file descriptors.
            **{key: value for key, value in os.environ.items() if not key.startswith(("PYTEST_", "JUPYTER_"))},
            "JUPYTER_GPUSNAP_DIR": str(self.store.root),
            "JUPYTER_GPUSNAP_CRIU": criu,
            # Each costs as much as a save. To try any test with them, set this variable.
            "JUPYTER_GPUSNAP_CHECKPOINTS": os.environ.get("JUPYTER_GPUSNAP_CHECKPOINTS", "off"),
            "JUPYTER_CONFIG_DIR": str(self.home / "config"),
            "JUPYTER_DATA_DIR": str(self.data),
            "JUPYTER_RUNTIME_DIR": str(self.home / "runtime"),
            "IPYTHONDIR": str(self.home / "ipython"),
            "HOME": str(self.home),
            "TMPDIR": str(self.temp),
            "UNSYNCED": str(self.store.root),  # a test that watches the store's syncs deletes this
            "OPENBLAS_THREAD_TIMEOUT": "4",  # or its threads spin for a while in each process that imports NumPy
            **self.extra_env,
        }
        self.env |= {"JUPYTER_CONFIG_PATH": str(LEAN), **self.python_path(LEAN)}
        if user == "self":  # or each GPU test would compile the same kernels again
            self.env.setdefault("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))
        self._servers = []
        self.enter = users.prepare(user, self)

    def start(self, *args, env=None, save_on_exit=False, **popen):
        args = [f"--GpuSnapApp.save_on_exit={save_on_exit}", *args]
        # Supervisors read their server's /proc/PID/environ, which a fork cannot change.
        if env or popen or not forked_server.can_stand_in(self.env, self.enter):
            server = Server(self.home, args, {**self.env, **(env or {})}, preexec_fn=self._before_exec, **popen)
        else:
            server = forked_server.ForkedServer(self.home, args, self.env, enter=self.enter)
        self._servers.append(server)
        return server

    def cli(self, *args, env=None):
        argv = [sys.executable, "-m", "jupyter_gpusnap.cli.main", *map(str, args)]
        env = {**self.env, **(env or {})}
        return subprocess.run(
            argv, env=env, cwd=self.root, capture_output=True, text=True, preexec_fn=self._before_exec
        )

    def popen(self, *args, env=None, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE):
        """Python, as this site's user."""
        return subprocess.Popen(
            [sys.executable, *args],
            env={**self.env, **(env or {})},
            cwd=self.root,
            stdin=stdin,
            stdout=stdout,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=self._before_exec,
        )

    def _before_exec(self):
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a suite that runs in the background has it ignored
        if self.enter:
            self.enter()

    def reboot(self, server, **options):
        """End the server, lose the temporary files and shared memory, and start another."""
        server.stop()
        for folder in (self.temp, self.home / "shm"):
            for path in folder.glob("*"):
                # A supervisor that has stayed for a job may be removing its own.
                while os.path.lexists(path):
                    with contextlib.suppress(FileNotFoundError):
                        shutil.rmtree(path) if path.is_dir() else path.unlink()
        return self.start(**options)

    def add_kernel(self, name, argv, **spec):
        path = self.data / "kernels" / name / "kernel.json"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps({"argv": argv, "display_name": name, "language": "python", **spec}))

    def python_path(self, *folders):
        return {"PYTHONPATH": os.pathsep.join(filter(None, [*map(str, folders), self.env.get("PYTHONPATH")]))}

    def names(self):
        """Without the store's lock, which only its owner may take."""
        return list(dict.fromkeys(entry.name for entry in self.store.entries()))

    def log(self):
        path = self.home / "server.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def close(self):
        for server in self._servers:
            if server.process.poll() is None:
                children = processes_of(server)
                supervisors = psutil.Process(server.process.pid).children()
                server.process.send_signal(signal.SIGSTOP)  # or it would restart them
                send(supervisors)  # their keepers end the rest
                server.stop(signal.SIGKILL)
                with contextlib.suppress(AssertionError):  # some leave on purpose
                    wait_for(lambda: not any(map(alive, children)), 0.5)  # noqa: B023
        print(self.log()[-6000:])  # pytest shows it if the test has failed
        shutil.rmtree(self.home, ignore_errors=True)
