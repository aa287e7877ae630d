"""Telling a preemption (a spot reclaim) from any other end, and replacing reclaimed machines."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from trainrig.inventories.boot import RenderBoot
from trainrig.inventories.providers import REGISTRY
from trainrig.inventories.vocabulary import Report
from trainrig.provision import ledger
from trainrig.provision.client import ProviderClient, connect_to
from trainrig.provision.cluster import Cluster, Replacement
from trainrig.provision.errors import GoingDown, OverLimit, ProvisionError, Refused
from trainrig.provision.failover import (
    Fingerprint,
    abandon_attempt,
    leave_other_regions,
    take_first_available,
)
from trainrig.provision.offers import Offer
from trainrig.provision.planning import find_offers
from trainrig.provision.provider import KeepsHistory
from trainrig.provision.resources import RENTED, Resource
from trainrig.provision.teardown import remove_resources


@dataclass(frozen=True)
class MachineState:
    state: Literal["running", "reclaimed", "gone"]
    detail: str = ""


def machine_states(cluster: Cluster, noticed: Iterable[str] = ()) -> dict[str, MachineState]:
    """By host name. `noticed` names hosts that saw their cloud's reclaim notice, which is evidence too."""
    if REGISTRY[cluster.inventory.provider].hosts == "existing":
        return {host.name: MachineState("running") for host in cluster.hosts}
    current = ledger.reload(cluster)
    if current is None or current.phase == "going down":
        return {host.name: MachineState("gone", "taken down") for host in cluster.hosts}
    client = connect_to(cluster)
    machines = _listed(client, cluster)
    warned = set(noticed)
    evidence = {m.id for m in machines.values() if m.state == "reclaimed"}
    evidence |= {host.machine_id or "" for host in cluster.hosts if host.name in warned}

    def remember(c: Cluster) -> Cluster:
        reclaimed = tuple(sorted({*c.reclaimed, *evidence}))
        return replace(c, reclaimed=reclaimed, clock_offset=client.account.clock_offset)

    try:
        current = ledger.update_unless_going_down(cluster, remember)
    except GoingDown:
        return {host.name: MachineState("gone", "taken down") for host in cluster.hosts}
    return {h.name: _state(current, h.machine_id, machines.get(h.machine_id or "")) for h in cluster.hosts}


def relaunch(
    cluster: Cluster, render_boot: RenderBoot, report: Report, *, fingerprint: Fingerprint | None = None
) -> Cluster:
    """Replace every machine, with one try at each offer. Fetch from survivors first.

    After OutOfCapacity or a crash the cluster stays in the ledger: call this again, or tear it down.
    """
    with only_launcher(cluster):
        cluster = retire_machines(cluster, report)
        if cluster.phase != "up":
            client = connect_to(cluster)
            lost = [str(rental.offer) for rental in cluster.rentals if rental.why_ended == "reclaimed"][-1:]
            offers = list(current_offers(client, cluster, report))
            # The pool that has just run dry is tried last in its market.
            offers.sort(key=lambda offer: (offer.market == "on-demand", str(offer) in lost))
            cluster = take_first_available(client, cluster, offers, render_boot, report, fingerprint)
        return clear_retired(cluster, report, wait=True)


@contextmanager
def only_launcher(cluster: Cluster) -> Iterator[None]:
    with ledger.launch_lock(cluster) as obtained:
        if not obtained:
            raise ProvisionError(f"Another process is launching {cluster.name}.", "Wait for it to finish.")
        yield


def current_offers(client: ProviderClient, cluster: Cluster, report: Report) -> tuple[Offer, ...]:
    """At today's prices, of the types that the cluster's plan allowed."""
    offers = find_offers(client, cluster.inventory, report)
    return tuple(offer for offer in offers if offer.instance_type in cluster.allowed_types)


def check_relaunch_limit(cluster: Cluster, progressed: bool) -> None:
    """A limit that the user set counts every relaunch. The default only stops a run that gets nowhere."""
    limits = cluster.inventory.limits
    if cluster.relaunch_limit_is_set is not False:
        if cluster.relaunches >= limits.relaunches:
            raise OverLimit(
                f"{cluster.name} has been relaunched {cluster.relaunches} times, "
                "which is `limits.relaunches`.",
                "Raise that limit, or set `machines.spot: false`.",
            )
    elif not (progressed or limits.finish_within) and cluster.fruitless_relaunches >= limits.relaunches:
        raise OverLimit(
            f"{cluster.name} was relaunched {limits.relaunches} times in a row without a save of progress.",
            "Make the job save more often, or set `limits.relaunches` or `machines.spot: false`.",
        )


