"""What a snapshot records of its kernel, besides CRIU's images. Part of the snapshot format."""

from __future__ import annotations

from dataclasses import dataclass, field

from ... import records
from ...agent import wire
from ...engine.criu import saved_sockets
from ...engine.cuda.nvml import GpuUse
from ...engine.cuda.shim_client import Span
from ...engine.files.held_files import HeldFile
from ...engine.files.temp_folders import TempEntry
from ...engine.linux.host import Host
from ...engine.tasks.linux_state import LinuxState
from ...errors import GpuSnapError
from ...store.reader import Reader
from ..kernel import Timer
from ..relay.ledger import Conversation
from ..timeline import Step

IMAGE_PREFIX = "images/"


@dataclass(frozen=True)
class SavedJob:
    """See jobs.py."""

    id: str
    command: str
    pids: tuple[int, ...]  # as in the images
    tied: bool
    memory_bytes: int
    gpus: tuple[GpuUse, ...]


@dataclass(frozen=True)
class SavedKernel:
    """All pids are as in the dump."""

    protocol: int
    host: Host
    root_pid: int
    kernel_pid: int
    cuda_pids: tuple[int, ...]
    stopped_pids: tuple[int, ...]
    gpus: tuple[GpuUse, ...]
    memory_bytes: int
    clocks_ns: tuple[int, ...]  # monotonic, boot
    output_inodes: tuple[int, ...]  # the pipes behind stdout and stderr
    socket_folder: str
    temp_folder: str
    temp_entries: tuple[TempEntry, ...]
    files: tuple[HeldFile, ...]
    connections: tuple[str, ...]  # those that a load closes, as "WHO to WHERE"
    conversation: Conversation
    timer: Timer | None = None
    gpu_blocks: tuple[Span, ...] = ()  # whose bytes are in a file of their own, not in CRIU's images
    gpu_uuids: tuple[str, ...] = ()  # of the host, used or not
    visible_gpus: str = ""  # the server's CUDA_VISIBLE_DEVICES
    linux: LinuxState = field(default_factory=LinuxState)
    isolation: str = ""  # the name of the kind that it was saved under
    criu: str = ""  # the one that dumped it
    jobs: tuple[SavedJob, ...] = ()
    trail: tuple[Step, ...] = ()

    @classmethod
    def read(cls, reader: Reader) -> SavedKernel:
        if reader.process["protocol"] > wire.PROTOCOL:
            raise GpuSnapError(
                "newer_format",
                f"Snapshot {reader.snapshot.name!r} holds an agent of protocol {reader.process['protocol']}; "
                f"this release speaks up to {wire.PROTOCOL}.",
                "Upgrade jupyter-gpusnap.",
            )
        return records.from_json(cls, reader.process)


def listening_ports(reader: Reader) -> set[int]:
    return saved_sockets.listening(reader.read_file(IMAGE_PREFIX + saved_sockets.IMAGE))
