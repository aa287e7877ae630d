"""A cluster as the ledger remembers it. Times are epoch seconds by the cloud's clock."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from trainrig.inventories.providers import is_own_bucket
from trainrig.inventories.schema import Inventory
from trainrig.inventories.vocabulary import Host
from trainrig.provision.offers import Offer
from trainrig.provision.resources import Kind

Phase = Literal["launching", "up", "going down"]
EndReason = Literal["reclaimed", "gone", "moved", "idle", "failed", "lost", "down"]
UNUSED = ("failed", "lost")
"""The ends of machines that served no job: we gave up a "failed" one, and a "lost" spare ended unused."""
PriceOf = Callable[[Offer], float | None]


def stop_margin(lifetime: float) -> float:
    """Returns how long before the deadline a job is asked to save."""
    return min(600, max(10, lifetime / 10))


@dataclass(frozen=True)
class Rental:
    """One machine, from the request for it to its deletion."""

    name: str
    place: int
    """Which of the cluster's `machines.count` machines it is. A replacement takes the same place."""
    offer: Offer
    start: float
    state: Literal["launching", "up", "deleting", "deleted"] = "launching"
    """"launching" lasts until it has an address, and "deleting" until the cloud confirms that."""
    deadline: float | None = None
    """The latest deadline that the machine may hold."""
    deadline_is_moving: bool = False
    """The cloud or a host may not hold `deadline` yet."""
    lifetime: float | None = None
    """While a first launch waits in the cloud's queue, how long the machine will live once it boots."""
    end: float | None = None
    """When its billing stopped, or will stop according to a reclaim notice."""
    why_ended: EndReason | None = None
    """On a machine that is still `up`, this means that the cloud is taking it or has taken it."""
    hosts: tuple[Host, ...] = ()
    host_key: str | None = None
    """The public half of the key in its user data."""
    image: str | None = None
    average_price: float = 0
    settled_to: float = 0
    """Up to this time its price was `average_price`, by the cloud's price history."""

    @property
    def machine_id(self) -> str | None:
        return self.hosts[0].machine_id if self.hosts else None

    @cached_property
    def bills_until(self) -> float:
        """The latest time at which it stops billing, if nobody acts."""
        return min(self.end or math.inf, self.deadline or math.inf, self.start + (self.lifetime or math.inf))

    @cached_property
    def most_cost(self) -> float | None:
        """What it costs in all if nobody acts, at the ceiling for the time that is not settled."""
        return self.cost(lambda offer: offer.ceiling, 0, math.inf)

    def was_reclaimed_by(self, now: float) -> bool:
        """Tells whether the cloud has taken it. One that has only had its notice can still be reached."""
        return self.why_ended == "reclaimed" and self.end is not None and self.end <= now

    def cost(self, price_of: PriceOf, since: float, until: float, settled: bool = True) -> float | None:
        """Returns what the machine and its disk cost between two times, or None without a price."""
        if (price := price_of(self.offer)) is None:
            return None
        start, end = max(self.start, since), min(until, self.bills_until)
        seconds, known = max(0, end - start), max(0, min(end, self.settled_to) - start) * settled
        return (
            known * self.average_price + (seconds - known) * price + seconds * self.offer.disk_price
        ) / 3600


@dataclass(frozen=True)
class Transfer:
    """What one command copied to this computer, or what one client on a host exchanged with a bucket."""

    name: str
    at: float
    """The time of its last bytes."""
    size: int
    cost: float


@dataclass(frozen=True)
class Intent:
    """A create call, written down before it is sent."""

    kind: Kind
    name: str
    region: str
    at: float
    """This one time is by this computer's clock."""
    id: str | None = None
    """It is unset until the cloud answers."""


