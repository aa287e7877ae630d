"""A cluster as the ledger remembers it. Times are epoch seconds by the cloud's clock."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from trainrig.inventories.schema import Inventory
from trainrig.inventories.vocabulary import Host
from trainrig.provision.offers import Offer
from trainrig.provision.resources import Kind

Phase = Literal["launching", "up", "going down"]


def stop_margin(lifetime: float) -> float:
    """How long before the deadline a job is asked to save."""
    return min(600, max(10, lifetime / 10))


@dataclass(frozen=True)
class Rental:
    """A stretch of time for which `count` machines were paid at the offer's prices."""

    offer: Offer
    count: int
    start: float
    end: float | None = None
    why_ended: str | None = None
    """"reclaimed", "moved", "gone", "failed" or "down"."""
    average_price: float = 0
    settled_to: float = 0
    """Up to this time a machine's price was `average_price`, by the cloud's price history."""


@dataclass(frozen=True)
class Transfer:
    """What one command copied to this computer, or what one client on a host exchanged with a bucket."""

    name: str
    at: float
    """Of its last bytes."""
    size: int
    cost: float


@dataclass(frozen=True)
class Intent:
    """A create call, written down before it is sent."""

    kind: Kind
    name: str
    region: str
    at: float
    """By this computer's clock."""
    id: str | None = None
    """Unset until the cloud answers."""


@dataclass(frozen=True)
class Slot:
    """One machine of the current attempt."""

    name: str
    host_key: str | None = None
    """The public half of the key in its user data."""


@dataclass(frozen=True)
class Replacement:
    """Machines that are rented beside a cluster's own, to take their place."""

    first_rental: int
    """The cluster's rentals from this index on are theirs."""
    old_end: float | None = None
    """When the cloud ends the old machines, if that is before their deadline."""
    phase: Phase = "launching"
    hosts: tuple[Host, ...] = ()
    offer: Offer | None = None
    deadline: float | None = None
    exposed_host_keys: tuple[str, ...] = ()
    image: str | None = None
    slots: tuple[Slot, ...] = ()


_OF_THE_MACHINES = ("phase", "hosts", "offer", "deadline", "exposed_host_keys", "image", "slots")


