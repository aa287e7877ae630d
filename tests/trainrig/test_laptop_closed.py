"""What becomes of machines and results while the process of `run` is frozen or dead."""

import signal
import time

import pytest

from tests.support.rehearsal import eventually
from tests.support.sampling import sampled
from tests.support.spot import CLOUDS
from trainrig.provision import ledger

SAVES = "open(os.environ['TRAINRIG_OUTPUT'] + '/model', 'w').write('weights'); print('saved')\n"


@pytest.fixture(autouse=True)
def _short_wait(rig):
    rig.env["TRAINRIG_RELEASE_SECONDS"] = "0.5"


def assert_model_is_home(rig, status="succeeded"):
    assert (rig.latest / "output/model").read_text() == "weights"
    assert rig.record["status"] == status and "saved" in rig.log()


@sampled("provider", CLOUDS, quick="alibaba")
def test_the_machine_goes_while_run_is_frozen_and_the_model_is_there_in_the_morning(rig, spot, provider):
    spot.inventory(provider, storage="own")
    run = rig.start("run", "--rehearse", *rig.waiting_job(SAVES)).shows("started\n").signal(signal.SIGSTOP)
    rig.gate.touch()
    eventually(lambda: not spot.cloud.machines())
    gone = time.time()
    time.sleep(1.5)
    run.signal(signal.SIGCONT).ends()
    assert_model_is_home(rig)
    spot.assert_empty()
    (past,) = rig.state.glob("history/*/cluster.json")
    assert ledger.read_record(past).rentals[0].bills_until < gone + 1


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("provider", "machines"), [("aws", {"count": 2}), ("tpu", {"type": "v5litepod-16", "queued": True})]
)
def test_no_machine_goes_before_the_last_host_has_saved(rig, spot, provider, machines):
    spot.inventory(provider, machines, storage="own")
    late = rig.folder / "late"
    then = (
        f"while os.environ['TRAINRIG_RANK'] == '1' and not os.path.exists({str(late)!r}): time.sleep(0.05)\n"
    )
    job = rig.waiting_job(then + SAVES)
    rig.start("run", "--rehearse", *job).shows("started\n", 2).kill()
    rented = len(spot.cloud.machines())
    rig.gate.touch()
    time.sleep(6)
    assert len(spot.cloud.machines()) == rented
    late.touch()
    eventually(lambda: not spot.cloud.machines())
    rig("run", "--rehearse", *job)
    assert_model_is_home(rig)
    spot.assert_empty()


@pytest.mark.chaos
@pytest.mark.parametrize(("count", "ending", "code"), [(1, "os.abort()", 134), (2, "raise SystemExit(3)", 3)])
@pytest.mark.parametrize("lacks", [[], ["cloudtrail:LookupEvents"]], ids=["with history", "without"])
def test_a_failure_in_the_night_is_a_failure_in_the_morning(rig, spot, count, ending, code, lacks):
    spot.inventory(machines={"count": count, "spot": True}, storage="own", limits={"lifetime": "20h"})
    job = rig.waiting_job(f"{SAVES}if os.environ['TRAINRIG_RANK'] == '1': time.sleep(300)\n{ending}")
    rig.start("run", "--rehearse", *job).shows("started\n", count).kill()
    rig.gate.touch()
    eventually(lambda: not spot.cloud.machines(), 60)
    spot.cloud.configure(clock_ahead=9 * 3600, user_lacks=lacks)
    rig("run", "--rehearse", *job, code=code)
    assert_model_is_home(rig, "failed")
    assert len(rig.record["attempts"]) == 1


