"""`provider: local`: SSH hosts on this computer, one folder each."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from trainrig.inventories.schema import Inventory
from trainrig.inventories.vocabulary import Report
from trainrig.provision import ledger
from trainrig.provision.folders import remove_folder
from trainrig.provision.loopback.hosts import running_host, start_host, stop_host
from trainrig.provision.offers import Offer
from trainrig.provision.provider import Access, Account, LaunchRequest, Placement, PlanSummary, Provider
from trainrig.provision.resources import Endpoint, Resource, has_tags

_ADDRESS = "127.0.0.1"


class Local(Provider):
    def __init__(self, inventory: Inventory, access: Access) -> None:
        self._count = inventory.machines.count
        self._root = ledger.home() / "local"

    def account(self) -> Account:
        return Account("local")

    def regions(self) -> tuple[str, ...]:
        return ("local",)

    def offers(self, region: str, note: Report) -> list[Offer]:
        return [Offer("cpu", region, region, "owned", price=0, ceiling=0)]

    def summary(self, offer: Offer) -> PlanSummary:
        return PlanSummary(creates=(f"{self._count} SSH host(s) on {_ADDRESS}, under {self._root}",))

    def prepare(self, request: LaunchRequest) -> Placement:
        self._root.mkdir(mode=0o700, exist_ok=True)
        return Placement()

    def start(self, request: LaunchRequest, placement: Placement, name: str, user_data: str) -> None:
        def create() -> str:
            ledger.write_private(self._root / f"{name}.json", json.dumps(dict(request.tags)))
            if not running_host(self._root / name):
                start_host(self._root / name, request.authorized_key)
            return name

        request.create("machine", name, create)

    def resources(self, region: str, tags: Mapping[str, str | None]) -> list[Resource]:
        found = (_machine(path) for path in sorted(self._root.glob("*.json")))
        return [machine for machine in found if machine and has_tags(machine.tags, tags)]

    def delete(self, resource: Resource) -> None:
        stop_host(self._root / resource.id)
        remove_folder(self._root / resource.id)
        (self._root / f"{resource.id}.json").unlink(missing_ok=True)


def _machine(record: Path) -> Resource | None:
    try:
        tags = json.loads(record.read_text())
    except FileNotFoundError:
        return None
    name = record.stem
    if (host := running_host(record.with_suffix(""))) is None:
        return Resource("machine", name, "local", name, tags, "stopped", "its server is not running")
    endpoint = Endpoint(_ADDRESS, _ADDRESS, host.port, (host.host_key,))
    return Resource("machine", name, "local", name, tags, endpoints=(endpoint,))
