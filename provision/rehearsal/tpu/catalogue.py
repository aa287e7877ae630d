"""Zones, accelerator types and runtimes."""

from __future__ import annotations

from trainrig.provision.rehearsal.vocabulary import Json
from trainrig.provision.rehearsal.wire import Rejection

_ZONES = {
    "us-central1-a": ("v3", "v5litepod", "v5p"),
    "us-central1-b": ("v2", "v3", "v6e"),
    "us-central2-b": ("v4",),
    "us-east1-d": ("v6e",),
    "us-east5-a": ("v5p", "v6e"),
    "us-west4-a": ("v5litepod",),
    "europe-west4-a": ("v2", "v3", "v6e"),
}
# Each family's runtime, and the hosts of each size.
_FAMILIES = {
    "v2": ("tpu-ubuntu2204-base", {8: 1, 32: 4}),
    "v3": ("tpu-ubuntu2204-base", {8: 1, 32: 4}),
    "v4": ("tpu-ubuntu2204-base", {8: 1, 16: 2, 32: 4}),
    "v5litepod": ("v2-alpha-tpuv5-lite", {1: 1, 4: 1, 8: 1, 16: 4, 32: 8}),
    "v5p": ("v2-alpha-tpuv5", {8: 1, 16: 2, 32: 4}),
    "v6e": ("v2-alpha-tpuv6e", {1: 1, 4: 1, 8: 1, 16: 4, 32: 8}),
}


def locations() -> Json:
    return {"locations": [{"locationId": zone} for zone in _ZONES]}


def types(zone: str) -> dict[str, int]:
    """With the number of hosts of each."""
    return {f"{family}-{size}": n for family in _families(zone) for size, n in _FAMILIES[family][1].items()}


def runtimes(zone: str) -> set[str]:
    return {_FAMILIES[family][0] for family in _families(zone)}


def _families(zone: str) -> tuple[str, ...]:
    if zone not in _ZONES:
        raise Rejection(403, "PERMISSION_DENIED", f"Location {zone} is not found or access is unauthorized.")
    return _ZONES[zone]
