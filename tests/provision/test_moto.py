"""The AWS provider against plain moto in this process, so that nothing rests on our own layer alone."""

import os

import boto3
import pytest
from moto import mock_aws

from tests.provision.steps import inventory
from trainrig.provision.aws.provider import Aws
from trainrig.provision.errors import Refused
from trainrig.provision.offers import Offer
from trainrig.provision.provider import Access, LaunchRequest
from trainrig.provision.resources import DELETION_ORDER

TAGS = {"trainrig-owner": "me", "trainrig-cluster": "c1"}


@pytest.fixture
def ec2(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_ENDPOINT_URL")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
    with mock_aws():
        yield boto3.client("ec2", "us-east-2")


def aws(**machines):
    return Aws(inventory("aws", **machines), Access(key="testing"))


def order(image):
    return LaunchRequest(
        offer=Offer("g4dn.xlarge", "us-east-2", "us-east-2a", "spot"),
        prefix="trainrig-c1",
        tags=TAGS,
        authorized_key="",
        allow_from=("203.0.113.7/32",),
        image=image,
        requested_at=0,
        deadline=None,
        create=lambda kind, name, call: call(),
        pause=lambda: None,
    )


def test_a_launch_and_its_removal(ec2):
    provider, wanted = aws(), order(ec2.register_image(Name="ubuntu", RootDeviceName="/dev/sda1")["ImageId"])
    vpcs = ec2.describe_vpcs()["Vpcs"]
    placement = provider.prepare(wanted)
    assert aws().prepare(wanted) == placement
    provider.start(wanted, placement, "trainrig-c1-1-0", "#cloud-config\n")

    (instance,) = ec2.describe_instances()["Reservations"][0]["Instances"]
    assert (instance["InstanceLifecycle"], instance["MetadataOptions"]["HttpTokens"]) == ("spot", "required")
    (group,) = ec2.describe_security_groups(GroupIds=list(placement.firewalls))["SecurityGroups"]
    opened = [(rule["FromPort"], r["CidrIp"]) for rule in group["IpPermissions"] for r in rule["IpRanges"]]
    assert opened == [(22, "203.0.113.7/32")]
    # moto's default VPC has no gateway, so it leads nowhere and the provider makes its own.
    made = sorted(provider.resources("us-east-2", TAGS), key=lambda r: DELETION_ORDER.index(r.kind))
    assert [resource.kind for resource in made] == ["machine", "firewall", "subnet", "gateway", "network"]

    for resource in made:
        provider.delete(resource)
    assert [resource.deleted for resource in provider.resources("us-east-2", TAGS)] == [True]
    assert ec2.describe_vpcs()["Vpcs"] == vpcs


def test_a_missing_image_stops_before_anything_is_made(ec2):
    with pytest.raises(Refused, match="has no image ami-0abc1234"):
        aws().prepare(order("ami-0abc1234"))
    assert aws().resources("us-east-2", TAGS) == []
