"""How long to wait for a provider, and asking its regions in parallel."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from trainrig.inventories.retry import Backoff, retry
from trainrig.provision.errors import ProvisionError, TryAgain

T = TypeVar("T")


@dataclass(frozen=True)
class Timeouts:
    """All in seconds."""

    poll: float = 3
    retry_for: float = 90
    """How long one call is retried after transient errors."""
    visibility: float = 90
    """After this long, whatever a create call made is taken to show in listings."""
    start: float = 1800
    queue: float = math.inf
    """A queued machine is given up after this, whatever `machines.queue_timeout` allows."""
    removal: float = 900
    bake: float = 3600
    quota_release: float = 330
    """A machine's quota can stay in use for this long after the machine has gone."""

    def retry(self, call: Callable[[], T], attempts: int = 30) -> T:
        """Repeats a call that raises TryAgain."""
        return retry(call, TryAgain, Backoff(self.poll / 2, self.poll * 8, self.retry_for, attempts))


LOOPBACK_TIMEOUTS = Timeouts(
    poll=0.1, retry_for=30, visibility=1.5, start=120, removal=30, bake=30, quota_release=3
)


def in_each_region(regions: Iterable[str], call: Callable[[str], T]) -> dict[str, T | ProvisionError]:
    """Ask all regions at once. One that fails gives its error."""

    def attempt(region: str) -> T | ProvisionError:
        try:
            return call(region)
        except ProvisionError as error:
            return error

    names = list(regions)
    with ThreadPoolExecutor(max_workers=16) as pool:
        return dict(zip(names, pool.map(attempt, names), strict=True))
