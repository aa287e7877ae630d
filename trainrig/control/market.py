"""Deciding when machines are wanted, and whether the limits allow them. `rounds.py` then asks for them."""

from __future__ import annotations

import math
from collections.abc import Iterator

from trainrig.cluster.outlook import wants_spot
from trainrig.control import actions as do
from trainrig.control.actions import Action
from trainrig.control.model import Spec, Status
from trainrig.control.moves import dearest, reconsider
from trainrig.control.placement import usable_lanes
from trainrig.control.rounds import abandon_round, ask, relaunch_limit
from trainrig.control.work import Work, has_started_any, movable_trials, wants_machines
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import OverLimit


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
    elif may_move and wants_spot(cluster.inventory) and (dear := dearest(status, cluster)):
        yield from reconsider(spec, status, cluster, work, dear, now)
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
    replaced = {rental.place for rental in work.leaving} & {rental.place for rental in cluster.spares}
    room = sum(status.room.get(lane, each) or 1 for lane in lanes) + each * len(replaced)
    # What kept one machine from booting would probably keep the next.
    broken = {
        r.place for r in cluster.rentals if room and r.why_ended == "failed" and status.error(do.Boot, r.name)
    }
    waiting = len(work.todo) + len(movable_trials(spec, status, work))
    needed = math.ceil(max(0, min(waiting, work.unfinished - room)) / each)
    return [place for place in empty if place not in broken][:needed]
