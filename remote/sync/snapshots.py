"""This computer's copy of a run's files: its newest snapshot, and the logs and new files that followed it.

The folders that the user sees are the copy. What the newest save displaced waits beside them, in
`output.previous` and `work.previous`. A snapshot is staged whole, then committed in one step that a crash
cannot split.
"""

from __future__ import annotations

import errno
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trainrig.inventories.files import write_atomically
from trainrig.remote.agent import snapshots
from trainrig.remote.agent.files import (
    file_stat,
    host_name,
    link_or_copy,
    local_name,
    make_room,
    mtime_of,
    remove_path,
    remove_with_empty_folders,
    size_of,
    walk,
)
from trainrig.remote.agent.journal import PREVIOUS, Journal, has_content, in_snapshot, is_same
from trainrig.remote.agent.records import read_record
from trainrig.remote.agent.restored import NOTES, notes_for
from trainrig.remote.agent.transfer import Outgoing
from trainrig.remote.errors import RemoteError
from trainrig.remote.progress import Progress, no_progress
from trainrig.remote.sync.download import Download
from trainrig.remote.sync.mirror import FINAL_ROUNDS, holds, locked_copy
from trainrig.remote.sync.tree import Tree, source_stat

if TYPE_CHECKING:
    from trainrig.remote.agent.journal import Changes
    from trainrig.remote.session import Json, Session

    Fetch = Callable[[dict[str, Json]], dict[str, str]]
    """Stages the content of these entries, and returns the staged file of each that is not a grown log."""

_RATE_FROM_BYTES = 1 << 20
_METRICS, _METRICS_BYTES = re.compile(r"\.(jsonl?|[ct]sv|txt|log)$|\.tfevents\."), 1 << 20
_UNUSABLE_NAME = (errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)


class TooLarge(RemoteError):
    def __init__(self, host: str, size: int, limit: int) -> None:
        super().__init__(
            f"{host}: the job wrote {size / 1e9:.3g} GB to its working folder, over the limit of "
            f"{limit / 1e9:g} GB, so those files are not fetched.",
            "Raise TRAINRIG_RESULTS_GB to fetch them. Name caches and data sets in `job.scratch`.",
        )


class Unreadable(RemoteError):
    def __init__(self, host: str, paths: list[str]) -> None:
        more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
        super().__init__(
            f"{host}: all is fetched but {', '.join(paths[:3])}{more}, which cannot be read.",
            "Change the permissions in the run's folder on that host, then `trainrig pull`.",
        )


@dataclass(frozen=True)
class SafeCheckpoint:
    name: str
    size: int
    written_at: float
    """By this computer's clock."""
    copy_seconds: float | None


@dataclass
class Backlog:
    """What an attempt has recorded besides logs, and this computer has not taken."""

    sizes: dict[str, int] = field(default_factory=dict)
    """The bytes that each changed path needs."""
    cursor: int | None = None
    head: Json = field(default_factory=dict)
    host_time: float = 0


