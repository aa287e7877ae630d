"""The life of an instance. A guest's power-off only stops it; its release ends it."""

from __future__ import annotations

import base64
import binascii
import json
from datetime import datetime, timezone

from trainrig.provision.rehearsal.alibaba import catalogue, ram
from trainrig.provision.rehearsal.alibaba.store import Item, Store, need, values
from trainrig.provision.rehearsal.machines import Machine
from trainrig.provision.rehearsal.policies import Need
from trainrig.provision.rehearsal.state import QuotaUse, stamp
from trainrig.provision.rehearsal.vocabulary import Call, Json
from trainrig.provision.rehearsal.wire import Rejection
from trainrig.provision.resources import epoch_seconds

_TO_THE_MINUTE = "%Y-%m-%dT%H:%MZ"


def run_instances(store: Store, call: Call) -> Json:
    parameters, machine_type = call.parameters, need(call, "InstanceType")
    switch = store.get("VSwitch", call)
    groups = _groups(store, call, switch)
    _check_machine(store, call, switch.fields["ZoneId"])
    release = _release_time(store, parameters.get("AutoReleaseTime"))
    user_data = _user_data(parameters.get("UserData", ""))
    item = store.add(
        "Instance",
        call,
        Status="Pending",
        InstanceType=machine_type,
        ImageId=parameters["ImageId"],
        ZoneId=switch.fields["ZoneId"],
        SpotStrategy=parameters.get("SpotStrategy", "NoSpot"),
        AutoReleaseTime=release,
        SecurityGroupIds={"SecurityGroupId": groups},
        OperationLocks={"LockReason": []},
    )
    role = parameters.get("RamRoleName", "")
    worker = store.shared.boot("alibaba", item.id, user_data, catalogue.is_spot(parameters), role).workers[0]
    store.disk_sizes[item.id] = int(parameters.get("SystemDisk.Size", 40))
    if catalogue.is_spot(parameters):
        pool = catalogue.spot_pool(call.region, machine_type)
        store.shared.quota_uses.append(QuotaUse(item.id, pool, catalogue.gpus(machine_type)))
    is_public = int(parameters.get("InternetMaxBandwidthOut", 0)) > 0
    item.fields |= {
        "CreationTime": stamp(store.shared.now(), _TO_THE_MINUTE),
        "PublicIpAddress": {"IpAddress": [worker.public_address] if is_public else []},
        "VpcAttributes": {
            "VSwitchId": switch.id,
            "PrivateIpAddress": {"IpAddress": [worker.private_address]},
        },
    }
    return {"InstanceIdSets": {"InstanceIdSet": [item.id]}}


def describe_instances(store: Store, call: Call) -> Json:
    return store.listing("Instance", call, "InstanceName")


def modify_instance_auto_release_time(store: Store, call: Call) -> Json:
    item = store.get("Instance", call)
    item.fields["AutoReleaseTime"] = _release_time(store, call.parameters.get("AutoReleaseTime"))
    return {}


def delete_instance(store: Store, call: Call) -> Json:
    item = store.get("Instance", call)
    status = item.fields["Status"]
    if status == "Pending":
        raise Rejection(403, "IncorrectInstanceStatus.Initializing", "The instance is being created.")
    if status == "Stopping" or (status == "Running" and call.parameters.get("Force", "").lower() != "true"):
        raise Rejection(403, "IncorrectInstanceStatus", "The instance's status does not allow this.")
    _release(store, item)
    return {}


def describe_system_event_attribute(store: Store, call: Call) -> Json:
    """CloudMonitor's record of reclaim notices and releases."""
    asked = call.parameters
    events = [
        event
        for event in store.events
        if asked.get("Name", event["Name"]) == event["Name"]
        and asked.get("SearchKeywords", "") in event["ResourceId"]
        and int(asked["StartTime"]) <= event["Time"] <= int(asked["EndTime"])
    ]
    return {"Code": "200", "Success": "true", "SystemEvents": {"SystemEvent": events}}


def tick(store: Store, item: Item) -> None:
    now, fields = store.shared.now(), item.fields
    if (machine := store.shared.machines.get(item.id)) is None:
        if store.is_settled(item):
            del store.items[item.id]
        return
    locks = {"LockReason": [{"LockReason": "Recycling"}]}
    if machine.reclaim_at is not None and fields["OperationLocks"] != locks:
        fields["OperationLocks"] = locks
        _record(store, item, "PreemptibleInstanceInterruption", now, action="delete")
    if machine.is_reclaimed(now):
        _release(store, item, machine.reclaim_at)
    elif "" < fields["AutoReleaseTime"] <= stamp(now, _TO_THE_MINUTE):
        _release(store, item, epoch_seconds(fields["AutoReleaseTime"]))
    elif machine.is_due(now) and _may_release_itself(store, item, machine):
        _release(store, item, machine.deadline())
    elif machine.is_due(now):
        machine.power_off()
        fields["Status"] = "Stopped"
    elif fields["Status"] == "Pending" and store.is_settled(item):
        lock = store.shared.settings.launches_end_with
        fields["Status"] = "Stopped" if lock else "Running"
        if lock:
            fields["OperationLocks"] = {"LockReason": [{"LockReason": lock}]}


