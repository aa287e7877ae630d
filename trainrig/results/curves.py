"""Training curves, thinned for drawing. Memory does not grow with the job's logs."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from trainrig.formats import number
from trainrig.remote.agent.metrics import NOT_RESULTS, find_sources, last_values, read_rows
from trainrig.remote.agent.ranking import is_loss
from trainrig.remote.agent.tables import AXES
from trainrig.results.listing import last_logged
from trainrig.results.record import RunRecord, add_to_timeline
from trainrig.results.runs import RunFolder

if TYPE_CHECKING:
    from trainrig.remote.agent.metrics import Row, Source

MAX_POINTS = 500
MAX_CHARTS = 8
_MAX_SERIES = 200
Sample = tuple[int, "Row", float]
"""A row's number, its place and its value."""


@dataclass(frozen=True)
class Line:
    name: str
    points: list[tuple[float, float]]
    diverged_at: float | None = None
    """Where it became NaN or infinite for good."""
    resumes: list[float] = field(default_factory=list)
    """The places after which its run was resumed."""


@dataclass(frozen=True)
class Chart:
    title: str
    axis: str
    lines: list[Line]
    is_log: bool = False
    top: float | None = None
    """If set, the scale runs from zero to this."""


class Series:
    """Evenly spaced samples of one number, with its last value and its extremes."""

    def __init__(self, max_points: int, place: Row, value: float) -> None:
        self._samples: list[Sample] = []
        self._count, self._stride, self._max_points = 0, 1, max_points
        self._kept: dict[str, Sample] = {}
        """The `low`, the `high` and the `last`."""
        self._broken: Row | None = None
        self.axes = set(place)
        """Those that every row of it had."""
        self.add(place, value)

    def add(self, place: Row, value: float) -> None:
        if not math.isfinite(value):
            self._broken = self._broken or place
            return
        self._broken = None
        self._forget_from(place)
        sample, kept = (self._count, place, value), self._kept
        kept["last"] = sample
        if value < kept.setdefault("low", sample)[2]:
            kept["low"] = sample
        elif value > kept.setdefault("high", sample)[2]:
            kept["high"] = sample
        self.axes &= place.keys()
        if self._count % self._stride == 0:
            self._samples.append(sample)
            if len(self._samples) > self._max_points:
                self._samples, self._stride = self._samples[::2], self._stride * 2
        self._count += 1

    def line(self, name: str, axis: str, resumes: Iterable[Row]) -> Line:
        """Where a resume has repeated a step, the later row counts."""
        kept = sorted((*self._samples, *self._kept.values()), key=lambda sample: sample[0])
        points = sorted({place[axis]: value for _, place, value in kept}.items())
        broken = self._broken.get(axis, points[-1][0] if points else 0) if self._broken else None
        return Line(name, points, broken, sorted({place[axis] for place in resumes if axis in place}))

    @property
    def is_constant(self) -> bool:
        return self._count > 1 and self._kept["low"][2] == self._kept["high"][2] and not self._broken

    def _forget_from(self, place: Row) -> None:
        """After a resume from an earlier step, the rows from that step on describe work that was lost."""
        axis = next((name for name in AXES if name in self.axes and name in place), None)
        if axis and self._kept and place[axis] < self._kept["last"][1][axis]:
            self._samples = [sample for sample in self._samples if sample[1][axis] < place[axis]]
            left = [*self._samples, *(each for each in self._kept.values() if each[1][axis] < place[axis])]
            by_value = sorted(left, key=lambda sample: sample[2])
            self._kept = {"low": by_value[0], "high": by_value[-1]} if left else {}


def note_resume(run: RunFolder, record: RunRecord) -> None:
    """Adds to the timeline how far the logs of a run had come that is about to go on."""
    last = last_logged(run, record) if record.has_begun else {}
    place = {axis: last[axis] for axis in AXES if math.isfinite(last.get(axis, math.nan))}
    if place:
        detail = ", ".join(f"{axis} {number(value)}" for axis, value in place.items())
        add_to_timeline(record, "resume", now := time.time(), now, f"after {detail}")
        record.timeline[-1]["place"] = place


def resumes_of(record: RunRecord | None) -> list[Row]:
    return [entry["place"] for entry in record.timeline if "place" in entry] if record else []


def charts(output: Path, work: Path | None = None, resumes: Iterable[Row] = ()) -> list[Chart]:
    """One for each number that changes. `loss` and `val_loss` share theirs."""
    found: dict[str, Chart] = {}
    for source in find_sources(output, work):
        titled: dict[str, dict[str, Series]] = {}
        for name, each in read_series(source).items():
            titled.setdefault(_title(name), {})[name] = each
        for title, lines in titled.items():
            if title not in found and not all(each.is_constant for each in lines.values()):
                found[title] = chart(title, lines, dict.fromkeys(lines, resumes))
    return list(found.values())[:MAX_CHARTS]


def _title(name: str) -> str:
    return re.sub(r"(?i)^(train|training|val|valid|validation)[ _/-]+(?=\w)", "", name)


def last_metrics(output: Path, work: Path | None = None) -> dict[str, float]:
    return last_values(find_sources(output, work))


def read_series(source: Source, max_points: int = MAX_POINTS) -> dict[str, Series]:
    series: dict[str, Series] = {}
    for line, row in enumerate(read_rows(source)):
        place = {axis: row[axis] for axis in AXES if math.isfinite(row.get(axis, math.nan))} | {"line": line}
        for name, value in row.items():
            if name in series:
                series[name].add(place, value)
            elif (
                (math.isfinite(value) or is_loss(name))
                and name not in NOT_RESULTS
                and len(series) < _MAX_SERIES
            ):
                series[name] = Series(max_points, place, value)
    return series


def chart(title: str, series: Mapping[str, Series], resumes: Mapping[str, Iterable[Row]]) -> Chart:
    """A loss gets a log scale, unless it reaches zero."""
    axis = next(name for name in (*AXES, "line") if all(name in each.axes for each in series.values()))
    lines = [each.line(name, axis, resumes[name]) for name, each in series.items()]
    return Chart(title, axis, lines, is_loss(title) and all(y > 0 for line in lines for _, y in line.points))
