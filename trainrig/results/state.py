"""The state machine of a run: its transitions, and the only code that writes a status.

Each function changes a record that its caller holds through `RunFolder.edit`.
"""

from __future__ import annotations

from enum import Enum, auto

from trainrig.inventories.errors import TrainrigError
from trainrig.results.outcome import TERMINATED, RunOutcome
from trainrig.results.record import Attempt, RunRecord, Status, add_to_timeline

ACTIVE = frozenset({Status.QUEUED, Status.RUNNING})
ENDED = frozenset(Status) - ACTIVE - {Status.PREPARING}


class Trigger(Enum):
    START = auto()
    """A first attempt, a resume or a recovery."""
    BEGIN = auto()
    """Its turn in the queue has come."""
    END = auto()
    """The hosts, the bucket or the cloud told how the attempt ended."""
    CORRECT = auto()
    """The results have been fetched after all, and with them the true end."""
    ABORT = auto()
    """The job could not be started on every host, or was taken out of their queues."""
    REVIVE = auto()
    """A host that missed the abort is running the job."""
    ABANDON = auto()
    """Its hosts are gone or out of reach, with its end unknown."""
    CANCEL = auto()
    """The user stopped it while it waited for its next attempt."""


# trigger: (the statuses that it leaves, the statuses that it may enter)
TRANSITIONS = {
    Trigger.START: (ENDED | {Status.PREPARING}, ACTIVE),
    Trigger.BEGIN: ({Status.QUEUED}, {Status.RUNNING}),
    Trigger.END: (ACTIVE, ENDED),
    Trigger.CORRECT: (ENDED, ENDED),
    Trigger.ABORT: (ACTIVE, {Status.UNSTARTED}),
    Trigger.REVIVE: ({Status.UNSTARTED}, ACTIVE),
    Trigger.ABANDON: (ACTIVE, {Status.LOST}),
    Trigger.CANCEL: (ENDED | {Status.PREPARING}, {Status.STOPPED}),
}


class IllegalTransition(TrainrigError):
    """Another process has changed the run in the meantime."""


def start(record: RunRecord, attempt: Attempt) -> None:
    _move(record, Trigger.START, _active(attempt), attempt)
    record.hosts, record.exit_code, record.ended_at, record.fetched = attempt.hosts, None, None, False


def begin(record: RunRecord, at: float) -> None:
    attempt = record.attempts[-1]
    if record.status is Status.QUEUED:
        _move(record, Trigger.BEGIN, Status.RUNNING)
    add_to_timeline(record, "queue", attempt.started_at, at := max(at, attempt.started_at))
    attempt.started_at, attempt.waiting = at, False


def end(record: RunRecord, outcome: RunOutcome, now: float) -> bool:
    """Returns False when the record already says as much, as when two terminals follow one run."""
    attempt = record.attempts[-1]
    if attempt.waiting and outcome.has_begun:
        begin(record, attempt.started_at)  # Only its bucket says that it did.
    if record.status in ACTIVE:
        _move(record, Trigger.END, outcome.status)
        record.ended_at = ended_at = max(attempt.started_at, outcome.ended_at or now)
        kind = "queue" if attempt.waiting else "train"
        add_to_timeline(record, kind, attempt.started_at, ended_at, outcome.status)
        if outcome.status is Status.RECLAIMED and not attempt.waiting:
            detail = "with notice" if outcome.noticed else "without notice"
            add_to_timeline(record, "reclaim", ended_at, ended_at, detail)
    elif outcome.fetched and not record.fetched:
        _move(record, Trigger.CORRECT, outcome.status)
    else:
        return False
    attempt.exit_code = record.exit_code = outcome.exit_code
    record.fetched = outcome.fetched
    return True


def abort(record: RunRecord) -> None:
    _move(record, Trigger.ABORT, Status.UNSTARTED)


def revive(record: RunRecord) -> None:
    _move(record, Trigger.REVIVE, _active(record.attempts[-1]) if record.attempts else Status.RUNNING)


def abandon(record: RunRecord) -> None:
    _move(record, Trigger.ABANDON, Status.LOST)


def cancel(record: RunRecord, now: float) -> None:
    """Marks a run as stopped between two attempts. The last attempt keeps its own status."""
    _move(record, Trigger.CANCEL, Status.STOPPED)
    record.exit_code, record.ended_at = TERMINATED, record.ended_at or now
    record.fetched = record.fetched or not record.attempts


def _active(attempt: Attempt) -> Status:
    return Status.QUEUED if attempt.waiting else Status.RUNNING


def _move(record: RunRecord, trigger: Trigger, status: Status, new_attempt: Attempt | None = None) -> None:
    sources, targets = TRANSITIONS[trigger]
    if record.status not in sources or status not in targets:
        raise IllegalTransition(
            f"Run {record.id} is {record.status}, so it cannot {trigger.name.lower()} as {status}.",
            "Another terminal may be working on it. See `trainrig status`.",
        )
    if new_attempt:
        record.attempts.append(new_attempt)
    record.status = status
    if trigger is not Trigger.CANCEL:
        record.attempts[-1].status = status
