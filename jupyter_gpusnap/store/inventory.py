"""What a kernel held and ran on: a file of the snapshot. The manifest, which every list reads, has only a little."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from dataclasses import dataclass, field

from .. import records
from . import finding
from .draft import Draft
from .manifest import Variable, damaged
from .reader import Reader
from .store import Store

_FILE = "inventory"
_LARGEST, _SMALL_VALUES, _WITH_SETTINGS = 8, 24, 32


@dataclass(frozen=True)
class Inventory:
    variables: tuple[Variable, ...] = ()  # in the order of their first assignment
    complete: bool = False  # or only the largest are known
    settings: dict[str, str] = field(default_factory=dict)  # the small values in dictionaries and records: `args.lr`
    packages: dict[str, str] = field(default_factory=dict)  # the version of each that was imported, by pip's name
    python: str = ""
    isolation: str = ""  # the name of the kind that it was saved under
    criu: str = ""  # the one that dumped it

    def largest(self) -> tuple[Variable, ...]:
        by_size = sorted(self.variables, key=lambda variable: -variable.bytes)
        return tuple(dataclasses.replace(variable, digest="") for variable in by_size[:_LARGEST])

    def small_values(self) -> dict[str, str]:
        """The first and the last: a notebook's settings tend to come first, and its results last."""
        holders = {name.partition(".")[0] for name in self.settings}
        small = [(each.name, each.value) for each in self.variables if each.value and each.name not in holders]
        values = dict(small[: _SMALL_VALUES // 2] + small[-_SMALL_VALUES // 2 :])
        return values | dict(list(self.settings.items())[: _WITH_SETTINGS - len(values)])

    def write(self, draft: Draft) -> None:
        fields = {**vars(self), "variables": list(map(vars, self.variables))}
        draft.add_bytes(_FILE, json.dumps(fields).encode())

    @classmethod
    def read(cls, reader: Reader) -> Inventory:
        if _FILE not in reader.files:  # it is older
            process = reader.process
            return cls(reader.snapshot.variables, isolation=process.get("isolation", ""), criu=process.get("criu", ""))
        data = reader.read_file(_FILE)
        try:
            return records.from_json(cls, json.loads(data))
        except (ValueError, TypeError, AttributeError) as error:  # as when a blank has fallen across its syntax
            raise damaged(reader.snapshot.name, "its list of variables cannot be read") from error

    @classmethod
    def of(cls, store: Store, name: str) -> Inventory:
        """Of a snapshot that is only on the remote, what its manifest tells."""
        entry = (store := finding.store_with(store, name)).entry(name)
        if entry.folder.exists():
            with contextlib.closing(store.open(name)) as reader:
                return cls.read(reader)
        largest = {variable.name: variable for variable in entry.snapshot.variables}
        settings = {name: value for name, value in entry.snapshot.values.items() if "." in name}
        small = {n: Variable(n, "", 0, value=value) for n, value in entry.snapshot.values.items() if n not in settings}
        return cls(tuple((small | largest).values()), settings=settings)
