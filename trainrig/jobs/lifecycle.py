"""Acquiring a cluster for a run, and releasing it: fetch, then tear down."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from trainrig.cluster.budget import keep_budget
from trainrig.cluster.launch import launch
from trainrig.cluster.outlook import Forecast
from trainrig.cluster.select import cluster_named, warn_of_changed_machines
from trainrig.cluster.setup import NoDeadline
from trainrig.cluster.teardown import delete_cluster
from trainrig.context import Context
from trainrig.errors import Unfetched
from trainrig.events import ClusterKept, Failure, RunResumable
from trainrig.formats import short_path
from trainrig.inventories.errors import TrainrigError
from trainrig.jobs.claim import ClaimedRun
from trainrig.jobs.fetch import discard_all, fetch_all
from trainrig.jobs.finalise import detach_on_interrupt
from trainrig.jobs.policy import Decision, Situation, decide
from trainrig.provision import ledger
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import GoingDown
from trainrig.results.record import Status
from trainrig.results.state import ENDED

_CUT_SHORT = ENDED - {Status.SUCCEEDED}


@dataclass(frozen=True)
class LaunchOptions:
    keep: bool = False
    """Leave the machines up after a failure."""
    preflight: bool = True
    wait: bool = False
    """For capacity, at the first launch."""


@contextmanager
def acquire_cluster(
    context: Context, job: ClaimedRun, options: LaunchOptions, forecast: Callable[[], Forecast]
) -> Iterator[Cluster]:
    """Launches the cluster, or finds the one that the claim names. On exit it is released."""
    began, workspace, keep = time.time(), job.spec.workspace, options.keep

    def record_decision(text: str) -> None:
        job.run.note("decision", time.time(), text)

    if job.plan:
        job.keep_claim = False  # A launch that fails undoes itself.
        cluster = launch(context, job.plan, workspace, keep, options.wait, forecast, record_decision)
        job.keep_claim = True
    elif found := cluster_named(context, job.claim.cluster):
        warn_of_changed_machines(context, cluster := found, workspace.inventory)
    else:
        raise GoingDown(job.claim.cluster)
    context = replace(context, yes=False)  # The user's yes was to this run, and not to stopping another.
    situation = Situation(owned=job.claim.owns(cluster), keep_on_failure=keep)
    try:
        if job.plan:
            job.run.note("launch", began, str(cluster.offer) if job.plan.rents else "")
        with (
            detach_on_interrupt(context, *job.runs, grid=bool(job.claim.grid)),
            keep_budget(context, cluster),
        ):
            yield cluster
        status, failed = job.run.read().status, job.has_failed()
    except BaseException as error:
        detached = isinstance(error, KeyboardInterrupt) and job.is_running()
        released = release_after_error(context, cluster, replace(situation, detached=detached), error)
        job.keep_claim = not released or job.is_running()
        cut_short = (run for run in job.runs if (record := run.try_read()) and record.status in _CUT_SHORT)
        if not job.keep_claim and (run := next(cut_short, None)):
            context.emit(RunResumable(run, job.claim.grid))
        raise
    detached = job.is_running() and not job.options.wait
    try:
        release_cluster(
            context, cluster, replace(situation, detached=detached, failed=failed), wait_for_cloud=True
        )
    except TrainrigError as error:
        where = f"Run {job.run.id} ({status}) is in {short_path(job.run.folder)}"
        if job.claim.grid:
            where = f"The trials of grid {job.claim.grid} are in {short_path(job.run.folder.parent)}"
        error.message = f"{where}.\n{error.message}"
        raise
    job.keep_claim = job.is_running()


def release_cluster(
    context: Context,
    cluster: Cluster,
    situation: Situation,
    wait_for_cloud: bool = False,
    discard: bool = False,
) -> Cluster | None:
    """Returns the final record if this call deleted the cluster."""
    if (current := ledger.reload(cluster)) is None:
        return None
    # Only trying tells whether results can be fetched, so the decision is made again after that.
    unfetched = None
    if decide(situation) is Decision.DELETE:
        try:
            (discard_all if discard else fetch_all)(context, current)
        except Unfetched as error:
            unfetched = error
    decision = decide(replace(situation, unfetched=bool(unfetched)))
    if decision is Decision.DELETE:
        return delete_cluster(context, current, wait_for_cloud)
    if unfetched:
        raise unfetched
    if decision is not Decision.KEEP_RUNNING:
        context.emit(ClusterKept(current, requested=decision is Decision.KEEP_REQUESTED))
    return None


def release_after_error(
    context: Context, cluster: Cluster, situation: Situation, error: BaseException
) -> bool:
    """The caller goes on to raise `error`, so a second one is added to it, and False returned."""
    keep = situation.keep_on_failure and not isinstance(error, NoDeadline)
    try:
        release_cluster(context, cluster, replace(situation, failed=True, keep_on_failure=keep))
    except TrainrigError as second:
        if isinstance(error, TrainrigError):
            error.remedy = f"{error.remedy}\n{second}".strip()
        else:
            error.__cause__ = error.__cause__ or second
            context.emit(Failure(second))
        return False
    return True
