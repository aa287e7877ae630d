"""What `doctor` asks of a region: dry runs and vCPU quotas."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trainrig.inventories.schema import Inventory
from trainrig.provision.aws.api import Api
from trainrig.provision.aws.instances import find_image, run_request
from trainrig.provision.aws.network import existing_subnet
from trainrig.provision.errors import AlreadyGone, DryRunPassed, Refused
from trainrig.provision.offers import Offer
from trainrig.provision.provider import Check, Placement

_QUOTAS = {
    ("g", "spot"): "L-3819A6DF",
    ("g", "on-demand"): "L-DB2E81BA",
    ("p", "spot"): "L-7212CCBC",
    ("p5", "spot"): "L-C4BD4855",
    ("p", "on-demand"): "L-417A185B",
    ("standard", "spot"): "L-34B43A08",
    ("standard", "on-demand"): "L-1216C47A",
}


def checks(api: Api, inventory: Inventory, offers: tuple[Offer, ...]) -> list[Check]:
    smallest = {(o.quota, o.market): o for o in sorted(offers, key=lambda offer: -offer.size)}
    quotas = [_quota(api, offer, inventory.machines.count) for offer in smallest.values()]
    return [*_permissions(api, inventory, offers[0]), *quotas]


def _permissions(api: Api, inventory: Inventory, offer: Offer) -> list[Check]:
    machines, region = inventory.machines, offer.region
    subnet = existing_subnet(api, region, offer.zone, machines)
    if subnet is None:
        return [_dry_run(api, region, "ec2:CreateVpc", CidrBlock="10.77.0.0/16")]
    image = find_image(api, offer, machines.image, machines.disk_gb)
    placement = Placement(
        image["ImageId"], subnet["SubnetId"], machines.security_groups, image["RootDeviceName"]
    )
    found = [_dry_run(api, region, "ec2:RunInstances", **run_request(inventory, offer, placement))]
    if not machines.security_groups:
        group = {"GroupName": "trainrig", "Description": "trainrig", "VpcId": subnet["VpcId"]}
        found.append(_dry_run(api, region, "ec2:CreateSecurityGroup", **group))
    return found


def _dry_run(api: Api, region: str, action: str, **parameters: Any) -> Check:
    name = f"{action} in {region}"
    try:
        api.call(region, action, DryRun=True, **parameters)
    except DryRunPassed:
        return Check(name, True, "a dry run is allowed")
    except Refused as error:
        return Check(name, False, error.message, error.remedy)
    return Check(name, False, "the endpoint ignored DryRun", "Check `cloud.endpoint`.")


def _quota(api: Api, offer: Offer, count: int) -> Check:
    code = _QUOTAS[offer.quota, offer.market]
    what = f"{offer.quota.capitalize()} {offer.market} quota"
    name, needed = f"{what} in {offer.region}", offer.size * count
    try:
        reply = api.call(offer.region, "servicequotas:GetServiceQuota", ServiceCode="ec2", QuotaCode=code)
    except Refused as error:
        # Where P5 has no quota of its own, it shares that of the other P types.
        if isinstance(error, AlreadyGone) and offer.quota == "p5":
            return _quota(api, replace(offer, quota="p"), count)
        return Check(name, False, f"cannot be read: {error.message}", error.remedy)
    limit = reply["Quota"]["Value"]
    detail = f"this account's {what} is {limit:g} vCPUs, and the cluster needs {needed}"
    fix = (
        "aws service-quotas request-service-quota-increase --service-code ec2 "
        f"--quota-code {code} --desired-value {needed} --region {offer.region}"
    )
    return Check(name, limit >= needed, detail, "" if limit >= needed else fix)
