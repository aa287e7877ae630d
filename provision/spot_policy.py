"""When to take spot machines, when to wait for them, and when to buy on-demand.

It is pure, and knows what a client can: prices, and how its own launches went. `run` and the replay in
`benchmarks/` both call `advise`. Times are seconds, and prices are per hour for the whole cluster.

Slack is the time to the finish, less the work left. Waiting spends it, and so does each changeover (a launch,
up to the job's first new step). Slack that is left at the end could have replaced on-demand time, and with
none left the job cannot go back to spot. So it is spent on waiting, except for a reserve for changeovers.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from trainrig.inventories.durations import format_duration

_RESERVED_SHARE = 0.9
"""Of the slack's even share for the work left. The rest lets a job wait from its first minute."""
_RESERVE_FLOOR = 0.75
"""Of the reserve, what even a short wait leaves alone."""
_CHANGEOVERS_A_RECLAIM = 4
"""One to on-demand and one back, and twice that because the rate of reclaims is a guess."""
_FIRST_GUESS = 10
"""The changeovers that a lease is thought to last, before any has been seen."""
_DOUBT = 0.02
"""The share by which the work left may be too low."""


@dataclass(frozen=True)
class Lease:
    """One launch that succeeded."""

    pool: str | None
    """A key of `spot_prices`, or None for on-demand."""
    start: float
    end: float | None = None
    """None while the job has the machines."""
    reclaimed: bool = False


@dataclass(frozen=True)
class Outlook:
    now: float
    spot_prices: Mapping[str, float]
    """By pool: a type in a zone."""
    on_demand_price: float | None
    """None if the user has not allowed on-demand."""
    changeover: float
    leases: Sequence[Lease] = ()
    """Oldest first."""
    work_left: float | None = None
    finish_by: float | None = None
    resumes: bool = False
    """The job is known to go on from a checkpoint."""
    budget_left: float | None = None
    margin: float = 0
    """Slack that is never spent: for late decisions, wrong estimates and work that a reclaim would lose."""
    began: float | None = None
    """When the time to the finish started. If unset, the first launch."""

    @property
    def running(self) -> Lease | None:
        return self.leases[-1] if self.leases and self.leases[-1].end is None else None

    @property
    def slack(self) -> float:
        if self.finish_by is None or self.work_left is None:
            return math.inf
        return self.finish_by - self.now - self.work_left

    def length(self, lease: Lease) -> float:
        return (self.now if lease.end is None else lease.end) - lease.start


@dataclass(frozen=True)
class Advice:
    try_spot: tuple[str, ...]
    """Pools to ask, in order. The first that grants the launch gets the job."""
    otherwise: Literal["wait", "on-demand", "stay"]
    """If none does. For a job that is running, "wait" means to checkpoint and give up its machines."""
    reason: str
    look_again: float
    """Ask again within this many seconds, and whenever machines come or go."""
    late: bool = False
    """The finish time cannot be met."""


def advise(outlook: Outlook) -> Advice:
    running = outlook.running
    if running is None:
        return _without_machines(outlook)
    if running.pool is None:
        return _on_demand(outlook)
    return Advice((), "stay", "spot is the cheapest way on", math.inf, late=outlook.slack < 0)


def safety_margin(changeover: float, work_left: float | None) -> float:
    """Half a changeover covers a late look at the market, and a save before a move."""
    return changeover / 2 + _DOUBT * (work_left or 0)


def cost_range(outlook: Outlook) -> tuple[float, float] | None:
    """Of the work left: on the cheapest spot unbroken, and on the dearest machines until the finish."""
    o, prices = outlook, [*outlook.spot_prices.values(), *filter(None, [outlook.on_demand_price])]
    if o.work_left is None or o.finish_by is None or not prices:
        return None
    least, cap = o.work_left + o.changeover, math.inf if o.budget_left is None else o.budget_left
    return min(cap, min(prices) * least / 3600), min(
        cap, max(prices) * max(least, o.finish_by - o.now) / 3600
    )


def _without_machines(o: Outlook) -> Advice:
    pools, late, spare = _best_first(o), o.slack < o.changeover, o.slack - o.margin
    if o.on_demand_price is None:
        return Advice(pools, "wait", "on-demand is not allowed", _poll(o), late)
    if _affordable_seconds(o) < min(3 * o.changeover, o.changeover + (o.work_left or math.inf)):
        return Advice(pools, "wait", "the budget does not cover on-demand", _poll(o), late)
    if o.finish_by is None:
        return Advice(pools, "on-demand", "`on_demand_fallback` is set", _poll(o))
    if o.work_left is None:
        return Advice(pools, "on-demand", "the work left is unknown, so waiting could make it late", _poll(o))
    if late:
        return Advice(
            pools, "on-demand", "the finish time cannot be met, and waiting adds to that", _poll(o), late
        )
    if spare < 2 * o.changeover:
        return Advice((), "on-demand", f"{_slack(o)} would not cover another reclaim", _poll(o))
    if (patience := _patience(o, o.work_left, spare)) > 0:
        reason = f"{_slack(o)} allows waiting for spot for {format_duration(patience)}"
        return Advice(pools, "wait", reason, min(patience, _poll(o)))
    return Advice(pools, "on-demand", f"{_slack(o)} is needed for changeovers", _poll(o))


