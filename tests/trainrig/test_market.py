"""`run` in a changing spot market: waiting, finishing on time, moves and changeovers."""

import json
import signal
import sys
from pathlib import Path

import pytest

from tests.support import worker
from tests.support.rehearsal import eventually
from tests.support.sampling import sampled
from tests.support.spot import CLOUDS

slow = pytest.mark.chaos
FALLBACK, RESUMES = {"on_demand_fallback": True}, {"resumes": True}


def start(rig, *flags, seconds=3000):
    """The job goes on until the gate opens."""
    rig.write("worker.py", Path(worker.__file__).read_text())
    return rig.start("run", "--rehearse", *flags, "--", "python", "worker.py", seconds, rig.gate)


def finish(rig, spot, running, statuses):
    rig.gate.touch()
    running.ends()
    assert spot.statuses() == [*statuses, "succeeded"], running.text
    assert spot.steps_taken() == list(range(1, len(spot.steps_taken()) + 1))
    spot.assert_empty()


def cluster(rig):
    (only,) = rig.clusters()
    return only


def markets(rig):
    return [rental.offer.market for rental in cluster(rig).rentals if rental.why_ended != "failed"]


def timeline(rig, kind):
    return [entry["detail"] for entry in rig.record["timeline"] if entry["kind"] == kind]


@slow
@pytest.mark.parametrize("provider", CLOUDS)
def test_on_demand_protects_the_finish_and_the_job_moves_back(rig, spot, provider):
    spot.inventory(provider, limits={"finish_within": "4h"}, job=RESUMES)
    spot.cloud.fail("no_capacity", where="spot")
    running = start(rig).shows(
        "Buying on-demand, because no spot offer was granted and the work left is unknown"
    )
    running.shows("Looking for spot")
    spot.cloud.heal()
    running.shows("Checkpointing to move to spot").shows("from the checkpoint request to the next step")
    assert markets(rig) == ["on-demand", "spot"]
    before, _, after = running.text.partition("while the job goes on")[2].partition("Checkpointing to move")
    assert "] deadline: " in before and "] deadline: " not in after
    eventually(lambda: [machine.id for machine in spot.cloud.machines()] == [spot.machine()])
    finish(rig, spot, running, ["moved"])
    decisions = [text.split()[0] for text in timeline(rig, "decision")]
    assert [word for word in decisions if word != "Staying"] == ["Buying", "Looking", "Checkpointing"]
    assert "save and fetch" in (rig.latest / "report.html").read_text()


@sampled("provider", CLOUDS, quick="tpu")
def test_the_replacement_is_rented_while_the_job_still_saves(rig, spot, provider):
    spot.inventory(provider)
    spot.cloud.configure(termination_seconds=600)
    rig.write(
        "job.sh",
        f"""
        trap 'until [ -e {rig.gate} ]; do sleep 0.05; done; echo last >$TRAINRIG_OUTPUT/save; exit 143' TERM
        [ $TRAINRIG_ATTEMPT = 1 ] || exec cat $TRAINRIG_OUTPUT/save
        echo started; while :; do sleep 0.05; done
        """,
    )
    running = rig.start("run", "--rehearse", "--", "sh", "job.sh").shows("] started")
    old = spot.machine()
    spot.reclaim(notice=100)
    eventually(lambda: cluster(rig).spares, 60)
    assert len(spot.cloud.machines()) == 2 and spot.machine() == old
    spot.cloud.configure(termination_seconds=0.3)
    rig.gate.touch()
    assert "] last" in running.ends().text
    (changeover,) = timeline(rig, "changeover")
    assert changeover in running.text and "from the notice to the job's start: save and fetch" in changeover
    assert len([call for call in spot.cloud.calls() if call.launch]) == 2
    spot.assert_empty()


@pytest.mark.chaos
def test_a_first_launch_waits_only_when_asked_and_as_long_as_its_lifetime(rig, spot):
    spot.inventory("tpu")
    spot.cloud.fail("no_capacity")
    assert "Waiting, and" not in start(rig).ends(1).text
    running = start(rig, "--wait").shows("Waiting for spot v5litepod-8 in 2 zones until")
    spot.cloud.configure(clock_ahead=5 * 3600)
    assert "`limits.lifetime` was over" in running.ends(1).text
    spot.assert_empty()


