"""A run's estimated cost, summed over the clusters that it has used."""

from __future__ import annotations

import time
from dataclasses import replace

from trainrig.formats import money
from trainrig.provision.cluster import Cluster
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
            own = tuple(rental for rental in cluster.rentals if rental.machine_id in attempt.machines)
            # Shared connections do not tell whose traffic it is.
            machines = replace(cluster, rentals=own, controller_rentals=(), transfers=())
            share = attempt.share * cluster.inventory.machines.count / max(1, len(own))
            record.costs_by_cluster[f"{cluster.id}/{attempt.number}"] = [
                None if (since := cost(start)) is None else (since - (cost(end) or 0)) * share
                for cost in (machines.cost, machines.on_demand_cost)
            ]
    elif cluster and (attempt or not record.grid):
        since = record.paying_since.get(cluster.id, 0)
        parts = [cluster.cost(since), cluster.on_demand_cost(since), cluster.traffic_cost(since)]
        record.costs_by_cluster[cluster.id] = parts
    # Format 1 and shared runs have no traffic.
    costs = [[*parts, 0] for parts in record.costs_by_cluster.values()]
    amount, on_demand, traffic = (_total([parts[i] for parts in costs]) for i in range(3))
    currency = cluster.offer.currency if cluster and cluster.offer else record.cost.get("currency", "USD")
    record.cost = cost_summary(amount, on_demand, currency, traffic or 0)


def cost_summary(
    amount: float | None, on_demand: float | None, currency: str, traffic: float = 0
) -> dict[str, float | str | None]:
    """`traffic` is part of both amounts."""
    saving = None if amount is None or not on_demand else round(on_demand - amount, 6)
    return {
        "amount": amount,
        "on_demand": on_demand,
        "saving": saving,
        "traffic": traffic,
        "currency": currency,
    }


def describe_cost(cost: dict[str, float | str | None]) -> str:
    amount, on_demand, currency = cost.get("amount"), cost.get("on_demand"), str(cost.get("currency"))
    if not isinstance(amount, float | int):
        return "unknown"
    digits = 2 if amount >= 0.1 or not amount else 4
    text = f"about {money(amount, currency, digits)}"
    if isinstance(on_demand, float) and on_demand > amount:
        text += f", {1 - amount / on_demand:.0%} less than on-demand"
    if isinstance(traffic := cost.get("traffic"), float) and round(traffic, digits):
        text += f", with {money(traffic, currency, digits)} of traffic"
    return text


def _total(amounts: list[float | None]) -> float | None:
    return None if None in amounts else round(sum(amount or 0 for amount in amounts), 6)
