"""Folders that are synced from the laptop: the project, the trainer, restored output."""

from __future__ import annotations

import os
import time
from contextlib import contextmanager

from . import paths
from .files import make_room, remove_path, remove_with_empty_folders
from .records import read_record, take_lock, write_record
from .transfer import Receiver, find_unfinished

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from .channel import Channel
    from .transfer import Unfinished
    from .wire import Frame, Json

_PUSH_PATIENCE_SECONDS = 120
"""How long a starting job lets another terminal's push go on."""
_STALLED_SECONDS = 5
"""A push that has received nothing for this long gives way to another."""


def _manifest_path(tree: str) -> str:
    return f"{paths.HOST}/manifests/{tree.replace('/', '%')}.json"


def _fingerprint(path: str) -> str:
    try:
        status = os.lstat(path)
    except OSError:
        return ""
    is_folder = status.st_mode >> 12 == 4
    return "folder" if is_folder else f"{status.st_size}:{status.st_mtime_ns}:{status.st_mode}"


def _load(tree: str) -> Json:
    """What was received. A file that has changed here since has its stat emptied."""
    root = paths.locate(tree)
    manifest: Json = read_record(_manifest_path(tree)) or {"version": None, "files": {}}
    for path, entry in manifest["files"].items():
        if _fingerprint(f"{root}/{path}") != entry[1]:
            entry[0], manifest["version"] = "", "altered"
    return manifest


def version_of(tree: str) -> str | None:
    version: str | None = _load(tree)["version"]
    return version


def last_pushed(tree: str) -> str | None:
    """The version of the last push, even if set-up has changed files since."""
    version: str | None = (read_record(_manifest_path(tree)) or {}).get("version")
    return version


def file_stats(tree: str) -> dict[str, str]:
    return {path: entry[0] for path, entry in _load(tree)["files"].items()}


def unfinished(tree: str) -> Unfinished | None:
    """Ends a push that has stalled, so that its files are on record, and returns what it left of the last."""
    with locked(tree):
        return find_unfinished(_staging(tree))


def _staging(tree: str) -> str:
    name = tree.replace("/", "%")
    if tree.startswith("cache/"):  # It may be on another file system, which a rename cannot reach.
        return f"{paths.CACHE}/incoming/{os.path.basename(paths.HOST)}-{name}"
    return f"{paths.HOST}/incoming/{name}"


def receive(channel: Channel, tree: str, version: str, deleted: list[str]) -> dict[str, list[str]]:
    """Apply a push. Returns the files that `changed` on the laptop as it read them, and what was `kept`."""
    with locked(tree) as lock:
        os.write(lock, str(os.getpid()).encode())  # Only a holder that is named can be ended.
        return _apply(channel, tree, version, deleted, lock)


def _apply(channel: Channel, tree: str, version: str, deleted: list[str], lock: int) -> dict[str, list[str]]:
    root = paths.locate(tree)
    files = (read_record(_manifest_path(tree)) or {"files": {}})["files"]
    reached = "partial"
    own = _MadeOnHost(root, files, protect=tree.endswith("/copy"))
    prepared: str | None = None  # The last file's folder, where a new name has nothing in its way.

    def commit(path: str, stat: str, partial: str) -> None:
        nonlocal prepared
        folder, place = path[: path.rfind("/") + 1], f"{root}/{path}"
        if partial and folder == prepared and not _fingerprint(place):
            os.replace(partial, place)
        else:
            prepared = folder if own.put(path, partial) else None
        files[path] = [stat, _fingerprint(place)]

    def before_folders(frame: Frame) -> Frame:
        """An empty folder is made as it arrives, ahead of any commit."""
        os.utime(lock)  # This tells a second push that this one is alive.
        for record in frame[0]["records"]:
            if record[0] == "folder":
                own.clear_way(f"{record[1]}/any")
        return frame

    try:
        for path in deleted:
            if path in files and own.may_delete(path):
                remove_with_empty_folders(root, path)
            files.pop(path, None)
        receiver = Receiver(root, _staging(tree), commit)
        receiver.receive(map(before_folders, channel.upload()))
        reached = reached if receiver.changed_while_read else version
    finally:
        write_record(_manifest_path(tree), {"version": reached, "files": files})
    return {"changed": receiver.changed_while_read, "kept": own.report()}


