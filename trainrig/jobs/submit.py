"""Starting one attempt of a run: send the project, set up, restore the output, start the job."""

from __future__ import annotations

import json
import time
from contextlib import suppress

from images.requirements import frameworks
from inventories.errors import TrainrigError
from remote.agent import jobs
from remote.agent.protocol import HostJob, JobStatus
from remote.launchers import Node, assign_ranks, notice_source
from remote.parallel import gather
from remote.session import Session
from remote.sync.push import compare, push
from remote.sync.tree import Tree
from trainrig import __version__
from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.metadata import note_run, read_metadata, stored_ssh_flags
from trainrig.cluster.select import run_hosts
from trainrig.cluster.setup import Stacks
from trainrig.events import JobStarted
from trainrig.jobs.buckets import run_storage
from trainrig.jobs.copying import size_limit
from trainrig.jobs.follow import PEER_GRACE_SECONDS
from trainrig.jobs.keras import keras_variables
from trainrig.jobs.prepare import prepare_hosts
from trainrig.jobs.spec import JobSpec
from trainrig.results import state
from trainrig.results.record import Attempt, Status
from trainrig.results.runs import RunFolder, file_name, unfinished_records
from trainrig.results.tuned import tuned_records


def submit(group: ConnectionGroup, spec: JobSpec, run: RunFolder, setup: bool = True) -> None:
    """The group's facts must have been gathered. The job is detached, so it outlives this process."""
    began, workspace = time.time(), spec.workspace
    stacks = prepare_hosts(group, spec, run, setup)
    attempts = run.read().attempts
    number = attempts[-1].number + 1 if attempts else 1
    host_jobs = _host_jobs(group, spec, run, number, stacks)
    # Another terminal that follows this run waits here, rather than find a job that is not there yet.
    with run.locked("start"):
        names = _record_attempt(group, spec, run, number, stacks, began)
        group.context.emit(JobStarted(run.id, number, names, spec.command))
        try:
            group.each(lambda session: _start(group, session, host_jobs[session], workspace.code))
        except TrainrigError:
            gather(lambda session: session.call_once(jobs.stop, run.id, number, "peer", 0), group.sessions)
            with run.edit() as record:
                state.abort(record)
            raise


def refuse_if_busy(group: ConnectionGroup) -> None:
    for session, job in [*group.jobs(), *_jobs_on_other_hosts(group)]:
        if not job.running:
            continue
        message = f"{session.host.name} is busy with run {job.run}"
        remedy = "Follow it with `trainrig logs --follow`, or end it with `trainrig stop`"
        if job.project not in (group.target.folder, "projects/own"):
            message += (
                f" of the project {job.submitted_from}" if job.submitted_from else " of another project"
            )
            remedy = "Wait for it, or run `trainrig stop` in that project's folder"
        raise TrainrigError(f"{message}, and a cluster runs one job at a time.", f"{remedy}.")


def _jobs_on_other_hosts(group: ConnectionGroup) -> list[tuple[Session, JobStatus]]:
    context, cluster, found = group.context, group.target.cluster, []
    if cluster and len(group.sessions) < len(cluster.hosts):
        for _, record in unfinished_records(context.project):
            if record.cluster_id == cluster.id and record.status is Status.RUNNING:
                with ConnectionGroup(context, run_hosts(context, record)) as others, suppress(TrainrigError):
                    found += [(s, job) for s in others.sessions[:1] for job in others.gather_facts(s).jobs]
    return found


def _start(group: ConnectionGroup, session: Session, job: HostJob, code: Tree) -> None:
    """Another terminal may have pushed since we did, and a run starts in its own code only."""
    while not session.call(jobs.start, job, code.version):
        push(session, group.copy, code, compare(session, group.copy, code))


