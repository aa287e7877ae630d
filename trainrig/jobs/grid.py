"""`--grid`: one run, a trial, for each combination of values."""

from __future__ import annotations

import itertools
import math
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path

from trainrig.context import Context
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.schema import Inventory
from trainrig.jobs.grid_values import split_values
from trainrig.jobs.spec import PARAMETER_NAME, JobOptions, JobSpec, fill, new_spec, resumed_spec, save_spec
from trainrig.results.code import save_code, save_data_versions
from trainrig.results.record import RunRecord, Status
from trainrig.results.runs import RunFolder, create_run, new_run_id
from trainrig.results.stops import withdraw_stop

Values = Mapping[str, Sequence[object]]
FINISHED = (Status.SUCCEEDED, Status.FAILED)
"""A trial that failed by itself is not tried again."""
_MOST_TRIALS = 1000
"""The limit exists because each waiting trial is a process on its host."""


@dataclass(frozen=True)
class Trial:
    run: RunFolder
    spec: JobSpec


def parse_grid(flags: Iterable[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for flag in flags:
        name, values = flag.partition("=")[0], split_values(flag)
        if name in grid:
            raise TrainrigError(f"--grid names '{name}' twice.", "Give all its values at once.")
        grid[name] = values
    return grid


def combinations(grid: Values) -> tuple[dict[str, str], ...]:
    """The last name varies fastest."""
    for name, values in grid.items():
        if not re.fullmatch(PARAMETER_NAME, name):
            raise TrainrigError(f"'{name}' cannot name a grid's values.", "Use letters, digits and _ . -")
        if isinstance(values, str) or not isinstance(values, Sized) or not len(values):
            raise TrainrigError(f"The grid needs a list of values for '{name}'.")
    if not grid:
        raise TrainrigError("The grid is empty.")
    if (count := math.prod(map(len, grid.values()))) > _MOST_TRIALS:
        raise TrainrigError(f"The grid has {count:,} trials.", f"Split it into grids of {_MOST_TRIALS:,}.")
    return tuple(dict(zip(grid, map(str, each), strict=True)) for each in itertools.product(*grid.values()))


def grid_spec(context: Context, inventory: Inventory, options: JobOptions) -> JobSpec:
    """Returns the spec that the trials share, with the first trial's command."""
    return replace(new_spec(context, inventory, options), is_trial=True)


def create_trials(context: Context, spec: JobSpec, options: JobOptions) -> list[Trial]:
    """They share one copy of the code, through links."""
    grid, template = new_run_id(), options.command or spec.inventory.job.command
    width = len(str(len(options.grid)))
    trials: list[Trial] = []
    for number, params in enumerate(options.grid, 1):
        run_id = f"{grid}-{number:0{width}}"
        spec = replace(spec, command=fill(template, params), params=params)
        if trials:
            record = replace(trials[0].run.read(), id=run_id, command=list(spec.command), params=params)
            save_code(run := create_run(context.project, record), spec.workspace.code, trials[0].run)
            save_data_versions(run, spec.workspace.data_versions)
        else:
            run = create_run(context.project, RunRecord(run_id, list(spec.command), grid=grid))
            run, spec = save_spec(context, spec, run, new_code=True)
        trials.append(Trial(run, spec))
    return trials


def resumed_grid_spec(
    context: Context, inventory: Inventory, runs: Sequence[RunFolder], options: JobOptions
) -> JobSpec:
    """Returns the spec for resuming trials, with the grid's own code unless `new_code` is set."""
    if options.resume and options.command:
        raise TrainrigError("Each trial of a grid resumes with its own command.", "Leave the command out.")
    return replace(resumed_spec(context, inventory, runs[0], replace(options, command=())), is_trial=True)


def reopen_trials(
    context: Context, spec: JobSpec, runs: Sequence[RunFolder], new_code: bool, is_resume: bool = True
) -> list[Trial]:
    trials = []
    for run in runs:
        if is_resume:
            withdraw_stop(run)
        record = run.read()
        spec = replace(spec, command=tuple(record.command), params=record.params)
        run, spec = save_spec(context, spec, run, new_code)  # The others copy the first trial's code.
        trials.append(Trial(run, spec))
    return trials


def find_grid(project: Path, name: str | None) -> list[RunFolder]:
    """The trials of the grid with this id, in order. Empty when it is no grid's id."""
    if not name or not re.fullmatch(r"[\w-]+", name := Path(name).name):
        return []
    runs = [RunFolder(path.parent) for path in sorted(project.glob(f"runs/{name}-*/run.json"))]
    return [run for run in runs if (record := run.try_read()) and record.grid == name]


def unfinished(runs: Iterable[RunFolder]) -> list[RunFolder]:
    return [run for run in runs if run.read().status not in FINISHED]


def remove_if_unused(runs: Sequence[RunFolder]) -> None:
    """Once one trial has started, the others are kept for a resume."""
    if all((record := run.try_read()) and record.status is Status.PREPARING for run in runs):
        for run in runs:
            shutil.rmtree(run.folder, ignore_errors=True)
