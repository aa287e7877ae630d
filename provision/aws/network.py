"""Where machines plug in: the user's subnet, the default VPC, or a network of the cluster's own."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from trainrig.inventories.schema import Machines
from trainrig.provision.aws.api import LABEL_TAG, Api, Json, filters, tag_filters, tag_specifications
from trainrig.provision.errors import AlreadyExists, AlreadyGone, NotYet, Refused
from trainrig.provision.provider import LaunchRequest
from trainrig.provision.resources import Kind

_CREATE: dict[Kind, tuple[str, str, str]] = {
    "network": ("Vpc", "vpc", "VpcId"),
    "gateway": ("InternetGateway", "internet-gateway", "InternetGatewayId"),
    "subnet": ("Subnet", "subnet", "SubnetId"),
    "firewall": ("SecurityGroup", "security-group", "GroupId"),
}


def existing_subnet(api: Api, region: str, zone: str, machines: Machines) -> Json | None:
    """The user's, or the zone's default one if it still leads to the internet."""
    if machines.subnet:
        named: Json = api.call(region, "ec2:DescribeSubnets", SubnetIds=[machines.subnet])["Subnets"][0]
        return named
    wanted = filters(default_for_az="true", availability_zone=zone)
    subnets: list[Json] = api.pages(region, "ec2:DescribeSubnets", "Subnets", Filters=wanted)
    return next((subnet for subnet in subnets if _gateways_of(api, region, subnet["VpcId"])), None)


def set_ssh_ingress(api: Api, region: str, group: str, networks: tuple[str, ...]) -> bool:
    """New rules go in before old ones come out."""
    rules = api.call(region, "ec2:DescribeSecurityGroups", GroupIds=[group])["SecurityGroups"][0][
        "IpPermissions"
    ]
    present = {
        each["CidrIp"] for rule in rules if rule.get("FromPort") == 22 for each in rule.get("IpRanges", [])
    }
    for network in sorted(set(networks) - present):
        with suppress(AlreadyExists):
            api.call(
                region, "ec2:AuthorizeSecurityGroupIngress", GroupId=group, IpPermissions=[_ssh(network)]
            )
    for network in sorted(present - set(networks)):
        with suppress(AlreadyGone):
            api.call(region, "ec2:RevokeSecurityGroupIngress", GroupId=group, IpPermissions=[_ssh(network)])
    return present != set(networks)


class Network:
    """Remembers what it has made, because EC2 may not list that yet and takes no token for it."""

    def __init__(self, api: Api, machines: Machines) -> None:
        self._api = api
        self._machines = machines
        self._made: dict[tuple[str, str], str] = {}

    def place(self, request: LaunchRequest) -> tuple[str, tuple[str, ...]]:
        """A subnet in the offer's zone, and the security groups."""
        subnet = existing_subnet(self._api, request.offer.region, request.offer.zone, self._machines)
        if groups := self._machines.security_groups:
            if subnet is None:
                raise Refused(
                    f"{request.offer.zone} has no default subnet.", "Name one as `machines.subnet`."
                )
            return subnet["SubnetId"], groups
        try:
            vpc, subnet_id = (subnet["VpcId"], subnet["SubnetId"]) if subnet else self._own_network(request)
            return subnet_id, (self._group(request, vpc),)
        except (AlreadyGone, AlreadyExists) as error:
            raise NotYet(error.message) from error

    def _own_network(self, request: LaunchRequest) -> tuple[str, str]:
        region, zone = request.offer.region, request.offer.zone
        vpc = self._ensure(request, "network", request.prefix, CidrBlock="10.77.0.0/16")
        if attached := _gateways_of(self._api, region, vpc):
            gateway = attached[0]["InternetGatewayId"]
        else:
            gateway = self._ensure(request, "gateway", f"{request.prefix}-{vpc}-gateway")
            with suppress(AlreadyExists):
                self._api.call(region, "ec2:AttachInternetGateway", InternetGatewayId=gateway, VpcId=vpc)
        tables = self._api.pages(
            region, "ec2:DescribeRouteTables", "RouteTables", Filters=filters(vpc_id=vpc)
        )
        if not tables:
            raise NotYet(f"The route table of {vpc} is not listed yet.")
        with suppress(AlreadyExists):
            self._api.call(
                region,
                "ec2:CreateRoute",
                RouteTableId=tables[0]["RouteTableId"],
                DestinationCidrBlock="0.0.0.0/0",
                GatewayId=gateway,
            )
        block = f"10.77.{(ord(zone[-1]) - ord('a')) % 32 * 8}.0/21"
        name = f"{request.prefix}-{vpc}-{zone}"
        return vpc, self._ensure(request, "subnet", name, VpcId=vpc, AvailabilityZone=zone, CidrBlock=block)

    def _group(self, request: LaunchRequest, vpc: str) -> str:
        name = f"{request.prefix}-{vpc}"
        group = self._ensure(request, "firewall", name, GroupName=name, Description="trainrig", VpcId=vpc)
        peers = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}
        with suppress(AlreadyExists):
            self._api.call(
                request.offer.region,
                "ec2:AuthorizeSecurityGroupIngress",
                GroupId=group,
                IpPermissions=[peers],
            )
        set_ssh_ingress(self._api, request.offer.region, group, request.allow_from)
        return group

    def _ensure(self, request: LaunchRequest, kind: Kind, name: str, **parameters: Any) -> str:
        noun, resource_type, id_key = _CREATE[kind]
        region = request.offer.region

        def create() -> str:
            tags = tag_specifications(request.tags, name, resource_type)
            reply = self._api.call(region, f"ec2:Create{noun}", TagSpecifications=tags, **parameters)
            return str(reply.get(noun, reply)[id_key])

        if (region, name) not in self._made:
            wanted = tag_filters({LABEL_TAG: name})
            listed = self._api.pages(region, f"ec2:Describe{noun}s", f"{noun}s", Filters=wanted)
            self._made[region, name] = listed[0][id_key] if listed else request.create(kind, name, create)
        return self._made[region, name]


def _gateways_of(api: Api, region: str, vpc: str) -> list[Json]:
    attached = [{"Name": "attachment.vpc-id", "Values": [vpc]}]
    return api.pages(region, "ec2:DescribeInternetGateways", "InternetGateways", Filters=attached)


def _ssh(network: str) -> Json:
    return {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": network}]}
