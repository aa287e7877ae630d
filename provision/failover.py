"""Going down the offers until one gives the whole cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from trainrig.inventories.boot import RenderBoot
from trainrig.inventories.vocabulary import Report
from trainrig.provision import ledger
from trainrig.provision.attempt import start_machines
from trainrig.provision.baking import baked_image
from trainrig.provision.client import ProviderClient
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import (
    NoCapacity,
    NoOffers,
    NoQuota,
    OutOfCapacity,
    Refused,
    Remains,
    TryAgain,
    Unreachable,
)
from trainrig.provision.ingress import allowed_networks
from trainrig.provision.offers import Offer
from trainrig.provision.readiness import await_hosts
from trainrig.provision.resources import RENTED
from trainrig.provision.teardown import remove_resources

Fingerprint = Callable[[Offer], str | None]
"""Names the stack that an offer would get, so that an image baked with it can be used."""


def take_first_available(
    client: ProviderClient,
    cluster: Cluster,
    offers: Iterable[Offer],
    render_boot: RenderBoot,
    report: Report,
    fingerprint: Fingerprint | None,
) -> Cluster:
    networks = allowed_networks(client, cluster.inventory)
    cluster = ledger.update_unless_going_down(cluster, lambda c: replace(c, allow_from=networks))
    deadline = cluster.deadline
    refusals: list[tuple[Offer, Refused]] = []
    for offer in offers:
        if any(shares_cause(offer, refused, error) for refused, error in refusals):
            continue
        if offer.market != "owned":
            report(f"Launching {offer}")
        try:
            image = cluster.inventory.machines.image
            if not image and fingerprint and (stack := fingerprint(offer)):
                image = baked_image(client, cluster, offer.region, stack, report)
            started = start_machines(client, cluster, offer, image, render_boot, report)
            return leave_other_regions(client, await_hosts(client, started, offer, report), report)
        except Unreachable:
            raise
        except (Refused, TryAgain) as failure:
            # An error that outlasts its retries may belong to this zone or type alone.
            error = failure if isinstance(failure, Refused) else NoCapacity(failure.message, failure.remedy)
            report(f"Cannot have {offer}: {error.message}")
            refusals.append((offer, error))
            try:
                cluster = abandon_attempt(client, cluster, "failed", report)
            except Remains as remains:
                # When the whole API is failing, the caller may wait that out.
                raise (failure if isinstance(failure, TryAgain) else remains) from None
            cluster = ledger.update(cluster, lambda current: replace(current, deadline=deadline))
    raise _exhausted(refusals, cluster)


def abandon_attempt(client: ProviderClient, cluster: Cluster, why: str, report: Report) -> Cluster:
    """Remove the machines, and keep the network for the next attempt."""
    cluster = ledger.update_unless_going_down(cluster, lambda current: current)
    asked_for = any(i.kind in RENTED and i.name not in cluster.retired for i in cluster.intents)
    had_machines = bool(cluster.hosts) or asked_for
    remove_resources(client, cluster, report, kinds=RENTED, spare=cluster.retired)

    def reset(current: Cluster) -> Cluster:
        if not had_machines:
            current = replace(current, rentals=tuple(rental for rental in current.rentals if rental.end))
        return replace(current.with_rental_ended(why), hosts=(), slots=(), exposed_host_keys=())

    return ledger.update_unless_going_down(cluster, reset)


def shares_cause(offer: Offer, refused: Offer, error: Refused) -> bool:
    same_region, same_market = offer.region == refused.region, offer.market == refused.market
    return {
        "offer": False,
        "type": same_region and same_market and offer.instance_type == refused.instance_type,
        "quota": same_region and same_market and offer.quota == refused.quota and offer.size >= refused.size,
        "market": same_market,
        "region": same_region,
        "account": True,
    }[error.scope]


def leave_other_regions(client: ProviderClient, cluster: Cluster, report: Report) -> Cluster:
    """Not while earlier machines may be there."""
    if cluster.retired or cluster.offer is None:
        return cluster
    if others := tuple(region for region in cluster.regions if region != cluster.offer.region):
        # No need to wait for late arrivals: `down` looks in these regions again.
        try:
            remove_resources(client, replace(cluster, intents=()), report, regions=others)
        except Remains as error:
            report(f"Left for `down`: {error.message}")
    return cluster


def _exhausted(refusals: list[tuple[Offer, Refused]], cluster: Cluster) -> NoOffers:
    lines = [f"  {offer}: {error.message}" for offer, error in refusals]
    remedies = [error.remedy for _, error in refusals if error.remedy]
    # A relaunch has had its quota before, so whatever holds it now may let it go. With a finish time,
    # on-demand can step in if it does not.
    waits_for_quota = cluster.is_relaunch or cluster.inventory.limits.finish_within
    kinds = (NoCapacity, NoQuota) if waits_for_quota else (NoCapacity,)
    temporary = any(isinstance(error, kinds) for _, error in refusals)
    if temporary:
        remedies.append("Try again later, or allow more types or regions under `machines`.")
    kind = OutOfCapacity if temporary else NoOffers
    exhausted = kind("\n".join(["No offer could be launched.", *lines]), "\n".join(dict.fromkeys(remedies)))
    exhausted.refusals = tuple(error for _, error in refusals)
    return exhausted
