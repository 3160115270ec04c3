"""Random orders of operations against a model of the store. The seed is fixed."""

import contextlib
import os
import random
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from jupyter_gpusnap.errors import GpuSnapError
from jupyter_gpusnap.store.manifest import Snapshot
from jupyter_gpusnap.store.store import Store

from support.stored import changed, fill_memory, get, put_memory, read

NAMES = st.sampled_from("abcCD")  # in capitals, checkpoints
ALIKE = random.Random(0).randbytes(5 * 4096)
CONTENTS = st.sampled_from(
    [b"one", bytes(9), b"", ALIKE, changed(ALIKE, 0), changed(ALIKE, 0, 9000), ALIKE[4096:], b"x" * 4096 + ALIKE]
)


class StoreMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.store = Store(tempfile.mkdtemp())
        self.checkpoints = self.store.checkpoints()
        self.model, self.readers, self.drafts = {}, [], []

    def of(self, name):
        return self.checkpoints if name.isupper() else self.store

    @rule(name=NAMES, data=CONTENTS)
    def save(self, name, data):
        put_memory(self.of(name), name, data)
        self.model[name] = data

    @rule(name=NAMES, data=CONTENTS, calls=st.integers(0, 8))
    def crash_during_a_save(self, name, data, calls):
        """A process dies at some fsync. The name then holds the old snapshot or the new one, whole."""
        if (child := os.fork()) == 0:
            left = iter(range(calls))
            with mock.patch("os.fsync", lambda _: next(left, None) is None and os._exit(0)):
                put_memory(self.of(name), name, data)
            os._exit(0)
        os.waitpid(child, 0)
        if name in {snapshot.name for snapshot in self.of(name).snapshots()}:
            found = get(self.of(name), name)
            assert found in (data, self.model.get(name))
            self.model[name] = found

    @rule(name=NAMES, data=CONTENTS, filled=st.booleans())
    def begin_a_save(self, name, data, filled):
        """What it follows may be removed before or after it is filled."""
        stack = contextlib.ExitStack()
        self.store.follow(draft := stack.enter_context(self.of(name).draft()))
        if filled:
            fill_memory(draft, data)
        self.drafts.append((stack, draft, name, data, filled))

    @precondition(lambda self: self.drafts)
    @rule(commit=st.booleans())
    def end_a_save(self, commit):
        stack, draft, name, data, filled = self.drafts.pop(0)
        with stack:
            if not filled:
                fill_memory(draft, data)
            if commit:
                self.of(name).commit(draft, Snapshot(name), {}, force=False)
                self.model[name] = data

    @rule(name=NAMES)
    def begin_a_load(self, name):
        if name in self.model:
            self.readers.append((self.of(name).open(name), self.model[name]))

    @precondition(lambda self: self.readers)
    @rule()
    def end_a_load(self):
        reader, data = self.readers.pop(0)
        assert read(reader) == data
        reader.close()

    @rule(name=NAMES)
    def remove(self, name):
        listed = {entry.folder.name for entry in self.of(name).entries() if entry.name == name}
        if not listed or any(reader.snapshot.id in listed for reader, _ in self.readers):
            with pytest.raises(GpuSnapError), mock.patch("jupyter_gpusnap.store.store._READER_PATIENCE", 0):
                self.of(name).remove([name])
        else:
            self.of(name).remove([name])
            del self.model[name]

    @rule()
    def sweep(self):
        self.store.sweep()

    @invariant()
    def every_listed_snapshot_is_whole(self):
        names = [snapshot.name for store in (self.store, self.checkpoints) for snapshot in store.snapshots()]
        assert {name: get(self.of(name), name) for name in names} == self.model

    def teardown(self):
        while self.readers:
            self.end_a_load()
        while self.drafts:
            self.end_a_save(commit=False)
        for name in self.model:
            self.of(name).remove([name])
        self.store.sweep()
        assert {path.name for path in Path(self.store.root).rglob("*") if path.is_file()} <= {"lock"}
        shutil.rmtree(self.store.root)


TestStore = StoreMachine.TestCase
TestStore.settings = settings(max_examples=25, stateful_step_count=20, derandomize=True, deadline=None, database=None)
