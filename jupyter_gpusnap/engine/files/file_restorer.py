"""Carries out what file_choices.py has decided, and points a private copy of the images at the result."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...errors import GpuSnapError
from ...pod_volume import POD_BITS
from ..criu import saved_files
from ..linux import procfs
from . import aliases, file_locks, link_maps, proc_files, shared_memory, sqlite_wal
from .databases import JOURNALS, main_of
from .file_choices import Action, Decision, status_of
from .held_files import HeldFile, Kept

_LISTED = 3
_EVENTS = "tfevents"  # TensorBoard reads every file that has this in its name
_CLOSED = os.O_PATH  # reads and writes fail as on a closed descriptor, and its number stays taken
_GHOST = "gpusnap-deleted-"


class FileRestorer:
    """Used once by a load: `apply`, `before_restore`, `after_restore`. `undo` takes it all back if the load fails."""

    def __init__(self, folder: Path, private: Path, kept: Kept, undo: contextlib.ExitStack) -> None:
        self.warnings: list[str] = []
        self.origins: dict[str, str] = {}
        self.put_back: set[str] = set()
        self._folder, self._private, self._kept, self._undo = folder, private, kept, undo
        self._entries = saved_files.read(folder)
        self._aliases = aliases.Record.read(folder)
        self._redirects = {name: target for name, target in self._aliases.redirects}
        self._postponed: dict[str, saved_files.SavedFile] = {}
        self._databases: dict[str, tuple[int, int]] = {}  # those that must stay as they are until their locks are back
        self._libraries: list[HeldFile] = []

    def _edit(self, numbers: Sequence[int], **fields: Any) -> None:
        self._entries |= {number: dataclasses.replace(self._entries[number], **fields) for number in numbers}

    def point(self, file: HeldFile, path: str | Path) -> None:
        self._edit(file.ids, path=str(path))
        if not file.append:  # another program may have added to a database between the dump and its copy
            self._edit([number for number in file.ids if self._entries[number].size is not None], size=file.size)

    def apply(self, decisions: Sequence[Decision], until_restored: contextlib.ExitStack) -> None:
        self._until_restored = until_restored
        actions = {
            Action.ORIGINAL: self._use_originals,
            Action.APPEND: self._append,
            Action.TODAY: self._use_todays,
            Action.COPY_BESIDE: self._copy_beside,
            Action.COPY_PRIVATELY: self._copy_privately,
            Action.ROLL_BACK: self._roll_back,
            Action.RESET: self._reset,
            Action.CLOSE: self._close,
        }
        for decision in decisions:
            actions[decision.action](decision)
            if decision.action in (Action.ROLL_BACK, Action.RESET):
                self.put_back |= {file.path for file in decision.files}
        self._libraries = [file for decision in decisions for file in decision.files if file.code]
        if changed := [file.path for file in self._libraries if file.path in self.origins.values()]:
            more = f" and {len(changed) - _LISTED} more" if len(changed) > _LISTED else ""
            folder = os.path.commonpath([os.path.dirname(os.path.dirname(path)) for path in changed])
            names = ", ".join(os.path.relpath(path, folder) for path in changed[:_LISTED])
            self.warnings.append(
                f"Libraries in {folder} have changed since the save ({names}{more}). The kernel "
                "runs on kept copies; modules that it imports from now on may mix old and new versions."
            )

    def _use_originals(self, decision: Decision) -> None:
        for file in decision.files:
            self.point(file, file.path)
            now = os.stat(file.path)
            if (mode := stat.S_IMODE(now.st_mode)) not in (file.mode, file.mode | POD_BITS):
                self.warnings.append(f"The mode of {file.path} has changed from {file.mode:o} to {mode:o}.")
            if decision.action is Action.ORIGINAL and decision.database and decision.files[0].locked:
                self._databases[file.path] = now.st_size, now.st_mtime_ns

    def _append(self, decision: Decision) -> None:
        (file,) = decision.files
        now = status_of(file.path)
        self._edit(file.ids, size=None)
        if now is None or not file.matches(now):
            self._edit(file.ids, position=now.st_size if now else 0)
        if os.access(file.path, os.W_OK):
            self._use_originals(decision)
            if now and now.st_ino == file.inode and now.st_size > file.size:
                self.warnings.append(
                    f"The log {file.path} has grown since the save, so it will repeat any step that the kernel takes "
                    "again. `--files rollback` cuts it back, and keeps today's beside it."
                )
            return
        if _EVENTS in os.path.basename(file.path):  # TensorBoard's writer goes by the name
            (stand_in := self._private_path(file)).touch()
            self.point(file, stand_in)
            self.warnings.append(f"{file.path} is gone or cannot be written; make a new writer for TensorBoard.")
            return
        target = _free_name_beside(file.path, "loaded")
        target.touch(mode=file.mode | 0o600, exist_ok=False)
        self._undo.callback(target.unlink, missing_ok=True)
        self.point(file, target)
        self.warnings.append(f"{file.path} is gone or cannot be written; what is appended now goes to {target}.")

    def _use_todays(self, decision: Decision) -> None:
        main, *journals = decision.files
        if index := next((file for file in journals if file.path.endswith("-shm")), None):
            self._until_restored.enter_context(sqlite_wal.kept_open(main.path, index.size))
        size = os.stat(main.path).st_size
        for file in decision.files:
            self.point(file, file.path)
            for number in file.ids:
                entry = self._entries[number]
                # A writer that stood at the end stays at the end, or it would write over what has been added.
                at_the_end = entry.flags & os.O_ACCMODE != os.O_RDONLY and entry.position == file.size
                self._edit([number], size=None, position=size if at_the_end else min(entry.position, size))
        if decision.changed:
            holder = "connection" if decision.database else "handle"
            self.warnings.append(f"{main.path} has changed since the save; its {holder} carries on in today's file.")

    def _copy_beside(self, decision: Decision) -> None:
        main = decision.files[0]
        target = _free_name_beside(main.path, "loaded")
        for file in decision.files:
            copy = Path(str(target) + file.path.removeprefix(main.path))
            self._extract(file, copy)
            self._undo.callback(copy.unlink, missing_ok=True)
        if decision.database:
            self._redirect(main.path, str(target))
        self.warnings.append(
            f"{main.path} has changed since the save or is in use, and is left as it is. Its "
            f"{'connection' if decision.database else 'handle'} carries on in {target}, a copy as it was at the save."
            + " In this kernel the old name means that copy." * decision.database
            + " TensorBoard reads both, so it will repeat steps." * (_EVENTS in target.name)
        )

    def _redirect(self, database: str, copy: str) -> None:
        """A database finds its journal by name. Without this, a copy would use and delete the original's."""
        new = {database + end: copy + end for end in ("", *JOURNALS)}
        self._redirects = {name: new.get(target, target) for name, target in self._redirects.items()} | new

    def _copy_privately(self, decision: Decision) -> None:
        for file in decision.files:
            target = self._private_path(file)
            self._extract(file, target)
            self.origins[str(target)] = file.path
            if not file.code and not file.unlinked:
                state = "has changed or is gone" if decision.changed else "is in use"
                self.warnings.append(f"{file.path} {state}; its handle reads the old bytes.")

    def _private_path(self, file: HeldFile) -> Path:
        (folder := self._private / str(file.ids[0])).mkdir()
        return folder / os.path.basename(file.path)

    def _extract(self, file: HeldFile, target: Path) -> None:
        assert file.kept is not None
        self._kept.extract(file.kept, target)
        target.chmod(file.mode & 0o777 | 0o600)
        self.point(file, target)

    def _roll_back(self, decision: Decision) -> None:
        main = decision.files[0]
        now, aside = status_of(main.path), _free_name_beside(main.path, "replaced")
        # In place, the file stays the one that the kernel and any program that watches it know.
        in_place = main.append or bool(now and now.st_ino == main.inode and now.st_nlink == 1 and main.writable)
        for end in (*JOURNALS, "") if decision.database else ("",):
            if os.path.lexists(main.path + end) and (end or not in_place):
                os.rename(main.path + end, f"{aside}{end}")
                self._undo.callback(os.rename, f"{aside}{end}", main.path + end)
        os.makedirs(os.path.dirname(main.path), exist_ok=True)
        for file in decision.files:
            if file is main and in_place:
                self._overwrite(main, aside)
            else:
                self._extract(file, Path(file.path))
                self._undo.callback(Path(file.path).unlink, missing_ok=True)
        kept = f"; today's version is {aside}" if now else ""
        self.warnings.append(f"{main.path} has been put back as it was at the save{kept}.")

    def _reset(self, decision: Decision) -> None:
        (file,) = decision.files
        self._overwrite(file, self._private / f"today-{file.ids[0]}")

    def _overwrite(self, file: HeldFile, aside: Path) -> None:
        saved = self._private_path(file)
        if not file.append:
            self._extract(file, saved)  # first, as this is what finds a damaged snapshot
        with contextlib.ExitStack() as unfinished:
            unfinished.callback(aside.unlink, missing_ok=True)
            shutil.copy2(file.path, aside)
            with open(aside, "rb") as copy:
                os.fsync(copy.fileno())
            unfinished.pop_all()
        self._undo.callback(_move_into, aside, file.path)
        os.truncate(file.path, file.size) if file.append else _move_into(saved, file.path)
        self.point(file, file.path)

    def _close(self, decision: Decision) -> None:
        saved_files.drop_locks(self._folder, {number for file in decision.files for number in file.ids})
        main = decision.files[0]
        for file in decision.files:
            # Empty, so that a mapping of it faults: any bytes that it showed would be taken for data.
            (stand_in := self._private_path(file)).touch()
            self._edit(file.ids, path=str(stand_in), size=None, position=0)
            if decision.database and file is main:
                self._redirect(main.path, str(stand_in))
            if not file.mapped:
                self._edit(file.ids, flags=_CLOSED)
        if main.mapped:
            self.warnings.append(
                f"{main.path} has changed and was not kept. Delete the arrays that map it: reading one ends the kernel."
            )
        else:
            self.warnings.append(f"{main.path} has changed and was not kept: its handle is closed.")

    def move_folder(self, old: str, new: str) -> None:
        """What was in `old` is in `new`, and the kernel finds it under either name."""

        def moved(path: str) -> str:
            return new + path.removeprefix(old) if f"{path}/".startswith(old + "/") else path

        for number, entry in list(self._entries.items()):
            self._edit([number], path=moved(entry.path))
        self._redirects = {name: moved(target) for name, target in self._redirects.items()} | {old + "/": new}

    def before_restore(self, temp: str, table: aliases.Table) -> None:
        """Deal with deleted files, folders, pipes and /proc, and write the images."""
        self._table = table
        table.redirects |= self._redirects
        shared_memory.use_up_numbers(self._aliases.highest_in_memory)
        salt, notes = os.urandom(5).hex(), []
        for number, entry in list(self._entries.items()):
            path = entry.path
            if entry.deleted is not None:
                # CRIU recreates a deleted file for a moment, and would do so in the user's folder.
                folder = shared_memory.FOLDER if path.startswith(shared_memory.FOLDER + "/") else self._private
                # The driver, the C library and the shim are recognised by their names.
                name = os.path.basename(path).partition(_GHOST)[0][:50] if ".so" in os.path.basename(path) else ""
                self._edit([number], path=f"{folder}/{name}{_GHOST}{salt}-{entry.deleted}")
            elif path == self._aliases.table:
                self._edit([number], path=table.path, size=None)
            elif path.startswith(proc_files.FOLDERS):
                self._edit([number], size=None)
                if not proc_files.can_restore(entry):
                    stand_in = self._private / f"closed-{number}"
                    stand_in.mkdir() if stat.S_ISDIR(entry.mode) else stand_in.touch()
                    self._postponed[os.path.realpath(stand_in)] = entry
                    self._edit([number], path=str(stand_in), flags=_CLOSED, position=0)
            elif stat.S_ISFIFO(entry.mode) and not Path(path).is_fifo():
                if not (pipe := self._private / f"pipe-{path.replace('/', '-')[-200:]}").exists():
                    os.mkfifo(pipe, stat.S_IMODE(entry.mode))
                self._edit([number], path=str(pipe))
                notes.append(f"The named pipe {path} is gone; other programs cannot reach the kernel through it.")
            elif stat.S_ISDIR(entry.mode) and not os.path.isdir(path) and not f"{path}/".startswith(temp + "/"):
                self._edit([number], path=_current_folder())
                notes.append(f"The folder {path} is gone; the kernel uses {_current_folder()} in its place.")
        self.warnings += dict.fromkeys(notes)
        saved_files.write(self._folder, self._entries)

    def after_restore(self, pids: Sequence[int], tasks: procfs.Tasks) -> None:
        """What can only be done once CRIU has made the processes. They have not run yet."""
        file_locks.take_again(saved_files.locks(self._folder), tasks)
        for path, version in self._databases.items():
            if (now := status_of(path)) is None or (now.st_size, now.st_mtime_ns) != version:
                raise GpuSnapError("cannot_load", f"Another program has just written to {main_of(path)}.", "Try again.")
        self.warnings += [
            f"What {path} described is gone, or is not part of the kernel; its handle is closed."
            for path in proc_files.reopen(self._postponed, tasks, pids)
        ]
        self._table.numbers = aliases.numbers(self._aliases, pids, tasks)
        self._table.write()
        link_maps.refresh(pids, {file.inode for file in self._libraries})


def _move_into(source: Path, path: str) -> None:
    """Unlike a rename, this keeps the target's inode."""
    shutil.copyfile(source, path)
    source.unlink()


def _free_name_beside(path: str, word: str) -> Path:
    """Like `out.loaded-1.txt`. Its journals' names are free too."""
    original = Path(path)
    folder = next(
        (place for place in (original.parent, Path(_current_folder())) if os.access(place, os.W_OK)), Path.home()
    )
    stem, marked, rest = original.name.partition(".loaded-")
    stem, ending = (stem, rest.lstrip("0123456789")) if marked else (original.stem, original.suffix)
    stem = stem.replace(_EVENTS, "tf-events") if word == "replaced" else stem
    names = (folder / f"{stem[:200]}.{word}-{number}{ending}" for number in itertools.count(1))
    return next(name for name in names if not any(os.path.lexists(f"{name}{end}") for end in ("", *JOURNALS)))


def _current_folder() -> str:
    """The notebook's folder, in which the supervisor was started."""
    try:
        return os.getcwd()
    except OSError:
        return str(Path.home())
