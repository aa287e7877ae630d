"""A run's record, stored as `run.json`. Only `state.py` changes its status."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any

from trainrig.provision.cluster import Cluster

FORMAT = 3
"""Format 2 has no faulted status.

Format 1 also has no `label`, `params`, `grid`, `git`, `overrides`, `discarded`, `devices` or queued status.
"""


class Status(str, Enum):
    PREPARING = "preparing"
    QUEUED = "queued"
    """Waiting its turn in a host's queue."""
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"
    DEADLINE = "deadline"
    RECLAIMED = "reclaimed"
    MOVED = "moved"
    """`run` asked it to checkpoint and stop, to go on from there on cheaper machines."""
    FAULTED = "faulted"
    """A GPU of its rented machine failed."""
    LOST = "lost"
    """Its host restarted, ran out of memory or was removed."""
    UNSTARTED = "unstarted"
    """It did not start on every host."""

    __str__ = str.__str__

    @property
    def is_active(self) -> bool:
        """A host has the job."""
        return self in (Status.QUEUED, Status.RUNNING)


@dataclass
class Attempt:
    """One start of the job. A resumed or recovered run has several."""

    number: int
    hosts: list[str]
    machines: list[str | None]
    started_at: float
    log_offsets: dict[str, int]
    """Where this attempt begins in each host's log file."""
    status: Status = Status.RUNNING
    exit_code: int | None = None
    devices: dict[str, list[int]] = field(default_factory=dict)
    """Each host's card numbers. Empty when the job took whole hosts."""
    waiting: bool = False
    """It has not begun, and `started_at` is when it was queued. If it has ended, it never did."""
    share: float | None = None
    """Its part of the cluster as launched, which it pays for while it runs. Unset when it has all of it."""

    def task(self, run_id: str) -> str:
        """Returns the attempt's folder on a host."""
        return f"runs/{run_id}/attempt-{self.number}"


@dataclass(frozen=True)
class Claim:
    """A `run` command has taken this run on, and has not yet released its machines."""

    cluster: str
    """The cluster's name. It has no id yet when the claim is written."""
    was_up: str | None
    """The id of that cluster, if it was up before the command."""
    first_attempt: int
    """How many attempts came before the command."""
    grid: str | None = None
    """Set when the command has claimed the run's whole grid."""

    def owns(self, cluster: Cluster) -> bool:
        return cluster.id != self.was_up


@dataclass(frozen=True)
class GitState:
    commit: str
    dirty: bool
    """The project had changed or untracked files."""

    def __str__(self) -> str:
        return self.commit[:7] + "-dirty" * self.dirty


@dataclass
class RunRecord:
    id: str
    command: list[str]
    format: int = FORMAT
    status: Status = Status.PREPARING
    exit_code: int | None = None
    fetched: bool = False
    hosts: list[str] = field(default_factory=list)
    provider: str = "ssh"
    cluster: str | None = None
    cluster_id: str | None = None
    rehearsal: bool = False
    ssh: dict[str, Any] = field(default_factory=dict)
    storage: dict[str, Any] | None = None
    stack: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    inventory: dict[str, Any] = field(default_factory=dict)
    inventory_file: str | None = None
    started_at: float = field(default_factory=time.time)
    ended_at: float | None = None
    timings: dict[str, float] = field(default_factory=dict)
    timeline: list[dict[str, Any]] = field(default_factory=list)
    cost: dict[str, Any] = field(default_factory=dict)
    costs_by_cluster: dict[str, list[float | None]] = field(default_factory=dict)
    paying_since: dict[str, float] = field(default_factory=dict)
    """When the run began to pay for each cluster, by that cloud's clock. It is zero if the run rented it."""
    attempts: list[Attempt] = field(default_factory=list)
    managed: Claim | None = None
    label: str | None = None
    params: dict[str, str] = field(default_factory=dict)
    """A grid's values for this trial, as typed."""
    grid: str | None = None
    """The id that a grid's trials share."""
    devices: str | None = None
    """The value of `--devices`."""
    git: GitState | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    """What `--set` and its short forms changed in the inventory, for a resume on new machines."""
    discarded: bool = False
    """`runs --prune --discard` has deleted its results, so there is nothing to resume from."""

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> RunRecord:
        typed: dict[str, Any] = {
            "format": FORMAT,
            "git": GitState(**data["git"]) if data.get("git") else None,
            "status": Status(data["status"]),
            "attempts": [Attempt(**{**each, "status": Status(each["status"])}) for each in data["attempts"]],
            "managed": Claim(**data["managed"]) if data.get("managed") else None,
        }
        return cls(**{f.name: data[f.name] for f in fields(cls) if f.name in data} | typed)

    @property
    def started_under_claim(self) -> bool:
        return self.managed is not None and len(self.attempts) > self.managed.first_attempt

    @property
    def has_begun(self) -> bool:
        return not all(attempt.waiting for attempt in self.attempts)

    @property
    def is_falling_back(self) -> bool:
        """Its last attempt failed before it saved, and the next is to start from an older snapshot."""
        steps = [entry["kind"] for entry in self.timeline if entry["kind"] in ("train", "fallback")]
        return self.status is Status.FAILED and steps[-1:] == ["fallback"]

    @property
    def awaits_attempt(self) -> bool:
        """No host has the run, and the command that it belongs to would start it."""
        if self.status.is_active or self.managed is None:
            return self.status is Status.PREPARING
        if not self.started_under_claim:
            return not (self.grid and self.status in (Status.SUCCEEDED, Status.FAILED))
        goes_on = (Status.RECLAIMED, Status.MOVED, Status.FAULTED, Status.UNSTARTED)
        return self.status in goes_on or self.is_falling_back

    def runs_on(self, cluster: Cluster | None) -> None:
        self.provider = cluster.inventory.provider if cluster else "ssh"
        self.cluster, self.cluster_id = (cluster.name, cluster.id) if cluster else (None, None)
        self.rehearsal = bool(cluster and cluster.rehearsal)


def add_to_timeline(record: RunRecord, kind: str, start: float, end: float, detail: str = "") -> None:
    record.timeline.append({"kind": kind, "start": start, "end": end, "detail": detail})
    record.timings[kind] = round(record.timings.get(kind, 0) + end - start, 3)
