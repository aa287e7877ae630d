"""What spot machines really cost, from the cloud's price history."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from trainrig.provision import ledger
from trainrig.provision.client import ProviderClient, connect_to
from trainrig.provision.cluster import Cluster, Rental
from trainrig.provision.provider import HasPriceHistory


def is_unsettled(rental: Rental, now: float) -> bool:
    """Part of it still counts at a ceiling that may be above its price."""
    offer = rental.offer
    return offer.market == "spot" and offer.ceiling is not None and rental.settled_to < (rental.end or now)


def settle(cluster: Cluster, client: ProviderClient | None = None) -> Cluster:
    """Records the prices of the time so far. Time that the history does not cover stays at the ceiling."""
    if not any(is_unsettled(rental, cluster.now()) for rental in cluster.rentals):
        return cluster
    client = client or connect_to(cluster)
    if not isinstance(provider := client.provider, HasPriceHistory):
        return cluster
    cluster = ledger.update(cluster, lambda c: replace(c, clock_offset=client.account.clock_offset))
    now, found = cluster.now(), {}
    for rental in (rental for rental in cluster.rentals if is_unsettled(rental, now)):
        end = min(rental.end or now, now)
        history = client.retry(partial(provider.spot_prices, rental.offer, rental.start, end), attempts=2)
        if history and end > rental.start:
            found[rental.offer, rental.start] = average_price(history, rental, end), end

    def settled(rental: Rental) -> Rental:
        price, end = found.get((rental.offer, rental.start), (rental.average_price, rental.settled_to))
        return replace(rental, average_price=price, settled_to=end)

    return ledger.update(cluster, lambda c: replace(c, rentals=tuple(map(settled, c.rentals))))


def average_price(history: Sequence[tuple[float, float]], rental: Rental, end: float) -> float:
    """Each of a machine's hours counts at its highest price, because a cloud may hold the hour's first."""
    changes, ceiling, total, start = sorted(history), rental.offer.ceiling or 0, 0.0, rental.start
    while start < end:
        stop = min(start + 3600, end)
        first = next((price for at, price in reversed(changes) if at <= start), ceiling)
        highest = max([first, *(price for at, price in changes if start < at < stop)])
        total, start = total + min(highest, ceiling) * (stop - start), stop
    return total / (end - rental.start)
