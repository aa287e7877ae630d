"""Atomic writes and file locks, for all code that runs on the user's computer."""

from __future__ import annotations

import fcntl
import logging
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from trainrig.inventories.retry import Backoff, retry

_SUSPECT_SECONDS = 2
_turns: WeakValueDictionary[Path, threading.Lock] = WeakValueDictionary()
_finding_turn = threading.Lock()


def write_atomically(path: Path, content: str | bytes, *, private: bool = False) -> None:
    """Readers and crashes see the old content or the new. Text is UTF-8. `private` is for its owner only."""
    staged = path.with_name(f".partial-{os.urandom(6).hex()}")
    descriptor = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
    try:
        with open(descriptor, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(descriptor)
        os.replace(staged, path)
    finally:
        staged.unlink(missing_ok=True)


@contextmanager
def file_lock(path: Path, wait: float | None = None) -> Iterator[bool]:
    """Excludes other processes and threads, and a crash releases it. It is not re-entrant.

    Yields whether it was obtained within `wait` seconds. Without `wait`, it waits until it is.
    """
    # filelock does the same, but its import would add a few percent to every command.
    path.parent.mkdir(parents=True, exist_ok=True)
    give_up = time.monotonic() + (math.inf if wait is None else wait)
    with _turn_among_threads(path, wait) as has_turn, path.open("a") as file:
        wake_at = time.monotonic() + _SUSPECT_SECONDS

        def wake_holder(_: BaseException) -> None:
            nonlocal wake_at
            if time.monotonic() >= wake_at:
                wake_at = time.monotonic() + _SUSPECT_SECONDS
                _resume_suspended_holders(path)

        backoff = Backoff(0.005, 0.1, timeout=give_up - time.monotonic())
        try:
            if obtained := has_turn:
                take = partial(fcntl.flock, file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                retry(take, BlockingIOError, backoff, before_pause=wake_holder)
        except BlockingIOError:
            obtained = False
        try:
            yield obtained
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A child that was forked meanwhile shares the descriptor.


@contextmanager
def _turn_among_threads(path: Path, wait: float | None) -> Iterator[bool]:
    """A thread is woken as soon as another lets go, where the file's lock would have to be polled."""
    with _finding_turn:
        turn = _turns.setdefault(path, threading.Lock())
    has_turn = turn.acquire(timeout=-1 if wait is None else wait)
    try:
        yield has_turn
    finally:
        if has_turn:
            turn.release()


def _resume_suspended_holders(path: Path) -> None:
    """A command that Ctrl-Z caught with the lock would keep it for ever, so it goes on, as after `bg`."""
    import psutil

    for process in psutil.process_iter(["status"]):
        with suppress(psutil.Error):
            if process.info["status"] == psutil.STATUS_STOPPED and any(
                os.path.realpath(path) == file.path for file in process.open_files()
            ):
                logging.getLogger("trainrig").warning(
                    "Process %d is suspended and holds %s, so it is resumed.", process.pid, path
                )
                process.resume()
