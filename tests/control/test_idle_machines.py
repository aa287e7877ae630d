"""A grid gives up each machine once no trial is left for it."""

import pytest

from tests.control.cloud import START
from tests.control.history import HOUR, Case, History
from trainrig.control import actions as do
from trainrig.control import market
from trainrig.control.work import sort_work
from trainrig.provision.facts import Retired, apply


def uneven(**case):
    """The first trial takes five hours, and each of the others half an hour."""
    history = History(Case(machines=3, trials=6, work=5 * HOUR, **case))
    history.disk.done |= {run: 4.5 * HOUR for run in history.disk.done if run != "run-0"}
    return history


@pytest.mark.parametrize("has_bucket", [False, True])
def test_machines_go_as_the_trials_run_out(has_bucket):
    history = uneven(has_bucket=has_bucket).play()
    machines = history.cloud.machines.values()
    assert history.statuses() == ["succeeded"] * 6 and len(machines) == 3
    assert [action.why for action in history.taken(do.Retire)] == ["idle"] * 2
    for machine in machines:
        assert machine.end - max(job.ended for job in machine.jobs.values()) < 30


def test_a_machine_that_gets_no_trial_goes_at_once():
    history = History(Case(machines=3, trials=2)).play()
    (unused,) = (machine for machine in history.cloud.machines.values() if not machine.jobs)
    assert unused.end - unused.start < 300


@pytest.mark.parametrize("has_notice", [True, False])
def test_the_last_trial_gets_one_new_machine_after_a_reclaim(has_notice):
    history = uneven()
    history.at(3 * HOUR, history.reclaim, has_notice).play()
    assert history.attempts() == ["reclaimed", "succeeded"] and len(history.cloud.machines) == 4


@pytest.mark.parametrize("mishap", [("crash",), ("silence", 800)], ids=["crash", "silence"])
def test_a_released_machine_is_not_rented_again_while_no_trial_waits(mishap):
    history = uneven()
    history.at(3 * HOUR, getattr(history, mishap[0]), *mishap[1:]).play()
    assert history.statuses() == ["succeeded"] * 6 and len(history.cloud.machines) == 3


def test_a_machine_whose_results_cannot_be_saved_is_not_released():
    history = uneven()
    history.unsaveable = {"run-1"}
    history.clock.run(until=history.clock.time + 3 * HOUR)
    assert any(("run-1", 1) in machine.jobs for machine in history.cloud.alive())
    assert len(history.cloud.alive()) == 2


def test_the_budget_is_judged_by_the_machines_that_are_still_needed():
    history = uneven(budget=20, finish_within=8 * HOUR)
    history.at(2 * HOUR, history.reclaim, dry_for=20 * HOUR).play()
    assert history.statuses() == ["succeeded"] * 6 and history.ended_at <= START + 8 * HOUR


def test_trials_that_shared_one_machine_get_one_replacement():
    history = uneven()
    history.clock.run(until=START + 3 * HOUR)
    spec, status = history.controller.spec, history.controller.status
    work = sort_work(spec, status)._replace(todo=[None] * 3, unfinished=3, open=[])
    (last,) = status.cluster.serving
    cluster = status.cluster = apply(status.cluster, Retired([last.name], "reclaimed"))
    assert len(market._missing_places(spec, status, cluster, work, history.clock.time)) == 3
    status.room = dict.fromkeys(status.room, 4)
    assert len(market._missing_places(spec, status, cluster, work, history.clock.time)) == 1
