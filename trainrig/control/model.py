"""What a command wants (`Spec`), and what is known (`Status`). Times here are by this computer's clock."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

from trainrig.cluster.connect import MachineLost
from trainrig.cluster.outlook import Forecast
from trainrig.control import actions as do
from trainrig.control.actions import Action, AttemptId, HostId, Lane, Purpose
from trainrig.inventories.errors import TrainrigError
from trainrig.provision.cluster import UNUSED, Cluster
from trainrig.provision.errors import Refused
from trainrig.provision.offers import Offer
from trainrig.results.outcome import HostOutcome, RunOutcome
from trainrig.results.record import RunRecord
from trainrig.results.record import Status as RunStatus

A = TypeVar("A", bound=Action)
Key = tuple[type, Hashable]
_MACHINE_IS_ENDING = ("notice", "deadline", "shutdown")
_VACATES: dict[str | None, RunStatus] = {
    "notice": RunStatus.RECLAIMED,
    "move": RunStatus.MOVED,
    "fault": RunStatus.FAULTED,
}


class Timing(NamedTuple):
    """The loop's pauses, in seconds."""

    tick: float = 0.2
    """Between two looks at the stored spec and status, when nothing happens."""
    poll: float = 60
    copy: float = 1.5
    urgent_copy: float = 0.2
    retry: float = 2
    attend: float = 10
    """Between two renewals of the lease that keeps a host from sending messages."""
    silence: float = 900
    """After this, a silent host is given up, unless its deadline will tell what became of it."""
    shortest_wait: float = 10
    longest_wait: float = 300
    """Between two rounds of asking for machines."""


@dataclass(frozen=True)
class Spec:
    runs: Mapping[str, int | None] = field(default_factory=dict)
    """For each run, how many attempts came before this command's. With None, the run is only followed."""
    stops: Mapping[str, float] = field(default_factory=dict)
    """The runs that the user has asked to stop, from any terminal, each with its grace in seconds."""
    until: Literal["rented", "booted", "seen", "started", "ended"] = "ended"
    """When the loop ends. With "seen", it takes one look at each run and fetches what there is."""
    hosts: Lane = ()
    """Where `train` starts its runs. A command that `rents` uses its cluster's hosts."""
    rents: bool = False
    owns: bool = False
    """The command rented the cluster, so it may give up machines that still run."""
    keeps: bool = False
    """The user wants the whole cluster after a failure, so no machine is given up for being idle."""
    waits_until: float | None = None
    """If set, a first launch waits for capacity until then."""
    is_grid: bool = False
    one_machine_each: bool = False
    """Each run takes one machine, as a trial does. Otherwise a run takes all hosts together."""
    is_patient: bool = True
    """A silent host is tried again."""
    fetches_running: bool = True
    """A single look also fetches the output of a job that goes on."""
    refetches: bool = False
    """Runs that have been fetched are checked against their hosts again."""
    deadline: int | None = None
    """Where `extend` wants the deadline."""
    leftovers: Literal["fetch", "discard"] | None = None
    """What becomes of all results that are still on the cluster."""
    tears_down: bool = False
    """The cluster is torn down once its results are dealt with."""
    notifies: bool = False
    """The user has given an address for messages."""
    timing: Timing = Timing()  # noqa: RUF009 (a named tuple is immutable)

    @property
    def only_launches(self) -> bool:
        return self.until in ("rented", "booted")


class Done(NamedTuple):
    action: Action
    result: Any = None


class Failed(NamedTuple):
    action: Action
    error: TrainrigError


Fact = Done | Failed | Forecast


class Past(NamedTuple):
    """The last time that a step was taken."""

    action: Any
    ended: float
    result: Any = None
    error: TrainrigError | None = None
    failing_since: float = 0


class Round(NamedTuple):
    """One pass down the offers."""

    purpose: Purpose | None = None
    began: float = 0
    refusals: tuple[tuple[Offer, Refused], ...] = ()
    error: TrainrigError | None = None
    """A failure that says nothing about one offer, such as an outage."""
    resume_at: float = 0


