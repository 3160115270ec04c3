"""On the PYTHONPATH of a test's server, this reaches into its supervisors. The product has no test hooks."""

import os
import runpy
import sys

# This file hides that one.
runpy.run_path(os.path.join(os.path.dirname(__file__), "..", "lean", "sitecustomize.py"))


def inject_faults(folder):
    """Every step is noted in `steps`. While the file `fault` names one, it is acted on there, once."""
    import contextlib
    import signal
    import time
    from pathlib import Path

    from jupyter_gpusnap.supervisor.operations.kernel_operation import KernelOperation

    step, fault = KernelOperation.step, Path(folder, "fault")

    def step_with_fault(operation, phase, *args):
        step(operation, phase, *args)
        if operation.rolling_back:
            return
        with open(Path(folder, "steps"), "a") as steps:
            print(phase, file=steps)
        with contextlib.suppress(FileNotFoundError):
            action, _, wanted = fault.read_text().partition(" ")
            if wanted == phase:
                fault.unlink()
                if action == "fail":
                    raise OSError(5, "injected fault", "somewhere")
                if action == "die":
                    os.kill(os.getpid(), signal.SIGKILL)
                Path(folder, "waiting").touch()
                while Path(folder, "waiting").exists():
                    time.sleep(0.01)

    KernelOperation.step = step_with_fault


def pretend_a_gpu(folder):
    """NVML, to go with fake_cuda.c. The file `gpu` holds the fields of the card that differ from these.

    Its `lists` makes it a container's, with "host ids", "0 bytes" or "nothing" for processes, or with "no GPU".
    With "one fits", it has room for only one kernel.
    """
    import json
    import uuid
    from pathlib import Path

    from jupyter_gpusnap.engine import preload
    from jupyter_gpusnap.engine.cuda import checkpoint, nvml
    from jupyter_gpusnap.engine.linux import procfs
    from jupyter_gpusnap.supervisor.operations import suspend

    def on_the_gpu():
        for pid in procfs.descendants(os.getpid()):
            if (new := Path(folder, f"new{procfs.inner_pid(pid)}")).exists():
                new.write_text("0")
                new.replace(Path(folder, f"state{pid}"))
        states = {int(path.name[5:]): path.read_text() for path in Path(folder).glob("state*")}
        return [pid for pid, state in states.items() if state != "2"]

    def gpus():
        fields = json.loads(Path(folder, "gpu").read_text())
        lists, held = fields.pop("lists", None), dict.fromkeys(on_the_gpu(), 2**28)
        card = {
            "uuid": f"GPU-{uuid.UUID(bytes=bytes(range(16)))}",
            "model": "Fake",
            "driver": "580.1",
            "total_bytes": 2**33,
        }
        card["free_bytes"] = 2**32 if lists is None else 2**33 - sum(held.values())
        if lists == "one fits":
            held = {pid: size for pid, size in held.items() if Path(f"/proc/{pid}").exists()}
            lists, card["free_bytes"] = None, 2**28 * (not held) + 2**27
        Path(folder, "free").write_text(str((card | fields)["free_bytes"]))
        card["process_bytes"] = {
            None: held,
            "host ids": {pid + 2**22: size for pid, size in held.items()} | {2**23: 2**20},
            "0 bytes": dict.fromkeys(held, 0),
        }.get(lists, {})
        return [] if lists == "no GPU" else [nvml.Gpu(**card | fields)]

    nvml.from_nvml = gpus
    checkpoint.DEVICES = preload.DRIVER_DEVICE = "/dev/full"
    checkpoint.CONTROL_DEVICE = "/memfd:fake-gpu (deleted)"
    suspend.touches_gpu = lambda process: bool(set(on_the_gpu()) & set(process.pids()))


if "MACHINE" in os.environ:
    import platform

    platform.machine = lambda: os.environ["MACHINE"]

if "LINUX" in os.environ:
    import platform

    platform.release = lambda: os.environ["LINUX"]

if "supervise" in sys.orig_argv:
    if "FAULTS" in os.environ:
        inject_faults(os.environ["FAULTS"])
    if "FAKE_GPU" in os.environ:
        pretend_a_gpu(os.environ["FAKE_GPU"])
    if "AVAILABLE_MEMORY" in os.environ:
        from jupyter_gpusnap.engine.linux import host

        host.available_memory = lambda: int(os.environ["AVAILABLE_MEMORY"])
    if "NO_ALIASES" in os.environ:
        from jupyter_gpusnap.engine import preload

        preload.ALIASES += ".missing"
    if "SHIM" in os.environ:
        from jupyter_gpusnap.engine import preload

        preload.LIBRARY = os.environ["SHIM"]
    if "BUDGET" in os.environ:
        import json

        from jupyter_gpusnap.supervisor import budget

        vars(budget).update(json.loads(os.environ["BUDGET"]))
    if "SLOW_ENDING" in os.environ:
        import time

        from jupyter_gpusnap.store.store import Store

        Store.send_changes = lambda store: time.sleep(1)
    if "BUSY_DISK" in os.environ:
        import time

        def wait_for_the_disk(fd):
            while os.path.exists(os.environ["BUSY_DISK"]):
                time.sleep(0.01)

        os.fsync = wait_for_the_disk
    if "FREE_DISK" in os.environ:
        from pathlib import Path

        from jupyter_gpusnap.store.store import Store

        Store.free_bytes = lambda store: int(Path(os.environ["FREE_DISK"]).read_text())
