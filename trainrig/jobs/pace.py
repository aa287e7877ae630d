"""How much of a run's work is left, and whether it resumes, from its `progress.json` and its saves."""

from __future__ import annotations

import json
import math
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from trainrig.cluster.outlook import Forecast
from trainrig.inventories.files import write_atomically
from trainrig.jobs.spec import JobSpec, is_trainer
from trainrig.remote.agent.records import read_record
from trainrig.results.record import Attempt, RunRecord, Status
from trainrig.results.runs import RunFolder

FORMAT = 2
_LARGEST_REPORT = 1 << 16
_SHORTEST_SPAN_SECONDS = 2
_TRUSTED_SPAN_SECONDS = 120
"""Until an attempt has been watched for this long, what was known before it counts for more."""
_LAST_ACT_SECONDS = 5
"""A save this near to the end of a job that was stopped is taken for its answer to SIGTERM."""
_SPEED_DOUBT = 1.25


@dataclass(frozen=True)
class _Reading:
    done: float
    """The share of the work, from 0 to 1."""
    at: float
    """By the host's clock."""
    is_one_fit: bool
    """`job.keras` or a stage wrote it, and cannot know of later fits or stages."""


@dataclass
class _Known:
    """Stored, for a command that takes the run up."""

    rate: float | None = None
    """The share of the work that a second does."""
    span: float = 0
    """The seconds over which that was measured."""
    resumes: bool = False
    saves_on_stop: bool = False
    furthest: float = 0
    """The most that was done before the last attempt."""
    saved_seconds: dict[str, float] = field(default_factory=dict)
    """For each attempt, from its start to its last save."""
    save_interval: float = 0


