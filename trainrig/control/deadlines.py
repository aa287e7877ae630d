"""Deciding where the machines' deadline belongs. Times here are by the cloud's clock.

A deadline is always one that the budget covers at the price ceiling, so the cap holds if this process dies.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainrig.control import actions as do
from trainrig.control.actions import Action
from trainrig.control.model import Spec, Status
from trainrig.control.work import names_of
from trainrig.inventories.durations import format_duration
from trainrig.provision.budget import affordable_until
from trainrig.provision.charges import is_unsettled
from trainrig.provision.cluster import Cluster, Rental
from trainrig.provision.errors import OverLimit, ProvisionError
from trainrig.provision.offers import Offer

_SETTLE_SECONDS = 600
_WORTH_MOVING = 0.05
"""A deadline moves out once it gains this share of the time left, because a move takes every host."""
_BUDGET_SHARE = 0.99
"""The rest is headroom, so that a trickle of traffic does not move the deadline again and again."""
_RELEASE_ALLOWANCE = 240
"""A cloud's release time is rounded up, and leaves room for retries."""


def keep_deadline(spec: Spec, status: Status, cluster: Cluster, now: float) -> Iterator[Action]:
    """Moves the deadline out as spot proves cheaper than its ceiling, and in as traffic takes the budget."""
    rentals = running(cluster, now)
    failed = status.last(do.SetDeadline)
    if not rentals or (
        failed and failed.error and now - cluster.clock_offset - failed.ended < spec.timing.shortest_wait
    ):
        return
    deadlines, end, offer = [r.deadline or 0 for r in rentals], cluster.expires_at or 0, rentals[0].offer
    traffic = status.forecast.bytes_to_come / 1e9 * offer.traffic_price
    affordable = affordable_until(cluster, now, moving=rentals, for_traffic=traffic)
    target = min(
        end, affordable_until(cluster, now, moving=rentals, for_traffic=traffic, share=_BUDGET_SHARE)
    )
    if affordable < max(deadlines) - 1:
        if _is_about_to_free_money(status, cluster, now):
            return
        # The job keeps its time to save, even if traffic has taken what would pay for that.
        target = max(target, now + cluster.deadline_margin())
        if later := tuple(r for r in rentals if target < (r.deadline or 0) - 1):
            yield do.SetDeadline(later, int(target))
            return
    else:
        least = max(1, 0 if target == end else _WORTH_MOVING * (min(deadlines) - now))
        target = rounded_down(offer, target)
        if target - min(deadlines) > least and can_hold(offer, target, now):
            yield do.SetDeadline(tuple(r for r in rentals if (r.deadline or 0) < target), int(target))
            return
    if unconfirmed := next((rental for rental in rentals if rental.deadline_is_moving), None):
        yield do.SetDeadline((unconfirmed,), int(unconfirmed.deadline or 0))


def _is_about_to_free_money(status: Status, cluster: Cluster, now: float) -> bool:
    """A retired machine counts up to its deadline until its deletion, which is under way or comes next."""
    deleting = cluster.retired_but_billing(now)
    return bool(deleting) and not status.error(do.Delete, names_of(*deleting))


def is_time_to_settle(status: Status, cluster: Cluster, now: float) -> bool:
    """Tells whether to read the real prices, which is done more often as the deadline nears."""
    pause = min(_SETTLE_SECONDS, max(1, ((cluster.deadline or 0) - now) / 50))
    return status.age(now - cluster.clock_offset, do.Settle) >= pause and any(
        now - max(rental.settled_to, rental.start) >= pause and is_unsettled(rental, now)
        for rental in cluster.rentals
    )


def extended_deadline(cluster: Cluster, seconds: float, now: float) -> int:
    """Returns the deadline for `extend`, or raises if it cannot be had."""
    if not (rentals := running(cluster, now)) or cluster.deadline is None:
        raise ProvisionError(f"The cluster {cluster.name} has no running machine.", "See `trainrig status`.")
    offer, budget = rentals[0].offer, cluster.inventory.limits.budget
    held = cluster.deadline
    if others := names_of(*cluster.spares, *cluster.launching):  # It may have come forward to pay for them.
        alone = replace(cluster, rentals=tuple(r for r in cluster.rentals if r.name not in others))
        held = max(held, min(cluster.expires_at or 0, affordable_until(alone, now, moving=rentals)))
    deadline = int(-rounded_down(offer, -held - seconds))
    if deadline <= now:
        raise OverLimit("That deadline has already passed.", "To end the cluster now, run `trainrig down`.")
    affordable = affordable_until(cluster, now, moving=rentals, within_plan=False)
    if max(deadline, now + offer.shortest_rental) > affordable:
        raise OverLimit(
            f"The budget of {budget:g} {offer.currency} allows at most "
            f"{format_duration(max(0, affordable - held))} more.",
            "Ask for less, or launch again with a higher `limits.budget` and resume the run.",
        )
    return deadline


def running(cluster: Cluster, now: float) -> Sequence[Rental]:
    """Returns the serving machines whose end is their deadline."""
    return [r for r in cluster.serving if r.deadline and r.deadline > now and not r.why_ended]


def can_hold(offer: Offer, deadline: float, now: float) -> bool:
    """Tells whether the cloud would keep this deadline. Alibaba Cloud keeps none that is too near."""
    return not offer.shortest_rental or deadline > now + offer.shortest_rental + _RELEASE_ALLOWANCE


def rounded_down(offer: Offer, deadline: float) -> float:
    """Rounds a deadline down to the second, or to the minute for a cloud that holds deadlines."""
    return math.floor(deadline / 60) * 60 if offer.shortest_rental else math.floor(deadline)
