"""`provider: ssh`: machines that the user already has. It owns nothing, so it can harm nothing."""

from __future__ import annotations

from collections.abc import Mapping

from trainrig.inventories.schema import Inventory
from trainrig.inventories.vocabulary import Report
from trainrig.provision.errors import NoOffers, ProvisionError
from trainrig.provision.offers import Offer
from trainrig.provision.provider import Access, Account, LaunchRequest, Placement, PlanSummary, Provider
from trainrig.provision.resources import Resource


class Existing(Provider):
    def __init__(self, inventory: Inventory, access: Access) -> None:
        self._hosts = inventory.hosts

    def account(self) -> Account:
        return Account("ssh")

    def regions(self) -> tuple[str, ...]:
        return ("ssh",)

    def offers(self, region: str, note: Report) -> list[Offer]:
        if not self._hosts:
            raise NoOffers("The inventory lists no hosts.", "Add them like `hosts: [user@host:port, alias]`.")
        return [Offer("existing", region, region, "owned", price=0, ceiling=0)]

    def summary(self, offer: Offer) -> PlanSummary:
        return PlanSummary(notes=("These machines are yours: `down` forgets them and leaves them running.",))

    def prepare(self, request: LaunchRequest) -> Placement:
        return Placement()

    def start(self, request: LaunchRequest, placement: Placement, name: str, user_data: str) -> None:
        raise ProvisionError("`provider: ssh` cannot create machines.")

    def resources(self, region: str, tags: Mapping[str, str | None]) -> list[Resource]:
        return []

    def delete(self, resource: Resource) -> None:
        raise ProvisionError("`provider: ssh` never deletes machines.")
