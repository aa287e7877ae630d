"""Getting the files of a download onto the disk."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

_PAUSE_SECONDS = 0.25
"""Each flush holds up the creation of files for a moment."""


class Flusher:
    """Linux can flush `many` files in one call for their file system, and do so while more arrive."""

    def __init__(self, folder: str, many: bool) -> None:
        self._folder, self._due_at = folder, time.monotonic() + _PAUSE_SECONDS
        self._pool = ThreadPoolExecutor(1) if many and sys.platform == "linux" else None
        self._under_way: Future[None] | None = None

    def begin(self) -> None:
        """Starts on what has been written so far, unless it is still busy."""
        is_due = time.monotonic() >= self._due_at and (self._under_way is None or self._under_way.done())
        if self._pool and is_due:
            self._await_earlier()
            self._due_at = time.monotonic() + _PAUSE_SECONDS
            self._under_way = self._pool.submit(_flush_file_system, self._folder)

    def finish(self, paths: Iterable[str]) -> None:
        """Returns once all are on the disk."""
        if self._pool:
            self._await_earlier()
            _flush_file_system(self._folder)
            return
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                os.fsync(file.fileno())

    def _await_earlier(self) -> None:
        if self._under_way:
            self._under_way.result()  # The kernel reports a failed write only once.


def _flush_file_system(folder: str) -> None:
    import ctypes

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)
