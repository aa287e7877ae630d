"""The commands against the stand-in clouds."""

import fcntl
import signal
import time

import pytest

from tests.provision.steps import ssh_sources
from tests.support.rehearsal import eventually
from tests.support.sampling import sampled
from tests.support.spot import CLOUDS
from tests.support.trees import below

WRITES = ["--", "sh", "-c", "echo $TRAINRIG_WORLD_SIZE >$TRAINRIG_OUTPUT/hosts"]


@pytest.mark.parametrize(
    ("provider", "machines", "hosts"),
    [
        ("aws", {"count": 2}, 2),
        pytest.param("alibaba", {}, 1, marks=pytest.mark.chaos),
        pytest.param("tpu", {"type": "v5litepod-16", "queued": True}, 4, marks=pytest.mark.chaos),
    ],
)
def test_up_train_down(rig, spot, provider, machines, hosts):
    spot.inventory(provider, machines, storage="own")
    rig.env |= dict.fromkeys(["PIP_INDEX_URL", "UV_DEFAULT_INDEX"], "http://127.0.0.1:9")
    assert rig("up", "--rehearse").stdout.endswith("fab train --hosts\n")
    (cluster,) = rig.clusters()
    travelled = {rental.host_key for rental in cluster.rentals}
    assert not travelled & {key for host in cluster.hosts for key in host.host_keys}
    rig("train", "--hosts", *WRITES)
    assert (rig.latest / "output/hosts").read_text() == f"{hosts}\n"
    assert rig.record["cost"]["amount"] > 0
    assert rig.record["storage"]["url"] == f"{cluster.bucket}/{rig.record['id']}"
    assert not list(rig.folder.glob("cache/storage/*"))
    (report,) = rig("status", "--json").json["clusters"]
    assert report["cost"]["amount"] > rig.record["cost"]["amount"]
    assert 3.9 * 3600 < report["seconds_left"] < 4.1 * 3600
    assert "It cost about" in rig("down").stdout
    spot.assert_empty()


@pytest.mark.parametrize("provider", CLOUDS)
def test_the_shipped_inventories_are_planned_and_nothing_is_created(rig, spot, provider):
    planned = rig("plan", "--provider", provider, "--rehearse", "--json")
    prices = [offer["price"] for offer in planned.json["offers"]]
    assert prices == [None] * len(prices) if provider == "tpu" else prices == sorted(prices)
    assert "TensorFlow" in planned.json["stack"]["label"]
    assert (
        "4h after launch" in planned.text
        and "a private bucket" in planned.text
        and "are destroyed" not in planned.text
    )
    assert not [call for call in spot.cloud.calls() if call.mutating]


def test_a_stack_that_does_not_fit_is_refused_before_anything_is_rented(rig, spot):
    spot.inventory("tpu", stack={"tensorflow": "2.22"})
    assert "nearest fit" in rig("up", "--rehearse", code=1).text
    assert not [call for call in spot.cloud.calls() if call.mutating]


def test_spending_needs_a_yes(rig, spot):
    access = spot.cloud.access()
    spot.inventory(cloud={"endpoint": access.endpoint})
    env = {"AWS_ACCESS_KEY_ID": access.key, "AWS_SECRET_ACCESS_KEY": access.key}
    assert "Launch it, for at most" in rig("up", env=env, code=1).text
    assert not [call for call in spot.cloud.calls() if call.mutating]


@pytest.mark.chaos
def test_a_failed_or_interrupted_set_up_leaves_nothing(rig, spot):
    spot.inventory(stack={"tensorflow": "none", "setup": ["exit 1"]})
    rig("up", "--rehearse", code=1)
    spot.assert_empty()
    spot.inventory(stack={"tensorflow": "none", "setup": ["sleep 600"]})
    rig.start("up", "--rehearse").shows("sleep 600").signal(signal.SIGINT).ends(130)
    spot.assert_empty()


@pytest.mark.chaos
def test_down_under_another_account_stops_nothing(rig, spot):
    spot.inventory()
    rig("up", "--rehearse")
    rig("train", "--detach", *rig.waiting_job())
    account = rig.clusters()[0].account
    spot.cloud.configure(account="999999999999")
    assert "may still be billing" in rig("down", "--yes", code=1).text
    spot.cloud.configure(account=account)
    assert rig("status", "--json").json["clusters"][0]["job"]["state"] == "running"


