"""Makes the driver calls that checkpoint.py asks for, one a line.

It is a process of its own because the driver, once initialised, costs memory and keeps the GPU's
device files open for good, and because a call into it can hang.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys

from ... import protocol
from ...errors import explain
from . import libcuda


def main() -> None:
    driver = None
    with contextlib.suppress(Exception):
        driver = libcuda.open_driver()  # early, while the supervisor does other things; tried again to report
    for line in sys.stdin.buffer:
        method, *args = json.loads(line)["call"]
        try:
            driver = driver or libcuda.open_driver()
            answer = {"result": {"value": getattr(driver, method)(*args)}}
        except libcuda.DriverError as error:
            answer = {"result": {"refused": str(error)}}
        except Exception as error:
            answer = {"error": explain(error).to_json()}
        sys.stdout.buffer.write(protocol.encode(answer))
        sys.stdout.buffer.flush()
    os._exit(0)  # the driver's own clean-up takes a good part of a second