def _on_demand(o: Outlook) -> Advice:
    late, spare = o.slack < 0, o.slack - o.margin

    def stay(reason: str) -> Advice:
        return Advice((), "stay", reason, o.changeover, late)

    if not o.resumes:
        return stay("the job is not known to resume, so it is not moved")
    if _affordable_seconds(o) <= 0:
        return Advice(_best_first(o), "wait", "the rest of the budget only covers spot", _poll(o), late)
    if o.finish_by is not None and o.work_left is None:
        return stay("the work left is unknown, so a move could make it late")
    if spare < 2 * o.changeover:
        return stay(f"{_slack(o)} would not cover a move and a reclaim")
    if not (pools := tuple(pool for pool in _best_first(o) if _move_pays(o, pool))):
        return stay("a move to spot would cost more than it saves")
    pause = min(_pause(o, spare), _affordable_seconds(o))
    return Advice(pools, "stay", "a move to spot saves more than it costs", pause)


def _patience(o: Outlook, work_left: float, spare: float) -> float:
    """How much longer to wait for spot."""
    began = o.began if o.began is not None else o.leases[0].start if o.leases else o.now
    done = sum(max(0, o.length(lease) - o.changeover) for lease in o.leases)
    first_slack = o.slack + o.now - began - done
    share = _RESERVED_SHARE * first_slack * work_left / max(done + work_left, 1)
    rate = (sum(lease.reclaimed for lease in o.leases) + 1) / (o.now - began + _FIRST_GUESS * o.changeover)
    needed = _CHANGEOVERS_A_RECLAIM * o.changeover * rate * work_left
    reserve = 2 * o.changeover + (max(0, min(share, needed)) if o.resumes else 0)
    # Many shortages are brief, and buying on-demand would itself take a changeover out of the reserve.
    waited = o.now - ((o.leases[-1].end or 0) if o.leases else began)
    brief = min(o.changeover - waited, spare - max(_RESERVE_FLOOR * reserve, 2 * o.changeover))
    return max(spare - reserve, brief)


def _pause(o: Outlook, spare: float) -> float:
    """Between two tries for spot while on on-demand.

    Constant asking catches every flicker of capacity, and each costs two changeovers. Rare asking mostly
    finds the stretches that last. So it slows as more leases prove too short to pay, and as slack runs low.
    """
    spot, on_demand = min(o.spot_prices.values()), o.on_demand_price or 0
    break_even = 2 * o.changeover * on_demand / (on_demand - spot)
    lengths = [o.length(lease) for lease in o.leases if lease.reclaimed]
    too_short = sum(length < break_even for length in lengths) / (len(lengths) + 1)
    work_a_changeover = (o.work_left or 0) * o.changeover / spare
    return max(_poll(o), too_short * (2 * break_even + work_a_changeover))


def _best_first(o: Outlook) -> tuple[str, ...]:
    """By the price of an hour of work, with the changeovers that the pool's reclaims so far suggest."""
    had, reclaims = dict.fromkeys(o.spot_prices, _FIRST_GUESS * o.changeover), dict.fromkeys(o.spot_prices, 1)
    for lease in o.leases:
        if lease.pool in had:
            had[lease.pool] += o.length(lease)
            reclaims[lease.pool] += lease.reclaimed
    return tuple(sorted(had, key=lambda p: o.spot_prices[p] * (1 + o.changeover * reclaims[p] / had[p])))


def _move_pays(o: Outlook, pool: str) -> bool:
    """If it lasts, it must save the changeover to spot, and the one back that it risks."""
    spot, on_demand = o.spot_prices[pool], o.on_demand_price or 0
    work = _FIRST_GUESS * o.changeover if o.work_left is None else o.work_left
    return (on_demand - spot) * work > o.changeover * (spot + on_demand)


def _affordable_seconds(o: Outlook) -> float:
    """How long on-demand can run, with enough of the budget left to finish on spot."""
    if o.budget_left is None or not o.on_demand_price:
        return math.inf
    outright = o.budget_left / o.on_demand_price * 3600
    spot = min(o.spot_prices.values(), default=math.inf)
    if o.work_left is None or spot >= o.on_demand_price:
        return outright
    if outright >= o.work_left + (0 if o.running else o.changeover):
        return math.inf
    return (o.budget_left * 3600 - spot * (o.work_left + 2 * o.changeover)) / (o.on_demand_price - spot)


def _poll(o: Outlook) -> float:
    return o.changeover / 4


def _slack(o: Outlook) -> str:
    return f"the slack of {format_duration(o.slack)}"
