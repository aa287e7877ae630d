"""What each cloud is asked for, as it arrives on the wire."""

import base64
import time

import pytest

from tests.provision.steps import (
    assert_nothing_left,
    launch,
    launches,
    on_clouds,
    planned,
    quiet,
    ssh_sources,
    up,
)
from tests.support.rehearsal import eventually
from trainrig.provision import ledger
from trainrig.provision.errors import OutOfCapacity, ProvisionError
from trainrig.provision.rehearsal.client import StandIn
from trainrig.provision.teardown import teardown

COMPANY = {
    "aws": {"subnet": "subnet-0abc1234", "security_groups": ["sg-0abc1234"], "image": "ami-0abc1234"},
    "alibaba": {"subnet": "vsw-company", "security_groups": ["sg-company"], "image": "m-company"},
    "tpu": {"subnet": "research", "security_groups": ["company-ssh"], "image": "tpu-vm-tf-2.18.0-pjrt"},
}


def request(cloud):
    return launches(cloud)[-1].parameters


@pytest.mark.parametrize(
    ("machines", "image"),
    [
        ({"type": "gn6i-c4g1.xlarge"}, "100G_with_gpu_driver_and_cuda_alibase_20260520"),
        ({"type": "gn7i-c8g1.2xlarge"}, "100G_with_gpu_driver_and_cuda_alibase_20260520"),
        ({"type": "gn6v-c8g1.2xlarge"}, "20G_alibase_20260101"),
        ({"type": "gn6i-c4g1.xlarge", "disk_gb": 99}, "20G_alibase_20260101"),
        ({"type": "gn6i-c4g1.xlarge", "regions": ["ap-northeast-1"]}, "20G_alibase_20260101"),
    ],
)
def test_alibabas_image_with_a_driver_is_used_where_it_fits_card_disk_and_region(cloud, machines, image):
    up("alibaba", **machines)
    assert request(cloud)["ImageId"] == f"ubuntu_22_04_x64_{image}.vhd"


def test_an_aws_instance_is_one_time_spot_and_locked_down(cloud):
    up("aws", max_price=0.3, disk_gb=80)
    expected = {
        "InstanceMarketOptions.SpotOptions.SpotInstanceType": "one-time",
        "InstanceMarketOptions.SpotOptions.MaxPrice": "0.300000",
        "InstanceInitiatedShutdownBehavior": "terminate",
        "MetadataOptions.HttpTokens": "required",
        "BlockDeviceMapping.1.Ebs.VolumeSize": "80",
        "BlockDeviceMapping.1.Ebs.Encrypted": "true",
        "BlockDeviceMapping.1.Ebs.DeleteOnTermination": "true",
    }
    assert expected.items() <= request(cloud).items()
    assert not any(name.startswith(("IamInstanceProfile", "KeyName")) for name in request(cloud))
    assert all("trainrig-cluster" in held.tags for held in cloud.resources())


def test_aws_without_a_default_vpc_gets_a_network_that_serves_every_zone(cloud):
    cloud.configure(default_vpc=False, visibility_delay=0.5)
    cloud.fail("lost_reply", "CreateSubnet", times=1)
    plan = planned("aws")
    assert any("VPC" in line for line in plan.creates)
    cloud.fail("no_capacity", times=1)
    cluster = launch(plan)
    kinds = ["disk", "firewall", "gateway", "machine", "network", "role", "schedule", "subnet", "subnet"]
    assert [held.kind for held in cloud.resources()] == kinds
    teardown(cluster, quiet)
    assert_nothing_left(cloud)


@pytest.mark.parametrize(
    ("machines", "expected"),
    [
        ({}, {"SpotStrategy": "SpotAsPriceGo", "SystemDisk.Category": "cloud_essd"}),
        ({"max_price": 0.6789}, {"SpotStrategy": "SpotWithPriceLimit", "SpotPriceLimit": "0.678"}),
        ({"spot": False}, {"SpotStrategy": None, "InstanceChargeType": "PostPaid"}),
        ({"type": "gn5-c4g1.xlarge", "regions": ["ap-northeast-1"]}, {"SystemDisk.Category": "cloud_ssd"}),
    ],
)
def test_an_alibaba_instance_gets_a_market_and_disk_that_fit(cloud, machines, expected):
    up("alibaba", **machines)
    assert {name: request(cloud).get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("machines", "scheduling"),
    [({}, {"spot": True}), ({"preemptible": True}, {"preemptible": True}), ({"spot": False}, None)],
)
def test_a_tpu_gets_its_market_and_runtime(cloud, machines, scheduling):
    cluster = up("tpu", type="v6e-16", zones=["us-east5-a"], **machines)
    node = request(cloud)["body"]
    assert (node.get("schedulingConfig"), node["runtimeVersion"]) == (scheduling, "v2-alpha-tpuv6e")
    assert len(cluster.hosts) == cluster.offer.hosts_per_machine == 4
    assert "PRIVATE KEY" not in str(node)


