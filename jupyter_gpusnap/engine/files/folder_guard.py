"""Puts back what a cleaner, or `rm -rf /tmp/*` in a cell, removes from the folders through which a kernel is reached.

A socket that has lost its name cannot be bound again, but a link to a descriptor of its old file still leads to it.
"""

from __future__ import annotations

import contextlib
import os
import stat
import threading
from collections.abc import Sequence
from pathlib import Path

from ...errors import GpuSnapError
from ...locks import MARK
from . import private_folders


class FolderGuard:
    def __init__(self, folders: Sequence[str], shells: Sequence[str] = (), ignored: tuple[str, ...] = ()) -> None:
        """`folders` come parents first. Of `shells` only the folders themselves are kept. `ignored` start names."""
        self._folders, self._ignored = folders, (MARK, *ignored)
        self._modes = {folder: os.lstat(folder).st_mode for folder in (*folders, *shells)}
        self._targets: dict[str, str] = {}  # of links, and of those that would stand for sockets
        self._files: dict[str, int] = {}
        self.has_new_files = False  # copies, which processes that had mapped the originals do not see
        self._held = contextlib.ExitStack()
        self._lock = threading.Lock()

    def mend(self) -> None:
        """Put back what is gone, and take note of what is new."""
        with self._lock:
            for folder, mode in self._modes.items():
                self._mend_folder(folder, mode)
            present = {
                entry.path: entry
                for folder in self._folders
                for entry in os.scandir(folder)
                if not entry.name.startswith(self._ignored) and not entry.is_dir(follow_symlinks=False)
            }
            for path in self._targets.keys() - present.keys():
                os.symlink(self._targets[path], path)
            for path in self._files.keys() - present.keys():
                Path(path).write_bytes(Path(f"/proc/self/fd/{self._files[path]}").read_bytes())
                self.has_new_files = True
                with open(path, "rb") as file:
                    os.dup2(file.fileno(), self._files[path], inheritable=False)
            for path in present.keys() - self._targets.keys() - self._files.keys():
                self._note(present[path])

    def renew(self, path: str) -> None:
        """Take note of a socket, which may have the name of an earlier one."""
        with self._lock, contextlib.ExitStack() as cleanup:
            if target := self._targets.get(path):
                cleanup.callback(os.close, fd := os.open(path, os.O_PATH))
                os.dup2(fd, int(os.path.basename(target)), inheritable=False)
        self.mend()

    def _mend_folder(self, folder: str, mode: int) -> None:
        try:
            status = os.lstat(folder)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(folder), exist_ok=True)
            self._held.callback(private_folders.lock_new(folder).close)
            os.chmod(folder, stat.S_IMODE(mode))
            return
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            cause = f"The kernel's folder {folder} was removed, and its name has been taken by another."
            raise GpuSnapError("host_cannot", cause, "Have that removed. Until then, the kernel runs on unsaved.")

    def _note(self, entry: os.DirEntry[str]) -> None:
        if entry.is_symlink():
            self._targets[entry.path] = os.readlink(entry.path)
            return
        self._held.callback(os.close, fd := os.open(entry.path, os.O_PATH))
        if entry.is_file():
            self._files[entry.path] = fd
        else:
            self._targets[entry.path] = f"/proc/{os.getpid()}/fd/{fd}"

    @property
    def is_closed(self) -> bool:
        return not self._folders

    def close(self) -> None:
        with self._lock:
            self._folders, self._modes, self._targets, self._files = (), {}, {}, {}
            self._held.close()
