"""Deciding when jobs leave machines that still run for cheaper ones. A failed move must not end a run."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

from trainrig.cluster.outlook import changeover_of
from trainrig.control import actions as do
from trainrig.control.actions import Action, Lane
from trainrig.control.deadlines import running
from trainrig.control.messages import announce, warn
from trainrig.control.model import Spec, Status
from trainrig.control.rounds import abandon_round, advise, ask, has_prices
from trainrig.control.work import Work, hosts_of, names_of
from trainrig.provision.budget import affordable_until, hourly_ceiling_of
from trainrig.provision.cluster import UNUSED, Cluster, Rental

_LOOKING = "Looking for spot machines"


def dearest(status: Status, cluster: Cluster) -> list[Rental]:
    """Returns the on-demand machines. Under a finish time, the spot ones of the dearest offer come next."""
    serving = [rental for rental in cluster.serving if not rental.why_ended]
    on_demand = [rental for rental in serving if rental.offer.market == "on-demand"]
    is_filling = {rental.place for rental in cluster.launching} - {rental.place for rental in serving}
    if on_demand or is_filling or not cluster.inventory.limits.finish_within:
        return on_demand
    prices = {str(offer): offer.price or 0 for offer in status.offers}
    pool = max((str(rental.offer) for rental in serving), key=lambda pool: prices.get(pool, 0), default=None)
    return [rental for rental in serving if str(rental.offer) == pool]


def reconsider(
    spec: Spec, status: Status, cluster: Cluster, work: Work, dear: list[Rental], now: float
) -> Iterator[Action]:
    """Moves jobs from the `dear` machines to cheaper spot ones when that pays."""
    if next(status.in_progress(do.Rent), None) or any(spare.why_ended for spare in cluster.spares):
        return
    if status.forecast.resumes and not has_prices(status, now) and status.round_for("move").resume_at <= now:
        yield from ask(spec, status, cluster, "move", [], now)
        return
    advice, forecast = advise(spec, status, cluster, dear[0].place, False, now), status.forecast
    changeover = changeover_of(cluster)
    # A job that is still starting up may have no handler for SIGTERM yet. One may never report a step.
    is_under_way = (
        forecast.has_stepped or now - min(r.attempts[-1].started_at for r in work.open) > changeover
    )
    must_wait, is_paused = advice.otherwise == "wait", status.round_for("move").resume_at > now
    if not (must_wait or advice.try_spot):
        if (market := dear[0].offer.market) == "on-demand" or status.decision == _LOOKING:
            yield from announce(status, f"Staying on {market}", advice.reason)
        unused = names_of(*cluster.spares, *cluster.launching)
        yield from (do.Retire(unused, "failed"), do.EndRound("move", now + changeover)) if unused else ()
        yield from abandon_round(status, now)
    elif not must_wait and (steps := _set_up_spares(spec, status, cluster, work, now)) is not None:
        yield from steps
    elif cluster.spares or (must_wait and (is_paused or not advice.try_spot)):
        where = f"move to {cluster.spares[0].offer}" if cluster.spares else "wait for spot"
        places = {rental.place for rental in cluster.spares or dear}
        yield from announce(status, f"Checkpointing to {where}", advice.reason)
        yield do.Vacate(hosts_of(*(rental for rental in cluster.serving if rental.place in places)))
    elif not must_wait and forecast.at_risk > changeover:
        yield from announce(status, "Staying until the job's next save", "it is not known to save on SIGTERM")
        yield from abandon_round(status, now)
    elif not (must_wait or cluster.launching) and _risks_the_finish(status, cluster, dear, now):
        reason = "a move that failed would take money that the job needs to finish"
        yield from announce(status, f"Staying on {dear[0].offer.market}", reason)
        yield from abandon_round(status, now)
    elif (is_under_way or must_wait) and not is_paused:
        yield from announce(status, _LOOKING, advice.reason)
        yield from ask(spec, status, cluster, "move", [rental.place for rental in dear], now)


def _risks_the_finish(status: Status, cluster: Cluster, dear: Sequence[Rental], now: float) -> bool:
    """Tells whether the limits pay for the rest of the job where it is, but not for another failed move.

    A job that may need its whole lifetime gives up at most two changeovers of it.
    """
    if not _failed_moves(cluster, UNUSED):
        return False
    now, changeover, work_left = now + cluster.clock_offset, changeover_of(cluster), status.forecast.work_left
    finish = math.inf if work_left is None else now + work_left + cluster.deadline_margin()
    if finish > (end := cluster.expires_at or 0):
        finish = end - 2 * changeover
    waste, rentals = changeover / 3600 * hourly_ceiling_of(r.offer for r in dear), running(cluster, now)
    after, before = (affordable_until(cluster, now, moving=rentals, set_aside=lost) for lost in (waste, 0))
    return after < finish <= before


def _set_up_spares(
    spec: Spec, status: Status, cluster: Cluster, work: Work, now: float
) -> list[Action] | None:
    """Returns the next steps of setting up a move's machines, or None once jobs need not wait for that.

    So a job goes on training meanwhile, and does not leave for a machine that fails or is lost in set-up.
    """
    run = next((record.id for record in work.open if spec.runs.get(record.id) is not None), None)
    # A job that may not save on SIGTERM would lose what it did during the set-up.
    if not (spares := cluster.spares) or status.forecast.at_risk or not run:
        return None
    hosts, boots = hosts_of(*spares), [status.last(do.Boot, rental.name) for rental in spares]
    if error := next((s.error for s in (*boots, status.last(do.SetUp, hosts)) if s and s.error), None):
        return _call_off(status, cluster, str(error), now)
    # Deadlines are not moved while there are spares, so the move must be over before the first.
    deadline = min(rental.deadline or math.inf for rental in (*cluster.serving, *spares))
    changeover = changeover_of(cluster)
    if now + cluster.clock_offset >= deadline - max(cluster.longest_margin() + changeover / 2, changeover):
        return _call_off(status, cluster, f"The move to {spares[0].offer} was not ready in time.", now)
    if not all(boots):
        return [do.Boot(rental.name) for rental, boot in zip(spares, boots, strict=True) if not boot]
    if not _is_set_up(status, hosts):
        is_busy = any(set(hosts) & set(action.subject) for action in status.in_progress(do.SetUp))
        return [] if is_busy else [do.SetUp(hosts, run)]
    # The cloud tells whether the spares still run. Without it, the old machines could not be deleted.
    age = status.age(now, do.Poll, hosts)
    if age <= spec.timing.shortest_wait:
        return [] if status.error(do.Poll, hosts) else None
    return [do.Poll(hosts)]


def _is_set_up(status: Status, hosts: Lane) -> bool:
    """The set-up may have been for more hosts, of which a grid has released some."""
    done = (past for (kind, _), past in status.history.items() if kind is do.SetUp and not past.error)
    return any(set(hosts) <= set(past.action.subject) for past in done)


def _call_off(status: Status, cluster: Cluster, cause: str, now: float) -> list[Action]:
    """What kept these machines from being set up may keep the next, so each failure doubles the pause."""
    return [
        *warn(status, f"move {cluster.spares[0].name}", f"{cause}\nThe job goes on where it is."),
        do.Retire(names_of(*cluster.spares), "failed"),
        do.EndRound("move", now + 2 ** (_failed_moves(cluster, ["failed"]) + 1) * changeover_of(cluster)),
    ]


def _failed_moves(cluster: Cluster, reasons: Collection[str]) -> int:
    """Counts the launches since the job came to its machines that ended for one of these reasons."""
    since = min(rental.start for rental in cluster.serving)
    return len({r.start for r in cluster.rentals if r.why_ended in reasons and r.hosts and r.start > since})
