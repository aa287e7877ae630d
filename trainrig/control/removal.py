"""Deciding when machines go. None that still runs is deleted before its results are fetched."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from trainrig.control import actions as do
from trainrig.control.actions import Action
from trainrig.control.model import Spec, Status, attempt_id, lane_of
from trainrig.control.placement import usable_lanes
from trainrig.control.work import Work, hosts_of, movable_trials, names_of, used_machines, wants_machines
from trainrig.errors import unfetched_error
from trainrig.provision.cluster import Cluster, EndReason, Rental
from trainrig.results.outcome import RunOutcome


def retire_unused(
    spec: Spec, status: Status, cluster: Cluster, work: Work, may_replace: bool, now: float
) -> Iterator[Action]:
    """Gives up machines that were rented in vain, those that jobs have left, and a grid's idle ones."""
    lost = [rental for rental in cluster.spares if rental.why_ended]
    if not wants_machines(spec, status, work) and (unused := (*cluster.spares, *cluster.launching)):
        yield do.Retire(names_of(*unused), "failed")
    elif lost:
        yield do.Retire(names_of(*(lost if spec.one_machine_each else cluster.spares)), "lost")
    elif broken := _broken(spec, status, cluster, work, now):
        yield do.Retire(names_of(*broken), "failed")
    elif work.leaving and may_replace and not _is_in_use(status, cluster, work, work.leaving, now):
        if alive := [rental for rental in work.leaving if not rental.why_ended]:
            steps = _clear_out(spec, status, cluster, work, names_of(*alive))
            if steps is not None:
                yield from steps
                return
        why: EndReason = "reclaimed" if work.are_reclaimed else "moved"
        yield do.Retire(names_of(*work.leaving), why, status.forecast.progressed)
    else:
        for rental in _idle(spec, status, cluster, work, now):
            yield from _release(spec, status, rental, now)


def delete_retired(spec: Spec, status: Status, cluster: Cluster, now: float) -> Iterator[Action]:
    """Asks for each deletion at once, and then now and then until the cloud confirms it."""
    if any(True for _ in status.in_progress(do.Delete)):
        return
    deleting = [rental for rental in cluster.rentals if rental.state == "deleting"]
    billing = cluster.retired_but_billing(now + cluster.clock_offset)
    names = names_of(*(billing or deleting))
    if names and status.age(now, do.Delete, names) >= spec.timing.shortest_wait:
        # The machines of a failed launch hold quota that the next try needs.
        yield do.Delete(
            names, wait=all(rental.why_ended in ("failed", "down") for rental in billing or deleting)
        )


def clear_cluster(spec: Spec, status: Status, cluster: Cluster, work: Work) -> list[Action] | None:
    """Returns the next steps of clearing out and tearing down the cluster, or None once that is over."""
    if status.has_given_up or status.last(do.TearDown):
        return (
            [do.GiveUp(error)] if (error := status.error(do.TearDown)) and not status.has_given_up else None
        )
    steps = _clear_out(spec, status, cluster, work, ())
    return [do.TearDown()] if steps is None and spec.tears_down else steps


def _broken(spec: Spec, status: Status, cluster: Cluster, work: Work, now: float) -> list[Rental]:
    """Returns a grid's new machines that nobody could log in to, if the grid can go on without them."""
    broken = [rental for rental in cluster.serving if status.error(do.Boot, rental.name)]
    if not (broken and spec.owns and usable_lanes(spec, status, work, now)[0]):
        return []
    return [rental for rental in broken if rental.machine_id not in used_machines(status)]


def _idle(spec: Spec, status: Status, cluster: Cluster, work: Work, now: float) -> list[Rental]:
    """Returns the machines that have no trial, while the grid goes on and no trial could come to them."""
    if not (spec.owns and spec.is_grid and spec.until == "ended" and work.unfinished) or spec.keeps:
        return []
    is_falling_back = any(True for _ in status.in_progress(do.FallBack))
    if work.todo or work.starting or work.leaving or is_falling_back or movable_trials(spec, status, work):
        return []
    rented = (rental for rental in cluster.serving if rental.deadline and not rental.why_ended)
    return [rental for rental in rented if not _is_in_use(status, cluster, work, [rental], now)]


