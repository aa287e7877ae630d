"""A folder of parts and their contents, on a host or at home. A part is added after its contents."""

from __future__ import annotations

import os
import sys

from ..agent import overflow, paths
from ..agent.files import remove_path, size_or_zero, write_all
from ..agent.records import write_anywhere
from ..agent.wire import BLOCK, AgentError
from .model import PROGRESS, decode_layer, decode_part, encode_layer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Iterator
    from typing import Any

    from ..agent.wire import Frame
    from .model import File, Part

    Changes = dict[str, File | None]
    Range = tuple[str, int, int]
    """A content's name, the bytes of it that are held, and the bytes that are wanted."""

_PIECES_A_FRAME = 3000
_UNSPLIT_BYTES = BLOCK // 4
_CACHED_LISTINGS = 64
_LISTED_FROM_FILES = 100
"""For more files than this, one listing of the store spares a look for each that is absent."""


def store_of(run: str) -> Store:
    return Store(f"{paths.RUNS}/{run}/snapshots")


def is_stream(name: str) -> bool:
    return len(name) < 64


def new_digest(data: bytes = b"") -> Any:
    import hashlib

    return hashlib.sha256(data)


def set_attributes(place: str, file: File, least_mode: int = 0) -> None:
    os.chmod(place, file.mode & 0o777 | least_mode)
    os.utime(place, ns=(file.mtime_ns, file.mtime_ns))


