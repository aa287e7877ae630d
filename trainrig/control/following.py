"""Deciding what attempts need once hosts have them: a look, a stop, a copy, a fetch or a verdict."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from trainrig.control import actions as do
from trainrig.control.actions import Action, AttemptId, HostId
from trainrig.control.model import Past, Spec, Status, attempt_id, lane_of
from trainrig.control.work import Work
from trainrig.formats import printable
from trainrig.jobs.host_jobs import PEER_GRACE_SECONDS
from trainrig.remote.errors import Unreachable
from trainrig.results.outcome import HostOutcome, combine_outcomes
from trainrig.results.record import RunRecord
from trainrig.results.record import Status as RunStatus

if TYPE_CHECKING:
    from trainrig.remote.agent.protocol import StopReason

MOVE_GRACE_SECONDS = 120
_START_UP_SECONDS = 900
"""A job that fails later than this has long since loaded its checkpoint."""
_WAITING_WATCHED = 8
"""A queue is first in, first out, so only its head can have news."""
_LIVE = ("unknown", "running")


def follow_attempts(spec: Spec, status: Status, work: Work, now: float) -> Iterator[Action]:
    watched: dict[HostId, list[tuple[RunRecord, HostOutcome]]] = defaultdict(list)
    stops: dict[tuple[HostId, StopReason, float], list[AttemptId]] = defaultdict(list)
    copies: list[do.Copy] = []
    fetching, waiting = {action.subject[1] for action in status.in_progress(do.Fetch)}, Counter[HostId]()
    # A machine may be about to end, so a trial that holds a checkpoint is fetched before any that waits.
    for record in sorted(work.open, key=lambda r: (r.attempts[-1].waiting, r.attempts[-1].started_at)):
        attempt, lane = attempt_id(record), lane_of(record)
        hosts = [_host_outcome(spec, status, record, host, now) for host in lane]
        waits = status.surveyed.get(record.id, spec.until == "ended")
        stop, is_done = _reason_to_stop(spec, status, record, hosts), True
        for host, seen in zip(lane, hosts, strict=True):
            if seen.machine or seen.problem or seen.fetched:
                continue
            if stop and seen.state in _LIVE and (attempt, host, stop[1]) not in status.told_to_stop:
                stops[(host, *stop)].append(attempt)
            if seen.state == "unknown" or (seen.state == "running" and waits):
                is_done, waiting[host] = False, waiting[host] + seen.waiting
                if not seen.waiting or waiting[host] <= _WAITING_WATCHED:
                    watched[host].append((record, seen))
            elif _has_results(spec, seen) and not _has_succeeded(status.last(do.Fetch, (attempt, host))):
                is_done = False
                if host not in fetching and _may_try(spec, status.last(do.Fetch, (attempt, host)), now):
                    fetching.add(host)
                    yield do.Fetch((attempt, host), record, seen)
        if is_done:
            yield _conclude(status, record, hosts, now)
        elif waits and hosts[0].state == "running" and not (hosts[0].machine or hosts[0].problem):
            pause = spec.timing.urgent_copy if hosts[0].reason else spec.timing.copy
            if now - status.copied_at.get(attempt, now) >= pause:
                copies.append(do.Copy(lane[0], record, bool(hosts[0].reason)))
    starting = {host for action in work.starting.values() for host in action.subject}
    for (host, reason, grace), attempts in stops.items():
        # A trial that is on its way would begin in the place of those that have stopped.
        if (reason != "user" or host not in starting) and _may_try(spec, status.last(do.Stop, host), now):
            yield do.Stop(host, tuple(attempts), reason, grace)
    for host, pairs in watched.items():
        if _may_try(spec, status.last(do.Watch, host), now):
            yield do.Watch(host, tuple(pairs), wait=spec.until == "ended" or any(status.surveyed.values()))
    yield from sorted(copies, key=lambda copy: status.copied_at[attempt_id(copy.record)])


def fall_back(spec: Spec, status: Status) -> Iterator[Action]:
    """A resumed job that fails before it has saved is tried from each older snapshot in turn."""
    for record in status.runs.values() if spec.rents else ():
        first = spec.runs.get(record.id)
        if record.status is not RunStatus.FAILED or first is None or len(record.attempts) <= max(1, first):
            continue
        ran = (record.ended_at or 0) - record.attempts[-1].started_at
        is_suspect = record.fetched and ran < _START_UP_SECONDS and not record.is_falling_back
        if is_suspect and not status.last(do.FallBack, attempt_id(record)):
            yield do.FallBack(attempt_id(record))


def is_worth_waiting(spec: Spec, status: Status, failure: Past, now: float) -> bool:
    """Tells whether to try a silent host again. A rented one is waited for until its deadline."""
    if not (spec.is_patient and spec.until == "ended" and isinstance(failure.error, Unreachable)):
        return False
    cluster = status.cluster
    has_time = bool(cluster and cluster.deadline and now + cluster.clock_offset < cluster.deadline)
    return has_time or now - failure.failing_since < spec.timing.silence


def _host_outcome(spec: Spec, status: Status, record: RunRecord, host: HostId, now: float) -> HostOutcome:
    """Joins what the host has said to what the cloud has, and to any trouble in reaching it."""
    attempt, (name, machine), cluster = attempt_id(record), host, status.cluster
    seen = status.reports.get((attempt, host)) or HostOutcome(name, waiting=record.attempts[-1].waiting)
    rental = cluster.rental_of(machine) if cluster else None
    steps = (status.last(do.Fetch, (attempt, host)), status.last(do.Watch, host), status.last(do.Stop, host))
    failures = [step for step in steps if step and step.error]
    if host in status.lost or (machine and (rental is None or rental.state != "up")):
        ended_at = rental.bills_until - cluster.clock_offset if rental and cluster else now
        seen = replace(
            seen, machine="gone", ended_at=seen.ended_at if seen.state == "ended" else min(ended_at, now)
        )
    elif not seen.fetched:
        is_ours = record.id in spec.runs
        if final := next(
            (f for f in failures if not (is_ours and is_worth_waiting(spec, status, f, now))), None
        ):
            problem = printable(str(final.error), keep="\n")
            seen = replace(seen, problem=problem, unreachable=isinstance(final.error, Unreachable))
    if rental and rental.why_ended == "reclaimed" and (seen.machine or seen.was_killed):
        seen = replace(seen, machine="reclaimed")
    return seen


def _reason_to_stop(
    spec: Spec, status: Status, record: RunRecord, hosts: list[HostOutcome]
) -> tuple[StopReason, float] | None:
    if record.id in spec.stops:
        return "user", spec.stops[record.id]
    if spec.rents and RunStatus.MOVED in map(status.vacating.get, lane_of(record)):
        return "move", MOVE_GRACE_SECONDS
    if spec.rents and RunStatus.FAULTED in map(status.vacating.get, lane_of(record)):
        return "fault", MOVE_GRACE_SECONDS
    if len(hosts) == 1:
        return None
    has_failed = any(host.machine or (host.state not in _LIVE and host.exit_code != 0) for host in hosts)
    is_over = _is_under_mpi(record) and hosts[0].state not in _LIVE
    return ("peer", PEER_GRACE_SECONDS) if has_failed or is_over else None


def _is_under_mpi(record: RunRecord) -> bool:
    return bool(record.inventory.get("job", {}).get("launcher") == "mpi")


def _conclude(status: Status, record: RunRecord, hosts: list[HostOutcome], now: float) -> Action:
    """Asks the bucket and the cloud for what the hosts could not tell, and then gives the verdict."""
    attempt, cluster = attempt_id(record), status.cluster
    silent = {
        rank: host
        for rank, host in enumerate(hosts)
        if (host.machine or host.unreachable) and not host.fetched
    }
    # Any rank may have saved or failed since the others last heard of it.
    if silent and record.storage and not record.fetched and not status.last(do.ReadBucket, attempt):
        return do.ReadBucket(attempt, record, tuple(silent.items()))
    rentals = [
        r for _, machine in lane_of(record) if cluster and (r := cluster.rental_of(machine)) and r.deadline
    ]
    if (
        rentals
        and any(host.was_killed and not host.machine for host in hosts)
        and not status.last(do.Poll, attempt)
    ):
        return do.Poll(attempt)
    cloud_time = now + (cluster.clock_offset if cluster else 0)
    deadline_passed = any(min(r.end or cloud_time, cloud_time) >= (r.deadline or 0) for r in rentals)
    was_aborted = record.status is RunStatus.UNSTARTED
    return do.Finish(attempt, combine_outcomes(hosts, deadline_passed, was_aborted, _is_under_mpi(record)))


def _has_results(spec: Spec, seen: HostOutcome) -> bool:
    return seen.state == "ended" or (seen.state == "running" and spec.fetches_running and not seen.waiting)


def _has_succeeded(step: Past | None) -> bool:
    return step is not None and step.error is None


def _may_try(spec: Spec, step: Past | None, now: float) -> bool:
    return step is None or step.error is None or now - step.ended >= spec.timing.retry
