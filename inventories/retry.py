"""Retrying with backoff, for all code that runs on the user's computer."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Backoff:
    """Pauses double from `first` up to `longest`. Each is cut by up to half, so that callers drift apart."""

    first: float
    longest: float
    timeout: float = math.inf
    """No attempt follows a failure that comes more than this many seconds after the start."""
    attempts: float = math.inf


def retry(
    call: Callable[[], T],
    on: type[BaseException] | tuple[type[BaseException], ...],
    backoff: Backoff,
    *,
    should_retry: Callable[[BaseException], bool] = lambda error: True,
    before_pause: Callable[[BaseException], None] = lambda error: None,
) -> T:
    """Calls until it returns. The last error is raised once `backoff` runs out or `should_retry` says no."""
    give_up, attempts, pause = time.monotonic() + backoff.timeout, 1, backoff.first
    while True:
        try:
            return call()
        except on as error:
            if not should_retry(error) or attempts >= backoff.attempts or time.monotonic() >= give_up:
                raise
            before_pause(error)
        time.sleep(min(pause, backoff.longest) * random.uniform(0.5, 1))
        attempts, pause = attempts + 1, min(2 * pause, backoff.longest)
