"""The provider for TPU VMs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property

from trainrig.inventories.durations import format_duration
from trainrig.inventories.schema import Inventory
from trainrig.inventories.vocabulary import Report
from trainrig.provision.errors import Denied, NotYet, ProvisionError, Refused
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
from trainrig.provision.resources import OWNER_TAG, Kind, Resource
from trainrig.provision.settings import TagRules, check_tags, refuse_keys
from trainrig.provision.tpu import buckets, catalogue, firewalls, iam, nodes, quotas, resources, vms
from trainrig.provision.tpu.api import Api
from trainrig.provision.tpu.errors import failed_request
from trainrig.provision.web import clock_offset

_TAGS = TagRules(
    59, r"[a-z][a-z0-9_-]{0,62}", r"[a-z0-9_-]{0,63}", "up to 63 lower-case letters, digits, '_' and '-'"
)


class Tpu(Cloud):
    traits = Traits(user=nodes.USER, ignores_power_button=True)

    def __init__(self, inventory: Inventory, access: Access) -> None:
        refuse_keys(inventory, "gpu", "disk_gb")
        check_tags(inventory, _TAGS)
        if inventory.machines.count != 1:
            raise ProvisionError(
                "A TPU cluster is one slice.", "For more hosts, choose a type such as v5litepod-16."
            )
        if inventory.machines.queued and inventory.machines.preemptible:
            raise ProvisionError("Queued resources are spot or on-demand.", "Remove `machines.preemptible`.")
        if inventory.cloud.profile:
            raise ProvisionError(
                "Google Cloud has no profiles.", "Use `cloud.project` in place of `cloud.profile`."
            )
        self._inventory = inventory
        self._machines = inventory.machines
        self._api = Api.shared(access)
        self._default_identity = "the project's default service account"
        self._operations: dict[str, str | None] = {}

    def account(self) -> Account:
        reply = self._api.send("GET", self._api.compute_url, fields="name,defaultServiceAccount")
        self._default_identity = reply.json().get("defaultServiceAccount", self._default_identity)
        principal = getattr(self._api.credentials, "service_account_email", "")
        offset = clock_offset(reply.headers.get("Date"))
        return Account(reply.json()["name"], principal, offset, reply.json().get("defaultServiceAccount"))

    def regions(self) -> tuple[str, ...]:
        return wanted_regions(self._machines, catalogue.region_of, "us-central1")

    def all_regions(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(catalogue.region_of, self._zones)))

    def offers(self, region: str, note: Report) -> list[Offer]:
        if self._inventory.is_controller:
            return vms.offers(self._api, region, self._machines)
        zones = [zone for zone in self._machines.zones or self._zones if catalogue.region_of(zone) == region]
        return catalogue.offers(self._api, zones, self._machines, note)

    def summary(self, offer: Offer) -> PlanSummary:
        machines = self._machines
        identity = machines.role or self._default_identity
        creates = [f"a TPU node with {offer.hosts_per_machine} host(s)"]
        creates += ["a queued resource"] if machines.queued else []
        creates += [] if machines.security_groups else ["three firewall rules"]
        notes = [
            "Google holds no deadline, so it is not guaranteed: the node deletes itself, which works only "
            "if its service account has tpu.nodes.delete. Set-up checks that first."
        ]
        if machines.price is None:
            notes.append("The TPU API has no prices. State one as `machines.price` to see costs.")
        if machines.queued:
            wait = format_duration(machines.queue_timeout)
            notes.append(
                f"The request waits up to {wait} in each zone, and the lifetime starts with the node."
            )
        if machines.security_groups:
            notes.append("Your firewall rules for these network tags decide who reaches SSH.")
        return PlanSummary(tuple(creates), f"service account {identity}, with all API scopes", tuple(notes))

    def prepare(self, request: LaunchRequest) -> Placement:
        network, subnet = f"projects/{self._api.project}/global/networks/default", self._machines.subnet
        if subnet:
            if "/" not in subnet:
                subnet = f"projects/{self._api.project}/regions/{request.offer.region}/subnetworks/{subnet}"
            described = self._api.send(
                "GET", f"{self._api.compute_url.partition('/projects/')[0]}/{subnet}"
            ).json()
            network = "projects/" + described["network"].partition("projects/")[2]
        if not self._machines.security_groups:
            firewalls.ensure(self._api, request, network)
        is_vm = self._inventory.is_controller
        runtime = vms.IMAGE if is_vm else request.image or catalogue.runtime(request.offer.instance_type)
        return Placement(
            runtime, subnet, self._machines.security_groups or (request.prefix,), network=network
        )

    def start(self, request: LaunchRequest, placement: Placement, name: str, user_data: str) -> None:
        if name not in self._operations:
            begin = vms.start if self._inventory.is_controller else nodes.request_node
            try:
                self._operations[name] = begin(
                    self._api, self._inventory, request, placement, name, user_data
                )
            except Refused as error:
                # The TPU API takes a minute to learn of a new service account.
                if request.own_role and request.own_role in error.message:
                    raise NotYet(error.message, error.remedy) from error
                raise
        if operation := self._operations[name]:
            try:
                nodes.await_operation(self._api, request, operation)
            except Refused:
                # It made nothing, so another try needs another request.
                del self._operations[name]
                raise

    def launch_failure(self, resource: Resource) -> Refused | None:
        failure = super().launch_failure(resource)
        return failure and failed_request(resource.reason, failure.message)

    def resources(self, region: str, tags: Mapping[str, str | None]) -> list[Resource]:
        found = firewalls.resources(self._api, tags)
        if self._inventory.is_controller:
            return found + vms.listing(self._api, region, tags)
        with suppress(Denied):  # A login that may not list them has rented no controller.
            found += vms.listing(self._api, region, tags)
        zones = [
            zone
            for zone in dict.fromkeys([*self._machines.zones, *self._zones])
            if catalogue.region_of(zone) == region
        ]
        refusals: list[Denied] = []
        for zone in zones:
            try:
                found += resources.list_resources(self._api, zone, tags)
            except Denied as error:
                refusals.append(error)
                # One zone of several can be closed to a project, and then holds nothing of its own.
                if zone in self._machines.zones or len(refusals) == len(zones):
                    raise
        return found

    def with_host_keys(self, machine: Resource) -> Resource:
        ask = vms.with_host_keys if vms.is_vm(machine.id) else resources.with_host_keys
        return ask(self._api, machine)

    def machine_end(self, offer: Offer, machine_id: str, started: float, now: float) -> MachineEnd | None:
        if vms.is_vm(machine_id):
            return None
        return resources.machine_end(self._api, machine_id, self._machines.queued, started)

    def delete(self, resource: Resource) -> None:
        if resource.kind == "firewall":
            firewalls.delete(self._api, resource.id)
        elif resource.kind == "role":
            iam.delete(self._api, resource)
        elif resource.kind == "bucket":
            self._api.send("DELETE", f"{self._api.buckets_url}/{resource.name}")
        elif vms.is_vm(resource.id):
            self._api.send("DELETE", f"{self._api.compute_url}/{resource.id}")
        else:
            resources.delete(self._api, resource)

    def create_bucket(self, name: str, region: str, tags: Mapping[str, str], create: Create) -> None:
        buckets.create(self._api, name, region, tags, create)

    def create_role(self, request: RoleRequest) -> str:
        return iam.create(self._api, request)

    def share_bucket(self, bucket: str, region: str, role: str, request: RoleRequest) -> None:
        buckets.share(self._api, bucket, role)

    def optional_resources(
        self, kind: Kind, regions: Iterable[str], tags: Mapping[str, str | None]
    ) -> list[Resource]:
        listings = {"role": iam.listing, "bucket": buckets.listing}
        return listings[kind](self._api, tags) if kind in listings else []

    def delete_url(self, offer: Offer, name: str) -> str:
        if self._inventory.is_controller:
            return f"{self._api.compute_url}/{vms.resource_id(offer.zone, name)}"
        zone = f"{self._api.tpu_url}/{self._api.zone_path(offer.zone)}"
        return (
            f"{zone}/queuedResources/{name}?force=true" if self._machines.queued else f"{zone}/nodes/{name}"
        )

    def set_ssh_ingress(self, firewall: Resource, networks: tuple[str, ...]) -> bool:
        return firewalls.set_ssh_ingress(self._api, firewall.id, networks)

    def checks(self, offers: tuple[Offer, ...]) -> list[Check]:
        """The API has no dry run."""
        region = offers[0].region
        self.resources(region, {OWNER_TAG: None})
        found = [
            Check(f"listing in {region}", True, "nodes, queued resources and firewall rules can be read")
        ]
        runtimes = {
            offer.zone: self._machines.image or catalogue.runtime(offer.instance_type) for offer in offers
        }
        return found + [
            catalogue.check_runtime(self._api, zone, runtime) for zone, runtime in runtimes.items()
        ]

    def quotas(self, offers: tuple[Offer, ...]) -> list[Quota]:
        return quotas.read(self._api, offers)

    @cached_property
    def _zones(self) -> list[str]:
        return catalogue.all_zones(self._api)
