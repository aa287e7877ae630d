"""Files as a stream of frames, in either direction and in bounded memory.

The receiver stages each file, and gives it its name only if it did not change while it was read. What an
interrupted transfer has staged of a large file stays, and the next one goes on from there.
"""

from __future__ import annotations

import os

from .files import file_digest, file_stat, local_name, make_room, remove_path, size_of, write_all
from .records import read_record, write_record
from .wire import BLOCK, AgentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any

    from .wire import Frame

    Record = tuple[list[Any], bytes]
    Unfinished = tuple[str, str, int, str]
    """A file's path and stat, and the number and the digest of its bytes that have arrived."""

RESUMED_FROM_BYTES = 8 << 20
"""For a file of this size, it is worth a round trip to ask what an earlier command left of it."""
_RECORDS_A_FRAME = 500


class Outgoing:
    """One file, link or empty folder. `stat` names this version of it, starting with size and time."""

    __slots__ = ("link", "path", "source", "stat")

    def __init__(self, path: str, source: str, stat: str, link: str | None = None) -> None:
        self.path, self.source, self.stat, self.link = path, source, stat, link


def find_unfinished(staging: str) -> Unfinished | None:
    """Returns what an interrupted transfer has left in a receiver's staging folder."""
    if not ((note := read_record(f"{staging}/partial.json")) and os.path.isfile(f"{staging}/partial")):
        return None
    size = os.path.getsize(f"{staging}/partial")
    return note[0], note[1], size, file_digest(f"{staging}/partial", size)


def resume(files: list[Outgoing], unfinished: Unfinished | None) -> tuple[list[Outgoing], int]:
    """Returns the files in the order to send them, and how many bytes of the first to leave out."""
    if unfinished:
        path, stat, size, digest = unfinished
        for file in (file for file in files if (file.path, file.stat) == (path, stat)):
            if os.path.isfile(file.source) and file_digest(file.source, size) == digest:
                return [file, *(other for other in files if other is not file)], size
    return files, 0


def pack(files: Iterable[Outgoing], skip: int = 0) -> Iterator[Frame]:
    """The receiver has the first `skip` bytes of the first file."""
    records: list[list[Any]] = []
    blocks: list[bytes] = []
    size = 0
    for file in files:
        for record, block in _records(file, skip):
            records.append(record)
            blocks.append(block)
            size += len(block)
            if size >= BLOCK or len(records) >= _RECORDS_A_FRAME:
                yield {"records": records}, b"".join(blocks)
                records, blocks, size = [], [], 0
        skip = 0
    if records:
        yield {"records": records}, b"".join(blocks)


def _records(file: Outgoing, start: int) -> Iterator[Record]:
    """A file's last piece also has its mode and time."""
    if file.link is not None:
        yield ["link", file.path, file.stat, file.link], b""
        return
    try:
        source = os.open(file.source, os.O_RDONLY)
    except FileNotFoundError:
        yield ["changed", file.path], b""
        return
    try:
        end = size_of(file.stat)
        while (data := os.pread(source, min(BLOCK, end - start), start)) and start + len(data) < end:
            yield ["piece", file.path, file.stat, start, len(data)], data
            start += len(data)
        status = os.fstat(source)
    except IsADirectoryError:
        yield ["folder", file.path, file.stat], b""
        return
    except OSError as error:
        raise OSError(error.errno, error.strerror, file.source) from None
    finally:
        os.close(source)
    if start + len(data) == end and f"{file.stat}:".startswith(f"{file_stat(status)}:"):
        yield ["piece", file.path, file.stat, start, len(data), status.st_mode, status.st_mtime_ns], data
    else:
        yield ["changed", file.path], b""


class Receiver:
    """Turns frames back into files below `root`.

    It gives `commit` each path, stat and staged file, to move away. For a folder, nothing is staged.
    """

    def __init__(
        self, root: str, staging: str, commit: Callable[[str, str, str], None], durable: bool = False
    ) -> None:
        self.changed_while_read: list[str] = []
        self._root, self._commit, self._durable = root, commit, durable
        self._partial, self._note = f"{staging}/partial", f"{staging}/partial.json"
        self._file: int | None = None
        self._is_clear = False
        os.makedirs(staging, exist_ok=True)
        os.makedirs(root, exist_ok=True)

    def receive(self, frames: Iterable[Frame]) -> None:
        try:
            for header, block in frames:
                rest = memoryview(block)
                for kind, path, *details in header["records"]:
                    if kind == "piece":
                        stat, start, length, *attributes = details
                        self._write(path, stat, start, rest[:length], attributes)
                        rest = rest[length:]
                    else:
                        getattr(self, f"_on_{kind}")(path, *details)
            self._clear()
        except OSError:
            self._is_clear = False
            self._clear()  # The disk may be full.
            raise
        finally:
            self._close()

    def _write(self, path: str, stat: str, start: int, data: memoryview, attributes: list[int]) -> None:
        if self._file is None and start:
            if read_record(self._note) != [path, stat] or os.path.getsize(self._partial) < start:
                raise AgentError(f"another transfer has replaced what had arrived of {path}. Try again.")
            self._file = os.open(self._partial, os.O_WRONLY | os.O_APPEND)
            os.ftruncate(self._file, start)
        elif self._file is None:
            self._clear()
            self._file = os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            if not attributes:
                write_record(self._note, [path, stat])
                self._is_clear = False
        write_all(self._file, data)
        if attributes:
            mode, mtime_ns = attributes
            if self._durable:
                os.fsync(self._file)
            os.chmod(self._file, mode & 0o777)
            os.utime(self._file, ns=(mtime_ns, mtime_ns))
            self._close()
            self._commit(path, stat, self._partial)

    def _on_link(self, path: str, stat: str, target: str) -> None:
        self._clear()
        os.symlink(local_name(target), self._partial)
        self._commit(path, stat, self._partial)

    def _on_folder(self, path: str, stat: str) -> None:
        make_room(self._root, f"{path}/any")
        self._commit(path, stat, "")

    def _on_changed(self, path: str) -> None:
        self.changed_while_read.append(path)
        self._close()
        self._clear()

    def _clear(self) -> None:
        if not self._is_clear:
            remove_path(self._note)
            remove_path(self._partial)
            self._is_clear = True

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)
