"""The provider for ECS."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from trainrig.inventories.schema import Inventory
from trainrig.inventories.vocabulary import Report
from trainrig.provision.alibaba import catalogue, checks, instances, network, resources
from trainrig.provision.alibaba.api import Api, items, tag_list
from trainrig.provision.alibaba.errors import classify_lock
from trainrig.provision.errors import ProvisionError, Refused
from trainrig.provision.offers import Offer, wanted_regions
from trainrig.provision.provider import (
    Access,
    Account,
    Check,
    Cloud,
    LaunchRequest,
    MachineEnd,
    Placement,
    PlanSummary,
    Traits,
)
from trainrig.provision.resources import Resource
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
        return catalogue.offers(self._api, region, self._machines, note)

    def spot_prices(self, offer: Offer, start: float, end: float) -> list[tuple[float, float]]:
        return catalogue.price_history(self._api, offer, start, end)

    def summary(self, offer: Offer) -> PlanSummary:
        machines, limits = self._machines, self._inventory.limits
        creates = [f"{machines.count} instance(s), each with a {machines.disk_gb} GB disk"]
        creates += [] if machines.security_groups else ["a security group"]
        creates += [] if machines.subnet else ["a VPC with a vSwitch"]
        notes = []
        if limits.lifetime < catalogue.SHORTEST_RENTAL:
            notes.append(
                "Alibaba releases a machine no sooner than 30 minutes ahead. It powers off at the deadline, "
                "but bills for up to 34 minutes unless `down` runs."
            )
        if limits.idle:
            notes.append(
                "Alibaba bills through a power-off, so `limits.idle` saves nothing here. "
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
        return Placement(
            request.image or catalogue.find_image(self._api, request.offer.region), switch, groups
        )

    def start(self, request: LaunchRequest, placement: Placement, name: str, user_data: str) -> None:
        def run() -> str:
            return instances.run_instance(self._api, self._inventory, request, placement, name, user_data)

        request.create("machine", name, run)

    def launch_failure(self, resource: Resource) -> Refused | None:
        locked = classify_lock(resource.reason, f"The {resource} is locked ({resource.detail}).")
        return locked or super().launch_failure(resource)

    def resources(self, region: str, tags: Mapping[str, str | None]) -> list[Resource]:
        return resources.list_resources(self._api, region, tags)

    def delete(self, resource: Resource) -> None:
        resources.delete(self._api, resource)

    def machine_end(self, region: str, machine_id: str, started: float, now: float) -> MachineEnd | None:
        return resources.machine_end(self._api, region, machine_id, started, now)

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

    def bake(self, machine: Resource, name: str, tags: Mapping[str, str]) -> str:
        request = {"InstanceId": machine.id, "ImageName": name, "ClientToken": name, "Tag": tag_list(tags)}
        return str(self._api.call(machine.region, "ecs:CreateImage", **request)["ImageId"])

    def images(self, region: str, tags: Mapping[str, str | None]) -> list[Resource]:
        return resources.images(self._api, region, tags)
