"""Deciding which hosts are made ready, and which of them each run starts on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from trainrig.cluster.connect import MachineLost
from trainrig.control import actions as do
from trainrig.control.actions import Action, Lane
from trainrig.control.following import is_worth_waiting
from trainrig.control.model import Past, Spec, Status, lane_of
from trainrig.control.work import (
    Work,
    has_started_any,
    hosts_of,
    movable_trials,
    queued_trials,
    wants_machines,
)
from trainrig.provision.cluster import Rental
from trainrig.provision.errors import is_retryable
from trainrig.remote.errors import RemoteError, Unreachable

_CHANGING_MACHINES = (do.Survey, do.FetchRest, do.Retire, do.Delete, do.Price, do.Rent)


def start_attempts(
    spec: Spec, status: Status, work: Work, now: float, steps: Sequence[Action]
) -> Iterator[Action]:
    """`steps` are the other actions that are under way, or have just been decided."""
    if not wants_machines(spec, status, work):
        return
    yield from (do.Boot(rental.name) for rental in unbooted(spec, status, work))
    queued = queued_trials(spec, work)
    if not (work.todo or queued or spec.only_launches):
        return
    usable, failures = usable_lanes(spec, status, work, now)
    if not usable:
        yield from _without_hosts(spec, status, work, failures, now) if not queued else ()
        return
    if spec.only_launches:
        return
    not_ready = set(hosts_of(*unbooted(spec, status, work)))
    not_ready.update(host for action in status.in_progress(do.SetUp) for host in action.subject)
    unprepared = tuple(lane for lane in usable if lane not in status.room)
    is_preparing = any(set(action.subject) & set(usable) for action in status.in_progress(do.Prepare))
    is_waiting = status.age(now, do.Prepare, unprepared) < spec.timing.retry or any(
        not_ready.intersection(lane) for lane in unprepared
    )
    if unprepared and not (is_preparing or is_waiting):
        yield do.Prepare(unprepared, (work.todo or queued)[0].id, may_be_busy=has_started_any(spec, status))
    ready = [lane for lane in usable if lane in status.room and _is_answering(spec, status, lane, now)]
    # A job reads its time to save from the deadline when it starts.
    if not ready or any(isinstance(step, do.SetDeadline) for step in steps):
        return
    if work.todo:
        is_renting = any(isinstance(step, _CHANGING_MACHINES) for step in steps)
        is_replacing = spec.rents and status.cluster and (status.cluster.spares or work.leaving)
        yield from _deal(status, work, ready, may_queue=not (unprepared or is_renting or is_replacing))
    else:
        yield from _steal(spec, status, work, ready, now)


def unbooted(spec: Spec, status: Status, work: Work) -> list[Rental]:
    """Returns the rented machines that serve, and that this process has not yet logged in to."""
    serving = status.cluster.serving if status.cluster and spec.rents and spec.until != "rented" else ()
    wanted = (r for r in serving if r.deadline and not r.why_ended and r not in work.leaving)
    return [rental for rental in wanted if _needs_boot(status, rental)]


def _needs_boot(status: Status, rental: Rental) -> bool:
    """A failed login is tried again once the machine has answered something else."""
    if (boot := status.last(do.Boot, rental.name)) is None:
        return True
    watches = (status.last(do.Watch, host) for host in hosts_of(rental))
    return isinstance(boot.error, Unreachable) and any(
        w and not w.error and w.ended > boot.ended for w in watches
    )


def usable_lanes(spec: Spec, status: Status, work: Work, now: float) -> tuple[list[Lane], list[Past]]:
    """Returns the lanes that can take an attempt, and the failures that rule out the others."""
    lanes = _lanes(spec, status, work)
    failures = {lane: failure for lane in lanes if (failure := _failure(spec, status, lane, lanes, now))}
    return [lane for lane in lanes if lane not in failures], list(failures.values())


def _lanes(spec: Spec, status: Status, work: Work) -> list[Lane]:
    """Returns the sets of hosts that an attempt may be sent to."""
    cluster = status.cluster
    hosts = hosts_of(*cluster.serving) if spec.rents and cluster else spec.hosts
    machines: dict[str | None, Lane] = {}
    for name, machine in hosts:
        key = machine or name if spec.one_machine_each else None
        machines[key] = (*machines.get(key, ()), (name, machine))
    lost = [rental for rental in cluster.rentals if rental.why_ended and rental.deadline] if cluster else []
    closed = {*status.ending, *(hosts_of(*work.leaving, *lost) if spec.rents else ())}
    return [lane for lane in machines.values() if closed.isdisjoint(lane)][: None if spec.is_grid else 1]


def _failure(spec: Spec, status: Status, lane: Lane, lanes: list[Lane], now: float) -> Past | None:
    """Returns the step whose failure rules the lane out, if there is one."""
    rentals = [status.cluster.rental_of(machine) for _, machine in lane] if status.cluster else []
    steps = [status.last(do.Boot, rental.name) for rental in rentals if rental]
    # Lanes are prepared together, and one that has been lost since explains the failure of all.
    for together, failure in status.failed_preparations.items() if lane not in status.room else ():
        # Time counts only up to the last try, because this computer may have slept since.
        is_brief = failure.ended - failure.failing_since < spec.timing.silence
        is_outage = isinstance(failure.error, Unreachable) and is_brief
        if lane in together and set(together) <= set(lanes) and not (spec.rents and is_outage):
            steps.append(failure)
    for step in (status.last(do.Start, lane), *(status.last(do.Watch, host) for host in lane)):
        if step and not ((spec.is_grid or spec.rents) and is_worth_waiting(spec, status, step, now)):
            steps.append(step)
    return next((step for step in steps if step and step.error), None)


def _is_answering(spec: Spec, status: Status, lane: Lane, now: float) -> bool:
    """Tells whether the pause after the lane's last failure is over."""
    steps = (status.last(do.Start, lane), *(status.last(do.Watch, host) for host in lane))
    return not any(step and step.error and now - step.ended < spec.timing.retry for step in steps)


