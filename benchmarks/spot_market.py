"""A spot market as a table of when each zone had machines, and a job replayed on it under a policy."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from trainrig.provision.spot_policy import Advice, Lease, Outlook, advise, safety_margin

HOUR = 3600
Policy = Callable[[Outlook], Advice]


class BadTraces(ValueError):
    pass


@dataclass(frozen=True)
class Market:
    step: float
    """Seconds."""
    zones: Mapping[str, Sequence[bool]]
    """Whether the whole cluster could be had, at each step."""

    def __len__(self) -> int:
        return min(map(len, self.zones.values()))


@dataclass(frozen=True)
class Job:
    """Seconds. Spot costs 1 an hour."""

    work: float = 48 * HOUR
    within: float = 60 * HOUR
    changeover: float = 12 * 60
    on_demand_price: float = 3

    def in_steps(self, step: float) -> tuple[int, int, int]:
        """Work, time allowed and changeover."""
        return round(self.work / step), round(self.within / step), max(1, round(self.changeover / step))


@dataclass
class Result:
    finished: bool = False
    """On time."""
    cost: float = 0
    leases: list[Lease] = field(default_factory=list)
    decisions: list[tuple[float, Advice]] = field(default_factory=list)


def as_run_asks(outlook: Outlook) -> Advice:
    """With the margin that `run` keeps. The rivals keep only one step."""
    return advise(
        replace(outlook, margin=max(outlook.margin, safety_margin(outlook.changeover, outlook.work_left)))
    )


def replay(market: Market, job: Job, policy: Policy = as_run_asks, start: int = 0) -> Result:
    """The policy never sees the market. Of the zones that it names, the first with machines is launched."""
    step, result = market.step, Result()
    work, allowed, changeover = job.in_steps(step)
    prices, leases = dict.fromkeys(market.zones, 1.0), result.leases
    running, ready_at, look_at = False, 0, 0.0
    for tick in range(allowed):
        now = tick * step
        if running and (pool := leases[-1].pool) is not None and not market.zones[pool][start + tick]:
            leases[-1], running, look_at = replace(leases[-1], end=now, reclaimed=True), False, now
        # The last step before a look is due. As in `run`, a launch is seen through first.
        if now + step > look_at and not (running and tick < ready_at):
            advice = policy(
                Outlook(
                    now,
                    prices,
                    job.on_demand_price,
                    changeover * step,
                    tuple(leases),
                    work_left=work * step,
                    finish_by=allowed * step,
                    resumes=True,
                    margin=step,
                    began=0,
                )
            )
            result.decisions.append((now, advice))
            look_at = now + advice.look_again
            granted = next((zone for zone in advice.try_spot if market.zones[zone][start + tick]), None)
            if running and (granted is not None or advice.otherwise != "stay"):
                leases[-1], running = replace(leases[-1], end=now), False
            if granted is not None or advice.otherwise == "on-demand":
                leases.append(Lease(granted, now))
                running, ready_at, look_at = True, tick + changeover, now
        if running:
            result.cost += step / HOUR * (job.on_demand_price if leases[-1].pool is None else 1)
            work -= tick >= ready_at
            if not work:
                result.finished = True
                break
    return result


def least_costs(market: Market, job: Job, starts: Sequence[int]) -> list[float]:
    """With foresight, for each start: dynamic programming over time, steps lost so far, and place."""
    work, allowed, changeover = job.in_steps(market.step)
    slack, first = allowed - work, np.array(starts)
    rows = [*(np.array(zone[: len(market)]) for zone in market.zones.values()), np.ones(len(market))]
    prices = np.array([1.0] * len(market.zones) + [job.on_demand_price]) * market.step / HOUR
    step_cost = np.where(rows, prices[:, None], np.inf).T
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
