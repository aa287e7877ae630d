"""Which of a machine's NVIDIA cards a job will use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainrig.images import matrix
from trainrig.images.cards import card_found
from trainrig.inventories.vocabulary import Gpu, HostFacts

_LARGEST_DISPLAY_CARD_MIB = 8192


@dataclass(frozen=True)
class Devices:
    used: tuple[Gpu, ...] = ()
    ignored: tuple[Gpu, ...] = ()
    """Display cards. Those that the user hid are in neither list."""
    visible: str | None = None
    """What to set CUDA_VISIBLE_DEVICES to, where jobs would otherwise see other cards than `used`."""


def choose_devices(facts: HostFacts, env: Mapping[str, str]) -> Devices:
    """The cards named by CUDA_VISIBLE_DEVICES in `env` or at login, and else all but display cards."""
    named = env.get("CUDA_VISIBLE_DEVICES", facts.cuda_visible_devices)
    if named is not None:
        order = env.get("CUDA_DEVICE_ORDER", facts.cuda_device_order)
        return Devices(_named(named, _in_cuda_order(facts.gpus, order)), visible=named)
    # CUDA shows a process one MIG instance, and then no other device.
    if split := [gpu for gpu in facts.gpus if gpu.mig]:
        return Devices((split[0],))
    ignored = tuple(gpu for gpu in facts.gpus if _is_display_card(gpu, facts.gpus))
    used = tuple(gpu for gpu in facts.gpus if gpu not in ignored)
    uuids = [gpu.uuid for gpu in used if gpu.uuid]
    return Devices(used, ignored, ",".join(uuids) if ignored and len(uuids) == len(used) else None)


def _is_supported(gpu: Gpu) -> bool:
    return card_found(gpu).capability >= matrix.GPU_PROFILES[-1].oldest_capability


def _is_display_card(gpu: Gpu, gpus: Sequence[Gpu]) -> bool:
    """Too old for TensorFlow, or small and at most half the size of another. A lone card never is one."""
    supported = list(filter(_is_supported, gpus))
    if gpu not in supported:
        return bool(supported)
    largest = max(other.memory_mib or 0 for other in supported)
    return gpu.memory_mib is not None and gpu.memory_mib <= min(_LARGEST_DISPLAY_CARD_MIB, largest / 2)


def _in_cuda_order(gpus: Sequence[Gpu], order: str | None) -> Sequence[Gpu]:
    """nvidia-smi lists cards by bus. CUDA puts the fastest first, which is taken to be the largest."""
    return gpus if order == "PCI_BUS_ID" else sorted(gpus, key=lambda gpu: -(gpu.memory_mib or 0))


def _named(named: str, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """As CUDA does, takes indexes and UUID prefixes up to the first that names no card."""
    found: list[Gpu] = []
    for word in map(str.strip, named.split(",")):
        if word.startswith("MIG-"):
            return tuple([gpu for gpu in gpus if gpu.mig][:1] or gpus[:1])
        if word.isdecimal():
            matches = gpus[int(word) : int(word) + 1]
        else:
            matches = [gpu for gpu in gpus if word.startswith("GPU-") and (gpu.uuid or "").startswith(word)]
        if len(matches) != 1:
            break
        found += matches
    return tuple(found)
