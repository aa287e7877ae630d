"""Regions, stock and made-up prices. As in the real cloud, gn5 is left in few places and takes no ESSD."""

from __future__ import annotations

import math
import re
from datetime import datetime

from trainrig.provision.rehearsal.alibaba.store import Store, need
from trainrig.provision.rehearsal.state import spot_share, stamp
from trainrig.provision.rehearsal.vocabulary import Call, Json
from trainrig.provision.rehearsal.wire import Rejection

REGIONS = ("ap-southeast-1", "ap-northeast-1", "eu-central-1", "cn-hangzhou")
_IMAGE_FAMILIES = {f"acs:ubuntu_{r}_04_x64": f"ubuntu_{r}_04_x64_20G_alibase_20260101.vhd" for r in (22, 24)}
PUBLIC_IMAGES = dict.fromkeys(_IMAGE_FAMILIES.values(), 20) | {
    f"ubuntu_{release}_04_x64_100G_with_gpu_driver_and_cuda_alibase_{date}.vhd": 100
    for release in (22, 24)
    for date in (20260520, 20260101)
}
"""Each with its size in GiB."""
_GN5_REGION = "ap-northeast-1"
_ANY_DISK = ("cloud_efficiency", "cloud_ssd", "cloud_essd")
# Each family's card, price for one GPU, system disks and quota group.
_FAMILIES = {
    "gn5": ("NVIDIA P100", 1.6, _ANY_DISK[:2], "gn5"),
    "gn6i": ("NVIDIA T4", 1.0, _ANY_DISK, "gn6i"),
    "gn6v": ("NVIDIA V100", 3.5, _ANY_DISK, "gn6v"),
    "gn7i": ("NVIDIA A10", 1.7, _ANY_DISK[2:], "gn7i"),
    "gn7": ("NVIDIA A100", 4.0, _ANY_DISK[2:], "gn7v"),
    "vgn7i": ("NVIDIA A10*1/6", 0.4, _ANY_DISK[2:], "vgpu"),
    "t6": ("", 0, _ANY_DISK, "t6"),
}
_DESCRIBED = (
    *("gn5-c4g1.xlarge", "gn6i-c4g1.xlarge", "gn6i-c24g1.12xlarge", "gn6v-c8g1.2xlarge"),
    *("gn7i-c8g1.2xlarge", "gn7-c12g1.3xlarge", "vgn7i-c4g1.xlarge"),
)
_PER_VCPU = 0.05
_PER_SMALL_GIB = 0.008
_PER_GB_HOUR = 0.0003


def zones(region: str) -> list[str]:
    return [f"{region}{'' if region[-1].isdigit() else '-'}{letter}" for letter in "abc"]


def stocked_zones(region: str, machine_type: str) -> list[str]:
    if _family(machine_type) == "gn5":
        return zones(region)[:1] if region == _GN5_REGION else []
    return zones(region)[:2]


def disks(machine_type: str) -> tuple[str, ...]:
    return _FAMILIES[_family(machine_type)][2]


def vcpus(machine_type: str) -> int:
    return 4 * int(machine_type.rpartition(".")[2].removesuffix("xlarge") or 1)


