"""Counting what a host sends to a bucket and receives from it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..agent import bucket_traffic
from .bucket import Bucket, ObjectInfo, Terms

_RECORD_SECONDS = 1.0
_RECORD_BYTES = 1_000_000


@contextmanager
def metered(bucket: Bucket, run_folder: str) -> Iterator[Bucket]:
    """The same bucket, whose totals are kept in the run's folder for the laptop to price."""
    counting = _MeteredBucket(bucket, run_folder)
    try:
        yield counting
    finally:
        counting.record()


class _MeteredBucket(Bucket):
    def __init__(self, bucket: Bucket, run_folder: str) -> None:
        self.url, self._bucket, self._run_folder = bucket.url, bucket, run_folder
        self._name, self._lock = os.urandom(6).hex(), threading.RLock()
        self._sent = self._received = self._recorded = 0
        self._recorded_at = 0.0

    def objects(self, below: str = "") -> Iterator[tuple[str, ObjectInfo]]:
        return self._bucket.objects(below)

    def keys(self) -> Iterator[str]:
        return self._bucket.keys()

    def folders(self, below: str = "") -> list[str]:
        return self._bucket.folders(below)

    def upload(self, source: str | bytes, key: str, on_bytes: Callable[[int], object] = bool) -> None:
        size = len(source) if isinstance(source, bytes) else os.path.getsize(source)
        self._bucket.upload(source, key, on_bytes)
        self._count(sent=size)

    def download(self, key: str, path: str, on_bytes: Callable[[int], object] = bool) -> None:
        self._bucket.download(key, path, on_bytes)
        self._count(received=os.path.getsize(path))

    def read(self, key: str) -> bytes | None:
        data = self._bucket.read(key)
        self._count(received=len(data or b""))
        return data

    def read_range(
        self,
        key: str,
        start: int,
        end: int,
        on_bytes: Callable[[int], object] = bool,
        version: str | None = None,
    ) -> bytes:
        self._count(received=len(data := self._bucket.read_range(key, start, end, on_bytes, version)))
        return data

    def write(self, key: str, data: bytes) -> None:
        self._bucket.write(key, data)
        self._count(sent=len(data))

    def create(self, key: str, data: bytes) -> bool:
        self._count(sent=len(data))
        return self._bucket.create(key, data)

    def copy(self, source: str, key: str) -> None:
        self._bucket.copy(source, key)

    def delete(self, key: str) -> None:
        self._bucket.delete(key)

    def abort_uploads(self, below: str = "") -> None:
        self._bucket.abort_uploads(below)

    def terms(self) -> Terms:
        return self._bucket.terms()

    def record(self) -> None:
        # A full disk must not stop an upload.
        with self._lock, suppress(OSError):
            if (total := self._sent + self._received) > self._recorded:
                self._recorded, self._recorded_at = total, time.monotonic()
                region, kept_days = self.terms()
                traffic = bucket_traffic.BucketTraffic(
                    self._name, self.url, region, kept_days, self._sent, self._received
                )
                bucket_traffic.record(self._run_folder, traffic)

    def _count(self, sent: int = 0, received: int = 0) -> None:
        with self._lock:
            self._sent, self._received = self._sent + sent, self._received + received
            is_large = self._sent + self._received - self._recorded >= _RECORD_BYTES
            if is_large or time.monotonic() >= self._recorded_at + _RECORD_SECONDS:
                self.record()
