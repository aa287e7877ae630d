"""What the first release stored or started. It wrote the files in 8071493/, and writes the rest here."""

import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import boto3
import pytest

from tests.support import chain
from tests.support.spot import CLOUDS
from tests.trainer.runs import job, sample, signalled, train
from trainrig.provision import ledger
from trainrig.results.runs import RunFolder

STORED = Path(__file__).with_name("8071493")


def old(rig, released, *words, **options):
    return rig("-m", "trainrig", *words, program=sys.executable, env=released, **options)


def holds(now, then):
    """Whether every stored value is still there. A later format may add keys."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_the_released_code_is_the_one_that_runs(rig, released):
    where = rig("-c", "import trainrig; print(trainrig.__file__)", program=sys.executable, env=released)
    assert where.stdout.startswith(released["PYTHONPATH"].split(":")[0])


@pytest.mark.parametrize("provider", CLOUDS)
def test_a_cluster_record_opens_whole(tmp_path, monkeypatch, provider):
    monkeypatch.setenv("TRAINRIG_HOME", str(tmp_path))
    stored = json.loads((STORED / "clusters" / provider / "cluster.json").read_text())["cluster"]
    shutil.copytree(STORED / "clusters" / provider, folder := tmp_path / "clusters" / stored["id"])
    (cluster,) = ledger.clusters()
    ledger.pin_host_keys(cluster, "host-0", ("another key",))
    ledger.pin_host_keys(cluster, "host-0", cluster.hosts[0].host_keys)
    assert holds(json.loads((folder / "cluster.json").read_text())["cluster"], stored)


def test_a_job_that_it_started_is_followed_fetched_and_removed(rig, released):
    rig.inventory(machines={"count": 2})
    job = rig.waiting_job("open(os.environ['TRAINRIG_OUTPUT'] + '/r', 'w').write('r'); open('beside', 'w')")
    old(rig, released, "run", "--detach", *job)
    assert rig("status", "--json").json["clusters"][0]["job"]["state"] == "running"
    assert "is busy with run" in rig("train", "--", "true", code=1).text
    running = rig.start("run", *job).shows("Taking up").shows("[host-1] started")
    rig.gate.touch()
    running.ends()
    assert (rig.latest / "output/r").read_text() == "r"
    assert (rig.latest / "hosts/host-0/work/beside").exists()
    assert (rig.record["status"], rig.record["fetched"], rig.record["managed"]) == ("succeeded", True, None)
    assert not rig.clusters() and not rig.local_hosts()


def test_a_run_folder_opens_whole_and_resumes_with_its_own_code(rig, released):
    rig.inventory()
    rig.write("chain.py", Path(chain.__file__).read_text())
    stored = old(rig, released, "run", "--json", "--", "python", "chain.py", 45).json
    assert holds(rig("pull", "--json").json["runs"][0], {"status": "succeeded", "fetched": True})
    opened = asdict(RunFolder(rig.latest).read())
    assert stored["format"] == 1 and holds({**opened, "folder": stored["folder"]}, stored | {"format": 2})
    assert "[host-0] step 45" in rig("logs").stdout
    rig.write("chain.py", "raise SystemExit('the run must keep its own code')")
    assert "[host-0] from 40" in rig("run", "--resume", "latest", "--", "python", "chain.py", 50).stdout
    assert (rig.latest / "output/digest").read_text() == chain.expected(50)


def test_a_bucket_opens_whole_and_resumes(rig, spot):
    spot.inventory(storage=True)
    rig("plan", "--rehearse")
    s3, bucket = boto3.client("s3", **spot.cloud.storage_client()), STORED / "bucket"
    for path in filter(Path.is_file, bucket.rglob("*")):
        s3.upload_file(str(path), "results", f"runs/{path.relative_to(bucket)}")
    (stored,) = bucket.iterdir()
    (pulled,) = rig("pull", "--rehearse", "--json").json["runs"]
    assert (pulled["id"], pulled["status"], pulled["fetched"]) == (stored.name, "succeeded", True)
    for path in stored.glob("output/*"):
        assert (Path(pulled["folder"]) / "output" / path.name).read_bytes() == path.read_bytes()
    shutil.rmtree(rig.project / "runs")
    resumed = rig("run", "--rehearse", "--resume", stored.name, "--", "python", "chain.py", 160)
    assert "[host-0] from 140" in resumed.stdout
    spot.assert_finished(160)


def test_the_trainer_resumes_its_checkpoint(rig, released, tmp_path):
    arguments = job("plain", "arrays", "--loss", sample("signalling_loss"), "--steps-per-call=1")
    env = released | signalled("SIGTERM", 7)
    rig("-m", "trainer", *arguments, "--output", tmp_path / "out", program=sys.executable, env=env, code=143)
    resumed, whole = train(tmp_path / "out", arguments), train(tmp_path / "whole", arguments)
    assert resumed.result["resumed_from_step"] > 0
    resumed.assert_close_to(whole)
