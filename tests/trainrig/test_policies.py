"""The whole cycle with a bucket, under the documented policies, and what the bucket adds to the bill."""

from itertools import product

import pytest

from tests.support.policies import all_but
from tests.support.rehearsal import eventually
from tests.support.sampling import sampled
from tests.support.spot import CLOUDS, STORAGE
from trainrig.inventories.grants import MACHINE, USER
from trainrig.inventories.permissions import bucket_access

STEPS = 100


def in_bucket(spot, attempt):
    (home,) = spot.cloud.homes(spot.machine())
    return list(home.glob(f".trainrig/hosts/*/runs/*/attempt-{attempt}/in-bucket.json"))


def reclaim_then_lose_the_laptop_and_the_machine(rig, spot, provider, storage=True, role="trainer"):
    spot.inventory(provider, {"role": role}, storage=storage, limits={"lifetime": "40m"})
    running = spot.start_run(STEPS, attempts=3).shows("step 25")
    spot.reclaim(notice=15)
    running.shows("] from ", times=2).kill()
    spot.hold.unlink()
    eventually(lambda: in_bucket(spot, 2), 90)
    spot.cloud.configure(clock_ahead=2500)
    eventually(lambda: not spot.cloud.machines())
    down = rig("down")
    spot.assert_finished(STEPS)
    assert spot.statuses() == ["reclaimed", "succeeded"] and spot.steps_taken() == list(range(1, STEPS + 1))
    return down.text


SETUPS = {
    "default": ("own", None, {"OwnBucket", "OwnRole"}),
    "users-role": ("own", "trainer", {"OwnBucket", "ShareBucket", "PassRole"}),
    "users-bucket": (True, "trainer", {"PassRole", "Fetch", "Parts", "Locate"}),
}
ALWAYS = {"aws": {"OwnRole", "Schedule"}, "alibaba": set(), "tpu": {"PassRole", "Firewalls", "History"}}


@sampled(("provider", "setup"), list(product(CLOUDS, SETUPS)), quick=("aws", "default"))
def test_nothing_is_refused_under_the_documented_policies(rig, spot, provider, setup):
    storage, role, needed = SETUPS[setup]
    added = (needed | ALWAYS[provider]) & {grant.name for grant in USER[provider]}
    spot.cloud.configure(user_lacks=all_but(USER[provider], *added))
    reclaim_then_lose_the_laptop_and_the_machine(rig, spot, provider, storage, role)
    assert spot.cloud.refusals() == []


@pytest.mark.chaos
@pytest.mark.parametrize("provider", ["aws", "tpu"])
def test_results_are_fetched_without_the_permissions_that_only_save_money(rig, spot, provider):
    user, role = (["Firewalls"], ["Deadline"]) if provider == "tpu" else ([], [])
    spot.cloud.configure(
        user_lacks=all_but(USER[provider], "PassRole", "Fetch", *user),
        role_lacks=all_but(MACHINE[provider], "Read", "Write", *role),
    )
    said = reclaim_then_lose_the_laptop_and_the_machine(rig, spot, provider)
    assert {caller for caller, _ in spot.cloud.refusals()} == {"user", "machine"}
    assert provider == "tpu" or "s3:ListBucketMultipartUploads" in said


def test_a_role_that_is_refused_is_told_its_policy(rig, spot):
    spot.inventory("alibaba", storage=True)
    spot.cloud.configure(role_lacks=["oss:DeleteObject"])
    said = rig("run", "--rehearse", "--", "true", code=1).text
    assert bucket_access(MACHINE, STORAGE["alibaba"], True) in said
    spot.assert_empty()


@pytest.mark.chaos
def test_saves_to_a_distant_bucket_bring_the_deadline_nearer(rig, spot):
    spot.cloud.create_bucket("results", region="ap-northeast-1")
    spot.inventory("alibaba", {"traffic_price": 1000}, storage=True, limits={"budget": 30, "lifetime": "9h"})
    save = "import os; open(os.environ['TRAINRIG_OUTPUT'] + '/model.bin', 'wb').write(os.urandom(28_000_000))"
    rig.write("job.py", f"{save}\nimport time; time.sleep(300)")
    running = rig.start("run", "--rehearse", "--", "python", "job.py")
    running.shows("is in ap-northeast-1").shows("Traffic has taken")
    (cluster,) = rig.clusters()
    assert sum(transfer.cost for transfer in cluster.transfers) == pytest.approx(28, abs=1)
    assert cluster.deadline < cluster.launched_at + 3 * 3600
    assert not (rig.latest / "output/model.bin").exists()
