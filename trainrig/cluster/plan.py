"""The offers that an inventory allows and that the stack fits, and the user's consent to their cost."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trainrig.cluster.keras import keras_suggestion
from trainrig.cluster.local_data import file_sizes, sources_of
from trainrig.cluster.outlook import first_outlook, wants_spot
from trainrig.cluster.workspace import Workspace
from trainrig.context import Context
from trainrig.formats import counted, money, size
from trainrig.images.stack import Stack, StackError, Target, expected_target, resolve_stack
from trainrig.inventories.durations import format_duration
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.permissions import cloud_of
from trainrig.inventories.providers import REGISTRY
from trainrig.inventories.schema import Inventory
from trainrig.inventories.vocabulary import HostFacts
from trainrig.provision.errors import NoOffers
from trainrig.provision.offers import Offer
from trainrig.provision.planning import Plan, plan
from trainrig.provision.spot_policy import advise, cost_range
from trainrig.provision.traffic import bucket_price, retention_price
from trainrig.remote.sync.tree import Tree

if TYPE_CHECKING:
    from trainrig.remote.buckets.bucket import Terms
    from trainrig.remote.storage import BucketCheck

_ASSUMED_UBUNTU = "24.04"


@dataclass(frozen=True)
class LaunchPlan(Plan):
    stack: Stack | None
    """What the best offer would get. Unset for machines that we do not rent: they are seen at login."""
    bucket_price: float = 0
    """The most that a GB between a machine and one of the job's buckets costs."""

    def cost_range(self) -> tuple[float | None, float | None]:
        """The best and the worst cost of `job.duration`, at today's prices. None where that is unknown."""
        priced = [offer for offer in self.offers if offer.price is not None]
        outlook = first_outlook(self.inventory, priced, self.rehearsal)
        if outlook.finish_by is None:
            outlook = replace(outlook, finish_by=self.inventory.limits.lifetime)
        best, worst = (cost_range(outlook) if self.rents else None) or (None, None)
        return best, worst if len(priced) == len(self.offers) else None


def make_plan(
    context: Context, inventory: Inventory, requirements: Mapping[str, str], needs_data: bool = False
) -> LaunchPlan:
    """Unless the job is about to run and so `needs_data`, an empty `job.data` is only a note."""
    with context.progress("Looking for offers"):
        found = plan(inventory, context.project, rehearse=context.rehearse)
    buckets, (needed, said) = _check_buckets(context, found, needs_data), _measure_folders(context, found)
    if buckets:
        needed, said = needed + (buckets.data_bytes or 0), [*buckets.warnings, *said]
    found = _with_room_for_data(replace(found, notes=(*found.notes, *said)), needed)
    stacks: dict[str, Stack] = {}
    refusals: dict[str, StackError] = {}
    for offer in found.offers if found.rents else ():
        try:
            if offer.instance_type not in (*stacks, *refusals):
                stacks[offer.instance_type] = expected_stack(inventory, offer, requirements)
        except StackError as error:
            refusals[offer.instance_type] = error
    offers = tuple(offer for offer in found.offers if offer.instance_type not in refusals)
    if not offers:
        raise next(iter(refusals.values()))
    notes = [*found.notes, *(f"Left out {kind}: {error.message}" for kind, error in refusals.items())]
    if found.rents and not (inventory.job.storage or inventory.wants_own_bucket):
        notes.append("`job.storage` is none, so results not fetched by the deadline are destroyed.")
    if found.rents:
        notes += _notes_on_time(inventory, offers, found.rehearsal)
        notes += _notes_on_regions(inventory, offers)
    elif inventory.limits.finish_within:
        notes.append("`limits.finish_within` has no effect, because nothing is rented.")
    costs = [_bucket_cost(inventory, offers, *each) for each in buckets.terms.items()] if buckets else []
    costs += [_own_bucket_cost(found, offers)] if inventory.wants_own_bucket else []
    kept = replace(found, offers=offers, notes=(*notes, *(note for _, said in costs for note in said)))
    dearest = max((price for price, _ in costs), default=0)
    return LaunchPlan(**vars(kept), stack=stacks.get(offers[0].instance_type), bucket_price=dearest)