def copy_range(source: str, target: str, start: int, end: int, digest: Any = None) -> None:
    """Copies those bytes to the same position of `target`, and ends it there."""
    with open(os.open(target, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as new, open(source, "rb", 0) as old:
        left = end - new.seek(old.seek(start))
        while left and (data := old.read(min(BLOCK, left))):
            left -= new.write(data)
            if digest:
                digest.update(data)
        new.truncate()
    if left:
        raise FileNotFoundError(f"{source} has become shorter")


class Store:
    def __init__(self, root: str) -> None:
        self.root = root
        self._layers: dict[str, Changes] = {}
        self._listings: dict[tuple[str, ...], tuple[dict[str, File], set[str]]] = {}

    def parts(self) -> list[Part]:
        found = []
        for attempt in overflow.names_in(f"{self.root}/attempts"):
            for name in overflow.names_in(folder := f"{self.root}/attempts/{attempt}/parts"):
                try:
                    with open(overflow.located(f"{folder}/{name}"), "rb") as file:
                        found += [decode_part(file.read())] if name.endswith(".json") else []
                except (FileNotFoundError, ValueError):
                    continue  # It has been pruned, or a power cut has emptied it.
        return found

    def add(self, part: Part) -> None:
        write_anywhere(f"{self.root}/{part.key}", part.encode())

    def remove(self, part: Part) -> None:
        remove_path(place := f"{self.root}/{part.key}")
        overflow.discard(place)

    def own_place(self, name: str) -> str:
        if not name or name.strip("0123456789abcdef"):
            raise AgentError(f"{name!r} is not the name of a content")
        return f"{self.root}/contents/{name}"

    def place(self, name: str) -> str:
        """Returns where a content is read from."""
        return overflow.located(self.own_place(name))

    def size(self, name: str) -> int:
        """Returns -1 for a content that is not here."""
        try:
            return os.path.getsize(self.place(name))
        except OSError:
            return -1

    def has(self, file: File) -> bool:
        return not file.content or self.size(file.content) >= file.size

    def files(self, part: Part) -> dict[str, File]:
        return {**self.listing(part.layers), **part.growing}

    def listing(self, layers: list[str]) -> dict[str, File]:
        return self._read_listing(layers)[0]

    def shown(self, saved: Part | None, last: Part, only_streams: bool = False) -> dict[str, File]:
        """Returns a snapshot's files with the logs and new files of a later part, where they fit."""
        if saved is None:
            return last.growing if only_streams else self.files(last)
        listing, growing = self.listing(saved.layers), dict(saved.growing)
        growing.pop(PROGRESS, None)  # It tells of the job's present, so only the later part's counts.
        for path, file in last.growing.items():
            old = growing.get(path) or listing.get(path)
            if not old or file.kind == "log" or file.stream == old.stream or last.save.id > saved.save.id:
                growing[path] = file
        if only_streams:
            return growing
        added = {path: file for path, file in self.listing(last.layers).items() if path not in listing}
        folders = {folder for path in listing for folder in _folders(path)} if added else set()
        fitting = {
            p: f for p, f in added.items() if p not in folders and listing.keys().isdisjoint(_folders(p))
        }
        return {**fitting, **listing, **growing}

    def with_files(self, part: Part, files: dict[str, File]) -> Part:
        layers = self.with_changes([], {path: file for path, file in files.items() if not file.stream})
        return part.updated(
            layers=layers, growing={path: file for path, file in files.items() if file.stream}
        )

    def keeping(self, part: Part, is_kept: Callable[[str, File], bool]) -> Part:
        return self.with_files(
            part, {path: file for path, file in self.files(part).items() if is_kept(path, file)}
        )

    def with_changes(self, layers: list[str], changes: Changes) -> list[str]:
        """Adds a layer. Layers of like size are merged, so that they stay few and are seldom rewritten."""
        layers = list(layers)
        while layers and 1.5 * len(changes) >= len(self._layer(layers[-1])):
            changes = {**self._layer(layers.pop()), **changes}
        if not layers:
            changes = {path: file for path, file in changes.items() if file}
        if not changes:
            return layers
        name = new_digest(data := encode_layer(changes)).hexdigest()
        write_anywhere(self.own_place(name), data)
        self._layers[name] = changes
        return [*layers, name]

    def lacking_layers(self, parts: Iterable[Part]) -> list[Range]:
        """A layer's size is not known, so -1 stands for its end."""
        return [(name, 0, -1) for name in {n for part in parts for n in part.layers} if self.size(name) < 0]

    def lacking(self, files: Iterable[File]) -> list[Range]:
        files = list(files)
        sizes: dict[str, int] = {}
        may_be_here = self._names().__contains__ if len(files) > _LISTED_FROM_FILES else bool
        for file in files:
            if (name := file.content) and not (may_be_here(name) and self.has(file)):
                sizes[name] = max(file.size, sizes.get(name, 0))
        return [
            (name, size_or_zero(self._receiving(name)) if may_be_here(name) else 0, n)
            for name, n in sizes.items()
        ]

    def frames(self, wanted: Iterable[Range]) -> Iterator[Frame]:
        pieces: list[tuple[str, int, int, int]] = []
        block = bytearray()
        for name, start, end in wanted:
            with open(self.place(name), "rb", buffering=0) as file:
                end = os.fstat(file.fileno()).st_size if end < 0 else end
                position = file.seek(min(start, end))
                if BLOCK - len(block) < end - position <= _UNSPLIT_BYTES:
                    yield {"pieces": pieces}, bytes(block)
                    pieces, block = [], bytearray()
                while True:
                    data = file.read(min(end - position, BLOCK - len(block)))
                    if position < end and not data:
                        raise AgentError(f"{file.name} has been cut short")
                    pieces.append((name, position, len(data), end))
                    block += data
                    if len(block) == BLOCK or len(pieces) == _PIECES_A_FRAME:
                        yield {"pieces": pieces}, bytes(block)
                        pieces, block = [], bytearray()
                    if (position := position + len(data)) == end:
                        break
        yield {"pieces": pieces}, bytes(block)

    def receive(self, frames: Iterable[Frame], on_bytes: Callable[[int], object] = bool) -> set[str]:
        """Takes in what `frames` sends, and returns the names of the contents that are whole and verified.

        After a lost connection, `lacking` says where to go on.
        """
        os.makedirs(f"{self.root}/contents", exist_ok=True)
        digests: dict[str, Any] = {}
        verified: set[str] = set()
        for header, block in frames:
            rest = memoryview(block)
            for name, position, length, end in header["pieces"]:
                data, rest = rest[:length], rest[length:]
                if length == end and self.take_whole(name, data):
                    verified.add(name)
                    continue
                partial = self._receiving(name)
                if is_stream(name):
                    _write_at(partial, position, data)
                    continue
                if name not in digests:
                    digests[name] = new_digest()
                    if position:
                        _update(digests[name], partial, position)
                _write_at(partial, position, data)
                digests[name].update(data)
                if position + length == end and self.accept(partial, name, digests.pop(name).hexdigest()):
                    verified.add(name)
            on_bytes(len(block))
        return verified

    def take_whole(self, name: str, data: memoryview) -> bool:
        """Lets a store verify and keep a content in a way of its own. Returns whether it has."""
        return False

    def accept(self, partial: str, name: str, sha256: str) -> bool:
        """Gives a received file its name, or drops it if it is not what that name says."""
        if sha256 == name:
            os.replace(partial, self.own_place(name))
        else:
            os.unlink(partial)
        return sha256 == name

    def discard(self, name: str) -> None:
        remove_path(place := self.own_place(name))
        overflow.discard(place)
        self._layers.pop(name, None)

    def prune(self, parts: Iterable[Part], kept: Collection[Part], fresh: Iterable[str] = ()) -> None:
        """Removes the parts that are not kept, and those of their contents and of `fresh` that are unused."""
        keys = {part.key for part in kept}
        dropped = [part for part in parts if part.key not in keys]
        for part in dropped:
            self.remove(part)
        for name in self.unused(dropped, kept, fresh):
            self.discard(name)

    def sweep(self, kept: Collection[Part], spared: Collection[str] = ()) -> None:
        """Prunes by a listing of the whole store, which also finds what an interrupted transfer left."""
        names = overflow.names_in(f"{self.root}/contents")
        for name in (name for name in names if "." in name):
            remove_path(f"{self.root}/contents/{name}")
        self.prune(self.parts(), kept, (name for name in names if "." not in name and name not in spared))

    def unused(self, dropped: Iterable[Part], kept: Collection[Part], fresh: Iterable[str] = ()) -> set[str]:
        """The cost does not grow with the number of files unless their listing has changed."""
        names, listings = set(fresh), {tuple(part.layers) for part in kept}
        for part in dropped:
            names.update(file.stream for file in part.growing.values())
            if tuple(part.layers) not in listings:
                names |= self._contents(part.layers)
        for layers in listings:
            names = names - self._contents(list(layers))
        return names - {file.stream for part in kept for file in part.growing.values()}

    def _names(self) -> set[str]:
        """Returns the names of the contents of which anything may be here."""
        return {name.partition(".")[0] for name in overflow.names_in(f"{self.root}/contents")}

    def _contents(self, layers: list[str]) -> set[str]:
        try:
            return self._read_listing(layers)[1]
        except (FileNotFoundError, ValueError):
            return set(layers)

    def _read_listing(self, layers: list[str]) -> tuple[dict[str, File], set[str]]:
        if (found := self._listings.pop(key := tuple(layers), None)) is None:
            merged: Changes = {}
            for name in layers:
                merged.update(self._layer(name))
            files = {path: file for path, file in merged.items() if file}
            found = files, {file.sha256 for file in files.values() if file.sha256}.union(layers)
            held = 0
            for old in reversed(list(self._listings)):
                held += max(len(self._listings[old][0]), 5000)
                if held > 5000 * _CACHED_LISTINGS:
                    del self._listings[old]
        self._listings[key] = found
        return found

    def _layer(self, name: str) -> Changes:
        if name not in self._layers:
            with open(self.place(name), "rb") as file:
                self._layers[name] = decode_layer(file.read())
        return self._layers[name]

    def _receiving(self, name: str) -> str:
        return self.own_place(name) + ("" if is_stream(name) else ".partial")


def _folders(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _write_at(path: str, position: int, data: memoryview) -> None:
    file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        if position:
            os.lseek(file, position, os.SEEK_SET)
        write_all(file, data)
        if len(data) > BLOCK // 2 and sys.platform == "linux":
            # This starts the write to the disk, for which a flush at the end would have to wait.
            os.posix_fadvise(file, position, len(data), os.POSIX_FADV_DONTNEED)
    finally:
        os.close(file)


def _update(digest: Any, path: str, end: int) -> None:
    with open(path, "rb") as file:
        while data := file.read(min(BLOCK, end - file.tell())):
            digest.update(data)
