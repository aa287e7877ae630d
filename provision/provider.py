"""What a provider does. Retries, waiting, failover and teardown order all live above it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol, runtime_checkable

from trainrig.inventories.permissions import Statement
from trainrig.inventories.vocabulary import Report
from trainrig.provision.errors import NoCapacity, Refused
from trainrig.provision.offers import Offer
from trainrig.provision.quota import Quota
from trainrig.provision.resources import Kind, Resource


@dataclass(frozen=True)
class Access:
    """Where a cloud's API is and who calls it. Whatever is unset follows the SDK's own rules."""

    endpoint: str | None = None
    profile: str | None = None
    project: str | None = None
    key: str | None = field(default=None, repr=False)
    """A fixed credential, used in place of the SDK's chain."""


@dataclass(frozen=True)
class Account:
    id: str
    principal: str = ""
    """The user or role, without anything that changes from one login to the next."""
    clock_offset: float = 0
    default_role: str | None = None
    """The identity that machines carry if they are given none."""


@dataclass(frozen=True)
class Traits:
    user: str | None = None
    takes_bids: bool = False
    presets_host_key: bool = False
    deadline_step: int = 1
    """The cloud holds deadlines only at multiples of this many seconds."""
    ignores_power_button: bool = False
    """The reclaim notice comes with a press of the button, and the host must stay up to save."""
    loads_images_lazily: bool = False
    """A new disk fetches each block of its image at the first read, which is slow."""


@dataclass(frozen=True)
class PlanSummary:
    """What a launch creates and implies, in words for the plan."""

    creates: tuple[str, ...] = ()
    identity: str = "none"
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    fix: str = ""
    """For a check that passed, this is advice."""


@dataclass(frozen=True)
class MachineEnd:
    reclaimed: bool | None
    """None if the cloud has forgotten why it ended."""
    at: float | None
    """When it stopped billing, by the cloud's clock. For a forgotten machine, the latest that this can be."""


Create = Callable[[Kind, str, Callable[[], str]], str]
"""Takes a kind, a name and the call that returns the new id. Every create call goes through it."""


@dataclass(frozen=True)
class LaunchRequest:
    """One attempt at one offer."""

    offer: Offer
    prefix: str
    """Starts the name of each resource of the cluster."""
    tags: Mapping[str, str]
    authorized_key: str
    allow_from: tuple[str, ...]
    image: str | None
    requested_at: float
    deadline: float | None
    create: Create
    pause: Callable[[], None]
    """Waits one polling interval. Raises if the launch has been called off."""
    own_role: str | None = None
    """The role that was made for these machines, in place of `machines.role`. It may be seconds old."""


@dataclass(frozen=True)
class RoleRequest:
    name: str
    statements: tuple[Statement, ...]
    tags: Mapping[str, str]
    create: Create
    assumed_by: Literal["machines", "scheduler"] = "machines"
    passes: str | None = None
    """Another role, as a launch names it, which this one may give to machines."""


@dataclass(frozen=True)
class Placement:
    """What `prepare` found or made for the machines to use."""

    image: str | None = None
    subnet: str | None = None
    firewalls: tuple[str, ...] = ()
    root_device: str | None = None
    network: str | None = None


class Provider(ABC):
    """Built from an inventory and an `Access`. `inventories.providers` lists them."""

    traits = Traits()

    @abstractmethod
    def account(self) -> Account: ...

    @abstractmethod
    def regions(self) -> tuple[str, ...]:
        """Those that the inventory asks for."""

    @abstractmethod
    def offers(self, region: str, note: Report) -> list[Offer]: ...

    @abstractmethod
    def summary(self, offer: Offer) -> PlanSummary: ...

    @abstractmethod
    def prepare(self, request: LaunchRequest) -> Placement:
        """Find or create all that machines need. It is called again after TryAgain."""

    @abstractmethod
    def start(self, request: LaunchRequest, placement: Placement, name: str, user_data: str) -> None:
        """Ask for one machine. Asking again with the same name never makes a second."""

    def launch_failure(self, resource: Resource) -> Refused | None:
        """Why a new machine or queued request will never be usable. None while it may yet be."""
        # A new machine may pass through "stopped" on its way up.
        if resource.state in ("reclaimed", "gone"):
            return NoCapacity(f"The {resource} ended before it could be used ({resource.detail}).")
        return None

    @abstractmethod
    def resources(self, region: str, tags: Mapping[str, str | None]) -> list[Resource]:
        """All that carries these tags, images aside. None stands for any value."""

    @abstractmethod
    def delete(self, resource: Resource) -> None:
        """Ask for its removal. Only a later listing confirms it."""


