"""`run`: up, train and down in one process, which replaces reclaimed machines and may itself die."""

from __future__ import annotations

import threading
from dataclasses import replace

from trainrig.cluster.select import cluster_named, launch_inventory
from trainrig.context import Context
from trainrig.events import Event, JobStarted
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.loader import cluster_name
from trainrig.inventories.providers import REGISTRY
from trainrig.inventories.schema import Inventory
from trainrig.jobs.claim import approve_run, claim_run
from trainrig.jobs.grid_workload import GridRun
from trainrig.jobs.lifecycle import LaunchOptions, acquire_cluster
from trainrig.jobs.recover import train_with_recovery
from trainrig.jobs.spec import JobOptions
from trainrig.jobs.workload import SingleRun
from trainrig.results.outcome import RunOutcome
from trainrig.results.runs import RunFolder

_REHEARSED_NOTICE_SECONDS = 30


def run(
    context: Context, options: JobOptions, launch: LaunchOptions, reclaim_after: float | None = None
) -> tuple[list[RunFolder], RunOutcome]:
    """Returns the run, or a grid's."""
    inventory = launch_inventory(context)
    if reclaim_after is not None:
        context = _with_rehearsed_reclaim(context, inventory, reclaim_after)
    approved = approve_run(context, inventory, options.without_secrets(inventory), launch.preflight)
    with claim_run(context, approved) as claimed:  # on exit: release the claim
        job = GridRun(claimed) if claimed.claim.grid else SingleRun(claimed)
        if claimed.plan is None and not claimed.keep_claim:
            # An earlier process removed the machines, and died before it could report how the run ended.
            return claimed.runs, job.await_last_attempt(context)
        with acquire_cluster(context, claimed, launch, job.forecast) as cluster:  # on exit: fetch, tear down
            return claimed.runs, train_with_recovery(context, job, cluster)


def _with_rehearsed_reclaim(context: Context, inventory: Inventory, seconds: float) -> Context:
    if not (context.rehearse and REGISTRY[inventory.provider].rents):
        raise TrainrigError("--reclaim-after needs --rehearse and a cloud provider.")
    from trainrig.provision.rehearsal.client import stand_in

    def reclaim() -> None:
        cluster = cluster_named(context, cluster_name(inventory, context.project))
        if cluster and cluster.hosts and (machine := cluster.hosts[0].machine_id):
            context.note("Rehearsal: the cloud gives notice of a reclaim")
            try:
                stand_in().reclaim(machine, notice=_REHEARSED_NOTICE_SECONDS)
            except TrainrigError as error:
                context.warn(str(error))

    timer = threading.Timer(seconds, reclaim)
    timer.daemon = True

    def emit(event: Event) -> None:
        context.emit(event)
        if isinstance(event, JobStarted) and timer.ident is None:
            timer.start()

    return replace(context, emit=emit)
