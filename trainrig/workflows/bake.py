"""`bake`: images of set-up machines."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.plan import image_key
from trainrig.cluster.select import (
    cluster_hosts,
    current_inventory,
    find_cluster,
    find_clusters,
    launch_inventory,
    only_one,
    provider_of,
)
from trainrig.cluster.workspace import read_workspace
from trainrig.context import Context
from trainrig.control.clusters import fetch_all
from trainrig.images.generalise import generalise_script
from trainrig.inventories.errors import TrainrigError, did_you_mean
from trainrig.inventories.providers import REGISTRY
from trainrig.inventories.schema import Inventory
from trainrig.jobs.submit import refuse_if_busy
from trainrig.provision import baking
from trainrig.remote.agent import disks, machine
from trainrig.remote.session import Session
from trainrig.workflows.setup import set_up


def bake(context: Context) -> baking.Image:
    cluster = find_cluster(context)
    target = cluster_hosts(context, cluster)
    workspace = read_workspace(context, current_inventory(context, target))
    if not provider_of(cluster).bakes_images or cluster.offer is None:
        able = " and ".join(info.title for info in REGISTRY.values() if info.bakes_images)
        raise TrainrigError(f"Only {able} machines can be saved as images.")
    if cluster.inventory.machines.image or not (key := image_key(workspace, cluster.offer)):
        raise TrainrigError(
            "Launches with `machines.image` use that image, and would never find a baked one.",
            "Remove that line.",
        )
    if drawback := baking.drawback(cluster):
        context.warn(drawback)
    if not cluster.rehearsal:
        context.confirm("An image's storage costs money until you delete it. Save one?")
    with ConnectionGroup(context, target) as group:
        set_up(group, workspace)
        refuse_if_busy(group)
        fetch_all(context, cluster)
        with disk_cleared(group.sessions[0]), context.progress("Saving the image"):
            return baking.bake(cluster, key, context.note)


@contextmanager
def disk_cleared(session: Session) -> Iterator[None]:
    """After a failure the keys stay in memory, where they work: the cloud may still be copying the disk."""
    session.call(machine.wipe)
    if session.host.user_space:
        yield
        return
    session.call(disks.move_stack_to_root)
    session.call(machine.generalise, script=generalise_script(), action="away")
    yield
    session.call(machine.generalise, script=generalise_script(), action="back")


def list_images(context: Context) -> list[baking.Image]:
    inventory, rehearse = _account(context)
    return list(baking.list_images(inventory, rehearse=rehearse))


def delete_image(context: Context, wanted: str) -> baking.Image:
    inventory, rehearse = _account(context)
    images = {image.id: image for image in baking.list_images(inventory, rehearse=rehearse)}
    if wanted not in images:
        raise TrainrigError(f"You have no baked image {wanted}.", did_you_mean(wanted, images))
    context.confirm(f"Delete {wanted} and its snapshots?")
    baking.delete_image(inventory, images[wanted], context.note, rehearse=rehearse)
    return images[wanted]


def _account(context: Context) -> tuple[Inventory, bool]:
    if cluster := only_one(find_clusters(context)):
        return cluster.inventory, cluster.rehearsal
    return launch_inventory(context), context.rehearse
