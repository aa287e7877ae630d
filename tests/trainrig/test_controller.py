"""`run --detach`: a controller has the run, and this computer steers it from afar."""

import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import trainrig
from tests.support import chain
from tests.support.controller import ControllerHost, detach
from tests.support.rehearsal import eventually
from tests.support.trees import contents


def ssh_from(spot, controller):
    ours = (each for each in spot.cloud.resources() if controller.cluster.id in each.tags.values())
    return {network for each in ours for network in each.details.get("ssh_from", ())}


@pytest.mark.chaos
def test_a_host_of_ones_own_recovers_through_a_crash_and_a_reboot(rig, spot):
    spot.inventory(storage="own", job={"secrets": ["TOKEN"]})
    host = detach(
        rig, spot, steps=1500, env={"TOKEN": "hunter2-hunter2", "AWS_SECRET_ACCESS_KEY": "my-own-login"}
    )
    files = contents(host.state)
    (holder,) = (path for path, content in files.items() if b"hunter2" in content)
    assert holder.stat().st_mode & 0o777 == 0o600 and not any(
        b"my-own-login" in each for each in files.values()
    )
    host.await_attempt(1)
    host.worker().kill()
    host.reclaim(notice=10)
    host.await_attempt(2)
    host.lose_power()
    host.reclaim()
    host.boot()
    host.await_end()
    assert not spot.cloud.machines() and host.crontab() == ""
    rig("down")
    spot.assert_finished(1500)
    assert spot.statuses() == ["reclaimed", "reclaimed", "succeeded"] and "\0" not in rig.log()


@pytest.mark.chaos
def test_the_commands_work_from_afar_and_neither_side_locks_the_other_out(rig, spot):
    spot.inventory(storage=True, limits={"lifetime": "2h"})
    host = detach(rig, spot, env={"TRAINRIG_STALL_SECONDS": 5})
    following = rig.start("logs", "--follow").shows("step 12")
    host.reclaim(notice=10)
    following.shows("[controller]").shows("] from ", times=2)
    assert ssh_from(spot, host) == {"203.0.113.7/32", "198.51.100.44/32"}

    spot.cloud.configure(caller_address="203.0.113.99")
    (status,) = rig("status", "--json").json["clusters"]
    assert status["controller"] == {"place": "always-on", "answers": True, "problem": ""}
    assert status["hosts"][0]["machine_id"] == host.cluster.hosts[0].machine_id
    eventually(lambda: ssh_from(spot, host) == {"203.0.113.99/32", "198.51.100.44/32"}, 90)

    assert rig("extend", "--by", "1h", "--json").json["deadline"] == status["deadline"] + 3600
    assert host.cluster.deadline == status["deadline"] + 3600
    for words in (["train"], ["run", "--rehearse"]):
        assert "controller is in charge" in rig(*words, "--", "true", code=1).text
    assert "Stop it?" in rig("down", code=1).text and host.worker()
    rig("pull")
    assert list(rig.latest.glob("output/ckpt-*.check"))

    assert "was stopped" in rig("stop").text
    assert "was stopped" in following.ends(None).text
    assert not spot.cloud.machines()
    rig("down")
    spot.assert_empty()


@pytest.mark.chaos
def test_down_ends_a_run_that_is_going_and_its_controller(rig, spot):
    spot.inventory(storage=True)
    host = detach(rig, spot, "--reclaim-after", "2s")
    host.await_attempt(2)
    rig("down", "--yes")
    assert spot.statuses() == ["reclaimed", "stopped"] and list(rig.latest.glob("output/ckpt-*.check"))
    spot.assert_empty()


@pytest.mark.chaos
def test_a_resume_goes_on_from_the_bucket_without_a_host_that_is_silent(rig, spot):
    spot.inventory(storage=True)
    host = detach(rig, spot, steps=600)
    host.await_attempt(1)
    host.reclaim(notice=10)
    host.await_attempt(2)
    host.lose_power()
    host.server.suspend()
    host.reclaim(notice=5)
    eventually(lambda: not spot.cloud.machines())
    again = "run", "--rehearse", "-t", "1"
    assert "run --resume" in rig(*again, "--", "python", "chain.py", 600, code=1).text
    rig(*again, "--resume", "latest")
    spot.assert_finished(600)
    assert spot.statuses() == ["reclaimed", "reclaimed", "succeeded"]
    assert spot.steps_taken() == list(range(1, 601))


