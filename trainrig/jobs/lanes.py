"""Spreading a grid's trials over hosts, and following them all.

A lane is a host, or all hosts of a TPU slice, with the trials in its queue. Each lane works through its queue
by itself. While this process follows, a lane that has run dry takes waiting trials from the fullest.
"""

from __future__ import annotations

import copy
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from inventories.errors import TrainrigError
from inventories.vocabulary import Host
from remote.agent import jobs, tasks
from remote.agent.protocol import TaskState
from remote.errors import Unreachable
from remote.parallel import on_each
from remote.session import Session
from trainrig.cluster.connect import LOGIN_ERRORS, ConnectionGroup, MachineLost
from trainrig.cluster.setup import Stacks
from trainrig.errors import Busy
from trainrig.events import ReclaimNoticed, TrialEnded
from trainrig.jobs.copying import COPY_SECONDS, URGENT_COPY_SECONDS, OutputCopier
from trainrig.jobs.finalise import wait_and_finalise
from trainrig.jobs.follow import STOP_GRACE_SECONDS, FollowOptions, is_worth_waiting
from trainrig.jobs.grid import FINISHED, Trial
from trainrig.jobs.host_jobs import card_requests
from trainrig.jobs.prepare import prepare_hosts
from trainrig.jobs.restore import restore_output
from trainrig.jobs.spec import JobSpec
from trainrig.jobs.submit import start_attempt
from trainrig.results import state
from trainrig.results.record import Attempt, Status
from trainrig.results.runs import RunFolder

if TYPE_CHECKING:
    from remote.agent.protocol import StopReason

_LOOK = FollowOptions(wait=False, stream=False, copy=False)
_SENT_BETWEEN_LOOKS = 8
_MACHINE_IS_ENDING: dict[str | None, str] = {
    "notice": "the cloud is reclaiming the machine",
    "deadline": "the deadline is near",
    "shutdown": "the machine is shutting down",
}


@dataclass
class _Queued:
    """A trial's attempt on a lane."""

    run: RunFolder
    attempt: Attempt
    seen: TaskState = field(default_factory=lambda: TaskState("running", waiting=True))
    copier: OutputCopier | None = None

    @property
    def task(self) -> str:
        return self.attempt.task(self.run.id)


@dataclass(eq=False)
class _Lane:
    group: ConnectionGroup
    queued: list[_Queued] = field(default_factory=list)
    unsent: deque[Trial] = field(default_factory=deque)
    is_stuck: bool = False
    """Its first waiting trial has stayed so for a whole look."""
    is_closed: bool = False
    """It takes no more trials."""
    has_stopped: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def host(self) -> Host:
        return self.group.sessions[0].host

    @property
    def waiting(self) -> list[_Queued]:
        return [each for each in self.queued if each.seen.waiting]


