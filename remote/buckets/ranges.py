"""Reading large files from a bucket in ranges, several at once, so that a download can go on midway."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ..agent.files import size_or_zero
from .bucket import PARALLEL_TRANSFERS, Bucket, BucketError

SPAN_BYTES = 8 << 20
_MIN_COST = 1 << 18
"""A smaller span counts as this many bytes of the read-ahead, which bounds the requests that wait."""
_READ_AHEAD_BYTES = PARALLEL_TRANSFERS * SPAN_BYTES


class Piece(NamedTuple):
    """An object that holds these bytes of a file."""

    start: int
    end: int
    key: str
    version: str | None = None
    """Given for an object that may be replaced, so that ranges of two versions are never joined."""


class Span(NamedTuple):
    """The bytes of a file that one request reads."""

    name: str
    start: int
    end: int
    piece: Piece


def spans_from(name: str, position: int, pieces: list[Piece]) -> Iterator[Span]:
    """Yields at least one, so that an empty file is made and one that has all arrived is checked."""
    if position >= pieces[-1].end:
        yield Span(name, pieces[-1].end, pieces[-1].end, pieces[-1])
    for piece in pieces:
        while piece.start <= position < piece.end:
            yield Span(name, position, position := min(position + SPAN_BYTES, piece.end), piece)


def read_spans(
    bucket: Bucket, spans: Iterable[Span], on_bytes: Callable[[int], object]
) -> Iterator[tuple[Span, bytes]]:
    """Reads several spans at once, and yields them in order."""

    def read(span: Span) -> tuple[Span, bytes]:
        _, start, end, piece = span
        inside = start - piece.start, end - piece.start
        data = bucket.read_range(piece.key, *inside, on_bytes, piece.version) if start < end else b""
        if len(data) != end - start:
            raise BucketError(f"{bucket.url}/{piece.key} is not of the size that was listed.")
        return span, data

    under_way: deque[tuple[Future[tuple[Span, bytes]], int]] = deque()
    pool, size = ThreadPoolExecutor(PARALLEL_TRANSFERS), 0
    try:
        for span in spans:
            under_way.append((pool.submit(read, span), cost := max(span.end - span.start, _MIN_COST)))
            size += cost
            while size >= _READ_AHEAD_BYTES:
                future, cost = under_way.popleft()
                size -= cost
                yield future.result()
        while under_way:
            yield under_way.popleft()[0].result()
    finally:
        for future, _ in under_way:
            future.cancel()
        pool.shutdown(wait=False)


def needs_ranges(pieces: list[Piece]) -> bool:
    return len(pieces) > 1 or pieces[0].end > SPAN_BYTES


def complete_files(
    bucket: Bucket, files: dict[str, list[Piece]], on_bytes: Callable[[int], object]
) -> Iterator[str]:
    """Appends what each file lacks, and yields its path once it is whole."""
    spans = (span for path, pieces in files.items() for span in spans_from(path, size_or_zero(path), pieces))
    for span, data in read_spans(bucket, spans, on_bytes):
        with open(span.name, "ab") as file:
            file.write(data)
        if span.end == files[span.name][-1].end:
            yield span.name
