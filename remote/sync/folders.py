"""The folders in which the user sees a snapshot. What is shown there is not also kept in the store."""

from __future__ import annotations

import errno
import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from trainrig.inventories.files import write_atomically
from trainrig.remote.agent.files import (
    file_digest,
    file_stat,
    link_or_copy,
    local_name,
    make_room,
    remove_path,
    remove_with_empty_folders,
)
from trainrig.remote.agent.records import read_record
from trainrig.remote.errors import RemoteError
from trainrig.remote.snapshots.model import File, Part
from trainrig.remote.snapshots.store import Store, copy_range, is_stream, set_attributes
from trainrig.remote.sync.arrivals import Arrivals
from trainrig.remote.sync.mirror import holds

_USABLE = 0o600
"""The user can always read and change their copy."""
_UNUSABLE_NAME = (errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)


class Place(NamedTuple):
    top: str
    """A folder of the run's, such as `output` or `hosts/host-0/work`."""
    path: str


class _Shown(NamedTuple):
    file: File
    token: str
    """Its size and time on this disk, by which a change of the user's is noticed."""


class Folders(Store):
    """The store at home. It is changed only under the copy's lock, and within `held`."""

    def __init__(self, root: Path, run_folder: Path) -> None:
        super().__init__(str(root))
        self._run_folder = str(run_folder)
        self._shown: dict[Place, _Shown] = {}
        self._growing: set[Place] = set()
        self._sources: dict[str, list[Place]] = {}
        self._versions: list[str] = []
        self._parts: dict[str, Part] | None = None
        self._arrivals = Arrivals(f"{root}/arriving")
        self._expected: dict[str, tuple[Place, File]] = {}
        self._arrived: dict[str, tuple[Place, _Shown]] = {}
        self.missing: list[Place] = []
        """What could not be shown, for want of its content or of a name that this disk takes."""
        self.signature: object = None
        """Tells which listings are shown. While it is the same, only streams can differ."""

    @contextmanager
    def held(self) -> Iterator[None]:
        """Surrounds the time with the lock, in which no one else changes the store."""
        if self._read_versions() != self._versions:
            self._read_records()
        self._settle_arrivals()
        self._parts = {part.key: part for part in super().parts()}
        try:
            yield
        finally:
            self._parts = None
            self._settle_arrivals()

    def expect(self, files: Mapping[Place, File]) -> None:
        """Says where these files will probably be shown, which spares each small one most of its cost."""
        self._expected = {
            file.sha256: (place, file) for place, file in files.items() if place not in self._shown
        }

    def take_whole(self, name: str, data: memoryview) -> bool:
        place, file = self._expected.pop(name, (None, None))
        if not (place and file and sha256(data).hexdigest() == name):
            return False
        if token := self._arrivals.write(_relative(place), file, data, _USABLE):
            self._arrived[name] = place, _Shown(file, token)
        return bool(token)

    def parts(self) -> list[Part]:
        return super().parts() if self._parts is None else list(self._parts.values())

    def add(self, part: Part) -> None:
        super().add(part)
        if self._parts is not None:
            self._parts[part.key] = part

    def remove(self, part: Part) -> None:
        super().remove(part)
        if self._parts is not None:
            self._parts.pop(part.key, None)

    def file_at(self, place: Place) -> str:
        """Returns text, since with many small files a Path for each costs more than the disk does."""
        return f"{self._run_folder}/{_relative(place)}"

    def place(self, name: str) -> str:
        if name in self._arrived:
            return f"{self._arrivals.root}/{_relative(self._arrived[name][0])}"
        if name in self._sources and not os.path.exists(self.own_place(name)):
            # A place may have been given another file since the sources were listed.
            for place in filter(self._is_intact, self._sources[name]):
                if self._shown[place].file.content == name:
                    return self.file_at(place)
        return self.own_place(name)

    def discard(self, name: str) -> None:
        """Nothing overflows at home."""
        with suppress(FileNotFoundError):
            os.unlink(self.own_place(name))
        self._layers.pop(name, None)

    def shown_at(self, place: Place) -> File | None:
        return self._shown[place].file if place in self._shown else None

    def changed_by_user(self) -> list[Place]:
        return [place for place in self._shown if not self._is_intact(place)]

    def show(self, wanted: dict[Place, File], signature: object) -> None:
        """Makes the folders hold these files. With an unchanged signature, only streams need be named.

        It is safe to repeat after a crash, because nothing is replaced until all that it displaces is stored.
        """
        is_whole = signature != self.signature
        shown = dict(self._shown) if is_whole else {p: self._shown[p] for p in self._growing}
        changed = {
            place: file for place, file in wanted.items() if place not in shown or shown[place].file != file
        }
        gone = shown.keys() - wanted.keys()
        if not (changed or gone or is_whole):
            return
        for place in gone | (changed.keys() & shown.keys()):
            content = shown[place].file.content
            if content and not os.path.exists(self.own_place(content)) and self._is_intact(place):
                link_or_copy(self.file_at(place), self.own_place(content))
        for place in gone:
            if self._is_intact(place) and _lies_in(Path(self._run_folder, place.top), local_name(place.path)):
                remove_with_empty_folders(f"{self._run_folder}/{place.top}", place.path)
            del self._shown[place]
        linked: dict[str, tuple[str, File]] = {}
        arrived = self._take_arrived(changed)
        self.missing = [place for place, file in changed.items() if not self._put(place, file, linked)]
        self.signature = None if self.missing else signature
        self._shown.update(arrived)
        try:
            self._save(is_whole and bool(changed or gone or arrived))
        except BaseException:  # Only what is on record may be moved in.
            self._read_records()
            self._settle_arrivals()
            raise
        if arrived:  # They are on record first, so that the next command can finish an interrupted move.
            self._arrivals.move_into(self._run_folder)
            self._settle_arrivals()
        for place, file in changed.items():
            if file.content and not file.stream and place in self._shown and self._shown[place].file == file:
                self.discard(file.content)

    def forget_damaged(self, contents: Collection[str]) -> list[Place]:
        """Reads back the files with these contents. Those that differ are shown anew the next time."""
        damaged = [
            (place, file)
            for place, (file, _) in self._shown.items()
            if file.content in contents and not holds(self.file_at(place), file.sha256, file.size)
        ]
        for place, file in damaged:
            del self._shown[place]
            if not holds(self.own_place(file.content), file.sha256):
                self.discard(file.content)
        if damaged:
            self.signature = None
            self._save(True)
        return [place for place, _ in damaged]

    def drop_streams(self) -> None:
        """Frees the second copy of each log, once nothing more will be added to it."""
        for place in filter(self._is_intact, self._growing):
            self.discard(self._shown[place].file.stream)

    def _read_records(self) -> None:
        records = [read_record(f"{self.root}/{name}") or {} for name in ("shown.json", "growing.json")]
        rows = (row for record in records for row in record.get("files", ()))
        self._shown = {Place(top, path): _Shown(File(*file), token) for top, path, file, token in rows}
        self._index()
        self.signature, self._versions = records[1].get("signature"), self._read_versions()

    def _take_arrived(self, changed: dict[Place, File]) -> dict[Place, _Shown]:
        """Takes out of `changed` what has arrived for its very place. Other arrivals go to the store."""
        arrived = {}
        for name, (place, shown) in list(self._arrived.items()):
            if (file := changed.get(place)) is shown.file or file == shown.file:
                arrived[place] = shown
                del changed[place]
            else:
                self._arrivals.take_out(_relative(place), self.own_place(name))
                del self._arrived[name]
        return arrived

    def _settle_arrivals(self) -> None:
        """Finishes moving in those that are on record as shown, and stores the others by their digests."""
        self._expected, self._arrived, places = {}, {}, None
        for path in self._arrivals.drain():
            places = places or {_relative(place): place for place in self._shown}
            digest = file_digest(f"{self._arrivals.root}/{path}")
            if (place := places.get(path)) and self._shown[place].file.sha256 == digest:
                os.makedirs(top := f"{self._run_folder}/{place.top}", exist_ok=True)
                self._arrivals.take_out(path, make_room(top, place.path))
            else:
                self._arrivals.take_out(path, self.own_place(digest))

    def _put(self, place: Place, file: File, linked: dict[str, tuple[str, File]]) -> bool:
        target, old, spare = (
            self.file_at(place),
            self.shown_at(place),
            f"{self.root}/contents/showing.partial",
        )
        if not self.has(file):
            return False
        if (
            old
            and file.stream
            and old.stream == file.stream
            and old.size <= file.size
            and self._is_intact(place)
        ):
            copy_range(self.place(file.stream), target, old.size, file.size)
            set_attributes(target, file, _USABLE)
        else:
            os.makedirs(f"{self.root}/contents", exist_ok=True)
            remove_path(spare)
            if file.target:
                os.symlink(local_name(file.target), spare)
            else:
                source = self.place(file.content)
                is_stored = source == self.own_place(file.content) and not is_stream(file.content)
                # Only a rank's file and its twin in `output/` may be one file.
                is_twin = linked.get(file.content) == (place.path, file)
                if is_stored and (is_twin or os.stat(source).st_nlink == 1 + _is_same_file(source, target)):
                    link_or_copy(source, spare)
                    linked[file.content] = place.path, file
                else:
                    shutil.copyfile(source, spare)
                    os.truncate(spare, file.size)
                set_attributes(spare, file, _USABLE)
            try:
                os.makedirs(top := f"{self._run_folder}/{place.top}", exist_ok=True)
                os.replace(spare, make_room(top, place.path))
            except OSError as error:
                if error.errno not in _UNUSABLE_NAME:
                    raise
                return False
        self._shown[place] = _Shown(file, file_stat(os.lstat(target)))
        return True

    def _names(self) -> set[str]:
        return super()._names().union(self._sources, self._arrived)

    def _is_intact(self, place: Place) -> bool:
        try:
            return (
                place in self._shown and file_stat(os.lstat(self.file_at(place))) == self._shown[place].token
            )
        except OSError:
            return False

    def _index(self) -> None:
        self._growing = {place for place, each in self._shown.items() if each.file.stream}
        self._sources = {}
        for place, each in self._shown.items():
            self._sources.setdefault(each.file.content, []).append(place)

    def _save(self, is_whole: bool) -> None:
        def write(name: str, places: Collection[Place], **more: object) -> None:
            rows = [(*p, tuple(vars(f).values()), token) for p in places for f, token in [self._shown[p]]]
            write_atomically(Path(self.root, name), json.dumps({"files": rows, **more}, check_circular=False))

        if is_whole:
            self._index()
            write("shown.json", [place for place in self._shown if place not in self._growing])
        self._growing &= self._shown.keys()
        self._sources.update((self._shown[place].file.stream, [place]) for place in self._growing)
        write("growing.json", self._growing, signature=self.signature)
        self._versions = self._read_versions()

    def _read_versions(self) -> list[str]:
        names = (f"{self.root}/{name}" for name in ("shown.json", "growing.json"))
        return [
            f"{os.stat(name).st_ino}:{file_stat(os.stat(name))}" for name in names if os.path.exists(name)
        ]


def _relative(place: Place) -> str:
    path = f"{place.top}/{place.path}"
    if "//" in (whole := f"/{path}/") or "/./" in whole or "/../" in whole:
        raise RemoteError(f"Refusing to write to {place.top}/{place.path!r}.")
    return path if path.isascii() else f"{place.top}/{local_name(place.path)}"


def _is_same_file(one: str, other: str) -> bool:
    return os.path.exists(other) and os.path.samestat(os.lstat(one), os.lstat(other))


def _lies_in(root: Path, path: str) -> bool:
    """Tells whether no link above the path leads elsewhere."""
    return (root / path).parent.resolve() == (root.resolve() / path).parent
