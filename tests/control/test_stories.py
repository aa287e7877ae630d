"""What the loop does in particular histories."""

import pytest

from tests.control.cloud import START
from tests.control.history import HOUR, Case, History
from trainrig.control import actions as do

SHAPES = pytest.mark.parametrize("shape", [{}, {"machines": 2}, {"trials": 3}], ids=["one", "two", "grid"])


def markets(history):
    return [machine.offer.market for machine in history.cloud.machines.values()]


def counted(history):
    rentals = history.disk.last_cluster.rentals
    return sum(rental.cost(lambda offer: offer.price, 0, history.clock.time) for rental in rentals)


@SHAPES
@pytest.mark.parametrize("when", [405, 450, 2000], ids=["in the notice", "after it", "waiting for capacity"])
def test_a_stop_after_a_reclaim_ends_the_run_as_stopped(shape, when):
    history = History(Case(**shape))
    history.at(400, history.reclaim, dry_for=HOUR).at(when, history.stop).play()
    assert set(history.statuses()) == {"stopped"} and not history.errors
    assert len(history.cloud.machines) == history.case.machines and history.ended_at < START + when + 200


@SHAPES
def test_a_stop_during_a_move_ends_the_run_and_both_sets_of_machines(shape):
    def shortage():
        history = History(Case(work=5000, fallback=True, **shape))
        return history.at(0, history.shortage, 200)

    moved_at = next(time for time, action in shortage().play().log if isinstance(action, do.Vacate))
    for when in range(int(moved_at) - 40, int(moved_at) + 200, 5):
        history = shortage()
        history.at(when, history.stop).play()
        assert set(history.statuses()) == {"stopped"} and history.ended_at < START + when + 200


def test_a_stop_before_the_first_machine_rents_nothing():
    history = History(Case())
    history.at(0, history.shortage, HOUR).at(500, history.stop).play()
    assert history.statuses() == ["stopped"] and not history.cloud.machines


@pytest.mark.parametrize("has_notice", [True, False])
def test_after_a_long_sleep_it_relaunches_and_counts_only_the_time_that_the_machine_lived(has_notice):
    history = History(Case(budget=6))
    history.at(400, history.sleep, 5 * HOUR).at(410, history.reclaim, has_notice).play()
    assert history.attempts() == ["reclaimed", "succeeded"]
    assert counted(history) == pytest.approx(history.cloud.cost(), abs=0.01) and counted(history) < 1
    assert history.disk.runs["run-0"].timings["train"] < 2000


def test_after_a_sleep_past_the_deadline_a_reclaim_is_still_a_reclaim():
    history = History(Case(lifetime=2 * HOUR))
    history.at(400, history.sleep, 5 * HOUR).at(410, history.reclaim).play()
    record = history.disk.runs["run-0"]
    assert (record.status, record.exit_code, history.errors) == ("reclaimed", 143, [])
    assert record.timings["train"] < 400 and len(history.cloud.machines) == 1
    assert "lifetime of c is over" in history.taken(do.Warn)[-1].text


def test_a_reclaim_takes_one_machine_of_a_grid_and_every_machine_of_a_job():
    for trials, machines, attempts in ((4, 3, 1), (0, 4, 2)):
        history = History(Case(machines=2, trials=trials))
        history.at(400, history.reclaim, which=1).play()
        assert set(history.statuses()) == {"succeeded"}
        assert (len(history.cloud.machines), len(history.attempts("run-0"))) == (machines, attempts)


def test_the_replacement_is_asked_for_before_the_old_machine_is_fetched():
    history = History(Case())
    kinds = [type(action) for time, action in history.at(400, history.reclaim).play().log if time >= 400]
    assert kinds.index(do.Rent) < kinds.index(do.Fetch) < kinds.index(do.Delete)


@pytest.mark.parametrize(("limit", "status"), [(None, "succeeded"), (11, "reclaimed")])
def test_relaunches_that_made_progress_count_only_against_a_limit_that_was_set(limit, status):
    history = History(Case(work=9000, relaunches=limit))
    for number in range(1, 13):
        history.at(600 * number, history.reclaim)
    assert history.play().statuses() == [status] and len(history.cloud.machines) == (limit or 12) + 1


def test_the_default_limit_ends_a_run_that_never_saves():
    history = History(Case(work=9000))
    history.progresses = False
    for number in range(1, 13):
        history.at(600 * number, history.reclaim)
    assert "10 times in a row" in str(history.play().errors) and len(history.cloud.machines) == 11


