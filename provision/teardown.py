"""Taking a cluster down, from whatever state it was left in."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from trainrig.inventories.durations import format_duration
from trainrig.inventories.providers import REGISTRY
from trainrig.inventories.vocabulary import Report
from trainrig.provision import ledger
from trainrig.provision.client import ProviderClient, connect_to
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import (
    GoingDown,
    LoginExpired,
    ProvisionError,
    Remains,
    TryAgain,
    Unconfirmed,
    Unwritable,
)
from trainrig.provision.removal import remove
from trainrig.provision.resources import DELETION_ORDER, Kind, Resource


def teardown(cluster: Cluster, report: Report) -> Cluster:
    """Returns the final record, with its costs closed. The ledger keeps the cluster until all is gone."""
    try:
        return _teardown(cluster, report)
    except ProvisionError as error:
        # A listing of what remains says more than the ledger can.
        if not (isinstance(error, Remains) and error.resources):
            error.message = f"{error.message}\n{still_billing(ledger.reload(cluster) or cluster)}".strip()
        raise


def still_billing(cluster: Cluster) -> str:
    """What may be billing and what will end it, from the record alone. Empty if nothing is rented."""
    info, offer = REGISTRY[cluster.inventory.provider], cluster.offer
    if not (info.rents and offer and cluster.slots and cluster.deadline):
        return ""
    names = dict.fromkeys(host.machine_id for host in cluster.hosts if host.machine_id)
    machines = ", ".join(names or [slot.name for slot in cluster.slots])
    hourly = None if offer.price is None else len(cluster.slots) * (offer.price + offer.disk_price)
    price = "" if hourly is None else f", about {hourly:.2f} {offer.currency} an hour"
    started = cluster.rentals[-1].start if cluster.rentals else 0
    left = max(cluster.deadline, started + offer.shortest_rental) - cluster.now()
    end = f"The deadline ends that in about {format_duration(left)}"
    if left <= 0:
        end = "The deadline has passed, which should have ended that"
    proviso = ", if the machine may delete itself" if info.deletes_itself else ""
    others = [
        *(slot.name for slot in (cluster.replacement.slots if cluster.replacement else ())),
        *cluster.retired,
    ]
    beside = f" So may {', '.join(others)}." if others else ""
    return f"May still be billing: {machines} ({offer}{price}). {end}{proviso}.{beside}"


def _teardown(cluster: Cluster, report: Report) -> Cluster:
    client = connect_to(cluster)
    with suppress(GoingDown, Unwritable):
        cluster = ledger.update(cluster, lambda current: replace(current, phase="going down"))
    # A running launch stops at its next step. One that is suspended can no longer record an intent.
    with ledger.launch_lock(cluster, wait=client.timeouts.retry_for):
        cluster = ledger.reload(cluster) or cluster
    remove_resources(client, cluster, report)
    ledger.forget(cluster)
    return replace(cluster.with_rental_ended("down"), phase="going down")


def remove_machines_except(cluster: Cluster, kept_id: str, report: Report) -> None:
    """For when one machine must stay for its results. The cluster stays in the ledger."""
    client = connect_to(cluster)
    remove(client, lambda: [m for m in client.machines_of(cluster).values() if m.id != kept_id], (), report)


def remove_resources(
    client: ProviderClient,
    cluster: Cluster,
    report: Report,
    kinds: tuple[Kind, ...] = DELETION_ORDER,
    regions: tuple[str, ...] | None = None,
    spare: Collection[str] = (),
    wait: bool = True,
) -> bool:
    """Remove the cluster's resources of these kinds, but for those named in `spare`.

    A region that cannot be listed blocks no other. Returns whether they are gone, as they are after `wait`.
    """
    searched = cluster.regions if regions is None else regions
    unlisted: dict[str, ProvisionError] = {}

    def listing() -> list[Resource]:
        found: list[Resource] = []
        for region in searched:
            try:
                found += [] if region in unlisted else client.resources_of(cluster, region)
            except ProvisionError as error:
                unlisted[region] = error
        # A global resource is listed with every region, and belongs to none of them.
        found = [r for r in found if regions is None or r.region in regions]
        return [r for r in found if r.kind in kinds and r.name not in spare]

    intents = [i for i in cluster.intents if i.kind in kinds and i.region in searched and i.name not in spare]
    gone = remove(client, listing, intents, report, wait)
    for region, error in unlisted.items():
        if isinstance(error, LoginExpired):
            raise error
        raise (Unconfirmed if isinstance(error, TryAgain) else Remains)(
            f"Cannot confirm that {cluster.name} is gone from {region}, so it may still be billing. "
            f"{error.message}",
            f"{error.remedy}\nThen run `trainrig down` again.".strip(),
        ) from error
    with suppress(GoingDown, Unwritable):
        ledger.update(cluster, lambda c: replace(c, intents=tuple(i for i in c.intents if i not in intents)))
    return gone
