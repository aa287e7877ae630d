"""Moves from on-demand to spot, during which both sets of machines run."""

import random

import pytest

from tests.control.cloud import START
from tests.control.history import HOUR, Case, History
from tests.control.test_simulation import check
from tests.control.test_stories import SHAPES, markets
from trainrig.control import actions as do
from trainrig.provision.facts import ChangeoverMeasured


def moving(work=5000, set_up=600, **shape):
    """Starts on on-demand, and finds spot soon after."""
    history = History(Case(work=work, fallback=True, set_up=set_up, **shape))
    return history.at(0, history.shortage, 200)


def time_of(history, kind):
    return next(time for time, action in history.log if isinstance(action, kind))


@SHAPES
def test_a_job_trains_on_while_the_machines_of_its_move_are_set_up(shape):
    history = moving(**shape).play()
    old, new = (list(history.cloud.machines.values())[place] for place in (0, -1))
    stopped, began = next(iter(old.jobs.values())).stopped, next(iter(new.jobs.values())).began
    assert new.start + 500 < stopped and began < stopped + 200
    assert set(history.statuses()) == {"succeeded"} and not history.errors


@pytest.mark.parametrize("has_notice", [True, False])
def test_a_machine_that_is_reclaimed_in_set_up_does_not_stop_the_job(has_notice):
    history = moving()
    history.at(time_of(moving().play(), do.SetUp) + 100, history.reclaim, has_notice, 9 * HOUR).play()
    assert history.attempts() == ["succeeded"] and markets(history) == ["on-demand", "spot"]
    assert not history.taken(do.Warn)


@pytest.mark.parametrize("fault", ["broken", "unbootable"])
def test_machines_that_cannot_be_set_up_leave_the_job_where_it_is_and_are_tried_ever_less_often(fault):
    history = moving(work=20 * HOUR)
    getattr(history, fault).update(f"trainrig-id-{launch}-0" for launch in range(4, 99))
    assert history.play().attempts() == ["succeeded"] and not history.errors
    assert (
        2 < len(history.cloud.machines) < 9 and len(history.taken(do.Warn)) == len(history.cloud.machines) - 1
    )


def test_a_job_whose_work_since_its_save_is_at_risk_moves_at_once():
    history = moving()
    history.forecast = lambda known=history.forecast: known()._replace(at_risk=1)
    assert history.play().attempts() == ["moved", "succeeded"] and not history.taken(do.SetUp)


def reclaiming_in_set_up(history, zones):
    def create(rental, create=history.cloud.create):
        create(rental)
        if rental.offer.market == "spot" and rental.offer.zone in zones:
            history.clock.after(300, lambda: history.cloud.machines[rental.name].reclaim(True))

    history.cloud.create = create
    return history


@SHAPES
def test_a_zone_whose_machines_are_reclaimed_in_set_up_is_soon_passed_over(shape):
    history = reclaiming_in_set_up(moving(10 * HOUR / shape.get("trials", 1), **shape), "a").play()
    zones = "".join(machine.offer.zone for machine in history.cloud.machines.values())
    assert zones.endswith("b") and len(zones) <= 5 * history.case.machines
    assert set(history.statuses()) == {"succeeded"} and not history.disk.last_cluster.relaunches


@pytest.mark.parametrize("limit", [{"lifetime": 11 * HOUR}, {"budget": 33}], ids=["worst case", "budget"])
def test_failed_moves_leave_the_money_that_the_job_needs(limit):
    history = reclaiming_in_set_up(moving(10 * HOUR, **limit), "ab").play()
    assert history.attempts() == ["succeeded"] and markets(history).count("spot") > 2


def test_a_budget_that_only_just_covers_on_demand_still_gives_spot_a_try():
    assert markets(moving(4 * HOUR, budget=13.2).play()) == ["on-demand", "spot"]


@pytest.mark.parametrize("budget", [9, 10, 11])
def test_a_job_leaves_on_demand_while_the_budget_still_finishes_it_on_spot(budget):
    history = History(Case(work=4 * HOUR, fallback=True, set_up=600, budget=budget))
    history.disk.record(ChangeoverMeasured(480))
    assert history.at(0, history.shortage, 5 * HOUR).play().attempts() == ["moved", "succeeded"]


def test_failed_moves_take_little_of_the_lifetime_of_a_job_whose_end_is_unknown():
    history = reclaiming_in_set_up(moving(20 * HOUR, lifetime=10 * HOUR), "ab")
    history.knows_work = False
    first, *spares = history.play().cloud.machines.values()
    assert spares and first.deadline > START + 10 * HOUR - 2 * 720


