"""Spreading a grid's trials over hosts, and following them all.

Each lane works through its queue by itself. While this process follows, a lane that has run dry takes
waiting trials from the fullest.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trainrig.cluster.connect import LOGIN_ERRORS, ConnectionGroup, MachineLost
from trainrig.cluster.setup import Stacks
from trainrig.errors import Busy
from trainrig.events import ReclaimNoticed, TrialEnded
from trainrig.inventories.errors import TrainrigError
from trainrig.jobs.copying import COPY_SECONDS
from trainrig.jobs.follow import STOP_GRACE_SECONDS, is_worth_waiting
from trainrig.jobs.grid import FINISHED, Trial, is_called_off
from trainrig.jobs.lane import Lane, Queued
from trainrig.jobs.prepare import prepare_hosts
from trainrig.remote.errors import Unreachable
from trainrig.remote.parallel import on_each
from trainrig.remote.session import Session
from trainrig.results.record import Attempt, Status
from trainrig.results.runs import RunFolder

if TYPE_CHECKING:
    from trainrig.remote.agent.protocol import StopReason

_SENT_BETWEEN_LOOKS = 8
_MACHINE_IS_ENDING: dict[str | None, str] = {
    "notice": "the cloud is reclaiming the machine",
    "deadline": "the deadline is near",
    "shutdown": "the machine is shutting down",
}


class Spread:
    """For one set of machines. With `stops_together`, the end of one machine stops the trials on all."""

    def __init__(
        self, group: ConnectionGroup, runs: Sequence[RunFolder], stops_together: bool = False
    ) -> None:
        self._group, self._context, self._stops_together = group, group.context, stops_together
        machines: dict[str, list[Session]] = {}
        for session in group.sessions:
            machines.setdefault(session.host.machine_id or session.host.name, []).append(session)
        self._lanes = [Lane(group, sessions) for sessions in machines.values()]
        self._runs, self._trials = runs, dict[RunFolder, Trial]()
        self._stacks: Stacks = {}
        self._prepared_by = ""
        self._stop: tuple[StopReason, float] | None = None
        self._ended = {run for run in runs if run.read().status in FINISHED}
        self._changed = threading.Condition()
        self.has_lost_a_machine = False
        self.problems: list[TrainrigError] = []

    @property
    def running(self) -> int:
        return sum(not each.seen.waiting for lane in self._lanes for each in lane.queued)

    def deal(self, trials: Sequence[Trial], may_queue: bool, setup: bool = True) -> None:
        """One upload and one set-up for all. `follow` then sends those that no host holds yet."""
        if not trials:
            return
        spec = trials[0].spec
        weights = on_each(lambda lane: lane.room(spec), self._lanes)
        if not any(weights) and not may_queue:
            raise Busy("No host has room for a trial.", "Wait, or use `train --queue`.")
        self._stacks = prepare_hosts(self._group, spec, trials[0].run, setup, restores=False)
        self._trials, self._prepared_by = {trial.run: trial for trial in trials}, trials[0].run.id
        weight = dict(zip(self._lanes, weights if any(weights) else [1] * len(weights), strict=True))
        records = {trial.run: trial.run.read() for trial in trials}
        for trial in sorted(trials, key=lambda trial: not records[trial.run].has_begun):
            if (record := records[trial.run]).status.is_active:
                continue
            lane = self._lane_of(record.attempts[-1]) if record.status is Status.UNSTARTED else None
            open_lanes = (lane for lane in self._lanes if weight[lane])
            (lane or min(open_lanes, key=lambda lane: len(lane.unsent) // weight[lane])).unsent.append(trial)

    def stop(self, reason: StopReason, grace: float) -> None:
        """From any thread. The lanes act on it at their next look."""
        self._stop = self._stop or (reason, grace)

    def settle_those_elsewhere(self) -> None:
        """Ends the trials whose machine is no longer there."""
        for run in self._runs:
            if (record := run.read()).status.is_active and not self._lane_of(record.attempts[-1]):
                self._look_at(Lane(self._group, []), Queued(run, record.attempts[-1]))

    def follow(self, wait: bool = True) -> None:
        """Until every trial has ended and is fetched. Without `wait`, until each is in a queue."""
        is_first_round = True
        # Another terminal may move a trial to a lane that has already ended here.
        while self._gather(is_first_round):
            on_each(lambda lane: self._work_and_close(lane, wait), self._lanes)
            if not wait or self.problems:
                return
            is_first_round = False

    def _lane_of(self, attempt: Attempt) -> Lane | None:
        return next((lane for lane in self._lanes if lane.holds(attempt)), None)

    def _gather(self, or_unfetched: bool) -> bool:
        """Gives each trial that a host holds to its lane. Returns whether any lane has work."""
        self.settle_those_elsewhere()
        unsent = {trial.run for lane in self._lanes for trial in lane.unsent}
        held = [
            Queued(run, record.attempts[-1])
            for run in self._runs
            if run not in unsent
            and (record := run.read()).attempts
            and (record.status.is_active or (or_unfetched and not record.fetched))
        ]
        for each in sorted(held, key=lambda each: (each.attempt.waiting, each.attempt.started_at)):
            # A trial that was resumed by itself on several hosts is no lane's.
            if (lane := self._lane_of(each.attempt)) and len(lane.group.sessions) == len(each.attempt.hosts):
                lane.queued.append(each)
                lane.has_stopped = False
        return any(lane.queued or lane.unsent for lane in self._lanes)

    def _work_and_close(self, lane: Lane, wait: bool) -> None:
        try:
            self._work(lane, wait)
        finally:
            lane.close()
            with self._changed:
                self._changed.notify_all()

    def _work(self, lane: Lane, wait: bool) -> None:
        silent_since = None
        while lane.unsent or (wait and (lane.queued or self._awaits_work(lane))):
            try:
                self._step(lane, wait)
                silent_since = None
            except MachineLost as error:
                self._context.note(error.message)
                self._lose(lane)
            except TrainrigError as error:
                if silent_since is None and isinstance(error, Unreachable) and wait:
                    self._context.warn(f"{error}\nIts queue goes on. Trying again; Ctrl-C detaches.")
                    silent_since = time.monotonic()
                cluster = self._group.target.cluster
                if silent_since is None or self._stop or not is_worth_waiting(cluster, silent_since):
                    self.problems.append(error)
                    # What was sent before a trial that could not be is still followed.
                    lane.queued = lane.queued if lane.unsent else []
                    lane.close()
                time.sleep(1 if lane.queued or lane.unsent else 0)

    def _step(self, lane: Lane, wait: bool) -> None:
        try:
            lane.group.each(lane.group.log_in)
            if self._stop and not lane.has_stopped:
                lane.stop(*self._stop)
            for _ in range(min(_SENT_BETWEEN_LOOKS, len(lane.unsent))):
                with lane.unsent[0].run.locked("start"):
                    self._send_next(lane)
            if wait:
                self._take_from_others(lane)
                self._look(lane)
        except LOGIN_ERRORS:
            lane.group.raise_if_lost(lane.group.sessions[0])
            raise

    def _send_next(self, lane: Lane) -> None:
        trial = lane.unsent[0]
        if not is_called_off(trial.run):
            lane.send(trial, self._stacks, self._prepared_by)
        lane.unsent.popleft()
        if is_called_off(trial.run):
            self.stop("user", STOP_GRACE_SECONDS)

    def _look(self, lane: Lane) -> None:
        news = lane.await_news()
        with lane.lock:
            for each in (each for each in news if each in lane.queued):
                if each.seen.reason in _MACHINE_IS_ENDING:
                    self._machine_is_ending(lane, each.seen.reason)
                self._look_at(lane, each)
        with self._changed:
            self._changed.notify_all()

    def _look_at(self, lane: Lane, each: Queued) -> None:
        if (outcome := lane.look_at(each)) is None:
            return
        if any(host.machine for host in outcome.hosts):
            lane.close()
        if outcome.status is Status.RECLAIMED and self._stops_together and self._lane_of(each.attempt):
            self.stop("move", STOP_GRACE_SECONDS)
        self.problems += map(TrainrigError, outcome.save_errors)
        if outcome.status not in (Status.RECLAIMED, Status.MOVED, Status.UNSTARTED):
            self._ended.add(each.run)
        self._context.emit(TrialEnded(each.run, len(self._ended), len(self._runs)))

    def _awaits_work(self, lane: Lane) -> bool:
        """An empty lane stays for as long as another has trials that it could take."""
        with self._changed:
            if lane.is_closed or not any(self._movable(other) or other.unsent for other in self._lanes):
                return False
            self._changed.wait(COPY_SECONDS)
        return True

    def _movable(self, lane: Lane) -> list[Queued]:
        """Only from a lane of one host: on several, a trial could begin on some of them meanwhile."""
        waiting = lane.waiting if len(lane.group.sessions) == 1 and not lane.is_closed else []
        return [each for each in waiting if each.run in self._trials and not each.seen.reason]

    def _take_from_others(self, lane: Lane) -> None:
        stuck = [other for other in self._lanes if other.is_stuck and other is not lane]
        if lane.is_closed or lane.unsent or lane.waiting or not stuck:
            return
        fullest = max(stuck, key=lambda other: len(self._movable(other)))
        last = next(reversed(self._movable(fullest)), None)
        if not last or not (trial := self._trials.get(last.run)) or not lane.room(trial.spec):
            return
        with trial.run.locked("start"):
            if is_withdrawn := fullest.withdraw(last):
                lane.unsent.append(trial)
                self._send_next(lane)
            elif is_withdrawn is False:
                self._trials.pop(trial.run, None)

    def _machine_is_ending(self, lane: Lane, reason: str | None) -> None:
        if not lane.is_closed:
            self._context.note(f"[{lane.name}] trainrig: {_MACHINE_IS_ENDING[reason]}, so its trials stop")
        lane.close()
        if reason == "notice":
            self._context.emit(ReclaimNoticed(lane.name))
            if self._stops_together:
                self.stop("move", STOP_GRACE_SECONDS)

    def _lose(self, lane: Lane) -> None:
        """Its trials end on what the cloud and the bucket say, without another try at the host."""
        self.has_lost_a_machine = True
        lane.close()
        with lane.lock:
            queued, lane.queued = lane.queued, []
        for each in queued:
            self._look_at(Lane(self._group, []), each)
