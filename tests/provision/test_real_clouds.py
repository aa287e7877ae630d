"""Ways in which the real clouds are slower, stranger or newer than their documents' happy path."""

from dataclasses import replace

import psutil
import pytest

from tests.provision.steps import (
    CLOUDS,
    assert_nothing_left,
    before_each_create,
    inventory,
    launch,
    launches,
    launching_with,
    on_clouds,
    planned,
    quiet,
    relaunch,
    run_on,
    ssh_sources,
    states,
    up,
)
from tests.support.processes import has_ended
from tests.support.rehearsal import eventually
from tests.support.sampling import sampled
from trainrig.inventories.providers import REGISTRY
from trainrig.provision import ledger
from trainrig.provision.aws.api import Api
from trainrig.provision.baking import bake
from trainrig.provision.cleanup import delete_orphans, survey
from trainrig.provision.client import connect_to
from trainrig.provision.doctor import doctor
from trainrig.provision.errors import NoOffers
from trainrig.provision.teardown import teardown
from trainrig.provision.timeouts import LOOPBACK_TIMEOUTS

ONE_MACHINES_QUOTA = {"aws": 4, "alibaba": 1, "tpu": 8}
FIRST_DELETION = {"aws": "TerminateInstances", "alibaba": "DeleteInstance", "tpu": "DeleteNode"}


def state_of(cluster):
    return states(cluster)[0]


@on_clouds
def test_with_exactly_enough_quota_a_relaunch_waits_for_it_to_come_free(cloud, provider, monkeypatch):
    monkeypatch.setattr(
        "trainrig.provision.client.LOOPBACK_TIMEOUTS", replace(LOOPBACK_TIMEOUTS, quota_release=600)
    )
    cloud.configure(spot_quota=ONE_MACHINES_QUOTA[provider], quota_release_seconds=600)
    cluster = up(provider, **{"zones": ["us-west4-a"]} if provider == "tpu" else {})
    cloud.reclaim(cluster.hosts[0].machine_id)

    def release_once_waiting(line):
        if "quota" in line and line.startswith("Waiting"):
            cloud.configure(quota_release_seconds=0)

    assert state_of(relaunch(cluster, release_once_waiting)) == "running"
    assert [call.status == 200 for call in launches(cloud)] == [True, False, True]


def test_quota_that_stays_in_use_leaves_a_relaunch_open_to_another_try(cloud):
    cloud.configure(spot_quota=4, quota_release_seconds=600)
    cluster = up("aws")
    cloud.reclaim(cluster.hosts[0].machine_id)

    def release_after_a_round(line):
        if "MaxSpotInstanceCountExceeded" in line and "Waiting, and carrying on" in line:
            cloud.configure(quota_release_seconds=0)

    assert state_of(relaunch(cluster, release_after_a_round)) == "running"


def test_a_preempted_queued_node_is_a_preemption_while_it_is_still_deleting(cloud):
    cluster = up("tpu", queued=True)
    cloud.configure(termination_seconds=600)
    cloud.reclaim(cluster.hosts[0].machine_id)
    assert cloud.machines()[0].details["state"] == "deleting"
    assert state_of(cluster) == "reclaimed"


@pytest.mark.parametrize("provider", ["aws", "alibaba"])
def test_a_preemption_is_recognised_hours_later(cloud, provider):
    cluster = up(provider)
    cloud.reclaim(cluster.hosts[0].machine_id)
    cloud.configure(clock_ahead=2 * 3600)
    assert state_of(cluster) == "reclaimed"


def test_alibaba_returns_to_a_region_whose_network_it_has_deleted(cloud):
    plan = planned("alibaba", regions=["ap-southeast-1", "ap-northeast-1"])
    first = plan.offers[0].region
    cloud.fail("no_capacity", where=first)
    cluster = launch(plan)
    assert first not in {resource.region for resource in cloud.resources()}
    cloud.heal()
    cloud.fail("no_capacity", where=cluster.offer.region)
    cloud.reclaim(cluster.hosts[0].machine_id)
    assert relaunch(cluster).offer.region == first


@sampled("provider", CLOUDS, quick="alibaba")
@pytest.mark.parametrize("code", ["400 NeverSeenBefore", "500 NeverSeenBefore"])
def test_an_unknown_refusal_goes_on_to_the_next_offer(cloud, provider, code, impatient):
    plan = planned(provider)
    cloud.fail("error", where=plan.offers[0].zone, code=code)
    assert launch(plan).offer == plan.offers[1]


