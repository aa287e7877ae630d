"""Renting machines, outlasting a cloud's outage, and the first login to them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.market import Market
from trainrig.cluster.metadata import save_metadata
from trainrig.cluster.outlook import Forecast
from trainrig.cluster.plan import expected_stack
from trainrig.cluster.select import TargetHosts, cluster_hosts
from trainrig.cluster.setup import start_idle_timer
from trainrig.cluster.workspace import Workspace
from trainrig.context import Context
from trainrig.images.boot import render_boot
from trainrig.inventories.retry import Backoff, retry
from trainrig.inventories.vocabulary import Report
from trainrig.provision import launching, ledger, recovery
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import GoingDown, LoginExpired, TryAgain, Unconfirmed, Unwritable
from trainrig.provision.offers import Offer
from trainrig.provision.planning import Plan
from trainrig.remote.agent import machine
from trainrig.remote.session import Session

T = TypeVar("T")


def launch(
    context: Context,
    plan: Plan,
    workspace: Workspace,
    keep: bool,
    wait: bool = False,
    forecast: Callable[[], Forecast] | None = None,
    record: Report = lambda decision: None,
) -> Cluster:
    """A launch that fails removes what it made, unless `keep`. With `wait`, it waits for capacity."""
    key, inventory = partial(image_key, workspace), plan.inventory
    stated = partial(Forecast, inventory.job.duration, inventory.job.resumes)
    market = Market(context, key, forecast or stated, record, plan.offers)
    rent = partial(market.rent, wait=wait or bool(inventory.limits.finish_within)) if plan.rents else None
    with context.progress("Launching"):
        cluster = launching.launch(plan, render_boot, context.note, fingerprint=key, keep=keep, rent=rent)
    try:
        save_metadata(context, cluster)
    except Unwritable as error:
        context.warn(f"{error}\nLater commands will need this one's flags again.")
    return cluster


def reload_live(cluster: Cluster) -> Cluster:
    if (current := ledger.reload(cluster)) is None or current.phase == "going down":
        raise GoingDown(cluster.name)
    return current


def has_running_machines(cluster: Cluster) -> bool:
    return cluster.phase == "up" and any(
        m.state == "running" for m in recovery.machine_states(cluster).values()
    )


def image_key(workspace: Workspace, offer: Offer) -> str | None:
    """What an image baked for this workspace and offer is filed under."""
    if not offer.ubuntu:
        return None
    return expected_stack(workspace.inventory, offer, workspace.requirements).fingerprint


def retry_until_deadline(context: Context, cluster: Cluster, call: Callable[[], T], tries: float = 25) -> T:
    """Retries network errors `tries` times, and login errors until the deadline."""
    failures, reported = [], set()

    def is_worth_retrying(error: BaseException) -> bool:
        if not isinstance(error, LoginExpired):
            failures.append(error)
        elif not error.renewable:
            return False
        current = ledger.reload(cluster)
        return len(failures) < tries and bool(current and current.seconds_left())

    def report(error: BaseException) -> None:
        if str(error) not in reported:
            reported.add(str(error))
            context.warn(f"{error}\nWaiting, and carrying on once that works.")

    def with_login() -> T:
        backoff = Backoff(0.2, 1) if cluster.rehearsal else Backoff(5, 15)
        return retry(call, LoginExpired, backoff, should_retry=is_worth_retrying, before_pause=report)

    backoff = Backoff(0.3, 1.5) if cluster.rehearsal else Backoff(5, 300)
    errors = (TryAgain, Unconfirmed) if math.isinf(tries) else (TryAgain,)
    return retry(with_login, errors, backoff, should_retry=is_worth_retrying, before_pause=report)


def first_login(context: Context, cluster: Cluster) -> TargetHosts:
    """Waits for rented machines to boot, rotates their host keys and starts their idle timers."""
    target = cluster_hosts(context, cluster)
    if not target.rented:
        return target

    def log_in(session: Session) -> None:
        group.log_in(session, booting=True)
        if session.host.name in cluster.exposed_host_keys:
            _rotate_host_key(cluster, session)
        start_idle_timer(target, session)

    with ConnectionGroup(context, target) as group, context.progress("Waiting for SSH"):
        group.each(log_in)
    return cluster_hosts(context, reload_live(cluster))


def _rotate_host_key(cluster: Cluster, session: Session) -> None:
    """Both keys are pinned during the switch, so that a crash at any point leaves the host reachable."""
    host, new = session.host, session.call(machine.host_key, action="new")
    both = tuple(dict.fromkeys([*host.host_keys, new]))
    ledger.pin_host_keys(cluster, host.name, both)
    session.connection.route = replace(session.connection.route, pinned_keys=both)
    session.call(machine.host_key, action="activate")
    ledger.pin_host_keys(cluster, host.name, (new,))