def test_a_budget_buys_the_hours_that_spot_really_costs_and_a_wait_takes_none():
    history = History(Case(work=30 * HOUR, budget=6))
    history.at(HOUR, history.reclaim, dry_for=4 * HOUR).play()
    assert history.attempts() == ["reclaimed", "deadline"] and 5.3 < history.cloud.cost() <= 6


def test_the_lifetime_outranks_what_is_left_of_the_budget():
    history = History(Case(work=30 * HOUR, budget=9, lifetime=4 * HOUR)).play()
    assert history.statuses() == ["deadline"] and history.ended_at == pytest.approx(START + 4 * HOUR, abs=600)


def test_refused_moves_leave_the_job_all_of_its_budget():
    history = History(Case(work=30 * HOUR, budget=60, fallback=True))
    history.at(0, history.shortage, 100 * HOUR).at(0, setattr, history, "knows_work", False).play()
    assert markets(history) == ["on-demand"] and 58.5 < history.cloud.cost() <= 60


@pytest.mark.parametrize(("shortage", "bought"), [(HOUR, ["spot"]), (9 * HOUR, ["on-demand"])])
def test_spot_is_waited_for_until_the_finish_needs_on_demand(shortage, bought):
    history = History(Case(work=2 * HOUR, finish_within=5 * HOUR))
    history.at(0, history.shortage, shortage).play()
    assert markets(history) == bought and history.disk.runs["run-0"].ended_at <= START + 5 * HOUR


def test_an_extension_from_another_terminal_lets_the_job_finish():
    history = History(Case(work=1.2 * HOUR, lifetime=HOUR))
    assert history.at(1000, history.extend, HOUR).play().attempts() == ["succeeded"]


def test_a_host_that_falls_silent_during_set_up_is_tried_again():
    history = History(Case())
    assert history.at(100, history.silence, 400).play().attempts() == ["succeeded"]


def test_a_notice_gets_the_trial_that_holds_a_checkpoint_before_the_sixty_that_wait():
    history = History(Case(trials=60, work=600))
    history.at(1200, history.reclaim).at(1500, history.stop).play()
    first = next(iter(history.cloud.machines.values()))
    assert [job.is_fetched for job in first.jobs.values() if job.began] == [True, True]
    assert next(time for time, action in history.log if isinstance(action, do.Retire)) < 1400


def test_a_trial_that_cannot_be_saved_does_not_hold_up_the_grid_after_its_machine_has_gone():
    history = History(Case(trials=3, work=600))
    history.unsaveable = {"run-0"}
    history.at(1000, history.reclaim).play()
    assert history.statuses()[1:] == ["succeeded"] * 2 and history.ended_at < START + HOUR


def test_a_record_that_takes_no_writes_ends_the_run_and_its_machines():
    history = History(Case())
    history.at(400, history.reclaim).at(410, setattr, history, "is_disk_full", True).play()
    assert "No space left" in str(history.errors) and len(history.taken(do.Retire)) <= 2
    assert history.ended_at < START + 1000 and not history.cloud.alive()


def test_a_grid_replaces_its_last_machine_although_another_was_removed():
    history = History(Case(machines=2, trials=3, work=1000))
    history.at(1100, history.remove, 1).at(2000, history.reclaim, notice=False).play()
    assert history.statuses() == ["succeeded", "lost", "succeeded"] and history.ended_at < START + 2 * HOUR
    assert history.attempts("run-2") == ["reclaimed", "succeeded"]


def test_a_grid_gives_up_a_machine_that_does_not_boot_and_goes_on():
    history = History(Case(machines=2, trials=6, budget=9))
    history.unbootable = {"trainrig-id-1-1"}
    assert set(history.play().statuses()) == {"succeeded"}
    broken = history.cloud.machines["trainrig-id-1-1"]
    assert len(history.cloud.machines) == 2 and broken.end - broken.start < 200


def test_down_does_not_wait_for_a_job_that_it_could_not_stop():
    history = History(Case(work=5 * HOUR))
    history.restart_after = 100 * HOUR
    history.at(400, history.crash).at(495, history.silence, 8).at(500, history.down).clock.run(
        until=START + 900
    )
    assert "A run is still going" in str(history.errors) and history.cloud.alive()


def test_the_machine_that_got_no_notice_of_its_own_is_not_on_record_as_reclaimed():
    history = History(Case(machines=2))
    history.at(400, history.reclaim).clock.run(until=START + 410)
    assert history.disk.cluster.launching and not history.disk.cluster.serving[1].why_ended


