"""When the run's own state, the cloud's API or a machine's deadline is not as it should be."""

import os
import pty

import pytest

from tests.support.rehearsal import eventually
from tests.support.rig import BIN, NO_STACK
from tests.support.sampling import sampled
from tests.support.spot import CLOUDS
from trainrig.events import Progress
from trainrig.terminal.progress import ProgressBar

RESULT = "open(os.environ['TRAINRIG_OUTPUT'] + '/result', 'w').write('precious')"


def test_a_failed_set_up_on_a_cluster_that_was_up_shows_its_cause_and_blocks_nothing(rig):
    rig.inventory()
    rig("up")
    rig("train", "--", "true")
    rig.inventory(stack={**NO_STACK, "setup": ["echo the cause; exit 3"]})
    failed = rig("run", "--", "true", code=1).text
    assert "the cause" in failed and "not fetched" not in failed
    rig.inventory(stack={**NO_STACK, "setup": ["true"]})
    assert "[host-0] another" in rig("run", "--", "echo", "another").text
    assert len(rig.clusters()) == 1


def test_a_run_that_died_before_it_started_takes_the_corrected_project(rig):
    rig.inventory(stack={**NO_STACK, "setup": [f"until [ -e {rig.gate} ]; do sleep 0.05; done; exit 3"]})
    rig.start("run", "--", "false").shows("setup: until").kill()
    rig.gate.touch()
    rig.inventory()
    assert "[host-0] corrected" in rig("run", "--", "echo", "corrected").text
    assert not rig.clusters() and len(list(rig.project.glob("runs/2*"))) == 1


@pytest.mark.parametrize("mishap", ["runs deleted", "project moved"])
def test_a_run_that_loses_its_folder_still_fetches_and_tears_down(rig, spot, mishap):
    spot.inventory()
    running = rig.start("run", "--rehearse", *rig.waiting_job(RESULT)).shows("started\n")
    if mishap == "runs deleted":
        (rig.project / "runs").rename(rig.folder / "trash")
    else:
        rig.project.rename(rig.folder / "moved")
    rig.gate.touch()
    assert "Fetched run" in running.ends(1).text
    assert (rig.latest / "output/result").read_text() == "precious"
    spot.assert_empty()


def test_a_damaged_cluster_record_is_named_and_the_rest_work(rig):
    rig.inventory()
    broken = rig("up", "--name", "broken", "--json").json["id"]
    rig("up", "--name", "sound")
    path = rig.state / f"clusters/{broken}/cluster.json"
    path.write_text(path.read_text()[:300])
    status = rig("status", "--json")
    assert [cluster["name"] for cluster in status.json["clusters"]] == ["sound"] and broken in status.text
    rig("train", "--", "true")
    assert broken in rig("doctor", code=1).text and broken in rig("sweep", code=None).text
    down = rig("down", "--all", "--json", code=1).json
    assert [[cluster["name"] for cluster in down[part]] for part in ("removed", "kept")] == [
        ["sound"],
        ["broken"],
    ]


def test_edited_machines_get_a_warning_and_any_failure_says_what_bills(rig, spot):
    spot.inventory()
    rig("up", "--rehearse")
    spot.inventory(machines={"type": "g5.12xlarge"})
    assert "another `machines.type`" in rig("train", "--", "true").text
    rig.write("inventories/aws.yaml", "provider: aws\nmachnes: {}\n")
    failed = rig("train", "--json", "--", "true", code=1)
    assert "aws.yaml:2" in failed.json["error"] and failed.json["error_type"] == "InventoryError"
    assert "my-project-aws is still up, and its machines still bill" in failed.text


def test_a_host_that_another_project_holds_names_that_project(rig, servers):
    servers.add("a")
    rig("train", "--hosts", "a", "--detach", *rig.waiting_job())
    (other := rig.folder / "other").mkdir()
    refused = rig("train", "--hosts", "a", "--", "true", program="trainrig", cwd=other, code=1).text
    assert f"run {rig.record['id']} of the project {rig.project}" in refused and "logs" not in refused


