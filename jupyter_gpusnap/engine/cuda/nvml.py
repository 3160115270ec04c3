"""What NVML says of the GPUs or, where it cannot, the driver. Without a driver there are none."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ... import own_code, protocol
from ...errors import GpuSnapError
from .. import preload

_PATIENCE = 60
_T = TypeVar("_T")


@dataclass(frozen=True)
class Gpu:
    uuid: str
    model: str
    driver: str
    total_bytes: int
    free_bytes: int
    mig: bool = False
    process_bytes: dict[int, int] = field(default_factory=dict)
    mps_clients: tuple[int, ...] = ()
    minor: int | None = None  # of its device file
    reserved_bytes: int = 0  # by the driver itself

    @property
    def used_bytes(self) -> int:
        return self.total_bytes - self.free_bytes - self.reserved_bytes

    @property
    def driver_branch(self) -> int:
        return int(self.driver.partition(".")[0])


@dataclass(frozen=True)
class GpuUse:
    """What a kernel holds on one GPU."""

    uuid: str
    model: str
    driver: str
    bytes: int


@contextlib.contextmanager
def library() -> Iterator[Any]:
    """NVML counts its users, and only the first pays for its start. Until the last has left, it holds the GPUs open."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield None
        return
    try:
        yield pynvml
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def gpus() -> list[Gpu]:
    """A container has no NVML without NVIDIA's `utility` capability, and NVML may not be told a GPU's memory."""
    found = from_nvml()
    if (found and all(gpu.total_bytes or gpu.mig for gpu in found)) or not os.path.exists(preload.DRIVER_DEVICE):
        return found
    asked = {gpu.uuid: gpu for gpu in _from_driver()}
    return [
        dataclasses.replace(gpu, total_bytes=other.total_bytes, free_bytes=other.free_bytes)
        for gpu in found
        for other in [asked.get(gpu.uuid, gpu)]
    ] or list(asked.values())


def _from_driver() -> list[Gpu]:
    """It takes a process, and a context on each GPU."""
    env = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as NVML's
    with own_code.start_helper("cuda", env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        with contextlib.suppress(subprocess.TimeoutExpired, GpuSnapError):
            if line := worker.communicate(protocol.encode({"call": ["gpus"]}), _PATIENCE)[0]:
                return [Gpu(**fields) for fields in protocol.decode_answer(line).get("value", ())]
        worker.kill()
    return []


def from_nvml() -> list[Gpu]:
    """Quick enough to poll."""
    return _of_each(_describe)


def busy_pids() -> set[int]:
    """Those that have run work on a GPU in the last two seconds."""
    since = int((time.time() - 2) * 1e6)
    samples = _of_each(lambda nvml, device: nvml.nvmlDeviceGetProcessUtilization(device, since))
    return {sample.pid for each in samples for sample in each if sample.smUtil}


def _of_each(ask: Callable[[Any, Any], _T]) -> list[_T]:
    found = []
    with library() as nvml:
        for index in range(nvml.nvmlDeviceGetCount() if nvml else 0):
            with contextlib.suppress(nvml.NVMLError):  # the count includes those that are lost, or not ours to open
                found.append(ask(nvml, nvml.nvmlDeviceGetHandleByIndex(index)))
    return found


def _describe(nvml: Any, device: Any) -> Gpu:
    def optional(function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(device, *args)
        except nvml.NVMLError:
            return ()

    memory = optional(nvml.nvmlDeviceGetMemoryInfo)
    process_bytes = Counter[int]()  # those that are hidden may all have one id
    for process in optional(nvml.nvmlDeviceGetComputeRunningProcesses):
        process_bytes[process.pid] += process.usedGpuMemory or 0
    minor = optional(nvml.nvmlDeviceGetMinorNumber)
    return Gpu(
        uuid=nvml.nvmlDeviceGetUUID(device),
        model=nvml.nvmlDeviceGetName(device),
        driver=nvml.nvmlSystemGetDriverVersion(),
        total_bytes=getattr(memory, "total", 0),
        free_bytes=getattr(memory, "free", 0),
        mig=any(optional(nvml.nvmlDeviceGetMigMode)[:1]),
        process_bytes=dict(process_bytes),
        mps_clients=tuple(p.pid for p in optional(nvml.nvmlDeviceGetMPSComputeRunningProcesses)),
        minor=None if minor == () else minor,
        reserved_bytes=getattr(optional(nvml.nvmlDeviceGetMemoryInfo, nvml.nvmlMemory_v2), "reserved", 0),
    )


def total(use: tuple[GpuUse, ...]) -> int:
    return sum(gpu.bytes for gpu in use)
