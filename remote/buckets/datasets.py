"""`job.data`: each host downloads what it lacks, onto the fastest disk that has room."""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from ..agent import paths
from ..agent.disks import free_bytes, local_disk
from ..agent.files import file_stat, make_room, remove_path, remove_with_empty_folders, walk
from ..agent.folders import HEADROOM, SINGLE_FILE, FolderCopy, listing_key
from ..agent.records import read_record, write_record
from .bucket import PARALLEL_TRANSFERS, Bucket, BucketError, ByteCounter, ObjectInfo

if TYPE_CHECKING:
    from ..agent.folders import Listing

_SAVE_SECONDS = 30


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
        files = json.loads(stored)["files"]
        return lambda disk: _UploadedCopy(bucket, disk, version, files)
    if version or not (listing := dict(bucket.objects())):
        raise BucketError(f"There is nothing at {bucket.url}. Check `job.data`.")
    return lambda disk: _Copy(bucket, listing, f"{disk}/data")


class _UploadedCopy(FolderCopy):
    def __init__(self, bucket: Bucket, disk: str, version: str, listing: Listing) -> None:
        super().__init__(disk, version, listing)
        self._bucket = bucket

    def complete(self, counter: ByteCounter) -> None:
        def fetch(digest: str) -> None:
            self._bucket.download(f"files/{digest}", partial := f"{self.incoming}/{digest}", counter.add)
            if not self.adopt(partial, digest):
                raise BucketError(f"{self._bucket.url}/files/{digest} is damaged. Delete {self._bucket.url}.")

        remove_path(self.incoming)
        os.makedirs(self.incoming)
        with ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
            list(pool.map(fetch, self.missing))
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
        remove_path(f"{self._folder}.partial")
        for name, status in list(walk(self._folder)):
            if recorded.get(name) == [versions.get(name), file_stat(status)]:
                self._held[name] = recorded[name]
            else:
                remove_with_empty_folders(self._folder, name)
        self.missing = [key for key in listing if (key or SINGLE_FILE) not in self._held]
        self.missing_bytes = sum(listing[key].size for key in self.missing)

    def complete(self, counter: ByteCounter) -> None:
        os.makedirs(self._folder, exist_ok=True)
        os.makedirs(f"{self._folder}.partial", exist_ok=True)
        targets = [make_room(self._folder, key or SINGLE_FILE) for key in self.missing]

        def fetch(index: int) -> None:
            key, partial = self.missing[index], f"{self._folder}.partial/{index}"
            self._bucket.download(key, partial, counter.add)
            os.replace(partial, targets[index])
            self._held[key or SINGLE_FILE] = [self._listing[key].version, file_stat(os.stat(targets[index]))]

        saved_at = time.monotonic()
        try:
            with ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
                for _ in pool.map(fetch, range(len(targets))):
                    if time.monotonic() > saved_at + _SAVE_SECONDS:
                        write_record(f"{self._folder}.json", self._held.copy())
                        saved_at = time.monotonic()
        finally:
            write_record(f"{self._folder}.json", self._held)


def usable_disks(own_machine: bool) -> list[str]:
    """The local NVMe disk of a machine that we rented, if it has one, then the root disk."""
    local = local_disk() if own_machine else None
    return [local, paths.HOST] if local else [paths.HOST]
