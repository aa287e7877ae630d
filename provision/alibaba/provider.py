"""The provider for ECS."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from trainrig.inventories.schema import Inventory
from trainrig.inventories.vocabulary import Report
from trainrig.provision.alibaba import (
    buckets,
    catalogue,
    checks,
    instances,
    network,
    quotas,
    resources,
    roles,
)
from trainrig.provision.alibaba.api import Api, items, tag_list
from trainrig.provision.alibaba.errors import classify_lock
from trainrig.provision.errors import NotYet, ProvisionError, Refused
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

_TEXT = r"(?!aliyun|acs:)(?!.*https?://).{%d,128}"
_TAGS = TagRules(15, _TEXT % 1, _TEXT % 0, "up to 128 characters, with no URL and no leading aliyun or acs:")


class Alibaba(Cloud):
    traits = Traits(user="root", takes_bids=True, presets_host_key=True, deadline_step=60)

    def __init__(self, inventory: Inventory, access: Access) -> None:
        refuse_keys(inventory, "preemptible", "queued")
        check_tags(inventory, _TAGS)
        if inventory.machines.security_groups and not inventory.machines.subnet:
            raise ProvisionError(
                "Security groups belong to one VPC.", "Name its vSwitch as `machines.subnet`."
            )
        self._inventory = inventory
        self._machines = inventory.machines
        self._api = Api.shared(access)

    def account(self) -> Account:
        reply = self._api.call_plain(self.regions()[0], "sts:GetCallerIdentity")
        principal = re.sub(r"(:assumed-role/[^/]+)/.*", r"\1", reply["body"]["Arn"])
        return Account(reply["body"]["AccountId"], principal, clock_offset(reply["headers"].get("date")))

    def regions(self) -> tuple[str, ...]:
        default = os.environ.get("ALIBABA_CLOUD_REGION_ID") or "ap-southeast-1"
        return wanted_regions(self._machines, lambda zone: re.sub(r"(-|(?<=\d))[a-z]$", "", zone), default)

    def all_regions(self) -> tuple[str, ...]:
        body = self._api.call(self.regions()[0], "ecs:DescribeRegions")
        return tuple(region["RegionId"] for region in items(body, "Regions", "Region"))

    def offers(self, region: str, note: Report) -> list[Offer]:
        return catalogue.offers(self._api, region, self._machines, note, self._inventory.is_controller)

    def spot_prices(self, offer: Offer, start: float, end: float) -> list[tuple[float, float]]:
        return catalogue.price_history(self._api, offer, start, end)

    def summary(self, offer: Offer) -> PlanSummary:
        machines, limits = self._machines, self._inventory.limits
        creates = [f"{machines.count} instance(s), each with a {machines.disk_gb} GB disk"]
        creates += [] if machines.security_groups else ["a security group"]
        creates += [] if machines.subnet else ["a VPC with a vSwitch"]
        notes, may_release_itself = [], self._inventory.wants_own_bucket
        unless = " unless `machines.role` has ecs:DeleteInstance" if machines.role else ""
        if limits.lifetime < catalogue.SHORTEST_RENTAL and not may_release_itself:
            notes.append(
                "Alibaba releases a machine no sooner than 30 minutes ahead. It powers off at the deadline"
                f"{unless}, but bills for up to 34 minutes unless `down` runs."
            )
        if limits.idle and not may_release_itself:
            notes.append(
                f"Alibaba bills through a power-off, so `limits.idle` saves nothing here{unless}. "
                "Only the deadline or `down` ends billing."
            )
        if machines.security_groups:
            notes.append(
                "Your security groups decide who reaches SSH, and must let the hosts reach each other."
            )
        return PlanSummary(
            tuple(creates), f"RAM role {machines.role}" if machines.role else "none", tuple(notes)
        )

    def prepare(self, request: LaunchRequest) -> Placement:
        switch, groups = network.place(self._api, request, self._machines)
        image = request.image or catalogue.find_image(self._api, request.offer, self._machines.disk_gb)
        return Placement(image, switch, groups)

    def start(self, request: LaunchRequest, placement: Placement, name: str, user_data: str) -> None:
        def run() -> str:
            return instances.run_instance(self._api, self._inventory, request, placement, name, user_data)

        try:
            request.create("machine", name, run)
        except Refused as error:
            if request.own_role and "InvalidRamRole" in error.message:  # ECS learns of a new role late.
                raise NotYet(error.message) from error
            raise

    def launch_failure(self, resource: Resource) -> Refused | None:
        locked = classify_lock(resource.reason, f"The {resource} is locked ({resource.detail}).")
        return locked or super().launch_failure(resource)

    def resources(self, region: str, tags: Mapping[str, str | None]) -> list[Resource]:
        return resources.list_resources(self._api, region, tags)

    def delete(self, resource: Resource) -> None:
        if resource.kind in ("role", "policy"):
            roles.delete(self._api, self.regions()[0], resource)
        elif resource.kind == "bucket":
            self._api.call_oss(resource.region, "oss:DeleteBucket", "DELETE", resource.name)
        else:
            resources.delete(self._api, resource)

    def release_url(self, offer: Offer) -> str:
        return self._api.endpoint or f"https://ecs.{offer.region}.aliyuncs.com"

    def bucket_region(self, region: str) -> str:
        return buckets.region_for(region)

    def create_bucket(self, name: str, region: str, tags: Mapping[str, str], create: Create) -> None:
        buckets.create(self._api, name, region, tags, create)

    def create_role(self, request: RoleRequest) -> str:
        return roles.create(self._api, self.regions()[0], request)

    def share_bucket(self, bucket: str, region: str, role: str, request: RoleRequest) -> None:
        if role != request.name:
            roles.attach(self._api, region, role, request)

    def optional_resources(
        self, kind: Kind, regions: Iterable[str], tags: Mapping[str, str | None]
    ) -> list[Resource]:
        if kind == "bucket":
            return buckets.listing(self._api, self.bucket_region(self.regions()[0]), tags)
        return roles.listing(self._api, self.regions()[0], kind, tags) if kind != "schedule" else []

    def machine_end(self, offer: Offer, machine_id: str, started: float, now: float) -> MachineEnd | None:
        return resources.machine_end(self._api, offer.region, machine_id, started, now)

    def set_ssh_ingress(self, firewall: Resource, networks: tuple[str, ...]) -> bool:
        return network.set_ssh_ingress(self._api, firewall.region, firewall.id, networks)

    def move_deadline(self, machine: Resource, deadline: float, now: float) -> None:
        release = instances.release_time(deadline, now)
        self._api.call(
            machine.region,
            "ecs:ModifyInstanceAutoReleaseTime",
            InstanceId=machine.id,
            AutoReleaseTime=release,
        )

    def checks(self, offers: tuple[Offer, ...]) -> list[Check]:
        return checks.checks(self._api, self._machines, offers)

    def quotas(self, offers: tuple[Offer, ...]) -> list[Quota]:
        return quotas.read(self._api, offers)

    def bake(self, machine: Resource, name: str, tags: Mapping[str, str]) -> str:
        request = {"InstanceId": machine.id, "ImageName": name, "ClientToken": name, "Tag": tag_list(tags)}
        return str(self._api.call(machine.region, "ecs:CreateImage", **request)["ImageId"])

    def images(self, region: str, tags: Mapping[str, str | None]) -> list[Resource]:
        return resources.images(self._api, region, tags)
