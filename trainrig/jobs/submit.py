"""Starting one attempt of a run on its hosts, or putting it in their queues."""

from __future__ import annotations

import shlex
import time

from trainrig import __version__
from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.metadata import note_run, read_metadata, stored_ssh_flags
from trainrig.cluster.secrets import without_secrets
from trainrig.cluster.setup import Stacks
from trainrig.errors import Busy
from trainrig.events import JobQueued, JobStarted
from trainrig.inventories.errors import TrainrigError
from trainrig.jobs.buckets import run_storage
from trainrig.jobs.devices import share_of_host
from trainrig.jobs.host_jobs import card_requests, host_jobs
from trainrig.jobs.spec import JobSpec
from trainrig.remote.agent import jobs, tasks
from trainrig.remote.agent.protocol import Fingerprint, HostJob, TaskState
from trainrig.remote.launchers import lock_order
from trainrig.remote.parallel import gather
from trainrig.remote.session import Session
from trainrig.remote.sync.push import compare, push
from trainrig.remote.sync.tree import Tree
from trainrig.results import state
from trainrig.results.curves import note_resume
from trainrig.results.record import Attempt
from trainrig.results.runs import RunFolder
from trainrig.results.secrets import read_fingerprints, save_fingerprints

_WAIT_HERE = "Pass --queue to wait your turn"


def submit(
    group: ConnectionGroup, spec: JobSpec, run: RunFolder, stacks: Stacks, began: float, data_of: str
) -> Attempt:
    """Hands the job to prepared hosts, where it outlives this process. The caller holds the `start` lock."""
    waits_for = "" if spec.is_trial else _reserve(group, spec)
    parts = host_jobs(group, spec, run.read(), stacks, data_of, _fingerprints(spec, run))
    attempt = _record_attempt(group, spec, run, parts, stacks, began)
    hosts = tuple(attempt.hosts)
    group.context.emit(
        JobQueued(run.id, hosts, spec.command, waits_for)
        if attempt.waiting
        else JobStarted(run.id, attempt.number, hosts, spec.command)
    )
    try:
        group.each(lambda session: _start(group, session, parts[session], spec.workspace.code))
    except TrainrigError:
        gather(lambda s: s.call_once(jobs.stop, run.id, attempt.number, "peer", 0), group.sessions)
        with run.edit() as record:
            state.abort(record)
        raise
    if attempt.waiting and not (waits_for or spec.is_trial):
        group.each(lambda session: _await_beginning(group, session, run, attempt))
    return attempt


def note_begun(group: ConnectionGroup, run: RunFolder, number: int, host: str, task: TaskState) -> None:
    """Records that a queued attempt has begun, if it has, and on which of this host's cards."""
    if task.waiting or task.state == "absent":
        return
    with run.edit() as record:
        if (attempt := record.attempts[-1]).number != number:
            return
        if task.cards is not None:
            attempt.devices[host] = task.cards
        if not attempt.waiting:
            return
        state.begin(record, time.time() - task.started_ago)
    group.context.emit(JobStarted(run.id, number, tuple(attempt.hosts), tuple(record.command), task.cards))


def refuse_if_busy(group: ConnectionGroup, may_queue: bool = False) -> None:
    """Raises Busy if a host runs a job, because the caller needs whole hosts."""
    for session, job in sorted(group.jobs(), key=lambda pair: pair[1].task.waiting):
        if not job.running:
            continue
        message = f"{session.host.name} is busy with run {job.run}"
        remedy = f"end it with `{shlex.join(['trainrig', 'stop', '--run', job.run])}`"
        if job.project not in (group.target.folder, "projects/own"):
            message += (
                f" of the project {job.submitted_from}" if job.submitted_from else " of another project"
            )
            remedy = "run `trainrig stop` in that project's folder"
        wait = _WAIT_HERE if may_queue else "Wait for it"
        share = ", --devices to take other cards" if may_queue and job.task.cards else ""
        raise Busy(f"{message}.", f"{wait}{share}, or {remedy}.")


