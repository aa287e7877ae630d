"""Files as a stream of frames, in either direction and in bounded memory.

Files travel in sets. The receiver stages a set and gives its files their names only once all have arrived,
and only if none changed while it was read.
"""

from __future__ import annotations

import os

from .files import file_stat, local_name, make_room, remove_path, size_of, write_all
from .wire import BLOCK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator, Iterable, Iterator
    from typing import Any

    from .wire import Frame

    Record = tuple[list[Any], bytes]
    Staged = tuple[str, str, str]
    """Path, stat, and the staged file (empty for a folder)."""

_RECORDS_A_FRAME = 3000


class Outgoing:
    """One file, link or empty folder. `stat` names this version of it, starting with size and time."""

    __slots__ = ("link", "path", "source", "stat")

    def __init__(self, path: str, source: str, stat: str, link: str | None = None) -> None:
        self.path, self.source, self.stat, self.link = path, source, stat, link


def pack(sets: Iterable[list[Outgoing]]) -> Iterator[Frame]:
    records: list[list[Any]] = []
    blocks: list[bytes] = []
    size = 0
    for files in sets:
        for record, block in _set_records(files):
            records.append(record)
            blocks.append(block)
            size += len(block)
            if size >= BLOCK or len(records) >= _RECORDS_A_FRAME:
                yield {"records": records}, b"".join(blocks)
                records, blocks, size = [], [], 0
    if records:
        yield {"records": records}, b"".join(blocks)


def _set_records(files: list[Outgoing]) -> Iterator[Record]:
    for file in files:
        if not (yield from _file_records(file)):
            yield ["abort", file.path], b""
            return
    yield ["commit"], b""


def _file_records(file: Outgoing) -> Generator[Record, None, bool]:
    if file.link is not None:
        yield ["link", file.path, file.stat, file.link], b""
        return True
    try:
        with open(file.source, "rb", buffering=0) as source:
            yield ["open", file.path], b""
            left = size_of(file.stat)
            while left > 0 and (data := source.read(min(BLOCK, left))):
                left -= len(data)
                yield ["data", len(data)], data
            status = os.fstat(source.fileno())
    except IsADirectoryError:
        yield ["folder", file.path, file.stat], b""
        return True
    except FileNotFoundError:
        return False
    if left or not f"{file.stat}:".startswith(f"{file_stat(status)}:"):
        return False
    yield ["close", file.stat, status.st_mode & 0o777, status.st_mtime_ns], b""
    return True


class Receiver:
    """Turns frames back into files below `root`, and hands each whole set to `commit` to move away."""

    def __init__(
        self, root: str, staging: str, commit: Callable[[list[Staged]], None], durable: bool = False
    ) -> None:
        self.changed_while_read: list[str] = []
        self._root, self._staging, self._commit, self._durable = root, staging, commit, durable
        self._staged: list[Staged] = []
        self._file: int | None = None
        self._path = self._partial = ""
        self._cleared: set[str] = set()
        os.makedirs(staging, exist_ok=True)
        os.makedirs(root, exist_ok=True)

    def receive(self, frames: Iterable[Frame]) -> None:
        try:
            for header, block in frames:
                position = 0
                for kind, *details in header["records"]:
                    if kind == "data" and self._file is not None:
                        write_all(self._file, memoryview(block)[position : position + details[0]])
                        position += details[0]
                    else:
                        getattr(self, f"_on_{kind}")(*details)
        finally:
            self._discard()

    def _next_partial(self) -> str:
        partial = f"{self._staging}/{len(self._staged)}.partial"
        if partial not in self._cleared:  # Of what an interrupted transfer left.
            remove_path(partial)
            self._cleared.add(partial)
        return partial

    def _on_open(self, path: str) -> None:
        self._path, self._partial = path, self._next_partial()
        self._file = os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

    def _on_close(self, stat: str, mode: int, mtime_ns: int) -> None:
        assert self._file is not None
        if self._durable:
            os.fsync(self._file)
        os.chmod(self._file, mode & 0o777)
        os.utime(self._file, ns=(mtime_ns, mtime_ns))
        file, self._file = self._file, None
        os.close(file)
        self._staged.append((self._path, stat, self._partial))
        self._partial = ""

    def _on_link(self, path: str, stat: str, target: str) -> None:
        os.symlink(local_name(target), partial := self._next_partial())
        self._staged.append((path, stat, partial))

    def _on_folder(self, path: str, stat: str) -> None:
        make_room(self._root, f"{path}/any")
        self._staged.append((path, stat, ""))

    def _on_commit(self) -> None:
        staged, self._staged = self._staged, []
        self._commit(staged)

    def _on_abort(self, path: str) -> None:
        self.changed_while_read.append(path)
        self._discard()

    def _discard(self) -> None:
        for partial in [self._partial, *(partial for _, _, partial in self._staged)]:
            if partial:
                remove_path(partial)
        file, self._file, self._partial, self._staged = self._file, None, "", []
        if file is not None:
            os.close(file)
