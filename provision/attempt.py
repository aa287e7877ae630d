"""One try at one offer: write down the intent, create, and wait until every machine runs."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from trainrig.inventories.boot import BootRequest, RenderBoot
from trainrig.inventories.retry import Backoff, retry
from trainrig.inventories.vocabulary import Report
from trainrig.provision import ledger, ownership
from trainrig.provision.budget import seconds_bought
from trainrig.provision.client import ProviderClient
from trainrig.provision.cluster import Cluster, Intent, Rental, Slot
from trainrig.provision.errors import LoginExpired, NoCapacity, NoQuota, NotYet, Refused
from trainrig.provision.loopback.keys import KeyPair, generate_key
from trainrig.provision.offers import Offer
from trainrig.provision.provider import Cloud, LaunchRequest
from trainrig.provision.resources import Kind


def key_file(cluster: Cluster) -> Path:
    return ledger.folder(cluster) / "id_ed25519"


def start_machines(
    client: ProviderClient,
    cluster: Cluster,
    offer: Offer,
    image: str | None,
    render_boot: RenderBoot,
    report: Report = lambda line: None,
) -> Cluster:
    provider = client.provider
    attempt = cluster.attempt + 1
    keys = {
        f"trainrig-{cluster.id}-{attempt}-{index}": generate_key()
        if provider.traits.presets_host_key
        else None
        for index in range(cluster.inventory.machines.count)
    }
    now = cluster.now()
    deadline, lifetime = _deadline(client, cluster, offer, now)
    is_first = deadline and not cluster.is_relaunch
    expires_at = now + cluster.inventory.limits.lifetime if is_first else cluster.expires_at
    cluster = ledger.update_unless_going_down(
        cluster,
        lambda current: replace(
            current,
            offer=offer,
            attempt=attempt,
            deadline=deadline,
            expires_at=expires_at,
            slots=tuple(Slot(name, key.public if key else None) for name, key in keys.items()),
            regions=tuple(dict.fromkeys([*current.regions, offer.region])),
        ),
    )
    request = launch_request(client, cluster, offer, image)
    placement = client.retry(lambda: provider.prepare(request))
    rental = Rental(offer, len(keys), cluster.now())
    ledger.update(cluster, lambda c: replace(c, image=placement.image, rentals=(*c.rentals, rental)))
    for name, key in keys.items():
        user_data = (
            render_boot(_boot_request(client, request, cluster, name, key, lifetime)) if deadline else ""
        )
        start = partial(client.retry, partial(provider.start, request, placement, name, user_data))
        _retry_while_quota_frees(start, client, cluster, offer, report)
    return ledger.update_unless_going_down(cluster, lambda current: current)


def launch_request(
    client: ProviderClient, cluster: Cluster, offer: Offer, image: str | None = None
) -> LaunchRequest:
    return LaunchRequest(
        offer=offer,
        prefix=f"trainrig-{cluster.id}",
        tags=ownership.tags(cluster),
        authorized_key=_authorized_key(cluster),
        allow_from=cluster.allow_from,
        image=image,
        requested_at=cluster.now(),
        deadline=cluster.deadline,
        create=partial(_create, cluster, offer.region),
        pause=partial(pause, client, cluster),
    )


def pause(client: ProviderClient, cluster: Cluster) -> None:
    ledger.update_unless_going_down(cluster, lambda current: current)
    time.sleep(client.timeouts.poll)


def waits_in_queue(cluster: Cluster) -> bool:
    """Then the lifetime starts with the machine. A relaunch keeps the deadline that it has."""
    return cluster.inventory.machines.queued and not cluster.is_relaunch


def lifetime_of(cluster: Cluster, offer: Offer) -> float:
    return min(cluster.inventory.limits.lifetime, seconds_bought(offer, cluster.inventory))


def _retry_while_quota_frees(
    start: Callable[[], None], client: ProviderClient, cluster: Cluster, offer: Offer, report: Report
) -> None:
    """Our own last machines hold their quota for some minutes. Machines that have started meanwhile stay."""
    if cluster.is_replacement:
        start()  # The old machines keep their quota for as long as the job needs them.
        return
    ends = [
        r.end
        for r in cluster.rentals
        if r.end and (r.offer.region, r.offer.market) == (offer.region, offer.market)
    ]
    free_at = max(ends, default=0) + client.timeouts.quota_release
    said = False

    def should_wait(error: BaseException) -> bool:
        nonlocal free_at
        if ends and cluster.retired and _is_still_listed(client, cluster, offer.region):
            free_at = min(cluster.now(), max(ends) + client.timeouts.removal) + client.timeouts.quota_release
        return cluster.now() < free_at

    def before_pause(error: BaseException) -> None:
        nonlocal said
        ledger.update_unless_going_down(cluster, lambda current: current)
        if not said:
            report(f"Waiting for the quota of the previous machines to come free in {offer.region}")
        said = True

    backoff = Backoff(client.timeouts.poll * 2, client.timeouts.poll * 8)
    retry(start, NoQuota, backoff, should_retry=should_wait, before_pause=before_pause)


def _is_still_listed(client: ProviderClient, cluster: Cluster, region: str) -> bool:
    return any(r.name in cluster.retired and not r.deleted for r in client.resources_of(cluster, region))


def _deadline(
    client: ProviderClient, cluster: Cluster, offer: Offer, now: float
) -> tuple[int | None, int | None]:
    """The latest end, and for a queued machine its lifetime from first boot."""
    if not isinstance(client.provider, Cloud):
        return None, None
    inventory = cluster.inventory
    bought = seconds_bought(offer, inventory, cluster.cost_at_ceiling())
    if bought <= offer.shortest_rental:
        raise NoCapacity(f"What is left of `limits.budget` does not pay for {offer}.")
    lifetime = min(bought, inventory.limits.lifetime)
    if waits_in_queue(cluster):
        return int(now + inventory.machines.queue_timeout + lifetime), int(lifetime)
    end = min(now + bought, cluster.lifetime_end() or math.inf) if cluster.is_relaunch else now + lifetime
    step = client.provider.traits.deadline_step if end - now > offer.shortest_rental else 1
    return int(end // step * step), None


def _boot_request(
    client: ProviderClient,
    request: LaunchRequest,
    cluster: Cluster,
    name: str,
    key: KeyPair | None,
    lifetime: int | None,
) -> BootRequest:
    return BootRequest(
        cloud=cluster.inventory.provider,
        machine=name,
        user=client.provider.traits.user or "root",
        authorized_key=request.authorized_key,
        deadline=int(request.deadline or 0),
        lifetime=lifetime,
        host_key=key.private if key else None,
        host_key_public=key.public if key else None,
        ignore_power_button=client.provider.traits.ignores_power_button,
        delete_url=client.cloud.delete_url(request.offer, name),
    )


def _authorized_key(cluster: Cluster) -> str:
    public = key_file(cluster).with_suffix(".pub")
    if not public.exists():
        pair = generate_key()
        ledger.write_private(key_file(cluster), pair.private)
        ledger.write_private(public, pair.public)
    return public.read_text().strip()


def _create(cluster: Cluster, region: str, kind: Kind, name: str, call: Callable[[], str]) -> str:
    intent = Intent(kind, name, region, time.time())
    ledger.update_unless_going_down(cluster, lambda c: replace(c, intents=(*c.intents, intent)))

    def settle(*settled: Intent) -> None:
        ledger.update(
            cluster, lambda c: replace(c, intents=(*(i for i in c.intents if i != intent), *settled))
        )

    try:
        created = call()
    except (Refused, NotYet, LoginExpired):
        settle()
        raise
    except BaseException:
        settle(replace(intent, at=time.time()))
        raise
    settle(replace(intent, at=time.time(), id=created))
    return created