def _notes_on_time(inventory: Inventory, offers: tuple[Offer, ...], rehearsal: bool) -> Iterator[str]:
    limits, duration = inventory.limits, inventory.job.duration
    outlook = first_outlook(inventory, offers, rehearsal)
    if duration and duration > limits.lifetime:
        yield "`job.duration` is longer than `limits.lifetime`, so the deadline will stop the job."
    if limits.finish_within is None or outlook.finish_by is None:
        return
    if outlook.finish_by < limits.finish_within:
        sooner = format_duration(outlook.finish_by)
        yield f"`limits.lifetime` stops the job after {sooner}, so that is the time to finish in."
    if outlook.on_demand_price is None:
        yield "No on-demand offer is within the inventory's limits, so nothing protects the finish time."
    if duration is None:
        yield "Without `job.duration`, nothing is waited for until the job has reported its progress."
    elif advise(outlook).late:
        yield "`job.duration` and a launch take longer than the time to finish in, so the job will be late."


def _notes_on_regions(inventory: Inventory, offers: tuple[Offer, ...]) -> Iterator[str]:
    if wants_spot(inventory) and len({*inventory.machines.regions, *(offer.region for offer in offers)}) == 1:
        traffic = ", and saves from outside the bucket's region are billed as traffic"
        has_bucket = bool(inventory.job.storage or inventory.wants_own_bucket)
        yield (
            f"Spot is sought only in {offers[0].region}. More `machines.regions` help more against shortages "
            f"than any rule for waiting. Each needs its own quota{traffic * has_bucket}."
        )


def _check_buckets(context: Context, found: Plan, needs_data: bool) -> BucketCheck | None:
    job = found.inventory.job
    if not found.rents or not (job.storage or job.bucket_data):
        return None
    from trainrig.remote.storage import check_buckets

    with context.progress("Checking the buckets"):
        region, endpoint = found.offers[0].region, storage_endpoint(found.rehearsal)
        return check_buckets(found.inventory, region, endpoint, needs_data=needs_data)


def _bucket_cost(
    inventory: Inventory, offers: tuple[Offer, ...], url: str, terms: Terms
) -> tuple[float, list[str]]:
    """The most that a GB to or from this bucket costs, and notes that say why."""
    prices = {o.region: bucket_price(inventory.provider, o, cloud_of(url), terms.region) for o in offers}
    price, currency, notes = max(prices.values()), offers[0].currency, []
    if price:
        billed = ", ".join(region for region, each in prices.items() if each)
        place = f"is in {terms.region}" if terms.region else "does not tell this login where it is"
        notes.append(
            f"{url} {place}, so each GB between it and machines in {billed} counts as {price:g} {currency}. "
            "A bucket in the machines' own cloud and region is free to reach."
        )
    if terms.kept_days and url == inventory.job.storage:
        price += (kept := retention_price(offers[0], terms.kept_days))
        notes.append(
            f"{url} keeps replaced checkpoints for {terms.kept_days:g} days, so each GB that is saved counts "
            f"as {kept:.2g} {currency}. To end that: "
            f"gcloud storage buckets update gs://{url.split('/')[2]} --clear-soft-delete"
        )
    return price, notes


def _own_bucket_cost(found: Plan, offers: tuple[Offer, ...]) -> tuple[float, list[str]]:
    """The bucket is near the first machines, and stays there when they are replaced elsewhere."""
    provider, regions = found.inventory.provider, found.bucket_regions
    places = {regions[offer.region] for offer in offers}
    price = max(bucket_price(provider, offer, provider, place) for offer in offers for place in places)
    note = (
        "The cluster's bucket stays where it is made. Each GB between it and machines in another region "
        f"counts as up to {price:g} {offers[0].currency}."
    )
    return price, [note] if price else []


def _measure_folders(context: Context, found: Plan) -> tuple[int, list[str]]:
    """Returns the size of this computer's part of `job.data`, and notes. A job checks them itself."""
    if found.inventory.job.storage:
        way = f"What {found.inventory.job.storage} lacks of it is uploaded before the job starts."
    elif found.inventory.wants_own_bucket:
        way = "It is uploaded to the cluster's bucket once, while the first machines bill."
    else:
        way = "With no bucket, each host gets what it lacks of it from this computer."
    total, notes = 0, []
    for path, source in sources_of(context.project, found.inventory).items():
        try:
            total += sum(sizes := file_sizes(context.project, path, source))
            notes.append(f"`job.data.{path}` is {counted(len(sizes), 'file')}, {size(sum(sizes))}. {way}")
        except TrainrigError as error:
            notes.append(error.message)
    return total, notes


