"""What a job with a finish time costs on recorded or generated spot markets, against foresight."""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.spot_market import (
    HOUR,
    BadTraces,
    Job,
    Market,
    generate,
    least_costs,
    read_markets,
    with_spikes,
)
from benchmarks.spot_rivals import RIVALS
from benchmarks.spot_run import replay
from trainrig.inventories.durations import format_duration, parse_duration
from trainrig.provision.spot_policy import advise

POLICIES = {"trainrig": advise, **RIVALS}
_RECORDED_STARTS, _GENERATED_STARTS = 40, 3
_HOURS_UP_AND_DOWN = ((0.3, 0.3), (1, 4), (3, 1), (4, 16), (12, 3), (48, 24))


@dataclass(frozen=True)
class Score:
    runs: int = 0
    finished: int = 0
    cost: float = 0
    """Of the runs that finished on time and within the budget."""
    least: float = 0
    """Of the same runs, with foresight."""

    def __add__(self, other: Score) -> Score:
        return Score(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def ratio(self) -> float | None:
        return round(self.cost / self.least, 4) if self.finished else None

    def __str__(self) -> str:
        ratio = "-" if self.ratio is None else f"{self.ratio:.3f}"
        return ratio if self.finished == self.runs else f"{ratio} ({self.finished} of {self.runs})"


def score(market: Market, job: Job, count: int) -> dict[str, Score]:
    """By policy, over starts that are evenly spread."""
    last = len(market) - job.in_steps(market.step)[1]
    starts = sorted({last * index // max(1, count - 1) for index in range(count)})
    scores = dict.fromkeys(POLICIES, Score())
    for start, least in zip(starts, least_costs(market, job, starts), strict=True):
        for name, policy in POLICIES.items():
            result = replay(market, job, policy, start)
            scores[name] += Score(1, 1, result.cost, least) if result.finished else Score(1)
    return scores


def generated_markets(seed: int, days: float) -> dict[str, Market]:
    """Scarce and plentiful, short-lived and steady, with even and with heavy-tailed stretches."""
    kinds = itertools.product((1, 4), _HOURS_UP_AND_DOWN, (0.7, 1.8))
    return {
        f"{zones} x {up:g}h up, {down:g}h down, sigma {spread}": generate(
            100 * seed + number, zones, up * HOUR, down * HOUR, spread, days
        )
        for number, (zones, (up, down), spread) in enumerate(kinds)
    }


def _as_json(scores: Mapping[str, Score]) -> dict[str, Any]:
    each = {n: {"runs": s.runs, "finished": s.finished, "cost_ratio": s.ratio} for n, s in scores.items()}
    return {**each["trainrig"], "policies": each}


def _show(rows: Mapping[str, Mapping[str, Score]]) -> None:
    print("Cost against foresight, and how many runs kept the time and the budget where not all did")
    lines = [["market", "runs", *POLICIES]]
    lines += [[name, str(row["trainrig"].runs), *map(str, row.values())] for name, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _parser() -> argparse.ArgumentParser:
    parser, job = argparse.ArgumentParser(prog="python -m benchmarks.spot_replay", description=__doc__), Job()
    add = parser.add_argument
    add("--traces", type=Path, metavar="DIR", help="a region's zone files, or a folder of such folders")
    add("--machines", type=int, default=1, metavar="N", help="how many the job needs in one zone")
    add("--work", type=parse_duration, default=job.work, help="the job's length (default: 48h)")
    add("--within", type=parse_duration, default=job.within, help="the time that it has (default: 60h)")
    add("--changeover", type=parse_duration, default=job.changeover, help="of a launch (default: 12m)")
    add("--on-demand", type=float, default=job.on_demand_price, help="as a multiple of spot (default: 3)")
    add("--budget", type=float, default=job.budget, help="as a multiple of on-demand alone (default: 1.1)")
    add("--save-every", type=parse_duration, default=job.saves_every, help="(default: 10m)")
    add("--spikes", type=float, default=1, metavar="N", help="of the price, a day in each zone (default: 1)")
    add("--ideal", action="store_true", help="lose no work, and let only launches take time")
    add("--starts", type=int, help="for each market (default: 40 with --traces, else 3)")
    add("--seed", type=int, default=1, help="of the spikes, and of the markets without --traces")
    add("--json", action="store_true")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    given = parser.parse_args(arguments)
    job = Job(
        given.work,
        given.within,
        given.changeover,
        given.on_demand,
        given.budget,
        given.save_every,
        given.ideal,
    )
    starts = (
        given.starts if given.starts is not None else _RECORDED_STARTS if given.traces else _GENERATED_STARTS
    )
    if not (1 <= job.budget < 1e6 and 0 <= given.spikes <= 24):
        parser.error("--budget must be at least 1, and --spikes from 0 to 24")
    if min(given.machines, starts, job.changeover) < 1 or not 1 <= job.on_demand_price < 1e6:
        parser.error("--machines, --starts and --on-demand must be at least 1, and --changeover 1s")
    if not job.changeover <= job.work <= job.within - 2 * job.changeover:
        parser.error("--work must be at least one changeover, and leave two of them before --within")
    try:
        if given.traces:
            markets = read_markets(given.traces, given.machines, job)
        else:
            markets = generated_markets(given.seed, days=12 * job.within / (24 * HOUR))
    except BadTraces as error:
        parser.error(str(error))
    for name, market in markets.items():
        if len(market) < job.in_steps(market.step)[1]:
            parser.error(
                f"{name} covers {format_duration(len(market) * market.step)}, and a run needs "
                f"{format_duration(job.within)}. Shorten --work and --within."
            )
        if not any(map(any, market.zones.values())):
            print(f"Warning: no zone of {name} ever has {given.machines} machine(s).", file=sys.stderr)
    rows = {
        name: score(with_spikes(market, given.seed, given.spikes, job.on_demand_price), job, starts)
        for name, market in markets.items()
    }
    total = {name: sum((row[name] for row in rows.values()), Score()) for name in POLICIES}
    if given.json:
        each = {name: _as_json(row) for name, row in rows.items()}
        print(json.dumps({**_as_json(total), "machines": given.machines, "markets": each}, indent=2))
    else:
        _show({**rows, "all together": total} if len(rows) > 1 else rows)
    return int(total["trainrig"].finished < total["trainrig"].runs)


if __name__ == "__main__":
    sys.exit(main())
