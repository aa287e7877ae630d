import shutil
import socket
from contextlib import contextmanager

import pytest

from tests.provision.steps import CLOUDS, assert_nothing_left, ids, inventory, quiet, up
from tests.support.rehearsal import eventually
from tests.support.sampling import sampled
from trainrig.provision import ledger, ownership
from trainrig.provision.baking import bake, list_images
from trainrig.provision.cleanup import delete_orphans, survey
from trainrig.provision.errors import WrongAccount
from trainrig.provision.provider import Account


@contextmanager
def environment(**variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        yield


def surveyed(provider):
    return survey(inventory(provider), rehearse=True)


@sampled("provider", CLOUDS, quick="aws")
def test_cleanup_deletes_orphans_and_spares_everything_else(cloud, provider, tmp_path):
    orphan = up(provider, name="orphan")
    orphaned = ids(cloud.resources())
    ledger.forget(orphan)
    up(provider, name="busy")
    with environment(TRAINRIG_HOME=tmp_path / "other-home"):
        up(provider, name="elsewhere")
    with environment(TRAINRIG_HOME=tmp_path / "colleague", LOGNAME="colleague"):
        up(provider, name="theirs")
    spared = [each for each in ids(cloud.resources()) if each not in orphaned]

    found = surveyed(provider)

    assert {each.name: each.verdict for each in found.clusters} == {
        "orphan": "orphaned",
        "busy": "in use",
        "elsewhere": "in use",
        "theirs": "someone else's",
    }
    delete_orphans(found, quiet)
    assert ids(cloud.resources()) == spared


def test_cleanup_looks_beyond_the_inventorys_regions(cloud):
    up("aws", regions=["eu-west-1"])
    shutil.rmtree(ledger.home())
    delete_orphans(surveyed("aws"), quiet)
    assert_nothing_left(cloud)


def test_cleanup_clears_what_a_deadline_left(cloud):
    up("alibaba", limits={"lifetime": "1h"})
    cloud.configure(clock_ahead=3700)
    eventually(lambda: not cloud.machines())
    delete_orphans(surveyed("alibaba"), quiet)
    assert_nothing_left(cloud)


def test_a_region_that_cannot_be_listed_is_named(cloud):
    cloud.fail("denied", "Describe*", where="eu-central-1")
    assert [line.partition(":")[0] for line in surveyed("alibaba").unsearched] == ["eu-central-1"]


def test_a_survey_holds_for_its_own_account_only(cloud):
    ledger.forget(up("tpu"))
    found = surveyed("tpu")
    cloud.configure(account="210987654321")
    with pytest.raises(WrongAccount):
        delete_orphans(found, quiet)
    assert cloud.machines()


def test_a_new_host_name_loses_neither_orphans_nor_images(cloud, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "at-home.local")
    cluster = up("alibaba")
    image = bake(cluster, "abc123", quiet)
    ledger.forget(cluster)
    monkeypatch.setattr(socket, "gethostname", lambda: "dhcp-17.example.org")
    assert [found.verdict for found in surveyed("alibaba").clusters] == ["orphaned"]
    assert list_images(inventory("alibaba"), rehearse=True, everywhere=False) == [image]
    assert up("alibaba", name="later").owner == cluster.owner


def test_the_released_versions_owner_tag_is_still_ours_under_any_host_name(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINRIG_HOME", str(tmp_path))
    monkeypatch.setenv("LOGNAME", "me")
    account = Account("1", "arn")
    monkeypatch.setattr(socket, "gethostname", lambda: "first")
    assert ownership.owner(account) == "me-f8c88cbb"
    monkeypatch.setattr(socket, "gethostname", lambda: "second")
    assert ownership.owners(account) == ["me-f8c88cbb", "me-ae7ed803"]
