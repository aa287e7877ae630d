"""Keeping a cluster's deadline where its budget runs out.

The deadline is always one that the budget covers at the price ceiling, so the cap holds if this process dies.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.deadline import tell_hosts
from trainrig.cluster.metadata import runs_started_on
from trainrig.cluster.select import cluster_hosts, provider_of
from trainrig.context import Context
from trainrig.formats import money
from trainrig.inventories.errors import TrainrigError
from trainrig.provision import charges, deadlines, ledger
from trainrig.provision.budget import affordable_until
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import GoingDown, ProvisionError
from trainrig.provision.traffic import GB
from trainrig.results.runs import run_folder

_SETTLE_SECONDS = 600
_WORTH_MOVING = 0.05
"""Of the time left. A move takes a login to every host."""
_HEADROOM = 0.01
"""Of the time left, so that a trickle of traffic does not move the deadline again and again."""


@contextmanager
def keep_budget(context: Context, cluster: Cluster) -> Iterator[None]:
    """For as long as the block lasts, over any relaunches."""
    if not provider_of(cluster).rents:
        yield
        return
    stopped = threading.Event()
    thread = threading.Thread(target=BudgetKeeper(context, cluster).run, args=[stopped], daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(5)


class BudgetKeeper:
    def __init__(self, context: Context, cluster: Cluster) -> None:
        self._context, self._cluster = context, cluster
        self._settled_at, self._said = time.monotonic(), set[str]()
        self._unfinished = ledger.folder(cluster) / "deadline-moving"
        """Exists until the cloud and every host hold the ledger's deadline."""

    def run(self, stopped: threading.Event) -> None:
        pause = 0.0
        while not stopped.wait(pause) and (cluster := self._reload()):
            pause = min(30, max(1, (cluster.seconds_left() or 0) / 50))
            try:
                self.look(cluster)
            except GoingDown:
                return
            except (TrainrigError, OSError) as error:
                # A machine that is being reclaimed does not answer, and its successor gets its own deadline.
                if not stopped.wait(5 * pause) and (now := self._reload()) and now.hosts == cluster.hosts:
                    self._warn_once("failed", f"Cannot keep the deadline in step with the budget: {error}")

    def look(self, cluster: Cluster) -> None:
        if time.monotonic() - self._settled_at > _SETTLE_SECONDS:
            cluster = self._settle(cluster)
        if cluster.inventory.limits.budget is None or not _is_steady(cluster):
            return
        reserve = _last_copies(cluster)
        if self._target(cluster, reserve, cluster.cost()) is not None:  # A guess, which asks nobody.
            cluster = self._settle(cluster)
        target = self._target(cluster, reserve, cluster.cost_at_ceiling())
        if target is not None or self._unfinished.exists():
            self._move(cluster, target or int(cluster.deadline or 0))

    def _target(self, cluster: Cluster, reserve: float, spent: float | None) -> int | None:
        """None if the deadline is close enough to where it belongs."""
        now, deadline = cluster.now(), cluster.deadline or 0
        affordable = affordable_until(cluster, None if spent is None else spent + reserve)
        end = cluster.lifetime_end() or 0
        target = min(end, now + (affordable - now) * (1 - _HEADROOM))
        if affordable < deadline - 1:
            # The job keeps its time to save, even if traffic has taken what would pay for that.
            target = max(target, now + cluster.deadline_margin())
            return int(target) if target < deadline - 1 else None
        least = 0 if target == end else _WORTH_MOVING * (deadline - now)
        target = deadlines.rounded_down(cluster, target)
        is_worth_it = target - deadline > max(1, least)
        return int(target) if is_worth_it and deadlines.can_hold(cluster, target) else None

    def _move(self, cluster: Cluster, target: int) -> None:
        """The cloud never ends a machine before its host has had the job save: it is the later of the two."""
        is_later = target > (cluster.deadline or 0)
        with ConnectionGroup(self._context, cluster_hosts(self._context, cluster)) as group:
            if is_later:
                group.each(group.log_in)
            self._unfinished.touch()
            if is_later:
                deadlines.tell_cloud(cluster, target)
            if moved := deadlines.record(cluster, target):
                tell_hosts(group, target)
                if not is_later and deadlines.can_hold(cluster, cluster.deadline or 0):
                    deadlines.tell_cloud(moved, target)
            if (current := self._reload()) is None or current.slots != cluster.slots:
                return
            if current.deadline != target:
                # A replacement that was begun meanwhile has the rest of the budget, so the move is undone.
                tell_hosts(group, int(current.deadline or 0))
                deadlines.tell_cloud(current, current.deadline or 0)
        if moved is None or current.deadline != target:
            return
        self._unfinished.unlink(missing_ok=True)
        paid, budget = moved.traffic_cost(), moved.inventory.limits.budget or 0
        if moved.offer and paid > budget / 10:
            share = f"{money(paid, moved.offer.currency)} of the budget"
            self._warn_once(
                "traffic", f"Traffic has taken {share}. `job.storage` in the machines' region saves that."
            )

    def _settle(self, cluster: Cluster) -> Cluster:
        self._settled_at = time.monotonic()
        try:
            return charges.settle(cluster)
        except GoingDown:
            raise
        except ProvisionError as error:
            if cluster.inventory.limits.budget is not None:
                self._warn_once("prices", f"The budget counts spot time at its ceiling for now: {error}")
            return cluster

    def _reload(self) -> Cluster | None:
        with suppress(ProvisionError):
            return ledger.reload(self._cluster)
        return None

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            self._context.warn(text)


def _is_steady(cluster: Cluster) -> bool:
    """It has one set of machines, past their first login and not known to be lost."""
    lost = any(host.machine_id in cluster.reclaimed for host in cluster.hosts)
    is_changing = cluster.phase != "up" or cluster.replacement or cluster.exposed_host_keys
    return bool(cluster.seconds_left()) and not (lost or is_changing)


def _last_copies(cluster: Cluster) -> float:
    """What it will cost to fetch the running jobs' newest checkpoints at the deadline."""
    runs = (run_folder(cluster.project, run_id) for run_id in runs_started_on(cluster))
    size = sum(run.output.bytes_to_come() for run in runs if run.is_running())
    return size / GB * (cluster.offer.traffic_price if cluster.offer else 0)
