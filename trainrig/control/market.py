"""Deciding when to rent, and what. Only `rent` does that, and it follows the spot policy's advice."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainrig.cluster.outlook import changeover_of, outlook_of, wants_spot
from trainrig.control import actions as do
from trainrig.control.actions import Action, Purpose
from trainrig.control.deadlines import can_hold, is_time_to_settle, rounded_down
from trainrig.control.model import Round, Spec, Status
from trainrig.control.placement import usable_lanes
from trainrig.control.work import Work, has_started_any, hosts_of, names_of, wants_machines
from trainrig.formats import clock_time, counted
from trainrig.inventories.durations import format_duration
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


def rent(spec: Spec, status: Status, cluster: Cluster, work: Work, now: float) -> Iterator[Action]:
    """Asks for machines for the places that lack one, that are losing theirs, or that pay on-demand."""
    if not wants_machines(spec, status, work):
        return
    if refusal := _why_not_rent(spec, status, cluster, work, now):
        is_stranded = not (work.open or work.starting or usable_lanes(spec, status, work, now)[0])
        yield from refusal if is_stranded else ()
        return
    covered = {rental.place for rental in cluster.spares}
    losing = [rental.place for rental in work.leaving if rental.place not in covered]
    has_ended = any(rental.was_reclaimed_by(now + cluster.clock_offset) for rental in work.leaving)
    may_move = work.open and not work.leaving and cluster.deadline and spec.until == "ended"
    dear = [r for r in cluster.serving if r.offer.market == "on-demand" and not r.why_ended]
    if places := _missing_places(spec, status, cluster, work, now):
        yield from _ask(spec, status, cluster, "missing", places, now)
    elif losing and work.are_reclaimed and not has_ended:
        yield from _ask(spec, status, cluster, "notice", losing, now)
    elif may_move and dear and wants_spot(cluster.inventory):
        yield from _reconsider(spec, status, cluster, work, dear, now)
    elif cluster.launching:  # Its place is no longer needed, but the machine may exist, and can take trials.
        yield from _ask(spec, status, cluster, status.round.purpose or "missing", [], now)
    else:
        yield from _abandon_round(status, now)


def _abandon_round(status: Status, now: float) -> list[Action]:
    purpose, is_idle = status.round.purpose, not next(status.in_progress(do.Rent), None)
    return [do.EndRound(purpose, now)] if purpose and status.round.refusals and is_idle else []


def may_replace(spec: Spec, status: Status, cluster: Cluster, work: Work, now: float) -> bool:
    return wants_machines(spec, status, work) and not _why_not_rent(spec, status, cluster, work, now)


def _why_not_rent(spec: Spec, status: Status, cluster: Cluster, work: Work, now: float) -> list[Action]:
    """Returns how to give up, if a limit forbids further machines."""
    if cluster.has_had_machines:
        is_over = now + cluster.clock_offset >= (cluster.expires_at or math.inf)
    else:
        is_over = now + cluster.clock_offset >= (spec.waits_until or math.inf)
    if is_over and cluster.serving:
        text = f"The lifetime of {cluster.name} is over, so its machines are not replaced."
        has_run = has_started_any(spec, status)
        return [do.Warn("lifetime", text), do.GiveUp(None)] if has_run else [do.GiveUp(OverLimit(text))]
    if is_over:
        message = f"No machine could be had for {cluster.name} before its `limits.lifetime` was over."
        remedy = "Raise that limit, allow more types or regions, or set `limits.finish_within`."
        return [do.GiveUp(OverLimit(message, remedy))]
    error = _relaunch_limit(cluster, status.forecast.progressed) if work.are_reclaimed else None
    return [do.GiveUp(error)] if error else []


def _relaunch_limit(cluster: Cluster, progressed: bool) -> OverLimit | None:
    """A limit that the user set counts every relaunch. The default only stops a run that gets nowhere."""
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


def _missing_places(spec: Spec, status: Status, cluster: Cluster, work: Work, now: float) -> list[int]:
    """A grid fills an empty place only for trials that its other machines have no room for."""
    taken = {rental.place for rental in cluster.serving}
    empty = [place for place in range(cluster.inventory.machines.count) if place not in taken]
    if not (spec.one_machine_each and cluster.has_had_machines):
        return [] if taken else empty
    room = (
        sum(status.room.get(lane) or 1 for lane in usable_lanes(spec, status, work, now)[0]) if empty else 0
    )
    # What kept one machine from booting would probably keep the next.
    broken = {
        r.place for r in cluster.rentals if room and r.why_ended == "failed" and status.error(do.Boot, r.name)
    }
    return [place for place in empty if place not in broken][: max(0, work.unfinished - room)]


def _advise(spec: Spec, status: Status, cluster: Cluster, place: int, is_lost: bool, now: float) -> Advice:
    may_move = spec.owns and wants_spot(cluster.inventory) and not _relaunch_limit(cluster, progressed=False)
    forecast = status.forecast if may_move or is_lost else status.forecast._replace(resumes=False)
    outlook = outlook_of(cluster, status.offers, forecast, now + cluster.clock_offset, place, is_lost)
    if outlook.running is None:
        # Spot is asked once more before on-demand is bought, and some clouds take minutes to refuse.
        outlook = replace(outlook, margin=outlook.margin + status.refusal_seconds)
    return spot_policy.advise(outlook)


def _reconsider(
    spec: Spec, status: Status, cluster: Cluster, work: Work, dear: list[Rental], now: float
) -> Iterator[Action]:
    """Moves jobs from the `dear` machines, which are on-demand, back to spot when that pays."""
    if next(status.in_progress(do.Rent), None):
        return
    if status.forecast.resumes and not _has_prices(status, now) and status.round_for("move").resume_at <= now:
        yield from _ask(spec, status, cluster, "move", [], now)
        return
    advice, forecast = _advise(spec, status, cluster, dear[0].place, False, now), status.forecast
    changeover = changeover_of(cluster)
    # A job that is still starting up may have no handler for SIGTERM yet. One may never report a step.
    is_under_way = (
        forecast.has_stepped or now - min(r.attempts[-1].started_at for r in work.open) > changeover
    )
    must_wait, is_paused = advice.otherwise == "wait", status.round_for("move").resume_at > now
    if not (must_wait or advice.try_spot):
        yield from _announce(status, "Staying on on-demand", advice.reason)
        unused = names_of(*cluster.spares, *cluster.launching)
        yield from (do.Retire(unused, "failed"), do.EndRound("move", now + changeover)) if unused else ()
        yield from _abandon_round(status, now)
    elif cluster.spares or (must_wait and (is_paused or not advice.try_spot)):
        where = f"move to {cluster.spares[0].offer}" if cluster.spares else "wait for spot"
        places = {rental.place for rental in cluster.spares or dear}
        yield from _announce(status, f"Checkpointing to {where}", advice.reason)
        yield do.Vacate(hosts_of(*(rental for rental in cluster.serving if rental.place in places)))
    elif not must_wait and forecast.at_risk > changeover:
        yield from _announce(
            status, "Staying until the job's next save", "it is not known to save on SIGTERM"
        )
        yield from _abandon_round(status, now)
    elif (is_under_way or must_wait) and not is_paused:
        yield from _announce(status, "Looking for spot machines", advice.reason)
        yield from _ask(spec, status, cluster, "move", [rental.place for rental in dear], now)


def _ask(
    spec: Spec, status: Status, cluster: Cluster, purpose: Purpose, places: Sequence[int], now: float
) -> Iterator[Action]:
    """Takes the next step of a round: one offer at a time, because each refusal takes time."""
    current, cloud_time = status.round_for(purpose), now + cluster.clock_offset
    if now < current.resume_at or any(
        type(a) in (do.Rent, do.Price, do.SetDeadline) for a, _ in status.under_way.values()
    ):
        return
    deleting = [r for r in cluster.rentals if r.state == "deleting" and r.bills_until > cloud_time]
    error = current.error or (status.error(do.Delete, names_of(*deleting)) if deleting else None)
    if error:
        yield from _end_round(spec, status, cluster, purpose, error, None, now)
    elif cluster.launching:
        yield do.Rent(cluster.launching, purpose)
    elif deleting or (cluster.has_had_machines and _is_out_of_date(spec, status, cluster, now)):
        return
    elif not _has_prices(status, now):
        yield do.Price(purpose)
    else:
        yield from _try_next_offer(spec, status, cluster, current, places, now)


def _is_out_of_date(spec: Spec, status: Status, cluster: Cluster, now: float) -> bool:
    """After a crash or a sleep, the cloud's clock and charges are read before anything is rented."""
    is_stale = status.age(now, do.Poll) > spec.timing.poll + spec.timing.longest_wait
    is_unsettled = status.age(now, do.Settle) > _PRICES_LAST_SECONDS
    return is_stale or (is_unsettled and is_time_to_settle(status, cluster, now + cluster.clock_offset))


