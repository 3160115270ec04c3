"""Starts the first kernel, or steps aside. The rest of the supervisor is imported while the kernel starts."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import sys
from typing import NoReturn

from .. import own_code, records
from ..agent import wire
from ..engine import preload
from ..engine.files import aliases, private_folders, temp_folders
from ..engine.isolation import kinds
from ..engine.linux import host, libc, ports
from ..settings import LAUNCH_VARIABLE, Launch
from .process import FIRST_EPOCH, IMPORTS, PORTS, KernelProcess


def main(argv: list[str]) -> NoReturn:
    launch = records.from_json(Launch, json.loads(os.environ.pop(LAUNCH_VARIABLE)))
    env = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")} | launch.python_env
    # Until the relay runs there is nothing to interrupt.
    signal.signal(signal.SIGINT, lambda *_: None)
    libc.use_one_heap()
    process = None
    reserved = contextlib.ExitStack()
    try:
        with open(launch.connection_file) as file:
            reserved = ports.reserve(json.load(file))  # a kernelspec may have started us without the provisioner
        private_folders.lock_new(launch.folder)
        libc.become_subreaper(True)
        process = _start_kernel(launch, argv, env)

        from .app import Supervisor

        own_code.keep()
        supervisor = Supervisor(launch, process)
    except Exception as error:
        cause = repr(error)
        if process is not None:
            process.end()
    else:
        code = supervisor.run()
        if code is not None:
            shutil.rmtree(launch.folder, ignore_errors=True)
            os._exit(code)
        cause = "the agent did not load in it"
    # No missing piece may stop a kernel from starting.
    print(f"[gpusnap] Starting this kernel without %gpusnap: {cause}.", file=sys.stderr, flush=True)
    shutil.rmtree(launch.folder, ignore_errors=True)
    reserved.close()
    libc.become_subreaper(False)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(argv[0], argv, env)


def _start_kernel(launch: Launch, argv: list[str], env: dict[str, str]) -> KernelProcess:
    process = KernelProcess(launch.folder, kinds.sandbox_for_start(launch.settings), temp_folders.TempFolder.fresh())

    connection_file = os.path.join(process.folder, os.path.basename(launch.connection_file))
    process.key = os.urandom(16).hex()
    connection = {f"{channel}_port": port for channel, port in PORTS.items()}
    with open(connection_file, "x") as file:
        json.dump({**connection, "transport": "ipc", "ip": process.socket_prefix, "key": process.key}, file)

    import_path = os.path.join(launch.folder, IMPORTS)
    os.mkdir(import_path)
    os.symlink(os.path.dirname(wire.__file__), os.path.join(import_path, wire.MODULE))
    process.slow_because = preload.obstacle(launch.settings.fast_memory, env, import_path)
    boot = {
        "folder": process.folder,
        "epoch": FIRST_EPOCH,
        "import_path": import_path,
        "temp": process.temp.path,
        "user_namespace": process.sandbox.user_namespace,
        "fast_memory": process.slow_because is None,
    }
    env = env | {
        **host.without_rseq(env.get("GLIBC_TUNABLES", "")),
        wire.BOOT_VARIABLE: json.dumps(boot),
        "PYTHONPATH": os.pathsep.join(filter(None, [env.get("PYTHONPATH"), import_path])),
        # ipykernel exits when its parent changes, as it does at every load, unless that parent is 1.
        "JPY_PARENT_PID": "1",
    }
    if not preload.without_aliases(process.folder):
        table = aliases.Table(process.folder)
        table.create()
        env["LD_PRELOAD"] = os.pathsep.join(filter(None, [env.get("LD_PRELOAD"), table.link(import_path)]))
    # Also with fast_memory off: only the shim can tell which GPU memory is shared with other processes.
    if preload.obstacle(True, {}, import_path) is None:
        os.symlink(preload.LIBRARY, link := os.path.join(import_path, os.path.basename(preload.LIBRARY)))
        env["LD_PRELOAD"] = os.pathsep.join(filter(None, [env.get("LD_PRELOAD"), link]))
    argv = [arg.replace(launch.connection_file, connection_file) for arg in argv]
    process.watch(process.sandbox.start_kernel([*argv, f"--ext={wire.MODULE}"], env))
    return process
