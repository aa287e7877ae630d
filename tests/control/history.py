"""One simulated `run`, with everything that befalls it."""

import copy
import math
import random
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from tests.control.cloud import START, Clock, Cloud
from tests.control.process import Process
from trainrig.cluster.outlook import Forecast
from trainrig.control import actions as do
from trainrig.control.deadlines import extended_deadline
from trainrig.control.model import Spec, Timing, attempt_id
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.schema import Inventory
from trainrig.provision import facts
from trainrig.provision.cluster import Cluster, Controller, Rental
from trainrig.provision.errors import GoingDown
from trainrig.provision.offers import Offer
from trainrig.results.record import Claim, RunRecord, Status

HOUR = 3600
TIMING = Timing(tick=150, poll=600, copy=600, urgent_copy=10, retry=30, shortest_wait=30)
SPOT = tuple(
    Offer("type", "region", zone, "spot", price=price, on_demand_price=3, ceiling=3)
    for zone, price in (("a", 1), ("b", 1.2))
)
ON_DEMAND = Offer("type", "region", "a", "on-demand", price=3, on_demand_price=3, ceiling=3)

SMALL = Offer("small", "region", "a", "on-demand", price=0.01, on_demand_price=0.01, ceiling=0.01)


@dataclass(frozen=True)
class Case:
    machines: int = 1
    trials: int = 0
    """With none, it is a single run on all machines."""
    work: float = 1500
    lifetime: float = 30 * HOUR
    budget: float | None = None
    finish_within: float | None = None
    fallback: bool = False
    idle: float | None = None
    relaunches: int | None = None
    notifies: bool = False
    detaches: bool = False
    """A rented controller takes over once the job has started."""
    has_bucket: bool = False
    """Then a job's end is in the bucket at once, and machines end themselves."""
    saves_every: float = 0
    """With none, all that the job has done is saved at once."""
    save_seconds: float = 20
    set_up: float = 120
    latency: float = 1
    """It scales the time of all other steps: calls to the cloud, a boot, a fetch."""


@cache
def _inventory(case):
    limits = {"lifetime": case.lifetime, "finish_within": case.finish_within, "idle": case.idle}
    limits = {key: f"{value}s" for key, value in limits.items() if value} | {"budget": case.budget}
    limits |= {} if case.relaunches is None else {"relaunches": case.relaunches}
    machines = {"type": "type", "count": case.machines, "on_demand_fallback": case.fallback}
    return Inventory(provider="aws", machines=machines, limits=limits)


class Disk:
    """What outlives a process. Every change replaces a record, as a write to a file does."""

    def __init__(self, cluster, runs):
        self.cluster = self.last_cluster = cluster
        self.runs, self.stops, self.done = runs, {}, dict.fromkeys(runs, 0.0)

    def live(self):
        if self.cluster is None or self.cluster.is_going_down:
            raise GoingDown("c")
        return self.cluster

    def record(self, fact):
        self.cluster = self.last_cluster = facts.apply(self.cluster or self.live(), fact)

    def forget(self, now):
        names = [rental.name for rental in self.last_cluster.rentals]
        self.cluster, self.last_cluster = (
            None,
            facts.apply(self.last_cluster, facts.Deleted(names, now, True)),
        )

    def request_stops(self):
        self.stops = dict.fromkeys(self.runs, 60)

    @contextmanager
    def edit(self, run):
        record = copy.copy(self.runs[run])
        record.attempts = [*record.attempts[:-1], *map(copy.copy, record.attempts[-1:])]
        record.timeline, record.timings = list(record.timeline), dict(record.timings)
        yield record
        self.runs[run] = record


