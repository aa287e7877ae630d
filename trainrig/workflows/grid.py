"""`train --grid`, and `logs` and `stop` for a whole grid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.select import cluster_with_id, current_inventory, find_hosts, run_hosts
from trainrig.cluster.workspace import confirm_large_upload
from trainrig.context import Context
from trainrig.formats import counted
from trainrig.inventories.errors import TrainrigError
from trainrig.jobs.finalise import detach_grid, detach_on_interrupt
from trainrig.jobs.follow import STOP_GRACE_SECONDS
from trainrig.jobs.grid import (
    call_off,
    create_trials,
    find_grid,
    grid_spec,
    remove_if_unused,
    reopen_trials,
    resumed_grid_spec,
    unfinished,
)
from trainrig.jobs.resume import trials_to_resume
from trainrig.jobs.spec import JobOptions
from trainrig.jobs.spread import Spread
from trainrig.remote.parallel import raise_failures
from trainrig.results.runs import RunFolder


def train_grid(context: Context, options: JobOptions) -> list[RunFolder]:
    target = find_hosts(context, or_last_used=bool(options.resume))
    inventory, context = current_inventory(context, target), replace(context, rehearse=target.rehearsal)
    earlier, options = find_grid(context.project, options.resume), options.without_secrets(inventory)
    if options.resume and not earlier:
        raise TrainrigError(f"There is no grid '{options.resume}'.", "`trainrig runs` lists what there is.")
    resumed = trials_to_resume(context, earlier) if options.resume else []
    spec = (
        resumed_grid_spec(context, inventory, resumed, options)
        if resumed
        else grid_spec(context, inventory, options)
    )
    with ConnectionGroup(context, target) as group:
        group.gather_all_facts()
        confirm_large_upload(context, spec.workspace.code, group)
        if resumed:
            trials = reopen_trials(context, spec, resumed, options.new_code)
        else:
            trials = create_trials(context, spec, options)
        runs = earlier or [trial.run for trial in trials]
        context.note(f"Grid {runs[0].read().grid}: {counted(len(trials), 'trial')}")
        spread = Spread(group, [trial.run for trial in trials])
        try:
            with detach_on_interrupt(context, *runs, grid=True):
                spread.deal(trials, options.queue, options.setup)
                spread.follow(options.wait)
        finally:
            remove_if_unused(runs)
    _finish(context, runs, spread.problems)
    return runs


def follow_grid(context: Context, runs: Sequence[RunFolder], stop: bool, grace: float | None = None) -> None:
    """Until each trial that is under way has ended and is fetched."""
    for run in unfinished(runs) if stop else ():
        call_off(run)
    records = [record for run in runs if (record := run.read()).status.is_active]
    problems: list[TrainrigError] = []
    for cluster_id in dict.fromkeys(record.cluster_id for record in records):
        here = [record for record in records if record.cluster_id == cluster_id]
        target, cluster = run_hosts(context, here[0]), cluster_with_id(cluster_id)
        places = {tuple(record.hosts): record for record in here}.values()
        hosts = [
            *(cluster.hosts if cluster else ()),
            *(h for r in places for h in run_hosts(context, r).hosts),
        ]
        target = replace(target, hosts=tuple({host.name: host for host in hosts}.values()))
        with ConnectionGroup(context, target) as group, detach_on_interrupt(context, *runs, grid=True):
            spread = Spread(group, [run for run in runs if run.read().cluster_id == cluster_id])
            if stop:
                spread.stop("user", STOP_GRACE_SECONDS if grace is None else grace)
            spread.follow()
        problems += spread.problems
    _finish(context, runs, problems)


def _finish(context: Context, runs: Sequence[RunFolder], problems: Sequence[TrainrigError]) -> None:
    detach_grid(context, runs)
    raise_failures(problems)
