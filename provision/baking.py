"""Images of set-up machines. They belong to a person, and outlive the cluster that they came from."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from trainrig.inventories.providers import REGISTRY
from trainrig.inventories.schema import Inventory
from trainrig.inventories.vocabulary import Report
from trainrig.provision import ownership
from trainrig.provision.client import ProviderClient, connect, connect_to
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import AlreadyExists, Denied, ProvisionError
from trainrig.provision.provider import Baker
from trainrig.provision.removal import remove
from trainrig.provision.resources import IMAGE_TAG, OWNER_TAG, STACK_TAG, Resource
from trainrig.provision.timeouts import in_each_region

_MAY_BE_SLOWER = (
    "A machine fetches each block of a baked image when it first reads it, so it may start later than with a "
    "fresh install."
)


@dataclass(frozen=True)
class Image:
    id: str
    name: str
    region: str
    fingerprint: str
    ready: bool
    created: float | None
    snapshots: tuple[str, ...]
    disk_gb: int = 0
    """The smallest disk that it fits."""


def drawback(cluster: Cluster) -> str | None:
    """Returns what the user should know before choosing to save an image, if anything."""
    if not connect_to(cluster).provider.traits.loads_images_lazily:
        return None
    return (
        f"{_MAY_BE_SLOWER}\nAn image pays where set-up installs a driver, compiles or runs long "
        "lines of yours, and seldom where it only downloads wheels."
    )


def bake(cluster: Cluster, fingerprint: str, report: Report) -> Image:
    """Save the first host's disk without a restart, so run `sync` there first. A stack is baked only once."""
    client = connect_to(cluster)
    baker = _baker(client)
    machine = client.machines_of(cluster).get(cluster.serving[0].name) if cluster.serving else None
    if machine is None or machine.state != "running":
        raise ProvisionError(f"The first machine of {cluster.name} is not running.", "See `trainrig status`.")
    stack, disk_gb = {STACK_TAG: ownership.label(fingerprint)}, cluster.inventory.machines.disk_gb
    name = f"trainrig-{stack[STACK_TAG][:16]}-{os.urandom(4).hex()}"
    tags = {**cluster.inventory.machines.tags, **stack, OWNER_TAG: cluster.owner, IMAGE_TAG: name}

    def usable() -> list[Resource]:
        listed = _ours(client, machine.region, stack, cluster.owner)
        return [r for r in listed if r.kind == "image" and r.state != "gone" and r.disk_gb <= disk_gb]

    if not usable():
        report(f"Saving {machine} as {name}")
        with suppress(AlreadyExists):
            client.retry(lambda: baker.bake(machine, name, tags))
    began = time.monotonic()
    while not (
        ready := [
            i
            for i in _images(client, machine.region, stack, cluster.owner)
            if i.ready and i.disk_gb <= disk_gb
        ]
    ):
        waited = time.monotonic() - began
        if waited > client.timeouts.bake or (waited > client.timeouts.visibility and not usable()):
            raise ProvisionError(
                f"The image {name} did not become ready.", "List images, and delete what is left."
            )
        time.sleep(client.timeouts.poll)
    return ready[0]


def list_images(inventory: Inventory, *, rehearse: bool = False, everywhere: bool = True) -> list[Image]:
    """This person's images, in every region or only in the inventory's. None on a provider without images."""
    client = connect(inventory, rehearse)
    if not isinstance(client.provider, Baker):
        return []
    regions = client.retry(client.cloud.all_regions) if everywhere else client.provider.regions()
    mine = {STACK_TAG: None}
    images: list[Image] = []
    for region, answer in in_each_region(regions, lambda region: _images(client, region, mine)).items():
        if isinstance(answer, list):
            images += answer
        elif not isinstance(answer, Denied) or region in client.provider.regions():
            raise answer
    return images


def delete_image(inventory: Inventory, image: Image, report: Report, *, rehearse: bool = False) -> None:
    """Its snapshots go too."""
    client = connect(inventory, rehearse)
    remove(client, partial(_ours, client, image.region, {IMAGE_TAG: image.name}), (), report)


def baked_image(
    client: ProviderClient, cluster: Cluster, region: str, fingerprint: str, report: Report
) -> str | None:
    if not isinstance(client.provider, Baker):
        return None
    for image in _images(client, region, {STACK_TAG: ownership.label(fingerprint)}, cluster.owner):
        if image.disk_gb > cluster.inventory.machines.disk_gb:
            report(f"Not using the baked image {image.id}, which needs a disk of {image.disk_gb} GB")
        elif image.ready:
            report(f"Using the baked image {image.id}")
            if client.provider.traits.loads_images_lazily:
                report(f"{_MAY_BE_SLOWER} If it does, run `trainrig bake --delete {image.id}`.")
            return image.id
    return None


def _baker(client: ProviderClient) -> Baker:
    if not isinstance(client.provider, Baker):
        able = " and ".join(info.title for info in REGISTRY.values() if info.bakes_images)
        raise ProvisionError(f"Only {able} machines can be saved as images.")
    return client.provider


def _ours(client: ProviderClient, region: str, tags: Mapping[str, str | None], *also: str) -> list[Resource]:
    """The images and snapshots with these tags that belong to this person, or to `also`."""
    owners = {*ownership.owners(client.account), *also}
    listed = client.retry(lambda: _baker(client).images(region, {OWNER_TAG: None, **tags}))
    return [resource for resource in listed if resource.tags[OWNER_TAG] in owners]


def _images(client: ProviderClient, region: str, tags: Mapping[str, str | None], *also: str) -> list[Image]:
    """Snapshots whose image is gone still cost money, so they are shown as an image that is not ready."""
    listed = _ours(client, region, tags, *also)
    images = []
    for name in dict.fromkeys(resource.tags.get(IMAGE_TAG, "") for resource in listed):
        parts = sorted((r for r in listed if r.tags.get(IMAGE_TAG, "") == name), key=lambda r: r.kind)
        head = parts[0]
        ready = head.kind == "image" and head.state == "running"
        snapshots = tuple(part.id for part in parts if part.kind == "snapshot")
        images.append(
            Image(head.id, name, region, head.tags[STACK_TAG], ready, head.created, snapshots, head.disk_gb)
        )
    return images