def _host_jobs(
    group: ConnectionGroup, spec: JobSpec, run: RunFolder, number: int, stacks: Stacks
) -> dict[Session, HostJob]:
    target, cluster, job = group.target, group.target.cluster, spec.inventory.job
    nodes = [Node(session, group.info[session], _slots(group, session, stacks)) for session in group.sessions]
    has_tensorflow = (spec.inventory.stack.tensorflow or "").lower() != "none"
    others = () if has_tensorflow else frameworks(spec.workspace.requirements)
    ranks = assign_ranks(job.launcher, nodes, f"runs/{run.id}/attempt-{number}", others)
    storage = run_storage(spec.inventory, target.region, run.id)
    env = {"TRAINRIG_RUN": run.id, "TRAINRIG_ATTEMPT": str(number)}
    if storage:
        env["TRAINRIG_STORAGE"] = storage.url
    if tuned := tuned_records(target.project):
        env["TRAINRIG_TUNED"] = json.dumps(tuned)
    env |= keras_variables(spec, target.project)
    if target.rehearsal:
        env["TRAINRIG_SAMPLE_DATA"] = "1"
    lifetime = cluster.deadline - cluster.launched_at if cluster and cluster.deadline else 0
    return {
        session: HostJob(
            run=run.id,
            attempt=number,
            project=target.folder,
            command=list(spec.command),
            rank=rank.rank,
            host=file_name(session.host.name),
            env={**env, **_paid_devices(session), **rank.env, **job.env},
            secrets=dict(spec.workspace.secrets),
            rented=target.rented and bool(session.host.machine_id),
            grace=PEER_GRACE_SECONDS,
            deadline_margin=min(600, max(10, lifetime / 10)),
            peers=rank.peers,
            mpi=rank.mpi,
            storage=storage,
            notice=notice_source(cluster.inventory.provider) if cluster else None,
            submitted_from=str(target.project),
            terminal=None if rank.rank else spec.terminal,
            left_out=[*job.data, *job.scratch],
            size_limit=size_limit(),
        )
        for session, rank in zip(group.sessions, ranks, strict=True)
    }


def _paid_devices(session: Session) -> dict[str, str]:
    """Also without set-up, the trainer refuses to use the CPU of a machine that was rented for its card."""
    if (paid := session.host.accelerator) is None or session.host.user_space:
        return {}
    return {"TRAINRIG_ACCELERATOR": paid.kind, "TRAINRIG_ACCELERATOR_COUNT": str(paid.count)}


def _slots(group: ConnectionGroup, session: Session, stacks: Stacks) -> int:
    if session.host.user_space:
        return 1
    if stack := stacks.get(session):
        if stack.accelerator:
            return stack.accelerator.count
        if "tensorflow" in stack.versions:
            return 1
    return len(group.info[session].facts.gpus) or 1


def _record_attempt(
    group: ConnectionGroup, spec: JobSpec, run: RunFolder, number: int, stacks: Stacks, began: float
) -> tuple[str, ...]:
    target, cluster = group.target, group.target.cluster
    names, machines = [host.name for host in target.hosts], [host.machine_id for host in target.hosts]
    offsets = {name: run.log_size(name) for name in names}
    storage, stack = run_storage(spec.inventory, target.region, run.id), stacks.get(group.sessions[0])
    with run.edit() as record:
        if record.status is Status.RUNNING and record.attempts[-1].number < number:
            state.abandon(record)  # It is being resumed elsewhere, because its hosts do not answer.
        state.start(record, Attempt(number, names, machines, time.time(), offsets))
        record.runs_on(cluster)
        record.storage, record.ssh = storage.to_record() if storage else None, stored_ssh_flags(target.ssh)
        record.stack = stack.label if stack else ""
        record.versions = {**(stack.versions if stack else {}), "trainrig": __version__}
        if cluster:
            note_run(cluster, run.id)
            metadata = read_metadata(cluster)
            record.inventory_file = metadata.inventory or None
            record.overrides = {**metadata.overrides, **group.context.overrides}
            rented = record.managed and record.managed.owns(cluster)
            record.paying_since.setdefault(cluster.id, 0 if rented else began + cluster.clock_offset)
    run.make_latest()
    return tuple(names)
