"""What the notebook's variables hold, read from another thread without touching the GPU."""

from __future__ import annotations

import contextlib
import gc
import io
import itertools
import socket
import sys
import types
from typing import Any

from . import wire

_SHOWN = 8
_ITEMS = 1000
_SEARCHED_OBJECTS = 20_000
# Where a thread is when it waits for work, or serves the kernel's own messages.
_WAITING = {"threading", "selectors", "queue", "concurrent", "multiprocessing", "asyncio", "contextlib"}
_WAITING |= {"ipykernel", "IPython", "jupyter_client", "tornado", "zmq", wire.MODULE}
_CODE = (types.ModuleType, type, types.FunctionType, types.BuiltinFunctionType)


def variables(shell: Any) -> list[tuple[str, Any]]:
    return [
        (name, value)
        for name, value in list(shell.user_ns.items())
        if isinstance(name, str)
        and not name.startswith("_")
        and name not in shell.user_ns_hidden
        and not issubclass(type(value), _CODE)
    ]


def busy_frames() -> list[types.FrameType]:
    """The innermost frame of each other thread that is in the notebook's or a library's code, not waiting for work."""
    frames = sys._current_frames().values()
    return [frame for frame in frames if frame.f_globals.get("__name__", "").partition(".")[0] not in _WAITING]


def largest_variables(shell: Any) -> list[dict[str, Any]]:
    found = []
    for name, value in variables(shell):
        # A running cell may be changing it; a size is not worth failing a save for.
        with contextlib.suppress(Exception):
            size, gpu = _measure(value, depth=3)
            found.append((size, {"name": name, "type": type(value).__name__, "bytes": size, "gpu": gpu}))
    return [variable for _, variable in sorted(found, key=lambda pair: -pair[0])[:_SHOWN]]


def is_a(value: Any, module: str, name: str) -> bool:
    """Never imports the library, and never wakes a lazy proxy as isinstance would."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


def is_jax_array(value: Any) -> bool:
    return type(value).__module__.startswith("jaxlib") and hasattr(type(value), "nbytes")


def _measure(value: Any, depth: int) -> tuple[int, bool]:
    """Bytes, and whether any of them are on a GPU."""
    if is_a(value, "numpy", "ndarray"):
        return int(value.nbytes), False
    if is_a(value, "cupy", "ndarray"):
        return int(value.nbytes), True
    if is_a(value, "torch", "Tensor"):
        return value.numel() * value.element_size(), value.is_cuda
    if is_jax_array(value):
        return int(value.nbytes), any(device.platform == "gpu" for device in value.devices())
    if is_a(value, "pandas", "DataFrame"):
        return int(value.memory_usage(deep=False).sum()), False
    if is_a(value, "torch.nn", "Module"):
        parts: Any = itertools.chain(value.parameters(), value.buffers())
    elif is_a(value, "torch.optim", "Optimizer"):
        parts = value.state.values()
    elif type(value) in (dict, list, tuple) and depth:
        parts = value.values() if type(value) is dict else value
    else:
        return sys.getsizeof(value), False
    sizes = [_measure(part, depth - 1) for part in itertools.islice(parts, _ITEMS if depth > 2 else 20)]
    return sys.getsizeof(value) + sum(size for size, _ in sizes), any(gpu for _, gpu in sizes)


def holders(shell: Any, fds: set[int]) -> dict[int, str]:
    """For each descriptor, the variable that most directly holds its file or socket."""
    found: dict[int, str] = {}
    level, seen = variables(shell), {id(shell), id(shell.user_ns)}
    while level and len(seen) < _SEARCHED_OBJECTS and len(found) < len(fds):
        deeper = []
        for name, value in level:
            if id(value) in seen or issubclass(type(value), _CODE):
                continue
            seen.add(id(value))
            if issubclass(type(value), (socket.socket, io.FileIO)):
                with contextlib.suppress(ValueError):
                    if value.fileno() in fds:
                        found.setdefault(value.fileno(), name)
            deeper += [(name, part) for part in gc.get_referents(value)[:200]]
        level = deeper[:_SEARCHED_OBJECTS]
    return found
