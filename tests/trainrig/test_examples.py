"""The examples, as their READMEs say to run them. The Horovod one is in the system tests."""

import json
import re
import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def take(rig, name):
    rig.share_installed_stacks()
    shutil.copytree(EXAMPLES / name, rig.project, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))


@pytest.mark.system
def test_own_keras_script(rig):
    take(rig, "keras-script")
    rig("run", program="trainrig")
    last = json.loads((rig.latest / "output/keras-fit/metrics.jsonl").read_text().splitlines()[-1])
    assert last["val_accuracy"] > 0.9 and "val_accuracy" in (rig.latest / "report.html").read_text()
    assert (rig.latest / "hosts/host-0/work/model.keras").exists()


@pytest.mark.system
def test_spot_run(rig, spot):
    take(rig, "spot")
    running = rig.start("run", "--rehearse", program="trainrig").shows("step 250,", seconds=240)
    spot.reclaim(notice=60)
    running.ends()
    before, after = rig.log().split("starting from step ")[1:]
    assert re.findall(r"step (\d+), loss", before)[-1] == after.split()[0]
    assert float(re.search(r"step 3000, loss (\S+),", after)[1]) < 0.01
    spot.assert_empty()


@pytest.mark.chaos
def test_optuna_search(rig):
    take(rig, "optuna")
    said = rig("search.py", program="python").stdout
    runs = rig("runs", "--sort", "val_loss", "--json").json["runs"]
    assert [run["status"] for run in runs] == ["succeeded"] * 8 and not rig.clusters()
    assert f"Best: {{'lr': {runs[0]['params']['lr']}, " in said
    assert runs[0]["command"][-4:] == ["--lr", runs[0]["params"]["lr"], "--batch", runs[0]["params"]["batch"]]
