"""VPCs, vSwitches and security groups."""

from __future__ import annotations

from ipaddress import IPv4Network

from trainrig.provision.rehearsal.alibaba import catalogue
from trainrig.provision.rehearsal.alibaba.store import Item, Store, need, numbered
from trainrig.provision.rehearsal.vocabulary import Call, Json
from trainrig.provision.rehearsal.wire import Rejection

_VPCS_PER_REGION = 10


def create_vpc(store: Store, call: Call) -> Json:
    if len(store.all("Vpc", call.region)) >= _VPCS_PER_REGION:
        raise Rejection(400, "QuotaExceeded.Vpc", "VPC quota exceeded.")
    block = call.parameters.get("CidrBlock", "172.16.0.0/12")
    return {"VpcId": store.add("Vpc", call, Status="Pending", CidrBlock=block).id}


def create_vswitch(store: Store, call: Call) -> Json:
    vpc, block, zone = _available_vpc(store, call), IPv4Network(need(call, "CidrBlock")), need(call, "ZoneId")
    if zone not in catalogue.zones(call.region):
        raise Rejection(404, "InvalidZoneId.NotFound", "The specified zone does not exist.")
    if not block.subnet_of(IPv4Network(vpc.fields["CidrBlock"])):
        raise Rejection(400, "InvalidCidrBlock.Malformed", "The block is not within the VPC's.")
    for other in store.all("VSwitch", call.region, VpcId=vpc.id):
        if block.overlaps(IPv4Network(other.fields["CidrBlock"])):
            raise Rejection(400, "InvalidCidrBlock.Overlapped", "The block overlaps another vSwitch.")
    made = store.add("VSwitch", call, Status="Pending", VpcId=vpc.id, ZoneId=zone, CidrBlock=str(block))
    return {"VSwitchId": made.id}


def create_security_group(store: Store, call: Call) -> Json:
    return {"SecurityGroupId": store.add("SecurityGroup", call, VpcId=_available_vpc(store, call).id).id}


def describe_vpcs(store: Store, call: Call) -> Json:
    return store.listing("Vpc", call, "VpcName")


def describe_vswitches(store: Store, call: Call) -> Json:
    return store.listing("VSwitch", call, "VSwitchName", "VpcId", "ZoneId")


def describe_security_groups(store: Store, call: Call) -> Json:
    return store.listing("SecurityGroup", call, "SecurityGroupName", "VpcId")


def describe_security_group_attribute(store: Store, call: Call) -> Json:
    return {"Permissions": {"Permission": store.get("SecurityGroup", call).rules}}


def authorize_security_group(store: Store, call: Call) -> Json:
    group = store.get("SecurityGroup", call)
    group.rules += [rule for rule in _rules(call) if rule not in group.rules]
    return {}


def revoke_security_group(store: Store, call: Call) -> Json:
    group, revoked = store.get("SecurityGroup", call), _rules(call)
    group.rules = [rule for rule in group.rules if rule not in revoked]
    return {}


def delete_security_group(store: Store, call: Call) -> Json:
    group = store.get("SecurityGroup", call)
    for instance in store.all("Instance", call.region):
        if group.id in instance.fields["SecurityGroupIds"]["SecurityGroupId"]:
            raise Rejection(403, "DependencyViolation", "There are still instances in the security group.")
    del store.items[group.id]
    return {}


def delete_vswitch(store: Store, call: Call) -> Json:
    switch = store.get("VSwitch", call)
    if switch.fields["Status"] != "Available":
        raise Rejection(400, "IncorrectVSwitchStatus", "The vSwitch's status does not allow this.")
    if any(i.fields["VpcAttributes"]["VSwitchId"] == switch.id for i in store.all("Instance", call.region)):
        raise Rejection(400, "DependencyViolation", "The vSwitch still has instances.")
    del store.items[switch.id]
    return {}


def delete_vpc(store: Store, call: Call) -> Json:
    vpc = _available_vpc(store, call)
    for noun in ("VSwitch", "SecurityGroup"):
        if store.all(noun, call.region, VpcId=vpc.id):
            raise Rejection(400, f"DependencyViolation.{noun}", f"The VPC still has a {noun}.")
    del store.items[vpc.id]
    return {}


def _available_vpc(store: Store, call: Call) -> Item:
    vpc = store.get("Vpc", call)
    if vpc.fields["Status"] != "Available":
        raise Rejection(400, "IncorrectVpcStatus", "The VPC's status does not allow this.")
    return vpc


def _rules(call: Call) -> list[Json]:
    rules = numbered(call, "Permissions")
    if not rules or any(not {"IpProtocol", "PortRange", "SourceCidrIp"} <= rule.keys() for rule in rules):
        raise Rejection(400, "MissingParameter", "A rule needs a protocol, a port range and a source.")
    if any("/" not in rule["PortRange"] for rule in rules):
        raise Rejection(400, "InvalidPortRange.Malformed", "A port range is written like 22/22.")
    return rules
