"""A budget, turned into time."""

from __future__ import annotations

import math

from trainrig.inventories.schema import Inventory
from trainrig.provision.cluster import Cluster
from trainrig.provision.offers import Offer
from trainrig.provision.provider import Traits

_BID_HEADROOM = 2


def price_ceiling(offer: Offer, inventory: Inventory, traits: Traits) -> float | None:
    """Where bids are taken, this is the bid, so the cloud itself enforces it."""
    if offer.market != "spot" or not traits.takes_bids:
        return offer.price
    caps = [cap for cap in (inventory.machines.max_price, offer.on_demand_price) if cap is not None]
    if not caps and offer.price is not None and inventory.limits.budget:
        return round(offer.price * _BID_HEADROOM, 3)
    return min(caps, default=None)


def hourly_ceiling(offer: Offer, inventory: Inventory) -> float | None:
    """For the whole cluster, disks included."""
    return None if offer.ceiling is None else inventory.machines.count * (offer.ceiling + offer.disk_price)


def seconds_bought(offer: Offer, inventory: Inventory, spent: float | None = 0) -> float:
    """What is left of the budget buys this long. An unknown price buys nothing."""
    budget, hourly = inventory.limits.budget, hourly_ceiling(offer, inventory)
    if budget is None or hourly == 0:
        return math.inf
    if hourly is None or spent is None:
        return 0
    return max(0, budget - spent) / hourly * 3600


def budget_left(cluster: Cluster) -> float | None:
    """None without a budget."""
    budget, spent = cluster.inventory.limits.budget, cluster.cost_at_ceiling()
    return None if budget is None else max(0, budget - (budget if spent is None else spent))


def affordable_until(cluster: Cluster, spent: float | None) -> float:
    """When the budget runs out, if its machines cost their ceiling from now on."""
    return cluster.now() + (seconds_bought(cluster.offer, cluster.inventory, spent) if cluster.offer else 0)
