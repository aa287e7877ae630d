"""When to take spot machines, when to wait for them, and when to buy on-demand.

It is pure, and knows what a client can: prices, and how its own launches went. Times are seconds, and prices
are per hour for the whole cluster.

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

_RESERVED_SHARE = 1 / 3
"""The reserve's share of the work left. It and the powers in `_reserve` were fitted on generated markets."""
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
    """In the order of their ends, so the one that runs is last."""
    work_left: float | None = None
    finish_by: float | None = None
    resumes: bool = False
    """The job is known to go on from a checkpoint."""
    budget: float | None = None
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
        return _on_demand(outlook, running)
    return _on_spot(outlook, running.pool)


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
    if _spot_risks_the_budget(o):
        return Advice((), "on-demand", "the budget would not cover another reclaim", _poll(o))
    if (patience := spare - _reserve(o, o.work_left)) > 0:
        reason = f"{_slack(o)} allows waiting, with {format_duration(o.slack - patience)} kept in reserve"
        # Waiting is better than a price that is nearer to on-demand's than to the best.
        limit = (min(o.spot_prices.values(), default=0) + o.on_demand_price) / 2
        cheap = tuple(pool for pool in pools if o.spot_prices[pool] <= limit or pool == pools[0])
        return Advice(cheap, "wait", reason, min(patience, _poll(o)))
    return Advice(pools, "on-demand", f"{_slack(o)} is needed for changeovers", _poll(o))


def _on_demand(o: Outlook, lease: Lease) -> Advice:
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
    if _spot_risks_the_budget(o):
        return stay("the budget would not cover a move and a reclaim")
    if not (pools := tuple(pool for pool in _best_first(o) if _move_pays(o, pool))):
        return stay("a move to spot would cost more than it saves")
    last_try = max(lease.start + o.changeover, *(each.end or 0 for each in o.leases))
    if (pause := _pause(o, spare)) > max(0, o.now - last_try):
        return stay("spot machines have been too short-lived to ask again so soon")
    pause = min(max(pause, _poll(o)), _affordable_seconds(o))
    return Advice(pools, "stay", "a move to spot saves more than it costs", pause)


def _on_spot(o: Outlook, pool: str) -> Advice:
    """Prices move, so another pool may have become cheaper by more than a move there and back costs."""
    price, lives = o.spot_prices.get(pool, 0), _expected_lives(o)
    # A changeover spends slack, which could have replaced as much on-demand time.
    cost = 2 * o.changeover * (o.on_demand_price or price)
    cheaper = tuple(
        other
        for other in _best_first(o)
        if (price - o.spot_prices[other]) * min(lives[other], o.work_left or 0) > cost
    )
    if cheaper and o.resumes and o.slack - o.margin >= 2 * o.changeover and not _spot_risks_the_budget(o):
        return Advice(cheaper, "stay", "other spot machines cost less by more than a move does", o.changeover)
    return Advice((), "stay", "these machines are the cheapest way on", math.inf, late=o.slack < 0)


def _reserve(o: Outlook, work_left: float) -> float:
    """Returns the slack that waiting leaves alone. It grows with the work left and the rate of reclaims.

    It also grows as a wait goes on. Sitting out a brief shortage saves two changeovers, and one that has
    lasted will probably go on, so the slack is better kept for the next.
    """
    if not o.resumes:
        return 2 * o.changeover
    began = o.began if o.began is not None else o.leases[0].start if o.leases else o.now
    reclaims = sum(lease.reclaimed for lease in o.leases) + 1
    reclaims_a_changeover = reclaims / (max(0, o.now - began) / o.changeover + _FIRST_GUESS)
    waited = max(0, o.now - ((o.leases[-1].end or 0) if o.leases else began)) + _poll(o)
    share = _RESERVED_SHARE * math.sqrt(reclaims_a_changeover) * math.pow(waited / o.changeover, 1 / 3)
    return 2 * o.changeover + share * work_left


def _pause(o: Outlook, spare: float) -> float:
    """Returns the time on on-demand before each try for spot.

    Constant asking catches every flicker of capacity. Each costs a changeover on spot, during which the job
    goes on, and one back to on-demand, which also spends slack. Rare asking mostly finds the stretches that
    last. So it slows as more leases prove too short to pay, and as slack runs low.
    """
    spot, on_demand = min(o.spot_prices.values()), o.on_demand_price or 0
    break_even = o.changeover * (spot + on_demand) / (on_demand - spot)
    lengths = [o.length(lease) for lease in o.leases if lease.reclaimed]
    too_short = sum(length < break_even for length in lengths) / (len(lengths) + 1)
    work_a_changeover = (o.work_left or 0) * o.changeover / spare
    return too_short * (break_even + work_a_changeover / 2)


def _best_first(o: Outlook) -> tuple[str, ...]:
    """By the price of an hour of work, with the changeovers that the pool's reclaims so far suggest."""
    lives = _expected_lives(o)
    return tuple(sorted(lives, key=lambda pool: o.spot_prices[pool] * (1 + o.changeover / lives[pool])))


def _expected_lives(o: Outlook) -> dict[str, float]:
    had, reclaims = dict.fromkeys(o.spot_prices, _FIRST_GUESS * o.changeover), dict.fromkeys(o.spot_prices, 1)
    for lease in o.leases:
        if lease.pool in had:
            had[lease.pool] += o.length(lease)
            reclaims[lease.pool] += lease.reclaimed
    return {pool: had[pool] / reclaims[pool] for pool in had}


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
    on_spot = o.work_left + 2 * o.changeover + o.margin
    return (o.budget_left * 3600 - spot * on_spot) / (o.on_demand_price - spot)


def _spot_risks_the_budget(o: Outlook) -> bool:
    """A budget that covered the whole job on on-demand is not put at risk, once spot has had a try."""
    if not (o.budget and o.budget_left and o.on_demand_price and o.finish_by and o.work_left):
        return False
    done = sum(max(0, o.length(lease) - o.changeover) for lease in o.leases)
    has_tried = any(lease.reclaimed for lease in o.leases)
    beyond_the_work = o.budget_left / o.on_demand_price * 3600 - o.work_left
    is_last_chance = (0 if o.running else o.changeover) <= beyond_the_work < 2 * o.changeover + o.margin
    return has_tried and is_last_chance and o.budget / o.on_demand_price * 3600 >= done + o.work_left


def _poll(o: Outlook) -> float:
    return o.changeover / 4


def _slack(o: Outlook) -> str:
    return f"the slack of {format_duration(o.slack)}"
