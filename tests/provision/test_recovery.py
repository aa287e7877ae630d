"""Telling a reclaim from other ends, and relaunching."""

import pytest

from tests.provision.steps import (
    TWO_HOSTS,
    assert_nothing_left,
    ids,
    launches,
    on_clouds,
    quiet,
    relaunch,
    spent,
    states,
    up,
)
from tests.support.rehearsal import eventually
from trainrig.cluster.connect import MachineLost
from trainrig.provision.client import connect_to
from trainrig.provision.errors import GoingDown, OverLimit
from trainrig.provision.teardown import teardown


def reclaim(cloud, cluster):
    cloud.reclaim(cluster.hosts[0].machine_id)
    return cluster


@pytest.mark.parametrize(
    ("provider", "extra"), [("aws", {}), ("alibaba", {}), ("tpu", {}), ("tpu", {"queued": True})]
)
def test_a_reclaim_replaces_every_machine_in_another_zone(cloud, provider, extra):
    lost = up(provider, **TWO_HOSTS[provider], **extra)
    victim = lost.hosts[-1].machine_id
    cloud.reclaim(victim)
    # Only the direct TPU stays listed. The others must be recognised after they are gone.
    eventually(lambda: victim not in ids(cloud.machines()) or (provider, extra) == ("tpu", {}))
    assert states(lost) == ["running", "reclaimed"][provider == "tpu" :]

    if provider == "aws":  # Its other zone is too much dearer for one reclaim to turn the choice.
        cloud.fail("no_capacity", where=lost.offer.zone)
    found = relaunch(lost)

    assert len(found.hosts) == 2 and set(states(found)) == {"running"}
    assert found.offer.zone != lost.offer.zone
    eventually(lambda: ids(cloud.machines()) == sorted({host.machine_id for host in found.hosts}))
    assert len([held for held in cloud.resources() if held.kind == "queue"]) == len(extra)
    assert {machine.details["deadline"] for machine in cloud.machines()} == {lost.deadline}
    assert found.rental_of(victim).why_ended == "reclaimed" and found.relaunches == 1
    teardown(found, quiet)
    assert_nothing_left(cloud)


@on_clouds
def test_a_machine_that_someone_deleted_is_not_relaunched(cloud, provider):
    cluster = up(provider)
    client = connect_to(cluster)
    client.provider.delete(*client.machines_of(cluster).values())
    eventually(lambda: not cloud.machines())
    eventually(lambda: states(cluster) == ["gone"])
    with pytest.raises(MachineLost, match="is gone"):
        relaunch(cluster)
    assert cloud.machines() == []


def test_down_outranks_a_reclaim(cloud):
    cluster = reclaim(cloud, up("tpu"))
    teardown(cluster, quiet)
    with pytest.raises(GoingDown):
        relaunch(cluster)
    assert_nothing_left(cloud)


def test_relaunches_are_bounded(cloud):
    cluster = relaunch(reclaim(cloud, up("tpu", limits={"relaunches": 1})))
    with pytest.raises(OverLimit, match=r"limits\.relaunches"):
        relaunch(reclaim(cloud, cluster))


def test_a_relaunch_without_capacity_can_be_tried_again(cloud):
    cluster = reclaim(cloud, up("aws"))
    cloud.fail("no_capacity")
    found = relaunch(cluster, lambda line: "Waiting, and carrying on" in line and cloud.heal())
    assert any(call.fault for call in launches(cloud))
    assert (found.phase, found.relaunches, found.deadline) == ("up", 1, cluster.deadline)


def test_the_budget_is_carried_across_a_relaunch_on_a_dearer_type(cloud):
    cluster = up("aws", type=["g4dn.xlarge", "g5.xlarge"], limits={"budget": 2})
    cloud.configure(clock_ahead=3600)
    cloud.fail("no_capacity", where="g4dn")
    found = relaunch(reclaim(cloud, cluster))
    assert found.offer.instance_type == "g5.xlarge"
    to_come = found.seconds_left() / 3600 * (found.offer.ceiling + found.offer.disk_price)
    assert spent(found) == pytest.approx(cluster.offer.price + cluster.offer.disk_price, abs=0.01)
    assert spent(found) + to_come == pytest.approx(2, abs=0.01)


@on_clouds
def test_a_machine_that_was_reclaimed_hours_ago_is_charged_for_the_time_that_it_lived(cloud, provider):
    price = {"price": 0.5} if provider == "tpu" else {}
    cluster = reclaim(cloud, up(provider, limits={"budget": 3, "lifetime": "20h"}, **price))
    cloud.configure(clock_ahead=5 * 3600)
    found = relaunch(cluster)
    assert spent(found) < 0.02
    assert found.seconds_left() == pytest.approx(cluster.deadline - cluster.launched_at, abs=180)
