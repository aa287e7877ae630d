"""Which files of a run are results, and noticing when they change."""

from __future__ import annotations

import os
import select
import time
from contextlib import suppress
from stat import S_ISDIR, S_ISLNK, S_ISREG

from ..agent.files import file_stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    Changed = dict[str, os.stat_result | None]

# From <sys/inotify.h>: MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE and DELETE.
_EVENTS = 0x3CE
_OVERFLOW, _IS_FOLDER = 0x4000, 0x40000000
_SCAN_SHARE = 0.03


class Scope:
    """The folders of a run that hold results, less the paths that are left out."""

    def __init__(self, run: str, roots: Iterable[str], left_out: Iterable[str] = ()) -> None:
        self.run, self.roots, self.left_out = run, list(roots), set(left_out)
        self.unreadable: set[str] = set()  # Folders that could not be looked into.

    def excludes(self, path: str) -> bool:
        """Folders above it are taken to be included."""
        return path in self.left_out or (path.startswith("work/") and path.endswith(("/__pycache__", ".pyc")))

    def includes(self, path: str) -> bool:
        names = path.split("/")
        above = ("/".join(names[:depth]) for depth in range(2, len(names) + 1))
        return names[0] in self.roots and not any(map(self.excludes, above))

    def walk(
        self, folders: Iterable[str] | None = None, enter: Callable[[str], object] = len
    ) -> Iterator[tuple[str, os.stat_result]]:
        """Files and links. A folder that cannot be read stops nothing, and is noted."""
        waiting = list(self.roots if folders is None else folders)
        while waiting:
            enter(folder := waiting.pop())
            try:
                names = os.listdir(f"{self.run}/{folder}")
                if names and not os.access(f"{self.run}/{folder}", os.X_OK):
                    raise PermissionError(folder)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:
                self.unreadable.add(folder)
                continue
            self.unreadable.discard(folder)
            for name in names:
                if (status := self.status(path := f"{folder}/{name}")) is None:
                    continue
                if S_ISDIR(status.st_mode):
                    waiting.append(path)
                else:
                    yield path, status

    def find(self, paths: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
        """These files, and those below these folders."""
        for path in paths:
            if status := self.status(path):
                yield from self.walk([path]) if S_ISDIR(status.st_mode) else [(path, status)]

    def status(self, path: str) -> os.stat_result | None:
        """None for what is left out, gone, or neither file, link nor folder."""
        try:
            status = os.lstat(f"{self.run}/{path}")
        except OSError:
            return None
        is_plain = S_ISREG(status.st_mode) or S_ISLNK(status.st_mode) or S_ISDIR(status.st_mode)
        return status if is_plain and not self.excludes(path) else None

    def empty_folders(self) -> list[str]:
        folders: list[str] = []
        for _ in self.walk(enter=folders.append):
            pass
        empty = []
        for folder in (folder for folder in folders if folder not in self.roots):
            with suppress(OSError):  # It cannot be read, or has gone since.
                if not os.listdir(f"{self.run}/{folder}"):
                    empty.append(folder)
        return empty

    def tokens(self) -> dict[str, str]:
        return {path: file_stat(status) for path, status in self.walk()}


class Watcher:
    """Asks the kernel what changed, so still files cost nothing. Without inotify it scans, now and then."""

    def __init__(self, scope: Scope, known: dict[str, str]) -> None:
        self._scope, self._known = scope, known
        self._inotify: _Inotify | None = None
        self._must_scan, self._scan_at = True, 0.0

    def subscribe(self) -> None:
        try:
            self._inotify, self._must_scan = _Inotify(self._scope.run), True
        except (OSError, AttributeError, ImportError):
            return

    def close(self) -> None:
        """From now on, `poll` scans. That also finds what gives no event, such as writes through mmap."""
        if self._inotify:
            os.close(self._inotify.descriptor)
        self._inotify = None

    def poll(self, exact: bool = False, mapped: Iterable[str] = ()) -> Changed:
        """Returns what differs from the last call. `exact` does not put off a scan.

        Files that are `mapped` give no events, so they are looked at every time.
        """
        if self._inotify and self._inotify.is_incomplete:
            self.close()
        files, folders, overflowed = self._inotify.read() if self._inotify else (set(), set(), False)
        if overflowed or self._must_scan or (not self._inotify and (exact or time.time() >= self._scan_at)):
            began, self._must_scan = time.process_time(), False
            changed = self._compare(set(), self._scope.roots)
            self._scan_at = time.time() + (time.process_time() - began) / _SCAN_SHARE
            return changed
        return self._compare(files.union(mapped), folders)

    def _compare(self, files: set[str], folders: Iterable[str]) -> Changed:
        scope, below = self._scope, tuple(f"{folder}/" for folder in folders)
        found: Changed = {path: None for path in self._known if path.startswith(below)} if below else {}
        for path in files:
            status = scope.status(path)
            found[path] = None if status and S_ISDIR(status.st_mode) else status
        existing = [f for f in folders if (status := scope.status(f)) and S_ISDIR(status.st_mode)]
        found.update(scope.walk(existing, self._inotify.watch if self._inotify else len))
        if hidden := tuple(f"{folder}/" for folder in scope.unreadable if scope.status(folder)):
            found = {p: s for p, s in found.items() if s or not p.startswith(hidden)}  # Unseen, not deleted.
        changed = {p: s for p, s in found.items() if self._known.get(p) != (file_stat(s) if s else None)}
        for path, status in changed.items():
            if status:
                self._known[path] = file_stat(status)
            else:
                del self._known[path]
        return changed


class _Inotify:
    def __init__(self, run: str) -> None:
        import ctypes

        self._run, self._libc = run, ctypes.CDLL(None)
        self._folders: dict[int, str] = {}
        self.is_incomplete = False
        self.descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self.descriptor < 0:
            raise OSError("inotify is not available")
        self.watch("")  # A job may remove its output folder and make it again.

    def watch(self, folder: str) -> None:
        place = f"{self._run}/{folder}"
        if (number := self._libc.inotify_add_watch(self.descriptor, os.fsencode(place), _EVENTS)) >= 0:
            self._folders[number] = folder
        elif os.access(place, os.R_OK):
            self.is_incomplete = True  # The user's watches have run out.

    def read(self) -> tuple[set[str], set[str], bool]:
        """Files and folders that had events, and whether everything has to be scanned."""
        import struct

        files: set[str] = set()
        folders: set[str] = set()
        overflowed, position = False, 0
        data = bytearray()
        while len(data) < 1 << 22 and select.select([self.descriptor], [], [], 0)[0]:
            data += os.read(self.descriptor, 1 << 16)
        while position < len(data):
            number, mask, _, length = struct.unpack_from("iIII", data, position)
            name = os.fsdecode(bytes(data[position + 16 : position + 16 + length]).rstrip(b"\0"))
            position += 16 + length
            folder = self._folders.get(number)
            if mask & _OVERFLOW or (folder == "" and name in ("output", "work")):
                overflowed = True
            elif folder and name:
                (folders if mask & _IS_FOLDER else files).add(f"{folder}/{name}")
        return files, folders, overflowed
