"""A snapshot's named arrays and numbers as a safetensors file, from its stored bytes alone."""

from __future__ import annotations

import ast
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import numpy

from ... import records
from ...operation import Operation
from ...units import GIB, format_size
from .. import array_index, chunks, manifest
from ..array_index import Array, Catalog, Segment
from ..credentials import blanks, detection
from ..credentials.blanks import Blank
from ..credentials.detection import SHORTEST
from ..credentials.scan import Place
from ..reader import Reader
from . import recovery
from .array_bytes import ArrayBytes

_LARGEST_REPEAT = GIB
_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    # With one more axis, for the real and the imaginary part.
    **{f"complex{2 * bits}": f"F{bits}" for bits in (16, 32, 64)},
}
_TIMES = ("datetime64[", "timedelta64[")


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    item_bytes: int
    size: int
    read: Callable[[], Iterator[bytes]]
    notes: dict[str, str] = field(default_factory=dict)  # its metadata


@dataclass(frozen=True)
class Plan:
    arrays: tuple[Tensor, ...]
    numbers: dict[str, Any]
    metadata: dict[str, str]
    outcome: recovery.Outcome

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays)


def plan(reader: Reader) -> Plan:
    _, left = reader.refill(detection.known([os.environ]))
    catalog = Catalog()
    if array_index.FILE in reader.files:
        data = reader.read_file(array_index.FILE)
        catalog = records.from_json(Catalog, json.loads(data))
    found, missing = _tensors(ArrayBytes(reader), catalog.arrays, left)

    metadata = {"format": "pt"}
    texts = {f"{name}.settings": text for name, text in catalog.optimizers.items()}
    for name, text in (texts | {f"{name}.table": text for name, text in catalog.tables.items()}).items():
        if names := _blanked_in(left, text):
            missing[name] = f"they hold a credential that was blanked: {names}"
        else:
            metadata[name] = text
    metadata |= {f"{name}.{key}": text for name, tensor in found.items() for key, text in tensor.notes.items()}
    numbers = json.loads(catalog.numbers)
    outcome = recovery.judge(catalog, reader.snapshot, found, numbers, missing)
    metadata |= {key: json.dumps(value) for key, value in (("numbers", numbers), ("aliases", outcome.aliases)) if value}
    # The widest types first, so that every array is aligned.
    return Plan(tuple(sorted(found.values(), key=lambda tensor: -tensor.item_bytes)), numbers, metadata, outcome)


def write(reader: Reader, plan: Plan, file: IO[bytes], operation: Operation) -> None:
    header: dict[str, Any] = {"__metadata__": plan.metadata}
    for array, (offset, size) in zip(plan.arrays, chunks.spans(array.size for array in plan.arrays), strict=True):
        header[array.name] = {"dtype": array.dtype, "shape": array.shape, "data_offsets": [offset, offset + size]}
    # A name may hold half of a surrogate pair, which safetensors refuses.
    text = json.dumps(header, ensure_ascii=False).encode("utf-8", "replace")
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for array in plan.arrays:
        start = file.tell()
        for data in array.read():
            file.write(data)
            operation.advance(len(data))
        if file.tell() - start != array.size:
            raise manifest.damaged(reader.snapshot.name, f"its record of {array.name} does not fit its bytes")


def _tensors(
    source: ArrayBytes, arrays: tuple[Array, ...], left: list[Blank]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Those that can be recovered, and why each of the others cannot."""
    found: dict[str, Tensor] = {}
    missing: dict[str, str] = {}
    for group in _groups(arrays):
        array, why = group[0], next((each.missing for each in group if each.missing), "")
        if not why and (names := _blanked(left, [segment for each in group for segment in each.segments])):
            why = f"it holds a credential that was blanked: {names}"
        if why:
            missing |= dict.fromkeys(array.rows or [array.name], why)
            continue
        for part in _parts(array):
            tensor = _tensor(source, array, group if array.role else [part])
            if isinstance(tensor, str):
                missing[part.name] = tensor
            elif found.setdefault(part.name, tensor) is not tensor:
                missing[f"{part.name} (another of that name)"] = "two keys read the same as text"
    return found, missing


def _groups(arrays: tuple[Array, ...]) -> Iterator[list[Array]]:
    """Each array alone, but the parts of an Arrow column together."""
    for _, same_name in itertools.groupby(arrays, lambda array: array.name):
        group = list(same_name)
        in_parts = any(array.role in ("offsets", "utf8") for array in group)
        yield from [group] if in_parts else ([array] for array in group)


def _parts(array: Array) -> Iterator[Array]:
    """Views of a table's columns or of a structured array's fields, or else the array itself."""
    if array.rows:
        for number, name in enumerate(array.rows):
            address = array.address + number * array.strides[0]
            yield Array(name, array.dtype, array.shape[1:], array.strides[1:], array.item_bytes, address)
    elif fields := _fields(array.dtype):
        for key, (dtype, offset, *_) in fields.items():
            inner = numpy.empty(dtype.shape, f"V{dtype.base.itemsize}").strides
            shape, strides, base = array.shape + dtype.shape, array.strides + inner, dtype.base
            yield from _parts(
                Array(f"{array.name}.{key}", str(base), shape, strides, base.itemsize, array.address + offset)
            )
    else:
        yield array


@functools.cache
def _fields(dtype: str) -> Any:
    """NumPy prints a structured type as the literal that makes it."""
    if not (literal := re.fullmatch(r"(?:\(numpy\.record, )?([\[{].*[]}])\)?", dtype)):
        return None
    try:
        return numpy.dtype(ast.literal_eval(literal[1])).fields
    except (ValueError, TypeError, SyntaxError):
        return None


def _tensor(source: ArrayBytes, array: Array, parts: list[Array]) -> Tensor | str:
    part = parts[0]
    if part.size > max(_LARGEST_REPEAT, len(part.addresses)):
        return f"it repeats its elements, and would take {format_size(part.size)} written out"
    if part.role or re.fullmatch(r"[<>]U\d+", part.dtype):
        read = functools.partial(source.as_json, array, parts)
        size, notes = sum(map(len, read())), {"dtype": "text"}
        notes |= {"shape": json.dumps(part.shape)} if len(part.shape) != 1 else {}
        return Tensor(part.name, "U8", (size,), 1, size, read, notes)
    is_time, is_complex = part.dtype.startswith(_TIMES), part.dtype.startswith("complex")
    if not (dtype := "I64" if is_time else _DTYPES.get(part.dtype)):
        return f"safetensors has no type for {part.dtype}"
    shape, notes = part.shape + (2,) * is_complex, {"dtype": part.dtype} if is_time or is_complex else {}
    read = functools.partial(source.in_row_order, array, part)
    return Tensor(part.name, dtype, shape, part.item_bytes, part.size, read, notes)


def _blanked(left: list[Blank], segments: list[Segment]) -> str:
    def overlap(place: Place, segment: Segment) -> bool:
        return place.file == segment.file and -place.length < place.offset - segment.offset < segment.length

    inside = [each for each in left if any(itertools.starmap(overlap, itertools.product(each.places, segments)))]
    return ", ".join(blanks.names_of(inside))


def _blanked_in(left: list[Blank], text: str) -> str:
    return ", ".join(blanks.names_of([each for each in left if each.pattern[:SHORTEST] in text]))
