"""The recovery loop: attempt after attempt of one job, for as long as each ends in a reclaim or a move."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from functools import partial

from trainrig.cluster.launch import first_login, reload_live, retry_until_deadline
from trainrig.cluster.select import provider_of
from trainrig.context import Context
from trainrig.jobs.changeover import Changeover
from trainrig.jobs.fetch import fetch_all
from trainrig.jobs.policy import Decision, Situation, decide
from trainrig.jobs.watch import Watch
from trainrig.jobs.workload import NOT_STARTED, Workload
from trainrig.provision import ledger, recovery
from trainrig.provision.cluster import Cluster
from trainrig.remote.errors import RemoteError
from trainrig.results.outcome import RunOutcome
from trainrig.results.record import Status

_ANOTHER_ATTEMPT = (Decision.START, Decision.RELAUNCH, Decision.MOVE)


def train_with_recovery(context: Context, job: Workload, cluster: Cluster) -> RunOutcome:
    _learn_relaunch_limit(job, cluster)
    with Watch(context, job, cluster) as watch:  # on exit: remove machines that were rented ahead in vain
        with watch.during():
            outcome = job.await_last_attempt(watch.context)
        while (decision := _next_step(context, job, cluster, outcome)) in _ANOTHER_ATTEMPT:
            if decision is not Decision.START:
                _replace_machines(context, job, cluster, watch, by_choice=decision is Decision.MOVE)
            outcome = _attempt(context, job, cluster, watch)
            if outcome.status is Status.UNSTARTED:
                break  # The host took the job and has no trace of it, so another try would fare no better.
        return outcome


def _next_step(context: Context, job: Workload, cluster: Cluster, outcome: RunOutcome) -> Decision:
    situation = Situation(outcome.status, unfetched=bool(outcome.save_errors))
    # The cloud is asked only when it matters, so that an expired login does not hold up a finished run.
    if not situation.has_work_left:
        return decide(situation)
    cluster, vacated = reload_live(cluster), job.vacated_machines()
    left = [host.name for host in cluster.hosts if host.machine_id in vacated]
    if outcome.status is Status.MOVED and left:
        return decide(replace(situation, moving=True))
    # A notice that was seen while the cloud could not be asked is evidence all the same.
    return decide(replace(situation, reclaimed=_is_reclaimed(context, cluster, noticed=left)))


def _attempt(context: Context, job: Workload, cluster: Cluster, watch: Watch) -> RunOutcome:
    try:
        target = first_login(context, reload_live(cluster))
        watch.mark("boot")
        with watch.during():
            return job.attempt(watch.context, target)
    except RemoteError:
        if not _is_reclaimed(context, reload_live(cluster), noticed=[]):
            raise
    context.note("A machine was reclaimed before the job had started.")
    job.note("reclaim", time.time(), "during set-up")
    return NOT_STARTED


def _replace_machines(
    context: Context, job: Workload, cluster: Cluster, watch: Watch, by_choice: bool
) -> None:
    began, cluster = time.time(), reload_live(cluster)
    has_run_here = any(host.machine_id in job.vacated_machines() for host in cluster.hosts)
    if watch.changeover is None:
        watch.changeover = Changeover("the loss" if has_run_here and not by_choice else "the relaunch")
    elif has_run_here:
        watch.mark("save and fetch")
    if by_choice:
        # What was made in `trainrig ssh` would go with the machines. A bucket stays.
        fetch_all(context, cluster, from_buckets=False)
    else:
        context.note("Replacing the reclaimed machines")
    progressed = has_run_here and job.made_progress()
    retire = partial(
        recovery.retire_machines, cluster, context.note, by_choice=by_choice, progressed=progressed
    )
    with context.progress("Launching"):
        watch.settle()
        with recovery.only_launcher(cluster):
            if (cluster := retry_until_deadline(context, cluster, retire, math.inf)).phase != "up":
                cluster = watch.market.rent(cluster, wait=True)
    watch.mark("launch")
    job.note("launch", began, str(cluster.offer))


def _is_reclaimed(context: Context, cluster: Cluster, noticed: list[str]) -> bool:
    if not provider_of(cluster).rents:
        return False
    if cluster.phase == "launching":
        return True  # An earlier process died while it was replacing them.
    states = retry_until_deadline(
        context, cluster, partial(recovery.machine_states, cluster, noticed), math.inf
    )
    return any(machine.state == "reclaimed" for machine in states.values())


def _learn_relaunch_limit(job: Workload, cluster: Cluster) -> None:
    """A record of format 1 holds the default as if the user had set it. Their inventory tells."""
    if cluster.relaunch_limit_is_set is None:
        limits = job.workspace.inventory.limits
        is_set = (
            "relaunches" in limits.model_fields_set
            or limits.relaunches != cluster.inventory.limits.relaunches
        )
        ledger.update(cluster, lambda current: replace(current, relaunch_limit_is_set=is_set))
