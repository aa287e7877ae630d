"""A simulated trainrig process: the real loop, with a store in memory and workers that act on `cloud.py`.

Each worker is a generator that yields the seconds that its next step takes. A crash can fall between any two.
"""

from dataclasses import replace

from tests.control.cloud import NOTICE_SECONDS, Job
from trainrig.cluster.connect import MachineLost
from trainrig.control import actions as do
from trainrig.control.loop import take_turn
from trainrig.control.model import Done, Failed, Status, attempt_id, lane_of
from trainrig.control.work import names_of
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.vocabulary import Host
from trainrig.provision import errors, facts
from trainrig.provision.charges import average_price, is_unsettled
from trainrig.provision.cluster import Intent
from trainrig.remote.errors import RemoteError, Unreachable
from trainrig.results import state
from trainrig.results.outcome import HostOutcome
from trainrig.results.record import Attempt
from trainrig.results.record import Status as RunStatus

_ONLY_LOOK = (do.Watch, do.Copy, do.Price, do.Poll, do.Settle, do.SetUp, do.Prepare)
_AT_ONCE = (do.Announce, do.Warn, do.EndRound, do.Vacate, do.GiveUp, do.FallBack, do.FetchRest)
_AT_ONCE += (do.Notify, do.NotifyEnd, do.Attend)
_AFTER_THE_SAVE = 0.15
"""The share of `set_up` that needs the job's last save: the restore, and the start up to the first step."""


