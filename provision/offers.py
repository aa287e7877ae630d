"""One way to get the machines: a type, a place, a market and a price."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from trainrig.inventories.schema import Machines
from trainrig.inventories.vocabulary import Accelerator

Market = Literal["spot", "preemptible", "on-demand", "owned"]
# The least that Ubuntu and a stack take.
_SYSTEM_BYTES = 10**10


@dataclass(frozen=True)
class Offer:
    """Prices are per machine-hour, and None when unknown."""

    instance_type: str
    region: str
    zone: str
    market: Market
    accelerator: Accelerator | None = None
    price: float | None = None
    on_demand_price: float | None = None
    ceiling: float | None = None
    """The most that `price` can rise to."""
    disk_price: float = 0
    """What the disk and the public address add."""
    traffic_price: float = 0
    """Of a GB that is copied to this computer."""
    currency: str = "USD"
    ubuntu: str | None = None
    """The release that will boot, such as "24.04". Unknown for the user's own image or machine."""
    hosts_per_machine: int = 1
    """Above one for a TPU slice. Estimated until the slice exists."""
    quota: str = ""
    """Offers of one region and market with the same value draw on the same quota."""
    size: int = 0
    """How much of that quota one machine takes."""
    disk_type: str | None = None
    shortest_rental: float = 0
    """The cloud holds no deadline that is fewer seconds away than this."""
    data_capacity: Annotated[int | None, Field(exclude=True)] = field(default=None, compare=False)
    """The most bytes of `job.data` that a host can hold. It is for planning, and is not stored."""

    def __str__(self) -> str:
        return f"{self.market} {self.instance_type} in {self.zone}"


def data_capacity(root_gib: int, local_bytes: int = 0) -> int:
    """Data goes on the local disk if it fits there, and else on the root disk. Either may hold the stack."""
    return max(root_gib * 2**30, local_bytes) - _SYSTEM_BYTES


def wanted_markets(machines: Machines) -> tuple[Market, ...]:
    if not (machines.spot or machines.preemptible):
        return ("on-demand",)
    first: Market = "preemptible" if machines.preemptible else "spot"
    return (first, "on-demand") if machines.on_demand_fallback else (first,)


def wanted_gpu(machines: Machines, accelerator: Accelerator) -> bool:
    """Whether `gpu: T4` or `gpu: "A10G:4"` describes these devices."""
    model, _, count = (machines.gpu or "").partition(":")
    return model.strip().lower() == accelerator.model.lower() and int(count or 1) == accelerator.count


def rank(offers: list[Offer]) -> tuple[Offer, ...]:
    """Cheapest first, unknown prices last, and on-demand only after every spot offer."""

    def order(offer: Offer) -> tuple[bool, float]:
        return (
            offer.market == "on-demand",
            math.inf if offer.price is None else offer.price + offer.disk_price,
        )

    return tuple(sorted(offers, key=order))


def wanted_regions(machines: Machines, region_of: Callable[[str], str], default: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(machines.regions or map(region_of, machines.zones))) or (default,)