class History:
    timing = TIMING
    ceiling: float = 3

    def __init__(self, case, seed=0):
        self.case, self.chance, self.clock = case, random.Random(seed), Clock()
        self.offers = (*SPOT, ON_DEMAND) if case.fallback or case.finish_within else SPOT
        own = Rental("controller", 0, SMALL, START, "up", deadline=START + case.lifetime + HOUR)
        self.set_aside = case.detaches * own.cost(lambda offer: offer.ceiling, 0, math.inf)
        self.worst_case = min(
            (case.budget or math.inf) - self.set_aside, case.machines * self.ceiling * case.lifetime / HOUR
        )
        self.cloud = Cloud(self.clock, self.worst_case, case.has_bucket)
        cluster = Cluster("id", "c", Path(), _inventory(case), "me", "1", False, START)
        cluster = replace(
            cluster, worst_case=self.worst_case, relaunch_limit_is_set=case.relaunches is not None
        )
        grid = "grid" if case.trials else None
        names = [f"run-{number}" for number in range(case.trials or 1)]
        runs = {
            name: RunRecord(name, ["job"], grid=grid, managed=Claim("c", None, 0, grid)) for name in names
        }
        self.disk = Disk(cluster, runs)
        self.copy = None
        """The user's copy of the cluster's record, while a controller has the run."""
        if case.detaches:
            self.disk.record(facts.ControllerRented((own,)))
        self.failing, self.lost_replies, self.progresses, self.knows_work = set(), 0.0, True, True
        self.unbootable, self.broken, self.unsaveable, self.is_disk_full = set(), set(), set(), False
        self.log, self.errors, self.steps, self.crash_after = [], [], 0, None
        self.restart_after, self.script, self._downs = 0.0, [], []
        self.run()

    def play(self):
        """Lets everything happen, and checks the promises that hold at the end."""
        self.clock.run()
        assert not self.controller.is_alive
        assert self.cloud.cost() <= self.cloud.limit + 1e-6
        return self

    def at(self, seconds, event, *arguments, **options):
        self.clock.at(START + seconds, lambda: event(*arguments, **options))
        return self

    def run(self):
        """Starts the `run` command, which releases its cluster when its loop has ended."""
        case = self.case
        spec = Spec(dict.fromkeys(self.disk.runs, 0), rents=True, owns=True, fetches_running=False)
        spec = replace(
            spec, is_grid=bool(case.trials), one_machine_each=bool(case.trials), timing=self.timing
        )
        spec = replace(spec, notifies=case.notifies)
        spec = replace(spec, waits_until=START + case.lifetime)
        if case.detaches and not self.copy:
            self.controller = Process(self, replace(spec, until="started", notifies=False), self._hand_over)
        else:
            self.controller = Process(self, spec, self._release)

    def _hand_over(self, status):
        if not (self.disk.cluster and any(record.status.is_active for record in self.disk.runs.values())):
            return self._release(status)
        controller = Controller("id", "rented", ("region",), runs=tuple(self.disk.runs))
        self.copy = facts.apply(self.disk.cluster, facts.ControllerChanged(controller))
        self.disk.record(facts.ControllerChanged(replace(controller, is_here=True)))
        return self.run()

    def lose_controller(self, noticed_after):
        """The controller dies for good. Later the user takes its last report, and runs `down`."""

        def take_back():
            if theirs := self.disk.cluster:
                self.disk.cluster = self.copy
                self.disk.record(facts.Mirrored(theirs))
                self.disk.record(facts.ControllerEnded(self.clock.time))
                self.down()

        if self.copy and self.controller.is_alive:
            self.controller.is_alive = False
            self.clock.after(noticed_after, take_back)

    def _release(self, status):
        self.errors += status.errors
        self.controller = Process(
            self, Spec(leftovers="fetch", tears_down=True, timing=TIMING), self._released
        )

    def _released(self, status):
        self.errors += status.errors
        self.ended_at = self.clock.time

    def stop(self):
        self.disk.request_stops()

    def down(self, discard=False):
        spec = Spec(leftovers="discard" if discard else "fetch", tears_down=True, timing=TIMING)
        self._downs.append(Process(self, spec, lambda status: self.errors.extend(status.errors)))

    def extend(self, seconds):
        try:
            deadline = extended_deadline(self.disk.live(), seconds, self.clock.time)
        except TrainrigError:
            return
        self.cloud.limit = (self.case.budget or math.inf) - self.set_aside
        Process(self, Spec(deadline=deadline, timing=TIMING))

    def reclaim(self, notice=True, dry_for=0, which=0):
        if spot := [machine for machine in self.cloud.alive() if machine.offer.market == "spot"]:
            (machine := spot[which % len(spot)]).reclaim(notice)
            for job in machine.unfinished() if notice and not self.case.trials else ():
                self._pass_notice_on(job)
        self.shortage(dry_for)

    def _pass_notice_on(self, job):
        for machine in self.cloud.alive():
            if part := machine.jobs.get((job.run, job.attempt)):
                machine.stop(part, "notice")

    def remove(self, which):
        """Someone deletes a machine in the cloud's console."""
        self.cloud.alive()[which].shut_down()

    def shortage(self, seconds, zones="ab"):
        self.cloud.dry_until |= dict.fromkeys(zones, self.clock.time + seconds)

    def reprice(self, zone, price):
        changes = self.cloud.price_changes.setdefault(zone, [])
        changes += [] if changes else [(0, next(offer.price for offer in self.offers if offer.zone == zone))]
        changes.append((self.clock.time, price))

    def outage(self, seconds):
        self.cloud.down_until = self.clock.time + seconds

    def silence(self, seconds):
        for machine in self.cloud.alive()[:1]:
            machine.silent_until = self.clock.time + seconds

    def sleep(self, seconds):
        self.controller.asleep_until = self.clock.time + seconds

    def crash(self):
        if self.controller.is_alive:
            self.controller.is_alive = False
            self.clock.after(self.restart_after, lambda: self.disk.cluster and self.run())

    def statuses(self):
        return [record.status for record in self.disk.runs.values()]

    def attempts(self, run="run-0"):
        return [attempt.status for attempt in self.disk.runs[run].attempts]

    def taken(self, kind):
        return [action for _, action in self.log if isinstance(action, kind)]

    def forecast(self):
        left = [self.case.work - self._done(r) for r in self.disk.runs.values() if not _is_finished(r)]
        at_once = self.case.machines if self.case.trials else 1
        seconds = max([sum(left) / at_once, *left]) if self.knows_work else None
        every = self.case.saves_every
        has_saved = every and any(
            job.done(machine.end or self.clock.time) - job.done_before >= every
            for machine in self.cloud.machines.values()
            for job in machine.jobs.values()
        )
        return Forecast(
            seconds,
            resumes=True,
            has_stepped=True,
            progressed=self.progresses,
            save_interval=every * has_saved,
        )

    def _done(self, record):
        """A running job reports its progress, saved or not."""
        machine = record.status is Status.RUNNING and self.cloud.machines[record.attempts[-1].machines[0]]
        job = machine and machine.jobs.get(attempt_id(record))
        return job.done(machine.end or self.clock.time) if job else self.disk.done[record.id]

    def after_start(self, machine):
        pass

    def is_down(self, process):
        return process in self._downs

    def loses_reply(self):
        return self.chance.random() < self.lost_replies

    def note(self, action):
        self.log.append((self.clock.time - START, action))
        if self.disk.stops:
            assert not isinstance(action, do.Rent | do.Start), "it went on after a stop"

    def after_step(self, process):
        self.steps += process is self.controller
        if self.steps == self.crash_after:
            self.crash_after = None
            self.crash()

    def check_start(self, run, number):
        for machine in self.cloud.machines.values():
            for job in (job for job in machine.jobs.values() if job.run == run and job.attempt != number):
                is_going = machine.end is None and job.ended is None and job.reason is None
                assert not is_going, f"{run} is running twice"
        earlier = self.disk.runs[run].attempts[:-1]
        assert not any(a.status in (Status.SUCCEEDED, Status.FAILED) for a in earlier), f"{run} was repeated"
        for attempt in earlier:
            jobs = [self.cloud.machines[name].jobs.get((run, attempt.number)) for name in attempt.machines]
            assert not all(job and job.exit_code == 0 and job.is_fetched for job in jobs), (
                f"{run} was repeated"
            )


def _is_finished(record):
    return record.status in (Status.SUCCEEDED, Status.FAILED)
