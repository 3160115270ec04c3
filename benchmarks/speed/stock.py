"""The driver's checkpoint and CRIU on a plain ipykernel, as one would run them by hand. It needs root."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from common import IDLE_SECONDS, Figures, Run, evict, require_same, settle, sync, timing
from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.connect import write_connection_file
from workloads import Workload

from jupyter_gpusnap.engine.cuda import libcuda
from jupyter_gpusnap.engine.linux import libc
from jupyter_gpusnap.units import GIB

_LARGEST_FOR_OTHER_TOOLS = 8 * GIB  # they need room for a second copy


class Kernel:
    def __init__(self, folder: Path, criu: str, gpu: bool) -> None:
        self.images = folder / "images"
        self._folder, self._criu, self._driver = folder, criu, libcuda.open_driver() if gpu else None
        self._file, _ = write_connection_file(str(folder / "kernel.json"), ip=str(folder / "k"), transport="ipc")
        env = {**os.environ, "IPYTHONDIR": str(folder), "TORCHINDUCTOR_CACHE_DIR": str(folder / "compiled")}
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", self._file, "--HistoryManager.enabled=False"]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        libc.become_subreaper(True)  # so that `end` can wait for a restored kernel too
        self._started = subprocess.Popen(argv, env=env, cwd=folder, start_new_session=True, **quiet)
        self.pid = self._started.pid

    @contextlib.contextmanager
    def connected(self) -> Iterator[Run]:
        client = BlockingKernelClient(connection_file=self._file)
        client.load_connection_file()
        client.context.reconnect_ivl = 5
        client.start_channels(hb=False, stdin=False, control=False, iopub=False)

        def run(code: str) -> str:
            # The output comes back in the reply, so that no time goes into waiting for a subscription.
            wrapped = (
                f"with __import__('contextlib').redirect_stdout(_out := __import__('io').StringIO()): exec({code!r})"
            )
            reply = client.execute(wrapped, user_expressions={"out": "_out.getvalue()"}, reply=True, timeout=1800)
            if reply["content"]["status"] != "ok":
                raise RuntimeError("{ename}: {evalue}".format(**reply["content"]))
            return reply["content"]["user_expressions"]["out"]["data"]["text/plain"][1:-3]

        try:
            yield run
        finally:
            client.context.destroy(0)
            time.sleep(0.2)  # until the kernel has seen that, it cannot be dumped

    def suspend(self) -> None:
        for action in ("lock", "checkpoint") if self._driver else ():
            self._driver.act(action, self.pid)

    def resume(self) -> None:
        if self._driver:
            self._driver.restore(self.pid, ())
            self._driver.act("unlock", self.pid)

    def criu(self, *arguments: str) -> None:
        for folder in (self.images, self._folder / "no-plugins"):
            folder.mkdir(exist_ok=True)
        options = ["--images-dir", str(self.images), "--libdir", str(self._folder / "no-plugins"), "--tcp-close"]
        options += ["--file-locks", "--manage-cgroups=ignore", "--network-lock", "skip"]
        result = subprocess.run([self._criu, *arguments, *options], capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(result.stderr[-500:])

    def dump(self) -> None:
        self.criu("dump", "--tree", str(self.pid), "--leave-running", "--ghost-limit", "1G")

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.killpg(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)


def measure(workload: Workload, size: int, folder: Path, criu: str) -> Figures:
    figures: Figures = {}
    kernel = Kernel(folder, criu, workload.gpu)
    try:
        with kernel.connected() as run:
            run(f"size = {size}\n{workload.warm}")
            expected = run(workload.digest)
            if not workload.saves:
                for name, step in (("suspend", kernel.suspend), ("resume", kernel.resume)):
                    with timing(figures, name):
                        step()
                require_same(run, workload, expected)
                return figures
            if size <= _LARGEST_FOR_OTHER_TOOLS:
                _other_tools(run, workload, folder, figures)
            # A plain dump fails on these.
            run("import sys\nif m := sys.modules.get('torch._inductor.async_compile'): m.shutdown_compile_workers()")

        settle()
        with timing(figures, "save"):
            with timing(figures, "standstill"):
                with timing(figures, "suspend"):
                    kernel.suspend()
                kernel.dump()
                with timing(figures, "resume"):
                    kernel.resume()
            sync(kernel.images)
        with kernel.connected() as run:
            require_same(run, workload, expected)
        figures["bytes"] = sum(path.stat().st_size for path in kernel.images.iterdir())

        for name in ("load", "cold load"):
            kernel.end()
            if name == "cold load":
                evict(kernel.images)
            with contextlib.ExitStack() as stack:
                with timing(figures, name):
                    kernel.criu("restore", "--restore-detached")
                    kernel.resume()
                    (run := stack.enter_context(kernel.connected()))("pass")
                require_same(run, workload, expected)

        # Without a GPU, getting pages for the images is most of a save, and after a rest that can take far longer.
        if not workload.gpu:
            shutil.rmtree(kernel.images)
            time.sleep(IDLE_SECONDS)
            with timing(figures, "save after rest"):
                kernel.dump()
                sync(kernel.images)
    except (RuntimeError, libcuda.DriverError) as error:
        print(f"The stock path failed: {error}")
    finally:
        kernel.end()
    return figures


def _other_tools(run: Run, workload: Workload, folder: Path, figures: Figures) -> None:
    """For scale only: neither brings back a process."""
    path = folder / "other"
    tool, save, load = "dill", "import dill; dill.dump(data, file)", "dill.load(file)"
    if workload.tensors:
        tool, save, load = "torch.save", f"torch.save({workload.tensors}, file)", "torch.load(file)"
    with timing(figures, f"{tool} save"):
        run(f"import os\nwith open({str(path)!r}, 'wb') as file: {save}; file.flush(); os.fsync(file.fileno())")
    with timing(figures, f"{tool} load"):
        run(f"with open({str(path)!r}, 'rb') as file: {load}")
    path.unlink()
    # Or the copies that they made would count against the stock path.
    run(
        "import gc, sys; gc.collect()\n"
        "if 'cupy' in sys.modules: cupy.get_default_memory_pool().free_all_blocks()\n"
        "if 'torch' in sys.modules and 'compiled' not in dir(): torch.cuda.empty_cache()"
    )
