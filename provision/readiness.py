"""Waiting for an attempt's machines, and turning them into hosts."""

from __future__ import annotations

import time
from dataclasses import replace

from trainrig.inventories.providers import REGISTRY
from trainrig.inventories.vocabulary import Host, Report
from trainrig.provision import ledger
from trainrig.provision.attempt import key_file, lifetime_of, pause, waits_in_queue
from trainrig.provision.client import ProviderClient
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import NoCapacity
from trainrig.provision.offers import Offer
from trainrig.provision.provider import PublishesHostKeys
from trainrig.provision.resources import RENTED, Endpoint, Resource


def await_hosts(client: ProviderClient, cluster: Cluster, offer: Offer, report: Report) -> Cluster:
    machines = _await_machines(client, cluster, offer, report)
    hosts = hosts_of(client, cluster, machines)

    def mark_up(current: Cluster) -> Cluster:
        if waits_in_queue(current) and current.deadline:
            start = machines[0].created or current.now()
            current = replace(
                current,
                deadline=min(current.deadline, int(start + lifetime_of(current, offer))),
                expires_at=start + current.inventory.limits.lifetime,
                rentals=(*current.rentals[:-1], replace(current.rentals[-1], start=start)),
            )
        exposed = tuple(host.name for host in hosts) if client.provider.traits.presets_host_key else ()
        return replace(current, phase="up", hosts=hosts, exposed_host_keys=exposed)

    return ledger.update_unless_going_down(cluster, mark_up)


def hosts_of(client: ProviderClient, cluster: Cluster, machines: list[Resource]) -> tuple[Host, ...]:
    ssh = cluster.inventory.ssh
    local = REGISTRY[cluster.inventory.provider].hosts == "local"
    endpoints = [(slot, m, e) for slot, m in zip(cluster.slots, machines, strict=True) for e in m.endpoints]
    hosts = (
        Host(
            name=f"host-{rank}",
            address=_address(cluster, endpoint) or "",
            port=endpoint.port or 22,
            user=client.provider.traits.user,
            key_file=str(key_file(cluster)),
            host_keys=(slot.host_key,) if slot.host_key else endpoint.host_keys,
            jump=None if local else ssh.jump,
            proxy_command=None if local else ssh.proxy_command,
            private_address=endpoint.private_address,
            accelerator=cluster.offer.accelerator if cluster.offer else None,
            machine_id=machine.id,
            user_space=local,
        )
        for rank, (slot, machine, endpoint) in enumerate(endpoints)
    )
    return tuple(client.locate(host) for host in hosts)


def _await_machines(client: ProviderClient, cluster: Cluster, offer: Offer, report: Report) -> list[Resource]:
    wanted = cluster.inventory.machines
    began = time.monotonic()
    start, queue = client.timeouts.start, client.timeouts.queue
    give_up = began + (min(start + wanted.queue_timeout, queue) if wanted.queued else start)
    last_seen = {slot.name: began for slot in cluster.slots}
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
        if len(ready) == len(cluster.slots):
            return [ready[slot.name] for slot in cluster.slots]
        if listed_at - min(last_seen.values()) > client.timeouts.visibility:
            raise NoCapacity("The cloud took the request, but does not list the machine.")
        if listed_at > give_up:
            raise NoCapacity("The machine did not start, get an address and publish its host keys in time.")
        pause(client, cluster)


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
