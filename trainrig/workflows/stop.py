"""`stop`: ask the job to checkpoint and end, then fetch its results."""

from __future__ import annotations

from trainrig.context import Context
from trainrig.inventories.errors import TrainrigError
from trainrig.jobs.finalise import attach
from trainrig.jobs.follow import FETCH_IF_ENDED, STOP_GRACE_SECONDS, FollowOptions
from trainrig.jobs.select import runs_on_hosts, selected_runs
from trainrig.results.outcome import RunOutcome
from trainrig.results.record import RunRecord
from trainrig.results.runs import RunFolder


def stop(context: Context, run: RunFolder, grace: float | None) -> RunOutcome:
    context.note(f"Stopping run {run.id}")
    return attach(context, run, FollowOptions(stop_within=STOP_GRACE_SECONDS if grace is None else grace))


def running_run(context: Context) -> RunFolder | None:
    """The one that is going or waiting. Of a grid, its latest trial."""
    groups = _by_grid(selected_runs(context)) or _by_grid(runs_on_hosts(context))
    if len(groups) > 1:
        # A run that was left alone may have ended long ago.
        going = {
            name: runs
            for name, runs in groups.items()
            if any(attach(context, run, FETCH_IF_ENDED).status.is_active for run, _ in runs)
        }
        if len(going) > 1:
            places = (
                f"{name} on {runs[0][1].cluster or ','.join(runs[0][1].hosts)}"
                for name, runs in going.items()
            )
            raise TrainrigError(
                f"Several runs may be going: {'; '.join(places)}.",
                "Choose one with --run, --name or --hosts.",
            )
        groups = going
    return next((runs[0][0] for runs in groups.values()), None)


def _by_grid(runs: list[tuple[RunFolder, RunRecord]]) -> dict[str, list[tuple[RunFolder, RunRecord]]]:
    groups: dict[str, list[tuple[RunFolder, RunRecord]]] = {}
    for run, record in runs:
        if record.status.is_active:
            groups.setdefault(record.grid or run.id, []).append((run, record))
    return groups
