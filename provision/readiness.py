"""Waiting for machines that were just created, and turning them into hosts."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from trainrig.inventories.providers import REGISTRY
from trainrig.inventories.vocabulary import Host, Report
from trainrig.provision import ledger
from trainrig.provision.client import ProviderClient
from trainrig.provision.cluster import Cluster, Rental
from trainrig.provision.errors import NoCapacity
from trainrig.provision.facts import Queued, Started
from trainrig.provision.provider import PublishesHostKeys
from trainrig.provision.resources import RENTED, Endpoint, Resource

_POLLS_BETWEEN_RECORDS = 20


def key_file(cluster: Cluster) -> Path:
    return ledger.folder(cluster) / "id_ed25519"


def await_hosts(
    client: ProviderClient,
    cluster: Cluster,
    rentals: Sequence[Rental],
    pause: Callable[[], None],
    report: Report,
    image: str | None,
) -> None:
    """Waits until every machine of one launch runs, and records them as up."""
    machines = _await_machines(client, cluster, rentals, pause, report)
    hosts = {r.name: hosts_from(client, cluster, r, m) for r, m in zip(rentals, machines, strict=True)}
    queued = (
        [Queued(hosts, machines[0].created or cluster.now())] if cluster.inventory.machines.queued else []
    )
    ledger.record(cluster, *queued, Started(hosts, image))


def hosts_from(
    client: ProviderClient, cluster: Cluster, rental: Rental, machine: Resource
) -> tuple[Host, ...]:
    ssh = cluster.inventory.ssh
    local = REGISTRY[cluster.inventory.provider].hosts == "local"
    hosts = (
        Host(
            name=f"host-{rank}",
            address=_address(cluster, endpoint) or "",
            port=endpoint.port or 22,
            user=client.provider.traits.user,
            key_file=str(key_file(cluster)),
            host_keys=(rental.host_key,) if rental.host_key else endpoint.host_keys,
            jump=None if local else ssh.jump,
            proxy_command=None if local else ssh.proxy_command,
            private_address=endpoint.private_address,
            accelerator=rental.offer.accelerator,
            machine_id=machine.id,
            user_space=local,
        )
        for rank, endpoint in enumerate(machine.endpoints, rental.place * len(machine.endpoints))
    )
    return tuple(client.locate(host) for host in hosts)


def _await_machines(
    client: ProviderClient,
    cluster: Cluster,
    rentals: Sequence[Rental],
    pause: Callable[[], None],
    report: Report,
) -> list[Resource]:
    wanted, offer = cluster.inventory.machines, rentals[0].offer
    began = recorded_at = time.monotonic()
    start, queue = client.timeouts.start, client.timeouts.queue
    give_up = began + (min(start + wanted.queue_timeout, queue) if wanted.queued else start)
    last_seen = {rental.name: began for rental in rentals}
    said: set[str] = set()
    while True:
        listed_at = time.monotonic()
        listed = [
            r for r in client.resources_of(cluster, offer.region) if r.kind in RENTED and r.name in last_seen
        ]
        for resource in listed:
            last_seen[resource.name] = listed_at
            if failure := client.provider.launch_failure(resource):
                raise failure
            if (
                resource.state == "starting"
                and (line := f"Waiting for {resource} ({resource.detail})") not in said
            ):
                said.add(line)
                report(line)
        running = [_with_host_keys(client, r) for r in listed if r.kind == "machine" and r.state == "running"]
        ready = {machine.name: machine for machine in running if _is_ready(client, cluster, machine)}
        if len(ready) == len(rentals):
            return [ready[rental.name] for rental in rentals]
        is_queued = wanted.queued and all(resource.kind == "queue" for resource in listed)
        if is_queued and listed_at - recorded_at > _POLLS_BETWEEN_RECORDS * client.timeouts.poll:
            recorded_at = listed_at
            ledger.record(cluster, Queued(last_seen, cluster.now()))
        if listed_at - min(last_seen.values()) > client.timeouts.visibility:
            raise NoCapacity("The cloud took the request, but does not list the machine.")
        if listed_at > give_up:
            raise NoCapacity("The machine did not start, get an address and publish its host keys in time.")
        pause()


def _with_host_keys(client: ProviderClient, machine: Resource) -> Resource:
    provider = client.provider
    if not isinstance(provider, PublishesHostKeys):
        return machine
    return client.retry(lambda: provider.with_host_keys(machine))


def _is_ready(client: ProviderClient, cluster: Cluster, machine: Resource) -> bool:
    preset = client.provider.traits.presets_host_key
    reachable = [bool(_address(cluster, e) and (preset or e.host_keys)) for e in machine.endpoints]
    return bool(reachable) and all(reachable)


def _address(cluster: Cluster, endpoint: Endpoint) -> str | None:
    return endpoint.private_address if cluster.inventory.ssh.private else endpoint.public_address