def _release(spec: Spec, status: Status, rental: Rental, now: float) -> Iterator[Action]:
    """Gives up an idle machine just after it has been cleared. One that cannot be is tried again later."""
    cleared, age = status.last(do.ClearIdle, rental.name), status.age(now, do.ClearIdle, rental.name)
    if cleared and cleared.result and age <= spec.timing.tick:
        yield do.Retire(names_of(rental), "idle")
    elif not cleared or cleared.result or age >= spec.timing.poll:
        yield do.ClearIdle(rental.name)


def _is_in_use(status: Status, cluster: Cluster, work: Work, rentals: Sequence[Rental], now: float) -> bool:
    """Tells whether an attempt on these machines is still going, or has results that may yet be saved."""
    hosts = set(hosts_of(*rentals))
    gone = hosts_of(*(rental for rental in rentals if rental.was_reclaimed_by(now + cluster.clock_offset)))
    unsaved = [
        record
        for record in status.runs.values()
        if (outcome := status.outcome(record.id)) and _problems(outcome) and lane_of(record)[0] not in gone
    ]
    lanes = [*map(lane_of, [*work.open, *unsaved]), *(action.subject for action in work.starting.values())]
    return any(hosts.intersection(lane) for lane in lanes)


def _clear_out(
    spec: Spec, status: Status, cluster: Cluster, work: Work, names: tuple[str, ...]
) -> list[Action] | None:
    """Returns the next steps of fetching all that these machines hold, or None once it is all here."""
    if not (survey := status.last(do.Survey, names)):
        return [do.Survey(names)]
    if survey.error:
        return [do.GiveUp(survey.error)]
    if spec.leftovers == "discard":
        return None
    if any(record.id in survey.result for record in work.open):
        return []
    outcomes = {run: outcome for run in survey.result if (outcome := status.outcome(run))}
    unwritten = [status.error(do.Finish, attempt_id(status.runs[run])) for run in outcomes]
    if problems := [
        *map(str, filter(None, unwritten)),
        *(p for each in outcomes.values() for p in _problems(each)),
    ]:
        return _keep(spec, status, cluster, outcomes, problems, may_delete_others=not any(unwritten))
    if not (rest := status.last(do.FetchRest, names)):
        return [do.FetchRest(names, outcomes)]
    return [do.GiveUp(rest.error)] if rest.error else None


def _problems(outcome: RunOutcome) -> list[str]:
    """Returns why the machines must stay. Results on a machine that is gone are no reason."""
    if outcome.save_errors or outcome.silent_ranks:
        return outcome.save_errors or [outcome.hosts[rank].problem for rank in outcome.silent_ranks]
    return ["A run is still going."] if outcome.status.is_active else []


def _keep(
    spec: Spec,
    status: Status,
    cluster: Cluster,
    outcomes: dict[str, RunOutcome],
    problems: list[str],
    may_delete_others: bool,
) -> list[Action]:
    """Gives up on the deletion. If only silent hosts are in the way, the other machines go first."""
    stuck = {run: outcome for run, outcome in outcomes.items() if _problems(outcome)}
    kept = [
        lane_of(status.runs[run])[rank] for run, outcome in stuck.items() for rank in outcome.silent_ranks
    ]
    are_silent = all(outcome.silent_ranks and not outcome.save_errors for outcome in stuck.values())
    if not (spec.tears_down and may_delete_others and are_silent and all(machine for _, machine in kept)):
        return [do.GiveUp(unfetched_error(cluster, problems))]
    if others := names_of(*(rental for rental in cluster.serving if set(kept).isdisjoint(hosts_of(rental)))):
        if not (rest := status.last(do.FetchRest, others)):
            return [do.FetchRest(others, {run: each for run, each in outcomes.items() if run not in stuck})]
        return [do.GiveUp(rest.error)] if rest.error else [do.Retire(others, "down")]
    hosts = ", ".join(dict.fromkeys(name for name, _ in kept)) if cluster.inventory.machines.count > 1 else ""
    return [do.GiveUp(unfetched_error(cluster, problems, kept=hosts))]