@pytest.mark.parametrize("mishap", ["sleep", "silence"])
def test_a_move_goes_on_if_the_old_machine_has_ended_itself_before_anyone_looks(mishap):
    history = moving(has_bucket=True)
    history.at(time_of(moving(has_bucket=True).play(), do.Vacate) + 5, getattr(history, mishap), 120).play()
    assert history.attempts() == ["moved", "succeeded"] and len(history.cloud.machines) == 2


def test_a_job_does_not_leave_for_a_machine_that_is_not_ready_in_time():
    history = moving(10 * HOUR, set_up=200)
    history.disk.record(ChangeoverMeasured(300))
    history.at(time_of(moving(10 * HOUR, set_up=200).play(), do.SetUp) - 20, lambda: silence_newest(history))
    assert history.play().attempts() == ["moved", "succeeded"]
    assert markets(history) == ["on-demand", "spot", "spot"]
    assert "was not ready in time" in history.taken(do.Warn)[0].text


def silence_newest(history):
    history.cloud.alive()[-1].silent_until = START + 99 * HOUR


def test_a_job_does_not_leave_while_the_cloud_does_not_answer():
    history = moving(10 * HOUR)
    history.at(time_of(moving(10 * HOUR).play(), do.SetUp) + 30, history.outage, HOUR).play()
    assert history.attempts() == ["moved", "succeeded"] and time_of(history, do.Vacate) > HOUR


def test_an_extension_during_a_move_counts_from_the_end_of_the_lifetime():
    def long_job():
        return moving(9 * HOUR, lifetime=5 * HOUR)

    history = long_job()
    history.at(time_of(long_job().play(), do.SetUp) + 100, history.extend, HOUR).play()
    assert history.disk.last_cluster.expires_at == pytest.approx(START + 6 * HOUR, abs=60)


def grid_with_short_trials(done):
    history = History(Case(machines=3, trials=3, work=5 * HOUR, fallback=True, set_up=600))
    history.disk.done |= {"run-1": done, "run-2": done}
    return history


def test_a_grid_that_has_released_machines_rents_only_one_to_move():
    history = grid_with_short_trials(4.5 * HOUR)
    assert markets(history.at(0, history.shortage, HOUR).play()) == ["on-demand"] * 3 + ["spot"]


def test_a_spare_has_one_set_up_at_a_time_although_a_grid_releases_others_meanwhile():
    history = grid_with_short_trials(5 * HOUR - 400)
    at_once = set()
    history.after_step = lambda process: at_once.add(len(list(process.status.in_progress(do.SetUp))))
    history.at(0, history.shortage, 200).play()
    assert history.attempts() == ["moved", "succeeded"] and at_once == {0, 1}


@pytest.mark.parametrize("batch", [0, *(pytest.param(n, marks=pytest.mark.chaos) for n in range(1, 20))])
def test_the_promises_hold_whatever_befalls_a_move(batch):
    for seed in range(50 * batch, 50 * (batch + 1)):
        chance = random.Random(seed)
        machines, set_up = chance.choice([1, 2, 3]), chance.choice([200, 600, 1200])
        history = moving(
            6000,
            set_up,
            machines=machines,
            trials=chance.choice([0, machines, machines + 1, 2 * machines]),
            has_bucket=chance.random() < 0.5,
            budget=chance.choice([None, None, 40 * machines]),
            finish_within=chance.choice([None, None, 8 * HOUR]),
        )
        history.disk.done |= {run: chance.choice([0, 0, 5000, 5800]) for run in list(history.disk.done)[1:]}
        history.restart_after = chance.choice([0, 200, 2000])
        mishaps = {
            "reclaim": (chance.random() < 0.6, chance.choice([0, 0, 2000, 20000]), chance.randrange(3)),
            "silence": (chance.uniform(0, 400),),
            "sleep": (chance.choice([300, 1500, 2200]),),
            "crash": (),
            "extend": (600,),
            "outage": (chance.uniform(0, 600),),
            "stop": (),
            "down": (),
        }
        names = chance.choices(list(mishaps), [12, 2, 4, 6, 2, 2, 1, 1], k=chance.randint(1, 3))
        for name in names:
            history.script.append((set_up + 80 + chance.uniform(0, set_up + 400), name, mishaps[name]))
            history.at(history.script[-1][0], getattr(history, name), *mishaps[name])
        try:
            check(history, is_free=not {"stop", "down"} & set(names))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {history.case}, {sorted(history.script)}: {error}") from error
