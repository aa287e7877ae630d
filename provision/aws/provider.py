"""The provider for EC2."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from trainrig.inventories.schema import Inventory
from trainrig.inventories.vocabulary import Report
from trainrig.provision.aws import (
    buckets,
    catalogue,
    checks,
    endings,
    instances,
    network,
    quotas,
    resources,
    roles,
    schedules,
)
from trainrig.provision.aws.api import Api, tag_specifications
from trainrig.provision.aws.errors import classify_early_end
from trainrig.provision.errors import AlreadyGone, NotYet, Refused
from trainrig.provision.offers import Offer, wanted_regions
from trainrig.provision.provider import (
    Access,
    Account,
    Check,
    Cloud,
    Create,
    LaunchRequest,
    MachineEnd,
    Placement,
    PlanSummary,
    RoleRequest,
    Traits,
)
from trainrig.provision.quota import Quota
from trainrig.provision.resources import Kind, Resource
from trainrig.provision.settings import TagRules, check_tags, refuse_keys
from trainrig.provision.web import clock_offset

_TAGS = TagRules(40, r"(?!aws:).{1,128}", r".{0,256}", "keys of up to 128 characters, not starting with aws:")
# Every region that has opened since March 2019 is opt-in.
_ALWAYS_ENABLED = re.compile(
    r"us-(east|west)-[12]|(ca|eu)-central-1|eu-west-[123]|eu-north-1|sa-east-1"
    r"|ap-south-1|ap-northeast-[123]|ap-southeast-[12]"
)


class Aws(Cloud):
    traits = Traits(user="ubuntu", takes_bids=True, presets_host_key=True, loads_images_lazily=True)

    def __init__(self, inventory: Inventory, access: Access) -> None:
        refuse_keys(inventory, "preemptible", "queued")
        check_tags(inventory, _TAGS)
        self._inventory = inventory
        self._machines = inventory.machines
        self._api = Api.shared(access)
        self._network = network.Network(self._api, inventory.machines)

    def account(self) -> Account:
        reply = self._api.call(self._home_region(), "sts:GetCallerIdentity")
        # A role's session name can change with each login.
        principal = re.sub(r"(:assumed-role/[^/]+)/.*", r"\1", reply["Arn"])
        return Account(
            reply["Account"], principal, clock_offset(reply["ResponseMetadata"]["HTTPHeaders"].get("date"))
        )

    def regions(self) -> tuple[str, ...]:
        return wanted_regions(self._machines, _region_of, self._api.default_region)

    def all_regions(self) -> tuple[str, ...]:
        return tuple(
            r["RegionName"] for r in self._api.call(self._home_region(), "ec2:DescribeRegions")["Regions"]
        )

    def _home_region(self) -> str:
        """For questions about the account, which a region that it has not enabled refuses to answer."""
        return next(filter(_ALWAYS_ENABLED.fullmatch, self.regions()), self.regions()[0])

    def offers(self, region: str, note: Report) -> list[Offer]:
        if groups := self._machines.security_groups:
            self._api.call(region, "ec2:DescribeSecurityGroups", GroupIds=list(groups))
        return catalogue.offers(self._api, region, self._machines, note)

    def spot_prices(self, offer: Offer, start: float, end: float) -> list[tuple[float, float]]:
        return catalogue.price_history(self._api, offer, start, end)

    def summary(self, offer: Offer) -> PlanSummary:
        machines = self._machines
        creates = [f"{machines.count} instance(s), each with an encrypted {machines.disk_gb} GB disk"]
        creates.append("a schedule and its role, which end a hung machine at the deadline, if you may")
        notes = []
        if machines.security_groups:
            notes.append(
                "Your security groups decide who reaches SSH, and must let the hosts reach each other."
            )
        else:
            creates.append("a security group")
            if not network.existing_subnet(self._api, offer.region, offer.zone, machines):
                creates.append("a VPC with a subnet and an internet gateway")
        return PlanSummary(
            tuple(creates), f"instance profile {machines.role}" if machines.role else "none", tuple(notes)
        )

    def prepare(self, request: LaunchRequest) -> Placement:
        image = instances.find_image(self._api, request.offer, request.image, self._machines.disk_gb)
        subnet, groups = self._network.place(request)
        return Placement(image["ImageId"], subnet, groups, image["RootDeviceName"])

    def start(self, request: LaunchRequest, placement: Placement, name: str, user_data: str) -> None:
        def run() -> str:
            return instances.run_instance(self._api, self._inventory, request, placement, name, user_data)

        try:
            request.create("machine", name, run)
        except AlreadyGone as error:
            # A new group or subnet takes a moment to be known everywhere.
            raise NotYet(error.message) from error
        except Refused as error:
            if request.own_role and "Invalid IAM Instance Profile" in error.message:  # So does a new role.
                raise NotYet(error.message) from error
            raise

    def launch_failure(self, resource: Resource) -> Refused | None:
        failure = super().launch_failure(resource)
        return failure and classify_early_end(resource.reason, failure.message)

    def resources(self, region: str, tags: Mapping[str, str | None]) -> list[Resource]:
        return resources.list_resources(self._api, region, tags)

    def machine_end(self, offer: Offer, machine_id: str, started: float, now: float) -> MachineEnd | None:
        return endings.machine_end(self._api, offer, machine_id, started, now)

    def delete(self, resource: Resource) -> None:
        if resource.kind == "role":
            roles.delete(self._api, self._home_region(), resource.name)
        elif resource.kind == "bucket":
            self._api.call(resource.region, "s3:DeleteBucket", Bucket=resource.name)
        elif resource.kind == "schedule":
            self._api.call(resource.region, "scheduler:DeleteSchedule", Name=resource.name)
        else:
            resources.delete(self._api, resource)

    def create_bucket(self, name: str, region: str, tags: Mapping[str, str], create: Create) -> None:
        buckets.create(self._api, name, region, tags, create)

    def create_role(self, request: RoleRequest) -> str:
        return roles.create(self._api, self._home_region(), request)

    def share_bucket(self, bucket: str, region: str, role: str, request: RoleRequest) -> None:
        if role != request.name:
            buckets.share(self._api, bucket, region, role)

    def schedule_end(self, name: str, machine: Resource, at: float, role: str, create: Create) -> None:
        schedules.put(self._api, name, machine, at, role, create)

    def optional_resources(
        self, kind: Kind, regions: Iterable[str], tags: Mapping[str, str | None]
    ) -> list[Resource]:
        if kind == "schedule":
            return [each for region in regions for each in schedules.listing(self._api, region, tags)]
        listings = {"role": roles.listing, "bucket": buckets.listing}
        return listings[kind](self._api, self._home_region(), tags) if kind in listings else []

    def set_ssh_ingress(self, firewall: Resource, networks: tuple[str, ...]) -> bool:
        return network.set_ssh_ingress(self._api, firewall.region, firewall.id, networks)

    def checks(self, offers: tuple[Offer, ...]) -> list[Check]:
        return checks.checks(self._api, self._inventory, offers[0])

    def quotas(self, offers: tuple[Offer, ...]) -> list[Quota]:
        return quotas.read(self._api, offers)

    def has_spot_role(self, region: str) -> bool:
        return quotas.has_spot_role(self._api, region)

    def create_spot_role(self, region: str) -> None:
        quotas.create_spot_role(self._api, region)

    def bake(self, machine: Resource, name: str, tags: Mapping[str, str]) -> str:
        reply = self._api.call(
            machine.region,
            "ec2:CreateImage",
            InstanceId=machine.id,
            Name=name,
            NoReboot=True,
            TagSpecifications=tag_specifications(tags, name, "image", "snapshot"),
        )
        return str(reply["ImageId"])

    def images(self, region: str, tags: Mapping[str, str | None]) -> list[Resource]:
        return resources.images(self._api, region, tags)


def _region_of(zone: str) -> str:
    return re.sub(r"(\d)(-.*|[a-z])$", r"\1", zone)