@pytest.mark.parametrize("has_notice", [True, False])
def test_a_reclaimed_trial_goes_on_first_on_the_replacement_and_not_behind_another_queue(has_notice):
    history = History(Case(machines=2, trials=7))
    history.at(400, history.reclaim, has_notice, which=1).play()
    replacement = list(history.cloud.machines.values())[-1]
    assert next(iter(replacement.jobs)) == ("run-1", 2) and set(history.statuses()) == {"succeeded"}


def test_a_sleep_in_a_move_that_outlasts_the_replacements_first_deadline_does_not_end_the_run():
    def shortage():
        history = History(Case(work=5000, fallback=True))
        return history.at(0, history.shortage, 200)

    retired_at = next(time for time, action in shortage().play().log if isinstance(action, do.Retire))
    history = shortage()
    history.at(retired_at + 0.5, history.sleep, 5 * HOUR).play()
    assert history.attempts() == ["moved", "succeeded"] and markets(history) == ["on-demand", "spot", "spot"]


@SHAPES
@pytest.mark.parametrize("sleeps_at", [150, 750], ids=["the first set-up", "a replacement's"])
@pytest.mark.parametrize(("idle", "status"), [(1800, "succeeded"), (None, "unfinished")])
def test_a_machine_that_idled_out_before_its_first_job_is_replaced(shape, sleeps_at, idle, status):
    history = History(Case(has_bucket=True, idle=idle, **shape))
    if sleeps_at > 600:
        history.at(600, history.reclaim)
    history.at(sleeps_at, history.sleep, 5 * HOUR).at(sleeps_at + 1800, history.remove, 0).play()
    assert (set(history.statuses()) == {"succeeded"}) == (status == "succeeded")


@pytest.mark.parametrize("has_notice", [True, False])
@pytest.mark.parametrize(("which", "attempts"), [(0, ["succeeded"]), (1, ["reclaimed", "succeeded"])])
def test_after_the_first_host_has_finished_only_the_others_reclaim_counts(has_notice, which, attempts):
    def after_start(machine):
        if len(history.cloud.machines) == 2:
            first = next(iter(history.cloud.machines.values()))
            history.clock.after(100, lambda: first._end(first.jobs["run-0", 1], 0))

    history = History(Case(machines=2, has_bucket=True))
    history.after_start = after_start
    history.at(900, history.reclaim, has_notice, 0, which).play()
    assert history.attempts() == attempts


def test_down_removes_everything_after_the_controller_has_died():
    history = History(Case(work=3000, detaches=True, budget=9))
    history.at(400, history.reclaim).at(1000, history.lose_controller, 60).play()
    assert history.attempts() == ["reclaimed", "stopped"] and history.disk.cluster is None
    assert history.disk.last_cluster.controller_rentals[0].end < history.clock.time


def test_a_machine_that_ended_itself_is_replaced_for_the_trials_that_it_was_not_yet_sent():
    case = Case(trials=3, work=600, has_bucket=True)
    first_start = next(time for time, action in History(case).play().log if isinstance(action, do.Start))
    history = History(case)
    history.restart_after = 2 * HOUR
    history.at(first_start + 1.5, history.crash).play()
    assert history.statuses() == ["succeeded"] * 3 and len(history.cloud.machines) == 2


def test_spot_is_not_risked_when_the_work_since_a_save_could_make_the_run_late():
    history = History(Case(work=2 * HOUR, finish_within=3.5 * HOUR, saves_every=HOUR))
    history.at(3900, history.reclaim, dry_for=2400).at(9900, history.reclaim, notice=False).play()
    assert history.disk.runs["run-0"].ended_at <= START + 3.5 * HOUR
    assert markets(history) == ["spot", "on-demand"]


@SHAPES
@pytest.mark.parametrize(("price", "zones"), [(1.5, "a"), (2.8, "ab")])
def test_a_run_with_a_finish_time_leaves_a_zone_whose_price_has_spiked(shape, price, zones):
    history = History(Case(work=3 * HOUR / shape.get("trials", 1), finish_within=6 * HOUR, **shape))
    history.at(1000, history.reprice, "a", price).play()
    rented = "".join(machine.offer.zone for machine in history.cloud.machines.values())
    assert rented == "".join(zone * history.case.machines for zone in zones)
    assert set(history.statuses()) == {"succeeded"} and counted(history) >= history.cloud.cost() - 0.01


def test_a_run_with_no_finish_time_is_not_moved_between_spot_machines():
    history = History(Case(work=3 * HOUR, fallback=True))
    assert history.at(1000, history.reprice, "a", 2.8).play().attempts() == ["succeeded"]
