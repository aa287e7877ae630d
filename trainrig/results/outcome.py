"""From how a job ended on each host to how the run ended."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from trainrig.results.record import RunRecord, Status

if TYPE_CHECKING:
    from trainrig.remote.agent.protocol import StopReason

# What a record holds as the job's exit status when the job gave none.
TERMINATED = 143
UNKNOWN = 255
_KILLED = (137, TERMINATED, UNKNOWN)


@dataclass
class HostOutcome:
    host: str
    state: Literal["unknown", "absent", "running", "ended"] = "unknown"
    """The job's state, as the host last reported it."""
    exit_code: int | None = None
    reason: StopReason | Literal["lost"] | None = None
    """Why the job was stopped. "lost" means that its supervisor died."""
    ended_at: float = 0
    """When the job or its machine ended, if either has."""
    machine: Literal["reclaimed", "gone"] | None = None
    """How the machine ended. It is None while the machine exists."""
    waiting: bool = False
    """The job has not begun there."""
    has_extra: bool = False
    has_usage: bool = False
    writers: tuple[int, ...] = ()
    """The ranks that this host knows to have written more than logs."""
    fetched: bool = False
    problem: str = ""
    unreachable: bool = False

    @property
    def was_killed(self) -> bool:
        """The job ended as it would in a shutdown, which the cloud may explain as a reclaim."""
        return self.reason == "shutdown" or (self.exit_code in _KILLED and self.reason in (None, "lost"))


@dataclass(frozen=True)
class RunOutcome:
    status: Status
    exit_code: int | None
    fetched: bool
    hosts: Sequence[HostOutcome] = ()
    """The hosts in order of rank. There are none when the outcome was read from the record."""
    first_failure: HostOutcome | None = None

    @classmethod
    def of(cls, record: RunRecord) -> RunOutcome:
        return cls(record.status, record.exit_code, record.fetched)

    @property
    def problems(self) -> list[str]:
        return [host.problem for host in self.hosts if host.problem]

    @property
    def save_errors(self) -> list[str]:
        """The problems of hosts that did answer, such as a full disk here."""
        return [host.problem for host in self.hosts if host.problem and not host.unreachable]

    @property
    def silent_ranks(self) -> list[int]:
        """Those that hold results and do not answer."""
        return [
            r
            for r in ranks_with_results(self.hosts)
            if self.hosts[r].unreachable and not self.hosts[r].fetched
        ]

    @property
    def has_begun(self) -> bool:
        return any(host.state == "ended" and not host.waiting for host in self.hosts)

    @property
    def noticed(self) -> bool:
        return any(host.reason == "notice" for host in self.hosts)

    @property
    def ended_at(self) -> float:
        """It is zero if no host can tell."""
        return max((host.ended_at for host in self.hosts if host.state == "ended" or host.machine), default=0)


def ranks_with_results(hosts: Sequence[HostOutcome]) -> list[int]:
    """Returns the first rank, and every other that is known to have written files."""
    writers = {0, *(rank for host in hosts for rank in host.writers)}
    return [rank for rank in range(len(hosts)) if rank in writers]


def _went_with_its_machine(host: HostOutcome) -> bool:
    """An end that has been fetched came before the machine's, which may have ended itself because of it."""
    if host.fetched and not (host.machine == "reclaimed" and host.was_killed):
        return False
    return bool(host.machine) and (not host.exit_code or host.exit_code > 128)


def combine_outcomes(
    hosts: Sequence[HostOutcome], deadline_passed: bool, was_aborted: bool = False, under_mpi: bool = False
) -> RunOutcome:
    """Says how an attempt ended. It `was_aborted` if its start failed, and its hosts were told to stop it."""
    first, reasons = hosts[0], {host.reason for host in hosts}
    needed = [hosts[rank] for rank in ranks_with_results(hosts)]
    are_here = all(host.fetched for host in needed)
    fetched = are_here and not any(host.problem and not host.unreachable for host in hosts)
    failures = sorted((h for h in hosts if h.exit_code), key=lambda h: (bool(h.reason), h.ended_at))
    failure = failures[0] if failures else None
    code = failure.exit_code if failure else first.exit_code

    def outcome(status: Status, exit_code: int | None = code) -> RunOutcome:
        return RunOutcome(status, exit_code, fetched, hosts, failure if status is Status.FAILED else None)

    # A host that merely cannot be reached holds up no run, unless it has results.
    undecided = [host for host in hosts if host.state in ("unknown", "running") and not host.machine]
    if any(not (host.unreachable and first.fetched) or host in needed for host in undecided):
        return outcome(Status.QUEUED if first.waiting else Status.RUNNING, None)
    # Under MPI, the first host knows how every rank has ended, and then stops the other hosts.
    is_cut_short = any(
        h.reason or (h.machine and h.state != "ended") for h in (hosts[:1] if under_mpi else hosts)
    )
    are_lost = any(h.machine and not h.fetched for h in needed)
    if first.exit_code == 0 and not (failure or is_cut_short or are_lost):
        return outcome(Status.SUCCEEDED)
    if "user" in reasons:
        return outcome(Status.STOPPED)
    if "deadline" in reasons:
        return outcome(Status.DEADLINE, code or TERMINATED)
    # Hosts fail when a peer vanishes, but an error that came first is the script's own.
    vanished = [host for host in hosts if _went_with_its_machine(host)]
    if "notice" in reasons or any(host.machine == "reclaimed" for host in vanished):
        return outcome(Status.RECLAIMED, TERMINATED)
    if vanished or "shutdown" in reasons:
        return outcome(Status.DEADLINE, TERMINATED) if deadline_passed else outcome(Status.LOST, UNKNOWN)
    if "fault" in reasons:
        return outcome(Status.FAULTED, TERMINATED)
    if "move" in reasons:
        return outcome(Status.MOVED, TERMINATED)
    if (
        "withdrawn" in reasons
        or (was_aborted and "peer" in reasons)
        or any(host.state == "absent" for host in hosts)
    ):
        return outcome(Status.UNSTARTED, UNKNOWN)
    # Hosts are stopped when a peer's machine goes, also one whose own part is over.
    if "peer" in reasons and (not failure or failure.reason) and any(h.machine == "reclaimed" for h in hosts):
        return outcome(Status.RECLAIMED, TERMINATED)
    return outcome(Status.FAILED) if failure and failure.reason != "lost" else outcome(Status.LOST, UNKNOWN)
