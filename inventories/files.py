"""Atomic writes and file locks, for all code that runs on the user's computer."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainrig.inventories.retry import Backoff, retry


def write_atomically(path: Path, content: str | bytes, *, private: bool = False) -> None:
    """Readers and crashes see the old content or the new. Text is UTF-8. `private` is for its owner only."""
    partial = path.with_name(f".partial-{os.urandom(6).hex()}")
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
    try:
        with open(descriptor, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def file_lock(path: Path, wait: float | None = None) -> Iterator[bool]:
    """Excludes other processes and threads, and a crash releases it. It is not re-entrant.

    Yields whether it was obtained within `wait` seconds. Without `wait`, it waits until it is.
    """
    # filelock does the same, but its import would add a few percent to every command.
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        flags = fcntl.LOCK_EX | (0 if wait is None else fcntl.LOCK_NB)
        try:
            retry(lambda: fcntl.flock(file, flags), BlockingIOError, Backoff(0.02, 0.1, timeout=wait or 0))
            obtained = True
        except BlockingIOError:
            obtained = False
        try:
            yield obtained
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A child that was forked meanwhile shares the descriptor.
