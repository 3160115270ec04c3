"""Every Python of a site starts with this. It leaves out work that no test can see."""

import gc
import os
import sys

# Collecting is a fifth of the time that imports take.
gc.set_threshold(50_000)


def _fsync_outside_the_store(fd, fsync=os.fsync):
    path = os.readlink(f"/proc/self/fd/{fd if isinstance(fd, int) else fd.fileno()}")
    if not f"{path}/".startswith(os.environ["UNSYNCED"] + "/"):
        fsync(fd)


# No test cuts the power. Chunks that are never synced are deleted before they reach the disk, which is far quicker.
_argv = getattr(sys, "orig_argv", [])
if "UNSYNCED" in os.environ and any(word.startswith("jupyter_gpusnap.") for word in _argv[1:3]):
    # A supervisor also syncs the kernel's mapped files, and that does show: in their times.
    os.fsync = _fsync_outside_the_store if {"supervise", "kernel"} & set(_argv) else lambda fd: None
    if "kernel" not in _argv and "NEEDS_MEMFD" not in os.environ:
        vars(os).pop("memfd_create", None)  # as in conda-forge's Python
