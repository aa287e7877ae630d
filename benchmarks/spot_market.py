"""A spot market as a table of when each zone had machines, and the least that a job could cost on it."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field, ValidationError

HOUR = 3600
_SPIKE_HOURS, _LEAST_SPIKE = 4, 1.5


class BadTraces(ValueError):
    pass


@dataclass(frozen=True)
class Market:
    step: float
    """Seconds."""
    zones: Mapping[str, Sequence[bool]]
    """Whether the whole cluster could be had, at each step."""
    prices: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """At each step, for the zones in which spot does not always cost 1."""

    def __len__(self) -> int:
        return min(map(len, self.zones.values()))


@dataclass(frozen=True)
class Job:
    """Seconds. Spot costs 1 an hour."""

    work: float = 48 * HOUR
    within: float = 60 * HOUR
    changeover: float = 12 * 60
    on_demand_price: float = 3
    budget: float = 1.1
    """As a multiple of what the job costs on on-demand alone."""
    saves_every: float = 600
    is_ideal: bool = False
    """No work is lost, and only a launch takes time."""

    def in_steps(self, step: float) -> tuple[int, int, int]:
        """Work, time allowed and changeover."""
        return round(self.work / step), round(self.within / step), max(1, round(self.changeover / step))


def least_costs(market: Market, job: Job, starts: Sequence[int]) -> list[float]:
    """With foresight, for each start: dynamic programming over time, steps lost so far, and place."""
    work, allowed, changeover = job.in_steps(market.step)
    slack, first = allowed - work, np.array(starts)
    rows = [*(np.array(zone[: len(market)]) for zone in market.zones.values()), np.ones(len(market))]
    prices = [market.prices.get(zone, rows[-1]) for zone in market.zones] + [rows[-1] * job.on_demand_price]
    step_cost = np.where(rows, np.array(prices) * market.step / HOUR, np.inf).T
    launch_cost = np.lib.stride_tricks.sliding_window_view(step_cost, changeover, axis=0).sum(axis=2)
    # The least cost of being ready in a place, and of being anywhere, by start and by steps lost.
    ready = np.full((len(first), len(prices), slack + 1), np.inf)
    anywhere = [np.full((len(first), slack + 1), np.inf)]
    anywhere[0][:, 0] = 0
    best = np.full(len(first), np.inf)
    for tick in range(1, allowed + 1):
        ready += step_cost[first + tick - 1][:, :, None]
        if tick >= work:
            best = np.minimum(best, ready[:, :, tick - work].min(axis=1))
        if tick >= changeover:
            launched = anywhere[0][:, None, :-changeover] + launch_cost[first + tick - changeover][:, :, None]
            np.minimum(ready[:, :, changeover:], launched, out=ready[:, :, changeover:])
        here = ready.min(axis=1)
        np.minimum(here[:, 1:], anywhere[-1][:, :-1], out=here[:, 1:])
        anywhere = [*anywhere, here][-changeover:]
    return [float(cost) for cost in best]


class _Metadata(BaseModel):
    gap_seconds: float = Field(ge=1, allow_inf_nan=False)


class _Trace(BaseModel):
    metadata: _Metadata
    data: list[float] = Field(min_length=1)
    """The machines that could be had at each tick."""


def read_markets(folder: Path, machines: int, job: Job) -> dict[str, Market]:
    """Each folder that holds zone files is one market."""
    if not folder.is_dir():
        raise BadTraces(f"{folder} is not a folder.")
    files: dict[Path, list[Path]] = {}
    for file in sorted(folder.rglob("*.json")):
        if not any(part.startswith(".") for part in file.relative_to(folder).parts):
            files.setdefault(file.parent, []).append(file)
    if not files:
        raise BadTraces(f"{folder} holds no traces. Each zone needs a .json file.")
    return {
        (parent.resolve().name if parent == folder else str(parent.relative_to(folder))): _market(
            {file.stem: _read(file) for file in zones}, machines, job
        )
        for parent, zones in files.items()
    }


def _read(file: Path) -> _Trace:
    try:
        return _Trace.model_validate(json.loads(file.read_bytes()))
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc'])) or 'its top level'}: {first['msg']}"
    except (OSError, ValueError) as error:
        problem = str(error)
    raise BadTraces(f"{file} is not a trace ({problem}). It needs `metadata.gap_seconds` and a list `data`.")


def _market(traces: dict[str, _Trace], machines: int, job: Job) -> Market:
    """The step is the traces' gap, or the nearest multiple or part of it that can measure a changeover."""
    gap = min(trace.metadata.gap_seconds for trace in traces.values())
    step = gap * math.ceil(job.changeover / 8 / gap)
    parts = 1
    while (steps := job.changeover * parts / step) < 2.5 or abs(round(steps) / steps - 1) > 0.1:
        parts += 1
    step /= parts
    zones = {}
    for name, trace in traces.items():
        ticks = step / trace.metadata.gap_seconds
        edges = np.round(np.arange(int(len(trace.data) / ticks + 1e-6) + 1) * ticks, 6)
        # A machine lives through a step only if no tick within it lacks one.
        lacking = np.concatenate([[0], np.cumsum(~(np.array(trace.data) >= machines))])
        zones[name] = (lacking[np.ceil(edges[1:]).astype(int)] == lacking[edges[:-1].astype(int)]).tolist()
    return Market(step, zones)


def generate(
    seed: int, zones: int, up: float, down: float, spread: float = 1.5, days: float = 20, step: float = 180
) -> Market:
    """Zones that are up and down for these mean seconds. `spread` is the sigma of a log-normal law."""
    rng, length = random.Random(seed), int(days * 24 * HOUR / step)
    table = {}
    for zone in range(zones):
        row: list[bool] = []
        is_up = rng.random() < up / (up + down)
        while len(row) < length:
            mean = (up if is_up else down) / step
            row += [is_up] * max(1, round(rng.lognormvariate(math.log(mean) - spread**2 / 2, spread)))
            is_up = not is_up
        table[f"zone-{zone}"] = row[:length]
    return Market(step, table)


def with_spikes(market: Market, seed: int, a_day: float, highest: float) -> Market:
    """Adds about `a_day` price spikes a day to each zone. Above `highest`, the bid, it has no machines."""
    prices = {}
    for zone in market.zones if a_day else ():
        rng = random.Random(f"{seed} {zone}")
        row: list[float] = []
        while len(row) < len(market):
            row += [1] * math.ceil(rng.expovariate(a_day / (24 * HOUR)) / market.step)
            steps = math.ceil(rng.expovariate(1 / (_SPIKE_HOURS * HOUR)) / market.step)
            row += [rng.uniform(min(_LEAST_SPIKE, highest), highest)] * steps
        prices[zone] = row[: len(market)]
    return replace(market, prices=prices)
