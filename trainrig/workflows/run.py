"""`run`: up, train and down in one process, which replaces reclaimed machines and may itself die."""

from __future__ import annotations

import threading
from dataclasses import replace

from trainrig.cluster.select import (
    cluster_hosts,
    cluster_named,
    launch_inventory,
    warn_of_changed_machines,
)
from trainrig.context import Context
from trainrig.control.clusters import (
    LaunchOptions,
    delete_unused,
    keep,
    only_controller,
    open_planned,
    release,
    release_after_error,
    remember_flags,
)
from trainrig.control.commands import FollowOptions, attach, detach, drive, outcome_of, raise_problems
from trainrig.control.following_work import Streaming
from trainrig.control.model import Spec, Status
from trainrig.control.work import hosts_of
from trainrig.control.world import Job
from trainrig.events import Event, JobStarted, RunResumable
from trainrig.formats import short_path
from trainrig.handover.handing import dismiss, hand_over, prepare_controller
from trainrig.handover.link import refresh
from trainrig.handover.reports import runs_of
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.loader import cluster_name
from trainrig.inventories.providers import REGISTRY
from trainrig.inventories.schema import Inventory
from trainrig.jobs.grid import Trial, unfinished
from trainrig.jobs.spec import JobOptions, fill
from trainrig.provision import ledger
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import GoingDown, HandedOver
from trainrig.provision.facts import Replanned
from trainrig.provision.launching import adopt_plan
from trainrig.results.outcome import RunOutcome
from trainrig.results.record import Status as RunStatus
from trainrig.results.runs import RunFolder
from trainrig.results.state import ENDED
from trainrig.workflows.claim import ApprovedRun, ClaimedRun, approve_run, claim_run, interrupted_spec
from trainrig.workflows.down import take_down
from trainrig.workflows.grid import follow_grid
from trainrig.workflows.unrecorded import fetch_unrecorded

_CUT_SHORT = ENDED - {RunStatus.SUCCEEDED}
_REHEARSED_NOTICE_SECONDS = 30


def run(context: Context, options: JobOptions, launch: LaunchOptions) -> tuple[list[RunFolder], RunOutcome]:
    """Returns the single run or the grid's trials, and how the first of them ended."""
    inventory = launch_inventory(context)
    if launch.reclaim_after is not None and not (context.rehearse and REGISTRY[inventory.provider].rents):
        raise TrainrigError("--reclaim-after needs --rehearse and a cloud provider.")
    if cluster := cluster_named(context, cluster_name(inventory, context.project)):
        _settle_with_controller(context, cluster, options)
    options = options.without_secrets(inventory)
    if not cluster and (same := _same_runs(fetch_unrecorded(context), inventory, options)):
        if not unfinished(same):
            context.warn("It has already ended, so this only fetches it. Repeat the command for a new run.")
            return same, RunOutcome.of(same[0].read())
        resume = same[0].read().grid if options.grid else same[0].id
        options = replace(options, resume=resume, command=(), grid=(), params={})
    approved = approve_run(context, inventory, options, launch)
    return _carry_out(context, approved, launch)


def _same_runs(runs: list[RunFolder], inventory: Inventory, options: JobOptions) -> list[RunFolder]:
    """Returns the last of the runs, with its grid, if this very command began it."""
    if not runs or options.resume:
        return []
    last = [run for run in runs if run.read().grid == runs[-1].read().grid] if options.grid else runs[-1:]
    template = options.command or inventory.job.command
    commands = [list(fill(template, params)) for params in options.grid or [options.params]]
    return last if commands == [run.read().command for run in last] else []


def take_up(context: Context, cluster: Cluster, runs: list[RunFolder], launch: LaunchOptions) -> None:
    """Goes on with runs that were handed to this controller, as their own command would after a crash."""
    options = JobOptions(resume=claim.grid if (claim := runs[0].read().managed) else None)
    spec = interrupted_spec(context, cluster.inventory, runs, options)
    if launch.reclaim_after is not None:
        _rehearsed_reclaim(context, cluster.name, launch.reclaim_after).start()
    _carry_out(
        context,
        ApprovedRun(spec, options, runs, interrupted=True, plan=None),
        replace(launch, reclaim_after=None),
    )


