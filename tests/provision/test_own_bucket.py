"""The bucket and the role that a cluster gets by default, and the schedule that backs its deadline up."""

import boto3
import pytest

from tests.provision.steps import (
    CLOUDS,
    assert_nothing_left,
    inventory,
    launches,
    on_clouds,
    planned,
    quiet,
    up,
)
from tests.support.policies import all_but
from tests.support.rehearsal import eventually
from tests.support.sampling import sampled
from trainrig.inventories.grants import USER
from trainrig.inventories.loader import parse_inventory
from trainrig.inventories.permissions import own_bucket_access
from trainrig.inventories.schema import Inventory
from trainrig.provision import ledger, ownership
from trainrig.provision.alibaba.signing import oss_signature
from trainrig.provision.cleanup import delete_orphans, survey
from trainrig.provision.errors import NoOffers, Remains
from trainrig.provision.rentals import tell_cloud_of_deadline
from trainrig.provision.teardown import teardown


def of_kind(cloud, kind):
    return [each for each in cloud.resources() if each.kind == kind]


@pytest.mark.parametrize(("job", "wanted"), [("{}", True), ("{storage: }", True), ("{storage: None}", False)])
def test_only_an_inventory_that_says_nothing_wants_a_bucket_and_a_stored_one_never_does(job, wanted):
    typed = parse_inventory(f"provider: aws\njob: {job}")
    assert (typed.wants_own_bucket, typed.job.storage) == (wanted, None)
    assert not Inventory.model_validate(typed.model_dump(mode="json")).wants_own_bucket
    assert not parse_inventory(f"provider: local\njob: {job}").wants_own_bucket


@pytest.mark.parametrize(
    ("limits", "duration", "hours"),
    [("{}", "1h", 4), ("{}", "50h", 55), ("{finish_within: 60h}", "50h", 66), ("{lifetime: 2h}", "50h", 2)],
)
def test_the_default_lifetime_covers_the_duration(limits, duration, hours):
    typed = parse_inventory(f"provider: aws\nlimits: {limits}\njob: {{duration: {duration}}}")
    assert typed.limits.lifetime == hours * 3600


@sampled("provider", CLOUDS, quick="alibaba")
def test_a_bucket_is_tagged_and_never_deleted_while_it_holds_anything(cloud, provider):
    cluster = up(provider, bucket=True)
    (bucket,) = of_kind(cloud, "bucket")
    assert (bucket.tags, bucket.region) == (ownership.tags(cluster), cluster.offer.region)
    assert cluster.inventory.job.storage == cluster.bucket and cluster.bucket.endswith(f"://{bucket.id}")
    s3 = boto3.client("s3", **cloud.storage_client())
    s3.put_object(Bucket=bucket.id, Key="model", Body=b"weights")
    with pytest.raises(Remains, match="only copy"):
        teardown(cluster, quiet)
    assert cloud.resources() == [bucket] and ledger.clusters()[0].rentals[0].state == "deleted"
    ledger.forget(cluster)
    with pytest.raises(Remains, match="only copy"):
        delete_orphans(survey(inventory(provider), rehearse=True), quiet)
    teardown(cluster, quiet, lambda found: s3.delete_object(Bucket=found.name, Key="model"))
    assert_nothing_left(cloud)


@on_clouds
@pytest.mark.parametrize("grant", ["OwnRole", "OwnBucket"])
def test_a_login_that_may_not_make_them_is_refused_before_renting_and_told_its_policy(cloud, provider, grant):
    others = {each.name for each in USER[provider]} - {grant}
    cloud.configure(user_lacks=all_but(USER[provider], *others))
    with pytest.raises(NoOffers) as raised:
        up(provider, bucket=True)
    assert own_bucket_access(provider, has_role=False) in raised.value.remedy
    assert "job.storage: none" in raised.value.remedy and not launches(cloud)
    assert_nothing_left(cloud)


def test_an_editor_who_may_make_an_account_and_not_its_role_leaves_nothing(cloud):
    cloud.configure(
        user_lacks=["iam.roles.create", "iam.roles.delete", "resourcemanager.projects.setIamPolicy"]
    )
    with pytest.raises(NoOffers, match=r"iam\.roles\.create"):
        up("tpu", bucket=True)
    assert_nothing_left(cloud)


def test_a_login_that_could_not_fetch_from_the_bucket_is_refused_before_renting(cloud):
    cloud.configure(user_lacks=["s3:GetObject"])
    with pytest.raises(NoOffers, match="s3:GetObject"):
        up("aws", bucket=True)
    assert not launches(cloud)


def test_the_bucket_is_in_the_region_that_has_machines(cloud):
    settings = {"regions": ["us-east-2", "us-west-2"], "bucket": True}
    cloud.fail("no_capacity", where=(full := planned("aws", **settings).offers[0].region))
    cluster = up("aws", **settings)
    assert cluster.offer.region != full and cluster.inventory.job.storage.endswith(cluster.offer.region)
    teardown(cluster, quiet)
    assert_nothing_left(cloud)


def test_mainland_machines_get_a_bucket_that_this_computer_can_read(cloud):
    assert up("alibaba", regions=["cn-hangzhou"], bucket=True).bucket.endswith("cn-hongkong")


def test_a_node_that_reads_the_users_data_keeps_the_default_account(cloud):
    cluster = up("tpu", bucket=True, job={"data": {"data": "gs://sets/train"}})
    assert cluster.bucket and not of_kind(cloud, "role")


@pytest.mark.parametrize(("settings", "left"), [({"bucket": True}, []), ({}, ["stopped"])])
def test_an_alibaba_machine_releases_itself_only_with_a_role(cloud, settings, left):
    up("alibaba", limits={"lifetime": "5m"}, **settings)
    cloud.configure(clock_ahead=400)
    eventually(lambda: [machine.details["state"] for machine in cloud.machines()] == left)


def test_oss_requests_are_signed_as_its_sdk_signs_them():
    headers = {
        "x-oss-date": "20260102T030405Z",
        "x-oss-content-sha256": "UNSIGNED-PAYLOAD",
        "content-md5": "m",
    }
    signed = oss_signature("secret", "us-west-1", "GET", "b-1", {"tagging": "", "prefix": "a b/"}, headers)
    assert signed == (
        "20260102/us-west-1/oss/aliyun_v4_request",
        "13da3edd9f5d2d76638f2ac1c57a7ece25bc6eb43e721fdba31b16458dc7f49c",
    )


def test_a_hung_machine_is_ended_by_its_schedule_which_moves_with_the_deadline(cloud):
    cloud.configure(deadline_timer=False)
    cluster = up("aws", limits={"lifetime": "1h"})
    tell_cloud_of_deadline(cluster, cluster.serving, cluster.deadline + 3600)
    cloud.configure(clock_ahead=7000)
    assert [machine.details["state"] for machine in cloud.machines()] == ["running"]
    cloud.configure(clock_ahead=7400)
    eventually(lambda: not cloud.machines())
    assert not of_kind(cloud, "schedule") and cloud.refusals() == []


@pytest.mark.parametrize("held", [[], ["OwnRole"]])
def test_without_the_schedulers_permissions_the_launch_goes_on_and_says_so(cloud, held):
    cloud.configure(user_lacks=all_but(USER["aws"], *held))
    cluster = up("aws", (said := []).append)
    assert any("Only the machine's own timer" in line for line in said) and len(cloud.refusals()) == 1
    tell_cloud_of_deadline(cluster, cluster.serving, cluster.deadline + 3600)
    teardown(cluster, quiet)
    assert_nothing_left(cloud)
