"""Where packages come from. An unset mirror leaves the machine's own setting alone."""

from __future__ import annotations

from trainrig.inventories.providers import REGISTRY
from trainrig.inventories.schema import Inventory, Mirrors

_EVERYWHERE = {"nvidia": "https://developer.download.nvidia.com/compute/cuda/repos"}
_MAINLAND_CHINA = {
    "apt": "https://mirrors.tuna.tsinghua.edu.cn/ubuntu",
    "pypi": "https://pypi.tuna.tsinghua.edu.cn/simple",
    "nvidia": "https://developer.download.nvidia.cn/compute/cuda/repos",
    "python": "https://mirror.nju.edu.cn/github-release/astral-sh/python-build-standalone",
}


def choose_mirrors(inventory: Inventory, region: str | None) -> Mirrors:
    chosen: dict[str, str | None] = dict(_EVERYWHERE)
    if region and region.startswith("cn-") and not region.startswith("cn-hongkong"):
        chosen.update(_MAINLAND_CHINA)
        chosen.update(REGISTRY[inventory.provider].mainland_mirrors)
    chosen.update({name: url.rstrip("/") for name, url in inventory.stack.mirrors if url})
    return inventory.stack.mirrors.model_copy(update=chosen)
