"""The timeline of a `run`: its decisions, its launches, and the phases of each changeover."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass, field

from trainrig.context import Context
from trainrig.control import actions as do
from trainrig.control.model import Status
from trainrig.control.work import VACATED
from trainrig.inventories.durations import format_duration
from trainrig.inventories.errors import TrainrigError
from trainrig.provision import ledger
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import ProvisionError
from trainrig.provision.facts import ChangeoverMeasured
from trainrig.results.record import add_to_timeline
from trainrig.results.runs import RunFolder


@dataclass
class Changeover:
    """The time from a notice, a loss or a move to the job's next step."""

    cause: str
    """What it is counted from, such as "the notice"."""
    began: float = field(default_factory=time.time)
    ends: dict[str, float] = field(default_factory=dict)
    """When each phase so far ended."""

    def end(self, phase: str, at: float | None = None) -> None:
        """After a loss before the job's first step, a phase comes again, and takes in those since."""
        names = list(self.ends)
        for later in names[names.index(phase) :] if phase in names else ():
            del self.ends[later]
        self.ends[phase] = max(self.ended, at or time.time())

    @property
    def ended(self) -> float:
        return max(self.ends.values(), default=self.began)

    def describe(self) -> str:
        starts = [self.began, *self.ends.values()]
        phases = (
            f"{name} {_seconds(end - start)}"
            for (name, end), start in zip(self.ends.items(), starts, strict=False)
        )
        goal = "the next step" if "first step" in self.ends else "the job's start"
        return f"{_seconds(self.ended - self.began)} from {self.cause} to {goal}: {', '.join(phases)}"


def _seconds(seconds: float) -> str:
    return format_duration(seconds) if seconds >= 10 else f"{seconds:.1f}s"


class Timeline:
    """Times a `run`'s launches and changeovers, and adds them to its first run's timeline."""

    def __init__(self, context: Context, run: RunFolder | None) -> None:
        self._context, self._run, self._began = context, run, time.time()
        self._changeover: Changeover | None = None
        self._launch_began: float | None = None
        self._is_prepared = self._has_started = False
        self._measured = ""

    def note(self, kind: str, start: float, detail: str = "", end: float | None = None) -> None:
        with suppress(TrainrigError):
            if self._run:
                with self._run.edit() as record:
                    add_to_timeline(record, kind, start, end or time.time(), detail)

    def begin_changeover(self, cause: str) -> None:
        self.end_changeover(None)
        self._is_prepared, self._changeover = False, self._changeover or Changeover(cause)

    def before(self, action: do.Action, status: Status) -> None:
        if isinstance(action, do.Rent | do.Boot) and not (self._changeover or self._has_started):
            records = (record for record in status.runs.values() if record.started_under_claim)
            if any(record.status in VACATED for record in records):
                self.begin_changeover("the relaunch")  # An earlier process saw the machines go.
        match action:
            case do.Vacate():
                self.begin_changeover("the checkpoint request")
            case do.Rent(_, "missing"):
                self._launch_began = self._launch_began or time.time()
            case do.Retire(names, "reclaimed" | "moved" as why) if status.cluster:
                machines = {rental.machine_id for rental in status.cluster.rentals if rental.name in names}
                records = (record for record in status.runs.values() if record.started_under_claim)
                self._retire(why == "reclaimed", any(r.attempts[-1].machines[0] in machines for r in records))
            case do.Boot() | do.Prepare():
                if self._launch_began and (cluster := status.cluster):
                    self._mark("launch")
                    self.note("launch", self._launch_began, str(cluster.offer) if cluster.deadline else "")
                    self._launch_began = None
                if isinstance(action, do.Prepare):
                    self._mark("boot")
                    self._is_prepared = True

    def after_start(self) -> None:
        if self._is_prepared:
            self._mark("set-up and upload")
            self._is_prepared, self._has_started = False, True

    def end_changeover(self, stepped: float | None, cluster: Cluster | None = None) -> None:
        """Closes the changeover of a job that has started: at its first step, or else at its start."""
        if not self._has_started:
            return
        self._has_started, changeover, self._changeover = False, self._changeover, None
        if changeover:
            if stepped and stepped > changeover.ended:
                changeover.end("first step", stepped)
            self._context.note(f"Changeover: {changeover.describe()}")
            self.note("changeover", changeover.began, changeover.describe(), changeover.ended)
        if stepped and cluster and cluster.deadline and cluster.serving:
            newest = max(cluster.serving, key=lambda rental: rental.start)
            start = newest.start - cluster.clock_offset
            # Only a launch that this process saw from its start tells how long one takes.
            if start >= self._began - 1 and self._measured != newest.name:
                self._measured = newest.name
                with suppress(ProvisionError):
                    ledger.record(cluster, ChangeoverMeasured(max(stepped - start, 1)))

    def _retire(self, is_reclaim: bool, has_run_there: bool) -> None:
        if is_reclaim and not has_run_there:
            self._context.note("A machine was reclaimed before the job had started.")
            self.note("reclaim", time.time(), "during set-up")
        if self._changeover is None or self._has_started:
            self.begin_changeover("the loss" if is_reclaim and has_run_there else "the relaunch")
        elif has_run_there:
            self._mark("save and fetch")
        if is_reclaim:
            self._context.note("Replacing the reclaimed machines")
        self._launch_began = time.time()

    def _mark(self, phase: str) -> None:
        if self._changeover:
            self._changeover.end(phase)