def _may_release_itself(store: Store, item: Item, machine: Machine) -> bool:
    if not (machine.identity and machine.boot_settings and machine.boot_settings.may_release):
        return False
    tags = {f"acs:ResourceTag/{key}": value for key, value in item.tags.items()}
    return not store.shared.policies.missing(machine.caller, [Need("ecs:DeleteInstance", values=tags)])


def _record(store: Store, item: Item, name: str, at: float, **content: str) -> None:
    resource = f"acs:ecs:{item.region}:*:instance/{item.id}"
    event = {"Name": f"Instance:{name}", "Product": "ECS", "ResourceId": resource}
    store.events.append({**event, "Time": int(at * 1000), "Content": json.dumps(content)})


def _release(store: Store, item: Item, due: float | None = None) -> None:
    _record(store, item, "StateChange", store.shared.happened_at(due or store.shared.now()), state="Deleted")
    store.shared.destroy(item.id)
    item.fields["Status"] = "Stopping"
    item.settles_at = store.shared.gone_at()


def _groups(store: Store, call: Call, switch: Item) -> list[str]:
    if switch.fields["Status"] != "Available":
        raise Rejection(400, "IncorrectVSwitchStatus", "The vSwitch's status does not allow this.")
    if call.parameters.get("ZoneId", switch.fields["ZoneId"]) != switch.fields["ZoneId"]:
        raise Rejection(400, "InvalidParameter.Mismatch", "The vSwitch is not in the specified zone.")
    groups = values(call, "SecurityGroupIds") or [need(call, "SecurityGroupId")]
    if any(store.get("SecurityGroup", call, g).fields["VpcId"] != switch.fields["VpcId"] for g in groups):
        raise Rejection(400, "InvalidParameter.Mismatch", "The group and the vSwitch are in different VPCs.")
    return groups


def _check_machine(store: Store, call: Call, zone: str) -> None:
    parameters, machine_type = call.parameters, call.parameters["InstanceType"]
    size = catalogue.PUBLIC_IMAGES.get(need(call, "ImageId")) or store.get("Image", call).fields.get(
        "Size", 0
    )
    if size > int(parameters.get("SystemDisk.Size", 40)):
        raise Rejection(400, "InvalidSystemDiskSize.LessThanImageSize", "The disk is smaller than the image.")
    if zone not in catalogue.stocked_zones(call.region, machine_type):
        raise Rejection(403, "OperationDenied.NoStock", "The resource is out of stock in the specified zone.")
    if parameters.get("SystemDisk.Category", "cloud_efficiency") not in catalogue.disks(machine_type):
        raise Rejection(400, "InvalidSystemDiskCategory.ValueNotSupported", "The disk category is not valid.")
    if not 20 <= int(parameters.get("SystemDisk.Size", 40)) <= 2048:
        raise Rejection(
            400, "InvalidSystemDiskSize.ValueNotSupported", "The system disk's size is not valid."
        )
    if not 0 <= int(parameters.get("InternetMaxBandwidthOut", 0)) <= 100:
        raise Rejection(
            400, "InvalidInternetMaxBandwidthOut.ValueNotSupported", "The bandwidth is not valid."
        )
    if "RamRoleName" in parameters and not ram.ecs_may_assume(store, parameters["RamRoleName"]):
        raise Rejection(400, "InvalidRamRole.NotFound", "The specified RamRoleName does not exist.")
    if parameters.get("SpotStrategy") == "SpotWithPriceLimit":
        limit = need(call, "SpotPriceLimit")
        if len(limit.partition(".")[2]) > 3:
            raise Rejection(400, "InvalidSpotPriceLimit", "The price limit has at most three decimals.")
        if float(limit) < catalogue.price(machine_type, zone, spot=True):
            raise Rejection(400, "InvalidSpotPriceLimit.LowerThanPublicPrice", "The price limit is too low.")
    used = store.shared.quota_used(catalogue.spot_pool(call.region, machine_type))
    if (
        catalogue.is_spot(parameters)
        and used + catalogue.gpus(machine_type) > store.shared.settings.spot_quota
    ):
        raise Rejection(403, "QuotaExceed.ElasticQuota", "The number of vCPUs exceeds the quota.")


def _release_time(store: Store, text: str | None) -> str:
    if not text:
        return ""
    try:
        moment = datetime.strptime(text, "%Y-%m-%dT%H:%M:%SZ").replace(second=0, tzinfo=timezone.utc)
    except ValueError:
        raise Rejection(400, "InvalidAutoReleaseTime.Malformed", "AutoReleaseTime is not valid.") from None
    if not 1800 <= moment.timestamp() - store.shared.now() <= 3 * 365 * 86400:
        raise Rejection(400, "InvalidAutoReleaseTime.Malformed", "It must be 30 minutes to 3 years ahead.")
    return moment.strftime(_TO_THE_MINUTE)


def _user_data(encoded: str) -> str:
    try:
        data = base64.b64decode(encoded, validate=True)
    except binascii.Error:
        raise Rejection(400, "InvalidUserData.Base64FormatInvalid", "UserData is not Base64.") from None
    if len(data) > 32 * 1024:
        raise Rejection(400, "InvalidUserData.SizeExceeded", "UserData exceeds 32 KB.")
    return data.decode(errors="replace")
