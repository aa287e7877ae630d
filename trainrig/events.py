"""What trainrig reports while it works. The terminal prints these, and `on_event` receives them.

They may arrive from several threads. They are named tuples because those cost the least to import.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from trainrig.cluster.plan import LaunchPlan
    from trainrig.inventories.errors import TrainrigError
    from trainrig.provision.cluster import Cluster
    from trainrig.results.runs import RunFolder


class Note(NamedTuple):
    """A line of progress for people to read."""

    text: str


class Alert(NamedTuple):
    """A warning. The command goes on."""

    text: str


class Failure(NamedTuple):
    """An error that is not raised, because the command goes on or has an earlier one to raise."""

    error: TrainrigError


class PlanReady(NamedTuple):
    plan: LaunchPlan


class StepFinished(NamedTuple):
    """A step of set-up ended as ok, changed, skipped, reboot or failed."""

    host: str
    step: str
    outcome: str
    seconds: float


class FilesSent(NamedTuple):
    hosts: int
    files: int
    size: int
    deleted: int


class JobStarted(NamedTuple):
    run_id: str
    attempt: int
    hosts: tuple[str, ...]
    command: tuple[str, ...]
    devices: list[int] | None = None
    """A host's card numbers, unless the job has whole hosts."""


class JobQueued(NamedTuple):
    """A `JobStarted` follows when its turn comes, if this process still follows it."""

    run_id: str
    hosts: tuple[str, ...]
    command: tuple[str, ...]
    waits_for: str
    """Empty for a trial, and for a job that is expected to begin at once."""


class TrialEnded(NamedTuple):
    run: RunFolder
    ended: int
    """How many of the grid's trials have."""
    total: int


class GridDetached(NamedTuple):
    runs: tuple[RunFolder, ...]
    cluster: Cluster | None


class ReclaimNoticed(NamedTuple):
    """A host's job was asked to checkpoint, because the cloud is about to take a machine back."""

    host: str


class Output(NamedTuple):
    """Bytes that a job or command wrote, not always whole lines. Empty `data` ends the host's stream."""

    host: str
    data: bytes
    hosts: tuple[str, ...]
    """All that take part."""


class RunDetached(NamedTuple):
    """The job goes on, and this process no longer follows it."""

    run: RunFolder
    cluster: Cluster | None


class RunResumable(NamedTuple):
    """The command failed, and the run can be resumed on new machines."""

    run: RunFolder
    grid: str | None = None
    """Its grid, if the command ran all of that."""


class RunFetched(NamedTuple):
    """Before its machines are deleted."""

    run: RunFolder


class ClusterKept(NamedTuple):
    cluster: Cluster
    requested: bool
    """By `keep`. Otherwise it was up before the command."""


class ClusterRemoved(NamedTuple):
    cluster: Cluster
    baked_images: int
    """These stay, and their storage costs money."""


class Progress:
    """How far a long step is. It changes until its `ProgressEnded`, so read it whenever you draw it."""

    def __init__(self, title: str, unit: Literal["bytes", "steps"] = "bytes") -> None:
        self.title, self.unit = title, unit
        self._parts: dict[Hashable, tuple[int, int]] = {}

    def part(self, key: Hashable = None) -> Callable[[int, int], None]:
        """A callback that takes what is done and the total of one part, such as one host's."""
        return lambda done, total: self._parts.update({key: (done, total)})

    @property
    def done(self) -> int:
        return sum(done for done, _ in list(self._parts.values()))

    @property
    def total(self) -> int:
        """Zero while unknown."""
        return sum(total for _, total in list(self._parts.values()))


class ProgressStarted(NamedTuple):
    progress: Progress


class ProgressEnded(NamedTuple):
    progress: Progress


Event = (
    Note
    | Alert
    | Failure
    | PlanReady
    | StepFinished
    | FilesSent
    | JobStarted
    | ReclaimNoticed
    | JobQueued
    | TrialEnded
    | GridDetached
    | Output
    | RunDetached
    | RunResumable
    | RunFetched
    | ClusterKept
    | ClusterRemoved
    | ProgressStarted
    | ProgressEnded
)
