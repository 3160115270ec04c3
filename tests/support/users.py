"""Runs a site's programs as different kinds of user. Where the tests are not root, each is that user."""

import functools
import os
import shutil
import stat
import struct
import sys
from pathlib import Path

import jupyter_gpusnap
from jupyter_gpusnap.engine.isolation import keeper, privilege

from support import confinement

AM_ROOT = os.geteuid() == 0
KINDS = ["root", "confined"] if AM_ROOT else ["confined"]
# Tests that take `site` run as whoever started them. Those for any kind run confined and, if asked, as root too.
EVERY_KIND = bool(os.environ.get("GPUSNAP_EVERY_KIND"))
USUAL = KINDS if EVERY_KIND else ["confined"]
# For what the confinement would forbid.
UNCONFINED = [*KINDS[:-1], "namespaced"]
UID = 54321
TESTS = Path(__file__).parents[1]


def prepare(kind, site):
    """Returns Popen's preexec_fn. All that it does happens in a mount namespace of the child's own.

    self:       whoever runs the tests
    root:       with a /dev/shm of the site's own
    ordinary:   no privilege; may make user namespaces
    namespaced: the same, and has chosen them
    confined:   under a seccomp filter that denies all that Docker's or Podman's default profile does
    """
    if kind == "namespaced":
        (site.home / "config").mkdir()
        (site.home / "config/jupyter_config.json").write_text('{"GpuSnapApp": {"isolation": "User_Namespace"}}')
    if kind == "self" or not AM_ROOT:
        return functools.partial(confinement.enter) if kind == "confined" else None
    (site.home / "shm").mkdir()
    (site.home / "shm").chmod(0o1777)
    if kind != "root":
        installed = Path(site.env["JUPYTER_GPUSNAP_CRIU"]).resolve()
        own = site.home / "criu"
        own.mkdir()
        if (installed.parent / privilege.LOADER).exists():
            shutil.copytree(installed.parent, own, dirs_exist_ok=True)
        else:
            shutil.copy(installed, own / "criu")
        site.env |= {"JUPYTER_GPUSNAP_CRIU": str(own / "criu"), "HOME": str(site.home), "USER": "ordinary"}
        for path in (site.home, *site.home.rglob("*")):
            os.chown(path, site.uid, site.uid)
    return functools.partial(enter, kind, site.home, site.uid)


def enter(kind, home, uid):
    keeper.call("unshare", keeper.CLONE_NEWNS)
    keeper.mount("none", "/", None, keeper.MS_REC | keeper.MS_SLAVE)
    _bind(home / "shm", "/dev/shm")
    if kind == "root":
        return
    _open_closed_folders()
    if kind == "confined":
        confinement.enter()
    os.setgroups([uid + 1])
    os.setgid(uid)
    os.setuid(uid)


def enter_own_namespaces():
    """Lets a test that is not root mount things."""
    uid, gid = os.geteuid(), os.getegid()
    keeper.call("unshare", keeper.CLONE_NEWUSER | keeper.CLONE_NEWNS)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        keeper.write(f"/proc/self/{name}", text)


def set_capability(path):
    """`setcap cap_checkpoint_restore+eip`."""
    bit = 1 << privilege.CAP_CHECKPOINT_RESTORE - 32
    os.setxattr(path, "security.capability", struct.pack("<5I", 0x02000001, 0, 0, bit, bit))


def _bind(source, target):
    keeper.mount(str(source), str(target), None, keeper.MS_BIND | keeper.MS_REC)


def _open_closed_folders():
    """Python or the checkout may be under /root. Show just those in an open folder of the same name."""
    checkout = Path(jupyter_gpusnap.__file__).resolve().parents[1]
    needed = {
        Path(path).resolve() for path in (sys.prefix, sys.base_prefix, checkout, *sys.path) if os.path.isdir(path)
    }
    needed = {path for path in needed if not needed & set(path.parents)}
    handles = {path: os.open(path, os.O_PATH) for path in needed}
    closed = {parent for path in needed for parent in path.parents if not parent.stat().st_mode & stat.S_IXOTH}
    for folder in closed:
        if not closed & set(folder.parents):
            keeper.mount("tmpfs", str(folder), b"tmpfs", 0, b"mode=755")
    for path, handle in handles.items():
        if closed & set(path.parents):
            path.mkdir(parents=True, exist_ok=True)
            _bind(f"/proc/self/fd/{handle}", path)
