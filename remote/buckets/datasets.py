"""`job.data`: each host downloads what it lacks, onto the fastest disk that has room."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from ..agent import paths
from ..agent.disks import free_bytes, local_disk
from ..agent.files import file_stat, make_room, remove_path, remove_with_empty_folders, size_or_zero, walk
from ..agent.folders import HEADROOM, SINGLE_FILE, FolderCopy, listing_key
from ..agent.records import list_folder, read_record, write_record
from ..agent.wire import BLOCK
from .bucket import PARALLEL_TRANSFERS, Bucket, BucketError, ByteCounter, ObjectInfo, join
from .ranges import Piece, complete_files, needs_ranges

if TYPE_CHECKING:
    from ..agent.folders import Listing

PIECE_BYTES = 8_000_000
"""A larger file of an uploaded folder is stored as several objects, each of which takes one request.

So an upload that is cut off keeps what it has sent, and leaves no parts that are billed but not listed.
"""
_SAVE_SECONDS = 30


def pieces_of(digest: str, size: int, piece_bytes: int | None) -> list[Piece]:
    """Returns the objects that hold a content of an uploaded folder."""
    if not piece_bytes or size <= piece_bytes:
        return [Piece(0, size, f"files/{digest}")]
    starts = range(0, size, piece_bytes)
    return [Piece(start, min(start + piece_bytes, size), f"files/{digest}.{start}") for start in starts]


def download(
    buckets: dict[str, Bucket],
    disks: list[str],
    progress: Callable[[int, int], object],
    versions: dict[str, str] | None = None,
) -> tuple[dict[str, str], bool]:
    """Where each project path should lead, and whether anything was fetched. `disks` go fastest first.

    The paths in `versions` are folders that were uploaded from the user's computer.
    """
    sources = {bucket.url: (bucket, (versions or {}).get(path)) for path, bucket in buckets.items()}
    copiers = {url: _copier(*source) for url, source in sources.items()}
    shortages = []
    for disk in disks:
        copies = {url: copy_to(disk) for url, copy_to in copiers.items()}
        needed = sum(copy.missing_bytes for copy in copies.values())
        free = free_bytes(disk, needed + HEADROOM)
        if not needed or needed + HEADROOM <= free:
            counter = ByteCounter(needed, progress)
            for copy in copies.values():
                copy.complete(counter)
            links = {path: copies[bucket.url].target for path, bucket in buckets.items()}
            return links, any(copy.missing for copy in copies.values())
        shortages.append(f"{disk} has {free / 1e9:.1f} GB free")
    raise BucketError(
        f"`job.data` needs {needed / 1e9:.1f} GB and 1 GB to spare, but {' and '.join(shortages)}. "
        "Raise `machines.disk_gb`."
    )


def _copier(bucket: Bucket, version: str | None) -> Callable[[str], _Copy | _UploadedCopy]:
    """Lists the source once, and returns what makes its copy on a disk."""
    if version and (stored := bucket.read(listing_key(version))):
        record = json.loads(stored)
        return lambda disk: _UploadedCopy(bucket, disk, version, record["files"], record.get("piece_bytes"))
    if version or not (listing := dict(bucket.objects())):
        raise BucketError(f"There is nothing at {bucket.url}. Check `job.data`.")
    return lambda disk: _Copy(bucket, listing, f"{disk}/data")


class _File(NamedTuple):
    name: str
    pieces: list[Piece]
    has_ranges: bool = True
    crc32c: str | None = None

    def matches(self, path: str) -> bool:
        return size_or_zero(path) == self.pieces[-1].end and (not self.crc32c or _crc32c(path) == self.crc32c)


class _Incoming:
    """The files that are to be downloaded, in a folder that keeps only what has already arrived of them."""

    def __init__(self, bucket: Bucket, folder: str, files: dict[str, _File]) -> None:
        """The keys of `files` name them in the folder, and must differ wherever their contents may."""
        self._bucket, self._folder = bucket, folder
        self._files = {f"{folder}/{name}": file for name, file in files.items()}
        self._large = {
            path: file.pieces
            for path, file in self._files.items()
            if file.has_ranges and needs_ranges(file.pieces)
        }
        for name in list_folder(folder):
            if f"{folder}/{name}" not in self._large:
                remove_path(f"{folder}/{name}")
        self._begun = {path: size for path in self._large if (size := size_or_zero(path))}
        self.missing_bytes = sum(file.pieces[-1].end for file in files.values()) - sum(self._begun.values())

    def download(self, counter: ByteCounter, adopt: Callable[[str, str], bool]) -> list[str]:
        """Returns the names of the damaged files. `adopt` moves a file away, and tells if it was sound."""

        def take(path: str) -> bool:
            file = self._files[path]
            # The client has checked what it downloaded in one request.
            if path in self._large and not file.matches(path):
                os.unlink(path)
                return False
            return adopt(path, file.name)

        def fetch(path: str) -> bool:
            self._bucket.download(self._files[path].pieces[0].key, path, counter.add)
            return take(path)

        os.makedirs(self._folder, exist_ok=True)
        small = [path for path in self._files if path not in self._large]
        with ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
            damaged = [
                path for path, is_sound in zip(small, pool.map(fetch, small), strict=True) if not is_sound
            ]
            checks = {
                path: pool.submit(take, path)
                for path in complete_files(self._bucket, self._large, counter.add)
            }
        failed = [path for path, check in checks.items() if not check.result()]
        for path in failed:
            if path in self._begun:  # What an earlier download left may be the damaged part.
                list(complete_files(self._bucket, {path: self._large[path]}, bool))
                if take(path):
                    continue
            damaged.append(path)
        return [self._files[path].name for path in damaged]


class _UploadedCopy(FolderCopy):
    def __init__(
        self, bucket: Bucket, disk: str, version: str, listing: Listing, piece_bytes: int | None
    ) -> None:
        super().__init__(disk, version, listing)
        files = {
            f"{digest}.partial": _File(digest, pieces_of(digest, self._sizes[digest], piece_bytes))
            for digest in self.missing
        }
        self._url, self._incoming = bucket.url, _Incoming(bucket, self.incoming, files)
        self.missing_bytes = self._incoming.missing_bytes

    def complete(self, counter: ByteCounter) -> None:
        if damaged := self._incoming.download(counter, self.adopt):
            raise BucketError(f"{self._url}/files/{damaged[0]} is damaged. Delete {self._url}.")
        self.assemble()


class _Copy:
    """One bucket folder on one disk. A record beside it holds each file's version in the bucket and here."""

    def __init__(self, bucket: Bucket, listing: dict[str, ObjectInfo], root: str) -> None:
        self._bucket, self._listing = bucket, listing
        self._folder = f"{root}/{hashlib.sha256(bucket.url.encode()).hexdigest()[:12]}"
        self.target = f"{self._folder}/{SINGLE_FILE}" if "" in listing else self._folder
        recorded = read_record(f"{self._folder}.json") or {}
        versions = {key or SINGLE_FILE: info.version for key, info in listing.items()}
        self._held: dict[str, list[str]] = {}
        # What is out of date goes first, so that its space counts as free.
        for name, status in list(walk(self._folder)):
            if recorded.get(name) == [versions.get(name), file_stat(status)]:
                self._held[name] = recorded[name]
            else:
                remove_with_empty_folders(self._folder, name)
        self.missing = [key for key in listing if (key or SINGLE_FILE) not in self._held]
        files = {}
        for key in self.missing:
            info, name = listing[key], hashlib.sha256(f"{key} {listing[key].version}".encode()).hexdigest()
            files[name] = _File(key, [Piece(0, info.size, key, info.version)], info.has_ranges, info.crc32c)
        self._incoming = _Incoming(bucket, f"{self._folder}.partial", files)
        self.missing_bytes = self._incoming.missing_bytes

    def complete(self, counter: ByteCounter) -> None:
        os.makedirs(self._folder, exist_ok=True)
        targets = {key: make_room(self._folder, key or SINGLE_FILE) for key in self.missing}
        lock, saved_at = threading.Lock(), time.monotonic()

        def adopt(path: str, key: str) -> bool:
            nonlocal saved_at
            os.replace(path, targets[key])
            with lock:
                self._held[key or SINGLE_FILE] = [
                    self._listing[key].version,
                    file_stat(os.stat(targets[key])),
                ]
                if time.monotonic() > saved_at + _SAVE_SECONDS:
                    write_record(f"{self._folder}.json", self._held)
                    saved_at = time.monotonic()
            return True

        try:
            if damaged := self._incoming.download(counter, adopt):
                raise BucketError(f"{join(self._bucket.url, damaged[0])} arrived damaged. Try again.")
        finally:
            write_record(f"{self._folder}.json", self._held)


def _crc32c(path: str) -> str:
    """Only Google lists this checksum, and its client comes with the package."""
    import google_crc32c

    checksum = google_crc32c.Checksum()
    with open(path, "rb") as file:
        while data := file.read(BLOCK):
            checksum.update(data)
    return base64.b64encode(checksum.digest()).decode()


def usable_disks(own_machine: bool) -> list[str]:
    """The local NVMe disk of a machine that we rented, if it has one, then the root disk."""
    local = local_disk() if own_machine else None
    return [local, paths.HOST] if local else [paths.HOST]