class _MadeOnHost:
    """Keeps a push from destroying what no push put there."""

    def __init__(self, root: str, files: Json, protect: bool) -> None:
        self._root, self._files, self._protect = root, files, protect
        self._shelf = f"{os.path.dirname(root)}/kept/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        self._moved: list[str] = []
        self._notes: list[str] = []

    def put(self, path: str, partial: str) -> bool:
        """Give a staged file or link its name. False if there is none, or it is dropped."""
        self.clear_way(path)
        if not partial:
            return False
        if os.path.islink(partial) and self._holds_folder(path):
            os.unlink(partial)
            return False
        self.set_aside(path)
        os.replace(partial, make_room(self._root, path))
        return True

    def _holds_folder(self, path: str) -> bool:
        """A folder of results, where the laptop has a link to its own, stays in place."""
        place = f"{self._root}/{path}"
        if not self._protect or _fingerprint(place) != "folder" or not os.listdir(place):
            return False
        self._notes.append(f"Kept the folder {path}, which was made on the host, in place of your link.")
        return True

    def clear_way(self, path: str) -> None:
        if blocker := self._blocker(path):
            self.set_aside(blocker)

    def may_delete(self, path: str) -> bool:
        if self._blocker(path):
            return False  # The path now leads through a link, to files that are not ours.
        if _fingerprint(f"{self._root}/{path}") != "folder":
            self.set_aside(path)
        return True

    def set_aside(self, path: str) -> None:
        place = f"{self._root}/{path}"
        found = _fingerprint(place) if self._protect else ""
        if found == "folder" and not os.listdir(place):
            return
        if found and (found == "folder" or found != self._files.get(path, ["", ""])[1]):
            os.makedirs(os.path.dirname(f"{self._shelf}/{path}"), exist_ok=True)
            os.rename(place, f"{self._shelf}/{path}")
            self._moved.append(path)

    def report(self) -> list[str]:
        if not self._moved:
            return self._notes
        names = ", ".join(self._moved[:5]) + (" and more" if len(self._moved) > 5 else "")
        return [*self._notes, f"Made or changed on the host, so moved to {self._shelf}: {names}"]

    def _blocker(self, path: str) -> str | None:
        """A file or link where `path` needs a folder."""
        parts = path.split("/")
        folders = ("/".join(parts[:end]) for end in range(1, len(parts)))
        return next((f for f in folders if _fingerprint(f"{self._root}/{f}") not in ("", "folder")), None)


@contextmanager
def locked(tree: str, is_patient: bool = False) -> Iterator[int]:
    """Holds a tree's lock. An earlier push whose connection stalled would hold it for ever, and is ended."""
    path = _manifest_path(tree) + ".lock"
    give_up = time.monotonic() + _PUSH_PATIENCE_SECONDS

    def is_worth_waiting() -> bool:
        is_alive = abs(time.time() - os.stat(path).st_mtime) < _STALLED_SECONDS
        return time.monotonic() < give_up if is_patient else is_alive

    while (lock := take_lock(path)) is None and is_worth_waiting():
        time.sleep(0.02)
    if lock is None:
        with open(path) as file:
            holder = file.read()
        if holder:
            os.kill(int(holder), 15)
        lock = take_lock(path, wait=True)
    assert lock is not None
    os.ftruncate(lock, 0)
    try:
        yield lock
    finally:
        os.ftruncate(lock, 0)  # The next holder must not be taken for this process.
        os.close(lock)


def remove(tree: str) -> None:
    remove_path(_staging(tree))
    remove_path(paths.locate(tree))
    remove_path(_manifest_path(tree))