def test_a_queued_tpus_lifetime_starts_with_the_machine_and_takes_the_request_with_it(cloud):
    cloud.fail("no_capacity")

    def wait_a_while(line):
        if "WAITING_FOR_RESOURCES" in line:
            cloud.configure(clock_ahead=1800)
            cloud.heal()

    cluster = up("tpu", wait_a_while, queued=True, limits={"lifetime": "1h"})
    assert cluster.deadline == pytest.approx(time.time() + 1800 + 3600, abs=30)
    assert cloud.machines()[0].details["deadline"] == pytest.approx(cluster.deadline, abs=1)
    cloud.configure(clock_ahead=5500)
    eventually(lambda: {held.kind for held in cloud.resources()} == {"firewall"})


def test_a_queued_request_expires_and_is_deleted(cloud):
    cloud.fail("no_capacity")
    with pytest.raises(OutOfCapacity, match="expired"):
        up("tpu", queued=True, queue_timeout="1s", zones=["us-west4-a"])
    assert_nothing_left(cloud)


@on_clouds
def test_a_company_account_is_used_as_it_is(cloud, provider, monkeypatch):
    monkeypatch.setattr(StandIn, "locate", lambda stand_in, host: host)
    ssh = {"private": True, "jump": "me@bastion"}
    plan = planned(provider, ssh=ssh, role="trainer", tags={"cost-centre": "ml-42"}, **COMPANY[provider])
    before = cloud.resources(given=True)
    cloud.configure(user_lacks=["iam:CreateRole"])
    assert "trainer" in plan.identity

    cluster = launch(plan)

    (host,), (machine,) = cluster.hosts, cloud.machines()
    assert host.address == host.private_address and host.address.startswith("10.")
    assert host.jump == "me@bastion" and machine.tags["cost-centre"] == "ml-42"
    assert [call.launch for call in cloud.calls() if call.mutating and call.status == 200] == [True]
    named = [
        "trainer",
        COMPANY[provider]["subnet"],
        *COMPANY[provider]["security_groups"],
        COMPANY[provider]["image"],
    ]
    assert all(f"{name}'" in str(request(cloud)) for name in named)
    no_address = {
        "aws": request(cloud).get("NetworkInterface.1.AssociatePublicIpAddress") == "false",
        "alibaba": request(cloud).get("InternetMaxBandwidthOut") == "0",
        "tpu": "enableExternalIps" not in str(request(cloud)),
    }
    assert no_address[provider] and ssh_sources(cloud) == []
    teardown(cluster, quiet)
    assert cloud.resources(given=True) == before


@on_clouds
def test_a_subnet_that_does_not_exist_is_named_before_any_machine(cloud, provider):
    cloud.configure(seeds_accounts=False)
    with pytest.raises(ProvisionError, match="subnet-0abc1234"):
        up(provider, subnet="subnet-0abc1234")
    assert not any(call.mutating for call in cloud.calls())


@pytest.mark.parametrize("provider", ["aws", "alibaba"])
def test_no_secret_but_the_first_host_key_leaves_and_that_one_is_not_kept(cloud, provider):
    cluster = up(provider)
    user_data = base64.b64decode(request(cloud)["UserData"]).decode()
    assert user_data.count("BEGIN OPENSSH PRIVATE KEY") == 1 and cloud.access().key not in user_data
    assert (
        cluster.hosts[0].host_keys == (cluster.serving[0].host_key,)
        and cluster.serving[0].host_key in user_data
    )
    record = (ledger.folder(cluster) / "cluster.json").read_text()
    assert "data_capacity" not in record
    assert "PRIVATE KEY" not in record and cloud.access().key not in record
