"""One folder of a bucket, whichever cloud holds it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

PARALLEL_TRANSFERS = 16
"""How many objects travel at once."""
ROLE_REFUSED = "The machine's role was refused."
"""A host prints this line, to which the laptop adds the policy that the role needs."""


class BucketError(Exception):
    """The bucket cannot be used. The text says why."""


class BucketUnusable(BucketError):
    """No login could use it."""


class BucketMissing(BucketUnusable):
    """No bucket has this name."""


class AccessDenied(BucketError):
    """There are no credentials, or they do not allow this."""


class ObjectReplaced(BucketError):
    def __init__(self, url: str, key: str) -> None:
        super().__init__(f"{join(url, key)} was replaced or deleted while it was being read. Try again.")


class ObjectInfo(NamedTuple):
    size: int
    version: str
    """Changes whenever the content does."""
    crc32c: str | None = None
    """The whole object's checksum, in Base64, where the listing has one."""
    has_ranges: bool = True
    """False for an object that is decompressed as it is read."""


class Terms(NamedTuple):
    """What decides the price of using a bucket."""

    region: str | None = None
    """None if the cloud does not tell."""
    kept_days: float = 0
    """For how long an object that was replaced or deleted is still billed."""


class Endpoint(NamedTuple):
    """A stand-in to use in place of the real service, and the key that it accepts."""

    url: str
    key: str


class Bucket(Protocol):
    """Keys are relative to the folder. Every failure is a BucketError."""

    url: str

    def objects(self, below: str = "") -> Iterator[tuple[str, ObjectInfo]]:
        """Those in a subfolder. If the URL names one object, its key is empty."""

    def folders(self, below: str = "") -> list[str]: ...

    def upload(self, source: str | bytes, key: str, on_bytes: Callable[[int], object] = bool) -> None:
        """The source is a file's path, or the content itself."""

    def download(self, key: str, path: str, on_bytes: Callable[[int], object] = bool) -> None: ...

    def read(self, key: str) -> bytes | None: ...

    def read_range(
        self,
        key: str,
        start: int,
        end: int,
        on_bytes: Callable[[int], object] = bool,
        version: str | None = None,
    ) -> bytes:
        """Returns the bytes from `start` up to `end`, which must be at least one, of `version` if given."""

    def write(self, key: str, data: bytes) -> None: ...

    def create(self, key: str, data: bytes) -> bool:
        """Writes an object unless it exists. Returns whether it did."""

    def copy(self, source: str, key: str) -> None:
        """Copies an object within the bucket, so that its bytes do not cross the network."""

    def delete(self, key: str) -> None: ...

    def abort_uploads(self, below: str = "") -> None:
        """Remove the parts that an interrupted upload left behind. They are billed, yet not listed."""

    def keys(self) -> Iterator[str]:
        """Every key in the folder, with the markers of empty folders that `objects` leaves out."""

    def terms(self) -> Terms:
        """As far as they can be learnt. It never fails."""

    def sizes(self, below: str = "") -> dict[str, int]:
        return {key: info.size for key, info in self.objects(below)}


class ByteCounter:
    """Adds up the bytes of transfers that run in several threads."""

    def __init__(self, total: int, progress: Callable[[int, int], object]) -> None:
        self._done, self._total, self._progress = 0, total, progress
        self._lock = threading.Lock()
        progress(0, total)

    def add(self, count: int) -> None:
        with self._lock:
            self._done += count
            self._progress(min(self._done, self._total), self._total)


def split_url(url: str) -> tuple[str, str, str]:
    """Scheme, bucket and folder."""
    scheme, _, rest = url.partition("://")
    name, _, prefix = rest.partition("/")
    return scheme, name, prefix.strip("/")


def join(*parts: str) -> str:
    return "/".join(filter(None, parts))


def relative_key(prefix: str, top: str, key: str) -> str | None:
    """None for what a listing of data/train also holds: data/training, and markers of empty folders."""
    is_below = not key.endswith("/") and (not top or key == top or key.startswith(f"{top}/"))
    return key[len(prefix) :].lstrip("/") if is_below else None
