"""What checkpoints may cost, and so when the next is due. It only calculates."""

from __future__ import annotations

from dataclasses import dataclass

from ..units import GIB, format_duration

IDLE_SECONDS = 1.0
LONG_CELL_SECONDS = 10.0
_UNNOTICED_SECONDS = 2.5  # the longest that a cell should wait
_IDLE_PER_PAUSE = 5
# Under 2%, as a cell also loses its caches to a checkpoint.
_CELL_SHARE = 0.015
SHORTEST_INTERVAL, _LONGEST_INTERVAL = 60.0, 900.0
_DISK_SHARE, _DISK_BURST_SECONDS = 0.25, 30.0


@dataclass(frozen=True)
class Size:
    host_bytes: int = 0
    fast_gpu_bytes: int = 0  # those that the shim copies
    slow_gpu_bytes: int = 0

    @property
    def total(self) -> int:
        return self.host_bytes + self.fast_gpu_bytes + self.slow_gpu_bytes

    @property
    def typical_pause(self) -> float:
        """Of a first capture. A CUDA context alone is about half a GiB of the slow bytes."""
        return 0.3 + (self.host_bytes + self.fast_gpu_bytes / 12 + 2 * self.slow_gpu_bytes) / GIB


class Budget:
    """Times are seconds of one monotonic clock."""

    def __init__(self, now: float) -> None:
        self.size = Size()
        self._measured = (Size(), Size().typical_pause)  # at the last capture
        self.storing = 0.0  # the CPU time of the last one's second half, as if spread over all the cores
        self._credit, self._credited = _DISK_BURST_SECONDS, now

    @property
    def pause(self) -> float:
        """How long the next capture should hold the kernel."""
        size, seconds = self._measured
        typical, then = self.size.typical_pause, size.typical_pause
        return seconds + typical - then if typical > then else seconds * typical / then

    def captured(self, seconds: float) -> None:
        self._measured = self.size, seconds

    def used_disk(self, seconds: float, now: float) -> None:
        earned = (now - self._credited) * _DISK_SHARE
        self._credit, self._credited = min(_DISK_BURST_SECONDS, self._credit + earned) - seconds, now

    def disk_wait(self, now: float) -> float:
        return max(0.0, -self._credit / _DISK_SHARE - (now - self._credited))

    @property
    def idle_wait(self) -> float:
        """The longer a user has been away, the less likely a cell is to come during the pause."""
        return IDLE_SECONDS + _IDLE_PER_PAUSE * max(0.0, self.pause - _UNNOTICED_SECONDS)

    def interval(self, cell_seconds: float = 0) -> float:
        """The work between two checkpoints of a kernel that never rests."""
        return max(
            (self.pause + self.storing) / _CELL_SHARE, SHORTEST_INTERVAL, min(cell_seconds / 10, _LONGEST_INTERVAL)
        )

    def is_owed(self, cell_seconds: float, unsaved_seconds: float) -> bool:
        """Whether the next cell waits for a checkpoint of the one that has ended."""
        is_long = cell_seconds > LONG_CELL_SECONDS and self.pause <= _UNNOTICED_SECONDS
        return is_long or unsaved_seconds >= self.interval()

    def why_fewer(self, now: float) -> str | None:
        if wait := self.disk_wait(now):
            return f"Checkpoints have had their share of the disk's time for the next {format_duration(wait)}."
        if self.pause > _UNNOTICED_SECONDS:
            return (
                f"A checkpoint holds this kernel for about {format_duration(self.pause)}, so it gets one after "
                f"{format_duration(self.idle_wait)} of rest or {format_duration(self.interval())} of work."
            )
        return None
