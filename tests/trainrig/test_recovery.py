"""`run` among reclaims, deadlines and its own death."""

import signal
import time

import pytest

from tests.support.sampling import sampled
from tests.support.spot import CLOUDS

STEPS = 300


@sampled("provider", CLOUDS, quick="alibaba")
def test_with_notice_no_step_is_repeated(rig, spot, provider):
    spot.inventory(provider)
    running = spot.start_run(STEPS, attempts=2).shows("step 7")
    (rig.project / "chain.py").write_text("raise SystemExit('the run must keep its own code')")
    spot.reclaim(notice=30)
    running.ends()
    spot.assert_finished(STEPS)
    assert spot.steps_taken() == list(range(1, STEPS + 1))
    assert spot.statuses() == ["reclaimed", "succeeded"]
    assert len((rig.latest / "output/metrics.jsonl").read_text().splitlines()) == STEPS
    (resume,) = (entry["place"]["step"] for entry in rig.record["timeline"] if entry["kind"] == "resume")
    assert (
        f"from {resume}\n" in rig.log()
        and f'"resumes": [{resume}]' in (rig.latest / "report.html").read_text()
    )
    saving = rig.record["cost"]["saving"]
    assert saving is None if provider == "tpu" else saving > 0


@pytest.mark.chaos
def test_one_of_two_hosts_is_reclaimed_without_notice(rig, spot):
    spot.inventory(machines={"count": 2})
    running = spot.start_run(STEPS).shows("step 7")
    spot.await_checkpoint_at_home()
    spot.reclaim(rank=1)
    running.ends()
    spot.assert_finished(STEPS)
    starts = [
        [line for line in rig.log(host).splitlines() if "from" in line] for host in ("host-0", "host-1")
    ]
    assert starts[0] == starts[1] and starts[0][1] != "from 0"


@pytest.mark.chaos
def test_a_reclaim_during_set_up_and_a_wait_for_capacity(rig, spot):
    spot.inventory(stack={"tensorflow": "none", "setup": [f"until [ -e {rig.gate} ]; do sleep 0.05; done"]})
    running = spot.start_run(5).shows("setup: until")
    spot.cloud.fail("no_capacity")
    spot.reclaim()
    running.shows("Waiting, and carrying on")
    rig.gate.touch()
    spot.cloud.heal()
    assert "on-demand g" not in running.ends().text
    spot.assert_finished(5)


@pytest.mark.chaos
def test_an_expired_login_is_waited_for(rig, spot):
    spot.inventory()
    rig.env["TRAINRIG_STALL_SECONDS"] = "2"
    running = spot.start_run(2 * STEPS).shows("step 7")
    spot.cloud.fail("login_expired")
    running.shows("Log in with: aws")
    spot.await_checkpoint_at_home()
    spot.reclaim(notice=3)
    running.shows("Waiting, and carrying on")
    spot.cloud.heal()
    running.ends()
    spot.assert_finished(2 * STEPS)


@pytest.mark.chaos
def test_a_script_error_and_a_down_from_elsewhere_cause_no_relaunch(rig, spot):
    spot.inventory()
    rig("run", "--rehearse", "--", "sh", "-c", "exit 143", code=143)
    assert spot.statuses() == ["failed"]
    spot.assert_empty()
    running = spot.start_run(10_000).shows("step 7")
    rig("down", "--discard", "--yes")
    assert running.ends(None).process.returncode
    assert len(spot.statuses()) == 1
    spot.assert_empty()


@pytest.mark.chaos
def test_train_reports_a_reclaim_and_rents_nothing(rig, spot):
    spot.inventory()
    rig("up", "--rehearse")
    training = rig.start("train", "--", "python", "chain.py", 10_000).shows("step 7")
    spot.reclaim()
    assert "run --provider aws --rehearse --resume" in training.ends(143).text
    assert not spot.cloud.machines()
    rig("down")
    spot.assert_empty()


@pytest.mark.chaos
def test_the_same_command_takes_the_run_up_again(rig, spot):
    spot.inventory()
    first = spot.start_run(2 * STEPS).shows("step 7")
    assert "Another process" in spot.start_run(2 * STEPS).ends(1).text
    assert "are destroyed with them" in first.signal(signal.SIGINT).ends(130).text
    assert "another command" in spot.start_run(1).ends(1).text
    second = spot.start_run(2 * STEPS).shows("Taking up")
    spot.await_checkpoint_at_home()
    second.kill()
    spot.reclaim()
    spot.start_run(2 * STEPS).ends()
    spot.assert_finished(2 * STEPS)
    assert spot.statuses() == ["reclaimed", "succeeded"] and len(list(rig.project.glob("runs/2*"))) == 1


@pytest.mark.chaos
def test_users_can_rehearse_a_reclaim(rig, spot):
    spot.inventory()
    spot.start_run(STEPS, "--reclaim-after", "0.5s").ends()
    spot.assert_finished(STEPS)
    assert spot.statuses() == ["reclaimed", "succeeded"]
    assert "needs --rehearse" in rig("run", "--reclaim-after", "1s", code=1).text


def bring_deadline_near(spot, seconds):
    (home,) = spot.cloud.homes(spot.machine())
    (home / ".trainrig/deadline").write_text(str(int(time.time() + seconds)))


def test_the_job_checkpoints_before_the_deadline_and_is_not_relaunched(rig, spot):
    spot.inventory()
    running = spot.start_run(10_000).shows("step 7")
    bring_deadline_near(spot, 60)
    assert "deadline" in running.ends(143).text
    assert spot.statuses() == ["deadline"]
    assert (rig.latest / f"output/ckpt-{spot.steps_taken()[-1]}.check").exists()
    spot.assert_empty()


@pytest.mark.chaos
def test_a_silent_host_with_the_only_results_is_kept_and_the_rest_go(rig, spot):
    spot.inventory(machines={"count": 2})
    rig("up", "--rehearse")
    rig("train", "--detach", "--", "sh", "-c", "echo r >$TRAINRIG_OUTPUT/r")
    server = spot.server()
    server.suspend()
    kept = rig("down", "--yes", "-t", "1", code=1).text
    assert "host-0 is kept, and its machines still bill" in kept and "--discard" in kept
    assert [machine.id for machine in spot.cloud.machines()] == [spot.machine()]
    server.resume()
    rig("down")
    assert (rig.latest / "output/r").read_text() == "r\n"
    spot.assert_empty()