class Process:
    def __init__(self, history, spec, on_exit=lambda status: None):
        self.history, self.spec, self._on_exit = history, spec, on_exit
        self.clock, self.cloud, self.disk = history.clock, history.cloud, history.disk
        self.status, self.is_alive, self.asleep_until = Status(), True, 0
        self._inbox, self._turn_at = [], None
        self.schedule_turn(self.clock.time)

    def read(self, status, _facts):
        disk = self.disk
        status.cluster = disk.cluster or replace(disk.last_cluster, is_going_down=True)
        status.runs.update({run: disk.runs[run] for run in (*self.spec.runs, *status.surveyed)})
        return replace(self.spec, stops=disk.stops)

    def observe(self, status):
        news, self._inbox = self._inbox, []
        return [*news, self.history.forecast()] if self.spec.rents else news

    def start(self, action):
        self.history.note(action)
        worker = getattr(self, f"_{type(action).__name__.lower()}", None)
        if isinstance(action, _AT_ONCE):
            self._report(Done(action))
        else:
            self._later(0, lambda: self._advance(action, worker(action)))

    def _later(self, seconds, step):
        def unless_dead():
            if self.is_alive and self.clock.time < self.asleep_until:
                self.clock.at(self.asleep_until, unless_dead)
            elif self.is_alive:
                step()

        self.clock.after(seconds, unless_dead)

    def schedule_turn(self, time):
        if self._turn_at is None or time < self._turn_at:
            self._turn_at = time
            self._later(time - self.clock.time, lambda: self._turn_at == time and self._turn())

    def _turn(self):
        self._turn_at = None
        if (until := take_turn(self.status, self, self, self.clock)) is None:
            self.is_alive = False
            self._on_exit(self.status)
        else:
            self.schedule_turn(until)

    def _advance(self, action, worker):
        try:
            pause = next(worker)
        except StopIteration as end:
            self._report(Done(action, end.value))
        except TrainrigError as error:
            self._report(Failed(action, error))
        else:
            if callable(pause):
                pause(lambda: self._later(0, lambda: self._advance(action, worker)))
            else:
                self._later(pause * self.history.case.latency, lambda: self._advance(action, worker))
        if not isinstance(action, _ONLY_LOOK):
            self.history.after_step(self)

    def _report(self, fact):
        self._inbox.append(fact)
        self.schedule_turn(self.clock.time)

    def _news(self, machines, seconds):
        """A worker yields this to wait until one of the machines has news, or the seconds are over."""

        def wait(go_on):
            calls = [go_on]
            self.clock.after(seconds, once := lambda: calls and calls.pop()())
            for machine in machines:
                machine.watchers.append(once)

        return wait

    def _api(self):
        yield 1
        if self.clock.time < self.cloud.down_until:
            yield 60
            raise errors.Unreachable("The API does not answer.")

    def _ssh(self, host):
        machine = self.cloud.machines[host[1]]
        if machine.end is None and self.clock.time >= machine.silent_until:
            return machine
        yield 30
        if self.clock.time >= self.cloud.down_until and self.disk.cluster:
            self._observe_machines()
        now, rental = self.clock.time, self.disk.cluster and self.disk.cluster.rental_of(host[1])
        if not rental or rental.state != "up" or rental.why_ended == "gone" or rental.was_reclaimed_by(now):
            raise MachineLost(f"{host[0]} is gone.")
        raise Unreachable(f"{host[0]} does not answer.")

    def _observe_machines(self):
        for rental in self.disk.cluster.rentals:
            if rental.state == "up" and (machine := self.cloud.machines[rental.name]).end:
                why = "reclaimed" if machine.reclaim_at <= machine.end else "gone"
                self.disk.record(facts.Lost(rental.name, why, machine.end))

    def _poll(self, _):
        yield from self._api()
        self.disk.live()
        self._observe_machines()

    def _settle(self, _):
        yield from self._api()
        for rental in self.disk.live().rentals:
            if is_unsettled(rental, self.clock.time):
                until, prices = (
                    min(rental.bills_until, self.clock.time),
                    self.cloud.price_history(rental.offer),
                )
                self.disk.record(facts.Settled(rental.name, average_price(prices, rental, until), until))

    def _price(self, _):
        yield from self._api()
        return tuple(replace(offer, price=self.cloud.price(offer)) for offer in self.history.offers)

    def _rent(self, action):
        names = names_of(*action.rentals)
        yield from self._api()
        try:
            if names_of(*self.disk.live().launching) != names:
                self.disk.record(facts.Requested(action.rentals))
                for rental in action.rentals:
                    yield from self._create(rental)
            elif not all(name in self.cloud.machines for name in names):
                self.disk.record(facts.Retired(names, "failed"))
                return
            yield 30
            if any(self.cloud.machines[name].end for name in names):
                raise errors.NoCapacity("A machine ended as it started.")
            hosts = {r.name: (Host(f"host-{r.place}", "address", machine_id=r.name),) for r in action.rentals}
            self.disk.record(facts.Started(hosts))
        except (errors.Refused, errors.Outdated):
            self.disk.record(facts.Retired(names, "failed"))
            raise

    def _create(self, rental):
        yield 2
        if self.disk.stops.keys() >= self.spec.runs.keys() or rental.deadline <= self.clock.time:
            raise errors.Outdated("The launch was called off.")
        intent = Intent("machine", rental.name, "region", self.clock.time)
        self.disk.record(facts.IntentsChanged(added=(intent,)))
        if not self.cloud.has_capacity(rental.offer):
            self.disk.record(facts.IntentsChanged(removed=[intent]))
            raise errors.NoCapacity("No capacity.")
        self.cloud.create(rental)
        if self.history.loses_reply():
            yield 60
            raise errors.Unreachable("The reply was lost.")

    def _boot(self, action):
        yield 40
        if action.subject in self.history.unbootable:
            raise Unreachable("It does not boot.")
        yield max(0, self.cloud.machines[action.subject].silent_until - self.clock.time)
        yield from self._ssh((action.subject, action.subject))

    def _retire(self, action):
        if self.history.is_disk_full:
            raise errors.Unwritable("No space left on device.")
        self.disk.record(facts.Retired(*action))
        yield 0

    def _delete(self, action):
        yield from self._api()
        self.disk.live()
        for name in action.subject:
            self.cloud.delete(name)
        yield 1
        self.disk.record(facts.Deleted(action.subject, self.clock.time, is_confirmed=True))

    def _setdeadline(self, action):
        names, machines = names_of(*action.rentals), []
        for name in names:
            machines.append((yield from self._ssh((name, name))))
        held = {rental.name: rental.deadline for rental in self.disk.live().serving}
        if not action.is_extension and any(held.get(r.name) != r.deadline for r in action.rentals):
            raise errors.Outdated("Another command has moved the deadline.")
        self.disk.record(facts.DeadlineMoving(names, action.deadline, action.is_extension))
        for name in names:
            yield 1
            self.cloud.set_deadline((yield from self._ssh((name, name))), action.deadline)
        yield 1
        self.disk.record(facts.DeadlineMoved(names, action.deadline))

    def _work_on(self, hosts, seconds):
        ready_at, machines = self.clock.time + seconds, [self.cloud.machines[name] for _, name in hosts]
        while self.clock.time < ready_at - 1e-6 and not any(machine.end for machine in machines):
            yield self._news(machines, ready_at - self.clock.time)

    def _setup(self, action):
        yield from self._work_on(action.subject, (1 - _AFTER_THE_SAVE) * self.history.case.set_up)
        for host in action.subject:
            (yield from self._ssh(host)).is_set_up = host[1] not in self.history.broken
            if host[1] in self.history.broken:
                raise RemoteError("A step failed.")

    def _prepare(self, action):
        hosts = [host for lane in action.subject for host in lane]
        is_set_up = all(self.cloud.machines[name].is_set_up for _, name in hosts)
        yield from self._work_on(hosts, (_AFTER_THE_SAVE if is_set_up else 1) * self.history.case.set_up)
        room = []
        for lane in action.subject:
            machines = []
            for host in lane:
                machines.append((yield from self._ssh(host)))
            room.append(int(not any(machine.unfinished() for machine in machines)))
        return room

    def _start(self, action):
        lane, run, disk = action.subject, action.run, self.disk
        yield 1
        machine = yield from self._ssh(lane[0])
        if run in disk.stops or (action.taken_from and machine.unfinished()):
            return None
        if action.taken_from and not self._withdraw(action.taken_from, run):
            return None
        number, (hosts, machines) = len(disk.runs[run].attempts) + 1, map(list, zip(*lane, strict=True))
        attempt = Attempt(number, hosts, machines, self.clock.time, {}, waiting=self.spec.is_grid)
        with disk.edit(run) as record:
            state.start(record, attempt)
            record.storage = {"url": "s3://bucket"} if self.history.case.has_bucket else None
        try:
            for host in lane:
                yield 0
                machine = yield from self._ssh(host)
                self.history.check_start(run, number)
                case, fails = self.history.case, run in self.history.failing
                machine.submit(
                    Job(run, number, case.work, disk.done[run], fails, case.saves_every, case.save_seconds)
                )
        except TrainrigError:
            for machine in map(self.cloud.machines.get, machines):
                if (job := machine.jobs.get((run, number))) and self.clock.time >= machine.silent_until:
                    machine.stop(job, "peer")
            with disk.edit(run) as record:
                state.abort(record)
            raise
        self.history.after_start(machine)
        return number

    def _withdraw(self, host, run):
        machine, record = self.cloud.machines[host[1]], self.disk.runs[run]
        job = machine.jobs.get(attempt_id(record))
        if machine.end or not job or job.began or job.reason or record.status is not RunStatus.QUEUED:
            return False
        machine.stop(job, "withdrawn")
        with self.disk.edit(run) as record:
            state.abort(record)
        return True

    def _watch(self, action):
        machine = yield from self._ssh(action.subject)

        def look():
            return {attempt_id(r): self._look(machine, r, seen) for r, seen in action.attempts}

        if action.wait and list(look().values()) == [seen for _, seen in action.attempts]:
            yield self._news([machine], self.spec.timing.poll)
        yield 0.5
        yield from self._ssh(action.subject)
        return look()

    def _look(self, machine, record, seen):
        if (job := machine.jobs.get(attempt_id(record))) is None:
            return HostOutcome(seen.host, "absent", waiting=seen.waiting)
        current = self.disk.runs[record.id]
        if job.began and current.attempts[-1].waiting and attempt_id(current) == attempt_id(record):
            with self.disk.edit(record.id) as current:
                state.begin(current, job.began)
        if job.reason == "notice" != seen.reason and self.disk.cluster and len(record.hosts) == 1:
            self.disk.record(facts.Lost(machine.name, "reclaimed", self.clock.time + NOTICE_SECONDS))
        ending = "running" if job.ended is None else "ended"
        return HostOutcome(
            seen.host, ending, job.exit_code, job.reason, job.ended or 0, waiting=not job.began
        )

    def _copy(self, action):
        yield 2
        machine = yield from self._ssh(action.subject)
        self._bring_home(machine, machine.jobs[attempt_id(action.record)])

    def _bring_home(self, machine, job):
        saved = job.saved(machine.end or self.clock.time)
        self.disk.done[job.run] = max(self.disk.done[job.run], min(saved, job.work - 1))

    def _stop(self, action):
        yield 0.5
        machine = yield from self._ssh(action.subject)
        for job in filter(None, map(machine.jobs.get, action.attempts)):
            machine.stop(job, action.reason)

    def _fetch(self, action):
        attempt, host = action.subject
        yield 10
        machine = yield from self._ssh(host)
        job = machine.jobs[attempt]
        if job.run in self.history.unsaveable:
            raise TrainrigError("A result cannot be read.")
        self._bring_home(machine, job)
        job.is_fetched = job.is_fetched or action.seen.state == "ended"

    def _readbucket(self, action):
        yield 10
        found, lane = {}, lane_of(action.record)
        for rank, seen in action.silent:
            machine = self.cloud.machines[lane[rank][1]]
            if not ((job := machine.jobs.get(action.subject)) and job.began):
                continue
            self._bring_home(machine, job)
            if job.ended:
                job.is_fetched, end = True, ("ended", job.exit_code, job.reason, job.ended, seen.machine)
                outcome = HostOutcome(seen.host, *end, fetched=True, unreachable=seen.unreachable)
                found[action.subject, lane[rank]] = outcome
        return found

    def _finish(self, action):
        (run, number), outcome = action
        yield 0
        with self.disk.edit(run) as record:
            if not outcome.status.is_active and record.attempts[-1].number == number:
                state.end(record, outcome, self.clock.time)

    def _cancel(self, action):
        yield 0
        with self.disk.edit(action.subject) as record:
            if record.awaits_attempt:
                state.cancel(record, self.clock.time)

    def _survey(self, action):
        yield 1
        cluster, found = self.disk.cluster, {}
        if self.history.is_down(self):
            self.disk.request_stops()
        names = action.subject or (names_of(*cluster.rentals) if cluster else ())
        for record in self.disk.runs.values():
            if record.attempts and not record.fetched and set(names) & set(record.attempts[-1].machines):
                found |= {} if record.id in self.spec.runs else {record.id: False}
        for machine in (m for m in self.cloud.alive() if m.name in names and found):
            for job in machine.unfinished() if self.clock.time >= machine.silent_until else ():
                machine.stop(job, "user")
                found[job.run] = True
        yield 5
        return found

    def _clearidle(self, _):
        yield 1
        return True

    def _teardown(self, _):
        while self.clock.time < self.cloud.down_until:
            yield self.cloud.down_until - self.clock.time
        if self.disk.cluster:
            self.disk.record(facts.TeardownBegan())
            self._observe_machines()
        for machine in self.cloud.alive():
            yield 1
            self.cloud.delete(machine.name, discards=self.spec.leftovers == "discard")
        yield 1
        self.disk.forget(self.clock.time)
