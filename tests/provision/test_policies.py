"""The documented policies: the docs show them, the stand-ins enforce them, and errors name what lacks."""

import pytest

from scripts.policy_docs import DOCS, current_page
from tests.provision.steps import assert_nothing_left, inventory, on_clouds, quiet, up
from tests.support.policies import all_but
from trainrig.inventories.grants import MACHINE, USER
from trainrig.provision.aws.api import Api, tag_specifications
from trainrig.provision.baking import bake
from trainrig.provision.cleanup import survey
from trainrig.provision.doctor import doctor
from trainrig.provision.errors import Denied, NoOffers, ProvisionError
from trainrig.provision.teardown import teardown

PASS_ROLE = {"aws": "iam:PassRole", "alibaba": "ram:PassRole", "tpu": "iam.serviceAccounts.actAs"}
TAG_OR_RULE = {"aws": "ec2:CreateTags", "alibaba": "vpc:TagResources", "tpu": "compute.networks.updatePolicy"}


@on_clouds
def test_the_docs_show_the_policies(provider):
    assert (DOCS / f"{provider}.md").read_text() == current_page(provider), (
        "run: python -m scripts.policy_docs"
    )


def test_the_node_asks_for_the_documented_role():
    (grant,) = (grant for grant in MACHINE["tpu"] if grant.name == "Deadline")
    program = (DOCS.parent / "images/onhost/delete_node.py").read_text()
    assert all(word in program for word in (*grant.actions, grant.role))


@pytest.mark.parametrize(
    ("provider", "added", "machines"),
    [
        pytest.param("aws", ["OwnRole", "Schedule"], {}, marks=pytest.mark.chaos),
        ("aws", ["OwnRole", "Schedule", "OwnBucket"], {"bucket": True}),
        pytest.param(
            "aws",
            ["OwnRole", "Schedule", "OwnBucket", "ShareBucket"],
            {"bucket": True, "role": "trainer"},
            marks=pytest.mark.chaos,
        ),
        pytest.param("alibaba", [], {}, marks=pytest.mark.chaos),
        ("alibaba", ["OwnRole", "OwnBucket"], {"bucket": True}),
        pytest.param(
            "alibaba",
            ["PassRole", "OwnBucket", "ShareBucket"],
            {"bucket": True, "role": "trainer"},
            marks=pytest.mark.chaos,
        ),
        ("tpu", ["PassRole", "Firewalls", "OwnRole", "OwnBucket"], {"bucket": True}),
        pytest.param(
            "tpu",
            ["PassRole", "Firewalls", "OwnBucket"],
            {"bucket": True, "role": "trainer"},
            marks=pytest.mark.chaos,
        ),
        pytest.param("tpu", ["PassRole", "Firewalls"], {"queued": True}, marks=pytest.mark.chaos),
        ("tpu", ["PassRole", "Subnet"], {"subnet": "lab", "security_groups": ["mine"]}),
    ],
)
def test_a_launch_needs_no_optional_permission_but_its_own(cloud, provider, added, machines):
    for_doctor = ["Quota"] if provider == "tpu" else []
    cloud.configure(user_lacks=all_but(USER[provider], *added, *for_doctor))
    assert [c for c in doctor(inventory(provider, **machines), rehearse=True) if c.fix or not c.ok] == []
    cloud.configure(user_lacks=all_but(USER[provider], *added))
    cluster = up(provider, **machines)
    assert survey(inventory(provider, **machines), rehearse=True).unsearched == ()
    teardown(cluster, quiet)
    assert_nothing_left(cloud)
    assert cloud.refusals() == []


@pytest.mark.parametrize(
    ("provider", "added"), [("aws", ["Bake", "Network", "OwnRole", "Schedule"]), ("alibaba", ["Bake"])]
)
def test_baking_and_a_network_of_our_own_need_only_their_rows(cloud, provider, added):
    cloud.configure(user_lacks=all_but(USER[provider], *added), default_vpc=False)
    cluster = up(provider)
    bake(cluster, "abc123", quiet)
    teardown(cluster, quiet)
    assert {resource.kind for resource in cloud.resources()} == {"image", "snapshot"}
    assert cloud.refusals() == []


@on_clouds
@pytest.mark.parametrize("actions", [PASS_ROLE, TAG_OR_RULE])
def test_a_refusal_names_the_permission_behind_the_call(cloud, provider, actions):
    cloud.configure(user_lacks=[actions[provider]])
    with pytest.raises(ProvisionError) as raised:
        up(provider, role="trainer")
    assert actions[provider] in raised.value.remedy and f"docs/{provider}.md" in raised.value.remedy
    assert_nothing_left(cloud)


def test_aws_refuses_other_actions_and_other_peoples_resources(cloud):
    api = Api(cloud.access())
    tags = tag_specifications({"team": "theirs"}, "theirs", "security-group")
    made = {"GroupName": "theirs", "Description": "theirs", "TagSpecifications": tags}
    group = api.call("us-east-1", "ec2:CreateSecurityGroup", **made)["GroupId"]
    calls = {
        "ec2:DescribeVolumes": {},
        "ec2:DeleteSecurityGroup": {"GroupId": group},
        "ec2:CreateTags": {"Resources": [group], "Tags": [{"Key": "trainrig-owner", "Value": "me"}]},
    }
    for action, parameters in calls.items():
        with pytest.raises(Denied):
            api.call("us-east-1", action, **parameters)
    assert cloud.refusals() == [("user", action) for action in calls]


def test_a_disk_key_that_is_closed_to_us_is_named_and_not_waited_for(cloud):
    cloud.configure(own_disk_key=True, user_lacks=all_but(USER["aws"]))
    with pytest.raises(NoOffers, match="kms:CreateGrant") as raised:
        up("aws")
    assert type(raised.value) is NoOffers and len(raised.value.refusals) == 1
    cloud.configure(user_lacks=all_but(USER["aws"], "DiskKey"))
    assert up("aws").phase == "up"
