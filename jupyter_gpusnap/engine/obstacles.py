"""What would stop a save or a suspend, found before anything is touched and told in the user's terms."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import GpuSnapError
from ..units import format_size
from .criu import command
from .cuda import checkpoint, cuda_state, fatal_errors
from .cuda.nvml import Gpu
from .files import deleted_files
from .isolation.kinds import Isolation
from .linux import procfs, sandboxes

# Says who holds a descriptor: "variable `f`", "child process 12 (`sleep 9`)" or "the kernel".
Holder = Callable[[int, int | None], str]


@dataclass(frozen=True)
class Obstacle:
    cause: str
    remedy: str

    @property
    def error(self) -> GpuSnapError:
        return GpuSnapError("cannot_save", self.cause, self.remedy)


def for_suspend(
    pids: list[int], gpus: list[Gpu], driver: checkpoint.Cuda, surveyed: dict[int, dict[str, int]], holder: Holder
) -> list[Obstacle]:
    """The driver's checkpoint fails on each of these, or breaks the process, or cuts it off from another.

    `surveyed` has the agent's answer for the process that has one.
    """
    found = []
    for pid in driver.users(pids):
        if procfs.is_stopped(pid):
            cause = f"{_sentence(holder(pid, None))} uses CUDA and is stopped, so the driver cannot save it."
            found.append(Obstacle(cause, "Let it run on (SIGCONT), or end it."))
        elif traced := _traced([pid], holder):
            found += traced
        elif thread := driver.restore_thread(pid):
            found += in_memory(pid, holder, surveyed.get(pid) or cuda_state.unsaveable_bytes(pid, thread))
    for handle in procfs.descriptors(pids):
        if handle.target == checkpoint.CONTROL_DEVICE and driver.is_exported_memory(handle):
            who = _sentence(holder(handle.pid, handle.fd))
            cause = f"{who} holds descriptor {handle.fd}, which is GPU memory from cuMemExportToShareableHandle."
            found.append(Obstacle(cause, "Close that descriptor."))
    for area in procfs.mappings(pids):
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


def in_memory(pid: int, holder: Holder, unsaveable: dict[str, int]) -> list[Obstacle]:
    found, who, sharing = [], _sentence(holder(pid, None)), cuda_state.sharing(pid)
    if sharing.imported or unsaveable.get("imported"):
        cause = f"{who} has another process's GPU memory open (CUDA IPC), which the driver cannot save."
        found.append(Obstacle(cause, "Copy what you need, and close the handle."))
    if sharing.exported:
        cause = f"{who} has exported GPU memory (CUDA IPC), and whoever imports it would be left with a stale copy."
        found.append(Obstacle(cause, "Delete the exported arrays and free their pool."))
    if managed := unsaveable.get("managed"):
        cause = f"{who} holds {format_size(managed)} of CUDA managed memory, which the driver cannot save."
        remedy = "Delete those arrays and free their pool, or use the default allocator in place of a managed one."
        found.append(Obstacle(cause, remedy))
    return found


def is_fatal(refusal: checkpoint.LockRefused) -> bool:
    """Which of them the lock answers with tells nothing: after an assert, it is sometimes an illegal instruction."""
    return fatal_errors.named_in(str(refusal.answer)) or "ECC" in checkpoint.name_of(refusal.answer)


def behind(refusal: checkpoint.LockRefused, who: str, way_back: str) -> Obstacle | None:
    """Why the driver will not lock a process, if that can be told. `way_back` is the remedy where it never will."""
    answer = checkpoint.name_of(refusal.answer)
    if is_fatal(refusal):
        cause = (
            f"The CUDA context of {who} is dead, as after a device-side assert or an illegal memory access, "
            "and what was on the GPU is lost."
        )
        return Obstacle(cause, way_back)
    if "NOT_SUPPORTED" in answer and cuda_state.has_been_profiled(refusal.pid):
        cause = (
            f"A GPU profiler (CUPTI, as in torch.profiler) has run in {who}, and the CUDA driver never saves or "
            "suspends such a process, even after the profiler has stopped."
        )
        return Obstacle(cause, f"It runs on as it is. Next time, save before you profile. {way_back}")
    return None


def for_devices(pids: list[int], to_be_closed: list[int], holder: Holder) -> list[Obstacle]:
    """The GPU's device files, which CRIU cannot dump. A suspend closes CUDA's, in the processes `to_be_closed`."""
    found = []
    for pid in checkpoint.device_users(pids):
        who = _sentence(holder(pid, None))
        if cuda_state.has_opencl(pid):
            cause = f"{who} has started NVIDIA's OpenCL driver, which holds the GPU open and cannot be saved."
            remedy = "End that process. Where hwloc or MPI starts OpenCL, set HWLOC_COMPONENTS=-opencl,-gl beforehand."
            found.append(Obstacle(cause, remedy))
        elif pid not in to_be_closed:
            devices = sorted({d.target for d in procfs.descriptors([pid]) if d.target.startswith(checkpoint.DEVICES)})
            cause = f"{who} holds {', '.join(devices)} open in a way that the CUDA driver's checkpoint does not close."
            found.append(Obstacle(cause, "Close what else uses the GPU there, or end that process."))
    return found


def _traced(pids: list[int], holder: Holder) -> list[Obstacle]:
    return [
        Obstacle(f"{_sentence(holder(pid, None))} is being traced.", "Detach the debugger or profiler from it.")
        for pid in pids
        if any(procfs.status(thread).get("TracerPid", "0") != "0" for thread in procfs.threads(pid))
    ]


def for_dump(keeper: int, isolation: Isolation, patched: bool, holder: Holder) -> list[Obstacle]:
    pids = procfs.descendants(keeper)
    found = _traced(pids, holder)
    # Finding out interrupts each thread that has no_new_privs. Where all have it, that waits until after the dump.
    for pid in pids[1:] if procfs.status(os.getpid()).get("NoNewPrivs") == "0" else ():
        if sandboxes.has_landlock(pid, pids[0]):
            refusal = sandboxes.landlock_refusal(pid)
            found.append(Obstacle(refusal.message, refusal.hint))
    for pid in () if isolation.privileged else pids:
        if what := _beyond_reach(pid, isolation):
            cause = f"{_sentence(holder(pid, None))} {what}, and only root can save such a process."
            found.append(Obstacle(cause, "End that process, or wait until it has ended."))
    for pid in filter(procfs.has_system_v_memory, pids):
        cause = f"{_sentence(holder(pid, None))} uses System V shared memory, which CRIU cannot save."
        found.append(Obstacle(cause, "Release that memory, then try again."))
    for handle in procfs.descriptors(pids):
        if not handle.target.startswith(checkpoint.DEVICES) and (why := command.cannot_dump(handle)):
            found.append(Obstacle(f"{_sentence(holder(handle.pid, handle.fd))} holds {why[0]}.", why[1]))
    if isolation.hides_deleted_files and (lost := deleted_files.out_of_reach(keeper, patched)):
        more = f" and {len(lost) - 1} more such files" if len(lost) > 1 else ""
        cause = f"The kernel has the deleted file {lost[0]}{more} mapped, which CRIU cannot read without privilege."
        found.append(Obstacle(cause, "Release whatever maps it. If it is a library, restart the kernel."))
    return list(dict.fromkeys(found))


def _beyond_reach(pid: int, isolation: Isolation) -> str | None:
    if procfs.is_zombie(pid):
        return None
    if sandboxes.has_seccomp_filter(pid):
        return "has a seccomp filter of its own"
    if isolation.new_ids and (label := sandboxes.security_label(pid)):
        return f"runs under a security profile of its own ({label})"
    if not procfs.may_inspect(pid):
        return "runs as another user, or has forbidden tracing"
    return None


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]
