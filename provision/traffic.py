"""What it costs to copy from a cloud to this computer or to a bucket, and how often that is worth it."""

from __future__ import annotations

import math

from trainrig.provision.cluster import Cluster
from trainrig.provision.offers import Offer

GB = 1e9
# List prices of the first tier, by the start of a region's name. The clouds bill 2**30 bytes as a GB, and
# the difference covers SSH's own overhead.
_PRICES = {
    ("aws", "USD"): {"": 0.09, "ap-": 0.12, "ap-northeast-2": 0.126, "af-": 0.154, "il-": 0.11}
    | {"me-": 0.117, "sa-": 0.15, "us-gov-": 0.155},
    ("aws", "CNY"): {"": 0.933},
    ("alibaba", "USD"): {"": 0.125, "cn-hongkong": 0.156, "us-": 0.078, "me-": 0.447},
    ("alibaba", "CNY"): {"": 0.8, "cn-hongkong": 1.0, "us-": 0.5, "me-": 3.0},
    ("tpu", "USD"): {"": 0.12},
}
# Between regions of one of these groups, a cloud's own traffic costs _NEARBY_PRICE. Alibaba Cloud has no such
# price: its buckets are reached over the internet from other regions.
_NEARBY: dict[str, list[tuple[str, ...]]] = {
    "aws": [("us-", "ca-", "eu-")],
    "tpu": [("us", "northamerica-", "nam"), ("eu",)],
}
_NEARBY_PRICE = 0.02
_STORAGE_PRICES = {"USD": 0.023, "CNY": 0.18}
"""Of a GB for a month."""
_MONTH_DAYS = 30
_FREE_BYTES = 100e6
_FREE_SHARE = 0.01
_SPOT_LIFETIME, _OTHER_LIFETIME = 4 * 3600, 24 * 3600
_LONGEST_INTERVAL = 3600


def list_price(provider: str, offer: Offer) -> float:
    """Of a GB, in the offer's currency."""
    prices = _PRICES.get((provider, offer.currency), {"": 0})
    return prices[max(filter(offer.region.startswith, prices), key=len)]


def bucket_price(provider: str, offer: Offer, bucket_cloud: str, bucket_region: str | None) -> float:
    """Of a GB between a machine and a bucket. One of unknown location is taken to be in a nearby region."""
    if bucket_cloud != provider:
        return offer.traffic_price
    if bucket_region == offer.region:
        return 0
    regions = (offer.region, bucket_region or offer.region)
    is_nearby = any(all(each.startswith(group) for each in regions) for group in _NEARBY.get(provider, ()))
    return min(_NEARBY_PRICE, offer.traffic_price) if is_nearby else offer.traffic_price


def retention_price(offer: Offer, kept_days: float) -> float:
    """Of a GB that a bucket keeps after it is replaced. What is kept for good counts for a month."""
    months = 1 if math.isinf(kept_days) else kept_days / _MONTH_DAYS
    return _STORAGE_PRICES.get(offer.currency, 0) * months


def copy_interval(cluster: Cluster, size: int, copied: int = 0, seconds: float = 0) -> float:
    """How long after the last copy one of `size` bytes is due, for a job that has `copied` in `seconds`.

    By Young and Daly it is the root of 2 x the cost of a copy x the mean time between failures, with the cost
    as the time for which that money would rent the cluster.
    """
    if (offer := cluster.offer) is None or not offer.traffic_price or not offer.price:
        return 0
    hourly = cluster.size * (offer.price + offer.disk_price)
    seconds_a_byte = offer.traffic_price / GB / hourly * 3600
    if copied + size <= _FREE_BYTES + _FREE_SHARE * seconds / seconds_a_byte:
        return 0  # Too cheap to be worth any risk.
    return min(_LONGEST_INTERVAL, math.sqrt(2 * size * seconds_a_byte * _time_between_failures(cluster)))


def _time_between_failures(cluster: Cluster) -> float:
    """A guess, which the cluster's own reclaims correct."""
    if cluster.offer and cluster.offer.market == "on-demand":
        return _OTHER_LIFETIME
    rentals = [
        rental for rental in cluster.rentals if rental.offer.market != "on-demand" and not rental.place
    ]
    had = sum(min(rental.bills_until, cluster.now()) - rental.start for rental in rentals)
    return (had + _SPOT_LIFETIME) / (1 + sum(rental.why_ended == "reclaimed" for rental in rentals))
