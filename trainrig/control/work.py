"""Sorting the runs and machines by what each needs next. These functions are pure."""

from __future__ import annotations

from typing import NamedTuple

from trainrig.control import actions as do
from trainrig.control.actions import HostId
from trainrig.control.model import Spec, Status, attempt_id, lane_of
from trainrig.provision.cluster import Cluster, Rental
from trainrig.results.record import RunRecord
from trainrig.results.record import Status as RunStatus

VACATED = (RunStatus.RECLAIMED, RunStatus.MOVED, RunStatus.FAULTED)
"""How an attempt ends that had to leave its machine, and so goes on elsewhere."""
_FINISHED = (RunStatus.SUCCEEDED, RunStatus.FAILED, RunStatus.STOPPED, RunStatus.UNSTARTED)


class Work(NamedTuple):
    open: list[RunRecord]
    """Runs whose last attempt is still to be followed, fetched or written down."""
    todo: list[RunRecord]
    """Runs that need an attempt."""
    cancelled: list[RunRecord]
    """Runs that would need an attempt, had the user not stopped them."""
    starting: dict[str, do.Start]
    unfinished: int
    """How many of this command's runs may yet need machines."""
    leaving: tuple[Rental, ...]
    """Machines that serve, and are being reclaimed or given up."""
    are_reclaimed: bool


def sort_work(spec: Spec, status: Status) -> Work:
    starting = {action.run: action for action in status.in_progress(do.Start)}
    followed, todo, cancelled, unfinished = [], [], [], len(starting)
    vacated = dict(status.vacating)
    for record in (record for record in status.runs.values() if record.id not in starting):
        first, is_stopped = spec.runs.get(record.id), record.id in spec.stops
        if first is not None and len(record.attempts) > first and record.status in VACATED:
            vacated.update(dict.fromkeys(lane_of(record), record.status))
        if _is_open(spec, status, record):
            followed.append(record)
            unfinished += first is not None and not is_stopped and not _has_succeeded(status, record)
        elif is_stopped and record.awaits_attempt and not status.last(do.Cancel, record.id):
            cancelled.append(record)
        elif first is not None and not is_stopped and _needs_attempt(spec, status, record, first):
            todo.append(record)
    if status.has_given_up:
        todo, unfinished = [], 0
    if todo and status.cluster:
        ended = (*_expired_unused(spec, status, status.cluster), *_released(spec, status, status.cluster))
        vacated.update(dict.fromkeys(hosts_of(*ended), RunStatus.MOVED))
    leaving, are_reclaimed = _leaving(spec, status.cluster, vacated) if status.cluster else ((), False)
    return Work(followed, todo, cancelled, starting, unfinished + len(todo), leaving, are_reclaimed)


def wants_machines(spec: Spec, status: Status, work: Work) -> bool:
    return work.unfinished > 0 or (spec.only_launches and not status.has_given_up)


def movable_trials(spec: Spec, status: Status, work: Work) -> list[RunRecord]:
    """Returns the queued trials that another host could take.

    One on several hosts is left out, because it could begin on some of them meanwhile.
    """

    def is_movable(record: RunRecord) -> bool:
        seen = status.reports.get((attempt_id(record), lane_of(record)[0]))
        is_stopped = record.id in spec.stops or bool(seen and seen.reason)
        return len(lane_of(record)) == 1 and record.status.is_active and not is_stopped

    return list(filter(is_movable, queued_trials(spec, work)))


def queued_trials(spec: Spec, work: Work) -> list[RunRecord]:
    own = (record for record in work.open if spec.is_grid and spec.runs.get(record.id) is not None)
    return [record for record in own if record.attempts[-1].waiting]


def has_started_any(spec: Spec, status: Status) -> bool:
    """Tells whether this command, or the one that it takes up, has started an attempt."""
    return any(len(record.attempts) > (spec.runs.get(record.id) or 0) for record in status.runs.values())


def used_machines(status: Status) -> set[str | None]:
    attempts = (attempt for record in status.runs.values() for attempt in record.attempts)
    return {machine for attempt in attempts for machine in attempt.machines}


