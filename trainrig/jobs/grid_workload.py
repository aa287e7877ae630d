"""A grid in the recovery loop, where one attempt is all that one set of machines does of it."""

from __future__ import annotations

import heapq
import math
import time
from contextlib import suppress
from dataclasses import replace

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.outlook import Forecast
from trainrig.cluster.select import TargetHosts, cluster_hosts, cluster_named
from trainrig.context import Context
from trainrig.events import Event, JobStarted
from trainrig.jobs.claim import ClaimedRun
from trainrig.jobs.grid import FINISHED, Trial, is_called_off
from trainrig.jobs.spec import is_trainer
from trainrig.jobs.spread import Spread
from trainrig.jobs.workload import MOVE_GRACE_SECONDS, NOT_STARTED
from trainrig.remote.errors import RemoteError
from trainrig.remote.parallel import raise_failures
from trainrig.results.outcome import RunOutcome
from trainrig.results.record import RunRecord, Status, add_to_timeline

_VACATED = (Status.RECLAIMED, Status.MOVED)


class GridRun:
    def __init__(self, claimed: ClaimedRun) -> None:
        self.workspace, self.claim, self.began = claimed.spec.workspace, claimed.claim, time.time()
        self._claimed = claimed
        self._machines: set[str | None] = set()
        self._spread: Spread | None = None
        self._first_start: float | None = None
        self._at_once = 1
        """The most trials that were seen to run side by side."""

    def await_last_attempt(self, context: Context) -> RunOutcome:
        cluster = cluster_named(context, self.claim.cluster)
        target = cluster_hosts(context, cluster) if cluster else TargetHosts(context.project, (), context.ssh)
        self._machines = {host.machine_id for host in target.hosts}
        if not any(r.status.is_active or (self._ran_here(r) and not r.fetched) for r in self._records()):
            return self._outcome()
        with ConnectionGroup(context, target) as group:
            spread = Spread(group, self._claimed.runs, stops_together=True)
            if self.vacated_machines():
                spread.stop("move", MOVE_GRACE_SECONDS)
            elif cluster and cluster.phase == "up":
                with suppress(RemoteError):  # Following finds out what has become of the machines.
                    group.gather_all_facts()
                    spread.deal(self._with_work_left(), may_queue=True)
            return self._follow(spread)

    def attempt(self, context: Context, target: TargetHosts) -> RunOutcome:
        def emit(event: Event) -> None:
            if isinstance(event, JobStarted):
                self._first_start = self._first_start or time.time()
            context.emit(event)

        self._machines, self._first_start = {host.machine_id for host in target.hosts}, None
        with ConnectionGroup(replace(context, emit=emit), target) as group:
            group.gather_all_facts()
            spread = Spread(group, self._claimed.runs, stops_together=True)
            spread.settle_those_elsewhere()
            spread.deal(self._with_work_left(), may_queue=any(map(self._ran_here, self._records())))
            return self._follow(spread)

    def vacated_machines(self) -> list[str | None]:
        """The others' trials were moved only because a cluster is replaced as a whole."""
        ended = [record for record in self._records() if self._ran_here(record) and record.status in _VACATED]
        causes = [record for record in ended if record.status is Status.RECLAIMED] or ended
        return list({machine for record in causes for machine in record.attempts[-1].machines})

    def made_progress(self) -> bool:
        for run in self._claimed.runs:
            if self._ran_here(record := run.read()):
                save = run.output.safe_checkpoint()
                if record.status in FINISHED or (save and save.written_at > record.attempts[-1].started_at):
                    return True
        return False

    def observe(self) -> None:
        if spread := self._spread:
            self._at_once = max(self._at_once, spread.running)

    def is_running(self) -> bool:
        return self._spread is not None

    def first_step_at(self) -> float | None:
        return self._first_start or (self.began if self._spread and self._spread.running else None)

    def forecast(self) -> Forecast:
        """`job.duration` is the whole grid's. Finished trials tell how long the others will take."""
        job, records = self.workspace.inventory.job, self._records()
        left = [record for record in records if _has_work_left(record)]
        resumes = job.resumes or (
            is_trainer(self._claimed.spec.command, self.workspace)
            and any(run.output.safe_checkpoint() for run in self._claimed.runs)
        )
        took = [record.timings.get("train", 0) for record in records if record.status is Status.SUCCEEDED]
        estimates = [sum(took) / len(took)] if took else []
        estimates += [job.duration / math.ceil(len(records) / self._at_once)] if job.duration else []
        if not estimates:
            return Forecast(None, resumes)
        seconds = [max(0, max(estimates) - _seconds_done(record, resumes)) for record in left]
        return Forecast(_time_for_all(seconds, self._at_once), resumes)

    def checkpoint_and_stop(self, context: Context) -> None:
        if spread := self._spread:
            spread.stop("move", MOVE_GRACE_SECONDS)

    def note(self, kind: str, start: float, detail: str = "", end: float | None = None) -> None:
        """On the first trial's."""
        with self._claimed.run.edit() as record:
            add_to_timeline(record, kind, start, end or time.time(), detail)

    def _follow(self, spread: Spread) -> RunOutcome:
        self._spread = spread
        try:
            spread.follow(self._claimed.options.wait)
        finally:
            self._spread = None
        raise_failures(spread.problems)
        outcome = self._outcome()
        # The loss explains a trial that did not arrive.
        return NOT_STARTED if outcome.status is Status.UNSTARTED and spread.has_lost_a_machine else outcome

    def _outcome(self) -> RunOutcome:
        records = self._records()
        here = {record.status for record in records if self._ran_here(record)}
        again = (*_VACATED, Status.UNSTARTED) if self._with_work_left() else ()
        for status in (Status.RUNNING, Status.QUEUED, Status.DEADLINE, *again):
            if status in here:
                return RunOutcome(status, None, fetched=False)
        return NOT_STARTED if self._with_work_left() else RunOutcome(Status.SUCCEEDED, 0, True)

    def _records(self) -> list[RunRecord]:
        return [run.read() for run in self._claimed.runs]

    def _ran_here(self, record: RunRecord) -> bool:
        return record.started_under_claim and record.attempts[-1].machines[0] in self._machines

    def _with_work_left(self) -> list[Trial]:
        wanted = (trial for trial in self._claimed.trials if not is_called_off(trial.run))
        return [trial for trial in wanted if _has_work_left(trial.run.read())]


def _has_work_left(record: RunRecord) -> bool:
    """A trial that the user stopped is tried again only by a later `--resume`."""
    if record.status in FINISHED:
        return False
    is_cut_short = record.status.is_active or record.status in (*_VACATED, Status.UNSTARTED)
    return is_cut_short or not record.started_under_claim


def _seconds_done(record: RunRecord, resumes: bool) -> float:
    running = time.time() - record.attempts[-1].started_at if record.status is Status.RUNNING else 0
    return running + (record.timings.get("train", 0) if resumes else 0)


def _time_for_all(seconds: list[float], at_once: int) -> float:
    """Each trial goes to the place that is free first."""
    free_at = [0.0] * at_once
    for each in sorted(seconds):
        heapq.heapreplace(free_at, free_at[0] + each)
    return max(free_at)
