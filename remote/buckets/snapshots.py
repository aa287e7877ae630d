"""A run's snapshots in its bucket. Each attempt has a folder, `attempts/<n>/`, that holds all it needs:

start.json                  tells earlier attempts to stop writing
jobs/<rank>.json            the job that has this attempt's number
parts/<rank>-<seq>.json     the parts, each written after its contents
contents/<rank>/<name>      a content, or with `.<start>-<end>` those bytes of a stream
ends/<rank>.json            how the job ended, once all of that rank's files are there
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from ..snapshots.model import Part, decode_part
from ..snapshots.store import Store, is_stream
from .bucket import PARALLEL_TRANSFERS, Bucket, BucketError, ByteCounter
from .ranges import Piece, read_spans, spans_from

if TYPE_CHECKING:
    from ..agent.wire import Json
    from ..snapshots.store import Range

T = TypeVar("T")
R = TypeVar("R")

MANIFEST_FORMAT = 3
"""Of `manifest.json`, which lists a finished job's files by their plain keys."""


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
        return list(pool.map(work, items))


class BucketSnapshots:
    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self._parts: dict[str, Part] = {}

    def attempts(self) -> list[int]:
        return sorted(int(name) for name in self.bucket.folders("attempts") if name.isdecimal())

    def fence(self, attempt: int) -> None:
        self.bucket.create(f"attempts/{attempt}/start.json", b"{}")

    def take_over(self, attempt: int) -> list[Part]:
        """Fences earlier attempts off, and then lists their parts. No job may have had this number yet."""
        known = self.attempts()
        if later := [number for number in known if number >= attempt and self.records(number, "jobs")]:
            raise BucketError(
                f"This run has gone on from another computer, as attempt {later[-1]}. Move its folder out "
                "of runs/, and resume it again by its id: it is then read from its bucket."
            )
        self.fence(attempt)
        return self.parts(number for number in known if number < attempt)

    def records(self, attempt: int, kind: str) -> dict[int, Json]:
        """Returns the attempt's `jobs` or `ends`, by rank."""
        keys = list(self.bucket.sizes(f"attempts/{attempt}/{kind}"))
        found = zip(keys, in_parallel(self.bucket.read, keys), strict=True)
        return {
            int(key.rpartition("/")[2].partition(".")[0]): json.loads(data) for key, data in found if data
        }

    def parts(self, attempts: Iterable[int]) -> list[Part]:
        listings = in_parallel(lambda number: self.bucket.sizes(f"attempts/{number}/parts"), attempts)
        keys = [key for listing in listings for key in listing]
        unread = [key for key in keys if key not in self._parts]
        for key, data in zip(unread, in_parallel(self.bucket.read, unread), strict=True):
            if data:
                self._parts[key] = decode_part(data)
        self._parts = {key: self._parts[key] for key in keys if key in self._parts}
        return list(self._parts.values())

    def contents(self, attempt: int, rank: int | None = None) -> dict[str, list[Piece]]:
        found: dict[str, list[Piece]] = {}
        for key, size in self.bucket.sizes(
            f"attempts/{attempt}/contents/{'' if rank is None else rank}".rstrip("/")
        ).items():
            name, _, span = key.rpartition("/")[2].partition(".")
            start = int(span.partition("-")[0] or 0)
            found.setdefault(name, []).append(Piece(start, start + size, key))
        return {name: sorted(pieces) for name, pieces in found.items()}

    def download(
        self,
        store: Store,
        attempts: Iterable[int],
        lacking: Callable[[], list[Range]],
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> int:
        """Fetches what these attempts have of what is `lacking`, and returns the number of bytes.

        What an interrupted download has left of a file is not fetched again.
        """
        if not lacking():
            return 0
        taken = 0
        held: dict[str, list[Piece]] = {}
        for contents in in_parallel(self.contents, sorted(set(attempts))):
            for name, pieces in contents.items():
                held[name] = sorted(held.get(name, []) + pieces) if is_stream(name) else pieces[:1]
        while wanted := [(name, start) for name, start, _ in lacking() if name in held]:
            spans = [span for name, start in wanted for span in spans_from(name, start, held[name])]
            counter = ByteCounter(total := sum(span.end - span.start for span in spans), progress)
            store.receive(
                ({"pieces": [(span.name, span.start, len(data), span.piece.end)]}, data)
                for span, data in read_spans(self.bucket, spans, counter.add)
            )
            taken += total
            for name, start in wanted:  # One whose beginning turns out to be damaged gets another try.
                if is_stream(name) or not start:
                    del held[name]
        return taken

    def earlier_manifest(self) -> Json | None:
        """Returns the `manifest.json` that an earlier release wrote, if that is what is there."""
        record: Json = json.loads(self.bucket.read("manifest.json") or b'{"format": 3}')
        if record["format"] > MANIFEST_FORMAT:
            raise BucketError(f"{self.bucket.url} was written by a newer trainrig. Upgrade trainrig.")
        return record if record["format"] < MANIFEST_FORMAT else None
