"""The cheapest real cycle on a cloud account: `make test-live PROVIDER=aws`. It spends money.

INVENTORY names a file to use in place of the shipped one, and REHEARSE=1 tries this test on the stand-in.
"""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from trainrig import inventories
from trainrig.inventories.loader import load_inventory
from trainrig.inventories.schema import CLOUDS

pytestmark = [pytest.mark.live, pytest.mark.timeout(3600)]

REHEARSE = ["--rehearse"] if os.environ.get("REHEARSE") == "1" else []
TRAINING = ["trainrig-trainer", "--model", "mlp", "--data", "mnist-sample", "--epochs", "3"]


@pytest.fixture
def inventory():
    provider = os.environ.get("PROVIDER")
    if provider not in CLOUDS:
        pytest.fail(f"Set PROVIDER to one of {', '.join(CLOUDS)}.", pytrace=False)
    shipped = Path(inventories.__file__).with_name(f"{provider}.yaml")
    chosen = load_inventory(Path(os.environ.get("INVENTORY") or shipped))
    assert chosen.provider == provider, f"INVENTORY is for {chosen.provider}, not for {provider}"
    settings = chosen.model_dump(
        mode="json", include={"provider", "machines", "cloud", "ssh"}, exclude_unset=True
    )
    return settings | {"name": f"live-{secrets.token_hex(3)}", "limits": {"lifetime": "1h"}}


@pytest.fixture
def trainrig(inventory, tmp_path):
    """The state folder is the user's own, so that `cleanup` and `down` can finish what a killed test left."""
    (tmp_path / "live.yaml").write_text(json.dumps(inventory))

    def run(*arguments):
        command = [sys.executable, "-m", "trainrig", *arguments]
        done = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        report = f"`trainrig {' '.join(arguments)}` in {tmp_path} ended with {done.returncode}:\n"
        return done, report + done.stdout + done.stderr

    return run


def succeed(outcome):
    done, report = outcome
    if done.returncode:
        pytest.fail(report, pytrace=False)
    print(report)


def test_a_machine_is_rented_trains_and_leaves_nothing(inventory, trainrig, tmp_path):
    place = ["--inventory", "live.yaml", *REHEARSE]

    def in_the_account():
        done, report = trainrig("cleanup", *place, "--json")
        assert done.stdout, report
        clusters = json.loads(done.stdout)["clusters"]
        return [
            r for cluster in clusters if cluster["name"] == inventory["name"] for r in cluster["resources"]
        ]

    succeed(trainrig("doctor", *place))
    try:
        succeed(trainrig("up", *place, "--yes"))
        assert "machine" in {resource["kind"] for resource in in_the_account()}
        succeed(trainrig("train", "--", *TRAINING))
    finally:
        succeed(trainrig("down", "--discard", "--yes"))

    assert in_the_account() == []
    result = json.loads((tmp_path / "runs/latest/output/result.json").read_text())
    assert result["test_accuracy"] > 0.8
    paid_for = "CPU" if REHEARSE else "TPU" if inventory["provider"] == "tpu" else "GPU"
    assert paid_for in json.dumps(result["devices"]).upper()