@on_clouds
def test_an_unknown_refusal_of_a_deletion_is_tried_again(cloud, provider):
    cluster = up(provider, **{"security_groups": ["mine"]} if provider == "tpu" else {})
    cloud.fail("error", "Delete*", times=2, code="NeverSeenBefore")
    cloud.fail("error", FIRST_DELETION[provider], times=1, code="NeverSeenBefore")
    teardown(cluster, quiet)
    assert_nothing_left(cloud)


@pytest.mark.parametrize(
    ("provider", "machines", "rewrites"),
    [
        ("aws", {}, {">running<": ">migrating<", "launchTime>": "bornAt>"}),
        ("alibaba", {}, {'"Running"': '"Migrating"', '"CreationTime"': '"BornAt"'}),
        ("tpu", {}, {'"READY"': '"MIGRATING"', '"createTime"': '"bornAt"'}),
        ("tpu", {"queued": True}, {'"READY"': "99", '"ACTIVE"': "99"}),
    ],
)
def test_a_machine_in_an_unknown_state_is_not_given_up_and_can_be_removed(
    cloud, provider, machines, rewrites
):
    cluster = up(provider, **machines)
    cloud.configure(rewrites=rewrites)
    (machine,) = connect_to(cluster).machines_of(cluster).values()
    assert state_of(cluster) == "running" and machine.detail.lower() in ("migrating", "99")
    teardown(cluster, quiet)
    assert_nothing_left(cloud)


@pytest.mark.parametrize(
    ("provider", "gpu", "types"),
    [("aws", "A100:8", {"p4d.24xlarge"}), ("alibaba", "A100", {"ecs.gn7-c12g1.3xlarge"})],
)
def test_a_gpu_finds_any_type_that_the_api_describes(cloud, provider, gpu, types):
    assert {offer.instance_type for offer in planned(provider, gpu=gpu).offers} >= types


def test_alibaba_leaves_out_shared_cards_and_plans_without_the_list_of_types(cloud):
    assert not any("vgn" in offer.instance_type for offer in planned("alibaba", gpu="A10").offers)
    cloud.fail("denied", "DescribeInstanceTypes")
    assert all(offer.price for offer in planned("alibaba").offers)


def test_doctor_reads_the_quota_of_the_gpu_family(cloud):
    cloud.configure(spot_quota=1)
    up("alibaba")

    def failures(**machines):
        return [c for c in doctor(inventory("alibaba", **machines), rehearse=True) if not c.ok]

    (check,) = failures()
    assert "is 1 GPUs with 0 free" in check.detail and "q_ecs_gn6i_spot_g" in check.fix
    assert failures(type="gn7i-c8g1.2xlarge") == []


def test_a_region_that_rejects_a_good_login_does_not_stop_a_cleanup(cloud):
    ledger.forget(up("aws"))
    cloud.fail("error", "Describe*", where="eu-west-1", code="401 AuthFailure")
    found = survey(inventory("aws"), rehearse=True)
    assert [line.partition(":")[0] for line in found.unsearched] == ["eu-west-1"]
    delete_orphans(found, quiet)
    assert_nothing_left(cloud)


def test_a_free_plan_account_is_told_to_upgrade(cloud):
    cloud.configure(free_plan=True)
    with pytest.raises(NoOffers, match="paid plan"):
        up("aws")
    assert len(launches(cloud)) == 1


def test_a_disabled_region_is_left_out_even_when_it_is_listed_first(cloud):
    cloud.fail("error", "GetCallerIdentity", where="af-south-1", code="403 InvalidClientTokenId")
    cloud.fail("error", "Describe*", where="af-south-1", code="401 AuthFailure")
    found = planned("aws", regions=["af-south-1", "us-east-1"])
    assert {offer.region for offer in found.offers} == {"us-east-1"}
    assert any("Left out af-south-1" in note and "Enable the region" in note for note in found.notes)


def test_an_opt_in_region_boots_the_deep_learning_image(cloud):
    cluster = up("aws", regions=["af-south-1"])
    request = {"ImageIds": [cluster.serving[0].image]}
    (image,) = Api(cloud.access()).call("af-south-1", "ec2:DescribeImages", **request)["Images"]
    assert image["Name"].startswith("Deep Learning")


@pytest.mark.parametrize("provider", ["aws", "alibaba"])
def test_an_image_baked_on_a_larger_disk_is_passed_over_and_baked_anew(cloud, provider):
    large, said = bake(up(provider, name="large", disk_gb=200), "abc123", quiet), []
    with launching_with(fingerprint=lambda offer: "abc123"):
        cluster = up(provider, said.append)
    assert cluster.serving[0].image != large.id and any("needs a disk of 200 GB" in line for line in said)
    assert bake(cluster, "abc123", quiet).disk_gb == 100


