"""A run's estimated cost, summed over the clusters that it has used."""

from __future__ import annotations

import time

from provision.cluster import Cluster
from trainrig.formats import money
from trainrig.results.record import RunRecord


def record_cost(record: RunRecord, cluster: Cluster | None) -> None:
    """A run that rented its machines pays for all of their time, and any other only since it began.

    One that shares them pays for its hosts and cards while it runs.
    """
    attempt = record.attempts[-1] if record.attempts else None
    if cluster and attempt and attempt.share is not None:
        if record.cluster_id == cluster.id and not attempt.waiting:
            start, end = (
                t + cluster.clock_offset for t in (attempt.started_at, record.ended_at or time.time())
            )
            record.costs_by_cluster[f"{cluster.id}/{attempt.number}"] = [
                None if (since := cost(start)) is None else (since - (cost(end) or 0)) * attempt.share
                for cost in (cluster.cost, cluster.on_demand_cost)
            ]
    elif cluster and (attempt or not record.grid):
        since = record.paying_since.get(cluster.id, 0)
        record.costs_by_cluster[cluster.id] = [cluster.cost(since), cluster.on_demand_cost(since)]
    amount, on_demand = (_total([cost[i] for cost in record.costs_by_cluster.values()]) for i in (0, 1))
    currency = cluster.offer.currency if cluster and cluster.offer else record.cost.get("currency", "USD")
    record.cost = cost_summary(amount, on_demand, currency)


def cost_summary(
    amount: float | None, on_demand: float | None, currency: str
) -> dict[str, float | str | None]:
    saving = None if amount is None or not on_demand else round(on_demand - amount, 6)
    return {"amount": amount, "on_demand": on_demand, "saving": saving, "currency": currency}


def describe_cost(cost: dict[str, float | str | None]) -> str:
    amount, on_demand, currency = cost.get("amount"), cost.get("on_demand"), str(cost.get("currency"))
    if not isinstance(amount, float | int):
        return "unknown"
    text = f"about {money(amount, currency, 2 if amount >= 0.1 or not amount else 4)}"
    if isinstance(on_demand, float) and on_demand > amount:
        text += f", {1 - amount / on_demand:.0%} less than on-demand"
    return text


def _total(amounts: list[float | None]) -> float | None:
    return None if None in amounts else round(sum(amount or 0 for amount in amounts), 6)