def retire_machines(
    cluster: Cluster, report: Report, *, by_choice: bool = False, progressed: bool = False
) -> Cluster:
    """Gives up every machine, since a cluster shares one zone, and does not wait for them to go.

    A replacement that is ready takes their place. Otherwise the cluster is left launching.
    """
    cluster = ledger.update_unless_going_down(cluster, lambda current: current)
    if cluster.seconds_left() == 0 and (
        cluster.phase == "up" or cluster.now() >= (cluster.lifetime_end() or 0)
    ):
        raise OverLimit(
            f"The deadline of {cluster.name} has passed.", "Run `trainrig down`, then start anew."
        )
    client = connect_to(cluster)
    if cluster.phase != "up" and cluster.is_relaunch:
        # An earlier call was cut short.
        was_reclaimed = any(host.machine_id in cluster.reclaimed for host in cluster.hosts)
        return abandon_attempt(client, cluster, "reclaimed" if was_reclaimed else "failed", report)
    if not by_choice:
        if not any(machine.state == "reclaimed" for machine in machine_states(cluster).values()):
            ledger.update_unless_going_down(cluster, lambda current: current)
            raise ProvisionError(f"No machine of {cluster.name} was reclaimed, so none is replaced.")
        check_relaunch_limit(cluster, progressed)
    if (new := cluster.as_replacement()) and not _is_whole(client, new):
        cluster, new = drop_replacement(cluster, report), None
    # Deleting comes first, so that no crash leaves a machine running that the record has forgotten.
    remove_resources(client, cluster, report, RENTED, spare=_names(new) if new else (), wait=False)

    def switch(old: Cluster) -> Cluster:
        first = old.replacement.first_rental if old.replacement else len(old.rentals)
        ended = replace(old, rentals=old.rentals[:first]).with_rental_ended(
            "moved" if by_choice else "reclaimed"
        )
        empty = replace(
            old, phase="launching", hosts=(), slots=(), exposed_host_keys=(), deadline=old.lifetime_end()
        )
        return replace(
            old.as_replacement() or empty,
            rentals=(*ended.rentals, *old.rentals[first:]),
            retired=(*old.retired, *_names(old)),
            expires_at=old.lifetime_end(),
            relaunches=old.relaunches + (not by_choice),
            moves=old.moves + by_choice,
            fruitless_relaunches=0 if progressed else old.fruitless_relaunches + (not by_choice),
            replacement=None,
            is_replacement=False,
        )

    return ledger.update_unless_going_down(cluster, switch)


def clear_retired(cluster: Cluster, report: Report, wait: bool = False) -> Cluster:
    """Asks again for the deletion of earlier machines, and forgets them once they have gone."""
    if not cluster.retired or cluster.replacement:
        return cluster
    client = connect_to(cluster)
    if not remove_resources(client, cluster, report, RENTED, spare=_names(cluster), wait=wait):
        return cluster
    cluster = ledger.update_unless_going_down(cluster, lambda current: replace(current, retired=()))
    return leave_other_regions(client, cluster, report) if cluster.phase == "up" else cluster


def begin_replacement(cluster: Cluster, old_end: float | None) -> Cluster:
    """`as_replacement` then gives the cluster to launch. The old machines stay until `retire_machines`."""
    return ledger.update_unless_going_down(
        cluster, lambda current: replace(current, replacement=Replacement(len(current.rentals), old_end))
    )


def cancel_replacement(cluster: Cluster) -> None:
    """Its launch, in whichever thread, raises GoingDown at its next step."""
    if (current := ledger.reload(cluster)) and (new := current.as_replacement()):
        with suppress(GoingDown):
            ledger.update(new, lambda view: replace(view, phase="going down"))


def drop_replacement(cluster: Cluster, report: Report) -> Cluster:
    """Deletes whatever was rented for it. Its launch must have ended."""
    cluster = ledger.update_unless_going_down(cluster, lambda current: current)
    if (new := cluster.as_replacement()) is None:
        return cluster
    if new.slots:
        remove_resources(connect_to(cluster), cluster, report, RENTED, spare=new.retired, wait=False)

    def forget(current: Cluster) -> Cluster:
        first = current.replacement.first_rental if current.replacement else len(current.rentals)
        unused = replace(new, rentals=current.rentals[first:]).with_rental_ended("failed")
        rentals, retired = (*current.rentals[:first], *unused.rentals), (*current.retired, *_names(new))
        return replace(current, rentals=rentals, retired=retired, replacement=None)

    return ledger.update_unless_going_down(cluster, forget)


def _is_whole(client: ProviderClient, new: Cluster) -> bool:
    running = [machine for machine in client.machines_of(new).values() if machine.state == "running"]
    return new.phase == "up" and len(running) == len(new.slots)


def _names(cluster: Cluster) -> list[str]:
    return [slot.name for slot in cluster.slots]


def _listed(client: ProviderClient, cluster: Cluster) -> dict[str, Resource]:
    machines = {machine.id: machine for machine in client.machines_of(cluster).values()}
    if cluster.offer and isinstance(client.provider, KeepsHistory):
        history, region = client.provider, cluster.offer.region
        explained = {machine.id for machine in machines.values() if machine.state != "gone"}
        for ended in {host.machine_id or "" for host in cluster.hosts} - explained:
            # Without the history, the end stays unexplained.
            with suppress(Refused):
                ask = partial(history.machine_end, region, ended, cluster.launched_at, cluster.now())
                if (end := client.retry(ask)) and end.reclaimed:
                    machines[ended] = Resource("machine", ended, region, state="reclaimed", deleted=True)
    return machines


def _state(cluster: Cluster, machine_id: str | None, machine: Resource | None) -> MachineState:
    detail = machine.detail if machine else "no longer listed"
    alive = machine is not None and machine.state in ("starting", "running")
    if not alive and cluster.seconds_left() == 0:
        return MachineState("gone", "its deadline has passed")
    if machine_id in cluster.reclaimed:
        return MachineState("reclaimed", detail)
    return MachineState("running" if alive else "gone", detail)