def _has_prices(status: Status, now: float) -> bool:
    return status.age(now, do.Price) <= _PRICES_LAST_SECONDS and not status.error(do.Price)


def _try_next_offer(
    spec: Spec, status: Status, cluster: Cluster, current: Round, places: Sequence[int], now: float
) -> Iterator[Action]:
    purpose, cloud_time = current.purpose or "missing", now + cluster.clock_offset
    advice = _advise(spec, status, cluster, places[0], purpose != "move", now)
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
                yield from _announce(status, "Buying on-demand", tried_spot + advice.reason)
            because = "spot can be had again" * (status.decision.startswith("Waiting") and purpose != "move")
            because = "on-demand was refused" if True in refused else because
            yield do.Rent(rentals, purpose, "" if offer.market == "on-demand" else because)
            return
        if room := _make_room(status, cluster, offer, len(places), cloud_time):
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
    return max(
        _CHANGEOVERS_PAID_FOR * changeover_of(cluster), _SHORTEST_OVERLAP_SECONDS, 2 * offer.shortest_rental
    )


def _make_room(status: Status, cluster: Cluster, offer: Offer, count: int, now: float) -> Action | None:
    """Brings the deadline of the running machines forward by just enough to pay for others beside them."""
    rentals = [r for r in cluster.serving if not r.end and (r.deadline or 0) > now]
    failure = status.last(do.SetDeadline)
    if not rentals or (
        failure and failure.error and now - cluster.clock_offset - failure.ended < _SHORTEST_OVERLAP_SECONDS
    ):
        return None
    needed = _overlap_seconds(cluster, offer)
    set_aside = 1.1 * needed / 3600 * hourly_ceiling_of([offer] * count)
    target = rounded_down(
        offer, min(affordable_until(cluster, now, moving=rentals, set_aside=set_aside), 1e12)
    )
    later = tuple(rental for rental in rentals if (rental.deadline or 0) > target)
    if later and target - now >= 2 * needed and can_hold(offer, target, now):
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
            yield from _announce(status, "Going on without a replacement", "none can be had yet")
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
        yield from _announce(status, waiting, advice.reason if is_spot else "no offer was granted")
    yield do.EndRound(purpose, now + min(pause, timing.longest_wait))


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


def warn(status: Status, subject: str, text: str, on_timeline: bool = False) -> list[Action]:
    return [] if status.last(do.Warn, subject) else [do.Warn(subject, text, on_timeline)]


def _announce(status: Status, decision: str, because: str) -> list[Action]:
    """A decision is said only when it changes, because the figures in its reason change all the time."""
    return [] if status.decision == decision else [do.Announce(decision, because)]
