"""A cluster, its offers and its job, in the terms of `provision.spot_policy`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from trainrig.inventories.schema import Inventory
from trainrig.provision.budget import budget_left, hourly_ceiling_of
from trainrig.provision.cluster import Cluster, stop_margin
from trainrig.provision.offers import Offer
from trainrig.provision.spot_policy import Lease, Outlook, safety_margin

# Until one has been measured.
_CHANGEOVER_SECONDS, _REHEARSED_CHANGEOVER_SECONDS = 720, 10
_ON_DEMAND_OVER_SPOT = 3
"""On-demand is taken to cost this many times spot where the cloud tells no price."""


class Forecast(NamedTuple):
    """What is known of a job's progress."""

    work_left: float | None = None
    """The seconds of work that are left, if that is known."""
    resumes: bool = False
    """It is known to go on from a checkpoint, so it may be moved."""
    at_risk: float = 0
    """The seconds of work that a stop would lose, if it is not known to save on SIGTERM."""
    has_stepped: bool = False
    """The attempt that is running has taken its first step."""
    progressed: bool = False
    """The last attempt saved work that none before it had done."""
    bytes_to_come: int = 0
    """About what the last copy will take, if the job is stopped now."""
    save_interval: float = 0
    """The seconds between its saves, if that has been seen. A reclaim with no notice loses up to that."""


def wants_spot(inventory: Inventory) -> bool:
    return inventory.machines.spot or inventory.machines.preemptible


def seconds_to_finish(inventory: Inventory, lifetime: float) -> float | None:
    """Returns the time allowed for finishing. It ends no later than the stop before the deadline."""
    within = inventory.limits.finish_within
    return within and min(within, lifetime - stop_margin(lifetime))


def first_outlook(inventory: Inventory, offers: Sequence[Offer], rehearsal: bool, count: int = 0) -> Outlook:
    """Describes the market before anything is rented, on a clock that starts at zero.

    A `count` of machines replaces the inventory's.
    """
    prices = _hourly_prices(offers, count or inventory.machines.count)
    on_demand = [price for offer, price in prices.items() if offer.market == "on-demand"]
    return Outlook(
        now=0,
        spot_prices={str(offer): price for offer, price in prices.items() if offer.market != "on-demand"},
        on_demand_price=min(on_demand, default=None),
        changeover=_REHEARSED_CHANGEOVER_SECONDS if rehearsal else _CHANGEOVER_SECONDS,
        work_left=inventory.job.duration,
        finish_by=seconds_to_finish(inventory, inventory.limits.lifetime),
        budget=inventory.limits.budget,
        budget_left=inventory.limits.budget,
    )


def changeover_of(cluster: Cluster) -> float:
    return cluster.changeover or (_REHEARSED_CHANGEOVER_SECONDS if cluster.rehearsal else _CHANGEOVER_SECONDS)


def outlook_of(
    cluster: Cluster,
    offers: Sequence[Offer],
    forecast: Forecast,
    now: float,
    place: int = 0,
    is_lost: bool = False,
) -> Outlook:
    """Describes the market for one place in the cluster. With `is_lost`, its machine counts as reclaimed."""
    inventory, began, leases = cluster.inventory, cluster.launched_at, []
    serving = next((rental for rental in cluster.serving if rental.place == place), None)
    for rental in (r for r in cluster.rentals if r.place == place and r.why_ended != "failed"):
        pool = None if rental.offer.market == "on-demand" else str(rental.offer)
        if rental is serving and not is_lost:
            leases.append(Lease(pool, rental.start))
        elif rental is serving or rental.state in ("deleting", "deleted"):
            is_reclaimed = rental is serving or rental.why_ended in ("reclaimed", "lost")
            leases.append(Lease(pool, rental.start, min(rental.bills_until, now), is_reclaimed))
    if serving and serving.offer.market == "on-demand":
        offers = [*(offer for offer in offers if offer.market != "on-demand"), serving.offer]
    first = first_outlook(inventory, offers, cluster.rehearsal, cluster.size)
    end = (cluster.expires_at if cluster.has_had_machines else None) or began + inventory.limits.lifetime
    within, work_left = seconds_to_finish(inventory, end - began), forecast.work_left
    if within is None and work_left is not None:
        work_left = min(work_left, max(0, end - now))  # A move has to pay before the deadline.
    changeover = changeover_of(cluster)
    return replace(
        first,
        now=now,
        began=began,
        changeover=changeover,
        leases=sorted(leases, key=lambda lease: lease.end or math.inf),
        work_left=work_left,
        finish_by=None if within is None else began + within,
        resumes=forecast.resumes,
        budget_left=_spendable(cluster, offers, now),
        margin=safety_margin(changeover, work_left) + min(forecast.save_interval, work_left or 0),
    )


def _spendable(cluster: Cluster, offers: Sequence[Offer], now: float) -> float | None:
    """Returns the budget that can still buy work, which leaves out the last minutes before the deadline."""
    if (left := budget_left(cluster, now)) is None or not offers:
        return left
    seconds = cluster.deadline_margin() + offers[0].shortest_rental
    hourly = 0 if offers[0].ceiling is None else hourly_ceiling_of([offers[0]] * cluster.size)
    return max(0, left - seconds / 3600 * hourly)


def _hourly_prices(offers: Sequence[Offer], count: int) -> dict[Offer, float]:
    """Prices the whole cluster. An unknown spot price is taken for the dearest that is known."""
    spot = max((o.price for o in offers if o.price and o.market != "on-demand"), default=1)

    def price(offer: Offer) -> float:
        guess = spot * _ON_DEMAND_OVER_SPOT if offer.market == "on-demand" else spot
        return count * ((guess if offer.price is None else offer.price) + offer.disk_price)

    return {offer: price(offer) for offer in offers}
