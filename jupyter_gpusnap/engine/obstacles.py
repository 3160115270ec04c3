"""What would stop a save or a suspend, found before anything is touched and told in the user's terms."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from dataclasses import dataclass

from ..units import format_size
from . import criu, cuda, deleted_files, tree
from .nvml import Gpu

# Device numbers that CRIU dumps: memory devices (/dev/null and its kin) and terminals.
_KNOWN_MAJORS = {1, 4, 5, *range(136, 144)}
_KNOWN_INODES = ("eventfd", "eventpoll", "timerfd", "signalfd", "inotify", "fanotify", "pidfd", "bpf-map")
_CLOSE = "Close it, then try again."

# Says who holds a descriptor: "variable `f`", "child process 12 (`sleep 9`)" or "the kernel".
Holder = Callable[[int, int | None], str]


@dataclass(frozen=True)
class Obstacle:
    cause: str
    remedy: str


def for_suspend(pids: list[int], gpus: list[Gpu], unsaveable: dict[str, int], holder: Holder) -> list[Obstacle]:
    """The driver's checkpoint fails on each of these, and may break the process as it does."""
    found = []
    if imported := unsaveable.get("imported"):
        cause = f"The kernel has {format_size(imported)} of another process's GPU memory open (CUDA IPC)"
        found.append(Obstacle(f"{cause}, which the driver cannot save.", "Copy what you need, and close the handle."))
    if managed_bytes := unsaveable.get("managed"):
        found.append(
            Obstacle(
                f"The kernel holds {format_size(managed_bytes)} of CUDA managed memory, which the driver cannot save.",
                "Delete those arrays and free their pool, or use the default allocator in place of a managed one.",
            )
        )
    for area in tree.mappings(pids):
        if area.path.startswith("/dev/shm/nccl-"):
            what, remedy = "has an NCCL communicator", "Call torch.distributed.destroy_process_group() first."
        elif area.path.startswith("/dev/shm/cuda.shm."):
            what, remedy = "shares GPU memory with another process (CUDA IPC)", "Share CPU tensors instead."
        else:
            continue
        found.append(Obstacle(f"{_sentence(holder(area.pid, None))} {what}, which the driver cannot save.", remedy))
    for gpu in gpus:
        if gpu.mig and (all(other.mig for other in gpus) or set(pids) & set(gpu.process_bytes)):
            found.append(
                Obstacle(f"The {gpu.model} is split by MIG, which the driver cannot save.", "Use a whole GPU.")
            )
        if set(pids) & set(gpu.mps_clients):
            found.append(
                Obstacle("The kernel uses the GPU through MPS, which the driver cannot save.", "Run without MPS.")
            )
    return list(dict.fromkeys(found))


def for_dump(keeper: int, user_namespace: bool, holder: Holder) -> list[Obstacle]:
    found = []
    for handle in tree.descriptors(tree.descendants(keeper)):
        what, remedy = _undumpable(handle)
        if what:
            found.append(Obstacle(f"{_sentence(holder(handle.pid, handle.fd))} holds {what}.", remedy))
    if user_namespace and (lost := deleted_files.out_of_reach(keeper)):
        more = f" and {len(lost) - 1} more such files" if len(lost) > 1 else ""
        cause = f"The kernel has the deleted file {lost[0]}{more} mapped, which CRIU cannot read in a user namespace."
        found.append(Obstacle(cause, "Release whatever maps it. If it is a library, restart the kernel."))
    return list(dict.fromkeys(found))


def _undumpable(handle: tree.Descriptor) -> tuple[str | None, str]:
    mode, target = handle.status.st_mode, handle.target
    if "io_uring" in target:
        return "an io_uring, which CRIU cannot save", "Close the library or event loop that uses it."
    if target.startswith("anon_inode:") and not any(kind in target for kind in _KNOWN_INODES):
        return f"a {target.partition(':')[2].strip('[]')} handle, which CRIU cannot save", _CLOSE
    unknown_character = stat.S_ISCHR(mode) and os.major(handle.status.st_rdev) not in _KNOWN_MAJORS
    if (unknown_character or stat.S_ISBLK(mode)) and not target.startswith(cuda.DEVICES):
        return f"the device {target}, which CRIU cannot save", _CLOSE
    if stat.S_ISREG(mode) and handle.status.st_nlink == 0 and not target.startswith("/memfd:"):
        size = handle.status.st_blocks * 512
        if size > criu.GHOST_LIMIT:
            limit = format_size(criu.GHOST_LIMIT)
            return f"a deleted file of {format_size(size)} ({target}); the limit is {limit}", _CLOSE
    return None, ""


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def watched_folders(pids: list[int]) -> list[str]:
    """Where CRIU should look for the files that inotify watches: it knows only their inodes."""
    if not any("inotify" in handle.target for handle in tree.descriptors(pids)):
        return []
    return list({folder: None for pid in pids if (folder := tree.working_folder(pid)) not in (None, "/") and folder})