def gpus(machine_type: str) -> int:
    return max(1, vcpus(machine_type) // int(re.findall(r"-c(\d+)g", machine_type)[0]))


def price(machine_type: str, zone: str, spot: bool) -> float:
    if _family(machine_type) == "t6":
        return _PER_SMALL_GIB * (1 if "c2m1" in machine_type else 2)
    full = _FAMILIES[_family(machine_type)][1] * gpus(machine_type) + _PER_VCPU * vcpus(machine_type)
    return round(full * (spot_share(zone, machine_type) if spot else 1), 3)


def is_spot(parameters: Json) -> bool:
    return bool(parameters.get("SpotStrategy", "NoSpot") != "NoSpot")


def spot_pool(region: str, machine_type: str) -> str:
    return f"{region} q_ecs_{_FAMILIES[_family(machine_type)][3]}_spot_g"


def list_product_quotas(store: Store, call: Call) -> Json:
    code, region = need(call, "QuotaActionCode"), need(call, "Dimensions.1.Value")
    known = {
        f"q_ecs_{family[3]}_{market}_g" for family in _FAMILIES.values() for market in ("spot", "postpay")
    }
    quota = {
        "QuotaActionCode": code,
        "TotalQuota": store.shared.settings.spot_quota if "_spot_" in code else 1024,
        "TotalUsage": store.shared.quota_used(f"{region} {code}"),
    }
    return {"Quotas": [quota] if code in known and need(call, "ProductCode") == "ecs-spec" else []}


def describe_instance_types(store: Store, call: Call) -> Json:
    described = [
        {
            "InstanceTypeId": name,
            "InstanceTypeFamily": f"ecs.{_family(name)}",
            "CpuArchitecture": "X86",
            "CpuCoreCount": vcpus(name),
            "GPUAmount": gpus(name),
            "GPUSpec": _FAMILIES[_family(name)][0],
            **({"LocalStorageAmount": gpus(name), "LocalStorageCapacity": 440} if "gn5" in name else {}),
        }
        for name in (f"ecs.{each}" for each in _DESCRIBED)
    ]
    return {"InstanceTypes": {"InstanceType": described}}


def describe_regions(store: Store, call: Call) -> Json:
    names = dict.fromkeys([*REGIONS, *(item.region for item in store.items.values())])
    return {"Regions": {"Region": [{"RegionId": name} for name in names]}}


def describe_available_resource(store: Store, call: Call) -> Json:
    resource, machine_type = need(call, "DestinationResource"), need(call, "InstanceType")
    names = disks(machine_type) if resource == "SystemDisk" else (machine_type,)

    def zone(name: str) -> Json:
        stocked = name in stocked_zones(call.region, machine_type)
        status = {"Status": "Available", "StatusCategory": "WithStock"}
        status = status if stocked else {"Status": "SoldOut", "StatusCategory": "WithoutStock"}
        supported = {"SupportedResource": [{"Value": value, **status} for value in names]}
        group = {"Type": resource, "SupportedResources": supported}
        return {"ZoneId": name, **status, "AvailableResources": {"AvailableResource": [group]}}

    return {"AvailableZones": {"AvailableZone": [zone(name) for name in zones(call.region)]}}


def describe_price(store: Store, call: Call) -> Json:
    machine_type, parameters = need(call, "InstanceType"), call.parameters
    if parameters.get("SystemDisk.Category", "cloud_efficiency") not in disks(machine_type):
        raise Rejection(400, "InvalidSystemDiskCategory.ValueNotSupported", "The disk category is not valid.")
    if "SystemDisk.Category" in parameters:
        need(call, "ImageId")
    parts = {
        "instanceType": price(machine_type, parameters.get("ZoneId", ""), is_spot(parameters)),
        "systemDisk": round(_PER_GB_HOUR * int(parameters.get("SystemDisk.Size", 20)), 4),
    }
    details = [{"Resource": name, "TradePrice": amount} for name, amount in parts.items()]
    total = {"TradePrice": sum(parts.values()), "Currency": "USD", "DetailInfos": {"DetailInfo": details}}
    return {"PriceInfo": {"Price": total}}


def describe_spot_price_history(store: Store, call: Call) -> Json:
    """A price for each whole hour of the span, in short pages."""
    machine_type, zone, _ = (need(call, name) for name in ("InstanceType", "ZoneId", "NetworkType"))
    start, end = (
        datetime.strptime(need(call, name), "%Y-%m-%dT%H:%M:%S%z").timestamp()
        for name in ("StartTime", "EndTime")
    )
    if not 0 <= end - start <= 30 * 86400:
        raise Rejection(400, "InvalidParams.StartTime", "The specified time span is not valid.")
    hours, offset = (
        range(math.ceil(start / 3600), int(end // 3600) + 1),
        int(call.parameters.get("Offset", 0)),
    )
    listed = [
        {"Timestamp": stamp(hour * 3600), "ZoneId": zone, "SpotPrice": price(machine_type, zone, spot=True)}
        for hour in hours[offset : offset + 2]
    ]
    following = offset + 2 if offset + 2 < len(hours) else 0
    return {"Currency": "USD", "NextOffset": following, "SpotPrices": {"SpotPriceType": listed}}


def describe_account_attributes(store: Store, call: Call) -> Json:
    attributes = {
        # These do not limit GPU types, which have quotas of their own.
        "max-spot-instance-vcpu-count": 1024,
        "max-postpaid-instance-vcpu-count": 1024,
        "real-name-authentication": "true",
    }
    listed = [
        {"AttributeName": name, "AttributeValues": {"ValueItem": [{"Value": str(value)}]}}
        for name, value in attributes.items()
    ]
    return {"AccountAttributeItems": {"AccountAttributeItem": listed}}


def public_images(call: Call) -> Json:
    """One region lacks those with a driver. Any image boots on any type, whether or not its driver fits."""
    has_driver = call.region != _GN5_REGION
    images = [
        {"ImageId": name, "ImageOwnerAlias": "system", "Size": size, "Status": "Available"}
        for name, size in PUBLIC_IMAGES.items()
        if has_driver or "gpu_driver" not in name
    ]
    size = int(call.parameters.get("PageSize", 10))
    start = (int(call.parameters.get("PageNumber", 1)) - 1) * size
    return {"Images": {"Image": images[start : start + size]}, "TotalCount": len(images)}


def describe_image_from_family(store: Store, call: Call) -> Json:
    image = _IMAGE_FAMILIES.get(need(call, "ImageFamily"))
    return {"Image": {"ImageId": image}} if image else {}


def _family(machine_type: str) -> str:
    found = re.fullmatch(r"ecs\.(\w+)-c\d+(g1\.\d*x|m1\.)large", machine_type)
    if not found or found[1] not in _FAMILIES:
        raise Rejection(400, "InvalidInstanceType.ValueNotSupported", "The InstanceType does not exist.")
    return found[1]
