import pytest

from tests.provision.steps import (
    assert_nothing_left,
    ids,
    inventory,
    launch,
    launches,
    launching_with,
    planned,
    quiet,
    up,
)
from trainrig.provision.baking import bake, delete_image, drawback, list_images
from trainrig.provision.errors import ProvisionError, Remains
from trainrig.provision.teardown import teardown

on_bakers = pytest.mark.parametrize("provider", ["aws", "alibaba"])


def images_of(provider):
    return list_images(inventory(provider), rehearse=True, everywhere=False)


def launch_with_stack(provider, stack, report=quiet):
    with launching_with(fingerprint=lambda offer: stack):
        return launch(planned(provider, name=stack), report)


@on_bakers
def test_an_image_is_baked_once_outlives_down_is_used_and_goes_with_its_snapshot(cloud, provider):
    cluster = up(provider)
    cloud.fail("lost_reply", "CreateImage", times=1)
    image = bake(cluster, "abc123", quiet)
    assert bake(cluster, "abc123", quiet) == image
    teardown(cluster, quiet)
    assert list_images(inventory(provider), rehearse=True) == [image]
    assert len(image.snapshots) == 1 and ids(cloud.resources()) == sorted([image.id, *image.snapshots])

    for stack, uses_it in [("abc123", True), ("other", False)]:
        later = launch_with_stack(provider, stack)
        assert (launches(cloud)[-1].parameters["ImageId"] == image.id) == uses_it
        teardown(later, quiet)

    delete_image(inventory(provider), image, quiet, rehearse=True)
    assert_nothing_left(cloud)


@on_bakers
def test_images_are_personal_and_a_stranded_snapshot_is_still_shown(cloud, provider, monkeypatch):
    image = bake(up(provider), "abc123", quiet)
    with monkeypatch.context() as theirs:
        theirs.setenv("TRAINRIG_OWNER", "someone-else")
        assert images_of(provider) == []
    cloud.fail("denied", "DeleteSnapshot", times=1)
    with pytest.raises(Remains, match=image.snapshots[0]):
        delete_image(inventory(provider), image, quiet, rehearse=True)
    (stranded,) = images_of(provider)
    assert (stranded.ready, stranded.snapshots) == (False, image.snapshots)
    delete_image(inventory(provider), stranded, quiet, rehearse=True)
    assert not {"image", "snapshot"} & {held.kind for held in cloud.resources()}


@on_bakers
def test_on_aws_baking_and_launching_both_say_that_an_image_may_be_slower(cloud, provider):
    cluster, said = up(provider), []
    assert ("later than with a fresh install" in (drawback(cluster) or "")) == (provider == "aws")
    image = bake(cluster, "abc123", quiet)
    launch_with_stack(provider, "abc123", said.append)
    assert (f"bake --delete {image.id}" in "".join(said)) == (provider == "aws")
    # It would bill outside the budget.
    assert not any("VolumeInitializationRate" in name for name in launches(cloud)[-1].parameters)


def test_a_tpu_cannot_be_baked(cloud):
    with pytest.raises(ProvisionError, match="Only AWS and Alibaba"):
        bake(up("tpu"), "abc123", quiet)
    assert images_of("tpu") == []
