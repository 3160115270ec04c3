"""Ports for listeners that are gone for a while, as over a restart, and then want the same one again."""

import contextlib
import itertools
import os
import socket

from jupyter_gpusnap.engine.linux.ports import FIRST_RANDOM

_EACH = 500
_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_last = FIRST_RANDOM - 1 - _worker % 40 * _EACH
_own = itertools.cycle(range(_last, _last - _EACH, -1))


def quiet_port():
    """A free one that neither Linux nor another of pytest's workers gives to anyone."""
    for port in itertools.islice(_own, _EACH):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            return port
    raise AssertionError("no free port")
