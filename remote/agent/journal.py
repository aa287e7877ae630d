"""The list of a run's files, as the host, this computer and the bucket each keep it.

Paths start with `output/` or `work/`. Each has an entry:

    token    size and modification time, which identify this version
    mode     its permissions
    object   the name of its staged copy on the host; a log keeps its object as it grows
    link     in place of an object, for a link; `outside` if it leads out of the run's folder
    deleted  a file of the project that the job removed
    log      it is appended to, so its newest version counts, whatever the snapshot
    loose    a new file that no snapshot holds yet: a result, but not restored
    preview  on this computer, a loose file that is part of a snapshot which has not been copied

The head describes the newest snapshot, and at the end lists what is `unreadable`.
A copy also keeps, below `previous/`, what its newest save displaced.
"""

from __future__ import annotations

import json
import os

from . import overflow
from .records import write_anywhere

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .wire import Json

    Changes = dict[str, Json | None]

FORMAT = 1
PREVIOUS = "previous/"


def read_from(path: str, offset: int) -> tuple[Changes, Json, int]:
    """All changes after `offset` as one, the newest head, and the offset after them."""
    files: Changes = {}
    head: Json = {}
    if not os.path.exists(path := overflow.located(path)):
        return files, head, offset
    with open(path, "rb") as journal:
        journal.seek(offset)
        for line in journal:
            if not line.endswith(b"\n"):
                break
            record = json.loads(line)
            files.update(record["files"])
            head, offset = record["head"], offset + len(line)
    return files, head, offset


class Index:
    def __init__(self) -> None:
        self.files: dict[str, Json] = {}
        self.head: Json = {}

    def apply(self, files: Changes, head: Json) -> None:
        self.head = head or self.head
        for path, entry in files.items():
            if entry:
                self.files[path] = entry
            else:
                self.files.pop(path, None)

    def current(self) -> dict[str, Json]:
        return {path: entry for path, entry in self.files.items() if not path.startswith(PREVIOUS)}

    def restorable(self) -> dict[str, Json]:
        return {path: entry for path, entry in self.current().items() if not entry.get("loose")}

    def before_last_save(self) -> dict[str, Json]:
        """The snapshot before the newest, without logs."""
        newest = self.head.get("generation", 0)
        kept = {p: e for p, e in self.current().items() if in_snapshot(e) and e.get("since", 0) < newest}
        return {**kept, **{p[len(PREVIOUS) :]: e for p, e in self.files.items() if p.startswith(PREVIOUS)}}

    def replacing_all(self, files: Changes) -> Changes:
        return {**dict.fromkeys(self.current()), **files}

    def by_urgency(self, files: Changes, head: Json) -> tuple[Changes, Changes, Changes]:
        """An offer's logs, snapshot and loose files. Only the snapshot has to arrive in one step."""
        logs: Changes = {path: entry for path, entry in files.items() if entry and entry.get("log")}
        loose: Changes = {path: entry for path, entry in files.items() if entry and entry.get("loose")}
        snapshot = {path: e for path, e in files.items() if path not in logs and path not in loose}
        held = {path for path in loose if path in self.files and not self.files[path].get("loose")}
        if head["at"] not in (0, self.head.get("at")):
            # A snapshot deleted them, and the offer names only what was written there afterwards.
            return logs, {**snapshot, **dict.fromkeys(held)}, loose
        return logs, snapshot, {path: entry for path, entry in loose.items() if path not in held}

    def accept(self, files: Changes, head: Json) -> tuple[Changes, Json]:
        """The changes and the head with which a copy takes in a snapshot, and keeps the one before."""
        known = self.head.get("saves", 0) if self.head.get("attempt") == head["attempt"] else 0
        is_save = head["saves"] > known
        generation = self.head.get("generation", 0) + is_save
        changes: Changes = {path: None for path in self.files if path.startswith(PREVIOUS)} if is_save else {}
        for path, entry in files.items():
            old = self.files.get(path)
            if old and entry and is_same(old, entry) and not old.get("loose"):
                kept: Json = {name: old[name] for name in ("since", "log") if name in old}
                changes[path] = {**entry, **kept}
                continue
            is_displaced = old and in_snapshot(old) and old.get("since", 0) < generation
            if is_displaced and not (entry and entry.get("log")):
                changes[PREVIOUS + path] = old
            if old or entry:
                changes[path] = entry and {**entry, "since": generation}
        last = {"save": head["save"], "saved_in": head["attempt"]} if is_save else {}
        return changes, {**self.head, **head, "save": self.head.get("save"), **last, "generation": generation}


class Journal(Index):
    """An index in a file that gains one line for each change, so the cost follows what changed."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path, self._offset = path, 0

    def refresh(self) -> None:
        files, head, self._offset = read_from(self._path, self._offset)
        self.apply(files, head)

    def append(self, files: Changes, head: Json) -> None:
        line = json.dumps({"format": FORMAT, "files": files, "head": head}).encode() + b"\n"
        try:
            with open(place := overflow.located(self._path), "ab") as journal:
                journal.truncate(self._offset)  # A crash or a full disk may have left half a line.
                journal.write(line)
        except OSError as error:
            if not overflow.is_full(error):
                raise
            with open(place if self._offset else os.devnull, "rb") as earlier:
                write_anywhere(self._path, earlier.read(self._offset) + line)
        self._offset += len(line)
        self.apply(files, head)


def in_snapshot(entry: Json) -> bool:
    return not (entry.get("log") or entry.get("loose"))


def is_same(one: Json, other: Json) -> bool:
    return all(one.get(name) == other.get(name) for name in ("token", "link", "outside", "deleted"))


def has_content(entry: Json | None) -> bool:
    return entry is not None and "mode" in entry and "link" not in entry