@dataclass
class Status:
    """`cluster` and `runs` are the stored records. The rest is observed again after a crash."""

    cluster: Cluster | None = None
    runs: dict[str, RunRecord] = field(default_factory=dict)
    under_way: dict[Key, tuple[Action, float]] = field(default_factory=dict)
    history: dict[Key, Past] = field(default_factory=dict)
    reports: dict[tuple[AttemptId, HostId], HostOutcome] = field(default_factory=dict)
    told_to_stop: set[tuple[AttemptId, HostId, float]] = field(default_factory=set)
    started: set[AttemptId] = field(default_factory=set)
    """The attempts that this process has handed to their hosts."""
    copied_at: dict[AttemptId, float] = field(default_factory=dict)
    surveyed: dict[str, bool] = field(default_factory=dict)
    """Other runs, which must be fetched before their machines go, and whether each was told to stop."""
    room: dict[Lane, int] = field(default_factory=dict)
    """For each lane that is prepared, how many attempts it could run at once."""
    failed_preparations: dict[tuple[Lane, ...], Past] = field(default_factory=dict)
    ending: set[HostId] = field(default_factory=set)
    """Hosts that have said that their machine is about to end."""
    lost: set[HostId] = field(default_factory=set)
    """Hosts whose machine the cloud has said to be gone."""
    vacating: dict[HostId, RunStatus] = field(default_factory=dict)
    """Hosts that jobs are leaving, for a move or after a notice."""
    has_retired: bool = False
    offers: tuple[Offer, ...] = ()
    round: Round = Round()  # noqa: RUF009 (a named tuple is immutable)
    refusal_seconds: float = 0
    """How long the last round of refusals took."""
    decision: str = ""
    forecast: Forecast = field(default_factory=Forecast)

    @property
    def has_given_up(self) -> bool:
        return (do.GiveUp, None) in self.history

    @property
    def errors(self) -> list[TrainrigError]:
        """What the command raises once the loop has ended."""
        cause = [self.history[do.GiveUp, None].action.error] if self.has_given_up else []
        unrecorded = [
            past.error for (kind, _), past in self.history.items() if kind in (do.Finish, do.Cancel)
        ]
        return [error for error in (*cause, *unrecorded) if error]

    def last(self, kind: type[Action], subject: Hashable = None) -> Past | None:
        return self.history.get((kind, subject))

    def error(self, kind: type[Action], subject: Hashable = None) -> TrainrigError | None:
        return past.error if (past := self.history.get((kind, subject))) else None

    def age(self, now: float, kind: type[Action], subject: Hashable = None) -> float:
        """Returns the seconds since the step last ended, however it did."""
        return now - past.ended if (past := self.history.get((kind, subject))) else math.inf

    def in_progress(self, kind: type[A]) -> Iterator[A]:
        return (action for action, _ in self.under_way.values() if type(action) is kind)

    def outcome(self, run: str) -> RunOutcome | None:
        """Returns this process's verdict on the run's last attempt, if it has reached one."""
        record = self.runs.get(run)
        past = self.last(do.Finish, attempt_id(record)) if record and record.attempts else None
        return past.action.outcome if past else None

    def round_for(self, purpose: Purpose) -> Round:
        return self.round if self.round.purpose == purpose else Round(purpose)

    def begin(self, action: Action, now: float) -> None:
        self.under_way[type(action), action.subject] = action, now

    def apply(self, fact: Fact, now: float) -> None:
        if isinstance(fact, Forecast):
            self.forecast = fact
            return
        action = fact.action
        key = type(action), action.subject
        _, began = self.under_way.pop(key, (action, now))
        if isinstance(fact, Done):
            self.history[key] = Past(action, now, fact.result)
            self._learn(action, fact.result, now)
            return
        earlier = self.history.get(key)
        since = earlier.failing_since if earlier and earlier.error else now
        self.history[key] = Past(action, now, None, fact.error, since)
        if isinstance(action, do.Watch | do.Stop | do.Fetch) and isinstance(fact.error, MachineLost):
            self.lost.add(action.subject[1] if isinstance(action, do.Fetch) else action.subject)
        elif isinstance(action, do.Rent) and isinstance(fact.error, Refused):
            last = self.round_for(action.purpose)
            refusals = (*last.refusals, (action.rentals[0].offer, fact.error))
            self.round = last._replace(refusals=refusals, began=last.began or began)
            self.refusal_seconds = now - self.round.began
        elif isinstance(action, do.Rent | do.Price):
            self.round = self.round_for(action.purpose)._replace(error=fact.error)
        elif isinstance(action, do.Start):
            self.started = {attempt for attempt in self.started if attempt[0] != action.run}
        elif isinstance(action, do.Prepare):
            self.failed_preparations[action.subject] = self.history[key]

    def _learn(self, action: Action, result: Any, now: float) -> None:
        match action:
            case do.Watch(host):
                for attempt, seen in result.items():
                    self.reports[attempt, host] = seen
                    if not seen.waiting:
                        self.copied_at.setdefault(attempt, now)
                    if seen.reason in _MACHINE_IS_ENDING:
                        self.ending.add(host)
                    if seen.reason in _VACATES:
                        self.vacating[host] = _VACATES[seen.reason]
            case do.Copy(_, record):
                self.copied_at[attempt_id(record)] = now
            case do.Stop(host, attempts, _, grace):
                self.told_to_stop.update((attempt, host, grace) for attempt in attempts)
            case do.Fetch(subject, _, seen):
                self.reports[subject] = replace(seen, fetched=seen.state == "ended")
            case do.ReadBucket() if result:
                self.reports.update(result)
            case do.Prepare(lanes):
                self.room.update(zip(lanes, result, strict=True))
            case do.Start(_, run) if result:
                self.started.add((run, result))
            case do.Price():
                self.offers = result
            case do.Rent(_, purpose):
                self.round = Round(purpose)
            case do.EndRound(purpose, resume_at):
                self.round = Round(purpose, resume_at=resume_at)
            case do.Vacate(hosts):
                self.vacating = dict.fromkeys(hosts, RunStatus.MOVED) | self.vacating
            case do.Retire(_, why):
                self.has_retired = True
                if why not in UNUSED:
                    self.round, self.decision = Round(), ""
            case do.Survey():
                self.surveyed.update(result)
            case do.Announce(decision):
                self.decision = decision


def attempt_id(record: RunRecord) -> AttemptId:
    return record.id, record.attempts[-1].number


def lane_of(record: RunRecord) -> Lane:
    """Returns the hosts of the run's last attempt."""
    return tuple(zip(record.attempts[-1].hosts, record.attempts[-1].machines, strict=True))
