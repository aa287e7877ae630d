"""Getting every result off a cluster, before it is deleted."""

from __future__ import annotations

from dataclasses import replace

from trainrig.cluster.connect import LOGIN_ERRORS, ConnectionGroup, MachineLost
from trainrig.cluster.metadata import first_logins, runs_started_on
from trainrig.cluster.select import cluster_hosts, provider_of, run_hosts
from trainrig.cluster.summary import billing_clause
from trainrig.context import Context
from trainrig.errors import Unfetched
from trainrig.events import RunFetched
from trainrig.formats import counted, printable, short_path
from trainrig.images.boot import render_boot
from trainrig.inventories.errors import TrainrigError
from trainrig.jobs.buckets import try_to_catch_up
from trainrig.jobs.copying import size_limit
from trainrig.jobs.finalise import attach
from trainrig.jobs.follow import FETCH_NOW, STOP_GRACE_SECONDS, FollowOptions
from trainrig.jobs.select import adopt_runs
from trainrig.provision import ledger
from trainrig.provision.cluster import Cluster
from trainrig.provision.launching import launch
from trainrig.provision.planning import plan
from trainrig.provision.teardown import remove_machines_except
from trainrig.remote.agent import facts, jobs, outputs
from trainrig.remote.agent.protocol import JobStatus
from trainrig.remote.parallel import gather
from trainrig.remote.session import Session
from trainrig.remote.ssh.connection import stall_seconds
from trainrig.results.outcome import RunOutcome
from trainrig.results.runs import RunFolder, run_folder, unfinished_records


def fetch_all(context: Context, cluster: Cluster, from_buckets: bool = True) -> None:
    """Asks before it stops a job. Raises Unfetched while the machines hold the only copy of anything."""
    context = replace(context, project=cluster.project)
    _fetch_runs(context, cluster)
    for run_id in runs_started_on(cluster) if from_buckets else ():
        try_to_catch_up(context, run_folder(cluster.project, run_id))
    if logins := first_logins(cluster) if cluster.phase == "up" else {}:
        with ConnectionGroup(context, cluster_hosts(context, ledger.reload(cluster) or cluster)) as group:
            for session in (session for session in group.sessions if session.host.name in logins):
                _fetch_login_files(group, session, cluster, logins[session.host.name])


def _fetch_login_files(group: ConnectionGroup, session: Session, cluster: Cluster, since: float) -> None:
    host, project = session.host.name, group.target.folder
    mirror = run_folder(cluster.project, f"ssh-{cluster.name}-{cluster.id}").extras(host)
    try:
        group.log_in(session)
        # File times come from a clock that lags a little.
        if not (made := session.call(outputs.gather_made_in_logins, project, since - 0.02)):
            return
        names = ", ".join(map(printable, sorted(made)[:5])) + (" and more" if len(made) > 5 else "")
        if sum(made.values()) > size_limit():
            raise TrainrigError(
                f"What was made in `trainrig ssh` on {host} exceeds TRAINRIG_RESULTS_GB: {names}"
            )
        mirror.complete(session, f"{project}/made")
        group.context.note(
            f"Fetched what was made in `trainrig ssh` into {short_path(mirror.folder)}: {names}"
        )
    except (MachineLost, *LOGIN_ERRORS):
        group.context.warn(f"{host} does not answer, so files made there in `trainrig ssh` are not fetched.")
    except TrainrigError as error:
        raise _unfetched(cluster, [str(error)]) from error


def _fetch_runs(context: Context, cluster: Cluster) -> None:
    if not (unfetched := _unfetched_runs(context, cluster)):
        return
    try:
        if provider_of(cluster).hosts == "local":
            cluster = _restart_local_hosts(context, cluster)
        with ConnectionGroup(context, cluster_hosts(context, cluster)) as group:
            silent = _gather_facts(group)
            if silent and not all(run.try_read() for run in unfetched):
                raise TrainrigError("\n".join(silent))
            running: set[str] = set()
            for session, attempts in _confirm_stop(group, cluster, group.jobs()).items():
                session.call(jobs.stop_all, attempts, "user", STOP_GRACE_SECONDS)
                running.update(attempts)
            adopt_runs(group)
        for run, record in unfinished_records(cluster.project):
            if record.cluster_id == cluster.id and not record.fetched:
                options = FollowOptions(stop_within=STOP_GRACE_SECONDS) if run.id in running else FETCH_NOW
                _require_fetched(context, cluster, run, attach(context, run, options))
    except Unfetched:
        raise
    except (TrainrigError, OSError) as error:
        raise _unfetched(cluster, [str(error)]) from error


