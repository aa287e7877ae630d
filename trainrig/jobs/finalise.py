"""Waiting for an attempt, and writing how it ended into the run's record and report."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.project_checks import explain_missing_files
from trainrig.cluster.select import cluster_with_id, run_hosts
from trainrig.context import Context
from trainrig.events import GridDetached, RunDetached
from trainrig.inventories.errors import TrainrigError
from trainrig.jobs.buckets import fetch_from_bucket
from trainrig.jobs.follow import FollowOptions, follow
from trainrig.provision import ledger
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import ProvisionError
from trainrig.results import state
from trainrig.results.costs import record_cost
from trainrig.results.outcome import HostOutcome, RunOutcome, combine_outcomes
from trainrig.results.record import RunRecord, Status
from trainrig.results.report import write_report
from trainrig.results.runs import RunFolder

_KILLED = (137, 143, 255)


def attach(context: Context, run: RunFolder, options: FollowOptions) -> RunOutcome:
    """Follows a run from wherever it is, and finalises it if it has ended."""
    while True:
        with run.locked("start"):
            record = run.read()
        with ConnectionGroup(context, run_hosts(context, record)) as group:
            outcome = wait_and_finalise(group, run, options)
        if not (record.grid and outcome.hosts[0].waiting):
            return outcome
        with run.locked("start"):
            # A trial that is still waiting may be handed to another host.
            if run.read().attempts[-1].number == record.attempts[-1].number:
                return outcome


def detach(context: Context, run: RunFolder) -> RunOutcome:
    record = run.read()
    context.emit(RunDetached(run, cluster_with_id(record.cluster_id)))
    return RunOutcome.of(record)


def detach_grid(context: Context, runs: Sequence[RunFolder]) -> None:
    if going := next((run for run in runs if run.is_running()), None):
        context.emit(GridDetached(tuple(runs), cluster_with_id(going.read().cluster_id)))


@contextmanager
def detach_on_interrupt(context: Context, *runs: RunFolder, grid: bool = False) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if grid:
            detach_grid(context, runs)
        elif runs[0].is_running():
            detach(context, runs[0])
        raise


def wait_and_finalise(group: ConnectionGroup, run: RunFolder, options: FollowOptions) -> RunOutcome:
    context, number = group.context, run.read().attempts[-1].number
    hosts = follow(group, run, options)
    group.traffic.record()
    record, cluster = run.read(), group.target.cluster
    cluster = cluster and (ledger.reload(cluster) or cluster)
    if record.storage and (hosts[0].machine or hosts[0].unreachable) and not record.fetched:
        hosts[0] = _outcome_from_bucket(context, run, hosts[0])
    if cluster and group.target.rented:
        _mark_reclaimed(cluster, record, hosts)
    outcome = combine_outcomes(hosts, deadline_passed=bool(cluster and cluster.seconds_left() == 0))
    if outcome.status.is_active:
        return outcome
    with run.edit() as record:
        # Another terminal may have finalised this attempt, and even started the next.
        if record.attempts[-1].number != number:
            return outcome
        if not state.end(record, outcome):
            return replace(outcome, status=record.status, exit_code=record.exit_code, fetched=record.fetched)
        record_cost(record, cluster)
    if outcome.status is Status.SUCCEEDED and outcome.fetched:
        run.output.forget_previous()
    if outcome.status is Status.FAILED:
        explain_missing_files(context, map(run.log, record.attempts[-1].hosts))
    try:
        write_report(run)
    except OSError as error:
        context.warn(f"Cannot write the report: {error.strerror}.")
    return outcome


def _outcome_from_bucket(context: Context, run: RunFolder, host: HostOutcome) -> HostOutcome:
    try:
        goes_on = host.machine == "reclaimed" and run.read().managed is not None
        stored = fetch_from_bucket(context, run, bool(host.machine), goes_on)
    except TrainrigError as error:
        context.warn(str(error))
        return host
    if stored is None:
        return host
    ended_at, code, reason = min(time.time(), stored.job_ended), stored.exit_code, stored.reason
    return replace(
        host,
        state="ended",
        waiting=False,
        exit_code=code,
        reason=reason,
        ended_at=ended_at,
        fetched=True,
        problem="",
    )


def _mark_reclaimed(cluster: Cluster, record: RunRecord, hosts: list[HostOutcome]) -> None:
    """A job that was killed may have been so by its machine's shutdown. The cloud knows."""
    from trainrig.provision.recovery import machine_states

    machines = dict(zip(record.attempts[-1].hosts, record.attempts[-1].machines, strict=True))
    present = {host.machine_id for host in cluster.hosts}
    noticed = [h.host for h in hosts if h.reason == "notice" and machines[h.host] in present]
    killed = [
        h for h in hosts if h.reason == "shutdown" or (h.exit_code in _KILLED and h.reason in (None, "lost"))
    ]
    if noticed or killed:
        with suppress(ProvisionError):
            machine_states(cluster, noticed)
    reclaimed = (ledger.reload(cluster) or cluster).reclaimed
    for host in hosts:
        if machines[host.host] in reclaimed and (host.machine or host in killed):
            host.machine = "reclaimed"
