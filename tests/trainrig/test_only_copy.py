"""A cluster's own bucket while it holds the only copy of a run, here and on another computer."""

import io
import json
import os
import shutil
import signal
import tarfile
import time

import pytest

from tests.support.rehearsal import eventually
from tests.support.sampling import sampled
from tests.support.spot import CLOUDS
from tests.support.trees import below
from trainrig.remote.agent.protocol import Storage
from trainrig.remote.storage import open_storage
from trainrig.results.code import COPY_LIMIT

JOB = ["--", "python", "job.py"]
SAVES = """
open(os.environ['TRAINRIG_OUTPUT'] + '/model', 'a').write(f"{open('word').read()} {os.environ['WORD']};")
print('saved')
"""


def leave_in_the_bucket(rig, spot, provider="aws", *flags, env=None):
    """Returns the cluster, whose machine has ended with no process there to fetch the results."""
    spot.inventory(provider, storage="own", job={"env": {"WORD": "first", **(env or {})}})
    rig.env["TRAINRIG_RELEASE_SECONDS"] = "0.2"
    rig.write("word", "first")
    rig.start("run", "--rehearse", *flags, *rig.waiting_job(SAVES)).shows("started\n").kill()
    rig.gate.touch()
    eventually(lambda: not spot.cloud.machines())
    return rig.clusters()[0]


def go_to_another_computer(rig):
    shutil.rmtree(rig.project / "runs")
    rig.env["TRAINRIG_HOME"] = rig.state = rig.folder / "another state"
    rig.write("../another state/host-names", "another\n")


def model(rig):
    return (rig.latest / "output/model").read_text()


@pytest.mark.chaos
@pytest.mark.parametrize(
    "words", [["pull"], ["logs"], ["down"], ["run", "--rehearse", *JOB]], ids=lambda w: w[0]
)
def test_it_is_shown_until_a_command_brings_it_home(rig, spot, words):
    cluster = leave_in_the_bucket(rig, spot)
    assert f"{cluster.bucket} holds the only copy of run {rig.record['id']}" in rig("status", code=None).text
    for shown in (rig("costs"), rig("status", "--all")):
        assert f"{cluster.bucket} holds unfetched results" in shown.text
    rig(*words)
    assert model(rig) == "first first;" and "holds" not in rig("costs").text
    rig("down")
    spot.assert_empty()


@sampled(
    ("provider", "command"),
    [*((cloud, "down") for cloud in CLOUDS), ("aws", "pull"), ("tpu", "logs"), ("alibaba", "run")],
    quick=("tpu", "down"),
)
def test_another_computer_brings_it_home(rig, spot, provider, command):
    leave_in_the_bucket(rig, spot, provider)
    go_to_another_computer(rig)
    if command == "down":
        assert "launched elsewhere" in rig("down", "--rehearse", code=1).text
        rig("down", "--rehearse", "--yes")
    else:
        rig(command, "--rehearse", *JOB * (command == "run"))
        assert [resource.kind for resource in spot.cloud.resources()].count("bucket") == 1
    assert model(rig) == "first first;" and rig.record["status"] == "succeeded" and "saved" in rig.log()
    if command != "down":
        rig("down", "--rehearse", "--yes")
    assert not spot.cloud.resources()


@pytest.mark.chaos
def test_a_resume_on_another_computer_runs_the_code_and_job_that_the_run_began_with(rig, spot):
    leave_in_the_bucket(rig, spot, "aws", "--label", "night")
    run = rig.record["id"]
    go_to_another_computer(rig)
    spot.inventory(storage="own", job={"env": {"WORD": "second"}})
    rig.write("word", "second")
    (rig.project / "job.py").unlink()
    rig("run", "--rehearse", "--resume", run)
    assert model(rig) == "first first;" * 2 and rig.record["label"] == "night"
    rig("down", "--rehearse", "--yes")
    spot.assert_empty()


@pytest.mark.chaos
def test_a_resume_from_another_computer_comes_home_to_the_one_that_has_the_first_attempt(rig, spot):
    leave_in_the_bucket(rig, spot)
    rig("down")
    run, first = rig.record["id"], shutil.copytree(rig.project / "runs", rig.folder / "runs", symlinks=True)
    rig("run", "--rehearse", "--detach", "--controller", "none", "--resume", run)
    eventually(lambda: not spot.cloud.machines())
    go_to_another_computer(rig)
    first.rename(rig.project / "runs")
    record = rig.record
    own = {**record, "attempts": [*record["attempts"], {**record["attempts"][0], "number": 2}]}
    (rig.latest / "run.json").write_text(json.dumps(own))
    assert "Move the run's folder" in rig("down", "--rehearse", "--yes", code=1).text
    (rig.latest / "run.json").write_text(json.dumps(record))
    rig("down", "--rehearse", "--yes")
    assert model(rig) == "first first;" * 2 and rig.log().count("saved") == 2
    assert [attempt["status"] for attempt in rig.record["attempts"]] == ["succeeded"] * 2
    assert not spot.cloud.resources()


@pytest.mark.chaos
def test_a_record_that_was_rebuilt_from_the_hosts_gets_what_the_bucket_has(rig, spot):
    spot.inventory(storage="own", job={"env": {"WORD": "first"}})
    rig.env["TRAINRIG_RELEASE_SECONDS"] = "0.2"
    rig.write("word", "first")
    rig.start("run", "--rehearse", *rig.waiting_job(SAVES)).shows("started\n").kill()
    shutil.rmtree(rig.project / "runs")
    rig("pull", code=None)
    assert rig.record["status"] == "running"
    rig.gate.touch()
    eventually(lambda: not spot.cloud.machines())
    rig("down")
    assert model(rig) == "first first;" and rig.record["status"] == "succeeded"
    spot.assert_empty()