class Cloud(Provider):
    """A provider that bills."""

    @abstractmethod
    def all_regions(self) -> tuple[str, ...]: ...

    def release_url(self, offer: Offer) -> str | None:
        """Where a machine whose role allows it asks for its own release."""
        return None

    def bucket_region(self, region: str) -> str:
        """Where the bucket of machines in this region belongs."""
        return region

    @abstractmethod
    def create_bucket(self, name: str, region: str, tags: Mapping[str, str], create: Create) -> None:
        """Finds or makes a private bucket, in which no object expires or outlives its deletion."""

    @abstractmethod
    def create_role(self, request: RoleRequest) -> str:
        """Finds or makes the role with its policy. Returns what a launch or a schedule names it by."""

    @abstractmethod
    def share_bucket(self, bucket: str, region: str, role: str, request: RoleRequest) -> None:
        """Lets a role use the bucket. It is the user's own, or the one that was made for `request`."""

    @abstractmethod
    def optional_resources(
        self, kind: Kind, regions: Iterable[str], tags: Mapping[str, str | None]
    ) -> list[Resource]:
        """Lists one of the `OPTIONAL` kinds. Only schedules are looked for by region."""

    def delete_url(self, offer: Offer, name: str) -> str | None:
        """Where the machine must delete itself, if a power-off does not end it."""
        return None

    @abstractmethod
    def set_ssh_ingress(self, firewall: Resource, networks: tuple[str, ...]) -> bool:
        """Open SSH to exactly these networks. Says whether the firewall's rules had to change."""

    def move_deadline(self, machine: Resource, deadline: float, now: float) -> None:
        """Move the part of the deadline that the cloud holds, if any."""

    @abstractmethod
    def checks(self, offers: tuple[Offer, ...]) -> list[Check]:
        """Permissions for these offers, which share a region. Creates nothing."""

    @abstractmethod
    def quotas(self, offers: tuple[Offer, ...]) -> list[Quota]:
        """Reads the quotas that these offers draw on. The offers share a region."""


@runtime_checkable
class NeedsSpotRole(Protocol):
    """A cloud that rents spot machines only once the account has a service role for them."""

    def has_spot_role(self, region: str) -> bool: ...

    def create_spot_role(self, region: str) -> None: ...


@runtime_checkable
class Baker(Protocol):
    """A cloud that can save a machine as an image."""

    def bake(self, machine: Resource, name: str, tags: Mapping[str, str]) -> str: ...

    def images(self, region: str, tags: Mapping[str, str | None]) -> list[Resource]:
        """Images and their snapshots."""


@runtime_checkable
class Scheduler(Protocol):
    """A cloud in which a schedule can end a machine, whatever state its system is in."""

    def schedule_end(self, name: str, machine: Resource, at: float, role: str, create: Create) -> None:
        """Makes the machine's schedule, or moves it."""


@runtime_checkable
class KeepsHistory(Protocol):
    """A cloud that records how a machine ended, which its listing may forget or hide."""

    def machine_end(self, offer: Offer, machine_id: str, started: float, now: float) -> MachineEnd | None:
        """For a machine that is no longer starting or running. None if the cloud says nothing."""


@runtime_checkable
class HasPriceHistory(Protocol):
    """A cloud whose spot prices move, and which tells what they were."""

    def spot_prices(self, offer: Offer, start: float, end: float) -> list[tuple[float, float]]:
        """Times and prices, from the one that held at `start`."""


@runtime_checkable
class PublishesHostKeys(Protocol):
    """A cloud that is asked separately for the keys that a machine made itself."""

    def with_host_keys(self, machine: Resource) -> Resource: ...