@dataclass(frozen=True)
class Controller:
    """The other machine that runs the loop for a cluster, or is about to."""

    id: str
    place: str
    """"rented", or an SSH destination."""
    regions: tuple[str, ...]
    """Where it may rent."""
    admits: tuple[str, ...] = ()
    """The other side's address: the controller's in the user's record, and the user's in the controller's."""
    runs: tuple[str, ...] = ()
    """The ids of the runs, from the moment that they are handed over."""
    storage: dict[str, Any] = field(default_factory=dict)
    """The bucket folder that it reports to."""
    is_here: bool = False
    """This record is the controller's own."""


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
    is_going_down: bool = False
    clock_offset: float = 0
    """The cloud's clock minus this computer's."""
    rentals: tuple[Rental, ...] = ()
    """They are in the order of their requests."""
    transfers: tuple[Transfer, ...] = ()
    allowed_types: tuple[str, ...] = ()
    regions: tuple[str, ...] = ()
    """Every region in which something may have been created."""
    launches: int = 0
    """How many offers have been tried. It keeps the machines' names apart."""
    intents: tuple[Intent, ...] = ()
    expires_at: float | None = None
    """The end of `limits.lifetime`, or of an extension. A budget can make the deadline earlier."""
    worst_case: float | None = None
    """The most that the plan said its machines could cost, which `extend` raises."""
    relaunches: int = 0
    relaunch_limit_is_set: bool | None = None
    """Whether the user set `limits.relaunches`. A record of format 1 does not know."""
    fruitless_relaunches: int = 0
    """How many in a row have followed machines on which the job made no progress."""
    moves: int = 0
    """How often machines were given up by choice."""
    changeover: float | None = None
    """Seconds from a launch to the job's first step, as measured."""
    bucket: str | None = None
    """The URL of its own bucket, if it is to have one. It follows the first launch from region to region."""
    ready: dict[str, str] = field(default_factory=dict)
    """The buckets and roles that are completely made, by URL or purpose, each with its name in the cloud."""
    controller: Controller | None = None
    controller_rentals: tuple[Rental, ...] = ()
    """Copies from the records of its controllers' machines, which count in its cost and its budget."""

    @property
    def is_handed_over(self) -> bool:
        """A controller on another machine is in charge, and this record is a copy."""
        return bool(self.controller and self.controller.runs and not self.controller.is_here)

    @property
    def billed(self) -> tuple[Rental, ...]:
        return (*self.rentals, *self.controller_rentals)

    @cached_property
    def serving(self) -> tuple[Rental, ...]:
        """The machines that jobs use: in each place, the oldest that is up."""
        oldest = {r.place: r for r in reversed(self.rentals) if r.state == "up"}
        return tuple(oldest[place] for place in sorted(oldest))

    @cached_property
    def spares(self) -> tuple[Rental, ...]:
        """The machines that are up, and wait for the deletion of the ones that they replace."""
        names = {rental.name for rental in self.serving}
        return tuple(r for r in self.rentals if r.state == "up" and r.name not in names)

    @cached_property
    def launching(self) -> tuple[Rental, ...]:
        return tuple(rental for rental in self.rentals if rental.state == "launching")

    @cached_property
    def size(self) -> int:
        """How many machines it is to have: `machines.count`, less those that a grid no longer needs."""
        last = {r.place: r.why_ended for r in self.rentals if r.why_ended not in UNUSED}
        return max(1, self.inventory.machines.count - sum(why == "idle" for why in last.values()))

    @cached_property
    def hosts(self) -> tuple[Host, ...]:
        return tuple(host for rental in self.serving for host in rental.hosts)

    @property
    def phase(self) -> Phase:
        return "going down" if self.is_going_down else "up" if self.serving else "launching"

    @property
    def offer(self) -> Offer | None:
        """That of the first machine, or else the last one that was rented."""
        return next((rental.offer for rental in self.serving or self.rentals[-1:]), None)

    @property
    def deadline(self) -> float | None:
        """The earliest of its machines' deadlines. Between machines, it is the end of the lifetime."""
        rentals = [r for r in self.serving if not r.why_ended] or self.serving or self.launching
        return min((r.deadline for r in rentals if r.deadline), default=self.expires_at)

    @property
    def has_had_machines(self) -> bool:
        return any(r.state != "launching" and r.why_ended != "failed" for r in self.rentals)

    def with_storage(self, inventory: Inventory) -> Inventory:
        """Fills `job.storage` in for a job on this cluster, unless it names a bucket of the user's."""
        is_users = inventory.job.storage and not is_own_bucket(inventory.job.storage)
        return inventory if is_users else inventory.with_storage(self.bucket)

    def with_lifetime(self, inventory: Inventory) -> Inventory:
        """Keeps a default lifetime as it was launched, because `job.duration` may change meanwhile."""
        limits, follows_job = inventory.limits, inventory.job.duration or self.inventory.job.duration
        if follows_job and "lifetime" not in limits.model_fields_set:
            limits = limits.model_copy(update={"lifetime": self.inventory.limits.lifetime})
        return inventory.model_copy(update={"limits": limits})

    def retired_but_billing(self, now: float) -> list[Rental]:
        return [r for r in self.rentals if r.state == "deleting" and r.bills_until > now]

    def rental_of(self, machine_id: str | None) -> Rental | None:
        return next((r for r in self.rentals if machine_id and r.machine_id == machine_id), None)

    def now(self) -> float:
        return time.time() + self.clock_offset

    def seconds_left(self) -> float | None:
        return None if self.deadline is None else max(0, self.deadline - self.now())

    def deadline_margin(self) -> float:
        return stop_margin((self.deadline or 0) - self.launched_at)

    def longest_margin(self) -> float:
        """Returns the most time to save that a job may have, which stays if its deadline comes forward."""
        return stop_margin((self.expires_at or 0) - self.launched_at)

    def cost(self, since: float = 0) -> float | None:
        """Estimates the cost so far, with disks and traffic, in the offer's currency. None if unpriced."""
        return self._total(lambda offer: offer.price, since)

    def on_demand_cost(self, since: float = 0) -> float | None:
        return self._total(lambda offer: offer.on_demand_price, since, settled=False)

    def traffic_cost(self, since: float = 0) -> float:
        return sum(transfer.cost for transfer in self.transfers if transfer.at >= since)

    def closed(self) -> Cluster:
        """Returns the record as it is once every machine has been deleted, now."""
        now = self.now()

        def close(rentals: tuple[Rental, ...]) -> tuple[Rental, ...]:
            return tuple(
                replace(r, end=min(now, r.bills_until), why_ended=r.why_ended or "down") for r in rentals
            )

        rentals, others = close(self.rentals), close(self.controller_rentals)
        return replace(self, rentals=rentals, controller_rentals=others, is_going_down=True)

    def _total(self, price_of: PriceOf, since: float, settled: bool = True) -> float | None:
        now = self.now()
        costs = [rental.cost(price_of, since, now, settled) for rental in self.billed]
        return None if None in costs else self.traffic_cost(since) + sum(cost or 0 for cost in costs)