@pytest.mark.chaos
def test_a_rank_that_saves_and_fails_after_the_first_was_fetched_is_not_overlooked(rig, spot):
    spot.inventory(machines={"count": 2}, storage="own")
    rig.env["TRAINRIG_RELEASE_SECONDS"] = "0.5"
    late = rig.folder / "late"
    job = f"""
    if os.environ['TRAINRIG_RANK'] == '1':
        while not os.path.exists({str(late)!r}): time.sleep(0.05)
        open(os.environ['TRAINRIG_OUTPUT'] + '/model', 'w').write('weights')
        raise SystemExit(3)
    """
    run = rig.start("run", "--rehearse", *rig.waiting_job(job)).shows("started\n", 2)
    homes = [home for machine in spot.cloud.machines() for home in spot.cloud.homes(machine.id)]
    rig.gate.touch()
    eventually(
        lambda: [path for home in homes for path in home.glob(".trainrig/hosts/*/runs/*/*/saved.json")]
    )
    time.sleep(1)
    run.signal(signal.SIGSTOP)
    time.sleep(2)  # The last question to the second host is answered before that host has news.
    late.touch()
    eventually(lambda: not spot.cloud.machines())
    run.signal(signal.SIGCONT).ends(None)
    assert (model(rig), rig.record["status"]) == ("weights", "failed")
    spot.assert_empty()


@pytest.mark.chaos
def test_a_large_file_is_left_out_of_the_bucket_and_must_be_the_same_for_a_resume(rig, spot):
    large = rig.write("large", "")
    os.truncate(large, COPY_LIMIT + 1)
    leave_in_the_bucket(rig, spot)
    run = rig.record["id"]
    go_to_another_computer(rig)
    with large.open("r+") as file:
        file.write("other")
    assert "large has changed" in rig("run", "--rehearse", "--resume", run, code=1).text
    assert model(rig) == "first first;"


@pytest.mark.chaos
def test_damaged_code_writes_nowhere_else_and_does_not_hold_the_results_back(rig, spot):
    cluster, archive = leave_in_the_bucket(rig, spot), io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as members:
        members.addfile(tarfile.TarInfo("../../../../../outside"))
    storage = Storage(f"{cluster.bucket}/{rig.record['id']}", "us-east-1")
    with open_storage(storage, spot.cloud.storage_endpoint()) as bucket:
        (key,) = (key for key in bucket.sizes("code") if key.endswith(".tar.gz"))
        bucket.write(key, archive.getvalue())
    go_to_another_computer(rig)
    assert "is damaged" in rig("down", "--rehearse", "--yes").text
    assert model(rig) == "first first;" and not below(rig.folder, "outside")


@pytest.mark.chaos
def test_the_jobs_own_cloud_keys_do_not_keep_results_from_the_bucket(rig, spot):
    keys = {
        "AWS_ACCESS_KEY_ID": "other",
        "AWS_SECRET_ACCESS_KEY": "other",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    }
    leave_in_the_bucket(rig, spot, env=keys)
    rig("down")
    assert model(rig) == "first first;"


@pytest.mark.chaos
def test_a_grid_comes_home_to_another_computer_with_its_values_and_code(rig, spot):
    spot.inventory(storage="own")
    rig.env["TRAINRIG_RELEASE_SECONDS"] = "2"
    job = ["--grid", "rate=1,2", "--", "sh", "-c", "echo {rate} >$TRAINRIG_OUTPUT/model"]
    rig("run", "--rehearse", "--detach", "--controller", "none", *job)
    eventually(lambda: not spot.cloud.machines())
    go_to_another_computer(rig)
    assert "already ended" in rig("run", "--rehearse", *job).text
    assert (model(rig), rig.record["params"]) == ("2\n", {"rate": "2"})
    assert len(list(rig.project.glob("runs/2*/.*/code/fabfile.py"))) == 2


@pytest.mark.chaos
def test_a_running_cluster_and_a_colleagues_are_left_alone(rig, spot):
    spot.inventory(storage="own")
    rig.env["TRAINRIG_RELEASE_SECONDS"] = "0.2"
    rig.start("run", "--rehearse", *rig.waiting_job()).shows("started\n").kill()
    go_to_another_computer(rig)
    assert "still has machines" in rig("down", "--rehearse", "--yes").text and spot.cloud.machines()
    rig.gate.touch()
    eventually(lambda: not spot.cloud.machines())
    before = spot.cloud.resources()
    rig("down", "--rehearse", "--yes", env={"LOGNAME": "colleague"})
    assert spot.cloud.resources() == before and not (rig.project / "runs").exists()


@pytest.mark.chaos
def test_cleanup_brings_its_own_projects_results_home_and_leaves_those_of_another(rig, spot):
    cluster = leave_in_the_bucket(rig, spot)
    shutil.rmtree(rig.project / "runs")
    shutil.rmtree(rig.state / "clusters")
    other = shutil.copytree(rig.project, rig.folder / "other")
    assert cluster.bucket.partition("://")[2] in rig("cleanup", "--rehearse", "--yes", cwd=other, code=1).text
    rig("cleanup", "--rehearse", "--yes")
    assert [path.read_text() for path in rig.project.glob("runs/2*/output/model")] == ["first first;"]
    spot.assert_empty()


@pytest.mark.chaos
def test_only_discard_gives_it_up(rig, spot):
    leave_in_the_bucket(rig, spot)
    spot.cloud.configure(user_lacks=["s3:GetObject"])
    assert "is kept" in rig("down", code=1).text
    rig("down", "--discard", "--yes")
    assert not (rig.latest / "output/model").exists()
    spot.assert_empty()
