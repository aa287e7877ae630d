"""A budget, turned into time. These functions are pure."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from trainrig.inventories.schema import Inventory
from trainrig.provision.cluster import Cluster, Rental
from trainrig.provision.offers import Offer
from trainrig.provision.provider import Traits

_BID_HEADROOM = 2


def price_ceiling(offer: Offer, inventory: Inventory, traits: Traits) -> float | None:
    """Returns the most that a machine can cost an hour. Where the cloud takes bids, it is our bid."""
    if offer.market != "spot" or not traits.takes_bids:
        return offer.price
    caps = [cap for cap in (inventory.machines.max_price, offer.on_demand_price) if cap is not None]
    if not caps and offer.price is not None and inventory.limits.budget:
        return round(offer.price * _BID_HEADROOM, 3)
    return min(caps, default=None)


def hourly_ceiling(offer: Offer, inventory: Inventory) -> float | None:
    """Returns the most that the whole cluster costs in an hour, disks included."""
    return None if offer.ceiling is None else inventory.machines.count * (offer.ceiling + offer.disk_price)


def hourly_ceiling_of(offers: Iterable[Offer]) -> float:
    """Returns the most that one machine of each offer costs in an hour. An unknown price has no bound."""
    return sum(math.inf if offer.ceiling is None else offer.ceiling + offer.disk_price for offer in offers)


def seconds_bought(offer: Offer, inventory: Inventory) -> float:
    """Returns how long the whole budget rents this offer. An unknown price buys nothing."""
    budget, hourly = inventory.limits.budget, hourly_ceiling(offer, inventory)
    if budget is None or hourly == 0:
        return math.inf
    return 0 if hourly is None else budget / hourly * 3600


def most_it_can_cost(cluster: Cluster, now: float = 0, except_after_now: Collection[str] = ()) -> float:
    """Returns what the machines cost at their ceilings if each runs to its end, or those named until now."""
    costs = (
        rental.cost(lambda offer: offer.ceiling, 0, now)
        if rental.name in except_after_now and now < rental.bills_until
        else rental.most_cost
        for rental in cluster.rentals
        if rental.deadline
    )
    return sum(math.inf if cost is None else cost for cost in costs)


def overspend(cluster: Cluster) -> float:
    """Returns by how much the cluster passes its budget or its worst case, if nobody ever acts again."""
    return -min(_unspent(cluster, most_it_can_cost(cluster)))


def budget_left(cluster: Cluster, now: float) -> float | None:
    """Returns what has not been spent by now, or None if there is no budget."""
    left, _ = _unspent(cluster, most_it_can_cost(cluster, now, [rental.name for rental in cluster.rentals]))
    return None if left == math.inf else max(0, left)


def affordable_until(
    cluster: Cluster,
    now: float,
    *,
    new: Iterable[Offer] = (),
    moving: Collection[Rental] = (),
    set_aside: float = 0,
    for_traffic: float = 0,
    share: float = 1,
    within_plan: bool = True,
) -> float:
    """Returns the latest deadline for `new` and `moving` machines, if all others run to their own ends.

    Every deadline comes from here, so the budget and the plan's worst case hold with nobody watching.
    `set_aside` is kept back from both, and `for_traffic` from the budget, of whose rest `share` is used.
    """
    spent = most_it_can_cost(cluster, now, [rental.name for rental in moving]) + set_aside
    of_budget, of_worst_case = _unspent(cluster, spent)
    left = min((of_budget - for_traffic) * share, of_worst_case if within_plan else math.inf)
    hourly = hourly_ceiling_of([*new, *(rental.offer for rental in moving)])
    return math.inf if left == math.inf or hourly == 0 else now + max(0, left) / hourly * 3600


def _unspent(cluster: Cluster, on_machines: float) -> tuple[float, float]:
    """Returns what is left of the budget, and of the worst case, which leaves traffic and controllers out."""
    budget, worst_case = cluster.inventory.limits.budget, cluster.worst_case
    controllers = sum(
        r.cost(lambda offer: offer.ceiling, 0, math.inf) or 0 for r in cluster.controller_rentals
    )
    return (
        math.inf if budget is None else budget - on_machines - controllers - cluster.traffic_cost(),
        worst_case - on_machines if worst_case else math.inf,
    )
