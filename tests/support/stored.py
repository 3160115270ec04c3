"""Snapshots of made-up bytes, for tests of the store alone; and a look into real ones."""

import contextlib
import json
import os
import tempfile
from pathlib import Path

from jupyter_gpusnap.operation import Operation
from jupyter_gpusnap.store import manifest
from jupyter_gpusnap.store.chunks import digest
from jupyter_gpusnap.store.manifest import Snapshot


def fill(draft, data):
    (draft.scratch / "data").write_bytes(data)
    draft.move_in("data", draft.scratch / "data", Operation())


def put(store, name, data=b"bytes", force=False, **fields):
    with store.draft() as draft:
        fill(draft, data)
        return store.commit(draft, Snapshot(name, **fields), {}, force)


def read(reader):
    with tempfile.TemporaryDirectory() as folder:
        reader.extract("data", Path(folder, "data"), Operation())
        return Path(folder, "data").read_bytes()


def get(store, name):
    with contextlib.closing(store.open(name)) as reader:
        return read(reader)


def pieces_of(site, name, prefix):
    """The digest and length of each piece that is not zeros, of the files whose names start so."""
    with contextlib.closing(site.store.open(name)) as reader:
        files = [pieces for file, pieces in reader.files.items() if file.startswith(prefix)]
    return [piece for pieces in files for piece in pieces if piece[0]]


def stored_gpu_bytes(site, name):
    return sum(length for _, length in pieces_of(site, name, "gpu"))


def put_pieces(store, name, pieces, **fields):
    """Each piece is a chunk, so that a snapshot of many need not be large."""
    with store.draft() as draft:
        (draft.scratch / "data").write_bytes(b"".join(pieces))
        draft.move_in("data", draft.scratch / "data", Operation(), list(enumerate(map(len, pieces))))
        return store.commit(draft, Snapshot(name, **fields), {}, force=True)


def fill_memory(draft, data, piece=2**20):
    """As a kernel's memory, which is stored as its difference from what the draft follows."""
    (draft.scratch / "data").write_bytes(data)
    cuts = [(at, min(piece, len(data) - at)) for at in range(0, len(data), piece)]
    draft.move_in("data", draft.scratch / "data", Operation(), cuts)


def put_memory(store, name, data, parent="", libraries=(), **fields):
    with store.draft() as draft:
        draft.parent = parent
        store.follow(draft, fields.get("lineage", ""))
        fill_memory(draft, data)
        paths = {path.name: str(path) for path in libraries}
        draft.add(paths, Operation(), paths, sync=False)
        return store.commit(draft, Snapshot(name, **fields), {}, force=True)


def changed(data, *offsets):
    """With one bit flipped at each."""
    data = bytearray(data)
    for offset in offsets:
        data[offset] ^= 1
    return bytes(data)


def random_pieces(count):
    return [os.urandom(1000) for _ in range(count)]


def folder_of(store, name):
    return store.root / "snapshots" / store.get(name).id


def data_files(store):
    """Every file that takes room."""
    return [path for path in store.root.rglob("*") if path.is_file() and path.name != "lock"]


def as_from_a_later_release(store, name):
    """Adds fields and keys that this release does not know. Returns the bytes of the manifest and the contents."""
    folder = folder_of(store, name)
    contents = json.loads((folder / "contents.json").read_bytes())
    contents |= {"future": [1, {"é": None}], "process": {"unknown": 2}}
    data = json.dumps(contents, indent=3).encode()
    edited = manifest.edit((folder / "manifest.json").read_bytes(), contents_digest=digest(data), future={"a": 1})
    (folder / "contents.json").write_bytes(data)
    (folder / "manifest.json").write_bytes(edited)
    return edited, data


def index_of(store, name):
    return tuple((folder_of(store, name) / file).read_bytes() for file in ("manifest.json", "contents.json"))
