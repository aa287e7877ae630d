"""How much work a command's runs have left, and whether they resume."""

from __future__ import annotations

import heapq
import math
import time
from collections.abc import Sequence

from trainrig.cluster.outlook import Forecast
from trainrig.control.model import Status
from trainrig.jobs.grid import FINISHED, Trial
from trainrig.jobs.pace import Pace
from trainrig.jobs.spec import is_trainer
from trainrig.results.record import RunRecord
from trainrig.results.record import Status as RunStatus
from trainrig.results.runs import run_folder


class Forecaster:
    """A single run tells its own pace. A grid's is judged by its finished trials."""

    def __init__(self, trials: Sequence[Trial], is_grid: bool) -> None:
        self._trials = trials
        self._pace = None if is_grid else Pace(trials[0].run, trials[0].spec)
        self._at_once = 1
        """The most trials that were seen to run side by side."""

    def begin_attempt(self) -> None:
        if self._pace:
            self._pace.begin_attempt()

    def first_step_at(self, status: Status) -> float | None:
        """Returns when the running attempt took its first step, or its start if it reports none."""
        if self._pace and self._pace.reports_progress():
            return self._pace.first_step_at()
        starts = (r.attempts[-1].started_at for r in status.runs.values() if r.status is RunStatus.RUNNING)
        return max(starts, default=None)

    def forecast(self, status: Status, has_ended: bool) -> Forecast:
        """Reads the runs' progress. An attempt `has_ended` since the last call."""
        serving = {host.machine_id for host in status.cluster.hosts} if status.cluster else set()
        project = self._trials[0].run.folder.parents[1]
        here = [
            r for r in status.runs.values() if r.started_under_claim and r.attempts[-1].machines[0] in serving
        ]
        running = [run_folder(project, record.id) for record in here if record.status is RunStatus.RUNNING]
        if self._pace:
            if running or has_ended:
                self._pace.observe(final=has_ended)
            forecast, progressed = self._pace.forecast(), bool(here) and self._pace.made_progress()
        else:
            self._at_once = max(self._at_once, len(running))
            forecast = self._of_grid(list(status.runs.values()))
            saves = ((record, run_folder(project, record.id).output) for record in here if record.has_begun)
            progressed = any(
                record.status in FINISHED
                or ((save := output.safe_checkpoint()) and save.written_at > record.attempts[-1].started_at)
                for record, output in saves
            )
        return forecast._replace(
            has_stepped=self.first_step_at(status) is not None,
            progressed=progressed,
            bytes_to_come=sum(run.output.bytes_to_come() for run in running),
        )

    def _of_grid(self, records: list[RunRecord]) -> Forecast:
        """`job.duration` is the whole grid's. Finished trials tell how long the others will take."""
        spec = self._trials[0].spec
        job, begun = spec.inventory.job, {record.id for record in records if record.has_begun}
        saves = (trial.run.output.safe_checkpoint() for trial in self._trials if trial.run.id in begun)
        resumes = job.resumes or (is_trainer(spec.command, spec.workspace) and any(saves))
        took = [record.timings.get("train", 0) for record in records if record.status is RunStatus.SUCCEEDED]
        estimates = [sum(took) / len(took)] if took else []
        estimates += [job.duration / math.ceil(len(records) / self._at_once)] if job.duration else []
        if not estimates:
            return Forecast(None, resumes)
        left = (record for record in records if record.status.is_active or record.awaits_attempt)
        seconds = [max(0, max(estimates) - _seconds_done(record, resumes)) for record in left]
        return Forecast(_time_for_all(seconds, self._at_once), resumes)


def _seconds_done(record: RunRecord, resumes: bool) -> float:
    running = time.time() - record.attempts[-1].started_at if record.status is RunStatus.RUNNING else 0
    return running + (record.timings.get("train", 0) if resumes else 0)


def _time_for_all(seconds: list[float], at_once: int) -> float:
    """Each trial goes to the place that is free first."""
    free_at = [0.0] * at_once
    for each in sorted(seconds):
        heapq.heapreplace(free_at, free_at[0] + each)
    return max(free_at)
