"""What the releases stored or started. The first wrote the files in 8071493/, and the rest is made here."""

import json
import shutil
import sys
import time
from dataclasses import asdict
from pathlib import Path

import boto3
import pytest
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from tests.support import chain
from tests.support.rehearsal import eventually
from tests.support.spot import CLOUDS
from tests.trainer.runs import job, sample, signalled, train
from tests.trainrig.test_resuming import LOADS
from trainrig.provision import ledger
from trainrig.provision.cluster import Cluster
from trainrig.provision.facts import ClockRead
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
    stored = stored_record(provider)
    shutil.copytree(STORED / "clusters" / provider, folder := tmp_path / "clusters" / stored["id"])
    (cluster,) = ledger.clusters()
    assert ledger.record(cluster, ClockRead(1)) != ledger.record(cluster, ClockRead(0)) == cluster
    assert json.loads((folder / "cluster.json").read_text())["format"] == ledger.FORMAT
    assert_same_cluster(ledger.reload(cluster), stored)


def stored_record(provider, **changes):
    return json.loads((STORED / "clusters" / provider / "cluster.json").read_text())["cluster"] | changes


def opened(tmp_path, stored):
    (path := tmp_path / "cluster.json").write_text(json.dumps({"format": 1, "cluster": stored}))
    return ledger.read_record(path)


def test_a_record_opens_although_its_inventory_would_now_be_refused(tmp_path):
    stored = stored_record("aws")
    stored["inventory"]["machines"]["regions"] = ["us-east-1", "us-west-2, eu-west-1"]
    stored["inventory"]["job"]["storage"] = "s3://b/runs"
    assert opened(tmp_path, stored).hosts


def test_a_launch_that_was_waiting_in_the_queue_keeps_its_lifetime(tmp_path):
    stored = stored_record("tpu", phase="launching", hosts=[])
    stored["inventory"]["machines"]["queued"] = True
    stored["deadline"] += 3600
    assert opened(tmp_path, stored).launching[0].lifetime == pytest.approx(4 * 3600, abs=1)


def test_a_relaunch_that_was_cut_short_is_not_counted_again(tmp_path):
    cluster = opened(tmp_path, stored_record("aws", phase="launching", relaunches=1))
    assert cluster.has_had_machines and {rental.state for rental in cluster.rentals} == {"deleting"}


def assert_same_cluster(cluster, stored):
    """What the old record said of the cluster as a whole, the new one says of each machine."""
    new, plain = TypeAdapter(Cluster).dump_python(cluster, mode="json"), to_jsonable_python
    machines = cluster.serving
    new |= {
        "phase": cluster.phase,
        "hosts": plain(cluster.hosts),
        "offer": plain(cluster.offer),
        "deadline": cluster.deadline,
        "attempt": cluster.launches,
        "image": machines[0].image,
        "slots": plain(machines),
        "rentals": [{**plain(machines[0]), "count": len(machines)}],
        "reclaimed": [r.machine_id for r in machines if r.why_ended],
        "exposed_host_keys": [h.name for r in machines for h in r.hosts if r.host_key in h.host_keys],
    }
    # The firewall itself is now asked whom it admits.
    assert holds(new, {key: value for key, value in stored.items() if key != "allow_from"})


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


def start_old(rig, released, *words):
    return rig.start("-m", "trainrig", *words, program=sys.executable, env=released)


@pytest.mark.parametrize("provider", ["aws", pytest.param("alibaba", marks=pytest.mark.chaos)])
def test_a_rented_run_that_it_began_is_taken_up_and_comes_through_a_reclaim(rig, spot, released, provider):
    spot.inventory(provider, storage="own", limits={"budget": 9} if provider == "aws" else {})
    start_old(rig, released, "run", "--rehearse", "--", *spot.chain(100, attempts=2)).shows("step 7").kill()
    running = spot.start_run(100, attempts=2).shows("Taking up")
    spot.reclaim(notice=30)
    running.ends()
    assert not [call for call in spot.cloud.calls() if call.mutating and "Bucket" in call.action]
    spot.assert_finished(100)
    assert spot.statuses() == ["reclaimed", "succeeded"]


