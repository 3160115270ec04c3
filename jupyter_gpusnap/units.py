"""Durations and sizes, read as people type them and printed as they read them."""

from __future__ import annotations

import re

from .errors import GpuSnapError

KIB, MIB, GIB = 2**10, 2**20, 2**30

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "wk", "week", "weeks"), 7 * 86400),
    **dict.fromkeys(("mo", "month", "months"), 30 * 86400),
    **dict.fromkeys(("y", "yr", "year", "years"), 365 * 86400),
}
_OFF = ("", "off", "none", "never")


def parse_duration(value: str | float, hint: str = "Write it like 90, 30m, 30 min, 1.5h or off.") -> float:
    """Seconds in `30m`, `30 min`, `1h 30m` or a bare number of seconds. `off` is 0."""
    text = str(value).strip().lower()
    if text in _OFF:
        return 0.0
    if re.fullmatch(_NUMBER, text):
        return float(text)
    term = rf"{_NUMBER}\s*([a-z]+)\s*"
    parts = re.findall(term, text)
    if not re.fullmatch(f"(?:{term})+", text) or any(unit not in _SECONDS for _, unit in parts):
        raise GpuSnapError("bad_request", f"{value!r} is not a duration.", hint)
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def parse_age(value: str) -> float:
    """As a duration. But it decides what is removed, so `30` and `6M`, which may mean days and months, are refused."""
    text = value.strip().removesuffix("ago").strip()
    hint = "Write it like 30d, 12h, 2 weeks or 6 months."
    if text.lower() in _OFF or re.fullmatch(rf"{_NUMBER}\s*M?", text):
        raise GpuSnapError("bad_request", f"The age {value!r} has no unit, or one that could be misread.", hint)
    return parse_duration(text, hint)


def parse_size(value: str | float) -> int:
    """Bytes in `100GB`, `100g` (both powers of ten), `100 GiB` or a bare number. `off` is 0."""
    text = str(value).strip().lower()
    if text in _OFF:
        return 0
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgtp])(i)?)?b?", text)
    if not match:
        raise GpuSnapError("bad_request", f"{value!r} is not a size.", "Write it like 100GB, 100 GiB or 500m.")
    number, prefix, binary = match.groups()
    power = "kmgtp".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(size: float) -> str:
    if size < KIB:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        size /= KIB
        if size < KIB:
            return f"{size:.1f} {unit}"
    return f"{size / KIB:.1f} TiB"


def format_duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{round(seconds / length, 1):g} {unit}"
    return f"{round(seconds, 1):g} s"
