"""What spot machines really cost, from the cloud's price history."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial

from trainrig.provision import ledger
from trainrig.provision.client import connect_to
from trainrig.provision.cluster import Cluster, Rental
from trainrig.provision.facts import ClockRead, Settled
from trainrig.provision.provider import HasPriceHistory


def is_unsettled(rental: Rental, now: float) -> bool:
    """Tells whether part of the rental still counts at a ceiling that may be above its price."""
    offer, known = rental.offer, max(rental.settled_to, rental.start)
    return offer.market == "spot" and offer.ceiling is not None and known < min(rental.bills_until, now)


def settle(cluster: Cluster) -> Cluster:
    """Records the prices of the time so far. Time that the history does not cover stays at the ceiling."""
    if not any(is_unsettled(rental, cluster.now()) for rental in cluster.rentals):
        return cluster
    client = connect_to(cluster)
    if not isinstance(provider := client.provider, HasPriceHistory):
        return cluster
    cluster = ledger.record(cluster, ClockRead(client.account.clock_offset))
    now, facts, prices = cluster.now(), [], cache(provider.spot_prices)
    for rental in (rental for rental in cluster.rentals if is_unsettled(rental, now)):
        end = min(rental.bills_until, now)
        if history := client.retry(partial(prices, rental.offer, rental.start, end), attempts=2):
            facts.append(Settled(rental.name, average_price(history, rental, end), end))
    return ledger.record(cluster, *facts)


def average_price(history: Sequence[tuple[float, float]], rental: Rental, end: float) -> float:
    """Each of a machine's hours counts at its highest price, because a cloud may hold the hour's first."""
    changes, ceiling, total, start = sorted(history), rental.offer.ceiling or 0, 0.0, rental.start
    while start < end:
        stop = min(start + 3600, end)
        first = next((price for at, price in reversed(changes) if at <= start), ceiling)
        highest = max([first, *(price for at, price in changes if start < at < stop)])
        total, start = total + min(highest, ceiling) * (stop - start), stop
    return total / (end - rental.start)
