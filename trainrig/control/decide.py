"""From what is wanted and what is known to the next steps. Nothing here reads, writes or waits."""

from __future__ import annotations

from collections.abc import Iterator

from trainrig.control import actions as do
from trainrig.control.actions import Action
from trainrig.control.deadlines import is_time_to_settle, keep_deadline, running
from trainrig.control.following import fall_back, follow_attempts
from trainrig.control.market import may_replace, rent
from trainrig.control.messages import notify, warn, warn_of_a_missed_finish
from trainrig.control.model import Spec, Status
from trainrig.control.placement import start_attempts, unbooted
from trainrig.control.removal import clear_cluster, delete_retired, retire_unused
from trainrig.control.work import Work, sort_work, wants_machines
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import GoingDown, Outdated

_MAY_BE_LEFT = (do.Watch, do.Copy, do.Poll, do.Settle, do.Price, do.Boot, do.SetUp, do.Prepare, do.Attend)
"""The loop may end while these are under way, because they change nothing that it answers for."""


def decide(spec: Spec, status: Status, now: float) -> list[Action]:
    work, cluster = sort_work(spec, status), status.cluster
    machines = list(_manage_machines(spec, status, cluster, work, now)) if spec.rents and cluster else []
    under_way = [action for action, _ in status.under_way.values()]
    releasing = clear_cluster(spec, status, cluster, work) if spec.leftovers and cluster else None
    falling_back, is_reached = list(fall_back(spec, status)), _is_reached(spec, status, work)
    is_changing = work.cancelled or any(
        isinstance(a, do.FallBack | do.Start) for a in (*falling_back, *under_way)
    )
    wanted = [
        *follow_attempts(spec, status, work, now),
        *(do.Cancel(record.id) for record in work.cancelled),
        *falling_back,
        *machines,
        *start_attempts(spec, status, work, now, [*machines, *under_way]),
        *(_extend(spec.deadline, status, cluster, now) if spec.deadline and cluster else ()),
        *(releasing or ()),
        *notify(spec, status, work, now, is_over=is_reached and not is_changing),
        *(
            delete_retired(spec, status, cluster, now)
            if cluster and not cluster.is_going_down and (spec.rents or status.has_retired)
            else ()
        ),
    ]
    steps: dict[object, Action] = {}
    for action in wanted:
        if isinstance(action, do.Retire) and (error := status.error(do.Retire, action.subject)):
            # The record takes no writes. A teardown needs none, so the command goes on to that.
            steps |= {} if status.has_given_up else {(do.GiveUp, None): do.GiveUp(error)}
        elif (key := (type(action), action.subject)) not in status.under_way:
            steps.setdefault(key, action)
    going = (*steps.values(), *under_way)
    if releasing is None and is_reached and all(isinstance(a, _MAY_BE_LEFT) for a in going):
        return [do.Exit()]
    return list(steps.values())


def next_look(spec: Spec, status: Status, now: float) -> float:
    """Returns when to decide again, if nothing happens sooner."""
    tick, resume_at = now + spec.timing.tick, status.round.resume_at
    return resume_at if now < resume_at < tick else tick


def _is_reached(spec: Spec, status: Status, work: Work) -> bool:
    if spec.only_launches and status.cluster and not status.has_given_up:
        is_whole = status.cluster.phase == "up" and not any(r.why_ended for r in status.cluster.serving)
        has_failed = any(status.error(do.Boot, rental.name) for rental in status.cluster.serving)
        return is_whole and not (has_failed or unbooted(spec, status, work))
    return not (work.open or work.todo)


def _manage_machines(
    spec: Spec, status: Status, cluster: Cluster, work: Work, now: float
) -> Iterator[Action]:
    if cluster.is_going_down:
        if wants_machines(spec, status, work) and not work.open:
            yield do.GiveUp(GoingDown(cluster.name))
        return
    yield from retire_unused(spec, status, cluster, work, may_replace(spec, status, cluster, work, now), now)
    if cluster.expires_at:
        yield from _ask_the_cloud(spec, status, cluster, now)
    yield from warn_of_a_missed_finish(status, cluster, now) if work.unfinished else ()
    renting = list(rent(spec, status, cluster, work, now))
    yield from renting
    is_changing = cluster.spares or cluster.launching or unbooted(spec, status, work) or status.round.refusals
    is_renting = any(
        isinstance(action, do.Rent | do.SetDeadline) for action in (*renting, *status.in_progress(do.Rent))
    )
    if work.unfinished and not (is_changing or is_renting or work.leaving):
        yield from keep_deadline(spec, status, cluster, now + cluster.clock_offset)
        move = status.last(do.SetDeadline)
        error = move.error if move and not isinstance(move.error, Outdated) else None
        # A machine that is being reclaimed does not answer, and its successor gets its own deadline.
        if move and error and move.ended - move.failing_since >= spec.timing.shortest_wait:
            yield from warn(status, "deadline", f"Cannot keep the deadline in step with the budget: {error}")


def _ask_the_cloud(spec: Spec, status: Status, cluster: Cluster, now: float) -> Iterator[Action]:
    if status.age(now, do.Poll) >= spec.timing.poll:
        yield do.Poll()
    if is_time_to_settle(status, cluster, now + cluster.clock_offset):
        yield do.Settle()
    if (error := status.error(do.Settle)) and cluster.inventory.limits.budget is not None:
        yield from warn(status, "prices", f"The budget counts spot time at its ceiling for now: {error}")


def _extend(deadline: int, status: Status, cluster: Cluster, now: float) -> Iterator[Action]:
    if not (move := status.last(do.SetDeadline)):
        yield do.SetDeadline(tuple(running(cluster, now + cluster.clock_offset)), deadline, is_extension=True)
    elif move.error and not status.has_given_up:
        yield do.GiveUp(move.error)
