"""Listing and deleting what carries our tags."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from trainrig.provision.alibaba.api import Api, Json, items, tag_list, tags_of
from trainrig.provision.errors import AlreadyGone, DryRunPassed, NotYet, Refused
from trainrig.provision.provider import MachineEnd
from trainrig.provision.resources import Endpoint, Kind, Resource, State, epoch_seconds, has_tags

_STATES: dict[str, State] = {
    "Pending": "starting",
    "Starting": "starting",
    "Running": "running",
    "Stopping": "stopped",
    "Stopped": "stopped",
    "Deleted": "gone",
}
_IMAGE_STATES: dict[str, State] = {"Available": "running", "UnAvailable": "gone", "CreateFailed": "gone"}
_ANY_IMAGE_STATUS = "Creating,Waiting,Available,UnAvailable,CreateFailed"
_DELETE: dict[Kind, tuple[str, str]] = {
    "firewall": ("ecs:DeleteSecurityGroup", "SecurityGroupId"),
    "subnet": ("vpc:DeleteVSwitch", "VSwitchId"),
    "network": ("vpc:DeleteVpc", "VpcId"),
    "snapshot": ("ecs:DeleteSnapshot", "SnapshotId"),
}
_RECLAIM_NOTICE, _NOTICE_SECONDS = "Instance:PreemptibleInstanceInterruption", 300


def list_resources(api: Api, region: str, tags: Mapping[str, str | None]) -> list[Resource]:
    wanted = tag_list(tags)
    found = [
        _machine(item, region)
        for item in api.by_token(region, "ecs:DescribeInstances", "Instance", Tag=wanted)
    ]
    if not found:
        # Without permission, this listing is empty instead of refused. Only a dry run tells the two apart.
        with suppress(DryRunPassed):
            api.call(region, "ecs:DescribeInstances", Tag=wanted, DryRun=True)
    groups = api.by_token(region, "ecs:DescribeSecurityGroups", "SecurityGroup", Tag=wanted)
    found += [_resource("firewall", "SecurityGroup", item, region) for item in groups]
    switches = api.by_page(region, "vpc:DescribeVSwitches", "VSwitch", Tag=wanted)
    found += [_resource("subnet", "VSwitch", item, region) for item in switches]
    networks = api.by_page(region, "vpc:DescribeVpcs", "Vpc", Tag=wanted)
    found += [_resource("network", "Vpc", item, region) for item in networks]
    return [resource for resource in found if has_tags(resource.tags, tags)]


def images(api: Api, region: str, tags: Mapping[str, str | None]) -> list[Resource]:
    tagged = api.by_token(region, "ecs:DescribeSnapshots", "Snapshot", Tag=tag_list(tags))
    found = {item["SnapshotId"]: _resource("snapshot", "Snapshot", item, region) for item in tagged}
    for item in _own_images(api, region, Tag=tag_list(tags)):
        state = _IMAGE_STATES.get(item["Status"], "starting")
        image = replace(
            _resource("image", "Image", item, region),
            state=state,
            created=epoch_seconds(item.get("CreationTime")),
            disk_gb=item.get("Size", 0),
        )
        found[image.id] = image
        found |= {each: Resource("snapshot", each, region, tags=image.tags) for each in _snapshots_of(item)}
    return [resource for resource in found.values() if has_tags(resource.tags, tags)]


def delete(api: Api, resource: Resource) -> None:
    region = resource.region
    if resource.kind == "machine":
        _release(api, resource)
    elif resource.kind == "image":
        # Snapshots start untagged, and only their image leads to them.
        listed = _own_images(api, region, ImageId=resource.id)
        if snapshots := [each for item in listed for each in _snapshots_of(item)]:
            tags = tag_list(
                {key: value for key, value in resource.tags.items() if not key.startswith("acs:")}
            )
            api.call(region, "ecs:TagResources", ResourceType="snapshot", ResourceId=snapshots, Tag=tags)
        api.call(region, "ecs:DeleteImage", ImageId=resource.id)
    else:
        action, id_key = _DELETE[resource.kind]
        api.call(region, action, **{id_key: resource.id})


def machine_end(api: Api, region: str, machine_id: str, started: float, now: float) -> MachineEnd | None:
    """A released instance leaves the listing at once. CloudMonitor keeps its notice and its release."""
    reply = api.call_plain(
        region,
        "cms:DescribeSystemEventAttribute",
        Product="ECS",
        SearchKeywords=machine_id,
        StartTime=str(int(started - 60) * 1000),
        EndTime=str(int(now + 3600) * 1000),
        PageSize="100",
    )
    noticed = released = None
    for event in items(reply["body"], "SystemEvents", "SystemEvent"):
        if machine_id not in f"{event.get('ResourceId')} {event.get('Content')}":
            continue
        if event.get("Name") == _RECLAIM_NOTICE:
            noticed = event
        elif event.get("Name") == "Instance:StateChange" and '"Deleted"' in event.get("Content", ""):
            released = event
    if released:
        return MachineEnd(bool(noticed), _time_of(released))
    if noticed:
        due = (at := _time_of(noticed)) and at + _NOTICE_SECONDS
        return MachineEnd(True, due if due and due <= now else None)
    return None


def _time_of(event: Json) -> float | None:
    return int(event["Time"]) / 1000 if event.get("Time") else None


def _release(api: Api, machine: Resource) -> None:
    try:
        api.call(machine.region, "ecs:DeleteInstance", InstanceId=machine.id, Force=True)
    except Refused as error:
        if machine.state != "reclaimed" or isinstance(error, AlreadyGone):
            raise
        # It is locked for recycling, and the cloud releases it within minutes.
        raise NotYet(error.message) from error


def _own_images(api: Api, region: str, **parameters: object) -> list[Json]:
    return api.by_page(
        region, "ecs:DescribeImages", "Image", ImageOwnerAlias="self", Status=_ANY_IMAGE_STATUS, **parameters
    )


def _snapshots_of(image: Json) -> list[str]:
    disks = items(image, "DiskDeviceMappings", "DiskDeviceMapping")
    return [disk["SnapshotId"] for disk in disks if disk.get("SnapshotId")]


def _resource(kind: Kind, noun: str, item: Json, region: str) -> Resource:
    return Resource(kind, item[f"{noun}Id"], region, item.get(f"{noun}Name", ""), tags_of(item))


def _machine(item: Json, region: str) -> Resource:
    locks = [lock.get("LockReason", "") for lock in items(item, "OperationLocks", "LockReason")]
    public = items(item, "PublicIpAddress", "IpAddress")
    private = items(item, "VpcAttributes", "PrivateIpAddress", "IpAddress")
    state = "reclaimed" if "Recycling" in locks else _STATES.get(item["Status"], "starting")
    return replace(
        _resource("machine", "Instance", item, region),
        state=state,
        detail=", ".join([item["Status"], *locks]),
        reason=next(iter(locks), ""),
        endpoints=(Endpoint(next(iter(public), None), next(iter(private), None)),),
        created=epoch_seconds(item.get("CreationTime")),
    )
