"""One region's moto backend: what it starts with, what it holds, and what stands in a deletion's way."""

from __future__ import annotations

from typing import Any

from moto.ec2.models import ec2_backends
from moto.ec2.models.amis import Ami
from moto.ec2.models.instance_types import INSTANCE_TYPE_OFFERINGS
from moto.ec2.utils import random_ami_id

from trainrig.inventories.permissions import aws_partition
from trainrig.provision.rehearsal.vocabulary import AccountResource, Json
from trainrig.provision.rehearsal.wire import Rejection

_DEEP_LEARNING = "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) 20260101"
_UBUNTU = "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-amd64-server-20260101"
_CANONICAL = {"aws": "099720109477", "aws-cn": "837727238323", "aws-us-gov": "513442679011"}
# Each opt-in region has its own publisher of the Deep Learning images.
_OPT_IN_OWNERS = {"af-south-1": "380973545650", "ap-east-1": "452469860969", "eu-south-1": "771282176748"}


class Region:
    def __init__(self, account: str, name: str, default_vpc: bool) -> None:
        self.name = name
        self.moto: Any = ec2_backends[account][name]
        self._given: set[str] = set()
        self._company_vpc: str | None = None
        self.disk_sizes: dict[str, int] = {}
        self.image_sizes: dict[str, int] = {}
        self._add_image(random_ami_id(), _DEEP_LEARNING, _OPT_IN_OWNERS.get(name, "898082745236"), "amazon")
        self._add_image(random_ami_id(), _UBUNTU, _CANONICAL[aws_partition(name)])
        self._offer_types()
        if default_vpc:
            self._add_gateway(self.moto.default_vpc.id)
        else:
            for subnet in self.moto.describe_subnets():
                self.moto.delete_subnet(subnet.id)
            self.moto.delete_vpc(self.moto.default_vpc.id)
        self._given = {resource.id for resource in self.all_resources()}

    def zones_of(self, machine_type: str) -> list[str]:
        wanted = {"instance-type": [machine_type]}
        return [
            o["Location"] for o in self.moto.describe_instance_type_offerings("availability-zone", wanted)
        ]

    def instances(self) -> list[Any]:
        return [instance for instance in self.moto.all_instances() if instance.state != "terminated"]

    def groups(self) -> list[Any]:
        """Apart from the one that lives and dies with each VPC."""
        return [group for group in self.moto.describe_security_groups() if group.name != "default"]

    def correct_defaults(self) -> None:
        """moto takes the first subnet of a zone for its default one, whichever VPC it is in."""
        for subnet in self.moto.describe_subnets():
            subnet.default_for_az = subnet.map_public_ip_on_launch = subnet.vpc_id == self.moto.default_vpc.id

    def check_dependencies(self, action: str, parameters: Json) -> None:
        nics = [nic for instance in self.instances() for nic in instance.nics.values()]
        vpc = parameters.get("VpcId")
        if action == "DeleteSecurityGroup":
            blocked = any(group.id == parameters["GroupId"] for nic in nics for group in nic.group_set)
        elif action == "DeleteSubnet":
            blocked = any(nic.subnet.id == parameters["SubnetId"] for nic in nics)
        elif action == "DetachInternetGateway":
            blocked = any(nic.public_ip and nic.subnet.vpc_id == vpc for nic in nics)
        elif action == "DeleteVpc":
            attached = any(g.vpc and g.vpc.id == vpc for g in self.moto.internet_gateways.values())
            blocked = attached or any(group.vpc_id == vpc for group in self.groups())
        else:
            return
        if blocked:
            raise Rejection(
                400, "DependencyViolation", "The resource has dependencies and cannot be deleted."
            )

    def all_resources(self) -> list[AccountResource]:
        moto = self.moto
        by_kind = {
            "machine": self.instances(),
            "disk": moto.volumes.values(),
            "firewall": self.groups(),
            "subnet": moto.describe_subnets(),
            "gateway": moto.internet_gateways.values(),
            "network": moto.vpcs.values(),
            "image": moto.amis.values(),
            "snapshot": moto.snapshots.values(),
        }
        return [
            AccountResource(
                "aws",
                kind,
                each.id,
                self.name,
                dict(moto.tags.get(each.id, {})),
                _details(kind, each),
                each.id in self._given,
            )
            for kind, things in by_kind.items()
            for each in things
        ]

    def seed_account(self, machines: Json) -> None:
        """moto chooses ids itself, so each thing is made and then renamed."""
        moto, before = self.moto, {resource.id for resource in self.all_resources()}
        if (image := machines["image"]) and image not in before and image not in moto.deleted_amis:
            self._add_image(image, image, moto.account_id)
        if (name := machines["subnet"]) and name not in before:
            zone = next((z for z in machines["zones"] if z.startswith(self.name)), f"{self.name}a")
            block = f"10.1.{len(moto.describe_subnets()) % 256}.0/24"
            subnet = moto.create_subnet(self._company(), block, availability_zone=zone)
            moto.subnets[zone][name] = moto.subnets[zone].pop(subnet.id)
            subnet.id = name
        for name in set(machines["security_groups"]) - before:
            vpc = moto.get_subnet(machines["subnet"]).vpc_id if machines["subnet"] else moto.default_vpc.id
            if vpc in moto.vpcs:
                group = moto.create_security_group(name, "Named by an inventory", vpc_id=vpc)
                moto.groups[vpc][name] = moto.groups[vpc].pop(group.id)
                group.id = group.group_id = name
        self._given |= {resource.id for resource in self.all_resources()} - before

    def _offer_types(self) -> None:
        """moto knows no offerings in China and GovCloud, which get those of one zone elsewhere."""
        known = INSTANCE_TYPE_OFFERINGS["availability-zone"]
        if not known.get(self.name):
            usual = [each for each in known["us-east-1"] if each["Location"] == "us-east-1a"]
            known[self.name] = [{**each, "Location": f"{self.name}a"} for each in usual]

    def _company(self) -> str:
        if self._company_vpc is None:
            self._company_vpc = str(self.moto.create_vpc("10.1.0.0/16").id)
            self._add_gateway(self._company_vpc)
        return self._company_vpc

    def _add_gateway(self, vpc: str) -> None:
        self.moto.attach_internet_gateway(self.moto.create_internet_gateway().id, vpc)

    def _add_image(self, image: str, name: str, owner: str, alias: str | None = None) -> None:
        self.moto.amis[image] = Ami(
            self.moto,
            image,
            name=name,
            owner_id=owner,
            owner_alias=alias,
            public=owner != self.moto.account_id,
            architecture="x86_64",
            virtualization_type="hvm",
            root_device_type="ebs",
            region_name=f"{self.name}a",
        )


def _details(kind: str, thing: Any) -> Json:
    if kind == "machine":
        return {"state": thing.state, "zone": thing.availability_zone, "type": thing.instance_type}
    if kind == "firewall":
        rules = [rule for rule in thing.ingress_rules if rule.ip_range]
        return {"ssh_from": sorted(rule.ip_range["CidrIp"] for rule in rules if _admits_ssh(rule))}
    return {}


def _admits_ssh(rule: Any) -> bool:
    return str(rule.ip_protocol) == "-1" or int(rule.from_port) <= 22 <= int(rule.to_port)