def _with_room_for_data(found: Plan, needed: int) -> Plan:
    """Leaves out the offers whose disks cannot hold the job's data."""
    fitting = found.keeping(lambda offer: offer.data_capacity is None or needed <= offer.data_capacity)
    if not fitting.offers:
        room = max(offer.data_capacity or 0 for offer in found.offers)
        raise NoOffers(
            f"`job.data` is {size(needed)}, and the largest disk on offer has room for {size(room)}.",
            "Raise `machines.disk_gb`, or choose a type with a larger local disk.",
        )
    notes = list(found.notes)
    if left_out := len(found.offers) - len(fitting.offers):
        notes.append(f"Left out {counted(left_out, 'offer')} with no room for {size(needed)} of `job.data`.")
    return replace(fitting, notes=tuple(notes))


def storage_endpoint(rehearsal: bool) -> tuple[str, str] | None:
    if not rehearsal:
        return None
    from trainrig.provision.rehearsal.client import stand_in

    return stand_in().login_endpoint()


def image_key(workspace: Workspace, offer: Offer) -> str | None:
    """Returns what an image baked for this workspace and offer is filed under."""
    return (
        expected_stack(workspace.inventory, offer, workspace.requirements).fingerprint
        if offer.ubuntu
        else None
    )


def expected_stack(inventory: Inventory, offer: Offer, requirements: Mapping[str, str]) -> Stack:
    return resolve_stack(inventory, likely_target(inventory, offer), requirements)


def likely_target(inventory: Inventory, offer: Offer) -> Target:
    """The machine before any login. One of the user's own can only be guessed at."""
    if REGISTRY[inventory.provider].hosts == "local":
        system, python = os.uname(), f"{sys.version_info.major}.{sys.version_info.minor}"
        return Target(HostFacts(system.sysname, system.machine, "", "", python), user_space=True)
    return expected_target(offer.accelerator, offer.ubuntu or _ASSUMED_UBUNTU, offer.region)


def with_project_checked(
    context: Context, found: LaunchPlan, code: Tree, requirements: Mapping[str, str], resolve: bool
) -> LaunchPlan:
    """Notes what is installed and what is not sent. With `resolve`, refuses what cannot be installed."""
    from trainrig.cluster.project_checks import describe_ignored, describe_requirements, describe_setup

    notes = [*found.notes, *describe_requirements(requirements, code), *describe_ignored(code)]
    notes += describe_setup(found.inventory.stack.setup)
    if found.offers[0].market not in ("on-demand", "owned"):
        notes += filter(None, [keras_suggestion(found.inventory, code)])
    if resolve and requirements:
        with context.progress("Resolving the requirements"):
            notes += _resolve(context, found, requirements)
    return replace(found, notes=tuple(notes))


def _resolve(context: Context, found: LaunchPlan, requirements: Mapping[str, str]) -> Iterator[str]:
    from trainrig.cluster.project_checks import Unchecked, resolve_for_host

    inventory, target = found.inventory, likely_target(found.inventory, found.offers[0])
    try:
        stack = found.stack or resolve_stack(inventory, target, requirements)
        resolve_for_host(context.project, inventory, stack, target)
    except Unchecked as reason:
        yield f"The requirements were not checked, because {reason}."
    except StackError as error:
        # Your own machine, or your own image, may hold files and index settings that this computer lacks.
        if REGISTRY[inventory.provider].hosts != "existing" and not inventory.machines.image:
            raise
        yield f"If the hosts are like a plain Ubuntu on x86_64, set-up will fail. {error}"


def describe_traffic(plan: Plan) -> str:
    """Empty where it is free."""
    dearest, budget = max(plan.offers, key=lambda offer: offer.traffic_price), plan.inventory.limits.budget
    within = f", all within the budget of {money(budget, dearest.currency)}" if budget else ""
    bucket = round(plan.bucket_price, 4) if isinstance(plan, LaunchPlan) else 0
    prices = {"that is fetched": dearest.traffic_price, "to or from a bucket": bucket}
    parts = [f"{price:g} {dearest.currency} for each GB {what}" for what, price in prices.items() if price]
    return " and up to ".join(parts) + within if parts else ""


def confirm_cost(context: Context, plan: Plan) -> None:
    if plan.rents and not plan.rehearsal:
        worst, currency = plan.worst_case(), plan.offers[0].currency
        cost = "at an unknown price" if worst is None else f"for at most {money(worst, currency)}"
        context.confirm(
            f"Launch it, {cost}{f', plus {traffic}' if (traffic := describe_traffic(plan)) else ''}?"
        )
