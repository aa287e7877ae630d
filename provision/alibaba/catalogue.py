"""GPU types, with the zones, disk categories and prices at which they are in stock."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from trainrig.inventories.errors import did_you_mean
from trainrig.inventories.schema import Machines
from trainrig.inventories.vocabulary import Accelerator, Report
from trainrig.provision.alibaba.api import Api, Json, items
from trainrig.provision.errors import Denied, Refused
from trainrig.provision.offers import Market, Offer, data_capacity, wanted_gpu, wanted_markets

UBUNTU = "22.04"
SHORTEST_RENTAL = 30 * 60
_CARDS = {"gn5": "P100", "gn6i": "T4", "gn6v": "V100", "gn7i": "A10"}
# Each size's GPUs and vCPUs, for retired types and for a login that may not list types.
_SIZES = {
    "gn5": {
        "c4g1.xlarge": (1, 4),
        "c8g1.2xlarge": (1, 8),
        "c4g1.2xlarge": (2, 8),
        "c8g1.4xlarge": (2, 16),
        "c28g1.7xlarge": (1, 28),
        "c8g1.8xlarge": (4, 32),
        "c28g1.14xlarge": (2, 56),
        "c8g1.14xlarge": (8, 54),
    },
    "gn6i": {
        "c4g1.xlarge": (1, 4),
        "c8g1.2xlarge": (1, 8),
        "c16g1.4xlarge": (1, 16),
        "c24g1.6xlarge": (1, 24),
        "c24g1.12xlarge": (2, 48),
        "c24g1.24xlarge": (4, 96),
    },
    "gn6v": {"c8g1.2xlarge": (1, 8), "c8g1.8xlarge": (4, 32), "c8g1.16xlarge": (8, 64)},
    "gn7i": {
        "c8g1.2xlarge": (1, 8),
        "c16g1.4xlarge": (1, 16),
        "c32g1.8xlarge": (1, 32),
        "c32g1.16xlarge": (2, 64),
        "c32g1.32xlarge": (4, 128),
    },
}
TYPES = {
    f"ecs.{family}-{size}": (Accelerator("gpu", _CARDS[family], gpus), vcpus)
    for family, sizes in _SIZES.items()
    for size, (gpus, vcpus) in sizes.items()
}
_FAMILY = f"acs:ubuntu_{UBUNTU.replace('.', '_')}_x64"
_WITH_DRIVER = f"ubuntu_{UBUNTU.replace('.', '_')}_x64_100G_with_gpu_driver_and_cuda_alibase_"
# That image's driver is known to run these families' cards, the T4 and the A10.
_TAKE_ITS_DRIVER = ("ecs.gn6i-", "ecs.gn7i-")
# Families that draw on another's GPU quota.
_QUOTA_GROUPS = {
    "gn5i": "gn5",
    "gn7": "gn7v",
    "gn7s": "gn7i",
    "gn7ix": "gn7i",
    "gn7ex": "gn7e",
    "gn8is": "gn8i",
}
_DEFAULT_TYPE = "ecs.gn6i-c4g1.xlarge"
_DISKS = ("cloud_essd", "cloud_ssd", "cloud_efficiency", "cloud_auto")


@dataclass(frozen=True)
class _Type:
    card: Accelerator | None
    local_bytes: int
    """Of one local disk."""


def offers(api: Api, region: str, machines: Machines, note: Report, for_controller: bool) -> list[Offer]:
    zones = machines.zones
    if machines.subnet:
        zones = (user_switch(api, region, machines.subnet)["ZoneId"],)
    types = dict.fromkeys(machines.type, _Type(None, 0)) if for_controller else _known_types(api, region)
    image = machines.image or _plain_image(api, region)
    found: list[Offer] = []
    for name in _wanted_types(types, machines, note):
        family = re.split(r"[.-]", name)[1].removeprefix("ebm").removeprefix("scc")
        of_type = [
            Offer(
                instance_type=name,
                region=region,
                zone=zone,
                market=market,
                accelerator=types[name].card,
                ubuntu=None if machines.image else UBUNTU,
                quota=_QUOTA_GROUPS.get(family, family),
                size=card.count if (card := types[name].card) else 0,
                disk_type=disk,
                shortest_rental=SHORTEST_RENTAL,
                data_capacity=data_capacity(machines.disk_gb, types[name].local_bytes),
            )
            for market in wanted_markets(machines)
            for zone, disk in _stock(api, region, name, market).items()
            if not zones or zone in zones
        ]
        if name.startswith("ecs.gn5-"):
            note("gn5 is retired, and is sold only where stock is left.")
        if not of_type:
            note(f"{name} is out of stock in {region}.{_successor(name)}")
        found += [_priced(api, offer, image, machines.disk_gb, note) for offer in of_type]
    return found


def price_history(api: Api, offer: Offer, start: float, end: float) -> list[tuple[float, float]]:
    """Only prices from within the span are listed, so it starts early. It may be 30 days at most."""
    span = max(start - 3 * 3600, end - 29 * 86400), end
    first, last = (datetime.fromtimestamp(t, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ") for t in span)
    found: list[Json] = []
    offset = 0
    while True:
        body = api.call(
            offer.region,
            "ecs:DescribeSpotPriceHistory",
            InstanceType=offer.instance_type,
            ZoneId=offer.zone,
            NetworkType="vpc",
            OSType="linux",
            IoOptimized="optimized",
            StartTime=first,
            EndTime=last,
            Offset=offset,
        )
        found += (page := items(body, "SpotPrices", "SpotPriceType"))
        if not page or body.get("NextOffset", 0) <= offset:
            break
        offset = body["NextOffset"]
    times = (datetime.strptime(each["Timestamp"], "%Y-%m-%dT%H:%M:%S%z").timestamp() for each in found)
    return [(at, float(each["SpotPrice"])) for at, each in zip(times, found, strict=True)]


def user_switch(api: Api, region: str, switch: str) -> Json:
    found = api.by_page(region, "vpc:DescribeVSwitches", "VSwitch", VSwitchId=switch)
    if not found:
        raise Refused(f"{region} has no vSwitch {switch}.", "Check `machines.subnet`.", "region")
    return found[0]


def find_image(api: Api, offer: Offer, disk_gb: int) -> str:
    """Alibaba's Ubuntu with NVIDIA's driver if it suits the type and the disk, and else the plain one."""
    fitting: list[str] = []
    if offer.instance_type.startswith(_TAKE_ITS_DRIVER):
        wanted = {"ImageOwnerAlias": "system", "OSType": "linux", "InstanceType": offer.instance_type}
        with suppress(Denied):
            fitting = [
                image["ImageId"]
                for image in api.by_page(offer.region, "ecs:DescribeImages", "Image", **wanted)
                if image["ImageId"].startswith(_WITH_DRIVER) and image["Size"] <= disk_gb
            ]
    # The ids end in their dates.
    return max(fitting, default=None) or _plain_image(api, offer.region)


def _plain_image(api: Api, region: str) -> str:
    image = api.call(region, "ecs:DescribeImageFromFamily", ImageFamily=_FAMILY).get("Image") or {}
    if not image.get("ImageId"):
        raise Refused(
            f"{region} has no image in the family {_FAMILY}.", "Name one as `machines.image`.", "region"
        )
    return str(image["ImageId"])


def _known_types(api: Api, region: str) -> dict[str, _Type]:
    """Every x86-64 type with whole NVIDIA cards."""
    types = {name: _Type(card, 0) for name, (card, _) in TYPES.items()}
    with suppress(Denied):
        for item in api.by_token(region, "ecs:DescribeInstanceTypes", "InstanceType", MinimumGPUAmount=1):
            name = item["InstanceTypeId"]
            # A share of a card is written like "NVIDIA A10*1/6", and its family starts with vgn or sgn.
            card = re.fullmatch(r"(?i)nvidia (?:tesla )?([\w -]+)", item.get("GPUSpec", ""))
            if card and item.get("CpuArchitecture") != "ARM" and not name.startswith(("ecs.vgn", "ecs.sgn")):
                local_gib = item.get("LocalStorageCapacity", 0)
                types[name] = _Type(Accelerator("gpu", card[1], item["GPUAmount"]), local_gib * 2**30)
    return types


def _wanted_types(types: dict[str, _Type], machines: Machines, note: Report) -> list[str]:
    if machines.gpu:
        cards = {name: each.card for name, each in types.items() if each.card}
        names = [name for name, card in cards.items() if wanted_gpu(machines, card)]
        if not names:
            choices = dict.fromkeys(f"{card.model}:{card.count}" for card in cards.values())
            note(f"No type has the GPU '{machines.gpu}'. {did_you_mean(machines.gpu, choices)}")
        return names
    names = [name if name.startswith("ecs.") else f"ecs.{name}" for name in machines.type or (_DEFAULT_TYPE,)]
    for name in names:
        if name not in types:
            note(f"'{name}' is not a known type with whole NVIDIA GPUs. {did_you_mean(name, types)}")
    return [name for name in names if name in types]


def _successor(name: str) -> str:
    if not (name.startswith("ecs.gn5-") and name in TYPES):
        return ""
    card, vcpus = TYPES[name]
    newer = [n for n, (c, v) in TYPES.items() if "gn5" not in n and c.count == card.count and v >= vcpus]
    return f" Its successor is {newer[0]} ({TYPES[newer[0]][0].model}): add that to `machines.type`."


def _stock(api: Api, region: str, name: str, market: Market) -> dict[str, str]:
    """The zones that have the type, each with the best system disk that it can have there."""

    def available(resource: str) -> dict[str, set[str]]:
        body = api.call(
            region,
            "ecs:DescribeAvailableResource",
            DestinationResource=resource,
            InstanceType=name,
            InstanceChargeType="PostPaid",
            SpotStrategy=_strategy(market),
            IoOptimized="optimized",
            NetworkCategory="vpc",
        )
        return {
            zone["ZoneId"]: {
                each["Value"]
                for group in items(zone, "AvailableResources", "AvailableResource")
                for each in items(group, "SupportedResources", "SupportedResource")
                if each.get("Status") == "Available"
            }
            for zone in items(body, "AvailableZones", "AvailableZone")
            if zone.get("Status") == "Available"
        }

    zones = [zone for zone, types in available("InstanceType").items() if name in types]
    disks = available("SystemDisk") if zones else {}
    best = {zone: next((disk for disk in _DISKS if disk in disks.get(zone, ())), None) for zone in zones}
    return {zone: disk for zone, disk in best.items() if disk}


def _priced(api: Api, offer: Offer, image: str, disk_gb: int, note: Report) -> Offer:
    try:
        price, disk_price, currency = _price(api, offer, offer.market, image, disk_gb)
        on_demand = (
            price if offer.market == "on-demand" else _price(api, offer, "on-demand", image, disk_gb)[0]
        )
    except Refused as error:
        note(f"The price of {offer.instance_type} is unknown. {error.message}")
        return offer
    return replace(offer, price=price, on_demand_price=on_demand, disk_price=disk_price, currency=currency)


def _price(api: Api, offer: Offer, market: Market, image: str, disk_gb: int) -> tuple[float, float, str]:
    """Of the machine and of its disk. Without a breakdown, the first holds both."""
    price = api.call(
        offer.region,
        "ecs:DescribePrice",
        ResourceType="instance",
        InstanceType=offer.instance_type,
        ZoneId=offer.zone,
        SpotStrategy=_strategy(market),
        ImageId=image,
        PriceUnit="Hour",
        InstanceNetworkType="vpc",
        SystemDisk={"Category": offer.disk_type, "Size": disk_gb},
    )["PriceInfo"]["Price"]
    parts = items(price, "DetailInfos", "DetailInfo")
    disk = sum(part["TradePrice"] for part in parts if part.get("Resource") == "systemDisk")
    return round(price["TradePrice"] - disk, 6), disk, price["Currency"]


def _strategy(market: Market) -> str:
    return "SpotAsPriceGo" if market == "spot" else "NoSpot"
