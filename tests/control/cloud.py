"""A simulated clock, cloud and hosts. They hold the truth, and check the promises as things happen."""

import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from trainrig.provision.cluster import stop_margin
from trainrig.provision.offers import Offer

START = 1_000_000.0
NOTICE_SECONDS = 120
RELEASE_SECONDS = 60


class Clock:
    def __init__(self):
        self.time, self._events, self._order = START, [], itertools.count()

    def now(self):
        return self.time

    def at(self, time, event):
        heapq.heappush(self._events, (max(time, self.time), next(self._order), event))

    def after(self, seconds, event):
        self.at(self.time + seconds, event)

    def run(self, until=math.inf):
        for _ in range(200_000):
            if not self._events or self._events[0][0] > until:
                return
            self.time, _, event = heapq.heappop(self._events)
            event()
        raise AssertionError("the history does not end")


@dataclass
class Job:
    run: str
    attempt: int
    work: float
    done_before: float
    fails: bool
    saves_every: float
    save_seconds: float
    """How long it takes to save when it is stopped. It does no work meanwhile."""
    began: float | None = None
    stopped: float | None = None
    ended: float | None = None
    reason: str | None = None
    exit_code: int | None = None
    is_fetched: bool = False

    def done(self, now):
        until = self.stopped or self.ended or now
        return min(self.work, self.done_before + until - (self.began or until))

    def saved(self, now):
        done = self.done(now)
        return (
            done
            if self.ended or not self.saves_every
            else done - (done - self.done_before) % self.saves_every
        )


@dataclass
class Machine:
    """It runs one job at a time, from a queue."""

    clock: Clock
    name: str
    offer: Offer
    start: float
    deadline: float
    end: float | None = None
    reclaim_at: float = math.inf
    ending: str | None = None
    """The reason with which it stops every job from now on."""
    silent_until: float = 0
    is_set_up: bool = False
    jobs: dict = field(default_factory=dict)
    watchers: list = field(default_factory=list)
    on_job_end: Callable = lambda: None

    def set_deadline(self, deadline):
        self.deadline = deadline
        if self.ending == "deadline":  # Each job reads the deadline for itself.
            self.ending = None

        def unless_moved(step):
            return lambda: self.deadline == deadline and step()

        self.clock.at(
            deadline - stop_margin(deadline - START), unless_moved(lambda: self.stop_all("deadline"))
        )
        self.clock.at(deadline, unless_moved(self.shut_down))

    def reclaim(self, notice):
        if self.end is None and self.reclaim_at == math.inf:
            self.reclaim_at = self.clock.time + NOTICE_SECONDS * notice
            if notice:
                self.stop_all("notice")
            self.clock.at(self.reclaim_at, self.shut_down)

    def shut_down(self):
        self.end = self.end or self.clock.time
        self.tell_watchers()

    def submit(self, job):
        self.jobs[job.run, job.attempt] = job
        if self.ending:
            self.stop(job, self.ending)
        self._start_next()

    def stop(self, job, reason):
        if job.ended is None and job.reason is None and self.end is None:
            job.reason, job.stopped = reason, self.clock.time
            self.clock.after(job.save_seconds if job.began else 0, lambda: self._end(job, 143))
            self.tell_watchers()

    def stop_all(self, reason):
        self.ending = self.ending or reason
        for job in self.jobs.values():
            self.stop(job, reason)

    def unfinished(self):
        return [job for job in self.jobs.values() if job.ended is None]

    def tell_watchers(self):
        watchers, self.watchers = self.watchers, []
        for watcher in watchers:
            self.clock.after(0, watcher)

    def _start_next(self):
        jobs = self.unfinished()
        if not any(job.began for job in jobs) and (job := next((j for j in jobs if not j.reason), None)):
            job.began = self.clock.time
            left = (job.work - job.done_before) / (2 if job.fails else 1)
            self.clock.after(left, lambda: job.reason or self._end(job, int(job.fails)))
        self.tell_watchers()

    def _end(self, job, code):
        if job.ended is None and self.end is None:
            job.ended, job.exit_code = self.clock.time, code
            self.on_job_end()
            self._start_next()


class Cloud:
    def __init__(self, clock, limit, releases):
        self.clock, self.limit, self._releases = clock, limit, releases
        self.machines = {}
        self.dry_until = {}
        """By zone, when spot comes back."""
        self.price_changes = {}
        """By zone, the times at which the spot price changes, each with the new price, in order."""
        self.down_until = 0
        """When the API answers again."""

    def alive(self):
        return [machine for machine in self.machines.values() if machine.end is None]

    def has_capacity(self, offer):
        return offer.market == "on-demand" or self.dry_until.get(offer.zone, 0) <= self.clock.time

    def price_history(self, offer):
        return [(0, offer.price), *self.price_changes.get(offer.zone if offer.market == "spot" else None, ())]

    def price(self, offer):
        return next(price for at, price in reversed(self.price_history(offer)) if at <= self.clock.time)

    def create(self, rental):
        assert rental.name not in self.machines, "a machine was created twice"
        machine = Machine(self.clock, rental.name, rental.offer, self.clock.time, rental.deadline)
        self.machines[rental.name] = machine
        if self._releases:
            machine.on_job_end = lambda: self.clock.after(RELEASE_SECONDS, self._release)
        self.set_deadline(machine, rental.deadline)

    def _release(self):
        """Ends the machines whose jobs have been over for a while. One that succeeded waits for its peers."""
        for machine in (machine for machine in self.alive() if any(j.began for j in machine.jobs.values())):
            succeeded = [key for key, job in machine.jobs.items() if job.exit_code == 0]
            peers = [
                other.jobs[key] for other in self.machines.values() for key in succeeded if key in other.jobs
            ]
            ends = [job.ended or math.inf for job in (*machine.jobs.values(), *peers)]
            is_told = all(j.began or j.is_fetched or j.reason == "withdrawn" for j in machine.jobs.values())
            if is_told and max(ends) + RELEASE_SECONDS <= self.clock.time:
                machine.shut_down()

    def set_deadline(self, machine, deadline):
        machine.set_deadline(deadline)
        assert self.cost(unattended=True) <= self.limit + 1e-6, (
            "the limit would be passed with nobody watching"
        )

    def delete(self, name, discards=False):
        if (machine := self.machines.get(name)) and machine.end is None:
            unfetched = [job for job in machine.jobs.values() if job.began and not job.is_fetched]
            assert discards or not unfetched, f"{name} was deleted before its results were fetched"
            machine.shut_down()

    def cost(self, unattended=False):
        """What has been charged. With `unattended`, machines also run to their end at the ceiling."""
        now, total = self.clock.time, 0
        for machine in self.machines.values():
            until = min(machine.end or math.inf, now)
            for at, price in reversed(self.price_history(machine.offer)):
                if (since := max(at, machine.start)) < until:
                    total, until = total + (until - since) * price, since
            if unattended and machine.end is None:
                total += max(0, min(machine.deadline, machine.reclaim_at) - now) * machine.offer.ceiling
        return total / 3600