def _without_hosts(
    spec: Spec, status: Status, work: Work, failures: list[Past], now: float
) -> Iterator[Action]:
    """Gives up, unless the cause is a reclaim, whose machines the market replaces."""
    cluster = status.cluster
    if spec.rents and cluster:
        is_short = len(cluster.serving) < cluster.inventory.machines.count
        if work.leaving or not cluster.serving or (is_short and not failures):
            return
        if any(r.why_ended == "gone" for r in cluster.serving) and any(r.storage for r in work.open):
            return  # The bucket will tell whether the machine ended itself, and so is to be replaced.
    if failures:
        error, question = failures[0].error, ("failure at", failures[0].ended)
        if spec.rents and cluster and cluster.deadline and isinstance(error, RemoteError):
            poll = status.last(do.Poll, question)
            has_time = now + cluster.clock_offset < cluster.deadline
            if poll is None or (poll.error and is_retryable(poll.error) and has_time):
                if status.age(now, do.Poll, question) >= spec.timing.shortest_wait:
                    yield do.Poll(question)
                return
        yield do.GiveUp(error)
    elif has_started_any(spec, status):
        yield do.GiveUp(None)  # The runs' own records say how their machines ended.
    elif cluster:
        remedy = "`down` removes what is left of the cluster."
        yield do.GiveUp(MachineLost(f"A machine of {cluster.name} is gone.", remedy))


def _deal(status: Status, work: Work, lanes: list[Lane], may_queue: bool) -> Iterator[Action]:
    """Shares the runs out by the room that each lane has, and starts the first of each lane's share.

    Without `may_queue`, more machines are on their way, and a run that would have to wait is left for them.
    """
    room = {lane: status.room[lane] for lane in lanes if status.room[lane]} or dict.fromkeys(lanes, 1)
    held = (lane_of(r) for r in status.runs.values() if r.status.is_active and r.id not in work.starting)
    load = Counter([*held, *(action.subject for action in work.starting.values())])
    busy = {action.subject for action in work.starting.values()}
    for record in sorted(work.todo, key=lambda record: not record.has_begun):
        if busy.issuperset(room):
            return
        lane = min(room, key=lambda lane: load[lane] // room[lane])
        if load[lane] >= room[lane] and not may_queue:
            return
        load[lane] += 1
        if lane not in busy:
            busy.add(lane)
            yield do.Start(lane, record.id)


def _steal(spec: Spec, status: Status, work: Work, lanes: list[Lane], now: float) -> Iterator[Action]:
    """A lane that has run dry takes the last trial of the longest queue."""
    waiting = sorted(movable_trials(spec, status, work), key=lambda record: record.attempts[-1].started_at)
    waited = [record for record in waiting if now - record.attempts[-1].started_at >= spec.timing.copy]
    movable = [[record for record in waited if lane_of(record) == lane] for lane in lanes]
    with_queue = set(map(lane_of, queued_trials(spec, work)))
    for lane in (lane for lane in lanes if lane not in with_queue and spec.until == "ended"):
        last, longest = status.last(do.Start, lane), max(movable, key=len)
        if longest and (last is None or last.result or now - last.ended >= spec.timing.copy):
            record = longest.pop()
            yield do.Start(lane, record.id, taken_from=lane_of(record)[0])
