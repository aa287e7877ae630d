"""Moving a deadline: in the cloud, where it holds one, and in the ledger."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial

from trainrig.inventories.durations import format_duration
from trainrig.provision import ledger
from trainrig.provision.budget import affordable_until
from trainrig.provision.charges import settle
from trainrig.provision.client import connect_to
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import OverLimit, ProvisionError, Refused

# A cloud's release time is rounded up, and leaves room for retries.
_RELEASE_ALLOWANCE = 240


def extend(cluster: Cluster, seconds: float) -> Cluster:
    """The caller then writes the returned cluster's `deadline` to each host."""
    if cluster.deadline is None:
        raise ProvisionError(f"The cluster {cluster.name} has no deadline, because nothing in it is rented.")
    client = connect_to(cluster)
    offset = client.account.clock_offset
    cluster = ledger.update_unless_going_down(cluster, lambda current: replace(current, clock_offset=offset))
    machines = [m for m in client.machines_of(cluster).values() if m.state == "running"]
    if not machines or cluster.offer is None or cluster.deadline is None:
        raise ProvisionError(f"The cluster {cluster.name} has no running machine.", "See `trainrig status`.")
    step = client.provider.traits.deadline_step
    deadline = math.ceil((cluster.deadline + seconds) / step) * step
    if deadline <= cluster.now():
        raise OverLimit("That deadline has already passed.", "To end the cluster now, run `trainrig down`.")
    settled = cluster
    if cluster.inventory.limits.budget is not None:
        with suppress(Refused):  # Then the time so far counts at the ceiling.
            settled = settle(cluster, client)
    affordable = affordable_until(cluster, settled.cost_at_ceiling())
    if max(deadline, cluster.now() + cluster.offer.shortest_rental) > affordable:
        raise OverLimit(
            f"The budget of {cluster.inventory.limits.budget:g} {cluster.offer.currency} allows at most "
            f"{format_duration(affordable - cluster.deadline)} more.",
            "Ask for less, or launch again with a higher `limits.budget` and resume the run.",
        )
    for machine in machines:
        client.retry(partial(client.cloud.move_deadline, machine, deadline, cluster.now()))
    return ledger.update_unless_going_down(cluster, lambda current: _with_deadline(current, deadline))


def can_hold(cluster: Cluster, deadline: float) -> bool:
    """Told of a nearer deadline, the cloud would release the machines later than that."""
    shortest = cluster.offer.shortest_rental if cluster.offer else 0
    return not shortest or deadline > cluster.now() + shortest + _RELEASE_ALLOWANCE


def rounded_down(cluster: Cluster, deadline: float) -> float:
    """A cloud that holds deadlines does so to the minute."""
    return deadline // 60 * 60 if cluster.offer and cluster.offer.shortest_rental else deadline


def tell_cloud(cluster: Cluster, deadline: float) -> None:
    """Only a cloud with a shortest rental holds deadlines, and the others are not asked."""
    if cluster.offer and cluster.offer.shortest_rental:
        client = connect_to(cluster)
        for machine in (m for m in client.machines_of(cluster).values() if m.state == "running"):
            client.retry(partial(client.cloud.move_deadline, machine, deadline, cluster.now()), attempts=3)


def record(seen: Cluster, deadline: float) -> Cluster | None:
    """None, and no change, if another command has changed the machines or their deadline since `seen`."""

    def is_as_seen(current: Cluster, held: float | None) -> bool:
        return (current.slots, current.deadline, current.replacement) == (seen.slots, held, None)

    moved = ledger.update_unless_going_down(
        seen, lambda c: _with_deadline(c, deadline) if is_as_seen(c, seen.deadline) else c
    )
    return moved if is_as_seen(moved, deadline) else None


def _with_deadline(cluster: Cluster, deadline: float) -> Cluster:
    """A deadline that comes nearer leaves the lifetime as it was."""
    return replace(cluster, deadline=deadline, expires_at=max(deadline, cluster.lifetime_end() or 0))
