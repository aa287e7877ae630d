"""Finding all that machines still hold before they are deleted, and fetching what belongs to no attempt."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from trainrig.cluster.connect import LOGIN_ERRORS, ConnectionGroup, MachineLost
from trainrig.cluster.metadata import first_logins, runs_started_on
from trainrig.cluster.select import TargetHosts, cluster_hosts, provider_of
from trainrig.context import Context
from trainrig.errors import unfetched_error
from trainrig.events import RunFetched
from trainrig.formats import counted, printable, short_path
from trainrig.inventories.errors import TrainrigError
from trainrig.jobs.copying import size_limit
from trainrig.jobs.from_bucket import try_to_catch_up
from trainrig.jobs.select import adopt_runs
from trainrig.provision import ledger
from trainrig.provision.cluster import Cluster
from trainrig.provision.launching import restart_local_hosts
from trainrig.remote.agent import facts, jobs, outputs
from trainrig.remote.agent.protocol import JobStatus
from trainrig.remote.parallel import gather
from trainrig.remote.session import Session
from trainrig.remote.ssh.connection import stall_seconds
from trainrig.results.outcome import RunOutcome
from trainrig.results.record import RunRecord
from trainrig.results.runs import run_folder, unfinished_records
from trainrig.results.stops import STOP_GRACE_SECONDS, request_stop


def survey(
    context: Context,
    cluster: Cluster,
    names: Collection[str],
    known: Collection[str],
    discard: bool,
    stops_controller: bool,
) -> dict[str, bool]:
    """Asks, and stops the jobs on the named machines or on all.

    Returns the runs to fetch besides the `known` ones, and whether each was stopped.
    """
    hosts = _host_ids(context, cluster, names)

    def is_unfetched(record: RunRecord) -> bool:
        return _is_unfetched(record, cluster) and (not names or _has_hosts(record, hosts))

    def confirm(found: list[tuple[Session, JobStatus]]) -> dict[Session, dict[str, int]]:
        attempts = _confirm_stop(group, cluster, found)
        if stops_controller:
            _call_off_controllers(cluster)
        return attempts

    if not (records := _other_runs(cluster, hosts, known)):
        if stops_controller:
            _call_off_controllers(cluster)
        return {}
    if discard:
        with ConnectionGroup(context, _machines(context, cluster, names)) as group:
            _kill_jobs(group, confirm)
        return {}
    try:
        if provider_of(cluster).hosts == "local":
            with suppress(TrainrigError):
                cluster = restart_local_hosts(cluster)
        with ConnectionGroup(context, _machines(context, cluster, names)) as group:
            if (silent := _gather_facts(group)) and None in records:
                raise TrainrigError("\n".join(silent))
            for session, attempts in (going := confirm(group.jobs())).items():
                session.call(jobs.stop_all, attempts, "user", STOP_GRACE_SECONDS)
            adopt_runs(group)
    except (TrainrigError, OSError) as error:
        raise unfetched_error(cluster, [str(error)]) from None
    stopped = {run for attempts in going.values() for run in attempts}
    unfetched = (record for _, record in unfinished_records(cluster.project) if is_unfetched(record))
    return {record.id: record.id in stopped for record in unfetched if record.id not in known}


def fetch_rest(
    context: Context, cluster: Cluster, names: Collection[str], outcomes: Mapping[str, RunOutcome]
) -> None:
    """Tells how the surveyed runs fared, and fetches what is left. A bucket outlives the named machines."""
    for run, outcome in (
        (run_folder(cluster.project, run_id), outcome) for run_id, outcome in outcomes.items()
    ):
        if not ((record := run.try_read()) and record.has_begun):
            continue
        if record.fetched:
            context.emit(RunFetched(run))
        elif outcome.hosts[0].machine:
            folder = short_path(run.folder)
            context.warn(f"The machine of run {run.id} is gone. What had been copied by then is in {folder}.")
    for run_id in () if names else runs_started_on(cluster):
        try_to_catch_up(context, run_folder(cluster.project, run_id))
    if logins := first_logins(cluster) if cluster.phase == "up" else {}:
        with ConnectionGroup(context, _machines(context, ledger.reload(cluster) or cluster, names)) as group:
            for session in (session for session in group.sessions if session.host.name in logins):
                _fetch_login_files(group, session, cluster, logins[session.host.name])


def clear_idle(context: Context, cluster: Cluster, name: str, known: Collection[str]) -> bool:
    """Fetches what is left on a machine, and returns True, unless a run besides the `known` ones needs it."""
    if _other_runs(cluster, _host_ids(context, cluster, [name]), known):
        return False
    fetch_rest(context, cluster, [name], {})
    return True


def _other_runs(
    cluster: Cluster, hosts: Collection[tuple[str, str | None]], known: Collection[str]
) -> list[RunRecord | None]:
    """Returns the runs that may have results on these hosts. None stands for one whose record is missing."""
    started = runs_started_on(cluster).difference(known) if cluster.phase == "up" else ()
    records = (run_folder(cluster.project, run_id).try_read() for run_id in started)
    return [r for r in records if r is None or (_is_unfetched(r, cluster) and _has_hosts(r, hosts))]


def _is_unfetched(record: RunRecord, cluster: Cluster) -> bool:
    return record.cluster_id == cluster.id and not record.fetched


def _host_ids(context: Context, cluster: Cluster, names: Collection[str]) -> set[tuple[str, str | None]]:
    return {(host.name, host.machine_id) for host in _machines(context, cluster, names).hosts}


def _machines(context: Context, cluster: Cluster, names: Collection[str]) -> TargetHosts:
    hosts = (host for rental in cluster.serving if not names or rental.name in names for host in rental.hosts)
    return replace(cluster_hosts(context, cluster), hosts=tuple(hosts))


def _has_hosts(record: RunRecord, hosts: Collection[tuple[str, str | None]]) -> bool:
    last = record.attempts[-1]
    return any(place in hosts or place[1] is None for place in zip(last.hosts, last.machines, strict=True))


def _call_off_controllers(cluster: Cluster) -> None:
    """Keeps a `run` in another terminal from replacing the machines that are about to go."""
    claimed = [
        run
        for run, r in unfinished_records(cluster.project)
        if r.managed and r.managed.cluster == cluster.name
    ]
    with suppress(OSError), ledger.control_lock(cluster) as is_unattended:
        for run in () if is_unattended else sorted(claimed, key=lambda run: run.id, reverse=True):
            request_stop(run)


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
        raise unfetched_error(cluster, [str(error)]) from error


def _gather_facts(group: ConnectionGroup) -> list[str]:
    """Returns the errors of the hosts that exist and do not answer."""
    results = gather(group.gather_facts, group.sessions)
    return [str(r) for r in results if isinstance(r, Exception) and not isinstance(r, MachineLost)]


def _kill_jobs(
    group: ConnectionGroup,
    confirm: Callable[[list[tuple[Session, JobStatus]]], dict[Session, dict[str, int]]],
) -> None:
    """Kills the project's jobs without a fetch. Each request to a host has a time limit."""

    def jobs_on(session: Session) -> list[tuple[Session, JobStatus]]:
        group.log_in(session)
        return [(session, job) for job in session.call_once(facts.jobs)]

    def kill(session: Session) -> None:
        session.call_once(jobs.stop_all, attempts[session], "user", 0)

    answers = dict(zip(group.sessions, gather(jobs_on, group.sessions, stall_seconds()), strict=True))
    attempts = confirm([pair for answer in answers.values() if isinstance(answer, list) for pair in answer])
    killed = dict(zip(attempts, gather(kill, list(attempts), stall_seconds()), strict=True))
    for session, answer in {**answers, **killed}.items():
        if isinstance(answer, Exception) and not session.host.machine_id:
            group.context.warn(f"A job may still be running on {session.host.name}: {answer}")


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
