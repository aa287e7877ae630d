"""Who may reach SSH: the inventory's networks, or else wherever the caller is now."""

from __future__ import annotations

import ipaddress
from dataclasses import replace
from functools import partial

from trainrig.inventories.providers import REGISTRY
from trainrig.inventories.schema import Inventory
from trainrig.provision import ledger
from trainrig.provision.client import ProviderClient, connect_to
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import ProvisionError, TryAgain


def check_ingress(inventory: Inventory) -> None:
    ssh = inventory.ssh
    if (ssh.private or ssh.jump or ssh.proxy_command) and _follows_caller(inventory):
        raise ProvisionError(
            "Through a private address, jump host or proxy, SSH does not arrive from your public address.",
            "Name where it comes from in `ssh.allow_from`, such as the jump host's address or 10.0.0.0/16.",
        )
    if any(":" in network for network in ssh.allow_from):
        raise ProvisionError(
            "Machines get IPv4 addresses only.", "Remove IPv6 networks from `ssh.allow_from`."
        )


def allowed_networks(client: ProviderClient, inventory: Inventory) -> tuple[str, ...]:
    if not _follows_caller(inventory):
        return inventory.ssh.allow_from
    return (f"{client.retry(lambda: _caller_address(client.caller_url), attempts=3)}/32",)


def refresh_ingress(cluster: Cluster) -> bool:
    """Follow the caller to a new address. Says whether anything changed."""
    if not _follows_caller(cluster.inventory) or cluster.offer is None:
        return False
    client = connect_to(cluster)
    networks = allowed_networks(client, cluster.inventory)
    if networks == (ledger.reload(cluster) or cluster).allow_from:
        return False
    for resource in client.resources_of(cluster, cluster.offer.region):
        if resource.kind == "firewall":
            client.retry(partial(client.cloud.set_ssh_ingress, resource, networks))
    ledger.update(cluster, lambda current: replace(current, allow_from=networks))
    return True


def _follows_caller(inventory: Inventory) -> bool:
    return REGISTRY[inventory.provider].rents and not (
        inventory.ssh.allow_from or inventory.machines.security_groups
    )


def _caller_address(url: str) -> str:
    """Asked without the environment's proxy, because SSH does not go through that either."""
    from http.client import HTTPException
    from urllib.request import ProxyHandler, build_opener, getproxies

    from trainrig.provision.web import https_handler

    try:
        with build_opener(ProxyHandler({}), https_handler()).open(url, timeout=10) as reply:
            return str(ipaddress.IPv4Address(reply.read(64).decode().strip()))
    except (OSError, ValueError, HTTPException) as error:
        remedy = "Set `ssh.allow_from`, or point TRAINRIG_CALLER_URL at a service that prints it."
        if getproxies().keys() & {"http", "https", "all"}:
            remedy += (
                " SSH does not use your HTTP proxy: if that is the only way out, set `ssh.proxy_command` too."
            )
        raise TryAgain(f"Cannot learn your public IPv4 address from {url}: {error}", remedy) from error
