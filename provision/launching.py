"""From a plan to a cluster with hosts: all of it or none, and the same one when run again."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import replace

from trainrig.inventories.boot import RenderBoot
from trainrig.inventories.providers import REGISTRY
from trainrig.inventories.schema import Inventory
from trainrig.inventories.vocabulary import Host, Report
from trainrig.provision import ledger, ownership
from trainrig.provision.attempt import launch_request
from trainrig.provision.client import ProviderClient, check_account, connect
from trainrig.provision.cluster import Cluster, Intent
from trainrig.provision.errors import NoOffers, ProvisionError, Refused, Remains
from trainrig.provision.failover import Fingerprint, abandon_attempt, take_first_available
from trainrig.provision.ingress import refresh_ingress
from trainrig.provision.planning import Plan
from trainrig.provision.readiness import await_hosts, hosts_of
from trainrig.provision.resources import RENTED
from trainrig.provision.teardown import teardown


def launch(
    plan: Plan,
    render_boot: RenderBoot,
    report: Report,
    *,
    fingerprint: Fingerprint | None = None,
    keep: bool = False,
    rent: Callable[[Cluster], Cluster] | None = None,
) -> Cluster:
    """On failure or Ctrl-C, what was made is removed unless `keep`. A cluster that was up is left alone.

    `rent` gets the machines, in place of one try at each of the plan's offers.
    """
    if not plan.offers:
        raise NoOffers("The plan has no offers left.")
    client = connect(plan.inventory, plan.rehearsal)
    cluster = _record(client, plan, report)
    if REGISTRY[plan.inventory.provider].hosts == "existing":
        hosts = tuple(Host(name=name, address=name) for name in plan.inventory.hosts)
        return ledger.update_unless_going_down(
            cluster,
            lambda c: replace(c, phase="up", hosts=hosts, offer=plan.offers[0], inventory=plan.inventory),
        )
    ours = False
    try:
        with ledger.launch_lock(cluster) as obtained:
            if not obtained:
                raise ProvisionError(
                    f"Another process is launching {cluster.name}.", "Wait for it to finish."
                )
            cluster = ledger.update_unless_going_down(cluster, lambda current: current)
            if cluster.phase == "up":
                return _converge(client, cluster, plan.inventory, report)
            ours = True
            is_set = "relaunches" in plan.inventory.limits.model_fields_set
            cluster = ledger.update(
                cluster, lambda c: replace(c, inventory=plan.inventory, relaunch_limit_is_set=is_set)
            )
            cluster = _resume(client, cluster, plan, report)
            if cluster.phase == "up":
                return cluster
            if rent:
                return rent(cluster)
            return take_first_available(client, cluster, plan.offers, render_boot, report, fingerprint)
    except BaseException as error:
        if ours and not keep:
            _undo(cluster, plan, error, report)
        raise


def _record(client: ProviderClient, plan: Plan, report: Report) -> Cluster:
    new = Cluster(
        id=os.urandom(6).hex(),
        name=plan.name,
        project=plan.project,
        inventory=plan.inventory,
        owner=ownership.owner(client.account),
        account=plan.account,
        rehearsal=plan.rehearsal,
        launched_at=time.time() + client.account.clock_offset,
        clock_offset=client.account.clock_offset,
        allowed_types=tuple(dict.fromkeys(offer.instance_type for offer in plan.offers)),
    )
    check_account(new, client.account)
    cluster = ledger.add(new)
    if (cluster.inventory.provider, cluster.rehearsal) != (plan.inventory.provider, plan.rehearsal):
        kind = "a rehearsal" if cluster.rehearsal else "a cluster"
        raise ProvisionError(
            f"This project already has {kind} named {cluster.name}, on {cluster.inventory.provider}.",
            "Run `trainrig down` first, or set another `name` in the inventory.",
        )
    check_account(cluster, client.account)
    if cluster.phase == "up" and cluster.slots and not _has_a_disk(client, cluster):
        report(f"The machines of {cluster.name} are gone; starting afresh")
        teardown(cluster, report)
        return ledger.add(new)
    return cluster


def _has_a_disk(client: ProviderClient, cluster: Cluster) -> bool:
    """Whether a machine is left that may hold results."""
    if any(m.state in ("starting", "running", "stopped") for m in client.machines_of(cluster).values()):
        return True
    recent = any(time.time() - intent.at < client.timeouts.visibility for intent in cluster.intents)
    return recent and not client.machines_of(cluster)


def _resume(client: ProviderClient, cluster: Cluster, plan: Plan, report: Report) -> Cluster:
    """Adopt the machines of a launch that died, if they are all there and still wanted."""
    offer = cluster.offer
    if not cluster.slots or offer is None:
        return cluster
    listed = {r.name for r in client.resources_of(cluster, offer.region) if r.kind in RENTED}
    wanted = str(offer) in map(str, plan.offers) and len(cluster.slots) == plan.inventory.machines.count
    if wanted and all(slot.name in listed for slot in cluster.slots):
        report(f"Continuing the launch of {offer}")
        try:
            return await_hosts(client, cluster, offer, report)
        except Refused as error:
            report(error.message)
    return abandon_attempt(client, cluster, "failed", report)


def _converge(client: ProviderClient, cluster: Cluster, inventory: Inventory, report: Report) -> Cluster:
    fixed = ("machines", "ssh", "limits")
    if changed := [key for key in fixed if getattr(inventory, key) != getattr(cluster.inventory, key)]:
        raise ProvisionError(
            f"The cluster {cluster.name} is up, and was launched with other `{changed[0]}` settings.",
            "Run `trainrig down` first, or set another `name`. `trainrig extend` moves the deadline.",
        )
    if REGISTRY[cluster.inventory.provider].hosts == "local":
        cluster = _restart_local_hosts(client, cluster)
    running = {m.id for m in client.machines_of(cluster).values() if m.state == "running"}
    if lost := [host.name for host in cluster.hosts if host.machine_id not in running]:
        raise ProvisionError(
            f"The cluster {cluster.name} has lost {', '.join(lost)}.",
            "Run `trainrig down`, which fetches what the others hold, then `up` again.",
        )
    if refresh_ingress(cluster):
        report("SSH now admits your new address")
    return ledger.update_unless_going_down(cluster, lambda current: replace(current, inventory=inventory))


def _restart_local_hosts(client: ProviderClient, cluster: Cluster) -> Cluster:
    """They stop when the computer restarts, and keep their files."""
    stopped = [m.name for m in client.machines_of(cluster).values() if m.state == "stopped"]
    if not stopped or cluster.offer is None:
        return cluster
    request = launch_request(client, cluster, cluster.offer)
    for name in stopped:
        client.provider.start(request, client.provider.prepare(request), name, "")
    machines = client.machines_of(cluster)
    if len(machines) < len(cluster.slots):
        return cluster
    hosts = hosts_of(client, cluster, [machines[slot.name] for slot in cluster.slots])
    return ledger.update(cluster, lambda current: replace(current, hosts=hosts))


def _undo(cluster: Cluster, plan: Plan, cause: BaseException, report: Report) -> None:
    if ledger.reload(cluster) is None:
        # `down` gave up waiting for this process, whose last create call may have landed since.
        regions = tuple(dict.fromkeys(offer.region for offer in plan.offers))
        cluster = replace(cluster, regions=regions, intents=(Intent("machine", "", regions[0], time.time()),))
    try:
        teardown(cluster, report)
    except (ProvisionError, KeyboardInterrupt) as error:
        made = dict.fromkeys(
            f"  {i.kind} {i.id or i.name} in {i.region}" for i in _intents(cluster) if i.name
        )
        lines = [str(cause) or "The launch was interrupted.", "Cleaning up did not finish."]
        lines += [error.message] if isinstance(error, ProvisionError) else []
        lines += ["These may remain, and machines may still be billing:", *made] if made else []
        remedy = error.remedy if isinstance(error, ProvisionError) else ""
        raise Remains("\n".join(lines), f"{remedy}\nRun `trainrig down` to finish.".strip()) from cause


def _intents(cluster: Cluster) -> tuple[Intent, ...]:
    return (ledger.reload(cluster) or cluster).intents