@on_clouds
def test_a_deadline_moved_to_now_ends_the_bill_where_the_registry_says_so(cloud, provider):
    cloud.configure(boots_hosts=True)
    (host,) = up(provider).hosts
    cloud.fail("unreachable")
    (cloud.homes(host.machine_id)[0] / ".trainrig/deadline").write_text("1\n")
    if REGISTRY[provider].deadline_ends_billing:
        eventually(lambda: not cloud.machines())
    else:
        assert cloud.machines()[0].details["state"] == "stopped"


@pytest.mark.parametrize("switch", ["deadline_timer", "node_may_delete"])
def test_a_node_that_fails_the_proof_really_outlives_its_deadline(cloud, switch):
    cloud.configure(**{switch: False})
    up("tpu", limits={"lifetime": "1h"})
    cloud.configure(clock_ahead=7200)
    assert cloud.machines()[0].details["state"] == "running"


def test_an_api_that_fails_as_a_whole_leaves_a_relaunch_open_to_another_try(cloud, impatient):
    cluster = up("tpu")
    cloud.reclaim(cluster.hosts[0].machine_id)

    faults = ["server_error"]

    def heal_after_a_round(line):
        if "Waiting, and carrying on" in line:
            cloud.heal()

    with before_each_create(lambda: faults and cloud.fail(faults.pop())):
        assert state_of(relaunch(cluster, heal_after_a_round)) == "running"
    assert not faults and len(cloud.machines()) == 1


@pytest.mark.parametrize(
    ("machine", "image"), [("p3dn.24xlarge", "ubuntu/"), ("p4d.24xlarge", "Deep Learning")]
)
def test_a_card_that_open_modules_cannot_drive_boots_plain_ubuntu(cloud, machine, image):
    cluster = up("aws", type=machine, regions=["us-east-1"])
    (booted,) = Api(cloud.access()).call(
        "us-east-1", "ec2:DescribeImages", ImageIds=[cluster.serving[0].image]
    )["Images"]
    assert booted["Name"].startswith(image)


def test_p5_spot_has_a_quota_of_its_own(cloud):
    cloud.configure(spot_quota=0)
    machines = inventory("aws", type=["p4d.24xlarge", "p5.48xlarge"], regions=["us-east-1"])
    fixes = " ".join(check.fix for check in doctor(machines, rehearse=True))
    assert "L-7212CCBC --desired-value 192" in fixes and "L-C4BD4855 --desired-value 384" in fixes
    cloud.fail("error", "GetServiceQuota", times=1, code="NoSuchResourceException")
    only_p5 = inventory("aws", type="p5.48xlarge", regions=["us-east-1"])
    assert "L-7212CCBC --desired-value 384" in doctor(only_p5, rehearse=True)[-1].fix


def test_the_serving_quota_of_a_small_tpu_does_not_rule_out_a_slice(cloud):
    cloud.configure(serving_quota=4)
    with pytest.raises(NoOffers, match="draws on the serving quota"):
        up("tpu", zones=["us-west4-a"])
    cluster = up("tpu", type=["v5litepod-8", "v5litepod-16"], zones=["us-west4-a"])
    assert cluster.offer.instance_type == "v5litepod-16"


@pytest.mark.parametrize(
    ("region", "currency", "is_priced"), [("cn-north-1", "CNY", True), ("us-gov-west-1", "USD", False)]
)
def test_other_partitions_have_their_own_prices_and_images(cloud, region, currency, is_priced):
    offer = up("aws", type="m5.large", regions=[region]).offer
    assert (offer.currency, bool(offer.on_demand_price)) == (currency, is_priced) and offer.traffic_price


@on_clouds
def test_setting_the_ingress_follows_the_real_rules_and_changes_only_what_differs(cloud, provider):
    cluster = up(provider)
    client = connect_to(cluster)
    firewalls = [r for r in client.resources_of(cluster, cluster.offer.region) if r.kind == "firewall"]

    def admit(*networks):
        cloud.calls(forget=True)
        changed = [client.cloud.set_ssh_ingress(firewall, networks) for firewall in firewalls]
        return any(changed), any(call.mutating for call in cloud.calls())

    assert admit("203.0.113.7/32") == (False, False)
    assert admit("198.51.100.0/24") == (True, True) and ssh_sources(cloud) == ["198.51.100.0/24"]
    assert admit("198.51.100.0/24") == (False, False)


def test_a_host_ends_with_an_orphan_whose_environment_is_hidden(cloud):
    cloud.configure(boots_hosts=True)
    (host,) = up("tpu").hosts
    orphan = "(env -i sleep 600 >/dev/null 2>&1 & echo $!); sleep 600 >/dev/null 2>&1 &"
    process = psutil.Process(int(run_on(host, orphan)))
    cloud.reclaim(host.machine_id)
    eventually(lambda: has_ended(process.pid))
