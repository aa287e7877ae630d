"""What it costs to copy from a cloud to this computer, and how often that is worth it."""

from __future__ import annotations

import math

from trainrig.provision.cluster import Cluster
from trainrig.provision.offers import Offer

GB = 1e9
# List prices of the first tier, by the start of a region's name. The clouds bill 2**30 bytes as a GB, and
# the difference covers SSH's own overhead.
_PRICES = {
    ("aws", "USD"): {"": 0.09, "ap-": 0.12, "ap-northeast-2": 0.126, "af-": 0.154, "il-": 0.11}
    | {"me-": 0.117, "sa-": 0.15},
    ("alibaba", "USD"): {"": 0.125, "cn-hongkong": 0.156, "us-": 0.078, "me-": 0.447},
    ("alibaba", "CNY"): {"": 0.8, "cn-hongkong": 1.0, "us-": 0.5, "me-": 3.0},
    ("tpu", "USD"): {"": 0.12},
}
_FREE_BYTES = 100e6
_FREE_SHARE = 0.01
_SPOT_LIFETIME, _OTHER_LIFETIME = 4 * 3600, 24 * 3600
_LONGEST_INTERVAL = 3600


def list_price(provider: str, offer: Offer) -> float:
    """Of a GB, in the offer's currency."""
    prices = _PRICES.get((provider, offer.currency), {"": 0})
    return prices[max(filter(offer.region.startswith, prices), key=len)]


def copy_interval(cluster: Cluster, size: int, copied: int = 0, seconds: float = 0) -> float:
    """How long after the last copy one of `size` bytes is due, for a job that has `copied` in `seconds`.

    By Young and Daly it is the root of 2 x the cost of a copy x the mean time between failures, with the cost
    as the time for which that money would rent the cluster.
    """
    if (offer := cluster.offer) is None or not offer.traffic_price or not offer.price:
        return 0
    hourly = cluster.inventory.machines.count * (offer.price + offer.disk_price)
    seconds_a_byte = offer.traffic_price / GB / hourly * 3600
    if copied + size <= _FREE_BYTES + _FREE_SHARE * seconds / seconds_a_byte:
        return 0  # Too cheap to be worth any risk.
    return min(_LONGEST_INTERVAL, math.sqrt(2 * size * seconds_a_byte * _time_between_failures(cluster)))


def _time_between_failures(cluster: Cluster) -> float:
    """A guess, which the cluster's own reclaims correct."""
    if cluster.offer and cluster.offer.market == "on-demand":
        return _OTHER_LIFETIME
    rentals = [rental for rental in cluster.rentals if rental.offer.market != "on-demand"]
    had = sum((rental.end or cluster.now()) - rental.start for rental in rentals)
    return (had + _SPOT_LIFETIME) / (1 + sum(rental.why_ended == "reclaimed" for rental in rentals))
