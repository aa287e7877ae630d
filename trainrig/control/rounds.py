"""Asking for machines, one offer at a time, as the spot policy advises. Nothing else decides to rent."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainrig.cluster.outlook import changeover_of, outlook_of, wants_spot
from trainrig.control import actions as do
from trainrig.control.actions import Action, Purpose
from trainrig.control.deadlines import can_hold, is_time_to_settle, rounded_down
from trainrig.control.messages import announce, warn
from trainrig.control.model import Round, Spec, Status
from trainrig.control.work import names_of
from trainrig.formats import clock_time, counted
from trainrig.inventories.errors import TrainrigError
from trainrig.provision import spot_policy
from trainrig.provision.budget import affordable_until, hourly_ceiling_of
from trainrig.provision.cluster import Cluster, Rental
from trainrig.provision.errors import NoOffers, NoQuota, Outdated, OutOfCapacity, OverLimit, is_retryable
from trainrig.provision.offers import Offer
from trainrig.provision.refusals import no_offer_granted, shares_cause
from trainrig.provision.spot_policy import Advice

_PRICES_LAST_SECONDS = 900
_CHANGEOVERS_PAID_FOR, _SHORTEST_OVERLAP_SECONDS = 3, 900
"""What the budget must buy of a replacement, besides the machines that still run."""
_OVERLAP_HEADROOM = 1.1
"""The money that is set aside for new machines buys this multiple of the overlap."""


def ask(
    spec: Spec, status: Status, cluster: Cluster, purpose: Purpose, places: Sequence[int], now: float
) -> Iterator[Action]:
    """Takes the next step of a round: one offer at a time, because each refusal takes time."""
    current, cloud_time = status.round_for(purpose), now + cluster.clock_offset
    if now < current.resume_at or any(
        type(a) in (do.Rent, do.Price, do.SetDeadline) for a, _ in status.under_way.values()
    ):
        return
    deleting = cluster.retired_but_billing(cloud_time)
    error = current.error or (status.error(do.Delete, names_of(*deleting)) if deleting else None)
    if error:
        yield from _end_round(spec, status, cluster, purpose, error, None, now)
    elif cluster.launching:
        yield do.Rent(cluster.launching, purpose)
    elif deleting or (cluster.has_had_machines and _is_out_of_date(spec, status, cluster, now)):
        return
    elif not has_prices(status, now):
        yield do.Price(purpose)
    else:
        yield from _try_next_offer(spec, status, cluster, current, places, now)


def abandon_round(status: Status, now: float) -> list[Action]:
    purpose, is_idle = status.round.purpose, not next(status.in_progress(do.Rent), None)
    return [do.EndRound(purpose, now)] if purpose and status.round.refusals and is_idle else []


def relaunch_limit(cluster: Cluster, progressed: bool) -> OverLimit | None:
    """Returns the error if no relaunch is allowed. The default limit counts only those without progress."""
    limits = cluster.inventory.limits
    if cluster.relaunch_limit_is_set is not False:
        if cluster.relaunches >= limits.relaunches:
            return OverLimit(
                f"{cluster.name} has been relaunched {cluster.relaunches} times, "
                "which is `limits.relaunches`.",
                "Raise that limit, or set `machines.spot: false`.",
            )
    elif not (progressed or limits.finish_within) and cluster.fruitless_relaunches >= limits.relaunches:
        return OverLimit(
            f"{cluster.name} was relaunched {limits.relaunches} times in a row without a save of progress.",
            "Make the job save more often, or set `limits.relaunches` or `machines.spot: false`.",
        )
    return None


def advise(spec: Spec, status: Status, cluster: Cluster, place: int, is_lost: bool, now: float) -> Advice:
    may_move = spec.owns and wants_spot(cluster.inventory) and not relaunch_limit(cluster, progressed=False)
    forecast = status.forecast if may_move or is_lost else status.forecast._replace(resumes=False)
    outlook = outlook_of(cluster, status.offers, forecast, now + cluster.clock_offset, place, is_lost)
    if outlook.running is None:
        # Spot is asked once more before on-demand is bought, and some clouds take minutes to refuse.
        outlook = replace(outlook, margin=outlook.margin + status.refusal_seconds)
    elif cluster.spares:
        # A move that only just paid is not called off for the time and money that its launch has taken.
        until = min(outlook.now, cluster.spares[0].start + outlook.changeover)
        spent = sum(spare.cost(lambda offer: offer.ceiling, 0, until) or 0 for spare in cluster.spares)
        left = outlook.budget_left and outlook.budget_left + spent
        outlook = replace(outlook, margin=outlook.margin - outlook.changeover / 4, budget_left=left)
    return spot_policy.advise(outlook)


def _is_out_of_date(spec: Spec, status: Status, cluster: Cluster, now: float) -> bool:
    """After a crash or a sleep, the cloud's clock and charges are read before anything is rented."""
    is_stale = status.age(now, do.Poll) > spec.timing.poll + spec.timing.longest_wait
    is_unsettled = status.age(now, do.Settle) > _PRICES_LAST_SECONDS
    return is_stale or (is_unsettled and is_time_to_settle(status, cluster, now + cluster.clock_offset))


