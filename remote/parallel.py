"""Runs one function on every host at once."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from trainrig.inventories.errors import TrainrigError
from trainrig.remote.errors import RemoteError

T = TypeVar("T")
R = TypeVar("R")


def gather(work: Callable[[T], R], items: Sequence[T], seconds: float | None = None) -> list[R | Exception]:
    """Each item's result or exception, in order. Neither Ctrl-C nor a time-out waits for the threads."""
    results: dict[int, R | Exception] = {}

    def run(index: int) -> None:
        try:
            results[index] = work(items[index])
        except Exception as error:
            results[index] = error

    threads = [threading.Thread(target=run, args=[index], daemon=True) for index in range(len(items))]
    for thread in threads:
        thread.start()
    began = time.monotonic()
    for thread in threads:
        thread.join(seconds and max(0, began + seconds - time.monotonic()))
    return [results.get(index, TimeoutError("no answer in time")) for index in range(len(items))]


def on_each(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Wait for all, then raise one error that carries every failure."""
    results = gather(work, items)
    raise_failures([result for result in results if isinstance(result, Exception)])
    return [result for result in results if not isinstance(result, Exception)]


@contextmanager
def in_background(work: Callable[[], object]) -> Iterator[None]:
    """Runs `work` beside the block, whose end waits for it and raises its error. Ctrl-C does not wait."""
    failures: list[Exception] = []

    def run() -> None:
        try:
            work()
        except Exception as error:
            failures.append(error)

    (thread := threading.Thread(target=run, daemon=True)).start()
    yield
    thread.join()
    raise_failures(failures)


def raise_failures(failures: Sequence[Exception]) -> None:
    known = [failure for failure in failures if isinstance(failure, TrainrigError)]
    if len(known) < len(failures) or len(failures) == 1:
        raise next((failure for failure in failures if failure not in known), failures[0])
    if known:
        kind = type(known[0]) if all(type(failure) is type(known[0]) for failure in known) else RemoteError
        messages, remedies = ({getattr(f, part): None for f in known} for part in ("message", "remedy"))
        combined = kind if issubclass(kind, RemoteError) else RemoteError
        raise combined("\n".join(messages), "\n".join(filter(None, remedies)))