@sampled("provider", CLOUDS, quick="aws")
def test_without_the_api_down_fetches_ends_what_it_can_and_says_what_bills(rig, spot, provider):
    spot.inventory(provider)
    rig("up", "--rehearse")
    rig.gate.touch()
    rig("train", "--detach", *rig.waiting_job(RESULT))
    rig.await_end_on_host(spot.cloud.homes(spot.machine())[0])
    spot.cloud.fail("login_expired")
    said = rig("down", "--yes", code=1).text
    assert (rig.latest / "output/result").read_text() == "precious" and "bill" in said
    if provider == "alibaba":
        assert "end themselves" not in said and spot.cloud.machines(), "a power-off would still bill"
    else:
        eventually(lambda: not spot.cloud.machines())
    spot.cloud.heal()
    rig("down")
    spot.assert_empty()


def test_a_finished_run_ends_its_machine_when_the_api_is_unreachable(rig, spot):
    spot.inventory()
    running = rig.start("run", "--rehearse", *rig.waiting_job(RESULT)).shows("started\n")
    spot.cloud.fail("unreachable")
    rig.gate.touch()
    assert "may still be billing" in running.ends(1).text
    assert (rig.latest / "output/result").read_text() == "precious"
    eventually(lambda: not spot.cloud.machines())


@pytest.mark.parametrize(
    ("provider", "flaw", "flags", "advice"),
    [
        ("aws", "deadline_timer", ["--no-setup"], "trainrig-deadline.timer is not active"),
        ("tpu", "node_may_delete", [], "roles/tpu.admin"),
    ],
)
def test_a_machine_whose_deadline_would_not_fire_is_never_kept(rig, spot, provider, flaw, flags, advice):
    spot.inventory(provider, stack={**NO_STACK, "setup": [f"touch {rig.gate}"]})
    spot.cloud.configure(**{flaw: False})
    assert advice in rig("up", "--rehearse", "--keep", *flags, code=1).text
    assert not rig.gate.exists()
    spot.assert_empty()


def test_a_bar_shows_bytes_rate_and_time_left(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("rich.console.monotonic", lambda: now[0])
    monkeypatch.setattr("rich._console", None)
    bar = ProgressBar(progress := Progress("Sending"))
    for now[0], done in ((0, 0), (1, 10), (2, 20), (3, 30)):
        progress.part("a")(done * 10**6, 100 * 10**6)
        line = bar()
    assert line.split() == ["30.0/100.0", "MB", "10.0", "MB/s", "0:00:07", "left"]


def test_a_terminal_gets_a_live_bar_for_set_up(rig):
    rig.inventory(stack={**NO_STACK, "setup": [f"until [ -e {rig.gate} ]; do sleep 0.05; done"]})
    ours, theirs = pty.openpty()
    name = os.ttyname(theirs)
    running = rig.start("-c", f"{BIN}/fab up >{name}", program="bash", env={"TERM": "xterm"})
    shown = b""
    while b"steps" not in shown:
        shown += os.read(ours, 1 << 16)
    assert b"Setting up (" in shown and "━".encode() in shown
    rig.gate.touch()
    while b"is up" not in shown:
        shown += os.read(ours, 1 << 16)
    running.ends()
    os.close(ours), os.close(theirs)


@pytest.mark.chaos
def test_a_claim_does_not_pass_to_a_cluster_that_up_launched(rig, spot):
    spot.inventory()
    rig("run", "--rehearse", "--detach", "--", "true")
    spot.reclaim()
    eventually(lambda: not spot.cloud.machines())
    theirs = rig("up", "--rehearse", "--json").json["id"]
    assert "stays up" in rig("run", "--rehearse", "--", "true").text
    assert [cluster.id for cluster in rig.clusters()] == [theirs]


@pytest.mark.chaos
def test_a_resume_that_is_refused_leaves_the_runs_code(rig, spot):
    spot.inventory()
    rig.write("job.sh", "echo old")
    rig("run", "--rehearse", "--", "sh", "job.sh")
    rig.write("job.sh", "echo new")
    rig("run", "--rehearse", "--resume", "latest", "--new-code", "--gpu", "NoSuchCard", code=1)
    assert (rig.latest / ".trainrig/code/job.sh").read_text() == "echo old"
