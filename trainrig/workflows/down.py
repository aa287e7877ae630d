"""`down`: fetch the results, delete the machines, verify."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field

from trainrig.cluster.select import find_clusters, only_one
from trainrig.context import Context
from trainrig.control.clusters import release
from trainrig.events import Failure
from trainrig.inventories.errors import TrainrigError
from trainrig.provision import ledger
from trainrig.provision.client import connect_to
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import LoginExpired, TryAgain


@dataclass(frozen=True)
class DownResult:
    removed: list[Cluster] = field(default_factory=list)
    kept: list[tuple[Cluster, TrainrigError]] = field(default_factory=list)
    damaged: list[ledger.DamagedRecord] = field(default_factory=list)


def down(context: Context, every: bool, discard: bool) -> DownResult:
    """One cluster's trouble does not keep the others up."""
    clusters = find_clusters(context)
    if not every:
        only_one(clusters, otherwise=", or pass --all")
    result = DownResult(damaged=[] if context.name else ledger.scan(context.project).damaged)
    for cluster in clusters:
        try:
            result.removed.append(take_down(context, cluster, discard))
        except TrainrigError as error:
            context.emit(Failure(error))
            result.kept.append((ledger.reload(cluster) or cluster, error))
    for record in result.damaged:
        context.emit(Failure(record.error))
    return result


def take_down(context: Context, cluster: Cluster, discard: bool) -> Cluster:
    # Under the wrong account, no job is stopped. With no answer at all, results are still fetched over SSH.
    with suppress(LoginExpired, TryAgain):
        connect_to(cluster)
    return release(context, cluster, discard=discard, stops_controller=True) or cluster
