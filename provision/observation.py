"""Asking the cloud what has become of a cluster's machines, and when."""

from __future__ import annotations

import time
from contextlib import suppress
from functools import partial

from trainrig.inventories.providers import REGISTRY
from trainrig.provision import ledger
from trainrig.provision.client import ProviderClient
from trainrig.provision.cluster import Cluster, Rental
from trainrig.provision.errors import Refused
from trainrig.provision.facts import ClockRead, Lost
from trainrig.provision.provider import KeepsHistory, MachineEnd
from trainrig.provision.resources import Resource


def observe(client: ProviderClient, cluster: Cluster) -> Cluster:
    """Records the cloud's clock, and each machine that it has taken. Returns the new record."""
    if REGISTRY[cluster.inventory.provider].hosts == "existing":
        return cluster
    cluster = ledger.record(cluster, ClockRead(client.account.clock_offset))
    listed, now = client.machines_of(cluster), cluster.now()
    facts = (_fate(client, r, listed.get(r.name), now) for r in cluster.rentals if r.state == "up")
    # A new machine may be missing from a listing for a while.
    unlisted = {
        i.name for i in cluster.intents if time.time() - i.at < client.timeouts.visibility
    } - listed.keys()
    return ledger.record(cluster, *(f for f in facts if f and not (f.why == "gone" and f.name in unlisted)))


def _fate(client: ProviderClient, rental: Rental, machine: Resource | None, now: float) -> Lost | None:
    if machine and machine.state in ("starting", "running"):
        return Lost(rental.name, None)
    if rental.was_reclaimed_by(now):
        return None
    told = _history(client, rental, now) or MachineEnd(reclaimed=False, at=None)
    if told.reclaimed is None:
        # The cloud has forgotten it. Assuming a reclaim may repeat a killed job, but never abandons a run.
        is_early = told.at is not None and told.at < (rental.deadline or 0)
        is_reclaimed = is_early and rental.offer.market != "on-demand"
    else:
        is_reclaimed = told.reclaimed or bool(machine and machine.state == "reclaimed")
    if is_reclaimed:
        return Lost(rental.name, "reclaimed", told.at or now)
    # A machine that has only been stopped may go on billing.
    return Lost(rental.name, "gone", None if machine and machine.state == "stopped" else told.at or now)


def _history(client: ProviderClient, rental: Rental, now: float) -> MachineEnd | None:
    if isinstance(provider := client.provider, KeepsHistory) and rental.machine_id:
        with suppress(Refused):  # Without the history, the end stays unexplained.
            return client.retry(
                partial(provider.machine_end, rental.offer, rental.machine_id, rental.start, now)
            )
    return None