def test_set_up_goes_on_while_the_project_is_sent(rig, spot):
    spot.inventory("tpu")
    rig.write(
        "drive.py",
        """
        import threading, trainrig
        from trainrig.events import ProgressStarted, StepFinished

        set_up, overlapped = threading.Event(), []

        def hold_the_upload(event):
            if isinstance(event, StepFinished):
                set_up.set()
            elif isinstance(event, ProgressStarted) and event.progress.title == "Sending the project":
                overlapped.append(set_up.wait(60))

        run = trainrig.run(command=["cat", "drive.py"], rehearse=True, on_event=hold_the_upload)
        assert (run.status, overlapped) == ("succeeded", [True])
        """,
    )
    rig("drive.py", program=sys.executable)


def test_plan_prices_the_finish(rig, spot):
    spot.inventory(limits={"finish_within": "60h"}, job={"duration": "48h"})
    plan = rig("plan", "--rehearse", "--json").json
    hourly = [offer["price"] + offer["disk_price"] for offer in plan["offers"]]
    assert plan["best_case"] == pytest.approx(48 * min(hourly), rel=0.01)
    assert plan["best_case"] < plan["worst_on_time"] < plan["worst_case"]
    assert {(offer["market"], offer["lifetime"]) for offer in plan["offers"]} == {
        *(("spot", 66 * 3600), ("on-demand", 66 * 3600))
    }
    shown = rig("plan", "--rehearse", "--set", "limits.lifetime=40h").text
    assert "Best case" in shown and "so the job will be late" in shown


@slow
def test_plan_says_that_more_regions_help_where_spot_has_only_one(rig, spot):
    def notes(*more):
        return " ".join(rig("plan", "--rehearse", "--json", *more).json["notes"])

    spot.inventory(machines={"zones": [], "regions": ["us-east-1"]})
    assert "only in us-east-1. More `machines.regions` help more" in notes()
    assert "More `machines.regions`" not in notes("--set", "machines.regions=[us-east-1,us-west-2]")
    assert "More `machines.regions`" not in notes("--set", "machines.spot=false")


@slow
def test_a_first_launch_that_waits_survives_a_kill_and_keeps_its_finish_time(rig, spot):
    spot.inventory("tpu", limits={"finish_within": "4h"}, job={"duration": "1h"})
    spot.cloud.fail("no_capacity")
    start(rig).shows("Waiting for spot").kill()
    began = cluster(rig).launched_at
    running = start(rig).shows("Taking up").shows("Waiting for spot")
    spot.cloud.heal()
    running.shows("] step 5")
    assert cluster(rig).launched_at == began and markets(rig) == ["spot"]
    finish(rig, spot, running, [])


@slow
def test_a_job_is_moved_only_once_it_has_been_seen_to_resume(rig, spot):
    spot.inventory("tpu", FALLBACK)
    spot.cloud.fail("no_capacity", where="spot")
    running = start(rig).shows("not known to resume")
    spot.cloud.heal()
    spot.cloud.calls(forget=True)
    running.shows("] step 50")
    assert not any(call.launch for call in spot.cloud.calls())
    finish(rig, spot, running, [])

    rig.gate.unlink()
    running = start(rig).shows("] step 90")
    spot.cloud.fail("no_capacity", where="spot")
    spot.reclaim(notice=30)
    running.shows("Looking for spot")
    spot.cloud.heal()
    running.shows("] from ", times=3)
    assert markets(rig) == ["spot", "on-demand", "spot"]
    finish(rig, spot, running, ["reclaimed", "moved"])


@slow
def test_a_job_that_reports_too_much_work_is_warned_of(rig, spot):
    spot.inventory("tpu", limits={"finish_within": "10m"})
    running = start(rig).shows("The job cannot finish by").shows("The deadline would stop it")
    finish(rig, spot, running, [])


@slow
def test_with_no_slack_spot_is_still_taken_if_on_demand_is_refused(rig, spot):
    spot.inventory("tpu", limits={"finish_within": "1h"}, job={"duration": "59m"})
    spot.cloud.fail("no_capacity", where="on-demand")
    finish(rig, spot, start(rig).shows("because on-demand was refused").shows("] step 5"), [])


@slow
def test_the_budget_outranks_the_finish(rig, spot):
    spot.inventory(limits={"finish_within": "2h", "budget": 0.2}, job={"duration": "2h"})
    spot.cloud.fail("no_capacity", where="spot")
    running = start(rig).shows("because the budget does not cover on-demand")
    assert "cannot finish within `limits.budget`" in running.text and not spot.cloud.machines()
    running.signal(signal.SIGINT).ends(130)
    spot.assert_empty()


