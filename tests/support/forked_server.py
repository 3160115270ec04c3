"""A Jupyter server that is forked from a process with its imports done, which are most of a short-lived one's work."""

import atexit
import ctypes
import functools
import importlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from jupyter_gpusnap.cli.scratch_server import Server

HERE = Path(__file__).parent
_IMPORTS = [
    "jupyter_server.serverapp",
    "jupyter_server_terminals",
    "jupyterlab",
    "notebook.app",
    "ipykernel.kernelspec",
    "IPython.paths",
    "jupyter_gpusnap.engine.files.private_folders",
    "jupyter_gpusnap.server.app",
    "jupyter_gpusnap.server.provisioner",
    "jupyter_gpusnap.store.store",
    "send2trash.plat_other",
    "support.forked_server",
    "support.users",
]
_PR_SET_DUMPABLE = 4


def can_stand_in(env, enter):
    """Not where a test changes how the server's own Python starts. Of injected/, only two variables reach it."""
    path = set(env["PYTHONPATH"].split(os.pathsep)) - set(os.environ.get("PYTHONPATH", "").split(os.pathsep))
    changed = {name for name in env if env[name] != os.environ.get(name)} - {"PYTHONPATH"}
    return (
        path <= {str(HERE / "lean"), str(HERE / "injected")}
        and not any(name.startswith(("PYTHON", "LD_PRELOAD", "LC_", "LANG", "MACHINE", "LINUX")) for name in changed)
        and (enter is None or isinstance(enter, functools.partial))
    )


@functools.cache
def _context():
    forkserver.set_forkserver_preload(_IMPORTS)
    path = os.pathsep.join(filter(None, [str(HERE / "lean"), str(HERE.parent), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _serve(argv, env, cwd, log, enter):
    with open(log, "ab") as file:
        for output in (1, 2):
            os.dup2(file.fileno(), output)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if enter:
        enter()
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 1)  # as an exec would, after a change of user
    importlib.reload(sys.modules["send2trash.plat_other"])  # it has noted the home and the user
    sys.path.insert(0, str(cwd))
    sys.argv = argv[2:]
    try:
        runpy.run_module(argv[2], run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()


class _Process:
    """As much of Popen as tests use."""

    def __init__(self, *args):
        self._process = _context().Process(target=_serve, args=args)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("jupyter_server", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


class ForkedServer(Server):
    def _start(self, argv, env, home, enter):
        return _Process(argv, env, home, self.log_path, enter)