def has_prices(status: Status, now: float) -> bool:
    return status.age(now, do.Price) <= _PRICES_LAST_SECONDS and not status.error(do.Price)


def _try_next_offer(
    spec: Spec, status: Status, cluster: Cluster, current: Round, places: Sequence[int], now: float
) -> Iterator[Action]:
    purpose, cloud_time = current.purpose or "missing", now + cluster.clock_offset
    advice = advise(spec, status, cluster, places[0], purpose != "move", now)
    refused = {offer.market == "on-demand" for offer, _ in current.refusals}
    untried = (
        offer
        for offer in _in_order(status, cluster, advice, current)
        if not any(
            str(offer) == str(other) or shares_cause(offer, other, error) for other, error in current.refusals
        )
    )
    for offer in untried:
        if rentals := _rentals(cluster, offer, places, cloud_time):
            if offer.market == "on-demand" and wants_spot(cluster.inventory):
                tried_spot = "no spot offer was granted and " * (False in refused)
                yield from announce(status, "Buying on-demand", tried_spot + advice.reason)
            because = "spot can be had again" * (status.decision.startswith("Waiting") and purpose != "move")
            because = "on-demand was refused" if True in refused else because
            yield do.Rent(rentals, purpose, "" if offer.market == "on-demand" else because)
            return
        if room := _make_room(status, cluster, offer, len(places), purpose, cloud_time):
            yield room
            return
    error: TrainrigError
    if not any(_rentals(cluster, offer, places, cloud_time) for offer in status.offers):
        error = OverLimit(
            "What is left of `limits.budget` pays for no further machine.",
            "Raise the budget, and resume the run.",
        )
    elif current.refusals:
        waits_for_quota = cluster.has_had_machines or bool(cluster.inventory.limits.finish_within)
        error = no_offer_granted(current.refusals, waits_for_quota)
    else:
        error = OutOfCapacity("No spot offer is left within the inventory's limits.")
    yield from _end_round(spec, status, cluster, purpose, error, advice, now)


def _in_order(status: Status, cluster: Cluster, advice: Advice, current: Round) -> list[Offer]:
    if not wants_spot(cluster.inventory) or status.offers[0].market == "owned":
        return list(status.offers)
    spot = {str(offer): offer for offer in status.offers if offer.market != "on-demand"}
    advised = [spot[pool] for pool in advice.try_spot]
    # The machines that are about to go may hold the very quota that was lacking.
    own_quota = current.purpose == "notice" and any(
        isinstance(error, NoQuota) for _, error in current.refusals
    )
    if advice.otherwise != "on-demand" or own_quota:
        return advised
    # If the slack is too short to risk spot and on-demand is refused, any machine is better than none.
    return [*advised, *(offer for offer in status.offers if offer.market == "on-demand"), *spot.values()]


def _rentals(cluster: Cluster, offer: Offer, places: Sequence[int], now: float) -> tuple[Rental, ...]:
    """Returns the machines to ask for, with their deadline, or nothing if the money does not reach."""
    limits, machines = cluster.inventory.limits, cluster.inventory.machines
    deadline = lifetime = None
    if offer.market != "owned":
        new = [offer] * len(places)
        end = (cluster.expires_at or 0) if cluster.has_had_machines else now + limits.lifetime
        affordable = affordable_until(cluster, now, new=new)
        least = min(_overlap_seconds(cluster, offer), end - now - 1) if cluster.serving else 0
        within_budget = affordable_until(cluster, now, new=new, within_plan=False)
        if affordable - now < max(least, 1) or within_budget - now <= offer.shortest_rental:
            return ()
        deadline = min(end, affordable + 1e-3)
        if machines.queued and not cluster.has_had_machines:
            deadline, lifetime = deadline + machines.queue_timeout, deadline - now
        deadline = rounded_down(offer, deadline) if deadline - now > offer.shortest_rental else int(deadline)
    prefix = f"trainrig-{cluster.id}-{cluster.launches + 1}"
    return tuple(
        Rental(f"{prefix}-{place}", place, offer, now, deadline=deadline, lifetime=lifetime)
        for place in places
    )