def test_ssh_follows_the_caller_to_a_new_address(rig, spot):
    spot.inventory()
    rig("up", "--rehearse")
    spot.cloud.configure(caller_address="198.51.100.9")
    assert "admits" in rig("up", "--rehearse").text
    assert ssh_sources(spot.cloud) == ["198.51.100.9/32"]


def test_doctor_names_a_quota_of_zero(rig, spot):
    spot.inventory()
    assert all(check["ok"] for check in rig("doctor", "--rehearse", "--json").json["checks"])
    spot.cloud.configure(spot_quota=0)
    assert "quota is 0" in rig("doctor", "--rehearse", code=1).text


@pytest.mark.chaos
def test_doctor_changes_the_account_only_with_consent_and_plan_warns(rig, spot):
    def changes():
        return [call.action for call in spot.cloud.calls() if call.mutating]

    spot.inventory("alibaba")
    spot.cloud.configure(spot_quota=0)
    assert "cannot cover it" in rig("plan", "--rehearse").text
    spot.inventory()
    spot.cloud.configure(spot_role=False)
    fix = ("doctor", "--provider", "aws", "--rehearse", "--fix")
    assert "no terminal" in rig(*fix, code=1).text
    assert changes() == []
    assert "Requested 8." in rig(*fix, "--yes", code=1).text
    assert changes() == ["CreateServiceLinkedRole", "RequestServiceQuotaIncrease"]


@pytest.mark.chaos
def test_cleanup_finds_a_cluster_whose_state_is_lost(rig, spot):
    spot.inventory()
    rig("up", "--rehearse")
    assert "in use" in rig("cleanup", "--rehearse", "--yes").text
    (record,) = rig.state.glob("clusters/*/cluster.json")
    record.unlink()
    assert "Nothing was deleted" in rig("cleanup", "--rehearse", code=1).text
    assert spot.cloud.machines()
    rig("sweep", "--rehearse", "--yes")  # Its earlier name.
    spot.assert_empty()


@pytest.mark.parametrize("provider", ["aws", "alibaba"])
@pytest.mark.chaos
def test_a_baked_image_is_used_kept_and_deleted(rig, spot, provider):
    spot.inventory(provider)
    rig("up", "--rehearse")
    rig("train", *WRITES)
    image = rig("bake", "--json").json["id"]
    (home,) = spot.cloud.homes(spot.machine())
    assert not [path for name in ("chain.py", "log") for path in below(home, name)]
    assert "Kept 1 baked image" in rig("down").text
    assert f"Using the baked image {image}" in rig("run", "--rehearse", *WRITES).text
    assert [found["id"] for found in rig("bake", "--list", "--rehearse", "--json").json["images"]] == [image]
    rig("bake", "--delete", image, "--rehearse", "--yes")
    spot.assert_empty()


@sampled("provider", CLOUDS, quick="tpu")
def test_extend_is_read_back_from_the_host_and_stays_within_the_budget(rig, spot, provider):
    spot.inventory(provider, limits={"lifetime": "1h", "budget": 30})
    before = rig("up", "--rehearse", "--json").json["deadline"]
    after = rig("extend", "--by", "30m", "--json").json["deadline"]
    assert 1800 <= after - before <= 1860
    (home,) = spot.cloud.homes(spot.machine())
    assert int((home / ".trainrig/deadline").read_text()) == after
    assert "budget" in rig("extend", "--by", "20d", code=1).text
    assert rig.clusters()[0].deadline == after


@pytest.mark.chaos
def test_an_idle_machine_ends_but_not_while_it_holds_the_only_results_or_waiting_work(rig, spot):
    spot.inventory(limits={"idle": "1h"})
    rig("up", "--rehearse")
    rig("train", "--detach", *WRITES)
    (home,) = spot.cloud.homes(spot.machine())
    (limit,) = home.glob(".trainrig/hosts/*/idle.json")
    assert limit.read_text() == "3600.0"
    limit.with_suffix(".new").write_text("0.5")
    limit.with_suffix(".new").replace(limit)
    time.sleep(7)
    assert spot.cloud.machines()
    first = rig.latest.resolve()
    with open(limit.with_name("job.lock")) as host:
        fcntl.flock(host, fcntl.LOCK_EX)
        rig("train", "--queue", "--detach", "--", "true")
        rig("pull")
        time.sleep(1)
        assert int((home / ".trainrig/deadline").read_text()) > time.time() + 60
        rig("stop")
    eventually(lambda: not spot.cloud.machines())
    assert (first / "output/hosts").exists()
    assert rig("status", "--json").json["clusters"][0]["hosts"][0]["state"] == "gone"
    rig("down")
    spot.assert_empty()
