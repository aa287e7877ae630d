"""What the recovery loop needs from a job, and how a single run provides it."""

from __future__ import annotations

import time
from typing import Protocol

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.outlook import Forecast
from trainrig.cluster.select import TargetHosts, run_hosts
from trainrig.cluster.workspace import Workspace
from trainrig.context import Context
from trainrig.jobs.claim import ClaimedRun
from trainrig.jobs.finalise import attach, detach, wait_and_finalise
from trainrig.jobs.follow import FollowOptions
from trainrig.jobs.pace import Pace
from trainrig.jobs.policy import Decision, Situation, decide
from trainrig.jobs.resume import hosts_for
from trainrig.jobs.submit import refuse_if_busy, submit
from trainrig.remote.agent import jobs
from trainrig.results.outcome import RunOutcome
from trainrig.results.record import Claim, Status, add_to_timeline

NOT_STARTED = RunOutcome(Status.PREPARING, None, fetched=False)
MOVE_GRACE_SECONDS = 120


class Workload(Protocol):
    """An attempt emits `JobStarted` and `ReclaimNoticed` through the context that it is given.

    While one goes on, the methods from `observe` down are called from another thread.
    """

    workspace: Workspace
    claim: Claim
    began: float
    """When this process took the job on."""

    def await_last_attempt(self, context: Context) -> RunOutcome:
        """How the newest attempt under the claim ends, or NOT_STARTED."""

    def attempt(self, context: Context, target: TargetHosts) -> RunOutcome:
        """Starts the job and follows it to its end. NOT_STARTED asks for another attempt."""

    def vacated_machines(self) -> list[str | None]:
        """Those of the last attempt, if it ended as reclaimed or moved."""

    def made_progress(self) -> bool:
        """Whether the last attempt saved work that none before it had done."""

    def observe(self) -> None:
        """Called every few seconds, to keep the answers below up to date."""

    def is_running(self) -> bool: ...

    def first_step_at(self) -> float | None:
        """When this attempt took its first step, or its start if it reports none. None until then."""

    def forecast(self) -> Forecast: ...

    def checkpoint_and_stop(self, context: Context) -> None:
        """Only asks. The attempt then ends as moved."""

    def note(self, kind: str, start: float, detail: str = "", end: float | None = None) -> None:
        """On the timeline. It ends now by default."""


class SingleRun:
    def __init__(self, claimed: ClaimedRun) -> None:
        self.workspace, self.claim, self.began = claimed.spec.workspace, claimed.claim, time.time()
        self._claimed, self._run, self._pace = claimed, claimed.run, Pace(claimed.run, claimed.spec)

    def await_last_attempt(self, context: Context) -> RunOutcome:
        """Those before a resume do not count."""
        if not (record := self._run.read()).started_under_claim:
            return NOT_STARTED
        outcome = RunOutcome.of(record) if record.fetched else attach(context, self._run, FollowOptions())
        return self._settle(context, outcome) if self._claimed.keep_claim else outcome

    def attempt(self, context: Context, target: TargetHosts) -> RunOutcome:
        self._pace.begin_attempt()
        with ConnectionGroup(context, hosts_for(context, target, self._run)) as group:
            group.gather_all_facts()
            refuse_if_busy(group)
            submit(group, self._claimed.spec, self._run)
            if not self._claimed.options.wait:
                return detach(context, self._run)
            return self._settle(context, wait_and_finalise(group, self._run, FollowOptions()))

    def vacated_machines(self) -> list[str | None]:
        record = self._run.read()
        return record.attempts[-1].machines if record.status in (Status.RECLAIMED, Status.MOVED) else []

    def made_progress(self) -> bool:
        return self._pace.made_progress()

    def observe(self) -> None:
        if self.is_running():
            self._pace.observe()

    def is_running(self) -> bool:
        return self._run.is_running()

    def first_step_at(self) -> float | None:
        if self._pace.reports_progress():
            return self._pace.first_step_at()
        return self._run.read().attempts[-1].started_at if self.is_running() else None

    def forecast(self) -> Forecast:
        return self._pace.forecast()

    def checkpoint_and_stop(self, context: Context) -> None:
        record = self._run.read()
        number = record.attempts[-1].number
        with ConnectionGroup(context, run_hosts(context, record)) as group:
            group.each(group.log_in)
            group.each(lambda session: session.call(jobs.stop, record.id, number, "move", MOVE_GRACE_SECONDS))

    def note(self, kind: str, start: float, detail: str = "", end: float | None = None) -> None:
        with self._run.edit() as record:
            add_to_timeline(record, kind, start, end or time.time(), detail)

    def _settle(self, context: Context, outcome: RunOutcome) -> RunOutcome:
        """A resumed job that fails at once gets one try from the snapshot before the newest."""
        self._pace.observe(final=True)
        if outcome.status is not Status.FAILED or not outcome.fetched:
            return outcome
        record, output = self._run.read(), self._run.output
        attempt = record.attempts[-1]
        ends = [entry["kind"] for entry in record.timeline if entry["kind"] in ("train", "fallback")]
        situation = Situation(
            outcome.status,
            unfetched=bool(outcome.save_errors),
            ran_seconds=(record.ended_at or time.time()) - attempt.started_at,
            has_earlier_snapshot=output.can_fall_back(attempt.number),
            fell_back=ends[-2:] == ["fallback", "train"],
        )
        if decide(situation) is Decision.FALL_BACK:
            context.warn(
                "The resumed job failed at once. "
                "Trying the snapshot before the newest, in case that is damaged."
            )
            output.swap_with_previous()
            detail = "to the snapshot before the newest, after the resumed job failed at once"
            self.note("fallback", time.time(), detail)
            return NOT_STARTED
        if situation.snapshot_is_suspect:
            output.swap_with_previous()
            context.warn("It failed from the earlier snapshot too, so the results keep the newest.")
        return outcome