class Pace:
    def __init__(self, run: RunFolder, spec: JobSpec) -> None:
        self._run, self._job, self._path = run, spec.inventory.job, run.private / "pace.json"
        self._declared = self._job.resumes
        self._is_trainer = is_trainer(spec.command, spec.workspace)
        stored = read_record(str(self._path)) or {}
        self._known = _Known(**stored["known"]) if stored.get("format") in (1, FORMAT) else _Known()
        self._lock, self._stored_at = threading.Lock(), 0.0
        self._restart(expects_resume=False)

    def begin_attempt(self) -> None:
        with self._lock:
            self._restart(expects_resume=True)
            self._known.furthest = max(self._known.furthest, self._before.done if self._before else 0)

    def observe(self, final: bool = False) -> None:
        """Call it often while the job runs, and with `final` once its results are fetched."""
        with self._lock:
            record, resumed = self._run.read(), self._known.resumes
            if not record.attempts:
                return
            attempt, save = record.attempts[-1], self._run.output.safe_checkpoint(bool(record.storage))
            if save and save.written_at > attempt.started_at:
                self._note_save(str(attempt.number), save.written_at - attempt.started_at)
            if save and (self._is_trainer or (self._job.keras and save.name.startswith("keras-fit/"))):
                self._known.resumes = self._known.saves_on_stop = True
            if save and record.ended_at and record.status in (Status.RECLAIMED, Status.MOVED):
                self._known.saves_on_stop |= record.ended_at - save.written_at < _LAST_ACT_SECONDS
            if reading := self._read():
                self._take(reading, attempt)
            if final or resumed != self._known.resumes or time.time() - self._stored_at > 5:
                self._stored_at = time.time()
                with suppress(OSError):
                    write_atomically(self._path, json.dumps({"format": FORMAT, "known": asdict(self._known)}))

    def forecast(self) -> Forecast:
        with self._lock:
            record, known, at_risk = self._run.read(), self._known, 0.0
            if record.status is Status.RUNNING and not (self._declared or known.saves_on_stop):
                last = record.attempts[-1]
                at_risk = time.time() - last.started_at - known.saved_seconds.get(str(last.number), 0)
            resumes = self._declared or known.resumes
            return Forecast(self._work_left(record), resumes, at_risk, save_interval=known.save_interval)

    def reports_progress(self) -> bool:
        return self._is_trainer or self._job.keras or self._before is not None

    def first_step_at(self) -> float | None:
        """By this computer's clock. A job that reports seldom had begun well before its first report."""
        if (first := self._first) is None:
            return None
        rate, before = self._known.rate, self._before
        worked = max(0, first.done - before.done) / rate if rate and before else 0
        return max(self._started_at, first.at + self._clock_behind - worked)

    def made_progress(self) -> bool:
        """The last attempt saved, and got further than any before it, if it tells."""
        with self._lock:
            attempts, reading = self._run.read().attempts, self._read()
            saved = bool(attempts) and str(attempts[-1].number) in self._known.saved_seconds
            return saved and (reading is None or reading.done > self._known.furthest)

    def _restart(self, expects_resume: bool) -> None:
        self._before, self._expects_resume = self._read(), expects_resume
        self._first: _Reading | None = None
        self._clock_behind, self._started_at = math.inf, 0.0
        self._last_gap = self._known.save_interval

    def _note_save(self, attempt: str, seconds: float) -> None:
        """The longer of the last two gaps counts, because a save on SIGTERM comes early."""
        known = self._known
        if (gap := seconds - known.saved_seconds.get(attempt, 0)) > 0:
            known.save_interval, self._last_gap = max(gap, self._last_gap), gap
        known.saved_seconds[attempt] = seconds

    def _take(self, reading: _Reading, attempt: Attempt) -> None:
        known, before = self._known, self._before
        if self._first is None:
            if reading.done in (0, before and before.done):
                return
            self._first, self._started_at = reading, attempt.started_at
        first = self._first
        # A copy is never seen before it was written, so the least lag is nearest to the clocks' difference.
        self._clock_behind = min(self._clock_behind, time.time() - reading.at)
        span = reading.at - first.at
        if span < _SHORTEST_SPAN_SECONDS or reading.done <= first.done:
            if reading.done < first.done:
                self._first = reading  # A Keras script's next fit has begun.
            return
        rate = (reading.done - first.done) / span
        if span >= min(known.span, _TRUSTED_SPAN_SECONDS):
            known.rate, known.span = rate, span
        if self._expects_resume and before and first.done >= before.done / 2:
            # It has resumed if it was further on than a start from nothing could have brought it.
            elapsed = first.at + self._clock_behind - attempt.started_at
            known.resumes |= first.done > _SPEED_DOUBT * max(rate, known.rate or 0) * elapsed

    def _work_left(self, record: RunRecord) -> float | None:
        duration, known, reading = self._job.duration, self._known, self._read()
        saved = dict(known.saved_seconds)
        unsaved, last = 0.0, record.attempts[-1] if record.attempts else None
        if last and record.status is Status.RUNNING:
            saved[str(last.number)] = time.time() - last.started_at
        elif last and record.ended_at:
            unsaved = max(0, record.ended_at - last.started_at - saved.get(str(last.number), 0))
        by_clock = duration and max(0, duration - sum(saved.values()))
        # The first minutes of a long job say little about its speed.
        is_measured = known.rate and known.span >= min(_TRUSTED_SPAN_SECONDS, (duration or 0) / 20)
        whole = 1 / known.rate if known.rate and is_measured else duration
        if reading is None or whole is None:
            return by_clock
        left = min(whole, (1 - reading.done) * whole + unsaved)
        return max(left, by_clock or 0) if reading.is_one_fit else left

    def _read(self) -> _Reading | None:
        """Parses `progress.json`, and returns None if it is invalid."""
        path = self._run.folder / "output" / "progress.json"
        with suppress(OSError, ValueError, RecursionError, AttributeError, ArithmeticError):
            if not path.is_file() or (status := path.stat()).st_size > _LARGEST_REPORT:
                return None
            report = json.loads(path.read_bytes())
            for done, total, first in (("step", "total_steps", 0), ("epoch", "epochs", 1)):
                count, end = report.get(done), report.get(total)
                if (
                    isinstance(count, int | float)
                    and isinstance(end, int | float)
                    and 0 <= count <= end < math.inf
                ):
                    return _Reading(
                        max(0, count - first) / end,
                        status.st_mtime,
                        "fit" in report or bool(self._job.stages),
                    )
        return None