def hosts_of(*rentals: Rental) -> tuple[HostId, ...]:
    return tuple((host.name, host.machine_id) for rental in rentals for host in rental.hosts)


def names_of(*rentals: Rental) -> tuple[str, ...]:
    return tuple(rental.name for rental in rentals)


def _is_open(spec: Spec, status: Status, record: RunRecord) -> bool:
    is_surveyed, first = record.id in status.surveyed, spec.runs.get(record.id)
    if len(record.attempts) <= (0 if is_surveyed else first or 0) or status.last(
        do.Finish, attempt_id(record)
    ):
        return False
    if spec.until == "started" and attempt_id(record) in status.started and record.id not in spec.stops:
        return False
    # Another terminal may write the end first, and this one still shows the log to its last line.
    is_followed = (attempt_id(record), lane_of(record)[0]) in status.reports or attempt_id(
        record
    ) in status.started
    if record.status.is_active or is_followed or (do.Finish, attempt_id(record)) in status.under_way:
        return True
    return not status.has_given_up and (spec.refetches or not record.fetched)


def _has_succeeded(status: Status, record: RunRecord) -> bool:
    first, *others = (status.reports.get((attempt_id(record), host)) for host in lane_of(record))
    if not first or (first.exit_code, first.reason) != (0, None):
        return False
    return all(seen and seen.exit_code == 0 and seen.reason in (None, "peer") for seen in others)


def _needs_attempt(spec: Spec, status: Status, record: RunRecord, first: int) -> bool:
    if len(record.attempts) <= first:
        return True
    if (outcome := status.outcome(record.id)) and outcome.save_errors:
        return False  # The machine must stay until its results can be saved here.
    if record.status is RunStatus.UNSTARTED:
        # If a host took the job and has no trace of it, another try would fare no better.
        return attempt_id(record) not in status.started
    return spec.rents and (record.status in VACATED or record.is_falling_back)


def _expired_unused(spec: Spec, status: Status, cluster: Cluster) -> list[Rental]:
    """Returns machines that ended themselves while this process slept, before they had a job.

    That is a replacement at its first, short deadline, or any machine after `limits.idle`.
    """
    idle, is_replacement = spec.owns and cluster.inventory.limits.idle, cluster.relaunches or cluster.moves
    expired = [
        r
        for r in cluster.serving
        if r.why_ended == "gone"
        and (
            (is_replacement and r.bills_until > (r.deadline or 0) - 60)
            or (idle and r.bills_until - r.start >= idle)
        )
    ]
    used = used_machines(status) if expired else set()
    return [rental for rental in expired if rental.machine_id not in used]


def _released(spec: Spec, status: Status, cluster: Cluster) -> list[Rental]:
    """Returns machines that ended themselves after their last job, while this process had more to send."""
    runs = [record for record in status.runs.values() if record.attempts]

    def has_finished(rental: Rental) -> bool:
        own = [record for record in runs if rental.machine_id in record.attempts[-1].machines]
        return bool(own) and all(record.storage and record.status in _FINISHED for record in own)

    return [r for r in cluster.serving if spec.owns and r.why_ended == "gone" and has_finished(r)]


def _leaving(
    spec: Spec, cluster: Cluster, vacated: dict[HostId, RunStatus]
) -> tuple[tuple[Rental, ...], bool]:
    """Returns the machines that jobs are leaving, and whether by force. One job's all go together."""
    causes = {
        rental.name: {vacated[host] for host in hosts_of(rental) if host in vacated}
        | ({RunStatus.RECLAIMED} if rental.why_ended == "reclaimed" else set())
        for rental in cluster.serving
        if rental.deadline
    }
    leaving = tuple(rental for rental in cluster.serving if causes.get(rental.name))
    are_reclaimed = any(each - {RunStatus.MOVED} for each in causes.values())
    return cluster.serving if leaving and not spec.one_machine_each else leaving, are_reclaimed
