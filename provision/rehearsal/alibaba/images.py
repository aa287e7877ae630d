"""Custom images. Their snapshots start untagged, and outlive them."""

from __future__ import annotations

import re
from dataclasses import replace

from trainrig.provision.rehearsal.alibaba.catalogue import public_images
from trainrig.provision.rehearsal.alibaba.store import Store, need, new_tags, values
from trainrig.provision.rehearsal.vocabulary import Call, Json
from trainrig.provision.rehearsal.wire import Rejection


def create_image(store: Store, call: Call) -> Json:
    instance = store.get("Instance", call)
    name = need(call, "ImageName")
    if not re.fullmatch(r"[A-Za-z][\w:-]{1,127}", name):
        raise Rejection(400, "InvalidImageName.Malformed", "The specified image name is not valid.")
    if store.all("Image", call.region, ImageName=name):
        raise Rejection(400, "InvalidImageName.Duplicated", "The specified image name is already in use.")
    image = store.add("Image", call, Status="Creating", Size=store.disk_sizes[instance.id])
    snapshot = store.add("Snapshot", replace(call, parameters={}))
    image.fields["DiskDeviceMappings"] = {"DiskDeviceMapping": [{"SnapshotId": snapshot.id}]}
    return {"ImageId": image.id}


def describe_images(store: Store, call: Call) -> Json:
    if call.parameters.get("ImageOwnerAlias") == "system":
        return public_images(call)
    body = store.listing("Image", call)
    statuses = call.parameters.get("Status", "Available").split(",")
    page = body["Images"]["Image"]
    page[:] = [image for image in page if image["Status"] in statuses]
    return body


def describe_snapshots(store: Store, call: Call) -> Json:
    return store.listing("Snapshot", call)


def tag_resources(store: Store, call: Call) -> Json:
    noun = need(call, "ResourceType").capitalize()
    for name in values(call, "ResourceId"):
        store.get(noun, call, name).tags |= new_tags(call)
    return {}


def delete_image(store: Store, call: Call) -> Json:
    image = store.get("Image", call)
    if store.all("Instance", call.region, ImageId=image.id) and "Force" not in call.parameters:
        raise Rejection(403, "ImageUsingByInstance", "The specified image has been used to create instances.")
    del store.items[image.id]
    return {}


def delete_snapshot(store: Store, call: Call) -> Json:
    snapshot = store.get("Snapshot", call)
    disks = {"DiskDeviceMapping": [{"SnapshotId": snapshot.id}]}
    if store.all("Image", call.region, DiskDeviceMappings=disks):
        raise Rejection(403, "SnapshotCreatedImage", "The snapshot has been used to create an image.")
    del store.items[snapshot.id]
    return {}
