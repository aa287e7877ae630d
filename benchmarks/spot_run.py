"""One `run` on a market: the real loop, in the simulated world of `tests/control/`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar
from unittest.mock import patch

from benchmarks.spot_market import HOUR, Job, Market
from tests.control.cloud import START, Machine
from tests.control.history import ON_DEMAND, Case, History
from trainrig.control.model import Timing
from trainrig.provision import spot_policy
from trainrig.provision.facts import ChangeoverMeasured
from trainrig.provision.spot_policy import Advice, Outlook

Policy = Callable[[Outlook], Advice]
T = TypeVar("T")
_SAVE_SECONDS = 30
_LAUNCH_SECONDS = 71
"""What the simulated world takes from a machine's creation to its job's start, besides set-up."""
_NOTICED = 0.5
"""The share of reclaims whose notice lets the job save."""


class Result(NamedTuple):
    finished: bool
    """On time, and within the budget."""
    cost: float
    machines: list[Machine]


class Replay(History):
    """The loop never sees the market. It learns of it only by asking for prices and machines."""

    def __init__(self, market: Market, job: Job, start: int = 0) -> None:
        work, within, changeover = (steps * market.step for steps in job.in_steps(market.step))
        latency = 0 if job.is_ideal else min(1, changeover / _LAUNCH_SECONDS)
        case = Case(
            work=work,
            finish_within=within,
            lifetime=within + max(within / 10, HOUR),
            budget=job.budget * job.on_demand_price * (work + changeover) / HOUR,
            has_bucket=True,
            saves_every=0 if job.is_ideal else job.saves_every,
            save_seconds=0 if job.is_ideal else _SAVE_SECONDS,
            set_up=changeover - latency * _LAUNCH_SECONDS,
            latency=latency,
        )
        # Events wake the loop, and saves go to the bucket, so it need not look as often as `run` does.
        self.timing = Timing(tick=changeover, poll=within, copy=math.inf, urgent_copy=math.inf)
        self.ceiling, self._is_ideal = job.on_demand_price, job.is_ideal
        super().__init__(case, seed=start)  # type: ignore[no-untyped-call]
        self.disk.record(ChangeoverMeasured(changeover))
        price = job.on_demand_price
        on_demand = replace(ON_DEMAND, zone="any", price=price, on_demand_price=price, ceiling=price)
        self.offers = (*(replace(on_demand, zone=z, market="spot", price=1) for z in market.zones), on_demand)
        end = start + math.ceil(case.lifetime / market.step)
        for zone, row in market.zones.items():
            for at, seconds, is_up in _stretches(row[start:end], market.step):
                if not is_up:
                    self.at(at, self._run_dry, zone, seconds, self.chance.random() < _NOTICED)
            for at, _, price in _stretches(market.prices.get(zone, ())[start:end], market.step):
                self.at(at, self.reprice, zone, price)

    def _run_dry(self, zone: str, seconds: float, has_notice: bool) -> None:
        self.shortage(seconds, [zone])
        for machine in self.cloud.alive():
            if machine.offer.zone == zone:
                machine.reclaim(has_notice and not self._is_ideal)

    def after_start(self, machine: Machine) -> None:
        self.disk.record(ChangeoverMeasured(self.clock.time - machine.start))


def replay(market: Market, job: Job, policy: Policy = spot_policy.advise, start: int = 0) -> Result:
    history = Replay(market, job, start)

    def advise(outlook: Outlook) -> Advice:
        advice = policy(outlook)
        if advice.otherwise == "stay" and not advice.try_spot:  # No round follows that would wake the loop.
            history.controller.schedule_turn(outlook.now + min(advice.look_again, history.timing.tick))
        return advice

    with patch.object(spot_policy, "advise", advise):
        history.play()
    case, cost, machines = history.case, history.cloud.cost(), list(history.cloud.machines.values())
    ends = [each.ended for machine in machines for each in machine.jobs.values() if each.exit_code == 0]
    is_on_time = min(ends, default=math.inf) <= START + case.finish_within + 1e-6
    return Result(is_on_time and cost <= case.budget, cost, machines)


def _stretches(row: Sequence[T], step: float) -> Iterator[tuple[float, float, T]]:
    """Yields the start, the length and the value of each run of equal values."""
    steps = 0
    for value, same in itertools.groupby(row):
        length = len(list(same))
        yield steps * step, length * step, value
        steps += length
