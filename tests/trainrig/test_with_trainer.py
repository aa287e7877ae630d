"""The tasks that know about the built-in trainer."""

import json
import os

import pytest

from tests.support.rig import BIN
from tests.support.spot import CLOUDS

MLP = ["trainrig-trainer", "--model", "mlp", "--data", "mnist-sample", "--epochs", "2"]


@pytest.mark.system
def test_tuned_settings_are_used_by_train_and_a_profile_is_summarised(rig):
    rig.share_installed_stacks()
    rig.inventory(stack={}, job={"command": MLP})
    rig.write("trainer/__init__.py", "raise SystemExit('the project must not shadow the trainer')")
    rig("up")
    rig("train", "--", "python", "-c", "from trainrig_large import enable")
    assert "built-in trainer" in rig("tune", "--", "python", "mine.py", code=1).text
    assert "Saved in runs/tuned.json" in rig("tune", "--minutes", "0.5").text
    (saved,) = json.loads((rig.project / "runs/tuned.json").read_text())
    trained = rig("train", "--", *MLP, "--profile").text
    assert f"Using the settings tuned for {saved['hardware']['name']}" in trained
    assert "waiting for input" in trained
    assert "Top operations" in (rig.latest / "report.html").read_text()


@pytest.mark.chaos
def test_a_job_that_does_not_suit_a_tpu_is_refused_before_anything_is_rented(rig, spot):
    rig.share_installed_stacks()
    spot.inventory("tpu", stack={}, job={"command": [*MLP, "--batch-size", "100"]})
    refused = rig("up", "--rehearse", code=1).text
    assert "96 or 104" in refused and "Nothing was rented" in refused
    assert not [call for call in spot.cloud.calls() if call.mutating]
    assert not rig.clusters() and not rig.local_hosts()


@pytest.mark.system
@pytest.mark.parametrize("provider", CLOUDS)
def test_the_shipped_inventories_train_on_real_digits_with_no_internet(rig, spot, provider):
    rig.share_installed_stacks()
    rig.env |= {"PATH": f"{BIN}:{os.environ['PATH']}", "TRAINRIG_DATA_URL": "http://127.0.0.1:9"}
    rig.env["TRAINRIG_HOST_ENV"] = f"{os.environ['TRAINRIG_HOST_ENV']},TRAINRIG_DATA_URL"
    rig("init", "--provider", provider)
    rig.start("up", f"PROVIDER={provider}", "REHEARSE=1", program="make").ends(seconds=900)
    rig.start("train", "--hosts").ends(seconds=900)
    assert json.loads((rig.latest / "output/result.json").read_text())["test_accuracy"] > 0.9
    rig("down", program="make")
    spot.assert_empty()
