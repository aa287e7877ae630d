"""A lane: one host, or all hosts of a TPU slice, with the trials of a grid that are in its queue."""

from __future__ import annotations

import copy
import threading
import time
from collections import deque
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.setup import Stacks
from trainrig.inventories.errors import TrainrigError
from trainrig.jobs.copying import COPY_SECONDS, URGENT_COPY_SECONDS, OutputCopier
from trainrig.jobs.finalise import wait_and_finalise
from trainrig.jobs.follow import FETCH_IF_ENDED
from trainrig.jobs.grid import Trial
from trainrig.jobs.host_jobs import card_requests
from trainrig.jobs.restore import restore_output
from trainrig.jobs.spec import JobSpec
from trainrig.jobs.submit import start_attempt
from trainrig.remote.agent import facts, jobs, tasks
from trainrig.remote.agent.protocol import TaskState
from trainrig.remote.errors import Unreachable
from trainrig.remote.session import Session
from trainrig.results import state
from trainrig.results.outcome import RunOutcome
from trainrig.results.record import Attempt, Status
from trainrig.results.runs import RunFolder

if TYPE_CHECKING:
    from trainrig.remote.agent.protocol import StopReason


@dataclass(eq=False)
class Queued:
    """A trial's attempt on a lane."""

    run: RunFolder
    attempt: Attempt
    seen: TaskState = field(default_factory=lambda: TaskState("running", waiting=True))
    copier: OutputCopier | None = None

    @property
    def task(self) -> str:
        return self.attempt.task(self.run.id)


class Lane:
    """One thread works it. Others only call `withdraw`, which `lock` keeps apart from that thread's looks."""

    def __init__(self, group: ConnectionGroup, sessions: list[Session]) -> None:
        """With no sessions, it stands for machines that are gone."""
        self.group = copy.copy(group)
        self.group.sessions = sessions
        self.queued: list[Queued] = []
        self.unsent: deque[Trial] = deque()
        self.lock = threading.Lock()
        self.is_stuck = False
        """Its first waiting trial has stayed so for a whole look."""
        self.is_closed = self.has_stopped = False

    @property
    def name(self) -> str:
        return self.group.sessions[0].host.name

    @property
    def waiting(self) -> list[Queued]:
        return [each for each in self.queued if each.seen.waiting]

    def holds(self, attempt: Attempt) -> bool:
        host = self.group.sessions[0].host
        return (host.name, host.machine_id) == (attempt.hosts[0], attempt.machines[0])

    def room(self, spec: JobSpec) -> int:
        return min(session.call(jobs.room, each) for session, each in card_requests(self.group, spec).items())

    def send(self, trial: Trial, stacks: Stacks, data_of: str) -> None:
        """The caller holds the run's `start` lock."""
        run, group = trial.run, self.group
        if (attempt := self._sent_after_all(run)) is None:
            for session in group.sessions if len(group.sessions) > 1 else ():
                ports = session.call(facts.choose_ports, 2)
                group.info[session] = replace(group.info[session], free_ports=ports)
            if run.read().has_begun:
                with run.timed("restore"):
                    restore_output(group, trial.spec.workspace, run)
            attempt = start_attempt(group, trial.spec, run, stacks, time.time(), data_of=data_of)
        with self.lock:
            self.queued.append(Queued(run, attempt))

    def await_news(self) -> list[Queued]:
        """Returns the trials that have begun or ended. Of the waiting, only the first in line can have."""
        with self.lock:
            watched = [each for each in self.queued if not each.seen.waiting] + self.waiting[:1]
        if not watched:
            return []
        is_urgent = any(each.seen.reason for each in watched)
        pause = 0 if self.unsent else URGENT_COPY_SECONDS if is_urgent else COPY_SECONDS
        now = self.group.sessions[0].call(tasks.await_change, {e.task: e.seen for e in watched}, pause)
        for each in watched:
            each.seen = now[each.task]
        self.is_stuck = bool(pause) and any(e.seen.waiting and e.seen.state == "running" for e in watched)
        return [each for each in watched if not (each.seen.waiting and each.seen.state == "running")]

    def look_at(self, each: Queued) -> RunOutcome | None:
        """Saves its log and copies what is due. Returns its outcome once it has ended here."""
        run, group = each.run, self.group
        with run.locked("start"):
            has_moved = run.read().attempts[-1].number != each.attempt.number
        outcome = None if has_moved else wait_and_finalise(group, run, FETCH_IF_ENDED)
        if outcome and not outcome.fetched and any(host.unreachable for host in outcome.hosts):
            raise Unreachable(outcome.problems[0])
        if outcome is None or not outcome.status.is_active:
            self._forget(each)
            return outcome
        if outcome.save_errors and each.seen.state == "ended":
            raise TrainrigError("\n".join(outcome.save_errors))
        each.copier = each.copier or OutputCopier(group.context, run, each.task, group.target.cluster)
        each.copier.copy_due(group.sessions[0], urgent=bool(each.seen.reason))
        return None

    def withdraw(self, each: Queued) -> bool | None:
        """False if it has begun or was stopped. None if that cannot be told now."""
        if not self.lock.acquire(timeout=COPY_SECONDS):
            return None
        session = self.group.sessions[0].sibling()
        try:
            if each not in self.queued or not session.call(jobs.withdraw, each.run.id, each.attempt.number):
                return False
            self._forget(each)
        except TrainrigError:
            return None  # The lane's own thread deals with its trouble.
        finally:
            self.lock.release()
            session.close_channel()
        with each.run.edit() as record:
            if record.status is Status.QUEUED:
                state.abort(record)
        return True

    def stop(self, reason: StopReason, grace: float) -> None:
        self.close()
        attempts = {each.run.id: each.attempt.number for each in self.queued}
        self.group.each(lambda session: session.call(jobs.stop_all, attempts, reason, grace))
        self.has_stopped = True

    def close(self) -> None:
        """It takes no more trials."""
        self.is_closed = True
        self.unsent.clear()

    def _sent_after_all(self, run: RunFolder) -> Attempt | None:
        """The host may have got a trial whose sending seemed to fail."""
        record = run.read()
        if record.status is not Status.UNSTARTED or not self.holds(last := record.attempts[-1]):
            return None
        task = self.group.sessions[0].call(tasks.status, last.task(run.id))
        if task.state == "absent" or task.reason in ("peer", "withdrawn"):
            return None
        with run.edit() as record:
            state.revive(record)
        return last

    def _forget(self, each: Queued) -> None:
        self.queued = [other for other in self.queued if other is not each]