def _settle_with_controller(context: Context, cluster: Cluster, options: JobOptions) -> None:
    """A run that a controller has is left to it. Only a resume goes on without one that does not answer."""
    controller, found = cluster.controller, refresh(context, cluster)
    if found.cluster.is_handed_over and not found.silence:
        raise HandedOver(cluster.name)
    if controller and found.cluster.is_handed_over and not options.resume:
        name = runs_of(cluster)[0].read().grid if len(controller.runs) > 1 else controller.runs[0]
        raise TrainrigError(
            f"A controller that does not answer is in charge of {cluster.name}.",
            f"Go on from the bucket with `run --resume {name}`, or end it with `trainrig down`.",
        )
    is_spent = found.cluster.has_had_machines and not found.cluster.serving
    if options.resume and (found.cluster.is_handed_over or (controller and is_spent)):
        take_down(context, found.cluster, discard=False)


def _carry_out(
    context: Context, approved: ApprovedRun, launch: LaunchOptions
) -> tuple[list[RunFolder], RunOutcome]:
    with claim_run(context, approved) as claimed:  # on exit: release the claim
        if claimed.plan is None and not claimed.keep_claim:
            return claimed.runs, _follow_without_machines(context, claimed)
        cluster = _open(context, claimed)
        if launch.reclaim_after is not None and not claimed.handing:
            context = _with_rehearsed_reclaim(context, cluster.name, launch.reclaim_after)
        with only_controller(cluster):
            return claimed.runs, _control(context, claimed, cluster, launch)


def _follow_without_machines(context: Context, claimed: ClaimedRun) -> RunOutcome:
    """Reports the end of a run whose earlier process removed the machines and then died."""
    if claimed.claim.grid:
        follow_grid(context, claimed.runs)
    elif not claimed.run.read().fetched:
        return attach(context, claimed.run, FollowOptions())
    return RunOutcome.of(claimed.run.read())


def _open(context: Context, claimed: ClaimedRun) -> Cluster:
    if claimed.plan:
        return open_planned(context, claimed.plan)
    if (cluster := cluster_named(context, claimed.claim.cluster)) is None:
        raise GoingDown(claimed.claim.cluster)
    warn_of_changed_machines(context, cluster, claimed.spec.inventory)
    if cluster.relaunch_limit_is_set is None and not cluster.is_going_down:
        # A record of format 1 holds the default limit as if the user had set it. Their inventory tells.
        limits, stored = claimed.spec.inventory.limits, cluster.inventory
        is_set = "relaunches" in limits.model_fields_set or limits.relaunches != stored.limits.relaunches
        cluster = ledger.record(cluster, Replanned(stored, is_set, cluster.worst_case))
    return cluster


def _control(context: Context, claimed: ClaimedRun, cluster: Cluster, options: LaunchOptions) -> RunOutcome:
    """Trains through reclaims, and then releases the cluster, after an error too."""
    is_grid, owns, status = bool(claimed.claim.grid), claimed.claim.owns(cluster), Status()
    # The user's yes was to this run, and not to stopping another.
    flags, context, claimed.keep_claim = context, replace(context, yes=False), True
    try:
        if claimed.plan:
            cluster = cluster if cluster.phase == "up" else adopt_plan(cluster, claimed.plan)
            remember_flags(flags, cluster)
        if claimed.handing:
            cluster = prepare_controller(flags, cluster, claimed.handing, claimed.spec.workspace)
        trials = _releasing(claimed.trials, options.keep) if owns else claimed.trials
        job = Job(trials, streaming=Streaming(None if is_grid else claimed.run.id))
        spec, offers = _spec(claimed, cluster, options), claimed.plan.offers if claimed.plan else ()
        drive(context, cluster_hosts(context, cluster), spec, job, status, offers)
        if is_grid:
            raise_problems(status)
        outcome, has_failed = outcome_of(status, claimed.run), claimed.has_failed()
    except BaseException as error:
        _clean_up(context, claimed, cluster, options, status, error)
        raise
    if claimed.handing and not claimed.is_running():
        dismiss(context, cluster)
    try:
        if claimed.is_running() and not claimed.options.wait:
            delete_unused(context, cluster)
            if claimed.handing:
                hand_over(context, cluster, claimed, keep=options.keep, reclaim_after=options.reclaim_after)
            detach(context, *claimed.runs, grid=is_grid)
        elif not owns or (has_failed and options.keep):
            delete_unused(context, cluster)
            keep(context, cluster, requested=owns)
        else:
            release(context, cluster, wait=True)
    except TrainrigError as error:
        where = f"Run {claimed.run.id} ({outcome.status}) is in {short_path(claimed.run.folder)}"
        if is_grid:
            where = f"The trials of grid {claimed.claim.grid} are in {short_path(claimed.run.folder.parent)}"
        error.message = f"{where}.\n{error.message}"
        raise
    claimed.keep_claim = claimed.is_running()
    return outcome


