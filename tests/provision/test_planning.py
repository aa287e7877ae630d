"""Offers, prices and `doctor`."""

import pytest

from tests.provision.steps import inventory, on_clouds, planned
from trainrig.provision.doctor import doctor
from trainrig.provision.errors import NoOffers, OverLimit, ProvisionError


def failures(provider, **settings):
    return [check for check in doctor(inventory(provider, **settings), rehearse=True) if not check.ok]


def test_offers_are_ranked_by_price_across_types_zones_and_regions(cloud):
    plan = planned("aws", type=["g5.xlarge", "g4dn.xlarge"], regions=["us-east-2", "us-west-2"])
    prices = [offer.price for offer in plan.offers]
    assert prices == sorted(prices) and len(set(prices)) > 4
    assert {offer.region for offer in plan.offers} == {"us-east-2", "us-west-2"}
    best = plan.offers[0]
    assert (best.instance_type, best.currency) == ("g4dn.xlarge", "USD")
    assert plan.worst_case(best) == pytest.approx(4 * (best.on_demand_price + best.disk_price))


@pytest.mark.parametrize(
    ("provider", "gpu", "types"),
    [
        ("aws", "A10G:4", {"g5.12xlarge", "g5.24xlarge"}),
        ("alibaba", "t4:2", {"ecs.gn6i-c24g1.12xlarge"}),
    ],
)
def test_a_gpu_stands_for_every_type_that_has_it(cloud, provider, gpu, types):
    assert {offer.instance_type for offer in planned(provider, gpu=gpu).offers} == types


@pytest.mark.parametrize(
    ("provider", "machines", "advice"),
    [
        ("aws", {"type": "g4dn.xlarg"}, "Did you mean 'g4dn.xlarge'"),
        ("aws", {"type": "g5g.xlarge", "regions": ["us-east-1"]}, "x86-64"),
        ("aws", {"max_price": 0.01}, "Raise `machines.max_price`"),
        ("alibaba", {"type": "ecs.gn5-c8g1.2xlarge"}, "successor is ecs.gn6i-c8g1.2xlarge"),
        ("tpu", {"type": "v5litepod8"}, "Did you mean 'v5litepod-8'"),
        ("tpu", {"max_price": 1}, "price of spot v5litepod-8 in us-central1-a is unknown"),
    ],
)
def test_no_offer_says_why(cloud, provider, machines, advice):
    with pytest.raises(NoOffers, match=advice):
        planned(provider, **machines)


@pytest.mark.parametrize(
    ("provider", "settings", "complaint"),
    [
        ("aws", {"queued": True}, "does not apply"),
        ("aws", {"tags": {"trainrig-owner": "x"}}, "marks ownership"),
        ("aws", {"ssh": {"private": True}}, "allow_from"),
        ("alibaba", {"tags": {"aliyun-team": "x"}}, "not valid"),
        ("alibaba", {"security_groups": ["sg-1"]}, "machines.subnet"),
        ("tpu", {"tags": {"Team": "x"}}, "lower-case"),
        ("tpu", {"count": 2}, "one slice"),
    ],
)
def test_settings_that_a_cloud_cannot_honour_are_refused(cloud, provider, settings, complaint):
    with pytest.raises(ProvisionError, match=complaint):
        planned(provider, **settings)


def test_an_unknown_price_stays_unknown_and_refuses_a_budget(cloud):
    assert planned("tpu").worst_case() is None
    with pytest.raises(OverLimit, match="no offer has a known price"):
        planned("tpu", limits={"budget": 5})
    free = planned("tpu", price=0, limits={"budget": 5})
    assert (free.worst_case(), free.lifetime(free.offers[0])) == (0, 4 * 3600)


def test_a_closed_price_list_or_region_is_a_note(cloud):
    cloud.fail("denied", "GetProducts")
    cloud.fail("denied", "Describe*", where="us-west-2")
    plan = planned("aws", regions=["us-east-2", "us-west-2"])
    assert {(offer.region, offer.on_demand_price) for offer in plan.offers} == {("us-east-2", None)}
    assert "On-demand prices are unknown" in "".join(plan.notes) and "Left out us-west-2" in "".join(
        plan.notes
    )


def test_the_plan_says_what_holds_of_the_limits(cloud):
    alibaba = planned("alibaba", limits={"lifetime": "10m", "idle": "5m"})
    assert "no sooner than 30 minutes" in "".join(alibaba.notes) and "saves nothing" in "".join(alibaba.notes)
    tpu = planned("tpu")
    assert "not guaranteed" in "".join(tpu.notes)
    assert "123456789012-compute@developer.gserviceaccount.com" in tpu.identity


@on_clouds
def test_doctor_passes_a_healthy_account_and_creates_nothing(cloud, provider):
    assert failures(provider) == []
    assert not any(call.mutating for call in cloud.calls())
    cloud.fail("login_expired")
    (check,) = failures(provider)
    assert check.name == "credentials" and check.fix.startswith("Log in with")


def test_doctor_finds_a_g_spot_quota_of_zero(cloud):
    cloud.configure(spot_quota=0)
    (check,) = failures("aws", count=2)
    assert "this account's G spot quota is 0" in check.detail
    assert "--quota-code L-3819A6DF --desired-value 16 --region us-east-2" in check.fix
    assert "spot quota is 0" in failures("alibaba")[0].detail


@pytest.mark.parametrize(
    ("provider", "action", "fix"),
    [
        ("aws", "RunInstances", "ec2:RunInstances"),
        ("alibaba", "CreateVpc", "vpc:CreateVpc"),
        ("tpu", "ListNodes", "docs/tpu.md"),
    ],
)
def test_doctor_names_the_missing_permission(cloud, provider, action, fix):
    cloud.fail("denied", action)
    found = failures(provider)
    assert found and all(fix in check.fix for check in found)


@pytest.mark.parametrize(
    ("provider", "machines", "gigabytes"),
    [
        ("aws", {}, 115),
        ("aws", {"disk_gb": 500}, 526),
        ("alibaba", {}, 97),
        ("alibaba", {"type": "gn5-c4g1.xlarge", "regions": ["ap-northeast-1"]}, 462),
        ("tpu", {}, 97),
    ],
)
def test_an_offer_says_how_much_data_its_larger_disk_holds(cloud, provider, machines, gigabytes):
    assert planned(provider, **machines).offers[0].data_capacity // 10**9 == gigabytes
