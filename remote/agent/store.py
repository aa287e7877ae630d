"""An attempt's snapshots on its host: staged copies that never change, and the journal that names them."""

from __future__ import annotations

import errno
import os
from stat import S_ISLNK

from . import overflow
from .changes import Scope
from .files import file_stat, inner_link, remove_path, size_of
from .journal import Journal
from .wire import BLOCK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .journal import Changes
    from .wire import Json

_LEAVE_FREE = 256 << 20
_COMPARED = 1 << 16


def store_folder(attempt_folder: str) -> str:
    return f"{attempt_folder}/snapshots"


def object_file(store: str, name: str) -> str:
    return overflow.located(f"{store}/objects/{name}")


class Store(Journal):
    def __init__(self, run: str, attempt_folder: str) -> None:
        self.run, self.folder = run, store_folder(attempt_folder)
        super().__init__(f"{self.folder}/journal")
        os.makedirs(f"{self.folder}/objects", exist_ok=True)
        self.refresh()
        self._staged: dict[str, Json] = {}

    def place(self, entry: Json) -> str:
        return object_file(self.folder, entry["object"])

    def stage(self, path: str, status: os.stat_result, final: bool = False, grows: bool = False) -> Json:
        """Copy this version, unless that is done. Raises FileNotFoundError if the file has moved on.

        Once the job has ended nothing changes any more, so a `final` version is linked.
        """
        source, token = f"{self.run}/{path}", file_stat(status)
        if S_ISLNK(status.st_mode):
            target = inner_link(self.run, path)
            return {"token": token, **({"link": target} if target else {"outside": os.readlink(source)})}
        for known in (self.files.get(path), self._staged.get(path)):
            if known and known["token"] == token and "object" in known:
                return {name: known[name] for name in ("token", "mode", "object")}
        self.unstage(path)
        entry = {"token": token, "mode": status.st_mode & 0o777, "object": os.urandom(8).hex()}
        try:
            if not os.access(source, os.R_OK) and os.path.lexists(source):
                return {"token": token, "unreadable": True}
            if not (final and _link(source, self.place(entry))):
                self._copy_or_refer(source, entry, 0, final)
            if not (grows or final) and file_stat(os.lstat(source)) != token:
                raise FileNotFoundError(path)
        except OSError:
            remove_path(self.place(entry))
            raise
        self._staged[path] = entry
        return entry

    def unstage(self, path: str) -> None:
        if entry := self._staged.pop(path, None):
            remove_path(self.place(entry))

    def extends(self, path: str, status: os.stat_result) -> bool:
        """Whether the file is its staged version and more, as far as that version's two ends tell."""
        entry = self.files.get(path)
        if not entry or "object" not in entry or S_ISLNK(status.st_mode):
            return False
        if (size := size_of(entry["token"])) >= status.st_size:
            return False
        try:
            with open(self.place(entry), "rb") as old, open(f"{self.run}/{path}", "rb") as new:
                count = min(size, _COMPARED)
                return all(
                    os.pread(old.fileno(), count, start) == os.pread(new.fileno(), count, start)
                    for start in {0, size - count}
                )
        except OSError:
            return False

    def stage_log(self, path: str, status: os.stat_result, final: bool = False) -> Json:
        if not self.extends(path, status):
            return {**self.stage(path, status, final, grows=True), "log": True}
        old = self.files[path]
        entry = {"token": file_stat(status), "mode": old["mode"], "object": old["object"], "log": True}
        source, spare = f"{self.run}/{path}", f"{self.folder}/objects/spare"
        if final and _link(source, spare):
            os.replace(spare, self.place(entry))
            remove_path(spare)  # It stays if the two were one file already.
        else:
            self._copy_or_refer(source, entry, size_of(old["token"]), final)
        return entry

    def retry_unreadable(self) -> None:
        """After the job's end, take in what has been made readable since."""
        scope, files = Scope(self.run, ()), dict.fromkeys(self.head["unreadable"])
        for path, status in scope.find(self.head["unreadable"]):
            files[path] = self.stage(path, status, final=True)
        unreadable = scope.unreadable | {p for p, entry in files.items() if entry and "unreadable" in entry}
        changes = {path: entry for path, entry in files.items() if entry or path in self.files}
        self.commit(changes, {**self.head, "unreadable": sorted(unreadable)})

    def commit(self, files: Changes, head: Json) -> None:
        """Readers hold links of their own, so what is superseded can go at once."""
        superseded = [
            old
            for path, entry in files.items()
            if "object" in (old := self.files.get(path, {})) and old["object"] != (entry or {}).get("object")
        ]
        self.append(files, head)
        for path, entry in files.items():
            if self._staged.get(path, {}).get("object") == (entry or {}).get("object"):
                self._staged.pop(path, None)
        for old in superseded:
            remove_path(self.place(old))

    def free_copies(self) -> None:
        """After the job's end, a link serves as well as a copy and takes no room."""
        for path in list(self._staged):
            self.unstage(path)
        for path, entry in self.files.items():
            source, spare = f"{self.run}/{path}", f"{self.folder}/objects/spare"
            try:
                status = os.lstat(source)
                is_copy = "object" in entry and status.st_ino != os.stat(self.place(entry)).st_ino
                if is_copy and file_stat(status) == entry["token"] and _link(source, spare):
                    os.replace(spare, self.place(entry))
            except OSError:
                continue

    def _copy_or_refer(self, source: str, entry: Json, start: int, final: bool) -> None:
        """On a full disk, a `final` version is read from where the job left it."""
        try:
            self._copy(source, entry, start)
        except OSError as error:
            if not (final and overflow.is_full(error)):
                raise
            overflow.refer(f"{self.folder}/objects/{entry['object']}", source)

    def _copy(self, source: str, entry: Json, start: int) -> None:
        left, disk = size_of(entry["token"]) - start, os.statvfs(self.folder)
        if left > BLOCK and disk.f_bavail * disk.f_frsize < left + _LEAVE_FREE:
            raise OSError(errno.ENOSPC, f"the disk has no room for a copy of {source[len(self.run) + 1 :]}")
        target = os.open(self.place(entry), os.O_WRONLY | os.O_CREAT, 0o600)
        with open(target, "wb") as new, open(source, "rb", buffering=0) as old:
            new.seek(old.seek(start))
            while left and (data := old.read(min(BLOCK, left))):
                left -= new.write(data)
        if left:
            raise FileNotFoundError(source)


def _link(source: str, target: str) -> bool:
    try:
        os.link(source, target)
    except OSError:
        return False
    return True