def _overlap_seconds(cluster: Cluster, offer: Offer) -> float:
    """Covers a slow set-up, and then the time before a deadline in which no job runs."""
    changeover = changeover_of(cluster)
    seconds = (_CHANGEOVERS_PAID_FOR - 1) * changeover + max(changeover, cluster.longest_margin())
    return max(seconds, _SHORTEST_OVERLAP_SECONDS, 2 * offer.shortest_rental)


def _make_room(
    status: Status, cluster: Cluster, offer: Offer, count: int, purpose: Purpose, now: float
) -> Action | None:
    """Brings the deadline of the running machines forward by just enough to pay for others beside them."""
    rentals = [r for r in cluster.serving if not r.end and (r.deadline or 0) > now]
    failure = status.last(do.SetDeadline)
    if not rentals or (
        failure and failure.error and now - cluster.clock_offset - failure.ended < _SHORTEST_OVERLAP_SECONDS
    ):
        return None
    needed = _overlap_seconds(cluster, offer)
    set_aside = _OVERLAP_HEADROOM * needed / 3600 * hourly_ceiling_of([offer] * count)
    target = rounded_down(
        offer, min(affordable_until(cluster, now, moving=rentals, set_aside=set_aside), 1e12)
    )
    later = tuple(rental for rental in rentals if (rental.deadline or 0) > target)
    # A move is called off before this deadline nears. A replacement is not, so it needs more room.
    least = (_OVERLAP_HEADROOM if purpose == "move" else 2) * needed
    if later and target - now >= least and can_hold(offer, target, now):
        return do.SetDeadline(later, int(target))
    return None


def _end_round(
    spec: Spec,
    status: Status,
    cluster: Cluster,
    purpose: Purpose,
    error: TrainrigError,
    advice: Advice | None,
    now: float,
) -> Iterator[Action]:
    """Pauses before the next round, or gives up. While machines serve, a failure only means a pause."""
    timing, limits = spec.timing, cluster.inventory.limits
    pause = max(advice.look_again if advice else 0, timing.shortest_wait)
    if isinstance(error, Outdated) or cluster.serving:
        if not isinstance(error, NoOffers | OverLimit | Outdated):
            yield from warn(status, error.message, f"{error}\nThe job goes on where it is.")
        elif purpose == "notice":
            yield from announce(status, "Going on without a replacement", "none can be had yet")
        yield do.EndRound(purpose, now + (pause if purpose == "move" else min(pause, timing.longest_wait)))
        return
    # With a finish time, on-demand steps in for any refusal of spot.
    may_change = isinstance(error, NoOffers) and cluster.has_had_machines and limits.finish_within
    if not ((cluster.has_had_machines or spec.waits_until) and (is_retryable(error) or may_change)):
        yield do.GiveUp(error)
        return
    yield from warn(
        status, f"{cluster.relaunches} {error}", f"{error}\nWaiting, and carrying on once that works."
    )
    if advice:
        is_spot = wants_spot(cluster.inventory) and advice.otherwise == "wait"
        offers = [offer for offer in status.offers if offer.market != "on-demand" or not is_spot]
        types = " or ".join(dict.fromkeys(offer.instance_type for offer in offers))
        zones = counted(len({offer.zone for offer in offers}), "zone")
        end = (cluster.expires_at if cluster.has_had_machines else spec.waits_until) or 0
        until = "" if limits.finish_within else f" until {clock_time(end - cluster.clock_offset)}"
        waiting = f"Waiting for {'spot ' * is_spot}{types} in {zones}{until}"
        yield from announce(status, waiting, advice.reason if is_spot else "no offer was granted")
    yield do.EndRound(purpose, now + min(pause, timing.longest_wait))
