"""`train --grid`, and `logs` and `stop` for a whole grid."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from inventories.errors import TrainrigError
from remote.parallel import raise_failures
from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.select import cluster_with_id, current_inventory, find_hosts, run_hosts
from trainrig.cluster.workspace import confirm_large_upload
from trainrig.context import Context
from trainrig.events import GridDetached
from trainrig.formats import counted
from trainrig.jobs.follow import STOP_GRACE_SECONDS
from trainrig.jobs.grid import create_trials, find_grid, grid_spec, reopen_trials
from trainrig.jobs.lanes import Lanes
from trainrig.jobs.resume import trials_to_resume
from trainrig.jobs.spec import JobOptions
from trainrig.results.runs import RunFolder


def train_grid(context: Context, options: JobOptions) -> list[RunFolder]:
    target = find_hosts(context, or_last_used=bool(options.resume))
    inventory, context = current_inventory(context, target), replace(context, rehearse=target.rehearsal)
    runs, trials = find_grid(context.project, options.resume), []
    if options.resume:
        trials = reopen_trials(context, inventory, trials_to_resume(context, options.resume), options)
    spec = trials[0].spec if trials else grid_spec(context, inventory, options)
    with ConnectionGroup(context, target) as group:
        group.gather_all_facts()
        confirm_large_upload(context, spec.workspace.code, group)
        trials = trials or create_trials(context, spec, options)
        runs = runs or [trial.run for trial in trials]
        context.note(f"Grid {runs[0].read().grid}: {counted(len(trials), 'trial')}")
        lanes = Lanes(group, [trial.run for trial in trials])
        try:
            with _detach_on_interrupt(context, runs):
                lanes.spread(trials, options.setup)
                lanes.follow(options.wait)
        finally:
            if not any(run.read().attempts for run in runs):
                for run in runs:
                    run.remove_if_unused()
    _finish(context, runs, lanes.problems)
    return runs


def follow_grid(context: Context, runs: Sequence[RunFolder], stop: bool, grace: float | None = None) -> None:
    """Until each trial that is under way has ended and is fetched."""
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
        with ConnectionGroup(context, target) as group, _detach_on_interrupt(context, runs):
            lanes = Lanes(group, [run for run in runs if run.read().cluster_id == cluster_id])
            if stop:
                lanes.stop("user", STOP_GRACE_SECONDS if grace is None else grace)
            lanes.follow()
        problems += lanes.problems
    _finish(context, runs, problems)


def _finish(context: Context, runs: Sequence[RunFolder], problems: Sequence[TrainrigError]) -> None:
    _say_if_detached(context, runs)
    raise_failures(problems)


@contextmanager
def _detach_on_interrupt(context: Context, runs: Sequence[RunFolder]) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        _say_if_detached(context, runs)
        raise


def _say_if_detached(context: Context, runs: Sequence[RunFolder]) -> None:
    if going := next((run for run in runs if run.is_running()), None):
        context.emit(GridDetached(tuple(runs), cluster_with_id(going.read().cluster_id)))
