"""Deciding what the user is told of decisions and dangers. Each thing is said once."""

from __future__ import annotations

import math
from collections.abc import Iterator

from trainrig.cluster.outlook import outlook_of
from trainrig.control import actions as do
from trainrig.control.actions import Action
from trainrig.control.model import Status
from trainrig.formats import clock_time
from trainrig.inventories.durations import format_duration
from trainrig.provision.cluster import Cluster


def warn(status: Status, subject: str, text: str, on_timeline: bool = False) -> list[Action]:
    return [] if status.last(do.Warn, subject) else [do.Warn(subject, text, on_timeline)]


def announce(status: Status, decision: str, because: str) -> list[Action]:
    """Announces a decision when it changes, and not each time that the figures in its reason do."""
    return [] if status.decision == decision else [do.Announce(decision, because)]


def warn_of_a_missed_finish(status: Status, cluster: Cluster, now: float) -> Iterator[Action]:
    """Warns as soon as the time or the budget that is left cannot cover the work."""
    if not cluster.inventory.limits.finish_within or not status.forecast.work_left:
        return
    outlook = outlook_of(cluster, status.offers, status.forecast, now + cluster.clock_offset)
    finish_by, work_left = outlook.finish_by or 0, outlook.work_left or 0
    if (late := (0 if outlook.running else outlook.changeover) - outlook.slack) > 0:
        text = (
            f"The job cannot finish by {clock_time(finish_by - cluster.clock_offset)} "
            f"(`limits.finish_within`): it has about {format_duration(work_left)} of work left, "
            f"so it is {format_duration(late)} late."
        )
        if finish_by + late > (cluster.expires_at or math.inf):
            text += "\nThe deadline would stop it before that. `trainrig extend` moves the deadline."
        yield from warn(status, "late", text, on_timeline=True)
    prices = [*outlook.spot_prices.values(), *filter(None, [outlook.on_demand_price])]
    needed = min(prices, default=0) * work_left / 3600
    if outlook.budget_left is not None and needed > outlook.budget_left:
        text = (
            "The job cannot finish within `limits.budget`, which outranks `limits.finish_within`: "
            f"the work left costs at least {needed:.2f}, and {outlook.budget_left:.2f} is left."
        )
        yield from warn(status, "budget", text, on_timeline=True)
