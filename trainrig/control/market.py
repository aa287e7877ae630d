"""Deciding when machines are wanted, and whether the limits allow them. `rounds.py` then asks for them."""

from __future__ import annotations

import math
from collections.abc import Iterator

from trainrig.cluster.connect import MachineLost
from trainrig.cluster.outlook import changeover_of, wants_spot
from trainrig.control import actions as do
from trainrig.control.actions import Action
from trainrig.control.messages import announce, warn
from trainrig.control.model import Spec, Status
from trainrig.control.placement import usable_lanes
from trainrig.control.rounds import abandon_round, advise, ask, has_prices, relaunch_limit
from trainrig.control.work import Work, has_started_any, hosts_of, movable_trials, names_of, wants_machines
from trainrig.inventories.errors import TrainrigError
from trainrig.provision.cluster import Cluster, Rental
from trainrig.provision.errors import OverLimit

_LOOKING = "Looking for spot machines"


def rent(spec: Spec, status: Status, cluster: Cluster, work: Work, now: float) -> Iterator[Action]:
    """Asks for machines for the places that lack one, that are losing theirs, or that pay too much."""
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
    if places := _missing_places(spec, status, cluster, work, now):
        yield from ask(spec, status, cluster, "missing", places, now)
    elif losing and work.are_reclaimed and not has_ended:
        yield from ask(spec, status, cluster, "notice", losing, now)
    elif may_move and wants_spot(cluster.inventory) and (dear := _dearest(status, cluster)):
        yield from _reconsider(spec, status, cluster, work, dear, now)
    elif cluster.launching:  # Its place is no longer needed, but the machine may exist, and can take trials.
        yield from ask(spec, status, cluster, status.round.purpose or "missing", [], now)
    else:
        yield from abandon_round(status, now)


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
    error = relaunch_limit(cluster, status.forecast.progressed) if work.are_reclaimed else None
    return [do.GiveUp(error)] if error else []


def _missing_places(spec: Spec, status: Status, cluster: Cluster, work: Work, now: float) -> list[int]:
    """Returns the places to rent for. A grid fills one only for trials that have no room elsewhere."""
    taken = {rental.place for rental in cluster.serving}
    empty = [place for place in range(cluster.inventory.machines.count) if place not in taken]
    if not (spec.one_machine_each and cluster.has_had_machines):
        return [] if taken else empty
    each = max([1, *status.room.values()])  # A new machine will have the room that earlier ones had.
    lanes = usable_lanes(spec, status, work, now)[0] if empty else []
    room = sum(status.room.get(lane, each) or 1 for lane in lanes)
    # What kept one machine from booting would probably keep the next.
    broken = {
        r.place for r in cluster.rentals if room and r.why_ended == "failed" and status.error(do.Boot, r.name)
    }
    waiting = len(work.todo) + len(movable_trials(spec, status, work))
    needed = math.ceil(max(0, min(waiting, work.unfinished - room)) / each)
    return [place for place in empty if place not in broken][:needed]


def _dearest(status: Status, cluster: Cluster) -> list[Rental]:
    """Returns the on-demand machines. Under a finish time, the spot ones of the dearest offer come next."""
    serving = [rental for rental in cluster.serving if not rental.why_ended]
    on_demand = [rental for rental in serving if rental.offer.market == "on-demand"]
    is_filling = {rental.place for rental in cluster.launching} - {rental.place for rental in serving}
    if on_demand or is_filling or not cluster.inventory.limits.finish_within:
        return on_demand
    prices = {str(offer): offer.price or 0 for offer in status.offers}
    pool = max((str(rental.offer) for rental in serving), key=lambda pool: prices.get(pool, 0), default=None)
    return [rental for rental in serving if str(rental.offer) == pool]


def _reconsider(
    spec: Spec, status: Status, cluster: Cluster, work: Work, dear: list[Rental], now: float
) -> Iterator[Action]:
    """Moves jobs from the `dear` machines to cheaper spot ones when that pays."""
    if next(status.in_progress(do.Rent), None):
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
    elif (is_under_way or must_wait) and not is_paused:
        yield from announce(status, _LOOKING, advice.reason)
        yield from ask(spec, status, cluster, "move", [rental.place for rental in dear], now)


def _set_up_spares(
    spec: Spec, status: Status, cluster: Cluster, work: Work, now: float
) -> list[Action] | None:
    """Returns the next steps of setting up a move's machines, or None once jobs need not wait for that.

    So a job goes on training meanwhile, and does not leave for a machine that fails or is lost in set-up.
    """
    # A job that may not save on SIGTERM would lose what it did during the set-up.
    if not (spares := cluster.spares) or status.forecast.at_risk:
        return None
    run = next((record.id for record in work.open if spec.runs.get(record.id) is not None), None)
    # Deadlines are not moved while there are spares, so the move must be over before the first.
    deadline = min(rental.deadline or math.inf for rental in (*cluster.serving, *spares))
    changeover = changeover_of(cluster)
    needed = max(cluster.deadline_margin() + changeover / 2, changeover)
    if not run or now + cluster.clock_offset >= deadline - needed:
        return None
    hosts, boots = hosts_of(*spares), [status.last(do.Boot, rental.name) for rental in spares]
    if error := next((s.error for s in (*boots, status.last(do.SetUp, hosts)) if s and s.error), None):
        return _call_off_move(status, cluster, error, now)
    if not all(boots):
        return [do.Boot(rental.name) for rental, boot in zip(spares, boots, strict=True) if not boot]
    return None if status.last(do.SetUp, hosts) else [do.SetUp(hosts, run)]


def _call_off_move(status: Status, cluster: Cluster, error: TrainrigError, now: float) -> list[Action]:
    """What kept these machines from being set up may keep the next, so each failure doubles the pause."""
    retire = do.Retire(names_of(*cluster.spares), "failed")
    if isinstance(error, MachineLost):
        return [retire]
    steps = (past for (kind, _), past in status.history.items() if kind in (do.Boot, do.SetUp))
    failures = sum(bool(past.error) and not isinstance(past.error, MachineLost) for past in steps)
    warning = warn(status, f"move {failures}", f"{error}\nThe job goes on where it is.")
    return [*warning, retire, do.EndRound("move", now + 2**failures * changeover_of(cluster))]
