"""Whether to start a job, relaunch its machines, keep them or delete them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from trainrig.results.record import Status

_WORK_LEFT = (Status.PREPARING, Status.RECLAIMED, Status.MOVED, Status.UNSTARTED)
AT_ONCE_SECONDS = 120


class Decision(Enum):
    START = auto()
    RELAUNCH = auto()
    MOVE = auto()
    """Give up machines that still run."""
    FALL_BACK = auto()
    """Start again from the snapshot before the newest."""
    DELETE = auto()
    KEEP_RUNNING = auto()
    KEEP_NOT_OURS = auto()
    KEEP_REQUESTED = auto()
    KEEP_UNFETCHED = auto()


@dataclass(frozen=True)
class Situation:
    status: Status | None = None
    """Of the run that the command would continue. None when it has none, or is done with it."""
    reclaimed: bool = False
    """The cloud or its notice says that a machine was preempted."""
    moving: bool = False
    """The job was stopped to leave these machines."""
    unfetched: bool = False
    """The machines hold results that could not be fetched."""
    detached: bool = False
    """The job is running, and the user has left it."""
    owned: bool = True
    """The command rented the machines, or was told to delete them."""
    failed: bool = False
    keep_on_failure: bool = False
    ran_seconds: float = 0
    has_earlier_snapshot: bool = False
    """The attempt was resumed, made no save of its own, and there is a snapshot before the one it got."""
    fell_back: bool = False
    """The attempt already was a fall-back."""

    @property
    def snapshot_is_suspect(self) -> bool:
        failed_at_once = self.status is Status.FAILED and self.ran_seconds < AT_ONCE_SECONDS
        return failed_at_once and self.has_earlier_snapshot and not self.unfetched

    @property
    def has_work_left(self) -> bool:
        return self.status in _WORK_LEFT and not self.unfetched


def decide(situation: Situation) -> Decision:
    if situation.detached:
        return Decision.KEEP_RUNNING
    if situation.has_work_left and situation.moving:
        return Decision.MOVE
    if situation.has_work_left:
        return Decision.RELAUNCH if situation.reclaimed else Decision.START
    if situation.snapshot_is_suspect and not situation.fell_back:
        return Decision.FALL_BACK
    if not situation.owned:
        return Decision.KEEP_NOT_OURS
    if situation.failed and situation.keep_on_failure:
        return Decision.KEEP_REQUESTED
    return Decision.KEEP_UNFETCHED if situation.unfetched else Decision.DELETE