@pytest.mark.chaos
def test_results_reach_a_bucket_that_was_out_of_reach_at_the_jobs_end(rig, spot):
    spot.inventory(storage="own")
    rig.start("run", "--rehearse", *rig.waiting_job(SAVES)).shows("started\n").kill()
    (home,) = spot.cloud.homes(spot.machine())
    spot.cloud.configure(role_lacks=["s3:PutObject"])
    rig.gate.touch()
    eventually(lambda: any(log.read_text() for log in home.glob(".trainrig/hosts/*/release.log")), 120)
    assert spot.cloud.machines()
    spot.cloud.configure(role_lacks=[])
    eventually(lambda: not spot.cloud.machines(), 120)
    rig("down")
    assert_model_is_home(rig)
    spot.assert_empty()


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("flags", "code", "stays"), [([], 3, False), (["--keep"], 3, True), (["--keep"], 0, False)]
)
def test_only_keep_keeps_a_machine_and_only_after_a_failure(rig, spot, flags, code, stays):
    spot.inventory(storage="own")
    job = rig.waiting_job(f"{SAVES}raise SystemExit({code})")
    rig.start("run", "--rehearse", *flags, *job).shows("started\n").kill()
    (home,) = spot.cloud.homes(spot.machine())
    rig.gate.touch()
    if stays:
        eventually(lambda: list(home.glob(".trainrig/hosts/*/runs/*/attempt-1/release.json")))
        time.sleep(3)
        assert spot.cloud.machines()
    else:
        eventually(lambda: not spot.cloud.machines())
    rig("down")
    assert_model_is_home(rig, "failed" if code else "succeeded")
    spot.assert_empty()


@pytest.mark.chaos
@pytest.mark.parametrize(("command", "storage"), [("run", False), ("train", "own")])
def test_a_machine_stays_if_it_has_the_only_copy_or_came_from_up(rig, spot, command, storage):
    spot.inventory(storage=storage)
    if command == "train":
        rig("up", "--rehearse")
    rig.start(command, *["--rehearse"] * (command == "run"), *rig.waiting_job(SAVES)).shows(
        "started\n"
    ).kill()
    rig.gate.touch()
    time.sleep(6)
    assert spot.cloud.machines()
    rig("down")
    assert_model_is_home(rig)


@pytest.mark.chaos
def test_the_host_of_a_grid_goes_once_its_queue_is_empty(rig, spot):
    spot.inventory(storage="own")
    job = [
        "--grid",
        "pause=0,2,3",
        *rig.waiting_job(f"import sys; time.sleep(int(sys.argv[1])); {SAVES}"),
        "{pause}",
    ]
    run = rig.start("run", "--rehearse", *job)
    eventually(lambda: rig.clusters() and rig.clusters()[0].hosts, 60)
    (home,) = spot.cloud.homes(spot.machine())
    eventually(lambda: len(list(home.glob(".trainrig/hosts/*/runs/*/attempt-1/log"))) == 3, 60)
    run.kill()
    rig.gate.touch()
    eventually(lambda: not spot.cloud.machines(), 60)
    rig("run", "--rehearse", *job)
    assert len(list(rig.project.glob("runs/2*/output/model"))) == 3
    spot.assert_empty()


@pytest.mark.chaos
@pytest.mark.parametrize("cause", ["reclaim", "deadline"])
def test_the_last_save_is_kept_when_the_machine_is_taken_meanwhile(rig, spot, cause):
    spot.inventory(machines={"spot": True}, storage="own")
    rig.write(
        "job.py",
        f"""
        import os, signal, sys, time
        def save(*_):
            {SAVES.strip()}; sys.exit(143)
        signal.signal(signal.SIGTERM, save); print('started', flush=True); time.sleep(300)
        """,
    )
    rig.start("run", "--rehearse", "--", "python", "job.py").shows("started\n").kill()
    if cause == "reclaim":
        spot.reclaim(notice=20)
    else:
        (home,) = spot.cloud.homes(spot.machine())
        (home / ".trainrig/deadline").write_text(str(int(time.time()) + 20))
    eventually(lambda: not spot.cloud.machines(), 60)
    rig("down")
    assert_model_is_home(rig, {"reclaim": "reclaimed", "deadline": "deadline"}[cause])
    spot.assert_empty()


@pytest.mark.chaos
@pytest.mark.parametrize("provider", ["aws", "alibaba"])
def test_the_open_connection_of_a_frozen_command_does_not_keep_an_idle_machine(rig, spot, provider):
    spot.inventory(provider, storage="own", limits={"idle": "10s"})
    rig.env["TRAINRIG_RELEASE_SECONDS"] = "3600"
    run = rig.start("run", "--rehearse", *rig.waiting_job(SAVES)).shows("started\n").signal(signal.SIGSTOP)
    rig.gate.touch()
    eventually(lambda: not spot.cloud.machines(), 60)
    run.signal(signal.SIGCONT).ends()
    assert_model_is_home(rig)
    spot.assert_empty()
