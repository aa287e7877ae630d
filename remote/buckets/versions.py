"""Removing the old versions of our own objects, which a versioned bucket would keep and bill for good."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from .bucket import AccessDenied, BucketError


class Unversioned(Exception):
    """The bucket keeps no old versions."""


class OldVersions:
    def __init__(self, version_of: Callable[[str], str | None], remove: Callable[[str, str], None]) -> None:
        """`version_of` gives None for a key with no version to remove. Either may raise Unversioned."""
        self._version_of, self._remove = version_of, remove
        self._displaced: deque[tuple[str, str]] = deque()
        self._is_needed = True
        self.kept_days = 0.0
        """Infinite once the bucket has refused to remove one."""

    @contextmanager
    def displacing(self, key: str) -> Iterator[None]:
        """Wraps a write or a deletion. The version that was there before goes once that has succeeded."""
        version = None
        if self._is_needed:
            with self._learning(), suppress(AccessDenied):
                version = self._version_of(key)
        yield
        if version:
            self._displaced.append((key, version))
        # Other threads take from the queue too. What fails for now is tried again after the next write.
        with suppress(IndexError, BucketError):
            while self._is_needed:
                self._remove_next()

    def note_unversioned(self) -> None:
        """Spares each later write the request for its version."""
        self._is_needed = False

    def _remove_next(self) -> None:
        oldest = self._displaced.popleft()
        try:
            with self._learning():
                self._remove(*oldest)
        except AccessDenied:
            self._is_needed, self.kept_days = False, math.inf
        except BucketError:
            self._displaced.append(oldest)
            raise

    @contextmanager
    def _learning(self) -> Iterator[None]:
        try:
            yield
        except Unversioned:
            self.note_unversioned()
