"""`offers`: what every cloud that has credentials would rent, cheapest first. Creates nothing."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from trainrig.context import Context
from trainrig.inventories.errors import InventoryError, TrainrigError
from trainrig.inventories.loader import SHIPPED, load_inventory
from trainrig.inventories.providers import CLOUDS, REGISTRY
from trainrig.inventories.schema import Inventory
from trainrig.provision.client import connect
from trainrig.provision.errors import LoginExpired, MissingExtra
from trainrig.provision.offers import Offer
from trainrig.provision.planning import find_offers

# An inventory's limits suit its own machines, and would hide dearer ones.
_NO_LIMITS = {"machines.max_price": None, "limits.budget": None}


@dataclass(frozen=True)
class CloudOffers:
    offers: list[tuple[str, Offer]] = field(default_factory=list)
    """Each with its provider. Currencies are not converted, so each is ranked by itself."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Clouds with no valid credentials or no SDK here, and how to change that."""
    problems: dict[str, str] = field(default_factory=dict)
    """Clouds that failed, or that have no such machine."""
    notes: list[str] = field(default_factory=list)


def offers(context: Context) -> CloudOffers:
    inventories, found = _inventories(context), CloudOffers()
    with context.progress("Looking for offers"), ThreadPoolExecutor() as pool:
        answers = {each.provider: pool.submit(_ask, each, context.rehearse) for each in inventories}
    for cloud, answer in answers.items():
        try:
            offered, notes = answer.result()
            found.offers.extend((cloud, offer) for offer in offered)
            found.notes.extend(f"{REGISTRY[cloud].title}: {note}" for note in notes)
        except (LoginExpired, MissingExtra) as error:
            found.skipped[cloud] = str(error)
        except TrainrigError as error:
            found.problems[cloud] = str(error)
        except Exception as error:  # Not even a fault in one SDK may hide the other clouds.
            found.problems[cloud] = f"{type(error).__name__}: {error}"
    currencies = list(dict.fromkeys(offer.currency for _, offer in found.offers))
    found.offers.sort(key=lambda pair: (currencies.index(pair[1].currency), _hourly(pair[1])))
    return found


def _hourly(offer: Offer) -> float:
    return math.inf if offer.price is None else offer.price + offer.disk_price


def _ask(inventory: Inventory, rehearse: bool) -> tuple[tuple[Offer, ...], list[str]]:
    notes: list[str] = []
    return find_offers(connect(inventory, rehearse), inventory, notes.append), notes


def _inventories(context: Context) -> list[Inventory]:
    """One for each cloud, for its login and regions: the project's own, else the shipped one."""
    overrides = {**_NO_LIMITS, **context.overrides}
    if "machines.gpu" in overrides or "machines.type" in overrides:
        overrides = {"machines.price": None, **overrides}  # It was stated for another machine.
    named = context.named_inventory()
    paths = [named] if named else _path_of_each_cloud(context)
    inventories = [load_inventory(path, overrides) for path in paths]
    wanted = [
        each
        for each in inventories
        if each.provider in CLOUDS and (REGISTRY[each.provider].has_gpus or not each.machines.gpu)
    ]
    if not wanted:
        raise TrainrigError(f"{inventories[0].provider} rents no GPUs.", "Leave out --provider to ask all.")
    return wanted


def _path_of_each_cloud(context: Context) -> list[Path]:
    own: dict[str, Path] = {}
    for path in sorted(context.project.glob("inventories/*.y*ml"), key=lambda p: (p.stem not in CLOUDS, p)):
        try:
            own.setdefault(load_inventory(path).provider, path)
        except InventoryError as error:
            context.warn(f"Left out an inventory. {error.message}")
    return [own.get(cloud, SHIPPED / f"{cloud}.yaml") for cloud in CLOUDS]