def _fingerprints(spec: JobSpec, run: RunFolder) -> list[Fingerprint]:
    """Adds those of this attempt's secrets to the run's, and returns them all."""
    known = read_fingerprints(run)
    if spec.workspace.secrets:
        from trainrig.remote.agent.fingerprints import fingerprints_of

        save_fingerprints(run, known := fingerprints_of(spec.workspace.secrets.values(), known))
    return known


def _reserve(group: ConnectionGroup, spec: JobSpec) -> str:
    """Returns what the job will wait for, if anything. Two jobs get the same order in every queue."""
    requests, reasons = card_requests(group, spec), []
    in_order = sorted(group.sessions, key=lambda session: lock_order(session, group.info[session]))
    # Of jobs that race for the same whole hosts, the one that gets the first gets them all.
    for session in in_order if spec.may_wait else in_order[:1]:
        if reason := session.call(jobs.reserve, requests[session], may_wait=spec.queue):
            if not spec.queue:
                raise Busy(f"{session.host.name} is busy: {reason}.", f"{_WAIT_HERE}.")
            reasons.append(f"{session.host.name} is busy: {reason}")
    return next(iter(reasons), "")


def _await_beginning(group: ConnectionGroup, session: Session, run: RunFolder, attempt: Attempt) -> None:
    """Waits briefly, so that a command that detaches does not leave a running job on record as queued."""
    task = attempt.task(run.id)
    found = session.call(tasks.await_change, {task: TaskState("running", waiting=True)}, wait=2)
    note_begun(group, run, attempt.number, session.host.name, found[task])


def _start(group: ConnectionGroup, session: Session, job: HostJob, code: Tree) -> None:
    """Another terminal may have pushed since we did, and a run starts in its own code only."""
    while not session.call(jobs.start, job, code.version):
        push(session, group.copy, code, compare(session, group.copy, code))


def _record_attempt(
    group: ConnectionGroup,
    spec: JobSpec,
    run: RunFolder,
    parts: dict[Session, HostJob],
    stacks: Stacks,
    began: float,
) -> Attempt:
    target, cluster, hosts = group.target, group.target.cluster, [session.host for session in parts]
    offsets = {host.name: run.log_size(host.name) for host in hosts}
    number, machines = parts[group.sessions[0]].attempt, [host.machine_id for host in hosts]
    attempt = Attempt(number, list(offsets), machines, time.time(), offsets, waiting=spec.may_wait)
    if cluster and (spec.may_wait or len(hosts) < len(cluster.hosts)):
        ours = [(s, job.cards) for s, job in parts.items() if job.cards and s.host.machine_id]
        count = cluster.inventory.machines.count if target.rented else len(cluster.serving)
        all_hosts = len(cluster.hosts) * count / len(cluster.serving)
        attempt.share = sum(share_of_host(group, *pair) for pair in ours) / all_hosts
    storage, stack = run_storage(spec.inventory, target.region, run.id), stacks.get(group.sessions[0])
    with run.edit() as record:
        if record.status.is_active and record.attempts[-1].number < number:
            state.abandon(record)  # It is being resumed elsewhere, because its hosts do not answer.
        note_resume(run, record)
        state.start(record, attempt)
        record.runs_on(cluster)
        record.storage, record.ssh = storage.to_record() if storage else None, stored_ssh_flags(target.ssh)
        record.stack = stack.label if stack else ""
        record.versions = {**(stack.versions if stack else {}), "trainrig": __version__}
        if cluster:
            note_run(cluster, run.id)
            metadata = read_metadata(cluster)
            record.inventory_file = metadata.inventory or None
            overrides = {**metadata.overrides, **group.context.overrides}
            record.overrides = without_secrets(without_secrets(overrides, cluster.inventory), spec.inventory)
            rented = record.managed and record.managed.owns(cluster)
            if rented and not spec.is_trial:
                attempt.share = None
            record.paying_since.setdefault(cluster.id, 0 if rented else began + cluster.clock_offset)
    run.make_latest()
    return attempt
