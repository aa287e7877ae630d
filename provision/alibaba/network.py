"""Where machines plug in: the user's vSwitch, or a network of the cluster's own."""

from __future__ import annotations

import hashlib
from typing import Any

from trainrig.inventories.schema import Machines
from trainrig.provision.alibaba.api import Api, items, tag_list
from trainrig.provision.alibaba.catalogue import user_switch
from trainrig.provision.errors import AlreadyGone, NotYet
from trainrig.provision.provider import LaunchRequest
from trainrig.provision.resources import Kind


def place(api: Api, request: LaunchRequest, machines: Machines) -> tuple[str, tuple[str, ...]]:
    """A vSwitch in the offer's zone, and the security groups."""
    try:
        if machines.subnet:
            vpc, switch = user_switch(api, request.offer.region, machines.subnet)["VpcId"], machines.subnet
        else:
            vpc, switch = _own_network(api, request)
        return switch, machines.security_groups or (_group(api, request, vpc),)
    except AlreadyGone as error:
        raise NotYet(error.message) from error


def set_ssh_ingress(api: Api, region: str, group: str, networks: tuple[str, ...]) -> bool:
    """New rules go in before old ones come out."""
    body = api.call(region, "ecs:DescribeSecurityGroupAttribute", SecurityGroupId=group, Direction="ingress")
    rules = items(body, "Permissions", "Permission")
    present = {
        rule["SourceCidrIp"]
        for rule in rules
        if rule.get("PortRange") == "22/22" and rule.get("SourceCidrIp")
    }
    changes = {"Authorize": set(networks) - present, "Revoke": present - set(networks)}
    for verb, sources in changes.items():
        if sources:
            ssh = [
                {"IpProtocol": "TCP", "PortRange": "22/22", "SourceCidrIp": each} for each in sorted(sources)
            ]
            api.call(region, f"ecs:{verb}SecurityGroup", SecurityGroupId=group, Permissions=ssh)
    return any(changes.values())


def _own_network(api: Api, request: LaunchRequest) -> tuple[str, str]:
    zone = request.offer.zone
    vpc = _ensure(api, request, "network", "Vpc", request.prefix, CidrBlock="10.77.0.0/16")
    block = f"10.77.{(ord(zone[-1]) - ord('a')) % 32 * 8}.0/21"
    name = f"{request.prefix}-{zone}"
    return vpc, _ensure(api, request, "subnet", "VSwitch", name, VpcId=vpc, ZoneId=zone, CidrBlock=block)


def _ensure(api: Api, request: LaunchRequest, kind: Kind, noun: str, name: str, **parameters: Any) -> str:
    """The token makes a repeat harmless, should the first one not be listed yet."""
    region = request.offer.region
    action = "vpc:DescribeVpcs" if noun == "Vpc" else "vpc:DescribeVSwitches"
    named: dict[str, Any] = {f"{noun}Name": name}
    within = {"VpcId": parameters["VpcId"]} if "VpcId" in parameters else {}
    listed = api.by_page(region, action, noun, **named, **within)
    if listed and listed[0]["Status"] == "Available":
        return str(listed[0][f"{noun}Id"])
    if not listed:
        arguments = {"ClientToken": _token(request, name, *within.values()), **named, **parameters}
        tags = tag_list(request.tags)
        request.create(
            kind, name, lambda: api.call(region, f"vpc:Create{noun}", Tag=tags, **arguments)[f"{noun}Id"]
        )
    raise NotYet(f"The {noun} {name} in {region} is not available yet.")


def _group(api: Api, request: LaunchRequest, vpc: str) -> str:
    """Members of a basic group reach each other without a rule."""
    region = request.offer.region
    named: dict[str, Any] = {"SecurityGroupName": request.prefix, "VpcId": vpc}

    def create() -> str:
        body = api.call(
            region,
            "ecs:CreateSecurityGroup",
            ClientToken=_token(request, request.prefix, vpc),
            SecurityGroupType="normal",
            Tag=tag_list(request.tags),
            **named,
        )
        return str(body["SecurityGroupId"])

    listed = api.by_token(region, "ecs:DescribeSecurityGroups", "SecurityGroup", **named)
    group: str = (
        listed[0]["SecurityGroupId"] if listed else request.create("firewall", request.prefix, create)
    )
    set_ssh_ingress(api, region, group, request.allow_from)
    return group


def _token(request: LaunchRequest, *parts: str) -> str:
    """Holds for one attempt. The cloud answers an old token with its old resource, even a deleted one."""
    return hashlib.sha256(repr((request.offer.region, request.requested_at, parts)).encode()).hexdigest()
