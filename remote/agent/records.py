"""Small JSON files, and the agent's one atomic write and one file lock."""

from __future__ import annotations

import fcntl
import json
import os

from . import overflow, paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def read_record(path: str) -> Any:
    try:
        with open(overflow.located(path), "rb") as file:
            return json.load(file)
    except (FileNotFoundError, ValueError):
        return None


def write_record(path: str, value: Any) -> None:
    write_anywhere(path, json.dumps(value).encode())


def write_anywhere(path: str, data: bytes) -> None:
    """Writes atomically. A file in a run's folder overflows if the disk is full."""
    try:
        write_atomically(path, data)
    except OSError as error:
        if not (overflow.is_full(error) and path.startswith(f"{paths.RUNS}/")):
            raise
        overflow.create(path, lambda twin: write_atomically(twin, data))
    else:
        overflow.discard(path)


def write_atomically(path: str, data: bytes, mode: int = 0o666) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    partial = f"{path}.{os.urandom(4).hex()}.partial"
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(partial, path)
    except OSError:
        os.unlink(partial)
        raise


def take_lock(path: str, wait: bool = False, shared: bool = False) -> int | None:
    """A descriptor that holds the lock until it closes, or None when someone else has it."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def is_locked(path: str) -> bool:
    try:
        with open(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def read_text(path: str) -> str:
    """The stripped content, or nothing when the file cannot be read."""
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""


def list_folder(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []
