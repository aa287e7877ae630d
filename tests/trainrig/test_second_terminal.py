"""What happens around a run while the user does something else."""

import shutil
from contextlib import suppress

import psutil
import pytest

from tests.support.rig import BIN

SAVES = "trap 'echo saved >>$TRAINRIG_OUTPUT/ckpt; exit 0' TERM; echo started; sleep 600 & wait"
WRITES = ["--", "sh", "-c", "echo r >$TRAINRIG_OUTPUT/r"]


def test_run_fetches_another_run_before_it_removes_the_cluster(rig):
    rig.inventory()
    rig("run", "--detach", "--", "true")
    assert "is still up" in rig("logs", "--follow").text
    rig("train", "--detach", *rig.waiting_job("open(os.environ['TRAINRIG_OUTPUT'] + '/r', 'w')"))
    refused = rig("run", "--yes", "--", "true", code=1).text
    assert "already ended" in refused and "Stop it?" in refused
    rig.gate.touch()
    rig.await_end_on_host(rig.local_hosts()[0] / "home")
    rig("run", "--", "true")
    assert (rig.latest / "output/r").exists() and not rig.clusters()


@pytest.mark.chaos
def test_the_printed_resume_command_starts_another_attempt(rig, spot):
    spot.inventory()
    rig.write("job.sh", SAVES)
    flags = "--gpu", "A10G", "--budget", "9", "--name", "mine", "--env", "KEPT=by the run", "--label", "a try"
    rig("run", "--rehearse", "--detach", *flags, "--", "sh", "job.sh")
    rig.start("logs", "--follow").shows("started\n").kill()
    hint = rig("stop").text.partition("Continue it with: ")[2].splitlines()[0].split()[1:]
    overrides = ["--set", "machines.gpu=A10G", "--set", "limits.budget=9", "--name", "mine"]
    assert hint == ["run", "--provider", "aws", *overrides, "--rehearse", "--resume", rig.record["id"]]
    rig.write("job.sh", "cat $TRAINRIG_OUTPUT/ckpt")
    assert "[host-0] saved" in rig(*hint, "--new-code").text
    assert (rig.record["label"], rig.record["cluster"]) == ("a try", "mine")
    spot.assert_empty()


def test_a_push_during_set_up_does_not_change_the_code_of_a_run(rig):
    rig.inventory()
    rig("up")
    rig.inventory(stack={"tensorflow": "none", "setup": [f"until [ -e {rig.gate} ]; do sleep 0.05; done"]})
    rig.write("job.sh", "echo old")
    training = rig.start("train", "--", "sh", "job.sh").shows("setup: until")
    rig.write("job.sh", "echo new")
    rig("push")
    rig.gate.touch()
    assert "[host-0] old" in training.ends().text


@pytest.mark.chaos
def test_a_silent_host_is_kept_although_the_runs_folder_is_gone(rig, spot):
    spot.inventory()
    rig("up", "--rehearse")
    rig("train", "--detach", *WRITES)
    shutil.rmtree(rig.project / "runs")
    spot.server().suspend()
    assert "--discard" in rig("down", "-t", "1", code=1).text
    assert "Note: my-project-aws" in rig("down", "--provider", "tpu").text
    assert spot.cloud.machines()


def test_a_project_that_has_moved_keeps_its_cluster(rig):
    rig.inventory()
    rig("up")
    rig("train", "--detach", *WRITES)
    old, rig.project = rig.project, rig.project.rename(rig.folder / "renamed")
    rig("logs", "--follow")
    rig.inventory(job={"command": ["echo", "edited"]})
    assert "[host-0] edited" in rig("train").text
    rig("down")
    assert not rig.clusters() and not old.exists()


def test_a_shutdown_leaves_the_job_time_to_save(rig):
    rig.inventory()
    job = "trap 'echo saving; sleep 0.5; echo ok >$TRAINRIG_OUTPUT/ckpt; exit 0' TERM"
    job += "; echo $$ $PPID; sleep 600 & wait"
    running = rig.start("run", "--", "sh", "-c", job).shows("[host-0] ")
    shell, supervisor = (psutil.Process(int(pid)) for pid in rig.log().split())
    supervisor.terminate()
    with suppress(psutil.NoSuchProcess):  # The supervisor passes the signal on.
        shell.terminate()
    assert "was cut off" in running.ends(255).text
    assert (rig.latest / "output/ckpt").read_text() == "ok\n"


def test_past_the_size_limit_the_machine_is_kept_and_scratch_does_not_count(rig):
    rig.inventory(job={"scratch": ["cache"]})
    job = "mkdir cache; truncate -s 60G cache/set; truncate -s 2M model.keras; echo r >$TRAINRIG_OUTPUT/r"
    kept = rig("run", "--", "sh", "-c", job, env={"TRAINRIG_RESULTS_GB": "0.001"}, code=1).text
    assert "Raise TRAINRIG_RESULTS_GB" in kept and rig.clusters() and not rig.record["fetched"]
    assert (rig.latest / "output/r").exists()
    rig("down")
    assert [path.name for path in rig.latest.glob("hosts/host-0/work/*")] == ["model.keras"]


def test_make_agrees_only_to_a_yes(rig):
    rig("init", program=BIN / "trainrig")
    for value, agrees in {"1": True, "yes": True, "No": False, "0": False, "maybe": False}.items():
        assert ("--yes" in rig("-n", "down", f"YES={value}", program="make").stdout) == agrees
