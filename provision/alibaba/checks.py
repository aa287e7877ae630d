"""What `doctor` asks of a region: a dry run, listings and GPU quotas."""

from __future__ import annotations

from trainrig.inventories.schema import Machines
from trainrig.provision.alibaba import resources
from trainrig.provision.alibaba.api import Api, items
from trainrig.provision.errors import DryRunPassed, Refused
from trainrig.provision.offers import Offer
from trainrig.provision.provider import Check
from trainrig.provision.resources import OWNER_TAG


def checks(api: Api, machines: Machines, offers: tuple[Offer, ...]) -> list[Check]:
    region = offers[0].region
    resources.list_resources(api, region, {OWNER_TAG: None})
    body = api.call(region, "ecs:DescribeAccountAttributes")
    attributes = {
        item["AttributeName"]: values[0].get("Value")
        for item in items(body, "AccountAttributeItems", "AccountAttributeItem")
        if (values := items(item, "AttributeValues", "ValueItem"))
    }
    smallest = {(offer.quota, offer.market): offer for offer in sorted(offers, key=lambda offer: -offer.size)}
    found = [] if machines.subnet else [_may_create_network(api, region)]
    found += [_quota(api, offer, machines.count) for offer in smallest.values()]
    if region.startswith("cn-") and region != "cn-hongkong":
        registered = attributes.get("real-name-authentication") == "true"
        fix = "" if registered else "Complete it in Account Center, or use a region outside mainland China."
        found.append(
            Check(
                f"real-name registration for {region}", registered, "done" if registered else "missing", fix
            )
        )
    return found


def _may_create_network(api: Api, region: str) -> Check:
    name = f"vpc:CreateVpc in {region}"
    try:
        api.call(region, "vpc:CreateVpc", CidrBlock="10.77.0.0/16", DryRun=True)
    except DryRunPassed:
        return Check(name, True, "a dry run is allowed")
    except Refused as error:
        return Check(name, False, error.message, error.remedy)
    return Check(name, False, "the endpoint ignored DryRun", "Check `cloud.endpoint`.")


def _quota(api: Api, offer: Offer, count: int) -> Check:
    """GPU types draw on a quota of cards for each family, and not on the account's vCPUs."""
    code = f"q_ecs_{offer.quota}_{'spot' if offer.market == 'spot' else 'postpay'}_g"
    what, needed = f"{offer.quota} {offer.market} quota", offer.size * count
    name = f"{what} in {offer.region}"
    place = {"Dimensions.1.Key": "regionId", "Dimensions.1.Value": offer.region}
    try:
        reply = api.call_plain(
            offer.region, "quotas:ListProductQuotas", ProductCode="ecs-spec", QuotaActionCode=code, **place
        )
    except Refused as error:
        return Check(name, False, f"cannot be read: {error.message}", error.remedy)
    if not (quotas := items(reply["body"], "Quotas")):
        return Check(name, False, f"the account does not report {code}", "Look it up in Quota Center.")
    limit = quotas[0].get("TotalQuota", 0)
    free = limit - quotas[0].get("TotalUsage", 0)
    detail = f"this account's {what} is {limit:g} GPUs with {free:g} free, and the cluster needs {needed}"
    return Check(name, free >= needed, detail, "" if free >= needed else f"Raise {code} in Quota Center.")
