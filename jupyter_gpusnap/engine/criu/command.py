"""Running CRIU: what it cannot dump, its command line, and what its errors mean."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import NO_SPACE_HINT, GpuSnapError
from ...settings import Settings
from ...units import format_size
from ..isolation import privilege
from ..isolation.keeper import STDERR_FOR_CRIU, STDOUT_FOR_CRIU
from ..isolation.kinds import Isolation
from ..isolation.sandbox import Sandbox
from ..linux import host, procfs, ptrace, stopping, yama
from . import pages, saved_processes

_GHOST_LIMIT = 2**30
# Device numbers that CRIU dumps: memory devices (/dev/null and its kin) and terminals.
_KNOWN_MAJORS = {1, 4, 5, *range(136, 144)}
_KNOWN_INODES = ("eventfd", "eventpoll", "timerfd", "signalfd", "inotify", "fanotify", "pidfd", "bpf-map")
_CLOSE = "Close it, then try again."
# CRIU's action script. It holds a restore, just before any process could run, until the pipe has been closed.
_PAUSE_SCRIPT = """#!/bin/sh
if [ "$CRTOOLS_SCRIPT_ACTION" = pre-resume ]; then read -r _ <"$GPUSNAP_PIPE"; fi
exit 0
"""
_STOP_FIRST = ("/bin/sh", "-c", 'kill -STOP $$; exec "$@"', "sh")

_DOCTOR = "`jupyter gpusnap doctor` tests this host and gives the remedy; `jupyter gpusnap setup` gets a fit CRIU."
# A pattern in CRIU's errors; our code, cause and remedy.
_KNOWN = (
    # First: these quote a path, in which any of the words below may occur.
    (
        "Can't open file|bad size",
        "",
        "a file that it holds is missing or is changing",
        "Put the file back or wait, then try again.",
    ),
    ("Invalid value for --|unrecognized option", "host_cannot", "this CRIU is too old", _DOCTOR),
    (
        "lacks get_rseq_conf",
        "",
        "one of its processes uses restartable sequences, which Linux before 5.13 cannot show to CRIU",
        f"End that process, or start it with GLIBC_TUNABLES={host.NO_RSEQ}, as the kernel was.",
    ),
    (
        "Can't set \\d+:\\d+ .*Protocol not available",
        "host_cannot",
        "this host's Linux lacks a socket option of the one that it was saved on",
        f"Load it on a Linux that is at least as new. {host.EXTRACT_HINT}",
    ),
    ("Can't get \\d+:\\d+ opt|kerndat|rseq|vdso", "host_cannot", "this CRIU is too old for this Linux", _DOCTOR),
    (
        "Unseizable|Unable to interrupt",
        "",
        "a process is being traced, or may not be",
        "Detach any debugger or profiler from the kernel and its children.",
    ),
    (
        "fsnotify|dump that handle|irmap",
        "",
        "it watches a file (inotify) that cannot be found",
        "Stop the file watcher, then try again.",
    ),
    ("Timeout reached", "busy", "a process would not stop", "It may be waiting for a slow disk or NFS. Try again."),
    ("[Ss]ys[Vv]|IPC", "", "it uses System V shared memory", "Release that memory, then try again."),
    ("nested|namespace", "", "a child runs in namespaces of its own", "End that container, sandbox or browser first."),
    (
        "[Ss]ocket|sk-",
        "",
        "it holds a socket in a state or of a kind that CRIU does not know",
        "`%gpusnap check` lists its connections; close them and try again.",
    ),
    ("Operation not permitted|Permission denied|CAP_", "host_cannot", "CRIU lacks a permission", _DOCTOR),
)
_UNKNOWN = ("", "CRIU failed", _DOCTOR)


def cannot_dump(handle: procfs.Descriptor) -> tuple[str, str] | None:
    """What it is, and the remedy."""
    mode, target = handle.status.st_mode, handle.target
    if "io_uring" in target:
        return "an io_uring, which CRIU cannot save", "Close the library or event loop that uses it."
    if target.startswith("anon_inode:") and not any(kind in target for kind in _KNOWN_INODES):
        return f"a {target.partition(':')[2].strip('[]')} handle, which CRIU cannot save", _CLOSE
    unknown_character = stat.S_ISCHR(mode) and os.major(handle.status.st_rdev) not in _KNOWN_MAJORS
    if unknown_character or stat.S_ISBLK(mode):
        return f"the device {target}, which CRIU cannot save", _CLOSE
    is_deleted, size = handle.is_file and not handle.status.st_nlink, handle.status.st_blocks * 512
    if is_deleted and size > _GHOST_LIMIT and not target.startswith("/memfd:"):
        return f"a deleted file of {format_size(size)} ({target}); the limit is {format_size(_GHOST_LIMIT)}", _CLOSE
    return None


def _watched_folders(pids: list[int]) -> list[str]:
    """Where CRIU should look for the files that inotify watches: it knows only their inodes."""
    watching = pids if any("inotify" in handle.target for handle in procfs.descriptors(pids)) else ()
    return [folder for folder in dict.fromkeys(map(procfs.working_folder, watching)) if folder and folder != "/"]


def explain(verb: str, status: int, log: Path, images: Path, keep_log: Callable[[Path], Path]) -> GpuSnapError:
    """A failure that the checks beforehand did not foresee."""
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    # Good runs log errors too, while probing the host; they come before the work starts.
    work = next((n for n, line in enumerate(lines) if re.search(r"Dumping processes|Reading image", line)), 0)
    errors = [m[1] for line in lines[work:] if (m := re.search(r"Error \(\S+\): (.*)", line))]
    errors = [error for error in errors if "RLIMIT_NOFILE for self" not in error]
    errors = errors or lines[-2:] or [f"CRIU exited with status {status}"]
    full = shutil.disk_usage(images).free < 2**24
    for path in images.iterdir():
        path.unlink()  # on a full disk, this makes room for the log
    where = ""
    with contextlib.suppress(OSError):
        where = f" CRIU's log is {keep_log(log)}."
    text = "\n".join(errors)
    if full or "No space left" in text or "quota exceeded" in text:
        return GpuSnapError("no_space", f"The disk filled up during the {verb}.", NO_SPACE_HINT + where)
    code, cause, hint = next((found for pattern, *found in _KNOWN if re.search(pattern, text)), _UNKNOWN)
    message = f"Could not {verb} the kernel: {cause}. CRIU said: {errors[0]}"
    return GpuSnapError(code or f"cannot_{verb}", message, hint + where)


def _pause_script(images: Path) -> Path:
    return images.with_name("pause.sh")


def can_pause(images: Path) -> bool:
    """Not on a disk that is mounted noexec."""
    _pause_script(images).write_text(_PAUSE_SCRIPT)
    _pause_script(images).chmod(0o700)
    return os.access(_pause_script(images), os.X_OK)


@dataclass(frozen=True)
class Restored:
    tasks: procfs.Tasks
    # By the id in the dump, if they differ. It also has the leaders of groups and sessions that have ended.
    new_ids: dict[int, int]
    program: str  # CRIU's, to which /proc/PID/exe then leads


class Criu:
    """Runs in `sandbox`. `keep_log` puts the log of a failure where the user can find it."""

    def __init__(
        self, settings: Settings, isolation: Isolation, sandbox: Sandbox, keep_log: Callable[[Path], Path]
    ) -> None:
        self._path, self._isolation = privilege.require_criu(settings), isolation
        self._sandbox, self._keep_log = sandbox, keep_log

    def dump(self, root: int, images: Path, outside_sockets: Sequence[int]) -> None:
        """Write the stopped tree under `root` to `images`, and leave it so. A failure leaves it unharmed."""
        images.mkdir(mode=0o700)
        options = ["--tree", str(root), "--link-remap", "--ghost-limit", str(_GHOST_LIMIT), "--timeout", "60"]
        options += ["--skip-in-flight"]
        for inode in outside_sockets:
            options += ["--external", f"unix[{inode}]"]
        for folder in _watched_folders(procfs.descendants(self._sandbox.pid)):
            options += ["--force-irmap", "--irmap-scan-path", folder]
        # CRIU takes the next signal of a stopped process for a SIGSTOP that waits. It would lose that one, and fail.
        stopping.drop_repeated_stops(pids := [root, *procfs.descendants(root)])
        needs_leave = yama.scope() == yama.DESCENDANTS and not self._isolation.private
        pid = self._start("dump", images, options, {}, None, _STOP_FIRST if needs_leave else ())
        if needs_leave:
            self._let_trace(pid, pids)
        code = self._sandbox.wait(pid)
        # CRIU 4.2 reports success when it has failed to write a process's memory map.
        maps = (images / each.name.replace("pagemap", "mm") for each in images.glob("pagemap-[0-9]*.img"))
        if code or not all(path.exists() for path in maps):
            raise explain("save", code, images.parent / "dump.log", images, self._keep_log)

    def _let_trace(self, criu: int, pids: list[int]) -> None:
        """CRIU is no ancestor of the processes, so each must name it. That leave ends with it."""
        try:
            for pid in filter(ptrace.can_borrow, pids):
                with ptrace.system_calls(pid) as call:
                    call(ptrace.SYS_PRCTL, yama.PR_SET_PTRACER, criu, 0, 0, 0)
            procfs.wait_until_stopped([*pids, criu])
        except BaseException:
            procfs.send([criu], signal.SIGKILL)  # it is still the shell
            raise
        procfs.send([criu], signal.SIGCONT)

    def restore(
        self, images: Path, output_inodes: Sequence[int], pipe: str, fill: Callable[[procfs.Tasks], None] | None
    ) -> Restored:
        """Bring the tree back, stopped, with the sandbox's stdout and stderr in place of its old ones.

        `fill` is called once the processes are complete, and before any of them has run. `pipe` is a free path.
        """
        saved_processes.fit_credentials(images, self._isolation.groups())
        saved_processes.keep_orphans_in_tree(images)
        pages.suit_any_version(images)
        options, env = ["--restore-detached", "--skip-file-rwx-check"], {}
        if fill is not None:
            os.mkfifo(pipe, 0o600)
            options, env = [*options, "--action-script", str(_pause_script(images))], {"GPUSNAP_PIPE": pipe}
        for fd, inode in zip((STDOUT_FOR_CRIU, STDERR_FOR_CRIU), output_inodes, strict=True):
            options += ["--inherit-fd", f"fd[{fd}]:pipe:[{inode}]"]
        # CRIU itself must not take a pid that the tree needs.
        pid = self._start("restore", images, options, env, after_pid=max(saved_processes.task_ids(images)))
        paused = fill is None or self._during_pause(pid, pipe, lambda: fill(self._restored(images).tasks))
        if (code := self._sandbox.wait(pid)) or not paused:
            raise explain("load", code, images.parent / "restore.log", images, self._keep_log)
        return self._restored(images)

    def _restored(self, images: Path) -> Restored:
        threads = {thread for pid in procfs.descendants(self._sandbox.pid) for thread in procfs.threads(pid)}
        if not self._isolation.new_ids:
            return Restored({procfs.inner_pid(thread): thread for thread in threads}, {}, "")
        lines = re.findall(rb"New id: (\d+) is (\d+)$", (images.parent / "restore.log").read_bytes(), re.MULTILINE)
        new_ids = {int(old): int(new) for old, new in lines}
        if missing := set(saved_processes.task_ids(images)) - new_ids.keys():  # as when the disk is full
            raise GpuSnapError("cannot_load", f"CRIU's log lacks the new id of {min(missing)}.", NO_SPACE_HINT)
        tasks = {old: new for old, new in new_ids.items() if new in threads}
        return Restored(tasks, new_ids, os.path.realpath(self._path))

    def _during_pause(self, pid: int, pipe: str, work: Callable[[], None]) -> bool:
        while not self._sandbox.has_exited(pid, timeout=0.002):
            try:
                writer = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
            except OSError:  # the script is not reading it yet
                continue
            try:
                work()
            except BaseException:
                # CRIU would go on, whatever the script says. Nothing here is the user's kernel yet.
                procfs.send(procfs.descendants(self._sandbox.pid), signal.SIGKILL)
                raise
            finally:
                os.close(writer)
            return True
        return False

    def _start(
        self,
        action: str,
        images: Path,
        options: list[str],
        env: dict[str, str],
        after_pid: int | None,
        prefix: Sequence[str] = (),
    ) -> int:
        # An empty plugin folder: CRIU's own CUDA plugin would drive the GPU a second time.
        plugins = images.parent / "no-plugins"
        plugins.mkdir(exist_ok=True)
        argv = [
            *prefix,
            self._path,
            action,
            "--no-default-config",
            "--images-dir",
            str(images),
            "--libdir",
            str(plugins),
        ]
        argv += ["--work-dir", str(images.parent), "-v3", "--leave-stopped", "--tcp-close", "--file-locks"]
        argv += ["--manage-cgroups=ignore", "--network-lock", "skip", "--file-validation", "filesize"]
        argv += [] if self._isolation.privileged else ["--unprivileged"]
        argv += ["--new-ids"] if self._isolation.new_ids else []
        return self._sandbox.start_criu(argv + options, env, str(images.parent / f"{action}.log"), after_pid)