def discard_all(context: Context, cluster: Cluster) -> None:
    """Asks before it kills a job. A host that fails or hangs holds nothing up for long."""
    if not _unfetched_runs(replace(context, project=cluster.project), cluster):
        return

    def jobs_on(session: Session) -> list[tuple[Session, JobStatus]]:
        group.log_in(session)
        return [(session, job) for job in session.call_once(facts.jobs)]

    def kill(session: Session) -> None:
        session.call_once(jobs.stop_all, attempts[session], "user", 0)

    with ConnectionGroup(context, cluster_hosts(context, cluster)) as group:
        answers = dict(zip(group.sessions, gather(jobs_on, group.sessions, stall_seconds()), strict=True))
        found = [pair for answer in answers.values() if isinstance(answer, list) for pair in answer]
        attempts = _confirm_stop(group, cluster, found)
        killed = dict(zip(attempts, gather(kill, list(attempts), stall_seconds()), strict=True))
    for session, answer in {**answers, **killed}.items():
        if isinstance(answer, Exception) and not session.host.machine_id:
            context.warn(f"A job may still be running on {session.host.name}: {answer}")


def _unfetched_runs(context: Context, cluster: Cluster) -> list[RunFolder]:
    """A run whose record is missing counts: only the hosts can say."""

    def is_unfetched(run: RunFolder) -> bool:
        if (record := run.try_read()) is None:
            return True
        return (
            record.cluster_id == cluster.id and not record.fetched and bool(run_hosts(context, record).hosts)
        )

    started = runs_started_on(cluster) if cluster.phase == "up" else ()
    return list(filter(is_unfetched, (run_folder(cluster.project, run_id) for run_id in started)))


def _gather_facts(group: ConnectionGroup) -> list[str]:
    """Returns the errors of the hosts that exist and do not answer."""
    results = gather(group.gather_facts, group.sessions)
    return [str(r) for r in results if isinstance(r, Exception) and not isinstance(r, MachineLost)]


def _confirm_stop(
    group: ConnectionGroup, cluster: Cluster, found: list[tuple[Session, JobStatus]]
) -> dict[Session, dict[str, int]]:
    """Asks once for all of the project's jobs. Returns each host's runs and their attempts."""
    ours = [(s, job) for s, job in found if job.running and job.project == group.target.folder]
    running = {job.run for _, job in ours}
    waiting = running - {job.run for _, job in ours if not job.task.waiting}
    if len(running) > 1:
        counts = f"{counted(len(running) - len(waiting), 'run')} going and {len(waiting)} waiting"
        group.context.confirm(f"{cluster.name} has {counts}. Stop them?")
    elif running:
        doing = "waiting" if waiting else "going"
        group.context.confirm(f"Run {min(running)} is still {doing} on {cluster.name}. Stop it?")
    return {session: {job.run: job.attempt for s, job in ours if s is session} for session, _ in ours}


def _require_fetched(context: Context, cluster: Cluster, run: RunFolder, outcome: RunOutcome) -> None:
    """Results on a machine that is gone cannot be saved by keeping the others."""
    first = outcome.hosts[0]
    if outcome.save_errors:
        raise _unfetched(cluster, outcome.save_errors)
    if first.unreachable and not outcome.fetched:
        machine = run.read().attempts[-1].machines[0]
        if machine and len({host.machine_id for host in cluster.hosts}) > 1:
            remove_machines_except(cluster, machine, context.note)
            raise _unfetched(cluster, [first.problem], kept=first.host)
        raise _unfetched(cluster, [first.problem])
    if outcome.status.is_active:
        raise _unfetched(cluster, [f"Run {run.id} is still going."])
    if not run.read().has_begun:
        return
    if outcome.fetched:
        context.emit(RunFetched(run))
    elif first.machine:
        folder = short_path(run.folder)
        context.warn(f"The machine of run {run.id} is gone. What had been copied by then is in {folder}.")


def _unfetched(cluster: Cluster, problems: list[str], kept: str = "") -> Unfetched:
    ending = f"Results are not fetched, so {kept or cluster.name} is kept{billing_clause(cluster)}."
    return Unfetched(
        "\n".join([*problems, ending]),
        f"Fix that and run `trainrig down --name {cluster.name}`, or give the results up with --discard.",
    )


def _restart_local_hosts(context: Context, cluster: Cluster) -> Cluster:
    """They stop when the computer restarts, and their disks may still hold results."""
    same = replace(plan(cluster.inventory, cluster.project), name=cluster.name)
    try:
        return launch(same, render_boot, context.note)
    except TrainrigError:
        return cluster
