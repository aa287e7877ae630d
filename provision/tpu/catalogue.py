"""TPU types, their runtimes, and the zones that offer them. The API has no prices and no stock."""

from __future__ import annotations

import math
import re

from trainrig.inventories.errors import did_you_mean
from trainrig.inventories.schema import Machines
from trainrig.inventories.vocabulary import Accelerator, Report
from trainrig.provision.errors import Denied, ProvisionError
from trainrig.provision.offers import Offer, data_capacity, wanted_markets
from trainrig.provision.provider import Check
from trainrig.provision.tpu.api import Api

_DEFAULT_TYPE = "v5litepod-8"
_BOOT_DISK_GIB = 100
_RUNTIMES = {
    "v2": "tpu-ubuntu2204-base",
    "v3": "tpu-ubuntu2204-base",
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}


def region_of(zone: str) -> str:
    return zone.rpartition("-")[0]


def runtime(accelerator_type: str) -> str:
    family = accelerator_type.partition("-")[0]
    if family not in _RUNTIMES:
        raise ProvisionError(f"No runtime is known for {accelerator_type}.", "Name one as `machines.image`.")
    return _RUNTIMES[family]


def all_zones(api: Api) -> list[str]:
    listed = api.pages(f"{api.tpu_url}/projects/{api.project}/locations", "locations")
    return [location["locationId"] for location in listed]


def offers(api: Api, zones: list[str], machines: Machines, note: Report) -> list[Offer]:
    found: list[Offer] = []
    for zone in zones:
        try:
            offered = [each.get("type", "") for each in api.in_zone(zone, "acceleratorTypes")]
        except Denied as error:
            if error.scope == "account":
                raise
            note(f"Left out {zone}: {error.message}")
            continue
        for name in machines.type or (_DEFAULT_TYPE,):
            if name in offered:
                found += _offers_of(name, zone, machines)
            elif machines.zones or not found:
                note(f"{zone} has no type '{name}'. {did_you_mean(name, offered)}")
    return found


def _offers_of(name: str, zone: str, machines: Machines) -> list[Offer]:
    if not machines.image:
        runtime(name)
    family = name.partition("-")[0]
    size = int(re.sub(r"\D", "", name.partition("-")[2]) or 1)
    # v5e and v6e count chips, up to eight on a lone host and four on each host of a slice. The others
    # count cores, eight to a host, which v4 and v5p pair into four devices.
    counts_chips = family in ("v5litepod", "v6e")
    hosts = 1 if size <= 8 else math.ceil(size / (4 if counts_chips else 8))
    devices = size // hosts // (2 if family in ("v4", "v5p") else 1)
    pool = f"{family} serving" if family == "v5litepod" and hosts == 1 else family
    return [
        Offer(
            instance_type=name,
            region=region_of(zone),
            zone=zone,
            market=market,
            accelerator=Accelerator("tpu", name, devices),
            ubuntu=None if machines.image else "22.04",
            hosts_per_machine=hosts,
            quota=f"{pool} in {zone}",
            size=size,
            data_capacity=data_capacity(_BOOT_DISK_GIB),
        )
        for market in wanted_markets(machines)
    ]


def check_runtime(api: Api, zone: str, wanted: str) -> Check:
    offered = [each.get("version", "") for each in api.in_zone(zone, "runtimeVersions")]
    if wanted in offered:
        return Check(f"runtime in {zone}", True, wanted)
    fix = f"Name another as `machines.image`. {did_you_mean(wanted, offered)}"
    return Check(f"runtime in {zone}", False, f"{wanted} is not offered", fix)
