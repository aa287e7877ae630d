"""The steps that `decide` can ask for. Each is safe to repeat, and ends in a `Done` or a `Failed`.

Two actions of one type with the same `subject` are the same step, and never run at once.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from trainrig.inventories.errors import TrainrigError
    from trainrig.provision.cluster import Cluster, EndReason, Rental
    from trainrig.remote.agent.protocol import StopReason
    from trainrig.results.outcome import HostOutcome, RunOutcome
    from trainrig.results.record import RunRecord

HostId = tuple[str, str | None]
"""A host's name and its machine's id. A replacement has the same name, and another id."""
Lane = tuple[HostId, ...]
"""The hosts that one attempt runs on."""
AttemptId = tuple[str, int]
"""A run's id and the attempt's number."""
Purpose = Literal["missing", "notice", "move"]
"""Machines are rented for empty places, ahead of a reclaim, or to get back to spot."""


class Watch(NamedTuple):
    """Saves the logs of these attempts on one host, and reports how each stands."""

    subject: HostId
    attempts: tuple[tuple[RunRecord, HostOutcome], ...]
    wait: bool
    """It waits about a second for news."""


class Copy(NamedTuple):
    """Copies the output of a running attempt from its hosts, as far as that is worth its traffic."""

    subject: HostId
    record: RunRecord
    is_urgent: bool


class Stop(NamedTuple):
    subject: HostId
    attempts: tuple[AttemptId, ...]
    reason: StopReason
    grace: float


class Fetch(NamedTuple):
    """Copies and verifies what an attempt has left on one host."""

    subject: tuple[AttemptId, HostId]
    record: RunRecord
    seen: HostOutcome


class ReadBucket(NamedTuple):
    """Learns from the bucket what hosts that are out of reach cannot tell."""

    subject: AttemptId
    record: RunRecord
    silent: tuple[tuple[int, HostOutcome], ...]
    """The rank of each, and what is known of it."""


class Finish(NamedTuple):
    """Writes how the attempt ended into its record. For one that goes on, it only closes this look."""

    subject: AttemptId
    outcome: RunOutcome


class Cancel(NamedTuple):
    """Ends as stopped a run that was waiting for its next attempt."""

    subject: str


class FallBack(NamedTuple):
    """Turns from the snapshot that an attempt failed from to the next older one, if there is one."""

    subject: AttemptId


class Boot(NamedTuple):
    """Logs in to a new machine for the first time."""

    subject: str
    """The rental's name."""


class Prepare(NamedTuple):
    """Sends the project and sets up. It reports how many attempts each lane has room for."""

    subject: tuple[Lane, ...]
    run: str
    may_be_busy: bool


class SetUp(NamedTuple):
    """Sets replacements up while jobs still run where they are. Their `Prepare` then has little to do."""

    subject: tuple[HostId, ...]
    run: str


class Start(NamedTuple):
    subject: Lane
    run: str
    taken_from: HostId | None = None
    """The host in whose queue the trial waits. Nothing is done if it has begun, or if the lane is full."""


class Price(NamedTuple):
    """Lists today's offers."""

    purpose: Purpose
    subject: None = None


class Rent(NamedTuple):
    """Launches these machines, or goes on with their launch if they are already on record."""

    rentals: tuple[Rental, ...]
    purpose: Purpose
    because: str = ""
    """Why this offer is taken, to be said if it is granted."""
    subject: None = None


class EndRound(NamedTuple):
    """Forgets this round's refusals, and rents nothing for this purpose until the next."""

    purpose: Purpose
    resume_at: float
    subject: None = None


class Vacate(NamedTuple):
    """Marks hosts whose jobs are to checkpoint and move."""

    hosts: tuple[HostId, ...]
    subject: None = None


class Retire(NamedTuple):
    subject: tuple[str, ...]
    """The rentals' names."""
    why: EndReason
    progressed: bool = False


class Delete(NamedTuple):
    subject: tuple[str, ...]
    wait: bool


class SetDeadline(NamedTuple):
    rentals: tuple[Rental, ...]
    deadline: int
    is_extension: bool = False
    subject: None = None


class Poll(NamedTuple):
    """Asks the cloud about the machines and its clock, and lets SSH follow the caller's address."""

    subject: Hashable = None
    """What the answer is to explain, if anything."""


class Settle(NamedTuple):
    """Reads what spot time has really cost."""

    subject: None = None


class Survey(NamedTuple):
    """Finds the runs that machines still hold, and asks before it stops any. It reports their ids."""

    subject: tuple[str, ...]
    """The rentals' names, or none for the whole cluster."""


class FetchRest(NamedTuple):
    """Fetches what belongs to no attempt: files made in `trainrig ssh`, and snapshots left in a bucket."""

    subject: tuple[str, ...]
    outcomes: Mapping[str, RunOutcome]
    """Those of the runs that the survey found, for the user to be told."""


class ClearIdle(NamedTuple):
    """Fetches what is left on a machine that a grid no longer needs. The result tells whether it may go."""

    subject: str
    """The rental's name."""


class TearDown(NamedTuple):
    subject: None = None


class Announce(NamedTuple):
    """Tells the user of a decision, and adds it to the timeline."""

    decision: str
    because: str
    subject: None = None


class Warn(NamedTuple):
    """Warns once of each subject."""

    subject: str
    text: str
    on_timeline: bool = False


class Notify(NamedTuple):
    """Sends a message to the user's addresses, once for each subject."""

    subject: tuple[Literal["reclaim", "late", "deadline"], Hashable]
    text: str


class NotifyEnd(NamedTuple):
    """Sends the message that these runs have ended, unless their hosts have."""

    runs: tuple[RunRecord, ...]
    hosts: tuple[HostId, ...]
    """Their first hosts, as far as those answer."""
    cluster: Cluster | None
    error: str
    subject: None = None


class Attend(NamedTuple):
    """Lets a host know that this loop is there, and will tell the user of the end."""

    subject: HostId


class GiveUp(NamedTuple):
    """Rents and starts nothing more. Attempts that are under way are still followed."""

    error: TrainrigError | None
    subject: None = None


class Exit(NamedTuple):
    """Ends the loop."""

    subject: None = None


Action = (
    Watch
    | Copy
    | Stop
    | Fetch
    | ReadBucket
    | Finish
    | Cancel
    | FallBack
    | Boot
    | Prepare
    | SetUp
    | Start
    | Price
    | Rent
    | EndRound
    | Vacate
    | Retire
    | Delete
    | SetDeadline
    | Poll
    | Settle
    | Survey
    | FetchRest
    | ClearIdle
    | TearDown
    | Announce
    | Warn
    | Notify
    | NotifyEnd
    | Attend
    | GiveUp
    | Exit
)
