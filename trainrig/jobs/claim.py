"""Choosing what `run` will do, and the claim by which the same command takes it up again after a crash."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from inventories.errors import TrainrigError
from inventories.loader import cluster_name
from inventories.providers import REGISTRY
from inventories.schema import Inventory
from provision import ledger
from provision.cluster import Cluster
from trainrig.cluster.plan import LaunchPlan
from trainrig.cluster.select import cluster_named
from trainrig.cluster.workspace import confirm_large_upload
from trainrig.context import Context
from trainrig.jobs.preflight import approve_launch
from trainrig.jobs.resume import choose_job
from trainrig.jobs.spec import JobOptions, JobSpec, new_spec, resumed_spec, save_spec
from trainrig.results.record import Claim, Status
from trainrig.results.runs import RunFolder, find_run, unfinished_records


@dataclass(frozen=True)
class ApprovedRun:
    """What the user has agreed to. Nothing of it is on disk yet."""

    spec: JobSpec
    options: JobOptions
    earlier: RunFolder | None
    """The run to resume, or the interrupted one."""
    interrupted: bool
    plan: LaunchPlan | None
    """Unset when the interrupted run needs no launch."""


@dataclass
class ClaimedRun:
    spec: JobSpec
    options: JobOptions
    run: RunFolder
    claim: Claim
    plan: LaunchPlan | None
    keep_claim: bool
    """Set while its machines or its job are unfinished, so that the claim outlives this process."""


def approve_run(context: Context, inventory: Inventory, options: JobOptions, preflight: bool) -> ApprovedRun:
    """Checks the project, plans and asks. An interrupted run of the same command is continued instead."""
    name = cluster_name(inventory, context.project)
    for damaged in ledger.scan(context.project).damaged:
        if damaged.name == name:
            raise damaged.error
    cluster = cluster_named(context, name)
    earlier: RunFolder | None
    if interrupted := _interrupted_run(context, inventory, cluster, options):
        spec, earlier = _interrupted_spec(context, inventory, interrupted, options), interrupted
        if cluster is None:
            needs_launch = not interrupted.read().started_under_claim
        else:
            needs_launch = cluster.phase == "launching" and not cluster.is_relaunch
        if not needs_launch:
            return ApprovedRun(spec, options, interrupted, interrupted=True, plan=None)
    else:
        spec, earlier = choose_job(context, inventory, options)
    plan = approve_launch(context, spec.workspace, spec.command, preflight, needs_data=True)
    if cluster is None:
        confirm_large_upload(context, spec.workspace.code)
    return ApprovedRun(spec, options, earlier, bool(interrupted), plan)


@contextmanager
def claim_run(context: Context, approved: ApprovedRun) -> Iterator[ClaimedRun]:
    """The claim is on disk before anything is rented. On exit it is released, unless `keep_claim`."""
    earlier, options = approved.earlier, approved.options
    name = cluster_name(approved.spec.inventory, context.project)
    with ExitStack() as locks:
        if earlier:
            locks.enter_context(_only_controller(earlier))
        new_code = not earlier.read().attempts if earlier and approved.interrupted else options.new_code
        run, spec = save_spec(context, approved.spec, earlier, new_code)
        if not earlier:
            locks.enter_context(_only_controller(run))
        cluster = cluster_named(context, name)
        claim = _write_claim(run, name, cluster, keep_earlier=approved.interrupted)
        job = ClaimedRun(spec, options, run, claim, approved.plan, approved.interrupted and bool(cluster))
        try:
            yield job
        finally:
            if not job.keep_claim:
                _release_claim(run)


def drop_claims(project: Path, name: str) -> None:
    """Those that dead processes hold on a cluster of this name, and that must not pass to a new one."""
    for run, record in unfinished_records(project):
        if record.managed and record.managed.cluster == name:
            with run.locked("controller", wait=False) as is_dead:
                if is_dead:
                    _release_claim(run)


@contextmanager
def _only_controller(run: RunFolder) -> Iterator[None]:
    with run.locked("controller", wait=False) as obtained:
        if not obtained:
            raise TrainrigError(f"Another process is running {run.id}.", "Follow it with `logs --follow`.")
        yield


def _interrupted_run(
    context: Context, inventory: Inventory, cluster: Cluster | None, options: JobOptions
) -> RunFolder | None:
    """The run of an earlier `run` command that did not get to release this cluster."""
    name = cluster_name(inventory, context.project)
    rehearses = context.rehearse and REGISTRY[inventory.provider].rents
    for run, record in unfinished_records(context.project):
        if not record.managed or record.managed.cluster != name:
            continue
        named = not options.resume or find_run(context.project, options.resume) == run
        if options.resume and named and record.status in (Status.STOPPED, Status.FAILED):
            return None  # The user wants another attempt.
        command = options.command or (record.command if options.resume else inventory.job.command)
        same = named and (list(command) == record.command or not record.attempts)
        if same and (cluster is None or cluster.rehearsal == rehearses):
            return run
        if cluster:
            raise TrainrigError(
                f"Run {run.id} is unfinished on {name}, and was started with another command.",
                "Repeat that one to take it up, or end it with `trainrig down`.",
            )
        with _only_controller(run):
            _release_claim(run)
    return None


def _interrupted_spec(context: Context, inventory: Inventory, run: RunFolder, options: JobOptions) -> JobSpec:
    """A run that never started is bound to nothing, so it takes the project as it is now."""
    with _only_controller(run):
        context.note(f"Taking up run {run.id}")
    if not (record := run.read()).attempts:
        return new_spec(context, inventory, options)
    if record.status in (Status.SUCCEEDED, Status.FAILED, Status.STOPPED) and record.started_under_claim:
        context.warn("It has already ended, so this only finishes up. Repeat the command for a new run.")
    return resumed_spec(context, inventory, run, replace(options, new_code=False))


def _write_claim(run: RunFolder, name: str, cluster: Cluster | None, keep_earlier: bool) -> Claim:
    with run.edit() as record:
        claim = record.managed if record.managed and record.managed.cluster == name else None
        if not (claim and keep_earlier):
            was_up = cluster.id if cluster and cluster.phase == "up" else None
            claim = record.managed = Claim(name, claim.was_up if claim else was_up, len(record.attempts))
    return claim


def _release_claim(run: RunFolder) -> None:
    if run.try_read():
        with suppress(TrainrigError), run.edit() as record:
            record.managed = None
        run.remove_if_unused()