@pytest.mark.chaos
def test_a_grid_is_finished_by_its_controller(rig, spot):
    spot.inventory(storage=True)
    words = "run", "--rehearse", "--detach", "--controller", "always-on", "--grid", "steps=150,160,170"
    rig(*words, "--", "python", "chain.py", "{steps}")
    host = ControllerHost(rig, spot.cloud)
    host.await_attempt(1)
    host.reclaim(notice=10)
    rig("logs", "--follow")
    digests = [path.read_text() for path in sorted(rig.project.glob("runs/2*/output/digest"))]
    assert digests == [chain.expected(steps) for steps in (150, 160, 170)] and not spot.cloud.machines()
    rig("down")
    spot.assert_empty()


@pytest.mark.chaos
def test_a_real_host_gets_this_version_and_not_the_users_login(rig, spot, servers):
    server = servers.add("box")
    spot.cloud.create_bucket("results")
    spot.inventory(
        machines={"role": "trainer"}, storage=True, cloud={"endpoint": spot.cloud.url}, controller="box"
    )
    key = spot.cloud.access().key
    login = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": key, "AWS_ENDPOINT_URL": spot.cloud.url}
    said = rig("run", "--provider", "aws", "--detach", "--yes", "--", "true", code=1, env=login).text
    assert "On the controller (box): " in said and "login" in said.partition("On the controller")[2]
    assert not any(call.launch for call in spot.cloud.calls())
    spot.assert_empty()
    (python,) = server.folder.glob("cache/environments/*/bin/python")
    versions = subprocess.check_output([python, "-c", "import boto3; print(boto3.__version__)"], text=True)
    assert versions.strip() == metadata.version("boto3")
    assert not list(server.home.glob(".trainrig/hosts/*/projects/*/state"))


@pytest.mark.chaos
def test_a_machine_is_kept_while_the_bucket_lacks_its_results(rig, spot):
    spot.inventory(storage=True)
    job = rig.waiting_job("open(os.environ['TRAINRIG_OUTPUT'] + '/model', 'w').write('weights')")
    rig("run", "--rehearse", "--detach", "--controller", "always-on", *job)
    host = ControllerHost(rig, spot.cloud)
    spot.cloud.configure(role_lacks=["s3:PutObject"])
    rig.gate.touch()
    eventually((host.state / "problem.json").exists, 240)
    assert "The bucket lacks some results" in rig("status").text and spot.cloud.machines()
    rig("down")
    assert (rig.latest / "output/model").read_text() == "weights"
    spot.assert_empty()


@pytest.mark.chaos
def test_a_host_that_comes_back_after_down_rents_nothing(rig, spot):
    spot.inventory(storage=True)
    host = detach(rig, spot)
    host.await_attempt(1)
    host.lose_power()
    host.reclaim()
    shutil.rmtree(rig.state / "clusters" / host.machine.id)  # This computer cannot reach it.
    assert "could not be told" in rig("down", "--yes").text
    spot.cloud.calls(forget=True)
    host.boot()
    host.await_end()
    assert not any(call.launch for call in spot.cloud.calls()) and host.crontab() == ""
    spot.assert_empty()


@pytest.mark.chaos
def test_a_command_that_died_while_handing_over_is_repeated(rig, spot):
    spot.inventory(storage=True)
    host = detach(rig, spot)
    host.lose_power()
    for name in ("orders.json", "environment.json"):  # These are written last.
        (host.state / name).unlink()
    detach(rig, spot).await_attempt(1)
    assert len(list(rig.project.glob("runs/2*"))) == 1
    rig("down", "--yes")
    spot.assert_empty()


@pytest.mark.chaos
def test_a_controller_buys_on_demand_to_finish_on_time(rig, spot):
    spot.inventory(storage=True, limits={"finish_within": "10m"}, job={"duration": "2m"})
    host = detach(rig, spot, steps=600)
    host.await_attempt(1)
    spot.cloud.fail("no_capacity", where="spot")
    spot.cloud.configure(clock_ahead=590)
    host.reclaim(notice=10)
    host.await_end()
    rig("down")
    spot.assert_finished(600)
    assert any("Buying on-demand" in entry["detail"] for entry in rig.record["timeline"])


def test_an_installed_trainrig_does_not_take_its_neighbours_for_a_run(tmp_path):
    (site := tmp_path / "lib/site").mkdir(parents=True)
    (site / "trainrig").symlink_to(Path(trainrig.__file__).parent)
    done = subprocess.run(
        [sys.executable, "-m", "trainrig.cli.controller", "leave"], cwd=site, capture_output=True
    )
    assert (done.returncode, done.stderr) == (1, b"It has no run.\n") and site.exists()
