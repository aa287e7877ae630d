"""Listing and deleting what carries our tags."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from trainrig.provision.aws.api import LABEL_TAG, Api, Json, tag_filters
from trainrig.provision.aws.instances import root_size
from trainrig.provision.errors import AlreadyGone
from trainrig.provision.resources import Endpoint, Kind, Resource, State, epoch_seconds, has_tags

_NOUNS: dict[Kind, tuple[str, str]] = {
    "firewall": ("SecurityGroup", "GroupId"),
    "subnet": ("Subnet", "SubnetId"),
    "gateway": ("InternetGateway", "InternetGatewayId"),
    "network": ("Vpc", "VpcId"),
}
_STATES: dict[str, State] = {
    "pending": "starting",
    "running": "running",
    "available": "running",
    "stopping": "stopped",
    "stopped": "stopped",
    "shutting-down": "gone",
    "terminated": "gone",
    **dict.fromkeys(["invalid", "deregistered", "failed", "error", "disabled"], "gone"),
}
RECLAIMS = ("Server.SpotInstanceTermination", "Server.SpotInstanceShutdown")


def list_resources(api: Api, region: str, tags: Mapping[str, str | None]) -> list[Resource]:
    wanted = tag_filters(tags)
    reservations = api.pages(region, "ec2:DescribeInstances", "Reservations", Filters=wanted)
    found = [_machine(instance, region) for each in reservations for instance in each["Instances"]]
    for kind, (noun, id_key) in _NOUNS.items():
        listed = api.pages(region, f"ec2:Describe{noun}s", f"{noun}s", Filters=wanted)
        found += [_resource(kind, item[id_key], region, item) for item in listed]
    return [resource for resource in found if has_tags(resource.tags, tags)]


def images(api: Api, region: str, tags: Mapping[str, str | None]) -> list[Resource]:
    wanted = tag_filters(tags)
    found = [
        replace(
            _resource("image", image["ImageId"], region, image),
            state=_STATES.get(image["State"], "starting"),
            created=epoch_seconds(image.get("CreationDate")),
            disk_gb=root_size(image),
        )
        for image in api.pages(region, "ec2:DescribeImages", "Images", Owners=["self"], Filters=wanted)
    ]
    snapshots = api.pages(region, "ec2:DescribeSnapshots", "Snapshots", OwnerIds=["self"], Filters=wanted)
    found += [_resource("snapshot", snapshot["SnapshotId"], region, snapshot) for snapshot in snapshots]
    return [resource for resource in found if has_tags(resource.tags, tags)]


def delete(api: Api, resource: Resource) -> None:
    region = resource.region
    if resource.kind == "machine":
        api.call(region, "ec2:TerminateInstances", InstanceIds=[resource.id])
    elif resource.kind == "image":
        api.call(region, "ec2:DeregisterImage", ImageId=resource.id)
    elif resource.kind == "snapshot":
        api.call(region, "ec2:DeleteSnapshot", SnapshotId=resource.id)
    else:
        if resource.kind == "gateway":
            _detach(api, resource)
        noun, id_key = _NOUNS[resource.kind]
        api.call(region, f"ec2:Delete{noun}", **{id_key: resource.id})


def _detach(api: Api, gateway: Resource) -> None:
    reply = api.call(gateway.region, "ec2:DescribeInternetGateways", InternetGatewayIds=[gateway.id])
    for vpc in (
        each["VpcId"] for listed in reply["InternetGateways"] for each in listed.get("Attachments", [])
    ):
        with suppress(AlreadyGone):
            api.call(gateway.region, "ec2:DetachInternetGateway", InternetGatewayId=gateway.id, VpcId=vpc)


def _resource(kind: Kind, resource_id: str, region: str, item: Json) -> Resource:
    tags = {tag["Key"]: tag.get("Value", "") for tag in item.get("Tags", [])}
    return Resource(kind, resource_id, region, tags.get(LABEL_TAG, ""), tags)


def _machine(instance: Json, region: str) -> Resource:
    status = instance["State"]["Name"]
    reason = instance.get("StateReason", {}).get("Code", "")
    return replace(
        _resource("machine", instance["InstanceId"], region, instance),
        state="reclaimed" if reason in RECLAIMS else _STATES.get(status, "starting"),
        detail=f"{status}: {reason}" if reason and reason != status else status,
        reason=reason,
        deleted=status == "terminated",
        endpoints=(Endpoint(instance.get("PublicIpAddress"), instance.get("PrivateIpAddress")),),
        created=instance["LaunchTime"].timestamp() if "LaunchTime" in instance else None,
    )
