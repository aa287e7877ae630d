"""Checkpoints of which each host saves a part, on disks that the hosts do not share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.rehearsal import eventually
from tests.support.trees import below
from tests.system.test_frameworks import requirements
from trainrig.remote.agent.records import read_record

LOADS_TORCH = """
import sys, torch, torch.distributed.checkpoint as checkpoint
checkpoint.load(state := {"weights": torch.zeros(100_000)}, checkpoint_id=sys.argv[1] + "/step-8")
print(state["weights"].unique().tolist())"""
LOADS_TENSORFLOW = """
import os, sys, tensorflow as tf
tf.train.Checkpoint(weights=(weights := tf.Variable(tf.zeros(50_000)))).restore(sys.argv[1] + "/saves/ckpt-8")
print(int(weights[-1]))"""


def await_last_save(rig, spot):
    """Waits until this computer or the bucket has a save that is later than all that the job has written."""
    homes = [spot.cloud.homes(spot.machine(rank))[0] for rank in range(2)]
    runs = [run for home in homes for run in home.glob(".trainrig/hosts/*/runs/*")]
    written_at = max(path.stat().st_mtime for run in runs for path in below(run / "output") if path.is_file())

    def is_safe():
        here = (read_record(f"{rig.latest}/.trainrig/snapshots/state.json") or {}).get("save") or {}
        in_bucket = (read_record(f"{runs[0]}/bucket.json") or {}).get("written_at", 0)
        return max(here.get("at", 0), in_bucket) >= written_at

    eventually(is_safe, 60)


def reclaim_at_step_6(rig, spot, words, notice, rank=1):
    rig.write("sharded.py", Path(__file__).with_name("sharded.py").read_text())
    running = rig.start("run", "--rehearse", "--", *words).shows("at step 6", 2, seconds=900)
    if notice is None:
        await_last_save(rig, spot)
    spot.reclaim(notice, rank)
    running.ends(seconds=900)
    spot.assert_empty()
    return running


def starts(rig):
    logs = [rig.log(f"host-{rank}").splitlines() for rank in range(2)]
    return [[int(line.split()[1]) for line in log if line.startswith("from ")] for log in logs]


@pytest.mark.parametrize(
    ("notice", "storage"),
    [
        (None, False),
        *(pytest.param(*case, marks=pytest.mark.chaos) for case in [(30, False), (None, "own"), (30, True)]),
    ],
)
def test_every_host_gets_every_shard_of_one_step(rig, spot, notice, storage):
    spot.inventory(machines={"count": 2}, storage=storage)
    running = reclaim_at_step_6(rig, spot, ["python", "sharded.py", "hand"], notice)
    assert starts(rig) == [[0, 6]] * 2 and "which is complete" in running.text
    assert [json.loads(path.read_text())["step"] for path in rig.latest.glob("output/shard-*")] == [8, 8]
    assert [path.name for path in rig.latest.glob("hosts/host-1/output/*")] == ["shard-1"]


@pytest.mark.chaos
def test_status_names_the_restored_snapshot_and_a_silent_host_with_a_shard_is_kept(rig, spot):
    spot.inventory(machines={"count": 3}, job={"marker": "done"})
    rig("up", "--rehearse")
    save = "[ $TRAINRIG_RANK = 2 ] || echo $TRAINRIG_ATTEMPT >$TRAINRIG_OUTPUT/shard-$TRAINRIG_RANK; sleep 2"
    rig("train", "--", "sh", "-c", f"{save}; [ $TRAINRIG_RANK != 0 ] || touch done; sleep 2; exit 1", code=1)
    rig("train", "--resume", "latest", "--detach", "--", "sh", "-c", save)
    assert "from snapshot 1.1, which is committed: `job.marker` was written" in rig("status").text
    eventually(
        lambda: all(
            h["job"]["state"] == "ended" for h in rig("status", "--json").json["clusters"][0]["hosts"]
        )
    )
    (server := spot.server(1)).suspend()
    assert "host-1 is kept" in rig("down", "--yes", "-t", "1", code=1).text
    assert len(spot.cloud.machines()) == 1
    server.resume()
    rig("down")
    assert [path.read_text() for path in rig.latest.glob("output/shard-*")] == ["2\n"] * 2
    spot.assert_empty()


@pytest.mark.chaos
@pytest.mark.parametrize("notice", [60, None])
def test_tensorflows_workers_resume_together(rig, spot, notice):
    rig.share_installed_stacks()
    spot.inventory(machines={"count": 2}, stack={})
    reclaim_at_step_6(rig, spot, ["python", "sharded.py", "tensorflow"], notice, rank=0)
    assert starts(rig) == [[0, 6]] * 2
    assert subprocess.check_output([sys.executable, "-c", LOADS_TENSORFLOW, rig.latest / "output"]) == b"8\n"


@pytest.mark.system
@pytest.mark.parametrize(("notice", "more", "resumes_at"), [(None, [], 6), (120, [], 6), (120, ["40"], 7)])
def test_torchs_distributed_checkpoint_comes_through_a_reclaim(rig, spot, notice, more, resumes_at):
    """In the last case, the save begins 40 seconds after SIGTERM. By itself, torchrun would wait for 30."""
    rig.share_installed_stacks()
    rig.write("requirements.txt", requirements("torch") + "numpy\n")
    spot.inventory(
        machines={"count": 2},
        stack={
            "tensorflow": "none",
            "python": "{}.{}".format(*sys.version_info),
            "requirements": "requirements.txt",
        },
    )
    reclaim_at_step_6(rig, spot, ["torchrun", "sharded.py", "torch", *more], notice)
    assert starts(rig) == [[0, resumes_at]] * 2
    if not more:
        rig("run", "--rehearse", "--", "python", "-c", LOADS_TORCH, os.path.realpath(rig.latest / "output"))
        assert "[8.0, 108.0]" in rig.log()