@dataclass(frozen=True)
class Cluster:
    id: str
    name: str
    project: Path
    inventory: Inventory
    owner: str
    account: str
    rehearsal: bool
    launched_at: float
    phase: Phase = "launching"
    hosts: tuple[Host, ...] = ()
    offer: Offer | None = None
    deadline: float | None = None
    clock_offset: float = 0
    """The cloud's clock minus this computer's."""
    rentals: tuple[Rental, ...] = ()
    transfers: tuple[Transfer, ...] = ()
    exposed_host_keys: tuple[str, ...] = ()
    """Names of the hosts whose pinned key travelled in user data, and is still to be replaced."""
    image: str | None = None
    allow_from: tuple[str, ...] = ()
    relaunches: int = 0
    reclaimed: tuple[str, ...] = ()
    """Ids of machines that are known to have been reclaimed. Clouds forget that quickly."""
    allowed_types: tuple[str, ...] = ()
    regions: tuple[str, ...] = ()
    """Every region in which something may have been created."""
    attempt: int = 0
    slots: tuple[Slot, ...] = ()
    intents: tuple[Intent, ...] = ()
    expires_at: float | None = None
    """The end of `limits.lifetime`. A budget can make the deadline earlier."""
    relaunch_limit_is_set: bool | None = None
    """By the user, which the stored inventory cannot tell. Format 1 does not know."""
    fruitless_relaunches: int = 0
    """How many in a row have followed machines on which the job made no progress."""
    moves: int = 0
    """How often machines were given up by choice."""
    changeover: float | None = None
    """Seconds from a launch to the job's first step, as measured."""
    retired: tuple[str, ...] = ()
    """Names of earlier machines that are being deleted. A launch does not wait for them."""
    replacement: Replacement | None = None
    is_replacement: bool = False
    """Set on what `as_replacement` returns, and never in the ledger."""

    @property
    def is_relaunch(self) -> bool:
        """It has had machines before those that it has or is getting."""
        return bool(self.relaunches or self.moves or self.is_replacement)

    def lifetime_end(self) -> float | None:
        """`extend` may have moved the deadline beyond `limits.lifetime`."""
        return max(filter(None, [self.expires_at, self.deadline]), default=None)

    def as_replacement(self) -> Cluster | None:
        """The cluster as it will be, which is launched like any other. The ledger maps changes back.

        The old machines count as paid to their end, so a budget holds even if nobody removes them.
        """
        if (new := self.replacement) is None:
            return None
        end = new.old_end or self.deadline
        old = (r if r.end else replace(r, end=end) for r in self.rentals[: new.first_rental])
        view = replace(
            self,
            **{name: getattr(new, name) for name in _OF_THE_MACHINES},
            rentals=(*old, *self.rentals[new.first_rental :]),
            expires_at=self.lifetime_end(),
            retired=(*self.retired, *(slot.name for slot in self.slots)),
            is_replacement=True,
        )
        return replace(view, phase="going down") if self.phase == "going down" else view

    def with_replacement(self, view: Cluster) -> Cluster:
        """The inverse of `as_replacement`."""
        assert self.replacement
        first = self.replacement.first_rental
        return replace(
            view,
            **{name: getattr(self, name) for name in (*_OF_THE_MACHINES, "expires_at", "retired")},
            replacement=replace(self.replacement, **{name: getattr(view, name) for name in _OF_THE_MACHINES}),
            rentals=(*self.rentals[:first], *view.rentals[first:]),
            is_replacement=False,
        )

    def now(self) -> float:
        return time.time() + self.clock_offset

    def seconds_left(self) -> float | None:
        return None if self.deadline is None else max(0, self.deadline - self.now())

    def deadline_margin(self) -> float:
        return stop_margin((self.deadline or 0) - self.launched_at)

    def cost(self, since: float = 0) -> float | None:
        """The estimate so far, with disks and traffic, in the offer's currency. None without a price."""
        return self._total(lambda offer: offer.price, since)

    def on_demand_cost(self, since: float = 0) -> float | None:
        return self._total(lambda offer: offer.on_demand_price, since, settled=False)

    def traffic_cost(self, since: float = 0) -> float:
        return sum(transfer.cost for transfer in self.transfers if transfer.at >= since)

    def with_traffic(self, name: str, size: int) -> Cluster:
        earlier = next((t for t in self.transfers if t.name == name), Transfer(name, 0, 0, 0))
        cost = size / 1e9 * (self.offer.traffic_price if self.offer else 0)
        total = Transfer(name, self.now(), earlier.size + size, earlier.cost + cost)
        return replace(self, transfers=(*(t for t in self.transfers if t.name != name), total))

    def cost_at_ceiling(self) -> float | None:
        """The most that can have been spent. Budgets count this: the ceiling, where no price is settled."""
        return self._total(lambda offer: offer.ceiling, 0)

    def with_rental_ended(self, why: str) -> Cluster:
        ended = (r if r.end else replace(r, end=self._end(r), why_ended=why) for r in self.rentals)
        return replace(self, rentals=tuple(ended))

    def _end(self, rental: Rental) -> float:
        return rental.end or min(self.now(), self.deadline or self.now())

    def _total(
        self, price_of: Callable[[Offer], float | None], since: float, settled: bool = True
    ) -> float | None:
        total = self.traffic_cost(since)
        for rental in self.rentals:
            if (price := price_of(rental.offer)) is None:
                return None
            start, end = max(rental.start, since), self._end(rental)
            seconds, known = max(0, end - start), max(0, min(end, rental.settled_to) - start) * settled
            each = (
                known * rental.average_price + (seconds - known) * price + seconds * rental.offer.disk_price
            )
            total += rental.count * each / 3600
        return total