class SnapshotCopy:
    def __init__(self, output: Path, work: Path, notes: Path) -> None:
        """`notes` is a private folder on the same disk, for staging and for the journal."""
        self.folder, self.work, self._notes = output, work, notes
        self.index, self.staging = Journal(f"{notes}/journal"), notes / "incoming"

    def update(self, session: Session, task: str, limit: int, progress: Progress = no_progress) -> None:
        """Copy what a running attempt has recorded since the last call."""
        with self.open():
            self._round(session, task, progress, limit, final=False)

    def update_logs(self, session: Session, task: str, limit: int, backlog: Backlog) -> None:
        """Copy only logs and metrics, and add the rest to `backlog`, for `update` or `complete` to take."""
        with self.open():
            if (cursor := self._cursor(task)) is None:
                return
            offer = session.call_once(snapshots.offer, task, backlog.cursor or cursor, False)
            if not offer.head:
                return
            clock_ahead = offer.now - time.time()
            too_large, logs = offer.head["work_bytes"] > limit, {}
            for path, entry in offer.files.items():
                backlog.sizes.pop(path, None)
                if too_large and path.startswith("work/"):
                    continue
                if entry and entry.get("log"):
                    logs[path] = entry
                else:
                    lacking = self._lacking({path: entry}).values()
                    backlog.sizes[path] = sum(size_of(each["token"]) for each in lacking)
                    if entry and lacking and self._can_preview(path, entry):
                        logs[path] = {**entry, "loose": True, "preview": not entry.get("loose")}
            wanted = self._lacking(dict(logs))
            staged = Download(self.staging, self._held, session, task, no_progress, wanted).fetch(wanted)
            head = self._head_behind(offer.head["attempt"]) if backlog.sizes else {"at": 0, **self.index.head}
            self._commit(dict(logs), head, staged)
            if offer.head["save"] != backlog.head.get("save"):
                to_come = max(sum(backlog.sizes.values()), offer.head["save"]["size"])
                self._note(seen=offer.head["save"], to_come=to_come, clock_ahead=clock_ahead)
            backlog.cursor, backlog.head, backlog.host_time = offer.cursor, offer.head, offer.now

    def mark_behind(self, attempt: int) -> None:
        """That attempt may have left a newer snapshot, which is not here. With 0, there is none to get."""
        with self.open():
            self._commit({}, self._head_behind(attempt) if attempt else {**self.index.head, "behind": 0}, {})

    def is_behind(self) -> bool:
        self.index.refresh()
        return bool(self.index.head.get("behind"))

    def bytes_to_come(self) -> int:
        """About what the last copy will take, if the job is stopped now."""
        return int((read_record(f"{self._notes}/state.json") or {}).get("to_come", 0))

    def complete(
        self, session: Session, task: str, limit: int, progress: Progress = no_progress
    ) -> list[str]:
        """Copy all of an ended attempt, and check it as read back from disk. Returns what is left out."""
        with self.open():
            for _ in range(FINAL_ROUNDS):
                session.retry(partial(self._round, session, task, progress, limit, final=True))
                files = self.index.current()
                digests = session.call(snapshots.digests, task) if files else {}
                if not (wrong := [p for p, digest in digests.items() if not holds(self._file(p), digest)]):
                    links = [path for path, entry in files.items() if "outside" in entry]
                    return [f"{path} (a link that leaves the run's folders)" for path in links]
                spoilt: Changes = {path: {**files.get(path, {}), "token": "0:0"} for path in wrong}
                self.index.append(spoilt, {**self.index.head, "cursor": None})
        raise RemoteError(
            f"{session.host.name}: {wrong[0]} keeps differing from its copy in {self.folder.parent}."
        )

    def unreadable(self) -> list[str]:
        """What `complete` could not fetch, because the host cannot read it."""
        return list(self.index.head.get("unreadable", []))

    def taken_at(self) -> float:
        """When its snapshot was taken. A run folder of format 1 has no journal, so its files tell."""
        if self.index.head:
            return float(self.index.head.get("at", 0))
        return max((mtime_of(file_stat(status)) for _, status in walk(str(self.folder))), default=0)

    def safe_checkpoint(self, or_in_bucket: bool = False) -> SafeCheckpoint | None:
        """The newest save that is here. A run with a bucket sends there each one that its host reports."""
        state = read_record(f"{self._notes}/state.json") or {}
        saves = filter(None, [state.get("save"), state.get("seen") if or_in_bucket else None])
        if not (save := max(saves, key=lambda save: save["at"], default=None)):
            return None
        seconds = save["size"] / state["bytes_a_second"] if state.get("bytes_a_second") else None
        name = save["name"].removeprefix("output/")
        return SafeCheckpoint(name, save["size"], save["at"] - state.get("clock_ahead", 0), seconds)

    def place(self, path: str) -> Path:
        return Path(self._file(path))

    @contextmanager
    def open(self) -> Iterator[None]:
        """Lock the copy, and finish a commit that was interrupted."""
        with locked_copy(self._notes, self.folder):
            self.staging.mkdir(exist_ok=True)
            self.index.refresh()
            if interrupted := read_record(f"{self._notes}/commit.json"):
                self._carry_out(**interrupted)
            yield

    def take(self, files: Changes, head: Json, fetch: Fetch, last: Json) -> None:
        """Take in an offer from a host or a bucket. `last` joins the head once all of it is here."""
        logs, snapshot, loose = self.index.by_urgency(files, head)
        if logs:
            self._commit(logs, self.index.head, fetch(self._lacking(logs)))
        changes, head = self.index.accept(snapshot, head)
        self._commit(changes, head if loose else head | last, fetch(self._lacking(snapshot)))
        if loose:
            self._commit(loose, head | last, fetch(self._lacking(loose)))

    def to_restore(self) -> Tree:
        """What the user sees here, for a host's `restored` folder. Loose files are moved out of it first."""
        with self.open():
            loose = [path for path, entry in self.index.files.items() if entry.get("loose")]
            unfinished = (path for path in loose if not self.index.files[path].get("preview"))
            for path in filter(lambda path: os.path.lexists(self.place(path)), unfinished):
                (aside := self.work.with_name("unfinished")).mkdir(parents=True, exist_ok=True)
                link_or_copy(str(self.place(path)), make_room(str(aside), path))
            self._commit(dict.fromkeys(loose), self.index.head, {})
            write_atomically(
                self._notes / NOTES, json.dumps(notes_for(self.index.current(), self.index.head))
            )
            found = [(NOTES, self._notes / NOTES)]
            for top, root in (("output", self.folder), ("work", self.work)):
                found += [(f"{top}/{host_name(path)}", root / path) for path, _ in walk(str(root))]
            return Tree({path: _outgoing(path, file) for path, file in found})

    def can_fall_back(self, attempt: int) -> bool:
        """Whether there is an earlier snapshot, and `attempt` has made no save of its own."""
        with self.open():
            return self.index.head.get("saved_in", attempt) < attempt and bool(self.index.before_last_save())

    def swap_with_previous(self) -> None:
        """The snapshot before the newest takes its place. A second call undoes the first."""
        with self.open():
            index, generation = self.index, self.index.head["generation"]
            newest = {
                p: e for p, e in index.current().items() if in_snapshot(e) and e.get("since") == generation
            }
            older = {path[len(PREVIOUS) :]: e for path, e in index.files.items() if path.startswith(PREVIOUS)}
            changes: Changes = dict.fromkeys([*newest, *(PREVIOUS + path for path in older)])
            changes |= {PREVIOUS + path: entry for path, entry in newest.items()}
            changes |= {path: {**entry, "since": generation} for path, entry in older.items()}
            staged = {path: link for path in older if (link := self._staged_link(PREVIOUS + path))}
            head = {**index.head, "swapped": not index.head.get("swapped"), "at": time.time()}
            self._commit(changes, head, staged)

    def forget_previous(self) -> None:
        with self.open():
            self._commit({p: None for p in self.index.files if p.startswith(PREVIOUS)}, self.index.head, {})
            for root in (self.folder, self.work):
                shutil.rmtree(f"{root}.previous", ignore_errors=True)

    def _file(self, path: str) -> str:
        """As text: with many small files, making a Path for each costs more than the disk does."""
        root, rest = self._split(path)
        return f"{root}/{local_name(rest)}"

    def _split(self, path: str) -> tuple[str, str]:
        top, _, rest = path.removeprefix(PREVIOUS).partition("/")
        if top not in ("output", "work") or {"", ".", ".."} & set(rest.split("/")):
            raise RemoteError(f"Refusing to write to {path!r}.")
        root = self.folder if top == "output" else self.work
        return f"{root}.previous" if path.startswith(PREVIOUS) else str(root), rest

    def _can_preview(self, path: str, entry: Json) -> bool:
        """Small tables and text come ahead of their snapshot, unless that would spoil the one here."""
        held = self.index.files.get(path)
        is_small = size_of(entry["token"]) <= _METRICS_BYTES
        return is_small and bool(_METRICS.search(path)) and (held is None or bool(held.get("loose")))

    def _head_behind(self, attempt: int) -> Json:
        # Without `at`, the logs' times would pass for a snapshot's. And the attempt has outdated any swap.
        return {"at": 0, **self.index.head, "behind": attempt, "swapped": False}

    def _cursor(self, task: str) -> int | None:
        """None once another terminal has gone on to the next attempt."""
        head = self.index.head
        source, cursor = head.get("cursor") or (task, 0)
        if source != task and head.get("attempt", 0) > int(task.rpartition("-")[2]):
            return None
        return int(cursor) if source == task else 0

    def _round(self, session: Session, task: str, progress: Progress, limit: int, final: bool) -> None:
        if (cursor := self._cursor(task)) is None:
            return
        offer = session.call_once(snapshots.offer, task, cursor, final)
        if final:
            self.folder.mkdir(exist_ok=True)
        if not offer.head:
            return
        files, began = offer.files, time.monotonic()
        # A journal starts from nothing, but only a snapshot shows that the rest is gone.
        if offer.head["at"] and cursor == 0:
            files = self.index.replacing_all(files)
        last: Json = {"cursor": [task, offer.cursor], "swapped": False, "behind": 0}
        if too_large := offer.head["work_bytes"] > limit:
            files, last = {path: entry for path, entry in files.items() if not path.startswith("work/")}, {}
        download = Download(self.staging, self._held, session, task, progress, self._lacking(files))
        self.take(files, offer.head, download.fetch, last)
        rate = download.done / (time.monotonic() - began) if download.done >= _RATE_FROM_BYTES else None
        self._note(clock_ahead=offer.now - time.time() + time.monotonic() - began, bytes_a_second=rate)
        if too_large and final:
            raise TooLarge(session.host.name, offer.head["work_bytes"], limit)

    def _held(self, path: str) -> tuple[str, Json]:
        return self._file(path), self.index.files.get(path, {})

    def _lacking(self, files: Changes) -> dict[str, Json]:
        return {p: e for p, e in files.items() if e and has_content(e) and not self._has(p, e)}

    def _has(self, path: str, entry: Json) -> bool:
        try:
            token = file_stat(os.lstat(self._file(path)))
        except OSError:
            return False
        return is_same(held, entry) if (held := self.index.files.get(path)) else token == entry["token"]

    def _staged_link(self, path: str) -> str | None:
        if not os.path.lexists(source := self.place(path)):
            return None
        link_or_copy(str(source), staged := f"{self.staging}/kept-{os.urandom(8).hex()}")
        return staged

    def _commit(self, files: Changes, head: Json, staged: dict[str, str]) -> None:
        if not files and head == self.index.head:
            return
        for path, entry in files.items():
            if entry and path.startswith(PREVIOUS):
                if link := self._staged_link(path[len(PREVIOUS) :]):
                    staged[path] = link
            elif entry and "link" in entry and path not in staged:
                staged[path] = f"{self.staging}/link-{os.urandom(8).hex()}"
                os.symlink(local_name(entry["link"]), staged[path])
        names = {path: os.path.basename(file) for path, file in staged.items()}
        if len(files) > 1:
            write_atomically(
                self._notes / "commit.json", json.dumps({"files": files, "head": head, "staged": names})
            )
        self._carry_out(files, head, names)

    def _carry_out(self, files: Changes, head: Json, staged: dict[str, str]) -> None:
        """Safe to repeat."""
        for path, entry in files.items():
            root, rest = self._split(path)
            if path not in staged and not has_content(entry) and _lies_in(Path(root), local_name(rest)):
                remove_with_empty_folders(root, rest)
        for path, name in staged.items():
            if os.path.lexists(file := f"{self.staging}/{name}"):
                root, rest = self._split(path)
                try:
                    if not os.path.isdir(root):
                        os.makedirs(root, exist_ok=True)
                    os.replace(file, make_room(root, rest))
                except OSError as error:
                    if error.errno not in _UNUSABLE_NAME:  # The last check names such a file.
                        raise
                remove_path(file)
        is_new_save = head.get("save") != self.index.head.get("save")
        self.index.append(files, head)
        (self._notes / "commit.json").unlink(missing_ok=True)
        if is_new_save:
            self._note(save=head["save"])

    def _note(self, **facts: object) -> None:
        """What `status` needs, so that it does not have to read the journal."""
        known = {name: value for name, value in facts.items() if value is not None}
        state = {**(read_record(f"{self._notes}/state.json") or {}), **known}
        write_atomically(self._notes / "state.json", json.dumps(state))


def _outgoing(path: str, file: Path) -> Outgoing:
    return Outgoing(
        path,
        str(file),
        source_stat(file.lstat()),
        host_name(os.readlink(file)) if file.is_symlink() else None,
    )


def _lies_in(root: Path, path: str) -> bool:
    """It exists, and no link above it leads elsewhere."""
    folder = (root / path).parent
    return os.path.lexists(root / path) and folder.resolve() == (root.resolve() / path).parent