@pytest.mark.chaos
@pytest.mark.parametrize(
    "stall",
    [("stall_after", "launch"), ("stall_before", "launch"), ("stall_before", "TerminateInstances")],
    ids="-".join,
)
def test_a_changeover_in_which_it_died_is_finished(rig, spot, released, stall):
    spot.inventory(storage="own")
    running = start_old(rig, released, "run", "--rehearse", "--", "python", "chain.py", 300).shows("step 7")
    spot.cloud.fail(*stall)
    spot.reclaim(notice=100)
    eventually(lambda: any(call.fault for call in spot.cloud.calls()), 120)
    running.kill()
    spot.cloud.heal()
    spot.start_run(300).ends()
    spot.assert_finished(300)
    assert spot.steps_taken() == list(range(1, 301))


@pytest.mark.chaos
def test_a_rehearsal_on_its_own_stand_in_is_used_and_taken_down(rig, released):
    rig.inventory("aws", machines={"type": "g4dn.xlarge"})
    old(rig, released, "up", "--rehearse")
    try:
        assert "[host-0] here" in rig("train", "--", "echo", "here").text
    finally:
        rig("down")
    assert not rig.clusters()


def test_a_grid_that_it_began_is_finished(rig, release, released):
    if release == "8071493":
        pytest.skip("it had no grids")
    rig.inventory()
    words = "run", "--grid", "n=1,2,3", *rig.waiting_job(), "{n}"
    old(rig, released, "run", "--detach", *words[1:])
    rig.gate.touch()
    assert "Taking up grid" in rig(*words).text
    runs = [json.loads(path.read_text()) for path in rig.project.glob("runs/2*/run.json")]
    assert [(run["status"], len(run["attempts"])) for run in runs] == [("succeeded", 1)] * 3
    assert not rig.clusters()


def test_a_run_folder_opens_whole_and_resumes_with_its_own_code(rig, released):
    rig.inventory()
    rig.write("chain.py", Path(chain.__file__).read_text())
    stored = old(rig, released, "run", "--json", "--", "python", "chain.py", 45).json
    assert holds(rig("pull", "--json").json["runs"][0], {"status": "succeeded", "fetched": True})
    record = asdict(RunFolder(rig.latest).read())
    assert stored["format"] in (1, 2) and holds(
        {**record, "folder": stored["folder"]}, stored | {"format": 3}
    )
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


@pytest.mark.chaos
def test_a_bucket_that_it_wrote_is_fetched_and_resumed_on_another_computer(rig, spot, released):
    spot.inventory(storage=True)
    rig("plan", "--rehearse")  # This makes the bucket in the stand-in.
    old(rig, released, "run", "--rehearse", "--", "python", "chain.py", 145)
    run, stored = rig.record["id"], {path.name: path.read_bytes() for path in rig.latest.glob("output/*")}
    shutil.rmtree(rig.project / "runs")
    (pulled,) = rig("pull", "--rehearse", "--json").json["runs"]
    assert {path.name: path.read_bytes() for path in Path(pulled["folder"]).glob("output/*")} == stored
    shutil.rmtree(rig.project / "runs")
    assert (
        "[host-0] from 140"
        in rig("run", "--rehearse", "--resume", run, "--", "python", "chain.py", 160).stdout
    )
    spot.assert_finished(160)


@pytest.mark.chaos
def test_the_earlier_snapshot_in_its_run_folder_is_still_fallen_back_to(rig, release, released):
    if release == "8071493":
        pytest.skip("it kept no earlier snapshot")
    rig.inventory()
    rig.write("job.py", LOADS)
    first = start_old(rig, released, "run", *(job := ["--", "python", "job.py", rig.gate]))
    eventually(
        lambda: any(
            '"save"' in path.read_text() for path in rig.latest.glob(".trainrig/snapshots/state.json")
        )
    )
    time.sleep(1.5)  # That release takes writes within a second for one save.
    rig.gate.touch()
    first.ends(3)
    rig("run", "--resume", "latest", *job)
    assert rig.log().splitlines() == ["loaded a damaged save", "loaded whole"]


def test_the_trainer_resumes_its_checkpoint(rig, released, tmp_path):
    arguments = job("plain", "arrays", "--loss", sample("signalling_loss"), "--steps-per-call=1")
    env = released | signalled("SIGTERM", 7)
    rig("-m", "trainer", *arguments, "--output", tmp_path / "out", program=sys.executable, env=env, code=143)
    resumed, whole = train(tmp_path / "out", arguments), train(tmp_path / "whole", arguments)
    assert resumed.result["resumed_from_step"] > 0
    resumed.assert_close_to(whole)
