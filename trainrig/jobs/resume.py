"""Choosing between a new run and `--resume`."""

from __future__ import annotations

from inventories.errors import TrainrigError
from inventories.schema import Inventory
from trainrig.context import Context
from trainrig.jobs.finalise import attach
from trainrig.jobs.follow import FETCH_NOW
from trainrig.jobs.select import find_run_anywhere
from trainrig.jobs.spec import JobOptions, JobSpec, new_spec, resumed_spec
from trainrig.results.record import Status
from trainrig.results.runs import RunFolder


def choose_job(
    context: Context, inventory: Inventory, options: JobOptions
) -> tuple[JobSpec, RunFolder | None]:
    """With `resume`, also the run, with all of its earlier results fetched."""
    if not options.resume:
        return new_spec(context, inventory, options.command, options.label), None
    run = find_run_anywhere(context, options.resume, inventory)
    spec = resumed_spec(context, inventory, run, options)
    if (record := run.read()).attempts and not record.fetched:
        outcome = attach(context, run, FETCH_NOW)
        if outcome.status is Status.RUNNING and not outcome.problems:
            raise TrainrigError(
                f"Run {run.id} is still going.", f"Follow it with `trainrig logs --follow --run {run.id}`."
            )
        for problem in outcome.problems:
            context.warn(f"{problem}\nThe run goes on from what had been fetched before.")
    return spec, run