def _releasing(trials: list[Trial], keep: bool) -> list[Trial]:
    """Returns them with leave to end their machines, in case this process does not live to do so."""
    return [Trial(t.run, replace(t.spec, releases="unless failed" if keep else "always")) for t in trials]


def _spec(claimed: ClaimedRun, cluster: Cluster, options: LaunchOptions) -> Spec:
    claims = {trial.run.id: trial.run.read().managed or claimed.claim for trial in claimed.trials}
    return Spec(
        runs={run.id: claims[run.id].first_attempt if run.id in claims else None for run in claimed.runs},
        until="ended" if claimed.options.wait else "started",
        rents=True,
        owns=claimed.claim.owns(cluster),
        keeps=options.keep,
        waits_until=options.waits_until(cluster),
        is_grid=bool(claimed.claim.grid),
        one_machine_each=bool(claimed.run.read().grid),
        fetches_running=False,
    )


def _clean_up(
    context: Context,
    claimed: ClaimedRun,
    cluster: Cluster,
    options: LaunchOptions,
    status: Status,
    error: BaseException,
) -> None:
    """Ctrl-C leaves a started job running. Any other error releases the cluster."""
    if context.is_controller and not isinstance(error, TrainrigError):
        return  # It is a crash, after which the controller starts again.
    if claimed.handing and not isinstance(error, KeyboardInterrupt):
        dismiss(context, cluster)
    is_released = True
    if isinstance(error, KeyboardInterrupt) and claimed.is_running():
        if RunStatus.MOVED in map(status.vacating.get, hosts_of(*(status.cluster or cluster).serving)):
            context.warn(
                "The job was told to checkpoint and stop for a move, so it does not go on by itself, and its "
                "machines still bill.\nRepeat the command to carry on, or end it with `trainrig down`."
            )
        detach(context, *claimed.runs, grid=bool(claimed.claim.grid))
        delete_unused(context, cluster)
    elif claimed.claim.owns(cluster):
        if options.keep:
            delete_unused(context, cluster)
        is_released = release_after_error(context, cluster, error, options.keep)
    else:
        delete_unused(context, cluster)
        keep(context, cluster, requested=False)
    claimed.keep_claim = not is_released or claimed.is_running()
    cut_short = (run for run in claimed.runs if (record := run.try_read()) and record.status in _CUT_SHORT)
    if not claimed.keep_claim and (run := next(cut_short, None)):
        context.emit(RunResumable(run, claimed.claim.grid))


def _rehearsed_reclaim(context: Context, name: str, seconds: float) -> threading.Timer:
    from trainrig.provision.rehearsal.client import stand_in

    def reclaim() -> None:
        cluster = cluster_named(context, name)
        if cluster and cluster.hosts and (machine := cluster.hosts[0].machine_id):
            context.note("Rehearsal: the cloud gives notice of a reclaim")
            try:
                stand_in().reclaim(machine, notice=_REHEARSED_NOTICE_SECONDS)
            except TrainrigError as error:
                context.warn(str(error))

    timer = threading.Timer(seconds, reclaim)
    timer.daemon = True
    return timer


def _with_rehearsed_reclaim(context: Context, name: str, seconds: float) -> Context:
    timer = _rehearsed_reclaim(context, name, seconds)

    def emit(event: Event) -> None:
        context.emit(event)
        if isinstance(event, JobStarted) and timer.ident is None:
            timer.start()

    return replace(context, emit=emit)