@slow
def test_the_quota_of_the_old_machine_is_no_reason_to_buy_on_demand(rig, spot):
    spot.inventory("aws", {"type": "g4dn.xlarge", **FALLBACK})
    spot.cloud.configure(spot_quota=4, termination_seconds=5)
    running = start(rig).shows("] step 5")
    spot.reclaim(notice=30)
    running.shows("] from ", times=2)
    assert markets(rig) == ["spot", "spot"]
    finish(rig, spot, running, ["reclaimed"])


@slow
@pytest.mark.parametrize("provider", ["aws", "alibaba"])
def test_two_sets_of_machines_stay_within_the_budget_with_nobody_watching(rig, spot, provider):
    spot.inventory(provider, FALLBACK, limits={"budget": 12, "lifetime": "90h"}, job=RESUMES)
    spot.cloud.fail("no_capacity", where="spot")
    running = start(rig).shows("Looking for spot")
    spot.cloud.heal()
    spot.cloud.fail("stall_before", action="TerminateInstances" if provider == "aws" else "DeleteInstance")
    eventually(lambda: any(call.fault == "stall_before" for call in spot.cloud.calls()), 120)
    running.kill()
    deadlines = {machine.id: machine.details["deadline"] for machine in spot.cloud.machines()}
    rentals = [cluster(rig).rental_of(machine) for machine in deadlines]
    most = sum((r.offer.ceiling + r.offer.disk_price) * (deadlines[r.machine_id] - r.start) for r in rentals)
    assert len(rentals) == 2 and 11 < most / 3600 <= 12.001
    spot.cloud.heal()
    finish(rig, spot, start(rig).shows("] from "), ["moved"])


@slow
@pytest.mark.parametrize("is_set", [False, True])
def test_a_record_of_format_1_takes_the_kind_of_its_limit_from_the_inventory(rig, spot, is_set):
    spot.inventory("tpu", limits={"relaunches": 10} if is_set else {})
    start(rig).shows("] step 5").kill()
    (path,) = rig.state.glob("clusters/*/cluster.json")
    stored = json.loads(path.read_text())
    stored["cluster"] |= {"relaunches": 10, "relaunch_limit_is_set": None}  # As a converted record has it.
    path.write_text(json.dumps(stored))
    running = start(rig).shows("Taking up")
    spot.reclaim(notice=30)
    if is_set:
        assert "`limits.relaunches`" in running.ends(1).text
        spot.assert_empty()
    else:
        finish(rig, spot, running.shows("] from "), ["reclaimed"])


DELETE = {"aws": "TerminateInstances", "alibaba": "DeleteInstance", "tpu": "DeleteNode"}


@slow
@pytest.mark.parametrize("provider", CLOUDS)
@pytest.mark.parametrize("cause", ["notice", "move"])
@pytest.mark.parametrize("call", ["launch", "delete"])
@pytest.mark.parametrize("stall", ["stall_before", "stall_after"])
def test_a_crash_in_a_changeover_leaks_nothing_and_loses_nothing(rig, spot, provider, cause, call, stall):
    """Half of the cases go on with the same command, and half with `down`."""
    spot.inventory(provider, FALLBACK if cause == "move" else {}, job=RESUMES)
    if cause == "move":
        spot.cloud.fail("no_capacity", where="spot")
    running = start(rig).shows("] step 5")
    if cause == "move":
        running.shows("Looking for spot").signal(signal.SIGSTOP)
        spot.cloud.heal()
    spot.cloud.fail(stall, action="launch" if call == "launch" else DELETE[provider])
    running.signal(signal.SIGCONT) if cause == "move" else spot.reclaim(notice=100)
    eventually(lambda: any(each.fault == stall for each in spot.cloud.calls()), 120)
    running.kill()
    spot.cloud.heal()
    if (CLOUDS.index(provider) + (stall == "stall_after")) % 2:
        rig("down", "--yes")
        assert int((rig.latest / "output/saved").read_text()) == spot.steps_taken()[-1]
        spot.assert_empty()
        return
    # A deletion that hangs does not hold up the next attempt, so the changeover may be over by now.
    is_over = len(spot.statuses()) > 1
    running = start(rig).shows("Taking up" if is_over else "Changeover:")
    eventually(lambda: [machine.id for machine in spot.cloud.machines()] == [spot.machine()])
    assert markets(rig)[-1] == "spot"
    finish(rig, spot, running, ["moved" if cause == "move" else "reclaimed"])
