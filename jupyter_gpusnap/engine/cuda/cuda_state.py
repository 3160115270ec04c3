"""What a process has done with CUDA that the driver's checkpoint cannot handle, found from outside it."""

from __future__ import annotations

import contextlib
import functools
import struct
from dataclasses import dataclass

from ...agent import gpu_memory
from ..linux import borrowed_thread, loaded_code, procfs
from . import checkpoint, shim_client

_SHARING = struct.Struct("<2Q")


@dataclass(frozen=True)
class Sharing:
    """Counts of allocations."""

    exported: int = 0
    imported: int = 0


def sharing(pid: int) -> Sharing:
    """As the shim has seen it. The driver shows no sign of an export, nor of some imports."""
    with contextlib.suppress(OSError):
        if address := shim_client.symbol(pid, "gpusnap_sharing"):
            return Sharing(*_SHARING.unpack(procfs.read_memory(pid, address, _SHARING.size)))
    return Sharing()


def unsaveable_bytes(pid: int, restore_thread: int) -> dict[str, int]:
    """What the agent would say. The driver's own thread asks for us: it is idle, and no part of the program."""
    with contextlib.suppress(ProcessLookupError, FileNotFoundError, PermissionError):  # the lock will tell of those
        if driver := loaded_code.find(pid, checkpoint.DRIVER):
            address_of = functools.cache(driver.symbol)
            with borrowed_thread.borrow(restore_thread) as thread:

                def call(function: str, *arguments: int | None) -> tuple[int, int]:
                    address = address_of(function)
                    return thread.call(address, *arguments) if address else (1, 0)

                return gpu_memory.scan(f"/proc/{pid}/maps", call)
    return {}


def has_been_profiled(pid: int) -> bool:
    """PyTorch and JAX load CUPTI whether or not they use it. It looks up the driver's functions once they do."""
    areas = [area for area in procfs.mappings([pid]) if checkpoint.DRIVER in area.path]
    with contextlib.suppress(OSError):
        if areas and (cupti := loaded_code.find(pid, "/libcupti")):
            return cupti.points_into(range(areas[0].start, areas[-1].end))
    return False


def has_opencl(pid: int) -> bool:
    return any("/libnvidia-opencl" in area.path for area in procfs.mappings([pid]))