class Lanes:
    """For one set of machines. With `stops_together`, the end of one machine stops the trials on all."""

    def __init__(
        self, group: ConnectionGroup, runs: Sequence[RunFolder], stops_together: bool = False
    ) -> None:
        self._group, self._context, self._stops_together = group, group.context, stops_together
        machines: dict[str, list[Session]] = {}
        for session in group.sessions:
            machines.setdefault(session.host.machine_id or session.host.name, []).append(session)
        self._lanes = [_Lane(_part_of(group, sessions)) for sessions in machines.values()]
        self._runs, self._trials = runs, dict[RunFolder, Trial]()
        self._stacks: Stacks = {}
        self._prepared_by = ""
        self._stop: tuple[StopReason, float] | None = None
        self._ended = {run for run in runs if run.read().status in FINISHED}
        self._changed = threading.Condition()
        self.problems: list[TrainrigError] = []

    @property
    def running(self) -> int:
        return sum(not each.seen.waiting for lane in self._lanes for each in lane.queued)

    def spread(self, trials: Sequence[Trial], may_queue: bool, setup: bool = True) -> None:
        """One upload and one set-up for all. `follow` then sends those that no host holds yet."""
        if not trials:
            return
        spec = trials[0].spec
        weights = on_each(lambda lane: self._room(lane, spec), self._lanes)
        if not any(weights) and not may_queue:
            raise Busy("No host has room for a trial.", "Wait, or use `train --queue`.")
        self._stacks = prepare_hosts(self._group, spec, trials[0].run, setup, restores=False)
        self._trials, self._prepared_by = {trial.run: trial for trial in trials}, trials[0].run.id
        weight = dict(zip(self._lanes, weights if any(weights) else [1] * len(weights), strict=True))
        records = {trial.run: trial.run.read() for trial in trials}
        for trial in sorted(trials, key=lambda trial: not records[trial.run].has_begun):
            if not records[trial.run].status.is_active:
                open_lanes = (lane for lane in self._lanes if weight[lane])
                min(open_lanes, key=lambda lane: len(lane.unsent) // weight[lane]).unsent.append(trial)

    def stop(self, reason: StopReason, grace: float) -> None:
        """From any thread. The lanes act on it at their next look."""
        self._stop = self._stop or (reason, grace)

    def settle_those_elsewhere(self) -> None:
        """Ends the trials whose machine is no longer there."""
        for run in self._runs:
            if (record := run.read()).status.is_active and not self._lane_of(record.attempts[-1]):
                self._look_at(_Lane(_part_of(self._group, [])), _Queued(run, record.attempts[-1]))

    def follow(self, wait: bool = True) -> None:
        """Until every trial has ended and is fetched. Without `wait`, until each is in a queue."""
        is_first_round = True
        # Another terminal may move a trial to a lane that has already ended here.
        while self._gather(is_first_round):
            on_each(lambda lane: self._work(lane, wait), self._lanes)
            if not wait or self.problems:
                return
            is_first_round = False

    def _lane_of(self, attempt: Attempt) -> _Lane | None:
        place = attempt.hosts[0], attempt.machines[0]
        found = (lane for lane in self._lanes if (lane.host.name, lane.host.machine_id) == place)
        return next(found, None)

    def _gather(self, or_unfetched: bool) -> bool:
        """Gives each trial that a host holds to its lane. Returns whether any lane has work."""
        self.settle_those_elsewhere()
        unsent = {trial.run for lane in self._lanes for trial in lane.unsent}
        held = [
            _Queued(run, record.attempts[-1])
            for run in self._runs
            if run not in unsent
            and (record := run.read()).attempts
            and (record.status.is_active or (or_unfetched and not record.fetched))
        ]
        for each in sorted(held, key=lambda each: (each.attempt.waiting, each.attempt.started_at)):
            if lane := self._lane_of(each.attempt):
                lane.queued.append(each)
        return any(lane.queued or lane.unsent for lane in self._lanes)

    def _work(self, lane: _Lane, wait: bool) -> None:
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
                    self._close(lane)
                time.sleep(1 if lane.queued else 0)
        self._close(lane)

    def _step(self, lane: _Lane, wait: bool) -> None:
        session = lane.group.sessions[0]
        try:
            lane.group.each(lane.group.log_in)
            if self._stop and not lane.has_stopped:
                self._stop_lane(lane, *self._stop)
            for _ in range(min(_SENT_BETWEEN_LOOKS, len(lane.unsent))):
                self._send(lane, lane.unsent[0])
                lane.unsent.popleft()
            if wait:
                self._take_from_others(lane)
                self._look(lane)
        except LOGIN_ERRORS:
            lane.group.raise_if_lost(session)
            raise

    def _send(self, lane: _Lane, trial: Trial) -> None:
        with trial.run.locked("start"):
            self._enqueue(lane, trial)

    def _enqueue(self, lane: _Lane, trial: Trial) -> None:
        run = trial.run
        if run.read().has_begun:
            with run.timed("restore"):
                restore_output(lane.group, trial.spec.workspace, run)
        attempt = start_attempt(lane.group, trial.spec, run, self._stacks, time.time(), "", self._prepared_by)
        with lane.lock:
            lane.queued.append(_Queued(run, attempt))

    def _look(self, lane: _Lane) -> None:
        """A queue keeps its order, so of the waiting trials only the first can have changed."""
        with lane.lock:
            watched = [each for each in lane.queued if not each.seen.waiting] + lane.waiting[:1]
        if not watched:
            return
        is_urgent = any(each.seen.reason for each in watched)
        pause = 0 if lane.unsent else URGENT_COPY_SECONDS if is_urgent else COPY_SECONDS
        before = {each.task: each.seen for each in watched}
        now = lane.group.sessions[0].call(tasks.await_change, before, pause)
        with lane.lock:
            for each in (each for each in watched if each in lane.queued):
                each.seen = now[each.task]
                if each.seen.reason in _MACHINE_IS_ENDING:
                    self._machine_is_ending(lane, each.seen.reason)
                if not (each.seen.waiting and each.seen.state == "running"):
                    self._look_at(lane, each)
            first = next(iter(lane.waiting), None)
            lane.is_stuck = bool(pause and first and first.task in before)
        with self._changed:
            self._changed.notify_all()

    def _look_at(self, lane: _Lane, each: _Queued) -> None:
        run, group = each.run, lane.group
        with run.locked("start"):
            has_moved = run.read().attempts[-1].number != each.attempt.number
        outcome = None if has_moved else wait_and_finalise(group, run, _LOOK)
        if outcome and outcome.status.is_active:
            if outcome.save_errors and each.seen.state == "ended":
                raise TrainrigError("\n".join(outcome.save_errors))
            each.copier = each.copier or OutputCopier(self._context, run, each.task, group.target.cluster)
            each.copier.copy_due(group.sessions[0], urgent=bool(each.seen.reason))
            return
        if outcome and any(host.machine for host in outcome.hosts) and group.sessions:
            self._close(lane)
        if outcome and not outcome.fetched and any(host.unreachable for host in outcome.hosts):
            raise Unreachable(outcome.problems[0])
        lane.queued = [other for other in lane.queued if other is not each]
        if outcome:
            if outcome.status is Status.RECLAIMED and self._stops_together and self._lane_of(each.attempt):
                self.stop("move", STOP_GRACE_SECONDS)
            self.problems += map(TrainrigError, outcome.save_errors)
            if outcome.status not in (Status.RECLAIMED, Status.MOVED, Status.UNSTARTED):
                self._ended.add(run)
            self._context.emit(TrialEnded(run, len(self._ended), len(self._runs)))

    def _awaits_work(self, lane: _Lane) -> bool:
        """An empty lane stays for as long as another has trials that it could take."""
        with self._changed:
            if lane.is_closed or not any(self._movable(other) or other.unsent for other in self._lanes):
                return False
            self._changed.wait(COPY_SECONDS)
        return True

    def _movable(self, lane: _Lane) -> list[_Queued]:
        return [each for each in lane.waiting if each.run in self._trials and not each.seen.reason]

    def _take_from_others(self, lane: _Lane) -> None:
        stuck = [other for other in self._lanes if other.is_stuck and other is not lane]
        if lane.is_closed or lane.unsent or lane.waiting or not stuck:
            return
        fullest = max(stuck, key=lambda other: len(self._movable(other)))
        if not (movable := self._movable(fullest)):
            return
        trial = self._trials[(last := movable[-1]).run]
        if self._room(lane, trial.spec):
            with trial.run.locked("start"):
                if self._withdraw(fullest, last):
                    self._enqueue(lane, trial)

    def _withdraw(self, lane: _Lane, each: _Queued) -> bool:
        """Only from a lane of one host: on several, it could begin on some of them meanwhile."""
        if len(lane.group.sessions) > 1 or not lane.lock.acquire(timeout=COPY_SECONDS):
            return False
        session = lane.group.sessions[0].sibling()
        try:
            if each not in lane.queued or not session.call(jobs.withdraw, each.run.id, each.attempt.number):
                return False
            lane.queued = [other for other in lane.queued if other is not each]
        except TrainrigError:
            return False  # That lane's own thread deals with its trouble.
        finally:
            lane.lock.release()
            session.close_channel()
        with each.run.edit() as record:
            if record.status is Status.QUEUED:
                state.abort(record)
        return True

    def _room(self, lane: _Lane, spec: JobSpec) -> int:
        return min(session.call(jobs.room, each) for session, each in card_requests(lane.group, spec).items())

    def _stop_lane(self, lane: _Lane, reason: StopReason, grace: float) -> None:
        self._close(lane)
        attempts = {each.run.id: each.attempt.number for each in lane.queued}
        lane.group.each(lambda session: session.call(jobs.stop_all, attempts, reason, grace))
        lane.has_stopped = True

    def _machine_is_ending(self, lane: _Lane, reason: str | None) -> None:
        if not lane.is_closed:
            self._context.note(
                f"[{lane.host.name}] trainrig: {_MACHINE_IS_ENDING[reason]}, so its trials stop"
            )
        self._close(lane)
        if reason == "notice":
            self._context.emit(ReclaimNoticed(lane.host.name))
            if self._stops_together:
                self.stop("move", STOP_GRACE_SECONDS)

    def _lose(self, lane: _Lane) -> None:
        """Its trials end on what the cloud and the bucket say, without another try at the host."""
        self._close(lane)
        with lane.lock:
            gone, lane.queued = _Lane(_part_of(self._group, []), lane.queued), []
        for each in list(gone.queued):
            self._look_at(gone, each)

    def _close(self, lane: _Lane) -> None:
        lane.is_closed = True
        lane.unsent.clear()
        with self._changed:
            self._changed.notify_all()


def _part_of(group: ConnectionGroup, sessions: list[Session]) -> ConnectionGroup:
    part = copy.copy(group)
    part.sessions = sessions
    return part
