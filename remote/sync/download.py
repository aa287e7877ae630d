"""Fetching a snapshot's objects from a host into a staging folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from trainrig.remote.agent import snapshots
from trainrig.remote.agent.files import remove_path, size_of
from trainrig.remote.agent.restored import set_attributes
from trainrig.remote.progress import Progress

if TYPE_CHECKING:
    from trainrig.remote.session import Frame, Json, Session

    Held = Callable[[str], tuple[str, Json]]
    """Where a path lies in the copy, and its entry there. A log that has grown is added to in place."""

_FLUSHERS = 32  # A disk takes many small files in one flush.


class Download:
    """After a lost connection it goes on where it was, even within a file."""

    def __init__(
        self,
        staging: Path,
        held: Held,
        session: Session,
        task: str,
        progress: Progress,
        wanted: dict[str, Json],
    ) -> None:
        self._staging, self._held = staging, held
        self._session, self._task, self._progress = session, task, progress
        self._starts = {entry["object"]: self._grown_from(path, entry) for path, entry in wanted.items()}
        self.done, self._total = (
            0,
            sum(size_of(e["token"]) - self._starts[e["object"]] for e in wanted.values()),
        )
        for name in set(os.listdir(staging)) - {os.path.basename(self._file(n)) for n in self._starts}:
            remove_path(f"{staging}/{name}")

    def fetch(self, entries: dict[str, Json]) -> dict[str, str]:
        wanted, staged = [], {}
        for entry in entries.values():
            name, end = entry["object"], size_of(entry["token"])
            start = self._starts.setdefault(name, 0)
            with open(self._file(name), "ab") as file:
                if start + file.tell() < end:
                    wanted.append((name, start + file.tell(), end))
        if wanted:
            self._session.download(self._receive, snapshots.send, self._task, wanted)
        for path, entry in entries.items():
            name = self._file(entry["object"])
            if start := self._starts[entry["object"]]:
                with open(self._held(path)[0], "r+b") as log, open(name, "rb") as more:
                    log.truncate(log.seek(start))
                    shutil.copyfileobj(more, log)
                os.unlink(name)
                set_attributes(self._held(path)[0], entry)
            else:
                set_attributes(name, {**entry, "mode": entry["mode"] | 0o600})
                staged[path] = name
        if staged:
            from concurrent.futures import ThreadPoolExecutor

            files, count = list(staged.values()), min(len(staged), _FLUSHERS)
            with ThreadPoolExecutor(count) as pool:
                list(pool.map(_flush, (files[first::count] for first in range(count))))
        return staged

    def _file(self, name: str) -> str:
        return f"{self._staging}/{int(name, 16):016x}-{self._starts[name]}"

    def _grown_from(self, path: str, entry: Json) -> int:
        place, held = self._held(path)
        if not entry.get("log") or held.get("object") != entry["object"] or not os.path.isfile(place):
            return 0
        return size if (size := size_of(held["token"])) <= os.path.getsize(place) else 0

    def _receive(self, frames: Iterator[Frame]) -> None:
        for header, block in frames:
            position = 0
            for name, size in header["parts"]:
                with open(self._file(name), "ab") as file:
                    position += file.write(memoryview(block)[position : position + size])
            self.done += position
            self._progress(self.done, self._total)


def _flush(paths: list[str]) -> None:
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            os.fsync(file.fileno())
