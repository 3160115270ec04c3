"""The store as the server sees it: off the event loop, and with paths relative to the server's root."""

from __future__ import annotations

import asyncio
import functools
import logging
import os
import sys
import threading
from pathlib import Path
from typing import Any

from ..remote import open_store
from ..settings import Settings


class Snapshots:
    def __init__(self, settings: Settings, root_dir: str) -> None:
        self._settings = settings
        self._root = os.path.realpath(root_dir)

    @functools.cached_property
    def _store(self) -> Any:
        return open_store(self._settings)

    def absolute(self, path: str) -> str:
        """The store records absolute paths, so that servers with different roots can share it."""
        if path.startswith(self._root + os.sep):
            return os.path.normpath(path)
        return os.path.normpath(os.path.join(self._root, path.lstrip("/")))

    def localize(self, record: dict[str, Any]) -> dict[str, Any]:
        notebook = record.get("notebook")
        if notebook and Path(notebook).is_relative_to(self._root):
            record = {**record, "notebook": Path(notebook).relative_to(self._root).as_posix()}
        return {**record, "snapshot": self.localize(record["snapshot"])} if "snapshot" in record else record

    async def list(self, notebook: str | None) -> list[dict[str, Any]]:
        def read() -> list[dict[str, Any]]:
            self._store.refresh()
            found = self._store.snapshots(None if notebook is None else self.absolute(notebook))
            return [self.localize(snapshot.public()) for snapshot in found]

        return await asyncio.to_thread(read)

    async def get(self, name: str) -> dict[str, Any]:
        def read() -> dict[str, Any]:
            with self._store.refreshed():
                return self.localize(self._store.get(name).public())

        return await asyncio.to_thread(read)

    async def remove(self, name: str) -> None:
        def remove() -> None:
            self._store.refresh()
            self._store.remove([name])
            self._store.send_changes()

        await asyncio.to_thread(remove)

    async def follow_rename(self, old: str, new: str) -> None:
        await asyncio.to_thread(self._store.follow_rename, old, new)
        await asyncio.to_thread(self._store.send_changes)

    async def remote_status(self) -> Any:
        return await asyncio.to_thread(self._store.remote_status) if self._has_remote else None

    @property
    def _has_remote(self) -> bool:
        return bool(self._settings.remote_url) and sys.platform == "linux"

    def upload_in_background(self, log: logging.Logger) -> None:
        if self._has_remote:
            from . import uploads

            uploads.keep_sending(self._store, log)

    async def finish_uploads(self, log: logging.Logger) -> None:
        if self._has_remote:
            from . import uploads

            await asyncio.to_thread(uploads.finish, self._store, self._settings.exit_deadline, log)

    def sweep_in_background(self, log: logging.Logger) -> None:
        def sweep() -> None:
            from ..engine import own_files

            try:
                own_files.sweep()
                self._store.sweep()
            except Exception as error:
                log.warning("Could not clean the snapshot store: %s", error)

        threading.Thread(target=sweep, daemon=True).start()
